"""Declares each node kind once. The JSON models, the schema and the builder derive from these declarations."""

from graphjson._ir import Node, Op, Ports
from graphjson._ops import (
    attention,
    batchnorm,
    block_scale,
    convolution,
    layout,
    matmul,
    norm,
    pointwise,
    reduction,
    rng,
    rope,
)
from graphjson._ops.attention import score_mod

_FAMILIES = (
    pointwise, reduction, matmul, convolution, layout, rng, rope, block_scale, norm, batchnorm, attention, score_mod,
)  # fmt: skip


#: Every node kind, by its tag.
KINDS: dict[str, type[Op]] = {
    value.tag: value
    for family in _FAMILIES
    for value in vars(family).values()
    if isinstance(value, type) and "tag" in vars(value) and issubclass(value, Op)
}


class Opaque(Op):
    """A node from a newer frontend whose tag or mode graphjson does not know. The node keeps its attributes."""

    inputs = outputs = Ports()
    is_known = False

    written_tag: str

    @property
    def tag(self) -> str:  # type: ignore[override]
        return self.written_tag

    def effective_attributes(self) -> dict[str, object]:
        return {}

    def why_not_resized(self, old: Node, node: Node) -> str:
        return "graphjson does not know the node, so its tensors cannot be resized"


for _kind in (*KINDS.values(), Opaque):
    _kind.__module__ = "graphjson.ops"  # pickles must not name private modules
