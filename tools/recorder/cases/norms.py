"""Normalisations, in training, in inference and backward."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.recorder.case import NHWC, Axes, Case, FrontendTensor, Recipe


class Shapes(NamedTuple):
    x: Axes
    order: Axes | None
    normalized_axes: tuple[int, ...]
    scale: Axes


SHAPES = {
    "layernorm": Shapes([16, 64, 1, 1], NHWC, (1, 2, 3), [1, 64, 1, 1]),
    "rmsnorm": Shapes([16, 64, 1, 1], NHWC, (1, 2, 3), [1, 64, 1, 1]),
    "adalayernorm": Shapes([2, 8, 64], None, (2,), [2, 1, 64]),
    "instancenorm": Shapes([2, 16, 4, 4], NHWC, (2, 3), [1, 16, 1, 1]),
    "batchnorm": Shapes([4, 16, 4, 4], NHWC, (0, 2, 3), [1, 16, 1, 1]),
}


def norm(case: Case, method: str, phase: str = "TRAINING", io: str = "HALF", has_bias: bool = True) -> None:
    graph = case.start(io)
    dim, order, axes, scale_dim = SHAPES[method]
    data = (case.rng.standard_normal(dim) * 2 + 0.5).astype(np.float16).astype(np.float64)
    x, scale = case.tensor("x", dim, order, data=data), case.tensor("scale", scale_dim, order, "FLOAT")
    mean = 0 if method == "rmsnorm" else data.mean(axes, keepdims=True)
    inverse = ((data - mean) ** 2).mean(axes, keepdims=True) ** -0.5

    def statistic(name: str, values: NDArray[Any] | float) -> FrontendTensor:
        return case.tensor(name, inverse.shape, order, "FLOAT", values)

    if phase == "BACKWARD":
        given = {"grad": case.tensor("dy", dim, order), "inv_variance": statistic("inv_variance", inverse)}
        given |= {"has_dbias": has_bias} if method == "rmsnorm" else {"mean": statistic("mean", mean)}
        results = getattr(graph, f"{method}_backward")(input=x, scale=scale, **given)
    else:
        bias = case.tensor("bias", scale_dim, order, "FLOAT") if has_bias else None
        if (method, phase) == ("batchnorm", "INFERENCE"):
            statistics = statistic("mean", mean), statistic("inv_variance", inverse)
            results = [graph.batchnorm_inference(x, *statistics, scale, bias)]
        elif method == "batchnorm":
            running = statistic("running_mean", mean / 2), statistic("running_var", inverse)
            scalars = case.host_scalar("epsilon", 1e-3), case.host_scalar("momentum", 0.1)
            results = graph.batchnorm(x, scale, bias, *running, *scalars)
        else:
            epsilon = case.host_scalar("epsilon", 1e-3, len(dim))
            forward_phase = getattr(case.cudnn.norm_forward_phase, phase)
            results = getattr(graph, method)(forward_phase, input=x, scale=scale, bias=bias, epsilon=epsilon)
    for index, tensor in enumerate(results):
        if tensor is not None:
            case.output(tensor, f"out{index}", "FLOAT" if index else io)


CASES: dict[str, Recipe] = {
    **{
        f"{method}_{phase.lower()}": partial(norm, method=method, phase=phase)
        for method in SHAPES
        for phase in ("TRAINING", "INFERENCE", "BACKWARD")
    },
    "rmsnorm_no_bias": partial(norm, method="rmsnorm", io="BFLOAT16", has_bias=False),
}
