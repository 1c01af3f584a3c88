"""Spells out as pointwise nodes the factors, sums and activations that other formats fold into an operation."""

from collections.abc import Callable
from typing import Any

from graphjson._importers.opgraph.attributes import LARGEST_FLOAT
from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._ir import DataType, Node, Tensor, label
from graphjson._ir.scalars import Embedded, Float32
from graphjson._ir.strides import axis_order, packed
from graphjson._ops.pointwise import OUT_0, Pointwise


class Steps:
    """Collects the nodes. They compute in FLOAT unless the type is DOUBLE, and each new tensor goes through `new`."""

    def __init__(self, data_type: DataType | None, new: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self.nodes: list[Node] = []
        self.data_type: DataType = "DOUBLE" if data_type == "DOUBLE" else "FLOAT"
        self._new = new

    def virtual(self, like: Tensor, data_type: DataType | None = None) -> Tensor:
        stride = packed(like.dim, axis_order(like.stride))
        return self._new(Tensor(like.dim, stride, data_type or self.data_type, is_virtual=True))

    def apply(self, mode: Any, *operands: Tensor, **attributes: Any) -> Tensor:
        op, result = Pointwise(mode=mode, compute_data_type=self.data_type, **attributes), self.virtual(operands[0])
        self.nodes.append(Node(op, dict(zip(op.inputs.names, operands, strict=False)), {OUT_0.name: result}))
        return result

    def scaled(self, tensor: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return tensor
        if not abs(factor) <= LARGEST_FLOAT:
            raise Untranslatable(f"the factor {factor} of {label(tensor)} does not fit in single precision")
        value = Embedded("FLOAT", Float32.of(factor)) if self.data_type == "FLOAT" else Embedded("DOUBLE", factor)
        ones = (1,) * len(tensor.dim)
        scalar = self._new(Tensor(ones, ones, value.data_type, is_pass_by_value=True, scalar=value))
        return self.apply("MUL", tensor, scalar)

    def ending_in(self, output: Tensor) -> list[Node]:
        self.nodes[-1].outputs[OUT_0] = output
        return self.nodes
