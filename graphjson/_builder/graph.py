"""The public Graph: one class that builds a new graph and edits a loaded one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any, Literal, Self

from graphjson import _builder
from graphjson._builder.node_methods import NodeMethods
from graphjson._builder.pointwise_methods import PointwiseMethods
from graphjson._ir import graph as _graph
from graphjson._ir.arguments import checked_dim, checked_name, checked_type, integer, wrong_value
from graphjson._ir.dtypes import DataType, Reordering
from graphjson._ir.layouts import Layout, strides
from graphjson._ir.operators import Key
from graphjson._ir.tensor import DEFAULT_ALIGNMENT, Tensor
from graphjson._verify import resolve

if TYPE_CHECKING:
    from graphjson._builder.editor import Editor

#: A tensor, its name or its uid.
Reference = Tensor | str | int


class Graph(NodeMethods, PointwiseMethods, _graph.Graph):
    """Nodes linked by the tensors that they share.

    Each node kind and pointwise mode is a method that adds a node and returns its outputs, which are virtual until
    `output` marks them. A call that would make the graph invalid raises GraphError and changes nothing. The first
    change to a loaded graph calls `infer`.
    """

    __iter__ = None

    def __init__(
        self,
        *,
        io_data_type: DataType = "FLOAT",
        intermediate_data_type: DataType = "FLOAT",
        compute_data_type: DataType = "FLOAT",
        name: str = "",
    ) -> None:
        """The types are the defaults for inputs and outputs, for virtual tensors, and for arithmetic."""
        io, intermediate, compute = map(checked_type, (io_data_type, intermediate_data_type, compute_data_type))
        super().__init__(context=_graph.Context(io, intermediate, compute, checked_name(name)))
        self._editor: Editor | None = None
        #: Results that have the intermediate type only for want of another.
        self._untyped: set[Tensor] = set()

    # Building

    def tensor(
        self,
        dim: Sequence[int],
        name: str = "",
        *,
        data_type: DataType | None = None,
        layout: Layout | None = None,
        stride: Sequence[int] | None = None,
        ragged_offset: Tensor | None = None,
        ragged_offset_multiplier: int = 1,
        is_pass_by_value: bool = False,
        reordering_type: Reordering = "NONE",
        alignment: int = DEFAULT_ALIGNMENT,
    ) -> Tensor:
        """A new input. `dim` is in logical order whatever the layout, which is row-major, or BSHD if it is ragged."""
        with self._editing() as editor:
            tensor = Tensor(checked_dim(dim), name=checked_name(name), is_pass_by_value=bool(is_pass_by_value))
            tensor.alignment = integer("alignment", alignment)
            data_type = data_type or self.context.io_data_type
            _builder.storage.set_storage(
                editor, tensor, data_type, ragged_offset, ragged_offset_multiplier, reordering_type
            )
            tensor.stride = strides(tensor.dim, layout, stride, is_ragged=tensor.ragged_offset is not None)
            return editor.add_input(tensor)

    def tensor_scalar(
        self,
        value: float,
        name: str = "",
        *,
        data_type: Literal["INT32", "INT64", "FLOAT", "DOUBLE"] | None = None,
        is_constant: bool = False,
    ) -> Tensor:
        """A number held in the graph, for when a bare Python number will not do. A constant is compiled in."""
        with self._editing() as editor:
            data_type = data_type or _builder.scalars.natural_type(value, self.context.compute_data_type)
            tensor = _builder.scalars.scalar_tensor("value", value, data_type, is_constant=is_constant)
            tensor.name = checked_name(name)
            return editor.add_input(tensor)

    def output(
        self,
        tensor: Reference,
        name: str | None = None,
        *,
        data_type: DataType | None = None,
        layout: Layout | None = None,
        stride: Sequence[int] | None = None,
        ragged_offset: Tensor | Literal[False] | None = None,
        ragged_offset_multiplier: int | None = None,
        reordering_type: Reordering | None = None,
    ) -> Tensor:
        """Makes a tensor an output, and returns it; or a copy of it, where the tensor itself cannot be stored so.

        A new result that nothing reads yet takes `io_data_type`, unless its call gave it a type. Any other keeps its
        type, so that inspecting it changes no result. `ragged_offset=False` asks for a dense result of attention.
        """
        with self._editing() as editor:
            source = self._tensor(editor, tensor)
            wanted = copy(source)
            wanted.name = source.name if name is None else checked_name(name)
            if source in self._untyped and not editor.is_read(source):
                data_type = data_type or self.context.io_data_type
            _builder.storage.set_storage(
                editor, wanted, data_type, ragged_offset, ragged_offset_multiplier, reordering_type
            )
            if layout is not None or stride is not None or wanted.ragged_offset is not source.ragged_offset:
                wanted.stride = strides(wanted.dim, layout, stride, is_ragged=wanted.ragged_offset is not None)
            result = _builder.storage.make_output(editor, source, wanted)
        self._untyped.discard(result)
        return result

    def slice(self, x: Tensor, key: Key, *, name: str = "") -> Tensor:
        """SLICE: `x[key]`, as NumPy means it. The format has no rank 0, so an integer for every axis gives dim [1]."""
        with self._editing() as editor:
            return _builder.indexing.index(editor, editor.own("X", x), key, checked_name(name))

    def squeeze(self, x: Tensor, axes: int | Sequence[int], *, name: str = "") -> Tensor:
        """Drops exactly these axes, which have extent 1."""
        with self._editing() as editor:
            return self.slice(x, _builder.indexing.squeezing(editor.own("X", x), axes), name=name)

    def unsqueeze(self, x: Tensor, axes: int | Sequence[int], *, name: str = "") -> Tensor:
        """Adds axes of extent 1, at these positions of the result."""
        with self._editing() as editor:
            return self.slice(x, _builder.indexing.unsqueezing(editor.own("X", x), axes), name=name)

    def _apply(self, tag: str, arguments: dict[str, Any]) -> Any:
        with self._editing() as editor:
            node, untyped = _builder.calls.add_node(editor, tag, arguments)
        self._untyped.update(untyped)
        return _builder.calls.results(node)

    def _pointwise(self, mode: str, arguments: dict[str, Any], *operands: Tensor | float) -> Any:
        return self._apply("POINTWISE", arguments | _builder.calls.pointwise_arguments(mode, operands))

    # Looking up and copying

    def __getitem__(self, key: str | int) -> Tensor:
        """The tensor of this name, or with this uid in the graph's document. KeyError if there is not exactly one."""
        return _builder.lookup.find(self, key)

    def __contains__(self, key: Reference) -> bool:
        return key in _graph.reachable(self) if isinstance(key, Tensor) else bool(_builder.lookup.matches(self, key))

    def clone(self) -> tuple[Self, dict[Tensor, Tensor]]:
        """An independent copy, and the map from each tensor to its copy. The nodes keep their order."""
        twin, copies = super().clone()
        twin._untyped = {copies[tensor] for tensor in self._untyped if tensor in copies}
        return twin, copies

    def __getstate__(self) -> tuple[list[Tensor], dict[str, Any]]:
        return _builder.lookup.offsets_first(self), vars(self) | {"_editor": None}

    def __setstate__(self, state: tuple[list[Tensor], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    def fingerprint(self) -> str:
        """A hash of the graph's meaning, fit for a cache key: 64 hex digits. Raises GraphError if the graph is invalid.

        Uids, names, the order of the nodes and whatever is left to inference do not change it.
        """
        from graphjson._analysis.canonical import canonical

        return canonical(resolve(self)).fingerprint

    # Editing

    def infer(self) -> None:
        """Fills in every shape, stride and type, sorts the nodes, and undoes what a build did to the document."""
        _builder.editor.infer_in_place(self)
        self._editor = None

    def resize(self, dims: Mapping[Any, Sequence[int | None]]) -> None:
        """Gives tensors new extents, and every other tensor those that follow from them.

        A key is a tensor, a name or a uid. None leaves an axis as it is, unless it follows from another.
        """
        if not isinstance(dims, Mapping):
            raise wrong_value("dims", dims, "a mapping from tensors to their extents")
        from graphjson._passes.resize import Resizer

        with self._rewriting() as editor:
            resizer = Resizer(editor)
            for key, dim in dims.items():
                resizer.give(self._tensor(editor, key), dim)
            resizer.finish()

    def shrink(self, *, batch: int | None = None, length: int | None = None) -> None:
        """Cuts the batch, and each sequence of attention or side of an image, to at most this; see `resize`."""
        from graphjson._passes.resize import Resizer

        with self._rewriting() as editor:
            resizer = Resizer(editor)
            resizer.cap(batch, length)
            resizer.finish()

    def retype(self, data_type: DataType, *tensors: Reference) -> None:
        """Gives these tensors a type; with none named, the data that has `io_data_type`. Views of them follow."""
        from graphjson._passes.retype import retype

        with self._rewriting() as editor:
            named = [self._tensor(editor, tensor) for tensor in tensors]
            retype(editor, data_type, named)
        self._untyped.difference_update(named)

    def subgraph(
        self, *, outputs: Reference | Iterable[Reference], inputs: Reference | Iterable[Reference] = ()
    ) -> Self:
        """A new graph of the nodes that compute `outputs`, starting from `inputs`. Names and uids carry over."""
        from graphjson._passes.subgraph import cut

        part, copies = self.clone()
        for tensor, uid in _graph.uids(copies.values()).items():
            tensor.uid = uid
        part._untyped.clear()
        with part._editing() as editor:
            starts, ends = ([copies.get(key, key) for key in _each(keys)] for keys in (inputs, outputs))
            starts, ends = ([part._tensor(editor, key) for key in keys] for keys in (starts, ends))
            cut(editor, starts, ends)
        part.infer()
        for tensor in ends:
            part.output(tensor)
        return part

    def _tensor(self, editor: Editor, reference: Reference) -> Tensor:
        return editor.own("the tensor", reference if isinstance(reference, Tensor) else self[reference])

    @contextmanager
    def _editing(self) -> Iterator[Editor]:
        """For a change that checks itself. Only the first one costs more than constant time."""
        if self._editor and self._editor.is_current:
            yield self._editor
            return
        with self._restored_on_error():
            self.infer()
            self._editor = _builder.editor.Editor(self)
            yield self._editor

    @contextmanager
    def _rewriting(self) -> Iterator[Editor]:
        """For a change to the whole graph, which is then checked as a whole."""
        with self._restored_on_error():
            self.infer()
            yield _builder.editor.Editor(self)
            self.infer()

    def _restored_on_error(self) -> AbstractContextManager[None]:
        return _builder.editor.restored_on_error([self, *self.nodes, *_graph.reachable(self, peer_stats=True)])


def _each(references: Reference | Iterable[Reference]) -> Iterable[Any]:
    return references if isinstance(references, Iterable) and not isinstance(references, str) else [references]
