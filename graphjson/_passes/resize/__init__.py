"""Gives a graph's tensors other extents, and propagates the change through its nodes."""

from collections.abc import Sequence
from heapq import heappop, heappush

from graphjson._diagnostics import any_error
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Graph, Node, Tensor, Uses, label, tensors_of
from graphjson._ir.arguments import graph_error, integer, wrong_value
from graphjson._ir.layouts import restrided
from graphjson._ir.op import infer_outputs
from graphjson._ops.attention import Attention
from graphjson._ops.attention.ports import BATCH, KEYS, QUERIES
from graphjson._ops.convolution import Convolution, Resample
from graphjson._ops.layout import Reshape, Slice, Transpose
from graphjson._ops.rng import Rng
from graphjson._passes.resize.extents import Extent, Extents
from graphjson._passes.resize.rules import apply_rules, refuse_ambiguous, set_attributes, size_pools


class Resizer:
    """Changes the graph in place. The caller validates it afterwards, and restores it if anything fails."""

    def __init__(self, graph: Graph) -> None:
        self._uses, self._nodes = Uses(graph.nodes), graph.nodes
        before, self._old_tensor = Graph.clone(graph)
        self._old = dict(zip(self._nodes, before.nodes, strict=True))
        self._position = {node: position for position, node in enumerate(self._nodes)}
        self._extents = Extents(graph)

    def give(self, tensor: Tensor, dim: Sequence[int | None]) -> None:
        if not isinstance(dim, Sequence) or len(dim) != len(tensor.dim):
            raise wrong_value(f"the dim of {label(tensor)}", dim, f"a sequence of {len(tensor.dim)} extents")
        for axis, extent in enumerate(dim):
            if extent is not None:
                self._extents.decide((tensor, axis), _extent(f"axis {axis} of {label(tensor)}", extent))

    def cap(self, batch: int | None, length: int | None) -> None:
        """Limits the batch and the lengths of attention, convolution and pooling. The longest node goes first."""
        limits = [None if n is None else _extent(what, n) for what, n in (("batch", batch), ("length", length))]
        sized = {node: axes for node in self._nodes if (axes := _batch_and_lengths(node))}
        if not sized:
            message = "only attention, convolution and pooling say which axes are the batch and the length"
            raise graph_error(shapes.OPERAND_SHAPES, message, "Name the tensors and their extents with Graph.resize.")
        for node in sorted(sized, key=lambda node: -max(extent for _, extent in sized[node][1:])):
            for position, (axis, extent) in enumerate(sized[node]):
                limit = limits[position > 0]
                if limit is not None and axis not in self._extents.decided:
                    self._extents.decide(axis, min(extent, limit))
            self._extents.touched += node.inputs.values()
            self._propagate()

    def finish(self) -> None:
        self._propagate()
        for node in self._nodes:
            size_pools(self._extents, self._old[node], node)
        self._propagate()
        for tensor, old in self._old_tensor.items():
            if tensor.dim != old.dim:
                tensor.stride = restrided(old, tensor.dim)
                if old.ragged_offset and old.ragged_offset_multiplier == old.stride[2] > 1:
                    tensor.ragged_offset_multiplier = tensor.stride[2]  # the offsets count tokens
        for node in self._nodes:
            if any(map(self._is_changed, tensors_of(node))):
                refuse_ambiguous(self._extents, self._old[node], node)
                update_views(self._old[node], node)

    def _is_changed(self, tensor: Tensor) -> bool:
        old = self._old_tensor[tensor]
        return (tensor.dim, tensor.stride) != (old.dim, old.stride)

    def _propagate(self) -> None:
        """Visits the nodes whose tensors change, earliest first, so that a node mostly sees its inputs settled."""
        queue: list[int] = []
        queued: set[int] = set()
        while self._extents.touched or queue:
            for tensor in set(self._extents.touched):
                for position in {self._position[node] for node in self._uses.nodes_on(tensor)} - queued:
                    queued.add(position)
                    heappush(queue, position)
            self._extents.touched.clear()
            if queue:
                queued.remove(position := heappop(queue))
                node = self._nodes[position]
                apply_rules(self._extents, self._old[node], node)
                self._infer(node)

    def _infer(self, node: Node) -> None:
        if any(any_error(trait.check(node)) for trait in (*node.op.traits, node.op)):
            return  # another of its tensors may yet change
        for port, inferred in infer_outputs(node).items():
            for axis, extent in enumerate(inferred.dim if port in node.outputs else ()):
                self._extents.propose(node.outputs[port], axis, extent)


def update_views(old: Node, node: Node) -> None:
    """Brings a view's strides, and the attributes that repeat a result's shape, in line with changed tensors."""
    if isinstance(node.op, Slice | Transpose) and old["Y"].stride == _strides_as_view(old):
        node["Y"].stride = _strides_as_view(node)
    elif isinstance(node.op, Reshape | Rng):
        result = node["Y"]
        set_attributes(node, dim=node.op.dim and result.dim, stride=node.op.stride and result.stride)


def _strides_as_view(node: Node) -> Dims:
    return node.op.infer(node)["Y"].stride(node["Y"].dim)


def _extent(what: str, value: object) -> int:
    if integer(what, value) < 1:
        raise wrong_value(what, value, "positive")
    return integer(what, value)


def _batch_and_lengths(node: Node) -> list[tuple[Extent, int]]:
    op = node.op
    if isinstance(op, Attention):
        batch, _, queries, keys, _, _ = op.sizes(node)
        return [
            ((node, named), named[1]) for named in ((BATCH.name, batch), (QUERIES.name, queries), (KEYS.name, keys))
        ]
    if isinstance(op, Convolution | Resample):
        image = node[op.operands[0] if isinstance(op, Convolution) else "X"]
        return [((image, axis), extent) for axis, extent in enumerate(image.dim) if axis != 1]
    return []
