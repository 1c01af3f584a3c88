"""Runs a resolved graph node by node. Every tensor, virtual or not, is rounded to its own type."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from graphjson._diagnostics import Finding
from graphjson._interpreter.kernels import KERNELS, Values, refused, unimplemented
from graphjson._ir import DataType, Graph, Node, Tensor, Uses, connected, operand, tensors_of, type_of
from graphjson._ir.dtypes import INTEGERS
from graphjson._ir.graph import with_offsets
from graphjson._ir.op import Computing
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ops import KINDS
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._runtime.capacity import host_bytes, require_memory, working_bytes
from graphjson._runtime.errors import RunError, refuse
from graphjson._runtime.ragged import packing
from graphjson._runtime.rounding import Array, Arrays, embedded, numpy_type, store, unsupported_type, widen

_COMPUTE_TYPES = INTEGERS | {"HALF", "BFLOAT16", "DOUBLE"}


class Support(NamedTuple):
    runs: bool
    note: str


def support() -> dict[str, Support]:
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


def execute(graph: Graph, inputs: Arrays, random: Arrays | None = None) -> Arrays:
    """Computes the graph's outputs from inputs that have passed `check_values`.

    `random` holds outputs of another run; a node that generates one of them takes it in place of its own stream.
    """
    refuse(refusals(graph))
    results = evaluate(graph, inputs, graph.outputs, random)
    return {tensor: np.require(results[tensor], requirements=["C", "W"]) for tensor in graph.outputs}


def with_derived(graph: Graph, arrays: Arrays) -> Arrays:
    """Returns the arrays, with the offsets, lengths and indices that nodes compute from them.

    Only nodes that need no such values themselves are run, so that nothing depends on values that are not yet checked.
    """
    graph_tensors, uses = dict.fromkeys(graph.tensors), Uses(graph.nodes)
    wanted = [tensor.ragged_offset for tensor in graph_tensors if tensor.ragged_offset]
    wanted += [tensor for node in graph.nodes for _, tensor in connected(node, *INDEX_ROLES)]
    known = set(arrays)
    for node in _needed(graph, wanted, arrays):
        known.update(tensor for tensor in node.inputs.values() if tensor.scalar and tensor.scalar.value is not None)
        is_plain = not connected(node, *INDEX_ROLES) and not any(t.ragged_offset for t in node.inputs.values())
        if is_plain and known.issuperset(node.inputs.values()) and not any(_refusals(node, uses, graph_tensors)):
            known.update(node.outputs.values())
    derivable = [t for t in wanted if t in known or (t.scalar and t.scalar.value is not None)]
    return arrays | evaluate(graph, arrays, derivable)


def evaluate(graph: Graph, arrays: Arrays, wanted: Collection[Tensor], random: Arrays | None = None) -> Arrays:
    """Computes the wanted tensors in host form. Only the nodes that lead from the arrays to them are run."""
    nodes, random = _needed(graph, wanted, arrays), random or {}
    uses, wanted = Uses(nodes), dict.fromkeys(wanted)
    refuse(reason for node in nodes for reason in _refusals(node, uses, wanted))
    last_user = {tensor: node for node in nodes for tensor in with_offsets(tensors_of(node))}
    live = {t: embedded(t) for t in (*last_user, *wanted) if t.scalar and t not in arrays} | arrays
    freed_after = {t: node for t, node in last_user.items() if t not in arrays and t not in wanted}
    _require_memory(nodes, live, freed_after)
    for node in nodes:
        if any(tensor.ragged_offset for tensor in node.outputs.values()):
            _require_memory([node], live, {})  # its offsets may not have been known before
        reused = {port: widen(random[tensor]) for port, tensor in node.outputs.items() if tensor in random}
        try:
            with np.errstate(all="ignore"):
                live |= _run(graph, node, live, reused)
        except MemoryError:
            raise RunError([refused(node, "tag", "it in the memory that is free")]) from None
        for tensor in with_offsets(tensors_of(node)):
            if freed_after.get(tensor) is node:
                live.pop(tensor, None)
    return {tensor: live[tensor] for tensor in wanted}


def operands(node: Node, arrays: Arrays, compute_type: DataType | None = None) -> dict[str, Any]:
    """Returns a kernel's operands, for those of the node's inputs that are among the arrays."""

    def convert(port: str, array: Array) -> Array:
        return widen(store(array, compute_type) if compute_type and port != GROUP_OFFSET else array)

    return {
        port: [convert(port, sequence) for sequence in packing(tensor, arrays).sequences(arrays[tensor])]
        if tensor.ragged_offset
        else convert(port, arrays[tensor])
        for port, tensor in node.inputs.items()
        if tensor in arrays
    }


def host_form(tensor: Tensor, result: Any, arrays: Arrays) -> Array:
    """Rounds and packs a kernel's result. Gaps in a ragged buffer are zero."""
    data_type = type_of(tensor)
    if tensor.ragged_offset is None:
        return np.broadcast_to(store(result, data_type), tensor.dim)
    places = packing(tensor, arrays)
    buffer = np.zeros(places.size, numpy_type(data_type))
    for place, sequence in zip(
        places.sequences(buffer, [sequence.shape[1] for sequence in result]), result, strict=True
    ):
        place[...] = store(sequence, data_type)
    return buffer


def _run(graph: Graph, node: Node, live: Arrays, reused: Values) -> Arrays:
    compute, compute_type = KERNELS[type(node.op)].compute, _compute_type(graph, node)
    assert compute is not None
    results = compute(node.op, node, {**operands(node, live, compute_type), **reused})
    computed = ((tensor, results[port]) for port, tensor in node.outputs.items() if port in results)
    return {tensor: host_form(tensor, _narrowed(result, compute_type), live) for tensor, result in computed}


def _compute_type(graph: Graph, node: Node) -> DataType | None:
    """Returns the type that operands and results pass through, where that can change more than a rounding."""
    if not (isinstance(node.op, Computing) and node.op.converts_operands):
        return None
    declared = node.op.compute_data_type or graph.context.compute_data_type
    return declared if declared in _COMPUTE_TYPES and declared and not unsupported_type(declared) else "FLOAT"


def _narrowed(result: Any, compute_type: DataType | None) -> Any:
    if compute_type is None:
        return result
    if isinstance(result, list):
        return [_narrowed(sequence, compute_type) for sequence in result]
    wraps = compute_type in INTEGERS and result.dtype == np.int64
    return result.astype(numpy_type(compute_type)) if wraps else store(result, compute_type)


def _needed(graph: Graph, wanted: Collection[Tensor], known: Collection[Tensor]) -> list[Node]:
    nodes, _ = Uses(graph.nodes).backward_slice(wanted, known)
    return [node for node in graph.nodes if node in nodes]


def _require_memory(nodes: list[Node], live: Arrays, freed_after: dict[Tensor, Node]) -> None:
    held = peak = 0
    for node in nodes:
        held += sum(host_bytes(tensor, live) for tensor in node.outputs.values())
        peak = max(peak, held + sum(working_bytes(tensor, live) for tensor in with_offsets(tensors_of(node))))
        held -= sum(
            host_bytes(tensor, live) for tensor in with_offsets(tensors_of(node)) if freed_after.get(tensor) is node
        )
    require_memory(peak, (tensor for node in nodes for tensor in with_offsets(tensors_of(node))), live)
