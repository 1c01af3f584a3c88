"""Turns the scores of an output's rows into its verdict."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import isnan, sqrt
from typing import Literal

import numpy as np

from graphjson._arrays.loops import blocks
from graphjson._arrays.rounding import Array, epsilon, limits, smallest, widen
from graphjson._compare.criterion import SEGMENT, UNVERIFIED
from graphjson._compare.output import Output, count
from graphjson._compare.patterns import axis_names, describe_region, shown_number
from graphjson._compare.power import underflow
from graphjson._compare.regions import Box, across_sequences, boxes_of
from graphjson._ir import Tensor
from graphjson._reference.kernels import amax
from graphjson._reference.rows import Mask, is_empty

#: Rounding has no direction, so a factor of this size across a whole output is an error even in FP8.
_LARGEST_BIAS = 0.03
_MOST_DESCRIBED = 8


#: From the gravest to the only one that is a pass.
Status = Literal["mismatch", "inconclusive", "not compared", "matches"]


@dataclass(frozen=True)
class Comparison:
    """The verdict on one output.

    Attributes:
        name: The output's name where that is unique, and otherwise its decimal uid.
        tensor: The output, with its shape and type filled in.
        regions: Boxes that hold every wrong element. Each has a (start, stop) for each logical axis.
        descriptions: The first few regions in words, with the pattern of each.
        error: The largest error of a row, as a share of its norm, with nothing taken off for rounding. It is that of
            a wrong row if there is one, and otherwise rows that are tiny beside their neighbours are left out. It is
            NaN under dropout with no mask, where no row has one right value.
        tolerance: The share of its norm that a row may be off by, beyond its bound. It is 0 for integers.
        details: The worst element, the rows that a sample covered, and anything else that a reader should know.
        skipped: The reason why the output was not compared, if it was not.
        inconclusive: The reason why finding no wrong row proves too little, if it does.
        hint: The usual confusion under which a wrong output would have matched, if there is one.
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
    inconclusive: str | None = None
    hint: str | None = None
    _output: Output | None = field(default=None, repr=False, compare=False)

    @property
    def status(self) -> Status:
        """One of "matches", "mismatch", "inconclusive" and "not compared"."""
        if self.regions:
            return "mismatch"
        return "not compared" if self.skipped else "inconclusive" if self.inconclusive else "matches"

    @property
    def matches(self) -> bool:
        """Whether the output was judged and is right. Only a `status` of "mismatch" says that it is wrong."""
        return self.status == "matches"

    @property
    def reason(self) -> str | None:
        """Why the output is inconclusive or was not compared."""
        return self.skipped or self.inconclusive

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        if self.skipped:
            return self.skipped
        limit = f"{self.tolerance:.1e}".replace(".0e", "e")
        figures = [f"error {self.error:.1e}, tolerance {limit}"] if self._output and not isnan(self.error) else []
        summary = "; ".join([*filter(None, [self.inconclusive]), *figures, *self.details])
        more = len(self.regions) - len(self.descriptions) if len(self.descriptions) == _MOST_DESCRIBED else 0
        rest = [f"and {more} more regions" if more else None, self.hint]
        return "\n  ".join([summary, *self.descriptions, *filter(None, rest)])

    def _map(self) -> tuple[Array, str, str]:
        """Returns each row's error over its limit as a matrix, and the names of its two axes."""
        assert self._output is not None
        names, pieces = axis_names(self._output), [scores.ratio for scores in self._output.scores]
        if pieces[0].ndim == 1:
            return pieces[0][None], "", f"segment of {SEGMENT} elements"
        ratios = np.full((len(pieces), *pieces[0].shape[:-2], max(1, *(p.shape[-2] for p in pieces))), np.nan, "f")
        for place, piece in zip(ratios, pieces, strict=True):
            place[..., : piece.shape[-2]] = np.fmax.reduce(piece, -1)
        down = [(name, n) for name, n in zip(names[: pieces[0].ndim - 2], self._output.dim, strict=False) if n > 1]
        label = " + ".join(f"{name} × {n}" for (name, _), (_, n) in zip(down[-2:-1], down[-1:], strict=False))
        label = " + ".join(filter(None, [label, *(name for name, _ in down[-1:])]))
        return ratios.reshape(-1, ratios.shape[-1]), label, names[pieces[0].ndim - 2]


def _common_factor(output: Output) -> float | None:
    """Returns the factor that the matching rows share, if it is too large and too regular to come from rounding."""
    bias = np.concatenate([s.bias[np.isfinite(s.bias) & (s.ratio <= 1) & s.matters()] for s in output.scores])
    if len(bias) < max(8, sum(np.count_nonzero(scores.ratio > 1) for scores in output.scores)):
        return None
    mean = float(bias.mean(dtype=float))
    return 1 + mean if abs(mean) > max(_LARGEST_BIAS, 6 * float(bias.std()) / sqrt(len(bias))) else None


def verdict(
    name: str, output: Output, sample: Mask | None, doubt: str | None = None, remarks: Iterable[str] = ()
) -> Comparison:
    """`doubt` is the reason why the output is inconclusive unless a row is wrong."""
    details, rows = [*remarks], sum(scores.ratio[..., 0].size for scores in output.scores)
    if sample is not None and is_empty(sample) and rows and not count(output.compared()):
        return Comparison(name, output.tensor, skipped="it depends on every row, so a sample checks it only for NaN")
    if not count(output.failing()) and not any(scores.has_finite for scores in output.scores):
        is_void = not any(s.got.size and (s.defined is None or s.defined.any()) for s in output.scores)
        reason = "none of its elements is in use" if is_void else "every element is NaN or infinite on both sides"
        return Comparison(name, output.tensor, skipped=reason)
    if not doubt and (factor := _common_factor(output)):
        details.append(f"{factor:.3g} times the expected values on average")
        for scores in output.scores:
            scores.columns[scores.ratio <= 1] = (0, SEGMENT - 1)
            np.maximum(scores.ratio, abs(factor - 1) / _LARGEST_BIAS, out=scores.ratio)
    if failing := count(output.failing()):
        details.append(f"{failing:,} of {count(output.compared()):,} compared rows are wrong")
    error, place = _worst(output)
    if not failing and not doubt and error > output.limit.share:
        details.append(underflow(output) or "rounding explains what is above the tolerance")
    details += place
    if nans := sum(scores.nan_in_both for scores in output.scores):
        details.append(f"{nans} NaN in both")
    if sample is not None:
        details.append(output.coverage(sample))
    boxes = [boxes_of(scores) for scores in output.scores]
    padding = ((0, 1),) * (len(output.dim) - output.rank)
    regions = across_sequences(boxes, output.lengths) if output.lengths else [box + padding for box in boxes[0]]
    return Comparison(
        name,
        output.tensor,
        tuple(own for box in regions for own in output.own_boxes(box)),
        tuple(describe_region(output, box) for box in regions[:_MOST_DESCRIBED]),
        error,
        output.limit.share,
        tuple(details),
        inconclusive=None if regions else doubt,
        _output=output,
    )


def wrong_amaxes(outputs: list[Output], found: Mapping[Tensor, Comparison]) -> Iterator[Comparison]:
    """Yields a new verdict for each amax that matched the reference's, but that its tensor does not bear out.

    The bound on the reference's amax of attention is too wide to go by alone.
    """
    by_tensor = {output.tensor: output for output in outputs}
    for tensor, output in by_tensor.items():
        if not (output.root and output.root[0].op.is_attention and output.is_direct):
            continue
        node, port = output.root
        held, scale = node.outputs.get(f"Amax_{port}"), node.inputs.get(f"Scale_{port}")
        if held is None or held not in by_tensor or not found[held].matches:
            continue
        if not found[tensor].matches or (scale and not output.known.get(scale, 0)):
            if found[held].error > epsilon("BFLOAT16"):
                yield replace(
                    found[held], inconclusive=f"only a matching {found[tensor].name} can bear it out", details=()
                )
            continue
        factor, data_type = abs(float(output.known[scale].item())) if scale else 1, output.limit.data_type
        largest = max(amax(widen(each.got[index])) for each in output.scores for index in blocks(each.got.shape))
        claimed = float(by_tensor[held].got.item())
        slack = (epsilon(data_type) / 2 + epsilon("BFLOAT16")) * largest + smallest(data_type)
        if abs(min(claimed * factor, limits(data_type)[1]) - largest) > slack:
            words = f"{claimed:.6g}, but the largest magnitude in {found[tensor].name} is {largest / factor:.6g}"
            yield replace(found[held], regions=(((0, 1),) * len(held.dim),), descriptions=(words,), details=())


def _worst(output: Output) -> tuple[float, list[str]]:
    """Returns the largest error, and words for the worst element of its segment."""
    is_wrong = bool(count(output.failing()))
    chosen = [scores.ratio > 1 if is_wrong else scores.matters() for scores in output.scores]
    if any((scores.ratio == UNVERIFIED).any() for scores in output.scores):
        return np.inf, []
    # A wrong row that is tiny may be off by many times its norm, and would say little about the others.
    large = [rows & (s.matters() | np.isinf(s.ratio)) for rows, s in zip(chosen, output.scores, strict=True)]
    errors = [
        np.where(rows, s.error, 0) for rows, s in zip(large if count(large) else chosen, output.scores, strict=True)
    ]
    peaks = [float(each.max(initial=0)) for each in errors]
    if not (worst := max(peaks)):
        return worst, []
    scores = output.scores[sequence := peaks.index(worst)]
    *row, segment = map(int, np.unravel_index(errors[sequence].argmax(), scores.ratio.shape))
    columns = scores.columns[*row, segment] if is_wrong else (0, SEGMENT - 1)
    first, last = (segment * SEGMENT + int(n) for n in columns)
    got, expected = (widen(side[tuple(row)][first : last + 1]) for side in (scores.got, scores.expected))
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(np.abs(np.subtract(got, expected, dtype=float)), nan=np.inf)
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    differs &= True if scores.defined is None else scores.defined[tuple(row)][first : last + 1]
    column = int(np.where(differs, distance, -1).argmax())
    index = [*row, first + column, *[0] * (len(output.dim) - output.rank)]
    index[0] += sequence
    index = [start for start, _ in output.own_boxes(tuple((n, n + 1) for n in index))[0]]
    return worst, [f"worst at {index}: {shown_number(got[column])} against {shown_number(expected[column])}"]
