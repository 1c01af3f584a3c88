"""graphjson validate"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from graphjson._cli import UsageError, counted
from graphjson._cli.commands.explain import find_rule
from graphjson._cli.paths import Batch, add_paths
from graphjson._cli.report import FORMATS, write_text
from graphjson._diagnostics import Diagnostic, Finding
from graphjson._diagnostics.rules import ragged
from graphjson._ir import Graph
from graphjson._verify import Checked, check, unknown_parts
from graphjson._verify.known_bugs import Version, dotted, parse_version

#: Returns the findings about a tensor file, and the tensors that it gives values for.
_ValueChecker = Callable[[Graph], tuple[list[Finding], Container[object]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--format", choices=["text", *FORMATS], default="text")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="leave out a rule; repeat it, or use commas"
    )
    parser.add_argument("--inputs", metavar="FILE", help="check the offsets, lengths and page tables in a tensor file")
    parser.add_argument("--schema", metavar="FILE", help="also apply your own JSON Schema")
    parser.add_argument(
        "--target", action="append", default=[], metavar="GPU",
        help="have cuDNN compile for a card (a100), an architecture (sm90) or a saved profile; repeatable",
    )  # fmt: skip
    parser.add_argument(
        "--cudnn", action="append", default=[], metavar="VERSION",
        help="check against this cuDNN, not the document's: a version such as 9.15, or a folder that holds one",
    )  # fmt: skip


def main(arguments: argparse.Namespace) -> int:
    ignored = {find_rule(code).code for codes in arguments.ignore for code in codes.split(",")}
    check_values = None if arguments.inputs is None else _value_checker(arguments.inputs)
    schema = None
    if arguments.schema is not None:
        from graphjson._cli.team_schema import TeamSchema

        schema = TeamSchema(arguments.schema)
    batch = Batch(arguments)
    if len(arguments.cudnn) > 1:
        raise UsageError("validate takes one --cudnn; `graphjson support` compares several")
    documents = (check(document) for _, document in batch)

    reported: list[Diagnostic] = []
    for checked, version in _held_to_cudnn(documents, arguments.target, next(iter(arguments.cudnn), None)):
        more = _check_values(checked, version, check_values) if check_values and checked.is_valid else []
        if schema and checked.document.is_json and not checked.document.is_foreign:
            more += schema.check(checked.document.value)
        diagnostics = [found for found in checked.diagnostics(more) if found.code not in ignored]
        if arguments.format == "text":
            write_text(diagnostics, sys.stdout, checked.document.text)
        reported += diagnostics
    if arguments.format != "text":
        sys.stdout.write(FORMATS[arguments.format](reported))

    sys.stdout.flush()
    totals = Counter(found.severity for found in reported)
    outcome = ", ".join(counted(totals[severity], severity) for severity in sorted(totals)) or "no findings"
    return batch.finish(outcome, failed=bool(totals["error"] or (arguments.strict and totals["warning"])))


def _check_values(checked: Checked, version: Version | None, check_values: _ValueChecker) -> list[Finding]:
    """Checks the inputs' values, and drops the warnings that they or the version of cuDNN settle."""
    graph, findings = checked.require(), checked.analysis.findings
    if unknown := unknown_parts(graph):
        return [finding for finding in unknown if finding not in findings]
    if version:  # the value checks read the version from the graph
        graph._envelope = replace(graph._envelope, cudnn_backend_version=dotted(version))
    found, given = check_values(graph)
    findings[:] = [f for f in findings if not (f.rule is ragged.OFFSETS_MAY_WRAP and f.subject in given)]
    return found


def _value_checker(path: str) -> _ValueChecker:
    from graphjson._arrays.tensor_files import read_tensors
    from graphjson._inputs.index_checks import check_inputs

    arrays = read_tensors(path)
    return lambda graph: (
        check_inputs(graph, arrays),
        {t for t in graph.inputs if {str(t.uid), t.name} & arrays.keys()},
    )


def _held_to_cudnn(
    documents: Iterable[Checked], targets: list[str], cudnn: str | None
) -> Iterable[tuple[Checked, Version | None]]:
    """Applies `--target` and `--cudnn`, and gives each document with the version that it was held to."""
    version = parse_version(cudnn or "")
    if not targets and (version or cudnn is None):
        return (_held_to(checked, version) for checked in documents)
    from graphjson._backends.cudnn.frontend.libraries import InstallationError
    from graphjson._backends.cudnn.frontend.targets import ProfileError
    from graphjson._debug.support.findings import add_answers
    from graphjson._debug.support.probe import ask_cudnn
    from graphjson._debug.support.releases import find_release

    try:
        if not targets:
            return _held_to_cudnn(documents, [], ask_cudnn([], [], find_release(cudnn).folder).cudnn)
        documents = [_held_to(checked, version)[0] for checked in documents]
        return zip(documents, add_answers(documents, targets, cudnn), strict=True)
    except (InstallationError, ProfileError) as error:
        raise UsageError(str(error)) from None


def _held_to(checked: Checked, version: Version | None) -> tuple[Checked, Version | None]:
    if version:
        checked.analysis.replace_known_bugs(checked.analysis.known_bugs(version))
    return checked, version
