"""What the rewrites make: views or copies, scalars, and the record of axes."""

import re

import pytest

import graphjson
from graphjson._backends.cudnn import codegen
from graphjson._ir.scalars import Embedded, Float32
from graphjson._ops.matmul import Matmul
from tests.backends.codegen import cases
from tests.backends.codegen.graphs import Sketch, real, tensor
from tests.backends.codegen.launching import rewrite
from tests.support import CURRENT, fixture_id, resolved


def tags(rewritten):
    return [node.tag for node in rewritten.graph.nodes]


def test_the_corpus_is_not_changed_and_keeps_its_inputs_and_outputs():
    def interface(graph):
        return {(t.uid, t.dim, t.stride, t.data_type) for t in (*graph.inputs, *graph.outputs)}

    for path in CURRENT:
        if path.parent.name == "graphs" or path.stem in ("bn_finalize", "dbn_weight", "resample", "empty"):
            graph = resolved(fixture_id(path))
            before = graphjson.dumps(graph)

            rewritten = rewrite(graph)

            assert graphjson.dumps(graph) == before
            assert interface(rewritten.graph) == interface(graph)
            assert not {"BATCHNORM_INFERENCE", "ROPE", "ROPE_BWD", "GENSTATS", "BN_FINALIZE"} & set(tags(rewritten))


def test_an_aligned_slice_reaches_cudnn_as_a_view():
    rewritten = rewrite(cases.sliced_matmul((8, 16)))
    taken, product = rewritten.graph.nodes

    assert rewritten.views == {product["A"]: codegen.View(taken["X"], 2 * 32 + 8, suits_cudnn=True)}


@pytest.mark.parametrize(("columns", "step"), [((1, 9), 1), ((0, 16), 2)])
def test_a_slice_that_cudnn_would_fault_on_is_copied_first(columns, step):
    rewritten = rewrite(cases.sliced_matmul(columns, step))
    operand = rewritten.graph.nodes[-1]["A"]

    assert tags(rewritten) == ["SLICE", "POINTWISE", "MATMUL"]
    assert operand not in rewritten.views
    assert operand.stride[-1] == 1


def test_an_inferred_layout_that_overlaps_itself_is_packed():
    sketch = Sketch()
    negated = sketch.apply("NEG", tensor((2, 4, 8), stride=(0, 8, 1)))
    sketch.add(Matmul(), [negated, tensor((2, 8, 4))], real())

    assert rewrite(sketch.graph()).graph.nodes[0]["OUT_0"].stride == (32, 8, 1)


@pytest.mark.parametrize("name", ["scalar_runtime_param", "scalar_compile_time_const"])
def test_a_double_scalar_among_floats_becomes_a_float_one(name):
    (scalar,) = (t for t in rewrite(resolved(name)).graph.tensors if t.scalar)

    assert (scalar.data_type, scalar.scalar) == ("FLOAT", Embedded("FLOAT", Float32.of(0.3)))


def test_a_scalar_whose_value_was_lost_becomes_an_input():
    sketch, lost = Sketch(), tensor((1,), "DOUBLE", uid=7, is_pass_by_value=True, scalar=Embedded("DOUBLE", None))
    sketch.apply("MAX", tensor((8,), uid=3), lost, into=real())

    assert [t.uid for t in rewrite(sketch.graph()).graph.inputs] == [3, 7]


def test_added_axes_are_recorded():
    sketch = Sketch()
    sketch.apply("ADD", tensor((2, 4, 8)), tensor((8,), name="bias", uid=9), into=real())
    graph = sketch.graph()

    assert rewrite(graph).axis_changes == ['in POINTWISE, "bias" (uid 9) gains axes 0 and 1']


def test_dropped_axes_are_recorded():
    changes = rewrite(cases.matmul_fp8()).axis_changes

    assert [re.sub(r" \(uid \d+\)", "", change) for change in changes] == [
        f'in MATMUL_FP8, "{port}" loses axis 0' for port in ("Descale_A", "Descale_B", "Scale_C")
    ]
