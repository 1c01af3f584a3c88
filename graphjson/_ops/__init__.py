"""One declaration for each node kind. The wire models, the schema and the builder derive from them."""

from collections.abc import Iterator

from graphjson._ir.op import Op, Ports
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

_FAMILIES = (pointwise, reduction, matmul, convolution, layout, rng, rope, block_scale, norm, batchnorm, attention)


def _declared_kinds() -> Iterator[type[Op]]:
    for family in _FAMILIES:
        for value in vars(family).values():
            if isinstance(value, type) and issubclass(value, Op) and "tag" in vars(value):
                yield value


KINDS: dict[str, type[Op]] = {kind.tag: kind for kind in _declared_kinds()}


class Opaque(Op):
    """A node from a newer frontend whose tag or mode graphjson does not know. The node keeps its attributes."""

    inputs = outputs = Ports()

    written_tag: str

    @property
    def tag(self) -> str:  # type: ignore[override]
        return self.written_tag
