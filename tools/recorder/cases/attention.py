"""Attention on 16-bit data: dense, padded, paged and ragged, forward and backward."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tools.recorder.case import BSHD, Axes, Case, FrontendGraph, FrontendTensor, Recipe, packed

Array = NDArray[Any]
PAGE = 16


def attend(q: Array, k: Array, v: Array, scale: float, causal: bool = False) -> tuple[Array, Array]:
    """O and the log-sum-exp for (heads, tokens, width) arrays: the inputs of the backward cases."""
    k, v = (np.repeat(array, len(q) // len(array), 0) for array in (k, v))
    scores = q @ k.swapaxes(1, 2) * scale
    if causal:
        scores = np.where(np.tri(*scores.shape[1:]) > 0, scores, -np.inf)
    stats = np.log(np.exp(scores).sum(-1, keepdims=True))
    return np.exp(scores - stats) @ v, stats


@dataclass(frozen=True)
class Attention:
    """A recipe. Each pair holds the query's figure, then that of the keys and values."""

    io: str = "HALF"
    heads: Axes = (2, 2)
    tokens: Axes = (32, 32)
    widths: Axes = (32, 32)
    lengths: tuple[Axes, Axes] | None = None
    cumulative: bool = False
    ragged: Literal["shared", "separate", "multiplier", "nested"] | None = None
    offset_type: str = "INT32"
    order: Axes | None = None
    backward: bool = False
    stats: bool = False
    scale: float | None = 0.2
    scale_as_tensor: bool = False
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    composite: bool = False
    bias: Axes = ()
    paged: bool = False
    sink: bool = False
    dropout: Literal["philox", "mask"] | None = None
    max_and_sum: bool = False
    more: dict[str, Any] = field(default_factory=dict)

    def __call__(self, case: Case) -> None:
        _Assembly(self, case).finish()


class _Assembly:
    """The tensors of one case. A role is "q", "k", "v", "o" or "stats"; a gradient has its operand's."""

    def __init__(self, recipe: Attention, case: Case) -> None:
        self.recipe, self.case = recipe, case
        self.graph = case.start(recipe.io)
        (query_heads, key_heads), (queries, keys), (width, value_width) = recipe.heads, recipe.tokens, recipe.widths
        query_lengths, key_lengths = recipe.lengths or ([queries] * 2, [keys] * 2)
        self.batch = batch = len(query_lengths)
        self.dims = {
            "q": [batch, query_heads, queries, width],
            "k": [batch, key_heads, keys, width],
            "v": [batch, key_heads, keys, value_width],
            "o": [batch, query_heads, queries, value_width],
            "stats": [batch, query_heads, queries, 1],
        }
        self.lengths = {role: key_lengths if role in ("k", "v") else query_lengths for role in self.dims}
        self.data = {role: np.round(case.rng.standard_normal(self.dims[role]) * 16) / 16 for role in "qkv"}
        self.offsets: dict[object, FrontendTensor] = {}

    def order(self, role: str) -> Axes | None:
        return BSHD if self.recipe.ragged else None if role == "stats" else self.recipe.order

    def token_size(self, role: str) -> int:
        return self.dims[role][1] * self.dims[role][3]

    def offset(self, role: str) -> FrontendTensor:
        ragged = self.recipe.ragged
        values = np.cumsum([0, *self.lengths[role]]) * (1 if ragged == "multiplier" else self.token_size(role))
        key = role if ragged == "separate" else tuple(values)
        if key not in self.offsets:
            nested = {}
            if ragged == "nested":
                nested["ragged_offset"] = self.case.vector("offset_of_offsets", range(self.batch + 2))
            self.offsets[key] = self.case.vector(f"{role}_offset", values, self.recipe.offset_type, **nested)
        return self.offsets[key]

    def make_ragged(self, tensor: FrontendTensor, role: str) -> FrontendTensor:
        if self.recipe.ragged:
            tensor.set_ragged_offset(self.offset(role))
        if self.recipe.ragged == "multiplier":
            tensor.set_ragged_offset_multiplier(self.token_size(role))
        return tensor

    def operand(self, name: str, role: str, values: Array, dtype: str | None = None) -> FrontendTensor:
        more = {}
        if self.recipe.ragged:
            more["ragged_offset"] = self.offset(role)
            values = np.concatenate([values[n, :, :rows].swapaxes(0, 1) for n, rows in enumerate(self.lengths[role])])
        return self.make_ragged(self.case.tensor(name, self.dims[role], self.order(role), dtype, values, **more), role)

    def result(self, tensor: FrontendTensor, name: str, role: str, dtype: str | None = None) -> None:
        self.make_ragged(self.case.output(tensor, name, dtype, self.dims[role], self.order(role)), role)

    def side_output(self, name: str, dim: Axes) -> FrontendTensor:
        return self.case.output(self.graph._make_tensor(dim=dim, stride=packed(dim)), name, "FLOAT")

    def keys_and_values(self) -> dict[str, Any]:
        if not self.recipe.paged:
            return {role: self.operand(role, role, self.data[role]) for role in "kv"}
        case, (_, heads, keys, _) = self.case, self.dims["k"]
        pages = self.batch * keys // PAGE
        arguments = {role: case.tensor(role, [pages, heads, PAGE, self.dims[role][3]]) for role in "kv"}
        for role in "kv":
            dim, table = [self.batch, 1, keys // PAGE, 1], case.rng.permutation(pages)
            arguments[f"paged_attention_{role}_table"] = case.tensor(f"{role}_table", dim, dtype="INT32", data=table)
        return arguments | {"paged_attention_max_seq_len_kv": keys}

    def masks(self) -> dict[str, Any]:
        recipe, case = self.recipe, self.case
        arguments: dict[str, Any] = {}
        if recipe.left:
            arguments["diagonal_band_left_bound"] = recipe.left
        if recipe.right is not None:
            arguments["diagonal_band_right_bound"] = recipe.right
        if recipe.bottom_right:
            arguments["diagonal_alignment"] = case.cudnn.diagonal_alignment.BOTTOM_RIGHT
        for side, lengths in zip(("q", "kv"), recipe.lengths or (), strict=False):
            arguments["use_padding_mask"] = True
            if recipe.cumulative:
                arguments[f"cu_seq_len_{side}"] = case.vector(f"cu_{side}", np.cumsum([0, *lengths]))
            else:
                arguments[f"seq_len_{side}"] = case.vector(f"seq_len_{side}", lengths)
        return arguments

    def extras(self) -> dict[str, Any]:
        recipe, case = self.recipe, self.case
        scores = [self.batch, recipe.heads[0], *recipe.tokens]
        arguments = dict(recipe.more)
        if recipe.composite:
            arguments["implementation"] = case.cudnn.attention_implementation.COMPOSITE
        if recipe.bias:
            arguments["bias"] = case.tensor("bias", [*recipe.bias, *recipe.tokens])
        if recipe.sink:
            arguments["sink_token"] = case.tensor("sink", [1, recipe.heads[0], 1, 1], dtype="FLOAT")
        if recipe.dropout == "philox":
            seed, offset = case.device_scalar("seed", 7, dtype="INT64"), case.device_scalar("offset", 3, dtype="INT64")
            arguments |= {"dropout": (0.25, seed, offset), "rng_dump": self.side_output("rng_dump", scores)}
        if recipe.dropout == "mask":
            keep = case.tensor("keep", scores, data=case.rng.random(scores) > 0.25)
            arguments["dropout"] = (keep, case.host_scalar("keep_scale", 4 / 3, dtype=recipe.io))
        if recipe.max_and_sum:
            arguments |= {name: self.side_output(name, self.dims["stats"]) for name in ("score_max", "score_sum_exp")}
        return arguments

    def forward_results(self) -> dict[str, FrontendTensor]:
        o, stats = np.zeros(self.dims["o"]), np.zeros(self.dims["stats"])
        for n, rows in enumerate(self.lengths["q"]):
            q, k, v = (self.data[role][n, :, : self.lengths[role][n]] for role in "qkv")
            o[n, :, :rows], stats[n, :, :rows] = attend(q, k, v, self.recipe.scale or 1, self.recipe.right == 0)
        return {
            "o": self.operand("o", "o", o),
            "dO": self.operand("do", "o", self.case.rng.standard_normal(self.dims["o"])),
            "stats": self.operand("stats", "stats", stats, "FLOAT"),
        }

    def finish(self) -> None:
        recipe = self.recipe
        arguments = {"q": self.operand("q", "q", self.data["q"]), **self.keys_and_values(), "attn_scale": recipe.scale}
        if recipe.scale and recipe.scale_as_tensor:
            arguments["attn_scale"] = self.case.host_scalar("scale", recipe.scale)
        arguments |= self.masks() | self.extras()
        if not recipe.backward:
            o, stats = self.graph.sdpa(generate_stats=recipe.stats, **arguments)
            self.result(o, "o", "o")
            if recipe.stats:
                self.result(stats, "stats", "stats", "FLOAT")
            return
        if recipe.ragged:
            arguments["max_total_seq_len_q"], arguments["max_total_seq_len_kv"] = (
                self.batch * n for n in recipe.tokens
            )
        for gradient, role in zip(self.graph.sdpa_backward(**arguments, **self.forward_results()), "qkv", strict=False):
            self.result(gradient, f"d{role}", role)


def _tanh(graph: FrontendGraph, scores: FrontendTensor) -> FrontendTensor:
    return graph.tanh(scores)


SELF = ([5, 32, 17], [5, 32, 17])
CROSS = ([5, 24, 17], [40, 9, 48])

CASES: dict[str, Recipe] = {
    "sdpa": Attention(),
    "sdpa_no_scale": Attention(scale=None),
    "sdpa_scale_tensor": Attention(scale_as_tensor=True),
    "sdpa_causal_stats": Attention(io="BFLOAT16", right=0, stats=True, order=BSHD),
    "sdpa_composite": Attention(stats=True, composite=True),
    "sdpa_causal_bottom_right": Attention(tokens=(16, 48), right=0, bottom_right=True),
    "sdpa_sliding_window": Attention(left=7, right=0),
    "sdpa_band": Attention(left=5, right=3),
    "sdpa_grouped_query": Attention(heads=(4, 2)),
    "sdpa_unequal_widths": Attention(widths=(64, 32)),
    "sdpa_bias": Attention(bias=(1, 2)),
    "sdpa_alibi": Attention(heads=(6, 6), right=0, more={"use_alibi_mask": True}),
    "sdpa_padding": Attention(tokens=(24, 48), lengths=CROSS, stats=True),
    "sdpa_padding_bottom_right": Attention(tokens=(24, 48), lengths=([5, 9, 17], CROSS[1]), right=0, bottom_right=True),
    "sdpa_paged": Attention(tokens=(24, 48), lengths=CROSS, paged=True),
    "sdpa_paged_decode": Attention(heads=(4, 2), tokens=(1, 48), lengths=([1, 1, 1], CROSS[1]), paged=True),
    "sdpa_sink": Attention(sink=True, stats=True),
    "sdpa_max_and_sum_exp": Attention(max_and_sum=True),
    "sdpa_dropout_philox": Attention(dropout="philox", stats=True),
    "sdpa_dropout_mask": Attention(dropout="mask", stats=True),
    "sdpa_score_mod": Attention(more={"score_mod": _tanh}),
    "sdpa_ragged_shared_offset": Attention(lengths=SELF, ragged="shared", right=0),
    "sdpa_ragged_separate_offsets": Attention(
        heads=(4, 2), tokens=(24, 48), lengths=CROSS, ragged="separate", stats=True
    ),
    "sdpa_ragged_int64_offsets": Attention(
        io="BFLOAT16", lengths=SELF, ragged="shared", offset_type="INT64", stats=True
    ),
    "sdpa_ragged_empty_sequence": Attention(lengths=([5, 0, 17], [5, 0, 17]), ragged="shared"),
    "sdpa_ragged_multiplier": Attention(lengths=SELF, ragged="multiplier"),
    "sdpa_ragged_cumulative_lengths": Attention(lengths=SELF, ragged="shared", cumulative=True),
    "sdpa_ragged_nested_offsets": Attention(lengths=SELF, ragged="nested"),
    "sdpa_backward": Attention(backward=True),
    "sdpa_backward_causal_grouped_query": Attention(backward=True, io="BFLOAT16", heads=(4, 2), right=0),
    "sdpa_backward_padding": Attention(backward=True, tokens=(24, 48), lengths=CROSS),
    "sdpa_backward_ragged": Attention(backward=True, lengths=SELF, ragged="shared", right=0),
}
