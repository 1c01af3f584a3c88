"""Runs code as soon as a program has imported a module, without importing it for the program."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action, self.is_waiting = name, action, True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or not self.is_waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)  # type: ignore[arg-type]
        if spec and (loader := spec.loader) and spec.origin:
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self.is_waiting:
                    self.is_waiting = False
                    self._action()

            loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def when_imported(name: str, action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` once: now if the module is loaded, or else right after an import of it inside the block."""
    finder = _Finder(name, action)
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.is_waiting = False
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
