"""Translates XLA's custom calls for attention into the node that XLA builds from each."""

import re
from typing import Any

from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._importers.xla.hlo import Instruction
from graphjson._ir import Node, Tensor
from graphjson._ir.scalars import Float32
from graphjson._ops.attention import Sdpa, SdpaBackward

CALLS = re.compile(r"fmha(ScaleBias)?Softmax(Dropout)?(Backward)?")
_MASKS = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL")
_ONES = (1, 1, 1, 1)
_OF_QUERIES, _OF_KEYS = ("Q", "O", "dO", "dQ"), ("K", "V", "dK", "dV")


def attention(instruction: Instruction) -> list[Node]:
    config, is_backward = instruction.config("cudnn_fmha_backend_config"), "Backward" in instruction.target
    mask, segments = config.get("mask_type", "NO_MASK"), int(config.get("max_seg_per_batch", 1))
    if instruction.attribute("called_computations"):
        raise Untranslatable("it has a score_mod, which only cuDNN's own log shows as operations")
    if mask not in _MASKS:
        raise Untranslatable(f"graphjson does not know the mask {mask}")
    is_paged = bool(config.get("is_paged_attention"))
    has_lengths = "PADDING" in mask or segments > 1 or is_paged

    ports = ["Q", "K", "V"] + ["Stats", "dO"] * is_backward
    ports += ["Bias"] * ("Bias" in instruction.target) + ["O"] * is_backward
    ports += ["SEQ_LEN_Q", "SEQ_LEN_KV"] * has_lengths + ["offset_q", "offset_kv"] * (segments > 1)
    ports += ["Page_table_K", "Page_table_V"] * is_paged
    if len(ports) != len(instruction.operands):
        raise Untranslatable(
            f"it has {len(instruction.operands)} operands, where its configuration implies {len(ports)}"
        )
    # The operands are [B, S, H, D] or [B, H, S, D]. The results are always the latter, in the operands' order.
    product = config.get("bmm2_grad_gemm2_dot_dimension_numbers" if is_backward else "bmm1_dot_dimension_numbers")
    heads = int(product["lhs_batch_dimensions"][1]) if product else instruction.results[0].order.index(1)
    inputs = {
        port: shape.tensor(port, (0, heads, 3 - heads, 3) if port in _OF_QUERIES + _OF_KEYS else ())
        for port, shape in zip(ports, instruction.operands, strict=True)
    }
    results = ("dQ", "dK", "dV", "dBias") if is_backward else ("O", "Stats")
    outputs = {port: shape.tensor(port) for port, shape in zip(results, instruction.results[:-1], strict=False)}

    tensors = inputs | outputs
    if stats := tensors.get("Stats"):
        stats.dim, stats.stride = (*stats.dim, 1), (*stats.stride, 1)
    batch = inputs["Q"].dim[0] * segments
    if has_lengths:
        inputs |= {port: _column(port, batch) for port in ("SEQ_LEN_Q", "SEQ_LEN_KV")}
    for name, packed in (("offset_q", _OF_QUERIES), ("offset_kv", _OF_KEYS)):
        if inputs.pop(name, None):
            offsets = _column(name, batch + 1)
            for tensor in filter(None, map(tensors.get, packed)):
                tensor.dim, tensor.ragged_offset = (batch, *tensor.dim[1:]), offsets

    attributes: dict[str, Any] = {
        "attn_scale_value": Float32.of(config["fmha_scale"]),
        "padding_mask": has_lengths,
        "right_bound": 0 if "CAUSAL" in mask else None,
        "left_bound": int(config.get("sliding_window_length", 0)) or None,
    }
    if rate := config.get("dropout_rate"):
        attributes["dropout_probability"] = Float32.of(rate)
        inputs |= {port: Tensor(_ONES, _ONES, "INT64", port, is_pass_by_value=True) for port in ("Seed", "Offset")}
    if is_backward:
        op = SdpaBackward(**attributes, is_deterministic_algorithm=bool(config.get("force_deterministic")))
        return [Node(op, inputs, outputs)]
    if is_paged:
        attributes["max_seq_len_kv"] = inputs["Page_table_V"].dim[2] * inputs["K"].dim[2]
    # XLA leaves the implementation to the frontend, and this is the one that every cuDNN has.
    return [Node(Sdpa(**attributes, generate_stats="Stats" in outputs, implementation="COMPOSITE"), inputs, outputs)]


def _column(name: str, length: int) -> Tensor:
    return Tensor((length, 1, 1, 1), _ONES, "INT32", name)
