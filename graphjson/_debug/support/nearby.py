"""Looks for the smallest change to a refused graph that cuDNN builds, since its own reasons seldom name the cause.

The changes are tried in this order:
- Round one extent up to a multiple of 8, or of 16 bytes. For attention, also try a head size of 128.
- Turn off the deterministic algorithm, compute in FLOAT, or align to 16 bytes.
- Give one broadcast operand its full size, or one tensor another layout or type.
- Give every tensor another layout, or change all the data of one type to another.
- Round up all extents together, or combine a new layout with that or with a new type.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from graphjson._api import loads
from graphjson._backends.cudnn.compiler.engine_choice import build_first_sound, why_avoided
from graphjson._backends.cudnn.compiler.subgraphs import extract
from graphjson._backends.cudnn.frontend.engines import list_engines
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._builder.graph import Graph
from graphjson._diagnostics import GraphError, abridged, listing
from graphjson._ir import (
    DataType,
    Dims,
    Node,
    Role,
    Tensor,
    connected,
    element_count,
    label,
    tensors_of,
    title,
    type_of,
)
from graphjson._ir.dtypes import BITS, INDEX_TYPES
from graphjson._ir.node import set_attributes
from graphjson._ir.strides import axis_order, channels_last, packed, row_major, same_layout
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._verify import resolve

#: A support query takes milliseconds, and a build a second or more.
_MOST_QUERIES, _MOST_BUILDS, _MOST_NODES = 64, 6, 32
_USUAL_TYPES: tuple[DataType, ...] = ("HALF", "BFLOAT16", "FLOAT")


class _Change(NamedTuple):
    #: Says what was changed, following "with".
    text: str
    #: Changes a copy of the graph, in which tensors have the same uids.
    apply: Callable[[Graph], None]
    #: The whole sentence, where the usual one would be clumsy.
    sentence: str = ""


def smallest_change(document: str, culprit: int, target: Target) -> str | None:
    """Describes the first of a bounded list of changes that builds. `culprit` is the position of the refused node."""
    graph, builds = loads(document), 0
    for change in islice(_changes(graph, graph.nodes[culprit]), _MOST_QUERIES * (len(graph.nodes) <= _MOST_NODES)):
        try:
            change.apply(copy := loads(document))
            changed = resolve(copy)
            if builds == _MOST_BUILDS or why_avoided(changed.nodes, target.stack):
                continue
            lowered = list_engines(extract(changed.nodes, changed.context, as_written=True).graph, target)
            builds += 1
            build_first_sound(lowered, changed.nodes, target.stack)
        except (GraphError, Refusal):
            continue
        return change.sentence or f"it builds with {change.text}"
    return None


def _changes(graph: Graph, culprit: Node) -> Iterator[_Change]:
    """Yields changes to one thing, then changes to many tensors, and last pairs of those."""
    # cuDNN often refuses an epilogue for the sake of its root op's operands.
    suspects = list(dict.fromkeys([culprit, *(node for node in graph.nodes if not node.op.converts_operands)]))[:2]
    operands = list(dict.fromkeys(t for node in suspects for t in tensors_of(node) if t.data_type not in INDEX_TYPES))
    paddings = [change for node in suspects for change in _paddings(node)]
    wholes = [list(_all_layouts(graph)), list(_all_types(graph))]
    yield from paddings
    yield from _options(graph, culprit)
    yield from chain(_broadcasts(culprit), _single_layouts(operands), _single_types(operands), *wholes)
    if len(paddings) > 1:
        yield (padded := _together(paddings))
        paddings = [padded]
    for layout in wholes[0]:
        yield from (_together([layout, other]) for other in (*paddings, *wholes[1]))


def _together(changes: Sequence[_Change]) -> _Change:
    def apply(graph: Graph) -> None:
        for change in changes:
            change.apply(graph)

    return _Change(listing([change.text for change in changes]), apply)


def _setting(tensors: Sequence[Tensor], text: str, **fields: Callable[[Tensor], object]) -> _Change:
    """Makes a change that sets fields of the tensors, each to a function of its tensor."""

    def apply(graph: Graph) -> None:
        uids = {tensor.uid for tensor in tensors}
        for tensor in (tensor for tensor in graph.tensors if tensor.uid in uids):
            for key, value in fields.items():
                setattr(tensor, key, value(tensor))

    named = [tensor for tensor in tensors if not tensor.is_virtual] or tensors
    return _Change(f"{listing(abridged(list(map(label, named)), 4))} {text}", apply)


def _paddings(node: Node) -> Iterator[_Change]:
    """Rounds each extent that kernels read in vectors up to 16 bytes, and tries attention's usual head size."""
    seen = set()
    for port, tensor in connected(node, Role.DATA, Role.WEIGHT):
        if port not in node.inputs or len(tensor.dim) < 2:
            continue
        last = len(tensor.dim) - 1
        if node.op.data_axes == "channels":
            nouns = {1: "channels"} if port.role is Role.DATA else {0: "filters"}
        elif node.op.data_axes == "heads":
            nouns = {3: "features in a head"}
        elif node.op.is_contraction:
            nouns = {last: "columns", last - 1: "rows"}
        else:
            nouns = {axis: "elements" for axis, step in enumerate(tensor.stride) if step == 1 and tensor.dim[axis] > 1}
        for axis, noun in nouns.items():
            extent, multiple = tensor.dim[axis], max(8, 128 // BITS[type_of(tensor)])
            wanted = 128 if node.op.is_attention else -(-extent // multiple) * multiple
            if wanted != extent and (noun, extent) not in seen:
                seen.add((noun, extent))
                yield _resizing(tensor, axis, wanted, noun)


def _resizing(tensor: Tensor, axis: int, extent: int, noun: str) -> _Change:
    dim = [extent if other == axis else None for other in range(len(tensor.dim))]
    sentence = f"{tensor.dim[axis]} {noun} are refused; {extent} build, on axis {axis} of {label(tensor)}"
    text = f"{extent} {noun} in {label(tensor)} in place of {tensor.dim[axis]}"
    return _Change(text, lambda graph: graph.resize({tensor.uid: dim}), sentence)


def _options(graph: Graph, culprit: Node) -> Iterator[_Change]:
    def setting(nodes: list[Node], key: str, value: object, text: str) -> _Change:
        def apply(copy: Graph) -> None:
            for node in (copy.nodes[graph.nodes.index(node)] for node in nodes):
                set_attributes(node, **{key: value})

        return _Change(f"{key} {text} in {listing(abridged(list(map(title, nodes)), 3))}", apply)

    if getattr(culprit.op, "is_deterministic_algorithm", False):
        yield setting([culprit], "is_deterministic_algorithm", False, "false")
    if narrow := [node for node in graph.nodes if node.op.own_compute_type() in _USUAL_TYPES[:2]]:
        yield setting(narrow, "compute_data_type", "FLOAT", "FLOAT")
    if unaligned := [tensor for tensor in graph.tensors if tensor.alignment < DEFAULT_ALIGNMENT]:
        yield _setting(unaligned, "aligned to 16 bytes", alignment=lambda _: DEFAULT_ALIGNMENT)


def _broadcasts(node: Node) -> Iterator[_Change]:
    if node.op.is_elementwise:
        (result,) = node.outputs.values()
        for tensor in node.inputs.values():
            if tensor.dim != result.dim and not (tensor.is_virtual or tensor.is_pass_by_value):
                text = f"of dim {list(result.dim)}, and not broadcast from {list(tensor.dim)}"
                yield _setting([tensor], text, dim=lambda _: result.dim, stride=lambda _: result.stride)


def _column_major(tensor: Tensor) -> Dims:
    *outer, rows, columns = range(len(tensor.dim))
    return packed(tensor.dim, (*outer, columns, rows))


_LAYOUTS: dict[str, Callable[[Tensor], Dims]] = {
    "packed": lambda tensor: packed(tensor.dim, axis_order(tensor.stride)),
    "row-major": lambda tensor: row_major(tensor.dim),
    "channels-last": lambda tensor: channels_last(tensor.dim),
    "column-major": _column_major,
}


def _is_restridable(tensor: Tensor) -> bool:
    is_plain = tensor.ragged_offset is None and tensor.reordering_type == "NONE"
    return is_plain and len(tensor.dim) > 1 and element_count(tensor) > 1


def _single_layouts(tensors: Sequence[Tensor]) -> Iterator[_Change]:
    for tensor in (tensor for tensor in tensors if _is_restridable(tensor) and not tensor.is_virtual):
        tried = [tensor.stride]
        for name, layout in _LAYOUTS.items():
            is_usual = name != ("column-major" if len(tensor.dim) > 3 else "channels-last")
            if is_usual and not any(same_layout(tensor.dim, layout(tensor), stride) for stride in tried):
                tried.append(layout(tensor))
                yield _setting([tensor], f"{name}, with stride {list(layout(tensor))}", stride=layout)


def _all_layouts(graph: Graph) -> Iterator[_Change]:
    tensors = list(filter(_is_restridable, graph.tensors))
    for name in ("packed", "channels-last", "row-major"):
        layout = _LAYOUTS[name]
        if moved := [tensor for tensor in tensors if not same_layout(tensor.dim, tensor.stride, layout(tensor))]:
            # Axes of extent 1 do not move, but cuDNN reads a layout from their strides too.
            yield _Change(_setting(moved, name).text, _setting(tensors, name, stride=layout).apply)


def _retyping(tensors: Sequence[Tensor], data_type: DataType) -> _Change:
    text = f"as {data_type} in place of {tensors[0].data_type}"
    return _setting(tensors, text, data_type=lambda _: data_type, scalar=lambda _: None)


def _single_types(tensors: Sequence[Tensor]) -> Iterator[_Change]:
    """Gives one tensor a type that another has, or FLOAT."""
    present = {"FLOAT", *(tensor.data_type for tensor in tensors)}
    for tensor in tensors:
        yield from (_retyping([tensor], other) for other in _USUAL_TYPES if other in present - {tensor.data_type})


def _all_types(graph: Graph) -> Iterator[_Change]:
    data = dict.fromkeys(tensor for node in graph.nodes for _, tensor in connected(node, Role.DATA, Role.WEIGHT))
    for data_type in dict.fromkeys(tensor.data_type for tensor in data if not tensor.is_virtual):
        alike = [tensor for tensor in data if tensor.data_type == data_type and not tensor.is_pass_by_value]
        yield from (_retyping(alike, other) for other in _USUAL_TYPES if alike and other != data_type)
