"""The elements that a comparison leaves out."""

import numpy as np
import pytest

from graphjson._arrays.binding import bind
from graphjson._inputs.undefined import defined
from graphjson._ir import Node, Tensor
from graphjson._ops.block_scale import BlockScaleQuantize
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._ops.pointwise import Pointwise
from tests.reference.graphs import graph_of, tensor

ROUTING = {"FirstTokenOffset": [0, 1, 3], "TokenIndex": [1, 0, 1, 0], "TokenKs": [1, 0, 0, 1]}


def experts(mode, output):
    inputs = {"Token": tensor([1, 4, 2]), "Weight": tensor([2, 2, 3]), "FirstTokenOffset": tensor([3, 1, 1], "INT32")}
    inputs |= {port: tensor([1, 4, 1], "INT32") for port in ("TokenIndex", "TokenKs")}
    return Node(MoeGroupedMatmul(mode=mode, top_k=2), inputs, {"Output": output})


def defined_rows(graph, given):
    (output,) = graph.outputs
    mask = np.broadcast_to(defined(graph, bind(graph, given)).get(output, True), output.dim)
    return mask[0].all(1).tolist()


@pytest.mark.parametrize(
    ("mode", "rows"), [("NONE", [True, True, True, False]), ("SCATTER", [True, False, True, True])]
)
def test_rows_that_no_expert_writes_are_undefined(mode, rows):
    assert defined_rows(graph_of(experts(mode, Tensor())), ROUTING) == rows


def test_with_the_routing_unknown_every_row_counts():
    assert all(defined_rows(graph_of(experts("SCATTER", Tensor())), {"FirstTokenOffset": [0, 1, 3]}))


def test_they_stay_undefined_through_an_elementwise_node():
    routed = Tensor(is_virtual=True)
    graph = graph_of(experts("SCATTER", routed), Node(Pointwise(mode="NEG"), {"IN_0": routed}, {"OUT_0": Tensor()}))

    assert defined_rows(graph, ROUTING) == [True, False, True, True]


def test_the_padding_of_a_tiled_scale_is_undefined():
    scale = tensor([1, 128, 4], "FP8_E8M0", reordering_type="F8_128x4")
    outputs = {"Y": tensor([1, 5, 64], "FP8_E4M3"), "scale": scale}
    graph = graph_of(Node(BlockScaleQuantize(block_size=32), {"X": tensor([1, 5, 64], "FLOAT")}, outputs))

    (mask,) = defined(graph, {}).values()

    assert mask[0, :5, :2].all()
    assert mask.sum() == 10
