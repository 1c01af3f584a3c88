from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import graphjson
from graphjson import Graph
from tests.builder.support import evaluate, load, refused, reloaded, tags


@pytest.fixture
def g():
    return Graph()


@pytest.mark.parametrize(
    ("view", "dim", "stride"),
    [
        (lambda g, x: x[0:1, :, 0], (1, 2), (40, 10)),
        (lambda g, x: x[0, :, 0:1], (2, 1), (10, 3)),
        (lambda g, x: x[::3, -1], (2, 1), (120, 3)),
        (lambda g, x: x[3, 1, 0], (1,), (1,)),
        (lambda g, x: g.squeeze(x, -1), (4, 2), (40, 10)),
        (lambda g, x: g.squeeze(x[:1], 0), (2, 1), (10, 3)),
        (lambda g, x: g.squeeze(x[:1], [0, 2]), (2,), (10,)),
        (lambda g, x: g.unsqueeze(x, [1, -1]), (4, 1, 2, 1, 1), (40, 20, 10, 3, 1)),
    ],
)
def test_exactly_the_named_axes_go_and_strides_follow_the_rest(g, view, dim, stride):
    result = view(g, g.tensor([4, 2, 1], stride=[40, 10, 3]))

    assert (result.dim, result.stride) == (dim, stride)


def forward(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(slice(p.stop, p.start, -p.step) if isinstance(p, slice) and (p.step or 1) < 0 else p for p in parts)


@settings(max_examples=150)
@given(st.data(), array_shapes(max_dims=4, max_side=5), st.lists(st.booleans(), min_size=1, max_size=4))
def test_indexing_is_numpys_whether_or_not_it_folds(data, shape, inspected):
    g = Graph()
    array = np.arange(prod(shape), dtype=np.float32).reshape(shape)
    tensor = g.tensor(shape, "x", layout=data.draw(st.permutations(range(len(shape)))))
    expected, view = {}, array
    for step, is_output in enumerate([*inspected[1:], True]):
        key = forward(data.draw(basic_indices(view.shape, allow_newaxis=True, max_dims=6)))
        if view[key].size == 0:
            with refused(g, "GJ304"):
                tensor[key]
        else:
            tensor, view = tensor[key], np.atleast_1d(view[key])
        assert tensor.dim == view.shape
        if is_output:
            expected[g.output(tensor, tensor.name if tensor in g.outputs else f"step {step}").name] = view

    results = evaluate(reloaded(g), x=array)

    assert {name: results[name].tolist() for name in expected} == {name: v.tolist() for name, v in expected.items()}
    assert tags(g).count("SLICE") <= len(expected)
    assert graphjson.validate(g) == []


def test_consecutive_slices_fold_into_one(g):
    x, other = g.tensor([4, 6, 1, 9]), g.tensor([2])
    first = x[1:, ::2, 0]
    g.output(-other)

    result = g.output(first[None, 1:][:, 0, :, 1::3])

    assert tags(g) == ["POINTWISE", "SLICE", "RESHAPE"]
    assert g.nodes[1].op.ranges() == [range(2, 3), range(0, 6, 2), range(1), range(1, 9, 3)]
    assert (g.nodes[1]["X"], result.dim, result.stride[1:]) == (x, (1, 3, 3), (18, 3))


@pytest.mark.parametrize("is_used_first", [True, False])
@pytest.mark.parametrize("use", [lambda g, y: y, lambda g, y: g.identity(y)], ids=["output", "read"])
def test_folding_leaves_the_earlier_slice_as_it_was(g, use, is_used_first):
    earlier = g.tensor([3, 4], "x")[1]
    steps = [lambda: g.output(use(g, earlier), "earlier"), lambda: g.output(earlier[2:], "later")]
    for step in steps if is_used_first else reversed(steps):
        step()

    results = evaluate(g, x=np.arange(12, dtype=np.float32).reshape(3, 4))

    assert (results["earlier"].tolist(), results["later"].tolist()) == ([4, 5, 6, 7], [6, 7])
    assert graphjson.validate(g) == []


def test_a_slice_folds_into_a_loaded_one_that_keeps_its_reader():
    g = load("slice_matmul")

    g.output(g.nodes[0]["Y"][1:, :, 4:8])

    assert tags(g) == ["SLICE", "MATMUL", "SLICE"]
    assert (g.nodes[2]["X"], g.nodes[2].op.slices) == (g["x"], ((2, 3), (8, 24), (4, 8)))


@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("GJ304", lambda g, x: x[4]),
        ("GJ304", lambda g, x: x[:, -3]),
        ("GJ304", lambda g, x: x[0, 0, 0, 0]),
        ("GJ304", lambda g, x: x[..., 0, ...]),
        ("GJ304", lambda g, x: x[::-1]),
        ("GJ304", lambda g, x: g.squeeze(x, 1)),
        ("GJ304", lambda g, x: g.unsqueeze(x, [0, 0])),
        ("GJ201", lambda g, x: x[None, None, None, None, None, None, 1:]),
        ("GJ106", lambda g, x: x[[0, 1]]),
        ("GJ106", lambda g, x: x[True]),
        ("GJ106", lambda g, x: x[0.5:]),
        ("GJ106", lambda g, x: g.unsqueeze(x, None)),
    ],
)
def test_a_bad_key_changes_nothing(g, code, mistake):
    x = g.tensor([5, 2, 1])[1:]

    with refused(g, code):
        mistake(g, x)
