import json

import pytest

import graphjson
from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
from graphjson._ir.scalars import Float32
from graphjson._ops.attention import Sdpa
from graphjson._ops.matmul import Matmul
from graphjson._ops.reduction import Reduction
from graphjson._verify import resolve
from graphjson._verify.known_bugs import Stack
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor, virtual
from tests.backends.cudnn.graphs import attention_with_loose_operands, half, layer_norm, layers, product, with_epilogue
from tests.backends.cudnn.support import RUNS_WHOLE, WRONG_WHOLE
from tests.support import document, fixtures, found, path_of, resolved

WRONG = {f"{kind}_r3_{mask}" for kind in ("mul", "mulzero") for mask in ("001", "010", "100")} | {"copy_step_two"}
RIGHT = {
    *(f"{kind}_r3_{mask}" for kind in ("mul", "mulzero") for mask in ("000", "011", "101", "110")),
    *(f"{kind}_nhwc_{mask}" for kind in ("mul", "sum") for mask in ("0000", "0100", "1011")),
    *(f"copy_{name}" for name in ("rows_gapped_in", "rows_gapped_out", "outer_transposed", "odd")),
}
SWEEP = [path.stem for path in fixtures("sweep")]


def lone(mode, *operands, **attributes):
    sketch = Sketch()
    sketch.apply(mode, *operands, into=real(operands[0].data_type), **attributes)
    return sketch.graph()


def test_validate_warns_of_exactly_the_cases_of_the_sweep_that_went_wrong():
    warned = {name for name in SWEEP if any(code == "GJ705" for code, _ in found(path_of(f"sweep/{name}")))}
    assert warned == WRONG


def test_only_the_cases_of_the_sweep_that_were_right_are_allowlisted():
    assert {name for name in SWEEP if why_not_allowlisted(resolved(f"sweep/{name}")) is None} == RIGHT


def test_of_the_graphs_that_ran_only_the_wrong_ones_are_kept_out():
    """The recording of nested offsets is right only because its outer offsets are the identity."""
    assert [name for name in RUNS_WHOLE if why_not_allowlisted(resolved(name), Stack((9, 19, 0), 90))] == WRONG_WHOLE


def test_the_warning_points_at_the_operand_and_names_the_versions():
    (warning,) = graphjson.validate(path_of("pointwise_broadcast"))
    assert (warning.code, warning.severity, warning.pointer) == ("GJ705", "warning", "/nodes/0/inputs/IN_1")
    assert "9.19 and 9.27" in warning.message


def test_a_relu_with_a_slope_and_an_upper_clip_is_a_known_bug_even_after_a_matmul():
    doc = document("matmul_bias_gelu")
    doc["nodes"][2] |= {"mode": "RELU_FWD", "relu_lower_clip_slope": "3DCCCCCD", "relu_upper_clip": "40C00000"}
    assert found(doc) == [("GJ705", "/nodes/2/relu_upper_clip")]
    assert "upper clip" in why_not_allowlisted(resolve(graphjson.loads(json.dumps(doc))))


def scaled_before_matmul():
    sketch = Sketch()
    scaled = sketch.apply("MUL", half(2, 8, 8), half(1, 1, 8), into=virtual("HALF"))
    sketch.add(Matmul(), [scaled, half(2, 8, 8)], real("HALF"))
    return sketch.graph()


def reduction_then_negation():
    sketch = Sketch()
    product = sketch.add(Matmul(), [half(1, 8, 8), half(1, 8, 8)])
    total = sketch.add(Reduction(mode="ADD"), [product], virtual("FLOAT", (1, 8, 1)))
    sketch.apply("ADD", product, total, into=real())
    return sketch.graph()


def two_negations():
    sketch = Sketch()
    for _ in range(2):
        sketch.apply("NEG", tensor((2, 4, 16)), into=real())
    return sketch.graph()


def changed(name, port, **changes):
    graph = resolved(name)
    for key, value in changes.items():
        setattr(graph.nodes[0][port], key, value)
    return graph


NEIGHBOURS = {
    "a node that reads a reduction": reduction_then_negation,
    "unconnected nodes": two_negations,
    "an operand that is not aligned": lambda: changed("conv_fprop", "X", alignment=4),
    "no axis of stride 1": lambda: changed("conv_fprop", "X", stride=(4096, 2, 512, 64)),
    "Descale_Q of type HALF": lambda: changed("sdpa_fp8", "Descale_Q", data_type="HALF"),
    "this GEN_INDEX": lambda: lone("GEN_INDEX", tensor((2, 4, 16)), axis=0),
    "does not follow the matmul": scaled_before_matmul,
    "lengths with gaps": attention_with_loose_operands,
    "a broadcast": lambda: lone("MUL", tensor((2, 1, 16)), tensor((1, 1, 16))),
    "a broadcast of [2, 1, 5]": lambda: lone("MUL", tensor((2, 4, 5)), tensor((2, 1, 5))),
    "a broadcast of [1, 8, 1]": lambda: with_epilogue(half(2, 8, 8), half(2, 8, 8), half(1, 8, 1)),
    "not aligned": lambda: lone("NEG", tensor((2, 4, 16), stride=(68, 17, 1))),
    "16 bytes": lambda: lone("NEG", tensor((2, 4, 16), alignment=4)),
    "nest differently": lambda: lone("ADD", half(2, 8, 4, 4), half(2, 8, 4, 4, order=(0, 2, 3, 1))),
    "type INT32": lambda: lone("NEG", tensor((2, 4, 16), "INT32")),
    "computing in HALF": lambda: lone("NEG", half(2, 4, 16), compute="HALF"),
    "with a parameter": lambda: lone("ELU_FWD", half(2, 4, 16), elu_alpha=Float32.of(2)),
    "slope and a clip": lambda: lone(
        "RELU_BWD", half(2, 4, 16), half(2, 4, 16), relu_lower_clip_slope=Float32.of(2), relu_upper_clip=Float32.of(6)
    ),
    "neither rows nor columns": lambda: product(tensor((1, 8, 8), "HALF", (128, 16, 2)), half(1, 8, 8)),
    "rank 4": lambda: product(half(2, 2, 8, 8), half(2, 2, 8, 8)),
    "packed in one order": lambda: layer_norm(half(2, 4, 8, order=(0, 2, 1)), half(1, 4, 8)),
    "several types": lambda: one_node(Sdpa(), [half(1, 1, 8, 8) for _ in "qkv"], real("BFLOAT16")),
    "several matmuls": lambda: layers(1),
}  # fmt: skip


@pytest.mark.parametrize("reason", NEIGHBOURS)
def test_untested_neighbours_are_kept_from_cudnn_without_a_warning(reason):
    graph = NEIGHBOURS[reason]()
    assert reason in why_not_allowlisted(graph)
    assert "GJ705" not in [code for code, _ in found(graph)]
