"""Random numbers."""

from typing import Literal

from graphjson._diagnostics.rules import shapes
from graphjson._ir import Findings, Node, Op, Port, Ports, Role, report
from graphjson._ir.attributes import Int, Ints, Number, attribute
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.node import require
from graphjson._ops.common import Y
from graphjson._ops.layout import ShapedByAttributes
from graphjson._ops.traits import AttributesSet

SEED = Port("Seed", "The seed of the random stream.", role=Role.COUNT, types=INDEX_TYPES, scalar=True)
OFFSET = SEED.but(name="Offset", doc="The position in the random stream.")


class Rng(Op):
    """Y is drawn from cuDNN's own random stream."""

    tag = "RNG"
    inputs = Ports(optional=(SEED, OFFSET))
    outputs = Ports(Y.but(role=Role.RANDOM))
    traits = (AttributesSet("distribution"), ShapedByAttributes())

    distribution: Literal["BERNOULLI", "UNIFORM", "NORMAL"] | None = attribute("What to draw from.")
    dim: Ints = attribute("Y's extents, where Y declares none.", ())
    stride: Ints = attribute("Y's strides, where Y declares none.", ())
    seed: Int | None = attribute("A fixed seed, in place of the Seed and Offset ports.", None)
    bernoulli_probability: Number | None = attribute("BERNOULLI: the probability of a 1.", None)

    def effective_attributes(self) -> dict[str, object]:
        attributes = dict(vars(self))
        del attributes["dim"], attributes["stride"]  # they only fill in Y
        if self.bernoulli_probability is not None:
            attributes["bernoulli_probability"] = float(self.bernoulli_probability)  # JSON may write 1.0 as 1
        return attributes

    def draws_random_numbers(self) -> bool:
        return True

    def check_ports(self, node: Node) -> Findings:
        if self.seed is None:
            yield from require(node, (SEED, OFFSET), "a null seed")
        probability = self.bernoulli_probability
        if self.distribution == "BERNOULLI" and (probability is None or not 0 <= probability <= 1):
            yield report(shapes.ATTRIBUTE_VALUE, node, "bernoulli_probability", "the probability must be from 0 to 1")
