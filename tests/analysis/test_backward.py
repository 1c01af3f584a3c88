"""A forward and a backward graph must agree on the layout of what one saves for the other."""

import pytest

import graphjson
from graphjson._analysis.backward import disagreements
from graphjson._verify import check_graph

DIM = [2, 4, 16, 32]


def forward(o="BHSD", stats="BHSD", dim=DIM):
    graph = graphjson.Graph(io_data_type="HALF")
    results = graph.sdpa(*(graph.tensor(dim) for _ in "QKV"), generate_stats=True)
    for result, layout in zip(results, (o, stats), strict=True):
        graph.output(result, layout=layout)
    return graph


def backward(dim=DIM):
    graph = graphjson.Graph(io_data_type="HALF")
    operands = [*(graph.tensor(dim) for _ in range(5)), graph.tensor([*dim[:3], 1], data_type="FLOAT")]
    for gradient in graph.sdpa_backward(*operands):
        graph.output(gradient)
    return graph


@pytest.mark.parametrize(
    "graphs, expected",
    [
        (lambda: [forward(), backward()], []),
        (lambda: [forward(stats="BSHD"), backward()], ["Stats"]),
        (lambda: [forward(o="BSHD", stats="BSHD"), forward(o="BSHD"), backward()], ["O"]),
        (lambda: [forward(stats="BSHD"), forward(), backward()], []),
        (lambda: [forward(stats="BSHD", dim=[2, 4, 32, 32]), backward()], []),
        (lambda: [forward("BSHD", "BSHD", [2, 1, 16, 32]), backward([2, 1, 16, 32])], []),
    ],
    ids=["alike", "Stats", "nearest", "one of two fits", "other shapes", "one head"],
)
def test_the_ports_that_differ_are_named(graphs, expected):
    found = disagreements({str(at): check_graph(graph).analysis.resolved for at, graph in enumerate(graphs())})
    assert [finding.message.split(" reads ")[1].split()[0] for _, finding in found] == expected
