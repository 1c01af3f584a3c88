"""The class of each node kind, for `isinstance(node.op, ...)` and for reading its attributes with their types.

`Attention` and `Convolution` are the bases of their families, and a kind with a `score_mod` is a subclass of the plain
one. Of an op's members, only `tag`, the attributes and `with_attributes` are public.
"""

from graphjson._ir import Op
from graphjson._ops import Opaque
from graphjson._ops.attention import (
    Attention,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaFp8Backward,
    SdpaMxfp8,
    SdpaMxfp8Backward,
)
from graphjson._ops.attention.score_mod import SdpaFp8ScoreMod, SdpaScoreMod, SdpaScoreModBackward
from graphjson._ops.attention.steps import ScoreStep
from graphjson._ops.batchnorm import (
    BatchNorm,
    BatchNormBackward,
    BatchNormFinalize,
    BatchNormInference,
    BatchNormWeightBackward,
    GenStats,
)
from graphjson._ops.block_scale import BlockScaleDequantize, BlockScaleQuantize
from graphjson._ops.convolution import ConvDgrad, ConvFprop, Convolution, ConvWgrad, Resample
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8, MoeGroupedMatmul, MoeGroupedMatmulBackward
from graphjson._ops.norm import (
    AdaLayerNorm,
    AdaLayerNormBackward,
    InstanceNorm,
    InstanceNormBackward,
    LayerNorm,
    LayerNormBackward,
    RmsNorm,
    RmsNormBackward,
)
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import CustomReduction, Reduction
from graphjson._ops.rng import Rng
from graphjson._ops.rope import Rope, RopeBackward

__all__ = [
    "AdaLayerNorm", "AdaLayerNormBackward", "Attention", "BatchNorm", "BatchNormBackward", "BatchNormFinalize",
    "BatchNormInference", "BatchNormWeightBackward", "BlockScaleDequantize", "BlockScaleQuantize", "Concatenate",
    "ConvDgrad", "ConvFprop", "ConvWgrad", "Convolution", "CustomReduction", "GenStats", "InstanceNorm",
    "InstanceNormBackward", "LayerNorm", "LayerNormBackward", "Matmul", "MatmulFp8", "MoeGroupedMatmul",
    "MoeGroupedMatmulBackward", "Op", "Opaque", "Pointwise", "Reduction", "Resample", "Reshape", "RmsNorm",
    "RmsNormBackward", "Rng", "Rope", "RopeBackward", "ScoreStep", "Sdpa", "SdpaBackward", "SdpaFp8", "SdpaFp8Backward",
    "SdpaFp8ScoreMod", "SdpaMxfp8", "SdpaMxfp8Backward", "SdpaScoreMod", "SdpaScoreModBackward", "Slice", "Transpose",
]  # fmt: skip
