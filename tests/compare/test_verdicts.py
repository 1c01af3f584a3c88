"""Each kind of wrong result is planted in each kind of work, and must be found where it is."""

from functools import cache, reduce

import numpy as np
import pytest

import graphjson
from tests.compare import workloads
from tests.compare.workloads import changed, reference

DIM, LENGTHS = (2, 3, 200, 64), [200, 150]
RAGGED = {"lengths": LENGTHS, "key_lengths": LENGTHS}
#: The graph, and the inputs that are not random.
WORK = {
    "attention": (lambda **more: workloads.attention(DIM, **more), {}),
    "ragged attention": (lambda **more: workloads.attention(DIM, ragged=True, **more), RAGGED),
    "attention backward": (lambda **more: workloads.attention(DIM, backward=True, **more), {}),
    "ragged attention backward": (lambda **more: workloads.attention(DIM, ragged=True, backward=True, **more), RAGGED),
    "matmul": (lambda: workloads.matmul(200, 64, 300, gelu=True), {}),
    "convolution": (lambda: workloads.convolution([2, 8, 40, 40], 16), {}),
    "norm": (lambda: workloads.norm(200, 1000), {}),
}
ATTENTION = [work for work in WORK if "attention" in work]


@cache
def prepared(work, seed=0):
    build, given = WORK[work]
    graph = build(use_causal_mask=True) if work in ATTENTION else build()
    inputs = graphjson.random_inputs(graph, given, seed=seed)
    return graph, inputs, reference(graph, inputs)


def logical(array):
    """A view of the last sequence of a ragged buffer as [heads, tokens, width], or of a dense array's last matrices."""
    if array.ndim == 1:
        return array.reshape(-1, DIM[1], DIM[3])[LENGTHS[0] :].swapaxes(0, 1)
    return array[-1] if array.ndim == 4 else array.reshape(1, *array.shape[-2:])


def verdicts(work, plant, **options):
    """Plants an error in each output in turn. Yields its verdict, and the start of a region in its last matrix."""
    graph, inputs, outputs = prepared(work)
    for name, stale in prepared(work, 1)[2].items():
        wrong = outputs[name].copy()
        plant(logical(wrong)[-1], logical(stale)[-1])
        result = graphjson.compare(graph, outputs | {name: wrong}, inputs=inputs, **options)
        assert [key for key, found in result.outputs.items() if not found.matches] == [name]
        *outer, _, width = result.outputs[name].tensor.dim
        yield result.outputs[name], tuple((extent - 1, extent) for extent in outer), (0, width)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("sample", [False, True])
def test_the_right_result_matches(work, sample):
    graph, inputs, outputs = prepared(work)
    graphjson.compare(graph, outputs, inputs=inputs, sample=sample).assert_matches()


@pytest.mark.parametrize("work", WORK)
def test_a_zeroed_row(work):
    for found, outer, columns in verdicts(work, lambda rows, _: rows[33].fill(0)):
        assert found.regions == ((*outer, (33, 34), columns),)
        assert found.descriptions[0].endswith("all columns: zero")


@pytest.mark.parametrize("work", WORK)
def test_a_stale_row(work):
    for found, outer, columns in verdicts(work, lambda rows, stale: np.copyto(rows[33], stale[33])):
        assert found.regions == ((*outer, (33, 34), columns),)


@pytest.mark.parametrize("work", WORK)
def test_swapped_rows(work):
    def swap(rows, _):
        rows[[7, 33]] = rows[[33, 7]]

    for found, outer, columns in verdicts(work, swap):
        assert found.regions == ((*outer, (7, 8), columns), (*outer, (33, 34), columns))
        assert " 7 holds the values of " in found.descriptions[0] and found.descriptions[0].endswith(" 33")


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("value", [30, np.nan, np.inf])
def test_a_wild_element(work, value):
    for found, outer, _ in verdicts(work, lambda rows, _: rows[33, 21:22].fill(value)):
        assert found.regions == ((*outer, (33, 34), (21, 22)),)


@pytest.mark.parametrize("work", WORK)
def test_a_factor_of_five_percent(work):
    for found, outer, _ in verdicts(work, lambda rows, _: np.copyto(rows, changed(rows, lambda x: x * 1.05))):
        ((*where, (start, stop), _),) = found.regions
        assert tuple(where) == outer and start <= 4 and stop >= 40  # the first rows of a causal dQ are rounding errors
        assert float(found.descriptions[0].split(": ")[1].split()[0]) == pytest.approx(1.05, abs=0.002)


def with_another_kernel(work, ours, theirs, change=None):
    build, given = WORK[work]
    graph = build(**ours)
    inputs = graphjson.random_inputs(graph, given)
    return graphjson.compare(graph, reference(build(**theirs), inputs | (change or {})), inputs=inputs).outputs.values()


def rows_in(found):
    return {(n, h, s) for box in found.regions for n in range(*box[0]) for h in range(*box[1]) for s in range(*box[2])}


@pytest.mark.parametrize("work", ATTENTION)
def test_a_softmax_scale_that_is_five_percent_off(work):
    for found in with_another_kernel(work, {}, {"scale": 1.05}):
        assert len(rows_in(found)) > 0.9 * DIM[1] * sum(LENGTHS)


@pytest.mark.parametrize("work", ATTENTION)
def test_a_causal_mask_that_is_off_by_one(work):
    for found in with_another_kernel(work, {"right_bound": 0}, {"right_bound": 1}):
        assert {(n, h, s) for n in range(2) for h in range(3) for s in range(1, 8)} <= rows_in(found)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_dropped_last_key_among_64(backward, ragged):
    """The kernel drops it in the second sequence only."""
    graph = workloads.attention((2, 3, 64, 64), backward=backward, ragged=ragged, padded=True)
    inputs = graphjson.random_inputs(graph, {"lengths": [64, 64], "key_lengths": [64, 64]})

    result = graphjson.compare(graph, reference(graph, inputs | {"key_lengths": [64, 63]}), inputs=inputs)

    for name, found in result.outputs.items():
        assert {box[0] for box in found.regions} == {(1, 2)}
        if name in ("dk", "dv"):
            assert found.regions == (((1, 2), (0, 3), (63, 64), (0, 64)),)


@pytest.mark.parametrize(("work", "operand", "last"), [("matmul", "a", (..., -1)), ("convolution", "x", np.s_[:, -1])])
def test_a_dropped_last_term(work, operand, last):
    graph, inputs, _ = prepared(work)
    fewer = inputs[operand].copy()
    fewer[last] = 0

    (found,) = graphjson.compare(graph, reference(graph, inputs | {operand: fewer}), inputs=inputs).outputs.values()

    assert found.regions == (tuple((0, extent) for extent in found.tensor.dim),)


def test_a_norm_that_leaves_its_last_element_out_of_the_sum():
    graph = workloads.norm(200, 64)
    inputs = graphjson.random_inputs(graph)
    inputs["x"][77, -1] = 4
    x, y = inputs["x"].astype(float), reference(graph, inputs)["y"]
    y[77] = x[77] / np.sqrt((x[77, :-1] ** 2).sum() / 64) * inputs["scale"][0].astype(float)

    assert graphjson.compare(graph, {"y": y}, inputs=inputs).outputs["y"].regions == (((77, 78), (0, 64)),)


def test_size_does_not_dilute_one_row_among_millions():
    graph = graphjson.Graph(io_data_type="BFLOAT16")
    graph.output(-graph.tensor([2**21, 4], "x"), "y")
    expected = np.random.default_rng(0).standard_normal((2**21, 4), np.float32)
    got = expected.copy()
    got[1234567] = 0

    assert graphjson.compare(graph, {"y": got}, {"y": expected}).outputs["y"].regions == (((1234567, 1234568), (0, 4)),)


def test_a_run_in_a_long_row_is_found_to_the_element():
    graph, inputs, outputs = prepared("norm")
    wrong = outputs["y"].copy()
    wrong[5, 150:620] = 9

    assert graphjson.compare(graph, {"y": wrong}, inputs=inputs).outputs["y"].regions == (((5, 6), (150, 620)),)


def test_a_small_row_counts_as_much_as_a_large_one():
    graph, inputs, _ = prepared("convolution")
    inputs = inputs | {"x": changed(inputs["x"], lambda x: x * np.array([1e4, 1e-4]).reshape(2, 1, 1, 1))}
    outputs = reference(graph, inputs)
    outputs["y"][1, 2, 3] = 0

    assert graphjson.compare(graph, outputs, inputs=inputs).outputs["y"].regions == (((1, 2), (2, 3), (3, 4), (0, 40)),)


def test_a_filter_gradient_may_be_summed_in_its_own_type_and_still_not_be_five_percent_off():
    graph = workloads.convolution([64, 8, 6, 6], 16, kind="wgrad")
    inputs = graphjson.random_inputs(graph)
    one = graphjson.compile(workloads.convolution([1, 8, 6, 6], 16, kind="wgrad"), backend="reference")
    total = reduce(np.add, (one({name: array[n] for name, array in inputs.items()})["y"] for n in range(64)))

    assert total.dtype == inputs["x"].dtype
    graphjson.compare(graph, {"y": total}, inputs=inputs).assert_matches()
    assert not graphjson.compare(graph, {"y": changed(total, lambda x: x * 1.05)}, inputs=inputs)


def test_a_factor_of_five_percent_shows_in_fp8():
    graph = workloads.matmul(64, 64, 64, "FP8_E4M3")
    inputs = graphjson.random_inputs(graph)
    exact = inputs["a"].astype(float) @ inputs["b"].astype(float)

    assert graphjson.compare(graph, {"c": exact}, inputs=inputs)
    result = graphjson.compare(graph, {"c": (1.05 * exact).astype(inputs["a"].dtype)}, inputs=inputs)
    assert "1.05 times the expected values on average" in str(result) and not result


@pytest.mark.parametrize("data_type", ["BFLOAT16", "HALF"])
@pytest.mark.parametrize("logits", [1, 30])
def test_a_kernel_that_rounds_its_scaled_queries_and_its_weights_matches(data_type, logits):
    graph = workloads.attention((1, 2, 256, 48), data_type, scale=logits)
    inputs = graphjson.random_inputs(graph)
    q, k, v = (inputs[name].astype(np.float32) for name in "qkv")
    narrow = inputs["q"].dtype
    scores = (q * logits / 48**0.5).astype(narrow).astype(np.float32) @ k.mT
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    o = weights.astype(narrow).astype(np.float32) @ v / weights.sum(-1, keepdims=True)

    graphjson.compare(graph, {"o": o.astype(narrow)}, inputs=inputs).assert_matches()
    o[0, 1, 100] = 0
    assert graphjson.compare(graph, {"o": o}, inputs=inputs).outputs["o"].regions == (
        ((0, 1), (1, 2), (100, 101), (0, 48)),
    )


def test_a_mask_may_flip_only_where_its_operand_is_within_rounding_of_the_threshold():
    graph = graphjson.Graph(io_data_type="HALF")
    product = graph.tensor([1, 2, 2], "a") @ graph.tensor([1, 2, 1], "b")
    graph.output(graph.cmp_gt(product, 0.0), "mask", data_type="BOOLEAN")
    inputs = {"a": [[1, -1], [1, 1]], "b": [1, 1]}

    assert graphjson.compare(graph, {"mask": [True, True]}, inputs=inputs)
    assert not graphjson.compare(graph, {"mask": [False, False]}, inputs=inputs)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (np.s_[1, 2, 128:], "sequence 1, head 2, tokens 128 to 199, all columns: zero "
         "(the last partial tile of 128 tokens)"),
        (np.s_[:, 1], "all sequences, head 1, all tokens, all columns: zero (one head)"),
        (np.s_[1], "sequence 1, all heads, all tokens, all columns: zero (one sequence)"),
        (np.s_[0, 0, 10:20, 16:32], "sequence 0, head 0, tokens 10 to 19, columns 16 to 31: zero"),
    ],
)  # fmt: skip
def test_a_region_is_put_in_the_graphs_terms(place, words):
    graph, inputs, outputs = prepared("attention")
    wrong = outputs["o"].copy()
    wrong[place] = 0

    assert graphjson.compare(graph, {"o": wrong}, inputs=inputs).outputs["o"].descriptions == (words,)


def test_a_window_that_is_ignored_is_named():
    causal = {"right_bound": 0}
    (found,) = with_another_kernel("attention", causal | {"left_bound": 48}, causal)

    assert found.descriptions[0].endswith("(past the window of 48 keys)")


@pytest.mark.parametrize("work", [*ATTENTION, "matmul"])
def test_a_sample_finds_any_64_neighbouring_rows_and_their_ends(work):
    for found, outer, columns in verdicts(work, lambda rows, _: rows[41:105].fill(0), sample=True):
        assert found.regions == ((*outer, (41, 105), columns),)
        assert "one in every 64, and all for NaN" in str(found)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("place", [(0, slice(None)), (33, 21)])
def test_a_sample_has_the_first_row_and_every_nan(work, place):
    def plant(rows, _):
        rows[place] = np.nan if place[0] else 9

    for found, outer, _ in verdicts(work, plant, sample=True):
        assert [box[:-1] for box in found.regions] == [(*outer, (place[0], place[0] + 1))]


@pytest.mark.parametrize("kind", ["fprop", "dgrad"])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2)])
def test_a_sample_of_a_convolution_finds_a_tile_of_pixels(kind, stride, groups):
    graph = workloads.convolution([2, 8, 40, 40], 16, kind=kind, stride=stride, groups=groups)
    inputs = graphjson.random_inputs(graph)
    outputs = reference(graph, inputs)

    assert graphjson.compare(graph, outputs, inputs=inputs, sample=True).outputs["y"].error == 0
    outputs["y"][1, :, 8:12] = 0
    (region,) = graphjson.compare(graph, outputs, inputs=inputs, sample=True).outputs["y"].regions
    assert region == ((1, 2), (0, outputs["y"].shape[1]), (8, 12), (0, outputs["y"].shape[3]))


@pytest.mark.parametrize("shift", [-1000, 0, 1000])
def test_the_softmax_holds_where_exp_would_leave_its_range(shift):
    graph = workloads.attention((1, 1, 8, 16), "FLOAT", scale=4, generate_stats=True)
    inputs = {"q": np.ones((8, 16)), "k": np.full((8, 16), shift / 16), "v": np.arange(128.0).reshape(8, 16)}

    outputs = reference(graph, inputs)

    np.testing.assert_allclose(outputs["o"][0, 0], np.tile(56 + np.arange(16), (8, 1)))
    np.testing.assert_allclose(outputs["stats"], shift + np.log(8), rtol=1e-6)
