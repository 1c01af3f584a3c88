"""Judges anyone's attention kernel in one call. It only builds a graph from the call's words, and compares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphjson._api import dump
from graphjson._arrays.host_arrays import as_numpy, is_torch
from graphjson._arrays.rounding import Array, is_whole
from graphjson._arrays.tensor_files import write_tensors
from graphjson._builder.graph import Graph
from graphjson._checking import compare
from graphjson._compare.result import CheckResult
from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules import attention, structure
from graphjson._ir import Tensor
from graphjson._ir.arguments import graph_error, integer, require_known, wrong_value
from graphjson._os.files import StrPath
from graphjson._serde.originals import require_replaceable

_LAYOUTS = ("BHSD", "BSHD", "THD")
_TYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True, repr=False)
class AttentionResult(CheckResult):
    """The verdict of `compare_attention`, with what it was reached on.

    Attributes:
        graph: The graph that the call's arguments describe.
        tensors: Its inputs and the kernel's outputs, as NumPy arrays by name.
    """

    __module__ = "graphjson"

    graph: Graph = field(kw_only=True)
    tensors: Mapping[str, Array] = field(kw_only=True)

    def save(self, path: StrPath) -> None:
        """Writes the graph to `path`, and the tensors beside it as a .safetensors file, for `reduce` and `repro`."""
        require_replaceable(tensors := Path(path).with_suffix(".safetensors"))
        if tensors == Path(path):
            raise wrong_value("path", str(path), "the name of the graph's file, such as case.json")
        dump(self.graph, path)
        write_tensors(tensors, self.tensors)


def compare_attention(
    out: Any, q: Any, k: Any, v: Any, *, layout: Literal["BHSD", "BSHD", "THD"],
    causal: bool = False, window: tuple[int | None, int | None] | None = None,
    diagonal: Literal["top_left", "bottom_right"] | None = None,
    scale: float | None = None, softcap: float | None = None, bias: Any = None, mask: Any = None, sinks: Any = None,
    score_mod: Callable[..., Any] | None = None, mask_mod: Callable[..., Any] | None = None,
    cu_seqlens: Any = None, cu_seqlens_k: Any = None, seqlens_q: Any = None, seqlens_k: Any = None,
    page_table: Any = None, dropout_p: float = 0.0, dropout_mask: Any = None,
    lse: Any = None, lse_layout: Literal["BHS", "BSH", "HT", "TH"] | None = None,
    dout: Any = None, dq: Any = None, dk: Any = None, dv: Any = None, dbias: Any = None, dsinks: Any = None,
    sample: bool = False,
) -> AttentionResult:  # fmt: skip
    """Compares the results of any attention kernel with the reference. Arrays are PyTorch's or NumPy's.

    The scores pass through `scale`, `softcap`, `score_mod`, `bias` and the masks, in that order. Query head h uses key
    head `h // (heads // key heads)`. Each of `out`, `lse` and the gradients is judged if it is given.

    Args:
        out: The kernel's output, or None.
        q: The queries, in float16, bfloat16 or float32. An array in float64 is rounded to float32.
        k: The keys, or with `page_table` their pages.
        v: The values, likewise.
        layout: The order of the axes of these and of their gradients: batch, heads, sequence and head size, or "THD"
            for packed tokens. Pages are laid out as "BHSD" if the queries are, and otherwise as "BSHD".
        causal: Whether a query sees no key past the diagonal.
        window: How many keys a query sees before and after the one on the diagonal, as FlashAttention's `window_size`.
            None or -1 is no limit.
        diagonal: The corner that the diagonal starts from. It is needed only where the lengths differ: PyTorch has
            "top_left", and FlashAttention has "bottom_right".
        scale: The factor of the scores; by default 1 / sqrt(head size).
        softcap: Turns each score s into softcap * tanh(s / softcap). None or 0 is no cap.
        bias: Is added to the scores. It broadcasts to [batch, heads, queries, keys], whatever the layout.
        mask: Booleans that broadcast likewise. True lets a query see a key, as in `scaled_dot_product_attention`.
        sinks: A logit for each head, which joins the softmax's denominator.
        score_mod: FlexAttention's `score_mod(score, b, h, q_idx, kv_idx)`. Indices count within each sequence.
        mask_mod: FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`.
        cu_seqlens: For "THD", the first token of each sequence, and then the end.
        cu_seqlens_k: The same for the keys, where they differ.
        seqlens_q: The queries that each sequence uses; by default all. Results past them are not judged.
        seqlens_k: The keys that each sequence uses; by default all. Pages need it.
        page_table: The pages of each sequence, as [batch, pages].
        dropout_p: The probability of dropout. Without `dropout_mask`, only the output's statistics can be judged.
        dropout_mask: True where dropout kept a weight. It broadcasts as `bias` does.
        lse: The kernel's natural log-sum-exp of each row of scores.
        lse_layout: The order of its axes, where its shape does not tell.
        dout: The gradient of the output, which the other gradients need.
        dq: The kernel's gradient of `q`.
        dk: That of `k`.
        dv: That of `v`.
        dbias: That of `bias`.
        dsinks: That of `sinks`.
        sample: As for `compare`.

    Returns:
        The verdict, with the graph and the tensors. A mismatch raises nothing: use `result.assert_matches()`.

    Raises:
        GraphError: The arguments do not fit each other, or leave open something on which libraries differ.
    """
    require_known("layout", layout, _LAYOUTS)
    gradients = {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias, "dsinks": dsinks}
    is_backward = any(array is not None for array in gradients.values())
    for is_missing, message in (
        (out is None and lse is None and not is_backward, "there is nothing to judge: give out, lse or a gradient"),
        (is_backward and dout is None, "the gradients need dout, the gradient of the output"),
        (dout is not None and not is_backward, "dout is given, but no gradient to judge: give dq, dk or dv"),
        (is_backward and page_table is not None, "attention over pages has no gradients"),
        (dbias is not None and bias is None, "dbias needs bias"),
        (dsinks is not None and sinks is None, "dsinks needs sinks"),
        (dropout_mask is not None and not 0 < dropout_p < 1, "dropout_mask needs a dropout_p between 0 and 1"),
        ((layout == "THD") != (cu_seqlens is not None), 'cu_seqlens and layout="THD" need each other'),
        (cu_seqlens_k is not None and cu_seqlens is None, "cu_seqlens_k needs cu_seqlens"),
        (page_table is not None and seqlens_k is None and cu_seqlens_k is None, "page_table needs seqlens_k"),
    ):
        if is_missing:
            raise _unclear(message)
    case = _Case(layout)
    operands = case.add_operands(q, k, v, cu_seqlens, cu_seqlens_k, is_paged=page_table is not None)
    options = case.add_lengths(operands, seqlens_q, seqlens_k, page_table)
    options |= _band(causal, window, diagonal, case.lengths_differ)
    options |= {"attn_scale": 1 / math.sqrt(operands[0].dim[3]) if scale is None else float(scale)}
    options |= {"softcap": softcap or None} | case.add_dropout(dropout_p, dropout_mask)
    if sinks is not None:
        options["sink_token"] = case.add_input("sinks", as_numpy(sinks).astype(np.float32).reshape(1, -1, 1, 1))
    flex = _flex(score_mod, mask_mod, q, is_backward) if score_mod or mask_mod else None
    options |= case.add_bias(bias, mask, flex and flex.score_mod)
    try:
        options["data_type"] = operands[0].data_type if out is None else _stored_type(out)
        o, stats = case.graph.sdpa(*operands, generate_stats=is_backward or lse is not None, **options)
        case.add_result("out", o, out, like="q")
        if lse is not None:
            case.add_lse(stats, lse, lse_layout)
        if is_backward:
            options["score_mod_bprop"] = flex and flex.score_mod_bprop
            case.add_backward([*operands, o, case.add_data("dout", dout, like="q"), stats], options, gradients)
    except ValueError as error:
        if flex is None or isinstance(error, GraphError):
            raise
        raise graph_error(attention.SCORE_MOD_STEPS, str(error)) from None
    case.inputs |= {name: as_numpy(table) for name, table in flex.tables.items()} if flex else {}
    found = compare(case.graph, case.outputs, inputs=case.inputs, sample=sample)
    notes = (*found.notes, *case.notes)
    return AttentionResult(found.outputs, notes, graph=case.graph, tensors=case.inputs | case.outputs)


def _unclear(message: str, help: str = "Correct the arguments.") -> GraphError:
    return graph_error(structure.WRONG_VALUE, message, help)


def _flex(score_mod: Any, mask_mod: Any, q: Any, with_gradient: bool) -> Any:
    from graphjson._importers.torch.flex import FlexCallbacks

    device, mask_mod = q.device if is_torch(q) else "cpu", getattr(mask_mod, "mask_mod", mask_mod)  # or a BlockMask
    try:
        return FlexCallbacks(score_mod, mask_mod, device, with_gradient=with_gradient, may_tabulate=True)
    except ValueError as error:
        raise graph_error(attention.SCORE_MOD_STEPS, str(error)) from None


def _band(causal: bool, window: Any, diagonal: str | None, lengths_differ: bool) -> dict[str, Any]:
    if not isinstance(causal, bool | np.bool_):
        raise wrong_value("causal", causal, "True or False; diagonal gives the corner")
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        help = (
            "For n keys that include the query's own, as in Transformers and cuDNN, give window=(n - 1, 0). "
            "For n keys before it, as in FlashAttention, give window=(n, 0)."
        )
        raise _unclear(f"window is {window!r}, and libraries differ on what a window that is no pair covers", help)
    left, right = (None if side is None or integer("window", side) == -1 else int(side) for side in window or (-1, -1))
    if min(left or 0, right or 0) < 0:
        raise wrong_value("window", window, "two numbers of keys, each of which may be None or -1")
    if diagonal is not None:
        require_known("diagonal", diagonal, ("top_left", "bottom_right"))
    if not causal and left is None and right is None:
        return {}
    if lengths_differ and diagonal is None:
        help = 'Give diagonal="top_left", as PyTorch has it, or diagonal="bottom_right", as FlashAttention has it.'
        raise _unclear("there are not as many queries as keys, and libraries differ on where the diagonal lies", help)
    corner = str(diagonal).upper() if lengths_differ else "TOP_LEFT"
    bounds = {"left_bound": None if left is None else left + 1, "right_bound": 0 if causal else right}
    return bounds | {"diagonal_alignment": corner}


class _Case:
    """Builds the graph, and keeps each of the caller's arrays under its tensor's name and in its order of axes."""

    def __init__(self, layout: str) -> None:
        self.layout, self.graph = layout, Graph()
        self.inputs: dict[str, Array] = {}
        self.outputs: dict[str, Array] = {}
        self.notes: list[str] = []
        self.lengths_differ = False
        #: For packed "q" and "k", the offsets and the length of each sequence.
        self._packing: dict[str, tuple[Tensor, Array]] = {}

    def add_input(self, name: str, array: Array, layout: Any = None) -> Tensor:
        self.inputs[name] = array
        return self.graph.tensor(array.shape, name, data_type=array.dtype, layout=layout)

    def _reals(self, name: str, given: Any) -> Array:
        if (array := as_numpy(given)).dtype == np.float64:
            self.notes.append(f"{name} was rounded from float64 to float32")
            return array.astype(np.float32)
        if array.dtype.name not in _TYPES:
            help = "Give a boolean mask as mask=. For FP8, build the graph with Graph.sdpa_fp8 and call compare."
            raise _unclear(f"{name} is {array.dtype}, but must be float16, bfloat16, float32 or float64", help)
        return array

    def _data(self, name: str, given: Any, layout: str) -> Array:
        if (array := self._reals(name, given)).ndim != len(layout):
            raise _unclear(f"{name} has shape {list(array.shape)}, but the layout {layout} has {len(layout)} axes")
        return array.swapaxes(1, 2) if layout == "BSHD" else array

    def add_data(self, name: str, given: Any, like: str, layout: str = "") -> Tensor:
        layout = layout or self.layout
        array = self._data(name, given, layout)
        if layout != "THD":
            return self.add_input(name, array, "BSHD" if layout == "BSHD" else None)
        # cuDNN takes ragged tensors as they are, which `repro` needs, and does not know packed views.
        (offsets, lengths), (_, heads, width), self.inputs[name] = self._packing[like], array.shape, array
        dim = len(lengths), heads, max(1, int(lengths.max())), width
        return self.graph.tensor(
            dim, name, data_type=array.dtype, ragged_offset=offsets, ragged_offset_multiplier=heads * width
        )

    def add_operands(self, q: Any, k: Any, v: Any, of_queries: Any, of_keys: Any, *, is_paged: bool) -> list[Tensor]:
        for side, name, given in (("q", "cu_seqlens", of_queries), ("k", "cu_seqlens_k", of_keys)):
            if given is not None:
                if len(totals := _integers(name, given, 1)) < 2:
                    raise wrong_value(name, totals.tolist(), "the first token of each sequence, and then the end")
                is_read = side == "q" or not is_paged
                self._packing[side] = self.add_input(name, totals) if is_read else Tensor(), np.diff(totals)
        if of_queries is not None and of_keys is None and not is_paged:
            if len(q) != len(k):
                raise _unclear(f"q has {len(q)} tokens and k has {len(k)}, so the keys need cu_seqlens_k")
            self._packing["k"] = self._packing["q"]
        layout = "BSHD" if is_paged and self.layout == "THD" else self.layout
        return [self.add_data("q", q, "q"), self.add_data("k", k, "k", layout), self.add_data("v", v, "k", layout)]

    def add_lengths(self, operands: list[Tensor], of_queries: Any, of_keys: Any, page_table: Any) -> dict[str, Any]:
        batch, lengths, options = operands[0].dim[0], [], dict[str, Any]()
        for side, given, tensor in zip("qk", (of_queries, of_keys), operands, strict=False):
            whole = self._packing[side][1] if side in self._packing else np.full(batch, tensor.dim[2], np.int32)
            lengths.append(whole if given is None else _integers(f"seqlens_{side}", given, 1))
            if len(lengths[-1]) != batch:
                raise _unclear(f"the batch has {batch} sequences, but {side} has {len(lengths[-1])} lengths")
        self.lengths_differ = not np.array_equal(lengths[0], lengths[1])
        if self._packing or of_queries is not None or of_keys is not None:
            for port, name, each in zip(("seq_len_q", "seq_len_kv"), ("seqlens_q", "seqlens_k"), lengths, strict=True):
                options[port] = self.add_input(name, each.reshape(-1, 1, 1, 1))
        if page_table is not None:
            table = self.add_input("page_table", _integers("page_table", page_table, 2)[:, None, :, None])
            options |= {"page_table_k": table, "page_table_v": table}
        return options

    def add_bias(self, bias: Any, mask: Any, score_mod: Any) -> dict[str, Any]:
        """A mask alone becomes the bias, so that the graph is plain attention."""
        if mask is not None and (mask := _over_scores("mask", as_numpy(mask))).dtype != bool:
            help = "Give an additive mask as bias=, and one of ones and zeros as mask=(mask != 0)."
            raise _unclear(f"mask is {mask.dtype}, but must be boolean", help)
        dtype = self.inputs["q"].dtype
        if bias is None and mask is not None:
            array = np.where(mask, dtype.type(0), dtype.type(-math.inf))
            return {"bias": self.add_input("mask", array), "score_mod": score_mod}
        options = (
            {} if bias is None else {"bias": self.add_input("bias", _over_scores("bias", self._reals("bias", bias)))}
        )
        if mask is None:
            return options | {"score_mod": score_mod}
        keep = self.add_input("mask", mask.astype(dtype))

        def masked(g: Graph, scores: Tensor) -> Tensor:
            return g.binary_select(score_mod(g, scores) if score_mod else scores, -math.inf, keep)

        return options | {"score_mod": masked}

    def add_dropout(self, probability: float, mask: Any) -> dict[str, Any]:
        if mask is None:
            return {"dropout_probability": probability, "seed": 0, "offset": 0} if probability else {}
        if (kept := _over_scores("dropout_mask", as_numpy(mask))).dtype != bool:
            raise _unclear(f"dropout_mask is {kept.dtype}, but must be boolean, and true where a weight was kept")
        tensor = self.add_input("dropout_mask", kept.astype(self.inputs["q"].dtype))
        return {"dropout_mask": tensor, "dropout_scale": 1 / (1 - probability)}

    def add_result(self, name: str, result: Tensor, given: Any, like: str) -> None:
        """Makes the result an output if the kernel's is given."""
        if given is not None:
            self._output(name, result, self._data(name, given, self.layout), like)

    def _output(self, name: str, result: Tensor, array: Array, like: str) -> None:
        wanted = (len(self.inputs[like]), *result.dim[1::2]) if self.layout == "THD" else result.dim
        if array.shape != wanted:
            order = (0, 2, 1, 3) if self.layout == "BSHD" else range(array.ndim)
            shapes = [[shape[axis] for axis in order] for shape in (array.shape, wanted)]
            raise _unclear(f"{name} has shape {shapes[0]}, but q, k and v in the layout {self.layout} give {shapes[1]}")
        self.graph.output(result, name, data_type=array.dtype)
        self.outputs[name] = array

    def add_lse(self, stats: Any, given: Any, layout: str | None) -> None:
        array, own = self._reals("lse", given).astype(np.float32), "TH" if self.layout == "THD" else "BHS"
        extents = dict(zip(own, self.inputs["q"].shape, strict=False))
        orders = ("HT", "TH") if self.layout == "THD" else ("BHS", "BSH")
        if layout is not None:
            require_known("lse_layout", layout, orders)
        shapes = {order: tuple(map(extents.get, order)) for order in ([layout] if layout else orders)}
        fits = [order for order, shape in shapes.items() if array.shape in (shape, (*shape, 1))]
        if not fits:
            wanted = " or ".join(str(list(shape)) for shape in shapes.values())
            raise _unclear(f"lse has shape {list(array.shape)}, but must have {wanted}")
        if len(fits) > 1 and extents["H"] > 1 and self.layout != "BHSD":
            help = f'Give lse_layout="{fits[0]}" or "{fits[1]}".'
            raise _unclear("there are as many heads as tokens, and libraries differ on the order of lse's axes", help)
        ordered = array.reshape(array.shape[: len(own)]).transpose([fits[0].index(axis) for axis in own])
        self._output("lse", stats, ordered[..., None], "q")

    def add_backward(self, operands: list[Any], options: dict[str, Any], given: Mapping[str, Any]) -> None:
        """Adds a backward node that reads the reference's output and statistics, and not the kernel's."""
        for name, port, of in (("dbias", "dbias", "bias"), ("dsinks", "dsink_token", "sinks")):
            if given[name] is not None:
                array, shape = self._reals(name, given[name]), self.inputs[of].shape
                if [n for n in array.shape if n > 1] != [n for n in shape if n > 1]:
                    raise _unclear(f"{name} has shape {list(array.shape)}, which is not that of {of}")
                self.outputs[name] = array.reshape(shape)
                options[port] = self.graph.tensor(shape, name, data_type=array.dtype)
        first = next((given[name] for name in ("dq", "dk", "dv") if given[name] is not None), self.inputs["q"])
        options["data_type"] = _stored_type(first)
        for name, result in zip("qkv", self.graph.sdpa_backward(*operands, **options), strict=True):
            self.add_result(f"d{name}", result, given[f"d{name}"], like=name)


def _stored_type(array: Any) -> Any:
    """Returns the type for the node to round a result to, without copying the kernel's array from its device."""
    name = str(getattr(array, "dtype", "")).removeprefix("torch.")
    return {"float16": "HALF", "bfloat16": "BFLOAT16"}.get(name, "FLOAT")


def _integers(name: str, given: Any, rank: int) -> Array:
    array = as_numpy(given)
    if array.ndim != rank or not is_whole(array) or (array != array.astype(np.int32)).any():
        raise wrong_value(name, array, f"{'a vector' if rank == 1 else 'a matrix'} of integers that fit in 32 bits")
    return array.astype(np.int32)


def _over_scores(name: str, array: Array) -> Array:
    if array.ndim > 4:
        raise wrong_value(name, array, "an array that broadcasts to [batch, heads, queries, keys]")
    return array.reshape((1, 1, 1, 1, *array.shape)[-4:])
