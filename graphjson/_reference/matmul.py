"""Matrix products, plain and grouped by expert."""

import numpy as np

from graphjson._arrays.groups import destinations, groups_of
from graphjson._arrays.rounding import Array
from graphjson._ir import Node, has
from graphjson._ops import matmul as kinds
from graphjson._ops.matmul import K_OVERRIDE, M_OVERRIDE, N_OVERRIDE, Matmul, MatmulFp8, MoeGroupedMatmul
from graphjson._reference.kernels import RefusedForm, Values, amax, kernel, product


def _overridden_product(x: Values, padding: float) -> Array:
    left, right = x["A"], x["B"]
    if K_OVERRIDE in x:
        inner = np.arange(left.shape[-1])
        left, right = np.where(inner < x[K_OVERRIDE], left, 0), np.where(inner[:, None] < x[K_OVERRIDE], right, 0)
    result = product(left, right)
    rows, columns = result.shape[-2:]
    for port, index in ((M_OVERRIDE, np.arange(rows)[:, None]), (N_OVERRIDE, np.arange(columns))):
        if port in x:
            result = np.where(index < x[port], result, padding)
    return result


_PRODUCT = "A B C M_override N_override K_override"
_LOST_PADDING = RefusedForm(
    "padding_value",
    "overrides with a null padding_value, which may have been inf, -inf or NaN",
    lambda op, node: op.padding_value is None and has(node, M_OVERRIDE, N_OVERRIDE),
)


@kernel(Matmul, implements=f"{_PRODUCT} padding_value", refuses=[_LOST_PADDING])
def matmul(op: Matmul, node: Node, x: Values) -> Values:
    return {"C": _overridden_product(x, op.padding_value or 0)}


@kernel(MatmulFp8, implements=f"{_PRODUCT} Descale_A Descale_B Scale_C Amax_C")
def matmul_fp8(op: MatmulFp8, node: Node, x: Values) -> Values:
    result = _overridden_product(x, 0) * x["Descale_A"].item() * x["Descale_B"].item()
    return {"C": result * x["Scale_C"].item(), "Amax_C": amax(result)}


@kernel(MoeGroupedMatmul, implements="Token Weight FirstTokenOffset TokenIndex TokenKs TopKScores Output mode top_k")
def grouped_matmul(op: MoeGroupedMatmul, node: Node, x: Values) -> Values:
    tokens, weights = x["Token"][0], x["Weight"]
    result = np.zeros(node["Output"].dim[1:])
    for group, rows in enumerate(groups_of(node).slices(x["FirstTokenOffset"])):
        taken = x["TokenIndex"][0, rows, 0] if op.mode == "GATHER" else rows
        routed = product(tokens[taken], weights[group % len(weights)])
        if op.mode == "SCATTER":
            result[destinations(op, rows, x["TokenIndex"], x["TokenKs"])] = routed
        elif op.mode == "COMBINE":
            index, ks = x["TokenIndex"][0, rows, 0], x["TokenKs"][0, rows, 0]
            np.add.at(result, index, x["TopKScores"][0, index, ks, None] * routed)
        else:
            result[rows] = routed
    return {"Output": result}


@kernel(kinds.MoeGroupedMatmulBackward, implements="DOutput Token FirstTokenOffset DWeight")
def grouped_matmul_backward(op: kinds.MoeGroupedMatmulBackward, node: Node, x: Values) -> Values:
    groups = groups_of(node).slices(x["FirstTokenOffset"])
    return {"DWeight": np.stack([product(x["Token"][0, rows].T, x["DOutput"][0, rows]) for rows in groups])}
