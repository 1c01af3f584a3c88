"""Checks the name of an output file before a command does its work."""

from collections.abc import Iterable
from pathlib import Path

from graphjson._cli import UsageError

_FORMATS = {
    "JSON": ".json",
    "safetensors": ".safetensors",
    "a NumPy archive": ".npz",
    "a single NumPy array": ".npy",
    "a PyTorch file": ".pt .pth .ckpt",
    "a pickle": ".pkl .pickle .joblib",
    "HDF5": ".h5 .hdf5",
    "a MATLAB file": ".mat",
    "ONNX": ".onnx",
    "GGUF": ".gguf",
    "a table": ".csv .tsv .parquet .xlsx",
    "text": ".txt .log .yaml .yml",
    "a picture": ".svg .png .pdf .dot",
    "gzip": ".gz",
    "a compressed archive": ".zip .tar .tgz .bz2 .xz .zst",
}
_PROMISES = {suffix: name for name, suffixes in _FORMATS.items() for suffix in suffixes.split()}


def check_output(output: str | None, writes: str, allowed: tuple[str, ...], reads: Iterable[str | None] = ()) -> None:
    """Rejects a file that the command `reads`, or a suffix of another format. One such as .bin is always allowed."""
    if output and Path(output).is_file() and any(Path(p).is_file() and Path(p).samefile(output) for p in reads if p):
        raise UsageError(f"{output} is read by this command, so it cannot be the output too")
    suffix = Path(output or "").suffix.lower()
    if suffix in _PROMISES and suffix not in allowed:
        raise UsageError(
            f"the name {output} promises {_PROMISES[suffix]}, but this command writes {writes}; "
            f"end the name in {allowed[0]}"
        )
