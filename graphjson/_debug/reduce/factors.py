"""Writes each axis as a product of factors, so that axes which a reshape splits or merges can be cut together.

An axis of 32 query heads over 8 key heads is the factors (8, 4), and shares the first with the keys. A cut chooses
indices of factors, and each axis keeps the elements whose digits were all chosen.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._ir.relations import Factor

#: The ascending indices to keep of some factors. The others stay whole.
Selection = Mapping[Factor, Sequence[int]]


def leaves(factors: Iterable[Factor]) -> list[Factor]:
    """Returns the factors that stand for these now, outermost first, without those of extent 1."""
    found, pending = [], list(factors)[::-1]
    while pending:
        factor = pending.pop()
        if factor.replacement:
            pending += reversed(factor.replacement)
        elif factor.extent > 1:
            found.append(factor)
    return found


def fix(factors: Iterable[Factor]) -> None:
    for factor in leaves(factors):
        factor.is_fixed = True


def unify(first: Sequence[Factor], second: Sequence[Factor]) -> None:
    """Makes two products of one size share their factors. Where neither divides the other, both become fixed."""
    while (first := leaves(first)) and (second := leaves(second)):
        small, large = sorted((first[0], second[0]), key=lambda factor: factor.extent)
        if large.extent % small.extent:
            fix([*first, *second])
            return
        if small is not large:
            small.is_fixed |= large.is_fixed
            large.replacement = small, Factor(large.extent // small.extent, large.is_fixed)
        first, second = leaves(first)[1:], leaves(second)[1:]


def indices(factors: Sequence[Factor], selection: Selection) -> Array:
    """Returns the ascending indices that a selection keeps of the product of these leaves."""
    chosen = np.zeros(1, np.int64)
    for factor in factors:
        digits = np.asarray(selection[factor]) if factor in selection else np.arange(factor.extent)
        chosen = (chosen[:, None] * factor.extent + digits).ravel()
    return chosen


def covering(factors: Sequence[Factor], wanted: Iterable[int]) -> dict[Factor, list[int]]:
    """Returns the smallest selection that keeps the wanted indices of the product of these leaves."""
    if prod(extents := [factor.extent for factor in factors]) == 1:
        return {}
    digits = zip(factors, np.unravel_index(list(wanted), extents), strict=True)
    return {factor: np.unique(own).tolist() for factor, own in digits if not factor.is_fixed}
