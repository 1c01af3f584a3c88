"""Every way in which the GPU benchmark launches works, on a small graph. No time is judged."""

from functools import partial

import pytest

import graphjson

pytestmark = pytest.mark.gpu


def concatenation():
    graph = graphjson.Graph()
    graph.output(graph.concatenate([graph.tensor([2, 8, 8], name) for name in "xy"], axis=0), "z")
    return graph


@pytest.mark.parametrize("peer", ["frontends", "tuned", "copy"])
def test_both_sides_of_a_row_launch(peer, monkeypatch):
    from benchmarks import gpu
    from graphjson._backends.cudnn.launch import autotune

    monkeypatch.setattr(autotune, "MOST_CANDIDATES", 3)  # each is compiled
    monkeypatch.setattr(gpu, "median_round", lambda one_round: one_round())
    recipe = concatenation if peer == "copy" else partial(gpu.linear, 16, 16)
    way = partial(gpu._Bound.ours, tune=True) if peer == "tuned" else getattr(gpu._Bound, peer)
    ours, beside = gpu.per_call(recipe, gpu._Bound.ours, way)
    assert ours > 0 and beside > 0
