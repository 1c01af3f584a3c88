"""Ties a loop to a progress bar."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from graphjson._os.progress import progress

T = TypeVar("T")


def tracked(items: Sequence[T], label: str, unit: str) -> Iterator[T]:
    if len(items) < 2:
        yield from items
        return
    with progress(label, len(items), unit) as bar:
        for item in items:
            yield item
            bar.update()
