"""Python's operators on tensors. Each adds a node to the graph that the tensor belongs to."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

if TYPE_CHECKING:
    from graphjson._builder.graph import Graph
    from graphjson._ir.tensor import Tensor

AxisKey = SupportsIndex | slice | EllipsisType | None
Key = AxisKey | tuple[AxisKey, ...]


def _owner(tensor: Tensor) -> Graph:
    if tensor._owner is None:
        raise TypeError(f"{tensor!r} belongs to no graph; make tensors with Graph.tensor")
    return cast("Graph", tensor._owner)


def _both_ways(
    method: Callable[[Graph], Callable[[Tensor | float, Tensor | float], Tensor]],
) -> tuple[Callable[[Any, Tensor | float], Tensor], Callable[[Any, float], Tensor]]:
    return lambda self, other: method(_owner(self))(self, other), lambda self, other: method(_owner(self))(other, self)


class Operators:
    """Comparisons are left out: a tensor is always true, so `if x > 0` would pass in silence."""

    __slots__ = ()

    # Without these, Python would iterate through __getitem__, and NumPy's scalars would not defer to the tensor.
    __iter__ = None
    __array_ufunc__ = None

    __add__, __radd__ = _both_ways(lambda graph: graph.add)
    __sub__, __rsub__ = _both_ways(lambda graph: graph.sub)
    __mul__, __rmul__ = _both_ways(lambda graph: graph.mul)
    __truediv__, __rtruediv__ = _both_ways(lambda graph: graph.div)
    __pow__, __rpow__ = _both_ways(lambda graph: graph.pow)

    def __neg__(self: Any) -> Tensor:
        return _owner(self).neg(self)

    def __abs__(self: Any) -> Tensor:
        return _owner(self).abs(self)

    def __matmul__(self: Any, other: Tensor) -> Tensor:
        return _owner(self).matmul(self, other)

    def __getitem__(self: Any, key: Key) -> Tensor:
        return _owner(self).slice(self, key)
