"""Nodes that slide a window over [N, C, spatial...] tensors: convolutions and pooling."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import ClassVar, Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir import (
    Dims,
    Findings,
    Inferred,
    Node,
    Op,
    Port,
    Ports,
    Role,
    Tensor,
    element_count,
    operand,
    report,
    shaped,
)
from graphjson._ir.attributes import Ints, attribute
from graphjson._ir.dtypes import INT32_MAX
from graphjson._ir.node import exclude, require
from graphjson._ir.op import Computing, Trait
from graphjson._ir.ports import Axes, Axis, broadcasting
from graphjson._ir.relations import Extent, Factor, Product, Relation, Window, all_axes
from graphjson._ir.strides import channels_last
from graphjson._ops.common import DX, DY, X, Y
from graphjson._ops.traits import AttributesSet, Declared, Rank

W = Port("W", "The filter, [K, C / groups, ...].", role=Role.WEIGHT)
DW = Port("DW", "The gradient of the filter.")
INDEX = Port("Index", "Where each maximum was.", role=Role.PARAMETER)
_BATCH, _CHANNELS, _FILTERS = map(Axis, ("batch", "channels", "filters"))


class _PerSpatialAxis(Trait):
    """The paddings and the `positive` attributes have one entry for each spatial axis of `port`."""

    def __init__(self, port: Port, *positive: str) -> None:
        self.port, self.positive = port, positive

    def check(self, node: Node) -> Findings:
        axes = len(node[self.port].dim) - 2
        for name in ("pre_padding", "post_padding", *self.positive):
            values, least = getattr(node.op, name), 0 if name.endswith("padding") else 1
            if len(values) != axes:
                message = f"{name} has {len(values)} entries, but {operand(node, self.port)} has {axes} spatial axes"
                yield report(shapes.ATTRIBUTE_VALUE, node, name, message)
            elif min(values) < least:
                message = f"{name} is {list(values)}, but each entry must be at least {least}"
                yield report(shapes.ATTRIBUTE_VALUE, node, name, message)


def _window_positions(extents: Dims, windows: Dims, op: "Convolution | Resample") -> Dims:
    per_axis = zip(extents, windows, op.pre_padding, op.post_padding, op.stride, strict=True)
    return tuple((extent + before + after - window) // step + 1 for extent, window, before, after, step in per_axis)


def _batch_and_sides(image: Tensor) -> list[Extent]:
    return [(image, 0), *all_axes(image)[2:]]


class Convolution(Computing):
    """Holds what the three convolutions share. The gradients carry the attributes of the forward one."""

    needs_compute_type = is_contraction = is_convolution = True
    data_axes = "channels"
    #: The ports that have the shapes of the forward convolution's image, filter and result.
    operands: ClassVar[tuple[Port, Port, Port]]

    pre_padding: Ints = attribute("Zeros before each spatial axis.")
    post_padding: Ints = attribute("Zeros after each spatial axis.")
    stride: Ints = attribute("The filter's step along each spatial axis.")
    dilation: Ints = attribute("The distance between the filter's taps along each spatial axis.")
    math_mode: Literal["CROSS_CORRELATION", "CONVOLUTION"] = attribute(
        "CONVOLUTION flips the filter; deep learning uses CROSS_CORRELATION.", "CROSS_CORRELATION"
    )

    def axes(self, node: Node) -> Mapping[str, Axes]:
        image, weight, result = self.operands
        return {image: (_BATCH, _CHANNELS), weight: (_FILTERS, *broadcasting(_CHANNELS)), result: (_BATCH, _FILTERS)}

    def relations(self, node: Node) -> Iterator[Relation]:
        image, weight, result = (node[port] for port in self.operands)
        groups = Factor(image.dim[1] // weight.dim[1])
        # A depthwise filter stays so; any other keeps its number of groups.
        yield Product((image, 1), [groups, (weight, 1)], follower=(weight, 1) if weight.dim[1] > 1 else None)
        yield Product((weight, 0), [groups, Factor(weight.dim[0] // groups.extent)])
        per_axis = zip(self.stride, self.pre_padding, self.post_padding, self.dilation, strict=True)
        for axis, (step, before, after, gap) in enumerate(per_axis, start=2):
            yield Window((image, axis), (result, axis), step, before + after, (weight, axis), gap)

    def batch_and_lengths(self, node: Node) -> list[Extent]:
        return _batch_and_sides(node[self.operands[0]])

    def flops(self, node: Node) -> int:
        _, weight, result = self.operands
        return 2 * element_count(node[result]) * prod(node[weight].dim[1:])

    def forward_dim(self, node: Node) -> Dims:
        image, weight = node[self.operands[0]].dim, node[self.operands[1]].dim
        windows = tuple(gap * (taps - 1) + 1 for gap, taps in zip(self.dilation, weight[2:], strict=True))
        return (image[0], weight[0], *_window_positions(image[2:], windows, self))

    def check(self, node: Node) -> Findings:
        image, weight, result = self.operands
        both = f"{shaped(node, weight)} and {shaped(node, image)}"
        groups, spare = divmod(node[image].dim[1], node[weight].dim[1])
        forward = self.forward_dim(node)
        if spare:
            message = f"the filter's {node[weight].dim[1]} channels do not divide the image's {node[image].dim[1]}"
            yield report(shapes.OPERAND_SHAPES, node, weight, f"{message}: {both}")
        elif node[weight].dim[0] % groups:
            message = f"{groups} groups do not divide the {node[weight].dim[0]} filters: {both}"
            yield report(shapes.OPERAND_SHAPES, node, weight, message)
        elif min(forward) < 1:
            yield report(shapes.OPERAND_SHAPES, node, weight, f"the filter is larger than the padded image: {both}")
        elif element_count(node[weight]) > INT32_MAX:
            yield report(shapes.OPERAND_SHAPES, node, weight, f"{shaped(node, weight)}, over {INT32_MAX} elements")
        elif result in node.inputs and node[result].dim != forward:
            message = f"{shaped(node, result)}, but the forward convolution gives {list(forward)}: {both}"
            yield report(shapes.OPERAND_SHAPES, node, result, message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        ((port, tensor),) = node.outputs.items()
        return {port: Inferred(self.forward_dim(node) if port == "Y" else tensor.dim, channels_last)}


class ConvFprop(Convolution):
    """Y [N, K, ...] is X [N, C, ...] convolved with W [K, C / groups, ...]."""

    tag = "CONV_FPROP"
    inputs = Ports(X, W)
    outputs = Ports(Y)
    operands = (X, W, Y)
    traits = (Rank(X, W, at_least=3), _PerSpatialAxis(X, "stride", "dilation"))


class ConvDgrad(Convolution):
    """DX is the gradient of CONV_FPROP for its image. Its shape must be declared."""

    tag = "CONV_DGRAD"
    inputs = Ports(DY, W)
    outputs = Ports(DX)
    operands = (DX, W, DY)
    traits = (Declared(DX), Rank(DY, W, DX, at_least=3), _PerSpatialAxis(DY, "stride", "dilation"))


class ConvWgrad(Convolution):
    """DW is the gradient of CONV_FPROP for its filter. Its shape must be declared."""

    tag = "CONV_WGRAD"
    inputs = Ports(DY, X)
    outputs = Ports(DW)
    operands = (X, DW, DY)
    traits = (Declared(DW), Rank(DY, X, DW, at_least=3), _PerSpatialAxis(DY, "stride", "dilation"))


ResampleMode = Literal["MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING", "BILINEAR", "NEAREST"]
PaddingMode = Literal["ZERO_PAD", "NEG_INF_PAD", "EDGE_VAL_PAD"]


class Resample(Op):
    """Pools or interpolates X. The sizes are numerators of fractions whose denominators are not written."""

    tag = "RESAMPLE"
    inputs = Ports(X)
    outputs = Ports(Y, optional=(INDEX,))
    traits = (
        AttributesSet("resample_mode", "generate_index"),
        Rank(X, at_least=3),
        _PerSpatialAxis(X, "window", "stride"),
    )
    data_axes = "channels"

    resample_mode: ResampleMode | None = attribute("How a window becomes one value.")
    padding_mode: PaddingMode | None = attribute("What the padding holds.", None)
    generate_index: bool | None = attribute("MAXPOOL: whether Index records where each maximum was.", False)
    window: Ints = attribute("The window's size along each spatial axis.")
    stride: Ints = attribute("The window's step along each spatial axis.")
    pre_padding: Ints = attribute("Padding before each spatial axis.")
    post_padding: Ints = attribute("Padding after each spatial axis.")

    @property
    def interpolates(self) -> bool:
        return self.resample_mode in ("BILINEAR", "NEAREST")

    def axes(self, node: Node) -> Mapping[str, Axes]:
        return dict.fromkeys((X, Y, INDEX), (_BATCH, _CHANNELS))

    def relations(self, node: Node) -> Iterator[Relation]:
        per_axis = zip(self.stride, self.pre_padding, self.post_padding, self.window, strict=True)
        for axis, (step, before, after, taps) in enumerate(() if self.interpolates else per_axis, start=2):
            yield Window((node[X], axis), (node[Y], axis), step, before + after, taps)

    def batch_and_lengths(self, node: Node) -> list[Extent]:
        return _batch_and_sides(node[X])

    def why_not_resized(self, old: Node, node: Node) -> str | None:
        is_scaled = self.interpolates and node[X].dim[2:] != old[X].dim[2:]
        return "the document does not hold the factor by which it scales" if is_scaled else None

    def check_ports(self, node: Node) -> Findings:
        if self.generate_index and self.resample_mode == "MAXPOOL":
            return require(node, [INDEX], "generate_index")
        return exclude(node, [INDEX], "any node but a MAXPOOL with generate_index")

    def _result_dim(self, node: Node) -> Dims:
        source, declared = node["X"].dim, node["Y"].dim
        if self.interpolates and len(declared) == len(source):
            return source[:2] + declared[2:]
        return source[:2] + _window_positions(source[2:], self.window, self)

    def check(self, node: Node) -> Findings:
        if min(self._result_dim(node)) < 1:
            message = f"window {list(self.window)} is larger than the padded input: {shaped(node, 'X')}"
            yield report(shapes.ATTRIBUTE_VALUE, node, "window", message)
        elif self.interpolates:
            message = f"{self.resample_mode} takes fractions, and the document holds only their numerators"
            yield report(shapes.NOT_CHECKABLE, node, "stride", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        return dict.fromkeys(("Y", "Index"), Inferred(self._result_dim(node), channels_last))
