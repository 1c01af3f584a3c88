import json

import numpy as np
import pytest

import graphjson
from graphjson import Graph
from tests.builder.rebuilt import CASES
from tests.builder.support import differ, evaluate, load, ragged, refused, reloaded, tags
from tests.support import document, fixture_id, fixtures


def test_lookup_by_name_or_uid():
    g = load("sdpa")
    q = g.nodes[0]["Q"]

    assert g["q"] is g[q.uid] is q
    assert ["q" in g, q.uid in g, q in g, "" in g, 99 in g, load("sdpa")["q"] in g] == [True] * 3 + [False] * 3
    with pytest.raises(KeyError, match='no tensor is named "Q"; did you mean "q"'):
        g["Q"]
    with pytest.raises(KeyError, match='2 tensors are named "t"; use a uid'):
        load("names_duplicate_and_missing")["t"]


def test_a_new_tensor_is_found_by_the_uid_that_its_document_gives_it():
    g = CASES["matmul_bias_gelu"]()

    assert all(g[tensor.uid].dim == tensor.dim for tensor in reloaded(g).tensors)


def test_infer_fills_in_the_same_tensors_and_undoes_a_build():
    g = load("built/sdpa_backward_ragged")
    k, fingerprint = g["k"], g.fingerprint()

    g.infer()

    assert (k.data_type, k.stride) == ("HALF", load("sdpa_backward_ragged")["k"].stride)
    assert "Attn_scale" not in g.nodes[0] and [found.code for found in graphjson.validate(g)] == ["GJ507"]
    assert g.fingerprint() == fingerprint == CASES["sdpa_backward_ragged"]().fingerprint() != load("sdpa").fingerprint()


def test_an_invalid_graph_says_why_it_cannot_be_edited():
    g = load("mistakes/matmul-k-mismatch")

    with refused(g, "GJ301"):
        g.relu(g.tensors[0])


def test_inspecting_every_virtual_tensor_changes_no_result():
    g = load("matmul_swiglu")
    data = {t.name: np.random.default_rng(t.uid).standard_normal(t.dim) / 4 for t in g.inputs}
    before = evaluate(g, **data)["out"]

    marked = [g.output(tensor, f"seen {tensor.uid}") for tensor in g.tensors if tensor.is_virtual]

    after = evaluate(reloaded(g), **data)
    assert len(marked) == 3 and after.keys() == {"out", *(tensor.name for tensor in marked)}
    assert np.array_equal(after["out"], before)


def test_a_result_that_must_stay_virtual_is_inspected_through_a_copy():
    g = load("block_scale_matmul")
    dequantized = g.nodes[0]["Y"]

    assert g.output(dequantized).dim == dequantized.dim and dequantized.is_virtual
    assert len(reloaded(g).outputs) == 2


def attention(batch, queries, keys, heads=4, paged=False):
    g = Graph(io_data_type="HALF")
    lengths = {f"seq_len_{side}": g.tensor([batch, 1, 1, 1], data_type="INT32") for side in ("q", "kv")}
    q = ragged(g, "q", [batch, heads, queries, 16], ragged_offset_multiplier=heads * 16)
    if paged:
        pages = -(-keys // 16)
        table = g.tensor([batch, 1, pages, 1], "table", data_type="INT32")
        k, v = (g.tensor([batch * pages, 2, 16, 16], name, layout="BSHD") for name in "kv")
        options = {"page_table_k": table, "page_table_v": table, "max_seq_len_kv": keys}
    else:
        k, v = (ragged(g, name, [batch, 2, keys, 16]) for name in "kv")
        options = {"bias": g.tensor([1, heads, queries, keys]), "max_total_seq_len_kv": batch * keys}
    for result in g.sdpa(q, k, v, generate_stats=True, max_total_seq_len_q=batch * queries, **lengths, **options):
        g.output(result)
    return g


def network(batch, side):
    """A strided convolution, a residual input, pooling and a sum; and the convolution's gradients."""
    g, half = Graph(), (side + 1) // 2
    x, w = g.tensor([batch, 8, side, side], "x", layout="NHWC"), g.tensor([8, 8, 3, 3], "w", layout="NHWC")
    skip, dy = (g.tensor([batch, 8, half, half], name, layout="NHWC") for name in ("skip", "dy"))
    y = g.conv_fprop(x, w, padding=1, stride=2) + g.tensor([1, 8, 1, 1]) + skip
    pooled, _ = g.resample(g.conv_fprop(y, w, padding=1), "MAXPOOL", 2, stride=2)
    g.output(g.reduction(pooled, "ADD", axes=[2, 3]))
    g.output(g.conv_dgrad(dy, w, x.dim, padding=1, stride=2), "dx")
    g.output(g.conv_wgrad(x, dy, w.dim, padding=1, stride=2))
    return g


def transformer(batch, length):
    """Two layers, whose projections work on [tokens, features] and whose Q, K and V are slices of one product."""
    g = Graph()
    x = g.tensor([batch, length, 32], "x")
    for _ in range(2):
        normal, _ = g.rmsnorm(x, g.tensor([1, 1, 32]), epsilon=1e-5)
        packed = g.reshape(normal, [1, batch * length, 32]) @ g.tensor([1, 32, 96])
        qkv = g.transpose(g.reshape(packed, [batch, length, 3, 4, 8]), [2, 0, 3, 1, 4])
        o, _ = g.sdpa(g.rope(qkv[0], g.tensor([length, 1, 1, 8])), qkv[1], qkv[2], use_causal_mask=True)
        x = x + g.reshape(g.transpose(o, [0, 2, 1, 3]), x.dim)
    g.output(x)
    return g


@pytest.mark.parametrize(
    ("large", "small"),
    [
        (lambda: attention(32, 4096, 8192), lambda: attention(2, 40, 40)),
        (lambda: attention(32, 1, 8192, paged=True), lambda: attention(2, 1, 40, paged=True)),
        (lambda: attention(1, 24, 8192), lambda: attention(1, 24, 40)),
        (lambda: network(64, 224), lambda: network(2, 40)),
        (lambda: transformer(16, 2048), lambda: transformer(2, 40)),
    ],
    ids=["ragged", "paged decoding", "already small", "convolutions", "transformer"],
)
def test_a_shrunk_graph_is_the_one_built_small(large, small):
    g = reloaded(large())

    g.shrink(batch=2, length=40)

    assert differ(g, small()) == []


@pytest.mark.parametrize(
    ("before", "dims", "after"),
    [
        (
            lambda: attention(1, 8, 8),
            {"q": [5, 8, 24, None], "k": [None, None, 16, None]},
            lambda: attention(5, 24, 16, 8),
        ),
        (lambda: attention(4, 1, 64, paged=True), {"table": [3, 1, 2, 1]}, lambda: attention(3, 1, 32, paged=True)),
        (lambda: network(4, 16), {"dy": [3, None, 4, 4]}, lambda: network(3, 8)),
        (lambda: transformer(4, 16), {"x": [4, 8, None]}, lambda: transformer(4, 8)),
    ],
    ids=["growing", "by the page table", "by a gradient", "through reshapes"],
)
def test_a_resized_graph_is_the_one_built_so(before, dims, after):
    g = before()

    g.resize(dims)

    assert differ(g, after()) == []


@pytest.mark.parametrize("path", [p for p in fixtures("graphs", "built") if "sdpa" in p.stem], ids=fixture_id)
def test_every_recorded_attention_graph_shrinks(path):
    g = graphjson.load(path)

    g.shrink(batch=2, length=8)

    node = reloaded(g).nodes[-1]
    batch, _, queries, keys, *_ = node.op.sizes(node)
    assert (batch <= 2, queries <= 8, keys) == (True, True, 8)


def test_strides_keep_their_order_their_inner_gaps_and_their_broadcasts():
    g = Graph()
    interleaved, broadcast = (
        g.tensor([4, 2, 10, 8], stride=[480, 8, 48, 1]),
        g.tensor([4, 2, 10, 8], stride=[0, 1, 16, 2]),
    )
    g.output(interleaved + broadcast)

    g.resize({interleaved: [3, None, 5, None]})

    assert (interleaved.stride, broadcast.stride) == ((240, 8, 48, 1), (0, 1, 16, 2))


def test_block_scales_follow_their_data_and_stay_padded():
    g = load("block_scale_matmul")

    g.resize({"A": [1, 200, 288]})

    assert [g[name].dim for name in ("sA", "B", "sB", "C")] == [
        (1, 256, 12),
        (1, 288, 128),
        (1, 12, 128),
        (1, 200, 128),
    ]


def folded_batch():
    g = Graph()
    g.output(g.reshape(g.tensor([24, 8], "x"), [4, 6, 8]))
    return g


@pytest.mark.parametrize(
    ("make", "edit", "code", "reason"),
    [
        ("sdpa", lambda g: g.resize({"q": [3, 2, 32, 32], "k": [4, 2, 32, 32]}), "GJ301", "cannot be both 3 and 4"),
        ("sdpa", lambda g: g.resize({"q": [2, 2]}), "GJ106", "4 extents"),
        ("sdpa", lambda g: g.shrink(batch=0), "GJ106", "positive"),
        ("matmul_half", lambda g: g.shrink(batch=1), "GJ301", "only attention"),
        ("conv_fprop_strided_dilated", lambda g: g.resize({"w": [None, None, 30, 30]}), "GJ301", "filter is larger"),
        ("slice_matmul", lambda g: g.resize({"x": [3, 16, 64]}), "GJ304", "outside axis 1"),
        ("matmul_column_sum", lambda g: g.resize({"A": [2, 32, 64]}), "GJ302", "whether it is reduced"),
        (folded_batch, lambda g: g.resize({"x": [12, 8]}), "GJ302", "which axes should make up"),
        ("built/sdpa_backward", lambda g: g.retype("HALF", "stats"), "GJ305", "must be FLOAT"),
        ("scalar_runtime_param", lambda g: g.retype("HALF", g.nodes[0]["IN_1"]), "GJ208", "keeps its type"),
    ],
)
def test_an_edit_that_cannot_be_made_gives_the_reason(make, edit, code, reason):
    g = load(make) if isinstance(make, str) else make()

    with refused(g, code, reason):
        edit(g)


def test_tensors_of_an_unknown_node_are_not_resized():
    doc = document("conv_bias_relu") | {"cudnn_frontend_version": 19900}
    doc["nodes"][1]["tag"] = "NEW_KIND"
    g = graphjson.loads(json.dumps(doc))

    with refused(g, "GJ302", "does not know the node"):
        g.shrink(batch=1)


def test_retype_changes_the_data_and_leaves_the_rest():
    g = load("sdpa_backward_ragged")

    g.retype("BFLOAT16")

    types = {tensor.name: tensor.data_type for tensor in reloaded(g).tensors}
    assert [types[name] for name in ("q", "do", "dv", "stats", "q_offset")] == ["BFLOAT16"] * 3 + ["FLOAT", "INT32"]


def test_retyping_one_input_reaches_what_must_match_it():
    sliced, attended = load("slice_matmul"), load("sdpa")

    sliced.retype("FLOAT", "x")
    attended.retype("FLOAT", "q")

    assert [t.data_type for t in (sliced.nodes[0]["Y"], sliced["B"], sliced["C"])] == ["FLOAT", "HALF", "HALF"]
    assert {t.data_type for t in attended.tensors} == {"FLOAT"} and graphjson.validate(attended) == []


def test_a_subgraph_gives_the_values_that_it_gave_in_the_whole():
    g = load("feed_forward_block")
    before, (start, end) = graphjson.dumps(g), (g.nodes[0]["Y"], g.nodes[2]["OUT_0"])

    part = g.subgraph(inputs=[start], outputs=[end.uid])

    assert graphjson.dumps(g) == before and graphjson.validate(part) == []
    assert tags(part) == ["MATMUL", "POINTWISE"] and {t.uid for t in part.inputs} == {start.uid, g["up"].uid}
    data = {t.name: np.random.default_rng(t.uid).random(t.dim) for t in g.inputs}
    g.output(start)
    g.output(end)
    whole = evaluate(g, **data)
    assert np.array_equal(evaluate(part, up=data["up"], **{start.name: whole[start.name]})[end.name], whole[end.name])


def test_a_subgraph_keeps_offsets_and_the_nodes_that_compute_them():
    g = Graph()
    start = -ragged(g, offsets=g.tensor([4, 1, 1, 1], "starts", data_type="INT32") * 32)
    end = g.exp(start)
    g.output(g.log(end))

    part = g.subgraph(inputs=[start], outputs=[end])

    assert [node.op.mode for node in reloaded(part).nodes] == ["MUL", "EXP"]
    assert part.outputs[0].ragged_offset is part.nodes[0]["OUT_0"]


def test_a_cut_may_pass_between_the_outputs_of_one_node():
    g = Graph()
    total, squares = g.genstats(g.tensor([2, 4, 3], "x"), name="stats")

    part = g.subgraph(inputs="stats::SUM", outputs=[total + squares])

    assert {tensor.name for tensor in reloaded(part).inputs} == {"x", "stats::SUM"}


@pytest.mark.parametrize("cut", [{"inputs": ["down"], "outputs": ["1::C"]}, {"outputs": ["x"]}])
def test_a_cut_that_does_not_connect_is_refused(cut):
    g = load("feed_forward_block")

    with refused(g, "GJ118"):
        g.subgraph(**cut)
