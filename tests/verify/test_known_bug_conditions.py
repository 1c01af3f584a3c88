"""Each entry of the table of known bugs and limits has a graph that meets its condition, and a like one that does not."""

import contextlib

import pytest

import graphjson
from graphjson._ir import Tensor
from graphjson._verify import resolve
from graphjson._verify.facts import AttentionFacts, Facts, GraphFacts
from graphjson._verify.known_bugs import TABLE
from graphjson.ops import ScoreStep
from tests.support import resolved
from tests.verify.attention_graphs import KEY_SIDE, PACKED, QUERY_SIDE, attention

BACKWARD, FP8, FP8_BACKWARD, MXFP8 = ({"kind": kind} for kind in ("backward", "fp8", "fp8 backward", "mxfp8"))
DECODE, GROUPED, PAGED, RAGGED = {"queries": 1}, {"kv_heads": 2}, {"paged": True}, {"ragged": PACKED}
BOTTOM_RIGHT = {"diagonal_alignment": "BOTTOM_RIGHT", "right_bound": 0}
TOP_LEFT, UNIFIED, COMPOSITE = (
    {"diagonal_alignment": "TOP_LEFT"},
    *({"implementation": x} for x in ("UNIFIED", "COMPOSITE")),
)
DROPOUT, NO_DROPOUT = {"dropout_probability": 0.25}, {"dropout_probability": None}
DENSE, PADDED, NO_EXTRA, UNCHANGED = {"ragged": ""}, {"padded": True}, {"extra": ""}, {"changes": {}}
DETERMINISTIC, NOT_DETERMINISTIC = ({"is_deterministic_algorithm": flag} for flag in (True, False))
WITH_DBIAS, WITH_SINK, SIXTEEN_BITS = {"extra": "Bias dBias"}, {"extra": "SINK_TOKEN"}, {"kind": "", "result": None}


def heads(key, value=None):
    return {"widths": (key, value or key)}


def changed(port, **fields):
    return {"changes": {port: fields}}


def offsets(**fields):
    return Tensor((3, 1, 1, 1), (1, 1, 1, 1), **{"data_type": "INT32"} | fields)


TOKEN_MAJOR_STATS = changed("Stats", stride=(512, 1, 4, 1))
SCORE_MOD = {"kind": "score_mod", "extra": "Capture_0", "score_mod": [ScoreStep("MUL", ("scores", "Capture_0"))]}
RAGGED_STATS = {"ragged": f"{PACKED} Stats"}

#: A condition, what meets it, and the one change that ends it.
# fmt: off
ATTENTION = {
    "a score_mod beside bounds, ALiBi or padding_mask": (SCORE_MOD | {"right_bound": 0}, {"right_bound": None}),
    "a score_mod reads a BOOLEAN tensor": (SCORE_MOD | changed("Capture_0", data_type="BOOLEAN"), UNCHANGED),
    "one query is ragged, K and V are paged, and the head size is 128": (DECODE | PAGED | heads(128) | {"ragged": "Q O"}, heads(64)),
    "one dense query reads over 256 paged keys, in groups of over 16 heads of size 65 to 128": (DECODE | PAGED | heads(72) | {"heads": 17, "kv_heads": 1, "keys": 272}, {"heads": 16}),
    "one dense query reads ragged keys, and K has fewer heads than Q": (DECODE | GROUPED | {"ragged": KEY_SIDE}, RAGGED),
    "16-bit attention has one query": (DECODE, {"queries": 2}),
    "there is one query, K has fewer heads than Q, and Stats is ragged": (DECODE | GROUPED | RAGGED_STATS | {"extra": "Stats"}, RAGGED),
    "one query has a causal mask and K has fewer heads than Q": (DECODE | GROUPED | BOTTOM_RIGHT, {"kv_heads": 4}),
    "FP8 attention has one query, no padding_mask, a head size of 64 or 128, and very negative scores": (FP8 | DECODE, PADDED),
    "FP8 attention has one dense query, paged keys, a head size of 128 and a BFLOAT16 O": (FP8 | DECODE | PAGED | heads(128) | {"result": "BFLOAT16"}, {"result": "HALF"}),
    "MXFP8 attention has one query and no sink": (MXFP8 | DECODE, WITH_SINK),
    "one query has dropout": (DECODE | DROPOUT, {"queries": 2}),
    "ragged offsets are ragged themselves": (RAGGED | changed("Q", ragged_offset=offsets(ragged_offset=Tensor((4, 1, 1, 1), (1, 1, 1, 1), "INT32"))), UNCHANGED),
    "the batch or the number of heads is above 65535": ({"batch": 65536}, {"batch": 65535}),
    "dense Stats is not packed as [b,h,s,1]": [({"extra": "Stats"} | TOKEN_MAJOR_STATS, UNCHANGED), (BACKWARD | TOKEN_MAJOR_STATS, UNCHANGED)],
    "16-bit attention has a FLOAT Bias": ({"extra": "Bias"} | changed("Bias", data_type="FLOAT"), UNCHANGED),
    "the head size of K is at most 128 and that of V is larger": (heads(128, 136), heads(136)),
    "FP8 attention has several queries": (FP8 | {"queries": 2}, DECODE),
    "a sequence has queries and no keys": (PADDED, {"padded": False}),
    "a ragged sequence has no queries": (RAGGED, {"ragged": KEY_SIDE}),
    "ragged attention has Max or Sum_exp": (RAGGED | {"extra": "Max"}, DENSE),
    "attention has a Block_mask": (UNIFIED | {"extra": "Block_mask"}, NO_EXTRA),
    "UNIFIED attention has dropout and Stats": (UNIFIED | DROPOUT | {"extra": "Stats"}, COMPOSITE),
    "attention is MXFP8": (MXFP8, FP8),
    "there are over 1024 keys, and a left_bound with no right_bound": ({"keys": 1025, "left_bound": 8}, {"keys": 1024}),
    "attention has dropout": (DROPOUT, {"dropout_probability": 0.0}),
    "the dropout probability is no multiple of 1/16": ({"dropout_probability": 0.1}, {"dropout_probability": 0.0625}),
    "FP8 attention has 16-bit results": (FP8 | {"result": "HALF"}, {"result": None}),
    "a BOTTOM_RIGHT window has more keys than queries": (BOTTOM_RIGHT | {"left_bound": 8, "keys": 256}, {"keys": 128}),
    "K and V are paged": (PAGED, {"paged": False}),
    "forward attention has one key": ({"keys": 1}, {"keys": 2}),
    "there is a dBias, and dense Stats is not packed as [b,h,s,1]": (BACKWARD | TOKEN_MAJOR_STATS | WITH_DBIAS, {"extra": "Bias"}),
    "Q is ragged and Stats is dense": (BACKWARD | RAGGED | {"extra": "SINK_TOKEN DSINK_TOKEN"}, RAGGED_STATS),
    "a ragged backward has a sink": (BACKWARD | RAGGED | WITH_SINK, DENSE),
    "a ragged backward has a key head size of 193 to 256 and a value head size of 65 to 128": (BACKWARD | RAGGED | heads(200, 72), heads(192, 128)),
    "backward has two different head sizes of 128 or more, other than 192 and 128": (BACKWARD | heads(256, 128), heads(192, 128)),
    "dO has other strides than O": (BACKWARD | changed("dO", stride=(32768, 64, 256, 1)), UNCHANGED),
    "a ragged dO has other strides than O": (BACKWARD | RAGGED | changed("dO", stride=(65536, 64, 512, 1)), UNCHANGED),
    "backward has one sequence, one head and one query": (BACKWARD | DECODE | {"batch": 1, "heads": 1}, {"heads": 2}),
    "backward has one query, no padding_mask and strongly negative scores": (BACKWARD | DECODE, PADDED),
    "backward has one query": (BACKWARD | DECODE, {"queries": 2}),
    "backward has one key": (BACKWARD | {"keys": 1}, {"keys": 2}),
    "ragged Stats is head-major and max_total_seq_len_q is set": (BACKWARD | RAGGED_STATS | {"max_total_seq_len_q": 256} | changed("Stats", stride=(1024, 256, 1, 1)), UNCHANGED),
    "backward has a Bias, a key length of 64 mod 128 and a row whose logsumexp is below -88.7": (BACKWARD | {"extra": "Bias", "keys": 192}, {"keys": 256}),
    "dBias has the shape [1,1,1,s]": (BACKWARD | WITH_DBIAS | {"changes": {port: {"dim": (1, 1, 1, 128)} for port in ("Bias", "dBias")}}, UNCHANGED),
    "backward has a key length that is not a multiple of 128, and no padding_mask": (BACKWARD | {"keys": 100}, PADDED),
    "backward has a Bias of more than 2^31 elements": (BACKWARD | {"extra": "Bias", "queries": 2**14, "keys": 2**15}, {"keys": 2**14}),
    "a ragged backward has gaps between its sequences": (BACKWARD | RAGGED, {"batch": 1}),
    "a deterministic ragged backward has 2^30 scores or more": (BACKWARD | RAGGED | DETERMINISTIC | {"queries": 2**14, "keys": 2**13}, {"batch": 1}),

    "a head size that is not a multiple of 8, or of 16 in FP8": [(heads(20), heads(24)), (FP8 | heads(64, 24), heads(64, 32))],
    "backward with a head size above 256": (BACKWARD | heads(264), heads(256)),
    "FP8 with a head size above 256": (FP8 | heads(272), heads(256)),
    "a sink with one query": (DECODE | WITH_SINK, {"queries": 2}),
    "backward attention with one query and one key": (BACKWARD | DECODE | {"keys": 1}, {"keys": 2}),
    "a Bias in forward FP8 attention": (FP8 | {"extra": "Bias"}, SIXTEEN_BITS),
    "paged MXFP8 attention": (MXFP8 | PAGED, FP8),
    "pages with no padding_mask": (PAGED | {"padded": False}, PADDED),
    "COMPOSITE FP8 pages with no padding_mask": (FP8 | PAGED | {"padded": False}, UNIFIED),
    "pages with a Bias that is broadcast along the keys": (PAGED | {"extra": "Bias", "max_seq_len_kv": 128} | changed("Bias", dim=(2, 4, 128, 1)), UNCHANGED),
    "a BOTTOM_RIGHT bound together with a Bias, ALiBi or dropout": [(BOTTOM_RIGHT | more, TOP_LEFT) for more in (DROPOUT, {"extra": "Bias"}, {"alibi_mask": True})],
    "a BOTTOM_RIGHT bound with more queries than keys": (BOTTOM_RIGHT | {"keys": 64}, PADDED),
    "a BOTTOM_RIGHT bound in FP8 backward with lengths that are not multiples of 64": (FP8_BACKWARD | BOTTOM_RIGHT | {"queries": 32}, {"queries": 64}),
    "a left_bound with more queries than keys and no padding_mask": ({"left_bound": 8, "keys": 64}, PADDED),

    "UNIFIED with dropout and Stats": (UNIFIED | DROPOUT | {"extra": "Stats"}, NO_EXTRA),
    "stats_use_log2": ({"extra": "Stats", "stats_use_log2": True}, {"stats_use_log2": False}),
    "backward with a dense Stats that is not packed as [b,h,s,1]": (BACKWARD | TOKEN_MAJOR_STATS, UNCHANGED),
    "FP8 with head size 256": (FP8 | heads(256), heads(128)),
    "UNIFIED with FP8": (FP8 | UNIFIED, COMPOSITE),
    "a ragged backward with head size 256": (BACKWARD | RAGGED | heads(256), DENSE),
    "a head size above 128, other than 192/128,": (heads(256), heads(192, 128)),
    "mixing SEQ_LEN and CU_SEQ_LEN": (UNIFIED | PADDED | {"extra": "CU_SEQ_LEN_Q"}, {"extra": "CU_SEQ_LEN_Q CU_SEQ_LEN_KV"}),
    "CU_SEQ_LEN": (UNIFIED | PADDED | {"extra": "CU_SEQ_LEN_Q CU_SEQ_LEN_KV"}, NO_EXTRA),
    "a ragged_offset_multiplier": (UNIFIED | RAGGED | changed("Q", ragged_offset=offsets(), ragged_offset_multiplier=256), UNCHANGED),
    "backward with head size 256": (BACKWARD | heads(256), heads(128)),
    "UNIFIED with dropout": (UNIFIED | DROPOUT, COMPOSITE),
    "UNIFIED with more than a padding mask": (UNIFIED | PADDED | {"right_bound": 0}, {"right_bound": None}),
    "FP8 with a sink or a left_bound": (FP8 | WITH_SINK, NO_EXTRA),
    "MXFP8": (MXFP8, FP8),
    "FP8 with head sizes 192 and 128": (FP8 | heads(192, 128), heads(128)),
    "a deterministic FP8 backward": (FP8_BACKWARD | DETERMINISTIC, NOT_DETERMINISTIC),
    "ragged data": (RAGGED, DENSE),
    "a deterministic backward": (BACKWARD | DETERMINISTIC, NOT_DETERMINISTIC),
    "a sink with ragged data": (RAGGED | WITH_SINK, DENSE),
    "UNIFIED with padding": (UNIFIED | PADDED, COMPOSITE),
    "Block_mask": (UNIFIED | {"extra": "Block_mask"}, NO_EXTRA),
    "UNIFIED": (UNIFIED, COMPOSITE),
    "a sink": (WITH_SINK, NO_EXTRA),
    "FP8 with 16-bit results": (FP8 | {"result": "BFLOAT16"}, {"result": None}),
    "backward with head sizes 192 and 128": (BACKWARD | heads(192, 128), heads(128)),
    "16-bit attention, which has known bugs in 9.10.0 and 9.10.1,": ({}, FP8),
    "a ragged page table": (PAGED | changed("Page_table_K", ragged_offset=offsets()), UNCHANGED),
    "a left_bound with dropout, with Bias or with no right_bound": ({"left_bound": 8}, {"right_bound": 0}),
    "FP8 attention, which has known bugs in 9.10.0,": (FP8, SIXTEEN_BITS),
    "a left_bound below 1": ({"left_bound": 0}, {"left_bound": 1}),
    "one query with a right_bound": (DECODE | BOTTOM_RIGHT, {"right_bound": None}),
    "paging with a head size above 128": (PAGED | heads(136), heads(128)),
    "a head size above 128": (heads(136), heads(128)),
    "a head size above 256": (heads(264), heads(256)),
    "one query with a head size above 128": (DECODE | heads(136), {"queries": 2}),
    "a BOTTOM_RIGHT window over as many queries as keys": (BOTTOM_RIGHT | {"left_bound": 8}, {"keys": 256}),
    "paging with ragged data": (PAGED | {"ragged": QUERY_SIDE}, DENSE),
    "FP8 with a BOTTOM_RIGHT bound": (FP8 | BOTTOM_RIGHT, TOP_LEFT),
    "FP8 with padding_mask": (FP8 | PADDED, {"padded": False}),
    "a BOTTOM_RIGHT bound with lengths that are not multiples of 64": (BOTTOM_RIGHT | {"keys": 130}, {"keys": 192}),
    "a BOTTOM_RIGHT window over more keys than queries": (BOTTOM_RIGHT | {"left_bound": 8, "keys": 256}, {"keys": 128}),
    "a ragged backward with fewer key heads than query heads": (BACKWARD | RAGGED | GROUPED, {"kv_heads": 4}),
    "paging": (PAGED, {"paged": False}),
    "backward with a head size above 128": (BACKWARD | heads(136), heads(128)),
    "dBias with padding_mask": (BACKWARD | WITH_DBIAS | PADDED, {"extra": "Bias"}),
    "dBias with lengths that are not multiples of 64": (BACKWARD | WITH_DBIAS | {"keys": 104}, {"keys": 64}),
    "ragged data over INT64 offsets": (RAGGED | changed("Q", ragged_offset=offsets(data_type="INT64")), UNCHANGED),
    "a BOTTOM_RIGHT bound": (BOTTOM_RIGHT, {"right_bound": None}),
    "a left_bound": ({"left_bound": 8}, {"left_bound": None}),
    "FP8 attention": (FP8, SIXTEEN_BITS),
    "dropout with an INT32 Seed or Offset": (DROPOUT | changed("Seed", data_type="INT32"), UNCHANGED),
    "FP8 with a BOTTOM_RIGHT bound or 16-bit results": (FP8 | BOTTOM_RIGHT, TOP_LEFT),
    "FP8 backward with ragged data or another head size than 128": (FP8_BACKWARD, heads(128)),
    "FP8 with a head size of 129 to 256, other than 192/128 and 256/256,": (FP8 | heads(192), heads(256)),
    "backward with a head size of 129 to 256": (BACKWARD | heads(256), heads(128)),
    "backward with a head size of 129 to 256, other than 192/128 and 256/256,": (BACKWARD | heads(256, 128), heads(256)),
    "a ragged backward with ragged Stats or the deterministic algorithm": [(BACKWARD | RAGGED_STATS, RAGGED), (BACKWARD | RAGGED | DETERMINISTIC, DENSE)],
    "a deterministic backward, or one of head size 256, with dBias, dropout or ALiBi": (BACKWARD | heads(256) | DROPOUT, heads(128)),
    "a ragged backward with dBias": (BACKWARD | RAGGED | WITH_DBIAS, DENSE),
}
# fmt: on


def built(build, data_type="HALF"):
    def graph():
        g = graphjson.Graph(io_data_type=data_type)
        g.output(build(g))
        return resolve(g)

    return graph


def convolution(dim, data_type="HALF", epilogue=lambda g, y: y, depthwise=False, layout="NHWC"):
    def build(g):
        filters = [dim[1], 1 if depthwise else dim[1], *[3] * (len(dim) - 2)]
        x, w = (g.tensor(each, layout=layout if len(dim) == 4 else None) for each in (dim, filters))
        return epilogue(g, g.conv_fprop(x, w))

    return built(build, data_type)


def data_gradient(*spatial):
    def build(g):
        return g.conv_dgrad(g.tensor([2, 8, *spatial]), g.tensor([8, 8, *[1] * len(spatial)]), dim=[2, 8, *spatial])

    return built(build)


def scale_bias_relu(g, y):
    scale, bias = (g.tensor([1, 8, 1, 1], data_type="FLOAT") for _ in range(2))
    return g.relu(y * scale + bias)


def dequantized(g, dim, data_type, scale_type="FP8_E8M0"):
    scales = g.tensor([*dim[:2], dim[2] // 32], data_type=scale_type)
    return g.block_scale_dequantize(g.tensor(dim, data_type=data_type), scales, [32])


def scaled_matmul(a, b, columns=128, scale_type="FP8_E8M0"):
    def build(g):
        first = g.tensor([1, 128, 128]) if a is None else dequantized(g, [1, 128, 128], a, scale_type)
        return g.matmul(first, dequantized(g, [1, 128, columns], b, scale_type))

    return built(build)


def experts(count, offsets, data_type="HALF", is_scaled=False):
    def build(g):
        tokens = dequantized(g, [1, 64, 64], "FP8_E4M3") if is_scaled else g.tensor([1, 64, 64])
        return g.moe_grouped_matmul(tokens, g.tensor([count, 64, 64]), g.tensor([offsets, 1, 1], data_type="INT32"))

    return built(build, data_type)


def quantized(is_normalized):
    def build(g):
        x = g.tensor([1, 128, 128])
        y, scales = g.block_scale_quantize(
            g.rmsnorm(x, g.tensor([1, 1, 128]), epsilon=1e-5)[0] if is_normalized else x, 32
        )
        scales.data_type, y.data_type = "FP8_E8M0", "FP8_E4M3"
        g.output(scales)
        return y

    return built(build)


def fixture(name):
    return lambda: resolved(name)


def reduction(**options):
    return built(lambda g: g.reduction(g.tensor([1, 8, 4]), "ADD", dim=[1, 1, 4], **options))


def grouped_reduction(g):
    return g.reduction(g.tensor([1, 8, 4]), "ADD", group_offset=g.tensor([3, 1, 1], data_type="INT32"), dim=[3, 1, 4])


def reshape(mode):
    return built(lambda g: g.reshape(g.tensor([2, 8]), [4, 4], reshape_mode=mode))


IMAGE, VOLUME, MATMUL = [2, 8, 8, 8], [2, 8, 8, 8, 8], fixture("matmul_half")

#: A condition, a graph that meets it, and one that does not.
# fmt: off
OTHERS = {
    "attention": (attention, MATMUL),
    "an INT8 NHWC convolution is fused with a scale, a bias and a ReLU": (convolution(IMAGE, "INT8", scale_bias_relu), convolution(IMAGE, "INT8", scale_bias_relu, layout="NCHW")),
    "a 3D convolution is not fused": (convolution(VOLUME), convolution(IMAGE)),
    "the data gradient of a 3D convolution is not fused": (data_gradient(4, 4, 4), data_gradient(4, 4)),
    "a convolution is not fused, and cuBLAS is older than 13.6.1": [(convolution(IMAGE), convolution(IMAGE, epilogue=scale_bias_relu)), (fixture("conv_wgrad"), MATMUL)],
    "a convolution is not fused": (convolution(IMAGE), convolution(IMAGE, epilogue=scale_bias_relu)),
    "a depthwise convolution is channels-last and has 2^31 elements or more": (convolution([2**11, 16, 256, 256], depthwise=True), convolution([2**10, 16, 256, 256], depthwise=True)),
    "a FLOAT 3D convolution runs in TF32": (convolution(VOLUME, "FLOAT"), convolution(VOLUME)),
    "a convolution with over 2^31 elements in one batch entry": (convolution([1, 16, 2**14, 2**14]), convolution([4, 16, 2**13, 2**13])),
    "an operand of rank 3 is broadcast along two axes": (fixture("pointwise_broadcast"), built(lambda g: g.tensor([2, 4, 16]) * g.tensor([1, 4, 16]))),
    "an operand has no axis of stride 1": (built(lambda g: g.relu(g.tensor([2, 4, 16], stride=[128, 32, 2]))), fixture("pointwise_relu")),
    "a RELU has both a slope and an upper clip": (built(lambda g: g.relu(g.tensor([2, 4, 16]), negative_slope=0.1, upper_clip=6.0)), fixture("pointwise_relu_clipped")),
    "the norm is an adaptive layer norm": (fixture("adalayernorm_training"), fixture("layernorm_training")),
    "the norm is a layer or RMS norm": (fixture("rmsnorm_training"), fixture("batchnorm_training")),
    "a grouped matmul has several FP8 experts": (experts(4, 4, "FP8_E4M3"), experts(1, 1, "FP8_E4M3")),
    "a grouped matmul is BFLOAT16": (experts(4, 4, "BFLOAT16"), experts(4, 4)),
    "B of an MXFP8 matmul has fewer than 128 rows or columns": (scaled_matmul("FP8_E4M3", "FP8_E4M3", 64), scaled_matmul("FP8_E4M3", "FP8_E4M3")),
    "a norm is fused with MXFP8 quantization": (quantized(True), quantized(False)),
    "RoPE": (fixture("rope"), MATMUL),
    "Group_offset": (built(grouped_reduction), reduction()),
    "a grouped matmul with an offset for the end of its experts": (experts(4, 5), experts(4, 4)),
    "one expert with one offset from 9.28 on": (experts(1, 1), experts(1, 2)),
    "a block-scaled grouped matmul": (experts(4, 4, is_scaled=True), experts(4, 4)),
    "a matmul of 16-bit values by block-scaled FP4 ones": (scaled_matmul(None, "FP4_E2M1"), scaled_matmul("FP4_E2M1", "FP4_E2M1")),
    "an MXFP4 matmul": (scaled_matmul("FP4_E2M1", "FP4_E2M1"), scaled_matmul("FP4_E2M1", "FP4_E2M1", scale_type="FP8_E4M3")),
    "TRANSPOSE": (fixture("layout_transpose"), MATMUL),
    "a LOGICAL reshape": (reshape("LOGICAL"), reshape("VIEW_ONLY")),
    "the backward grouped matmul": (fixture("moe_grouped_matmul_backward"), experts(4, 4)),
    "the grouped matmul": (experts(4, 4), MATMUL),
    "a deterministic reduction": (reduction(is_deterministic=True), reduction()),
    "adaptive layer norm": (fixture("adalayernorm_backward"), fixture("layernorm_backward")),
    "block scaling": (fixture("block_scale_quantize"), MATMUL),
    "CONCATENATE": (fixture("layout_concatenate"), MATMUL),
}
# fmt: on


def pairs_for(condition):
    listed = (ATTENTION | OTHERS)[condition]
    for meeting, other in listed if isinstance(listed, list) else [listed]:
        yield (meeting(), other()) if condition in OTHERS else (attention(**meeting), attention(**meeting | other))


def is_met(entry, graph):
    nodes = (node for node in graph.nodes if isinstance(node.op, entry.kinds))
    describe = {True: AttentionFacts, False: Facts}
    return any(entry.applies(describe[node.op.is_attention](node, GraphFacts(graph.nodes))) for node in nodes)


@pytest.mark.parametrize("entry", [entry for entry in TABLE if entry.applies], ids=lambda entry: entry.condition)
def test_an_entry_has_a_graph_on_each_side_of_its_condition(entry):
    pairs = [pair for pair in pairs_for(entry.condition) if any(isinstance(n.op, entry.kinds) for n in pair[0].nodes)]
    assert {(is_met(entry, meeting), is_met(entry, other)) for meeting, other in pairs} == {(True, False)}


def test_every_example_is_of_an_entry():
    assert {*ATTENTION, *OTHERS} == {entry.condition for entry in TABLE if entry.applies}


@pytest.mark.cudnn
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "rtx5090"])
def test_cudnn_refuses_what_the_table_says_that_it_refuses(gpu):
    from graphjson._backends.cudnn.compiler.subgraphs import extract
    from graphjson._backends.cudnn.frontend.engines import list_engines
    from graphjson._backends.cudnn.frontend.reasons import Refusal
    from graphjson._backends.cudnn.frontend.targets import load_target

    target, taken = load_target(gpu), []
    limits = [e for e in TABLE if e.applies and e.is_confirmed and (e.is_guarded or not e.effect)]
    for entry in (entry for entry in limits if entry.affects(target.stack, ())):
        for graph in (graph for graph, _ in pairs_for(entry.condition) if is_met(entry, graph)):
            with contextlib.suppress(Refusal):
                list_engines(extract(graph.nodes, graph.context, as_written=True).graph, target)
                taken.append(entry.condition)
    assert taken == []
