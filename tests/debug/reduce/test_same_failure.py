"""`reduce` ends on the failure that it started from."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._arrays.tensor_files import read_tensors
from graphjson._debug.reduce import probes
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.criteria import InWorker, Probe, encoded
from graphjson._debug.reduce.search import Progress, Search
from graphjson._debug.trial import Judging, judge_outputs
from graphjson._reference import execute
from graphjson._verify import resolve


class InProcess(InWorker):
    def _run(self, document, inputs):
        return self._probe.function(document, inputs, *self._probe.arguments)


def reduced(graph, inputs, folder, function, *arguments, is_located=True):
    graph = resolve(graph)
    criterion = InProcess(folder, None, Probe(function, arguments, launches=False))
    if not inputs:  # as in a hunt for a refusal
        criterion.avoids_warnings, criterion.avoids_new_nan, criterion.shrinks_last = False, False, True
    symptom = criterion.start(encoded(start := Case(graph, bind(graph, inputs))))
    assert symptom.is_failure
    search = Search(start, criterion, Progress(lambda: None, lambda *_: None))
    search.run(symptom.location if is_located else None)
    return search.best


def mismatch_in(graph, inputs, outputs):
    return probes.mismatch_in(graph, inputs, outputs, judge_outputs(graph, inputs, outputs, Judging()))


def names(case):
    return [node.name for node in case.graph.nodes]


@pytest.mark.parametrize("is_located", [True, False])
@pytest.mark.parametrize(
    ("build", "x", "y", "expected"),
    [
        (lambda g, x, y: g.div(b=g.exp(x), a=g.sqrt(y, name="bad")), 100, -1, ["bad"]),
        (lambda g, x, y: g.reciprocal(g.exp(x)) + g.exp(y, name="bad"), 100, 100, ["bad"]),
        (lambda g, x, y: g.max(g.sqrt(x), x) + g.log(y, name="bad"), -1, -1, ["bad"]),
        (lambda g, x, y: g.sub(big := g.exp(x, name="big"), big, name="bad") + y, 100, 1, ["big", "bad"]),
        (lambda g, x, y: g.sqrt(g.abs(g.neg(x))) + g.log(y, name="bad"), 1, -1, ["bad"]),
    ],
    ids=["harmless infinity", "two infinities", "harmless NaN", "NaN from infinity", "a bypass makes NaN"],
)
def test_a_hunt_for_nan_or_infinity(build, x, y, expected, is_located, tmp_path):
    g = graphjson.Graph(io_data_type="FLOAT")
    g.output(build(g, g.tensor([2, 4], "x"), g.tensor([2, 4], "y")), "out")
    inputs = {"x": np.full((2, 4), x, np.float32), "y": np.ones((2, 4), np.float32)}
    inputs["y"][1, 2] = y
    best = reduced(g, inputs, tmp_path, probes.nonfinite, None, "reference", True, is_located=is_located)
    assert names(best) == expected


def with_faults(document, inputs, faults):
    """Judges the reference's own outputs, once the result of each faulty node has been changed."""
    graph = resolve(graphjson.load(document))
    arrays = bind(graph, read_tensors(inputs))

    def spoil(node, known):
        for tensor in node.outputs.values() if node.name in faults else ():
            known[tensor] = known[tensor] + np.float32(faults[node.name])

    return mismatch_in(graph, arrays, execute(graph, arrays, watch=spoil))


@pytest.mark.parametrize("faults", [{"bad": 5, "other": 5}, {"bad": np.nan, "other": 5}], ids=["numbers", "NaN"])
def test_a_mismatch_in_a_harmless_intermediate_is_not_the_failure(faults, tmp_path):
    g = graphjson.Graph(io_data_type="FLOAT")
    x = g.tensor([2, 4], "x")
    g.output(g.tanh(g.min(g.exp(x, name="other"), g.neg(g.abs(x)))) + g.sin(x, name="bad"), "out")
    assert names(reduced(g, {"x": np.ones((2, 4), np.float32)}, tmp_path, with_faults, faults)) == ["bad"]


def test_only_a_failure_of_the_same_kind_repeats_the_first():
    first = probes.Symptom("a mismatch", is_failure=True)

    assert probes.Symptom("a mismatch", is_failure=True, remark="in other rows").repeats(first)
    assert not probes.Symptom("the process died", is_failure=True).repeats(first)
    assert not probes.Symptom("a mismatch").repeats(first)


def test_a_nan_does_not_become_a_wrong_number(tmp_path):
    g = graphjson.Graph(io_data_type="FLOAT")
    x = g.tensor([2, 4], "x")
    g.output(g.exp(x, name="other") + g.sin(x, name="bad"), "out")
    faults = {"other": 5, "bad": np.nan}
    assert names(reduced(g, {"x": np.ones((2, 4), np.float32)}, tmp_path, with_faults, faults)) == ["bad"]


def test_an_output_that_cannot_be_judged_is_neither_a_mismatch_nor_a_match():
    g = graphjson.Graph(io_data_type="FLOAT")
    g.output(g.sqrt(g.tensor([2, 4], "x")), "out")
    inputs = bind(graph := resolve(g), {"x": -np.ones((2, 4), np.float32)})
    symptom = mismatch_in(graph, inputs, execute(graph, inputs))
    assert not symptom.is_failure and "NaN or infinite on both sides" in symptom.kind


def test_a_nan_from_padding_does_not_become_one_from_a_key_that_is_read(tmp_path):
    def reads_padding(_, inputs):
        return probes.Symptom("NaN", True) if np.isnan(read_tensors(inputs)["v"]).any() else probes.Symptom()

    g = graphjson.Graph(io_data_type="HALF")
    lengths = {name: g.tensor([1, 1, 1, 1], name, data_type="INT32") for name in ("seq_len_q", "seq_len_kv")}
    g.output(g.sdpa(*(g.tensor([1, 1, 8, 8], name) for name in "qkv"), **lengths)[0], "o")
    inputs = {name: np.ones((1, 1, 8, 8), np.float16) for name in "qkv"} | {name: np.int32(4) for name in lengths}
    inputs["v"][0, 0, 4] = np.nan
    best = reduced(g, inputs, tmp_path, reads_padding)
    assert best.graph.nodes[0].op.padding_mask and np.isfinite(*execute(best.graph, best.inputs).values()).all()


def test_a_refusal_in_vague_words_keeps_its_cause(tmp_path):
    def refused(document, _):
        graph = resolve(graphjson.load(document))
        is_refused = "bad" in [node.name for node in graph.nodes] or graph.inputs[0].dim[-1] % 8
        return probes.Symptom("no engine takes it", True) if is_refused else probes.Symptom()

    g = graphjson.Graph(io_data_type="HALF")
    q, k, v = (g.tensor([2, 2, 64, 64], name) for name in "qkv")
    g.output(g.tanh(g.sin(g.matmul(g.matmul(q, k), v), name="bad")), "out")
    assert names(reduced(g, {}, tmp_path, refused)) == ["bad"]
