"""One capture from start to end, of a block of code or of a command."""

import contextlib
import json
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from graphjson._capture.journal import Event, Settings
from graphjson._capture.judge import Judge
from graphjson._capture.process import Watch
from graphjson._capture.summary import summarize
from graphjson._os.files import StrPath
from graphjson._os.stopping import removed_if_killed

Tensors = Literal["nonfinite", "last"] | None


def environment(settings: Settings) -> dict[str, str]:
    """Returns the variables with which every Python that a command starts is watched."""
    path = os.pathsep.join(filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))))
    return {"GRAPHJSON_CAPTURE": json.dumps(settings), "PYTHONPATH": path}


@contextlib.contextmanager
def session(
    folder: StrPath, tensors: Tensors, check: bool, on_finding: Callable[[Event], None] | None = None
) -> Iterator[Judge]:
    """With `on_finding`, it is a command's session, and otherwise a block's."""
    path, owner = Path(folder).absolute(), os.getpid()
    path.mkdir(parents=True, exist_ok=True)
    # Ranks on other hosts can reach only the user's folder, and /tmp may have no room for the calls that wait.
    is_shared = check or on_finding is not None
    scratch = Path(tempfile.mkdtemp(prefix=".graphjson-", dir=path if is_shared else None))
    with removed_if_killed(scratch) if is_shared else contextlib.nullcontext():
        try:
            since = scratch.stat().st_mtime if on_finding else math.inf
            yield Judge(Settings(str(path), str(scratch), tensors, check, since), on_finding or (lambda event: None))
        finally:
            if os.getpid() == owner:
                shutil.rmtree(scratch, ignore_errors=True)


class Captured(list[Path]):
    """The paths of the documents that `capture` has saved. The attributes are set when its block ends.

    Attributes:
        summary: The text with which `graphjson capture` ends.
        is_clean: Whether the command would have exited 0: a graph was seen, no call went wrong and, with `check`,
            nothing went unseen or unjudged.
    """

    __module__ = "graphjson"

    summary: str = ""
    is_clean: bool = False


@contextlib.contextmanager
def capture(folder: StrPath, *, tensors: Tensors = None, check: bool = False) -> Iterator[Captured]:
    """Saves the graphs of PyTorch's attention and convolutions, and of `cudnn.pygraph`, that run inside the block.

    It does for all threads of this process what `graphjson capture` does for a command. Each distinct graph is saved as
    NAME.json before its kernel starts, and results do not change. If a call went wrong or anything went unseen, the
    block ends with a RuntimeWarning that holds the summary.

    Args:
        folder: The folder to write into. It is made if it is missing, and no file in it is replaced.
        tensors: Also saves the inputs and outputs of a call as NAME.safetensors, which `compare`, `reduce` and `repro`
            read. `"nonfinite"` takes each graph's first call that makes NaN or infinity, and `"last"` its last call.
        check: Also has the reference judge the first call of each graph in each module, and later ones ever more
            rarely. A wrong call is saved. The block's end waits for the verdicts.

    Returns:
        A context manager. It yields the list of the documents' paths, which grows as they are saved.

    Raises:
        OSError: The folder cannot be made.
        ValueError: `tensors` is none of the above.
    """
    if tensors not in (None, "nonfinite", "last"):
        raise ValueError(f'tensors must be "nonfinite", "last" or None, not {tensors!r}')
    paths, owner = Captured(), os.getpid()
    with session(folder, tensors, check) as judge:
        watch = Watch(judge.settings, lambda path: None if path in paths else paths.append(path))
        if check:
            judge.start()
        is_failing = True
        try:
            yield paths
            is_failing = False
        except KeyboardInterrupt:
            judge.abandon()
            raise
        finally:
            watch.close()
            if os.getpid() == owner:  # a forked process may leave the block too
                summary = summarize(judge, os.fspath(folder))
                paths.summary, paths.is_clean = summary.text, not summary.has_failed
                # Where warnings are errors, this one must not take the place of the program's own exception.
                with contextlib.suppress(*[RuntimeWarning] * is_failing):
                    if summary.has_failed or summary.has_gaps:
                        warnings.warn(f"graphjson.capture:\n{summary.text}", RuntimeWarning, stacklevel=3)
