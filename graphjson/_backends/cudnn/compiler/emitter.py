"""Gives decompositions a short way to write the nodes that replace one."""

from collections.abc import Mapping, Sequence

from graphjson._arrays.rounding import store
from graphjson._diagnostics import listing
from graphjson._ir import DataType, Dims, Node, Op, Rewriter, Tensor, label, title
from graphjson._ir.op import infer_outputs
from graphjson._ir.scalars import Embedded, Float32
from graphjson._ir.strides import row_major
from graphjson._ops.layout import Concatenate, Reshape, Slice
from graphjson._ops.pointwise import Pointwise, PointwiseMode
from graphjson._ops.reduction import Reduction, ReductionMode


class Emitter:
    """Inserts nodes before `node`, and computes them in `precision`."""

    def __init__(self, rewriter: Rewriter, node: Node, precision: DataType) -> None:
        self.rewriter, self.node, self.precision = rewriter, node, precision
        #: A sentence for each operand that gained or lost axes of extent 1.
        self.axis_changes: list[str] = []

    def add(self, op: Op, inputs: Mapping[str, Tensor], result: Tensor | None = None) -> Tensor:
        """Adds a node with one output, and infers that output's shape and strides if they are empty."""
        (port,), result = op.outputs.required, result or self.temporary()
        node = Node(op, dict(inputs), {port: result}, self.node.name)
        if not result.stride:
            inferred = infer_outputs(node)[port]
            result.dim, result.stride = inferred.dim, inferred.stride(inferred.dim)
        self.rewriter.insert_before(self.node, node)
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
        """Slices some axes by these ranges, and keeps the others whole."""
        taken = [ranges.get(axis, range(extent)) for axis, extent in enumerate(tensor.dim)]
        op = Slice(slices=tuple((r[0], r[-1] + 1) for r in taken), slice_strides=tuple(r.step for r in taken))
        return self.add(op, {"X": tensor}, self.temporary(tensor.data_type))

    def join(self, pieces: Sequence[Tensor], axis: int, into: Tensor | None = None) -> Tensor:
        return self.add(Concatenate(axis=axis), {str(index): piece for index, piece in enumerate(pieces)}, into)

    def at_rank(self, tensor: Tensor, rank: int) -> Tensor:
        """Adds or drops leading axes of extent 1."""
        surplus = len(tensor.dim) - rank
        if not surplus:
            return tensor
        change = f"{'loses' if surplus > 0 else 'gains'} {'axes' if abs(surplus) > 1 else 'axis'}"
        self.axis_changes.append(f"in {title(self.node)}, {label(tensor)} {change} {listing(range(abs(surplus)))}")
        dim = ((1,) * rank + tensor.dim)[-rank:]
        if tensor.scalar is not None:
            return Tensor(dim, dim, tensor.data_type, tensor.name, is_pass_by_value=True, scalar=tensor.scalar)
        return self.reshape(tensor, dim)

    def reshape(self, source: Tensor, dim: Dims) -> Tensor:
        return self.add(Reshape(reshape_mode="LOGICAL"), {"X": source}, self.temporary(source.data_type, dim))

    def _number(self, value: float, rank: int) -> Tensor:
        scalar = real_scalar(value, self.precision)
        return Tensor((1,) * rank, (1,) * rank, scalar.data_type, is_pass_by_value=True, scalar=scalar)


def real_scalar(value: float, precision: DataType) -> Embedded:
    if precision == "DOUBLE":
        return Embedded("DOUBLE", float(value))
    return Embedded("FLOAT", Float32.of(store(value, "FLOAT").item()))
