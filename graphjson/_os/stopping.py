"""Temporary files and commands that do not outlive this process, whichever signal ends it."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

_MOST_OUTPUT = 2**16
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def deferred_signals(on_first: Callable[[], object] = lambda: None) -> Iterator[list[int]]:
    """Holds back the signals that would end the process at once until the block is left, and lists those that came."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            on_first()

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _STOP_SIGNALS if is_main and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, note)
        yield received
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _if_killed(script: str, *arguments: object) -> Iterator[None]:
    """Keeps a shell waiting that runs the script if this process dies inside the block. SIGKILL allows nothing else."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Windows and some containers have no shell
            line = ["/bin/sh", "-c", f"read _; {script}", "sh", *map(str, arguments)]
            quiet = subprocess.DEVNULL
            shell = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
            stack.enter_context(shell)
            stack.callback(shell.kill)
        yield


def removed_if_killed(path: Path) -> contextlib.AbstractContextManager[None]:
    # The second try is for a writer that was still dying during the first.
    return _if_killed('rm -rf -- "$1"; sleep 1; rm -rf -- "$1"', path.absolute())


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yields a private folder, and removes it. A signal unwinds the block first, so make no long native call in it."""
    path = parent.resolve() / f"{prefix}{os.urandom(8).hex()}"
    with deferred_signals(_interrupt), removed_if_killed(path), contextlib.ExitStack() as stack:
        for _ in range(2):  # a signal may cut the first removal short
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        path.mkdir(0o700)
        yield path


def run_command(
    line: Sequence[str], seconds: float | None = None, environment: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """Returns a command's exit status and the end of what it printed. Whatever it started ends with it.

    Raises:
        subprocess.TimeoutExpired: It took longer than `seconds`.
    """
    variables = os.environ | dict(environment or {})
    with deferred_signals(_interrupt), tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables, process_group=0
        )
        try:
            with _if_killed('kill -s KILL -- "-$1"', process.pid):
                status = process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        return status, output.read()
