"""Python's operators on tensors. Each adds a node to the graph that the tensor belongs to."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, cast

if TYPE_CHECKING:
    from graphjson._ir.tensor import Tensor

AxisKey = SupportsIndex | slice | EllipsisType | None
Key = AxisKey | tuple[AxisKey, ...]


class _Owner(Protocol):
    """The methods of the public Graph that the operators stand for."""

    def add(self, a: Tensor | float, b: Tensor | float) -> Tensor: ...
    def sub(self, a: Tensor | float, b: Tensor | float) -> Tensor: ...
    def mul(self, a: Tensor | float, b: Tensor | float) -> Tensor: ...
    def div(self, a: Tensor | float, b: Tensor | float) -> Tensor: ...
    def pow(self, a: Tensor | float, b: Tensor | float) -> Tensor: ...
    def neg(self, x: Tensor) -> Tensor: ...
    def abs(self, x: Tensor) -> Tensor: ...
    def matmul(self, a: Tensor, b: Tensor) -> Tensor: ...
    def slice(self, x: Tensor, key: Key) -> Tensor: ...


def _owner(tensor: Tensor) -> _Owner:
    if tensor._owner is None:
        raise TypeError(f"{tensor!r} belongs to no graph; make tensors with Graph.tensor")
    return cast("_Owner", tensor._owner)


def _both_ways(
    method: Callable[[_Owner], Callable[[Tensor | float, Tensor | float], Tensor]],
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
