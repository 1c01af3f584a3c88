"""graphjson support"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from graphjson._backends.cudnn.frontend.libraries import InstallationError
from graphjson._backends.cudnn.frontend.targets import ProfileError
from graphjson._cli import UsageError, counted, remark
from graphjson._cli.paths import Batch, add_paths
from graphjson._debug.support import Verdict, verdicts
from graphjson._debug.support.baseline import changes
from graphjson._debug.support.matrix import as_markdown, as_text, escaped
from graphjson._diagnostics import printable
from graphjson._serde.json_text import UnreadableText, decode
from graphjson._verify import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "--target", action="extend", nargs="+", required=True, metavar="GPU",
        help="cards such as a100, architectures such as sm90, or saved profiles",
    )  # fmt: skip
    parser.add_argument(
        "--cudnn", action="extend", nargs="+", default=[], metavar="VERSION",
        help="versions such as 9.15, which pip fetches once, or folders that hold a cuDNN (default: the installed one)",
    )  # fmt: skip
    parser.add_argument("--format", choices=["text", "json", "markdown"], default="text")
    parser.add_argument(
        "--baseline",
        metavar="FILE",
        help="list what changed since this JSON result, and fail if a verdict is worse, gone or has a new known bug",
    )


def main(arguments: argparse.Namespace) -> int:
    baseline = None if arguments.baseline is None else _read_baseline(arguments.baseline)
    batch = Batch(arguments)
    documents = {path: check(document) for path, document in batch}
    try:
        found = verdicts(documents, arguments.target, arguments.cudnn) if documents else []
    except (InstallationError, ProfileError) as error:
        raise UsageError(str(error)) from None
    if arguments.format == "json":
        print(json.dumps([asdict(verdict) for verdict in found], indent=2))
    else:
        sys.stdout.write(as_markdown(found) if arguments.format == "markdown" else as_text(found))

    statuses = [each.verdict for each in found]
    outcome = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses))) or "no verdicts"
    failed = not all(checked.is_valid for checked in documents.values())
    if baseline is not None:
        changed = changes(baseline, found, Path(arguments.baseline).parent)
        worse = sum(change.is_worse for change in changed)
        outcome = f"{outcome}; {counted(len(changed), 'change')}, {worse} for the worse"
        is_unmatched = sum(change.before is None for change in changed) == len(found)
        if is_unmatched:
            outcome += f"; nothing was compared, since {arguments.baseline} has none of these documents on these GPUs"
        failed = failed or is_unmatched or bool(worse)
        _print_changes([str(change) for change in changed], arguments.format)
    sys.stdout.flush()
    return batch.finish(outcome, failed=failed)


def _read_baseline(path: str) -> list[Verdict]:
    try:
        return TypeAdapter(list[Verdict]).validate_json(decode(Path(path).read_bytes()))
    except UnreadableText as unreadable:
        raise UsageError(f"{path}: {unreadable.finding.message}. {unreadable.finding.help}") from None
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = "".join(f"/{step}" for step in error["loc"])
        cause = f"{error['msg']}{f' at {where}' if where else ''}"
        raise UsageError(f"{path} is not a result of `graphjson support --format json`: {cause}") from None


def _print_changes(lines: list[str], format: str) -> None:
    if lines and format == "json":
        remark(*lines)  # standard output stays fit to be the next baseline
    elif lines:
        print("\nSince the baseline:" + "\n" * (format == "markdown"))
        for line in lines:
            print(f"- {escaped(line)}" if format == "markdown" else f"  {printable(line)}")
