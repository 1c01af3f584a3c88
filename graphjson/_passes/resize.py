"""Gives a graph's tensors other extents, and carries the change along the relations that its ops state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from math import prod

from graphjson._diagnostics import GraphError, any_error
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Graph, Node, Tensor, Uses, label, operand, shaped, tensors_of, title
from graphjson._ir.arguments import graph_error, integer, wrong_value
from graphjson._ir.op import infer_outputs
from graphjson._ir.relations import (
    Blocks,
    Equal,
    Extent,
    Folded,
    PackedView,
    Pages,
    Product,
    Regrouping,
    Relation,
    TensorAxis,
    Window,
    extent_of,
    offset_relations,
    relations_of,
)
from graphjson._passes.refit import recount, refit, restride


class Resizer:
    """Changes the graph in place. The caller validates it afterwards, and restores it if anything fails.

    Each extent is decided at most once, and is written into its tensor at that moment.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses, self._nodes = graph, Uses(graph.nodes), graph.nodes
        self._before, self._old_tensor = Graph.clone(graph)
        self._old = dict(zip(self._nodes, self._before.nodes, strict=True))
        self._position = {node: position for position, node in enumerate(self._nodes)}
        self._decided: dict[Extent, int] = {}
        #: The tensors that have had an axis decided, and whose nodes are not yet queued.
        self._touched: list[Tensor] = []
        self._ties: defaultdict[Extent, list[tuple[Extent, int]]] = defaultdict(list)
        self._relations: dict[Node, list[Relation]] = {node: list(relations_of(node)) for node in self._nodes}
        for each in (*offset_relations(graph.tensors), *(each for own in self._relations.values() for each in own)):
            if isinstance(each, Equal):
                self._ties[each.source].append((each.axis, each.surplus))
                self._ties[each.axis].append((each.source, -each.surplus))

    def give(self, tensor: Tensor, dim: Sequence[int | None]) -> None:
        if not isinstance(dim, Sequence) or len(dim) != len(tensor.dim):
            raise wrong_value(f"the dim of {label(tensor)}", dim, f"a sequence of {len(tensor.dim)} extents")
        for axis, extent in enumerate(dim):
            if extent is not None:
                self._decide((tensor, axis), _positive(f"axis {axis} of {label(tensor)}", extent))

    def cap(self, batch: int | None, length: int | None) -> None:
        """Limits the batch and the lengths of attention, convolution and pooling. The longest node goes first."""
        limits = [None if n is None else _positive(what, n) for what, n in (("batch", batch), ("length", length))]
        sized = {node: axes for node in self._nodes if (axes := node.op.batch_and_lengths(node))}
        if not sized:
            message = "only attention, convolution and pooling say which axes are the batch and the length"
            raise graph_error(shapes.OPERAND_SHAPES, message, "Name the tensors and their extents with Graph.resize.")
        for node in sorted(sized, key=lambda node: -max(map(extent_of, sized[node][1:]))):
            for position, axis in enumerate(sized[node]):
                limit = limits[position > 0]
                if limit is not None and axis not in self._decided:
                    self._decide(axis, min(extent_of(axis), limit))
            self._touched += node.inputs.values()
            self._propagate()

    def finish(self) -> None:
        self._propagate()
        for pages in (each for own in self._relations.values() for each in own if isinstance(each, Pages)):
            for pool, table in pages.pools:
                if table.dim != self._old_tensor[table].dim:  # the tables are final, and each entry gets a page
                    self._propose((pool, 0), prod(table.dim))
        self._propagate()
        for tensor, old in self._old_tensor.items():
            restride(old, tensor)
        for node in self._nodes:
            if any(map(self._is_changed, tensors_of(node))):
                self._refuse_ambiguous(node)
                refit(self._old[node], node)
        for node in recount(self._before, self._graph):
            problem = "its count does not come to a whole number at these extents"
            raise _ambiguous(node, problem, "Make the count a multiple of the elements in each sum first.")

    def _is_changed(self, tensor: Tensor) -> bool:
        old = self._old_tensor[tensor]
        return (tensor.dim, tensor.stride) != (old.dim, old.stride)

    def _was(self, axis: Extent) -> int:
        subject, position = axis
        if isinstance(subject, Tensor) and isinstance(position, int):
            return self._old_tensor[subject].dim[position]
        return extent_of(axis)

    def _now(self, axis: Extent) -> int:
        return self._decided.get(axis) or extent_of(axis)

    def _differs(self, axis: Extent) -> bool:
        return self._now(axis) != self._was(axis)

    def _decide(self, axis: Extent, extent: int) -> None:
        """Sets the axis and all that equal it. Raises GraphError if one already has another extent."""
        pending = [(axis, extent)]
        while pending:
            axis, extent = pending.pop()
            subject, position = axis
            if axis not in self._decided:
                self._decided[axis] = extent
                if isinstance(subject, Tensor) and isinstance(position, int):
                    subject.dim = (*subject.dim[:position], extent, *subject.dim[position + 1 :])
                    self._touched.append(subject)
                pending += [(other, extent + surplus) for other, surplus in self._ties.get(axis, ())]
            elif self._decided[axis] != extent:
                message = f"{_name(axis)} cannot be both {self._decided[axis]} and {extent}"
                raise graph_error(shapes.OPERAND_SHAPES, message, "Give tensors that share an axis one extent for it.")

    def _propose(self, axis: TensorAxis, extent: int) -> None:
        """Changes an axis unless it is already decided. Validation later reports any conflict."""
        if axis not in self._decided and extent != extent_of(axis) and extent > 0:
            self._decide(axis, extent)

    def _propagate(self) -> None:
        """Visits the nodes whose tensors change, earliest first, so that a node mostly sees its inputs settled."""
        queue: list[int] = []
        queued: set[int] = set()
        while self._touched or queue:
            for tensor in set(self._touched):
                for position in {self._position[node] for node in self._uses.nodes_on(tensor)} - queued:
                    queued.add(position)
                    heappush(queue, position)
            self._touched.clear()
            if queue:
                queued.remove(position := heappop(queue))
                self._visit(self._nodes[position])

    def _visit(self, node: Node) -> None:
        for relation in self._relations[node]:
            self._follow(relation)
        old = self._old[node]
        node.op = old.op.model_copy(update=old.op.resized_attributes(old, node, self._now))
        if any(any_error(trait.check(node)) for trait in (*node.op.traits, node.op)):
            return  # another of its tensors may yet change
        for port, inferred in infer_outputs(node).items():
            for axis, extent in enumerate(inferred.dim if port in node.outputs else ()):
                self._propose((node.outputs[port], axis), extent)

    def _follow(self, relation: Relation) -> None:
        match relation:
            case Blocks(axis, source, block, has_spare=False) if self._differs(source):
                self._propose(axis, relation.length(-(-self._now(source) // block)))
            case Product(axis, _, follower) if follower:
                self._propose(follower, self._now(axis) // (self._was(axis) // self._was(follower)))
            case PackedView(packed, ragged) if ragged.dim != self._old_tensor[ragged].dim:
                # No batch needs more tokens than its longest sequences hold.
                self._propose((packed, 0), min(packed.dim[0], ragged.dim[0] * ragged.dim[2]))
            case Window():
                self._slide(relation)
            case Pages():
                self._page(relation)
            case Regrouping():
                self._regroup(relation)

    def _slide(self, window: Window) -> None:
        image, result, step, padding, taps, dilation = window
        if result in self._decided and (isinstance(taps, int) or not self._differs(taps)):
            self._propose(image, self._was(image) + (self._now(result) - self._was(result)) * step)
        reach = dilation * ((taps if isinstance(taps, int) else self._now(taps)) - 1) + 1
        self._propose(result, (self._now(image) + padding - reach) // step + 1)

    def _page(self, pages: Pages) -> None:
        """Takes the number of tokens from a table that was given, and cuts the other tables to it."""
        given = [table.dim[2] * pool.dim[2] for pool, table in pages.pools if self._differs((table, 2))]
        if given and pages.tokens not in self._decided and min(given) != self._was(pages.tokens):
            self._decide(pages.tokens, min(given))
        for pool, table in pages.pools:
            if self._differs(pages.tokens) or self._differs((pool, 2)):
                self._propose((table, 2), -(-self._now(pages.tokens) // pool.dim[2]))

    def _runs(self, regrouping: Regrouping) -> Iterator[tuple[list[TensorAxis], list[TensorAxis]]]:
        """Yields the shortest runs of axes on each side that held the same elements. An extent of 1 is in none."""
        remaining = [[axis for axis in side if self._was(axis) > 1] for side in regrouping]
        while remaining[0]:
            runs: tuple[list[TensorAxis], list[TensorAxis]] = [], []
            counts = [1, 1]
            while not runs[0] or counts[0] != counts[1]:
                side = int(counts[1] < counts[0])
                runs[side].append(remaining[side].pop(0))
                counts[side] *= self._was(runs[side][-1])
            yield runs

    def _regroup(self, regrouping: Regrouping) -> None:
        for runs in self._runs(regrouping):
            counts = [prod(map(extent_of, run)) for run in runs]
            undecided = [[axis for axis in run if axis not in self._decided] for run in runs]
            for side in (1, 0):
                is_led = len(undecided[1 - side]) < len(runs[1 - side])
                if is_led and len(undecided[side]) == 1:
                    extent, spare = divmod(counts[1 - side] * extent_of(undecided[side][0]), counts[side])
                    if not spare:
                        self._propose(undecided[side][0], extent)
                    break

    def _refuse_ambiguous(self, node: Node) -> None:
        """Raises where the document does not say what a changed node should mean, though validation would pass it."""
        for relation in self._relations[node]:
            if isinstance(relation, Regrouping):
                if any(
                    prod(map(extent_of, ours)) != prod(map(extent_of, theirs)) for ours, theirs in self._runs(relation)
                ):
                    problem = f"{shaped(node, 'X')} and {shaped(node, 'Y')}, and nothing says which axes should"
                    raise _ambiguous(node, f"{problem} make up for it", "Give both their new dim.")
            elif isinstance(relation, Folded):
                source, port = relation
                for axis, extent in enumerate(source.dim):
                    if self._was((source, axis)) == 1 < extent and (node[port], axis) not in self._decided:
                        problem = f"axis {axis} had extent 1, so nothing says whether it is reduced"
                        raise _ambiguous(node, problem, f"Give {operand(node, port)} its new dim too.")
        if reason := node.op.why_not_resized(self._old[node], node):
            raise _ambiguous(node, reason, "Cut the node off with Graph.subgraph first.")


def _name(axis: Extent) -> str:
    subject, position = axis
    return f"axis {position} of {label(subject)}" if isinstance(subject, Tensor) else f"an axis of {title(subject)}"


def _ambiguous(node: Node, problem: str, help: str) -> GraphError:
    return graph_error(shapes.OUTPUT_SHAPE, f"{title(node)}: {problem}", help)


def _positive(what: str, value: object) -> int:
    if integer(what, value) < 1:
        raise wrong_value(what, value, "positive")
    return integer(what, value)
