"""The rules of resizing that tied axes and inference do not cover: derived inputs, declared shapes and attributes.

`old` is always the node as it was before the resize.
"""

from collections.abc import Iterator
from math import prod

from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Node, Role, Tensor, connected, operand, present, shaped, title
from graphjson._ir.arguments import graph_error
from graphjson._ir.layouts import nesting
from graphjson._ir.ports import Axis
from graphjson._ir.strides import packed, same_layout
from graphjson._ops import Opaque
from graphjson._ops.attention import Attention, mx_block, page_tables
from graphjson._ops.attention.ports import KEYS, K, V
from graphjson._ops.block_scale import BlockScaling, block_counts
from graphjson._ops.common import Y
from graphjson._ops.convolution import Convolution, Resample
from graphjson._ops.layout import Reshape, Slice, packed_view
from graphjson._ops.norm import INV_VARIANCE, MEAN, SCALE, ForwardNorm
from graphjson._ops.reduction import Reduction
from graphjson._passes.resize.extents import Extents

#: F8_128x4 pads a matrix of scales to these multiples.
_TILE_ROWS, _TILE_BLOCKS = 128, 4


def apply_rules(extents: Extents, old: Node, node: Node) -> None:
    op = old.op
    if isinstance(op, Attention):
        _attention(extents, op, old, node)
    elif isinstance(op, Convolution):
        _convolution(extents, op, old, node)
    elif view := packed_view(node):
        # No batch needs more tokens than its longest sequences hold.
        if (was := packed_view(old)) and view.ragged.dim != was.ragged.dim:
            extents.propose(view.packed, 0, min(view.packed.dim[0], view.ragged.dim[0] * view.ragged.dim[2]))
    elif isinstance(op, Reshape):
        _reshape(extents, old, node)
    elif isinstance(op, BlockScaling):
        _scales(extents, node["scale"], old["X"].dim, node["X"].dim, op.block(old))
    elif isinstance(op, Slice):
        # A slice that ran over a whole axis still does.
        per_axis = zip(op.slices, old["X"].dim, node["X"].dim, strict=True)
        set_attributes(node, slices=tuple((0, new) if part == (0, was) else part for part, was, new in per_axis))


def set_attributes(node: Node, **attributes: object) -> None:
    node.op = node.op.model_copy(update=attributes)


def _attention(extents: Extents, op: Attention, old: Node, node: Node) -> None:
    was = op.sizes(old)
    batch, heads, queries, _ = node["Q"].dim
    for port in (K, V):
        if old[port].dim[1] == was.heads:
            extents.propose(node[port], 1, heads)
    keys = _paged_keys(extents, old, node, was.key_length)
    sizes = was._replace(query_length=queries, key_length=keys)
    for port, tensor in connected(node):
        for position, axis in enumerate(port.axes):
            if isinstance(axis, Axis) and axis.tile > 1:
                extents.propose(tensor, position, axis.length(getattr(sizes, axis.name)))
        if port.role is Role.BLOCK_SCALE and port.like:
            _scales(extents, tensor, old[port.like].dim, node[port.like].dim, mx_block(node, port))
    totals = {"max_total_seq_len_q": (was.query_length, queries), "max_total_seq_len_kv": (was.key_length, keys)}
    for name, (before, after) in totals.items():
        if getattr(op, name) is not None and (was.batch, before) != (batch, after):
            set_attributes(node, **{name: batch * after})


def _paged_keys(extents: Extents, old: Node, node: Node, before: int) -> int:
    """Returns the keys' new length, and cuts the page tables to it."""
    paged = page_tables(node).items()
    given = [node[table].dim[2] * node[pool].dim[2] for pool, table in paged if node[table].dim[2] != old[table].dim[2]]
    keys = extents.decided.get((node, (KEYS.name, before)), min(given, default=before))
    if paged and keys != before:
        extents.decide((node, (KEYS.name, before)), keys)
        set_attributes(node, max_seq_len_kv=keys)
    for pool, table in paged:
        if keys != before or node[pool].dim[2] != old[pool].dim[2]:
            extents.propose(node[table], 2, -(-keys // node[pool].dim[2]))
    return keys


def size_pools(extents: Extents, old: Node, node: Node) -> None:
    """Gives a paged cache whose table has changed one page for each entry. The table must be final."""
    for pool, table in page_tables(node).items():
        if node[table].dim != old[table].dim:
            extents.propose(node[pool], 0, prod(node[table].dim))


def scale_multiple(scale: Tensor, axis: int, block: Dims) -> int:
    """Returns the multiple that an axis of block scales is padded to."""
    is_padded = scale.reordering_type == "F8_128x4" and axis >= len(block) - 2
    return 1 if not is_padded else _TILE_BLOCKS if block[axis] > 1 else _TILE_ROWS


def _scales(extents: Extents, scale: Tensor, before: Dims, after: Dims, block: Dims) -> None:
    for axis, count in enumerate(block_counts(after, block)):
        if after[axis] != before[axis]:
            multiple = scale_multiple(scale, axis, block)
            extents.propose(scale, axis, -(-count // multiple) * multiple)


def _convolution(extents: Extents, op: Convolution, old: Node, node: Node) -> None:
    image, weight, result = op.operands
    groups = old[image].dim[1] // old[weight].dim[1]
    if old[weight].dim[1] > 1:  # a depthwise filter stays so; any other keeps its number of groups
        extents.propose(node[weight], 1, node[image].dim[1] // groups)
    for axis, step in enumerate(op.stride, start=2):
        if (result_axis := (node[result], axis)) in extents.decided and node[weight].dim[2:] == old[weight].dim[2:]:
            growth = extents.decided[result_axis] - old[result].dim[axis]
            extents.propose(node[image], axis, old[image].dim[axis] + growth * step)
    for axis, extent in list(enumerate(op.forward_dim(node)))[2:]:
        extents.propose(node[result], axis, extent)


def _groups(old: Node) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of X's axes and of Y's that held the same elements. Axes of extent 1 are in none."""
    is_logical = vars(old.op)["reshape_mode"] == "LOGICAL"
    remaining = [
        [axis for axis in (range(len(tensor.dim)) if is_logical else nesting(tensor)) if tensor.dim[axis] > 1]
        for tensor in (old["X"], old["Y"])
    ]
    dims = old["X"].dim, old["Y"].dim
    while remaining[0]:
        runs: tuple[list[int], list[int]] = [], []
        counts = [1, 1]
        while not runs[0] or counts[0] != counts[1]:
            side = int(counts[1] < counts[0])
            runs[side].append(remaining[side].pop(0))
            counts[side] *= dims[side][runs[side][-1]]
        yield runs


def _reshape(extents: Extents, old: Node, node: Node) -> None:
    for runs in _groups(old):
        sides = list(zip((node["X"], node["Y"]), runs, strict=True))
        counts = [prod(tensor.dim[axis] for axis in run) for tensor, run in sides]
        undecided = [[axis for axis in run if (tensor, axis) not in extents.decided] for tensor, run in sides]
        for side in (1, 0):
            tensor, wanted = sides[side][0], counts[1 - side]
            is_led = len(undecided[1 - side]) < len(runs[1 - side])
            if is_led and len(undecided[side]) == 1:
                extent, spare = divmod(wanted * tensor.dim[undecided[side][0]], counts[side])
                if not spare:
                    extents.propose(tensor, undecided[side][0], extent)
                break


def refuse_ambiguous(extents: Extents, old: Node, node: Node) -> None:
    """Raises where the document does not say what a changed node should mean, though validation would pass it."""
    op = node.op
    if isinstance(op, Opaque):
        raise _ambiguous(node, "graphjson does not know the node, so its tensors cannot be resized")
    if isinstance(op, Resample) and op.interpolates and node["X"].dim[2:] != old["X"].dim[2:]:
        raise _ambiguous(node, "the document does not hold the factor by which it scales")
    if isinstance(op, Reshape) and not packed_view(node):
        _refuse_reshape(op, old, node)
    if isinstance(op, Reduction) or (isinstance(op, ForwardNorm) and SCALE not in node):
        for port, result in present(node, *((Y,) if isinstance(op, Reduction) else (MEAN, INV_VARIANCE))):
            for axis, extent in enumerate(node["X"].dim):
                if old["X"].dim[axis] == 1 < extent and (result, axis) not in extents.decided:
                    problem = f"axis {axis} had extent 1, so nothing says whether it is reduced"
                    raise _ambiguous(node, problem, f"Give {operand(node, port)} its new dim too.")


def _refuse_reshape(op: Reshape, old: Node, node: Node) -> None:
    source, result = node["X"], node["Y"]
    for ours, theirs in _groups(old):
        if prod(source.dim[axis] for axis in ours) != prod(result.dim[axis] for axis in theirs):
            problem = f"{shaped(node, 'X')} and {shaped(node, 'Y')}, and nothing says which axes should make up for it"
            raise _ambiguous(node, problem, "Give both their new dim.")
    is_packed = all(same_layout(t.dim, t.stride, packed(t.dim, nesting(t))) for t in (old["X"], old["Y"]))
    if op.reshape_mode != "LOGICAL" and not is_packed:
        raise _ambiguous(node, "it views memory that has gaps or repeats, so other extents would read other elements")


def _ambiguous(node: Node, problem: str, help: str = "Cut the node off with Graph.subgraph first.") -> GraphError:
    return graph_error(shapes.OUTPUT_SHAPE, f"{title(node)}: {problem}", help)
