"""Matrix products, plain and grouped by expert."""

from collections.abc import Mapping
from typing import Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.op import (
    Checks,
    Computing,
    Findings,
    Inferred,
    Int,
    Node,
    Number,
    Op,
    Ports,
    attribute,
    exclude,
    fault,
    has,
    operand,
    present,
    require,
    shaped,
)
from graphjson._ir.strides import Dims, broadcast, broadcasts_to, packed
from graphjson._ops.traits import AttributesSet, Rank, Scalars, Typed

_OVERRIDES = "M_override N_override K_override"


def _check_contraction(node: Node, left: str, right: str) -> Findings:
    columns, rows = node[left].dim[-1], node[right].dim[-2]
    if columns != rows:
        message = f"cannot contract the {columns} columns of {operand(node, left)} with the {rows} rows of "
        help = f"{right} should have dim {[*node[right].dim[:-2], columns, node[right].dim[-1]]}, if {left} is right."
        yield fault(shapes.OPERAND_SHAPES, node, right, message + operand(node, right), help)


class _BatchedProduct(Checks):
    def check(self, node: Node) -> Findings:
        yield from _check_contraction(node, "A", "B")
        batch = broadcast(node["A"].dim[:-2], node["B"].dim[:-2])
        if batch is None:
            message = f"{shaped(node, 'B')} and {shaped(node, 'A')}, whose batch axes do not broadcast"
            yield fault(shapes.OPERAND_SHAPES, node, "B", message)
            return
        for port, tensor in present(node, _OVERRIDES):
            if not broadcasts_to(tensor.dim, (*batch, 1, 1)):
                message = f"{shaped(node, port)}, but one size per product is {[*batch, 1, 1]}"
                yield fault(shapes.OPERAND_SHAPES, node, port, message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        left, right = node["A"].dim, node["B"].dim
        product = (*map(max, left[:-2], right[:-2]), left[-2], right[-1])
        return {"C": Inferred(product), "Amax_C": Inferred((1,) * len(product))}


class Matmul(Computing):
    """C[..., m, n] = A[..., m, k] @ B[..., k, n]; the leading axes broadcast.

    The override ports give each product's valid M, N and K.
    """

    tag = "MATMUL"
    inputs = Ports("A B", optional=_OVERRIDES)
    outputs = Ports("C")
    traits = (Rank("A B", at_least=2), _BatchedProduct(), Typed(_OVERRIDES, INDEX_TYPES))
    needs_compute_type = True

    padding_value: Number | None = attribute("Fills C outside the overrides; null stands for inf or NaN.", 0.0)

    def check(self, node: Node) -> Findings:
        if self.padding_value is None and has(node, _OVERRIDES):
            yield fault(shapes.NOT_CHECKABLE, node, "padding_value", "padding_value was inf, -inf or NaN")


class MatmulFp8(Computing):
    """T = (A @ B) * Descale_A * Descale_B; C = T * Scale_C; Amax_C = max |T|."""

    tag = "MATMUL_FP8"
    inputs = Ports("A B Descale_A Descale_B Scale_C", optional=_OVERRIDES)
    outputs = Ports("C Amax_C")
    traits = (*Matmul.traits, Scalars("Descale_A Descale_B Scale_C"))


def _check_dim(node: Node, port: str, wanted: Dims, meaning: str) -> Findings:
    if port in node and node[port].dim != wanted:
        yield fault(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but {meaning} is {list(wanted)}")


class _GroupedRows(Checks):
    def check(self, node: Node) -> Findings:
        yield from _check_dim(node, "Token", (1, *node["Token"].dim[1:]), "a matrix of tokens")
        yield from _check_dim(node, "FirstTokenOffset", (node["FirstTokenOffset"].dim[0], 1, 1), "a list of rows")


class MoeGroupedMatmul(Op):
    """Multiplies each group of Token's rows by its expert's Weight. FirstTokenOffset says where the groups start."""

    tag = "MOE_GROUPED_MATMUL"
    inputs = Ports("Token Weight FirstTokenOffset", optional="TokenIndex TokenKs TopKScores")
    outputs = Ports("Output")
    traits = (
        AttributesSet("mode"),
        Rank(" ".join(inputs.names), 3, 3),
        _GroupedRows(),
        Typed("FirstTokenOffset TokenIndex TokenKs", INDEX_TYPES),
    )

    mode: Literal["NONE", "GATHER", "SCATTER", "COMBINE"] | None = attribute("How TokenIndex routes rows.", "NONE")
    top_k: Int = attribute("Experts per token, for SCATTER and COMBINE.", 0)

    def group_count(self, node: Node) -> int:
        """FirstTokenOffset holds this many starts, followed by the end if it has one entry more."""
        entries, experts = node["FirstTokenOffset"].dim[0], node["Weight"].dim[0]
        return entries if entries == 1 or (experts > 1 and entries % experts == 0) else entries - 1

    def check_ports(self, node: Node) -> Findings:
        needed = {"GATHER": "TokenIndex", "SCATTER": "TokenIndex TokenKs", "COMBINE": "TokenIndex TokenKs TopKScores"}
        yield from require(node, needed.get(self.mode or "", ""), f"mode {self.mode}")
        if self.mode != "COMBINE":
            yield from exclude(node, "TopKScores", f"mode {self.mode}")

    def check(self, node: Node) -> Findings:
        yield from _check_contraction(node, "Token", "Weight")
        experts = node["Weight"].dim[0]
        if self.group_count(node) % experts:
            message = f"{shaped(node, 'FirstTokenOffset')}, which does not give each of {experts} experts a group"
            yield fault(shapes.OPERAND_SHAPES, node, "FirstTokenOffset", message)
        if self.mode == "GATHER":
            yield from _check_dim(node, "TokenIndex", (1, node["TokenIndex"].dim[1], 1), "one index per row")
        elif self.mode != "NONE":
            for port in ("TokenIndex", "TokenKs"):
                yield from _check_dim(node, port, (1, node["Token"].dim[1], 1), "one index per row of Token")
            if self.top_k < 1:
                yield fault(shapes.ATTRIBUTE_VALUE, node, "top_k", f"top_k is {self.top_k}, but must be at least 1")
            elif self.mode == "COMBINE":
                yield from _check_dim(node, "TopKScores", (1, node["TopKScores"].dim[1], self.top_k), "top_k per row")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        rows_from = {"GATHER": "TokenIndex", "COMBINE": "TopKScores"}.get(self.mode or "", "Token")
        return {"Output": Inferred((1, node[rows_from].dim[1], node["Weight"].dim[2]))}


class MoeGroupedMatmulBackward(Op):
    """DWeight[e] is the transpose of expert e's rows of Token times its rows of DOutput."""

    tag = "MOE_GROUPED_MATMUL_BWD"
    inputs = Ports("DOutput Token FirstTokenOffset")
    outputs = Ports("DWeight")
    traits = (Rank("Token DOutput FirstTokenOffset", 3, 3), _GroupedRows(), Typed("FirstTokenOffset", INDEX_TYPES))

    def check(self, node: Node) -> Findings:
        return _check_dim(node, "DOutput", (1, node["Token"].dim[1], node["DOutput"].dim[2]), "one row per token")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        entries = node["FirstTokenOffset"].dim[0]
        has_end = node["DWeight"].dim[:1] == (entries - 1,)  # the offsets may close with the end of the last group
        dim = (entries - has_end, node["Token"].dim[2], node["DOutput"].dim[2])
        return {"DWeight": Inferred(dim, lambda dim: packed(dim, (0, 2, 1)))}
