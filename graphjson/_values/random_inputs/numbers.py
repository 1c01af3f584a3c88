"""Values for an input, chosen by the ports that it feeds."""

from collections import Counter
from collections.abc import Iterable
from math import prod, sqrt

import numpy as np
from numpy.typing import ArrayLike

from graphjson._ir import Dims, Graph, Node, Role, Tensor, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS, INTEGERS
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._runtime.groups import groups_of, index_limits, override_limits
from graphjson._runtime.ragged import packing
from graphjson._runtime.rounding import Array, Arrays, generator, limits, store
from graphjson._runtime.storage import as_held

EPSILON = 1e-5
_KEEP_PROBABILITY = 0.75
_CONSTANTS = {
    "EPSILON": EPSILON, "MOMENTUM": 0.1, "ACCUM_COUNT": 64,
    "Dropout_scale": 1 / _KEEP_PROBABILITY, "Dropout_scale_inv": _KEEP_PROBABILITY,
    "Scale_S": 256, "Descale_S": 1 / 256, "Scale_dP": 16, "Descale_dP": 1 / 16,
}  # fmt: skip
_RECIPROCALS = {"Dropout_scale": "Dropout_scale_inv", "Scale_S": "Descale_S", "Scale_dP": "Descale_dP"}
_RECIPROCALS |= {second: first for first, second in _RECIPROCALS.items()}
#: Ports, and pointwise operands as "MODE port", outside whose range results are not finite or mean nothing.
_POSITIVE = {
    "LOG IN_0", "SQRT IN_0", "RSQRT IN_0", "RECIPROCAL IN_0", "POW IN_0", "DIV IN_1", "MOD IN_1",
    "INV_VARIANCE", "PREV_RUNNING_VAR", "SQ_SUM", "TopKScores",
}  # fmt: skip
_NEAR_ONE = {"MUL X", "MUL_NO_ZEROS X"}
_MASKS = {"BINARY_SELECT IN_2", "LOGICAL_AND IN_0", "LOGICAL_AND IN_1", "LOGICAL_OR IN_0", "LOGICAL_OR IN_1"}
_MASKS |= {"LOGICAL_NOT IN_0", "Dropout_mask"}
_WEIGHTS = {"B", "W", "Weight"}
_LARGEST_INTEGER = 7

Use = tuple[Node, str]


def drawn_shape(tensor: Tensor, arrays: Arrays) -> Dims:
    """A broadcast input is drawn once, not once for each repeat."""
    if tensor.ragged_offset:
        return (packing(tensor, arrays).size,)
    return tuple(extent if step else 1 for extent, step in zip(tensor.dim, tensor.stride, strict=True))


def draw_numbers(graph: Graph, arrays: Arrays, tensors: Iterable[Tensor], seed: int) -> None:
    """Add the tensors to the arrays. Each has a stream of its own, so that giving one input changes no other."""
    uses: dict[Tensor, list[Use]] = {}
    positive: set[Tensor] = set()
    for node in reversed(graph.nodes):
        feeds_positive = not positive.isdisjoint(node.outputs.values())
        for port, tensor in node.inputs.items():
            uses.setdefault(tensor, []).append((node, port))
            if feeds_positive or _names(node, port) & _POSITIVE or port in _CONSTANTS or _is_scale(port):
                positive.add(tensor)
    for tensor in tensors:
        stream, shape = generator(seed, tensor.uid or 0), drawn_shape(tensor, arrays)
        special = (_for_port(node, port, shape, stream, arrays) for node, port in uses.get(tensor, ()))
        drawn = next((values for values in special if values is not None), None)
        if drawn is None:
            drawn = _plain(tensor, uses.get(tensor, []), tensor in positive, shape, stream)
        arrays[tensor] = as_held(tensor, np.resize(store(drawn, type_of(tensor)), shape))


def _names(node: Node, port: str) -> set[str]:
    return {port, f"{getattr(node.op, 'mode', '')} {port}"}


def _is_scale(port: str) -> bool:
    return port == "scale" or port.startswith(("Scale_", "Descale_"))


def _for_port(node: Node, port: str, shape: Dims, stream: np.random.Generator, arrays: Arrays) -> ArrayLike | None:
    """Values for a port that asks for more than plain numbers. They are repeated to fill the shape."""
    size = prod(shape)
    if port in _RECIPROCALS and (partner := node.inputs.get(_RECIPROCALS[port])) in arrays and partner:
        with np.errstate(divide="ignore"):
            return np.asarray(1 / arrays[partner].astype(float))
    if port in _CONSTANTS:
        return _CONSTANTS[port]
    if _is_scale(port):
        return np.exp2(stream.integers(-1, 2, size))
    if port == "Attn_scale":
        return 1 / sqrt(node["Q"].dim[3])
    if port in ("Seed", "Offset", "Block_mask"):
        return stream.integers(0, 256, size)
    if port.startswith("Page_table_"):
        return stream.permutation(node[port[-1]].dim[0])
    if highest := override_limits(node).get(port):
        return stream.integers(1, highest, size, endpoint=True)
    if (declared := node.op.port(port)) and declared.role is Role.GROUP_OFFSETS:
        groups = groups_of(node)
        return [0, *np.sort(stream.integers(0, groups.rows, groups.count - 1, endpoint=True)), groups.rows]
    if isinstance(node.op, MoeGroupedMatmul) and port in index_limits(node.op, node):
        return _routing(node.op, node, port, stream, arrays)
    return None


def _routing(op: MoeGroupedMatmul, node: Node, port: str, stream: np.random.Generator, arrays: Arrays) -> Array:
    """Indices with which no two rows have both the same TokenIndex and the same TokenKs."""
    bounds = index_limits(op, node)
    limit = bounds.pop(port)
    for other in bounds:
        if node[other] in arrays:
            seen: Counter[int] = Counter()
            earlier = []
            for value in arrays[node[other]].ravel().tolist():
                earlier.append(seen[value])
                seen[value] += 1
            return np.array([count % limit for count in earlier])
    rows: Array = stream.permutation(node[port].dim[1])
    if port == "TokenIndex" and bounds:
        rows //= op.top_k
    rows %= limit
    return rows


def _plain(tensor: Tensor, uses: list[Use], is_positive: bool, shape: Dims, stream: np.random.Generator) -> Array:
    data_type = type_of(tensor)
    names = [_names(node, port) for node, port in uses]
    if data_type in BOOLEANS or (names and not is_positive and all(name & _MASKS for name in names)):
        return np.asarray(stream.random(shape) < _KEEP_PROBABILITY)
    lowest = limits(data_type)[0]
    if data_type in INTEGERS:
        return stream.integers(1 if is_positive else max(int(lowest), -_LARGEST_INTEGER), _LARGEST_INTEGER + 1, shape)
    if any(name & _NEAR_ONE for name in names):
        return np.exp(stream.standard_normal(shape) / sqrt(prod(shape)))
    drawn = stream.uniform(0.5, 2, shape) if is_positive or lowest >= 0 else stream.standard_normal(shape)
    # Weights keep a product near the size of its other operand, so that deep graphs stay within HALF.
    terms = [_terms(tensor, port) for _, port in uses if port in _WEIGHTS and BITS[data_type] > 8]
    return np.asarray(drawn / max(terms, default=1) ** (1 if is_positive else 0.5))


def _terms(weight: Tensor, port: str) -> int:
    return prod(weight.dim[1:]) if port == "W" else weight.dim[-2]
