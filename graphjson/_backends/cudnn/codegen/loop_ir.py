"""Lowers nodes to statements: assignments over a whole tensor, each simple enough for one line of a kernel."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from graphjson._backends.cudnn.codegen.formulas import POINTWISE, REDUCTIONS, Formula, formula_of
from graphjson._backends.cudnn.codegen.limits import compute_type, exact_type
from graphjson._backends.cudnn.codegen.views import View
from graphjson._ir import DataType, Dims, Node, Tensor, element_count, type_of
from graphjson._ir.dtypes import INTEGERS
from graphjson._ir.node import numbered
from graphjson._ir.strides import axis_order, packed
from graphjson._ops.layout import Concatenate
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction

#: A thread folds at least this many elements, unless there are fewer.
_SERIAL = 64
#: As many threads as a large GPU holds at once.
_ENOUGH_THREADS = 2**18
_WARP = 32


class Counter(NamedTuple):
    """An operand whose value is the coordinate along one axis. It is addressed like a tensor, but never read."""

    dim: Dims
    stride: Dims

    @classmethod
    def along(cls, axis: int, dim: Dims) -> "Counter":
        return cls(dim, tuple(int(other == axis) for other in range(len(dim))))


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    """result = formula(operands), with the operands rounded to `before` and the value to `after`."""

    node: Node
    formula: Formula
    operands: tuple[Tensor | Counter, ...]
    result: Tensor
    before: DataType
    after: DataType


@dataclass(frozen=True, slots=True, eq=False)
class Folding(Statement):
    """result = formula(total, count), where `combine` totals the operand over the axes that the result lacks.

    With several `lanes`, the result has one more axis in front, and lane l takes every lanes-th element from l on.
    """

    combine: Formula
    count: int
    lanes: int


def statements(node: Node, views: MutableMapping[Tensor, View]) -> Iterator[Statement]:
    """Yields what the node computes, which is nothing for a view. A concatenation's windows are added to `views`."""
    op = node.op
    if isinstance(op, Pointwise):
        result, compute = node["OUT_0"], compute_type(op)
        operands: tuple[Tensor | Counter, ...] = tuple(node[port] for port in sorted(node.inputs))
        if op.mode == "GEN_INDEX":
            operands = (Counter.along(op.axis or 0, result.dim),)
        yield Statement(node, formula_of(op), operands, result, compute, compute)
    elif isinstance(op, Reduction):
        yield from _stages(node, op)
    elif isinstance(op, Concatenate):
        whole, axis, start = node["Y"], op.axis or 0, 0
        for piece in numbered(node.inputs):
            window, exact = Tensor(piece.dim, whole.stride, whole.data_type), exact_type(type_of(piece))
            views[window] = View(whole, start * whole.stride[axis])
            start += piece.dim[axis]
            yield Statement(node, POINTWISE["IDENTITY"], (piece,), window, exact, exact)


def _stages(node: Node, op: Reduction) -> Iterator[Statement]:
    """Each stage folds the one before in a fixed order, so the result is the same on every run."""
    source, result, fold, compute = node["X"], node["Y"], REDUCTIONS[op.mode], compute_type(op)
    total: DataType = "INT64" if compute in INTEGERS and all(formula.whole for formula in fold) else "DOUBLE"
    terms = Tensor(source.dim, source.stride, total, is_virtual=True)
    yield Statement(node, fold.term, (source,), terms, compute, total)
    count = element_count(source) // element_count(result)
    last = Folding(node, fold.finish, (terms,), result, total, compute, fold.combine, count, lanes=1)
    while partials := _partials(terms, result.dim):
        unfinished = replace(last, formula=POINTWISE["IDENTITY"], after=total, lanes=partials.dim[0])
        yield replace(unfinished, operands=(terms,), result=partials)
        terms = partials
    yield replace(last, operands=(terms,))


def _partials(terms: Tensor, reduced: Dims) -> Tensor | None:
    """Returns a tensor for the lanes' totals, if sharing the fold pays. Neighbouring threads get adjacent terms."""
    reduced = (1,) * (len(terms.dim) - len(reduced)) + reduced
    order = [axis for axis in axis_order(terms.stride) if terms.dim[axis] > 1]
    count = element_count(terms) // prod(reduced)
    folds_innermost = bool(order) and reduced[order[-1]] == 1
    lanes = min(-(-count // _SERIAL), max(_ENOUGH_THREADS // prod(reduced), _WARP if folds_innermost else 1))
    if lanes == 1:
        return None
    inner = [axis + 1 for axis in order]
    dim = (lanes, *reduced)
    return Tensor(dim, packed(dim, [*inner, 0] if folds_innermost else [0, *inner]), terms.data_type, is_virtual=True)
