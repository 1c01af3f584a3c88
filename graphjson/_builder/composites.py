"""Builder calls that add several nodes, or that reshape an operand into the form which its node takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING, Any

from graphjson._builder.conventions import parameter
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Dims, Op, Port, Role, Tensor, label
from graphjson._ir.arguments import axes_of, graph_error, integer, integers, wrong_value
from graphjson._ops.matmul import B

if TYPE_CHECKING:
    from graphjson._builder.editor import Editor
    from graphjson._builder.graph import Graph


def adapt_operands(graph: Graph, kind: type[Op], arguments: dict[str, Any]) -> None:
    """Puts a reshaped view in place of each operand that is given with fewer axes, as PyTorch takes it."""
    ports = [port for port in kind.inputs if isinstance(arguments.get(parameter(port)), Tensor)]
    if len(ports) < 2:
        return
    rank = len(arguments[parameter(ports[0])].dim)
    for port in ports[1:]:
        tensor = arguments[parameter(port)]
        if len(tensor.dim) < rank and not tensor.ragged_offset and (dim := _widened(kind, port, tensor.dim, rank)):
            arguments[parameter(port)] = _with_unit_axes(graph, tensor, dim)


def _widened(kind: type[Op], port: Port, dim: Dims, rank: int) -> Dims | None:
    padded = (1,) * (rank - len(dim)) + dim
    if port.role is Role.PAGE_TABLE and len(dim) == 2:
        return dim[0], 1, dim[1], 1
    if port is B:
        return padded if len(dim) == 2 else None
    if not kind.is_normalization or kind.is_backward or port.scalar:
        return None
    if kind.data_axes == "channels":
        return (1, *dim, *(1,) * (rank - 2)) if len(dim) == 1 else None
    return padded


def _with_unit_axes(graph: Graph, tensor: Tensor, dim: Dims) -> Tensor:
    """Reshapes to a dim that only adds axes of extent 1, and keeps the strides of the others."""
    longer = [(extent, step) for extent, step in zip(tensor.dim, tensor.stride, strict=True) if extent > 1]
    stride, reach = [], 1
    for extent in reversed(dim):
        stride.append(longer.pop()[1] if extent > 1 else reach)
        reach = max(reach, stride[-1] * extent)
    return graph.reshape(tensor, dim, stride=stride[::-1])


def resolve_dim(source: Tensor, dim: object) -> Dims:
    """Replaces a -1 in a reshape's dim by the extent that the others leave."""
    extents = integers("dim", dim)
    if -1 not in extents:
        return extents
    known = -prod(extents)
    if extents.count(-1) > 1 or known < 1 or prod(source.dim) % known:
        message = f"no one extent for -1 in {list(extents)} fits {label(source)}, which has dim {list(source.dim)}"
        raise graph_error(shapes.OUTPUT_SHAPE, message, "Use -1 once, beside extents that divide the elements.")
    return tuple(prod(source.dim) // known if extent == -1 else extent for extent in extents)


def softmax(graph: Graph, x: Tensor, axis: int, name: str) -> Tensor:
    (axis,) = axes_of(len(x.dim), [axis])
    wide: dict[str, Any] = dict.fromkeys(("data_type", "compute_data_type"), _precision(x))
    weights = graph.exp(graph.sub(x, graph.reduction(x, "MAX", axes=axis, **wide), **wide), **wide)
    total = graph.reduction(weights, "ADD", axes=axis, **wide)
    return graph.div(weights, total, compute_data_type=_precision(x), name=name)


def _precision(tensor: Tensor) -> Any:
    return "DOUBLE" if tensor.data_type == "DOUBLE" else "FLOAT"


def split(graph: Graph, x: Tensor, sizes: int | Sequence[int], axis: int) -> tuple[Tensor, ...]:
    (axis,) = axes_of(len(x.dim), [axis])
    extent = x.dim[axis]
    if isinstance(sizes, Sequence):
        extents = integers("sizes", sizes)
        if sum(extents) != extent or min(extents) < 1:
            raise wrong_value("sizes", sizes, f"positive, and add up to {extent}")
        bounds = list(accumulate(extents, initial=0))
    elif (size := integer("sizes", sizes)) < 1:
        raise wrong_value("sizes", sizes, "positive")
    else:
        bounds = [*range(0, extent, size), extent]
    return tuple(x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in pairwise(bounds))


def rotate_at_positions(editor: Editor, graph: Graph, kind: type[Op], arguments: dict[str, Any]) -> Tensor:
    """Adds RoPE at given positions. All tokens form one sequence, whose angles are position times frequency."""
    source = parameter(kind.inputs.required[0])
    x, positions, frequencies = (editor.own(key, arguments.pop(key)) for key in (source, "positions", "freqs"))
    tokens = x.dim[:1] if len(x.dim) == 3 else x.dim[:3:2]
    if len(x.dim) not in (3, 4) or positions.dim not in (tokens, tokens[:1]):
        message = f"{label(x)} has dim {list(x.dim)}, and its positions have dim {list(positions.dim)}"
        help = "Give [tokens] for [tokens, heads, width], and [batch] or [batch, length] for a tensor of rank 4."
        raise graph_error(shapes.OPERAND_SHAPES, message, help)
    rotated = integer("rope_dim", arguments["rope_dim"]) or x.dim[-1]
    if prod(frequencies.dim) != frequencies.dim[-1] or rotated not in (frequencies.dim[-1], 2 * frequencies.dim[-1]):
        message = f"with positions, freqs holds {rotated // 2} frequencies, but it has dim {list(frequencies.dim)}"
        raise graph_error(shapes.OPERAND_SHAPES, message, "Give each pair's angle for one position, not a table.")

    wide: dict[str, Any] = dict.fromkeys(("data_type", "compute_data_type"), _precision(frequencies))
    by_token = x if len(x.dim) == 3 else graph.transpose(x, (0, 2, 1, 3))
    if positions.dim != tokens and tokens[1] > 1:  # each sequence's tokens count on from its first position
        first = graph.reshape(positions, (tokens[0], 1, 1, 1))
        positions = graph.add(first, graph.gen_index(by_token[:1, :, :1, :1], 1, **wide), **wide)
    if frequencies.dim[-1] != rotated:
        frequencies = graph.concatenate([frequencies] * 2, axis=-1, data_type=frequencies.data_type)
    angles = graph.mul(graph.reshape(positions, (-1, 1, 1, 1)), graph.reshape(frequencies, (1, 1, 1, -1)), **wide)

    sequence = graph.transpose(graph.reshape(by_token, (1, -1, x.dim[1], x.dim[-1])), (0, 2, 1, 3))
    # Views keep their input's type, so the result has x's unless the caller names one.
    arguments |= {source: sequence, "freqs": angles, "data_type": arguments["data_type"] or x.data_type}
    result = graph.reshape(graph.transpose(graph._apply(kind.tag, arguments), (0, 2, 1, 3)), by_token.dim)
    return result if len(x.dim) == 3 else graph.transpose(result, (0, 2, 1, 3))
