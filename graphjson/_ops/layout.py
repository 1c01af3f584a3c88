"""Nodes that move elements without changing them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd, prod
from typing import Annotated, Literal

from pydantic import Strict

from graphjson._diagnostics.rules import ragged, shapes
from graphjson._ir import (
    Dims,
    Findings,
    Inferred,
    Node,
    Op,
    Port,
    Ports,
    Tensor,
    element_count,
    operand,
    report,
    shaped,
)
from graphjson._ir.attributes import Int, Ints, attribute
from graphjson._ir.layouts import nesting
from graphjson._ir.node import numbered, set_attributes
from graphjson._ir.op import Computing, Trait, ordered_like, positional_axes
from graphjson._ir.ports import Axes, Axis
from graphjson._ir.relations import Extent, Factor, PackedView, Product, Regrouping, Relation, Whole, all_axes
from graphjson._ir.strides import MAX_RANK, channels_last, packed, same_layout, span
from graphjson._ops.common import X, Y
from graphjson._ops.traits import AttributesSet, Declared

_HEADS, _WIDTH = Axis("heads"), Axis("width")


class KeepsType(Trait):
    """Y holds X's values unconverted."""

    def check_outputs(self, node: Node) -> Findings:
        before, after = node[X].data_type, node[Y].data_type
        if before != after:
            message = f"{operand(node, Y)} is {after}, but {operand(node, X)} is {before}, and nothing converts"
            help = f"Declare Y as {before}: where the context has a type, a null type is that one."
            yield report(shapes.OPERAND_TYPE, node, Y, message, help)


class ShapedByAttributes(Trait):
    """Y's shape is the declared one, else that of the `dim` and `stride` attributes."""

    @staticmethod
    def _attributes(node: Node) -> tuple[Dims, Dims]:
        return vars(node.op)["dim"], vars(node.op)["stride"]

    def check(self, node: Node) -> Findings:
        dim, stride = self._attributes(node)
        if not dim:
            yield from Declared(Y).check(node)
        elif min(dim) < 1 or len(dim) > MAX_RANK:
            yield report(shapes.ATTRIBUTE_VALUE, node, "dim", f"dim must be up to {MAX_RANK} positive extents")
        elif stride and len(stride) != len(node["Y"].dim or dim):
            message = f"stride has {len(stride)} entries for rank {len(node['Y'].dim or dim)}"
            yield report(shapes.ATTRIBUTE_VALUE, node, "stride", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        dim, stride = self._attributes(node)
        fallback = node["X"].data_type if X in node else None
        return {"Y": Inferred(node["Y"].dim or dim, lambda dim: stride or channels_last(dim), fallback_type=fallback)}

    def refit(self, old: Node, node: Node) -> None:
        dim, stride = self._attributes(node)
        set_attributes(node, dim=dim and node[Y].dim, stride=stride and node[Y].stride)


def packed_view(node: Node) -> PackedView | None:
    """Returns the two sides if the node is a view between packed tokens and a ragged batch."""
    if not node.op.is_view or not (node[X].ragged_offset or node[Y].ragged_offset):
        return None
    return PackedView(node[Y], node[X]) if node[X].ragged_offset else PackedView(node[X], node[Y])


def _pieces(axis: int, tensors: list[Tensor], start: int = 0) -> Iterator[Relation]:
    """Treats the pieces of an axis as fixed numbers of one common run, such as Q, K and V in a packed QKV."""
    common = Factor(gcd(start, *(tensor.dim[axis] for tensor in tensors)))
    for tensor in tensors:
        yield Product((tensor, axis), [Factor(tensor.dim[axis] // common.extent, is_fixed=True), common])


class _FollowsStrides(Trait):
    """A Y that had the strides of a view of X keeps them."""

    def refit(self, old: Node, node: Node) -> None:
        was, now = (each.op.infer(each)[Y].stride(each[Y].dim) for each in (old, node))
        if old[Y].stride == was:
            node[Y].stride = now


class ViewOp(Computing):
    """Holds what the kinds share whose result can lie in the memory of their input."""

    inputs = Ports(X)
    outputs = Ports(Y)
    is_view = is_data_movement = True


class Reshape(ViewOp):
    """Y is X in another shape."""

    tag = "RESHAPE"
    inputs = Ports(X.but(ragged=True))
    outputs = Ports(Y.but(ragged=True))
    traits = (ShapedByAttributes(),)

    dim: Ints = attribute("Y's extents, where Y declares none.", ())
    stride: Ints = attribute("Y's strides, where Y declares none.", ())
    reshape_mode: Literal["VIEW_ONLY", "LOGICAL"] | None = attribute(
        "LOGICAL keeps the row-major order of the values; VIEW_ONLY reads X's memory through Y's strides.", "VIEW_ONLY"
    )

    def effective_attributes(self) -> dict[str, object]:
        attributes = vars(self) | {"reshape_mode": self.reshape_mode or "VIEW_ONLY"}
        del attributes["dim"], attributes["stride"]  # they only fill in Y
        return attributes

    def axes(self, node: Node) -> Mapping[str, Axes]:
        if not packed_view(node):
            return {}
        return {
            port: (None, _HEADS, None, _WIDTH) if node[port].ragged_offset else (None, _HEADS, _WIDTH)
            for port in (X, Y)
        }

    def relations(self, node: Node) -> Iterator[Relation]:
        if view := packed_view(node):
            yield view
            return
        sides = [[(t, axis) for axis in nesting(t)] if self.reads_memory() else all_axes(t) for t in (node[X], node[Y])]
        yield Regrouping(*sides)
        if self._sees_gaps(node):
            yield Whole(sides[0] + sides[1])

    def reads_memory(self) -> bool:
        return self.reshape_mode != "LOGICAL"

    def source_ranges(self, node: Node, taken: list[range]) -> list[range] | None:
        source, result = node[X].dim, node[Y].dim
        if self.reads_memory() or packed_view(node) or [n for n in source if n > 1] != [n for n in result if n > 1]:
            return None
        longer = (part for part, extent in zip(taken, result, strict=True) if extent > 1)
        return [next(longer) if extent > 1 else range(1) for extent in source]

    def _sees_gaps(self, node: Node) -> bool:
        is_packed = all(same_layout(t.dim, t.stride, packed(t.dim, nesting(t))) for t in (node[X], node[Y]))
        return self.reads_memory() and not is_packed

    def why_not_resized(self, old: Node, node: Node) -> str | None:
        reason = "it views memory that has gaps or repeats, so other extents would read other elements"
        return reason if self._sees_gaps(old) else None

    def _check_packed_view(self, node: Node, dim: Dims) -> Findings:
        port, other = (X, Y) if node[X].ragged_offset else (Y, X)
        dims = {X: node[X].dim, Y: dim}
        if self.reshape_mode != "LOGICAL" or node[other].ragged_offset or len(dims[other]) != 3:
            message = f"{operand(node, port)} is ragged, so the reshape must be LOGICAL and {other} packed tokens"
            yield report(ragged.NO_RAGGED_MEANING, node, port, message)
        elif dims[port][1::2] != dims[other][1:]:
            message = f"the heads and widths differ between X, of dim {list(dims[X])}, and Y, of dim {list(dim)}"
            yield report(ragged.NO_RAGGED_MEANING, node, port, message)

    def check(self, node: Node) -> Findings:
        dim = node["Y"].dim or self.dim
        if packed_view(node):
            yield from self._check_packed_view(node, dim)
        elif prod(dim) != element_count(node["X"]):
            message = (
                f"{operand(node, 'Y')} has {prod(dim)} elements, dim {list(dim)}, "
                f"but {operand(node, 'X')} has {element_count(node['X'])}, dim {list(node['X'].dim)}"
            )
            yield report(shapes.OUTPUT_SHAPE, node, "Y", message, "Give Y as many elements as X.")

    def check_outputs(self, node: Node) -> Findings:
        if self.reshape_mode == "LOGICAL":
            yield from KeepsType().check_outputs(node)
            return
        held, read = (span(node[port].dim, node[port].stride) for port in "XY")
        if read > held:
            message = f"{operand(node, 'Y')} spans {read} elements, but {operand(node, 'X')} only {held}"
            yield report(shapes.VIEW_PAST_END, node, "Y", message)


class Transpose(ViewOp):
    """Axis i of Y is axis permutation[i] of X."""

    tag = "TRANSPOSE"
    traits = (KeepsType(), _FollowsStrides())

    permutation: Ints = attribute("For each axis of Y, the axis of X.")

    def axes(self, node: Node) -> Mapping[str, Axes]:
        source = positional_axes(node[X])
        return {X: source, Y: tuple(source[axis] for axis in self.permutation)}

    def check(self, node: Node) -> Findings:
        rank = len(node["X"].dim)
        if sorted(self.permutation) != list(range(rank)):
            message = f"permutation is {list(self.permutation)}, but must name each axis from 0 to {rank - 1} once"
            yield report(shapes.ATTRIBUTE_VALUE, node, "permutation", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        source = node["X"]
        dim, stride = (tuple(values[axis] for axis in self.permutation) for values in (source.dim, source.stride))
        return {"Y": Inferred(dim, lambda _: stride, fallback_type=source.data_type)}


class Slice(ViewOp):
    """Y = X[start:limit:step] on each axis."""

    tag = "SLICE"
    traits = (KeepsType(), _FollowsStrides())

    slices: Annotated[tuple[Annotated[tuple[Int, Int], Strict(False)], ...], Strict(False)] = attribute(
        "The half-open [start, limit] of each axis."
    )
    slice_strides: Ints = attribute("The step along each axis; missing entries are 1.", (1,))

    def effective_attributes(self) -> dict[str, object]:
        return vars(self) | {"slice_strides": self.steps()}

    def steps(self) -> Dims:
        """Returns the step along each axis, with the missing ones filled in."""
        return (self.slice_strides + (1,) * len(self.slices))[: len(self.slices)]

    def ranges(self) -> list[range]:
        """Returns the indices taken on each axis."""
        return [range(start, limit, step) for (start, limit), step in zip(self.slices, self.steps(), strict=True)]

    def axes(self, node: Node) -> Mapping[str, Axes]:
        per_axis = zip(positional_axes(node[X]), node[X].dim, node[Y].dim, strict=True)
        return dict.fromkeys((X, Y), tuple(axis if taken == whole else None for axis, whole, taken in per_axis))

    def relations(self, node: Node) -> Iterator[Relation]:
        for axis, taken in enumerate(self.ranges()):
            if taken.step == 1:
                yield from _pieces(axis, [node[X], node[Y]], taken.start)

    def source_ranges(self, node: Node, taken: list[range]) -> list[range]:
        return [outer[inner.start : inner.stop : inner.step] for outer, inner in zip(self.ranges(), taken, strict=True)]

    def resized_attributes(self, old: Node, node: Node, extent: Callable[[Extent], int]) -> dict[str, object]:
        """A slice that ran over a whole axis still does."""
        per_axis = zip(self.slices, old[X].dim, node[X].dim, strict=True)
        return {"slices": tuple((0, new) if part == (0, was) else part for part, was, new in per_axis)}

    def cut_attributes(self, old: Node, kept: Callable[[Tensor, int], Sequence[int]]) -> dict[str, object]:
        bounds = ((bisect_left(kept(old[X], axis), end) for end in ends) for axis, ends in enumerate(self.slices))
        return {"slices": tuple(map(tuple, bounds))}

    def check(self, node: Node) -> Findings:
        dim, steps = node["X"].dim, self.slice_strides
        if len(self.slices) != len(dim):
            message = f"slices has {len(self.slices)} ranges, but {shaped(node, 'X')}"
            yield report(shapes.ATTRIBUTE_VALUE, node, "slices", message)
            return
        if len(steps) > len(dim) or min(steps, default=1) < 1:
            message = f"slice_strides is {list(steps)}, but must be up to {len(dim)} positive steps"
            yield report(shapes.ATTRIBUTE_VALUE, node, "slice_strides", message)
        for axis, ((start, limit), extent) in enumerate(zip(self.slices, dim, strict=True)):
            if not 0 <= start < limit <= extent:
                message = f"[{start}, {limit}] is empty or outside axis {axis}: {shaped(node, 'X')}"
                yield report(shapes.ATTRIBUTE_VALUE, node, "slices", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        ranges = self.ranges()
        stride = tuple(step * taken.step for step, taken in zip(node["X"].stride, ranges, strict=True))
        return {"Y": Inferred(tuple(map(len, ranges)), lambda _: stride, fallback_type=node["X"].data_type)}


class Concatenate(Op):
    """Y joins the inputs, in numeric order, along one axis."""

    tag = "CONCATENATE"
    inputs = Ports(numbered=Port("inputs", "The tensors to join."))
    outputs = Ports(Y)
    traits = (AttributesSet("axis"),)
    is_data_movement = True

    axis: Int | None = attribute("The axis to join along.")
    in_place_index: Int | None = attribute("The input that already lies in Y's buffer.", None)

    def _dim_with(self, dim: Dims, joined: int) -> Dims:
        return tuple(joined if axis == self.axis else extent for axis, extent in enumerate(dim))

    def axes(self, node: Node) -> Mapping[str, Axes]:
        shared = tuple(None if index == self.axis else axis for index, axis in enumerate(positional_axes(node[Y])))
        return dict.fromkeys(node.inputs | node.outputs, shared)

    def relations(self, node: Node) -> Iterator[Relation]:
        return _pieces(self.axis or 0, [node[Y], *numbered(node.inputs)])

    def check(self, node: Node) -> Findings:
        first = node["0"].dim
        if self.axis not in range(len(first)):
            yield report(shapes.ATTRIBUTE_VALUE, node, "axis", f"axis is {self.axis}, but input {shaped(node, '0')}")
            return
        if self.in_place_index is not None and str(self.in_place_index) not in node.inputs:
            yield report(shapes.ATTRIBUTE_VALUE, node, "in_place_index", f"there is no input {self.in_place_index}")
        for port, tensor in node.inputs.items():
            if self._dim_with(tensor.dim, 0) != self._dim_with(first, 0):
                message = f"input {shaped(node, port)} and input {shaped(node, '0')}; only axis {self.axis} may differ"
                yield report(shapes.OPERAND_SHAPES, node, port, message)
                return

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        parts = numbered(node.inputs)
        joined = sum(part.dim[self.axis or 0] for part in parts)
        return {"Y": Inferred(self._dim_with(parts[0].dim, joined), ordered_like(parts[0]))}
