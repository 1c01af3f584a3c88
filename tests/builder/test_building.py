import inspect
import re
from typing import get_type_hints

import numpy as np
import pytest

import graphjson
from graphjson import Graph, Tensor
from graphjson._builder.conventions import parameter
from graphjson._ops import KINDS
from graphjson._ops.pointwise import ARITY
from tests.builder.support import evaluate, load, refused, reloaded, tags
from tools import generate_builder


@pytest.fixture
def g():
    return Graph()


def test_generated_methods_are_current():
    written = generate_builder.PATH.read_text(encoding="utf-8")
    assert written == generate_builder.source(), f"run {generate_builder.COMMAND}"


@pytest.mark.parametrize("tag", [t for t in KINDS if t not in ("POINTWISE", "SLICE") and not KINDS[t].has_score_mod])
def test_each_port_is_described_by_its_method_or_by_the_one_that_this_names(tag):
    kind = KINDS[tag]
    text = " ".join(getattr(Graph, generate_builder.method_name(kind)).__doc__.split())
    if model := re.search(r"as for `(\w+)`", text):
        text += " ".join(getattr(Graph, model[1]).__doc__.split())
    for port in kind.inputs:
        assert re.search(rf" {parameter(port)}: (.*)", text)[1].startswith(port.doc)


def test_every_kind_and_mode_has_a_method_with_a_real_signature():
    plain = {tag: kind for tag, kind in KINDS.items() if not kind.has_score_mod}
    kinds = [generate_builder.method_name(kind) for tag, kind in plain.items() if tag != "POINTWISE"]
    for name in kinds + [generate_builder.mode_name(mode) for mode in ARITY]:
        method = getattr(Graph, name)
        _, *parameters = inspect.signature(method).parameters.values()
        assert all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)
        assert get_type_hints(method).keys() == {"return", *(p.name for p in parameters)}


@pytest.mark.parametrize("mode", ARITY)
def test_each_pointwise_method_adds_its_mode(g, mode):
    operands = [g.tensor([2, 3]) for _ in range(ARITY[mode])]

    g.output(getattr(g, generate_builder.mode_name(mode))(*operands, *[1] * (mode == "GEN_INDEX")))

    (node,) = reloaded(g).nodes
    assert node.op.mode == mode
    assert list(g.nodes[0].inputs.values()) == operands


def test_matmul_fp8_takes_numbers_for_its_factors():
    g = Graph(io_data_type="FP8_E4M3")

    c, amax = g.matmul_fp8(g.tensor([1, 4, 8]), g.tensor([1, 8, 2]), descale_a=0.5, descale_b=2, scale_c=1)

    assert [(g.output(t).data_type, t.dim) for t in (c, amax)] == [("FP8_E4M3", (1, 4, 2)), ("FLOAT", (1, 1, 1))]
    assert [reloaded(g).nodes[0][port].scalar.value for port in ("Descale_A", "Descale_B")] == [0.5, 2.0]


def test_operators_compute_what_numpys_do(g):
    def formula(x, y):
        return abs(-(2 - x) * 3 + 1.5 / y - y**2 + 2**x) @ (np.float32(0.5) * y + x / 4)

    g.output(formula(g.tensor([1, 3, 3], "x"), g.tensor([1, 3, 3], "y")), "out")
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 1, 3, 3)).astype(np.float32)

    np.testing.assert_allclose(evaluate(reloaded(g), x=x, y=y)["out"], formula(x, y), rtol=1e-5)


def test_tensors_keep_identity_and_are_not_iterable(g):
    x, y = g.tensor([2]), g.tensor([2])

    assert x and x != y and len({x, y, x}) == 2
    for misuse in (lambda: list(x), lambda: 1 in x, lambda: x > 0, lambda: list(g), lambda: Tensor((2,)) + 1):
        with pytest.raises(TypeError):
            misuse()
    assert g.nodes == []


@pytest.mark.parametrize(
    ("layout", "dim", "stride"),
    [
        (None, [2, 3, 5], (15, 5, 1)),
        ("COLUMN_MAJOR", [2, 3, 5], (15, 1, 3)),
        ("BSHD", [2, 3, 5, 7], (105, 7, 21, 1)),
        ("SBHD", [2, 3, 5, 7], (21, 7, 42, 1)),
        ("NHWC", [2, 3, 5, 7], (105, 1, 21, 3)),
        ("NWC", [2, 3, 5], (15, 1, 3)),
        ([1, 0], np.array([2, 3]), (1, 2)),
    ],
)
def test_layouts(g, layout, dim, stride):
    assert g.tensor(dim, layout=layout).stride == stride


@pytest.mark.parametrize(
    ("value", "compute", "data_type", "stored"),
    [
        (0.1, "FLOAT", "FLOAT", float(np.float32(0.1))),
        (0.1, "DOUBLE", "DOUBLE", 0.1),
        (-np.inf, "DOUBLE", "FLOAT", -np.inf),
        (2**24 + 1, "FLOAT", "INT32", 2**24 + 1),
        (np.int64(2**53 + 1), "FLOAT", "INT64", 2**53 + 1),
    ],
)
def test_python_numbers_become_scalars_of_the_nodes_rank(value, compute, data_type, stored):
    g = Graph(compute_data_type=compute)
    g.output(g.tensor([2, 3, 4]) * value)

    scalar = reloaded(g).nodes[0]["IN_1"]

    assert (scalar.data_type, scalar.scalar.value, scalar.dim) == (data_type, stored, (1, 1, 1))


def test_arithmetic_on_indices_stays_exact(g):
    x = g.tensor([2], "x", data_type="INT32")
    g.output(x * 3 + (2**24 + 1), "out")
    g.output(g.binary_select(1.0, 0.0, g.cmp_eq(x, 2**24 + 1)), "is_equal")

    results = evaluate(g, x=np.array([2**24, 2**24 + 1], np.int32))

    assert results["out"].tolist() == [2**26 + 1, 2**26 + 4]
    assert results["is_equal"].tolist() == [0, 1]


def test_one_scalar_serves_nodes_of_different_ranks(g):
    half = g.tensor_scalar(0.5)

    results = [g.output(g.tensor(dim) * half) for dim in ([4], [2, 3, 4], [5])]

    assert [result.dim for result in results] == [(4,), (2, 3, 4), (5,)]
    assert graphjson.validate(g) == []


def test_a_mistake_raises_the_validators_diagnostic(g):
    a, b = g.tensor([1, 4, 8], "x"), g.tensor([1, 7, 2], "w")

    with refused(g, "GJ301", 'MATMUL "fc": cannot contract the 8 columns of A "x" with the 7 rows of B "w"'):
        g.matmul(a, b, name="fc")

    assert (a @ g.tensor([1, 8, 2])).dim == (1, 4, 2)


@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("GJ202", lambda g, x: g.tensor([2, 0])),
        ("GJ106", lambda g, x: g.tensor([])),
        ("GJ106", lambda g, x: g.tensor([2.5])),
        ("GJ106", lambda g, x: g.tensor([1], stride=[2**70])),
        ("GJ106", lambda g, x: g.tensor([2], "\ud800")),
        ("GJ106", lambda g, x: g.tensor([2], stride=[1], layout="ROW_MAJOR")),
        ("GJ201", lambda g, x: g.tensor([2, 2], layout="NHWC")),
        ("GJ201", lambda g, x: g.tensor([2, 2], stride=[1])),
        ("GJ201", lambda g, x: g.tensor([2, 2], stride=[])),
        ("GJ109", lambda g, x: g.tensor([2], layout="nhwc")),
        ("GJ109", lambda g, x: g.tensor([2], data_type="float16")),
        ("GJ109", lambda g, x: g.relu(x, data_type="float16")),
        ("GJ109", lambda g, x: g.relu(x, compute_data_type="float16")),
        ("GJ109", lambda g, x: g.reduction(x, "SUM")),
        ("GJ211", lambda g, x: g.tensor([2], is_pass_by_value=True)),
        ("GJ113", lambda g, x: x + Graph().tensor([2, 4])),
        ("GJ113", lambda g, x: g.output(g.clone()[1][x])),
        ("GJ106", lambda g, x: x + "1"),
        ("GJ106", lambda g, x: x + np.ones(4)),
        ("GJ106", lambda g, x: x @ 2),
        ("GJ106", lambda g, x: x * 1e300),
        ("GJ106", lambda g, x: x * 2**70),
        ("GJ106", lambda g, x: g.relu(None)),
        ("GJ106", lambda g, x: g.relu(x, upper_clip="6")),
        ("GJ106", lambda g, x: g.matmul(x, x, padding_value=np.inf)),
        ("GJ106", lambda g, x: g.concatenate(x, 0)),
        ("GJ111", lambda g, x: g.concatenate([], 0)),
        ("GJ304", lambda g, x: g.reduction(x, "ADD", axes=2)),
        ("GJ304", lambda g, x: g.transpose(x, [0, 0])),
        ("GJ302", lambda g, x: g.reshape(x, [3, 3])),
        ("GJ202", lambda g, x: g.reshape(x, [0])),
        ("GJ106", lambda g, x: g.reduction(x, "ADD", dim=[])),
        ("GJ303", lambda g, x: g.sdpa(x, x, x)),
        ("GJ303", lambda g, x: g.conv_fprop(x, x)),
        ("GJ301", lambda g, x: g.layernorm(x, g["scalar"], epsilon=x)),
        ("GJ205", lambda g, x: g.output(g["y::OUT_0"], stride=[1, 1])),
    ],
)
def test_a_failed_call_changes_nothing(g, code, mistake):
    x = g.tensor([2, 4])
    g.tensor_scalar(1.0, "scalar")
    y = g.relu(x, name="y")

    with refused(g, code):
        mistake(g, x)

    assert g.output(y + x).dim == (2, 4)
    assert tags(reloaded(g)) == ["POINTWISE"] * 2


def test_a_failed_call_leaves_a_loaded_graph_uninferred():
    g = load("built/sdpa_backward")

    with refused(g, "GJ301"):
        g.rope(g["q"], g["k"])


def test_new_results_take_the_io_type_and_read_ones_keep_theirs():
    g = Graph(io_data_type="HALF")
    read = g.exp(g.tensor([4]))
    last, typed = g.log(read), g.sin(read, data_type="FLOAT")

    assert [g.output(t).data_type for t in (last, typed, read)] == ["HALF", "FLOAT", "FLOAT"]
    assert tags(g) == ["POINTWISE"] * 3


def already_read(g, x):
    g.relu(y := -x)
    return y


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda g, x: x, {}),
        (lambda g, x: x[:, 1:], {"data_type": "HALF"}),
        (lambda g, x: g.reshape(x, [3, 2], reshape_mode="VIEW_ONLY"), {"layout": "COLUMN_MAJOR"}),
        (already_read, {"data_type": "HALF"}),
    ],
)
def test_output_copies_what_cannot_be_stored_as_asked(g, make, options):
    source = make(g, g.tensor([2, 3], "x"))
    before = source.data_type, source.stride, source.is_virtual

    result = g.output(source, "out", **options)

    assert result is not source and (source.data_type, source.stride, source.is_virtual) == before
    assert g.nodes[-1].op.mode == "IDENTITY"
    assert reloaded(g)["out"].data_type == options.get("data_type", "FLOAT")


def test_an_output_never_inherits_a_broadcasts_strides(g):
    assert g.output(-g.tensor([4, 8], stride=[0, 1])).stride == (8, 1)


def test_a_tensor_passed_for_an_output_must_be_unused(g):
    q = g.tensor([1, 1, 8, 8])

    with refused(g, "GJ115"):
        g.sdpa(q, q, q, rng_dump=q)


def test_nodes_that_the_caller_removes_are_noticed(g):
    y = -g.tensor([2])
    g.nodes.pop()

    with refused(g, "GJ116"):
        g.relu(y)
