"""What is generated: how nodes are fused, the shape of launches, and refusals."""

import mmap
import re

import numpy as np
import pytest

from graphjson._backends.cudnn import codegen
from graphjson._backends.cudnn.codegen.emit_cuda import PRELUDE
from graphjson._backends.cudnn.codegen.formulas import POINTWISE
from graphjson._ops.layout import Reshape, Transpose
from graphjson._ops.pointwise import ARITY
from graphjson._ops.reduction import Reduction
from tests.backends.codegen import cases
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor, virtual
from tests.backends.codegen.launching import HostLibrary, Program, rewrite
from tests.support import resolved


def body(kernel):
    return kernel.source.removeprefix(PRELUDE)


def modes_by_kernel(graph):
    return [[node.op.mode for node in kernel.nodes] for kernel in Program(graph).kernels]


def test_every_mode_has_a_formula():
    assert POINTWISE.keys() == ARITY.keys()


@pytest.mark.parametrize(
    "name", ["batchnorm_inference", "rope", "rope_backward", "layout_slice", "layout_transpose", "select_logical_and"]
)
def test_a_chain_is_one_kernel_with_no_workspace(name):
    (kernel,) = Program(resolved(name)).kernels

    assert not any(argument.is_virtual for argument in kernel.arguments)


def test_elementwise_nodes_fuse_into_the_reduction_that_reads_them():
    assert modes_by_kernel(cases.softmax()) == [["MAX"], ["SUB", "EXP", "ADD"], ["DIV"]]


def test_a_result_read_through_a_view_is_complete_first():
    sketch = Sketch()
    square = sketch.apply("NEG", tensor((4, 4)))
    sketch.apply("ADD", square, sketch.add(Transpose(permutation=(1, 0)), [square]), into=real())

    assert modes_by_kernel(sketch.graph()) == [["NEG"], ["ADD"]]


def test_only_needed_virtual_results_are_computed_and_stored():
    sketch, x = Sketch(), tensor((4, 4))
    sketch.apply("ABS", sketch.apply("NEG", x))
    sketch.apply("EXP", x)
    nodes = rewrite(sketch.graph()).graph.nodes

    (kernel,) = codegen.kernels(nodes, [nodes[1]["OUT_0"]], {})

    assert kernel.nodes == tuple(nodes[:2])
    assert kernel.written == {nodes[1]["OUT_0"]}
    assert codegen.kernels(nodes, [], {}) == []


def test_a_long_chain_is_cut_into_kernels_whose_parameters_fit():
    sketch, x = Sketch(), tensor((8,))
    for _ in range(1000):
        x = sketch.apply("BINARY_SELECT", tensor((8,)), x, tensor((8,)), into=real())

    kernels = Program(sketch.graph()).kernels

    assert len(kernels) == 10
    assert max(len(kernel.arguments) for kernel in kernels) * 8 <= 4096


def test_no_text_of_the_document_enters_the_source():
    graph = resolved("rope")
    plain = [kernel.source for kernel in Program(graph).kernels]
    for named in (*graph.nodes, *graph.tensors):
        named.name = '*/ #include "x"\n'

    assert [kernel.source for kernel in Program(graph).kernels] == plain


@pytest.mark.parametrize(("data_type", "width"), [("DOUBLE", 2), ("FLOAT", 4), ("BFLOAT16", 8), ("INT8", 16)])
def test_contiguous_tensors_move_16_bytes_at_a_time_along_one_axis(data_type, width):
    sketch, dim = Sketch(), (64, 7, 128, 3)
    sketch.apply("NEG", tensor(dim, data_type), into=real(data_type))

    (kernel,) = Program(sketch.graph()).kernels

    assert len(re.findall(rf"reinterpret_cast<(?:const )?Pack<\w+, {width}>\*>", body(kernel))) == 2
    assert "%" not in body(kernel)
    assert kernel.grid[0] * kernel.block[0] * width == np.prod(dim)


def test_a_large_reduction_to_one_element_is_shared_among_threads():
    sketch = Sketch()
    sketch.fold("ADD", tensor((2**14, 2**14)), tensor((1, 1)))

    kernels = Program(sketch.graph()).kernels

    assert [np.prod(result.dim) for kernel in kernels for result in kernel.written] == [2**18, 2**12, 2**6, 1]


def test_offsets_past_32_bits_reach_their_elements():
    sketch, far = Sketch(), 2**32 + 16
    sketch.apply("NEG", tensor((2, 20), "INT8", (far, 1)), into=tensor((2, 20), "INT8", (far + 1, 1)))
    (kernel,) = Program(sketch.graph()).kernels
    # Only the pages that are touched take memory.
    x, y = (np.frombuffer(mmap.mmap(-1, far + 64), np.int8) for _ in range(2))
    x[:20], x[far : far + 20] = 1, 2

    HostLibrary([kernel]).launch(kernel, {t: y if t in kernel.written else x for t in kernel.arguments})

    assert y[:40].tolist() == [-1] * 20 + [0] * 20
    assert y[far : far + 22].tolist() == [0] + [-2] * 20 + [0]


def test_ragged_grids_follow_neither_a_huge_length_nor_a_huge_batch():
    sketch, batch = Sketch(), 70_000
    offsets = tensor((batch + 1, 1, 1, 1), "INT64")
    sketch.apply("NEG", tensor((batch, 1, 2**30, 4), stride=(0, 4, 4, 1), ragged_offset=offsets), into=real())

    (kernel,) = Program(sketch.graph()).kernels

    assert kernel.grid == (32, 65535, 1)


def _pointwise(x, compute="FLOAT"):
    sketch = Sketch()
    sketch.apply("NEG", x, into=real(), compute=compute)
    return sketch.graph()


def _nested(depth):
    offsets = None
    for entries in range(depth + 1, 1, -1):
        offsets = tensor((entries, 1, 1, 1), "INT32", ragged_offset=offsets)
    return tensor((1, 1, 4, 4), ragged_offset=offsets)


def _view_of_overlapping_result():
    sketch = Sketch()
    sketch.add(Reshape(), [sketch.apply("ADD", tensor((4,)), tensor((4,), stride=(0,)))], tensor((4,), stride=(1,)))
    return sketch.graph()


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (lambda: resolved("matmul_half"), "no kernel is generated for MATMUL"),
        (lambda: _pointwise(tensor((8,), "FP4_E2M1", name="x")), r'IN_0 "x" \(uid \d\) is FP4_E2M1'),
        (lambda: _pointwise(tensor((128, 4), "FP8_E4M3", reordering_type="F8_128x4")), "reordered as F8_128x4"),
        (lambda: _pointwise(tensor((8,)), "INT4"), "do not compute in INT4"),
        (lambda: _pointwise(_nested(9)), "nested more than 8 deep"),
        (_view_of_overlapping_result, "may give different values one address"),
        (lambda: one_node(Reshape(), [tensor((4, 6), stride=(8, 1))], virtual(dim=(24,))), "may read the gaps"),
        (
            lambda: one_node(Reduction(mode="ADD"), [tensor((1, 8, 4)), tensor((2, 1, 1), "INT32")], tensor((2, 1, 4))),
            "Group_offset",
        ),
    ],
)
def test_what_cannot_be_generated_is_left_alone_and_refused_by_name(graph, reason):
    node = rewrite(graph()).graph.nodes[-1]

    assert re.search(reason, codegen.why_no_kernel(node))
