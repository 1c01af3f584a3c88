"""Declarations of ports: the named inputs and outputs of a node kind.

Everything that graphjson knows about a port is stated on its `Port`. The verifier, the builder, the passes and the
backends read it from there.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING, Any, Self, cast

from graphjson._ir.dtypes import DataType

if TYPE_CHECKING:
    from graphjson._ir.op import Op


class Role(Enum):
    """What the values on a port are for."""

    DATA = auto()  # activations and their gradients
    WEIGHT = auto()  # the right operand of a product
    COPY = auto()  # the values of the port `like`, quantized another way
    PARAMETER = auto()  # a bias, a coefficient, or the gradient of one
    STATISTIC = auto()  # a small side result that stays in FLOAT when the data is narrower
    SCALE = auto()  # a quantization factor
    BLOCK_SCALE = auto()  # one quantization factor for each block of the port `like`
    MASK = auto()
    COUNT = auto()  # a whole number, such as a seed, or the number of terms in each sum on the port `like`
    RANDOM = auto()  # the random numbers that the node draws
    LENGTHS = auto()
    PAGE_TABLE = auto()  # the pages of the port `like` that each sequence uses
    GROUP_OFFSETS = auto()
    INDEX = auto()  # any other position or extent


#: The roles whose values say where other values are. They are checked before a launch.
INDEX_ROLES = (Role.LENGTHS, Role.PAGE_TABLE, Role.GROUP_OFFSETS, Role.INDEX)


@dataclass(frozen=True, slots=True)
class Axis:
    """A named extent of a node. Its length on a port is `ceil(extent / tile) + surplus`."""

    name: str
    surplus: int = 0
    tile: int = 1
    #: Whether the port may have extent 1 here instead.
    broadcasts: bool = False

    def __add__(self, surplus: int) -> "Axis":
        return replace(self, surplus=surplus)

    def length(self, extent: int) -> int:
        return -(-extent // self.tile) + self.surplus


#: For each axis of a port: a named extent, a fixed one, or None where the node does not constrain it.
Axes = tuple[Axis | int | None, ...]


def broadcasting(*axes: Axis) -> Axes:
    return tuple(replace(axis, broadcasts=True) for axis in axes)


class Port(str):
    """A declared port. It equals its name in the document, so `node[BIAS]` and `BIAS in node` work.

    Args:
        name: The port's key in a document.
        doc: One sentence, which the builder's docstrings repeat.
        axes: Its axes. With none, the node kind's own rules give its shape.
        role: What its values are for.
        types: The data types that it takes; empty for any.
        like: The port that it is a gradient, a copy, a scale or a page table of, or whose rows it has.
        bounds: The port and the axis whose valid part its values count.
        ragged: Whether a ragged tensor has a meaning on it.
        scalar: Whether it holds one element. The builder then takes a Python number for it.
        on_request: Whether the builder makes this output only when the caller passes a tensor for it.
        parameter: The builder's name for it, where that is not its snake case.
    """

    def __new__(cls, name: str, *_: object, **__: object) -> Self:
        return super().__new__(cls, name)

    def __init__(
        self, name: str, doc: str, axes: Axes = (), *, role: Role = Role.DATA, types: Collection[str] = (),
        like: "Port | None" = None, ragged: bool = False, scalar: bool = False, on_request: bool = False,
        parameter: str = "", bounds: "tuple[Port, int] | None" = None,
    ) -> None:  # fmt: skip
        self.name, self.doc, self.axes, self.role, self.types, self.like = name, doc, axes, role, types, like
        self.ragged, self.scalar, self.on_request, self.parameter = ragged, scalar, on_request, parameter
        self.bounds = bounds
        self.broadcasts = any(isinstance(axis, Axis) and axis.broadcasts for axis in axes)

    @property
    def only_type(self) -> DataType | None:
        """The port's data type, if it takes just one."""
        return cast("DataType", min(self.types)) if len(self.types) == 1 else None

    def but(self, **changes: Any) -> "Port":
        """Returns the port with some facts changed, for a kind in which they differ."""
        facts = {key: value for key, value in vars(self).items() if key != "broadcasts"}
        return Port(**facts | changes)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.name,)


class Ports:
    """The input or the output ports of a node kind. With `numbered`, they are "0" to "n-1", all alike."""

    def __init__(self, *required: Port, optional: tuple[Port, ...] = (), numbered: Port | None = None) -> None:
        self.required, self.optional, self.numbered = required, optional, numbered
        self.names = tuple(port.name for port in self)
        self._least, self._most = frozenset(self.names[: len(required)]), frozenset(self.names)

    def __iter__(self) -> Iterator[Port]:
        return iter(self.required + self.optional)

    def admit(self, ports: Collection[str]) -> bool:
        """Returns whether a node may have exactly these ports."""
        if self.numbered:
            return all(str(n) in ports for n in range(len(ports) or 1))
        return self._least <= {*ports} <= self._most


@cache
def declared_ports(kind: "type[Op]") -> dict[str, Port]:
    return {port.name: port for port in (*kind.inputs, *kind.outputs)}


def typed(types: Collection[str], *ports: Port) -> tuple[Port, ...]:
    return tuple(port.but(types=types) for port in ports)
