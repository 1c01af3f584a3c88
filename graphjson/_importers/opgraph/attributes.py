"""Reads the attributes of the operations that each become one node."""

from collections.abc import Callable
from functools import partial
from typing import Any

from graphjson._importers.opgraph import attention_ops
from graphjson._importers.opgraph.fields import Fields
from graphjson._ir import Op, Tensor
from graphjson._ir.scalars import Float32, from_hex_bits
from graphjson._ops import batchnorm, block_scale, layout, matmul, norm, reduction, rng, rope
from graphjson._ops.common import X

Tensors = dict[str, Tensor]

LARGEST_FLOAT = from_hex_bits("FLOAT", "7F7FFFFF")
_REDUCTIONS = ("ADD", "MUL", "MIN", "MAX", "AMAX", "AVG", "NORM1", "NORM2", "MUL_NO_ZEROS")
#: The forward and the backward kind of each norm.
_NORMS: dict[str, tuple[type[Op], type[Op]]] = {
    "LAYER_NORM": (norm.LayerNorm, norm.LayerNormBackward),
    "ADA_LAYER_NORM": (norm.AdaLayerNorm, norm.AdaLayerNormBackward),
    "RMS_NORM": (norm.RmsNorm, norm.RmsNormBackward),
    "INSTANCE_NORM": (norm.InstanceNorm, norm.InstanceNormBackward),
    "BATCH_NORM": (batchnorm.BatchNorm, batchnorm.BatchNormBackward),
}


def pointwise_parameters(mode: str, fields: Fields) -> dict[str, Any]:
    """Returns the attributes that a mode reads. Those that have their default value are None."""
    match mode.rpartition("_")[0]:
        case "GEN":
            return {"axis": fields.take("axis", int)}
        case "RELU":
            upper = fields.take("upperClip", float, LARGEST_FLOAT)
            return {
                "relu_lower_clip": fields.single("lowerClip", 0.0),
                "relu_upper_clip": None if upper >= LARGEST_FLOAT else Float32.of(max(upper, -LARGEST_FLOAT)),
                "relu_lower_clip_slope": fields.single("lowerClipSlope", 0.0),
            }
        case "ELU":
            return {"elu_alpha": fields.single("alpha", 1.0)}
        case "SWISH":
            return {"swish_beta": fields.single("beta", 1.0)}
        case "SOFTPLUS":
            return {"softplus_beta": fields.single("beta", 1.0)}
    return {}


def _matmul(fields: Fields, tensors: Tensors) -> Op:
    fields.ignore("paddingDataType")
    padding = fields.take("paddingValue", float, 0.0)
    return matmul.Matmul(compute_data_type=fields.data_type("mathPrec"), padding_value=padding)


def _reduction(fields: Fields, tensors: Tensors) -> Op:
    return reduction.Reduction(
        compute_data_type=fields.data_type("mathPrec"),
        mode=fields.choice("reductionOp", "CUDNN_REDUCE_TENSOR_", _REDUCTIONS),
        is_deterministic=fields.take("isDeterministic", bool, False),
    )


def _norm_forward(fields: Fields, tensors: Tensors) -> Op:
    kind, _ = _NORMS[fields.choice("mode", "CUDNN_", _NORMS)]
    phase = fields.choice("fmode", "CUDNN_NORM_FWD_", ("TRAINING", "INFERENCE"))
    if kind is batchnorm.BatchNorm:
        return kind() if phase == "TRAINING" else batchnorm.BatchNormInference()
    return kind.model_validate({"forward_phase": phase})


def _gen_stats(fields: Fields, tensors: Tensors) -> Op:
    fields.ignore("mathPrec")  # cuDNN logs INT8 here for a graph that computes in FLOAT
    return batchnorm.GenStats()


def _reshape(fields: Fields, tensors: Tensors) -> Op:
    mode = fields.choice("mode", "CUDNN_RESHAPE_", ("VIEW_ONLY", "LOGICAL"), "VIEW_ONLY")
    return layout.Reshape(reshape_mode=mode)


def _slice(fields: Fields, tensors: Tensors) -> Op:
    starts, limits = fields.integers("startIndices"), fields.integers("limitIndices")
    if len(starts) != len(limits):
        raise fields.refuse('"startIndices" and "limitIndices" differ in length')
    return layout.Slice(slices=tuple(zip(starts, limits, strict=True)), slice_strides=fields.integers("strides"))


def _rope(fields: Fields, tensors: Tensors, *, kind: type[Op]) -> Op:
    rotated = fields.take("rope_dim", int, 0)
    is_whole = rotated == tensors[kind.inputs.names[0]].dim[-1]
    scale = fields.single("output_scale", 1.0)
    attributes = {"rope_dim": 0 if is_whole else rotated} | ({} if scale is None else {"output_scale": scale})
    return kind.model_validate(attributes)


def _quantize(fields: Fields, tensors: Tensors) -> Op:
    """The log has no axis. Like cuDNN, this finds it from the shape of the scales."""
    size, dim, scales = fields.take("block_size", int), tensors[X].dim, tensors[block_scale.BLOCK_SCALES]
    blocks = {axis: tuple(size if at == axis else 1 for at in range(len(dim))) for axis in range(len(dim)) if size > 0}
    counts = {axis: block_scale.block_counts(dim, block) for axis, block in blocks.items()}
    axes = [axis for axis in counts if counts[axis] == scales.dim]
    axes = axes or [axis for axis in counts if dim[axis] > 1 and block_scale.covers(scales, counts[axis])]
    if len(axes) != 1:
        raise fields.refuse(f"scales of dim {list(scales.dim)} do not show which axis of {list(dim)} has the blocks")
    return block_scale.BlockScaleQuantize(compute_data_type=fields.data_type("mathPrec"), block_size=size, axis=axes[0])


def _dequantize(fields: Fields, tensors: Tensors) -> Op:
    return block_scale.BlockScaleDequantize(
        compute_data_type=fields.data_type("mathPrec"),
        block_size=fields.integers("block_size"),
        is_negative_scale=fields.take("is_neg_scale", bool, False),
    )


def _rng(fields: Fields, tensors: Tensors) -> Op:
    fields.choice("distribution", "CUDNN_RNG_DISTRIBUTION_", ("BERNOULLI",))
    return rng.Rng(distribution="BERNOULLI", bernoulli_probability=fields.take("bernoulli_dist_probability", float))


OPS: dict[str, Callable[[Fields, Tensors], Op]] = {
    "MATMUL": _matmul,
    "REDUCTION": _reduction,
    "NORM_FORWARD": _norm_forward,
    "NORM_BACKWARD": lambda fields, _: _NORMS[fields.choice("mode", "CUDNN_", _NORMS)][1](),
    "GEN_STATS": _gen_stats,
    "RESHAPE": _reshape,
    "TRANSPOSE": lambda fields, _: layout.Transpose(permutation=fields.integers("permutation")),
    "SLICE": _slice,
    "ROPE_FWD": partial(_rope, kind=rope.Rope),
    "ROPE_BWD": partial(_rope, kind=rope.RopeBackward),
    "BLOCK_SCALE_QUANTIZE": _quantize,
    "BLOCK_SCALE_DEQUANTIZE": _dequantize,
    "RNG": _rng,
    "SOFTMAX": lambda fields, _: attention_ops.Softmax(stats_use_log2=fields.take("statsLog2", bool, False)),
    "DIAGONAL_BAND_MASK": lambda fields, _: attention_ops.BandMask(comparison=fields.take("comparisonMode", str)),
    "PAGED_CACHE_LOAD": lambda *_: attention_ops.PagedLoad(),
}
