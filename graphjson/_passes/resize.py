"""Gives a graph's tensors other extents. The solver and inference take turns to carry the change through the graph."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import chain

from graphjson._diagnostics import GraphError, any_error
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Graph, Node, Tensor, Uses, label, operand, shaped, title
from graphjson._ir.arguments import graph_error, integer, wrong_value
from graphjson._ir.op import infer_outputs
from graphjson._ir.relations import Extent, Factor, Folded, Regrouping, extent_of, offset_relations, relations_of
from graphjson._passes.refit import recount, refit
from graphjson._passes.solver import Solver


class Resizer(Solver):
    """Changes the graph in place. The caller validates it afterwards, and restores it if anything fails.

    It solves on a copy from before the change. Each extent that it decides is written into the graph at once.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._before, self._old_tensors = Graph.clone(graph)
        self._new_tensors = {old: tensor for tensor, old in self._old_tensors.items()}
        self._uses = Uses(self._before.nodes)
        self._position = {old: position for position, old in enumerate(self._before.nodes)}
        #: A heap of the positions of the nodes that have had an axis decided since their last visit, and its items.
        self._queue, self._queued = list[int](), set[int]()
        self._relations = {old: list(relations_of(old)) for old in self._before.nodes}
        super().__init__([*offset_relations(self._before.tensors), *chain(*self._relations.values())])

    def give(self, tensor: Tensor, dim: Sequence[int | None]) -> None:
        if not isinstance(dim, Sequence) or len(dim) != len(tensor.dim):
            raise wrong_value(f"the dim of {label(tensor)}", dim, f"a sequence of {len(tensor.dim)} extents")
        for axis, extent in enumerate(dim):
            if extent is not None:
                kept = range(_positive(f"axis {axis} of {label(tensor)}", extent))
                self.decide((self._old_tensors[tensor], axis), kept)

    def cap(self, batch: int | None, length: int | None) -> None:
        """Limits the batch and the lengths of attention, convolution and pooling. The longest node goes first."""
        limits = [None if n is None else _positive(what, n) for what, n in (("batch", batch), ("length", length))]
        sized = {old: axes for old in self._before.nodes if (axes := old.op.batch_and_lengths(old))}
        if not sized:
            message = "only attention, convolution and pooling say which axes are the batch and the length"
            raise graph_error(shapes.OPERAND_SHAPES, message, "Name the tensors and their extents with Graph.resize.")
        for old in sorted(sized, key=lambda old: -max(map(extent_of, sized[old][1:]))):
            for position, axis in enumerate(sized[old]):
                limit = limits[position > 0]
                if limit is not None and axis not in self.decided:
                    self.decide(axis, range(min(extent_of(axis), limit)))
            for tensor in old.inputs.values():
                self._enqueue(tensor)
            self._propagate()

    def finish(self) -> None:
        self._propagate()
        self.fill_pools()
        self._propagate()
        refit(self._before, self._graph, self._new_tensors, self._refuse_ambiguous)
        for node in recount(self._before, self._graph):
            problem = "its count does not come to a whole number at these extents"
            raise _ambiguous(node, problem, "Make the count a multiple of the elements in each sum first.")

    def on_decided(self, axis: Extent | Factor, extent: int) -> None:
        match axis:
            case (Tensor() as old, int(position)):
                tensor = self._new_tensors[old]
                tensor.dim = (*tensor.dim[:position], extent, *tensor.dim[position + 1 :])
                self._enqueue(old)

    def _enqueue(self, old: Tensor) -> None:
        for position in {self._position[node] for node in self._uses.nodes_on(old)} - self._queued:
            self._queued.add(position)
            heappush(self._queue, position)

    def _propagate(self) -> None:
        """Visits the nodes whose tensors change, earliest first, so that a node mostly sees its inputs settled."""
        while self._queue:
            self._queued.remove(position := heappop(self._queue))
            self._visit(self._before.nodes[position], self._graph.nodes[position])

    def _visit(self, old: Node, node: Node) -> None:
        for relation in self._relations[old]:
            self.follow(relation)
        node.op = old.op.model_copy(update=old.op.resized_attributes(old, node, self.extent))
        if any(any_error(trait.check(node)) for trait in (*node.op.traits, node.op)):
            return  # another of its tensors may yet change
        for port, inferred in infer_outputs(node).items():
            for axis, length in enumerate(inferred.dim if port in node.outputs else ()):
                self.propose((old.outputs[port], axis), range(length))

    def _refuse_ambiguous(self, old: Node, node: Node) -> None:
        """Raises where the document does not say what a changed node should mean, though validation would pass it."""
        for relation in self._relations[old]:
            if isinstance(relation, Regrouping) and not self.is_balanced(relation):
                problem = f"{shaped(node, 'X')} and {shaped(node, 'Y')}, and nothing says which axes should"
                raise _ambiguous(node, f"{problem} make up for it", "Give both their new dim.")
            if isinstance(relation, Folded):
                source, port = relation
                for axis, extent in enumerate(self._new_tensors[source].dim):
                    if source.dim[axis] == 1 < extent and (old[port], axis) not in self.decided:
                        problem = f"axis {axis} had extent 1, so nothing says whether it is reduced"
                        raise _ambiguous(node, problem, f"Give {operand(node, port)} its new dim too.")
        if reason := node.op.why_not_resized(old, node):
            raise _ambiguous(node, reason, "Cut the node off with Graph.subgraph first.")


def _ambiguous(node: Node, problem: str, help: str) -> GraphError:
    return graph_error(shapes.OUTPUT_SHAPE, f"{title(node)}: {problem}", help)


def _positive(what: str, value: object) -> int:
    if integer(what, value) < 1:
        raise wrong_value(what, value, "positive")
    return integer(what, value)
