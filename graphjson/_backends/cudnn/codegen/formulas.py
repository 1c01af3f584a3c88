"""Gives the C++ expression of each pointwise and reduction mode."""

import math
from typing import NamedTuple

from graphjson._ops.pointwise import Pointwise, PointwiseMode
from graphjson._ops.reduction import ReductionMode


class Formula(NamedTuple):
    """A function of the operands a, b and t."""

    #: For operands of type Real, which is float or double.
    real: str
    #: For 64-bit integers, which wrap by way of the unsigned Size. Without it, integers go through double.
    whole: str | None = None


def _either(expression: str) -> Formula:
    return Formula(expression, expression)


POINTWISE: dict[PointwiseMode, Formula] = {
    "IDENTITY": _either("a"),
    "GEN_INDEX": _either("a"),
    "NEG": Formula("-a", "0 - Size(a)"),
    "ABS": Formula("fabs(a)", "a < 0 ? 0 - Size(a) : a"),
    "CEIL": Formula("ceil(a)", "a"),
    "FLOOR": Formula("floor(a)", "a"),
    "SQRT": Formula("sqrt(a)"),
    "RSQRT": Formula("1 / sqrt(a)"),
    "RECIPROCAL": Formula("1 / a"),
    "EXP": Formula("exp(a)"),
    "LOG": Formula("log(a)"),
    "SIN": Formula("sin(a)"),
    "COS": Formula("cos(a)"),
    "TAN": Formula("tan(a)"),
    "ERF": Formula("erf(a)"),
    "ADD": Formula("a + b", "Size(a) + b"),
    "SUB": Formula("a - b", "Size(a) - b"),
    "MUL": Formula("a * b", "Size(a) * b"),
    "DIV": Formula("a / b", "b == 0 ? 0 : b == -1 ? 0 - Size(a) : a / b"),
    "MOD": Formula("fmod(a, b)", "b == 0 || b == -1 ? 0 : a % b"),
    "POW": Formula("pow(a, b)"),
    "MIN": Formula("fmin(a, b)", "a < b ? a : b"),
    "MAX": Formula("fmax(a, b)", "a > b ? a : b"),
    "ADD_SQUARE": Formula("fma(b, b, a)", "a + Size(b) * b"),
    "CMP_EQ": _either("a == b"),
    "CMP_NEQ": _either("a != b"),
    "CMP_GT": _either("a > b"),
    "CMP_GE": _either("a >= b"),
    "CMP_LT": _either("a < b"),
    "CMP_LE": _either("a <= b"),
    "LOGICAL_AND": _either("a != 0 && b != 0"),
    "LOGICAL_OR": _either("a != 0 || b != 0"),
    "LOGICAL_NOT": _either("a == 0"),
    "BINARY_SELECT": _either("t != 0 ? a : b"),
    "RELU_FWD": Formula("relu(a, {low}, {high}, {slope})", "a > 0 ? a : 0"),
    "RELU_BWD": Formula("b <= {low} ? ({slope} == 0 ? 0 : a * {slope}) : b >= {high} ? 0 : a", "b > 0 ? a : 0"),
    "TANH_FWD": Formula("tanh(a)"),
    "TANH_BWD": Formula("a * (4 * sigmoid_slope(2 * b))"),
    "SIGMOID_FWD": Formula("sigmoid(a)"),
    "SIGMOID_BWD": Formula("a * sigmoid_slope(b)"),
    "ELU_FWD": Formula("a > 0 ? a : {alpha} * expm1(a)"),
    "ELU_BWD": Formula("b > 0 ? a : a * ({alpha} * exp(b))"),
    "SOFTPLUS_FWD": Formula("softplus({sharpness} * a) / {sharpness}"),
    "SOFTPLUS_BWD": Formula("a * sigmoid({sharpness} * b)"),
    "SWISH_FWD": Formula("a * sigmoid({beta} * a)"),
    "SWISH_BWD": Formula("a * (sigmoid({beta} * b) + {beta} * b * sigmoid_slope({beta} * b))"),
    "GELU_FWD": Formula("a * normal_cdf(a)"),
    "GELU_BWD": Formula("a * (normal_cdf(b) + b * normal_pdf(b))"),
    "GELU_APPROX_TANH_FWD": Formula("a * sigmoid(gelu_logit(a))"),
    "GELU_APPROX_TANH_BWD": Formula(
        "a * (sigmoid(gelu_logit(b)) + gelu_logit_growth(b) * sigmoid_slope(gelu_logit(b)))"
    ),
}


class Fold(NamedTuple):
    """A reduction is `finish` of the `term`s of its elements, joined by `combine`. Its `b` is how many they were."""

    combine: Formula
    term: Formula = POINTWISE["IDENTITY"]
    finish: Formula = POINTWISE["IDENTITY"]


REDUCTIONS: dict[ReductionMode | None, Fold] = {
    "ADD": Fold(POINTWISE["ADD"]),
    "MUL": Fold(POINTWISE["MUL"]),
    "MIN": Fold(POINTWISE["MIN"]),
    "MAX": Fold(POINTWISE["MAX"]),
    "AMAX": Fold(POINTWISE["MAX"], POINTWISE["ABS"]),
    "AVG": Fold(POINTWISE["ADD"], finish=Formula("a / b")),
    "NORM1": Fold(POINTWISE["ADD"], POINTWISE["ABS"]),
    "NORM2": Fold(POINTWISE["ADD"], Formula("a * a"), POINTWISE["SQRT"]),
    "MUL_NO_ZEROS": Fold(POINTWISE["MUL"], _either("a == 0 ? 1 : a")),
}


def formula_of(op: Pointwise) -> Formula:
    """Returns the mode's formula with the node's parameters written in."""
    given_and_default = {
        "low": (op.relu_lower_clip, 0.0),
        "high": (op.relu_upper_clip, math.nan),  # no number, not even inf, reaches it
        "slope": (op.relu_lower_clip_slope, 0.0),
        "alpha": (op.elu_alpha, 1.0),
        "sharpness": (op.softplus_beta, 1.0),
        "beta": (op.swish_beta, 1.0),
    }
    parameters = {
        name: f"Real({cpp_number(default if given is None else given)})"
        for name, (given, default) in given_and_default.items()
    }
    real, whole = POINTWISE[op.mode]
    has_fractions = any(isinstance(value, float) for value in op.parameters().values())
    return Formula(real.format_map(parameters), None if has_fractions else whole)


def cpp_number(number: int | float) -> str:
    """Returns C++ for exactly this number."""
    if isinstance(number, int):
        return f"Index({number % 2**64}ULL)"
    if math.isfinite(number):
        return repr(float(number))
    return "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
