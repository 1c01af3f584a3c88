"""The two views between tokens that are packed as [tokens, heads, width] and a ragged batch."""

from graphjson._builder.editor import Editor
from graphjson._builder.indexing import verified_view
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Tensor, label
from graphjson._ir.arguments import graph_error, integer
from graphjson._ir.strides import packed, row_major
from graphjson._ops.layout import Reshape


def as_ragged(editor: Editor, x: Tensor, offsets: Tensor, max_length: int, name: str) -> Tensor:
    if len(x.dim) != 3:
        message = f"{label(x)} has dim {list(x.dim)}, but as_ragged takes [tokens, heads, width]"
        raise graph_error(shapes.OPERAND_RANK, message, "Reshape it first.")
    _, heads, width = x.dim
    dim = (offsets.dim[0] - 1, heads, integer("max_length", max_length), width)
    # These strides only describe the values. The compiler reads them where they lie in x.
    result = Tensor(dim, packed(dim, (0, 2, 1, 3)), ragged_offset=offsets, ragged_offset_multiplier=heads * width)
    return _view(editor, x, result, name)


def as_packed(editor: Editor, x: Tensor, tokens: int, name: str) -> Tensor:
    if x.ragged_offset is None:
        raise graph_error(shapes.OPERAND_SHAPES, f"{label(x)} is not ragged", "Use transpose and reshape instead.")
    dim = (integer("tokens", tokens), x.dim[1], x.dim[3])
    return _view(editor, x, Tensor(dim, row_major(dim)), name)


def _view(editor: Editor, source: Tensor, result: Tensor, name: str) -> Tensor:
    result.name = name and f"{name}::Y"
    editor.commit(verified_view(editor, Reshape, source, result, name, reshape_mode="LOGICAL"))
    return result
