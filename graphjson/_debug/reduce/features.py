"""The optional ports, attributes and layouts that a case may do without. Each has a name for the final report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic_core import PydanticUndefined

from graphjson._arrays.sides import sides_of
from graphjson._debug.reduce.axes import name_of
from graphjson._debug.reduce.case import Case, CaseDraft
from graphjson._debug.reduce.nodes import prune, with_index_inputs
from graphjson._debug.reduce.pages import unpaged
from graphjson._ir import Graph, Node, Role, Tensor, Uses, connected, tensors_of, title
from graphjson._ir.node import set_attributes
from graphjson._ir.op import defaults_of
from graphjson._ir.strides import packed, row_major, same_layout
from graphjson._ops.attention import attention_of, page_tables
from graphjson._ops.attention.score_mod import without_callbacks
from graphjson._ops.attention.steps import ARGUMENTS
from graphjson._passes.refit import refit_node

#: These only repeat the tensors, or have no neutral value.
_ESSENTIAL = frozenset({"compute_data_type", "dim", "stride", "implementation", "mma_core_mode", "reshape_mode"})


class Feature(NamedTuple):
    name: str
    #: Returns the case without the feature, or raises GraphError.
    remove: Callable[[], Case]


def features(case: Case) -> Iterator[Feature]:
    """Yields what might be removed, those that take several changes first."""
    graph, uses = case.graph, Uses(case.graph.nodes)
    for position, node in enumerate(graph.nodes):
        where = f" of {title(node)}" if len(graph.nodes) > 1 else ""
        if page_tables(node):
            yield Feature(f"the paged cache{where}", partial(_unpaged, case, position))
        for name, ports, attributes in _of_node(case, node):
            yield Feature(name + where, partial(_without, case, node, ports, attributes))
    if any(tensor.ragged_offset and tensor.ragged_offset.ragged_offset for tensor in graph.tensors):
        yield Feature("nested offsets", partial(_with_plain_offsets, case))
    if any(tensor.ragged_offset for tensor in graph.tensors):
        yield Feature("ragged tensors", partial(_dense, case))
    for tensor in graph.outputs:
        if uses.is_used(tensor):
            yield Feature(f"the output {name_of(tensor)}", partial(_hidden, case, tensor))


def _of_node(case: Case, node: Node) -> Iterator[tuple[str, Sequence[str], Mapping[str, object]]]:
    op, defaults = node.op, defaults_of(type(node.op))
    taken = set(_ESSENTIAL)
    for name, ports, attributes, may_go in _compound(case, node):
        taken.update(ports, attributes)
        changes = {key: value for key, value in attributes.items() if key in defaults and getattr(op, key) != value}
        if may_go and (changes or any(port in node for port in ports)):
            yield name, ports, changes
    for port in (*op.inputs.optional, *op.outputs.optional):
        if port in node and port not in taken and port.role is not Role.PAGE_TABLE:
            gradients = [other for other in node.outputs if other.lower() == f"d{port.lower()}"]
            yield f"the port {port}", [port, *gradients], {}
    for key, value in op:
        if key not in taken and defaults[key] is not PydanticUndefined and value != defaults[key]:
            yield f"{key} = {value:g}" if isinstance(value, float) else f"{key} = {value}", (), {key: defaults[key]}


def _compound(case: Case, node: Node) -> Iterator[tuple[str, Sequence[str], Mapping[str, object], bool]]:
    """Yields the features that have a name of their own or span several keys, and whether each may be removed."""
    yield from ((*option, True) for option in node.op.options())
    if not node.op.is_attention:
        return
    # Rows past a length hold anything, so they must not come into use.
    is_full = all(set(side.lengths(case.inputs) or ()) <= {side.longest} for side in sides_of(attention_of(node), node))
    is_plain = not page_tables(node) and not any(tensor.ragged_offset for tensor in tensors_of(node))
    lengths = [port for port, _ in connected(node, Role.LENGTHS)]
    yield "the padding mask", lengths, {"padding_mask": False}, is_full and is_plain


def _without(case: Case, old: Node, ports: Sequence[str], attributes: Mapping[str, object]) -> Case:
    graph, _ = case.graph.clone()
    node = graph.nodes[case.graph.nodes.index(old)]
    set_attributes(node, **attributes)
    node.inputs, node.outputs = (
        {p: t for p, t in side.items() if p not in ports} for side in (node.inputs, node.outputs)
    )
    if attributes.keys() & ARGUMENTS.keys():
        graph.nodes[case.graph.nodes.index(old)] = without_callbacks(node)
    prune(graph)
    return case.changed(graph, case.inputs)


def _hidden(case: Case, output: Tensor) -> Case:
    graph, copies = case.graph.clone()
    copies[output].is_virtual = True
    return case.changed(graph, case.inputs)


def _unpaged(case: Case, position: int) -> Case:
    result = next(iter(case.graph.nodes[position].outputs.values())).uid
    case = with_index_inputs(case)
    return unpaged(case, next(n for n in case.graph.nodes if any(t.uid == result for t in n.outputs.values())))


def _with_plain_offsets(case: Case) -> Case:
    draft = CaseDraft(with_index_inputs(case))
    for offsets in [tensor.ragged_offset for tensor in draft.graph.tensors if tensor.ragged_offset]:
        offsets.ragged_offset, offsets.ragged_offset_multiplier = None, 1
    return draft.finish()


def _dense(case: Case) -> Case:
    """Pads the ragged tensors with zeros, and keeps the order of their axes."""
    draft = CaseDraft(with_index_inputs(case))
    for tensor in draft.graph.tensors:
        if tensor.ragged_offset:
            order = (0, 2, 1, 3) if tensor.stride[2] >= tensor.stride[1] else (0, 1, 2, 3)
            tensor.ragged_offset, tensor.ragged_offset_multiplier, tensor.stride = None, 1, packed(tensor.dim, order)
    for tensor, (*sequences, tail) in draft.sequences.items():
        draft.values[tensor] = np.zeros(tensor.dim, tail.dtype)
        for place, sequence in zip(draft.values[tensor], sequences, strict=True):
            place[:, : sequence.shape[1]] = sequence
    for node in draft.graph.nodes:
        if node.op.is_attention:
            set_attributes(node, max_total_seq_len_q=None, max_total_seq_len_kv=None)
    draft.rows = {}
    return draft.finish()


def unusual_layouts(graph: Graph) -> list[Tensor]:
    """Returns the dense inputs and outputs that are not row-major, and whose strides do not decide any value."""
    uses = Uses(graph.nodes)
    return [
        tensor
        for tensor in (*graph.inputs, *graph.outputs)
        if not (tensor.ragged_offset or same_layout(tensor.dim, tensor.stride, row_major(tensor.dim)))
        and tensor.reordering_type == "NONE"
        and not any(node.op.reads_memory() for node in uses.nodes_on(tensor))
    ]


def in_row_major(case: Case, uids: Sequence[int | None]) -> Case:
    graph, _ = case.graph.clone()
    for tensor in graph.tensors:
        if tensor.uid in uids:
            tensor.stride = row_major(tensor.dim)
    for old, node in zip(case.graph.nodes, graph.nodes, strict=True):
        if node.op.is_view and node["Y"].uid not in uids:
            refit_node(old, node)
    return case.changed(graph, case.inputs)
