"""graphjson capture"""

import argparse
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator

from graphjson._capture.session import environment, session
from graphjson._capture.summary import headline, summarize
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark

#: These go on to the program, which decides what they mean.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_STOPPING = _SIGNALS[:4]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -o DIR [--tensors {nonfinite,last}] [--check] -- COMMAND ..."
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder; no file in it is replaced")
    parser.add_argument(
        "--tensors",
        choices=["nonfinite", "last"],
        help="also save each graph's first call that makes NaN or infinity from finite inputs, or its last call",
    )
    parser.add_argument(
        "--check", action="store_true", help="look for NaN, judge calls by the reference, and save a wrong one"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise UsageError(
            "there is no command to run; put it last, as in `graphjson capture -o graphs -- python train.py`"
        )
    with session(arguments.output, arguments.tensors, arguments.check, _announce) as judge:
        program: subprocess.Popen[bytes] | None = None

        def pass_on(number: int, _: object) -> None:
            if number in _STOPPING and (number == signal.SIGTERM or program is None or program.returncode is not None):
                judge.abandon()
            if program and not (number in (signal.SIGINT, signal.SIGQUIT) and _has_the_terminal()):
                program.send_signal(number)

        with _handling(pass_on):
            program = subprocess.Popen(command, env=os.environ | environment(judge.settings), close_fds=False)
            judge.start()
            status = program.wait()
            if arguments.check:
                remark("graphjson: judging the calls that are left; Ctrl-C skips them")
            summary = summarize(judge, arguments.output)
    with contextlib.suppress(OSError):  # the program's status counts for more
        if status < 0:
            remark(f"graphjson: the program died ({signal.strsignal(-status)})")
        remark(*summary.text.split("\n"))
    return 128 - status if status < 0 else status or (FINDINGS if summary.has_failed else CLEAN)


def _announce(event: dict[str, object]) -> None:
    with contextlib.suppress(OSError):
        remark(f"graphjson: {headline(event)}")


def _has_the_terminal() -> bool:
    """Returns whether a key that is pressed there signals the program as well."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so for the program too."""
    numbers = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
