"""One slip in a recorded document each, with the whole list of findings that it must give."""

import json

import graphjson
from tests.support import by_uid, on_port

RAGGED = "mistakes/base/ragged_sdpa"
MATMUL = "mistakes/base/matmul_pointwise"
CONV = "mistakes/base/conv_bias_relu"
SLICE = "mistakes/base/slice_transpose"


def node(index=0, /, **attributes):
    return lambda doc: doc["nodes"][index].update(attributes)


def tensor(ports, index=0, /, **keys):
    return lambda doc: [on_port(doc, port, index).update(keys) for port in ports.split()]


def extent(ports, axis, value):
    """Change one extent, and pack the tensor row-major."""

    def edit(doc):
        for port in ports.split():
            entry = on_port(doc, port)
            entry["dim"][axis] = value
            for position in reversed(range(len(entry["dim"]) - 1)):
                entry["stride"][position] = entry["stride"][position + 1] * entry["dim"][position + 1]

    return edit


def offsets(ports, /, **keys):
    return lambda doc: [by_uid(doc, on_port(doc, port)["ragged_offset_uid"]).update(keys) for port in ports.split()]


def envelope(**keys):
    return lambda doc: doc.update(keys)


def nchw(doc):
    for port in "XW":
        on_port(doc, port)["stride"][3] = 1
        extent(port, 1, on_port(doc, port)["dim"][1])(doc)


RECENT = envelope(cudnn_backend_version="9.29.0")


def chained(doc):
    """Makes the second matmul of SwiGLU read the activation, in place of the graph's input."""
    doc["nodes"][2]["inputs"]["A"] = doc["nodes"][1]["outputs"]["OUT_0"]
    on_port(doc, "B", 2).update(dim=[1, 32, 32], stride=[1024, 1, 32])


def summed_tokens(doc):
    """Replaces the document by one that adds up all the rows of packed tokens."""
    g = graphjson.Graph()
    ragged = g.tensor([2, 4, 16, 64], ragged_offset=g.tensor([3], data_type="INT32"))
    g.output(g.reduction(g.as_packed(ragged, tokens=32), "ADD", axes=0))
    doc.update(json.loads(graphjson.dumps(g)))


def context(**keys):
    return lambda doc: doc["context"].update(keys)


def connect(port, like, side="inputs", index=0, /, **keys):
    """Add a port, with a new tensor that starts as a copy of the one on `like`."""

    def edit(doc):
        uid = max(entry["uid"] for entry in doc["tensors"]) + 1
        source = {key: value for key, value in on_port(doc, like, index).items() if "ragged" not in key}
        doc["tensors"].append(source | {"uid": uid, "name": port} | keys)
        doc["nodes"][index][side][port] = uid

    return edit


def disconnect(ports):
    def edit(doc):
        for port in ports.split():
            doc["tensors"].remove(on_port(doc, port))
            for side in ("inputs", "outputs"):
                doc["nodes"][0][side].pop(port, None)

    return edit


def ragged_over(uid, *ports):
    """Make pointwise operands [3,2,8,16] and token-major, over the offsets with this uid."""

    def edit(doc):
        if not any(entry["uid"] == uid for entry in doc["tensors"]):
            column = {"uid": uid, "name": "", "data_type": "INT32", "dim": [4, 1, 1, 1], "stride": [1, 1, 1, 1]}
            doc["tensors"].append(doc["tensors"][0] | column)
            doc["tensors"][-1].pop("ragged_offset_uid", None)
        for port in ports:
            on_port(doc, port).update(ragged_offset_uid=uid)

    return edit


def swap(first, second):
    def edit(doc):
        inputs = doc["nodes"][0]["inputs"]
        inputs[first], inputs[second] = inputs[second], inputs[first]

    return edit


def reverse_nodes(doc):
    doc["nodes"].reverse()


BSHD = tensor("IN_0 IN_1 OUT_0", dim=[3, 2, 8, 16], stride=[256, 16, 32, 1])
ALL_RAGGED = ragged_over(50, "IN_0", "IN_1", "OUT_0")
TRANSPOSED_K = tensor("K", dim=[2, 2, 64, 32], stride=[4096, 2048, 1, 64])
LONG = tensor("Q O", dim=[2, 8, 2**21, 64]), tensor("Stats", dim=[2, 8, 2**21, 1])
UNIFIED = node(implementation="UNIFIED"), envelope(cudnn_backend_version="9.29.0")
_ONE = {"dim": [1, 1, 1, 1], "stride": [1, 1, 1, 1]}
ONE_PAGE = [connect(f"Page_table_{port}", "Scale_O", data_type="INT32") for port in "KV"]
BACKWARD_MASK = connect("Dropout_mask", "Q"), connect("Dropout_scale", "Stats", **_ONE)
UNSTRIDED = tensor("Y scale", dim=[], stride=[], reordering_type="NONE")

# fmt: off
CASES = {
    # Structure
    "unknown version": ("sdpa", [envelope(json_version="3.0")], "GJ105 /json_version"),
    "version as a number": ("sdpa", [envelope(json_version=2.0)], "GJ105 /json_version"),
    "scale as a number": ("sdpa", [node(attn_scale_value=0.125)], "GJ106 /nodes/0/attn_scale_value"),
    "uid as a boolean": ("sdpa", [tensor("V", uid=True)], "GJ106 /tensors/0/uid"),
    "INT32 out of range": (MATMUL, [tensor("IN_1", 2, pass_by_value={"index": 1, "value": 2**31})], "GJ106 /tensors/5/pass_by_value/value"),
    "unknown scalar index": (MATMUL, [tensor("IN_1", 2, pass_by_value={"index": 6, "value": 1})], "GJ106 /tensors/5/pass_by_value"),
    "constant with no value": (MATMUL, [tensor("IN_1", 2, has_compile_time_constant=True)], "GJ106 /tensors/5"),
    "unknown context key": ("sdpa", [context(io_dtype="HALF")], "GJ107 /context/io_dtype"),
    "port of another kind": ("sdpa", [connect("Descale_Q", "Q")], "GJ108 /nodes/0/inputs/Descale_Q"),
    "port that is no number": ("layout_concatenate", [connect("X", "0")], "GJ108 /nodes/0/inputs/X"),
    "unknown context type": ("sdpa", [context(io_data_type="float16")], "GJ109 /context/io_data_type"),
    "AUTO": ("sdpa", [node(implementation="AUTO")], "GJ109 /nodes/0/implementation"),
    "no gid": ("sdpa", [lambda doc: doc.pop("gid")], "GJ110 "),
    "no tag": ("sdpa", [lambda doc: doc["nodes"][0].pop("tag")], "GJ110 /nodes/0"),
    "gap in numbered ports": ("layout_concatenate", [disconnect("3")], "GJ111 /nodes/0/inputs"),
    "half the running statistics": ("batchnorm_training", [disconnect("MOMENTUM")], "GJ111 /nodes/0/inputs"),
    "training without MEAN": ("layernorm_training", [disconnect("MEAN")], "GJ111 /nodes/0/outputs"),
    "dBias of no shape": ("sdpa_backward", [connect("dBias", "Q", "outputs", dim=[], stride=[])], "GJ111 /nodes/0/inputs"),
    "dropout with no seed": ("sdpa", [node(dropout_probability="3E800000")], "GJ111 /nodes/0/inputs"),
    "peer with a table uid": ("special/batchnorm_peer_stats", [lambda doc: doc["nodes"][0]["peer_stats"][0].update(uid=1)], "GJ112 /nodes/0/peer_stats/0/uid"),
    "dangling port": (CONV, [lambda doc: doc["tensors"].pop(2)], "GJ113 /nodes/0/outputs/Y"),
    "node reads itself": ("pointwise_add", [lambda doc: doc["nodes"][0]["inputs"].update(IN_1=3)], "GJ114 /nodes/0/inputs/IN_1"),
    "two ports write one tensor": ("conv_genstats", [lambda doc: doc["nodes"][1]["outputs"].update(SQ_SUM=5)], "GJ115 /nodes/1/outputs/SQ_SUM"),
    "virtual offsets": (RAGGED, [offsets("Q", is_virtual=True)], "GJ116 /tensors/5/is_virtual"),
    "newer key": ("sdpa", [envelope(cudnn_frontend_version=13600), node(future=1)], "GJ117 /nodes/0/future"),
    "unused tensor": ("sdpa", [lambda doc: doc["tensors"].append(doc["tensors"][0] | {"uid": 9})], "GJ118 /tensors/4"),
    "operand too many": ("pointwise_add", [node(mode="NEG")], "GJ119 /nodes/0/inputs/IN_1"),
    "Stats without generate_stats": ("sdpa_causal_stats", [node(generate_stats=False)], "GJ119 /nodes/0/outputs/Stats"),
    "two scales": ("sdpa_scale_tensor", [node(attn_scale_value="3F800000")], "GJ119 /nodes/0/inputs/Attn_scale"),
    "two scales that differ": ("built/sdpa", [node(attn_scale_value="3F800000")], "GJ119 /nodes/0/inputs/Attn_scale"),
    "no output": ("pointwise_add", [tensor("OUT_0", is_virtual=True)], "GJ120 /nodes/0/outputs"),
    "group offset as X": ("special/reduction_group_offset_collides", [tensor("Y", is_virtual=False), RECENT], "GJ121 /nodes/0/inputs/X"),
    "scores as Token": ("special/moe_modes", [tensor("Output", is_virtual=False)], "GJ121 /nodes/0/inputs/Token"),
    "reversed nodes": (CONV, [reverse_nodes], "GJ122 /nodes/0/inputs/IN_0"),
    # Tensors
    "rank 9": ("pointwise_neg", [tensor("IN_0", dim=[1] * 9, stride=[1] * 9)], "GJ201 /tensors/0/dim"),
    "extent 0": ("pointwise_neg", [extent("IN_0", 1, 0)], "GJ202 /tensors/0/dim/1"),
    "negative stride": ("pointwise_neg", [tensor("IN_0", stride=[64, -16, 1])], "GJ203 /tensors/0/stride/1"),
    "bytes overflow": ("pointwise_neg", [tensor("IN_0", stride=[2**61, 16, 1])], "GJ204 /tensors/0/dim"),
    "broadcast output": ("pointwise_neg", [tensor("OUT_0", stride=[0, 16, 1])], "GJ205 /tensors/1/stride"),
    "batch stride of one token": ("sdpa", [tensor("Q", stride=[64, 32, 64, 1])], "GJ206 /tensors/2/stride"),
    "float in an integer": (MATMUL, [tensor("IN_1", 2, data_type="INT8")], "GJ207 /tensors/5/data_type"),
    "float in a half": (MATMUL, [tensor("IN_1", 2, data_type="HALF")], "GJ208 /tensors/5/data_type"),
    "no io type": ("sdpa", [context(io_data_type=None)], "GJ209 /tensors/2/data_type"),
    "no compute type": ("pointwise_neg", [context(compute_data_type=None), node(compute_data_type=None)], "GJ209 /nodes/0/compute_data_type"),
    "no compute type for many nodes": (CONV, [context(compute_data_type=None), *(node(n, compute_data_type=None) for n in range(3))], "GJ209 /nodes/0/compute_data_type"),
    "attention with no intermediate type": ("sdpa", [context(intermediate_data_type=None)], "GJ209 /nodes/0/tag"),
    "input with no stride": ("pointwise_neg", [tensor("IN_0", stride=[])], "GJ210 /tensors/0/stride"),
    "DX with no dim": ("conv_dgrad", [tensor("DX", dim=[], stride=[])], "GJ210 /nodes/0/outputs/DX"),
    "host array": ("pointwise_neg", [tensor("IN_0", is_pass_by_value=True)], "GJ211 /tensors/0/is_pass_by_value"),
    "host output": ("pointwise_neg", [tensor("OUT_0", is_pass_by_value=True)], "GJ211 /tensors/1/is_pass_by_value"),
    "value on a device tensor": (MATMUL, [tensor("IN_1", 2, is_pass_by_value=False)], "GJ211 /tensors/5/is_pass_by_value"),
    "dequantized output": ("block_scale_matmul", [tensor("Y", is_virtual=False)], "GJ211 /nodes/0/outputs/Y"),
    "alignment 12": ("pointwise_neg", [tensor("IN_0", alignment=12)], "GJ212 /tensors/0/alignment"),
    "interleaved axes": ("special/rng", [tensor("Y", is_virtual=False, dim=[40] * 4, stride=[10**9 + 7, 1414213562, 1732050807, 2236067977])], "GJ213 /tensors/2/stride"),
    # Shapes
    "batches do not broadcast": ("matmul_half", [extent("A", 0, 3)], "GJ301 /nodes/0/inputs/A"),
    "groups do not divide filters": ("conv_fprop_grouped", [tensor("W", dim=[15, 8, 3, 3])], "GJ301 /nodes/0/inputs/W"),
    "filter larger than the image": ("conv_fprop", [node(dilation=[9, 1])], "GJ301 /nodes/0/inputs/W"),
    "DY of another convolution": ("conv_wgrad", [node(stride=[1, 1])], "GJ301 /nodes/0/inputs/DY"),
    "SCALE of another width": ("layernorm_training", [tensor("SCALE", dim=[1, 32, 1, 1])], "GJ301 /nodes/0/inputs/SCALE"),
    "statistics of another batch": ("rmsnorm_backward", [tensor("INV_VARIANCE", dim=[8, 1, 1, 1])], "GJ301 /nodes/0/inputs/INV_VARIANCE"),
    "vector SCALE of another width": ("rmsnorm_backward", [tensor("SCALE DSCALE DBIAS", dim=[32], stride=[1])], "GJ301 /nodes/0/inputs/SCALE"),
    "vector SCALE on a forward norm": ("rmsnorm_no_bias", [tensor("SCALE", dim=[64], stride=[1])], "GJ301 /nodes/0/inputs/SCALE"),
    "backward dropout's mask and scale swapped": ("sdpa_backward", [*BACKWARD_MASK, swap("Dropout_mask", "Dropout_scale")], "GJ301 /nodes/0/inputs/Dropout_scale"),
    "MEAN of other channels": ("batchnorm_inference", [tensor("MEAN", dim=[1, 8, 1, 1])], "GJ301 /nodes/0/inputs/MEAN"),
    "X of other channels": ("batchnorm_training", [extent("X Y", 1, 8)], "GJ301 /nodes/0/inputs/X"),
    "angles too narrow": ("rope", [tensor("FREQS", dim=[16, 1, 1, 16])], "GJ301 /nodes/0/inputs/FREQS"),
    "too few block scales": ("block_scale_matmul", [node(block_size=[1, 16])], "GJ301 /nodes/0/inputs/scale"),
    "groups do not fit experts": ("moe_grouped_matmul", [tensor("FirstTokenOffset", dim=[5, 1, 1])], "GJ301 /nodes/0/inputs/FirstTokenOffset"),
    "parts differ off the axis": ("layout_concatenate", [extent("7", 3, 8)], "GJ301 /nodes/0/inputs/7"),
    "reduced to 2": ("reduction_add", [tensor("Y", dim=[1, 2, 1, 1])], "GJ302 /nodes/0/outputs/Y"),
    "reshape loses elements": ("layout_reshape", [extent("Y", 3, 8)], "GJ302 /nodes/0/outputs/Y"),
    "pooled to another size": ("special/resample", [node(window=[3, 2]), disconnect("Index"), node(generate_index=False)], "GJ302 /nodes/0/outputs/Y"),
    "rank-3 query": ("sdpa", [tensor("Q", dim=[4, 32, 32], stride=[1024, 32, 1])], "GJ303 /nodes/0/inputs/Q"),
    "null mode": ("reduction_add", [node(mode=None)], "GJ304 /nodes/0/mode"),
    "index on no axis": ("pointwise_gen_index", [node(axis=3)], "GJ304 /nodes/0/axis"),
    "slice past the end": (SLICE, [node(slices=[[0, 4], [24, 40], [0, 32]])], "GJ304 /nodes/0/slices"),
    "one padding for two axes": ("conv_fprop", [node(pre_padding=[1])], "GJ304 /nodes/0/pre_padding"),
    "dropout of 1": ("sdpa_dropout_philox", [node(dropout_probability="3F800000")], "GJ304 /nodes/0/dropout_probability"),
    "odd rope_dim": ("rope", [node(rope_dim=7)], "GJ304 /nodes/0/rope_dim"),
    "slice takes the context's type": (SLICE, [tensor("Y", data_type=None)], "GJ305 /nodes/0/outputs/Y"),
    "float lengths": (RAGGED, [tensor("SEQ_LEN_Q", data_type="FLOAT")], "GJ305 /nodes/0/inputs/SEQ_LEN_Q"),
    "half Stats": (RAGGED, [tensor("Stats", data_type="HALF")], "GJ305 /nodes/0/outputs/Stats"),
    "integer statistics": ("layernorm_backward", [tensor("MEAN", data_type="INT32")], "GJ305 /nodes/0/inputs/MEAN"),
    "integer gradient": ("sdpa_backward", [tensor("dK", data_type="INT32")], "GJ305 /nodes/0/outputs/dK"),
    "integer descale": ("sdpa_fp8", [tensor("Descale_K", data_type="INT32")], "GJ305 /nodes/0/inputs/Descale_K"),
    "float seed": ("special/rng", [tensor("Seed", data_type="FLOAT")], "GJ305 /nodes/0/inputs/Seed"),
    "untiled MX scales": ("sdpa_mxfp8", [tensor("Descale_K", reordering_type="NONE")], "GJ305 /nodes/0/inputs/Descale_K"),
    "bias of rank 1": (MATMUL, [tensor("IN_1", 1, dim=[128], stride=[1])], "GJ306 /nodes/1/inputs/IN_1"),
    "lost infinity": ("scalar_runtime_param", [tensor("IN_1", pass_by_value={"index": 4, "value": None})], "GJ307 /tensors/0/pass_by_value"),
    "quantized across the rows, from a log": ("block_scale_quantize", [node(axis=1), UNSTRIDED], "GJ307 /nodes/0/outputs/Y"),
    "undeclared reduction": ("reduction_add", [tensor("Y", dim=[], stride=[])], "GJ308 /nodes/0/outputs/Y"),
    "view past the end": ("layout_reshape", [tensor("Y", stride=[128, 16, 16, 1])], "GJ309 /nodes/0/outputs/Y"),
    # Ragged tensors
    "shared offsets missing": ("sdpa_ragged_shared_offset", [lambda doc: doc["tensors"].pop(1)], "GJ401 /tensors/0/ragged_offset_uid"),
    "cycle of two": ("sdpa_ragged_nested_offsets", [lambda doc: by_uid(doc, 3).update(ragged_offset_uid=2)], "GJ402 /tensors/2/ragged_offset_uid"),
    "shared offsets with the io type": ("sdpa_ragged_shared_offset", [offsets("Q", data_type=None)], "GJ403 /tensors/1/data_type"),
    "inner offsets too short": ("sdpa_ragged_nested_offsets", [lambda doc: by_uid(doc, 3).update(dim=[4, 1, 1, 1])], "GJ404 /tensors/2/dim"),
    "multiplier 0": (RAGGED, [tensor("Q", ragged_offset_multiplier=0)], "GJ405 /tensors/4/ragged_offset_multiplier"),
    "multiplier on a dense tensor": ("sdpa", [tensor("Q", ragged_offset_multiplier=64)], "GJ405 /tensors/2/ragged_offset_multiplier"),
    "ragged plus dense": ("pointwise_add", [BSHD, ragged_over(50, "IN_0", "OUT_0")], "GJ406 /nodes/0/inputs/IN_1"),
    "different offsets": ("pointwise_add", [BSHD, ALL_RAGGED, ragged_over(51, "IN_1")], "GJ406 /nodes/0/inputs/IN_1"),
    "different multipliers": ("pointwise_add", [BSHD, ALL_RAGGED, tensor("IN_1", ragged_offset_multiplier=2)], "GJ406 /nodes/0/inputs/IN_1"),
    "dense result": ("pointwise_add", [BSHD, ragged_over(50, "IN_0", "IN_1")], "GJ406 /nodes/0/outputs/OUT_0"),
    "ragged result of dense operands": ("pointwise_add", [BSHD, ragged_over(50, "OUT_0")], "GJ406 /nodes/0/outputs/OUT_0"),
    "ragged matmul": ("matmul_half", [tensor("A", dim=[3, 2, 8, 16], stride=[256, 16, 32, 1]), ragged_over(50, "A")], "GJ407 /nodes/0/inputs/A"),
    "Q and K share element offsets": (RAGGED, [tensor("K", ragged_offset_uid=6, ragged_offset_name="Q_offset"), lambda doc: doc["tensors"].pop(3)], "GJ408 /tensors/2/ragged_offset_uid"),
    "total wraps": (RAGGED, [*LONG, offsets("O", data_type="INT64"), node(max_total_seq_len_q=2**22)], "GJ409 /tensors/5/data_type"),
    "worst case wraps": (RAGGED, [*LONG, offsets("O", data_type="INT64")], "GJ410 /tensors/5/data_type"),
    "stale offsets name": (RAGGED, [tensor("Q", ragged_offset_name="K_offset")], "GJ411 /tensors/4/ragged_offset_name"),
    "nested tensor with no offsets": ("sdpa", [tensor("Q", stride=[2**31 - 1, 32, 64, 1])], "GJ412 /tensors/2/stride/0"),
    "a sum over packed tokens": ("sdpa", [summed_tokens], "GJ413 /nodes/1/inputs/X"),
    # Attention
    "K of another batch": ("sdpa", [extent("K", 0, 3)], "GJ501 /nodes/0/inputs/K"),
    "K of another head size": ("sdpa", [extent("K", 3, 64)], "GJ501 /nodes/0/inputs/K"),
    "V of another length": ("sdpa", [extent("V", 2, 16)], "GJ501 /nodes/0/inputs/V"),
    "dO of another length": ("sdpa_backward", [extent("dO", 2, 16)], "GJ501 /nodes/0/inputs/dO"),
    "table of another batch": ("sdpa_paged", [extent("Page_table_V", 0, 2)], "GJ501 /nodes/0/inputs/Page_table_V"),
    "table too short": ("sdpa_paged", [extent("Page_table_K", 2, 2)], "GJ501 /nodes/0/inputs/Page_table_K"),
    "bias of other heads": ("sdpa_bias", [extent("Bias", 1, 3)], "GJ501 /nodes/0/inputs/Bias"),
    "totals of length b": ("sdpa_ragged_cumulative_lengths", [extent("CU_SEQ_LEN_Q", 0, 3)], "GJ501 /nodes/0/inputs/CU_SEQ_LEN_Q"),
    "lengths without the mask": (RAGGED, [node(padding_mask=False)], "GJ502 /nodes/0/padding_mask"),
    "ragged without the mask": (RAGGED, [node(padding_mask=False), disconnect("SEQ_LEN_Q SEQ_LEN_KV")], "GJ502 /nodes/0/padding_mask"),
    "head size 20": ("sdpa", [extent("Q K", 3, 20)], "GJ518 /nodes/0/inputs/Q"),
    "a step with no operand": ("sdpa", [node(tag="SDPA_SCORE_MOD", score_mod=[{"mode": "NEG", "operands": [], "data_type": "FLOAT", "compute_data_type": "FLOAT"}])], "GJ520 /nodes/0/score_mod"),
    "ALiBi without causal": ("sdpa_alibi", [node(right_bound=None)], "GJ502 /nodes/0/alibi_mask"),
    "bias with bottom right": ("sdpa_bias", [node(right_bound=0, diagonal_alignment="BOTTOM_RIGHT")], "GJ518 /nodes/0/diagonal_alignment"),
    "window with more queries": ("sdpa_sliding_window", [extent("Q O", 2, 64)], "GJ518 /nodes/0/left_bound"),
    "total on dense data": ("sdpa", [node(max_total_seq_len_q=64)], "GJ502 /nodes/0/max_total_seq_len_q"),
    "paged length without pages": ("sdpa", [node(max_seq_len_kv=32)], "GJ502 /nodes/0/max_seq_len_kv"),
    "FP8 with another key length": ("sdpa_fp8", [node(max_seq_len_kv=32)], "GJ502 /nodes/0/max_seq_len_kv"),
    "UNIFIED FP8 with another key length and Stats": ("sdpa_fp8", [*UNIFIED, node(max_seq_len_kv=32)], "GJ502 /nodes/0/max_seq_len_kv"),
    "COMPOSITE FP8 pages without lengths": ("sdpa_fp8", ONE_PAGE, "GJ518 /nodes/0/padding_mask"),
    "bias with stride 2": ("sdpa_bias", [tensor("Bias", stride=[4096, 2048, 64, 2])], "GJ503 /nodes/0/inputs/Bias"),
    "rows of 72 bytes": ("sdpa", [tensor("V", stride=[2304, 1152, 36, 1])], "GJ503 /nodes/0/inputs/V"),
    "built": ("built/sdpa_backward", [], "GJ504 /nodes/0/inputs"),
    "padded by the frontend": ("sdpa_backward_padding", [tensor("SEQ_LEN_Q", name="workaround_padding_mask_seq_len_q"), tensor("SEQ_LEN_KV", name="workaround_padding_mask_seq_len_kv")], "GJ504 /nodes/0/inputs"),
    "transposed K alone": ("sdpa_unequal_widths", [TRANSPOSED_K], "GJ505 /nodes/0/inputs/K"),
    "log2 on 9.19": ("sdpa_causal_stats", [node(stats_use_log2=True)], "GJ506 /nodes/0/tag"),
    "multiplier on 9.19": ("sdpa_ragged_multiplier", [envelope(cudnn_backend_version="9.19.0")], "GJ506 /nodes/0/tag"),
    "backward head size 256": ("sdpa_backward", [extent("Q K V O dO dQ dK dV", 3, 256)], "GJ507 /nodes/0/tag"),
    "ragged before 9.18.1": ("sdpa_ragged_shared_offset", [envelope(cudnn_backend_version="9.17.0")], "GJ515 /nodes/0/tag"),
    "scale of 0": ("sdpa", [node(attn_scale_value="00000000")], "GJ311 /nodes/0/attn_scale_value"),
    "window with no right bound": ("sdpa_sliding_window", [node(right_bound=None), RECENT], "GJ516 /nodes/0/left_bound"),
    "causal decode": ("sdpa_composite", [extent("Q O Stats", 2, 1), node(right_bound=0), envelope(cudnn_backend_version="9.29.0")], "GJ517 /nodes/0/diagonal_alignment"),
    "16-bit weights after a FLOAT intermediate": ("matmul_swiglu", [chained], "GJ320 /nodes/2/tag"),
    "angles for each sequence": ("rope", [extent("FREQS", 0, 32), RECENT], "GJ310 /nodes/0/inputs/FREQS"),
    "NCHW with an inferred result": ("conv_fprop", [nchw, tensor("Y", stride=[])], "GJ214 /tensors/2/stride"),
    "batch 65536": ("sdpa", [extent("Q K V O", 0, 65536)], "GJ508 /nodes/0/inputs/Q"),
    "token-major Stats": ("sdpa_backward", [tensor("Stats", stride=[64, 1, 2, 1])], "GJ509 /nodes/0/inputs/Stats"),
    "UNIFIED with a dropout mask": ("sdpa_dropout_mask", [node(implementation="UNIFIED"), envelope(cudnn_backend_version="9.29.0")], "GJ510 /nodes/0/implementation"),
    "UNIFIED with dynamic shapes": ("sdpa", [node(implementation="UNIFIED"), context(is_dynamic_shape_enabled=True)], "GJ510 /nodes/0/implementation"),
    "K in another type": ("sdpa", [tensor("K", data_type="BFLOAT16")], "GJ511 /nodes/0/inputs/K"),
    "rows of 72 bytes at an alignment of 8": ("sdpa", [tensor("V", stride=[2304, 1152, 36, 1], alignment=8)], "GJ512 /nodes/0/inputs/V"),
    "FP8 backward rows of 136 bytes": ("sdpa_fp8_backward", [tensor("V", stride=[17408, 8704, 136, 1])], "GJ512 /nodes/0/inputs/V"),
    "table longer than the keys": ("sdpa_paged", [extent("Page_table_K", 2, 9)], "GJ513 /nodes/0/inputs/Page_table_K"),
    "pages of 24 tokens": ("sdpa_paged", [extent("K V", 2, 24)], "GJ513 /nodes/0/inputs/K"),
    "dropout's mask and scale swapped": ("sdpa_dropout_mask", [swap("Dropout_mask", "Dropout_scale")], "GJ514 /nodes/0/inputs/Dropout_scale"),
}

LEGAL = {
    "rank-1 offsets and lengths": (RAGGED, [offsets("Q K V O", dim=[3], stride=[1]), tensor("SEQ_LEN_Q", dim=[2], stride=[1])]),
    "multipliers make up for the heads": (RAGGED, [
        tensor("K", ragged_offset_uid=6, ragged_offset_name="Q_offset", ragged_offset_multiplier=256),
        tensor("Q", ragged_offset_multiplier=512), lambda doc: doc["tensors"].pop(3),
        envelope(cudnn_backend_version="9.24.0"), node(implementation="UNIFIED"),
    ]),
    "a total proves that offsets fit": (RAGGED, [*LONG, node(max_total_seq_len_q=4096)]),
    "broadcast input": ("sdpa", [tensor("K", stride=[0, 1024, 32, 1])]),
    "interleaved without overlap": ("matmul_half", [tensor("C", stride=[33, 64, 2])]),
    "a type and strides of the user's choice": (CONV, [tensor("Y", data_type="BFLOAT16", stride=[32768, 1024, 32, 1])]),
    "a lone block size for the rows of B": ("block_scale_matmul", [node(0, block_size=[32]), node(1, block_size=[32])]),
    "offsets that close the last group": ("moe_grouped_matmul_backward", [tensor("FirstTokenOffset", dim=[4, 1, 1]), RECENT]),
    "instance norm of rank 2": ("instancenorm_inference", [tensor("X Y", dim=[2, 16], stride=[16, 1]), tensor("SCALE BIAS", dim=[1, 16], stride=[16, 1])]),
    "padded block scales": ("block_scale_matmul", [node(block_size=[1, 64])]),
    "quantized along the rows, from a log": ("block_scale_quantize", [UNSTRIDED]),
    "quantized across the rows, with strides": ("block_scale_quantize", [node(axis=1), tensor("scale", dim=[], stride=[], is_virtual=True)]),
}

#: Legal attention that cuDNN also builds as it is written.
BUILT_BY_CUDNN = {
    "bias rows of 72 bytes": ("sdpa_bias", [tensor("Bias", stride=[2304, 1152, 36, 1])]),
    "FP8 with its key length": ("sdpa_fp8", [node(max_seq_len_kv=64)]),
    "UNIFIED FP8 with its key length": ("sdpa_fp8", [*UNIFIED, node(max_seq_len_kv=64)]),
    "UNIFIED FP8 ignores another key length": ("sdpa_fp8", [*UNIFIED, node(max_seq_len_kv=32, generate_stats=False), disconnect("Stats")]),
    "UNIFIED FP8 pages without lengths": ("sdpa_fp8", [*UNIFIED, *ONE_PAGE]),
    "dBias without Bias": ("sdpa_backward", [connect("dBias", "Q", "outputs")]),
}
LEGAL |= BUILT_BY_CUDNN
# fmt: on
