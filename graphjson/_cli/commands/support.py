"""graphjson support"""

import argparse
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from graphjson._cli import UsageError, remark, say
from graphjson._cli.paths import Batch, add_paths
from graphjson._cli.project import Projects, add_cuda
from graphjson._cli.report import write_text
from graphjson._debug.support import Verdict, verdicts
from graphjson._debug.support.baseline import changes
from graphjson._debug.support.matrix import escaped, matrix_as_markdown, matrix_as_text
from graphjson._debug.support.overview import overview_as_markdown, overview_as_text
from graphjson._diagnostics import counted
from graphjson._serde.json_text import UnreadableText, decode
from graphjson._verify import Checked, check_graph

_MOST_IN_FULL = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "--target", action="extend", nargs="+", default=[], metavar="GPU",
        help="cards such as a100, architectures such as sm90, or saved profiles (default: [tool.graphjson]'s)",
    )  # fmt: skip
    parser.add_argument(
        "--cudnn", action="extend", nargs="+", default=[], metavar="VERSION",
        help="versions such as 9.15 or 91002, which pip fetches once, torch, or folders (default: the installed cuDNN)",
    )  # fmt: skip
    add_cuda(parser)
    parser.add_argument("--format", choices=["text", "json", "markdown"], default="text")
    parser.add_argument("--details", action="store_true", help="give each document in full, however many there are")
    parser.add_argument("--strict", action="store_true", help="fail unless every cell builds with no known bug")
    parser.add_argument(
        "--baseline",
        metavar="FILE",
        help="list what changed since this JSON result, and fail if a verdict is worse, gone or has a new known bug",
    )


def main(arguments: argparse.Namespace) -> int:
    baseline = None if arguments.baseline is None else _read_baseline(arguments.baseline)
    batch = Batch(arguments)
    documents, has_strays = _documents(batch)
    found = verdicts(documents, *_chosen(arguments, documents)) if documents else []
    if arguments.format == "json":
        print(json.dumps([asdict(verdict) for verdict in found], indent=2))
    elif len(documents) > _MOST_IN_FULL and not arguments.details:
        sys.stdout.write(overview_as_markdown(found) if arguments.format == "markdown" else overview_as_text(found))
    else:
        sys.stdout.write(matrix_as_markdown(found) if arguments.format == "markdown" else matrix_as_text(found))

    statuses = [each.verdict for each in found]
    outcome = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses))) or "no verdicts"
    if bugs := sum(bool(each.known_bugs) for each in found if each.verdict != "refused"):
        outcome += f"; {bugs} with a known bug"
    failed = has_strays or not all(checked.is_valid for checked in documents.values())
    failed |= arguments.strict and any(each.verdict != "builds" or each.known_bugs for each in found)
    if baseline is None:
        return batch.finish(outcome, failed=failed)
    change, is_worse = _since(baseline, found, arguments.baseline, arguments.format)
    return batch.finish(f"{outcome}; {change}", failed=failed or is_worse)


def _documents(batch: Batch) -> tuple[dict[str, Checked], bool]:
    """Returns the graph documents by path, and whether any other file was named."""
    documents, has_strays = {}, False
    for path, document in batch:
        if document.is_checkable or (document.is_json and not document.is_foreign):
            documents[path] = check_graph(document)
            continue
        has_strays = True
        write_text(check_graph(document).diagnostics(), sys.stderr, document.text)
        if path.endswith(".py"):
            remark(f"To get the graphs of a program, run: graphjson capture -o graphs -- python {path}")
    return documents, has_strays


def _chosen(arguments: argparse.Namespace, paths: Iterable[str]) -> tuple[list[str], list[str], str]:
    """Returns the targets, the versions of cuDNN and the CUDA. What no option gives comes from the project."""
    choices = {
        (
            tuple(arguments.target or project.targets),
            tuple(arguments.cudnn or filter(None, [project.cudnn])),
            arguments.cuda or project.cuda,
        )
        for project in map(Projects().of, paths)
    }
    if len(choices) > 1:
        raise UsageError("the documents belong to projects with different [tool.graphjson]; ask about one at a time")
    ((targets, cudnn, cuda),) = choices
    if not targets:
        raise UsageError("name the GPUs with --target, or as targets in [tool.graphjson] of pyproject.toml")
    return list(targets), list(cudnn), cuda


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


def _since(baseline: list[Verdict], found: list[Verdict], path: str, format: str) -> tuple[str, bool]:
    """Prints what has changed since the baseline. Returns a summary, and whether that fails the command."""
    changed = changes(baseline, found, Path(path).parent)
    if format == "json":
        remark(*map(str, changed))  # standard output stays fit to be the next baseline
    elif changed and format == "markdown":
        print("\nSince the baseline:\n", *(f"- {escaped(str(change))}" for change in changed), sep="\n")
    elif changed:
        say("", "Since the baseline:", *(f"  {change}" for change in changed))
    worse = sum(change.is_worse for change in changed)
    summary = f"{counted(len(changed), 'change')}, {worse} for the worse"
    if sum(change.before is None for change in changed) == len(found):
        return f"{summary}; nothing was compared, since {path} has none of these documents on these GPUs", True
    return summary, bool(worse)
