"""Reads `[tool.graphjson]` of pyproject.toml, where a project states its GPUs and its cuDNN."""

import argparse
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from graphjson._cli import UsageError


def add_cuda(parser: argparse.ArgumentParser) -> None:
    help = "ask cuDNN for CUDA 12 or 13, or with a version of NVRTC such as 12.8 (default: as installed)"
    parser.add_argument("--cuda", default="", metavar="VERSION", help=help)


class Project(NamedTuple):
    file: str = ""
    targets: tuple[str, ...] = ()
    cudnn: str | None = None
    cuda: str = ""


class Projects:
    """Finds the settings for each document. Every folder is looked at once."""

    def __init__(self) -> None:
        self._nearest = cache(self._look_up)

    def of(self, path: str) -> Project:
        """Returns the nearest settings above the document, or else above the current folder."""
        folder = os.path.dirname(os.path.abspath(path))  # noqa: PTH100, PTH120 (a tenth of pathlib's time)
        return self._nearest(folder) or self._nearest(os.path.abspath("")) or Project()  # noqa: PTH100

    def _look_up(self, folder: str) -> Project | None:
        file, parent = Path(folder, "pyproject.toml"), str(Path(folder).parent)
        if os.path.isfile(file) and (table := _table(file)) is not None:  # noqa: PTH113 (it never raises)
            return _project(file, table)
        return None if parent == folder else self._nearest(parent)


def _table(file: Path) -> Any:
    if b"graphjson" not in (data := file.read_bytes()).replace(b"\0", b""):  # in UTF-16 too, which is then refused
        return None
    import tomllib

    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not TOML in UTF-8: {error}") from None
    return tools.get("graphjson") if isinstance(tools, dict) else None


def _project(file: Path, table: Any) -> Project:
    def refuse(problem: str) -> UsageError:
        return UsageError(f"{file}: in [tool.graphjson], {problem}")

    def placed(name: str) -> str:
        """A profile or a folder is named from the project's root."""
        return str(path) if name != "torch" and os.path.exists(path := file.parent / name) else name  # noqa: PTH110

    if not isinstance(table, dict) or table.keys() - {"targets", "cudnn", "cuda"}:
        raise refuse("the only keys are targets, cudnn and cuda")
    targets, cudnn, cuda = table.get("targets", []), table.get("cudnn", ""), table.get("cuda", "")
    targets = [targets] if isinstance(targets, str) else targets
    if not (isinstance(targets, list) and all(isinstance(target, str) for target in targets)):
        raise refuse('targets must be a list of names, as in ["h100", "b200"]')
    if not {type(cudnn), type(cuda)} <= {str, int}:  # TOML reads 9.20 as 9.2
        raise refuse('cudnn and cuda must each be one version in quotes, as in "9.20"')
    from graphjson._backends.cudnn.frontend.gpus import shipped_profile

    gpus = tuple(target if shipped_profile(target) else placed(target) for target in targets)
    return Project(str(file), gpus, placed(str(cudnn)) if cudnn else None, str(cuda))
