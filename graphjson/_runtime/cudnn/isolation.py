"""Calls functions in another process, which may die without taking this one along."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Result = TypeVar("Result")


class Crash(Exception):
    """The process died, or was stopped for taking too long."""


class Worker:
    """One process, started when it is first needed and again after each crash."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((function, arguments))
            if not pipe.poll(self.patience):
                self.stop()
                raise Crash(f"gave no answer in {self.patience:g} seconds")
            error, result = pipe.recv()
        except (EOFError, OSError):
            process.join()
            status = process.exitcode or 0
            self.stop()
            raise Crash(f"died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})") from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    # A forked child would inherit CUDA's state, which it cannot use.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and stops us
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        answer: tuple[Exception | None, Any]
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = error, None
        pipe.send(answer)
