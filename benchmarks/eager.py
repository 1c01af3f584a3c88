"""The examples' models in eager PyTorch, which the benchmark times and the tests compare with."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn import functional


def rotate(x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Applies RoPE to [tokens, heads, width]."""
    angles = (positions[:, None] * frequencies)[:, None]
    low, high = x.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1).to(x)


def llama_block(inputs: Mapping[str, torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
    x, positions, width = (
        inputs["x"][: sum(lengths)],
        inputs["positions"][: sum(lengths)],
        2 * len(inputs["frequencies"]),
    )
    qkv = functional.rms_norm(x, x.shape[1:], inputs["attention_norm"], 1e-5) @ inputs["w_qkv"]
    kv_size = (qkv.shape[1] - x.shape[1]) // 2
    q, k, v = (part.unflatten(1, (-1, width)) for part in qkv.split([x.shape[1], kv_size, kv_size], 1))
    q, k = (rotate(part, positions, inputs["frequencies"]) for part in (q, k))
    sequences = zip(*(part.transpose(0, 1)[None].split(list(lengths), 2) for part in (q, k, v)), strict=True)
    o = [functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True) for qkv in sequences]
    x = x + torch.cat(o, 2)[0].transpose(0, 1).flatten(1) @ inputs["w_o"]
    normal = functional.rms_norm(x, x.shape[1:], inputs["mlp_norm"], 1e-5)
    return x + (functional.silu(normal @ inputs["w_gate"]) * (normal @ inputs["w_up"])) @ inputs["w_down"]
