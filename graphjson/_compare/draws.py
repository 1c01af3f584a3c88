"""The outputs that a random stream decides, and the checks on those that hold the random numbers themselves.

A mask must keep a share of 1 - p of the visible scores in each head. An RNG node's draws must have the right share of
ones, or the right quartiles.
"""

from collections.abc import Collection, Iterator
from math import ceil, floor, log
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from graphjson._arrays.rounding import Array, Arrays, all_finite, epsilon, is_floating, widen
from graphjson._compare.regions import Box
from graphjson._compare.verdict import Comparison
from graphjson._ir import Graph, Node, Role, Tensor, connected, type_of
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.ports import DSINK, MAX, RNG_DUMP, STATS, SUM_EXP
from graphjson._ops.rng import Rng
from graphjson._reference.calls import operands
from graphjson._reference.executor import evaluate
from graphjson._reference.tiles import Problem

#: The chance that a statistical test fails a right output is below this.
FALSE_ALARM = 1e-6
#: The mask that an H100 was recorded to draw repeats each draw in four neighbouring rows of a head. Janson's theorem
#: allows for that by dividing the exponent of a bound by this.
SHARED = 4
#: The softmax's statistics are taken before dropout, and the sink's gradient takes the mask only through the given O.
_MASKLESS = (STATS, MAX, SUM_EXP, DSINK)


def random_numbers(node: Node) -> Tensor | None:
    """Returns the output that holds a node's random numbers, if it has one."""
    return next((tensor for _, tensor in connected(node, Role.RANDOM)), None)


def random_tensors(graph: Graph, reused: Collection[Tensor] = ()) -> set[Tensor]:
    """Returns the tensors that depend on a random stream which the `reused` numbers do not replace."""
    random: set[Tensor] = set()
    for node in graph.nodes:
        if not random.isdisjoint(node.inputs.values()):
            random.update(node.outputs.values())
        elif node.op.draws_random_numbers() and random_numbers(node) not in reused:
            random.update(tensor for port, tensor in node.outputs.items() if port not in _MASKLESS)
    return random


def without_dropout(node: Node) -> Node:
    outputs = {port: tensor for port, tensor in node.outputs.items() if port != RNG_DUMP}
    return Node(node.op.model_copy(update={"dropout_probability": None}), node.inputs, outputs, node.name)


def sixteenths(declared: float, measured: float) -> str | None:
    """Names the rounding of the dropout probability, if that explains the measured one."""
    for rounded in {floor(16 * declared), ceil(16 * declared)} - {16 * declared}:
        if abs(measured - rounded / 16) < min(abs(measured - declared), 1 / 80):
            return (
                f"a dropout probability of {rounded}/16 would fit: some of cuDNN's kernels round {declared:.3g} to "
                "sixteenths"
            )
    return None


class _Count(NamedTuple):
    """How many of the draws in a box came out one way, and the chance of that."""

    box: Box
    place: str
    hits: int
    draws: int
    chance: float
    is_finite: bool = True

    def is_unlikely(self, tests: int, slack: float) -> bool:
        """Applies Chernoff's bound. `slack` is how far the numbers' rounding may move the chance."""
        share = self.hits / max(self.draws, 1)
        chance = min(max(share, self.chance - slack), self.chance + slack)
        pairs = (share, chance), (1 - share, 1 - chance)
        divergence = sum(seen * log(seen / max(due, 1e-300)) for seen, due in pairs if seen)
        return self.draws / SHARED * divergence > log(2 * tests / FALSE_ALARM)


def judge_draws(graph: Graph, node: Node, inputs: Arrays, name: str, got: Array) -> Comparison:
    """Checks that a dropout mask, or the output of an RNG node, is finite and has the right shares."""
    tensor, slack = random_numbers(node), 0.0
    assert tensor is not None
    if isinstance(node.op, Rng):
        counts, what = list(_of_rng(node.op, got)), "lie below a quartile"
        if node.op.distribution == "BERNOULLI":
            what = "are not 0"
        else:
            slack = epsilon(type_of(tensor)) if is_floating(type_of(tensor)) else 1
    else:
        counts, what = list(_of_mask(graph, node, inputs, got)), "are kept"
    whole = counts[-1]
    wrong = [each for each in counts if not each.is_finite or each.is_unlikely(len(counts), slack)]
    if not whole.draws:
        return Comparison(name, tensor, skipped="none of its elements is in use")

    def words(each: _Count) -> str:
        share = f"{each.hits / each.draws:.1%} of {each.draws:,} draws {what}, where {each.chance:.1%} are expected"
        return share if each.is_finite else "holds NaN or infinity"

    if not wrong:
        is_blind = whole.chance > 0 and not whole._replace(hits=0).is_unlikely(len(counts), slack)
        doubt = "it has too few draws to tell them from zeros" if is_blind else None
        return Comparison(name, tensor, details=(words(whole),), inconclusive=doubt)
    wrong = wrong[-1:] if len(wrong) == 1 or 2 * len(wrong) > len(counts) else [c for c in wrong if c is not whole]
    hint = sixteenths(1 - whole.chance, 1 - whole.hits / whole.draws) if node.op.is_attention else None
    descriptions = tuple(f"{each.place}: {words(each)}" for each in wrong[:8])
    regions = tuple(each.box for each in wrong)
    return Comparison(name, tensor, regions, descriptions, np.inf, details=("the draws are wrong",), hint=hint)


def _of_rng(op: Rng, got: Array) -> Iterator[_Count]:
    box, values, is_finite = tuple((0, extent) for extent in got.shape), widen(got), all_finite(got)
    if op.distribution == "BERNOULLI":
        ones = int(np.count_nonzero(values))
        yield _Count(box, "all of it", ones, got.size, op.bernoulli_probability or 0, is_finite)
        return
    for chance in (0.25, 0.75, 0.5):
        quartile = NormalDist().inv_cdf(chance) if op.distribution == "NORMAL" else chance
        yield _Count(box, "all of it", int(np.count_nonzero(values < quartile)), got.size, chance, is_finite)


def _of_mask(graph: Graph, node: Node, inputs: Arrays, got: Array) -> Iterator[_Count]:
    """Counts each head, and then all of them. A kernel need not draw for a score that is masked."""
    plain, totals = without_dropout(node), np.zeros(3, int)
    known = inputs | evaluate(graph, inputs, node.inputs.values())
    problem = Problem(attention_of(plain), plain, operands(plain, known))
    box, chance = tuple((0, extent) for extent in got.shape), 1 - (attention_of(node).dropout_probability or 0)

    def counted(box: Box, place: str, numbers: Array) -> _Count:
        return _Count(box, place, int(numbers[0]), int(numbers[1]), chance, not numbers[2])

    for sequence, head in np.ndindex(got.shape[:2]):
        numbers = np.zeros(3, int)
        for tile in problem.tiles(sequence, head):
            with np.errstate(all="ignore"):
                drawn = widen(got[sequence, head, tile.rows, tile.keys])[problem.scores(tile) > -np.inf]
            numbers += np.count_nonzero(drawn > 0), drawn.size, not all_finite(drawn)
        totals += numbers
        own = (sequence, sequence + 1), (head, head + 1), *box[2:]
        yield counted(own, f"sequence {sequence}, head {head}", numbers)
    yield counted(box, "all heads", totals)
