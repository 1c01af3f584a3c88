"""Values for an input, chosen by the ports that it feeds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from math import prod, sqrt

import numpy as np
from numpy.typing import ArrayLike

from graphjson._arrays.groups import groups_of, override_limits
from graphjson._arrays.loops import tracked
from graphjson._arrays.ragged import packing
from graphjson._arrays.rounding import Array, Arrays, generator, limits, store
from graphjson._arrays.storage import as_held
from graphjson._ir import Dims, Graph, Node, Port, Role, Tensor, Uses, connected, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS, INTEGERS
from graphjson._ops import batchnorm, norm
from graphjson._ops.attention import SdpaFp8Backward, ports
from graphjson._ops.convolution import W
from graphjson._ops.layout import Reshape
from graphjson._ops.matmul import TOKEN_INDEX, TOP_K_SCORES, MoeGroupedMatmul
from graphjson._ops.pointwise import IN_0, IN_1, PointwiseMode
from graphjson._ops.rng import OFFSET, SEED

DEFAULT_EPSILON = 1e-5
_KEEP_PROBABILITY = 0.75
_FP8 = {port.name: port for port in SdpaFp8Backward.inputs}
#: Pairs of ports whose values are reciprocal, and the value of the first.
_PAIRS = {
    (ports.DROPOUT_SCALE_INV, ports.DROPOUT_SCALE): _KEEP_PROBABILITY,
    (_FP8["Scale_S"], _FP8["Descale_S"]): 256,
    (_FP8["Scale_dP"], _FP8["Descale_dP"]): 16,
}
_RECIPROCALS = {port: partner for pair in _PAIRS for port, partner in (pair, pair[::-1])}
_CONSTANTS = {norm.EPSILON: DEFAULT_EPSILON, batchnorm.MOMENTUM: 0.1, batchnorm.ACCUM_COUNT: 64}
_CONSTANTS |= {
    port: value for pair, first in _PAIRS.items() for port, value in ((pair[0], first), (pair[1], 1 / first))
}
#: Operands whose results are not finite, or mean nothing, unless they are positive.
_POSITIVE_PORTS = {norm.INV_VARIANCE, batchnorm.PREV_RUNNING_VAR, batchnorm.SQ_SUM, TOP_K_SCORES, *_CONSTANTS}
_POSITIVE_OPERAND: dict[str | None, Port] = {
    "LOG": IN_0, "SQRT": IN_0, "RSQRT": IN_0, "RECIPROCAL": IN_0, "POW": IN_0, "DIV": IN_1, "MOD": IN_1,
}  # fmt: skip
_LOGICAL: set[PointwiseMode] = {"LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"}
_SCALES = (Role.SCALE, Role.BLOCK_SCALE)
_LARGEST_INTEGER = 7

Use = tuple[Node, Port]


def distinct_shape(tensor: Tensor, arrays: Arrays) -> Dims:
    """Returns the shape of the numbers to generate. The repeats of a broadcast input take none."""
    if tensor.ragged_offset:
        return (packing(tensor, arrays).size,)
    return tuple(extent if step else 1 for extent, step in zip(tensor.dim, tensor.stride, strict=True))


def fill_numbers(graph: Graph, arrays: Arrays, tensors: Iterable[Tensor], seed: int) -> None:
    """Adds random tensors to the arrays. Each has its own stream, so that giving one input changes no other."""
    index = Uses(graph.nodes)
    sensitive = [tensor for node in graph.nodes for port, tensor in _inputs(node) if _must_be_positive(node, port)]
    positive = set(sensitive).union(*(node.inputs.values() for node in index.backward_slice(sensitive)[0]))
    for tensor in tracked(list(tensors), "random inputs", "tensor"):
        stream, shape = generator(seed, tensor.uid or 0), distinct_shape(tensor, arrays)
        uses = _uses_of(tensor, index)
        special = (_for_port(node, port, shape, stream, arrays) for node, port in uses)
        if (numbers := next((values for values in special if values is not None), None)) is None:
            numbers = _plain(tensor, uses, tensor in positive, shape, stream)
        arrays[tensor] = as_held(tensor, np.resize(store(numbers, type_of(tensor)), shape))


def _uses_of(tensor: Tensor, index: Uses) -> list[Use]:
    """Returns the ports that read the tensor. A reshape that only adds axes of extent 1 stands for its own readers."""
    uses = []
    for node in index.readers(tensor)[::-1]:
        if isinstance(node.op, Reshape) and not index.producer(tensor) and _longer(node["Y"]) == _longer(tensor):
            uses += _uses_of(node["Y"], index)
        else:
            uses += [(node, port) for port, read in _inputs(node) if read is tensor]
    return uses


def _longer(tensor: Tensor) -> list[int]:
    return [extent for extent in tensor.dim if extent > 1]


def _inputs(node: Node) -> list[tuple[Port, Tensor]]:
    return [(port, tensor) for port, tensor in connected(node) if port not in node.outputs]


def _must_be_positive(node: Node, port: Port) -> bool:
    is_operand = _POSITIVE_OPERAND.get(node.op.mode_name()) == port
    return is_operand or port in _POSITIVE_PORTS or port.role in _SCALES


def _for_port(node: Node, port: Port, shape: Dims, stream: np.random.Generator, arrays: Arrays) -> ArrayLike | None:
    """Returns values for a port that needs more than plain numbers. They are repeated to fill the shape."""
    size = prod(shape)
    if port in _RECIPROCALS and (partner := node.inputs.get(_RECIPROCALS[port])) in arrays and partner:
        with np.errstate(divide="ignore"):
            return np.asarray(1 / arrays[partner].astype(float))
    if port in _CONSTANTS:
        return _CONSTANTS[port]
    if port.role in _SCALES:
        return np.exp2(stream.integers(-1, 2, size))
    if port == ports.ATTN_SCALE:
        return 1 / sqrt(node["Q"].dim[3])
    if port in (SEED, OFFSET, ports.BLOCK_MASK):
        return stream.integers(0, 256, size)
    if port.role is Role.PAGE_TABLE and port.like:
        return stream.permutation(node[port.like].dim[0])
    if highest := override_limits(node).get(port):
        return stream.integers(1, highest, size, endpoint=True)
    if port.role is Role.GROUP_OFFSETS:
        groups = groups_of(node)
        return [0, *np.sort(stream.integers(0, groups.rows, groups.count - 1, endpoint=True)), groups.rows]
    if isinstance(node.op, MoeGroupedMatmul) and port in node.op.index_limits(node):
        return _routing(node.op, node, port, stream, arrays)
    return None


def _routing(op: MoeGroupedMatmul, node: Node, port: str, stream: np.random.Generator, arrays: Arrays) -> Array:
    """Returns indices with which no two rows have both the same TokenIndex and the same TokenKs."""
    bounds = op.index_limits(node)
    limit = bounds.pop(port)
    for other in bounds:
        if node[other] in arrays:
            seen: dict[int, Iterator[int]] = defaultdict(count)
            return np.array([next(seen[value]) % limit for value in arrays[node[other]].ravel().tolist()])
    rows: Array = stream.permutation(node[port].dim[1])
    if port == TOKEN_INDEX and bounds:
        rows //= op.top_k
    return rows % limit


def _plain(tensor: Tensor, uses: list[Use], is_positive: bool, shape: Dims, stream: np.random.Generator) -> Array:
    data_type = type_of(tensor)
    is_mask = (port.role is Role.MASK or n.op.mode_name() in _LOGICAL for n, port in uses)
    if data_type in BOOLEANS or (uses and not is_positive and all(is_mask)):
        return np.asarray(stream.random(shape) < _KEEP_PROBABILITY)
    lowest = limits(data_type)[0]
    if data_type in INTEGERS:
        return stream.integers(1 if is_positive else max(int(lowest), -_LARGEST_INTEGER), _LARGEST_INTEGER + 1, shape)
    if any(not node.op.is_elementwise and node.op.mode_name() in ("MUL", "MUL_NO_ZEROS") for node, _ in uses):
        return np.exp(stream.standard_normal(shape) / sqrt(prod(shape)))
    numbers = stream.uniform(0.5, 2, shape) if is_positive or lowest >= 0 else stream.standard_normal(shape)
    # Weights keep a product near the size of its other operand, so that deep graphs stay within HALF.
    weights = [(port, node[port].dim) for node, port in uses if port.role is Role.WEIGHT and BITS[data_type] > 8]
    terms = max((prod(dim[1:]) if port == W else dim[-2] for port, dim in weights), default=1)
    return np.asarray(numbers / terms ** (1 if is_positive else 0.5))
