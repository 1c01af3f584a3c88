"""Sets how a tensor is stored, and makes it an output."""

from typing import Literal, get_args

from graphjson._builder.editor import Editor, restored_on_error
from graphjson._ir import DataType, Node, Tensor
from graphjson._ir.arguments import integer, require_known, wrong_value
from graphjson._ir.dtypes import INDEX_TYPES, Reordering
from graphjson._ir.layouts import nesting
from graphjson._ir.strides import overlaps, packed
from graphjson._ops.attention import choose_implementation
from graphjson._ops.layout import packed_view
from graphjson._ops.pointwise import Pointwise
from graphjson._verify import check_graph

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
    tensor.data_type = data_type or tensor.data_type
    if offsets is not None and offsets is not tensor.ragged_offset:
        tensor.ragged_offset = None if offsets is False else editor.own("ragged_offset", offsets)
        tensor.ragged_offset_multiplier = 1
    if multiplier is not None:
        tensor.ragged_offset_multiplier = integer("ragged_offset_multiplier", multiplier)
    if reordering is not None:
        require_known("reordering type", reordering, get_args(Reordering))
        tensor.reordering_type = reordering


def make_output(editor: Editor, tensor: Tensor, wanted: Tensor) -> Tensor:
    """Makes the tensor an output that is stored as `wanted` is, or else appends a copy that is."""
    wanted.is_virtual = False
    if wanted.stride is tensor.stride and not wanted.ragged_offset and overlaps(tensor.dim, tensor.stride):
        wanted.stride = packed(tensor.dim, nesting(tensor))
    changes = {key for key in _STORAGE if getattr(wanted, key) != getattr(tensor, key)}
    node = editor.producer(tensor)
    if node is None or not _can_write(node, changes) or (changes and editor.is_used(tensor)):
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
        if "ragged_offset" in changes and tensor.ragged_offset and editor.producer(tensor.ragged_offset):
            check_graph(editor.graph).require()  # the offsets might depend on this very node
    editor.revive(tensor)
    editor.commit_offsets(tensor)
    return tensor


def _can_write(node: Node, changes: set[str]) -> bool:
    """Returns whether the node can write the changed tensor, and gives the same values then."""
    op = node.op
    if op.reads_memory():
        return not changes
    if packed_view(node):
        return not changes or (changes == {"stride"} and not node["Y"].ragged_offset)
    if op.is_view:
        return "data_type" not in changes
    return not op.has_virtual_result


def _copy(editor: Editor, source: Tensor, result: Tensor) -> Tensor:
    result.uid, result.scalar, result.is_pass_by_value, result._extra = None, None, False, None
    if result.name and result.name == source.name:
        result.name += "::copy"
    is_wide = source.data_type in INDEX_TYPES or source.data_type == "DOUBLE"
    op = Pointwise(mode="IDENTITY", compute_data_type=source.data_type if is_wide else "FLOAT")
    node = Node(op, {"IN_0": source}, {"OUT_0": result})
    editor.verify(node)
    editor.commit(node)
    return result
