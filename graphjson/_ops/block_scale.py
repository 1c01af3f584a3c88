"""Quantization with one scale for each block of elements."""

from collections.abc import Iterator, Mapping

from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir import Dims, Findings, Inferred, Node, Port, Ports, Role, Tensor, operand, report, shaped
from graphjson._ir.attributes import Int, Ints, attribute
from graphjson._ir.op import Computing, copy_of, ordered_like
from graphjson._ir.ports import Axes
from graphjson._ir.relations import Blocks, Relation
from graphjson._ops.common import X, Y
from graphjson._ops.traits import AttributesSet, Rank

BLOCK_SCALES = Port("scale", "One scale for each block.", role=Role.BLOCK_SCALE, like=X)
#: F8_128x4 pads a matrix of scales to these multiples.
_TILE_ROWS, _TILE_BLOCKS = 128, 4


def block_counts(dim: Dims, block: Dims) -> Dims:
    return tuple(-(-extent // size) for extent, size in zip(dim, block, strict=True))


def covers(scale: Tensor, counts: Dims) -> bool:
    """Returns whether there is one scale for each block. A tiled scale may declare padding on its last two axes."""
    if scale.reordering_type == "NONE" or len(scale.dim) != len(counts):
        return scale.dim == counts
    return scale.dim[:-2] == counts[:-2] and all(a >= b for a, b in zip(scale.dim[-2:], counts[-2:], strict=True))


def scale_relations(node: Node) -> Iterator[Relation]:
    for port, block in node.op.scale_blocks(node).items():
        for axis, size in enumerate(block):
            is_padded = node[port].reordering_type == "F8_128x4" and axis >= len(block) - 2
            multiple = 1 if not is_padded else _TILE_BLOCKS if size > 1 else _TILE_ROWS
            yield Blocks((node[port], axis), (node[port.like or port], axis), size, multiple)


class BlockScaling(Computing):
    """Holds what quantization and dequantization share."""

    def block(self, node: Node) -> Dims:
        """Returns a block's extent on each axis of X."""
        raise NotImplementedError

    def axes(self, node: Node) -> Mapping[str, Axes]:
        return {**super().axes(node), BLOCK_SCALES: ()}

    def scale_blocks(self, node: Node) -> Mapping[Port, Dims]:
        return {BLOCK_SCALES: self.block(node)}

    def relations(self, node: Node) -> Iterator[Relation]:
        return scale_relations(node)


class BlockScaleQuantize(BlockScaling):
    """scale = max |X| / the largest value of Y's type, for each block along one axis; Y = X / scale."""

    tag = "BLOCK_SCALE_QUANTIZE"
    inputs = Ports(X)
    outputs = Ports(Y, BLOCK_SCALES)
    traits = (AttributesSet("block_size"),)

    block_size: Int | None = attribute("Elements that share a scale.")
    axis: Int | None = attribute("The axis that is cut into blocks; null is the last.", None)

    def block(self, node: Node) -> Dims:
        block = [1] * len(node["X"].dim)
        block[-1 if self.axis is None else self.axis] = self.block_size or 1
        return tuple(block)

    def check(self, node: Node) -> Findings:
        rank = len(node["X"].dim)
        if (self.block_size or 0) < 1:
            yield report(shapes.ATTRIBUTE_VALUE, node, "block_size", f"block_size is {self.block_size}, not positive")
        if not -rank <= (self.axis or 0) < rank:
            yield report(shapes.ATTRIBUTE_VALUE, node, "axis", f"axis is {self.axis}, but {shaped(node, 'X')}")
        elif port := self._port_of_unknown_layout(node):
            message = (
                f"{operand(node, port)} has no stride, and the document does not record `transpose`, "
                f"which would make axis {self.axis} its innermost; graphjson lays it out like X"
            )
            help = "Declare the strides of Y and scale, or take the document after `validate()`, which fills them in."
            yield report(shapes.NOT_CHECKABLE, node, port, message, help)

    def _port_of_unknown_layout(self, node: Node) -> str | None:
        """Finds an output whose strides depend on the frontend's `transpose` flag, which makes `axis` innermost."""
        source = node["X"]
        if self.axis is None:
            return None
        steps = [step for extent, step in zip(source.dim, source.stride, strict=True) if extent > 1]
        if source.stride[self.axis] <= min(steps, default=0):
            return None
        in_memory = ((port, tensor) for port, tensor in node.outputs.items() if not tensor.is_virtual)
        return next(
            (port for port, tensor in in_memory if not tensor.stride and tensor.reordering_type == "NONE"), None
        )

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        source, scale = node["X"], node["scale"]
        counts = block_counts(source.dim, self.block(node))
        return {
            "Y": copy_of(source),
            "scale": Inferred(scale.dim if covers(scale, counts) else counts, ordered_like(source)),
        }


class BlockScaleDequantize(BlockScaling):
    """Y = X times the scale of its block. Y is virtual."""

    tag = "BLOCK_SCALE_DEQUANTIZE"
    inputs = Ports(X, BLOCK_SCALES)
    outputs = Ports(Y)
    traits = (Rank(X, BLOCK_SCALES),)
    has_virtual_result = True

    block_size: Ints = attribute("A block's extent on each of the last axes.")
    is_negative_scale: bool = attribute("Whether scales may be negative.", False)

    def block(self, node: Node) -> Dims:
        dim = node["X"].dim
        block = (1,) * (len(dim) - len(self.block_size)) + self.block_size
        if len(self.block_size) == 1:
            # A lone size names no axis, and writers use it for the rows of a matmul's B too.
            for shift in range(len(dim)):
                moved = block[shift:] + block[:shift]
                if covers(node["scale"], block_counts(dim, moved)) and node["scale"].dim[-1 - shift] < dim[-1 - shift]:
                    return moved
        return block

    def check(self, node: Node) -> Findings:
        dim = node["X"].dim
        if not 0 < len(self.block_size) <= len(dim) or min(self.block_size) < 1:
            message = f"block_size is {list(self.block_size)}, but must be 1 to {len(dim)} positive extents"
            yield report(shapes.ATTRIBUTE_VALUE, node, "block_size", message)
        elif not covers(node["scale"], counts := block_counts(dim, self.block(node))):
            message = f"{shaped(node, 'scale')}, but {operand(node, 'X')} has {list(counts)} blocks"
            yield report(shapes.OPERAND_SHAPES, node, "scale", message)
        if not node["Y"].is_virtual:
            help = "Make Y virtual; to see its values, copy it with a POINTWISE IDENTITY."
            yield report(tensors.CONFLICTING_ROLES, node, "Y", f"{operand(node, 'Y')} must be virtual", help)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        return {"Y": copy_of(node["X"])}
