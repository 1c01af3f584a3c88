"""Remembers which calls have been seen, and the recordings of those that came again."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Recording = TypeVar("Recording")

CAPACITY = 32


class Replays(Generic[Recording]):
    """A call's key is all of its addresses and the bits of its host scalars, so a changed call is another call.

    The first launch is never recorded: that would not pay for one call, and cuDNN loads its kernels then.
    """

    def __init__(self, record: Callable[[Any], Recording | None], destroy: Callable[[Recording], None]) -> None:
        self._record, self._destroy = record, destroy
        self._calls: dict[Hashable, Recording | None] = {}
        self._can_record = True

    def find(self, key: Hashable) -> Recording | None:
        """The recording to replay, or None if the call is to be launched step by step."""
        was_seen = key in self._calls
        recording = self._calls.pop(key, None)
        if was_seen and recording is None and self._can_record:
            recording = self._record(key)
            self._can_record = recording is not None
        self._calls[key] = recording
        if len(self._calls) > CAPACITY:
            self._forget(next(iter(self._calls)))
        return recording

    def clear(self) -> None:
        for key in list(self._calls):
            self._forget(key)

    def _forget(self, key: Hashable) -> None:
        if (recording := self._calls.pop(key)) is not None:
            self._destroy(recording)
