"""A case for each condition that shares its rule's code with others, told apart by the words of its message."""

import json

import pytest

import graphjson
from tests.support import document
from tests.verify.cases import ALL_RAGGED, BSHD, RAGGED, connect, envelope, extent, node, tensor


def built(build):
    graph = graphjson.Graph(io_data_type="HALF")
    graph.output(build(graph))
    return json.loads(graphjson.dumps(graph))


def overridden(g):
    return g.matmul(g.tensor([2, 8, 8]), g.tensor([2, 8, 8]), m_override=g.tensor([2, 1, 1], data_type="INT32"))


def pooled(g):
    return g.resample(g.tensor([1, 8, 4, 4]), "MAXPOOL", 2)[0]


def dequantized(g):
    return g.relu(g.block_scale_dequantize(g.tensor([1, 8, 64]), g.tensor([1, 8, 2]), [32]))


def routed(mode):
    def build(g):
        index, ks = (g.tensor([1, 8, 1], data_type="INT32") for _ in range(2))
        operands = g.tensor([1, 8, 16]), g.tensor([2, 16, 16]), g.tensor([2, 1, 1], data_type="INT32")
        return g.moe_grouped_matmul(*operands, token_index=index, token_ks=ks, mode=mode, top_k=2)

    return build


def grouped(g):
    return g.reduction(g.tensor([1, 8, 4]), "ADD", group_offset=g.tensor([3, 1, 1], data_type="INT32"), dim=[3, 1, 4])


def streams(count):
    def build(g):
        return g.custom_reduction([g.tensor([4, 4])] * count, "key", [1], ["FLOAT"] * count, ["0" * 8] * count)[0]

    return build


def one_more_stream(doc):
    connect("8", "0")(doc)
    connect("8", "0", "outputs", dim=[4, 1], stride=[1, 1])(doc)
    for key in ("identity_types", "identity_raw"):
        doc["nodes"][0][key].append(doc["nodes"][0][key][0])


def grouped_after_experts(g):
    offsets = g.tensor([2, 1, 1], data_type="INT32")
    products = g.output(g.moe_grouped_matmul(g.tensor([1, 8, 16]), g.tensor([2, 16, 16]), offsets))
    return g.reduction(products, "ADD", group_offset=offsets, dim=[2, 1, 16])


def collide(doc):
    doc["nodes"][1]["inputs"] = {"X": doc["nodes"][1]["inputs"]["Group_offset"]}
    doc["tensors"][-1].update(dim=[2, 1, 1], stride=[1, 1, 1])


QUERY_SIDE, KEY_SIDE = "Q O dO dQ Stats", "K V dK dV"
BOTTOM_RIGHT = node(diagonal_alignment="BOTTOM_RIGHT", right_bound=0)
ONE_PAGE = [connect(f"Page_table_{port}", "Q", data_type="INT32", dim=[1] * 4, stride=[1] * 4) for port in "KV"]
LENGTHS = [connect(f"SEQ_LEN_{side}", "Q", data_type="INT32", dim=[1] * 4, stride=[1] * 4) for side in ("Q", "KV")]
NO_SHAPE = tensor("Y", dim=[], stride=[])

# fmt: off
CASES = {
    "max_seq_len_kv must be positive": ("sdpa_paged", [node(max_seq_len_kv=0)], "GJ304"),
    "block_size is 0, not positive": ("block_scale_quantize", [node(block_size=0)], "GJ304"),
    "axis is 3, but X": ("block_scale_quantize", [node(axis=3)], "GJ304"),
    "must be 1 to 3 positive extents": (dequantized, [node(block_size=[0])], "GJ304"),
    "over 2147483647 elements": ("conv_fprop", [extent("W", 0, 2**31), NO_SHAPE], "GJ301"),
    "is larger than the padded input": (pooled, [node(window=[5, 5])], "GJ304"),
    "BILINEAR takes fractions": (pooled, [node(resample_mode="BILINEAR")], "GJ307"),
    "a ragged axis does not broadcast": ("pointwise_add", [BSHD, ALL_RAGGED, tensor("IN_1", dim=[3, 2, 1, 16])], "GJ406"),
    "dim must be up to 8 positive extents": ("layout_reshape", [node(dim=[0, 4])], "GJ304"),
    "stride has 1 entries": ("layout_reshape", [node(dim=[4, 4], stride=[1])], "GJ304"),
    "positive steps": ("layout_slice", [node(slice_strides=[0])], "GJ304"),
    "axis is 9, but input": ("layout_concatenate", [node(axis=9)], "GJ304"),
    "there is no input 99": ("layout_concatenate", [node(in_place_index=99)], "GJ304"),
    "one size per product": (overridden, [extent("M_override", 0, 3)], "GJ301"),
    "padding_value was inf": (overridden, [node(padding_value=None)], "GJ307"),
    "one index per row is": (routed("GATHER"), [extent("TokenIndex", 2, 2)], "GJ301"),
    "top_k is 0": (routed("SCATTER"), [node(top_k=0)], "GJ304"),
    "neither SCALE nor the statistics": (lambda g: g.layernorm(g.tensor([2, 1, 8]), epsilon=1e-5)[0], [extent("X Y", 1, 4)], "GJ301"),
    "axis 0 counts the groups": (grouped, [extent("Y", 0, 5)], "GJ302"),
    "9 streams are more than 8": (streams(8), [one_more_stream], "GJ304"),
    "has 32 bits, not 8": (streams(1), [node(identity_raw=["00"])], "GJ304"),
    "the probability must be from 0 to 1": (lambda g: g.rng("UNIFORM", [4, 4], seed=1), [node(distribution="BERNOULLI")], "GJ304"),
    "must have the rank of A, 3": ("matmul_half", [tensor("B", dim=[64, 64], stride=[64, 1])], "GJ303"),
    "the document lost which tensor is reduced": (grouped_after_experts, [collide], "GJ111"),
    "one query and one key": ("sdpa_backward", [extent(f"{QUERY_SIDE} {KEY_SIDE}", 2, 1)], "GJ518"),
    "a sink with one query": ("sdpa_sink", [extent("Q O Stats", 2, 1)], "GJ518"),
    "a Bias in forward FP8": ("sdpa_fp8", [connect("Bias", "Stats")], "GJ518"),
    "Bias must not be boolean": ("sdpa_bias", [tensor("Bias", data_type="BOOLEAN")], "GJ502"),
    "paged MXFP8": ("sdpa_mxfp8", [*ONE_PAGE, *LENGTHS, node(padding_mask=True)], "GJ518"),
    "is_mxfp8 contradicts": ("sdpa", [node(is_mxfp8=True)], "GJ502"),
    "calls for the tag SDPA_FP8_FWD": ("sdpa", [node(mma_core_mode="FP8_E4M3")], "GJ502"),
    "more queries than keys (here 32 and 16)": ("sdpa", [BOTTOM_RIGHT, extent("K V", 2, 16)], "GJ518"),
    "lengths that are not multiples of 64": ("sdpa_fp8_backward", [BOTTOM_RIGHT, extent(QUERY_SIDE, 2, 32)], "GJ518"),
    "right_bound is -1": ("sdpa", [node(right_bound=-1)], "GJ502"),
    "left_bound is 0": ("sdpa_backward", [node(left_bound=0)], "GJ502"),
    "broadcast along the keys": ("sdpa_paged", [node(max_seq_len_kv=48), connect("Bias", "Q", dim=[1] * 4, stride=[1] * 4)], "GJ518"),
    "known bugs in 9.10.0": ("sdpa_composite", [envelope(cudnn_backend_version="9.10.0")], "GJ506"),
    "another head size than 128": ("sdpa_fp8_backward", [extent(f"Q O dO dQ {KEY_SIDE}", 3, 64)], "GJ507"),
    "a head size above 256": ("sdpa_fp8", [extent("Q K V O", 3, 512)], "GJ507"),
    "COMPOSITE takes no Block_mask": ("sdpa_ragged_multiplier", [node(implementation="COMPOSITE")], "GJ510"),
    "its token stride is 0": (RAGGED, [lambda doc: doc["tensors"][0]["stride"].__setitem__(2, 0)], "GJ405"),
}
# fmt: on


@pytest.mark.parametrize("words", CASES)
def test_each_condition_gives_its_own_finding(words):
    source, edits, code = CASES[words]
    doc = document(source) if isinstance(source, str) else built(source)
    for edit in edits:
        edit(doc)

    assert [(found.code, words in found.message) for found in graphjson.validate(doc)] == [(code, True)]


def test_a_port_that_is_misspelt_in_python_is_named():
    graph = graphjson.Graph()
    graph.output(graph.relu(graph.tensor([4])))
    graph.nodes[0].inputs["in_0"] = graph.nodes[0].inputs.pop("IN_0")

    (found,) = graphjson.validate(graph)

    assert (found.code, found.message) == ("GJ108", 'POINTWISE: it has no port "in_0"; did you mean "IN_0"?')
