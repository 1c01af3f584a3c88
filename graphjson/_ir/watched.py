"""Notices changes by hand to a graph's nodes, ports and tensors, so that no index answers from an old graph.

To look for changes at each call instead would make building a graph, or walking through one, take quadratic time.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from graphjson._ir.tensor import Tensor

if TYPE_CHECKING:
    from graphjson._ir.uses import Uses

K = TypeVar("K")
V = TypeVar("V")


def notify(container: object) -> None:
    if watcher := getattr(container, "watcher", None):
        watcher.is_stale = True


class WatchedDict(dict[K, V]):
    __slots__ = ("watcher",)
    watcher: "Uses"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class WatchedList(list[V]):
    __slots__ = ("watcher",)
    watcher: "Uses"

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


@cache
def watch_tensors() -> None:
    """From now on, a tensor tells its graph of changes. That slows making tensors, so only editors ask for it."""
    meaningful = frozenset(Tensor.__slots__) - {"name", "uid", "_extra", "_owner"}

    def assign(tensor: Tensor, key: str, value: object) -> None:
        object.__setattr__(tensor, key, value)
        if key in meaningful and (graph := getattr(tensor, "_owner", None)) is not None:
            graph._has_changed_tensors = True

    Tensor.__setattr__ = assign  # type: ignore[assignment,method-assign]
