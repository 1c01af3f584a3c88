"""Graphs of the corpus, written again with the builder. `CASES` maps a fixture's name to a function that makes it."""

from functools import partial

from graphjson import Graph

CASES = {}


def case(name, io="HALF", **options):
    def register(build):
        def make():
            graph = Graph(io_data_type=io)
            build(graph, **options)
            return graph

        CASES[name] = make
        return build

    return register


def outputs(g, results):
    return [g.output(tensor) for tensor in results if tensor is not None]


def one(g, data_type="FLOAT", **options):
    return g.tensor([1, 1, 1, 1], data_type=data_type, **options)


def column(g, entries, data_type="INT32", **options):
    return g.tensor([entries, 1, 1, 1], data_type=data_type, **options)


@case("pointwise_tanh", "FLOAT", method="tanh", arity=1)
@case("pointwise_add_square", "FLOAT", method="add_square", arity=2)
@case("pointwise_gelu_approx_tanh_backward", "FLOAT", method="gelu_approx_tanh_backward", arity=2)
@case("pointwise_relu_clipped", "FLOAT", method="relu", arity=1, lower_clip=-0.5, upper_clip=1.5)
@case("pointwise_leaky_relu", "FLOAT", method="relu", arity=1, negative_slope=0.1)
@case("pointwise_swish_beta", "FLOAT", method="swish", arity=1, swish_beta=1.702)
@case("pointwise_gen_index", "FLOAT", method="gen_index", arity=1, axis=-2)
def pointwise(g, method, arity, **attributes):
    g.output(getattr(g, method)(*(g.tensor([2, 4, 16]) for _ in range(arity)), **attributes))


@case("select_logical_and", "FLOAT")
def select(g):
    x, y, a, b = (g.tensor([2, 4, 16], name) for name in "xyab")
    g.output(g.binary_select(a, b, g.logical_and(g.cmp_ge(x, y), g.cmp_lt(a, b))))


@case("scalar_runtime_param", "FLOAT", is_constant=False)
@case("scalar_compile_time_const", "FLOAT", is_constant=True)
def scalar(g, is_constant):
    g.output(g.tensor([2, 4, 16]) * g.tensor_scalar(0.3, data_type="DOUBLE", is_constant=is_constant))


@case("reduction_amax", "FLOAT", mode="AMAX", axes=(0, 2, -1))
@case("reduction_amax_all", "FLOAT", mode="AMAX")
@case("reduction_per_sample", "FLOAT", mode="ADD", dim=[2, 8, 1, 1])
def reduction(g, **options):
    g.output(g.reduction(g.tensor([2, 8, 4, 4], layout="NHWC"), **options))


@case("special/custom_reduction")
def custom_reduction(g):
    g.custom_reduction([g.tensor([2, 4, 8], data_type="FLOAT")], "sum", [2], ["FLOAT"], ["00000000"])


@case("matmul_bias_gelu", "BFLOAT16")
def matmul(g):
    product = g.tensor([2, 16, 64]) @ g.tensor([2, 64, 32], layout="COLUMN_MAJOR")
    g.output(g.gelu_approx_tanh(product + g.tensor([1, 1, 32])))


@case("matmul_column_sum")
def column_sum(g):
    product = g.output(g.tensor([1, 32, 64]) @ g.tensor([1, 64, 32], layout="COLUMN_MAJOR"))
    g.output(g.reduction(product, "ADD", axes=1, data_type="FLOAT"))


@case("slice_matmul")
def slice_matmul(g):
    g.output(g.tensor([3, 32, 64])[1:, 8:24, :32] @ g.tensor([2, 32, 16], layout="COLUMN_MAJOR"))


@case("layout_slice", "FLOAT", view=lambda g, x: x[..., ::2, 4:12])
@case("layout_transpose", "FLOAT", view=lambda g, x: g.transpose(x, [0, 2, 1, 3]))
@case("layout_reshape", "FLOAT", view=lambda g, x: g.reshape(x, [2, 4, 1, 16], reshape_mode="VIEW_ONLY"))
@case("layout_concatenate", "FLOAT", view=lambda g, x: g.concatenate([x, *(g.tensor(x.dim) for _ in range(11))], 2))
def layout(g, view):
    g.output(g.relu(view(g, g.tensor([2, 1, 4, 16]))))


@case("moe_grouped_matmul", "BFLOAT16", backward=False)
@case("moe_grouped_matmul_backward", "BFLOAT16", backward=True)
def experts(g, backward):
    token, first = g.tensor([1, 64, 64]), g.tensor([3, 1, 1], data_type="INT32")
    if backward:
        g.output(g.moe_grouped_matmul_bwd(g.tensor([1, 64, 32]), token, first))
    else:
        g.output(g.moe_grouped_matmul(token, g.tensor([3, 64, 32], layout="COLUMN_MAJOR"), first))


@case("rope", "BFLOAT16", method="rope")
@case("rope_backward", "BFLOAT16", method="rope_backward")
def rope(g, method):
    g.output(getattr(g, method)(g.tensor([2, 2, 16, 32]), g.tensor([16, 1, 1, 32], data_type="FLOAT")))


@case("special/rng")
def rng(g):
    g.rng("BERNOULLI", [2, 3, 4, 5], seed=one(g, "INT64"), offset=one(g, "INT64"), bernoulli_probability=0.25)


@case("special/resample")
def resample(g):
    pooled, _ = g.resample(
        g.tensor([2, 4, 9, 9]), "MAXPOOL", 2, stride=[1, 3], post_padding=[0, 1], generate_index=True
    )
    g.nodes[0]["Index"].data_type = "FLOAT"  # the frontend left it to the context
    g.output(pooled)


@case("block_scale_quantize", "BFLOAT16")
def quantize(g):
    y, scale = g.block_scale_quantize(g.tensor([1, 128, 128]), 32, axis=2, data_type="FP8_E4M3")
    g.output(y)
    g.output(scale, data_type="FP8_E8M0", reordering_type="F8_128x4")


def tiled(g, dim, **options):
    return g.tensor(dim, data_type="FP8_E8M0", reordering_type="F8_128x4", **options)


@case("block_scale_matmul", "BFLOAT16")
def dequantize(g):
    a = g.tensor([1, 128, 128], data_type="FP8_E4M3")
    b = g.tensor([1, 128, 128], data_type="FP8_E4M3", layout="COLUMN_MAJOR")
    a = g.block_scale_dequantize(a, tiled(g, [1, 128, 4]), [1, 32])
    g.output(a @ g.block_scale_dequantize(b, tiled(g, [1, 4, 128], layout="COLUMN_MAJOR"), [32, 1]))


def nhwc(g, *dim, **options):
    return g.tensor(dim, layout="NHWC", **options)


@case("conv_fprop_strided_dilated", padding=[1, 2], stride=[2, 1], dilation=[1, 2])
@case("conv_fprop_asymmetric_padding", pre_padding=[0, 1], post_padding=[2, 0])
@case("conv_fprop_flipped", padding=1, math_mode="CONVOLUTION")
def convolution(g, **options):
    g.output(g.conv_fprop(nhwc(g, 2, 8, 9, 9), nhwc(g, 16, 8, 3, 3), **options))


@case("conv_fprop_3d")
def volume(g):
    x, w = (g.tensor(dim, layout="NDHWC") for dim in ([1, 8, 4, 5, 6], [8, 8, 3, 3, 3]))
    g.output(g.conv_fprop(x, w, padding=1))


@case("conv_genstats")
def genstats(g):
    outputs(g, g.genstats(g.output(g.conv_fprop(nhwc(g, 2, 32, 8, 8), nhwc(g, 32, 32, 3, 3), padding=1))))


@case("conv_dgrad", method="conv_dgrad", given=[(2, 16, 5, 5), (16, 8, 3, 3)], dim=(2, 8, 9, 9))
@case("conv_wgrad", method="conv_wgrad", given=[(2, 8, 9, 9), (2, 16, 5, 5)], dim=(16, 8, 3, 3))
def convolution_gradient(g, method, given, dim):
    g.output(getattr(g, method)(*(nhwc(g, *operand) for operand in given), dim, padding=1, stride=2))


NORMS = {  # the dims of X, of SCALE and of the statistics
    "layernorm": ([16, 64, 1, 1], [1, 64, 1, 1], [16, 1, 1, 1]),
    "rmsnorm": ([16, 64, 1, 1], [1, 64, 1, 1], [16, 1, 1, 1]),
    "adalayernorm": ([2, 8, 64], [2, 1, 64], [2, 8, 1]),
    "instancenorm": ([2, 16, 4, 4], [1, 16, 1, 1], [2, 16, 1, 1]),
    "batchnorm": ([4, 16, 4, 4], [1, 16, 1, 1], [1, 16, 1, 1]),
}


def norm(g, method, phase):
    dim, affine, statistics = NORMS[method]
    tensor = partial(g.tensor, layout="NHWC" if len(dim) == 4 else None)
    data = partial(tensor, dim)
    parameter, statistic = (partial(tensor, shape, data_type="FLOAT") for shape in (affine, statistics))
    number = partial(g.tensor, [1] * len(dim), data_type="FLOAT", is_pass_by_value=True)
    if phase == "backward":
        more = {"has_dbias": True} if method == "rmsnorm" else {"mean": statistic()}
        results = getattr(g, f"{method}_backward")(data(), data(), parameter(), inv_variance=statistic(), **more)
    elif method != "batchnorm":
        results = getattr(g, method)(data(), parameter(), parameter(), epsilon=number(), forward_phase=phase.upper())
    elif phase == "inference":
        results = [g.batchnorm_inference(data(), statistic(), statistic(), parameter(), parameter())]
    else:
        running = {"prev_running_mean": statistic(), "prev_running_var": statistic(), "momentum": number()}
        results = g.batchnorm(data(), parameter(), parameter(), epsilon=number(), **running)
    outputs(g, results)


for _method in NORMS:
    for _phase in ("training", "inference", "backward"):
        case(f"{_method}_{_phase}", method=_method, phase=_phase)(norm)


@case("special/bn_finalize")
def finalize(g):
    *operands, mean, variance = (g.tensor([1, 4, 1, 1]) for _ in range(6))
    g.bn_finalize(
        *operands, epsilon=1e-5, accum_count=8, prev_running_mean=mean, prev_running_var=variance, momentum=0.1
    )


@case("special/dbn_weight")
def dbn_weight(g):
    g.dbn_weight(g.tensor([2, 4, 3, 3]), g.tensor([2, 4, 3, 3]), *(g.tensor([1, 4, 1, 1]) for _ in range(3)))


def qkv(g, dim=(2, 2, 32, 32), count=3, **options):
    return [g.tensor(dim, **options) for _ in range(count)]


@case("sdpa")
@case("sdpa_causal_stats", "BFLOAT16", layout="BSHD", use_causal_mask=True, generate_stats=True)
@case("sdpa_band", left_bound=5, right_bound=3)
def attention(g, layout=None, **options):
    outputs(g, g.sdpa(*qkv(g, layout=layout), attn_scale=0.2, **options))


@case("sdpa_dropout_philox")
def dropout(g):
    draws = {"seed": one(g, "INT64"), "offset": one(g, "INT64"), "rng_dump": qkv(g, count=1, data_type="FLOAT")[0]}
    outputs(g, g.sdpa(*qkv(g), attn_scale=0.2, dropout_probability=0.25, generate_stats=True, **draws))


def lengths(g):
    return {"seq_len_q": column(g, 3), "seq_len_kv": column(g, 3), "attn_scale": 0.2}


@case("sdpa_paged")
def paged(g):
    tables = {f"page_table_{port}": g.tensor([3, 1, 3, 1], data_type="INT32") for port in "kv"}
    pools = qkv(g, [9, 2, 16, 32], 2)
    outputs(g, g.sdpa(g.tensor([3, 2, 24, 32]), *pools, max_seq_len_kv=48, **tables, **lengths(g)))


@case("sdpa_ragged_shared_offset", right_bound=0)
@case("sdpa_ragged_multiplier", multiplier=64)
@case("sdpa_ragged_nested_offsets", nested=True)
def ragged_attention(g, multiplier=1, nested=False, **options):
    inner = {"ragged_offset": column(g, 5), "layout": "BHSD"} if nested else {}
    operands = qkv(g, [3, 2, 32, 32], ragged_offset=column(g, 4, **inner), ragged_offset_multiplier=multiplier)
    outputs(g, g.sdpa(*operands, **lengths(g), **options))


@case("sdpa_ragged_separate_offsets")
def ragged_grouped_query(g):
    q = g.tensor([3, 4, 24, 32], ragged_offset=column(g, 4))
    k, v = (g.tensor([3, 2, 48, 32], ragged_offset=column(g, 4)) for _ in "kv")
    for result in g.sdpa(q, k, v, generate_stats=True, **lengths(g)):
        g.output(result, ragged_offset=column(g, 4))


@case("sdpa_backward")
def attention_backward(g):
    outputs(g, g.sdpa_backward(*qkv(g, count=5), g.tensor([2, 2, 32, 1], data_type="FLOAT"), attn_scale=0.2))


@case("sdpa_backward_ragged")
def ragged_backward(g):
    stats = g.tensor([3, 2, 32, 1], data_type="FLOAT", ragged_offset=column(g, 4))
    operands = qkv(g, [3, 2, 32, 32], 5, ragged_offset=column(g, 4))
    totals = {"max_total_seq_len_q": 96, "max_total_seq_len_kv": 96}
    outputs(g, g.sdpa_backward(*operands, stats, use_causal_mask=True, **totals, **lengths(g)))


def factors(g, descaled, scaled):
    names = [f"descale_{name}" for name in descaled.split()] + [f"scale_{name}" for name in scaled.split()]
    return {name: one(g) for name in names} | {"attn_scale": 0.1}


@case("sdpa_fp8", "FP8_E4M3")
def fp8(g):
    outputs(g, g.sdpa_fp8(*qkv(g, [1, 2, 64, 128]), generate_stats=True, **factors(g, "q k v s", "s o")))


@case("sdpa_fp8_backward", "FP8_E4M3")
def fp8_backward(g):
    operands = *qkv(g, [1, 2, 64, 128], 5), g.tensor([1, 2, 64, 1], data_type="FLOAT")
    outputs(g, g.sdpa_fp8_backward(*operands, **factors(g, "q k v o do s dp", "s dq dk dv dp")))


@case("sdpa_mxfp8", "FP8_E4M3", backward=False)
@case("sdpa_mxfp8_backward", "FP8_E4M3", backward=True)
def mxfp8(g, backward):
    data, wide = partial(g.tensor, [1, 2, 128, 128]), {"data_type": "BFLOAT16"}
    by_row, by_column = partial(tiled, g, [1, 2, 128, 4]), partial(tiled, g, [1, 2, 4, 128])
    if not backward:
        outputs(g, g.sdpa_mxfp8(data(), data(), data(), by_row(), by_row(), by_column(), attn_scale=0.1, **wide))
        return
    operands = {name: data() for name in ("q", "k", "v", "do", "q_t", "k_t", "do_t")}
    operands |= {f"descale_{name}": by_column() if name.endswith("_t") else by_row() for name in operands}
    operands |= {"o": data(**wide), "do_f16": data(**wide), "stats": g.tensor([1, 2, 128, 1], data_type="FLOAT")}
    outputs(g, g.sdpa_mxfp8_backward(**operands, attn_scale=0.1, is_deterministic_algorithm=True, **wide))
