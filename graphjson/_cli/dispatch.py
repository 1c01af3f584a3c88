"""Chooses a command, and turns whatever goes wrong into a message and an exit status."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from graphjson._backends.errors import InstallationError, ProfileError
from graphjson._cli import FINDINGS, UNUSABLE, UsageError, describe_error, remark
from graphjson._cli.examples import epilog
from graphjson._cli.report import write_text
from graphjson._cli.streams import drop_unwritten
from graphjson._diagnostics import GraphError
from graphjson._version import __version__

_PIPE_CLOSED = 141
#: argparse makes a formatter to check each argument. One with no width would import shutil and three compressors.
_CHECKING_FORMATTER = partial(argparse.HelpFormatter, width=80)


def _parse(summaries: Mapping[str, str], argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="graphjson",
        description="Round-trip, validate and execute the graph JSON that cudnn-frontend writes.",
        epilog="Exit status: 0 clean; 1 findings, differences or a graph that cannot run; "
        "2 wrong usage, an unreadable path or a missing installation.",
        formatter_class=_CHECKING_FORMATTER,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"graphjson {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    chosen = [name for name in argv[:1] if name in summaries]  # only that command pays for its parser and imports
    for name in chosen or summaries:
        command = commands.add_parser(
            name,
            help=summaries[name],
            description=summaries[name],
            formatter_class=_CHECKING_FORMATTER,
            allow_abbrev=False,
        )
        if chosen:
            module = importlib.import_module(f"graphjson._cli.commands.{name}")
            module.add_arguments(command)
            command.epilog = epilog(name)
            command.set_defaults(main=module.main)
        command.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.formatter_class = argparse.HelpFormatter
    return parser.parse_args(argv)


def dispatch(
    summaries: Mapping[str, str], argv: Sequence[str], when_imported: Callable[[], None] = lambda: None
) -> int:
    try:
        return _run(summaries, argv, when_imported)
    except BrokenPipeError:
        return _PIPE_CLOSED
    except OSError:  # standard error itself has failed
        return UNUSABLE
    finally:
        drop_unwritten(sys.stdout)
        drop_unwritten(sys.stderr)


def _is_standard_output(path: str) -> bool:
    from graphjson._os.files import own_descriptor  # a command that writes no file does not pay for this

    return own_descriptor(path) == 1


def _run(summaries: Mapping[str, str], argv: Sequence[str], when_imported: Callable[[], None]) -> int:
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(sys.stdout.flush)
            arguments = _parse(summaries, argv)
            when_imported()
            paths = (getattr(arguments, option, None) for option in ("output", "save_profile"))
            if any(path and _is_standard_output(path) for path in paths):
                stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # or the listing would corrupt the file
            return int(arguments.main(arguments))
    except GraphError as error:
        write_text(error.diagnostics, sys.stderr)
        return FINDINGS
    except MemoryError:
        remark("graphjson: out of memory")
        return FINDINGS
    except BrokenPipeError:
        raise
    except OSError as error:
        remark(f"graphjson: {describe_error(error)}")
    except (UsageError, InstallationError, ProfileError) as error:
        remark(f"graphjson: {error}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        remark(f"graphjson: internal error: {error!r}. Please report it; PYTHONDEVMODE=1 shows where it happened.")
    return UNUSABLE
