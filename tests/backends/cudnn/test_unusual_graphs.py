"""Graphs that cuDNN builds though they look wrong: they compile, or are refused with a next step that works."""

import json

import pytest

import graphjson
from graphjson._arrays.errors import RunError
from graphjson._ops.block_scale import BlockScaleDequantize
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._verify import resolve
from tests.backends.codegen.graphs import Sketch, real, tensor, virtual
from tests.backends.cudnn.support import HostProgram, compiled, cudnn_is_before, kinds
from tests.backends.cudnn.test_compiler import assert_matches_reference
from tests.verify import cases
from tests.verify.test_rules import edited

pytestmark = pytest.mark.cudnn


def graph_from(name, edits):
    return resolve(graphjson.loads(json.dumps(edited(name, edits))))


@pytest.mark.parametrize(("name", "edits"), cases.BUILT_BY_CUDNN.values(), ids=cases.BUILT_BY_CUDNN)
def test_cudnn_builds_the_attention_that_validate_lets_pass(name, edits):
    if cases.UNIFIED[0] in edits and cudnn_is_before(25):
        pytest.skip("this cuDNN has no UNIFIED attention in FP8")
    assert kinds(compiled(graph_from(name, edits), may_split=False)) == "c"


def test_attention_with_swapped_dropout_ports_is_right():
    host = HostProgram(graph_from("sdpa_dropout_mask", [cases.swap("Dropout_mask", "Dropout_scale")]))
    assert kinds(host.program) == "c"
    assert_matches_reference(host)


@pytest.mark.parametrize("name", ["rmsnorm_backward", "layernorm_backward"])
def test_a_backward_norm_with_a_vector_for_its_scale_is_right(name):
    host = HostProgram(graph_from(name, [cases.tensor("SCALE DSCALE DBIAS", dim=[64], stride=[1])]))
    assert kinds(host.program) == "ck"
    assert_matches_reference(host)


def test_experts_with_quantized_weights_are_sent_to_no_split_which_compiles_them():
    sketch = Sketch()
    stored = [tensor((2, 256, 64), "INT4", (16384, 1, 256)), tensor((2, 2, 64), "HALF", (128, 1, 2))]
    weights = sketch.add(BlockScaleDequantize(block_size=(128, 1), compute_data_type="HALF"), stored, virtual("HALF"))
    sketch.add(MoeGroupedMatmul(), [tensor((1, 128, 256), "HALF"), weights, tensor((2, 1, 1), "INT32")], real("HALF"))

    with pytest.raises(RunError) as refusal:
        compiled(sketch.graph())

    (finding,) = refusal.value.findings
    assert "--no-split" in finding.help
    assert kinds(compiled(sketch.graph(), may_split=False)) == "c"


def test_a_pool_whose_index_is_an_output_is_not_sent_to_the_reference():
    with pytest.raises(RunError, match="cannot give an Index") as refusal:
        compiled(graph_from("special/resample", [cases.tensor("Y Index", is_virtual=False)]))

    assert "The reference cannot run this node either" in refusal.value.findings[0].help
