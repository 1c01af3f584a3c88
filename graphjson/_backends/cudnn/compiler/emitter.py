"""Adds nodes to a graph that is being rewritten, and remembers where each came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphjson._diagnostics import listing
from graphjson._ir import DataType, Dims, Node, Op, Tensor, label
from graphjson._ir.scalars import Embedded, Float32
from graphjson._ir.strides import row_major
from graphjson._ops.layout import Concatenate, Reshape, Slice
from graphjson._ops.pointwise import Pointwise, PointwiseMode
from graphjson._ops.reduction import Reduction, ReductionMode
from graphjson._runtime.rounding import store


@dataclass(frozen=True, slots=True)
class AxisChange:
    """Axes of extent 1 that an operand of `node` gained or lost."""

    node: Node
    tensor: Tensor
    #: Positions in the new shape.
    added: tuple[int, ...]
    #: Positions in the old shape.
    dropped: tuple[int, ...]

    def __str__(self) -> str:
        verb, axes = ("gains", self.added) if self.added else ("loses", self.dropped)
        return f"{label(self.tensor)} {verb} {'axes' if len(axes) > 1 else 'axis'} {listing(axes)}"


class Editor:
    """New nodes stand for `origin`, and compute in `precision`."""

    origin: Node
    precision: DataType

    def __init__(self) -> None:
        #: The new nodes in order, each with the node that it stands for.
        self.origins: dict[Node, Node] = {}
        self.axis_changes: list[AxisChange] = []

    def keep(self, node: Node) -> None:
        self.origins[node] = self.origin

    def add(self, op: Op, inputs: Mapping[str, Tensor], result: Tensor | None = None) -> Tensor:
        """A node with one output, whose empty shape and strides are inferred."""
        (port,), result = op.outputs.required, result or self.temporary()
        node = Node(op, dict(inputs), {port: result}, self.origin.name)
        if not result.stride:
            inferred = next(found[port] for checks in (op, *op.traits) if (found := checks.infer(node)))
            result.dim, result.stride = inferred.dim, inferred.stride(inferred.dim)
        self.keep(node)
        return result

    def temporary(self, data_type: DataType | None = None, dim: Dims = ()) -> Tensor:
        return Tensor(dim, row_major(dim), data_type or self.precision, is_virtual=True)

    def apply(self, mode: PointwiseMode, *operands: Tensor | float, into: Tensor | None = None) -> Tensor:
        rank = len(into.dim) if into and into.dim else next(len(x.dim) for x in operands if isinstance(x, Tensor))
        tensors = [self.at_rank(x, rank) if isinstance(x, Tensor) else self._number(x, rank) for x in operands]
        op = Pointwise(mode=mode, compute_data_type=self.precision)
        return self.add(op, dict(zip(op.inputs.names, tensors, strict=False)), into)

    def fold(self, mode: ReductionMode, source: Tensor, into: Tensor) -> Tensor:
        return self.add(Reduction(mode=mode, compute_data_type=self.precision), {"X": source}, into)

    def take(self, tensor: Tensor, ranges: Mapping[int, range]) -> Tensor:
        """A slice with these ranges on some axes, and all of the others."""
        taken = [ranges.get(axis, range(extent)) for axis, extent in enumerate(tensor.dim)]
        op = Slice(slices=tuple((r[0], r[-1] + 1) for r in taken), slice_strides=tuple(r.step for r in taken))
        return self.add(op, {"X": tensor}, self.temporary(tensor.data_type))

    def join(self, parts: Sequence[Tensor], axis: int, into: Tensor | None = None) -> Tensor:
        return self.add(Concatenate(axis=axis), {str(index): part for index, part in enumerate(parts)}, into)

    def at_rank(self, tensor: Tensor, rank: int) -> Tensor:
        """The tensor with leading axes of extent 1 added or dropped."""
        surplus = len(tensor.dim) - rank
        if not surplus:
            return tensor
        self.axis_changes.append(AxisChange(self.origin, tensor, tuple(range(-surplus)), tuple(range(surplus))))
        dim = ((1,) * rank + tensor.dim)[-rank:]
        if tensor.scalar is not None:
            return Tensor(dim, dim, tensor.data_type, tensor.name, is_pass_by_value=True, scalar=tensor.scalar)
        return self.reshape(tensor, self.temporary(tensor.data_type, dim))

    def reshape(self, source: Tensor, into: Tensor) -> Tensor:
        return self.add(Reshape(reshape_mode="LOGICAL"), {"X": source}, into)

    def _number(self, value: float, rank: int) -> Tensor:
        scalar = real_scalar(value, self.precision)
        return Tensor((1,) * rank, (1,) * rank, scalar.data_type, is_pass_by_value=True, scalar=scalar)


def real_scalar(value: float, precision: DataType) -> Embedded:
    if precision == "DOUBLE":
        return Embedded("DOUBLE", float(value))
    return Embedded("FLOAT", Float32.of(store(value, "FLOAT").item()))
