"""`run`, `compile`, `bench`, `doctor` and `validate --target`, as far as they go with no GPU."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import graphjson
from graphjson import _reference as reference
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.frontend.libraries import missing_gpu
from graphjson._backends.cudnn.frontend.reasons import condense, lifting_version
from graphjson._debug.trial import Judging, judge_outputs
from graphjson._os.isolation import Crash, Worker
from tests.backends.cudnn.support import cudnn_is_before, recorded_inputs, recorded_outputs
from tests.support import FIXTURES, cli, document, on_port, path_of, resolved

RAGGED = path_of("sdpa_ragged_shared_offset")
without_gpu = pytest.mark.skipif(not missing_gpu(), reason="this is about machines with no GPU")


def on_reference(*arguments):
    return cli("run", *arguments, "--backend", "reference")


def test_run_prints_the_outputs_and_writes_what_the_h100_gave(tmp_path):
    result = on_reference(RAGGED, "--inputs", RAGGED.with_suffix(".inputs.safetensors"), "--output", tmp_path / "o")
    (expected,) = read_tensors(RAGGED.with_suffix(".outputs.safetensors")).values()
    written = read_tensors(tmp_path / "o")["o"].astype(float)
    assert np.linalg.norm(written - expected) < 2e-3 * np.linalg.norm(written)
    assert [line.split() for line in result.out.splitlines()] == [
        ["output", "shape", "type", "min", "max", "NaN"],
        ["o", "[3456]", "ragged", "HALF", f"{written.min():.6g}", f"{written.max():.6g}", "0"],
    ]
    assert (result.status, result.err) == (0, "backend: reference (as asked)\n")


def test_missing_inputs_are_generated_from_the_seed_with_a_remark(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.full((2, 4, 16), np.nan, np.float32))
    result = on_reference(path_of("pointwise_add"), "--inputs", tmp_path / "x.npz", "--seed", 3)
    assert 'random inputs with seed 3: "y" (uid 1)' in result.err
    assert result.out.split()[-3:] == ["-", "-", "128"]
    assert on_reference(RAGGED).out == on_reference(RAGGED, "--seed", 0).out != on_reference(RAGGED, "--seed", 1).out


def test_bad_inputs_leave_the_output_file_alone(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.zeros(3, np.float32))
    (tmp_path / "out").write_text("mine")
    result = on_reference(path_of("pointwise_neg"), "--inputs", tmp_path / "x.npz", "--output", tmp_path / "out")
    assert (result.status, result.out, (tmp_path / "out").read_text()) == (1, "", "mine")
    assert "pointwise_neg.json:" in result.err
    assert "GJ604" in result.err


@pytest.mark.parametrize("command", ["run", "compile"])
def test_the_document_is_never_written_over(tmp_path, command):
    (path := tmp_path / "graph.json").write_bytes(RAGGED.read_bytes())
    result = cli(command, path, "--output", tmp_path / "." / "graph.json")
    assert (result.status, path.read_bytes()) == (2, RAGGED.read_bytes())
    assert "cannot be the output too" in result.err


def test_a_damaged_tensor_file_is_named(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(RAGGED.with_suffix(".inputs.safetensors").read_bytes()[:-5])
    result = on_reference(RAGGED, "--inputs", tmp_path / "cut.safetensors")
    assert result.status == 1
    assert "cut.safetensors" in result.err


def test_a_graph_too_large_for_memory_is_refused(tmp_path):
    doc = document("pointwise_neg")
    for port in ("IN_0", "OUT_0"):
        on_port(doc, port)["dim"][0] = 2**40
    (tmp_path / "huge.json").write_text(json.dumps(doc))
    result = on_reference(tmp_path / "huge.json")
    assert result.status == 1
    assert "too large" in result.err


@pytest.mark.parametrize(
    ("name", "status", "lines"),
    [
        ("pointwise_broadcast", 1, ["out: MISMATCH: error"]),
        ("sdpa_padding", 0, ["o: matches", "stats: matches", "NaN in the rows past the lengths reaches no output"]),
    ],
)
def test_the_check_judges_what_the_h100_gave(name, status, lines):
    graph = resolved(name)
    inputs, outputs = recorded_inputs(graph, name), recorded_outputs(graph, name)
    result = judge_outputs(
        graph, inputs, outputs, Judging(tries_padding=True), lambda arrays: reference.execute(graph, arrays)
    )
    assert result.matches is (status == 0)
    printed = [line for line in str(result).splitlines() if not line.startswith(" ")]
    assert [line[: len(start)] for line, start in zip(printed, lines, strict=True)] == lines


def test_random_outputs_are_remarked_on():
    assert "a random stream" in on_reference(path_of("sdpa_dropout_philox")).err


@pytest.mark.parametrize(
    "arguments",
    [
        ("--backend", "reference", "--check"),
        ("--backend", "reference", "--no-split"),
        ("--plan", "a.plan", "--tune"),
        ("--sample",),
        ("--seed", "-1"),
        ("--inputs", "absent.npz"),
        ("--plan", "absent.plan"),
    ],
)
def test_wrong_usage_exits_2(arguments):
    assert cli("run", RAGGED, *arguments)[:2] == (2, "")


@without_gpu
def test_auto_says_why_it_takes_the_reference():
    assert f"backend: reference ({missing_gpu()})" in cli("run", RAGGED).err


@without_gpu
@pytest.mark.parametrize(
    "arguments",
    [
        ("run", RAGGED, "--backend", "cudnn"),
        ("run", RAGGED, "--check"),
        ("run", RAGGED, "--tune"),
        ("bench", RAGGED),
        ("compile", RAGGED, "-o", "unwritten"),
        ("doctor", "--save-profile", "unwritten"),
        ("doctor", "--self-test"),
    ],
)
def test_what_needs_a_gpu_exits_2_without_one(arguments):
    result = cli(*arguments)
    assert result.status == 2
    assert missing_gpu() in result.err


def test_doctor_says_what_works():
    result = cli("doctor")
    states = {line[:24].strip(): line[24:] for line in result.out.splitlines()}
    assert (result.status, states["--backend reference"], states["numpy"]) == (0, "works", np.__version__)
    assert states["--backend cudnn"].startswith("does not work" if missing_gpu() else "the GPU opens")


@pytest.mark.cudnn
def test_compile_writes_a_plan_that_only_its_graph_accepts(tmp_path):
    result = cli("compile", path_of("rope_sdpa"), "--target", "h100", "-o", tmp_path / "a.plan")
    assert result.status == 0
    assert "1. generated kernel: node 0 ROPE" in result.out
    assert "2. cuDNN engine" in result.out
    refused = cli("run", RAGGED, "--plan", tmp_path / "a.plan")
    assert refused.status == 1
    assert "compiled from another graph" in refused.err


@pytest.mark.cudnn
def test_a_refusal_writes_no_plan(tmp_path):
    result = cli("compile", path_of("reduction_avg"), "--target", "h100", "--no-split", "-o", tmp_path / "a.plan")
    assert (result.status, list(tmp_path.iterdir())) == (1, [])
    assert "GJ701" in result.err


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("name", "port", "twin", "is_refused"),
    [
        ("sdpa_composite", "K", "Q", True),
        ("sdpa_backward", "V", "dO", True),
        ("sdpa_composite", "V", "Q", False),
        ("sdpa", "K", "V", False),
    ],
)
def test_attention_that_would_crash_cudnn_is_refused_as_written(tmp_path, name, port, twin, is_refused):
    graph, path = graphjson.load(path_of(name)), tmp_path / "shared.json"
    graph.nodes[0].inputs[twin] = graph.nodes[0][port]
    graphjson.dump(graph, path)
    command = ("compile", path, "--target", "h100", "-o", tmp_path / "a.plan")
    as_written = cli(*command, "--no-split")
    assert (as_written.status, f"is also its {twin}" in as_written.err) == (is_refused, is_refused)
    assert cli(*command).status == 0
    assert [entry["code"] for entry in verdicts(path)[1]] == ["GJ702"] * is_refused


def verdicts(*arguments, target="h100"):
    result = cli("validate", "--target", target, "--format", "json", *arguments)
    return result.status, [entry for entry in json.loads(result.out) if entry["code"].startswith("GJ70")]


@pytest.mark.cudnn
def test_validate_gives_cudnns_verdict_and_whether_graphjson_can_run_the_graph():
    names = ["sdpa", "feed_forward_block", "block_scale_quantize", "pointwise_broadcast", "special/resample"]
    status, found = verdicts(*map(path_of, names))
    assert status == 1
    assert [(entry["file"], entry["code"], entry["pointer"]) for entry in found] == [
        (str(path_of("feed_forward_block")), "GJ701", "/nodes/1/tag"),
        (str(path_of("block_scale_quantize")), "GJ701", "/nodes/0/tag"),
        (str(path_of("pointwise_broadcast")), "GJ705", "/nodes/0/inputs/IN_1"),
        (str(path_of("special/resample")), "GJ703", "/nodes/0/tag"),
    ]
    assert 'refuses MATMUL "1"' in found[0]["message"]
    assert "graphjson can run it" in found[0]["help"]
    assert "graphjson cannot run it" in found[1]["help"]


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["rope", "sdpa_ragged_cumulative_lengths"])
def test_the_version_that_lifts_a_refusal_is_named(name):
    status, found = verdicts(path_of(name), target=FIXTURES / "h200.device.json")
    helps = [entry["help"].partition(". ")[0] for entry in found]
    assert (status, helps) == ((1, ["cuDNN 9.24 lifts this limit"]) if cudnn_is_before(24) else (0, []))


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "give v100, t4, a100"),
        ("[]", "not a device profile"),
        ("{}", "it has no 'deviceName'"),
        ("{,}", "line 1 column 2"),
        ('{"deviceName": "x", "deviceVer": 900, "multiProcessorCount": 1}', "maxGridSize"),
    ],
)
def test_an_unusable_target_exits_2(tmp_path, text, words):
    if text:
        (tmp_path / "gpu.json").write_text(text)
    result = cli("validate", RAGGED, "--target", tmp_path / "gpu.json")
    assert result.status == 2
    assert words in result.err


@pytest.mark.cudnn
@without_gpu
def test_a_missing_driver_library_is_not_a_verdict():
    environment = os.environ | {"LD_LIBRARY_PATH": ""}
    if not subprocess.run(
        [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], env=environment
    ).returncode:
        pytest.skip("libcuda.so.1 is installed for the whole system")
    command = [sys.executable, "-m", "graphjson", "validate", RAGGED, "--target", "h100"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "libcuda.so.1" in result.stderr


def test_a_worker_survives_a_crash_a_hang_and_an_exception():
    worker = Worker(patience=30)
    try:
        with pytest.raises(Crash, match="died"):
            worker.call(os.abort)
        with pytest.raises(ZeroDivisionError):
            worker.call(divmod, 1, 0)
        worker.patience = 0.1
        with pytest.raises(Crash, match="no answer"):
            worker.call(time.sleep, 30)
        worker.patience = 30
        assert worker.call(divmod, 7, 2) == (3, 1)
    finally:
        worker.stop()


def test_reasons_are_condensed_to_the_telling_ones():
    def engine(number, *reasons):
        lines = [
            f"Warning: CUDNN_STATUS_NOT_SUPPORTED; Reason: {reason}" for reason in (*reasons, "finalize_internal()")
        ]
        return "\n".join([f'{{"engineId":{number},"smVersion":900}}', *lines, ""])

    engines = [
        engine(0, "a < b && f(x)"),
        engine(1, "Rows are too short at: n < 8", "check()"),
        engine(2, "Rows are too short"),
    ]
    assert condense("\n".join(["No valid engine configs for _", *engines])) == "Rows are too short"
    assert condense("No valid engine configs for _\n") == "no engine takes it"
    assert lifting_version("Transpose requires cuDNN v9.22.0") == "9.22"
    assert lifting_version("group_offset is not supported in cudnn version < 9.24.0") == "9.24"
    assert lifting_version("no engine takes it") is None


def test_what_the_forward_pass_computed_is_not_called_random():
    lines = cli("run", path_of("sdpa_backward"), "--backend", "reference").err.lower().splitlines()
    (random,), (computed,) = ([line for line in lines if line.startswith(start)] for start in ("random in", "computed"))
    assert ('"stats"' in random, '"stats"' in computed) == (False, True)
