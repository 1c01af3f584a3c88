"""NumPy types for cuDNN's, and the one rounding into them."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphjson._ir import DataType, Tensor, type_of
from graphjson._ir.dtypes import ARRAY_TYPES, BITS, BOOLEANS, INTEGERS

Array = NDArray[Any]
Arrays = dict[Tensor, Array]


def _library(data_type: DataType) -> Any:
    """Returns NumPy if it has the type. Importing ml_dtypes can take half a second, so only other types pay for it."""
    return np if hasattr(np, ARRAY_TYPES[data_type]) else import_module("ml_dtypes")


@cache
def unsupported_type(data_type: DataType) -> str | None:
    """Returns why a type has no arrays, if it has none."""
    if data_type in ARRAY_TYPES:
        is_known = hasattr(_library(data_type), ARRAY_TYPES[data_type])
        return None if is_known else f"{data_type} needs ml_dtypes 0.7 or later"
    if data_type in INTEGERS:
        return f"the document does not record which axis of an {data_type} tensor is vectorized"
    return f"no node kind gives a tensor of type {data_type} a meaning"


@cache
def numpy_type(data_type: DataType) -> np.dtype[Any]:
    return np.dtype(getattr(_library(data_type), ARRAY_TYPES[data_type]))  # type: ignore[no-any-return]


def is_floating(data_type: DataType) -> bool:
    return data_type not in INTEGERS and data_type not in BOOLEANS


def is_whole(array: Array) -> bool:
    return array.dtype.kind in "biu" or array.dtype.type.__name__ == ARRAY_TYPES["INT4"]


@cache
def limits(data_type: DataType) -> tuple[float, float]:
    """Returns the lowest and the highest finite value."""
    if data_type in BOOLEANS:
        return 0, 1
    if data_type in INTEGERS:
        whole = _library(data_type).iinfo(numpy_type(data_type))
        return int(whole.min), int(whole.max)
    real = _library(data_type).finfo(numpy_type(data_type))
    return float(real.min), float(real.max)


@cache
def epsilon(data_type: DataType) -> float:
    """Returns the largest distance between neighbouring values of a floating type, as a share of the smaller."""
    return float(_library(data_type).finfo(numpy_type(data_type)).eps)


@cache
def smallest(data_type: DataType) -> float:
    """Returns the smallest positive value of a floating type."""
    return float(_library(data_type).finfo(numpy_type(data_type)).smallest_subnormal)


def compact(array: Array) -> Array:
    """Returns a view without the repeats along the axes that are broadcast."""
    return array[(..., *(slice(None) if step else slice(1) for step in array.strides))]


def widen(array: Array) -> Array:
    """Returns the same values as int64 or float64, read-only. A broadcast array stays one."""
    wide = np.int64 if is_whole(array) else np.float64
    if 0 in array.strides:
        return np.broadcast_to(compact(array).astype(wide, copy=False), array.shape)
    widened = array.astype(wide, copy=False).view()
    widened.flags.writeable = False
    return widened


def all_finite(array: Array) -> bool:
    """Returns whether there is no NaN and no infinity. For 16-bit types, the bits tell ten times as fast."""
    if is_whole(array):
        return True
    if array.itemsize == 2:
        infinity = int(np.array(np.inf, array.dtype).view(np.uint16))
        positive, negative = (int(array.view(bits).max(initial=0)) for bits in (np.int16, np.uint16))
        return positive < infinity and negative < 0x8000 + infinity
    return bool(np.isfinite(array).all())


def store(values: ArrayLike, data_type: DataType) -> Array:
    """Rounds to nearest even. Integers and floats of up to 8 bits saturate, as cuDNN's do; NaN becomes integer 0."""
    array, dtype = np.asarray(values), numpy_type(data_type)
    if array.dtype == dtype:
        return array
    if data_type in BOOLEANS:
        return np.asarray(array != 0)
    with np.errstate(over="ignore", invalid="ignore"):
        if array.dtype == np.float32 and data_type in ("HALF", "BFLOAT16"):
            return array.astype(dtype)
        array, (lowest, highest) = widen(array), limits(data_type)
        if data_type in INTEGERS and not is_whole(array):
            array = np.rint(np.nan_to_num(array))
            # The largest INT64 is not a float64, so it cannot be clipped to.
            array = np.where(array >= highest, highest, np.maximum(array, lowest).astype(np.int64))
        if data_type in INTEGERS or BITS[data_type] <= 8:
            array = np.clip(array, lowest, highest)
        return _to_bfloat16(array) if data_type == "BFLOAT16" and array.size > 64 else np.asarray(array).astype(dtype)


def _to_bfloat16(array: Array) -> Array:
    """Going through float32 is four times as fast. It rounds twice, which matters only where it lands on a tie."""
    single = array.astype(np.float32)
    rounded = single.astype(numpy_type("BFLOAT16"))
    if (ties := single.view(np.uint32).astype(np.uint16) == 0x8000).any():
        rounded[ties] = array[ties].astype(rounded.dtype)
    return rounded


def embedded(tensor: Tensor) -> Array:
    """Returns the value that the document holds for a tensor, in host form."""
    assert tensor.scalar is not None and tensor.scalar.value is not None
    return np.broadcast_to(store(tensor.scalar.value, type_of(tensor)), tensor.dim)


def generator(*numbers: float) -> np.random.Generator:
    """Returns a random stream that is seeded by these integers, of either sign."""
    return np.random.default_rng([int(number) % 2**64 for number in numbers])
