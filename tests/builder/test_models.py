"""The packed Llama block and paged decoding of examples/, against PyTorch on the CPU and through the compiler."""

import ml_dtypes
import numpy as np
import pytest

import graphjson
from examples import packed_llama_block as block
from examples import paged_decoding as decoding
from tests.support import cli

BATCHES = [5, 128, 17, 40], [64, 64, 64, 64], [100, 1, 0, 0]
BACKENDS = [pytest.param("reference", marks=pytest.mark.torch), pytest.param("cudnn", marks=pytest.mark.gpu)]


def in_pytorch(graph, arrays):
    """The values that the graph sees, in float64."""
    torch = pytest.importorskip("torch")
    stored = {"BFLOAT16": ml_dtypes.bfloat16, "FLOAT": np.float32, "INT32": np.int32}
    rounded = {name: array.astype(stored[graph[name].data_type]) for name, array in arrays.items()}
    return {name: torch.from_numpy(a.astype(int if a.dtype.kind == "i" else float)) for name, a in rounded.items()}


def worst_row(got, expected):
    return (np.linalg.norm(got.astype(float) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_plan_of_one_document_serves_three_batches(backend):
    graph = graphjson.loads(graphjson.dumps(block.build()))
    with graphjson.compile(graph, backend=backend) as plan:
        for lengths in BATCHES:
            arrays = block.random_weights(graph) | block.random_batch(graph, lengths)
            arrays["x"][sum(lengths) :] = np.nan
            tensors = in_pytorch(graph, arrays)
            from benchmarks.eager import llama_block

            # About ten roundings to BFLOAT16, of 2**-9 each, lie between x and y.
            assert worst_row(plan(arrays)["y"][: sum(lengths)], llama_block(tensors, lengths).numpy()) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS)
def test_paged_decoding(backend):
    graph, lengths = decoding.build(), [1, 37, 64]
    arrays = decoding.random_step(graph, lengths)
    x = in_pytorch(graph, arrays)
    from benchmarks.eager import functional, rotate

    got = graphjson.run(graph, arrays, backend=backend)["o"]

    queries = rotate(x["q"][:, :, 0], x["positions"], x["frequencies"])
    for sequence, length in enumerate(lengths):
        k, v = (
            x[pool][x["page_table"][sequence]].transpose(0, 1).flatten(1, 2)[:, :length] for pool in ("keys", "values")
        )
        expected = functional.scaled_dot_product_attention(queries[sequence, :, None], k, v, enable_gqa=True)
        assert worst_row(got[sequence], expected.numpy()) < 1e-2


@pytest.mark.cudnn
@pytest.mark.parametrize("target", ["h100", "b200"])
@pytest.mark.parametrize("model", [block, decoding], ids=["block", "decoding"])
def test_the_models_compile_with_no_copy_or_conversion(model, target, tmp_path):
    graphjson.dump(model.build(), tmp_path / "model.json")

    status, steps, _ = cli("compile", tmp_path / "model.json", "--target", target, "-o", tmp_path / "model.plan")

    assert status == 0 and "SDPA" in steps
    assert [
        word for word in ("RESHAPE", "TRANSPOSE", "SLICE", "copies", "converts") if word in steps.split("\n", 2)[2]
    ] == []


@pytest.mark.gpu
@pytest.mark.parametrize("model", [block, decoding], ids=["block", "decoding"])
def test_random_inputs_fit_and_the_check_passes(model, tmp_path):
    graphjson.dump(model.build(), tmp_path / "model.json")

    outcome = cli("run", tmp_path / "model.json", "--backend", "cudnn", "--check")

    assert outcome.status == 0, outcome


def test_the_block_shrinks_and_still_runs(tmp_path):
    graph = block.build()
    graph.shrink(batch=2, length=8)
    graphjson.dump(graph, tmp_path / "small.json")

    assert (graph["x"].dim, graph["cu_seqlens"].dim, graph["positions"].dim) == ((16, 256), (3,), (16,))
    assert cli("run", tmp_path / "small.json", "--backend", "reference").status == 0


def test_the_picture_of_the_block_fits_a_page(tmp_path):
    graphjson.dump(block.build(), tmp_path / "block.json")

    svg = cli("show", tmp_path / "block.json", "--format", "svg").out

    assert int(svg.split('width="')[1].split('"')[0]) < 1200
    assert all(tensor.name in svg for tensor in block.build().inputs)


@pytest.mark.cudnn
def test_a_conversion_is_listed_with_its_node_operand_and_cause(tmp_path):
    from tests.builder.test_conveniences import two_layers

    graphjson.dump(two_layers(), tmp_path / "layers.json")

    steps = cli("compile", tmp_path / "layers.json", "--target", "h100", "-o", tmp_path / "layers.plan").out

    assert "node 4 MATMUL (converts B from BFLOAT16 to FLOAT to match A, because cuDNN needs operands of one" in steps
