"""Reductions."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Field, Strict

from graphjson._diagnostics.rules import shapes
from graphjson._ir import (
    DataType,
    Dims,
    Findings,
    Inferred,
    Node,
    Op,
    Port,
    Ports,
    Role,
    element_count,
    operand,
    report,
    shaped,
)
from graphjson._ir.attributes import Ints, attribute
from graphjson._ir.dtypes import BITS
from graphjson._ir.node import numbered
from graphjson._ir.op import Computing
from graphjson._ir.relations import Folded, Relation
from graphjson._ir.strides import broadcasts_to, channels_last
from graphjson._ops.common import X, Y, group_relations
from graphjson._ops.traits import AttributesSet, Rank, SameShape

ReductionMode = Literal["ADD", "MUL", "MIN", "MAX", "AMAX", "AVG", "NORM1", "NORM2", "MUL_NO_ZEROS"]
_DataTypes = Annotated[tuple[DataType, ...], Strict(False)]
_RawBits = Annotated[tuple[Annotated[str, Field(pattern="^[0-9A-Fa-f]+$")], ...], Strict(False)]
_MOST_STREAMS = 8
GROUP_OFFSET = Port("Group_offset", "The first row of each group.", role=Role.GROUP_OFFSETS, types={"INT32"})


class Reduction(Computing):
    """Y folds X over each axis on which Y has extent 1.

    With Group_offset, X is [1, rows, columns], and Y[g] folds the rows of group g.
    """

    tag = "REDUCTION"
    inputs = Ports(X, optional=(GROUP_OFFSET,))
    outputs = Ports(Y)
    traits = (AttributesSet("mode"), Rank(X, GROUP_OFFSET, Y))
    needs_compute_type = converts_operands = True

    mode: ReductionMode | None = attribute("How to fold. AMAX is the largest magnitude.")
    is_deterministic: bool = attribute("Whether the order of the additions is fixed.", False)

    def relations(self, node: Node) -> Iterator[Relation]:
        yield Folded(node[X], Y)
        if GROUP_OFFSET in node:
            yield from group_relations(node[GROUP_OFFSET], node[Y])

    def spanned_axes(self, node: Node) -> Mapping[str, Dims]:
        return {} if GROUP_OFFSET in node else {X: tuple(axis for axis, n in enumerate(node[Y].dim) if n == 1)}

    def groups(self, node: Node) -> tuple[int, int]:
        return node[Y].dim[0], node[X].dim[1]

    def terms(self, node: Node) -> int:
        return element_count(node[X]) // element_count(node[Y]) if self.mode == "ADD" else 0

    def flops(self, node: Node) -> int:
        return element_count(node[X])

    def check(self, node: Node) -> Findings:
        source, result = node["X"].dim, node["Y"].dim
        if not result:
            yield report(shapes.REDUCES_NOTHING, node, "Y", f"{operand(node, 'Y')} has no dim, so nothing is reduced")
            return
        if GROUP_OFFSET in node:
            entries = node["Group_offset"].dim[0]
            if result[0] not in (entries, entries - 1):
                message = f"{shaped(node, 'Y')}, but axis 0 counts the groups, and {shaped(node, 'Group_offset')}"
                yield report(shapes.OUTPUT_SHAPE, node, "Y", message)
            source = (result[0], *source[1:])
        if not broadcasts_to(result, source):
            help = "Give Y the extent of X on the axes to keep, and 1 on the axes to reduce."
            yield report(shapes.OUTPUT_SHAPE, node, "Y", f"{shaped(node, 'Y')}, but {shaped(node, 'X')}", help)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        return {"Y": Inferred(node["Y"].dim or node["X"].dim, channels_last)}


class CustomReduction(Op):
    """Folds equally shaped streams with a callback, which the document does not hold."""

    tag = "CUSTOM_REDUCTION"
    inputs = Ports(numbered=Port("inputs", "The streams to fold."))
    outputs = Ports(numbered=Port("outputs", "The result of each stream."))

    reducer_semantic_key: str = attribute("A free label for the callback.")
    reduction_dims: Ints = attribute("The axes to fold, ascending.")
    compute_data_types: _DataTypes = attribute("The type to compute each stream in; may be empty.", ())
    identity_types: _DataTypes = attribute("The type of each stream's identity value.")
    identity_raw: _RawBits = attribute("The bits of each stream's identity value, in hex.")

    def check_ports(self, node: Node) -> Findings:
        streams = len(node.inputs)
        if streams > _MOST_STREAMS:
            yield report(shapes.ATTRIBUTE_VALUE, node, "inputs", f"{streams} streams are more than {_MOST_STREAMS}")
        counts = {
            "outputs": len(node.outputs),
            "identity_types": len(self.identity_types),
            "identity_raw": len(self.identity_raw),
            "compute_data_types": len(self.compute_data_types) or streams,
        }
        for key, count in counts.items():
            if count != streams:
                yield report(shapes.ATTRIBUTE_VALUE, node, key, f"{key} has {count} entries for {streams} inputs")

    def check(self, node: Node) -> Findings:
        yield from SameShape(*(X.but(name=port) for port in node.inputs)).check(node)
        rank, axes = len(node["0"].dim), list(self.reduction_dims)
        if not axes or axes != [axis for axis in range(rank) if axis in axes]:
            message = f"reduction_dims is {axes}, but must be ascending axes from 0 to {rank - 1}"
            yield report(shapes.ATTRIBUTE_VALUE, node, "reduction_dims", message)
        for data_type, raw in zip(self.identity_types, self.identity_raw, strict=True):
            if len(raw) * 4 != BITS[data_type]:
                message = f"an identity of type {data_type} has {BITS[data_type]} bits, not {len(raw) * 4}"
                yield report(shapes.ATTRIBUTE_VALUE, node, "identity_raw", message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        dim = tuple(1 if axis in self.reduction_dims else extent for axis, extent in enumerate(node["0"].dim))
        streams = enumerate(numbered(node.inputs))
        return {str(index): Inferred(dim, channels_last, stream.data_type) for index, stream in streams}

    def check_outputs(self, node: Node) -> Findings:
        yield report(shapes.NOT_CHECKABLE, node, "reducer_semantic_key", "the document does not hold the callback")
