import itertools
import random

import pytest

from graphjson._analysis.canonical import canonical_order


def ring(size, start=0):
    return [(start + index, start + (index + 1) % size) for index in range(size)]


def listing(edges, seed, tries=None):
    """The undirected graph, renumbered at random and then written out in canonical order."""
    size = 1 + max(map(max, edges))
    number = random.Random(seed).sample(range(size), size)
    links = [[] for _ in range(size)]
    for a, b in edges:
        links[number[a]].append((0, number[b]))
        links[number[b]].append((0, number[a]))
    order = canonical_order([0] * size, links, tries)
    assert sorted(order) == list(range(size))
    position = {vertex: place for place, vertex in enumerate(order)}
    return tuple(tuple(sorted(position[other] for _, other in links[vertex])) for vertex in order)


#: Each vertex has three neighbours, so refinement tells none apart, yet no two are alike.
FRUCHT = [*ring(12), (0, 7), (1, 11), (2, 10), (3, 5), (4, 9), (6, 8)]
SHAPES = {
    "ring of six": ring(6),
    "two triangles": ring(3) + ring(3, 3),
    "ring and triangles": ring(6) + ring(3, 6) + ring(3, 9),
    "rings on a hub": ring(6) + ring(3, 6) + ring(3, 9) + [(12, vertex) for vertex in range(12)],
    "complete": list(itertools.combinations(range(5), 2)),
    "binary tree": [(child, (child - 1) // 2) for child in range(1, 31)],
    "prism": ring(3) + ring(3, 3) + [(0, 3), (1, 4), (2, 5)],
    "bipartite": list(itertools.product(range(3), range(3, 6))),
    "frucht": FRUCHT,
}


@pytest.mark.parametrize("name", SHAPES)
def test_numbering_does_not_affect_the_order(name):
    assert len({listing(SHAPES[name], seed) for seed in range(8)}) == 1


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "frucht"])
def test_symmetric_graphs_need_no_search(name):
    assert len({listing(SHAPES[name], seed, tries=0) for seed in range(8)}) == 1


def test_graphs_that_refinement_cannot_tell_apart_still_differ():
    assert len({listing(edges, 0) for edges in SHAPES.values()}) == len(SHAPES)
