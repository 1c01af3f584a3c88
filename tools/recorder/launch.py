"""Runs a built case on the GPU."""

from typing import Any

import numpy as np
from cuda.bindings import runtime
from numpy.typing import NDArray

from tools.recorder.case import NUMPY_TYPES, Case

Arrays = dict[str, NDArray[Any]]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(result[0].name)
    return result[-1]


def _copy(target: int, source: int, size: int) -> None:
    _checked(runtime.cudaMemcpy(target, source, size, runtime.cudaMemcpyKind.cudaMemcpyDefault))


def _elements(entry: dict[str, Any], memory: NDArray[Any], inputs: dict[int, NDArray[Any]]) -> NDArray[Any]:
    """The tensor's elements within its memory: shape `dim`, or the used part of a ragged buffer."""
    if "ragged_offset_uid" in entry:
        end = int(inputs[entry["ragged_offset_uid"]].ravel()[-1])
        return memory[: end * entry.get("ragged_offset_multiplier", 1)]
    strides = [step * memory.itemsize for step in entry["stride"]]
    return np.ndarray(entry["dim"], memory.dtype, memory.view(np.uint8), strides=strides)


def launch(case: Case, document: dict[str, Any]) -> tuple[Arrays, Arrays]:
    """The inputs and outputs by uid. Outputs start as 0xFF bytes, so an element that cuDNN skips reads as NaN."""
    entries = {entry["uid"]: entry for entry in document["tensors"]}
    inputs = {tensor.get_uid(): data for tensor, data in case.inputs}
    outputs = [uid for node in document["nodes"] for uid in node["outputs"].values() if not entries[uid]["is_virtual"]]
    memories, elements, pointers = {}, {}, {}
    for uid in [*inputs, *outputs]:
        entry = entries[uid]
        span = 1 + sum((extent - 1) * step for extent, step in zip(entry["dim"], entry["stride"], strict=True))
        memory = memories[uid] = np.empty(span, NUMPY_TYPES[entry["data_type"] or case.io])
        memory.view(np.uint8)[:] = 0 if uid in inputs else 0xFF
        elements[uid] = _elements(entry, memory, inputs)
        if uid in inputs:
            elements[uid][...] = inputs[uid]
        if entry["is_pass_by_value"]:
            pointers[uid] = memory.ctypes.data
        else:
            pointers[uid] = _checked(runtime.cudaMalloc(memory.nbytes))
            _copy(pointers[uid], memory.ctypes.data, memory.nbytes)

    workspace = _checked(runtime.cudaMalloc(max(case.graph.get_workspace_size(), 16)))
    case.graph._execute(pointers, workspace, case.device["handle"])
    _checked(runtime.cudaDeviceSynchronize())
    for uid in outputs:
        _copy(memories[uid].ctypes.data, pointers[uid], memories[uid].nbytes)
    return (
        {str(uid): np.ascontiguousarray(elements[uid]) for uid in inputs},
        {str(uid): np.ascontiguousarray(elements[uid]) for uid in outputs},
    )
