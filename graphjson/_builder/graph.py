"""The public Graph, and its methods that add tensors and nodes. Its base classes have the others."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Literal, Self

from graphjson import _builder
from graphjson._builder.editable import EditableGraph, Reference
from graphjson._builder.node_methods import NodeMethods
from graphjson._ir import Context, Tensor
from graphjson._ir.arguments import checked_dim, checked_name, checked_type, integer
from graphjson._ir.dtypes import DataTypeLike, Reordering
from graphjson._ir.graph import uids
from graphjson._ir.layouts import Layout, strides
from graphjson._ir.operators import Key
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops import KINDS
from graphjson._verify import check_graph, resolve


class Graph(NodeMethods, EditableGraph):
    """Nodes linked by the tensors that they share.

    Each node kind and pointwise mode is a method that adds a node and returns its outputs, which are virtual until
    `output` marks them. A call that would make the graph invalid raises GraphError and changes nothing. The first
    change to a loaded graph calls `infer`, and so does the first one after `nodes`, a node's ports or a tensor were
    edited by hand.

    Every node's method takes `name`, a label for the node and its outputs. Most take `data_type`, the type of the
    result, and `compute_data_type`. Those two default to the context's intermediate and compute types. Any type may
    be a name such as "BFLOAT16", or a type object of NumPy, PyTorch or cudnn-frontend.

    Args:
        io_data_type: The default type of inputs and outputs.
        intermediate_data_type: The default type of virtual tensors. A 16-bit model should name its own type here.
        compute_data_type: The default type of arithmetic.
        name: A label.

    Attributes:
        nodes: The nodes, in the order in which they are written.
        context: The defaults above, and the document's other graph-wide settings.
    """

    __module__ = "graphjson"
    __iter__ = None

    def __init__(
        self,
        *,
        io_data_type: DataTypeLike = "FLOAT",
        intermediate_data_type: DataTypeLike = "FLOAT",
        compute_data_type: DataTypeLike = "FLOAT",
        name: str = "",
    ) -> None:
        io, intermediate, compute = map(checked_type, (io_data_type, intermediate_data_type, compute_data_type))
        super().__init__(Context(io, intermediate, compute, checked_name(name)))

    # Building

    def tensor(
        self,
        dim: Sequence[int],
        name: str = "",
        *,
        data_type: DataTypeLike | None = None,
        layout: Layout | None = None,
        stride: Sequence[int] | None = None,
        ragged_offset: Tensor | None = None,
        ragged_offset_multiplier: int = 1,
        is_pass_by_value: bool = False,
        reordering_type: Reordering = "NONE",
        alignment: int = DEFAULT_ALIGNMENT,
    ) -> Tensor:
        """Adds an input and returns it. The arguments set the fields of `Tensor` that have the same names.

        Args:
            dim: The extents, in logical order whatever the layout.
            data_type: The element type. It defaults to `io_data_type`.
            layout: A name such as "NHWC", or the axes from outermost to innermost. The default is row-major, or
                "BSHD" for a ragged tensor.
            stride: The strides in elements, in place of `layout`.

        Raises:
            GraphError: The tensor would be invalid.
        """
        with self._editing() as editor:
            tensor = Tensor(checked_dim(dim), name=checked_name(name), is_pass_by_value=bool(is_pass_by_value))
            tensor.alignment = integer("alignment", alignment)
            stored = checked_type(data_type) or self.context.io_data_type
            _builder.storage.set_storage(
                editor, tensor, stored, ragged_offset, ragged_offset_multiplier, reordering_type
            )
            tensor.stride = strides(tensor.dim, layout, stride, is_ragged=tensor.ragged_offset is not None)
            return editor.add_input(tensor)

    def tensor_scalar(
        self,
        value: float,
        name: str = "",
        *,
        data_type: DataTypeLike | None = None,
        is_constant: bool = False,
    ) -> Tensor:
        """Adds a number that the graph holds, and returns it. Most methods also take a bare Python number.

        Args:
            data_type: INT32, INT64, FLOAT or DOUBLE. The default follows from the value and from the compute type.
            is_constant: Whether cuDNN compiles the value in, instead of taking it at launch.

        Raises:
            GraphError: The type cannot hold the value.
        """
        with self._editing() as editor:
            natural = _builder.scalars.natural_type(value, self.context.compute_data_type)
            stored: Any = checked_type(data_type) or natural
            tensor = _builder.scalars.scalar_tensor("value", value, stored, is_constant=is_constant)
            tensor.name = checked_name(name)
            return editor.add_input(tensor)

    def output(
        self,
        tensor: Reference,
        name: str | None = None,
        *,
        data_type: DataTypeLike | None = None,
        layout: Layout | None = None,
        stride: Sequence[int] | None = None,
        ragged_offset: Tensor | Literal[False] | None = None,
        ragged_offset_multiplier: int | None = None,
        reordering_type: Reordering | None = None,
    ) -> Tensor:
        """Marks a tensor as an output. The arguments after `data_type` are as in `tensor`, and None keeps what it has.

        Args:
            tensor: The tensor, its name or its uid.
            data_type: The stored type. It defaults to `io_data_type` for a new result that has no consumers and was
                given no type. Any other tensor keeps its type, so that inspecting it changes no result.
            ragged_offset: Other offsets, or False for a dense result of attention.

        Returns:
            The tensor, or a copy of it if it is an input or if its consumers need its present type or layout. Always
            use the returned tensor.

        Raises:
            GraphError: The output would be invalid.
        """
        with self._editing() as editor:
            source = editor.own("the tensor", tensor if isinstance(tensor, Tensor) else self[tensor])
            wanted = copy(source)
            wanted.name = source.name if name is None else checked_name(name)
            stored = checked_type(data_type)
            if source in self._untyped and not editor.is_used(source):
                stored = stored or self.context.io_data_type
            _builder.storage.set_storage(
                editor, wanted, stored, ragged_offset, ragged_offset_multiplier, reordering_type
            )
            if layout is not None or stride is not None or wanted.ragged_offset is not source.ragged_offset:
                wanted.stride = strides(wanted.dim, layout, stride, is_ragged=wanted.ragged_offset is not None)
            result = _builder.storage.make_output(editor, source, wanted)
        self._untyped.discard(result)
        return result

    def slice(self, x: Tensor, key: Key, *, name: str = "") -> Tensor:
        """SLICE: Returns `x[key]`, as NumPy means it. The format has no rank 0, so the smallest result has dim [1].

        Raises:
            GraphError: The key is out of range, selects nothing, or steps backward.
        """
        with self._editing() as editor:
            return _builder.views.index(editor, editor.own("X", x), key, checked_name(name))

    def squeeze(self, x: Tensor, axes: int | Sequence[int], *, name: str = "") -> Tensor:
        """Returns `x` without these axes. Raises GraphError unless each has extent 1."""
        with self._editing() as editor:
            return self.slice(x, _builder.views.squeezing(editor.own("X", x), axes), name=name)

    def unsqueeze(self, x: Tensor, axes: int | Sequence[int], *, name: str = "") -> Tensor:
        """Returns `x` with new axes at these positions of the result. Raises GraphError for a bad position."""
        with self._editing() as editor:
            return self.slice(x, _builder.views.unsqueezing(editor.own("X", x), axes), name=name)

    def split(self, x: Tensor, sizes: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
        """Returns consecutive slices of `x` along an axis, as `torch.split` does.

        Args:
            sizes: The extent of each slice, or one extent for all but the last, which takes what is left.

        Raises:
            GraphError: The sizes do not add up to the axis.
        """
        with self._editing() as editor:
            return _builder.composites.split(self, editor.own("X", x), sizes, axis)

    def silu(self, x: Tensor, *, name: str = "") -> Tensor:
        """Returns x * sigmoid(x), which is the mode SWISH_FWD."""
        return self.swish(x, name=name)

    def softmax(self, x: Tensor, axis: int = -1, *, name: str = "") -> Tensor:
        """Returns the softmax of a dense tensor along an axis. It adds five nodes, which work in FLOAT or DOUBLE."""
        with self._editing() as editor, editor.atomically():
            return _builder.composites.softmax(self, editor.own("X", x), axis, name)

    def as_ragged(self, x: Tensor, cu_seqlens: Tensor, max_length: int, *, name: str = "") -> Tensor:
        """Views packed tokens as a ragged batch, for attention. No data moves.

        Args:
            x: The tokens, [tokens, heads, width], with any strides. Rows past the last offset are not read.
            cu_seqlens: The first token of each sequence, and then the end: INT32 or INT64, of dim [batch + 1].
            max_length: The most tokens that one sequence may have.

        Returns:
            A ragged tensor of dim [batch, heads, max_length, width].

        Raises:
            GraphError: An argument has another shape or type.
        """
        with self._editing() as editor:
            operands = editor.own("X", x), editor.own("cu_seqlens", cu_seqlens)
            return _builder.views.as_ragged(editor, *operands, max_length, checked_name(name))

    def as_packed(self, x: Tensor, tokens: int, *, name: str = "") -> Tensor:
        """Views a ragged batch as packed tokens, for norms and matmuls. No data moves if a node computes `x`.

        Args:
            x: A ragged tensor, [batch, heads, max_length, width].
            tokens: The capacity. Rows past the last offset are undefined, and offsets past it are refused at the call.

        Returns:
            A dense tensor of dim [tokens, heads, width].

        Raises:
            GraphError: `x` is not ragged.
        """
        with self._editing() as editor:
            return _builder.views.as_packed(editor, editor.own("X", x), tokens, checked_name(name))

    def _apply(self, tag: str, arguments: dict[str, Any]) -> Any:
        functions = _builder.callbacks.given(arguments) if "score_mod" in arguments else {}
        with self._editing() as editor, editor.atomically():
            if arguments.get("positions") is not None:
                return _builder.composites.rotate_at_positions(editor, self, KINDS[tag], arguments)
            _builder.composites.adapt_operands(self, KINDS[tag], arguments)
            node, untyped = _builder.calls.add_node(editor, tag, arguments)
        if functions:
            node = _builder.callbacks.add_callbacks(self, node, functions)
        self._untyped.update(untyped)
        return _builder.calls.results(node)

    def _pointwise(self, mode: str, arguments: dict[str, Any], *operands: Tensor | float) -> Any:
        return self._apply("POINTWISE", arguments | _builder.calls.pointwise_arguments(mode, operands))

    # The graph as a whole

    def _repr_svg_(self) -> str | None:
        """Draws the graph in a notebook. One that is empty, or too large to lay out, is shown as text."""
        from graphjson._show.layers import TooLarge
        from graphjson._show.picture import Picture
        from graphjson._show.svg import as_svg

        try:
            return as_svg(Picture(check_graph(self).analysis.resolved)) if self.nodes else None
        except TooLarge:
            return None

    def fingerprint(self) -> str:
        """Returns a hash of the graph's meaning as 64 hex digits. Raises GraphError if the graph is invalid.

        Uids, names, the order of the nodes and whatever is left to inference do not change it.
        """
        from graphjson._analysis.canonical import canonical

        return canonical(resolve(self)).fingerprint

    def subgraph(
        self, *, outputs: Reference | Iterable[Reference], inputs: Reference | Iterable[Reference] = ()
    ) -> Self:
        """Returns a new graph of the nodes that compute `outputs` from `inputs`. Names and uids carry over.

        Raises:
            GraphError: An output is not computed by a node, or the outputs do not depend on one of the inputs.
        """
        from graphjson._passes.subgraph import subgraph_of

        part, copies = self.clone()
        for tensor, uid in uids(copies.values()).items():
            tensor.uid = uid
        part._untyped.clear()
        with part._editing() as editor:
            starts, ends = (part._tensors(copies.get(key, key) for key in _each(keys)) for keys in (inputs, outputs))
            subgraph_of(editor, starts, ends)
        part.infer()
        for tensor in ends:
            part.output(tensor)
        return part


def _each(references: Reference | Iterable[Reference]) -> Iterable[Any]:
    return references if isinstance(references, Iterable) and not isinstance(references, str) else [references]
