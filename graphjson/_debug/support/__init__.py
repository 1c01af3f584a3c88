"""Says which GPUs and which versions of cuDNN build a graph. It needs no GPU."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from graphjson._api import document_of
from graphjson._backends.cudnn.compiler.engine_choice import bugs_with
from graphjson._backends.cudnn.frontend.libraries import OLDEST_CUDNN
from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._backends.errors import InstallationError
from graphjson._builder.graph import Graph
from graphjson._debug.ask import Answer, Status
from graphjson._debug.support.probe import Answers, TooOld, ask_cudnn, ask_oldest
from graphjson._debug.support.releases import CudnnName, CudnnRelease, find_release
from graphjson._ir import graph as _graph
from graphjson._os.files import StrPath
from graphjson._verify import Checked, check_graph, unknown_parts
from graphjson._verify.known_bugs import Stack, Version, dotted, explain_refusal, matches, parse_version, stack_of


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
        known_bugs: The known bugs that the graph meets there, and, if no version was chosen, with the cuDNN that its
            document names. A plan that builds may still compute wrongly.
        python_engine: Where cuDNN's own engines refuse the graph, one of cudnn-frontend's Python engines that claims
            it. A program that uses `cudnn.pygraph` then runs the graph all the same.
        cuda: The major version of the CUDA that this cuDNN was built for, or None if it was not asked.
        nvrtc: The version of the NVRTC that compiled its kernels, such as "12.8".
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
    cuda: str | None = None
    nvrtc: str | None = None


def support(
    graphs: Graph | StrPath | Iterable[Graph | StrPath],
    *,
    targets: StrPath | Iterable[StrPath],
    cudnn: int | StrPath | Iterable[int | StrPath] = (),
    cuda: int | str | None = None,
) -> list[Verdict]:
    """Asks cuDNN about each graph for each GPU, in worker processes. Verdicts are cached, and no GPU is needed.

    Args:
        graphs: Graphs or paths of documents, or one of them.
        targets: Names such as "a100" or "sm90", or paths of device profiles.
        cudnn: Versions such as "9.15" or 91002, "torch" for PyTorch's, or folders that hold a cuDNN. pip fetches what
            is missing into the user's cache, after a notice on standard error. The default is the installed cuDNN.
        cuda: 12 or 13, or a version of NVRTC such as "12.8". The default is that of the installed libraries.

    Returns:
        The verdicts by graph, then by target, then by version, each in the order given.

    Raises:
        OSError: A document cannot be read.
        ValueError: There is no target, or one is neither a known name nor a device profile.
        RuntimeError: cuDNN cannot be loaded or fetched.
    """
    sources = [graphs] if isinstance(graphs, Graph | str | os.PathLike) else list(graphs)
    names = [f"graph {n}" if isinstance(source, Graph) else os.fspath(source) for n, source in enumerate(sources)]
    checked = {name: check_graph(document_of(source)) for name, source in zip(names, sources, strict=True)}
    gpus = [targets] if isinstance(targets, str | os.PathLike) else targets
    releases = [cudnn] if isinstance(cudnn, int | str | os.PathLike) else list(cudnn)
    return verdicts(checked, [os.fspath(target) for target in gpus], releases, str(cuda or ""))


def verdicts(
    documents: Mapping[str, Checked], targets: Sequence[str], cudnn: Sequence[CudnnName], cuda: str = ""
) -> list[Verdict]:
    """Does what `support` does, for checked documents by their names."""
    if not targets:
        raise ValueError("name at least one target")
    sms = {target: read_profile(target).sm_version for target in targets}
    obstacles = {name: _why_not_asked(checked) for name, checked in documents.items()}
    graphs = {name: checked.require() for name, checked in documents.items() if not obstacles[name]}
    releases = dict.fromkeys([find_release(name, cuda) for name in cudnn] or [find_release(None, cuda)])
    asked = (_ask(list(graphs.values()), sms, release) for release in releases)
    columns = {(each.cudnn, each.cuda, each.nvrtc): dict(zip(graphs, each.rows, strict=True)) for each in asked}

    def verdict(name: str, position: int, target: str, column: tuple[str, str | None, str | None]) -> Verdict:
        answer, bugs = obstacles[name] or columns[column][name][position], []
        if graph := graphs.get(name):
            stack = stack_of(graph)._replace(cudnn=parse_version(column[0]), sm=sms[target])
            engine = answer.engine if answer.status == "builds" else None
            bugs = list(map(str, bugs_with(engine, graph.nodes, stack)))
            bugs += [] if cudnn else _bugs_where_written(graph, stack)
        facts = answer.status, answer.engine, answer.workspace, answer.reason, answer.needs
        return Verdict(name, target, column[0], *facts, tuple(dict.fromkeys(bugs)), answer.python_engine, *column[1:])

    return [verdict(name, *target, column) for name in documents for target in enumerate(sms) for column in columns]


def _bugs_where_written(graph: _graph.Graph, asked: Stack) -> list[str]:
    """Returns the bugs that only the document's own cuDNN has, which an answer from another must not seem to clear."""
    if not (written := stack_of(graph).cudnn):
        return []
    shared = {match.entry for match in matches(graph.nodes, asked)}
    bugs = (match for match in bugs_with(None, graph.nodes, asked._replace(cudnn=written)) if match.entry not in shared)
    return [str(match).replace("cuDNN", f"the document's cuDNN {dotted(written)}", 1) for match in bugs]


def _ask(graphs: Sequence[_graph.Graph], sms: Mapping[str, int], release: CudnnRelease) -> Answers:
    """For a version that cannot be asked, this gives what the table knows, and what the oldest that can be answers."""
    try:
        return ask_cudnn(graphs, list(sms), release)
    except TooOld as error:
        version: Version = error.args[0]
    try:
        oldest = ask_oldest(graphs, list(sms), release.cuda)
        hints = [[_as_hint(oldest.cudnn, answer) for answer in row] for row in oldest.rows]
    except InstallationError as error:
        hints = [[f"nor could {dotted(OLDEST_CUDNN[:2])} be asked here ({error})"] * len(sms)] * len(graphs)
    rows = []
    for graph, row in zip(graphs, hints, strict=True):
        known = (_from_table(graph, Stack(version, sm)) for sm in sms.values())
        rows.append([replace(each, reason=f"{each.reason}; {hint}") for each, hint in zip(known, row, strict=True)])
    return Answers(dotted(version), rows)


def _as_hint(version: str, answer: Answer) -> str:
    outcome = {"builds": "builds it", "unknown": f"gives no answer: {answer.reason}"}
    return f"cuDNN {version} {outcome.get(answer.status, f'refuses it: {answer.reason}')}"


def _why_not_asked(checked: Checked) -> Answer | None:
    if not checked.is_valid:
        error = next(finding for finding in checked.findings if finding.is_error)
        if not checked.document.is_checkable:
            return Answer("unknown", reason=f"it is not a graph document: {error.rule.code} {error.message}")
        return Answer("refused", reason=f"the graph is invalid: {error.rule.code} {error.message}")
    unknown = unknown_parts(checked.require())
    return Answer("unknown", reason=unknown[0].message) if unknown else None


def _from_table(graph: _graph.Graph, stack: Stack) -> Answer:
    unasked = f"no cuDNN before {dotted(OLDEST_CUDNN[:2])} can be asked"
    if limit := explain_refusal(graph.nodes, stack._replace(any_implementation=True)):
        reason = f"{limit.reason}, according to the table of known limits; {unasked}"
        return Answer("refused", reason=reason, needs=limit.needs)
    return Answer("unknown", reason=f"no known limit applies, but {unasked}")
