"""The stages of verification, in order."""

from dataclasses import dataclass
from operator import attrgetter

from graphjson._diagnostics import Finding, any_error
from graphjson._ir.graph import Graph, copy_into, reachable, uids
from graphjson._ir.links import duplicate_uids, offset_cycles
from graphjson._ir.tensor import Tensor
from graphjson._passes.normalize import COLLIDING_KINDS, may_have_lost_port, restore
from graphjson._support.gc import collector_paused
from graphjson._verify.dataflow import Dataflow
from graphjson._verify.known_bugs import known_faults
from graphjson._verify.nodes import Verifier
from graphjson._verify.ragged import check_shared_offsets, widen_index_vectors

_uid = attrgetter("uid")


@dataclass
class Analysis:
    """The subjects of `findings` belong to `resolved`, which is whole only if none of them is an error."""

    resolved: Graph
    findings: list[Finding]
    #: The tensors and then the nodes of the graph that was given, and what stands for each in `resolved`.
    _originals: list[object]
    _counterparts: list[object]

    def origins(self) -> dict[object, object]:
        """The original of each tensor and node of the resolved graph."""
        return dict(zip(self._counterparts, self._originals, strict=True))


def analyse(graph: Graph, *, is_whole: bool = True, may_share: bool = False) -> Analysis:
    """Check a copy of the graph and fill it in. One that is not whole lacks the entries that could not be read.

    With `may_share`, a graph that has nothing to fill in lends its nodes and tensors, which saves copying them.
    """
    with collector_paused():
        originals = list(reachable(graph, peer_stats=True))
        is_shared = may_share and _is_settled(graph, originals)
        if is_shared:
            work, tensors = Graph(graph.nodes, graph.context), originals
            work._envelope = graph._envelope
        else:
            work = Graph()
            tensors = list(copy_into(work, graph, originals).values())
            if None in map(_uid, tensors):
                for tensor, uid in uids(tensors).items():
                    tensor.uid = uid
        findings: list[Finding] = []
        analysis = Analysis(work, findings, [*originals, *graph.nodes], [*tensors, *work.nodes])
        ragged = [tensor for tensor in tensors if tensor.ragged_offset is not None]
        findings += (*duplicate_uids(tensors), *offset_cycles(ragged))
        if findings:
            return analysis
        if not is_shared:
            findings += restore(work)
            widen_index_vectors(work, ragged, [node for node in work.nodes if node.op.is_attention])

        flow = Dataflow(work.nodes, tensors, ragged, is_whole=is_whole)
        work.nodes = flow.nodes
        findings += flow.findings
        verifier = Verifier(work.context, work._envelope.cudnn_backend_version, flow.doubtful)
        for found in map(verifier.verify, work.nodes):
            findings += found
        findings += verifier.verify_unused(work)
        findings += check_shared_offsets(filter(verifier.is_sound, ragged))
        if is_whole and not any_error(findings):
            findings += flow.check_use(work._declared)
            if not verifier.skipped_any:
                findings += known_faults(work)
        work._declared = []
        return analysis


def _is_settled(graph: Graph, tensors: list[Tensor]) -> bool:
    """Whether the stages are sure to change nothing in the graph's nodes and tensors."""
    for tensor in tensors:
        dim, stride = tensor.dim, tensor.stride
        is_filled = (
            tensor.data_type and tensor.uid is not None and dim and stride and type(dim) is type(stride) is tuple
        )
        if not is_filled or tensor.ragged_offset is not None or (tensor.scalar is not None and len(dim) == 1):
            return False
    ops = {id(node.op): node.op for node in graph.nodes}.values()
    if graph._declared or any(op.is_attention or op.lacks_compute_type() for op in ops):
        return False
    return COLLIDING_KINDS.isdisjoint(map(type, ops)) or not any(
        may_have_lost_port(node) for node in graph.nodes if type(node.op) in COLLIDING_KINDS
    )
