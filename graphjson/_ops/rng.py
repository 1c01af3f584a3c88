"""Random numbers."""

from typing import Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.op import Findings, Int, Ints, Node, Number, Op, Ports, attribute, fault, require
from graphjson._ops.layout import ShapedByAttributes
from graphjson._ops.traits import AttributesSet, Scalars, Typed


class Rng(Op):
    """Y is drawn from cuDNN's own random stream."""

    tag = "RNG"
    inputs = Ports(optional="Seed Offset")
    outputs = Ports("Y")
    traits = (
        AttributesSet("distribution"),
        Scalars("Seed Offset"),
        Typed("Seed Offset", INDEX_TYPES),
        ShapedByAttributes(),
    )

    distribution: Literal["BERNOULLI", "UNIFORM", "NORMAL"] | None = attribute("What to draw from.")
    dim: Ints = attribute("Y's extents, where Y declares none.", ())
    stride: Ints = attribute("Y's strides, where Y declares none.", ())
    seed: Int | None = attribute("A fixed seed, in place of the Seed and Offset ports.", None)
    bernoulli_probability: Number | None = attribute("BERNOULLI: the probability of a 1.", None)

    def check_ports(self, node: Node) -> Findings:
        if self.seed is None:
            yield from require(node, "Seed Offset", "a null seed")
        probability = self.bernoulli_probability
        if self.distribution == "BERNOULLI" and (probability is None or not 0 <= probability <= 1):
            yield fault(shapes.ATTRIBUTE_VALUE, node, "bernoulli_probability", "the probability must be from 0 to 1")
