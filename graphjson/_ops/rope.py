"""Rotary position embedding."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Findings, Inferred, Node, Port, Ports, Role, report, shaped
from graphjson._ir.attributes import HexFloat, Int, attribute
from graphjson._ir.node import set_attributes
from graphjson._ir.op import Computing, copy_of
from graphjson._ir.ports import Axis
from graphjson._ir.relations import Blocks, Factor, Product, Relation, Whole
from graphjson._ir.scalars import Float32
from graphjson._ops.common import DX, DY
from graphjson._ops.traits import Rank

_AXES = _, _, _TOKENS, _WIDTH = tuple(map(Axis, ("batch", "heads", "tokens", "width")))
INPUT = Port("INPUT", "The features to rotate.", _AXES)
FREQS = Port("FREQS", "The angles for each position.", (_TOKENS, None, None, _WIDTH), role=Role.PARAMETER)


class Rotation(Computing):
    """Holds what RoPE and its gradient share."""

    data_axes = "heads"
    #: Multiplies the angles.
    direction: ClassVar[int] = 1

    output_scale: HexFloat = attribute("Multiplies the result.", Float32.of(1))
    rope_dim: Int = attribute("How many of the last features are rotated; 0 is all.", 0)

    def relations(self, node: Node) -> Iterator[Relation]:
        data = node[self.inputs.required[0]]
        yield Blocks((node[FREQS], 0), (data, 2), has_spare=True)
        yield Product((data, 3), [Factor(2, is_fixed=True), Factor(data.dim[3] // 2)])
        if self.rope_dim not in (0, data.dim[3]):
            yield Whole([(data, 3), (node[FREQS], 3)])

    def spanned_axes(self, node: Node) -> Mapping[str, Dims]:
        return {self.inputs.required[0]: (-1,)}

    def refit(self, old: Node, node: Node) -> None:
        set_attributes(node, rope_dim=self.rope_dim and node[FREQS].dim[3])

    def check(self, node: Node) -> Findings:
        source = self.inputs.required[0]
        _, _, length, width = node[source].dim
        rotated = self.rope_dim or width
        if rotated % 2 or not 0 < rotated <= width:
            message = f"cannot rotate {rotated} features in pairs: {shaped(node, source)}"
            yield report(shapes.ATTRIBUTE_VALUE, node, "rope_dim", message)
        elif node["FREQS"].dim[0] < length or node["FREQS"].dim[1:] != (1, 1, rotated):
            message = f"{shaped(node, 'FREQS')}, but the angles of {source} are {[length, 1, 1, rotated]}"
            yield report(shapes.OPERAND_SHAPES, node, "FREQS", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        return {self.outputs.required[0]: copy_of(node[self.inputs.required[0]])}


class Rope(Rotation):
    """Rotates the two halves of INPUT [b, h, s, d]'s last features by the angles in FREQS [s, 1, 1, rope_dim]."""

    tag = "ROPE"
    inputs = Ports(INPUT, FREQS)
    outputs = Ports(Port("OUTPUT", "The rotated features.", _AXES))
    traits = (Rank(INPUT, FREQS, exactly=4),)


class RopeBackward(Rotation):
    """The gradient of ROPE: the same map with the angles negated."""

    tag = "ROPE_BWD"
    inputs = Ports(DY.but(axes=_AXES), FREQS)
    outputs = Ports(DX.but(axes=_AXES))
    traits = (Rank(DY, FREQS, exactly=4),)
    direction = -1
