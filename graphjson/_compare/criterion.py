"""The criterion: each row of an output, in segments of at most 128 elements, has a limit of its own.

docs/reference/criterion.md gives the formula. The work is done a block at a time, and leaves a few numbers for each
segment.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphjson._arrays.loops import Index, blocks, in_threads
from graphjson._arrays.rounding import Array, all_finite, epsilon, is_floating, is_whole, smallest, widen
from graphjson._ir import DataType
from graphjson._ir.dtypes import BITS

SEGMENT = 128
#: The ratio of a segment that holds NaN or infinity, and that the reference has not computed.
UNVERIFIED = np.float32(1e38)

#: A bound is about four standard deviations, and an output of 10^9 elements needs six.
BOUND_FACTOR = 1.5
#: A bound that excuses every finite value.
ANY_NUMBER = 1e300
#: The elements that are compared at once. It is a multiple of SEGMENT, so that no segment is cut.
_BLOCK = 2**16
#: A row matters unless its norm is below this share of the root mean square of the rows of its matrix.
_TINY = 0.1


@dataclass(frozen=True)
class Limit:
    """The error that an output's rows may have, apart from the reference's bounds."""

    data_type: DataType
    #: The error's share of the row's norm. Integers have 0.
    tolerance: float
    #: Whether the output is a logarithm, whose absolute error is the relative error of what it stands for.
    is_logarithm: bool = False

    @property
    def share(self) -> float:
        """The error that a row may have, in the unit of `Scores.error`."""
        return self.tolerance / 8 if self.is_logarithm else self.tolerance


class Scores:
    """Holds the verdict on each segment of a dense output, or of one sequence. The rows lie along the last axis."""

    def __init__(self, got: Array, expected: Array, defined: Array | None, limit: Limit) -> None:
        self.got, self.expected, self.limit = got, expected, limit
        self.defined = None if defined is None else np.broadcast_to(defined, got.shape)
        shape = (*got.shape[:-1], -(-got.shape[-1] // SEGMENT))
        #: Each segment's error over its limit, or NaN if it has not been compared.
        self.ratio = np.full(shape, np.nan, np.float32)
        #: The expected norm, and the whole error as a share of it. In a logarithm, each element counts as 1.
        self.size, self.error = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        #: The factor between the two, less 1, where the segment stands well above its type's rounding.
        self.bias = np.full(shape, np.nan, np.float32)
        #: Whether the limit and the bounds are so wide that zeros would pass.
        self.is_blind = np.zeros(shape, bool)
        #: The first and the last wrong element of each segment that fails.
        self.columns = np.zeros((*shape, 2), np.uint8)
        self.nan_in_both, self.has_finite = 0, False

    def measure(
        self, chosen: Array | None = None, bound: Array | float = 0.0, values: Array | None = None, spread: float = 0
    ) -> None:
        """Compares the chosen elements, or else all.

        Args:
            bound: The reference's error bound for each element.
            values: Expected values for the chosen rows, which replace those that the first pass left out.
            spread: Widens the limit by this share of the tolerance, where there are no bounds.
        """
        shape, is_first = self.got.shape, bool(np.isnan(self.ratio).all())
        chosen = None if chosen is None else np.broadcast_to(chosen, shape)

        def measure_block(index: Index) -> int:
            place = (*index[:-1], slice(index[-1].start // SEGMENT, -(-index[-1].stop // SEGMENT)))
            wanted = None if chosen is None else chosen[index]
            rows: Any = ... if wanted is None else wanted.any(-1) if wanted.strides[-1] else wanted[..., 0]
            if is_first and wanted is not None and not all_finite(self.got[index]):
                self._flag_non_finite(index, place, wanted)
            if wanted is not None and not np.any(rows):
                return 0
            if values is not None:
                self.expected[index][rows] = values[index][rows]
            got, expected = widen(self.got[index][rows]), widen(self.expected[index][rows])
            is_finite = None if self.has_finite else np.isfinite(expected)
            for mask in (self.defined, chosen):
                if mask is not None and not (counts := mask[index][rows]).all():
                    got, expected = np.where(counts, got, 0), np.where(counts, expected, 0)
                    is_finite = None if is_finite is None else is_finite & counts
            if is_finite is not None and is_finite.any():
                self.has_finite = True
            excused = bound if isinstance(bound, float) else widen(bound[index][rows])
            with np.errstate(all="ignore"):
                found = judge(got, expected, excused, self.limit, spread)
                self.size[place][rows], self.error[place][rows] = np.minimum(found.size, 1e38), found.error
                self.bias[place][rows], self.is_blind[place][rows] = found.bias, found.is_blind
            self.ratio[place][rows] = np.fmax(found.ratio, self.ratio[place][rows]) if is_first else found.ratio
            self.columns[place][rows] = found.columns
            return found.nans if is_first else 0

        # Larger blocks keep more threads busy, but should take little memory beside the output.
        size = _BLOCK * (min(4, 1 + self.got.size // 2**25) if chosen is None else 4)
        self.nan_in_both += sum(in_threads(measure_block, list(blocks(shape, size)), size, "comparing", "block"))

    def matters(self) -> Array:
        return matters(self.size)

    def _flag_non_finite(self, index: Index, place: Index, wanted: Array) -> None:
        special = ~np.isfinite(self.got[index]) & ~wanted & (True if self.defined is None else self.defined[index])
        flagged = np.logical_or.reduceat(special, range(0, special.shape[-1], SEGMENT), -1)
        self.ratio[place][flagged], self.columns[place][flagged] = UNVERIFIED, (0, SEGMENT - 1)


def matters(size: Array) -> Array:
    """Marks the segments that are not tiny beside the others of their matrix, as a row that cancels to nothing is."""
    axes = tuple(range(size.ndim))[-2:]
    squares = np.square(size, dtype=float)
    mean = squares.sum(axes, keepdims=True) / np.maximum(np.count_nonzero(size, axes, keepdims=True), 1)
    return np.asarray(squares > _TINY**2 * mean)


class Measures(NamedTuple):
    """What `Scores` holds for each segment of one block, and the number of elements that are NaN on both sides."""

    ratio: Array
    size: Array
    error: Array
    bias: Array | float
    is_blind: Array
    columns: Array | int
    nans: int


def judge(got: Array, expected: Array, bound: Array | float, limit: Limit, spread: float = 0) -> Measures:
    width, nans = got.shape[-1], 0
    starts, counts = np.arange(0, width, SEGMENT), segment_lengths(width)
    error = np.subtract(got, expected, dtype=float)
    if is_whole(got) and is_whole(expected):  # two large integers that differ may be one float
        error = np.where(got == expected, 0, np.maximum(np.abs(error), 1))
    if not np.isfinite(error.sum()):
        both_nan, is_finite = np.isnan(got) & np.isnan(expected), np.isfinite(got) & np.isfinite(expected)
        error = np.where(is_finite, error, np.where(both_nan | (got == expected), 0, np.inf))
        expected, nans = np.where(is_finite, expected, 0), int(both_nan.sum())
    magnitude = np.abs(expected, dtype=float)
    largest = np.maximum.reduceat(magnitude, starts, -1)
    unit = np.where((largest > 1e100) | ((largest < 1e-100) & (largest > 0)), largest, 1)  # keeps squares in range
    if (unit != 1).any():
        error, expected, bound = (each / np.repeat(unit, counts, -1) for each in (error, expected, bound))
        magnitude, largest = np.abs(expected), largest / unit
    excess, size = error, segment_norms(magnitude)
    weight = np.broadcast_to(np.sqrt(counts), size.shape) if limit.is_logarithm else size
    distance, visible = segment_norms(error), weight
    real_error = np.where(distance == 0, 0, distance / weight)
    if np.any(bound):
        bound = BOUND_FACTOR * np.where(np.isfinite(bound), bound, 0)
        excess = np.maximum(np.abs(error) - bound, 0)
        # In a logarithm, an error of 1 is as gross as a zeroed row is elsewhere.
        gross = np.ones(error.shape) if limit.is_logarithm else magnitude
        distance, visible = segment_norms(excess), segment_norms(np.maximum(gross - bound, 0))
    if not is_floating(limit.data_type):
        ratio, columns = np.where(distance > 0, np.inf, 0), _wrong_columns(np.abs(excess) > 0, starts)
        return Measures(ratio, size, real_error, np.nan, visible == 0, columns, nans)

    allowed = _allowed(limit, size, largest, counts, spread, unit)
    ratio = np.where(distance == 0, 0, np.minimum(distance / allowed, np.where(distance < np.inf, 1e30, np.inf)))
    # The bounds have no say here: only rows with a large error have any, and those would then hide a large factor.
    bias = np.where(size > 4 * allowed, _segment_products(error, expected) / size**2, np.nan)
    found = Measures(ratio, weight * unit, real_error, bias, visible <= allowed, 0, nans)
    if not (ratio > 1).any():
        return found
    excess, share = np.abs(excess), limit.tolerance * (1 + spread) + _step(limit)
    floor = np.maximum(np.repeat(allowed / np.sqrt(counts), counts, -1), share * magnitude)
    wrong = excess >= np.minimum(floor, np.repeat(np.maximum.reduceat(excess, starts, -1), counts, -1))
    return found._replace(columns=_wrong_columns(wrong, starts))


def segment_lengths(width: int) -> Array:
    return np.asarray(np.minimum(width - np.arange(0, width, SEGMENT), SEGMENT))


def segment_norms(values: Array) -> Array:
    return np.asarray(np.sqrt(_segment_products(values, values)))


def _segment_products(first: Array, second: Array) -> Array:
    *rows, width = first.shape
    if width % (length := min(width, SEGMENT) or 1):
        return np.asarray(np.add.reduceat(first * second, range(0, width, SEGMENT), -1))
    shape = *rows, width // length, length  # segments of one length need no array of the products
    return np.asarray(np.vecdot(first.reshape(shape), second.reshape(shape)))


def _step(limit: Limit) -> float:
    """Two sound results may round one element to different neighbours. For a power of two, that excuses anything."""
    return 0 if limit.data_type == "FP8_E8M0" else epsilon(limit.data_type)


def _allowed(
    limit: Limit, size: Array, largest: Array, counts: Array, spread: float = 0, unit: Array | int = 1
) -> Array:
    """Returns the error that each segment may have, from its norm, its largest magnitude and its length."""
    # Below the normal range the steps are absolute, and kernels may add partial sums in a 16-bit type.
    subnormal = smallest(limit.data_type) * (1 + np.sqrt(counts) * (2 if BITS[limit.data_type] > 8 else 0.25)) / unit
    share = limit.tolerance * (1 + spread)
    allowed = share * np.sqrt(counts) / (1 if spread else 8) if limit.is_logarithm else share * size
    return np.asarray(allowed + 4**limit.is_logarithm * _step(limit) * largest + subnormal)


def segment_limits(expected: Array, bound: Array, limit: Limit) -> tuple[Array, Array]:
    """Returns the criterion as numbers for another program: each element's slack, and each segment's limit."""
    slack, magnitude = (np.where(np.isfinite(a), np.abs(a, dtype=float), 0) for a in (BOUND_FACTOR * bound, expected))
    starts = np.arange(0, expected.shape[-1], SEGMENT)
    size, largest = segment_norms(magnitude), np.maximum.reduceat(magnitude, starts, -1)
    if not is_floating(limit.data_type):
        return slack, np.zeros(size.shape)
    return slack, _allowed(limit, size, largest, segment_lengths(expected.shape[-1]))


def _wrong_columns(wrong: Array, starts: Array) -> Array:
    place = (np.arange(wrong.shape[-1]) % SEGMENT).astype(np.uint8)
    first = np.minimum.reduceat(np.where(wrong, place, SEGMENT - 1), starts, -1)
    return np.stack([first, np.maximum.reduceat(place * wrong, starts, -1)], -1)
