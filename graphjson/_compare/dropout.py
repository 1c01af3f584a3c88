"""Judges attention with dropout when the mask is unknown, by the mean and the scatter that its outputs must have.

Every test rests on Bennett's inequality, which holds for any number of terms of any size, so a row that attends to one
key needs no special care. The chance of a false mismatch is summed over these tests:

- Each row's distance from the mean finds wild values.
- The error along the mean, in groups of rows, finds zeroed or stale rows and a missing 1/(1-p).
- The scatter about the mean, in the same groups, finds a wrong rate, no dropout and stale rows.

Repeated draws can make the scatter of dK and dV from a quarter to four times the expected one, so a smaller error of
the rate shows only in O and dQ. A pass is inconclusive if a zeroed tile would pass in a tenth of the rows that matter,
if O or dV is too small to show a missing 1/(1-p), if the output would fail as a whole with independent draws, or if its
scatter fits a rate of k/16 and is five standard errors from the right one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log, nan

import numpy as np

from graphjson._arrays.rounding import Array, Arrays, epsilon, widen
from graphjson._compare.criterion import ANY_NUMBER, SEGMENT, UNVERIFIED, matters, segment_limits
from graphjson._compare.draws import FALSE_ALARM, SHARED, sixteenths, without_dropout
from graphjson._compare.output import Output, any_in_row, count
from graphjson._compare.power import MOST_BLIND, underflow
from graphjson._compare.verdict import Comparison, verdict
from graphjson._diagnostics import listing
from graphjson._inputs.random_inputs.consistency import make_consistent
from graphjson._ir import Graph, Node, type_of
from graphjson._ops.attention import Attention, attention_of, token_axis
from graphjson._ops.attention.ports import DBIAS, DV, KEYS, O, Q
from graphjson._reference.calls import operands
from graphjson._reference.dropout_noise import LINEAR_PORTS, Terms, calmest, terms
from graphjson._reference.executor import evaluate, evaluate_rows
from graphjson._reference.kernels import ROWS
from graphjson._reference.tiles import Problem

#: Rows are tested in groups of these many: alone, in tiles, by head, and all together.
_TILE, _HEAD, _ALL = 16, 2**62, 0
_LEVELS = (1, _TILE, 128, _HEAD, _ALL)
#: Four tails at each of those five levels, and the distance of a row, which counts twice.
_FAMILIES = 22
#: A row's squared distance counts for at most this many times its mean, so that the sum has bounded terms.
_CAP = 10
_UNSCALED = "a missing 1/(1-p)"
_TOO_FEW = "there are too few rows to tell a fault from the scatter of dropout; use more, or add RNG_DUMP"


def is_linear(output: Output, node: Node) -> bool:
    """Returns whether the output is one of the node's own, with rows that are linear in the mask."""
    if not (output.root and output.root[0] is node and output.is_direct and output.root[1] in LINEAR_PORTS):
        return False
    return output.root[1] != DBIAS or (output.dim[2:] == attention_of(node).sizes(node)[2:4] and output.rank == 4)


def judge_dropout(
    graph: Graph, node: Node, inputs: Arrays, outputs: dict[Output, str], got: Arrays, *, sample: bool
) -> Iterator[Comparison]:
    """Yields a verdict for each of the node's linear outputs, which come with their names."""
    if not outputs:
        return
    plain = without_dropout(node)
    assert isinstance(node.op, Attention) and node.op.dropout_probability and isinstance(plain.op, Attention)
    calm = Graph([plain if each is node else each for each in graph.nodes], graph.context)
    known = next(iter(outputs)).known | evaluate(graph, inputs, node.inputs.values())
    wanted = {output.tensor: output.sample() if sample else None for output in outputs}
    # The given O holds the mask's noise. A test's direction must not, so it comes from an O with no dropout.
    maskless = dict(known)
    if node.op.is_backward:
        make_consistent(Graph([plain], graph.context), maskless, {node[O]})
    ideal = evaluate_rows(calm, maskless, wanted, with_bounds=True)
    means = evaluate_rows(calm, known, wanted).values if node.op.is_backward else ideal.values
    ideals, chosen = {}, {}
    for output in outputs:
        assert output.root
        output.attach(got[output.tensor], np.require(means[output.tensor], requirements="W"), None)
        output.measure(ideal.rows[output.tensor], ANY_NUMBER)  # finds NaN and infinity
        if output.root[1] != DBIAS or ideal.rows[output.tensor] is None:
            ideals[output.root[1]] = _sequences(output.pieces(ideal.values[output.tensor]))
            chosen[output.root[1]] = _sequences(output.compared())
        if count(rows := [any_in_row(scores.ratio == UNVERIFIED) for scores in output.scores]):
            mask = output.mask(rows)  # the sample left these out, and the reference may have NaN there too
            output.measure(mask, ANY_NUMBER, evaluate_rows(calm, known, {output.tensor: mask}).values[output.tensor])
    is_sampled = any(ideal.rows[output.tensor] is not None for output in outputs)
    problem = Problem(plain.op, plain, operands(plain, known) | ({ROWS: chosen} if is_sampled else {}))
    with np.errstate(all="ignore"):
        found = terms(problem, directions := calmest(problem, ideals))
    for output, name in outputs.items():
        assert output.root
        if (port := output.root[1]) not in found:
            yield verdict(name, output, ideal.rows[output.tensor])
            continue
        with np.errstate(all="ignore"):
            bounds = _sequences(output.pieces(ideal.bounds[output.tensor]))
            tests = _Tests(output, [ideals[port], directions[port], bounds], found[port], node.op.dropout_probability)
            doubt, details, hint = tests.run()
        result = verdict(name, output, ideal.rows[output.tensor], doubt, details)
        yield replace(result, error=nan, hint=hint if result.regions else None)


def _sequences(pieces: list[Array]) -> list[Array]:
    return [sequence for piece in pieces for sequence in piece]


def _surprise(excess: Array, variance: Array, largest: Array | float) -> Array:
    """Bennett's inequality: a sum of independent terms passes its mean by `excess` with a chance below exp(-this)."""
    share = largest * excess / variance
    exponent = variance / largest**2 * ((1 + share) * np.log1p(share) - share)
    return np.where((excess > 0) & (variance > 0), exponent, 0)


@dataclass
class _Residuals:
    """Each row's difference from its mean: its product with the row's direction, and its squared norm."""

    along: Array
    squared: Array


class _Tests:
    """Holds a few numbers for each row of an output, in the order of sequence, head and token."""

    def __init__(self, output: Output, arrays: list[list[Array]], terms: Terms, rate: float) -> None:
        """`arrays` has the sequences of the output with no dropout, of the directions, and of the bounds."""
        self.output, self.terms, self.rate = output, terms, rate
        sides = (_sequences([getattr(scores, side) for scores in output.scores]) for side in ("got", "expected"))
        heads = [head for sequence in zip(*sides, *arrays, strict=True) for head in zip(*sequence, strict=True)]
        self.token, along, squared, mean_along, mean_squared, self.size, rounding, self.matters = np.hstack(
            [self._of_head(*head) for head in heads]
        )
        self.got, self.zeros = _Residuals(along, squared), _Residuals(-mean_along, mean_squared)
        #: A draw is -1 or `odds`, and its variance is `odds` too.
        self.odds = rate / (1 - rate)
        self.scatter = self.odds * terms.squares
        assert output.root
        #: The factor that rounding may give every row alike, as it does to 1/(1-p) where P is near 1.
        self.bias = max(output.limit.tolerance, epsilon(type_of(output.root[0][Q])) / 2)
        #: How often one row may hold the same draw. A row of dK or dV takes its draws from neighbouring queries.
        self.repeats = SHARED if token_axis(output.root[1]) is KEYS else 1
        self.rounding = rounding + 3 * output.limit.tolerance * np.sqrt(self.scatter)
        ratios = np.concatenate([np.fmax.reduce(scores.ratio, -1).ravel() for scores in output.scores])
        self.is_open = (ratios <= 1) & np.isfinite(np.sum(terms, 0) + squared + self.rounding)
        self.is_sampled = bool(np.isnan(ratios).any())
        self.is_noisy = self.is_open & (self.scatter > self.rounding**2)
        #: Each row counts by how well it shows a factor.
        self.weight = np.nan_to_num(self.size / (self.odds * terms.squares_along + self.size * self.rounding**2))

    def _of_head(self, *arrays: Array) -> Array:
        got, mean, ideal, direction, bound = map(widen, arrays)
        slack, limits = segment_limits(ideal, bound, self.output.limit)
        rounding = np.linalg.norm(slack, axis=1) / (1 - self.rate) + np.linalg.norm(limits, axis=1)
        rounding += self.output.limit.tolerance * np.linalg.norm(mean - ideal, axis=1)
        products = [np.vecdot(each, other) for each in (got - mean, mean) for other in (direction, each)]
        size = np.vecdot(direction, direction)
        return np.stack(
            [np.arange(len(got)), *products, size, rounding, matters(np.linalg.norm(np.nan_to_num(ideal), axis=1))]
        )

    def run(self) -> tuple[str | None, list[str], str | None]:
        """Scores the rows. Returns why a pass is inconclusive, the details, and the likely cause of a failure."""
        if not self.is_open.any():
            return "every row holds NaN or infinity", [], None
        ratios, start = self._ratios(self.got), 0
        for scores in self.output.scores:
            own = ratios[start : (start := start + scores.ratio[..., 0].size)].reshape(*scores.ratio.shape[:-1], 1)
            scores.columns[scores.ratio <= 1] = (0, SEGMENT - 1)
            np.maximum(scores.ratio, own, out=scores.ratio)
            scores.bias[...], scores.error[...] = np.nan, 0
        factor, rate = self._fit()
        measured = f"{factor:.3f} times the mean" + f", with the scatter of a rate of {rate:.2g}" * (rate >= 0)
        details = [f"judged without the mask: {measured}"]
        if count(self.output.failing()):
            return None, details, self._hint(factor, rate) if (ratios > 1).sum() > self.is_open.sum() / 2 else None
        unseen = self._unseen()
        details += [f"{listing(unseen, 'or')} might not show"] if unseen else []
        return self._doubt(factor, rate, unseen), details, None

    def _is_odd(self, residuals: _Residuals) -> bool:
        """Returns whether the output as a whole would fail, were no draw ever repeated."""
        return bool(self._of_groups(residuals, np.zeros(1, int), self.is_open)[0] > _limit(1))

    def _leans_to_sixteenths(self, rate: float) -> bool:
        """Returns whether the scatter fits such a rate, and is five standard errors from the expected one."""
        shares = (self.got.squared / self.scatter)[self.is_noisy]
        if self.repeats > 1 or len(shares) < 128 or not sixteenths(self.rate, rate):
            return False
        return bool(abs(shares.mean() - 1) > 5 * shares.std() / np.sqrt(len(shares)) + 2 * self.bias)

    def _unseen(self) -> list[str]:
        """Returns the usual faults that this output has too few rows to show."""
        if not self.scatter.any():
            return []
        faults = {_UNSCALED: _Residuals(-self.rate * self.size, self.scatter)}
        if self.repeats == 1:
            nearest = min(round(16 * self.rate), 15) / 16
            for words, rate in (("a doubled rate", 2 * self.rate), ("a rate rounded to sixteenths", nearest)):
                if self.rate != rate < 1:
                    faults[words] = _Residuals(0 * self.size, rate / (1 - rate) * self.terms.squares)
        return [words for words, residuals in faults.items() if not self._is_odd(residuals)]

    def _doubt(self, factor: float, rate: float, unseen: list[str]) -> str | None:
        """Returns why a pass is inconclusive. It may rest on tests that take all draws to be independent."""
        counted, cause = self.is_open & (self.matters > 0), underflow(self.output) or _TOO_FEW

        # A sample has one or two rows of a tile, so it answers only for heads.
        group, levels = ("head", _LEVELS[:4]) if self.is_sampled else ("tile", _LEVELS[:3])

        def blind(shared: int) -> float:
            return float(np.sum(self._ratios(self.zeros, shared, levels)[counted] <= 1) / max(counted.sum(), 1))

        needs_independence = blind(SHARED) > MOST_BLIND
        is_odd = self._is_odd(self.got) or rate < self.rate / 20 or self._leans_to_sixteenths(rate)
        if is_odd or (needs_independence and (self._ratios(self.got, 1) > 1).any()):
            return f"{self._hint(factor, rate) or 'some rows are far from their mean'}, but {_TOO_FEW}"
        if needs_independence and (share := blind(1)) > MOST_BLIND:
            return f"a zeroed {group} would pass in {share:.0%} of the rows, since {cause}"
        is_zeroed = self.is_open & (self.got.squared == self.zeros.squared) & (self.got.squared > 0)
        if np.add.reduceat(is_zeroed, np.flatnonzero(self.token % _TILE == 0), dtype=int).max() == _TILE:
            return f"a tile of {_TILE} rows is zero, but {cause}"
        if _UNSCALED in unseen and self.rate >= 1 / 16 and self.output.root and self.output.root[1] in (O, DV):
            return _TOO_FEW
        return None

    def _ratios(self, residuals: _Residuals, shared: int = SHARED, levels: tuple[int, ...] = _LEVELS) -> Array:
        """Returns each row's surprise over the limit for it. A row that fails has no part in the larger groups."""
        distance, step = np.sqrt(residuals.squared) - self.rounding, max(1, self.odds)
        repeats = min(self.repeats, shared)
        ratios = _surprise(distance, self.scatter, step * self.terms.largest) / repeats / _limit(len(distance))
        ratios = np.where(self.is_open, np.where(distance > step * self.terms.norms, np.fmax(ratios, 2), ratios), 0)
        for tile in levels:
            starts = np.flatnonzero(self.token % tile == 0) if tile != _ALL else np.zeros(1, int)
            worst = self._of_groups(residuals, starts, self.is_open & (ratios <= 1)) / _limit(len(starts))
            worst /= repeats if tile == 1 else shared
            ratios = np.fmax(ratios, np.repeat(worst, np.diff(starts, append=len(ratios))))
        return np.minimum(ratios, 1e30)

    def _of_groups(self, residuals: _Residuals, starts: Array, rows: Array) -> Array:
        def total(values: Array, rows: Array = rows, fold: np.ufunc = np.add) -> Array:
            return np.asarray(fold.reduceat(np.where(rows, values, 0), starts))

        weight, terms, bias = self.weight, self.terms, self.bias
        rounding = np.sqrt(total(self.size * (weight * self.rounding) ** 2)) + bias * total(weight * self.size)
        shifted = _surprise(
            np.abs(total(weight * residuals.along)) - rounding,
            self.odds * total(weight**2 * terms.squares_along),
            max(1, self.odds) * total(weight * terms.largest_along, fold=np.maximum),
        )
        # The variance of a row's squared distance is largest when all of its terms are parallel.
        cumulant = self.rate + (1 - self.rate) * self.odds**4 - 3 * self.odds**2
        noisy, blur = rows & self.is_noisy, self.rounding**2 / self.scatter
        variance = total(cumulant * terms.fourths / self.scatter**2 + 2 + blur, noisy)
        shares = residuals.squared / self.scatter
        wide = _surprise(
            total(np.minimum(shares / self.repeats, _CAP) - 1 - blur - 2 * bias, noisy), variance, _CAP - 1
        )
        narrow = _surprise(total(1 - shares * self.repeats - blur - 2 * bias, noisy), variance, 1)
        return np.asarray(np.fmax.reduce([shifted, wide, narrow]))

    def _fit(self) -> tuple[float, float]:
        """Returns the factor on the mean and the rate that explain the rows best. The rate is NaN if none shows."""
        weight, rows = self.weight[self.is_open], self.is_noisy
        shift = np.nan_to_num(weight @ self.got.along[self.is_open] / (weight @ self.size[self.is_open]))
        squared = self.got.squared - 2 * shift * self.got.along + shift**2 * self.size
        odds = self.odds * np.sum(squared[rows] / self.scatter[rows]) / rows.sum() / (1 + shift) ** 2
        return 1 + float(shift), float(odds / (1 + odds))

    def _hint(self, factor: float, rate: float) -> str | None:
        if abs(factor - 1 + self.rate) < self.rate / 4:
            return f"it would match if the kept weights were not multiplied by 1/(1-p) = {1 / (1 - self.rate):.4g}"
        if abs(factor - 1) > 0.5 or not abs(rate - self.rate) > self.rate / 10:
            return underflow(self.output)
        if rate < self.rate / 20:
            return "it would match with no dropout"
        return sixteenths(self.rate, rate) or f"a dropout probability of {rate:.2g}, not {self.rate:.3g}, would fit"


def _limit(groups: int) -> float:
    return log(_FAMILIES * groups / FALSE_ALARM)
