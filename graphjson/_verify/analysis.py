"""The stages of verification, in order."""

from dataclasses import dataclass

from graphjson._diagnostics import Finding, any_error
from graphjson._gc import collector_paused
from graphjson._graph import Graph, copy_into, uids
from graphjson._links import duplicate_uids, offset_cycles
from graphjson._ops.base import Node
from graphjson._tensor import Tensor
from graphjson._verify.dataflow import Dataflow
from graphjson._verify.known_faults import known_faults
from graphjson._verify.nodes import Verifier
from graphjson._verify.ragged import check_shared_offsets, widen_index_vectors
from graphjson._verify.restore import restore


@dataclass
class Analysis:
    """The subjects of `findings` belong to `resolved`, which is whole only if none of them is an error."""

    resolved: Graph
    findings: list[Finding]
    _copies: dict[Tensor, Tensor]
    _node_pairs: tuple[list[Node], list[Node]]

    def origins(self) -> dict[object, object]:
        """The original of each tensor and node of the resolved graph."""
        origins: dict[object, object] = {copy: tensor for tensor, copy in self._copies.items()}
        return origins | dict(zip(*self._node_pairs, strict=True))


def analyse(graph: Graph, *, is_whole: bool = True) -> Analysis:
    """Check a copy of the graph and fill it in. One that is not whole lacks the entries that could not be read."""
    with collector_paused():
        work = Graph()
        copies = copy_into(work, graph)
        analysis = Analysis(work, [], copies, (list(work.nodes), list(graph.nodes)))
        findings, tensors = analysis.findings, list(copies.values())
        ragged = [tensor for tensor in tensors if tensor.ragged_offset is not None]
        findings += (*duplicate_uids(tensors), *offset_cycles(ragged))
        if findings:
            return analysis
        _normalize(tensors)
        attention = [node for node in work.nodes if node.op.is_attention]
        findings += restore(work)
        widen_index_vectors(work, ragged, attention)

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


def _normalize(tensors: list[Tensor]) -> None:
    """A graph made in Python may lack uids, and may hold lists for tuples."""
    for tensor in tensors:
        if tensor.uid is None or type(tensor.dim) is not tuple or type(tensor.stride) is not tuple:
            break
    else:
        return
    for tensor, uid in uids(tensors).items():
        tensor.uid, tensor.dim, tensor.stride = uid, tuple(tensor.dim), tuple(tensor.stride)
