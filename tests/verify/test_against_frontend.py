"""graphjson beside the real cudnn-frontend."""

import json
import sys
from random import Random

import pytest

import graphjson
from graphjson._backends.cudnn.frontend import libraries
from graphjson._verify import resolve
from tests.support import CURRENT, MANIFEST, fixture_id, found
from tools.recorder.case import Case
from tools.recorder.cases import CORPUS

pytestmark = pytest.mark.cudnn


def frontend():
    libraries.frontend()
    return sys.modules["cudnn"]


def frontend_reads(text):
    """What the frontend makes of a document, or None if it refuses it."""
    graph = frontend()._pybind_module.backend_graph(sm_version=90)
    try:
        graph.deserialize(text)
        graph.validate()
    except Exception:
        return None
    return json.loads(repr(graph))


def test_the_frontend_reads_our_dump_wherever_it_reads_the_original():
    read = {path: reading for path in CURRENT if (reading := frontend_reads(path.read_text()))}
    assert len(read) > 120
    for path, reading in read.items():
        assert frontend_reads(graphjson.dumps(graphjson.load(path))) == reading, fixture_id(path)


@pytest.mark.parametrize("name", MANIFEST)
def test_inference_fills_in_what_the_frontend_does(name):
    case = Case(name, frontend(), {"sm_version": 90})
    try:
        CORPUS[name](case)
        assert_inferred_alike(case.graph)
    except (RuntimeError, frontend().cudnnGraphNotSupportedError):
        if frontend().backend_version() >= 92400 or MANIFEST[name]["h100_cudnn_9_19"] == "runs":
            raise
        pytest.skip("this cuDNN is too old to describe the graph")


@pytest.mark.parametrize("kind", ["add", "binary_select", "layernorm", "concatenate", "slice", "matmul"])
def test_inference_follows_the_frontend_in_any_layout(kind):
    random, cudnn = Random(kind), frontend()
    for _ in range(40):
        case = Case(kind, cudnn, {"sm_version": 90})
        graph, dim = case.start("FLOAT"), [random.choice([1, 2, 4]) for _ in range(3)] + [4]

        def operand(dim, case=case):
            return case.tensor("", dim, random.sample(range(4), 4))

        part = [random.choice([1, extent]) for extent in dim[:3]] + [4]
        if kind == "layernorm":
            scale, bias, epsilon = operand(part), operand(part), case.host_scalar("epsilon", 1e-5)
            graph.layernorm(cudnn.norm_forward_phase.TRAINING, operand(dim), scale, bias, epsilon)
        elif kind == "concatenate":
            graph.concatenate([operand(dim), operand(dim)], axis=random.randrange(4))
        elif kind == "slice":
            graph.slice(operand(dim), [slice(0, extent, random.randint(1, 3)) for extent in part])
        elif kind == "matmul":
            graph.matmul(operand(dim), operand([*part[:2], 4, 8]))
        else:
            shapes = random.sample([dim, part, dim], 3 if kind == "binary_select" else 2)
            getattr(graph, kind)(*map(operand, shapes))
        assert_inferred_alike(graph)


def grouped_maximum(is_product_stored):
    """A mixture of experts and each group's maximum, as logged and as validated. Both ports of that are written X."""
    cudnn = frontend()
    if cudnn.backend_version() < 92400:
        pytest.skip("this cuDNN is too old to describe the graph")
    case = Case("", cudnn, {"sm_version": 100})
    graph = case.start()
    first = case.tensor("first", [3, 1, 1], dtype="INT32")
    product = graph.moe_grouped_matmul(case.tensor("token", [1, 64, 32]), case.tensor("weight", [3, 32, 16]), first)
    product.set_name("product").set_output(is_product_stored)
    case.output(graph.reduction(product, cudnn.reduction_mode.AMAX, group_offset=first), "amax", "FLOAT", [3, 1, 1])
    logged = json.loads(repr(graph))
    graph.validate()
    return logged, json.loads(repr(graph))


def test_a_computed_tensor_that_lost_its_port_is_found_again():
    for doc in grouped_maximum(is_product_stored=False):
        assert found(doc) == [("GJ121", "/nodes/1/inputs/X")]
        reduction = resolve(graphjson.loads(json.dumps(doc))).nodes[1]
        assert (reduction["X"].name, reduction["Group_offset"].name) == ("product", "first")


def test_group_offsets_are_never_taken_for_the_data_to_reduce():
    for doc in grouped_maximum(is_product_stored=True):
        assert found(doc) == [("GJ111", "/nodes/1/inputs/X")]


def test_computed_tokens_that_lost_their_port_to_the_scores_are_found_again():
    case = Case("", frontend(), {"sm_version": 100})
    graph = case.start()
    tokens = graph.relu(case.tensor("x", [1, 64, 32])).set_name("tokens")
    first, index, ks = (case.tensor("", dim, dtype="INT32") for dim in ([3, 1, 1], [1, 64, 1], [1, 64, 1]))
    weight, scores = case.tensor("weight", [3, 32, 16]), case.tensor("scores", [1, 32, 2], dtype="FLOAT")
    mode = frontend().moe_grouped_matmul_mode.COMBINE
    case.output(graph.moe_grouped_matmul(tokens, weight, first, index, ks, mode, top_k=2, top_k_scores=scores), "out")
    mixture = resolve(graphjson.loads(repr(graph))).nodes[1]
    assert (mixture["Token"].name, mixture["TopKScores"].name) == ("tokens", "scores")


def test_a_built_mxfp8_backward_is_the_graph_that_it_came_from():
    if frontend().backend_version() < 92100:
        pytest.skip("this cuDNN is too old to build the graph")
    case = Case("", frontend(), {})
    CORPUS["sdpa_mxfp8_backward"](case)
    case.graph.validate()
    before = graphjson.loads(repr(case.graph))
    case.graph.build_operation_graph()
    assert graphjson.loads(repr(case.graph)).fingerprint() == before.fingerprint()


def assert_inferred_alike(graph):
    logged = repr(graph)
    graph.validate()
    validated = json.loads(repr(graph))

    ours = {t.uid: (list(t.dim), list(t.stride), t.data_type) for t in resolve(graphjson.loads(logged)).tensors}

    # The frontend leaves attention's types to the context until it builds.
    io_type = validated["context"]["io_data_type"]
    assert ours == {t["uid"]: (t["dim"], t["stride"], t["data_type"] or io_type) for t in validated["tensors"]}


def test_the_look_alike_that_pygraph_prints_is_named():
    cudnn = frontend()
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT)
    graph.relu(graph.tensor(dim=[2, 4, 8], stride=[32, 8, 1], name="x")).set_output(True)
    (finding,) = graphjson.validate(json.loads(repr(graph)))
    assert (finding.code, "repr(cudnn.pygraph)" in finding.message, "key()" in finding.help) == ("GJ104", True, True)
