"""Normalizations, forward and backward."""

from math import prod

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._ir import Node, Op
from graphjson._ops import batchnorm, norm
from graphjson._ops.norm import BIAS, EPSILON, INV_VARIANCE, MEAN, SCALE
from graphjson._reference.kernels import RefusedForm, Values, kernel, scalar, sum_to

_FORWARD = "X Y SCALE BIAS MEAN INV_VARIANCE"
_BACKWARD = "DY X SCALE MEAN INV_VARIANCE DSCALE DBIAS"
_RUNNING = "MOMENTUM PREV_RUNNING_MEAN PREV_RUNNING_VAR NEXT_RUNNING_MEAN NEXT_RUNNING_VAR"
_PEERS = RefusedForm("peer_stats", "peer_stats, which hold the sums of other GPUs", lambda _, node: node.peer_stats)
_NO_STATISTICS = RefusedForm(
    "inputs",
    "a node without MEAN and INV_VARIANCE, since it has no epsilon to work them out with",
    lambda _, node: MEAN not in node or INV_VARIANCE not in node,
)


def _count(node: Node) -> int:
    return prod(node["X"].dim[axis] for axis in node.op.normalized_axes(node))


def _is_centred(op: Op) -> bool:
    return op.port(norm.MEAN) is not None


def moments(node: Node, source: Array) -> tuple[Array, Array]:
    """Returns the mean and the biased variance. An RMS norm takes the mean to be zero."""
    axes = node.op.normalized_axes(node)
    if not _is_centred(node.op):
        return np.zeros(()), np.square(source).mean(axes, keepdims=True)
    mean = source.mean(axes, keepdims=True)
    return mean, np.square(source - mean).mean(axes, keepdims=True)


def _statistics(x: Values, mean: Array, variance: Array, count: float) -> dict[str, Array]:
    results = {"MEAN": mean, "INV_VARIANCE": 1 / np.sqrt(variance + scalar(x, EPSILON))}
    if batchnorm.MOMENTUM in x:
        momentum = scalar(x, batchnorm.MOMENTUM)
        for name, value in (("MEAN", mean), ("VAR", variance * count / (count - 1))):
            results[f"NEXT_RUNNING_{name}"] = (1 - momentum) * x[f"PREV_RUNNING_{name}"] + momentum * value
    return results


def _normalized(x: Values) -> Array:
    return np.asarray((x["X"] - x[MEAN] if np.any(x.get(MEAN, 0)) else x["X"]) * x["INV_VARIANCE"])


@kernel(batchnorm.BatchNormInference, implements=_FORWARD)
def scale_and_shift(op: Op, node: Node, x: Values) -> Values:
    result = _normalized(x).astype(float, copy=False)
    if SCALE in x:
        result *= x[SCALE]
    if BIAS in x:
        result += x[BIAS]
    return {"Y": result}


@kernel(
    norm.LayerNorm, norm.AdaLayerNorm, norm.RmsNorm, norm.InstanceNorm, implements=f"{_FORWARD} EPSILON forward_phase"
)
@kernel(batchnorm.BatchNorm, implements=f"{_FORWARD} EPSILON {_RUNNING}", refuses=[_PEERS])
def forward(op: Op, node: Node, x: Values) -> Values:
    statistics = _statistics(x, *moments(node, x["X"]), _count(node))
    return {**statistics, **scale_and_shift(op, node, {**x, **statistics})}


@kernel(
    norm.LayerNormBackward,
    norm.AdaLayerNormBackward,
    norm.RmsNormBackward,
    implements=f"{_BACKWARD} DX",
    ignores="EPSILON",
)
@kernel(norm.InstanceNormBackward, implements=f"{_BACKWARD} DX", refuses=[_NO_STATISTICS])
@kernel(batchnorm.BatchNormBackward, implements=f"{_BACKWARD} DX", refuses=[_PEERS])
def backward(op: Op, node: Node, x: Values) -> Values:
    if isinstance(op, norm.BackwardNorm) and SCALE in x:
        x = {**x, "SCALE": x["SCALE"].reshape(op.scale_dim(node))}
    axes, normalized, gradient = node.op.normalized_axes(node), _normalized(x), x["DY"] * x.get(SCALE, 1)
    centred = gradient - gradient.mean(axes, keepdims=True) if _is_centred(op) else gradient
    results = {"DX": x["INV_VARIANCE"] * (centred - normalized * (gradient * normalized).mean(axes, keepdims=True))}
    if SCALE in x:
        results |= {port: total.reshape(node["SCALE"].dim) for port, total in _affine_gradients(x, normalized).items()}
    return results


def _affine_gradients(x: Values, normalized: Array) -> dict[str, Array]:
    return {"DSCALE": sum_to(x["DY"] * normalized, x["SCALE"].shape), "DBIAS": sum_to(x["DY"], x["SCALE"].shape)}


@kernel(batchnorm.BatchNormWeightBackward, implements=f"{_BACKWARD} EQ_SCALE_DY EQ_SCALE_X EQ_BIAS")
def weight_backward(op: Op, node: Node, x: Values) -> Values:
    gradients, count = _affine_gradients(x, _normalized(x)), _count(node)
    of_gradient = x["SCALE"] * x["INV_VARIANCE"]
    of_source = -of_gradient * x["INV_VARIANCE"] * gradients["DSCALE"] / count
    constant = -of_gradient * gradients["DBIAS"] / count - of_source * x["MEAN"]
    return {**gradients, "EQ_SCALE_DY": of_gradient, "EQ_SCALE_X": of_source, "EQ_BIAS": constant}


@kernel(batchnorm.GenStats, implements="X SUM SQ_SUM")
def channel_sums(op: Op, node: Node, x: Values) -> Values:
    return {"SUM": sum_to(x["X"], node["SUM"].dim), "SQ_SUM": sum_to(np.square(x["X"]), node["SUM"].dim)}


@kernel(
    batchnorm.BatchNormFinalize,
    implements=f"SUM SQ_SUM ACCUM_COUNT SCALE BIAS EPSILON MEAN INV_VARIANCE EQ_SCALE EQ_BIAS {_RUNNING}",
)
def finalize(op: Op, node: Node, x: Values) -> Values:
    count = x["ACCUM_COUNT"].item()
    mean = x["SUM"] / count
    statistics = _statistics(x, mean, x["SQ_SUM"] / count - np.square(mean), count)
    scale = x["SCALE"] * statistics["INV_VARIANCE"]
    return {**statistics, "EQ_SCALE": scale, "EQ_BIAS": x["BIAS"] - mean * scale}
