"""The standalone script passes no output that `compare` would not."""

import runpy

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from graphjson._debug.repro.data import script_data
from graphjson._verify import resolve
from tests.compare import workloads
from tests.compare.test_passing import drawn, softcap
from tests.support import cli, path_of


def test_the_data_say_why_an_output_cannot_pass():
    def reason(graph, given):
        resolved = resolve(graph)
        return script_data(resolved, bind(resolved, graphjson.random_inputs(graph, given))).outputs[0].skipped

    plain, blind = workloads.attention((1, 2, 16, 16)), softcap(30, cap=60, intermediate="BFLOAT16")

    assert reason(plain, {}) == ""
    assert "NaN or infinite" in reason(plain, {"v": np.full((2, 16, 16), np.nan)})
    assert "a random stream" in reason(workloads.attention((1, 2, 16, 16), rate=0.5), {})
    assert "a zeroed row would pass" in reason(blind, drawn(blind))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "factor", "words"),
    [
        ("sdpa_dropout_philox", 1, "'o': NOT JUDGED: a random stream"),
        ("sdpa_dropout_philox", np.nan, "'o': MISMATCH"),
        ("sdpa_fp8", 1 / 1.1, "MISMATCH: 1.1 times the expected values"),
    ],
)
def test_the_script_fails(name, factor, words, tmp_path, torch, capsys, monkeypatch):
    monkeypatch.setattr("graphjson._cli.commands.repro.missing_gpu", lambda: "none")  # a trial takes a process
    assert cli("repro", path_of(name), "-o", tmp_path).status == 0
    data = {key: array.copy() for key, array in read_tensors(tmp_path / "data.safetensors").items()}
    max((array for key, array in data.items() if key.startswith("expected/")), key=np.size)[...] *= factor
    write_tensors(tmp_path / "data.safetensors", data)

    assert runpy.run_path(str(tmp_path / "repro.py"))["main"]() == 1
    assert words in capsys.readouterr().out


def test_the_limits_are_those_of_the_criterion():
    graph = workloads.matmul(4, 16, 128)
    resolved = resolve(graph)
    arrays = script_data(resolved, bind(resolved, graphjson.random_inputs(graph))).arrays
    rows = arrays["expected/c"].reshape(4, 128)

    wanted = 1e-2 * np.linalg.norm(rows, axis=1) + 2**-7 * np.abs(rows).max(1)
    np.testing.assert_allclose(arrays["limit/c"].ravel(), wanted, rtol=1e-5)
    assert arrays["slack/c"].max() < 1e-4 * np.abs(rows).max()
