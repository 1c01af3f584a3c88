"""Splits a graph into parts for cuDNN and runs of glue for generated kernels.

An anchor is a node that only cuDNN can compute. Each is offered to cuDNN with the nodes that follow from it, and
every node is offered at most a few times, so the questions grow with the graph and no faster.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from graphjson import _interpreter as reference
from graphjson._backends.cudnn.codegen import View, refusal
from graphjson._backends.cudnn.compiler.allowlist import distrust
from graphjson._backends.cudnn.compiler.decompose import Rewritten
from graphjson._backends.cudnn.compiler.fold_batches import fold_batches
from graphjson._backends.cudnn.compiler.legalize import Restaged, restagings
from graphjson._backends.cudnn.compiler.subgraphs import Part, cut
from graphjson._backends.cudnn.compiler.support_query import Oracle
from graphjson._backends.cudnn.frontend.engines import Built, Refusal, ask
from graphjson._backends.cudnn.frontend.lowering import Inexpressible
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Tensor, report
from graphjson._ir.graph import with_offsets

#: Bounds the cost of the questions about one anchor.
_MOST_FUSED = 50
_GLUE = frozenset({"POINTWISE", "REDUCTION", "CONCATENATE", "SLICE", "TRANSPOSE", "RESHAPE"})
_FUSIBLE = frozenset({"POINTWISE", "REDUCTION", "BLOCK_SCALE_QUANTIZE"})
_ONLY_DOUBTED = (
    "cuDNN takes this node. `--no-split` gives it the graph as it is written, and `run --no-split --check` also "
    "compares the result with the reference."
)
_RUNS_NOWHERE = "Change what the message names. The reference cannot run this node either."


@dataclass(frozen=True)
class Fused:
    part: Part
    plan: Built
    why: str


@dataclass
class Split:
    #: In the order in which they run. A list of nodes is a run of glue.
    stages: list[Fused | list[Node]] = field(default_factory=list)
    #: Why glue did not go to cuDNN, where it was considered.
    reasons: dict[Node, str] = field(default_factory=dict)
    #: The node of the document that each node stands for.
    origins: dict[Node, Node] = field(default_factory=dict)
    views: dict[Tensor, View] = field(default_factory=dict)
    #: The nodes that cannot run.
    refusals: list[Finding] = field(default_factory=list)


def split(rewritten: Rewritten, oracle: Oracle) -> Split:
    return _Splitter(rewritten, oracle).run()


def _reads(node: Node) -> Iterator[Tensor]:
    offsets = filter(None, (tensor.ragged_offset for tensor in node.outputs.values()))
    yield from with_offsets([*node.inputs.values(), *offsets])


class _Splitter:
    def __init__(self, rewritten: Rewritten, oracle: Oracle) -> None:
        self.graph, self.views, self.oracle = rewritten.graph, dict(rewritten.views), oracle
        self.result = Split(origins=dict(rewritten.origins), views=self.views)
        self.producers = {t: n for n in self.graph.nodes for t in n.outputs.values()}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        #: For each node that has no stage yet, the tensors that it still waits for.
        self.waiting: dict[Node, set[Tensor]] = {}
        self.ready_glue: deque[Node] = deque()
        self.ready_anchors: deque[Node] = deque()
        for node in self.graph.nodes:
            for tensor in _reads(node):
                self.readers[tensor].append(node)
            self.waiting[node] = {tensor for tensor in _reads(node) if tensor in self.producers}
            self._enqueue_if_ready(node)

    def run(self) -> Split:
        while self.ready_glue or self.ready_anchors:
            node = (self.ready_glue or self.ready_anchors).popleft()
            if node not in self.waiting:
                continue
            if node.tag == "BLOCK_SCALE_DEQUANTIZE" and self.readers[node["Y"]]:
                self._finish([node])  # its result cannot be stored, so each reader takes the node along
            elif self._is_glue(node):
                self._add_glue([node])
                self._finish([node])
            else:
                self._place(node)
        return self.result

    def _dequantizers(self, node: Node) -> list[Node]:
        sources = dict.fromkeys(self.producers.get(tensor) for tensor in node.inputs.values())
        return [source for source in sources if source and source.tag == "BLOCK_SCALE_DEQUANTIZE"]

    def _is_glue(self, node: Node) -> bool:
        return refusal(node) is None and not self._dequantizers(node)

    def _enqueue_if_ready(self, node: Node) -> None:
        if not self.waiting[node]:
            (self.ready_glue if self._is_glue(node) else self.ready_anchors).append(node)

    def _finish(self, nodes: list[Node]) -> None:
        for node in [node for node in nodes if self.waiting.pop(node, None) is not None]:
            for tensor in node.outputs.values():
                for reader in self.readers[tensor]:
                    if reader in self.waiting:
                        self.waiting[reader].discard(tensor)
                        self._enqueue_if_ready(reader)

    def _add_glue(self, nodes: list[Node]) -> None:
        stages = self.result.stages
        if stages and isinstance(stages[-1], list):
            stages[-1] += nodes
        elif nodes:
            stages.append(list(nodes))

    def _cut(self, nodes: list[Node]) -> Part:
        inside = set(nodes)
        results = [tensor for node in nodes if node.tag != "BLOCK_SCALE_DEQUANTIZE" for tensor in node.outputs.values()]
        stored = {
            tensor for tensor in results if not (self.readers[tensor] and inside.issuperset(self.readers[tensor]))
        }
        return fold_batches(cut(nodes, self.graph.context, stored))

    def _followers(self, anchor: Node) -> list[Node]:
        """The nodes that wait for nothing but the anchor and each other, and that cuDNN might fuse."""
        nodes, made = [anchor], set(anchor.outputs.values())
        for node in nodes:
            for reader in (reader for tensor in node.outputs.values() for reader in self.readers[tensor]):
                is_open = reader.tag in _FUSIBLE and reader not in nodes and self.waiting[reader] <= made
                views = (self.views[tensor] for tensor in reader.inputs.values() if tensor in self.views)
                if is_open and len(nodes) < _MOST_FUSED and all(view.suits_cudnn for view in views):
                    nodes.append(reader)
                    made.update(reader.outputs.values())
        return nodes[1:]

    def _grow(self, core: list[Node], followers: list[Node]) -> list[Node]:
        """The core with each follower that cuDNN takes, one question apiece."""
        nodes, made = list(core), set(core[-1].outputs.values())
        for node in followers:
            if not self.waiting[node] <= made:
                self.result.reasons[node] = "it follows a node that is not fused"
            elif objection := self.oracle.objection(self._cut([*nodes, node])):
                self.result.reasons[node] = objection
            else:
                nodes.append(node)
                made.update(node.outputs.values())
        return nodes

    def _offers(self, core: list[Node]) -> Iterator[list[Node]]:
        """What to offer cuDNN, the most first. All at once can succeed where the core alone would not."""
        if followers := self._followers(core[-1]):
            yield core + followers
            if not self.oracle.objection(self._cut(core)):
                yield self._grow(core, followers)
        yield core

    def _place(self, anchor: Node) -> None:
        result, dequantizers, objections = self.result, self._dequantizers(anchor), []
        for form in chain([Restaged(anchor, self.views)], () if dequantizers else restagings(anchor, self.views)):
            for nodes in self._offers([*dequantizers, form.node]):
                part = self._cut(nodes)
                if isinstance(answer := self.oracle.plan(part), Built):
                    copies = form.before + form.after
                    result.origins |= dict.fromkeys([form.node, *copies], result.origins[anchor])
                    result.reasons |= dict.fromkeys(copies, "cuDNN needs an operand in another form")
                    why = "on its own" if nodes[-1] is form.node else "with what cuDNN fuses onto it"
                    self._add_glue(form.before)
                    result.stages.append(Fused(part, answer, f"{why}, on converted operands" if copies else why))
                    self._add_glue(form.after)
                    self._finish([anchor, *nodes])
                    return
            objections.append(str(answer))
        self._refuse(anchor, objections)
        self._finish([anchor])

    def _refuse(self, anchor: Node, objections: list[str]) -> None:
        message, origin, help = objections[0], self.result.origins[anchor], None
        if objections[-1] != message:
            message += f"; with its operands converted, {objections[-1]}"
        if anchor.tag in _GLUE:
            message += f"; and {refusal(anchor) or 'it reads a result that cannot be stored'}"
        elif "Index" in anchor:
            message += "; and generated kernels cannot give an Index, whose encoding cuDNN does not specify"
        if self._is_only_doubted([*self._dequantizers(anchor), anchor]):
            help = _ONLY_DOUBTED
        elif reference.refusals(Graph([origin])):
            help = _RUNS_NOWHERE
        self.result.refusals.append(report(backends.NOT_ON_GPU, origin, "tag", message, help))

    def _is_only_doubted(self, nodes: list[Node]) -> bool:
        """Whether cuDNN has an engine for the nodes, and only graphjson's doubts stand against it."""
        graph = self._cut(nodes).graph
        try:
            return bool(distrust(graph) and ask(graph, self.oracle.target))
        except (Refusal, Inexpressible):
            return False
