"""A dict and a list that tell an index when someone changes them, so that it never answers from an old graph."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Watcher(Protocol):
    is_stale: bool


def notify(container: object) -> None:
    if watcher := getattr(container, "watcher", None):
        watcher.is_stale = True


class WatchedDict(dict[K, V]):
    __slots__ = ("watcher",)
    watcher: Watcher

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class WatchedList(list[V]):
    __slots__ = ("watcher",)
    watcher: Watcher

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def _notifying(method: Callable[..., object]) -> Callable[..., object]:
    def changed(self: object, *arguments: object, **keywords: object) -> object:
        notify(self)
        return method(self, *arguments, **keywords)

    return changed


for _kind, _methods in (
    (WatchedDict, "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update"),
    (WatchedList, "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort"),
):
    for _name in _methods.split():
        setattr(_kind, _name, _notifying(getattr(_kind, _name)))
