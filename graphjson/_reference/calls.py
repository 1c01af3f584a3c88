"""Calls a node's kernel: converts its operands from host form, and rounds and packs its results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphjson._arrays.loops import in_threads
from graphjson._arrays.packed import through_view
from graphjson._arrays.ragged import by_sequence, packing
from graphjson._arrays.rounding import Array, Arrays, numpy_type, store, unsupported_type, widen
from graphjson._ir import DataType, Graph, Node, Tensor, element_count, type_of
from graphjson._ir.dtypes import INTEGERS
from graphjson._ops.layout import packed_view
from graphjson._ops.matmul import C
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._reference.bounds import Setting, bound, with_rounding
from graphjson._reference.kernels import ROWS, Values, each_sequence, run_kernel
from graphjson._reference.rows import RowsByPort, block_of, is_sampled, row_blocks, row_ports

_COMPUTE_TYPES = INTEGERS | {"HALF", "BFLOAT16", "DOUBLE"}


def run_node(
    setting: Setting, node: Node, live: Arrays, random: Arrays, selection: RowsByPort | None, bounds: Arrays | None
) -> None:
    """Adds the node's results to `live`, and their error bounds to `bounds` if that is given."""
    if view := packed_view(node):  # it needs the offsets, which kernels never see
        for arrays in (arrays for arrays in (live, bounds) if arrays and node["X"] in arrays):
            arrays[node["Y"]] = through_view(view, node["X"], arrays[node["X"]], live)
        return
    compute_type = _compute_type(setting.graph, node)

    def call(x: Values, errors: Values, rows: RowsByPort | None) -> tuple[Values, Values]:
        x = {**x, ROWS: rows} if rows is not None and is_sampled(node) else x
        results = run_kernel(node, x)
        if compute_type:
            results = {port: each_sequence(partial(_narrowed, compute_type), each) for port, each in results.items()}
        return results, {} if bounds is None else bound(setting, node, x, errors)

    errors = {p: by_sequence(t, bounds[t], live) for p, t in node.inputs.items() if t in bounds} if bounds else {}
    if row_ports(node):
        convert = partial(np.asarray, dtype=setting.dtype) if setting.dtype else partial(_converted, compute_type)
        results, found = _in_blocks(node, live, errors, selection, convert, call)
    else:
        x = operands(node, live, compute_type) | {p: widen(random[t]) for p, t in node.outputs.items() if t in random}
        results, found = call(x, errors, selection)
    for port, tensor in node.outputs.items():
        if port in results:
            live[tensor] = host_form(tensor, results[port], live)
        if bounds is not None and port in results:
            own = host_form(tensor, found[port], live, _bound_type(tensor)) if port in found else None
            if (total := with_rounding(node, tensor, live[tensor], own, setting.uses)) is not None:
                bounds[tensor] = total


def _in_blocks(
    node: Node,
    live: Arrays,
    errors: Values,
    selection: RowsByPort | None,
    convert: Callable[[Array], Array],
    call: Callable[[Values, Values, RowsByPort | None], tuple[Values, Values]],
) -> tuple[Values, Values]:
    cut, (axis, runs) = row_ports(node), row_blocks(node, selection)
    whole = {
        port: convert(live[tensor])
        for port, tensor in node.inputs.items()
        if port not in cut or block_of(tensor.dim, axis, slice(0)) == (...,)
    }
    results = {port: np.zeros(tensor.dim, numpy_type(type_of(tensor))) for port, tensor in node.outputs.items()}
    bounds: dict[str, Array] = {}

    def compute(rows: slice | Array) -> tuple[Values, Values, Values]:
        index = {port: block_of(node[port].dim, axis, rows) if port in cut else ... for port in node.inputs | results}
        x = {p: whole[p] if p in whole else convert(live[t][index[p]]) for p, t in node.inputs.items()}
        masks = selection and {port: mask[block_of(mask.shape, axis, rows)] for port, mask in selection.items()}
        values, found = call(x, {port: error[index[port]] for port, error in errors.items()}, masks)
        for port in results.keys() & cut:
            results[port][index[port]] = store(values[port], type_of(node[port]))
        return index, values, found

    # The blocks of a sample are small, and BLAS divides those of a matmul among the cores itself.
    size = 0 if selection is not None or C in node else element_count(node[cut[-1]]) // len(runs)
    for index, values, found in in_threads(compute, runs, size, node.tag, "block"):
        for port, tensor in node.outputs.items():
            if port not in cut:  # an amax
                results[port] = store(np.fmax(values[port], widen(results[port])), type_of(tensor))
            if port in found:
                if port not in bounds:
                    bounds[port] = np.zeros(tensor.dim, numpy_type(_bound_type(tensor)))
                bounds[port][index[port]] = found[port]
    return results, bounds


def _bound_type(tensor: Tensor) -> DataType:
    return "DOUBLE" if tensor.data_type == "DOUBLE" else "FLOAT"


def _converted(compute_type: DataType | None, array: Array) -> Array:
    return widen(store(array, compute_type) if compute_type else array)


def operands(node: Node, arrays: Arrays, compute_type: DataType | None = None) -> dict[str, Any]:
    """Returns a kernel's operands, for those of the node's inputs that are among the arrays."""

    def operand(port: str, tensor: Tensor) -> Any:
        stored, through = by_sequence(tensor, arrays[tensor], arrays), None if port == GROUP_OFFSET else compute_type
        return stored if node.op.is_attention else each_sequence(partial(_converted, through), stored)

    return {port: operand(port, tensor) for port, tensor in node.inputs.items() if tensor in arrays}


def host_form(tensor: Tensor, result: Any, arrays: Arrays, data_type: DataType | None = None) -> Array:
    """Rounds and packs a kernel's result. Gaps in a ragged buffer are zero."""
    data_type = data_type or type_of(tensor)
    if tensor.ragged_offset is None:
        stored = store(result, data_type)
        return stored if stored.shape == tensor.dim else np.broadcast_to(stored, tensor.dim)
    places, lengths = packing(tensor, arrays), [sequence.shape[1] for sequence in result]
    buffer = np.zeros(places.size, numpy_type(data_type))
    for place, sequence in zip(places.sequences(buffer, lengths), result, strict=True):
        place[...] = store(sequence, data_type)
    return buffer


def _compute_type(graph: Graph, node: Node) -> DataType | None:
    """Returns the type that operands and results pass through, where that can change more than a rounding."""
    if not node.op.converts_operands:
        return None
    declared = node.op.own_compute_type() or graph.context.compute_data_type
    return declared if declared in _COMPUTE_TYPES and declared and not unsupported_type(declared) else "FLOAT"


def _narrowed(compute_type: DataType, result: Array) -> Array:
    wraps = compute_type in INTEGERS and result.dtype == np.int64
    return result.astype(numpy_type(compute_type)) if wraps else store(result, compute_type)
