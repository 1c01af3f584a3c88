"""Plan files and the cache."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import graphjson
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.pipeline import compile_program
from graphjson._backends.cudnn.compiler.program import CudnnStep
from graphjson._backends.cudnn.frontend.installation import installation
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._backends.cudnn.launch.autotune import tune
from graphjson._backends.cudnn.storage.cache import Cache
from graphjson._backends.cudnn.storage.plan_file import PlanFile, encode
from graphjson._backends.cudnn.storage.programs import obtain
from graphjson._verify import resolve
from tests.backends.cudnn.graphs import SPLIT_GRAPHS
from tests.backends.cudnn.support import compiled, h100, kinds, was_loaded
from tests.support import FIXTURES, ROOT, document, on_port, path_of, resolved


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "plans", 2**24)


def content(program):
    """All of a program that can be compared."""
    steps = [
        (step.nodes, step.why, step.operands, step.plan.engine, step.plan.workspace_size)
        if isinstance(step, CudnnStep)
        else step
        for step in program.steps
    ]
    return replace(program, steps=()), steps


def renumbered(name):
    """The same graph with its uids in reverse order, its nodes too, and no names."""
    graph = graphjson.loads(json.dumps(document(name)))
    for tensor in graph.tensors:
        tensor.uid, tensor.name = 100 - tensor.uid, ""
    graph.nodes.reverse()
    return resolve(graph)


def test_operands_are_found_by_their_role_and_not_by_their_uid():
    first, second = identify(resolved("matmul_swiglu")), identify(renumbered("matmul_swiglu"))
    assert first.fingerprint == second.fingerprint
    assert [100 - tensor.uid for tensor in first.operands] == [tensor.uid for tensor in second.operands]


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["layers", "ragged_attention_between_pointwise_nodes", "convolution_into_float"])
def test_a_split_program_comes_back_from_its_file(name):
    identity = identify(SPLIT_GRAPHS[name][1]())
    program = compile_program(identity, h100())
    loaded = PlanFile.parse("f", encode(program, identity, h100()), identity).load(identity, h100())
    assert content(loaded) == content(program)


@pytest.fixture(scope="module")
def plan():
    identity = identify(resolved("conv_bias_relu"))
    return identity, encode(compile_program(identity, h100()), identity, h100())


def edited(data, **changes):
    return gzip.compress(json.dumps(json.loads(gzip.decompress(data)) | changes).encode())


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 2}, "format_version 2, but here it is 1"),
        ({"fingerprint": "0"}, "another graph"),
        ({"device": "NVIDIA H200"}, "device NVIDIA H200, but here it is NVIDIA H100"),
        ({"cuDNN": "9.1.0"}, "cuDNN 9.1.0"),
        ({"cudnn-frontend": "1.0"}, "cudnn-frontend 1.0"),
        ({"steps": [{}]}, "is damaged"),
        ({"code": ["AAAA"]}, "cuDNN does not load"),
    ],
)
def test_a_mismatch_is_refused(plan, changes, words):
    identity, data = plan
    with pytest.raises(RunError, match=f"GJ706.*my.plan.*{words}"):
        PlanFile.parse("my.plan", edited(data, **changes), identity).load(identity, h100())


def stored_plan(**changes):
    """Written in format 1, for the H100 with cuDNN 9.19.0. Users keep such files, so it is never made again."""
    identity = identify(resolved("rope_sdpa"))
    data = edited((FIXTURES / "plans/rope_sdpa.graphjson-plan").read_bytes(), **changes)
    return identity, PlanFile.parse("stored", data, identity)


def test_a_stored_file_of_any_release_still_matches_its_document_and_its_operands():
    identity, file = stored_plan(graphjson="0.0.1")
    kernel, attention = file.content["steps"]
    places = {"kernel": kernel["operands"], "attention": [place for _, place in attention["operands"]]}
    names = {step: [identity.operands[position].name for _, position, _ in at] for step, at in places.items()}
    assert names == {"kernel": ["freqs", "x", "out"], "attention": ["out", "k", "v", "o"]}
    assert [identity.nodes[position].tag for step in (kernel, attention) for position in step["nodes"]] == [
        "ROPE",
        "SDPA",
    ]


@pytest.mark.cudnn
def test_a_stored_file_loads_with_its_own_cudnn_and_is_refused_by_another():
    identity, file = stored_plan(graphjson="0.0.1")
    if versions()["cuDNN"] == "9.19.0":
        assert kinds(file.load(identity, h100())) == "kc"
    else:
        with pytest.raises(RunError, match=r"compiled for cuDNN 9\.19\.0"):
            file.load(identity, h100())


@pytest.mark.cudnn
def test_a_cut_or_changed_file_is_refused(plan):
    identity, data = plan
    stored = gzip.compress(gzip.decompress(data), compresslevel=0)
    flipped = [stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :] for at in range(20, len(stored), 97)]
    for damaged in [b"", b"{}", gzip.compress(b"[]"), data[:-1], data[: len(data) // 2], *flipped]:
        with pytest.raises(RunError, match="not a plan file"):
            PlanFile.parse("f", damaged, identity)


@pytest.mark.cudnn
def test_the_cache_serves_the_same_graph_however_it_is_written(cache):
    built = obtain(identify(resolved("conv_bias_relu")), h100(), cache)
    hit = obtain(identify(renumbered("conv_bias_relu")), h100(), cache)
    assert (was_loaded(built), was_loaded(hit)) == (False, True)
    assert content(hit) == content(built)


@pytest.mark.cudnn
def test_another_stride_type_device_or_mode_misses(cache):
    def variant(**changes):
        doc = document("conv_fprop")
        for port in ("X", "W", "Y"):
            on_port(doc, port).update(changes)
        return identify(resolve(graphjson.loads(json.dumps(doc))))

    gapped = variant()
    gapped.graph.nodes[0]["X"].stride = (1296, 1, 144, 16)
    obtain(variant(), h100(), cache)
    others = [
        obtain(identify(gapped.graph), h100(), cache),
        obtain(variant(data_type="BFLOAT16"), h100(), cache),
        obtain(variant(), load_target("h200"), cache),
        obtain(variant(), h100(), cache, may_split=False),
    ]
    assert not any(map(was_loaded, others))


@pytest.mark.cudnn
def test_a_variable_that_cudnn_reads_misses_and_one_for_logging_does_not(cache, monkeypatch, tmp_path):
    identity, errata = identify(resolved("conv_fprop")), tmp_path / "errata.json"

    def hits(name, value):
        monkeypatch.setenv(name, value)
        return was_loaded(obtain(identity, h100(), cache))

    obtain(identity, h100(), cache)
    assert hits("CUDNN_FRONTEND_LOG_FILE", "stderr")
    assert [hits("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0") for _ in range(2)] == [False, True]
    assert not hits("NVIDIA_TF32_OVERRIDE", "1")
    for text in ('{"version": 1, "rules": []}', '{"version": 1, "rules": [ ]}'):
        errata.write_text(text)
        assert not hits("CUDNN_ERRATA_JSON_FILE", str(errata))


@pytest.mark.cudnn
def test_the_caches_know_which_nvrtc_and_cublas_cudnn_loads():
    names = [Path(path).name.partition(".so")[0] for path, _ in installation()["libraries"]]
    assert sorted(names) == ["libcublasLt", "libcuda", "libcudnn", "libnvrtc"]


@pytest.mark.cudnn
def test_a_checkout_that_differs_in_a_subfolder_misses_under_the_same_version(cache, tmp_path):
    package = shutil.copytree(ROOT / "graphjson", tmp_path / "graphjson")
    script = f"""
from pathlib import Path
from graphjson import load
from graphjson._backends.cudnn.storage import cache
from graphjson._backends.cudnn.compiler import identity
from graphjson._backends.cudnn.frontend import targets
from graphjson._backends.cudnn.storage import programs
from graphjson._verify import resolve
graph = identity.identify(resolve(load({str(path_of("pointwise_broadcast"))!r})))
programs.obtain(graph, targets.load_target("h100"), cache.Cache(Path({str(cache.folder)!r}), 2**24))
"""

    def entries_after_a_run():
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        return len(list(cache.folder.iterdir()))

    obtain(identify(resolved("pointwise_broadcast")), h100(), cache)
    assert entries_after_a_run() == 1
    with (package / "_backends/cudnn/codegen/prelude.cuh").open("a") as prelude:
        prelude.write("\n")
    assert entries_after_a_run() == 2


@pytest.mark.cudnn
def test_each_stage_is_dumped_even_when_the_cache_has_the_program(cache, tmp_path, monkeypatch):
    identity = identify(resolved("rope_sdpa"))
    obtain(identity, h100(), cache)
    monkeypatch.setenv("GRAPHJSON_DUMP", str(tmp_path / "dump"))

    assert was_loaded(obtain(identity, h100(), cache))

    files = {path.name.partition("-")[2]: path for path in (tmp_path / "dump").iterdir()}
    stages = ["0-input", "1-decompose", "2-place-views", "3-partition", "4-generate", "4-generate-step2"]
    assert files.keys() == {f"{stage}.json" for stage in stages} | {"4-generate-step1.cu"}
    tags = {stage: [node.tag for node in graphjson.load(files[f"{stage}.json"]).nodes] for stage in stages}
    assert (tags["0-input"], tags["4-generate-step2"]) == (["ROPE", "SDPA"], ["SDPA"])
    assert {"SLICE", "POINTWISE"} <= set(tags["1-decompose"]) and "ROPE" not in tags["1-decompose"]
    assert "__global__" in files["4-generate-step1.cu"].read_text()


@pytest.mark.cudnn
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache):
    identity = identify(resolved("conv_fprop"))
    obtain(identity, h100(), cache)
    (entry,) = cache.folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20])
    assert [was_loaded(obtain(identity, h100(), cache)) for _ in range(2)] == [False, True]


class Scoreboard:
    """Stands in for the timings, which need a GPU. The candidates are cuDNN's own."""

    def __init__(self, wrong):
        self.engines, self.wrong = [], wrong

    def seconds(self, program):
        engine = program.steps[0].plan.engine
        self.engines += [engine] if engine not in self.engines else []
        return 1 / (1 + self.engines.index(engine))

    def agrees(self, program):
        return program.steps[0].plan.engine not in self.engines[len(self.engines) - self.wrong :]


@pytest.mark.cudnn
@pytest.mark.parametrize(("wrong", "winner"), [(0, -1), (2, -3), (24, 0)])
def test_tuning_keeps_the_fastest_engine_whose_results_agree(wrong, winner):
    judge, lines = Scoreboard(wrong), []
    program = tune(compiled(resolved("conv_fprop")), h100(), judge, lines.append)
    assert len(judge.engines) > 3
    assert program.steps[0].plan.engine == judge.engines[winner]
    assert "candidate 2 of 24" in lines[2]


@pytest.mark.cudnn
def test_a_tuned_program_replaces_the_untuned_one_and_is_not_tuned_again(cache):
    identity, judge = identify(resolved("conv_fprop")), Scoreboard(0)
    first = obtain(identity, h100(), cache)
    tuned = obtain(identity, h100(), cache, tune=lambda program: tune(program, h100(), judge, lambda line: None))
    assert tuned.steps[0].plan.engine != first.steps[0].plan.engine
    for again in (obtain(identity, h100(), cache), obtain(identity, h100(), cache, tune=pytest.fail)):
        assert content(again) == content(tuned)
        assert again.steps[0].plan.lowered.get_plan_name_at_index(0) == tuned.steps[0].plan.engine


def test_the_entries_used_longest_ago_make_room(tmp_path):
    cache = Cache(tmp_path, 30)
    for age, key in enumerate("abc"):
        cache.write(key, key.encode() * 10)
        os.utime(max(tmp_path.iterdir(), key=os.path.getmtime), (age, age))
    assert cache.read("a") == b"a" * 10
    cache.write("d", b"d" * 10)
    cache.write("too large", b"x" * 31)
    assert [key for key in ("a", "b", "c", "d", "too large") if cache.read(key)] == ["a", "c", "d"]


def test_a_reader_sees_whole_entries_only_while_others_write_and_trim(tmp_path):
    def churn(number):
        cache = Cache(tmp_path, 250_000)
        cache.write(str(number % 4), bytes([number % 4]) * 100_000)
        return cache.read("0")

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(churn, range(200))) - {None} == {bytes(100_000)}


def test_a_folder_that_cannot_be_made_only_misses(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "plans", 100)
    cache.write("a", b"a")
    assert cache.read("a") is None


@pytest.mark.parametrize(("setting", "limit"), [("", 512 << 20), ("3", 3 << 20), ("0", None), ("off", None)])
def test_the_environment_sets_the_size_or_turns_the_cache_off(monkeypatch, tmp_path, setting, limit):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("GRAPHJSON_CACHE_MB", setting)
    cache = Cache.of_user()
    assert (cache and (cache.folder, cache.limit)) == (limit and (tmp_path / "graphjson" / "plans", limit))


@pytest.mark.cudnn
def test_a_plan_is_tied_to_its_cuda_and_one_that_names_none_is_for_13():
    identity = identify(resolved("pointwise_neg"))
    content = json.loads(gzip.decompress(encode(compile_program(identity, h100()), identity, h100())))
    assert content.pop("CUDA") == "13"
    old, other = (gzip.compress(json.dumps(content | more).encode()) for more in ({}, {"CUDA": "12"}))
    assert PlanFile.parse("a.plan", old, identity).load(identity, h100()).steps
    with pytest.raises(RunError, match="compiled for CUDA 12, but here it is 13"):
        PlanFile.parse("a.plan", other, identity).load(identity, h100())
