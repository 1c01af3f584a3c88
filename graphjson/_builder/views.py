"""Adds views: NumPy's basic indexing, and those between packed tokens and a ragged batch."""

from collections.abc import Sequence, Sized
from numbers import Integral
from typing import Any

from graphjson._builder.editor import Editor
from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Node, Op, Tensor, label
from graphjson._ir.arguments import axes_of, graph_error, integer, wrong_value
from graphjson._ir.op import make_op
from graphjson._ir.operators import AxisKey, Key
from graphjson._ir.strides import packed, row_major
from graphjson._ops.layout import Reshape, Slice


def squeezing(tensor: Tensor, axes: int | Sequence[int]) -> Key:
    dropped = axes_of(len(tensor.dim), axes)
    if longer := [axis for axis in dropped if tensor.dim[axis] != 1]:
        raise _misfit(tensor, f"only an axis of extent 1 can be squeezed, not axis {min(longer)}")
    return tuple(0 if axis in dropped else slice(None) for axis in range(len(tensor.dim)))


def unsqueezing(tensor: Tensor, axes: int | Sequence[int]) -> Key:
    rank = len(tensor.dim) + (len(axes) if isinstance(axes, Sized) else 1)
    added = axes_of(rank, axes)
    return tuple(None if axis in added else slice(None) for axis in range(rank))


def index(editor: Editor, tensor: Tensor, key: Key, name: str) -> Tensor:
    """Adds at most two nodes: a SLICE, and a RESHAPE for axes of extent 1."""
    taken, dim, stride = _select(tensor, key)
    if dim == tensor.dim:
        return tensor
    folded = []
    while tensor.is_virtual and (view := editor.producer(tensor)) and (earlier := view.op.source_ranges(view, taken)):
        folded.append(view)
        tensor, taken = folded[-1]["X"], earlier

    nodes = []
    if tuple(map(len, taken)) != tensor.dim:
        slices = [(part.start, min(part.stop, extent)) for part, extent in zip(taken, tensor.dim, strict=True)]
        steps = [part.step for part in taken]
        nodes.append(_verified(editor, Slice, tensor, Tensor(), name, slices=slices, slice_strides=steps))
        tensor = nodes[-1]["Y"]
    if tensor.dim != dim:
        nodes.append(_verified(editor, Reshape, tensor, Tensor(dim, stride), name, reshape_mode="LOGICAL"))
        tensor = nodes[-1]["Y"]
    if nodes and name:
        tensor.name = f"{name}::Y"
    for node in nodes:
        editor.commit(node)
    editor.fold_away(folded)
    return tensor


def _select(tensor: Tensor, key: Key) -> tuple[list[range], Dims, Dims]:
    """Returns the indices taken on each axis of the tensor, and the extents and strides of the result."""
    taken: list[range] = []
    kept: list[tuple[int, int]] = []
    for part in _spelt_out(tensor, key):
        axis = len(taken)
        if part is None:
            kept.append((1, tensor.stride[axis] * tensor.dim[axis] if axis < len(tensor.dim) else 1))
            continue
        taken.append(_indices(tensor, axis, part))
        if isinstance(part, slice):
            kept.append((len(taken[axis]), tensor.stride[axis] * taken[axis].step))
    # The format has no rank 0.
    dim, stride = zip(*(kept or [(1, 1)]), strict=True)
    return taken, dim, stride


def _spelt_out(tensor: Tensor, key: Key) -> list[AxisKey]:
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    spare = len(tensor.dim) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise _misfit(tensor, "the key has more indices than there are axes" if spare < 0 else "the key has two `...`")
    position = ellipses[0] if ellipses else len(parts)
    parts[position : position + 1] = [slice(None)] * spare
    return parts


def _indices(tensor: Tensor, axis: int, part: AxisKey) -> range:
    extent = tensor.dim[axis]
    if isinstance(part, slice):
        bounds = (None if n is None else integer("a slice's bound", n) for n in (part.start, part.stop, part.step))
        start, stop, step = bounds
        if step is not None and step < 1:
            raise _misfit(tensor, f"the step on axis {axis} is {step}, and a SLICE only steps forward")
        taken = range(extent)[start:stop:step]
        if not taken:
            raise _misfit(tensor, f"the key takes nothing from axis {axis}, and no extent may be 0")
        return taken if len(taken) > 1 else range(taken.start, taken.start + 1)
    if isinstance(part, bool) or not isinstance(part, Integral):
        raise wrong_value("an index", part, "an integer, a slice, None or ...")
    if not -extent <= int(part) < extent:
        raise _misfit(tensor, f"the index {part} is outside axis {axis}")
    return range(int(part) % extent, int(part) % extent + 1)


def _misfit(tensor: Tensor, problem: str) -> GraphError:
    return graph_error(
        shapes.ATTRIBUTE_VALUE, f"{problem}: {label(tensor)} has dim {list(tensor.dim)}", "Correct the key."
    )


def as_ragged(editor: Editor, x: Tensor, offsets: Tensor, max_length: int, name: str) -> Tensor:
    if len(x.dim) != 3:
        message = f"{label(x)} has dim {list(x.dim)}, but as_ragged takes [tokens, heads, width]"
        raise graph_error(shapes.OPERAND_RANK, message, "Reshape it first.")
    _, heads, width = x.dim
    dim = (offsets.dim[0] - 1, heads, integer("max_length", max_length), width)
    # These strides only describe the values. The compiler reads them where they lie in x.
    result = Tensor(dim, packed(dim, (0, 2, 1, 3)), ragged_offset=offsets, ragged_offset_multiplier=heads * width)
    return _repacked(editor, x, result, name)


def as_packed(editor: Editor, x: Tensor, tokens: int, name: str) -> Tensor:
    if x.ragged_offset is None:
        raise graph_error(shapes.OPERAND_SHAPES, f"{label(x)} is not ragged", "Use transpose and reshape instead.")
    dim = (integer("tokens", tokens), x.dim[1], x.dim[3])
    return _repacked(editor, x, Tensor(dim, row_major(dim)), name)


def _repacked(editor: Editor, source: Tensor, result: Tensor, name: str) -> Tensor:
    result.name = name and f"{name}::Y"
    editor.commit(_verified(editor, Reshape, source, result, name, reshape_mode="LOGICAL"))
    return result


def _verified(editor: Editor, kind: type[Op], source: Tensor, result: Tensor, name: str, **attributes: Any) -> Node:
    """Returns a node, not yet committed, that makes `result` a virtual view of `source`."""
    result.data_type, result.is_virtual = source.data_type, True
    op = make_op(kind, attributes | {"compute_data_type": editor.graph.context.compute_data_type})
    editor.verify(node := Node(op, {"X": source}, {"Y": result}, name))
    return node
