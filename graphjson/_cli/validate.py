"""graphjson validate"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from graphjson._cli import UsageError, counted
from graphjson._cli.explain import find_rule
from graphjson._cli.paths import Batch, add_paths
from graphjson._cli.report import FORMATS, write_text
from graphjson._diagnostics import Diagnostic, Finding
from graphjson._ir import Graph
from graphjson._serde.document import Document
from graphjson._verify import Checked, check, unknown_parts

_Examined = tuple[Checked, list[Finding]]
_ValueChecker = Callable[[Graph], list[Finding]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--format", choices=["text", *FORMATS], default="text")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="leave out a rule; repeat it, or use commas"
    )
    parser.add_argument("--inputs", metavar="FILE", help="check the offsets, lengths and page tables in a tensor file")
    parser.add_argument("--schema", metavar="FILE", help="also apply your own JSON Schema")
    parser.add_argument("--target", metavar="GPU", help="ask cuDNN to compile for h100, h200 or a saved profile")


def main(arguments: argparse.Namespace) -> int:
    ignored = {find_rule(code).code for codes in arguments.ignore for code in codes.split(",")}
    check_values = None if arguments.inputs is None else _value_checker(arguments.inputs)
    schema = None
    if arguments.schema is not None:
        from graphjson._cli.team_schema import TeamSchema

        schema = TeamSchema(arguments.schema)
    batch = Batch(arguments)
    examined: Iterable[_Examined] = (_examine(document, check_values) for _, document in batch)
    if arguments.target is not None:
        examined = _with_support_queries(list(examined), arguments.target)

    reported: list[Diagnostic] = []
    for checked, more in examined:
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


def _examine(document: Document, check_values: _ValueChecker | None) -> _Examined:
    checked = check(document)
    if check_values is None or not checked.is_valid:
        return checked, []
    return checked, unknown_parts(checked.require()) or check_values(checked.require())


def _value_checker(path: str) -> _ValueChecker:
    from graphjson._runtime.tensor_files import read_tensors
    from graphjson._values.index_checks import check_inputs

    arrays = read_tensors(path)
    return lambda graph: check_inputs(graph, arrays)


def _with_support_queries(examined: list[_Examined], target: str) -> Iterator[_Examined]:
    from graphjson._backends.cudnn.frontend.libraries import InstallationError
    from graphjson._backends.cudnn.frontend.targets import ProfileError
    from graphjson._backends.cudnn.probe import ask_cudnn

    valid = {index: checked.require() for index, (checked, _) in enumerate(examined) if checked.is_valid}
    findings = {index: unknown_parts(graph) for index, graph in valid.items()}
    asked = [index for index, unknown in findings.items() if not unknown]
    try:
        findings |= zip(asked, ask_cudnn([valid[index] for index in asked], target), strict=True)
    except (InstallationError, ProfileError) as error:
        raise UsageError(str(error)) from None
    for index, (checked, more) in enumerate(examined):
        yield checked, list(dict.fromkeys(more + findings.get(index, [])))
