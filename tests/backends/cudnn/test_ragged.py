"""Ragged tensors that are not simply packed: nested offsets, gaps between sequences, and interleaved buffers."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import keys_of
from graphjson._inputs.index_checks import check_inputs
from graphjson._inputs.random_inputs import random_inputs
from graphjson._verify import resolve
from tests.backends.cudnn.support import HostProgram, compiled, kinds, recorded_inputs
from tests.support import path_of, resolved

NESTED = "sdpa_ragged_nested_offsets"
WILD = 1 << 30
both_backends = pytest.mark.parametrize("backend", ["reference", pytest.param("cudnn", marks=pytest.mark.gpu)])


def recorded(name):
    return {tensor.name: np.array(array) for tensor, array in recorded_inputs(resolved(name), name).items()}


def scattered_offsets():
    """The recorded inputs, with wild values between the entries of the inner offsets."""
    return recorded(NESTED) | {
        "offset_of_offsets": np.array([0, 2, 4, 6, 7], np.int32),
        "q_offset": np.array([0, WILD, 320, WILD, 2368, WILD, 3456], np.int32),
    }


def test_drawn_nested_offsets_are_not_the_identity():
    inputs = {tensor.name: array for tensor, array in random_inputs(resolved(NESTED), {}).items()}
    assert inputs["offset_of_offsets"].ravel().tolist() == [0, 2, 4, 6, 8]


@pytest.mark.cudnn
def test_nested_offsets_are_gathered_before_cudnn_reads_them():
    graph = resolved(NESTED)
    program, inputs = HostProgram(graph), random_inputs(graph, {})
    expected = graphjson.run(graphjson.load(path_of(NESTED)), inputs, backend="reference")["o"]
    assert kinds(program.program) == "kc"
    assert [array.tobytes() for array in program.run(inputs).values()] == [expected.tobytes()]


@pytest.mark.cudnn
def test_cudnn_is_never_given_the_offsets_of_offsets():
    (step,) = compiled(resolved(NESTED), may_split=False).steps
    (dropped,) = step.operands.keys() - step.plan.variant_pack
    assert [tensor.dim for tensor in step.graph.tensors if tensor.uid == dropped] == [(5, 1, 1, 1)]


@both_backends
def test_where_the_inner_offsets_lie_changes_no_result(backend):
    with graphjson.compile(graphjson.load(path_of(NESTED)), backend=backend) as plan:
        assert plan(scattered_offsets())["o"].tobytes() == plan(recorded(NESTED))["o"].tobytes()


@pytest.mark.gpu
def test_a_plan_that_reads_nested_offsets_densely_runs_only_where_that_is_right():
    with graphjson.compile(graphjson.load(path_of(NESTED)), backend="cudnn", split=False) as plan:
        assert np.isfinite(plan(recorded(NESTED))["o"]).all()
        with pytest.raises(graphjson.GraphError, match=r'GJ704.*read "q_offset" \(uid 2\) densely'):
            plan(scattered_offsets())


def backward(key_heads=2, key_stride=None, **totals):
    graph = graphjson.Graph(io_data_type="HALF")
    lengths = graph.tensor([2], "lengths", data_type="INT32")

    def ragged(name, offsets, heads=2, width=16, stride=None, **options):
        stride = stride or heads * width
        return graph.tensor(
            [2, heads, 8, width], name, stride=[8 * stride, width, stride, 1], ragged_offset=offsets, **options
        )

    q_offsets, k_offsets, stats_offsets = (graph.tensor([3], f"{n}_offsets", data_type="INT32") for n in "qks")
    q, o, do = (ragged(name, q_offsets) for name in ("q", "o", "do"))
    k, v = (ragged(name, k_offsets, key_heads, stride=key_stride) for name in "kv")
    stats = ragged("stats", stats_offsets, width=1, data_type="FLOAT")
    gradients = graph.sdpa_backward(q, k, v, o, do, stats, seq_len_q=lengths, seq_len_kv=lengths, **totals)
    for gradient, name, like in zip(gradients, ("dq", "dk", "dv"), (q, k, v), strict=True):
        graph.output(gradient, name).stride = like.stride
    return graph


def placed(q=(0, 3, 8), k=(0, 3, 8), s=(0, 3, 8), key_stride=32):
    """Sequences of 3 and 5 tokens, which start at these tokens."""
    offsets = {"q_offsets": np.multiply(q, 32), "k_offsets": np.multiply(k, key_stride), "s_offsets": np.multiply(s, 2)}
    return {name: np.int32(values) for name, values in ({"lengths": [3, 5]} | offsets).items()}


def drawn(graph, given):
    graph = resolve(graph)
    names = {tensor.name: tensor for tensor in graph.inputs}
    given = {names[name]: np.reshape(values, names[name].dim).astype(np.int32) for name, values in given.items()}
    return {keys_of(graph)[tensor]: array for tensor, array in random_inputs(graph, given).items()}


@pytest.mark.parametrize(
    ("key_heads", "starts", "culprit"),
    [
        (2, {}, None),
        (2, {"q": (0, 5, 10), "s": (0, 5, 100)}, None),
        (2, {"q": (0, 6, 11)}, "dq"),
        (2, {"q": (3, 6, 11)}, "dq"),
        (2, {"s": (0, 6, 11)}, "stats"),
        (2, {"k": (0, 6, 11)}, None),
        (1, {"k": (0, 6, 11)}, "dk"),
    ],
)
def test_the_total_of_backward_attention_must_reach_the_last_token(key_heads, starts, culprit):
    graph = resolve(backward(key_heads, max_total_seq_len_q=10, max_total_seq_len_kv=10))
    findings = check_inputs(graph, placed(**starts, key_stride=16 * key_heads))
    assert [finding.rule.code for finding in findings] == ["GJ617"] * bool(culprit)
    assert all(f'"{culprit}"' in finding.message and "at least 11" in finding.help for finding in findings)


@pytest.mark.gpu
def test_gaps_that_would_overrun_the_workspace_are_refused_before_the_launch():
    inputs = drawn(backward(), placed(q=(0, 1000, 1005)))
    expected = graphjson.run(backward(), inputs, backend="reference")["dq"]
    with pytest.raises(graphjson.GraphError, match=r"GJ617.*past its workspace"):
        graphjson.run(backward(max_total_seq_len_q=64), inputs, backend="cudnn")
    got = graphjson.run(backward(max_total_seq_len_q=1024), inputs, backend="cudnn")["dq"]
    np.testing.assert_allclose(got[-160:], expected[-160:], atol=2e-2, rtol=2e-2)


@both_backends
@pytest.mark.parametrize("is_flat", [True, False])
def test_outputs_that_interleave_in_one_numpy_buffer_keep_out_of_each_other(backend, is_flat):
    graph = backward(key_stride=64)
    inputs, both = drawn(graph, placed(k=(0, 4, 9), key_stride=64)), np.full((9, 2, 2, 16), 7, np.float16)
    views = (both.ravel(), both.ravel()[32:]) if is_flat else (both[:, 0], both[:, 1])
    with graphjson.compile(graph, backend=backend) as plan:
        apart = plan(inputs)
        plan(inputs, dict(zip(("dk", "dv"), views, strict=True)))
    expected = np.stack([apart[name].reshape(9, 2, 2, 16)[:, 0] for name in ("dk", "dv")], axis=1)
    expected[3] = 7  # the token between the sequences
    np.testing.assert_array_equal(both, expected)


def test_an_array_of_tokens_cannot_hold_a_sequence_that_starts_within_one():
    graph = backward()
    inputs = drawn(graph, placed() | {"q_offsets": [0, 104, 264]})
    with pytest.raises(graphjson.GraphError, match="must be flat"):
        graphjson.compile(graph, backend="reference")(inputs, {"dq": np.zeros((9, 2, 16), np.float16)})


@pytest.mark.gpu
def test_a_callers_ragged_arrays_need_no_spare_rows(torch):
    """Each array ends with its last token, and NaN follows. Nothing may read that, or write over it."""
    graph = backward(max_total_seq_len_q=64, max_total_seq_len_kv=64)
    inputs = drawn(graph, placed())
    expected = graphjson.run(graph, inputs, backend="reference")
    buffers, arrays = {}, {}
    for name, array in (inputs | {name: np.zeros_like(array) for name, array in expected.items()}).items():
        tail = np.full(8192, np.nan if array.dtype.kind == "f" else -1, array.dtype)
        buffers[name] = torch.tensor(np.concatenate([array.ravel(), tail]), device="cuda")
        arrays[name] = buffers[name][: array.size]
    with graphjson.compile(graph, backend="cudnn") as plan:
        plan({name: arrays[name] for name in inputs}, {name: arrays[name] for name in expected})
    for name, wanted in expected.items():
        np.testing.assert_allclose(arrays[name].cpu().numpy(), wanted, atol=2e-2, rtol=2e-2)
        assert buffers[name][wanted.size :].isnan().all()
