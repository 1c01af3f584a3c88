"""How far rounding may move each element of a result in a sound kernel, worked out beside the result itself.

One rounding counts as one unit in the last place, which is about four standard deviations of the difference between
two kernels that round independently. Errors add up in quadrature.

Bounds are worked out only for the rows that fail without them. Apart from attention's, they allow for this:
- Matmuls and convolutions: TF32 operands, and an accumulator that truncates to FLOAT, or to 14 bits in FP8.
- Pointwise nodes: each operand lying anywhere within its own bound.
- Other kinds: the largest change in four trials, with operands moved by their bounds and by FLOAT's rounding.
- A result that another node reads: rounding to its own type. A FLOAT one is allowed 16 bits only as a factor of a
  matmul or convolution whose other factor has them.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array, epsilon, generator, is_floating, is_whole, store, widen
from graphjson._ir import DataType, Graph, Node, Role, Tensor, Uses, connected, element_count, present, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ops.attention import attention_of
from graphjson._ops.common import DY
from graphjson._ops.convolution import DW
from graphjson._ops.norm import DBIAS, DSCALE, BackwardNorm
from graphjson._ops.pointwise import IN_0, OUT_0, Pointwise
from graphjson._reference.attention_bounds import attention_bounds
from graphjson._reference.kernels import Values, each_sequence, run_kernel, sum_to

_FLOAT_STEP, _TF32_STEP = 2.0**-23, 2.0**-10
#: Hopper keeps about 14 bits of an FP8 sum, to which it adds 32 terms at a time.
_FP8_SUM = 2.0**-13 / 32
_TRIALS = 4
_AT_ONCE = 2**16


@dataclass
class Setting:
    """What a node's results and bounds depend on besides the node, worked out once for a run."""

    graph: Graph
    uses: Uses
    #: The type for an estimate, in place of float64 and exact integers.
    dtype: type | None

    @cached_property
    def working_epsilon(self) -> float:
        """The precision that kernels aim at, which is that of the graph's 16-bit type."""
        types = {tensor.data_type for tensor in self.graph.tensors if not tensor.is_pass_by_value}
        narrow: tuple[DataType, ...] = ("HALF", "BFLOAT16")
        return max([_FLOAT_STEP, *(epsilon(data_type) for data_type in narrow if data_type in types)])


def bound(setting: Setting, node: Node, x: Values, errors: Values) -> Values:
    """Returns bounds for a node's results, given its operands and the bounds of those that are inexact."""
    op = node.op
    if op.is_attention:
        return attention_bounds(attention_of(node), node, x, errors)
    if op.is_data_movement:
        if not errors:
            return {}
        moved = {port: widen(errors[port]) if port in errors else np.zeros(x[port].shape) for port in node.inputs}
        return run_kernel(node, moved)
    if op.is_contraction:
        return _of_products(node, x, errors, _accumulation(setting.graph, node))
    if isinstance(op, Pointwise):
        return _of_pointwise(setting, op, node, x, errors)
    return {} if op.draws_random_numbers() else _by_trial(node, x, errors)


def operand_type(node: Node) -> DataType | None:
    """Returns the narrowest floating type among the factors of a contraction."""
    factors = (type_of(tensor) for port, tensor in connected(node, Role.DATA, Role.WEIGHT) if port in node.inputs)
    return max(filter(is_floating, factors), key=epsilon, default=None)


def with_rounding(node: Node, tensor: Tensor, values: Array, own: Array | None, uses: Uses) -> Array | None:
    """Adds the rounding of a result that other nodes read. Tensor cores take both factors in one 16-bit type."""
    if not is_floating(type_of(tensor)) or not (readers := uses.readers(tensor)):
        return own
    products = (reader for reader in readers if reader.op.is_contraction and not reader.op.is_attention)
    steps = [epsilon(each) for each in map(operand_type, products) if each and BITS[each] == 16]
    step = max([_FLOAT_STEP, epsilon(type_of(tensor)), *steps])
    if node.op.is_data_movement and step <= max(_FLOAT_STEP, epsilon(type_of(tensor))):
        return own
    total = np.zeros(values.shape, np.float32) if own is None else np.array(own)
    is_exact = own is None and epsilon(type_of(tensor)) <= _FLOAT_STEP
    flat, errors = values.reshape(-1), total.reshape(-1)
    for start in range(0, flat.size, _AT_ONCE):
        block, error = widen(flat[start : start + _AT_ONCE]), errors[start : start + _AT_ONCE]
        is_exact = is_exact and bool((block == np.rint(block)).all())
        error[...] = np.sqrt(np.square(error, dtype=float) + np.square(step * np.where(np.isfinite(block), block, 0)))
    return None if is_exact else total  # whole numbers are indices and masks


def _data_ports(node: Node) -> list[str]:
    ports = (port for port, _ in connected(node) if port not in node.outputs)
    return [port for port in ports if port.role not in (*INDEX_ROLES, Role.COUNT)]


def _accumulation(graph: Graph, node: Node) -> float:
    """Returns the error of a sum of products, as a share of the root of the sum of their squares."""
    terms = (node.op.flops(node) or 0) / 2 / element_count(node[node.op.outputs.required[0]])
    if (node.op.own_compute_type() or graph.context.compute_data_type) == "HALF":
        return epsilon("HALF") * sqrt(terms)
    has_floats = any(t.data_type == "FLOAT" and element_count(t) > 1 for t in node.inputs.values())
    # Tensor cores truncate, and so the error of a FLOAT accumulator may grow with each term.
    truncation = min(_FLOAT_STEP * terms, epsilon("BFLOAT16"))
    if BITS[operand_type(node) or "FLOAT"] <= 8:
        truncation = min(_FP8_SUM * terms, 4 * epsilon("BFLOAT16"))
    return max(truncation, sqrt(2) * _TF32_STEP if has_floats else 0, _partial_sums(node))


def _partial_sums(node: Node) -> float:
    """The gradients of a convolution may be added up in their own type, an image or a tap at a time."""
    if not (node.op.is_convolution and DY in node):
        return 0
    count = node["X"].dim[0] if DW in node else prod(node["W"].dim[2:])
    return _running_sum(node[node.op.outputs.required[0]], count)


def _running_sum(total: Tensor, terms: float) -> float:
    """Returns the share that a sum gains from being rounded to 16 bits after each term. More would hide real errors."""
    return min(0.8 * epsilon(type_of(total)) * sqrt(terms), 0.06) if total.data_type in ("HALF", "BFLOAT16") else 0


def _of_products(node: Node, x: Values, errors: Values, share: float) -> Values:
    """The kernel is linear in each operand, so it turns squares of operands and errors into squares of errors."""
    data = _data_ports(node)
    if not errors and all(is_whole(x[port]) for port in data):
        return {}
    squares = {**x, **{port: np.square(x[port], dtype=float) for port in data}}
    variances = {port: np.square(errors[port], dtype=float) for port in data if port in errors}
    variances[data[0]] = variances.get(data[0], 0) + share**2 * squares[data[0]]
    if "padding_value" in vars(node.op):
        node = Node(node.op.model_copy(update={"padding_value": 0.0}), node.inputs, node.outputs)
    terms = [run_kernel(node, squares | {port: variance}) for port, variance in variances.items()]
    return {port: np.sqrt(sum(term[port] for term in terms)) for port in terms[0]}


def _of_pointwise(setting: Setting, op: Pointwise, node: Node, x: Values, errors: Values) -> Values:
    """Moves each operand to both ends of its range, which also finds the comparisons that could go either way."""
    data_type, terms = type_of(node[OUT_0]), []

    def run(operands: Values) -> Any:
        """Whole numbers are exact unless the error can change their rounding."""
        result = run_kernel(node, operands)[OUT_0]
        return result if is_floating(data_type) else each_sequence(lambda y: widen(store(y, data_type)), result)

    if op.mode.endswith(("_FWD", "_BWD")) and not op.mode.startswith("RELU"):
        # Activations are built from gates such as 1 + tanh, whose error is absolute and so is large in their tails.
        share = max(setting.working_epsilon / 8, 4 * _FLOAT_STEP)
        terms.append(each_sequence(lambda y, z: share * np.minimum(np.abs(z), 8) + np.zeros(y.shape), run(x), x[IN_0]))
    result = run(x) if errors else None
    for port, error in errors.items():
        ends = [run({**x, port: each_sequence(move, x[port], error)}) for move in (np.add, np.subtract)]
        terms.append(each_sequence(lambda y, high, low: np.fmax(_distance(y, high), _distance(y, low)), result, *ends))
    return {OUT_0: each_sequence(lambda *each: np.sqrt(sum(map(np.square, each))), *terms)} if terms else {}


def _distance(first: Array, second: Array) -> Array:
    distance = np.abs(np.subtract(first, second, dtype=float))
    return np.where(np.isfinite(distance), distance, 0)


def _by_trial(node: Node, x: Values, errors: Values) -> Values:
    """A stable kernel gives the exact result for slightly different operands. So this tries a few, seeded."""
    sizes = [element_count(tensor) for _, tensor in connected(node) if not tensor.is_pass_by_value]
    share = 8 * _FLOAT_STEP * sqrt(max(sizes) / min(element_count(tensor) for tensor in node.outputs.values()))
    data = [port for port in _data_ports(node) if port in errors or not is_whole(x[port])]
    radii = {port: np.abs(x[port]) * share + errors.get(port, 0) for port in data}
    exact, stream = run_kernel(node, x), generator(0)
    totals = dict.fromkeys(exact.keys() & node.outputs.keys() if data else (), np.zeros(()))
    for _ in range(_TRIALS if data else 0):
        signs = {port: stream.integers(0, 2, x[port].shape, np.int8) * 2 - 1 for port in data}
        moved = run_kernel(node, {**x, **{port: x[port] + radii[port] * signs[port] for port in data}})
        totals = {port: np.fmax(total, _distance(exact[port], moved[port])) for port, total in totals.items()}
    if not isinstance(node.op, BackwardNorm):
        return totals
    for port, tensor in present(node, DSCALE, DBIAS):
        # These may be added up in their own type, a row at a time. They are wide, and so half the bound suffices.
        terms = np.sqrt(sum_to(np.square(x["DY"]), node.op.scale_dim(node))).reshape(tensor.dim)
        totals[port] = totals[port] + _running_sum(tensor, x["DY"].size / terms.size / 4) * terms
    return totals
