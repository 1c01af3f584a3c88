"""Adds files to the user's folder, which several processes may be writing at once. Nothing in it is replaced."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

from graphjson._api import dumps
from graphjson._builder.graph import Graph
from graphjson._os.files import write_atomically
from graphjson._os.stopping import deferred_signals
from graphjson._serde.models import LOG_KEY
from graphjson._verify import check_graph


def save_document(folder: Path, graph: Graph, since: float) -> tuple[Path, bool]:
    """Returns the graph's file, and whether this call wrote it.

    An equal document that is there already is shared. One of a `cudnn.pygraph` names the plan that it ran with, so it
    is shared only if it was written `since` this capture began.
    """
    root, checked = next((node for node in graph.nodes if node.op.is_contraction), graph.nodes[0]), check_graph(graph)
    shape = "x".join(map(str, next((tensor.dim for tensor in root.inputs.values()), ())))
    stem = "-".join(filter(None, (root.tag.lower(), shape, graph.fingerprint()[:8] if checked.is_valid else "invalid")))
    data = dumps(graph).encode()
    essence, shared = _essence(data), []

    def is_shared(path: Path) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if path.is_file() and (essence[1] or path.stat().st_mtime >= since):
                shared.extend([path] * (_essence(path.read_bytes()) == essence))
        return bool(shared)

    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}.json" for n in count(1))
    # Tensors that have lost their document must not seem to belong to this one.
    free = (path for path in paths if not os.path.lexists(path.with_suffix(".safetensors")) or path.exists())
    with _draft(folder, data) as draft:
        return _publish(draft, free, is_shared), not shared


def _essence(data: bytes) -> tuple[object, object]:
    document = json.loads(data)
    return document | {"gid": None, LOG_KEY: None}, document.get(LOG_KEY, {}).get("pytorch")


def save_tensors(document: Path, source: bytes | Path) -> Path:
    """Saves a call as NAME.safetensors or, if another call has that name, as NAME.2.safetensors and so on."""
    paths = (document.with_suffix(f"{f'.{n}' * (n > 1)}.safetensors") for n in count(1))
    with _draft(document.parent, source) if isinstance(source, bytes) else contextlib.nullcontext(source) as draft:
        return _publish(draft, paths, lambda _: False)


@contextlib.contextmanager
def _draft(folder: Path, data: bytes) -> Iterator[Path]:
    draft = folder / f".graphjson-{os.urandom(8).hex()}.tmp"
    with deferred_signals():
        try:
            write_atomically(draft, data)
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _publish(draft: Path, paths: Iterable[Path], is_shared: Callable[[Path], bool]) -> Path:
    """Gives a finished file the first free name, in one step, so that no other process sees half of it."""
    for path in paths:
        try:
            try:
                path.hardlink_to(draft)
            except OSError:  # the name is taken, or the file system has no hard links
                path.touch(exist_ok=False)
                draft.replace(path)
            break
        except FileExistsError:
            if is_shared(path):
                break
    return path
