"""Logs that real cuDNN and the real frontend write during the test."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.importers.logs.support import extract_paths
from tests.support import ROOT, TIMEOUT, cli

pytestmark = pytest.mark.cudnn


def logs_of(folder, *graphs):
    frontend, backend = folder / "frontend.log", folder / "backend.log"
    variables = {
        "CUDNN_FRONTEND_LOG_INFO": "1",
        "CUDNN_FRONTEND_LOG_FILE": str(frontend),
        "CUDNN_LOGLEVEL_DBG": "3",
        "CUDNN_LOGDEST_DBG": str(backend),
    }
    command = [sys.executable, "-m", "tests.importers.logs.program", *graphs]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, timeout=TIMEOUT)
    return frontend, backend


def test_a_graph_that_builds_and_one_that_is_refused(tmp_path):
    from graphjson._backends.cudnn.frontend.libraries import frontend

    logs = logs_of(tmp_path, "convolution", "refused")
    version = frontend().backend_version_string()

    for index, chosen in enumerate([logs[:1], logs, logs[1:]]):
        extracted = extract_paths(tmp_path / str(index), *chosen)
        refused, built = extracted.record(0), extracted.record(1)
        assert extracted.status == 0 and [row["graph"][:5] for row in extracted.rows] == ["block", "conv_"]
        assert (refused["outcome"], refused["sm_version"], refused["cudnn_version"]) == ("failed", 90, version)
        assert refused["error"].startswith("No valid engine configs") and "only pointwise" in refused["reasons"]
        assert built["outcome"] == "built" and f" : {built['engine'].replace('_', ' ').split()[0]}_" in (
            logs[0].read_text().replace(": _", ": ")
        )

    # The document loads in the frontend, record and all, and the suggested command reproduces the refusal.
    graph = frontend().backend_graph(sm_version=90)
    graph.deserialize(extracted.path(1).read_text())
    graph.validate()
    assert [node["tag"] for node in json.loads(repr(graph))["nodes"]] == ["CONV_FPROP"]
    status, _, err = cli(*shlex.split(extracted.err.rpartition("next: graphjson")[2]))
    assert status == 1 and "only pointwise" in err


@pytest.mark.parametrize(
    "graphs, written, lost",
    [
        (["forward:plain", "backward:plain"], 2, []),
        (["forward:softcap", "backward:softcap"], 0, ["DIV, TANH_FWD and MUL"] * 2),
        (["forward:causal", "backward:plain:rescale"], 0, ["a causal mask", "MUL by a scalar"]),
        # cuDNN's own graph says what the callback did, so that one is written.
        (["forward:bias"], 1, ["ADD of a bias"]),
        # One document, built with the callback and without.
        (["forward:plain", "forward:softcap"], 1, ["DIV, TANH_FWD and MUL"]),
        # Two documents that differ only in a value that cuDNN does not log.
        (["forward:plain:0.5", "forward:softcap"], 0, ["DIV, TANH_FWD and MUL"] * 2),
    ],
)
def test_callbacks(graphs, written, lost, tmp_path):
    extracted = extract_paths(tmp_path / "out", *logs_of(tmp_path, *graphs))

    refused = [row["what varies"].rpartition(": ")[2] for row in extracted.rows if row["graph"] == "(not written)"]
    assert (extracted.status, len(extracted.rows) - len(refused), refused) == (int(bool(lost)), written, lost)
