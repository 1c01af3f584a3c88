"""Watches one process. It imports next to nothing until the program has imported PyTorch or cudnn-frontend."""

import contextlib
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from graphjson._capture.journal import Journal, Settings
from graphjson._os.imports import when_imported

#: The module of ours that watches each library.
_WATCHERS = {"torch": "pytorch", "cudnn": "pygraphs"}
#: These launch attention or convolutions of their own.
_UNWATCHED = ("flash_attn", "flash_attn_interface", "jax", "transformer_engine", "xformers")


class Watch:
    """Nothing that goes wrong in here reaches the program."""

    def __init__(self, settings: Settings, on_saved: Callable[[Path], None] = lambda path: None) -> None:
        self._settings, self._on_saved = settings, on_saved
        self._is_open = True
        self._start()
        restart = weakref.WeakMethod(self._restart)
        os.register_at_fork(after_in_child=lambda: (method := restart()) and method())

    def _start(self) -> None:
        self._recorder: Any = None
        self._hooks = contextlib.ExitStack()
        for library, module in _WATCHERS.items():
            self._hooks.enter_context(when_imported(library, functools.partial(self._attach, library, module)))

    def _restart(self) -> None:
        """A forked process needs a journal and a lock of its own, and must leave its parent's pending calls alone."""
        if self._is_open:
            with self._guarded("a forked process was not watched"):
                self._hooks.close()
                self._start()

    def _attach(self, library: str, module: str) -> None:
        with self._guarded(f"{library} was not watched"):
            if self._recorder is None:
                from graphjson._capture.recorder import Recorder

                self._recorder = Recorder(self._settings, self._on_saved)
            watching = importlib.import_module(f"graphjson._capture.{module}").watching
            self._hooks.enter_context(watching(self._recorder))

    def close(self) -> None:
        self._is_open = False
        for ending in (*(self._recorder.endings if self._recorder else ()), self._hooks.close):
            with self._guarded("the last calls were not examined"):
                ending()
        with contextlib.suppress(OSError):
            for library in filter(sys.modules.get, _UNWATCHED):
                self._journal().tell("library", name=library)

    def _journal(self) -> Journal:
        journal: Journal = self._recorder.journal if self._recorder else Journal(Path(self._settings.scratch))
        return journal

    @contextlib.contextmanager
    def _guarded(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):
                self._journal().tell("fault", message=f"{consequence}: {error!r}")
