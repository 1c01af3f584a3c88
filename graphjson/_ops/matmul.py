"""Matrix products, plain and grouped by expert."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import ClassVar, Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir import (
    Dims,
    Findings,
    Inferred,
    Node,
    Op,
    Port,
    Ports,
    Role,
    element_count,
    has,
    operand,
    present,
    report,
    shaped,
)
from graphjson._ir.attributes import Int, Number, attribute
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.node import exclude, require
from graphjson._ir.op import Computing, Trait, Traits
from graphjson._ir.ports import Axes, Axis
from graphjson._ir.relations import Equal, Relation, Whole
from graphjson._ir.strides import broadcast, broadcasts_to, packed
from graphjson._ops.common import group_relations
from graphjson._ops.traits import AttributesSet, Rank

A = Port("A", "The left operand, [..., m, k].")
B = Port("B", "The right operand, [..., k, n].", role=Role.WEIGHT)
C = Port("C", "The product, [..., m, n].")
OVERRIDES = M_OVERRIDE, N_OVERRIDE, K_OVERRIDE = tuple(
    Port(f"{size}_override", f"The valid {size} of each product.", role=Role.INDEX, types=INDEX_TYPES, bounds=axis)
    for size, axis in {"M": (A, -2), "N": (B, -1), "K": (A, -1)}.items()
)

_EXPERTS, _TOKENS, _M, _K, _N = map(Axis, ("experts", "tokens", "m", "k", "n"))
TOKEN = Port("Token", "The tokens, [1, rows, k].", (None, _TOKENS, _K))
WEIGHT = Port("Weight", "Each expert's matrix, [experts, k, n].", (_EXPERTS, _K, _N), role=Role.WEIGHT)
FIRST_TOKEN_OFFSET = Port(
    "FirstTokenOffset", "The first row of each group.", (_EXPERTS,), role=Role.GROUP_OFFSETS, types=INDEX_TYPES
)
TOKEN_INDEX = Port("TokenIndex", "The token of each routed row.", (None, _TOKENS), role=Role.INDEX, types=INDEX_TYPES)
TOKEN_KS = TOKEN_INDEX.but(name="TokenKs", doc="Which of its token's top_k experts each routed row is for.")
TOP_K_SCORES = Port("TopKScores", "COMBINE: the weight of each token's top_k results.", role=Role.PARAMETER)
_DOUTPUT = Port("DOutput", "The gradient of Output.", (None, _TOKENS, _N))
_ROUTING = {
    "GATHER": [TOKEN_INDEX],
    "SCATTER": [TOKEN_INDEX, TOKEN_KS],
    "COMBINE": [TOKEN_INDEX, TOKEN_KS, TOP_K_SCORES],
}


def _check_contraction(node: Node, left: str, right: str) -> Findings:
    columns, rows = node[left].dim[-1], node[right].dim[-2]
    if columns != rows:
        message = f"cannot contract the {columns} columns of {operand(node, left)} with the {rows} rows of "
        help = f"{right} should have dim {[*node[right].dim[:-2], columns, node[right].dim[-1]]}, if {left} is right."
        yield report(shapes.OPERAND_SHAPES, node, right, message + operand(node, right), help)


class BatchedProduct(Computing):
    """Holds what MATMUL and MATMUL_FP8 share."""

    traits: ClassVar[Traits] = (Rank(A, B, at_least=2),)
    is_contraction = True

    def axes(self, node: Node) -> Mapping[str, Axes]:
        matrices: dict[str, Axes] = {A: (_M, _K), B: (_K, _N), C: (_M, _N)}
        return {port: axes[:-2] + matrices.get(port, ()) for port, axes in super().axes(node).items()}

    def spanned_axes(self, node: Node) -> Mapping[str, Dims]:
        return {A: (-1,), B: (-2,)}

    def flops(self, node: Node) -> int:
        return 2 * element_count(node[C]) * node[A].dim[-1]

    def check(self, node: Node) -> Findings:
        yield from _check_contraction(node, "A", "B")
        batch = broadcast(node["A"].dim[:-2], node["B"].dim[:-2])
        if batch is None:
            message = f"{shaped(node, 'B')} and {shaped(node, 'A')}, whose batch axes do not broadcast"
            yield report(shapes.OPERAND_SHAPES, node, "B", message)
            return
        for port, tensor in present(node, *OVERRIDES):
            if not broadcasts_to(tensor.dim, (*batch, 1, 1)):
                message = f"{shaped(node, port)}, but one size per product is {[*batch, 1, 1]}"
                yield report(shapes.OPERAND_SHAPES, node, port, message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        left, right = node["A"].dim, node["B"].dim
        product = (*map(max, left[:-2], right[:-2]), left[-2], right[-1])
        return {"C": Inferred(product), "Amax_C": Inferred((1,) * len(product))}


class Matmul(BatchedProduct):
    """C[..., m, n] = A[..., m, k] @ B[..., k, n]; the leading axes broadcast.

    The override ports give each product's valid M, N and K.
    """

    tag = "MATMUL"
    inputs = Ports(A, B, optional=OVERRIDES)
    outputs = Ports(C)
    needs_compute_type = True

    padding_value: Number | None = attribute("Fills C outside the overrides; null stands for inf or NaN.", 0.0)

    def effective_attributes(self) -> dict[str, object]:
        padding = self.padding_value
        return vars(self) | {"padding_value": None if padding is None else float(padding)}  # JSON may write 0.0 as 0

    def check(self, node: Node) -> Findings:
        found = list(super().check(node))
        yield from found
        if self.padding_value is None and has(node, *OVERRIDES) and not found:
            yield report(shapes.NOT_CHECKABLE, node, "padding_value", "padding_value was inf, -inf or NaN")


class MatmulFp8(BatchedProduct):
    """T = (A @ B) * Descale_A * Descale_B; C = T * Scale_C; Amax_C = max |T|."""

    tag = "MATMUL_FP8"
    inputs = Ports(
        A,
        B,
        Port("Descale_A", "Multiplies A when it is read.", role=Role.SCALE, scalar=True),
        Port("Descale_B", "Multiplies B when it is read.", role=Role.SCALE, scalar=True),
        Port("Scale_C", "Multiplies C before it is rounded.", role=Role.SCALE, scalar=True),
        optional=OVERRIDES,
    )
    outputs = Ports(C, Port("Amax_C", "The largest magnitude before Scale_C.", role=Role.SCALE))


def _check_dim(node: Node, port: str, wanted: Dims, meaning: str) -> Findings:
    if node[port].dim != wanted:
        yield report(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but {meaning} is {list(wanted)}")


class _GroupedRows(Trait):
    def check(self, node: Node) -> Findings:
        yield from _check_dim(node, "Token", (1, *node["Token"].dim[1:]), "a matrix of tokens")
        yield from _check_dim(node, "FirstTokenOffset", (node["FirstTokenOffset"].dim[0], 1, 1), "a list of rows")


class MoeGroupedMatmul(Op):
    """Multiplies each group of Token's rows by its expert's Weight. FirstTokenOffset says where the groups start."""

    tag = "MOE_GROUPED_MATMUL"
    inputs = Ports(TOKEN, WEIGHT, FIRST_TOKEN_OFFSET, optional=(TOKEN_INDEX, TOKEN_KS, TOP_K_SCORES))
    outputs = Ports(Port("Output", "The products, [1, rows, n].", (None, None, _N)))
    traits = (AttributesSet("mode"), Rank(*inputs, exactly=3), _GroupedRows())
    is_contraction = True

    mode: Literal["NONE", "GATHER", "SCATTER", "COMBINE"] | None = attribute("How TokenIndex routes rows.", "NONE")
    top_k: Int = attribute("Experts per token, for SCATTER and COMBINE.", 0)

    def group_count(self, node: Node) -> int:
        """Returns the number of groups. FirstTokenOffset holds their starts, and may close with the last one's end."""
        entries, experts = node["FirstTokenOffset"].dim[0], node["Weight"].dim[0]
        return entries if entries == 1 or (experts > 1 and entries % experts == 0) else entries - 1

    def groups(self, node: Node) -> tuple[int, int]:
        return self.group_count(node), node[TOKEN_INDEX if self.mode == "GATHER" else TOKEN].dim[1]

    def index_limits(self, node: Node) -> dict[str, int]:
        if self.mode == "GATHER":
            return {TOKEN_INDEX: node[TOKEN].dim[1]}
        tokens = -(-node["Output"].dim[1] // (self.top_k if self.mode == "SCATTER" else 1))
        return {} if self.mode == "NONE" else {TOKEN_INDEX: tokens, TOKEN_KS: self.top_k}

    def relations(self, node: Node) -> Iterator[Relation]:
        if TOKEN_INDEX in node:
            yield Whole([(tensor, 1) for _, tensor in present(node, TOKEN, TOKEN_INDEX, TOKEN_KS)])
        else:
            yield Equal((node["Output"], 1), (node[TOKEN], 1))
        yield from group_relations(node[FIRST_TOKEN_OFFSET], node[WEIGHT])

    def flops(self, node: Node) -> int:
        return 2 * node[TOKEN_INDEX if TOKEN_INDEX in node else TOKEN].dim[1] * prod(node[WEIGHT].dim[1:])

    def check_ports(self, node: Node) -> Findings:
        yield from require(node, _ROUTING.get(self.mode or "", ()), f"mode {self.mode}")
        if self.mode != "COMBINE":
            yield from exclude(node, [TOP_K_SCORES], f"mode {self.mode}")

    def check(self, node: Node) -> Findings:
        yield from _check_contraction(node, "Token", "Weight")
        experts = node["Weight"].dim[0]
        if self.group_count(node) % experts:
            message = f"{shaped(node, 'FirstTokenOffset')}, which does not give each of {experts} experts a group"
            yield report(shapes.OPERAND_SHAPES, node, "FirstTokenOffset", message)
        if self.mode == "GATHER":
            yield from _check_dim(node, "TokenIndex", (1, node["TokenIndex"].dim[1], 1), "one index per row")
        elif self.mode != "NONE":
            for port in ("TokenIndex", "TokenKs"):
                yield from _check_dim(node, port, (1, node["Token"].dim[1], 1), "one index per row of Token")
            if self.top_k < 1:
                yield report(shapes.ATTRIBUTE_VALUE, node, "top_k", f"top_k is {self.top_k}, but must be at least 1")
            elif self.mode == "COMBINE":
                yield from _check_dim(node, "TopKScores", (1, node["TopKScores"].dim[1], self.top_k), "top_k per row")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        rows_from = {"GATHER": "TokenIndex", "COMBINE": "TopKScores"}.get(self.mode or "", "Token")
        return {"Output": Inferred((1, node[rows_from].dim[1], node["Weight"].dim[2]))}


class MoeGroupedMatmulBackward(Op):
    """DWeight[e] is the transpose of expert e's rows of Token times its rows of DOutput."""

    tag = "MOE_GROUPED_MATMUL_BWD"
    inputs = Ports(_DOUTPUT, TOKEN, FIRST_TOKEN_OFFSET)
    outputs = Ports(Port("DWeight", "The gradient of Weight.", WEIGHT.axes))
    traits = (Rank(TOKEN, _DOUTPUT, FIRST_TOKEN_OFFSET, exactly=3), _GroupedRows())
    is_contraction = True

    def relations(self, node: Node) -> Iterator[Relation]:
        return group_relations(node[FIRST_TOKEN_OFFSET], node["DWeight"])

    def groups(self, node: Node) -> tuple[int, int]:
        return node["DWeight"].dim[0], node[TOKEN].dim[1]

    def flops(self, node: Node) -> int:
        return 2 * element_count(node[TOKEN]) * node[_DOUTPUT].dim[2]

    def check(self, node: Node) -> Findings:
        return _check_dim(node, "DOutput", (1, node["Token"].dim[1], node["DOutput"].dim[2]), "one row per token")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        entries = node["FirstTokenOffset"].dim[0]
        has_end = node["DWeight"].dim[:1] == (entries - 1,)  # the offsets may close with the end of the last group
        dim = (entries - has_end, node["Token"].dim[2], node["DOutput"].dim[2])
        return {"DWeight": Inferred(dim, lambda dim: packed(dim, (0, 2, 1)))}
