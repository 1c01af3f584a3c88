"""A tensor: a shape, a layout and a role. It holds its ragged offsets as an object, never as a uid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from graphjson._diagnostics import quote
from graphjson._ir.dtypes import DataType, Reordering
from graphjson._ir.operators import Operators
from graphjson._ir.scalars import Scalar
from graphjson._ir.strides import Dims

DEFAULT_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Kept:
    """What a document said beyond what graphjson gives a meaning, held so that a round trip loses nothing."""

    #: Keys with no effect, such as a default written out. A value set later takes their place.
    redundant: Mapping[str, object] = field(default_factory=dict)
    #: Keys, or their values, from a newer frontend. They block execution.
    unknown: Mapping[str, object] = field(default_factory=dict)
    #: Keys that the writer left out. They stay out while they hold their default.
    absent: frozenset[str] = frozenset()


@dataclass(slots=True, eq=False, repr=False)
class Tensor(Operators):
    """A value in a graph. Tensors compare by identity.

    An empty `dim` or `stride` is left to inference, a `data_type` of None to the context, and a `uid` of None to the
    writer. Strides count elements. `+ - * / ** @`, `abs` and indexing add nodes to the tensor's graph.
    """

    dim: Dims = ()
    stride: Dims = ()
    data_type: DataType | None = None
    name: str = ""
    uid: int | None = None
    is_virtual: bool = False
    is_pass_by_value: bool = False
    reordering_type: Reordering = "NONE"
    scalar: Scalar | None = None
    ragged_offset: "Tensor | None" = None
    ragged_offset_multiplier: int = 1
    alignment: int = DEFAULT_ALIGNMENT
    _kept: Kept | None = None
    _owner: object = None

    def __copy__(self) -> "Tensor":
        twin = ownerless_copy(self)
        twin._owner = self._owner
        return twin

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        # The graph goes first: it lists offsets before their users, so that no chain of them is followed by recursion.
        return None, {key: getattr(self, key) for key in ("_owner", *self.__slots__)}

    def __repr__(self) -> str:
        ragged = f" ragged over {label(self.ragged_offset)}" if self.ragged_offset else ""
        return f"<Tensor {label(self)} {self.data_type or '?'}{list(self.dim)}{ragged}>"


def ownerless_copy(source: Tensor) -> Tensor:
    """A copy over the same offsets. Lists that a caller put in `dim` or `stride` become tuples."""
    return Tensor(
        tuple(source.dim), tuple(source.stride), source.data_type, source.name, source.uid, source.is_virtual,
        source.is_pass_by_value, source.reordering_type, source.scalar, source.ragged_offset,
        source.ragged_offset_multiplier, source.alignment, source._kept,
    )  # fmt: skip


def label(tensor: Tensor) -> str:
    """How messages name a tensor: `"q" (uid 5)`."""
    if tensor.uid is None:
        return quote(tensor.name) if tensor.name else "an unnamed tensor"
    return f"{quote(tensor.name)} (uid {tensor.uid})" if tensor.name else f"uid {tensor.uid}"


def element_count(tensor: Tensor) -> int:
    return prod(tensor.dim)


def type_of(tensor: Tensor) -> DataType:
    """The data type of a tensor of a resolved graph, where none is left to the context."""
    assert tensor.data_type is not None, "the graph was not resolved"
    return tensor.data_type
