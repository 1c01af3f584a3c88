"""Tensor files: safetensors, or .npz by its suffix. Nothing is ever unpickled."""

import io
import json
import os
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from graphjson._arrays.capacity import elements, require_memory
from graphjson._arrays.rounding import Array, Arrays, is_whole, numpy_type
from graphjson._arrays.storage import unpack
from graphjson._diagnostics import GraphError, quote
from graphjson._diagnostics.rules import values
from graphjson._ir import DataType, Tensor, type_of
from graphjson._os.files import StrPath, write_atomically
from graphjson._serde.file_kinds import NPZ, SAFETENSORS, file_kind

#: A larger safetensors file is mapped into memory, since reading and copying it would take as long as a sampled check.
_LARGEST_READ = 2**24
_NUMPY_TYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
#: The types that safetensors has and NumPy lacks.
_NARROW_TYPES: dict[str, DataType] = {
    "BF16": "BFLOAT16",
    "F8_E4M3": "FP8_E4M3",
    "F8_E5M2": "FP8_E5M2",
    "F8_E8M0": "FP8_E8M0",
}


def read_tensors(path: StrPath) -> dict[str, Array]:
    is_large = Path(path).is_file() and Path(path).stat().st_size > _LARGEST_READ and not _is_npz(path)
    with Path(path).open("rb") as file:
        data = file.read(_LARGEST_READ if is_large else -1)
    try:
        if is_large:
            return _decoded(_mapped_entries(path))
        return _read_npz(data) if _is_npz(path) else _decoded(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have errors of their own
        kind = file_kind(data)
        kind = None if kind is (NPZ if _is_npz(path) else SAFETENSORS) else kind
        cause = f"it is {kind.name}" if kind else error
        message = f"cannot be read as {'an .npz' if _is_npz(path) else 'a safetensors'} file: {cause}"
        finding = values.TENSOR_FILE.at(None, (), message, kind.help if kind else None)
        raise GraphError([finding.diagnostic(file=os.fspath(path))]) from None


def write_tensors(path: StrPath, arrays: Mapping[str, Array]) -> None:
    write_atomically(path, encode_tensors(arrays, as_npz=_is_npz(path)))


def encode_tensors(arrays: Mapping[str, Array], *, as_npz: bool = False) -> bytes:
    # safetensors takes an array's bytes as they lie, whatever its strides.
    plain = {key: np.ascontiguousarray(array, _written_type(array.dtype, as_npz)) for key, array in arrays.items()}
    return _npz(plain) if as_npz else safetensors.numpy.save(plain)


def require_memory_to_write(path: StrPath, tensors: Collection[Tensor], known: Arrays, held: int = 0) -> None:
    """Refuses a file of these tensors that the machine cannot build while it holds `held` other bytes."""
    for tensor in tensors:
        size, old = known[tensor].size if tensor in known else elements(tensor, known), numpy_type(type_of(tensor))
        new = _written_type(old, _is_npz(path))
        # The file is built in memory and copied once, and an array that changes its type is copied before that.
        held += size * new.itemsize * (2 if new == old else 3)
    require_memory(held, tensors, known, f"with {path} to write, it")


def _written_type(dtype: np.dtype[Any], as_npz: bool) -> np.dtype[Any]:
    """A type that the format lacks is written as float32 or int8, which hold its values exactly."""
    if dtype in _NUMPY_TYPES.values() or (not as_npz and dtype in map(numpy_type, _NARROW_TYPES.values())):
        return dtype
    return np.dtype(np.int8 if is_whole(np.empty(0, dtype)) else np.float32)


def _is_npz(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".npz"


def _mapped_entries(path: StrPath) -> list[tuple[str, dict[str, Any]]]:
    """Returns what `safetensors.deserialize` would, with views of the file for copies. `get_tensor` lacks FP8."""
    with safetensors.safe_open(path, "numpy") as verified:
        keys = verified.keys()
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    return [(key, header[key] | {"data": data[start:][slice(*header[key]["data_offsets"])]}) for key in keys]


def _decoded(entries: list[tuple[str, dict[str, Any]]]) -> dict[str, Array]:
    arrays = {}
    for key, entry in sorted(entries):
        raw = np.frombuffer(entry["data"], np.uint8)
        if entry["dtype"] == "F4":
            flat = unpack(raw, 4).view(numpy_type("FP4_E2M1"))
        elif entry["dtype"] in _NUMPY_TYPES:
            flat = raw.view(_NUMPY_TYPES[entry["dtype"]])
        elif entry["dtype"] in _NARROW_TYPES:
            flat = raw.view(numpy_type(_NARROW_TYPES[entry["dtype"]]))
        else:
            raise ValueError(f"{quote(key)} is of type {entry['dtype']}, which no tensor takes")
        arrays[key] = flat.reshape(entry["shape"])
    return arrays


def _read_npz(data: bytes) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name, count in Counter(archive.namelist()).items():
            key = name.removesuffix(".npy")
            if count > 1 or key in arrays:
                raise ValueError(f"it holds {quote(key)} twice")
            with archive.open(name) as member:
                arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
            if arrays[key].dtype.kind == "V":
                raise ValueError(f"{quote(key)} has lost its type; save BFLOAT16 and FP8 as float32, or as safetensors")
    return arrays


def _npz(arrays: Mapping[str, Array]) -> bytes:
    # numpy.savez takes the keys as keyword arguments, and so cannot write a tensor that is named "file".
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()
