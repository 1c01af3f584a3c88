"""Matrix products, with what surrounds them in a transformer: RoPE, experts and block scales."""

from functools import partial

import numpy as np

from tools.recorder.case import COLUMN_MAJOR, Axes, Case, FrontendTensor, Recipe


def matmul(case: Case, io: str = "HALF", batch: Axes = (2, 2), activation: str = "", out: str | None = None) -> None:
    graph = case.start(io, "INT32", "INT32") if io == "INT8" else case.start(io)

    def operand(name: str, dim: Axes, order: Axes | None) -> FrontendTensor:
        return case.tensor(name, dim, order, data=case.rng.integers(-8, 8, dim) if io == "INT8" else None)

    product = graph.matmul(operand("A", (batch[0], 16, 64), None), operand("B", (batch[1], 64, 32), COLUMN_MAJOR))
    if io.startswith("FP8"):
        product = graph.mul(product, case.device_scalar("descale", 0.25, rank=3))
    if activation:
        product = getattr(graph, activation)(graph.bias(product, case.tensor("bias", [1, 1, 32])))
    case.output(product, "C", out)


def _weight(case: Case, name: str, rows: int, columns: int) -> FrontendTensor:
    dim = (1, rows, columns)
    return case.tensor(name, dim, COLUMN_MAJOR, data=case.rng.standard_normal(dim) / 8)


def feed_forward_block(case: Case) -> None:
    """More than cuDNN fuses into one plan."""
    graph = case.start("BFLOAT16", intermediate="BFLOAT16")
    x, scale = case.tensor("x", [1, 32, 64]), case.tensor("scale", [1, 1, 64])
    epsilon = case.host_scalar("epsilon", 1e-5, rank=3)
    normal = graph.rmsnorm(case.cudnn.norm_forward_phase.INFERENCE, input=x, scale=scale, epsilon=epsilon)[0]
    hidden = graph.gelu(graph.matmul(normal, _weight(case, "up", 64, 128)))
    case.output(graph.add(graph.matmul(hidden, _weight(case, "down", 128, 64)), x), "out")


def swiglu(case: Case) -> None:
    graph = case.start("BFLOAT16")
    x = case.tensor("x", [1, 32, 64])
    gate, up = (_weight(case, name, 64, 32) for name in ("gate", "up"))
    case.output(graph.mul(graph.swish(graph.matmul(x, gate)), graph.matmul(x, up)), "out")


def column_sum(case: Case) -> None:
    graph = case.start()
    product = case.output(graph.matmul(case.tensor("A", [1, 32, 64]), case.tensor("B", [1, 64, 32], COLUMN_MAJOR)), "C")
    case.output(graph.reduction(product, case.cudnn.reduction_mode.ADD), "column_sum", "FLOAT", [1, 1, 32])


def slice_matmul(case: Case) -> None:
    graph = case.start()
    part = graph.slice(case.tensor("x", [3, 32, 64]), [slice(1, 3), slice(8, 24), slice(0, 32)])
    part._set_data_type(case.data_type("HALF"))
    case.output(graph.matmul(part, case.tensor("B", [2, 32, 16], COLUMN_MAJOR)), "C")


def experts(case: Case, backward: bool = False) -> None:
    graph = case.start("BFLOAT16")
    token = case.tensor("token", [1, 64, 64])
    first = case.tensor("first_token_offset", [3, 1, 1], dtype="INT32", data=[0, 10, 40])
    if backward:
        result = graph.moe_grouped_matmul_bwd(case.tensor("doutput", [1, 64, 32]), token, first)
    else:
        result = graph.moe_grouped_matmul(token, case.tensor("weight", [3, 64, 32], COLUMN_MAJOR), first)
    case.output(result, "out")


def rope(case: Case, method: str = "rope", attend: bool = False) -> None:
    graph = case.start("BFLOAT16")
    dim = (2, 2, 16, 32)
    angles = np.outer(np.arange(16), 1e4 ** (-np.arange(0, 32, 2) / 32))
    freqs = case.tensor("freqs", [16, 1, 1, 32], dtype="FLOAT", data=np.concatenate([angles, angles], 1))
    rotated = case.output(getattr(graph, method)(case.tensor("x", dim), freqs), "out")
    if attend:
        k, v = case.tensor("k", dim), case.tensor("v", dim)
        case.output(graph.sdpa(q=rotated, k=k, v=v, generate_stats=False, attn_scale=0.2)[0], "o")


def quantize(case: Case) -> None:
    graph = case.start("BFLOAT16")
    y, scale = graph.block_scale_quantize(case.tensor("x", [1, 128, 128]), 32, axis=2)
    case.output(y, "y", "FP8_E4M3")
    case.output(scale, "scale", "FP8_E8M0").set_reordering_type(case.cudnn.tensor_reordering.F8_128x4)


def unit_block_scales(case: Case, name: str, dim: Axes, order: Axes | None = None) -> FrontendTensor:
    return case.tensor(
        name, dim, order, "FP8_E8M0", np.ones(dim), reordering_type=case.cudnn.tensor_reordering.F8_128x4
    )


def dequantized_matmul(case: Case) -> None:
    graph = case.start("BFLOAT16")
    a = case.tensor("A", [1, 128, 128], dtype="FP8_E4M3")
    a = graph.block_scale_dequantize(a, unit_block_scales(case, "sA", [1, 128, 4]), [1, 32])
    b = case.tensor("B", [1, 128, 128], COLUMN_MAJOR, "FP8_E4M3")
    b = graph.block_scale_dequantize(b, unit_block_scales(case, "sB", [1, 4, 128], COLUMN_MAJOR), [32, 1])
    case.output(graph.matmul(a, b), "C")


CASES: dict[str, Recipe] = {
    "matmul_half": matmul,
    "matmul_float": partial(matmul, io="FLOAT"),
    "matmul_broadcast_batch": partial(matmul, io="BFLOAT16", batch=(3, 1)),
    "matmul_bias_gelu": partial(matmul, io="BFLOAT16", activation="gelu_approx_tanh"),
    "matmul_int8": partial(matmul, io="INT8", out="INT32"),
    "matmul_fp8_descale": partial(matmul, io="FP8_E4M3", out="BFLOAT16"),
    "matmul_swiglu": swiglu,
    "feed_forward_block": feed_forward_block,
    "matmul_column_sum": column_sum,
    "slice_matmul": slice_matmul,
    "moe_grouped_matmul": experts,
    "moe_grouped_matmul_backward": partial(experts, backward=True),
    "rope": rope,
    "rope_sdpa": partial(rope, attend=True),
    "rope_backward": partial(rope, method="rope_backward"),
    "block_scale_quantize": quantize,
    "block_scale_matmul": dequantized_matmul,
}
