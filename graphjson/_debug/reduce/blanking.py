"""Takes out of a case what its call does not read. On a server, unread pages and rows hold other people's requests."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from enum import Enum

import numpy as np

from graphjson._arrays.rounding import Array, Arrays, all_finite, generator, limits, store, widen
from graphjson._arrays.storage import as_held
from graphjson._debug.reduce.bisection import Attempt, narrow
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.reading import unread_elements
from graphjson._ir import Tensor, type_of

#: The elements that a failure needs are narrowed down in at most this many runs at a time.
_MOST_RUNS = 256


class Filling(Enum):
    """What unread elements hold, from the least revealing on."""

    ZEROS = "zeros"
    NOT_FINITE = "zeros, but NaN and infinity where the original has them"
    NOISE = "random numbers of the original size, since the failure needs more than zeros"
    ORIGINAL = "some ORIGINAL VALUES, which the failure needs"


class Blanker:
    """Chooses a filling for each of the `private` inputs that has unread elements."""

    def __init__(self, case: Case, private: Collection[Tensor]) -> None:
        unread = unread_elements(case.graph, case.inputs) if case.inputs and private else {}
        self._case, self._unread = case, {tensor: unread[tensor] for tensor in private if tensor in unread}
        #: The inputs that have anything but zeros there.
        self.suspects = [t for t, mask in self._unread.items() if (_bits(case.inputs[t]).astype(bool) & mask).any()]
        self.fillings = dict.fromkeys(self._unread, Filling.ZEROS) | dict.fromkeys(self.suspects, Filling.ORIGINAL)
        self.best = case

    def untested(self) -> Case:
        """With no way to run the failure, only the places of NaN and infinity stay."""
        for tensor in self.suspects:
            self._adopt(self._filled([tensor], Filling.NOT_FINITE), lambda _: Attempt.FAILS)
        return self.best

    def tested(self, attempt: Callable[[Case], Attempt]) -> Case:
        """Returns the least revealing case that still fails. The case itself must be known to fail."""
        if self.suspects and not self._adopt(self._filled(self.suspects, Filling.ZEROS), attempt):
            for tensor in self.suspects:
                fillings = Filling.ZEROS, Filling.NOT_FINITE, Filling.NOISE
                if not any(self._adopt(self._filled([tensor], each), attempt) for each in fillings):
                    self._narrow(tensor, attempt)
        return self.best

    def _adopt(self, arrays: dict[Tensor, tuple[Array, Filling]], attempt: Callable[[Case], Attempt]) -> bool:
        changed: Arrays = {t: array for t, (array, _) in arrays.items() if not _same(array, self.best.inputs[t])}
        case = replace(self.best, inputs=self.best.inputs | changed) if changed else self.best
        if is_adopted := not changed or attempt(case) is Attempt.FAILS:
            self.best = case
            self.fillings |= {tensor: filling for tensor, (_, filling) in arrays.items()}
        return is_adopted

    def _filled(self, tensors: list[Tensor], filling: Filling) -> dict[Tensor, tuple[Array, Filling]]:
        return {tensor: _fill(tensor, self._case.inputs[tensor], self._unread[tensor], filling) for tensor in tensors}

    def _narrow(self, tensor: Tensor, attempt: Callable[[Case], Attempt]) -> None:
        """Keeps as few of the original values as the failure needs."""
        original, (blank, _) = self._case.inputs[tensor], self._filled([tensor], Filling.NOT_FINITE)[tensor]
        places = np.flatnonzero(_bits(original) != _bits(blank))

        def keep(runs: Sequence[Array]) -> Attempt:
            array, kept = blank.copy(), np.concatenate(runs)
            array.flat[kept] = original.flat[kept]
            is_adopted = self._adopt({tensor: (as_held(tensor, array), Filling.ORIGINAL)}, attempt)
            return Attempt.FAILS if is_adopted else Attempt.PASSES

        while len(places) > 1:
            runs = np.array_split(places, min(len(places), _MOST_RUNS))
            before, places = len(places), np.concatenate(narrow(runs, keep, is_new=True))
            if before <= _MOST_RUNS or 2 * len(places) > before:
                break


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(_bits(first), _bits(second))


def _fill(tensor: Tensor, array: Array, unread: Array, filling: Filling) -> tuple[Array, Filling]:
    """Returns the array, and the filling that describes it: where nothing is NaN, there are only zeros."""
    result = np.where(unread, 0, _bits(array)).view(array.dtype)
    if filling is Filling.ZEROS or (filling is Filling.NOT_FINITE and all_finite(array)):
        return result, Filling.ZEROS
    with np.errstate(invalid="ignore"):
        special = unread & ~np.isfinite(array)
    if filling is Filling.NOISE:
        places = unread & ~special
        largest = np.abs(widen(array[places]).astype(float)).max(initial=2.0**-126)
        size = min(np.exp2(np.ceil(np.log2(largest))), limits(type_of(tensor))[1])
        result[places] = store(size / 8 * generator(0).integers(5, 9, np.count_nonzero(places)), type_of(tensor))
    held = widen(array[special])
    result[special] = store(np.where(np.isnan(held), np.nan, held), type_of(tensor))  # a NaN's own bits are data too
    is_blank = filling is Filling.NOT_FINITE and not held.size
    return as_held(tensor, result), Filling.ZEROS if is_blank else filling
