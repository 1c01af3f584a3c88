"""The elementwise law: on tensors, a mode is its scalar form applied to each element."""

import math
import operator

import numpy as np
import pytest

from graphjson._ir import Tensor
from graphjson._ops.pointwise import ARITY, Pointwise
from graphjson._reference import elementwise
from tests.reference.graphs import assert_gradient, hexed, ints, normal, run, tensor

LOW, HIGH, SLOPE, ALPHA, SOFTNESS, BETA = -0.5, 1.25, 0.125, 0.75, 2.0, 1.5
PARAMETERS = {
    "relu_lower_clip": hexed(LOW),
    "relu_upper_clip": hexed(HIGH),
    "relu_lower_clip_slope": hexed(SLOPE),
    "elu_alpha": hexed(ALPHA),
    "softplus_beta": hexed(SOFTNESS),
    "swish_beta": hexed(BETA),
}


def logistic(x):
    return (1 + math.tanh(x / 2)) / 2


ACTIVATIONS = {
    "RELU": lambda x: min(HIGH, x if x > LOW else LOW + SLOPE * (x - LOW)),
    "TANH": math.tanh,
    "SIGMOID": logistic,
    "ELU": lambda x: x if x > 0 else ALPHA * (math.e**x - 1),
    "SOFTPLUS": lambda x: math.log(1 + math.exp(SOFTNESS * x)) / SOFTNESS,
    "SWISH": lambda x: x * logistic(BETA * x),
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "GELU_APPROX_TANH": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def slope_of(function):
    return lambda dy, x: dy * (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


SCALAR_FORMS = {
    **{
        name.upper(): getattr(math, name)
        for name in ("ceil", "floor", "sqrt", "exp", "log", "sin", "cos", "tan", "erf")
    },
    **{name.upper(): getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul", "pow")},
    **{f"CMP_{name.upper()}": getattr(operator, name) for name in ("eq", "gt", "ge", "lt", "le")},
    **{f"{name}_FWD": function for name, function in ACTIVATIONS.items()},
    **{f"{name}_BWD": slope_of(function) for name, function in ACTIVATIONS.items()},
    "IDENTITY": float,
    "RSQRT": lambda x: x**-0.5,
    "RECIPROCAL": lambda x: x**-1,
    "DIV": operator.truediv,
    "MOD": math.fmod,
    "MIN": min,
    "MAX": max,
    "ADD_SQUARE": lambda a, b: a + b**2,
    "CMP_NEQ": operator.ne,
    "LOGICAL_AND": lambda a, b: bool(a and b),
    "LOGICAL_OR": lambda a, b: bool(a or b),
    "LOGICAL_NOT": operator.not_,
    "BINARY_SELECT": lambda a, b, predicate: a if predicate else b,
}


def values(mode, shape, random):
    if mode.startswith(("CMP", "LOGICAL", "BINARY")):
        return random.integers(-1, 2, shape).astype(float)
    drawn = random.uniform(0.1, 3, shape)
    return drawn if mode in ("SQRT", "RSQRT", "LOG", "POW") else drawn * random.choice([-1, 1], shape)


def expected_at(mode, axis, index, elements):
    return index[axis] if mode == "GEN_INDEX" else float(SCALAR_FORMS[mode](*map(float, elements)))


def test_there_is_a_scalar_form_for_each_mode():
    assert {*SCALAR_FORMS, "GEN_INDEX"} == set(ARITY)
    assert len(ARITY) == 50


@pytest.mark.parametrize("mode", ARITY)
def test_the_law_holds_with_broadcasting(mode):
    random = np.random.default_rng(list(mode.encode()))
    for _ in range(6):
        full = random.integers(1, 4, random.integers(1, 5))
        shapes = [np.where(random.random(len(full)) < 0.3, 1, full).tolist() for _ in range(ARITY[mode])]
        operands, axis = [values(mode, shape, random) for shape in shapes], int(random.integers(len(full)))
        op = Pointwise(mode=mode, axis=axis, **PARAMETERS)

        result = run(op, dict(zip(op.inputs.names, operands, strict=False)))["OUT_0"]

        assert result.shape == np.broadcast_shapes(*shapes)
        for index in np.ndindex(result.shape):
            elements = [operand[tuple(np.mod(index, operand.shape))] for operand in operands]
            assert result[index] == pytest.approx(expected_at(mode, axis, index, elements), abs=1e-8)


@pytest.mark.parametrize("mode", ARITY)
def test_the_law_holds_on_ragged_tensors(mode):
    random = np.random.default_rng(list(mode.encode()))
    heads, width, token = 2, 3, 8
    for axis in range(4):
        lengths, multiplier = random.integers(0, 4, 3), int(random.choice([1, 2]))
        # Less than a row is left over after each sequence.
        starts = np.cumsum([2, *(lengths * token + random.integers(0, 4, 3) * 2)])
        offsets = tensor((4, 1, 1, 1), "INT32", name="offsets")
        op, inputs = Pointwise(mode=mode, axis=axis, **PARAMETERS), {}
        for port in op.inputs.names[: ARITY[mode]]:
            if inputs and random.random() < 0.5:
                inputs[port] = values(mode, (1, heads, 1, random.choice([1, width])), random)
            else:
                held = tensor((3, heads, 2**24, width), stride=(0, width, token, 1), ragged_offset=offsets)
                held.ragged_offset_multiplier = multiplier
                inputs[port] = held, values(mode, starts[-1], random)

        result = run(op, inputs, more={"offsets": ints(starts // multiplier)})["OUT_0"]

        expected = np.zeros(starts[-1])
        for n, length in enumerate(lengths):
            for h, s, x in np.ndindex(heads, length, width):
                place = starts[n] + h * width + s * token + x
                elements = [
                    v[1][place] if isinstance(v, tuple) else v[0, h, 0, x % v.shape[3]] for v in inputs.values()
                ]
                expected[place] = expected_at(mode, axis, (n, h, s, x), elements)
        np.testing.assert_allclose(result, expected, atol=1e-8)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_backward_mode_with_default_parameters_is_the_gradient(name):
    x, dy = normal(5, 7), normal(5, 7, seed=1)

    gradient = run(Pointwise(mode=f"{name}_BWD"), {"IN_0": dy, "IN_1": x})["OUT_0"]

    assert_gradient(lambda x: (run(Pointwise(mode=f"{name}_FWD"), {"IN_0": x})["OUT_0"] * dy).sum(), x, gradient)


def apply(mode, *operands, compute="DOUBLE", into=None):
    op = Pointwise(mode=mode, compute_data_type=compute)
    inputs = dict(zip(op.inputs.names, map(np.array, operands), strict=False))
    return run(op, inputs, {"OUT_0": Tensor(data_type=into or compute)})["OUT_0"].tolist()


def test_integers_are_exact():
    large = 2**62 + 1

    assert apply("ADD", [large], [2], compute="INT64") == [large + 2]
    assert apply("CMP_EQ", [large], [large - 1], compute="INT64") == [0]
    assert apply("RELU_FWD", [large, -3], compute="INT64") == [large, 0]
    assert apply("DIV", [7, -7, 7, large, 1], [2, 2, -2, 1, 0], compute="INT64") == [3, -3, -3, large, 0]
    assert apply("MOD", [7, -7, 1], [3, 3, 0], compute="INT64") == [1, -1, 0]


def test_arithmetic_wraps_in_the_compute_type_and_a_store_saturates():
    assert apply("ADD", [2**31 - 1], [1], compute="INT32") == [-(2**31)]
    assert apply("MUL", [100, -100], [2, 2], compute="INT32", into="INT8") == [127, -128]


def test_operands_are_converted_to_the_compute_type():
    assert apply("CMP_EQ", [0.3], [float(np.float32(0.3))], compute="FLOAT") == [1]
    assert apply("CMP_EQ", [0.3], [float(np.float32(0.3))], compute="DOUBLE") == [0]


def test_values_that_are_not_finite():
    nan, inf = math.nan, math.inf

    assert apply("MAX", [nan, 1.0], [2.0, nan]) == [2, 1]
    assert apply("MIN", [nan, 1.0], [2.0, nan]) == [2, 1]
    np.testing.assert_equal(apply("RELU_FWD", [nan, -inf, inf]), [nan, 0, inf])
    assert apply("RELU_BWD", [nan], [-1.0]) == [0]
    assert apply("SOFTPLUS_FWD", [1e4, -1e4]) == [1e4, 0]
    assert apply("SIGMOID_FWD", [1e4, -1e4]) == [1, 0]


def test_the_error_functions_keep_their_digits_in_the_tails():
    x = np.concatenate([np.linspace(-36, 36, 2001), np.geomspace(1e-12, 1, 200)])
    gelu = [value * math.erfc(value / -math.sqrt(2)) / 2 for value in x]

    np.testing.assert_allclose(elementwise.erf(x), list(map(math.erf, x)), rtol=1e-11)
    np.testing.assert_allclose(x * elementwise.erfc(x / -math.sqrt(2)) / 2, gelu, rtol=1e-11)
    np.testing.assert_allclose(run(Pointwise(mode="ERF"), {"IN_0": x})["OUT_0"], list(map(math.erf, x)), rtol=1e-11)
    np.testing.assert_allclose(run(Pointwise(mode="GELU_FWD"), {"IN_0": x})["OUT_0"], gelu, rtol=1e-11)
