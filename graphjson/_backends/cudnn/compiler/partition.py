"""Partitions a graph into subgraphs for cuDNN and runs of nodes for generated kernels.

A root op is a node that only cuDNN can compute. Each is offered to cuDNN with its epilogue, the nodes that follow from
it. Every node is offered a few times at most, so the support queries grow with the graph and no faster.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from graphjson import _reference as reference
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.codegen import View, why_no_kernel
from graphjson._backends.cudnn.codegen.limits import GENERATED
from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
from graphjson._backends.cudnn.compiler.decompositions import DECOMPOSITIONS, why_not_decomposed
from graphjson._backends.cudnn.compiler.form import Form
from graphjson._backends.cudnn.compiler.legalize import legalize
from graphjson._backends.cudnn.compiler.plan_query import PlanQuery
from graphjson._backends.cudnn.compiler.subgraphs import Subgraph, extract, fold_batches
from graphjson._backends.cudnn.frontend.engines import Built, require_health
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Rewriter, Role, Tensor, Uses, connected, report
from graphjson._ops.block_scale import BlockScaleQuantize
from graphjson._verify.known_bugs import matches

#: Bounds the cost of the support queries about one root op.
_MOST_FUSED = 50
_NOT_ALLOWLISTED = (
    "cuDNN takes this node. `--no-split` gives it the graph as it is written, and `run --no-split --check` also "
    "compares the result with the reference."
)
_RUNS_NOWHERE = "Change what the message names. The reference cannot run this node either."


class Fused(NamedTuple):
    """A partition that is one cuDNN plan."""

    subgraph: Subgraph
    plan: Built
    why: str


#: A list of nodes is a run for generated kernels.
Partition = Fused | list[Node]


class Partitioner:
    """Partitions a decomposed graph. The nodes and aliases that legalization adds join `origins` and `views`."""

    def __init__(self, rewriter: Rewriter, views: dict[Tensor, View], query: PlanQuery) -> None:
        self._graph, self._origins, self._views, self._query = rewriter.graph, rewriter.origins, views, query
        # A new index lists each tensor's consumers in the graph's order.
        self._uses = Uses(self._graph.nodes)
        #: Why a node did not go to cuDNN, where that was considered.
        self.reasons: dict[Node, str] = {}
        #: For each node that legalization added, what it does, and why cuDNN did not take its root op without.
        self.conversions: dict[Node, tuple[str, str]] = {}
        self._partitions: list[Partition] = []
        self._refusals: list[Finding] = []
        #: For each node that has no partition yet, the tensors that it still waits for.
        self._waiting: dict[Node, set[Tensor]] = {node: set() for node in self._graph.nodes}
        self._ready_generated: deque[Node] = deque()
        self._ready_roots: deque[Node] = deque()

    def run(self) -> list[Partition]:
        """Returns the partitions in the order in which they run. Raises RunError, naming each node that cannot run."""
        for tensor, consumer in chain.from_iterable(map(self._uses_of_results, self._graph.nodes)):
            self._waiting[consumer].add(tensor)
        for node in self._graph.nodes:
            self._enqueue_if_ready(node)
        while self._ready_generated or self._ready_roots:
            node = (self._ready_generated or self._ready_roots).popleft()
            if node not in self._waiting:
                continue
            if _dequantizes(node) and self._uses.is_used(node["Y"]):
                self._finish([node])  # its result cannot be stored, so each consumer takes the node along
            elif self._is_generated(node):
                self._add_generated([node])
                self._finish([node])
            else:
                self._place(node)
        if self._refusals:
            require_health(self._query.target)
            raise RunError(self._refusals)
        return self._partitions

    def _uses_of_results(self, node: Node) -> list[tuple[Tensor, Node]]:
        return [(tensor, consumer) for tensor in node.outputs.values() for consumer in self._uses.consumers(tensor)]

    def _dequantizers(self, node: Node) -> list[Node]:
        producers = dict.fromkeys(map(self._uses.producer, node.inputs.values()))
        return [producer for producer in producers if producer and _dequantizes(producer)]

    def _is_generated(self, node: Node) -> bool:
        return not why_no_kernel(node) and not self._dequantizers(node)

    def _enqueue_if_ready(self, node: Node) -> None:
        if not self._waiting[node]:
            (self._ready_generated if self._is_generated(node) else self._ready_roots).append(node)

    def _finish(self, nodes: list[Node]) -> None:
        for node in [node for node in nodes if self._waiting.pop(node, None) is not None]:
            for tensor, consumer in self._uses_of_results(node):
                if consumer in self._waiting:
                    self._waiting[consumer].discard(tensor)
                    self._enqueue_if_ready(consumer)

    def _add_generated(self, nodes: list[Node]) -> None:
        if self._partitions and isinstance(self._partitions[-1], list):
            self._partitions[-1] += nodes
        elif nodes:
            self._partitions.append(list(nodes))

    def _extract(self, nodes: list[Node]) -> Subgraph:
        results = {
            t: self._uses.consumers(t) for node in nodes if not _dequantizes(node) for t in node.outputs.values()
        }
        stored = {tensor for tensor, consumers in results.items() if not consumers or {*consumers} - {*nodes}}
        return fold_batches(extract(nodes, self._graph.context, stored))

    def _epilogue(self, root: Node) -> list[Node]:
        """Returns the nodes that wait for nothing but the root op and each other, and that cuDNN might fuse."""
        nodes, made = [root], set(root.outputs.values())
        for node in nodes:
            for _, consumer in self._uses_of_results(node):
                fuses = consumer.op.converts_operands or isinstance(consumer.op, BlockScaleQuantize)
                is_open = fuses and consumer not in nodes and self._waiting[consumer] <= made
                views = (self._views[tensor] for tensor in consumer.inputs.values() if tensor in self._views)
                if is_open and len(nodes) < _MOST_FUSED and all(view.suits_cudnn for view in views):
                    nodes.append(consumer)
                    made.update(consumer.outputs.values())
        return nodes[1:]

    def _grow(self, core: list[Node], epilogue: list[Node]) -> list[Node]:
        """Returns the core with each node of the epilogue that cuDNN takes, at one support query apiece."""
        nodes, made = list(core), set(core[-1].outputs.values())
        for node in epilogue:
            if not self._waiting[node] <= made:
                self.reasons[node] = "it follows a node that is not fused"
            elif reason := self._query.why_unsupported(self._extract([*nodes, node])):
                self.reasons[node] = reason
            else:
                nodes.append(node)
                made.update(node.outputs.values())
        return nodes

    def _offers(self, core: list[Node]) -> Iterator[list[Node]]:
        """Yields what to offer cuDNN, the most first. All at once can succeed where the core alone would not."""
        if epilogue := self._epilogue(core[-1]):
            yield core + epilogue
            if not self._query.why_unsupported(self._extract(core)):
                yield self._grow(core, epilogue)
        yield core

    def _place(self, root: Node) -> None:
        dequantizers, reasons = self._dequantizers(root), list[str]()
        for form in chain([Form(root, self._views)], () if dequantizers else legalize(root, self._views)):
            for nodes in self._offers([*dequantizers, form.node]):
                subgraph = self._extract(nodes)
                if isinstance(answer := self._query.plan(subgraph), Built):
                    at = form.graph.nodes.index(form.node)
                    before, after = form.graph.nodes[:at], form.graph.nodes[at + 1 :]
                    self._origins |= dict.fromkeys(form.graph.nodes, self._origins[root])
                    cause = "cuDNN needs operands of one type" if _mixes_types(root) else "".join(reasons[:1])
                    self.conversions |= {node: (purpose, cause) for node, purpose in form.purposes.items()}
                    why = "on its own" if nodes[-1] is form.node else "with what cuDNN fuses onto it"
                    why += ", on converted operands" if before or after else ""
                    self._add_generated(before)
                    self._partitions.append(Fused(subgraph, answer, why))
                    self._add_generated(after)
                    self._finish([root, *nodes])
                    return
            reasons.append(str(answer))
        self._refuse(root, reasons)
        self._finish([root])

    def _refuse(self, root: Node, reasons: list[str]) -> None:
        message, origin, help = reasons[0], self._origins[root], None
        if reasons[-1] != message:
            message += f"; with its operands converted, {reasons[-1]}"
        if type(root.op) in GENERATED:
            message += f"; and {why_no_kernel(root) or 'it reads a result that cannot be stored'}"
        elif type(root.op) in DECOMPOSITIONS:
            message += f"; and {why_not_decomposed(root)}"
        alone = self._extract([*self._dequantizers(root), root])
        stack = self._query.target.stack
        is_banned = any(match.entry.is_avoided for match in matches(alone.graph.nodes, stack))
        is_our_choice = is_banned or why_not_allowlisted(alone.graph, stack)
        if is_our_choice and not self._query.why_unsupported(alone, allowlist=False):
            help = _NOT_ALLOWLISTED
        elif reference.refusals(Graph([origin])):
            help = _RUNS_NOWHERE
        self._refusals.append(report(backends.NOT_ON_GPU, origin, "tag", message, help))


def _mixes_types(node: Node) -> bool:
    return len({t.data_type for port, t in connected(node, Role.DATA, Role.WEIGHT) if port in node.inputs}) > 1


def _dequantizes(node: Node) -> bool:
    return node.op.has_virtual_result
