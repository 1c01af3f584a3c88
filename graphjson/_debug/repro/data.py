"""Lays out a script's data: each input's buffer as the GPU holds it, and what each output is compared with."""

from typing import NamedTuple

import numpy as np

from graphjson._arrays.binding import keys_of
from graphjson._arrays.errors import refuse
from graphjson._arrays.ragged import strided, token_stride
from graphjson._arrays.rounding import Array, Arrays, numpy_type, widen
from graphjson._arrays.storage import memory_size, to_memory
from graphjson._backends.cudnn.compiler.pipeline import obstacles
from graphjson._compare import poisoned, random_outputs
from graphjson._compare.criterion import judge, matters, segment_limits
from graphjson._compare.output import Output
from graphjson._compare.power import MOST_BLIND
from graphjson._compare.tolerance import tolerances
from graphjson._inputs.undefined import defined
from graphjson._ir import Dims, Graph, Tensor, Uses, type_of
from graphjson._ir.dtypes import ARRAY_TYPES, BITS
from graphjson._ops.attention.ports import RNG_DUMP
from graphjson._reference import refusals, with_derived
from graphjson._reference.executor import evaluate_rows

#: The types that PyTorch can compare and safetensors can store. Any other is kept as bytes.
_TORCH_TYPES = ("HALF", "BFLOAT16", "FLOAT", "DOUBLE", "FP8_E4M3", "FP8_E5M2", "INT8", "UINT8", "INT32", "INT64")
#: A slack that excuses every finite value, and that FLOAT holds.
_ANY_NUMBER = 3e38


class Buffer(NamedTuple):
    """An output's buffer, and the view of it that is compared."""

    key: str
    uid: int | None
    torch_type: str
    #: The buffer's length, in elements of that type.
    size: int
    shape: Dims = ()
    stride: Dims = ()
    #: The reason why it cannot pass, if it cannot. With a shape it is still compared, since it may be found wrong.
    skipped: str = ""


class Data(NamedTuple):
    arrays: dict[str, Array]
    outputs: list[Buffer]
    #: The reference's outputs.
    expected: Arrays


def script_data(graph: Graph, inputs: Arrays) -> Data:
    """Returns the data of a script. As in `run --check`, the gaps in the inputs' buffers hold NaN."""
    refuse(obstacles(graph))
    keys, known, arrays = keys_of(graph), with_derived(graph, inputs), {}
    for tensor, array in poisoned(graph, inputs).items():
        memory = to_memory(graph, tensor, array, poison=True)
        is_typed = type_of(tensor) in _TORCH_TYPES
        arrays[f"input/{keys[tensor]}"] = memory.view(numpy_type(type_of(tensor))) if is_typed else memory
    reasons = {t: "PyTorch cannot read its type or layout" for t in graph.outputs if not _is_plain(t)}
    masks_drawn = (node.outputs.get(RNG_DUMP) for node in graph.nodes)  # a kernel need not write all of it
    reasons |= dict.fromkeys(filter(None, masks_drawn), "it holds cuDNN's random numbers")
    if refusals(graph):
        reasons = dict.fromkeys(graph.outputs, "the reference cannot compute it")
    random = set(random_outputs(graph))
    compared = [tensor for tensor in graph.outputs if tensor not in reasons]
    found = evaluate_rows(graph, inputs, dict.fromkeys(compared), with_bounds=True)
    masks, uses, shares, outputs = defined(graph, inputs), Uses(graph.nodes), tolerances(graph), []
    for tensor in graph.outputs:
        size = memory_size(graph, tensor, known)
        if tensor in reasons:
            outputs.append(Buffer(keys[tensor], tensor.uid, "uint8", size, skipped=reasons[tensor]))
            continue
        output, size = Output(tensor, uses, known, {}, shares[tensor]), size * 8 // BITS[type_of(tensor)]
        shape, stride = _view(output, size)
        sides = widen(found.values[tensor]), found.bounds.get(tensor, np.zeros(1)), masks.get(tensor, np.ones(1, bool))
        expected, bound, is_defined = (_viewed(tensor, side, size, shape, stride) for side in sides)
        expected = np.where(is_defined, expected, 0)
        slack, limit = segment_limits(expected, widen(bound), output.limit)
        doubt = _doubt(output, expected, widen(bound), is_defined)
        if tensor in random:
            doubt, slack = "a random stream decides it, so it is checked only for NaN", np.full(shape, _ANY_NUMBER)
        wide = np.float64 if BITS[type_of(tensor)] > 16 else np.float32
        named = {"expected": expected, "slack": np.where(is_defined, slack, np.inf), "limit": limit}
        arrays |= {f"{name}/{keys[tensor]}": array.astype(wide) for name, array in named.items()}
        outputs.append(Buffer(keys[tensor], tensor.uid, ARRAY_TYPES[type_of(tensor)], size, shape, stride, doubt))
    return Data(arrays, outputs, {tensor: found.values[tensor] for tensor in compared})


def _doubt(output: Output, expected: Array, bound: Array, is_defined: Array) -> str:
    """Returns why a result within the script's limits would prove too little, if it would."""
    if not is_defined.any():
        return "none of its elements is in use"
    if not (is_defined & np.isfinite(expected)).any():
        return "every element of the reference's is NaN or infinite"
    with np.errstate(all="ignore"):
        found = judge(expected, expected, bound, output.limit)
    blind = found.is_blind[matters(found.size)]
    if blind.size and blind.mean() > MOST_BLIND:
        return f"the error bounds are so wide that a zeroed row would pass in {blind.mean():.0%} of the rows"
    return ""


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
