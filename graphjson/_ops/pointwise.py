"""POINTWISE and its 50 modes."""

from typing import Literal, get_args

from graphjson._diagnostics.rules import shapes
from graphjson._ir import Findings, Node, Port, Ports, Role, element_count, report
from graphjson._ir.attributes import HexFloat, Int, attribute
from graphjson._ir.op import Computing
from graphjson._ops.elementwise import Elementwise

UnaryMode = Literal[
    "IDENTITY", "NEG", "ABS", "CEIL", "FLOOR", "SQRT", "RSQRT", "RECIPROCAL", "EXP", "LOG", "SIN", "COS", "TAN", "ERF",
    "LOGICAL_NOT", "GEN_INDEX",
    "RELU_FWD", "TANH_FWD", "SIGMOID_FWD", "ELU_FWD", "SOFTPLUS_FWD", "SWISH_FWD", "GELU_FWD", "GELU_APPROX_TANH_FWD",
]  # fmt: skip
BinaryMode = Literal[
    "ADD", "SUB", "MUL", "DIV", "POW", "MIN", "MAX", "ADD_SQUARE", "MOD",
    "CMP_EQ", "CMP_NEQ", "CMP_GT", "CMP_GE", "CMP_LT", "CMP_LE", "LOGICAL_AND", "LOGICAL_OR",
    "RELU_BWD", "TANH_BWD", "SIGMOID_BWD", "ELU_BWD", "SOFTPLUS_BWD", "SWISH_BWD", "GELU_BWD", "GELU_APPROX_TANH_BWD",
]  # fmt: skip
PointwiseMode = Literal[UnaryMode, BinaryMode, "BINARY_SELECT"]

ARITY: dict[PointwiseMode, int] = {
    **dict.fromkeys(get_args(UnaryMode), 1),
    **dict.fromkeys(get_args(BinaryMode), 2),
    "BINARY_SELECT": 3,
}


IN_0 = Port("IN_0", "The first operand.", ragged=True, parameter="a")
IN_1 = Port("IN_1", "The second operand.", ragged=True, parameter="b")
IN_2 = Port("IN_2", "The predicate.", role=Role.MASK, ragged=True, parameter="mask")
OUT_0 = Port("OUT_0", "The result.", ragged=True)


class Pointwise(Computing):
    """OUT_0 = mode(IN_0, IN_1, IN_2), element by element, with broadcasting.

    The _BWD modes take the gradient as IN_0 and the forward input as IN_1. BINARY_SELECT takes its predicate last.
    """

    tag = "POINTWISE"
    inputs = Ports(IN_0, optional=(IN_1, IN_2))
    outputs = Ports(OUT_0)
    traits = (Elementwise(lambda op: (op.mode, ARITY[op.mode])),)
    needs_compute_type = is_elementwise = converts_operands = True

    mode: PointwiseMode = attribute("The function to apply; it sets the number of inputs.")
    axis: Int | None = attribute("GEN_INDEX: the axis whose coordinate is the result.", None)
    relu_lower_clip: HexFloat | None = attribute("RELU: where the slope changes; null is 0.", None)
    relu_upper_clip: HexFloat | None = attribute("RELU: the largest result; null is no limit.", None)
    relu_lower_clip_slope: HexFloat | None = attribute("RELU: the slope below the lower clip; null is 0.", None)
    swish_beta: HexFloat | None = attribute("SWISH: x * sigmoid(beta * x); null is 1.", None)
    elu_alpha: HexFloat | None = attribute("ELU: alpha * (exp(x) - 1) below 0; null is 1.", None)
    softplus_beta: HexFloat | None = attribute("SOFTPLUS: log(1 + exp(beta * x)) / beta; null is 1.", None)

    def parameters(self) -> dict[str, int | float]:
        """Returns the attributes that are set and that the mode reads. cuDNN ignores the others."""
        prefix = "axis" if self.mode == "GEN_INDEX" else self.mode.split("_")[0].lower() + "_"
        return {name: value for name, value in self if name.startswith(prefix) and value is not None}

    def effective_attributes(self) -> dict[str, object]:
        return {"mode": self.mode, **self.parameters(), "compute_data_type": self.compute_data_type}

    def depends_on_position(self) -> bool:
        return self.mode == "GEN_INDEX"

    def flops(self, node: Node) -> int:
        return element_count(node[OUT_0])

    def check(self, node: Node) -> Findings:
        if self.mode == "GEN_INDEX" and self.axis not in range(rank := len(node["IN_0"].dim)):
            axis = "null" if self.axis is None else self.axis
            yield report(shapes.ATTRIBUTE_VALUE, node, "axis", f"axis is {axis}, but IN_0 has axes 0 to {rank - 1}")
