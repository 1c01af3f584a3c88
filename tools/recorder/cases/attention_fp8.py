"""Attention on 8-bit data, with one scale for each tensor (FP8) or for each block (MXFP8)."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tools.recorder.case import Axes, Case, FrontendTensor, Recipe
from tools.recorder.cases.attention import Array, attend
from tools.recorder.cases.matrices import unit_block_scales

SCALE = 0.1


def _operands(case: Case, dim: Axes) -> tuple[list[Array], dict[str, FrontendTensor]]:
    data = [np.round(case.rng.standard_normal(dim) * 4).clip(-8, 8) / 4 for _ in "qkv"]
    return data, {name: case.tensor(name, dim, data=values) for name, values in zip("qkv", data, strict=True)}


def _outputs(case: Case, results: Sequence[FrontendTensor], dim: Axes, backward: bool, dtype: str | None) -> None:
    """The results are O and Stats, or three gradients; the amax values follow."""
    for index, tensor in enumerate(results):
        if index < (3 if backward else 1):
            case.output(tensor, f"out{index}", dtype, dim)
        elif tensor is not None:
            case.output(tensor, f"out{index}", "FLOAT", [*dim[:3], 1] if index == 1 else [1, 1, 1, 1])


def fp8(case: Case, backward: bool = False) -> None:
    graph = case.start("FP8_E4M3")
    dim = [1, 2, 64, 128]
    (q, k, v), given = _operands(case, dim)

    def factors(**values: float) -> dict[str, FrontendTensor]:
        return {name: case.device_scalar(name, value) for name, value in values.items()}

    if backward:
        o, stats = attend(q[0], k[0], v[0], SCALE)
        given |= factors(descale_q=1, descale_k=1, descale_v=1, descale_o=1, descale_dO=1)
        given |= factors(descale_s=1 / 256, descale_dP=1 / 64, scale_s=256, scale_dP=64)
        given |= factors(scale_dQ=4, scale_dK=4, scale_dV=4)
        given |= {"o": case.tensor("o", dim, data=o), "dO": case.tensor("do", dim)}
        given["stats"] = case.tensor("stats", [*dim[:3], 1], dtype="FLOAT", data=stats)
        results = graph.sdpa_fp8_backward(attn_scale=SCALE, **given)
    else:
        given |= factors(descale_q=0.5, descale_k=2, descale_v=0.5, descale_s=1 / 256, scale_s=256, scale_o=8)
        results = graph.sdpa_fp8(attn_scale=SCALE, generate_stats=True, **given)
    _outputs(case, results, dim, backward, None)


def mxfp8(case: Case, backward: bool = False) -> None:
    graph = case.start("FP8_E4M3", sm_version=100)
    dim = [1, 2, 128, 128]
    _, given = _operands(case, dim)

    def descales(along_width: Sequence[str], along_sequence: Sequence[str]) -> dict[str, FrontendTensor]:
        dims = dict.fromkeys(along_width, (1, 2, 128, 4)) | dict.fromkeys(along_sequence, (1, 2, 4, 128))
        return {f"descale_{name}": unit_block_scales(case, f"descale_{name}", dim) for name, dim in dims.items()}

    if backward:
        given |= {name: case.tensor(name, dim) for name in ("q_T", "k_T", "dO", "dO_T")}
        given |= {name: case.tensor(name, dim, dtype="BFLOAT16") for name in ("o_f16", "dO_f16")}
        given |= descales(("q", "k", "v", "dO"), ("q_T", "k_T", "dO_T"))
        given["stats"] = case.tensor("stats", [*dim[:3], 1], dtype="FLOAT")
        results = graph.sdpa_mxfp8_backward(attn_scale=SCALE, **given)
    else:
        results = graph.sdpa_mxfp8(attn_scale=SCALE, generate_stats=False, **given, **descales("qk", "v"))
    _outputs(case, results, dim, backward, "BFLOAT16")


CASES: dict[str, Recipe] = {
    "sdpa_fp8": fp8,
    "sdpa_fp8_backward": partial(fp8, backward=True),
    "sdpa_mxfp8": mxfp8,
    "sdpa_mxfp8_backward": partial(mxfp8, backward=True),
}
