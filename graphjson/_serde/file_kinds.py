"""Identifies a file that is not what a command expects, from its first bytes. Nothing in it is ever unpickled."""

import re
import zlib
from contextlib import suppress
from typing import NamedTuple

#: Enough of a file to name it.
HEAD_BYTES = 4096


class FileKind(NamedTuple):
    name: str
    #: The next step for someone who has such a file.
    help: str
    #: Whether it may hold any other file.
    is_packed: bool = False


PLAN_FILE = FileKind(
    "a plan file from `graphjson compile`",
    "It holds compiled code, but no graph and no tensors. `graphjson show` lists it, and `run --plan` runs it.",
)
NPZ = FileKind("a NumPy .npz archive", "Give it to --inputs, under a name that ends in .npz.")
GZIP = FileKind("compressed with gzip", "Decompress it first, with `gunzip`.", is_packed=True)
XZ = FileKind("compressed with xz", "Decompress it first, with `unxz`.", is_packed=True)
BZIP2 = FileKind("compressed with bzip2", "Decompress it first, with `bunzip2`.", is_packed=True)
ZIP = FileKind("a zip archive", "Unpack it first.", is_packed=True)
TAR = FileKind("a tar archive", "Unpack it first.", is_packed=True)
OTHER_ARCHIVE = FileKind("packed with Zstandard, LZ4, 7-Zip or RAR", "Unpack it first.", is_packed=True)
SAFETENSORS = FileKind("a safetensors file", "Give it to --inputs, under a name that does not end in .npz.")
_TORCH = FileKind(
    "a file from torch.save",
    "graphjson never unpickles. Save tensors for --inputs with safetensors.torch.save_file({name: tensor}, path).",
)
_ZIP_HEADER = rb"PK\x03\x04.{26}"
#: The first that matches names the file.
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": FileKind(
        "a Git LFS pointer", "Fetch the file that it stands for with `git lfs pull`."
    ),
    rb"\x93NUMPY": FileKind(
        "a NumPy .npy file",
        'Its one array has no name. Save it for --inputs with numpy.savez("inputs.npz", name=numpy.load(path)).',
    ),
    _ZIP_HEADER + rb"[^\x00]*/data\.pkl": _TORCH,
    _ZIP_HEADER + rb"[^\x00]*\.npy": NPZ,
    _ZIP_HEADER: ZIP,
    # Before PyTorch 1.6, and on request since, the file is a series of pickles that starts with this number.
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,
    rb'.{4}\x00{4}\{"': SAFETENSORS,
    rb"\x80[\x02-\x05]": FileKind(
        "a Python pickle",
        "graphjson never unpickles. Save a graph with graphjson.dump, and arrays with numpy.savez or safetensors.",
    ),
    rb"\x89HDF": FileKind("an HDF5 file", "Save its arrays for --inputs with numpy.savez or safetensors."),
    rb"\x1f\x8b": GZIP,
    rb"\xfd7zXZ\x00": XZ,
    rb"BZh[1-9]1AY&SY": BZIP2,
    rb".{257}ustar(\x00|  \x00)": TAR,
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": OTHER_ARCHIVE,
}


def file_kind(data: bytes) -> FileKind | None:
    head = data[:HEAD_BYTES]
    with suppress(zlib.error):
        if b'"graphjson-plan"' in zlib.decompressobj(wbits=31).decompress(head, 64):
            return PLAN_FILE
    return next((kind for signature, kind in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
