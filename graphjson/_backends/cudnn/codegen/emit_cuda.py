"""Writes a loop as a CUDA kernel. Only numbers come from the graph; every name is made here.

The source includes no header. Offsets are 64-bit, and contiguous, aligned tensors move 16 bytes at a time. A ragged
kernel visits only the rows that the offsets give, whatever the declared length.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from math import prod
from typing import NamedTuple

from graphjson._arrays.ragged import token_stride
from graphjson._arrays.rounding import embedded, widen
from graphjson._backends.cudnn.codegen.formulas import POINTWISE, Formula, cpp_number
from graphjson._backends.cudnn.codegen.fusion import Loop
from graphjson._backends.cudnn.codegen.limits import ELEMENT_TYPES, exact_type
from graphjson._backends.cudnn.codegen.loop_ir import Counter, Folding, Statement
from graphjson._backends.cudnn.codegen.views import View, base_of
from graphjson._ir import DataType, Dims, Node, Tensor, type_of
from graphjson._ir.dtypes import BITS, INTEGERS
from graphjson._ir.strides import axis_order

PRELUDE = files(__package__).joinpath("prelude.cuh").read_text(encoding="utf-8")

_ENTRY = "graphjson_kernel"
_BLOCK = 256
_VECTOR_BITS = 128
_GRID_LIMITS = (2**31 - 1, 2**16 - 1)
#: A ragged tensor's declared length may be far above its real one, so it gets no more blocks than fill a GPU.
_RAGGED_BLOCKS, _RAGGED_BLOCKS_PER_SEQUENCE = 4096, 32
#: For loops that seldom repeat. On SM100, NVRTC would write out every round of a small count, which can take a minute.
_ROLLED = "#pragma unroll 1"

Operand = Tensor | Counter


@dataclass(frozen=True, slots=True)
class Kernel:
    """Each argument is a pointer to the start of a tensor, or the value of a host scalar."""

    source: str
    entry: str
    arguments: tuple[Tensor, ...]
    written: frozenset[Tensor]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    nodes: tuple[Node, ...]


class _Axis(NamedTuple):
    """One coordinate of a loop, and the elements by which it moves each operand."""

    name: str
    extent: int
    steps: Mapping[Operand, int]


class KernelWriter:
    def __init__(self, loop: Loop, views: Mapping[Tensor, View]) -> None:
        self.loop, self.views = loop, views
        results = dict.fromkeys(statement.result for statement in loop.statements)
        operands = dict.fromkeys(operand for statement in loop.statements for operand in statement.operands)
        self.names = {value: f"v{index}" for index, value in enumerate({**operands, **results})}
        self.inputs = [operand for operand in operands if operand not in results]
        self.stored = [result for result in results if result in loop.stored]
        self.addressed = [x for x in (*self.inputs, *self.stored) if not self._is_host_scalar(x)]
        #: Counts the entries of nested offsets, in a loop that gathers those into a dense tensor.
        self.entry: Counter | None = None
        if not loop.space.ragged_offset and any(isinstance(x, Tensor) and x.ragged_offset for x in self.inputs):
            self.entry = Counter.along(0, loop.space.dim)
            self.addressed.append(self.entry)
        self.parameters: dict[Tensor, str] = {}

    def kernel(self) -> Kernel:
        last = self.loop.statements[-1]
        body, (across, down) = self._fold(last) if isinstance(last, Folding) else self._map()
        written = frozenset(base_of(result, self.views) for result in self.stored)
        parameters = ", ".join(
            f"{'' if tensor in written else 'const '}{_type(tensor)}{'' if tensor.is_pass_by_value else '*'} {name}"
            for tensor, name in self.parameters.items()
        )
        lines = _block(f'extern "C" __global__ void __launch_bounds__({_BLOCK}) {_ENTRY}({parameters})', body)
        return Kernel(
            source="\n".join([PRELUDE, *lines, ""]),
            entry=_ENTRY,
            arguments=tuple(self.parameters),
            written=written,
            grid=(min(across, _GRID_LIMITS[0]), min(down, _GRID_LIMITS[1]), 1),
            block=(_BLOCK, 1, 1),
            nodes=tuple(dict.fromkeys(statement.node for statement in self.loop.statements)),
        )

    def _map(self) -> tuple[list[str], tuple[int, int]]:
        """Each thread takes a few neighbours on the innermost axis. Ragged sequences go down the grid."""
        space, order = self.loop.space, axis_order(self.stored[0].stride)
        dim, offsets = space.dim, space.ragged_offset
        *outer, inner = self._merged("c", dim, [axis for axis in order if not offsets or axis in (1, 3)])
        if offsets:
            outer = [self._axis("sequence", dim, 0), self._axis("row", dim, 2), *outer]
        packs, body = self._packs(outer, inner)
        threads = [*outer[1:], packs] if offsets else [*outer, packs]
        body, items = [_coordinates("item", threads), *body], prod(axis.extent for axis in threads)
        if not offsets:
            return _each_item(items, body), (_blocks(items), 1)
        size = f"({self._offset(offsets, '(sequence + 1)')} - start) * {space.ragged_offset_multiplier}"
        sequence = [
            f"const Index start = {self._offset(offsets, 'sequence')};",
            f"const Index rows = least({dim[2]}, {size} / {token_stride(space)});",
            *_each_item(f"rows * {items // dim[2]}", body),
        ]
        head = f"for (Index sequence = blockIdx.y; sequence < {dim[0]}; sequence += gridDim.y)"
        lines = [_ROLLED, *_block(head, sequence)]
        return lines, (min(_blocks(items), max(_RAGGED_BLOCKS // dim[0], _RAGGED_BLOCKS_PER_SEQUENCE)), dim[0])

    def _packs(self, outer: Sequence[_Axis], inner: _Axis) -> tuple[_Axis, list[str]]:
        """Returns the innermost axis in packs, and the work on one. A short or misaligned pack goes one by one."""
        unit_steps = [x for x in self.addressed if isinstance(x, Tensor) and inner.steps[x] == 1]
        packed = [tensor for tensor in unit_steps if tensor.data_type != "BOOLEAN"]
        widest = max((BITS[type_of(tensor)] for tensor in packed), default=_VECTOR_BITS)
        width = min(_VECTOR_BITS // widest, 1 << (inner.extent.bit_length() - 1))
        if width == 1:
            return inner, self._element(self.loop.statements, [*outer, inner])
        packs = _Axis(inner.name, -(-inner.extent // width), {x: step * width for x, step in inner.steps.items()})
        axes = [*outer, packs, inner._replace(name="k")]
        conditions, loads, stores = [f"count == {width}"], [], []
        for tensor in packed:
            name, pack = f"{self.names[tensor]}s", f"Pack<{_type(tensor)}, {width}>"
            start = f"{self._parameter(tensor)} + ({self._address(tensor, axes[:-1])})"
            conditions.append(f"starts_pack<{width}>({start})")
            if tensor in self.loop.stored:
                loads.append(f"{pack} {name};")
                stores.append(f"*reinterpret_cast<{pack}*>({start}) = {name};")
            else:
                loads.append(f"const {pack} {name} = *reinterpret_cast<const {pack}*>({start});")
        together = _block(f"for (int k = 0; k < {width}; ++k)", self._element(self.loop.statements, axes, packed))
        singly = _block("for (Index k = 0; k < count; ++k)", self._element(self.loop.statements, axes))
        return packs, [
            f"const Index count = least({width}, {inner.extent} - {inner.name} * {width});",
            *_block(f"if ({' && '.join(conditions)})", [*loads, "#pragma unroll", *together, *stores]),
            *_block("else", [_ROLLED, *singly]),
        ]

    def _fold(self, fold: Folding) -> tuple[list[str], tuple[int, int]]:
        """Each thread totals one element of the result on its own."""
        terms, result = self.loop.space, fold.result
        dim = (fold.lanes, *terms.dim)
        reduced = _at_rank(result.dim, len(dim), 1)
        lane = Counter.along(0, dim)
        self.addressed.append(lane)
        order = [axis + 1 for axis in axis_order(terms.stride)]
        folded = self._merged("f", dim, [axis for axis in order if reduced[axis] == 1])
        threads = self._merged("c", reduced, axis_order(result.stride) if fold.lanes > 1 else order)
        each_term = [
            _coordinates("term", folded),
            *self._element(self.loop.statements[:-1], [*threads, *folded]),
            f"if (term == first) total = {self.names[terms]};",
            "else " + _evaluation("total", fold.combine, ["total", self.names[terms]], fold.before, fold.before),
        ]
        count = prod(axis.extent for axis in folded)
        body = [
            _coordinates("item", threads),
            f"const Index first = {self._address(lane, threads)};",
            f"{_type(terms)} total = 0;",
            "#pragma unroll 4",
            *_block(f"for (Index term = first; term < {count}; term += {fold.lanes})", each_term),
            f"{_type(result)} result;",
            _evaluation("result", fold.formula, ["total", cpp_number(fold.count)], fold.before, fold.after),
            f"put({self._parameter(result)}, {self._address(result, threads)}, result);",
        ]
        return _each_item(prod(reduced), body), (_blocks(prod(reduced)), 1)

    def _element(
        self, statements: Sequence[Statement], axes: Sequence[_Axis], packed: Collection[Tensor] = ()
    ) -> list[str]:
        """Reads the inputs, runs the statements and writes the results. `packed` tensors have it as element k."""
        lines = [f"const auto {self.names[x]} = {self._read(x, axes, packed)};" for x in self.inputs]
        for statement in statements:
            result, name = statement.result, self.names[statement.result]
            lines.append(f"{_type(result)} {name}; {self._assignment(statement)}")
            if result in packed:
                lines.append(f"{name}s.at[k] = {name};")
            elif result in self.loop.stored:
                lines.append(f"put({self._parameter(result)}, {self._address(result, axes)}, {name});")
        return lines

    def _read(self, operand: Operand, axes: Sequence[_Axis], packed: Collection[Tensor]) -> str:
        if isinstance(operand, Counter):
            return f"Index({self._address(operand, axes)})"
        if (base := base_of(operand, self.views)).is_pass_by_value:
            return cpp_number(widen(embedded(base)).item()) if base.scalar else self._parameter(base)
        if self.entry and operand.ragged_offset:
            return self._offset(operand, f"({self._address(self.entry, axes)})")
        if operand in packed:
            return f"{self.names[operand]}s.at[k]"
        return f"get({self._parameter(operand)}, {self._address(operand, axes)})"

    def _assignment(self, statement: Statement) -> str:
        result, first = statement.result, statement.operands[0]
        names = [self.names[operand] for operand in statement.operands]
        keeps_type = isinstance(first, Tensor) and first.data_type == result.data_type
        is_exact = statement.formula == POINTWISE["IDENTITY"] and statement.before == exact_type(type_of(result))
        if keeps_type and is_exact and not self._is_host_scalar(first):
            return f"{self.names[result]} = {names[0]};"
        return _evaluation(self.names[result], statement.formula, names, statement.before, statement.after)

    def _axis(self, name: str, dim: Dims, axis: int) -> _Axis:
        return _Axis(name, dim[axis], {operand: _steps(operand, len(dim))[axis] for operand in self.addressed})

    def _merged(self, prefix: str, dim: Dims, order: Iterable[int]) -> list[_Axis]:
        """Returns one or more axes, outermost first. Neighbours along which every operand is contiguous merge."""
        axes: list[_Axis] = []
        for index in order:
            if dim[index] > 1:
                axis = self._axis(f"{prefix}{index}", dim, index)
                if axes and all(axes[-1].steps[x] == step * axis.extent for x, step in axis.steps.items()):
                    axis = axis._replace(extent=axes.pop().extent * axis.extent)
                axes.append(axis)
        return axes or [_Axis(prefix, 1, dict.fromkeys(self.addressed, 0))]

    def _address(self, operand: Operand, axes: Iterable[_Axis]) -> str:
        terms = [f"{axis.name} * {axis.steps[operand]}LL" for axis in axes if axis.steps[operand]]
        if isinstance(operand, Tensor):
            if operand.ragged_offset:
                terms.append(f"start * {operand.ragged_offset_multiplier}")
            if operand in self.views:
                terms.append(str(self.views[operand].offset))
        return " + ".join(terms) or "0"

    def _offset(self, offsets: Tensor, position: str) -> str:
        """Reads one entry of ragged offsets, which may be ragged themselves."""
        if offsets.ragged_offset:
            at = f"{self._offset(offsets.ragged_offset, position)} * {offsets.ragged_offset_multiplier}"
        else:
            at = f"{position} * {offsets.stride[0]} + {self.views[offsets].offset if offsets in self.views else 0}"
        return f"Index({self._parameter(offsets)}[{at}])"

    def _parameter(self, tensor: Tensor) -> str:
        return self.parameters.setdefault(base_of(tensor, self.views), f"p{len(self.parameters)}")

    def _is_host_scalar(self, operand: Operand) -> bool:
        return isinstance(operand, Tensor) and base_of(operand, self.views).is_pass_by_value


def _evaluation(target: str, formula: Formula, operands: Sequence[str], before: DataType, after: DataType) -> str:
    is_whole = before in INTEGERS and after in INTEGERS and formula.whole is not None
    real = "Index" if is_whole else "double" if "DOUBLE" in (before, after) or before in INTEGERS else "float"
    bindings = ", ".join(
        f"{letter} = convert<Real>(convert<{ELEMENT_TYPES[before]}>({operand}))"
        for letter, operand in zip("abt", operands, strict=False)
    )
    rounded = ELEMENT_TYPES[after]
    value = f"{rounded}({formula.whole})" if is_whole else f"convert<{rounded}>(Real({formula.real}))"
    return f"{{ using Real = {real}; const Real {bindings}; assign({target}, value({value})); }}"


def _type(tensor: Tensor) -> str:
    return ELEMENT_TYPES[type_of(tensor)]


def _at_rank(values: Dims, rank: int, filler: int) -> Dims:
    return (filler,) * (rank - len(values)) + values


def _steps(operand: Operand, rank: int) -> Dims:
    """Returns the strides, with 0 where the operand broadcasts or its offsets decide."""
    steps = [step if extent > 1 else 0 for extent, step in zip(operand.dim, operand.stride, strict=True)]
    if isinstance(operand, Tensor) and operand.ragged_offset:
        steps[0] = 0
    return _at_rank(tuple(steps), rank, 0)


def _coordinates(index: str, axes: Sequence[_Axis]) -> str:
    """Splits an index into coordinates. The outermost extent is not used, so it may be known only at run time."""
    parts = []
    for position, axis in enumerate(axes):
        below = prod(inner.extent for inner in axes[position + 1 :])
        parts.append(f"{axis.name} = {index} / {below}" + (f" % {axis.extent}" if position else ""))
    return f"const Index {', '.join(parts)};"


def _each_item(count: int | str, body: Iterable[str]) -> list[str]:
    return [_ROLLED, *_block(f"for (Index item = first_item(); item < {count}; item += item_step())", body)]


def _block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), "}"]


def _blocks(items: int) -> int:
    return -(-items // _BLOCK)
