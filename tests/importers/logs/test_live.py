"""Logs that real cuDNN and the real frontend write during the test."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import graphjson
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


SOFTCAP, CAUSAL = "DIV TANH_FWD MUL", "GEN_INDEX GEN_INDEX CMP_GE BINARY_SELECT"


@pytest.mark.parametrize(
    "graphs, written, lost",
    [
        (["forward:plain", "backward:plain"], ["", ""], 0),
        (["forward:softcap", "backward:softcap:rescale"], [SOFTCAP, f"{SOFTCAP} MUL"], 0),
        (["forward:causal", "backward:plain:rescale"], [CAUSAL, "MUL"], 0),
        # One document, built with two callbacks and with none.
        (["forward:plain", "forward:softcap", "forward:bias"], ["", "ADD", SOFTCAP], 0),
        # Two documents that differ only in a value that cuDNN does not log. Its own graph takes that as an input.
        (["forward:plain:0.5", "forward:softcap"], [SOFTCAP], 2),
    ],
)
def test_callbacks(graphs, written, lost, tmp_path):
    extracted = extract_paths(tmp_path / "out", *logs_of(tmp_path, *graphs))

    ops = [graphjson.load(path).nodes[0].op for path in (tmp_path / "out").glob("*.json")]
    steps = [" ".join(step.mode for *_, step in op.named_steps()) if op.has_score_mod else "" for op in ops]
    assert (extracted.status, sorted(steps), len(extracted.rows) - len(ops)) == (min(lost, 1), sorted(written), lost)
