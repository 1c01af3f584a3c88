"""How a tensor is stored, and making one an output."""

from typing import Literal, get_args

from graphjson._builder.calls import make_op
from graphjson._builder.defaults import choose_implementation
from graphjson._builder.editor import Editor, restored_on_error
from graphjson._ir.arguments import checked_type, integer, require_known, wrong_value
from graphjson._ir.dtypes import INDEX_TYPES, DataType, Reordering
from graphjson._ir.layouts import nesting
from graphjson._ir.op import Node
from graphjson._ir.strides import overlaps, packed
from graphjson._ir.tensor import Tensor
from graphjson._ops.block_scale import BlockScaleDequantize
from graphjson._ops.layout import Reshape, Slice, Transpose
from graphjson._ops.pointwise import Pointwise
from graphjson._verify import check

_STORAGE = ("data_type", "stride", "ragged_offset", "ragged_offset_multiplier", "reordering_type")


def set_storage(
    editor: Editor,
    tensor: Tensor,
    data_type: DataType | None,
    offsets: Tensor | Literal[False] | None,
    multiplier: int | None,
    reordering: Reordering | None,
) -> None:
    """Checks and sets what is given. Offsets of False make the tensor dense."""
    tensor.data_type = checked_type(data_type) or tensor.data_type
    if offsets is not None and offsets is not tensor.ragged_offset:
        tensor.ragged_offset = None if offsets is False else editor.own("ragged_offset", offsets)
        tensor.ragged_offset_multiplier = 1
    if multiplier is not None:
        tensor.ragged_offset_multiplier = integer("ragged_offset_multiplier", multiplier)
    if reordering is not None:
        require_known("reordering type", reordering, get_args(Reordering))
        tensor.reordering_type = reordering


def make_output(editor: Editor, tensor: Tensor, wanted: Tensor) -> Tensor:
    """`wanted` is a copy of the tensor, as the caller wants it stored."""
    wanted.is_virtual = False
    if wanted.stride is tensor.stride and not wanted.ragged_offset and overlaps(tensor.dim, tensor.stride):
        wanted.stride = packed(tensor.dim, nesting(tensor))
    changes = {key for key in _STORAGE if getattr(wanted, key) != getattr(tensor, key)}
    node = editor.producer.get(tensor)
    if node is None or not _can_write(node, changes) or (changes and editor.is_read(tensor)):
        return _copy(editor, tensor, wanted)
    with restored_on_error([tensor, node]):
        for key in (*changes, "name", "is_virtual"):
            setattr(tensor, key, getattr(wanted, key))
        if "ragged_offset_multiplier" in changes:
            choose_implementation(node)
        if tensor.ragged_offset is tensor:
            raise wrong_value("ragged_offset", tensor, "another tensor")
        for affected in editor.nodes_on(tensor):
            editor.verify(affected)
        if "ragged_offset" in changes and tensor.ragged_offset in editor.producer:
            check(editor.graph).require()  # the offsets might depend on this very node
    editor.revive(tensor)
    editor.commit_offsets(tensor)
    return tensor


def _can_write(node: Node, changes: set[str]) -> bool:
    """Whether the node can write the changed tensor, and gives the same values then."""
    op = node.op
    if isinstance(op, Reshape) and op.reshape_mode != "LOGICAL":
        return not changes
    if isinstance(op, Reshape | Slice | Transpose):
        return "data_type" not in changes
    return not isinstance(op, BlockScaleDequantize)


def _copy(editor: Editor, source: Tensor, result: Tensor) -> Tensor:
    result.uid, result.scalar, result.is_pass_by_value, result._kept = None, None, False, None
    if result.name and result.name == source.name:
        result.name += "::copy"
    is_wide = source.data_type in INDEX_TYPES or source.data_type == "DOUBLE"
    op = make_op(editor, Pointwise, {"mode": "IDENTITY", "compute_data_type": source.data_type if is_wide else "FLOAT"})
    node = Node(op, {"IN_0": source}, {"OUT_0": result})
    editor.verify(node)
    editor.commit(node)
    return result
