"""Calls functions in another process, which may die, hang or grow without taking this one along."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

Result = TypeVar("Result")

_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_LONGEST_LINE = 300
_LOG_VARIABLES = ("CUDNN_LOG", "CUDNN_FRONTEND_LOG")


class Crash(Exception):
    """The process died, or was stopped for taking too much time or memory."""

    def __init__(self, cause: str, last_line: str = "") -> None:
        super().__init__(f"{cause} after it printed: {last_line}" if last_line else cause)
        self.cause = cause


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    pipe: Connection
    #: What the process has printed during this call.
    printed: BinaryIO


class Worker:
    """One process, started when it is first needed and again after each crash.

    A call may take `patience` seconds of wall time, `cpu_seconds` of processor time and `memory` bytes.
    The process dies with the thread that started it. What it prints is hidden, unless the user has asked for a log.
    """

    def __init__(self, patience: float, memory: float = math.inf, environment: Mapping[str, str] | None = None) -> None:
        self.patience = patience
        self.memory = memory
        self.cpu_seconds = math.inf
        #: Variables to set in the process, besides those that it inherits.
        self._environment = dict(environment or {})
        self._running: _Running | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        process, pipe, printed = self._running = self._running or _start(self._environment)
        printed.truncate(printed.seek(0))  # the process shares the position
        try:
            pipe.send((function, arguments))
            self._wait(process, pipe)
            error, result = pipe.recv()
        except (EOFError, OSError):
            status, last_line = process.wait(), _last_line(printed)
            self.stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Crash(f"died ({cause})", last_line) from None
        except BaseException:
            self.stop()
            raise
        if isinstance(error, MemoryError):
            self.stop()
            raise Crash("ran out of memory")
        if _usage(process)[1] > self.memory / 2:
            self.stop()  # or the next call would be blamed for what this one left
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        if self._running:
            (process, pipe, printed), self._running = self._running, None
            process.kill()
            process.wait()
            pipe.close()
            printed.close()

    def _wait(self, process: subprocess.Popen[bytes], pipe: Connection) -> None:
        # Memory is watched from outside: under an rlimit, cuDNN could report a failed allocation as a refusal.
        deadline, cpu_deadline = time.monotonic() + self.patience, _usage(process)[0] + self.cpu_seconds
        while not pipe.poll(_POLL_SECONDS):
            cpu_seconds, memory = _usage(process)
            if cpu_seconds > cpu_deadline:
                raise Crash(f"gave no answer in {self.cpu_seconds:g} seconds of processor time")
            if memory > self.memory:
                raise Crash(f"took more than {self.memory / 2**30:.3g} GiB of memory")
            if time.monotonic() > deadline:
                raise Crash(f"gave no answer in {self.patience:g} seconds")


def _usage(process: subprocess.Popen[bytes]) -> tuple[float, int]:
    """Returns the processor seconds and the resident bytes of a process."""
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0, 0
    user, system, resident = int(fields[11]), int(fields[12]), int(fields[21])
    return (user + system) / os.sysconf("SC_CLK_TCK"), resident * os.sysconf("SC_PAGE_SIZE")


def _last_line(printed: BinaryIO) -> str:
    printed.seek(max(0, printed.seek(0, os.SEEK_END) - _LONGEST_LINE))
    return printed.read().decode(errors="replace").strip().rpartition("\n")[2]


def _start(environment: dict[str, str]) -> _Running:
    printed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    is_wanted = sys.flags.dev_mode or any(name.startswith(_LOG_VARIABLES) for name in os.environ)
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
    # The worker inherits the mask, so a Ctrl-C while it starts prints no traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=2 if is_wanted else printed,  # what cuDNN prints must not mix with the results
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return _Running(process, ours, printed)


def _serve(pipe: Connection, parent: int) -> None:
    if sys.platform == "linux":
        # Only the kernel can end a native call when the parent is gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    while os.getppid() == parent:
        try:
            function, arguments = pipe.recv()
        except (EOFError, OSError):
            return
        answer: tuple[Exception | None, Any]
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = error, None
        pipe.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
