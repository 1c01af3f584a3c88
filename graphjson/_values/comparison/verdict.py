"""Turns the scores of an output's rows into its verdict."""

from dataclasses import dataclass, field
from math import sqrt

import numpy as np

from graphjson._interpreter.rows import Mask, is_empty
from graphjson._ir import Tensor
from graphjson._runtime.rounding import Array, widen
from graphjson._values.comparison.criterion import SEGMENT, UNVERIFIED
from graphjson._values.comparison.output import Output, count
from graphjson._values.comparison.patterns import axis_names, describe, shown
from graphjson._values.comparison.regions import Box, across_sequences, boxes_of

#: Rounding has no direction, so a factor of this size across a whole output is an error even in FP8.
_LARGEST_BIAS = 0.03
_MOST_DESCRIBED = 8


@dataclass(frozen=True)
class Comparison:
    """The verdict on one output.

    Attributes:
        name: The output's name where that is unique, and otherwise its decimal uid.
        tensor: The output, with its shape and type filled in.
        regions: Boxes that hold every wrong element. Each has a (start, stop) for each logical axis.
        descriptions: The first few regions in words, with the pattern of each.
        error: The worst row's error, scaled so that a row fails when it is above `tolerance`.
        tolerance: The share of its norm that a row may be off by. It is 0 for integers.
        details: The worst element, the rows that a sample covered, and anything else that a reader should know.
        skipped: The reason why the output was not compared, if it was not.
    """

    __module__ = "graphjson"

    name: str
    tensor: Tensor
    regions: tuple[Box, ...] = ()
    descriptions: tuple[str, ...] = ()
    error: float = 0.0
    tolerance: float = 0.0
    details: tuple[str, ...] = ()
    skipped: str | None = None
    _output: Output | None = field(default=None, repr=False, compare=False)

    @property
    def matches(self) -> bool:
        """Whether no row was found wrong."""
        return not self.regions

    def __str__(self) -> str:
        if self.skipped:
            return f"not compared: {self.skipped}"
        summary = "; ".join([f"error {self.error:.1e}, tolerance {self.tolerance:.0e}", *self.details])
        more = len(self.regions) - len(self.descriptions)
        return "\n  ".join([summary, *self.descriptions, *([f"and {more} more regions"] if more else [])])

    def _map(self) -> tuple[Array, str, str]:
        """Returns each row's error over its limit as a matrix, and the names of its two axes."""
        assert self._output is not None
        names, pieces = axis_names(self._output), [scores.ratio for scores in self._output.scores]
        if pieces[0].ndim == 1:
            return pieces[0][None], "", f"segment of {SEGMENT} elements"
        ratios = np.full((len(pieces), *pieces[0].shape[:-2], max(1, *(p.shape[-2] for p in pieces))), np.nan, "f")
        for place, piece in zip(ratios, pieces, strict=True):
            place[..., : piece.shape[-2]] = np.fmax.reduce(piece, -1)
        down = [
            (name, n) for name, n in zip(names[: pieces[0].ndim - 2], self._output.tensor.dim, strict=False) if n > 1
        ]
        label = " + ".join(f"{name} × {n}" for (name, _), (_, n) in zip(down[-2:-1], down[-1:], strict=False))
        label = " + ".join(filter(None, [label, *(name for name, _ in down[-1:])]))
        return ratios.reshape(-1, ratios.shape[-1]), label, names[pieces[0].ndim - 2]


def _common_factor(output: Output) -> float | None:
    """Returns the factor that the matching rows share, if it is too large and too regular to come from rounding."""
    bias = np.concatenate([scores.bias[np.isfinite(scores.bias)] for scores in output.scores])
    if len(bias) < 8 or 2 * len(bias) < sum(np.count_nonzero(scores.ratio > 0) for scores in output.scores):
        return None
    mean = float(bias.mean(dtype=float))
    return 1 + mean if abs(mean) > max(_LARGEST_BIAS, 6 * float(bias.std()) / sqrt(len(bias))) else None


def verdict(name: str, output: Output, sample: Mask | None) -> Comparison:
    details, rows = [], sum(scores.ratio[..., 0].size for scores in output.scores)
    if sample is not None and is_empty(sample) and rows and not count(output.compared()):
        return Comparison(
            name, output.tensor, skipped="it depends on every row, and so a sample checks it only for NaN"
        )
    if factor := _common_factor(output):
        details.append(f"{factor:.3g} times the expected values on average")
        for scores in output.scores:
            scores.columns[scores.ratio <= 1] = (0, SEGMENT - 1)
            np.maximum(scores.ratio, abs(factor - 1) / _LARGEST_BIAS, out=scores.ratio)
    if failing := count(output.failing()):
        details.append(f"{failing:,} of {count(output.compared()):,} compared rows are wrong")
    worst, place = _worst(output)
    details += place
    if nans := sum(scores.nan_in_both for scores in output.scores):
        details.append(f"{nans} NaN in both")
    if sample is not None:
        details.append(output.coverage(sample))
    boxes = [boxes_of(scores) for scores in output.scores]
    padding = ((0, 1),) * (len(output.tensor.dim) - output.rank)
    regions = across_sequences(boxes, output.lengths) if output.lengths else [box + padding for box in boxes[0]]
    descriptions = tuple(describe(output, box) for box in regions[:_MOST_DESCRIBED])
    error = worst * output.limit.tolerance if worst < UNVERIFIED else np.inf
    return Comparison(
        name, output.tensor, tuple(regions), descriptions, error, output.limit.tolerance, tuple(details), None, output
    )


def _worst(output: Output) -> tuple[float, list[str]]:
    """Returns the largest ratio, and words for the worst element of its segment."""
    peaks = [float(np.fmax.reduce(scores.ratio, None, initial=0)) for scores in output.scores]
    if not (worst := max(peaks)) or worst == UNVERIFIED:
        return worst, []
    scores = output.scores[sequence := peaks.index(worst)]
    *row, segment = map(int, np.unravel_index(np.nanargmax(scores.ratio), scores.ratio.shape))
    first, last = (
        segment * SEGMENT + int(n) for n in (scores.columns[*row, segment] if worst > 1 else (0, SEGMENT - 1))
    )
    got, expected = (widen(side[tuple(row)][first : last + 1]) for side in (scores.got, scores.expected))
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(np.abs(np.subtract(got, expected, dtype=float)), nan=np.inf)
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    differs &= True if scores.defined is None else scores.defined[tuple(row)][first : last + 1]
    column = int(np.where(differs, distance, -1).argmax())
    index = [*row, first + column, *[0] * (len(output.tensor.dim) - output.rank)]
    index[0] += sequence
    return worst, [f"worst at {index}: {shown(got[column])} against {shown(expected[column])}"]
