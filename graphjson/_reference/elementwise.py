"""POINTWISE, REDUCTION, RoPE and RNG."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from graphjson._arrays.groups import groups_of
from graphjson._arrays.rounding import Array, generator, is_whole
from graphjson._ir import Dims, Node, Tensor
from graphjson._ir.dtypes import INTEGERS
from graphjson._ops.common import Y
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import GROUP_OFFSET, CustomReduction, Reduction
from graphjson._ops.rng import Rng
from graphjson._ops.rope import Rope, RopeBackward, Rotation
from graphjson._reference.kernels import KERNELS, Implementation, RefusedForm, Values, axes_to_fold, kernel

_Formula = Callable[..., Array]

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

# NumPy lacks the error function, so here is an exact form and a fast one.
exact_erf, exact_erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

#: Past this, erfc is below 1e-295.
_ERFC_VANISHES = 26


@cache
def _erfc_series() -> Array:
    """Fits a polynomial in t = (z - 4) / (z + 4) to erfc(z) * exp(z * z) * (z + 4), which is smooth."""

    def smooth(t: Array) -> Array:
        return np.array([math.erfc(z) * math.exp(z * z) * (z + 4) for z in 4 * (1 + t) / (1 - t)])

    last = (_ERFC_VANISHES - 4) / (_ERFC_VANISHES + 4)
    series = np.polynomial.Chebyshev.interpolate(smooth, 18, (-1, last)).convert(kind=np.polynomial.Polynomial)
    return np.asarray(series.coef[::-1])


def erfc(x: Array) -> Array:
    """Calling `math.erfc` for each element is five times slower. It is good to 13 digits."""
    z = np.minimum(np.abs(x), 2 * _ERFC_VANISHES)
    divisor = z + 4
    t = (z - 4) / divisor
    total = np.zeros(t.shape)
    for coefficient in _erfc_series():
        total *= t
        total += coefficient
    total *= np.exp(-z * z) / divisor
    # For a negative x this is 2 - total, with no branch for each element.
    return np.asarray(np.copysign(total, x) + 2.0 * np.signbit(x))


def erf(x: Array) -> Array:
    """Near 0, where 1 - erfc(x) would lose its digits, the Taylor series takes over."""
    taylor = np.polyval([1 / 216, -1 / 42, 1 / 10, -1 / 3, 1], x * x) * x * (2 / math.sqrt(math.pi))
    return np.where(np.abs(x) < 0.08, taylor, 1 - erfc(x))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-1.0 * x)))


def _modes_with(erf: _Formula, erfc: _Formula) -> dict[str, _Formula]:
    def normal_cdf(x: Array) -> Array:
        return erfc(x / -math.sqrt(2)) / 2

    return {
        "ERF": erf,
        "GELU_FWD": lambda x: x * normal_cdf(x),
        "GELU_BWD": lambda dy, x: dy * (normal_cdf(x) + x * np.exp(x**2.0 / -2) / math.sqrt(2 * math.pi)),
    }


def _gelu_gate(x: Array) -> Array:
    """Returns (1 + tanh u) / 2, in a form that keeps its digits for a negative u."""
    return _sigmoid(2 * _GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))


def _gelu_tanh_slope(x: Array) -> Array:
    gate = _gelu_gate(x)
    return np.asarray(gate + x * gate * (1 - gate) * 2 * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x**2.0))


def _swish_slope(x: Array, beta: float) -> Array:
    return np.asarray(_sigmoid(beta * x) * (1 + beta * x * _sigmoid(-beta * x)))


def _relu(x: Array, lower_clip: float = 0, upper_clip: float | None = None, lower_clip_slope: float = 0) -> Array:
    result: Array = np.maximum(x, lower_clip)
    if lower_clip_slope:
        result = result + lower_clip_slope * np.minimum(x - lower_clip, 0)
    return result if upper_clip is None else np.minimum(result, upper_clip)


def _relu_backward(
    dy: Array, x: Array, lower_clip: float = 0, upper_clip: float | None = None, lower_clip_slope: float = 0
) -> Array:
    passed = dy if upper_clip is None else np.where(x >= upper_clip, 0, dy)
    return np.where(x <= lower_clip, dy * lower_clip_slope if lower_clip_slope else 0, passed)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if is_whole(a) else a / b)


#: A mode's parameters arrive without the activation's name: `relu_lower_clip` as `lower_clip`.
_MODES: dict[str, _Formula] = {
    "IDENTITY": lambda x: x,
    "NEG": np.negative,
    "ABS": np.abs,
    "CEIL": lambda x: x if is_whole(x) else np.ceil(x),
    "FLOOR": lambda x: x if is_whole(x) else np.floor(x),
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "RECIPROCAL": lambda x: 1 / x,
    "EXP": np.exp,
    "LOG": np.log,
    "SIN": np.sin,
    "COS": np.cos,
    "TAN": np.tan,
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": _divide,
    "POW": np.float_power,
    "MIN": np.fmin,
    "MAX": np.fmax,
    "ADD_SQUARE": lambda a, b: a + b * b,
    "MOD": np.fmod,
    "CMP_EQ": np.equal,
    "CMP_NEQ": np.not_equal,
    "CMP_GT": np.greater,
    "CMP_GE": np.greater_equal,
    "CMP_LT": np.less,
    "CMP_LE": np.less_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "LOGICAL_NOT": np.logical_not,
    "BINARY_SELECT": lambda a, b, predicate: np.asarray(np.where(predicate != 0, a, b)),
    "RELU_FWD": _relu,
    "RELU_BWD": _relu_backward,
    "TANH_FWD": np.tanh,
    "TANH_BWD": lambda dy, x: dy / np.cosh(x) ** 2,
    "SIGMOID_FWD": _sigmoid,
    "SIGMOID_BWD": lambda dy, x: dy * _sigmoid(x) * _sigmoid(-x),
    "ELU_FWD": lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x)),
    "ELU_BWD": lambda dy, x, alpha=1: dy * np.where(x > 0, 1, alpha * np.exp(x)),
    "SOFTPLUS_FWD": lambda x, beta=1: np.logaddexp(0, beta * x) / beta,
    "SOFTPLUS_BWD": lambda dy, x, beta=1: dy * _sigmoid(beta * x),
    "SWISH_FWD": lambda x, beta=1: x * _sigmoid(beta * x),
    "SWISH_BWD": lambda dy, x, beta=1: dy * _swish_slope(x, beta),
    **_modes_with(erf, erfc),
    "GELU_APPROX_TANH_FWD": lambda x: x * _gelu_gate(x),
    "GELU_APPROX_TANH_BWD": lambda dy, x: dy * _gelu_tanh_slope(x),
}
_EXACT_MODES = _MODES | _modes_with(exact_erf, exact_erfc)


def apply_pointwise(op: Pointwise, result: Tensor, operands: list[Array], sequence: int = 0) -> Array:
    if op.mode == "GEN_INDEX":
        shape, axis = operands[0].shape, op.axis or 0
        return np.broadcast_to(np.indices(shape, sparse=True)[axis] + (sequence if axis == 0 else 0), shape)
    parameters = {name.split("_", 1)[1]: value for name, value in op.parameters().items()}
    # Only DOUBLE and a truncation to an integer can show the last digits.
    shows_digits = result.data_type in ("DOUBLE", *INTEGERS) or operands[0].dtype.kind != "f"
    return (_EXACT_MODES if shows_digits else _MODES)[op.mode](*operands, **parameters)


@kernel(
    Pointwise,
    implements="""IN_0 IN_1 IN_2 OUT_0 mode axis relu_lower_clip relu_upper_clip relu_lower_clip_slope
        swish_beta elu_alpha softplus_beta""",
)
def pointwise(op: Pointwise, node: Node, x: Values) -> Values:
    operands, result = [x[port] for port in sorted(node.inputs)], node["OUT_0"]
    if result.ragged_offset is None:
        return {"OUT_0": apply_pointwise(op, result, operands)}
    sequences = ([each[n][None] if isinstance(each, list) else each for each in operands] for n in range(result.dim[0]))
    return {"OUT_0": [apply_pointwise(op, result, sequence, n)[0] for n, sequence in enumerate(sequences)]}


def _sum(x: Array, axes: Dims) -> Array:
    return np.asarray(x.sum(axes, keepdims=True))


def _extreme(pick: np.ufunc, of_nothing: float, x: Array, axes: Dims) -> Array:
    return np.asarray(pick.reduce(x, axes, keepdims=True) if x.size else _sum(x, axes) + of_nothing)


_FOLDS: dict[str | None, _Formula] = {
    "ADD": _sum,
    "MUL": lambda x, axes: x.prod(axes, keepdims=True),
    "MUL_NO_ZEROS": lambda x, axes: x.prod(axes, keepdims=True, where=x != 0),
    "MIN": partial(_extreme, np.fmin, math.inf),
    "MAX": partial(_extreme, np.fmax, -math.inf),
    "AMAX": lambda x, axes: _extreme(np.fmax, 0, np.abs(x), axes),
    "AVG": lambda x, axes: _sum(1.0 * x, axes) / math.prod(x.shape[axis] for axis in axes),
    "NORM1": lambda x, axes: _sum(np.abs(x), axes),
    "NORM2": lambda x, axes: np.sqrt(_sum(x**2.0, axes)),
}
_UNGROUPED_ROWS = RefusedForm(
    GROUP_OFFSET,
    "a Group_offset unless X is [1, rows, ...] and Y is [groups, 1, ...]",
    lambda _, node: GROUP_OFFSET in node and (node["X"].dim[0] != 1 or node["Y"].dim[1:2] != (1,)),
)


@kernel(Reduction, implements="X Y Group_offset mode", ignores="is_deterministic", refuses=[_UNGROUPED_ROWS])
def reduction(op: Reduction, node: Node, x: Values) -> Values:
    fold, source = _FOLDS[op.mode], x["X"]
    axes = axes_to_fold(source.shape, node["Y"].dim)
    if GROUP_OFFSET not in x:
        return {"Y": fold(source, axes)}
    groups = groups_of(node).slices(x[GROUP_OFFSET])
    return {"Y": np.concatenate([fold(source[:, rows], tuple({1, *axes})) for rows in groups])}


_CALLBACK = RefusedForm(
    "reducer_semantic_key", "a reducer, since the document does not hold the callback", lambda *_: True
)
KERNELS[CustomReduction] = Implementation(None, (_CALLBACK,))


@kernel(Rope, RopeBackward, implements="INPUT OUTPUT DY DX FREQS output_scale rope_dim")
def rope(op: Rotation, node: Node, x: Values) -> Values:
    source, (port,) = x[op.inputs.required[0]], node.outputs
    _, _, length, width = source.shape
    half = (op.rope_dim or width) // 2
    angles = x["FREQS"][:length, 0, 0, :half] * op.direction
    cos, sin = np.cos(angles), np.sin(angles)
    plain, low, high = np.split(source, [width - 2 * half, width - half], -1)
    return {port: op.output_scale * np.concatenate([plain, low * cos - high * sin, high * cos + low * sin], -1)}


@kernel(
    Rng,
    implements="Y Seed Offset seed distribution bernoulli_probability dim stride",
    remark="The random stream is not cuDNN's.",
)
def rng(op: Rng, node: Node, x: Values) -> Values:
    if Y in x:
        return x
    stream = generator(x["Seed"].item(), x["Offset"].item()) if op.seed is None else generator(op.seed)
    if op.distribution == "NORMAL":
        return {"Y": stream.standard_normal(node["Y"].dim)}
    uniform = stream.random(node["Y"].dim)
    return {"Y": uniform if op.distribution == "UNIFORM" else uniform < (op.bernoulli_probability or 0)}
