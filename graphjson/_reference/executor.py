"""Runs a resolved graph node by node. Every tensor, virtual or not, is rounded to its own type."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from graphjson._arrays.capacity import elements, host_bytes, require_memory, working_bytes
from graphjson._arrays.errors import RunError, refuse
from graphjson._arrays.loops import tracked
from graphjson._arrays.rounding import Arrays, embedded, unsupported_type
from graphjson._diagnostics import Finding
from graphjson._ir import Graph, Node, Tensor, Uses, connected, operand, tensors_of, type_of
from graphjson._ir.graph import index_tensors, with_offsets
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ops import KINDS
from graphjson._ops.attention import token_axis
from graphjson._reference.bounds import Setting
from graphjson._reference.calls import run_node
from graphjson._reference.kernels import KERNELS, refused, unimplemented
from graphjson._reference.rows import Demand, plan_rows, row_ports

#: Is called after each node, with arrays that hold the node's operands and results.
Watcher = Callable[[Node, Arrays], None]


class Support(NamedTuple):
    runs: bool
    note: str


def support_by_tag() -> dict[str, Support]:
    """Returns, for each tag, whether the reference runs it and what it refuses."""
    table = {}
    for tag, kind in KINDS.items():
        compute, forms, remark, _ = KERNELS[kind]
        refusal = f"Refuses {'; '.join(form.reason for form in forms)}." if forms else ""
        table[tag] = Support(compute is not None, f"{remark} {refusal}".strip())
    return table


def refusals(graph: Graph) -> list[Finding]:
    """Returns why the reference cannot run the graph, with at most one reason for each node."""
    uses, outputs = Uses(graph.nodes), set(graph.outputs)
    return [reason for node in graph.nodes if (reason := next(_refusals(node, uses, outputs), None))]


def _refusals(node: Node, uses: Uses, wanted: Collection[Tensor]) -> Iterator[Finding]:
    for port, tensor in (node.inputs | node.outputs).items():
        if reason := unsupported_type(type_of(tensor)):
            yield refused(node, port, f"{operand(node, port)}: {reason}")
    yield from unimplemented(node)
    for where, reason, applies, only_if_read in KERNELS[type(node.op)].refusals:
        if applies(node.op, node) and (not only_if_read or node[where] in wanted or uses.readers(node[where])):
            yield refused(node, where, reason)


def execute(graph: Graph, inputs: Arrays, random: Arrays | None = None, watch: Watcher | None = None) -> Arrays:
    """Computes the graph's outputs from inputs that have passed `check_values`.

    `random` holds outputs of another run; a node that generates one of them takes it in place of its own stream.
    """
    refuse(refusals(graph))
    results = evaluate_rows(graph, inputs, dict.fromkeys(graph.outputs), random, watch=watch).values
    return {tensor: np.require(results[tensor], requirements=["C", "W"]) for tensor in graph.outputs}


def with_derived(graph: Graph, arrays: Arrays) -> Arrays:
    """Returns the arrays, with the offsets, lengths and indices that nodes compute from them.

    Only nodes that need no such values themselves are run, so that nothing depends on values that are not yet checked.
    """
    wanted, known = index_tensors(graph), set(arrays)
    if known.issuperset(wanted):
        return dict(arrays)
    graph_tensors, uses = dict.fromkeys(graph.tensors), Uses(graph.nodes)
    for node in _needed(graph, wanted, arrays):
        known.update(tensor for tensor in node.inputs.values() if tensor.scalar and tensor.scalar.value is not None)
        is_plain = not connected(node, *INDEX_ROLES) and not any(t.ragged_offset for t in tensors_of(node))
        if is_plain and known.issuperset(node.inputs.values()) and not any(_refusals(node, uses, graph_tensors)):
            known.update(node.outputs.values())
    derivable = [t for t in wanted if t in known or (t.scalar and t.scalar.value is not None)]
    return arrays | evaluate(graph, arrays, derivable)


def evaluate(graph: Graph, arrays: Arrays, wanted: Collection[Tensor], random: Arrays | None = None) -> Arrays:
    """Computes the wanted tensors in host form. Only the nodes that lead from the arrays to them are run."""
    return evaluate_rows(graph, arrays, dict.fromkeys(wanted), random).values


class Evaluation(NamedTuple):
    values: Arrays
    #: How far rounding may move each element, beyond the rounding of the result itself. A missing tensor has none.
    bounds: Arrays
    #: The rows that were computed, which may be more than were asked for.
    rows: Demand


def evaluate_rows(
    graph: Graph,
    arrays: Arrays,
    wanted: Demand,
    random: Arrays | None = None,
    *,
    with_bounds: bool = False,
    watch: Watcher | None = None,
    dtype: type | None = None,
) -> Evaluation:
    """Computes some rows of the wanted tensors. Their other rows mean nothing.

    With `dtype`, the nodes that run in blocks compute in that type, which gives only an estimate.
    """
    nodes, random = _needed(graph, wanted, arrays), random or {}
    uses, (demand, selections) = Uses(nodes), plan_rows(nodes, wanted)
    refuse(reason for node in nodes for reason in _refusals(node, uses, wanted))
    last_user = {tensor: node for node in nodes for tensor in _touched(node)}
    live = {t: embedded(t) for t in (*last_user, *wanted) if t.scalar and t not in arrays} | arrays
    freed_after = {t: node for t, node in last_user.items() if t not in arrays and t not in wanted}
    _require_memory(nodes, live, freed_after, with_bounds)
    bounds: Arrays = {}
    setting = Setting(graph, uses, dtype)
    for node in tracked(nodes, "reference", "node"):
        if any(tensor.ragged_offset for tensor in node.outputs.values()):
            _require_memory([node], live, {}, with_bounds)  # its offsets may not have been known before
        try:
            with np.errstate(all="ignore"):
                run_node(setting, node, live, random, selections.get(node), bounds if with_bounds else None)
        except MemoryError:
            raise RunError([refused(node, "tag", "it in the memory that is free")]) from None
        if watch:
            watch(node, live)
        for tensor in (tensor for tensor in _touched(node) if freed_after.get(tensor) is node):
            live.pop(tensor, None)
            bounds.pop(tensor, None)
    return Evaluation({tensor: live[tensor] for tensor in wanted}, bounds, demand)


def _touched(node: Node) -> Collection[Tensor]:
    return with_offsets(tensors_of(node))


def _needed(graph: Graph, wanted: Collection[Tensor], known: Collection[Tensor]) -> list[Node]:
    nodes, _ = Uses(graph.nodes).backward_slice(wanted, known)
    return [node for node in graph.nodes if node in nodes]


def _require_memory(nodes: list[Node], live: Arrays, freed_after: dict[Tensor, Node], with_bounds: bool) -> None:
    def size(tensor: Tensor) -> int:
        return host_bytes(tensor, live) + (4 * elements(tensor, live) if with_bounds else 0)

    held = peak = 0
    for node in nodes:
        held += sum(map(size, node.outputs.values()))
        peak = max(peak, held + _working_bytes(node, live))
        held -= sum(size(tensor) for tensor in _touched(node) if freed_after.get(tensor) is node)
    require_memory(peak, (tensor for node in nodes for tensor in _touched(node)), live)


def _working_bytes(node: Node, live: Arrays) -> int:
    """Estimates what a kernel takes beside its operands and results. Most work on a head, an image or a block."""
    cut = row_ports(node)
    total = 0
    for port, tensor in connected(node):
        if token_axis(port) and node.op.is_attention:
            total += working_bytes(tensor, live) // tensor.dim[1] + host_bytes(tensor, live) * (port in node.outputs)
        elif port not in cut:
            total += working_bytes(tensor, live)
        elif node.op.is_convolution:
            total += working_bytes(tensor, live) // tensor.dim[0]
    return total
