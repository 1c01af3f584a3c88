"""Layer, adaptive layer, RMS and instance normalization. INV_VARIANCE is 1 / sqrt(variance + EPSILON)."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Findings, Inferred, Node, Port, Ports, Role, present, report, shaped
from graphjson._ir.attributes import attribute
from graphjson._ir.dtypes import FLOATS
from graphjson._ir.node import exclude, require
from graphjson._ir.op import Computing, Option, Traits, copy_of, ordered_like
from graphjson._ir.relations import Folded, Relation
from graphjson._ir.strides import broadcasts_to, channels_last, row_major
from graphjson._ops.common import DX, DY, X, Y
from graphjson._ops.traits import AttributesSet, BroadcastTo, Needs, PerChannel, Rank, SameShape, per_channel

SCALE = Port("SCALE", "Multiplies the normalized values.", role=Role.PARAMETER)
BIAS = Port("BIAS", "Is added after SCALE.", role=Role.PARAMETER)
DSCALE, DBIAS = (Port(f"D{of}", f"The gradient of {of}.", role=Role.PARAMETER) for of in (SCALE, BIAS))
EPSILON = Port("EPSILON", "Is added to the variance.", role=Role.PARAMETER, types=FLOATS, scalar=True)
MEAN = Port("MEAN", "The mean of X.", role=Role.STATISTIC, types=FLOATS)
INV_VARIANCE = MEAN.but(name="INV_VARIANCE", doc="1 / sqrt(variance + EPSILON).")
_STATISTICS = (MEAN, INV_VARIANCE)


def _squeezed(dim: Dims) -> Dims:
    return tuple(extent for extent in dim if extent != 1)


class Normalization(Computing):
    """Holds what these norms share, forward and backward."""

    is_normalization = True

    def normalized_axes(self, node: Node) -> Dims:
        """Returns the axes that the statistics span. SCALE says which, or else the statistics, or else all but 0."""
        dim = node["X"].dim
        if SCALE in node and len(node["SCALE"].dim) == len(dim):
            return tuple(axis for axis, extent in enumerate(node["SCALE"].dim) if extent != 1)
        for _, statistic in present(node, *_STATISTICS):
            if len(statistic.dim) == len(dim):
                return tuple(axis for axis, extent in enumerate(statistic.dim) if extent == 1)
        return tuple(range(1, len(dim)))

    def statistics_dim(self, node: Node) -> Dims:
        axes = self.normalized_axes(node)
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(node["X"].dim))

    def check(self, node: Node) -> Findings:
        wanted = self.statistics_dim(node)
        for port, tensor in present(node, *_STATISTICS):
            if port in node.inputs and tensor.dim != wanted:
                message = f"{shaped(node, port)}, but the statistics of X are {list(wanted)}"
                yield report(shapes.OPERAND_SHAPES, node, port, message)


class _Adaptive(Normalization):
    def normalized_axes(self, node: Node) -> Dims:
        return tuple(axis for axis in super().normalized_axes(node) if axis != 0)


class _PerInstance(Normalization):
    data_axes = "channels"

    def normalized_axes(self, node: Node) -> Dims:
        return tuple(range(2, len(node["X"].dim)))


class ForwardNorm(Normalization):
    traits: ClassVar[Traits] = (AttributesSet("forward_phase"), BroadcastTo(X, SCALE, BIAS))

    forward_phase: Literal["TRAINING", "INFERENCE"] | None = attribute("TRAINING also gives the statistics.")

    def check_ports(self, node: Node) -> Findings:
        port_rule = require if self.forward_phase == "TRAINING" else exclude
        return port_rule(node, self.outputs.optional, f"forward_phase {self.forward_phase}")

    def relations(self, node: Node) -> list[Relation]:
        return [] if SCALE in node else [Folded(node[X], port) for port, _ in present(node, *_STATISTICS)]

    def spanned_axes(self, node: Node) -> Mapping[str, Dims]:
        return {X: self.normalized_axes(node)}

    def options(self) -> list[Option]:
        return [Option("the statistics", self.outputs.optional, {"forward_phase": "INFERENCE"})]

    def input_default(self, node: Node, port: str) -> Inferred | None:
        source = node["X"]
        if port == EPSILON:
            return Inferred((1,) * len(source.dim))
        if port == "X" or isinstance(self, _PerInstance) or len(node[port].dim or source.dim) != len(source.stride):
            return None
        return Inferred((1, *source.dim[1:]), ordered_like(source))

    def check(self, node: Node) -> Findings:
        declared = any(statistic.dim for _, statistic in present(node, *_STATISTICS))
        if SCALE not in node and not declared and sum(extent > 1 for extent in node["X"].dim[1:]) > 1:
            message = f"{shaped(node, 'X')}, and neither SCALE nor the statistics say which axes to normalize"
            yield report(shapes.OPERAND_SHAPES, node, "X", message, "Add SCALE, or reshape X to [rows, features].")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        stride = channels_last if isinstance(self, _PerInstance) else ordered_like(node["X"])
        statistic = Inferred(self.statistics_dim(node), stride)
        return {"Y": copy_of(node["X"]), "MEAN": statistic, "INV_VARIANCE": statistic}


class LayerNorm(ForwardNorm):
    """Y = (X - MEAN) * INV_VARIANCE * SCALE + BIAS, over the axes on which SCALE's extent is not 1."""

    tag = "LAYER_NORM"
    inputs = Ports(X, EPSILON, optional=(SCALE, BIAS))
    outputs = Ports(Y, optional=_STATISTICS)
    traits = (Needs(BIAS, SCALE), *ForwardNorm.traits)


class AdaLayerNorm(_Adaptive, ForwardNorm):
    """LAYER_NORM whose SCALE and BIAS may vary along axis 0, which is never normalized."""

    tag = "ADA_LAYER_NORM"
    inputs = Ports(X, SCALE, EPSILON, optional=(BIAS,))
    outputs = Ports(Y, optional=_STATISTICS)


class RmsNorm(ForwardNorm):
    """LAYER_NORM with no mean: the variance is the mean of the squares."""

    tag = "RMS_NORM"
    inputs = Ports(X, EPSILON, optional=(SCALE, BIAS))
    outputs = Ports(Y, optional=(INV_VARIANCE,))


class InstanceNorm(_PerInstance, ForwardNorm):
    """Normalizes each channel of each sample of X [N, C, ...]."""

    tag = "INSTANCE_NORM"
    inputs = Ports(X, SCALE, BIAS, EPSILON)
    outputs = Ports(Y, optional=_STATISTICS)
    traits = (Rank(X, at_least=2), PerChannel(X, SCALE, BIAS), *ForwardNorm.traits)


class BackwardNorm(Normalization):
    traits: ClassVar[Traits] = (Needs(DSCALE, SCALE), Needs(DBIAS, SCALE), SameShape(X, DY))
    is_backward = True

    def scale_dim(self, node: Node) -> Dims:
        """Returns SCALE's dim at the rank of X. A SCALE of another rank spans the normalized axes."""
        source, scale = node["X"].dim, node["SCALE"].dim
        if len(scale) == len(source):
            return scale
        axes = self.normalized_axes(node)
        spanning = tuple(extent if axis in axes else 1 for axis, extent in enumerate(source))
        return spanning if _squeezed(spanning) == _squeezed(scale) else scale

    def check(self, node: Node) -> Findings:
        if SCALE in node and not broadcasts_to(self.scale_dim(node), node["X"].dim):
            return BroadcastTo(X, SCALE).check(node)
        return super().check(node)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        affine = dict.fromkeys(("DSCALE", "DBIAS"), copy_of(node["SCALE"])) if SCALE in node else {}
        return {"DX": copy_of(node["X"]), **affine}


class LayerNormBackward(BackwardNorm):
    """The gradients of LAYER_NORM."""

    tag = "LAYER_NORM_BPROP"
    inputs = Ports(DY, X, MEAN, INV_VARIANCE, optional=(SCALE, EPSILON))
    outputs = Ports(DX, optional=(DSCALE, DBIAS))
    traits = (Needs(SCALE, DSCALE, DBIAS), *BackwardNorm.traits)


class AdaLayerNormBackward(_Adaptive, BackwardNorm):
    """The gradients of ADA_LAYER_NORM."""

    tag = "ADA_LAYER_NORM_BPROP"
    inputs = Ports(DY, X, SCALE, MEAN, INV_VARIANCE, optional=(EPSILON,))
    outputs = Ports(DX, DSCALE, DBIAS)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        return {port: Inferred(shape.dim, row_major) for port, shape in super().infer(node).items()}


class RmsNormBackward(BackwardNorm):
    """The gradients of RMS_NORM."""

    tag = "RMS_NORM_BPROP"
    inputs = Ports(DY, X, INV_VARIANCE, optional=(SCALE,))
    outputs = Ports(DX, optional=(DSCALE, DBIAS))
    traits = (Needs(SCALE, DSCALE), *BackwardNorm.traits)


class InstanceNormBackward(_PerInstance, BackwardNorm):
    """The gradients of INSTANCE_NORM."""

    tag = "INSTANCE_NORM_BPROP"
    inputs = Ports(DY, X, SCALE, optional=_STATISTICS)
    outputs = Ports(DX, DSCALE, DBIAS)
    traits = (Rank(X, at_least=2), SameShape(X, DY), PerChannel(X, SCALE))

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        affine = Inferred(per_channel(node["X"].dim), channels_last)
        return {"DX": Inferred(node["X"].dim, channels_last), "DSCALE": affine, "DBIAS": affine}
