"""Every command and snippet of the manual works as it is written."""

import os
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.docs.snippets import PAGES, blocks, run_page
from tests.support import COMMAND, FIXTURES, path_of

#: What a page needs beyond the core installation.
NEEDS = {
    "start-from-jax": [pytest.mark.jax, pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")],
    "check-a-gpu": [pytest.mark.cudnn, pytest.mark.fetches],
    **dict.fromkeys(("check-a-result", "get-graphs", "reducing", "run-a-graph"), (pytest.mark.gpu,)),
}
#: `make test-cudnn` has installed it, which saves a download.
OLDEST_CUDNN = FIXTURES.parent / ".cache/cudnn-9.19"
#: It needs a planted bug, so it has a test of its own.
ELSEWHERE = "file-a-bug"
#: Stands in for the reader's program, which leaves recorded logs where the variables say, or else trains.
TRAIN = """
import gzip, os, pathlib, shutil

if "CUDNN_FRONTEND_LOG_INFO" not in os.environ:
    import torch

    layer = torch.nn.TransformerEncoderLayer(64, 4, 64, 0.0, batch_first=True, dtype=torch.bfloat16)
    for _ in range(3):
        layer(torch.ones(2, 64, 64, dtype=torch.bfloat16)).sum().backward()
    raise SystemExit
shutil.copy("fixtures/logs/pytorch-2.11.log", os.environ["CUDNN_FRONTEND_LOG_FILE"])
if os.environ.get("CUDNN_LOGLEVEL_DBG") == "3":
    pathlib.Path(os.environ["CUDNN_LOGDEST_DBG"]).write_bytes(gzip.open("fixtures/logs/backend/built.log.gz").read())
"""


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, request):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "bin").mkdir()
    if request.config.pluginmanager.has_plugin("tests.simulated.plugin"):
        (tmp_path / "bin/graphjson").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tests.simulated "$@"\n')
        (tmp_path / "bin/graphjson").chmod(0o755)
        monkeypatch.setenv("PYTHONPATH", str(FIXTURES.parent), prepend=os.pathsep)
    if request.node.get_closest_marker("fetches") and OLDEST_CUDNN.exists():
        (tmp_path / "cache/graphjson/cudnn").mkdir(parents=True)
        (tmp_path / "cache/graphjson/cudnn/9.19").symlink_to(OLDEST_CUDNN)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{COMMAND.parent}", prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=NEEDS.get(page.stem, ()))
        for page in PAGES
        if blocks(page) and page.stem != ELSEWHERE
    ],
)
def test_the_page_works_as_written(page, readers_folder, request):
    namespace = {}
    if request.node.get_closest_marker("gpu"):
        torch = request.getfixturevalue("torch")
    if page.stem == "get-graphs":
        from tests.capture.test_capture import attention

        namespace = {"model": lambda batch: attention(torch)[0](), "batch": None}
    else:
        (readers_folder / "graphs").mkdir()
        for name in ("sdpa", "conv_fprop"):
            shutil.copyfile(path_of(name), readers_folder / f"graphs/{name}.json")

    run_page(page, namespace)

    assert len(namespace.get("paths", [None])) == 1
