"""Pointwise nodes, scalars, reductions and layout nodes."""

from functools import partial
from typing import Any

import numpy as np

from tools.recorder.case import NHWC, Axes, Case, Recipe

DIM = (2, 4, 16)
ACTIVATIONS = ("elu", "gelu", "gelu_approx_tanh", "relu", "sigmoid", "softplus", "swish", "tanh")
FUNCTIONS = ("abs", "ceil", "cos", "erf", "exp", "floor", "identity", "neg", "sin", "tan")
REDUCTIONS = ("ADD", "MUL", "MIN", "MAX", "AMAX", "AVG", "NORM1", "NORM2", "MUL_NO_ZEROS")


def pointwise(
    case: Case, method: str, arity: int = 1, positive: bool = False, other: Axes = DIM, **options: Any
) -> None:
    graph = case.start("FLOAT")
    operands = []
    for name, dim in (("x", DIM), ("y", other))[:arity]:
        data = case.rng.uniform(0.25, 3, dim) if positive else np.round(case.rng.standard_normal(dim) * 16) / 8
        operands.append(case.tensor(name, dim, data=data))
    case.output(getattr(graph, method)(*operands, **options), "out")


def select(case: Case, compare: str, logic: str | None = None) -> None:
    graph = case.start("FLOAT")
    x, y = (case.tensor(name, DIM, data=case.rng.integers(-2, 3, DIM)) for name in "xy")
    a, b = case.tensor("a", DIM), case.tensor("b", DIM)
    boolean = case.data_type("BOOLEAN")
    mask = getattr(graph, compare)(x, y)._set_data_type(boolean)
    if logic:
        other = graph.cmp_lt(a, b)._set_data_type(boolean)
        operands = [mask] if logic == "logical_not" else [mask, other]
        mask = getattr(graph, logic)(*operands, compute_data_type=boolean)._set_data_type(boolean)
    case.output(graph.binary_select(a, b, mask), "out")


def embedded_scalar(case: Case, kind: str) -> None:
    graph = case.start("FLOAT")
    x = case.tensor("x", DIM)
    case.output(graph.mul(x, graph.tensor_scalar(0.3, getattr(case.cudnn.scalar_type, kind))), "out")


def host_scalar(case: Case) -> None:
    graph = case.start("FLOAT")
    case.output(graph.mul(case.tensor("x", DIM), case.host_scalar("alpha", 0.3, rank=3)), "out")


def same_names(case: Case) -> None:
    graph = case.start("FLOAT")
    x, y, z = (case.tensor(name, DIM) for name in ("t", "t", ""))
    graph.sub(graph.mul(x, y), z).set_output(True)


def reduction(case: Case, mode: str, result: Axes = (1, 8, 1, 1)) -> None:
    graph = case.start("FLOAT")
    dim = (2, 8, 4, 4)
    data = case.rng.uniform(0.8, 1.2, dim) * case.rng.choice([-1, 1], dim)
    data[0, 0, 0, 0] = 0
    x = case.tensor("x", dim, NHWC, data=data)
    case.output(graph.reduction(x, getattr(case.cudnn.reduction_mode, mode)), "out", dim=result, order=NHWC)


def layout(case: Case, method: str) -> None:
    graph = case.start("FLOAT")
    dim = (2, 1, 4, 16)
    x = case.tensor("x", dim)
    if method == "reshape":
        y = graph.reshape(x).set_dim([2, 4, 1, 16]).set_stride([64, 16, 16, 1])
    elif method == "transpose":
        y = graph.transpose(x, [0, 2, 1, 3])
    elif method == "slice":
        y = graph.slice(x, [slice(0, 2), slice(0, 1), slice(0, 4, 2), slice(4, 12)])
    else:
        y = graph.concatenate([x, *(case.tensor(f"x{index}", dim) for index in range(1, 12))], axis=2)
    case.output(graph.relu(y), "out")


def _lone(methods: tuple[str, ...], **options: Any) -> dict[str, Recipe]:
    return {f"pointwise_{method}": partial(pointwise, method=method, **options) for method in methods}


CASES: dict[str, Recipe] = {
    **_lone(FUNCTIONS + ACTIVATIONS),
    **_lone(("log", "reciprocal", "rsqrt", "sqrt"), positive=True),
    **_lone(("add", "add_square", "max", "min", "mul", "sub"), arity=2),
    **_lone(("div", "mod", "pow"), arity=2, positive=True),
    **_lone(tuple(f"{activation}_backward" for activation in ACTIVATIONS), arity=2),
    "pointwise_relu_clipped": partial(pointwise, method="relu", lower_clip=-0.5, upper_clip=1.5),
    "pointwise_relu_backward_clipped": partial(
        pointwise, method="relu_backward", arity=2, lower_clip=-0.5, upper_clip=1.5
    ),
    "pointwise_leaky_relu": partial(pointwise, method="leaky_relu", negative_slope=0.1),
    "pointwise_swish_beta": partial(pointwise, method="swish", swish_beta=1.702),
    "pointwise_broadcast": partial(pointwise, method="mul", arity=2, other=(1, 4, 1)),
    "pointwise_gen_index": partial(pointwise, method="gen_index", axis=1),
    **{f"select_cmp_{how}": partial(select, compare=f"cmp_{how}") for how in ("eq", "neq", "gt", "ge", "lt", "le")},
    **{
        f"select_logical_{how}": partial(select, compare="cmp_ge", logic=f"logical_{how}")
        for how in ("and", "or", "not")
    },
    "scalar_runtime_param": partial(embedded_scalar, kind="RUNTIME_PARAM"),
    "scalar_compile_time_const": partial(embedded_scalar, kind="COMPILE_TIME_CONST"),
    "scalar_by_value": host_scalar,
    "names_duplicate_and_missing": same_names,
    **{f"reduction_{mode.lower()}": partial(reduction, mode=mode) for mode in REDUCTIONS},
    "reduction_per_sample": partial(reduction, mode="ADD", result=(2, 8, 1, 1)),
    "reduction_amax_all": partial(reduction, mode="AMAX", result=(1, 1, 1, 1)),
    **{
        f"layout_{method}": partial(layout, method=method)
        for method in ("reshape", "transpose", "slice", "concatenate")
    },
}
