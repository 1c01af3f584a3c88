"""Runs the stages of verification over a whole graph, in order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphjson._diagnostics import Finding, any_error
from graphjson._diagnostics.rules.attention import NEEDS_OTHER_GPU
from graphjson._ir import Graph, Node
from graphjson._ir.graph import copy_into, reachable, uids
from graphjson._ir.links import duplicate_uids, offset_cycles
from graphjson._passes.normalize import normalize, widen_index_vectors
from graphjson._verify.dataflow import Dataflow
from graphjson._verify.known_bugs import RULES, Version, check_known_bugs, dotted, stack_of
from graphjson._verify.known_bugs.toolchain import why_cudnn_unfit
from graphjson._verify.mixed_tokens import check_mixed_tokens
from graphjson._verify.nodes import Verifier
from graphjson._verify.precision import check_widened_weights
from graphjson._verify.ragged import check_shared_offsets


@dataclass
class Analysis:
    """Holds a filled-in copy of a graph and the findings about that copy. With an error, it is only partly filled."""

    resolved: Graph
    findings: list[Finding]
    #: The tensors and then the nodes of the graph that was given, and the copy of each in `resolved`.
    _originals: list[object]
    _copies: list[object]
    #: The nodes of `resolved` that the table of known bugs can be applied to.
    _verified: Sequence[Node] = ()

    def known_bugs(self, cudnn: Version | None = None, sm: int | None = None) -> list[Finding]:
        """Applies the table of known bugs for a GPU and a version, which by default is the document's."""
        stack = stack_of(self.resolved)
        if cudnn and cudnn != stack.cudnn:
            stack = stack._replace(cudnn=cudnn, any_implementation=True)
        findings = list(check_known_bugs(self._verified, stack._replace(sm=sm)))
        if sm and stack.cudnn and self._verified and (reason := why_cudnn_unfit(sm, stack.cudnn)):
            message, help = f"{reason}, not {dotted(stack.cudnn)}", "Use that release, or a newer GPU."
            findings.append(NEEDS_OTHER_GPU.at(None, ("nodes",), message, help))
        return findings

    def replace_known_bugs(self, findings: Iterable[Finding]) -> None:
        self.findings[:] = [*(f for f in self.findings if f.rule not in RULES), *dict.fromkeys(findings)]

    def origins(self) -> dict[object, object]:
        """Maps each tensor and node of the resolved graph to its original."""
        return dict(zip(self._copies, self._originals, strict=True))


def analyse(graph: Graph, *, is_complete: bool = True) -> Analysis:
    """Checks a copy of the graph and fills it in. A graph is incomplete if the reader had to skip a bad entry."""
    work = Graph()
    copies = copy_into(work, graph, reachable(graph, peer_stats=True))
    tensors, ragged, given_uids = list(copies.values()), [], set()
    for tensor in tensors:
        given_uids.add(tensor.uid)
        if tensor.ragged_offset is not None:
            ragged.append(tensor)
    findings: list[Finding] = []
    if None in given_uids or len(given_uids) < len(tensors):
        for tensor, uid in uids(tensors).items():
            tensor.uid = uid
        findings += duplicate_uids(tensors)
    if ragged:
        findings += offset_cycles(ragged)
    analysis = Analysis(work, findings, [*copies, *graph.nodes], [*tensors, *work.nodes])
    if findings:
        return analysis

    findings += normalize(work)
    widen_index_vectors(work, ragged)
    flow = Dataflow(work.nodes, tensors, ragged, is_complete=is_complete)
    if flow.nodes is not work.nodes:
        work.nodes[:] = flow.nodes
    findings += flow.findings
    verifier = Verifier(work.context, flow.rejected)
    for node in work.nodes:
        findings += verifier.verify(node)
    if work._declared:
        findings += verifier.verify_unused(work._declared)
    if ragged:
        findings += check_shared_offsets(filter(verifier.is_verified, ragged))
    is_sound = is_complete and not any_error(findings)
    if is_sound:
        findings += flow.check_unused(work._declared)
    # Attention's entries look at one node alone, so they hold even if the rest of the graph is in doubt.
    is_whole = is_sound and len(verifier.passed) == len(work.nodes)
    analysis._verified = verifier.passed if is_whole else [node for node in verifier.passed if node.op.is_attention]
    findings += check_known_bugs(analysis._verified, stack_of(work), verifier.facts)
    if is_whole and len(work.nodes) > 1:
        findings += check_widened_weights(work)
    if is_whole and ragged:
        findings += check_mixed_tokens(work)
    work._declared, work._index = [], None
    return analysis
