"""Strict access to the objects in cuDNN's JSON: each key must be read, and each value must be of the expected type."""

from collections.abc import Collection
from typing import Any, TypeVar

from graphjson._diagnostics import listing, quote
from graphjson._ir import DataType, Dims
from graphjson._ir.dtypes import BITS, INT64_MAX
from graphjson._ir.scalars import Float32

T = TypeVar("T")


class Untranslatable(Exception):
    """The message names something in the log that graph JSON cannot express, or that graphjson does not know."""


class Fields:
    """Hands out the values of one JSON object. `owner` names the object in messages."""

    def __init__(self, value: Any, owner: str) -> None:
        if not isinstance(value, dict):
            raise Untranslatable(f"{owner} is not a JSON object")
        self.owner = owner
        self._unread = dict(value)

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def refuse(self, problem: str) -> Untranslatable:
        return Untranslatable(f"{self.owner}: {problem}")

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a key's value. With no default, the key is required."""
        if key not in self._unread:
            if default is None:
                raise self.refuse(f"{quote(key)} is missing")
            return default
        value = self._unread.pop(key)
        if type(value) is int and abs(value) > INT64_MAX + (value < 0):
            raise self.refuse(f"{quote(key)} does not fit in 64 bits")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.refuse(f"{quote(key)} has the unexpected value {quote(str(value))}")
        return value

    def integers(self, key: str) -> Dims:
        values = self.take(key, list)
        if not all(type(value) is int and abs(value) <= INT64_MAX for value in values):
            raise self.refuse(f"{quote(key)} is not a list of 64-bit integers")
        return tuple(values)

    def single(self, key: str, default: float) -> Float32 | None:
        """Returns a number in single precision, or None if it is the default."""
        value = self.take(key, float, default)
        try:
            return None if value == default else Float32.of(value)
        except OverflowError:
            raise self.refuse(f"{quote(key)} is {value}, which does not fit in single precision") from None

    def choice(self, key: str, prefix: str, known: Collection[str], default: str | None = None) -> Any:
        """Returns the name of an enumerator without its prefix."""
        value = self.take(key, str, default and prefix + default)
        for name in known:
            if value == prefix + name:
                return name
        raise self.refuse(f"graphjson does not know the {key} {quote(value)}")

    def data_type(self, key: str, default: DataType | None = None) -> DataType:
        name: DataType = self.choice(key, "CUDNN_DATA_", BITS, default)
        return name

    def finish(self) -> None:
        """Raises Untranslatable if a key was not read."""
        if self._unread:
            keys = listing([quote(key) for key in self._unread])
            raise self.refuse(f"graphjson does not know the key{'s' * (len(self._unread) > 1)} {keys}")
