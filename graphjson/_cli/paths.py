"""Handles the paths on a command line: finds and reads documents, and checks the names of outputs."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphjson._cli import CLEAN, FINDINGS, UNUSABLE, UsageError, describe_error, remark
from graphjson._diagnostics import counted
from graphjson._ir import Graph
from graphjson._os.folders import files_below
from graphjson._serde.document import Document, OffsetType, read, read_file
from graphjson._serde.json_text import read_limited
from graphjson._serde.originals import require_replaceable

STANDARD_INPUT = "-"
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


def open_document(path: str, offset_type: OffsetType | None = None) -> Document:
    """Reads the document at a path, or on standard input. Raises OSError if it cannot be read."""
    if path == STANDARD_INPUT:
        return read(read_limited(sys.stdin.buffer), Graph(), "<stdin>", offset_type=offset_type)
    return read_file(path, Graph(), offset_type=offset_type)


def check_output(output: str | None, writes: str, allowed: tuple[str, ...], reads: Iterable[str | None] = ()) -> None:
    """Rejects a file that the command `reads`, a log, a plan blob, and a suffix that promises another format."""
    if output and Path(output).is_file() and any(Path(p).is_file() and Path(p).samefile(output) for p in reads if p):
        raise UsageError(f"{output} is read by this command, so it cannot be the output too")
    suffix = Path(output or "").suffix.lower()
    if suffix in _PROMISES and suffix not in allowed:
        raise UsageError(
            f"the name {output} promises {_PROMISES[suffix]}, but this command writes {writes}; "
            f"end the name in {allowed[0]}"
        )
    if output:
        require_replaceable(output)


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a document, a folder of them, or - for standard input"
    )
    parser.add_argument(
        "--only-graphs",
        action="store_true",
        help="skip JSON that is not a graph even where it is named, and accept finding none; for commit hooks",
    )


class Batch:
    """The documents that many paths stand for. A path that cannot be read is reported, and does not stop the rest."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._paths: list[str] = arguments.paths
        self._only_graphs: bool = arguments.only_graphs
        self._read = self._skipped = self._unusable = 0
        self._walked: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, Document]]:
        files: dict[str, bool] = {}
        for path in self._paths:
            if path != STANDARD_INPUT and Path(path).is_dir():
                below = sorted(files_below(path, self._walked, self.report))
                files = {file: False for file in below if file.lower().endswith(".json")} | files
            else:
                files[path] = not self._only_graphs
        for path, must_be_graph in files.items():
            try:
                document = open_document(path)
            except OSError as error:
                self.report(error)
                continue
            if document.is_foreign and not must_be_graph:
                self._skipped += 1
            else:
                self._read += 1
                yield path, document

    def report(self, error: OSError) -> None:
        remark(f"graphjson: {describe_error(error)}")
        self._unusable += 1

    def finish(self, outcome: str, *, failed: bool) -> int:
        """Prints the summary, and returns the exit status."""
        sys.stdout.flush()
        skipped = f"; skipped {counted(self._skipped, 'other JSON file')}" if self._skipped else ""
        if not self._read and not self._only_graphs:
            if not self._unusable:
                remark(f"graphjson: found no graph document in {', '.join(self._paths)}{skipped}")
            return UNUSABLE
        remark(f"{counted(self._read, 'document')}: {outcome}{skipped}")
        return UNUSABLE if self._unusable else FINDINGS if failed else CLEAN
