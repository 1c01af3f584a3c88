"""Builds and edits graphs in Python.

Validating a document needs the Graph class but none of the code behind its methods, so that code is imported when it
is first reached as an attribute of this package.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphjson._builder import callbacks, calls, composites, editor, scalars, storage, views

__all__ = ["callbacks", "calls", "composites", "editor", "scalars", "storage", "views"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
