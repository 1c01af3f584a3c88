"""Finds the instructions that XLA gives to cuDNN in the text of HLO, whether a whole module or one line of an error."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._ir import DataType, Dims, Tensor
from graphjson._ir.strides import packed

#: The target of a `convolution` instruction, which becomes a custom call only when XLA compiles it for a GPU.
PLAIN_CONVOLUTION = "convolution"

_MOST_DEFINITIONS = 2**18
_TYPES: dict[str, DataType] = {
    "f16": "HALF", "bf16": "BFLOAT16", "f32": "FLOAT", "f64": "DOUBLE", "s8": "INT8", "s32": "INT32",
    "f8e4m3fn": "FP8_E4M3", "f8e5m2": "FP8_E5M2",
}  # fmt: skip
_SHAPE = re.compile(r"\b([a-z]\w{1,12})\[((?:\d{1,18},?){0,16}+)\](?:\{([\d,]{0,40})(?::[^}\n]{0,40})?\})?")
_DEFINITION = re.compile(rf"(?<![\w.-])([\w.-]++) = {_SHAPE.pattern} ([\w-]+)\(")
_CALL = re.compile(r"(?<=[})\]]) (?:custom-call|(convolution))\(((?:[^()]|\(\d+\))*+)\)(.*)")
#: The shape or the tuple of shapes that ends a text.
_RESULTS = re.compile(rf"(?:\((?:[^()]|\(\d+\))*\)|{_SHAPE.pattern})$")
_LONGEST_RESULTS = 1000
_TARGET = re.compile(r'custom_call_target="__cudnn\$(\w+)"')
_CONSTRAINTS = re.compile(r"operand_layout_constraints=\{((?:[^{}]|\{[^{}]*\})*)\}")
_METADATA = re.compile(r'metadata=\{(?:[^"{}]|"[^"]*")*\}')


class Shape(NamedTuple):
    element_type: str
    dim: Dims
    #: The axes from outermost to innermost.
    order: Dims

    def tensor(self, name: str, axes: Sequence[int] = ()) -> Tensor:
        """Returns a tensor over the same memory, whose axes are these of the shape."""
        if self.element_type not in _TYPES:
            raise Untranslatable(f"{name} has the type {self.element_type}, which cuDNN does not take here")
        axes = axes or range(len(self.dim))
        if not sorted(axes) == sorted(self.order) == list(range(len(self.dim))):
            raise Untranslatable(f"{name} has the shape {list(self.dim)}, which does not fit its layout or labels")
        dim, stride = (tuple(values[axis] for axis in axes) for values in (self.dim, packed(self.dim, self.order)))
        return Tensor(dim, stride, _TYPES[self.element_type], name)


@dataclass(frozen=True)
class Instruction:
    #: The custom call's name after `__cudnn$`.
    target: str
    #: They are missing where the text only names them.
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    attributes: str
    is_filter_reversed: bool = False

    def attribute(self, name: str) -> str:
        match = re.search(rf"\b{name}=(?:\{{([^}}]*)\}}|([^\s,]*))", self.attributes)
        return (match[1] or match[2] or "") if match else ""

    def config(self, key: str) -> dict[str, Any]:
        """Returns the backend's configuration, which newer versions of XLA put under a key."""
        try:
            config, _ = json.JSONDecoder().raw_decode(self.attributes.partition("backend_config=")[2].lstrip('"'))
        except (ValueError, RecursionError):
            raise Untranslatable("its backend_config is missing or cut short") from None
        return dict(config.get(key, config))


class HloReader:
    """Takes the lines of a text in order, since a module gives the shape of an operand only where it is defined."""

    def __init__(self) -> None:
        self._is_in_module = False
        #: The type, the extents, the layout and the opcode of each name.
        self._definitions: dict[str, tuple[str, ...]] = {}

    def read(self, chunk: bytes, *, is_log: bool) -> Iterator[tuple[int, Instruction]]:
        """Yields each instruction with the index of its line. In a log, for speed, only a call starts HLO."""
        has_call = b"$" in chunk and b"__cudnn$" in chunk
        if not (has_call or self._is_in_module or (not is_log and b"HloModule" in chunk)):
            return
        self._is_in_module = b" = " in chunk or b"HloModule" in chunk
        for index, line in enumerate(chunk.decode(errors="replace").split("\n")):
            if "HloModule" in line or len(self._definitions) > _MOST_DEFINITIONS:
                self._definitions.clear()
            if ("__cudnn$" in line or " convolution(" in line) and (instruction := self._instruction(line)):
                yield index, instruction
            if " = " in line and (definition := _DEFINITION.search(line[:_LONGEST_RESULTS])):
                self._definitions[definition[1]] = definition.groups()[1:]

    def _instruction(self, line: str) -> Instruction | None:
        line = re.sub(r'\\+"', '"', line)
        if not (call := _CALL.search(line)):
            return None
        attributes = _METADATA.sub("", call[3])
        target = match[1] if (match := _TARGET.search(attributes)) else "dim_labels=" in attributes and call[1]
        results = _RESULTS.search(line, max(call.start() - _LONGEST_RESULTS, 0), call.start())
        if not target or not results:
            return None
        names = re.findall(r"[\w.-]+", re.sub(r"/\*.*?\*/", "", _SHAPE.sub("", call[2])))
        defined = [self._definitions.get(name) for name in names]
        constraints = _CONSTRAINTS.search(attributes)
        operands = _shapes(constraints[1] if constraints else call[2])
        if not operands and all(defined):
            operands = tuple(_shape(*definition[:3]) for definition in defined if definition)
        is_reversed = any(definition and definition[3] == "reverse" for definition in defined[1:2])
        return Instruction(target, operands, _shapes(results[0]), attributes, is_reversed)


def _shapes(text: str) -> tuple[Shape, ...]:
    return tuple(_shape(*groups) for groups in _SHAPE.findall(text))


def _shape(element_type: str, extents: str, minor_to_major: str | None) -> Shape:
    dim, layout = (tuple(map(int, re.findall(r"\d+", text or ""))) for text in (extents, minor_to_major))
    return Shape(element_type, dim, layout[::-1] or tuple(range(len(dim))))
