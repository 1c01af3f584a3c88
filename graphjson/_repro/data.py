"""Lays out a script's data: each input's buffer as the GPU holds it, and what each output is compared with."""

from typing import NamedTuple

import numpy as np

from graphjson._backends.cudnn.compiler.pipeline import obstacles
from graphjson._interpreter import refusals, with_derived
from graphjson._interpreter.executor import evaluate_rows
from graphjson._ir import Dims, Graph, Tensor, Uses, type_of
from graphjson._ir.dtypes import ARRAY_TYPES, BITS
from graphjson._runtime.binding import keys_of
from graphjson._runtime.errors import refuse
from graphjson._runtime.ragged import strided, token_stride
from graphjson._runtime.rounding import Array, Arrays, numpy_type, widen
from graphjson._runtime.storage import memory_size, to_memory
from graphjson._values.comparison import poisoned, random_outputs, tolerance
from graphjson._values.comparison.criterion import segment_limits
from graphjson._values.comparison.output import Output
from graphjson._values.undefined import defined

#: The types that PyTorch can compare and safetensors can store. Any other is kept as bytes.
_TORCH_TYPES = ("HALF", "BFLOAT16", "FLOAT", "DOUBLE", "FP8_E4M3", "FP8_E5M2", "INT8", "UINT8", "INT32", "INT64")


class Buffer(NamedTuple):
    """An output's buffer, and the view of it that is compared."""

    key: str
    uid: int | None
    torch_type: str
    #: The buffer's length, in elements of that type.
    size: int
    shape: Dims = ()
    stride: Dims = ()
    #: The reason why it is not compared, if it is not.
    skipped: str = ""


class Data(NamedTuple):
    arrays: dict[str, Array]
    outputs: list[Buffer]
    #: The reference's outputs.
    expected: Arrays


def lay_out(graph: Graph, inputs: Arrays) -> Data:
    """Returns the data of a script. As in `run --check`, the gaps in the inputs' buffers hold NaN."""
    refuse(obstacles(graph))
    keys, known, arrays = keys_of(graph), with_derived(graph, inputs), {}
    for tensor, array in poisoned(graph, inputs).items():
        memory = to_memory(graph, tensor, array, poison=True)
        is_typed = type_of(tensor) in _TORCH_TYPES
        arrays[f"input/{keys[tensor]}"] = memory.view(numpy_type(type_of(tensor))) if is_typed else memory
    reasons = {t: "PyTorch cannot read its type or layout" for t in graph.outputs if not _is_plain(t)}
    reasons |= dict.fromkeys(random_outputs(graph), "a random stream decides it")
    if refusals(graph):
        reasons = dict.fromkeys(graph.outputs, "the reference cannot compute it")
    compared = [tensor for tensor in graph.outputs if tensor not in reasons]
    found = evaluate_rows(graph, inputs, dict.fromkeys(compared), with_bounds=True)
    masks, uses, outputs = defined(graph, inputs), Uses(graph.nodes), []
    for tensor in graph.outputs:
        size = memory_size(graph, tensor, known)
        if tensor in reasons:
            outputs.append(Buffer(keys[tensor], tensor.uid, "uint8", size, skipped=reasons[tensor]))
            continue
        output, size = Output(tensor, uses, known, None, tolerance(graph)), size * 8 // BITS[type_of(tensor)]
        shape, stride = _view(output, size)
        sides = widen(found.values[tensor]), found.bounds.get(tensor, np.zeros(1)), masks.get(tensor, np.ones(1, bool))
        expected, bound, is_defined = (_viewed(tensor, side, size, shape, stride) for side in sides)
        expected = np.where(is_defined, expected, 0)
        slack, limit = segment_limits(expected, widen(bound), output.limit)
        wide = np.float64 if BITS[type_of(tensor)] > 16 else np.float32
        named = {"expected": expected, "slack": np.where(is_defined, slack, np.inf), "limit": limit}
        arrays |= {f"{name}/{keys[tensor]}": array.astype(wide) for name, array in named.items()}
        outputs.append(Buffer(keys[tensor], tensor.uid, ARRAY_TYPES[type_of(tensor)], size, shape, stride))
    return Data(arrays, outputs, {tensor: found.values[tensor] for tensor in compared})


def _is_plain(tensor: Tensor) -> bool:
    return type_of(tensor) in _TORCH_TYPES and tensor.reordering_type == "NONE"


def _view(output: Output, size: int) -> tuple[Dims, Dims]:
    """Returns a shape and strides whose last axis holds the rows. A ragged buffer is [tokens, heads, width]."""
    tensor, places = output.tensor, output.places
    if places is None:
        return tensor.dim[: output.rank], tensor.stride[: output.rank]
    step, (_, heads, _, width) = token_stride(tensor), tensor.dim
    ends = (start // step + rows for start, rows in zip(places.starts, places.rows, strict=False) if rows)
    if any(start % step for start in places.starts[:-1]) or (heads > 1 and step < tensor.stride[1] < places.starts[-2]):
        return (size,), (1,)  # the sequences do not line up
    return (max(ends, default=0), heads, width), (step, tensor.stride[1], tensor.stride[3])


def _viewed(tensor: Tensor, array: Array, size: int, shape: Dims, stride: Dims) -> Array:
    if tensor.ragged_offset:
        return strided(np.broadcast_to(array, size).copy(), shape, stride)
    return np.broadcast_to(array, tensor.dim).reshape(shape)
