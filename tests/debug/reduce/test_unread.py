"""Only what a call reads goes into the folders of `reduce` and `repro`."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._arrays.rounding import store, widen
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from graphjson._debug.reduce.bisection import Attempt
from graphjson._debug.reduce.blanking import Blanker, Filling
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.criteria import Command, InWorker
from graphjson._debug.reduce.probes import Symptom
from graphjson._debug.reduce.reading import unread_elements
from graphjson._inputs.random_inputs import random_inputs
from graphjson._inputs.undefined import defined
from graphjson._reference import execute, refusals
from graphjson._verify import resolve
from tests.debug.reduce.cases import block
from tests.debug.reduce.test_packed import packed_block
from tests.support import cli, fixture_id, fixtures, path_of, resolved

SECRET = 776.0
LENGTHS = np.array([5, 20], np.int32)


def lengths(g):
    return {name: g.tensor([2, 1, 1, 1], name, data_type="INT32") for name in ("seq_len_q", "seq_len_kv")}


def paged(**options):
    g = graphjson.Graph(io_data_type="HALF")
    table = g.tensor([2, 1, 2, 1], "table", data_type="INT32")
    q, k, v = g.tensor([2, 1, 1, 8], "q"), g.tensor([8, 1, 16, 8], "k"), g.tensor([8, 1, 16, 8], "v")
    tables = {"page_table_k": table, "page_table_v": table}
    g.output(g.sdpa(q, k, v, **lengths(g), **tables, **options)[0], "o")
    return g, {"table": np.array([[6, 7], [1, 3]], np.int32), "seq_len_q": LENGTHS * 0 + 1, "seq_len_kv": LENGTHS}


def projected():
    """The padding reaches attention through a norm, a matmul, a slice and views."""
    g = graphjson.Graph(io_data_type="FLOAT")
    x = g.rmsnorm(g.tensor([2, 24, 8], "x"), g.tensor([1, 1, 8], "scale"), epsilon=1e-5)[0]
    heads = g.reshape(g.matmul(x, g.tensor([1, 8, 32], "w")), dim=[2, 24, 4, 8], reshape_mode="LOGICAL")
    heads = g.transpose(heads, permutation=[0, 2, 1, 3])
    g.output(g.sdpa(*(heads[:, n : n + 1] for n in range(3)), **lengths(g))[0], "o")
    return g, {"seq_len_q": LENGTHS, "seq_len_kv": LENGTHS}


def experts():
    g = graphjson.Graph(io_data_type="HALF")
    offsets = g.tensor([4, 1, 1], "offsets", data_type="INT32")
    g.output(g.moe_grouped_matmul(g.tensor([1, 12, 8], "x"), g.tensor([4, 8, 8], "w"), offsets), "y")
    return g, {"offsets": np.array([0, 5, 5, 12], np.int32)}


def gathered():
    g = graphjson.Graph(io_data_type="HALF")
    offsets, index = g.tensor([2, 1, 1], "offsets", data_type="INT32"), g.tensor([1, 4, 1], "index", data_type="INT32")
    x, w = g.tensor([1, 12, 8], "x"), g.tensor([2, 8, 8], "w")
    g.output(g.moe_grouped_matmul(x, w, offsets, token_index=index, mode="GATHER"), "y")
    return g, {"offsets": np.array([0, 2], np.int32), "index": np.array([7, 2, 7, 9], np.int32)}


def overridden():
    g = graphjson.Graph(io_data_type="HALF")
    m, k = (g.tensor([2, 1, 1], name, data_type="INT32") for name in "mk")
    g.output(g.matmul(g.tensor([2, 6, 8], "a"), g.tensor([1, 8, 4], "b"), m_override=m, k_override=k), "c")
    return g, {"m": np.array([2, 6], np.int32), "k": np.array([3, 5], np.int32)}


def case_of(graph, given):
    graph = resolve(graph)
    return Case(graph, random_inputs(graph, bind(graph, given)))


def dumped(folder, filler=SECRET):
    case = case_of(*(made := paged()))
    unread = unread_elements(case.graph, case.inputs)
    arrays = {t.name: np.where(unread.get(t, False), filler, a).astype(a.dtype) for t, a in case.inputs.items()}
    graphjson.dump(made[0], folder / "g.json")
    write_tensors(folder / "in.safetensors", arrays)
    return folder / "g.json", "--inputs", folder / "in.safetensors"


def count(path, test=lambda array: array == SECRET):
    return sum(np.count_nonzero(test(array)) for array in read_tensors(path).values())


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (paged, {"k": (128 - 25) * 8, "v": (128 - 25) * 8}),
        (
            lambda: paged(left_bound=4, right_bound=0, diagonal_alignment="BOTTOM_RIGHT"),
            {"k": (128 - 8) * 8, "v": (128 - 8) * 8},
        ),
        (projected, {"x": (48 - 25) * 8, "w": 64}),
        (experts, {"w": 128}),
        (gathered, {"x": 9 * 8}),
        (overridden, {"a": 96 - 6 - 30, "b": 3 * 4}),
    ],
    ids=["pages", "window", "projected", "experts", "gathered", "overridden"],
)
def test_the_unread_elements_are_found(made, expected):
    case = case_of(*made())
    unread = unread_elements(case.graph, case.inputs)
    assert {t.name: np.broadcast_to(mask, t.dim).sum() for t, mask in unread.items()} == expected
    assert_unread_changes_nothing(case)


def assert_unread_changes_nothing(case):
    unread = unread_elements(case.graph, case.inputs)
    if unread:
        changed = {t: np.where(mask, store(3, t.data_type), case.inputs[t]) for t, mask in unread.items()}
        before, after = execute(case.graph, case.inputs), execute(case.graph, case.inputs | changed)
        for tensor, mask in (dict.fromkeys(before, True) | defined(case.graph, case.inputs)).items():
            if tensor in before:
                np.testing.assert_array_equal(*(np.where(mask, widen(side[tensor]), 0) for side in (before, after)))


@pytest.mark.parametrize("path", fixtures("graphs", "special"), ids=fixture_id)
def test_no_output_depends_on_an_unread_element(path):
    try:
        graph = resolve(graphjson.load(path))
        inputs = random_inputs(graph, {}, agreeing=False)
    except graphjson.GraphError:
        return
    if not refusals(graph):
        assert_unread_changes_nothing(Case(graph, inputs))


def test_the_tokens_outside_every_sequence_of_a_packed_block_are_unread():
    case = case_of(*packed_block(first=3))
    unread = {t.name: mask for t, mask in unread_elements(case.graph, case.inputs).items()}
    assert np.flatnonzero(unread["x"].reshape(48, -1).all(1)).tolist() == [0, 1, 2, *range(37, 48)]
    assert_unread_changes_nothing(case)


def test_a_plain_graph_reads_everything():
    case = case_of(block(), {})
    assert unread_elements(case.graph, case.inputs) == {}


def test_the_rows_after_the_last_sequence_are_unread():
    graph = resolved("sdpa_ragged_shared_offset")
    inputs, query = random_inputs(graph, {}), graph.nodes[0]["Q"]
    inputs[query] = np.concatenate([inputs[query], np.full(999, SECRET, inputs[query].dtype)])
    assert not (Blanker(Case(graph, inputs), [query]).untested().inputs[query] == SECRET).any()


@pytest.mark.parametrize(
    ("fails", "filling", "secrets"),
    [
        (lambda k: True, Filling.ZEROS, 0),
        (lambda k: np.isnan(k[6, 0, 9, 0]), Filling.NOT_FINITE, 0),
        (lambda k: k[6, 0, 8, 0] > 100, Filling.NOISE, 0),
        (lambda k: k[6, 0, 8, 3] == k[0, 0, 0, 0] == SECRET, Filling.ORIGINAL, 2),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_only_what_the_failure_needs_stays(fails, filling, secrets):
    case = case_of(*paged())
    k, v = case.graph.nodes[0]["K"], case.graph.nodes[0]["V"]
    for tensor, mask in unread_elements(case.graph, case.inputs).items():
        case.inputs[tensor] = np.where(mask, SECRET, case.inputs[tensor]).astype(np.float16)
    case.inputs[k][6, 0, 9] = np.nan
    blanker = Blanker(case, [k, v])
    best = blanker.tested(lambda case: Attempt.FAILS if fails(case.inputs[k]) else Attempt.PASSES)
    assert blanker.fillings == {k: filling, v: Filling.ZEROS} and fails(best.inputs[k])
    assert (best.inputs[k] == SECRET).sum() == secrets
    assert (best.inputs[k][1] == case.inputs[k][1]).all() and not (best.inputs[v] == SECRET).any()


@pytest.mark.parametrize("filler", [SECRET, np.nan])
def test_repro_blanks_the_pages_of_other_requests_and_says_so(tmp_path, filler):
    assert cli("repro", *dumped(tmp_path, filler), "-o", tmp_path / "out").status == 0
    data, readme = tmp_path / "out/data.safetensors", (tmp_path / "out/README.md").read_text()
    assert (count(data), count(data, np.isnan)) == (0, 2 * 103 * 8 * np.isnan(filler))
    assert 'data of the original run: "q", "k", "v"' in readme and "random:" not in readme
    assert '"k" and "v" that the call does not read hold zeros' + ("\n" if filler == SECRET else ", but NaN") in readme


def test_reduce_blanks_before_it_writes_anything(tmp_path):
    keeps_size = """sh -c 'test $(wc -c < "$2") -gt 4000' sh"""
    assert cli("reduce", *dumped(tmp_path), "--test", keeps_size, "-o", tmp_path / "out").status == 0
    assert count(tmp_path / "out/inputs.safetensors") == 0


def test_repro_keeps_what_reduce_found_to_be_needed(tmp_path, monkeypatch):
    def reads_padding(self, document, inputs):
        return Symptom("fails", True) if (read_tensors(inputs)["k"] == SECRET).any() else Symptom()

    monkeypatch.setattr(Command, "_run", reads_padding)
    status, _, err = cli("reduce", *dumped(tmp_path, SECRET), "--test", "true", "-o", tmp_path)
    assert (status, "ORIGINAL VALUES" in err, count(tmp_path / "inputs.safetensors")) == (0, True, 1)
    small = tmp_path / "graph.json", "--inputs", tmp_path / "inputs.safetensors"
    assert cli("repro", *small, "-o", tmp_path).status == 0
    assert count(tmp_path / "data.safetensors") == 1 and "ORIGINAL VALUES" in (tmp_path / "README.md").read_text()


def test_repro_tests_its_blanking_where_it_can(tmp_path, monkeypatch):
    def reads_padding(self, document, inputs):
        return Symptom("fails", True) if read_tensors(inputs)["v"][6, 0, 5].any() else Symptom()

    monkeypatch.setattr(InWorker, "_run", reads_padding)
    monkeypatch.setattr("graphjson._cli.commands.repro.missing_gpu", lambda: None)
    assert cli("repro", *dumped(tmp_path), "-o", tmp_path).status == 0 and count(tmp_path / "data.safetensors") == 0
    assert '"v" that the call does not read hold random numbers' in (tmp_path / "README.md").read_text()


def test_random_inputs_are_called_random_after_reduce_too(tmp_path):
    status, _, err = cli("reduce", path_of("sdpa_backward"), "--test", "true", "-o", tmp_path)
    random, computed = (
        next(line for line in err.splitlines() if start in line) for start in ("random", "forward pass")
    )
    assert (status, "stats" in random.lower(), "stats" in computed.lower()) == (0, False, True)
    small = tmp_path / "graph.json", "--inputs", tmp_path / "inputs.safetensors"
    assert cli("repro", *small, "-o", tmp_path).status == 0
    readme = (tmp_path / "README.md").read_text()
    assert "random: " in readme and "computed from random inputs: " in readme and "original run" not in readme


@pytest.mark.parametrize("words", [("repro",), ("reduce", "--test", "true")], ids=["repro", "reduce"])
@pytest.mark.parametrize("keys", [["other"], ["K", "q"], ["o"], []], ids=str)
def test_inputs_that_match_no_tensor_are_an_error(tmp_path, words, keys):
    files = dumped(tmp_path)
    write_tensors(files[-1], {key: np.ones((2, 1, 1, 8), np.float16) for key in keys})
    assert cli(*words, *files, "-o", tmp_path / "out").status == 1 and not (tmp_path / "out").exists()
