"""Batch normalization of [N, C, ...] tensors, and the pieces that it is split into for fusion."""

from collections.abc import Mapping

from graphjson._ir import Dims, Inferred, Node, Port, Ports, Role, element_count
from graphjson._ir.op import Computing, Traits, copy_of
from graphjson._ir.strides import channels_last
from graphjson._ops.common import DX, DY, X, Y
from graphjson._ops.norm import BIAS, DBIAS, DSCALE, EPSILON, INV_VARIANCE, MEAN, SCALE
from graphjson._ops.traits import AllOrNone, OnPorts, PerChannel, Rank, SameShape, per_channel


def _coefficient(name: str, doc: str) -> Port:
    return Port(name, doc, role=Role.PARAMETER)


SUM = _coefficient("SUM", "Each channel's sum.")
SQ_SUM = _coefficient("SQ_SUM", "Each channel's sum of squares.")
ACCUM_COUNT = Port("ACCUM_COUNT", "The number of elements in each sum.", role=Role.COUNT, like=SUM, scalar=True)
MOMENTUM = EPSILON.but(name="MOMENTUM", doc="The weight of this batch in the running statistics.")
PREV_RUNNING_MEAN = _coefficient("PREV_RUNNING_MEAN", "The running mean before this batch.")
PREV_RUNNING_VAR = _coefficient("PREV_RUNNING_VAR", "The running variance before this batch.")
_RUNNING_INPUTS = (PREV_RUNNING_MEAN, PREV_RUNNING_VAR, MOMENTUM)
_RUNNING_OUTPUTS = (
    _coefficient("NEXT_RUNNING_MEAN", "The updated running mean."),
    _coefficient("NEXT_RUNNING_VAR", "The updated running variance."),
)
_RUNNING = AllOrNone(*_RUNNING_INPUTS, *_RUNNING_OUTPUTS)
_EQ_BIAS = _coefficient("EQ_BIAS", "The constant term.")


class _ChannelOutputs(OnPorts):
    """Y and DX have the shape of the given port. Every other output holds one value per channel."""

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        source = node[self.first]
        channels = dict.fromkeys(node.outputs, Inferred(per_channel(source.dim), channels_last))
        return {**channels, Y: copy_of(source), DX: Inferred(source.dim, channels_last)}


def _channelwise(source: Port, *operands: Port) -> Traits:
    return Rank(source, at_least=2), PerChannel(source, *operands), _ChannelOutputs(source)


class _OverBatch(Computing):
    data_axes = "channels"

    def normalized_axes(self, node: Node) -> Dims:
        return 0, *range(2, len(node[X].dim))


class BatchNormalization(_OverBatch):
    """Holds what the batch norms share."""

    is_normalization = True


class BatchNorm(BatchNormalization):
    """Normalizes each channel over the batch. The running variance is updated with the unbiased one."""

    tag = "BATCHNORM"
    inputs = Ports(X, SCALE, BIAS, EPSILON, optional=_RUNNING_INPUTS)
    outputs = Ports(Y, MEAN, INV_VARIANCE, optional=_RUNNING_OUTPUTS)
    traits = (_RUNNING, *_channelwise(X, SCALE, BIAS, PREV_RUNNING_MEAN, PREV_RUNNING_VAR))
    has_peer_stats = True


class BatchNormInference(BatchNormalization):
    """Y = (X - MEAN) * INV_VARIANCE * SCALE + BIAS, with the statistics given."""

    tag = "BATCHNORM_INFERENCE"
    inputs = Ports(X, MEAN, INV_VARIANCE, SCALE, BIAS)
    outputs = Ports(Y)
    traits = _channelwise(X, MEAN, INV_VARIANCE, SCALE, BIAS)


class BatchNormBackward(BatchNormalization):
    """The gradients of BATCHNORM."""

    tag = "DBN"
    inputs = Ports(DY, X, SCALE, MEAN, INV_VARIANCE)
    outputs = Ports(DX, DSCALE, DBIAS)
    traits = (SameShape(X, DY), *_channelwise(X, SCALE, MEAN, INV_VARIANCE))
    has_peer_stats = is_backward = True


class BatchNormWeightBackward(BatchNormalization):
    """DBN's DSCALE and DBIAS, and coefficients with which DX = EQ_SCALE_DY * DY + EQ_SCALE_X * X + EQ_BIAS."""

    tag = "DBN_WEIGHT"
    inputs = BatchNormBackward.inputs
    outputs = Ports(
        DSCALE, DBIAS, *(_coefficient(f"EQ_SCALE_{of}", f"The coefficient of {of}.") for of in (DY, X)), _EQ_BIAS
    )
    traits = BatchNormBackward.traits
    is_backward = True


class GenStats(_OverBatch):
    """The sums of X and of its squares, for each channel."""

    tag = "GENSTATS"
    inputs = Ports(X)
    outputs = Ports(SUM, SQ_SUM)
    traits = _channelwise(X)

    def terms(self, node: Node) -> int:
        return element_count(node[X]) // node[X].dim[1]


class BatchNormFinalize(Computing):
    """Turns GENSTATS' sums over ACCUM_COUNT elements into statistics, and Y = EQ_SCALE * X + EQ_BIAS."""

    tag = "BN_FINALIZE"
    inputs = Ports(SUM, SQ_SUM, SCALE, BIAS, EPSILON, ACCUM_COUNT, optional=_RUNNING_INPUTS)
    outputs = Ports(
        _coefficient("EQ_SCALE", "The coefficient of X."), _EQ_BIAS, MEAN, INV_VARIANCE, optional=_RUNNING_OUTPUTS
    )
    traits = (_RUNNING, *_channelwise(SUM, SUM, SQ_SUM, SCALE, BIAS, PREV_RUNNING_MEAN, PREV_RUNNING_VAR))
    is_normalization = True
