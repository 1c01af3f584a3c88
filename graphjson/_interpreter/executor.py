"""Runs a resolved graph node by node. Every tensor, virtual or not, is rounded to its own type."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from graphjson._diagnostics import Finding
from graphjson._interpreter.kernels import KERNELS, Values, refused, unimplemented
from graphjson._ir import DataType, Graph, Node, Tensor, Uses, connected, operand, type_of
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
    """For each tag, whether the reference runs it, and what it refuses."""
    table = {}
    for tag, kind in KINDS.items():
        compute, forms, remark, _ = KERNELS[kind]
        refusal = f"Refuses {'; '.join(form.reason for form in forms)}." if forms else ""
        table[tag] = Support(compute is not None, f"{remark} {refusal}".strip())
    return table


def refusals(graph: Graph) -> list[Finding]:
    """Why the reference cannot run the graph: at most one reason for each node."""
    read = {*graph.outputs, *(tensor for node in graph.nodes for tensor in node.inputs.values())}
    return [reason for node in graph.nodes if (reason := next(_refusals(node, read), None))]


def _refusals(node: Node, read: Collection[Tensor]) -> Iterator[Finding]:
    for port, tensor in (node.inputs | node.outputs).items():
        if reason := unsupported_type(type_of(tensor)):
            yield refused(node, port, f"{operand(node, port)}: {reason}")
    yield from unimplemented(node)
    for form in KERNELS[type(node.op)].refusals:
        if form.applies(node.op, node) and (not form.only_if_read or node[form.where] in read):
            yield refused(node, form.where, form.reason)


def execute(graph: Graph, inputs: Arrays, random: Arrays | None = None) -> Arrays:
    """The graph's outputs, for inputs that have passed `check_values`.

    `random` holds outputs of another run; a node that draws one of them takes it in place of its own stream.
    """
    refuse(refusals(graph))
    results = evaluate(graph, inputs, graph.outputs, random)
    return {tensor: np.require(results[tensor], requirements=["C", "W"]) for tensor in graph.outputs}


def with_derived(graph: Graph, arrays: Arrays) -> Arrays:
    """The arrays, and the offsets, lengths and indices that nodes work out from them.

    Only nodes that need no such values themselves are run, so that nothing depends on values that are not yet checked.
    """
    graph_tensors = dict.fromkeys(graph.tensors)
    wanted = [tensor.ragged_offset for tensor in graph_tensors if tensor.ragged_offset]
    wanted += [tensor for node in graph.nodes for _, tensor in connected(node, *INDEX_ROLES)]
    known = set(arrays)
    for node in _needed(graph, wanted, arrays):
        known.update(tensor for tensor in node.inputs.values() if tensor.scalar and tensor.scalar.value is not None)
        is_plain = not connected(node, *INDEX_ROLES) and not any(t.ragged_offset for t in node.inputs.values())
        if is_plain and known.issuperset(node.inputs.values()) and not any(_refusals(node, graph_tensors)):
            known.update(node.outputs.values())
    derivable = [t for t in wanted if t in known or (t.scalar and t.scalar.value is not None)]
    return arrays | evaluate(graph, arrays, derivable)


def evaluate(graph: Graph, arrays: Arrays, wanted: Collection[Tensor], random: Arrays | None = None) -> Arrays:
    """The wanted tensors in host form. Only the nodes that lead from the arrays to them are run."""
    nodes, kept, random = _needed(graph, wanted, arrays), {*wanted, *arrays}, random or {}
    read = {*wanted, *(tensor for node in nodes for tensor in node.inputs.values())}
    refuse(reason for node in nodes for reason in _refusals(node, read))
    uses = Counter(tensor for node in nodes for tensor in _touched(node))
    live = {tensor: embedded(tensor) for tensor in (*uses, *wanted) if tensor.scalar and tensor not in arrays} | arrays
    _require_memory(nodes, live, kept, uses.copy())
    for node in nodes:
        if any(tensor.ragged_offset for tensor in node.outputs.values()):
            _require_memory([node], live, kept, Counter())  # its offsets may not have been known before
        drawn = {port: widen(random[tensor]) for port, tensor in node.outputs.items() if tensor in random}
        try:
            with np.errstate(all="ignore"):
                live |= _run(graph, node, live, drawn)
        except MemoryError:
            raise RunError([refused(node, "tag", "it in the memory that is free")]) from None
        for tensor in _spent(node, uses, kept):
            live.pop(tensor, None)
    return {tensor: live[tensor] for tensor in wanted}


def operands(node: Node, arrays: Arrays, compute_type: DataType | None = None) -> dict[str, Any]:
    """What a kernel takes, for those of the node's inputs that are among the arrays."""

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
    """What a kernel gave, rounded and packed. Gaps in a ragged buffer are zero."""
    data_type = type_of(tensor)
    if tensor.ragged_offset is None:
        return np.broadcast_to(store(result, data_type), tensor.dim)
    places = packing(tensor, arrays)
    buffer = np.zeros(places.size, numpy_type(data_type))
    for place, sequence in zip(places.sequences(buffer, [part.shape[1] for part in result]), result, strict=True):
        place[...] = store(sequence, data_type)
    return buffer


def _run(graph: Graph, node: Node, live: Arrays, drawn: Values) -> Arrays:
    compute, compute_type = KERNELS[type(node.op)].compute, _compute_type(graph, node)
    assert compute is not None
    results = compute(node.op, node, {**operands(node, live, compute_type), **drawn})
    return {
        tensor: host_form(tensor, _narrowed(results[port], compute_type), live)
        for port, tensor in node.outputs.items()
        if port in results
    }


def _compute_type(graph: Graph, node: Node) -> DataType | None:
    """The type that operands and results pass through, for the kinds in which it can change more than a rounding."""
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


def _touched(node: Node) -> Collection[Tensor]:
    return with_offsets([*node.inputs.values(), *node.outputs.values()])


def _needed(graph: Graph, wanted: Collection[Tensor], known: Collection[Tensor]) -> list[Node]:
    nodes, _ = Uses(graph.nodes).backward_slice(wanted, known)
    return [node for node in graph.nodes if node in nodes]


def _spent(node: Node, uses: Counter[Tensor], kept: Collection[Tensor]) -> list[Tensor]:
    """Count a node as run, and give the tensors that are no longer needed."""
    touched = list(_touched(node))
    uses.subtract(touched)
    return [tensor for tensor in touched if uses[tensor] == 0 and tensor not in kept]


def _require_memory(nodes: list[Node], live: Arrays, kept: Collection[Tensor], uses: Counter[Tensor]) -> None:
    held = peak = 0
    for node in nodes:
        held += sum(host_bytes(tensor, live) for tensor in node.outputs.values())
        peak = max(peak, held + sum(working_bytes(tensor, live) for tensor in _touched(node)))
        held -= sum(host_bytes(tensor, live) for tensor in _spent(node, uses, kept))
    require_memory(peak, (tensor for node in nodes for tensor in _touched(node)), live)
