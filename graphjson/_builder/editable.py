"""The methods of the public Graph that look its tensors up, copy it, and change what it already has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Self, cast

from graphjson import _builder
from graphjson._diagnostics import closest, did_you_mean, listing, quote
from graphjson._ir import Context, DataType, Graph, Node, Tensor, Uses, label
from graphjson._ir.arguments import checked_type, wrong_value
from graphjson._ir.dtypes import DataTypeLike
from graphjson._ir.graph import Envelope, plain_fields, reachable, uids
from graphjson._ir.watched import watch_tensors

if TYPE_CHECKING:
    from graphjson._builder.editor import Editor

#: A tensor, its name or its uid.
Reference = Tensor | str | int

_MOST_LISTED = 8


class EditableGraph(Graph):
    """A graph that each of its methods leaves either valid or as it was."""

    _has_changed_tensors = True

    def __init__(self, context: Context) -> None:
        super().__init__(context=context)
        self._editor: Editor | None = None
        #: Results that have the intermediate type only for want of another.
        self._untyped: set[Tensor] = set()

    # Looking up and copying

    def __getitem__(self, key: str | int) -> Tensor:
        """Returns the tensor with this name or this uid. Raises KeyError unless there is exactly one."""
        return _named(self, key)

    def __contains__(self, key: Reference) -> bool:
        return key in reachable(self) if isinstance(key, Tensor) else bool(_matches(self, key))

    def producer(self, tensor: Reference) -> Node | None:
        """Returns the node that writes a tensor, or None for an input. Raises KeyError if it is not in this graph."""
        return self._uses().producer(self._find(tensor))

    def consumers(self, tensor: Reference) -> list[Node]:
        """Returns the nodes that use a tensor, each once. Raises KeyError if it is not in this graph.

        A node uses the tensors on its input ports, and the ragged offsets of all its tensors, to any depth.
        """
        self._notice_changed_tensors()
        return self._uses().consumers(self._find(tensor))

    def _notice_changed_tensors(self) -> None:
        if self._has_changed_tensors:
            watch_tensors()
            self._index, self._editor, self._has_changed_tensors = None, None, False

    def _find(self, reference: Reference) -> Tensor:
        if not isinstance(reference, Tensor):
            return self[reference]
        if reference._owner is not self and reference not in self:
            raise KeyError(f"{label(reference)} is not a tensor of this graph")
        return reference

    def clone(self) -> tuple[Self, dict[Tensor, Tensor]]:
        """Returns an independent copy, and the map from each tensor to its copy. The nodes keep their order."""
        twin, copies = super().clone()
        twin._untyped = {copies[tensor] for tensor in self._untyped if tensor in copies}
        return twin, copies

    def __getstate__(self) -> tuple[list[Tensor], dict[str, Any]]:
        state = {key: value for key, value in vars(self).items() if key not in ("_index", "_has_changed_tensors")}
        state |= {"nodes": list(self.nodes), "_envelope": plain_fields(self._envelope), "_editor": None}
        return _offsets_first(self), state

    def __setstate__(self, state: tuple[list[Tensor], dict[str, Any]]) -> None:
        vars(self).update(state[1])
        if isinstance(envelope := state[1]["_envelope"], tuple):
            self._envelope = Envelope(*envelope)

    # Editing

    def infer(self) -> None:
        """Fills in every shape, stride and type, sorts the nodes, and undoes what a build did to the document.

        Raises:
            GraphError: The graph is invalid. It is left as it was.
        """
        _builder.editor.infer_in_place(self)
        self._editor = None

    def set_attributes(self, node: Node, **attributes: object) -> None:
        """Changes attributes of a node, as in `g.set_attributes(node, right_bound=0)`, and verifies the result.

        Args:
            node: A node of this graph.
            **attributes: The new values, under their names in the document. Shapes do not follow them.

        Raises:
            GraphError: The kind has no such attribute, the value does not fit it, or the graph would be invalid.
                Nothing is changed.
        """
        if node not in self.nodes:
            raise wrong_value("node", node, "a node of this graph")
        with self._restored_on_error():
            node.op = node.op.with_attributes(**attributes)
            self.infer()

    def resize(self, dims: Mapping[Any, Sequence[int | None]]) -> None:
        """Gives tensors new extents, and every other tensor those that follow from them.

        Args:
            dims: The new extents, by tensor, name or uid. None leaves an axis as it is, unless another one decides it.

        Raises:
            GraphError: The extents conflict, or leave the meaning of a node open. Nothing is changed.
        """
        if not isinstance(dims, Mapping):
            raise wrong_value("dims", dims, "a mapping from tensors to their extents")
        from graphjson._passes.resize import Resizer

        with self._rewriting():
            resizer = Resizer(self)
            for tensor, dim in zip(self._tensors(dims), dims.values(), strict=True):
                resizer.give(tensor, dim)
            resizer.finish()

    def shrink(self, *, batch: int | None = None, length: int | None = None) -> None:
        """Resizes the graph to make it small, and raises as `resize` does.

        Args:
            batch: The largest batch.
            length: The longest sequence of attention, and the longest side of an image.
        """
        from graphjson._passes.resize import Resizer

        with self._rewriting():
            resizer = Resizer(self)
            resizer.cap(batch, length)
            resizer.finish()

    def retype(self, data_type: DataTypeLike, *tensors: Reference) -> None:
        """Gives tensors another type. Their views follow, as does the other data of an attention node.

        Args:
            *tensors: Tensors, names or uids. With none, all data that has `io_data_type` changes, and that does too.

        Raises:
            GraphError: The graph would be invalid. Nothing is changed.
        """
        from graphjson._passes.retype import retype

        with self._rewriting():
            named = self._tensors(tensors)
            retype(self, cast("DataType", checked_type(data_type)), named)
        self._untyped.difference_update(named)

    # Keeping the graph valid

    def _tensors(self, references: Iterable[Reference]) -> list[Tensor]:
        found, uses = (key if isinstance(key, Tensor) else self[key] for key in references), Uses(self.nodes)
        return [_builder.editor.owned(self, "the tensor", tensor, uses.producer) for tensor in found]

    @contextmanager
    def _editing(self) -> Iterator[Editor]:
        """Wraps a change that verifies itself. Only the first such change takes more than constant time."""
        self._notice_changed_tensors()
        try:
            if self._editor and self._editor.is_current:
                yield self._editor
                return
            with self._restored_on_error():
                self.infer()
                self._editor, self._has_changed_tensors = _builder.editor.Editor(self), False
                yield self._editor
        finally:
            self._has_changed_tensors = False  # the editor knows of its own changes

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        """Wraps a change to the whole graph, and verifies the whole graph afterwards."""
        with self._restored_on_error():
            self.infer()
            yield
            self.infer()

    def _restored_on_error(self) -> AbstractContextManager[None]:
        return _builder.editor.restored_on_error([self, *self.nodes, *reachable(self, peer_stats=True)])


def _matches(graph: Graph, key: str | int) -> dict[Tensor, int]:
    """Returns the tensors with this name or uid, and the uid that each has in the graph's document."""
    table = uids(reachable(graph, peer_stats=True))
    return {tensor: uid for tensor, uid in table.items() if key == (tensor.name or None) or key == uid}


def _named(graph: Graph, key: str | int) -> Tensor:
    found = _matches(graph, key)
    if len(found) == 1:
        return next(iter(found))
    if not isinstance(key, str):
        raise KeyError(f"{len(found) or 'no'} tensors have the uid {key!r}")
    if found:
        choices = listing(sorted(found.values())[:_MOST_LISTED], "or")
        raise KeyError(f"{len(found)} tensors are named {quote(key)}; use a uid, such as {choices}")
    names = (tensor.name for tensor in graph.tensors)
    raise KeyError(f"no tensor is named {quote(key)}{did_you_mean(closest(key, names))}")


def _offsets_first(graph: Graph) -> list[Tensor]:
    """Returns the tensors, each after its ragged offsets."""
    ordered: dict[Tensor, None] = {}
    for tensor in reachable(graph, peer_stats=True):
        chain: dict[Tensor, None] = {}
        link: Tensor | None = tensor
        while link and link not in ordered and link not in chain:
            chain[link] = None
            link = link.ragged_offset
        ordered.update(dict.fromkeys(reversed(chain)))
    return list(ordered)
