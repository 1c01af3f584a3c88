"""Opens pickles from 0.1.0, which name classes in private modules that are gone. Importing this is enough."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_GONE = {f"graphjson.{name}" for name in ("_graph", "_tensor", "_scalars", "_ops.base")}
#: The classes that are not public, with their modules and names of today.
_PRIVATE = {"Kept": ("graphjson._ir.tensor", "ExtraFields"), "Envelope": ("graphjson._ir.graph", "Envelope")}


def _find_class(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    module, name = _PRIVATE.get(name, ("graphjson", name))
    return getattr(importlib.import_module(module), name)


class _Importer:
    """Makes such a module when a pickle asks for it. Python tries this only after its own importers have failed."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _GONE else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find_class


sys.meta_path.append(_Importer())
