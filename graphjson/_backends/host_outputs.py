"""Writes results into the host arrays that a caller gives as outputs."""

from typing import Any

import numpy as np

from graphjson._arrays.host_arrays import as_numpy, is_torch
from graphjson._arrays.ragged import offsets_of, strided, token_stride
from graphjson._arrays.rounding import Array, Arrays, numpy_type
from graphjson._backends.interface import CallerArrays, array_error
from graphjson._inputs.undefined import defined
from graphjson._ir import Graph, Tensor, type_of
from graphjson._ir.dtypes import BITS
from graphjson._reference import evaluate, with_derived


def host_output(tensor: Tensor, given: Any) -> Array:
    """Returns a view of the caller's array to write an output into, or raises if it does not fit."""
    data_type, array = numpy_type(type_of(tensor)), given
    if is_torch(given) and BITS[type_of(tensor)] != 4:  # there is no view of packed values
        array = as_numpy(given)
    if not (isinstance(array, np.ndarray) and array.flags.writeable and array.dtype == data_type):
        raise array_error(tensor, f"needs a writable NumPy array or PyTorch tensor of {data_type}, or a GPU array")
    if tensor.ragged_offset is None:
        if np.squeeze(array).shape != tuple(n for n in tensor.dim if n != 1):
            raise array_error(tensor, f"has dim {list(tensor.dim)}, but its array has shape {list(array.shape)}")
    elif array.ndim != 1 and array.shape[1:] != tensor.dim[1::2]:
        wanted = f"flat or [tokens, {tensor.dim[1]}, {tensor.dim[3]}]"
        raise array_error(tensor, f"is ragged, so its array is {wanted}, not of shape {list(array.shape)}")
    return array


def write_host_outputs(graph: Graph, results: CallerArrays, targets: CallerArrays, known: Arrays) -> None:
    """Writes all of the targets, or none. `known` holds the inputs that give the offsets and lengths.

    Only a ragged tensor's own elements are written: its gaps may be another tensor's, as when dK and dV interleave.
    """
    own: Arrays = {}
    if any(tensor.ragged_offset for tensor in targets):
        offsets = [offsets for tensor in graph.outputs for offsets in offsets_of(tensor)]
        known = with_derived(graph, known)
        known |= evaluate(graph, known, offsets)
        own = defined(graph, known)
    writes = []
    for tensor, target in targets.items():
        if tensor.ragged_offset is None:
            writes.append((target, results[tensor].reshape(target.shape), np.array(True)))
            continue
        values, mask = results[tensor], own[tensor]
        extent = mask.size - int(mask[::-1].argmax()) if mask.any() else 0
        values, mask = values[:extent], mask[:extent]
        if target.ndim > 1:
            values, mask = _by_token(tensor, values, mask)
        if len(target) < len(values):
            raise array_error(tensor, f"has {values.size} elements at these offsets, but its array has {target.size}")
        writes.append((target[: len(values)], values, mask))
    for target, values, mask in writes:
        np.copyto(target, values, where=mask)


def _by_token(tensor: Tensor, values: Array, mask: Array) -> tuple[Array, Array]:
    """Views a packed buffer, which ends with its last element, and its mask as [tokens, heads, width]."""
    (_, heads, _, width), (_, head_step, _, step), token_step = tensor.dim, tensor.stride, token_stride(tensor)
    last_token = (values.size - 1 - (heads - 1) * head_step - (width - 1) * step) // token_step
    layout = (max(last_token + 1, 0), heads, width), (token_step, head_step, step)
    by_token = strided(mask, *layout)
    if np.count_nonzero(by_token) < np.count_nonzero(mask):
        raise array_error(tensor, "has a sequence that does not start on a whole token, so its array must be flat")
    return strided(values, *layout), by_token
