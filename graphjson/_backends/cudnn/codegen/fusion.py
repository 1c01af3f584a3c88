"""Groups statements into as few loops as is safe. Each loop becomes one kernel."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from graphjson._backends.cudnn.codegen.loop_ir import Folding, Statement
from graphjson._backends.cudnn.codegen.views import View, base_of
from graphjson._ir import Tensor
from graphjson._ir.graph import with_offsets

#: Bounds compile time, and keeps the parameters within CUDA's 4 KB.
_MOST_STATEMENTS = 100


@dataclass(slots=True)
class Loop:
    """Statements that run together at each element of `space`. Only the last may be a Folding."""

    space: Tensor
    statements: list[Statement]
    #: The results that go to memory. The others live in registers, and may be of a shape that broadcasts.
    stored: set[Tensor] = field(default_factory=set)


def fuse(statements: Sequence[Statement], needed: Iterable[Tensor], views: Mapping[Tensor, View]) -> list[Loop]:
    """Returns the loops in the order in which they run. Statements that nothing needs are left out.

    Going backwards, a statement joins the first loop that reads it if it can, and otherwise an earlier one.
    """
    needed = {base_of(tensor, views) for tensor in needed}
    loops: list[Loop] = []  # the last to run comes first
    earliest: dict[Hashable, int] = {}
    readers: defaultdict[Tensor, set[int]] = defaultdict(set)
    # The first loop that reads a tensor elsewhere than at the element in hand, so that all of it must be there.
    barriers: dict[Tensor, int] = {}

    for statement in reversed(statements):
        result = base_of(statement.result, views)
        leaves = result in needed or not result.is_virtual
        if not leaves and not readers[result]:
            continue
        first = max(readers[result], default=-1)
        is_fold = isinstance(statement, Folding)
        space = _folded(statement) if is_fold else statement.result
        shape = _shape(space)
        choices: list[int] = []
        if not is_fold:
            stays_inside = not leaves and len(readers[result]) == 1
            reads_registers = first >= 0 and result is statement.result and barriers.get(result) != first
            if reads_registers and (stays_inside or _shape(loops[first].space) == shape):
                choices.append(first)
            if earliest.get(shape, -1) > first:
                choices.append(earliest[shape])
        index = next((index for index in choices if len(loops[index].statements) < _MOST_STATEMENTS), len(loops))
        if index == len(loops):
            loops.append(Loop(space, []))
            if not is_fold:
                earliest[shape] = index
        loops[index].statements.insert(0, statement)
        if leaves or readers[result] != {index}:
            loops[index].stored.add(statement.result)

        operands = [operand for operand in statement.operands if isinstance(operand, Tensor)]
        # A ragged operand of a dense result is nested offsets, which are being gathered.
        gathered = (operand for operand in operands if operand.ragged_offset)
        offsets = with_offsets([statement.result.ragged_offset] if statement.result.ragged_offset else gathered)
        for tensor in (*operands, *offsets):
            base = base_of(tensor, views)
            readers[base].add(index)
            if tensor in views or tensor in offsets:
                barriers[base] = max(barriers.get(base, index), index)
    return loops[::-1]


def _folded(statement: Statement) -> Tensor:
    (terms,) = statement.operands
    assert isinstance(terms, Tensor)
    return terms


def _shape(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tensors that have the same elements, whatever the offsets hold."""
    if tensor.ragged_offset is None:
        return tensor.dim
    return tensor.dim, tensor.ragged_offset, Fraction(tensor.stride[2], tensor.ragged_offset_multiplier)
