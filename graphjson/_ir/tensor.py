"""A tensor has a shape, a layout and a type. It holds its ragged offsets as an object, never as a uid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from graphjson._diagnostics import quote
from graphjson._ir.dtypes import DataType, Reordering
from graphjson._ir.operators import Operators
from graphjson._ir.scalars import Scalar
from graphjson._ir.strides import Dims

DEFAULT_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class ExtraFields:
    """Holds the parts of a document's entry that graphjson gives no meaning, so that a round trip loses nothing."""

    #: Keys with no effect, such as a default written out. A value set later takes their place.
    redundant: Mapping[str, object] = field(default_factory=dict)
    #: Keys, or their values, from a newer frontend. They block execution.
    unknown: Mapping[str, object] = field(default_factory=dict)
    #: Keys that the writer left out. They stay out while they hold their default.
    absent: frozenset[str] = frozenset()


def pack_extra(value: Any) -> Any:
    """Turns ExtraFields into a list for a pickle, which names only public classes. Other values pass through."""
    return [value.redundant, value.unknown, value.absent] if isinstance(value, ExtraFields) else value


def unpack_extra(value: Any) -> Any:
    return ExtraFields(*value) if isinstance(value, list) else value


def pickled_state(item: object, keys: Iterable[str]) -> tuple[None, dict[str, Any]]:
    return None, {key: pack_extra(getattr(item, key)) for key in keys}


def restore_state(item: Any, state: tuple[None, dict[str, Any]]) -> None:
    for key, value in state[1].items():
        is_extra = key in ("_extra", "_kept")  # the latter in pickles from 0.1.0
        setattr(item, "_extra" if is_extra else key, unpack_extra(value) if is_extra else value)


@dataclass(slots=True, eq=False, repr=False)
class Tensor(Operators):
    """A value in a graph. Tensors compare by identity, and `+ - * / ** @`, `abs` and indexing add nodes to their graph.

    Attributes:
        dim: The extents in logical order. An empty one is left to inference.
        stride: The strides, in elements. An empty one is left to inference.
        data_type: The element type. None takes the context's.
        name: A label, which need not be unique.
        uid: The tensor's identity in a document. With None, `dump` chooses one.
        is_virtual: Whether the value is internal, with no buffer of the caller's.
        is_pass_by_value: Whether it is a scalar in host memory.
        reordering_type: A tiled layout, which the strides do not describe.
        scalar: The value that the document holds for it, if any.
        ragged_offset: The tensor that says where each sequence starts, if this one is ragged.
        ragged_offset_multiplier: The elements that one unit of those offsets stands for.
        alignment: The alignment of its address, in bytes.
    """

    __module__ = "graphjson"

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
    _extra: ExtraFields | None = None
    _owner: object = None

    @property
    def shape(self) -> Dims:
        """The same as `dim`, under the name that NumPy and PyTorch use."""
        return self.dim

    def __copy__(self) -> "Tensor":
        twin = ownerless_copy(self)
        twin._owner = self._owner
        return twin

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        # The graph goes first: it lists offsets before their users, so that no chain of them is followed by recursion.
        return pickled_state(self, ("_owner", *self.__slots__))

    __setstate__ = restore_state

    def __repr__(self) -> str:
        ragged = f" ragged over {label(self.ragged_offset)}" if self.ragged_offset else ""
        return f"<Tensor {label(self)} {self.data_type or '?'}{list(self.dim)}{ragged}>"


class TensorDraft(Tensor):
    """A tensor that is being filled in, and so skips the slow hook of `watch_tensors`. Set `__class__` to finish it."""

    __slots__ = ()
    __setattr__ = object.__setattr__


def ownerless_copy(source: Tensor) -> Tensor:
    """Returns a copy over the same offsets. Lists that a caller put in `dim` or `stride` become tuples."""
    twin: Tensor = TensorDraft(
        tuple(source.dim), tuple(source.stride), source.data_type, source.name, source.uid, source.is_virtual,
        source.is_pass_by_value, source.reordering_type, source.scalar, source.ragged_offset,
        source.ragged_offset_multiplier, source.alignment, source._extra,
    )  # fmt: skip
    twin.__class__ = Tensor
    return twin


def label(tensor: Tensor) -> str:
    """Names a tensor in a message, as in `"q" (uid 5)`."""
    if tensor.uid is None:
        return quote(tensor.name) if tensor.name else "an unnamed tensor"
    return f"{quote(tensor.name)} (uid {tensor.uid})" if tensor.name else f"uid {tensor.uid}"


def element_count(tensor: Tensor) -> int:
    return prod(tensor.dim)


def type_of(tensor: Tensor) -> DataType:
    """Returns the data type of a tensor of a resolved graph, in which every type is filled in."""
    assert tensor.data_type is not None, "the graph was not resolved"
    return tensor.data_type
