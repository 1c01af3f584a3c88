"""graphjson compare, and what `run` and `validate --inputs` say about their inputs."""

import json
import re
import tracemalloc

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from tests.compare import workloads
from tests.support import FIXTURES, cli, path_of

LENGTHS = {"lengths": [40, 200], "key_lengths": [40, 200]}


@pytest.fixture
def save(tmp_path):
    def write(name, value):
        path = tmp_path / name
        if isinstance(value, dict):
            write_tensors(path, {key: np.asarray(array) for key, array in value.items()})
        else:
            graphjson.dump(value, path)
        return path

    return write


@pytest.fixture
def ragged(save):
    """A document, its inputs, its right outputs, and outputs whose last tile is zero in one head."""
    graph = workloads.attention((2, 3, 256, 32), ragged=True, use_causal_mask=True)
    inputs = graphjson.random_inputs(graph, LENGTHS)
    right = workloads.reference(graph, inputs)
    wrong = right["o"].reshape(-1, 3, 32).copy()
    wrong[40 + 128 :, 1] = 0
    return save("graph.json", graph), inputs, right, {"o": wrong}


def test_a_mismatch_exits_1_and_is_placed_in_the_ragged_buffer(ragged, save):
    document, inputs, right, wrong = ragged
    given = save("in.safetensors", inputs)

    good = cli("compare", document, save("right.safetensors", right), "--inputs", given)
    bad = cli("compare", document, save("wrong.npz", wrong), "--inputs", given)

    assert (good.status, good.out, good.err) == (0, "o: matches: error 0.0e+00, tolerance 1e-02\n", "")
    assert bad.status == 1
    assert "\n  sequence 1, head 1, tokens 128 to 199, all columns: zero (the last partial tile of 128" in bad.out


@pytest.mark.parametrize("more", [[], ["--sample"]])
def test_one_dump_may_hold_everything_and_more(ragged, save, more):
    document, inputs, _, wrong = ragged

    outcome = cli(
        "compare", document, save("dump.safetensors", inputs | wrong | {"step": 7}), "--format", "json", *more
    )

    (output,) = json.loads(outcome.out)
    assert (output["name"], output["matches"]) == ("o", False)
    assert output["regions"] == [[[1, 2], [1, 2], [128, 200], [0, 32]]]
    assert 'also holds "step", which the graph does not use' in outcome.err


def test_two_outputs_need_only_the_offsets(ragged, save):
    document, inputs, right, wrong = ragged
    files = save("wrong.safetensors", wrong), save("right.safetensors", right)

    refused = cli("compare", document, *files)
    outcome = cli("compare", document, *files, "--inputs", save("in.safetensors", {"offsets": inputs["offsets"]}))

    assert refused.status == 1 and 'GJ606] no value is given for "offsets"' in refused.err
    assert outcome.status == 1 and "sequence 1, head 1, tokens 128 to 199" in outcome.out


def test_two_dumps_of_different_inputs_are_pointed_out(ragged, save):
    document, inputs, right, _ = ragged
    other = inputs | right | {"v": -inputs["v"]}

    outcome = cli("compare", document, save("a.safetensors", inputs | right), save("b.safetensors", other))

    assert 'the input "v" (uid' in outcome.err and "differs between" in outcome.err


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"o": None}, "GJ607"),
        ({"q": None}, "GJ606"),
        ({"o": np.zeros(96)}, "GJ614"),
        ({"o": np.zeros((9, 7))}, "GJ604"),
    ],
)
def test_a_dump_that_cannot_be_judged_is_an_error(ragged, save, change, code):
    document, inputs, right, _ = ragged
    dump = {key: array for key, array in (inputs | right | change).items() if array is not None}

    outcome = cli("compare", document, save("dump.safetensors", dump))

    assert (outcome.status, outcome.out) == (1, "") and f"error[{code}]" in outcome.err


def test_a_recording_is_held_to_the_reference_and_its_padding_left_out(save):
    inputs, outputs = (FIXTURES / f"graphs/sdpa_padding.{side}.safetensors" for side in ("inputs", "outputs"))
    graph, arrays = graphjson.load(path_of("sdpa_padding")), read_tensors(outputs)
    lengths = read_tensors(inputs)[str(graph.nodes[0]["SEQ_LEN_Q"].uid)].ravel()
    for key, array in arrays.items():
        arrays[key] = array.copy()
        arrays[key][lengths.argmin(), :, lengths.min() :] = np.nan

    assert cli("compare", path_of("sdpa_padding"), save("o.safetensors", arrays), "--inputs", inputs).status == 0


def test_the_plot_is_a_png(ragged, save, tmp_path):
    pytest.importorskip("matplotlib")
    document, inputs, _, wrong = ragged
    dump = save("dump.safetensors", inputs | wrong)

    assert cli("compare", document, dump, "--plot", tmp_path / "error.png").status == 1
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")
    assert cli("compare", document, dump, "--plot", dump).status == 2


def test_the_result_prints_the_report_and_raises_it(ragged):
    document, inputs, right, wrong = ragged
    graph = graphjson.load(document)

    result = graphjson.compare(graph, wrong, inputs=inputs)

    assert graphjson.compare(graph, right, inputs=inputs) and not result
    with pytest.raises(AssertionError, match=r"o: MISMATCH: .*\n  sequence 1, head 1, tokens 128 to 199"):
        result.assert_matches()


def test_comparing_takes_less_memory_than_the_output():
    graph = workloads.attention((1, 16, 8192, 128))
    expected = np.ones((1, 16, 8192, 128), np.float16)
    got = expected.copy()
    got[0, 5] = 0
    graphjson.compare(graph, {"o": got}, {"o": expected})  # so that no import is counted
    tracemalloc.start()

    result = graphjson.compare(graph, {"o": got}, {"o": expected})

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not result and peak < got.nbytes / 2


def test_a_graph_draws_itself_in_a_notebook():
    assert "<svg" in workloads.norm(4, 8)._repr_svg_()
    assert graphjson.Graph()._repr_svg_() is None


def test_run_prints_and_saves_its_random_inputs(save, tmp_path):
    document, saved = (
        save("graph.json", workloads.attention((3, 1, 8192, 8), ragged=True, left_bound=8, right_bound=0)),
        tmp_path / "in.npz",
    )

    outcome = cli("run", document, "--backend", "reference", "--save-inputs", saved, "--output", tmp_path / "o.npz")

    lengths = read_tensors(saved)["lengths"].ravel().tolist()
    assert lengths[0] == 8192 and f": {', '.join(map(str, lengths))}\n" in outcome.err and "capped" not in outcome.err
    assert cli("compare", document, tmp_path / "o.npz", "--inputs", saved).status == 0
    assert cli("run", document, "--save-inputs", saved, "--output", saved).status == 2


def test_run_says_when_lengths_are_capped(save):
    outcome = cli(
        "run", save("graph.json", workloads.attention((2, 1, 2**20, 8), ragged=True)), "--backend", "reference"
    )

    assert "random lengths are capped at 2,048, since the declared 1,048,576" in outcome.err


def test_run_prints_its_random_scalars():
    err = cli("run", path_of("sdpa_fp8"), "--backend", "reference").err

    assert re.search(r"^random \"scale_s\" \(uid \d+\): 256$", err, re.MULTILINE)


def test_a_masked_key_contributes_nothing(save, tmp_path):
    graph = workloads.attention((1, 1, 4096, 8), use_causal_mask=True)
    inputs = graphjson.random_inputs(graph)
    inputs["v"][0, 0, 4086] = np.nan
    arguments = save("graph.json", graph), "--inputs", save("in.safetensors", inputs)

    outcome = cli("run", *arguments, "--backend", "reference", "--output", tmp_path / "o.npz")

    assert np.flatnonzero(np.isnan(read_tensors(tmp_path / "o.npz")["o"]).any(-1)).tolist() == list(range(4086, 4096))
    place = "holds NaN in 8 elements, first in sequence 0, head 0, token 4086, column 0"
    assert place in outcome.err and place in cli("validate", *arguments).out
    assert 'is the first node to pass on NaN, from V "v"' in outcome.err


@pytest.mark.parametrize("name", ["q", "k", "v", "do"])
def test_backward_a_nan_reaches_only_the_rows_that_see_it(name):
    graph = workloads.attention((1, 1, 300, 8), backward=True, right_bound=0, left_bound=5)
    inputs = graphjson.random_inputs(graph)
    inputs[name][0, 0, 100] = np.nan

    rows = {
        key: np.flatnonzero(np.isnan(array).any(-1)).tolist()
        for key, array in workloads.reference(graph, inputs).items()
    }

    queries, keys = ([100], range(96, 101)) if name in ("q", "do") else (range(100, 105), [100])
    assert rows == {"dq": list(queries), "dk": list(keys), "dv": [] if name == "v" else list(keys)}


def test_run_names_the_first_node_that_makes_a_nan(save):
    graph = graphjson.Graph()
    graph.output(graph.exp(graph.sqrt(-graph.tensor([3], "x"), name="root")), "y")

    outcome = cli(
        "run",
        save("g.json", graph),
        "--inputs",
        save("in.npz", {"x": np.float32([-1, 4, -1])}),
        "--backend",
        "reference",
    )

    assert outcome.err.count("first node") == 1
    assert 'POINTWISE "root" is the first node to make NaN, from finite operands' in outcome.err
    assert "in 1 element, first at [1]" in outcome.err


def findings(save, graph, arrays):
    outcome = cli("validate", save("g.json", graph), "--inputs", save("in.safetensors", arrays), "--format", "json")
    return {found["code"]: found["message"] + " " + found["help"] for found in json.loads(outcome.out)}


def test_nan_in_padding_is_told_from_nan_in_use(save):
    graph = workloads.attention((2, 2, 8, 16), "HALF", ragged=True)
    k = np.zeros((16, 2, 16), np.float16)
    k[9:] = np.nan
    arrays = {"offsets": np.int32([0, 128, 288]), "key_lengths": np.int32([4, 5]), "k": k}

    assert "of padding, first after the last token, at token 9" in findings(save, graph, arrays).pop("GJ624")
    k[5, 1, 3] = np.inf
    assert (
        "infinity in 1 element, first in sequence 1, head 1, token 1, column 3"
        in findings(save, graph, arrays)["GJ623"]
    )


def test_nan_in_an_unused_page_is_padding(save):
    graph = graphjson.load(path_of("sdpa_paged"))
    inputs = graphjson.random_inputs(graph, {"seq_len_kv": [1, 1, 1]})
    inputs[graph.nodes[0]["K"].name][:, :, 1:] = np.nan

    assert list(findings(save, graph, inputs)) == ["GJ624"]


def test_a_mask_of_the_wrong_type_is_noted_and_its_infinities_are_not(save):
    graph = graphjson.load(path_of("sdpa_bias"))
    bias = graph.nodes[0]["Bias"]

    found = findings(save, graph, {bias.name: np.full(bias.dim, -np.inf, np.float32)})

    assert list(found) == ["GJ608"] and "is HALF, but its array is float32" in found["GJ608"]


def test_offsets_that_were_scaled_for_another_tensor(save):
    graph = graphjson.Graph(io_data_type="HALF")
    lengths, of_q, of_kv = (graph.tensor([n], name, data_type="INT32") for n, name in ((2, "n"), (3, "a"), (3, "b")))
    k, v = (graph.tensor([2, 2, 16, 64], name, ragged_offset=of_kv) for name in "kv")
    q = graph.tensor([2, 8, 16, 64], "q", ragged_offset=of_q)
    graph.output(graph.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths)[0], "o")
    arrays = {"n": np.int32([5, 7]), "a": np.int32([0, 2560, 6144])}

    assert "give [0, 640, 1536]" in findings(save, graph, arrays | {"b": arrays["a"]})["GJ622"]
    assert findings(save, graph, arrays | {"b": np.int32([0, 2560, 3456])}) == {}


def test_offsets_that_wrapped_before_they_were_widened(save):
    graph = workloads.attention((2, 64, 2**17, 128), ragged=True)
    graph.nodes[0]["Q"].ragged_offset.data_type = "INT64"

    assert "Widen first" in findings(save, graph, {"offsets": np.int64([0, 2**30, -(2**31)])})["GJ611"]


@pytest.mark.parametrize(("version", "codes"), [("9.24.0", ["GJ618"]), ("9.25.0", [])])
def test_a_sequence_without_keys_matters_only_to_an_old_cudnn(save, version, codes):
    document = json.loads(graphjson.dumps(workloads.attention((2, 2, 8, 16), padded=True)))
    graph = graphjson.loads(json.dumps(document | {"cudnn_backend_version": version}))

    assert list(findings(save, graph, {"key_lengths": np.int32([0, 5])})) == codes
