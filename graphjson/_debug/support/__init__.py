"""Says which GPUs and which versions of cuDNN build a graph. It needs no GPU."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from graphjson._api import document_of
from graphjson._backends.cudnn.compiler.engine_choice import bugs_with
from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._builder.graph import Graph
from graphjson._debug.ask import Answer, Status
from graphjson._debug.support.probe import ask_cudnn
from graphjson._debug.support.releases import OLDEST_ASKED, Release, find_release
from graphjson._ir import graph as _graph
from graphjson._os.files import StrPath
from graphjson._verify import Checked, check, unknown_parts
from graphjson._verify.known_bugs import Stack, dotted, explain_refusal, parse_version, stack_of


@dataclass(frozen=True)
class Verdict:
    """What becomes of one graph on one GPU with one version of cuDNN.

    Attributes:
        file: The graph's path, or `graph N` for the graph in memory at position N.
        target: The GPU, as it was given.
        cudnn: The version that the verdict is for, such as "9.15.1".
        verdict: "builds" if cuDNN builds the graph as it is written, "split" if only graphjson runs it, "refused" if
            neither does or the graph is invalid, and "unknown" if cuDNN could not be asked or gave no answer.
        engine: cuDNN's engine, or for a split graph what runs its steps.
        workspace: The bytes of workspace.
        reason: Why the graph does not build as it is written, or why graphjson would not run one that does.
        needs_cudnn: The first version that lifts the limit, where that is known.
        known_bugs: The known bugs that the graph meets there. A plan that builds may still compute wrongly.
        python_engine: Where cuDNN's own engines refuse the graph, one of cudnn-frontend's Python engines that claims
            it. A program that uses `cudnn.pygraph` then runs the graph all the same.
    """

    __module__ = "graphjson"

    file: str
    target: str
    cudnn: str
    verdict: Status
    engine: str | None = None
    workspace: int | None = None
    reason: str = ""
    needs_cudnn: str | None = None
    known_bugs: tuple[str, ...] = ()
    python_engine: str | None = None


def support(
    graphs: Graph | StrPath | Iterable[Graph | StrPath],
    *,
    targets: StrPath | Iterable[StrPath],
    cudnn: StrPath | Iterable[StrPath] = (),
) -> list[Verdict]:
    """Asks cuDNN about each graph for each GPU, in worker processes. Verdicts are cached, and no GPU is needed.

    Args:
        graphs: Graphs or paths of documents, or one of them.
        targets: Names such as "a100" or "sm90", or paths of device profiles.
        cudnn: Versions such as "9.15", or folders that hold a cuDNN. pip fetches a missing version into the user's
            cache, after a notice on standard error. The default is the installed cuDNN.

    Returns:
        The verdicts by graph, then by target, then by version, each in the order given.

    Raises:
        OSError: A document cannot be read.
        ValueError: There is no target, or one is neither a known name nor a device profile.
        RuntimeError: cuDNN cannot be loaded or fetched.
    """
    sources = [graphs] if isinstance(graphs, Graph | str | os.PathLike) else list(graphs)
    names = [f"graph {n}" if isinstance(source, Graph) else os.fspath(source) for n, source in enumerate(sources)]
    checked = {name: check(document_of(source)) for name, source in zip(names, sources, strict=True)}
    return verdicts(checked, [os.fspath(target) for target in _several(targets)], _several(cudnn))


def _several(given: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def verdicts(documents: Mapping[str, Checked], targets: Sequence[str], cudnn: Sequence[StrPath]) -> list[Verdict]:
    """Does what `support` does, for checked documents by their names."""
    if not targets:
        raise ValueError("name at least one target")
    sms = {target: read_profile(target).sm_version for target in targets}
    obstacles = {name: _why_not_asked(checked) for name, checked in documents.items()}
    graphs = {name: checked.require() for name, checked in documents.items() if not obstacles[name]}
    columns: dict[str, dict[str, list[Answer]]] = {}
    for release in dict.fromkeys(map(find_release, cudnn) if cudnn else [Release()]):
        if release.too_old:
            version = dotted(release.too_old)
            rows = [
                [_from_table(graph, Stack(release.too_old, sm)) for sm in sms.values()] for graph in graphs.values()
            ]
        else:
            version, rows = ask_cudnn(list(graphs.values()), list(sms), release.folder)
        columns[version] = dict(zip(graphs, rows, strict=True))

    def verdict(name: str, position: int, target: str, version: str) -> Verdict:
        answer, bugs = obstacles[name] or columns[version][name][position], []
        if graph := graphs.get(name):
            stack = stack_of(graph)._replace(cudnn=parse_version(version), sm=sms[target])
            engine = answer.engine if answer.status == "builds" else None
            bugs = list(map(str, bugs_with(engine, graph.nodes, stack)))
        facts = answer.status, answer.engine, answer.workspace, answer.reason, answer.needs
        return Verdict(name, target, version, *facts, tuple(dict.fromkeys(bugs)), answer.python_engine)

    return [verdict(name, *target, version) for name in documents for target in enumerate(sms) for version in columns]


def _why_not_asked(checked: Checked) -> Answer | None:
    if not checked.is_valid:
        error = next(finding for finding in checked.findings if finding.is_error)
        return Answer("refused", reason=f"the graph is invalid: {error.rule.code} {error.message}")
    unknown = unknown_parts(checked.require())
    return Answer("unknown", reason=unknown[0].message) if unknown else None


def _from_table(graph: _graph.Graph, stack: Stack) -> Answer:
    if limit := explain_refusal(graph.nodes, stack._replace(any_implementation=True)):
        return Answer("refused", reason=f"{limit.reason}, according to the table of known limits", needs=limit.needs)
    return Answer(
        "unknown", reason=f"no cuDNN before {dotted(OLDEST_ASKED[:2])} can be asked, and no known limit applies"
    )
