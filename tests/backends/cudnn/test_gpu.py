"""Kernels at work on a GPU, against the recorded outputs and the reference."""

import json

import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.provider import CudnnProvider
from graphjson._backends.interface import Options
from graphjson._compare import check_outputs, compare_outputs, poisoned
from graphjson._inputs.random_inputs import random_inputs
from tests.backends.codegen.random_graphs import random_graph
from tests.backends.cudnn.graphs import SPLIT_GRAPHS
from tests.backends.cudnn.support import NEEDS_SPLITTING, cudnn_is_before, recorded_inputs, recorded_outputs, was_loaded
from tests.support import MANIFEST, cli, fixture_id, fixtures, path_of, resolved

pytestmark = pytest.mark.gpu

#: Recordings of a wrong answer, of a callback that the document lacks, and of one random stream.
UNREPEATABLE = ["pointwise_broadcast", "sdpa_score_mod", "sdpa_dropout_philox"]
RECORDED = [name for name, entry in MANIFEST.items() if entry["outputs_from"] and name not in UNREPEATABLE]


def started(graph):
    return CudnnProvider().start(graph, Options())


def mismatches(comparisons):
    return [f"{found.tensor}: {found}" for found in comparisons if not found.matches]


def assert_matches_reference(graph):
    inputs = random_inputs(graph, {}, seed=1)
    # cuDNN's attention is known to read the rows past a sequence.
    poison = not any(node.op.is_attention for node in graph.nodes)
    with started(graph) as session:
        outputs = session.run(poisoned(graph, inputs) if poison else inputs, poison)
    assert mismatches(check_outputs(graph, inputs, outputs)) == []


@pytest.mark.parametrize("name", [*RECORDED, "built/sdpa_ragged_shared_offset", "built/sdpa_backward"])
def test_the_corpus_gives_its_recorded_outputs_when_launched_and_when_replayed(name):
    graph, recording = resolved(name), name.removeprefix("built/")
    inputs, expected = recorded_inputs(graph, recording), recorded_outputs(graph, recording)
    with started(graph) as session, session.device, session.prepare(inputs, {}) as buffers:
        for _ in ("launched", "recorded", "replayed"):
            buffers.poison_outputs()
            assert mismatches(compare_outputs(graph, inputs, session.execute(buffers), expected)) == []
        assert (session.executable.replay_count, session.executable.replay_failure) == (2, None)


@pytest.mark.parametrize("name", sorted({*NEEDS_SPLITTING, *UNREPEATABLE, *map(fixture_id, fixtures("sweep"))}))
def test_documents_match_the_reference(name):
    assert_matches_reference(resolved(name))


@pytest.mark.parametrize("name", SPLIT_GRAPHS)
def test_split_graphs_match_the_reference(name):
    assert_matches_reference(SPLIT_GRAPHS[name][1]())


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_the_reference(seed):
    assert_matches_reference(random_graph(seed))


def test_check_passes_a_right_result():
    result = cli("run", path_of("pointwise_broadcast"), "--check")
    assert (result.status, "out: matches" in result.out, "generated kernel" in result.err) == (0, True, True)


def test_check_says_where_nan_in_the_padding_goes():
    result = cli("run", path_of("sdpa_padding"), "--check")
    assert (result.status, "NaN in the rows past the lengths reaches" in result.out) == (0, True)


@pytest.mark.real_gpu
def test_check_catches_cudnns_wrong_broadcast():
    if not cudnn_is_before(28):
        pytest.skip("the fault was seen up to cuDNN 9.27")
    result = cli("run", path_of("pointwise_broadcast"), "--check", "--no-split")
    assert (result.status, "out: MISMATCH" in result.out) == (1, True)


@pytest.mark.parametrize("name", ["sdpa_ragged_shared_offset", "feed_forward_block", "rope_sdpa"])
def test_a_plan_compiled_for_the_saved_profile_runs_here(name, tmp_path):
    profile, plan, document = tmp_path / "gpu.json", tmp_path / "a.plan", path_of(name)
    assert cli("doctor", "--save-profile", profile).status == 0
    assert json.loads(profile.read_text())["deviceName"]
    assert cli("compile", document, "--target", profile, "-o", plan).status == 0
    assert cli("run", document, "--plan", plan, "--output", tmp_path / "out").status == 0
    graph, written = resolved(name), read_tensors(tmp_path / "out")
    outputs = {tensor: written[tensor.name] for tensor in graph.outputs}
    assert mismatches(check_outputs(graph, random_inputs(graph, {}), outputs)) == []


def test_a_plan_for_another_gpu_is_refused(tmp_path):
    other = "h100" if "H200" in cli("doctor").out else "h200"
    assert cli("compile", path_of("conv_fprop"), "--target", other, "-o", tmp_path / "a.plan").status == 0
    result = cli("run", path_of("conv_fprop"), "--plan", tmp_path / "a.plan")
    assert (result.status, "was compiled for device" in result.err) == (1, True)


@pytest.mark.parametrize(
    "name", ["conv_bias_relu", "matmul_bias_gelu", "layernorm_training", "sdpa_alibi", "rope_sdpa"]
)
def test_a_cached_program_gives_the_same_bits(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    graph = resolved(name)
    inputs = random_inputs(graph, {})
    with started(graph) as built, started(graph) as cached:
        assert (was_loaded(built.program), was_loaded(cached.program)) == (False, True)
        first, second = built.run(inputs), cached.run(inputs)
    assert all(first[tensor].tobytes() == second[tensor].tobytes() for tensor in graph.outputs)


def test_tuning_shows_progress_once_and_stays_right(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first, second = (cli("run", path_of("conv_bias_relu"), "--tune", "--check") for _ in range(2))
    assert (first.status, "candidate 2 of" in first.err) == (0, True)
    assert (second.status, "candidate" in second.err) == (0, False)


def test_bench_reports_its_figures():
    result = cli("bench", path_of("sdpa_ragged_shared_offset"))
    figures = dict(line.split(maxsplit=1) for line in result.out.splitlines())
    assert (result.status, list(figures)) == (0, ["device", "time", "TFLOP/s", "GB/s", "workspace", "replay", "engine"])
    assert figures["replay"] == "as a CUDA graph"
    assert float(figures["TFLOP/s"]) > 0


def test_the_self_test_passes():
    result = cli("doctor", "--self-test")
    assert (result.status, result.out.count(" passed ")) == (0, 7), result.out


def test_doctor_finds_the_gpu():
    result = cli("doctor")
    assert versions()["cuDNN"] in result.out
    assert "multiprocessors" in result.out
    assert "does not work" not in result.out


@pytest.mark.parametrize("sample", [False, True])
def test_check_from_python_and_from_the_command(sample):
    path = path_of("sdpa_padding")

    result = graphjson.check(graphjson.load(path), {"seq_len_q": [24, 3, 24]}, sample=sample, split=True)
    outcome = cli("run", path, "--check", *["--sample"] * sample)

    result.assert_matches()
    assert outcome.status == 0
    assert ("sampled" in str(result)) == ("sampled" in outcome.out) == sample
    assert 'random lengths in "seq_len_kv"' in str(result)
