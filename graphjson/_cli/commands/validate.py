"""graphjson validate"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from graphjson._backends.errors import InstallationError, ProfileError
from graphjson._cli import UsageError
from graphjson._cli.commands.explain import find_rules
from graphjson._cli.paths import Batch, add_paths
from graphjson._cli.project import Projects, add_cuda
from graphjson._cli.report import FORMATS, write_text
from graphjson._diagnostics import Diagnostic, Finding, counted
from graphjson._diagnostics.rules import ragged
from graphjson._ir import Graph
from graphjson._verify import Checked, check_graph, unknown_parts
from graphjson._verify.known_bugs import Version, dotted, parse_version
from graphjson._verify.known_bugs.record import spelled_out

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
        help="check against this cuDNN, not the document's: a version such as 9.15 or 91002, torch, or a folder",
    )  # fmt: skip
    add_cuda(parser)


def main(arguments: argparse.Namespace) -> int:
    ignored = {rule.code for words in arguments.ignore for word in words.split(",") for rule in find_rules(word)}
    check_values = None if arguments.inputs is None else _value_checker(arguments.inputs)
    schema = None
    if arguments.schema is not None:
        from graphjson._cli.team_schema import TeamSchema

        schema = TeamSchema(arguments.schema)
    batch = Batch(arguments)
    if len(arguments.cudnn) > 1:
        raise UsageError("validate takes one --cudnn; `graphjson support` compares several")
    projects, used = Projects(), set[str]()

    reported: list[Diagnostic] = []

    def report(diagnostics: Iterable[Diagnostic], source: str | None = None) -> None:
        reported.extend(kept := [found for found in diagnostics if found.code not in ignored])
        if arguments.format == "text":
            write_text(kept, sys.stdout, source)

    attention: dict[str, Graph] = {}
    for checked, version in _held_to_projects(batch, projects, arguments, used):
        more = _check_values(checked, version, check_values) if check_values and checked.is_valid else []
        if schema and checked.document.is_json and not checked.document.is_foreign:
            more += schema.check(checked.document.value)
        report(checked.diagnostics(more), checked.document.text)
        if checked.is_valid and any(node.op.is_attention for node in checked.analysis.resolved.nodes):
            attention[checked.document.file or ""] = checked.analysis.resolved
    if len(attention) > 1:
        from graphjson._analysis.backward import disagreements

        report(found.diagnostic(file=path) for path, found in disagreements(attention))
    if arguments.format != "text":
        sys.stdout.write(FORMATS[arguments.format](reported))

    sys.stdout.flush()
    totals = Counter(found.severity for found in reported)
    outcome = ", ".join(counted(totals[severity], severity) for severity in sorted(totals)) or "no findings"
    outcome += "".join(f"; held to the GPUs and cuDNN in {file}" for file in sorted(used))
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


def _held_to_projects(
    batch: Batch, projects: Projects, arguments: argparse.Namespace, used: set[str]
) -> Iterator[tuple[Checked, Version | None]]:
    """Gives each document with the version that it was held to. Options come before its project's settings."""
    for project, entries in groupby(batch, lambda entry: projects.of(entry[0])):
        documents = (check_graph(document) for _, document in entries)
        cudnn, cuda = next(iter(arguments.cudnn), project.cudnn), arguments.cuda or project.cuda
        if (project.targets and not arguments.target) or (project.cudnn and not arguments.cudnn):
            used.add(project.file)
        cudnn = cudnn and spelled_out(cudnn)
        version = parse_version(cudnn or "")
        if not (arguments.target or project.targets) and (version or cudnn is None):
            yield from (_held_to(checked, version) for checked in documents)
            continue
        from graphjson._backends.cudnn.frontend.targets import read_profile

        try:
            if arguments.target:
                from graphjson._debug.support.findings import add_answers

                asked = [_held_to(checked, version)[0] for checked in documents]
                yield from zip(asked, add_answers(asked, arguments.target, cudnn, cuda), strict=True)
            else:
                sms = [read_profile(target).sm_version for target in project.targets]
                version = version or (None if cudnn is None else _version_in(cudnn))
                yield from (_held_to(checked, version, sms) for checked in documents)
        except (InstallationError, ProfileError) as error:
            raise UsageError(f"{project.file}: " * (project.file in used) + str(error)) from None


def _version_in(place: str) -> Version:
    from graphjson._debug.support.probe import version_of
    from graphjson._debug.support.releases import find_release

    return version_of(find_release(place))


def _held_to(checked: Checked, version: Version | None, sms: Sequence[int] = ()) -> tuple[Checked, Version | None]:
    if version or sms:
        analysis = checked.analysis
        gpus: Sequence[int | None] = sms or [None]
        analysis.replace_known_bugs([found for sm in gpus for found in analysis.known_bugs(version, sm)])
    return checked, version
