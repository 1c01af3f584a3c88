"""The error function, which NumPy lacks, in a fast form and an exact one."""

import math
from functools import cache

import numpy as np

from graphjson._arrays.rounding import Array

exact_erf, exact_erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

#: Past this, erfc is below 1e-295.
_ERFC_VANISHES = 26


@cache
def _erfc_series() -> Array:
    """Fits a polynomial in t = (z - 4) / (z + 4) to erfc(z) * exp(z * z) * (z + 4), which is smooth."""

    def smooth(t: Array) -> Array:
        return np.array([math.erfc(z) * math.exp(z * z) * (z + 4) for z in 4 * (1 + t) / (1 - t)])

    last = (_ERFC_VANISHES - 4) / (_ERFC_VANISHES + 4)
    series = np.polynomial.Chebyshev.interpolate(smooth, 18, (-1, last)).convert(kind=np.polynomial.Polynomial)
    return np.asarray(series.coef[::-1])


def erfc(x: Array) -> Array:
    """Calling `math.erfc` for each element is five times slower. It is good to 13 digits."""
    z = np.minimum(np.abs(x), 2 * _ERFC_VANISHES)
    divisor = z + 4
    t = (z - 4) / divisor
    total = np.zeros(t.shape)
    for coefficient in _erfc_series():
        total *= t
        total += coefficient
    total *= np.exp(-z * z) / divisor
    # For a negative x this is 2 - total, with no branch for each element.
    return np.asarray(np.copysign(total, x) + 2.0 * np.signbit(x))


def erf(x: Array) -> Array:
    """Near 0, where 1 - erfc(x) would lose its digits, the Taylor series takes over."""
    taylor = np.polyval([1 / 216, -1 / 42, 1 / 10, -1 / 3, 1], x * x) * x * (2 / math.sqrt(math.pi))
    return np.where(np.abs(x) < 0.08, taylor, 1 - erfc(x))
