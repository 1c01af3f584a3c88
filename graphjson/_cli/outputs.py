"""Refusing an output's name that promises a format which the command does not write."""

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


def check_suffix(output: str | None, writes: str, *, allowed: tuple[str, ...]) -> None:
    """A suffix that promises nothing, such as .bin or none at all, is always allowed."""
    suffix = Path(output or "").suffix.lower()
    if suffix in _PROMISES and suffix not in allowed:
        raise UsageError(
            f"the name {output} promises {_PROMISES[suffix]}, but this command writes {writes}; "
            f"end the name in {allowed[0]}"
        )
