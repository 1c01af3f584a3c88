"""Batch normalization of [N, C, ...] tensors, and the pieces that it is split into for fusion."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphjson._ir.op import Checks, Computing, Inferred, Node, Ports, copy_of
from graphjson._ir.strides import channels_last
from graphjson._ops.norm import REAL_STATISTICS
from graphjson._ops.traits import PerChannel, Rank, SameShape, Scalars, all_or_none, per_channel

_RUNNING_INPUTS = "PREV_RUNNING_MEAN PREV_RUNNING_VAR MOMENTUM"
_RUNNING_OUTPUTS = "NEXT_RUNNING_MEAN NEXT_RUNNING_VAR"
_RUNNING = all_or_none(f"{_RUNNING_INPUTS} {_RUNNING_OUTPUTS}")


@dataclass(frozen=True)
class _ChannelOutputs(Checks):
    """Y and DX have the shape of `source`; every other output holds one value per channel."""

    source: str

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        source = node[self.source]
        channels = dict.fromkeys(node.outputs, Inferred(per_channel(source.dim), channels_last))
        return {**channels, "Y": copy_of(source), "DX": Inferred(source.dim, channels_last)}


def _channelwise(source: str, operands: str = "") -> tuple[Checks, ...]:
    return Rank(source, at_least=2), PerChannel(source, operands), _ChannelOutputs(source), REAL_STATISTICS


class BatchNorm(Computing):
    """Normalizes each channel over the batch. The running variance is updated with the unbiased one."""

    tag = "BATCHNORM"
    inputs = Ports("X SCALE BIAS EPSILON", optional=_RUNNING_INPUTS)
    outputs = Ports("Y MEAN INV_VARIANCE", optional=_RUNNING_OUTPUTS)
    traits = (
        _RUNNING,
        *_channelwise("X", "SCALE BIAS PREV_RUNNING_MEAN PREV_RUNNING_VAR"),
        Scalars("EPSILON MOMENTUM"),
    )
    has_peer_stats = True


class BatchNormInference(Computing):
    """Y = (X - MEAN) * INV_VARIANCE * SCALE + BIAS, with the statistics given."""

    tag = "BATCHNORM_INFERENCE"
    inputs = Ports("X MEAN INV_VARIANCE SCALE BIAS")
    outputs = Ports("Y")
    traits = _channelwise("X", "MEAN INV_VARIANCE SCALE BIAS")


class BatchNormBackward(Computing):
    """The gradients of BATCHNORM."""

    tag = "DBN"
    inputs = Ports("DY X SCALE MEAN INV_VARIANCE")
    outputs = Ports("DX DSCALE DBIAS")
    traits = (SameShape("X DY"), *_channelwise("X", "SCALE MEAN INV_VARIANCE"))
    has_peer_stats = True


class BatchNormWeightBackward(Computing):
    """DBN's DSCALE and DBIAS, and coefficients with which DX = EQ_SCALE_DY * DY + EQ_SCALE_X * X + EQ_BIAS."""

    tag = "DBN_WEIGHT"
    inputs = BatchNormBackward.inputs
    outputs = Ports("DSCALE DBIAS EQ_SCALE_DY EQ_SCALE_X EQ_BIAS")
    traits = BatchNormBackward.traits


class GenStats(Computing):
    """The sums of X and of its squares, for each channel."""

    tag = "GENSTATS"
    inputs = Ports("X")
    outputs = Ports("SUM SQ_SUM")
    traits = _channelwise("X")


class BatchNormFinalize(Computing):
    """Turns GENSTATS' sums over ACCUM_COUNT elements into statistics, and Y = EQ_SCALE * X + EQ_BIAS."""

    tag = "BN_FINALIZE"
    inputs = Ports("SUM SQ_SUM SCALE BIAS EPSILON ACCUM_COUNT", optional=_RUNNING_INPUTS)
    outputs = Ports("EQ_SCALE EQ_BIAS MEAN INV_VARIANCE", optional=_RUNNING_OUTPUTS)
    traits = (
        _RUNNING,
        *_channelwise("SUM", "SUM SQ_SUM SCALE BIAS PREV_RUNNING_MEAN PREV_RUNNING_VAR"),
        Scalars("EPSILON MOMENTUM ACCUM_COUNT"),
    )
