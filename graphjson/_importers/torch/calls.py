"""Reads the arguments of PyTorch's operators as the calls that cuDNN would be given."""

from collections.abc import Callable, Mapping
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import torch

from graphjson._importers.torch.flex_calls import FlexForm
from graphjson._importers.torch.graphs import (
    MOST_ALIGNMENT,
    AttentionForm,
    ConvolutionForm,
    Direction,
    Operand,
    PackedBatch,
)
from graphjson._importers.torch.origins import is_compiled_for_training
from graphjson._verify.known_bugs.record import version_text

#: Tensors and numbers by their names in the graph. Packed attention has "cu_q" and "cu_k" in place of its offsets.
Values = dict[str, Any]
Arguments = Mapping[str, Any]

CUDNN = "cuDNN"
_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])
RELEASE = _MAJOR, _MINOR
_TYPES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT", torch.float64: "DOUBLE"}
_MOST_REMEMBERED = 4096
#: The names that different operators have for one argument.
_SYNONYMS = {
    "attn_bias": "bias", "attn_mask": "bias", "grad_out_": "grad_out", "lse": "logsumexp", "max_seqlen_q": "max_q",
    "max_seqlen_k": "max_k", "cum_seq_q": "cu_q", "cum_seq_k": "cu_k", "cu_seqlens_q": "cu_q", "cu_seqlens_k": "cu_k",
    "cu_seq_q": "cu_q", "cu_seq_k": "cu_k",
}  # fmt: skip
_UNSUPPORTED = ("seqused_k", "seqlen_k", "block_table", "alibi_slopes", "dropout_mask")


class NoGraph(Exception):
    """The call has no graph. The message names what kind of call it is."""


class Call(NamedTuple):
    #: All that decides the graph.
    form: AttentionForm | ConvolutionForm | FlexForm
    backend: str
    device: torch.device
    inputs: Values
    #: Picks the outputs from the operator's result.
    outputs: Callable[[Any], Values]
    #: Why PyTorch would not give it to cuDNN, where the form does not show that.
    obstacle: str | None = None
    #: Whether the tensors hold what the kernel reads and writes.
    has_values: bool = True

    def adds_bias(self) -> bool:
        """Returns whether this is a convolution whose result is seen only with its bias added."""
        return isinstance(self.form, ConvolutionForm) and "bias" in self.inputs


def usual_name(argument: str) -> str:
    return _SYNONYMS.get(argument, argument)


def operand_of(tensor: torch.Tensor) -> Operand:
    if tensor.dtype not in _TYPES:
        raise NoGraph(f"attention or a convolution in {tensor.dtype}")
    return Operand(_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride())


def as_batch(tensor: torch.Tensor, lead: tuple[int, ...]) -> torch.Tensor:
    """Returns [batch, heads, tokens, width] for an operand of the math backend, which broadcasts and takes any rank."""
    if tensor.dim() == 4 and tensor.shape[:1] == lead:
        return tensor
    tensor = tensor[(None,) * (max(len(lead), 1) + 3 - tensor.dim())]
    return tensor.expand(*lead or (1,), -1, -1, -1).flatten(0, -4)


def _attention(backend: str, a: Arguments, *, is_token_major: bool = False) -> list[Call]:
    """Reads any forward or backward operator. Those below the fused ones take [batch, tokens, heads, width]."""
    q, k = a["query"], a["key"]
    if q.is_nested:
        return []
    if unsupported := next((name for name in _UNSUPPORTED if a.get(name) is not None), None):
        raise NoGraph(f"attention with {unsupported}")
    is_packed = a.get("cu_q") is not None and a["cu_q"].numel() > 1
    lead = tuple(max((a[key].shape[:-3] for key in ("query", "key", "value")), key=lambda s: (len(s), s.numel())))

    def shaped(tensor: torch.Tensor) -> torch.Tensor:
        if is_packed:
            return tensor if tensor.dim() == 3 else tensor[0]
        return tensor.transpose(1, 2) if is_token_major else as_batch(tensor, lead)

    def stats(tensor: torch.Tensor) -> Values:
        if not is_packed:  # the efficient kernel pads its rows
            return {"Stats": tensor.flatten(2)[:, :, : inputs["Q"].size(2), None]}
        is_by_head = tensor.shape == (inputs["Q"].size(1), inputs["Q"].size(0))
        return {"Stats": tensor.t()[..., None]} if is_by_head else {}

    names = {"query": "Q", "key": "K", "value": "V", "out": "O", "grad_out": "DO"}
    inputs: Values = {name: shaped(a[key]) for key, name in names.items() if key in a}
    if not (q.numel() and k.numel()):
        return []
    if (bias := a.get("bias")) is not None:
        if bias.dim() == 2:
            bias = bias.expand(inputs["Q"].size(0), 1, -1, -1)
        inputs["bias"] = bias if bias.dim() == 4 and len(lead) == 1 else as_batch(bias, lead)
    if is_packed:
        inputs |= {"cu_q": a["cu_q"], "cu_k": a["cu_q"] if a["cu_k"] is None else a["cu_k"]}
    window, is_bottom_right = _window(backend, a)
    if is_bottom_right and not is_packed and inputs["Q"].size(2) == inputs["K"].size(2):
        is_bottom_right = False
    is_backward = "DO" in inputs
    form = AttentionForm(
        RELEASE,
        operand_of(inputs["Q"]),
        operand_of(inputs["K"]),
        operand_of(inputs["V"]),
        bias=None if bias is None else operand_of(inputs["bias"]),
        do=operand_of(inputs["DO"]) if is_backward else None,
        dropout=a.get("dropout_p", 0.0),
        window=window,
        is_bottom_right=is_bottom_right,
        has_stats=is_backward or a.get("compute_log_sumexp", is_packed or _is_for_training(q, k, a["value"])),
        packing=PackedBatch(a["cu_q"].numel() - 1, a["max_q"], a["max_k"]) if is_packed else None,
    )
    inputs["Attn_scale"] = q.size(-1) ** -0.5 if a["scale"] is None else a["scale"]
    if is_backward:
        inputs |= stats(a["logsumexp"])
        if backend == CUDNN and form.dropout:
            inputs |= {"Seed": a["philox_seed"], "Offset": a["philox_offset"]}

    def outputs(results: Any) -> Values:
        if is_backward:
            return {name: shaped(each) for name, each in zip(("dQ", "dK", "dV"), results, strict=False)}
        found = {"O": shaped(results[0])} | (stats(results[1]) if form.has_stats and backend != "math" else {})
        return found | ({"Seed": results[6], "Offset": results[7]} if backend == CUDNN and form.dropout else {})

    obstacle = None
    if bias is not None and bias.requires_grad:
        obstacle = "its mask needs a gradient"
    elif not is_packed and not (q.dim() == k.dim() == 4 and q.size(0) == k.size(0)):
        obstacle = "its Q, K and V do not have four axes and one batch size"
    return [Call(form, backend, q.device, inputs, outputs, obstacle)]


def _window(backend: str, a: Arguments) -> tuple[tuple[int | None, int | None], bool]:
    """Returns the keys seen on each side of the diagonal, and whether that ends at the last key."""
    if "custom_mask_type" in a:
        size = a["window_size"]
        return (size - 1 if size else None, 0 if a["custom_mask_type"] else None), a["custom_mask_type"] == 2
    sides = a.get("window_size") or (a.get("window_size_left"), a.get("window_size_right"))
    before, after = (None if side is None or side < 0 else side for side in sides)
    window = before, 0 if a["is_causal"] else after
    return window, backend in ("flash", "varlen") and window != (None, None)


def _is_for_training(*tensors: torch.Tensor) -> bool:
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in tensors)
    return is_compiled_for_training()


def _convolution(a: Arguments) -> list[Call]:
    x, w, is_transposed = a["input"], a["weight"], a["transposed"]
    if x.layout != torch.strided or w.layout != torch.strided:
        raise NoGraph(f"a convolution in the layout {x.layout}")
    if not (x.numel() and w.numel()):
        return []
    axes = w.dim() - 2
    padding, stride, dilation, extra = (
        tuple((list(a[key]) * axes)[:axes]) for key in ("padding", "stride", "dilation", "output_padding")
    )
    reaches = (d * (n - 1) + 1 - 2 * p for d, n, p in zip(dilation, w.shape[2:], padding, strict=True))
    steps = zip(x.shape[2:], reaches, stride, extra or (0,) * axes, strict=True)
    extents = [(n - 1) * s + reach + e if is_transposed else (n - reach) // s + 1 for n, reach, s, e in steps]
    y_dim = (x.size(0), w.size(1) * a["groups"] if is_transposed else w.size(0), *extents)

    def call(direction: Direction, given: Values, made: str, pick: Callable[[Any], Any]) -> Call:
        """The roles are those of PyTorch's own x, w and y. Only x and w decide the layout."""
        operands = {"x": operand_of(x), "w": operand_of(w), "y": operand_of(x)._replace(dim=y_dim, stride=())}
        alignments = {role: _alignment(tensor) for role, tensor in given.items()} | {made: MOST_ALIGNMENT}
        roles = "ywx" if is_transposed else "xwy"
        first, second, third = (operands[role]._replace(alignment=alignments[role]) for role in roles)
        form = ConvolutionForm(direction, first, second, third, padding, stride, dilation)
        name_of = {roles["XWY".index(name[-1])]: name for name in form.names()}
        inputs = {name_of[role]: tensor for role, tensor in given.items()}
        backend = _convolution_backend(form, a)
        if made == "y" and a["bias"] is not None and backend != CUDNN:
            inputs["bias"] = a["bias"]
        return Call(form, backend, x.device, inputs, lambda result: {name_of[made]: pick(result)})

    if (dy := a.get("grad_output")) is None:
        return [call("dgrad" if is_transposed else "fprop", {"x": x, "w": w}, "y", lambda y: y)]
    calls = []
    if a["output_mask"][0]:
        calls.append(call("fprop" if is_transposed else "dgrad", {"y": dy, "w": w}, "x", lambda found: found[0]))
    if a["output_mask"][1]:
        calls.append(call("wgrad", {"x": x, "y": dy}, "w", lambda found: found[1]))
    return calls


def _alignment(tensor: torch.Tensor) -> int:
    return gcd(int(tensor.storage_offset()) * tensor.element_size(), MOST_ALIGNMENT)


_backends: dict[object, str] = {}


def _convolution_backend(form: ConvolutionForm, a: Arguments) -> str:
    x = a["input"]
    if not x.is_cuda:
        return str(x.device.type)
    if (key := (form, torch.backends.cudnn.enabled)) not in _backends:
        if len(_backends) > _MOST_REMEMBERED:
            _backends.clear()
        geometry = (a[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
        name = torch._C._select_conv_backend(x, a["weight"], None, *geometry).name
        _backends[key] = CUDNN if name.startswith("Cudnn") else name
    return _backends[key]


def _packed_without_a_gpu(a: Arguments) -> list[Call]:
    """On a GPU, the operator goes on to one that names its backend."""
    return _attention("varlen", a) if a["query"].is_meta else []


CallReader = Callable[[Arguments], list[Call]]

MATH = "aten::_scaled_dot_product_attention_math"
VARLEN_MODULE = "torch.nn.attention.varlen"
VARLEN: dict[str, CallReader] = {f"torch_attn::_varlen_attn{end}": _packed_without_a_gpu for end in ("", "_backward")}
READERS: dict[str, CallReader] = {
    **{f"aten::{name}": _convolution for name in ("convolution", "_convolution", "convolution_backward")},
    **{
        f"aten::_scaled_dot_product_{name}{end}": partial(_attention, backend)
        for name, backend in (
            ("cudnn_attention", CUDNN),
            ("flash_attention", "flash"),
            ("efficient_attention", "efficient"),
            ("flash_attention_for_cpu", "cpu flash"),
        )
        for end in ("", "_backward")
    },
    **{
        f"aten::_{backend.lower()}_attention_{end}": partial(_attention, backend, is_token_major=backend != CUDNN)
        for backend in (CUDNN, "flash", "efficient")
        for end in ("forward", "backward")
    },
    MATH: partial(_attention, "math"),
}
#: These return a convolution before PyTorch adds its bias.
BEFORE_BIAS = "aten::cudnn_convolution", "aten::cudnn_convolution_transpose"
#: Operators that have no reader. Each is reported unless it calls one that has.
UNREAD = {
    **dict.fromkeys(BEFORE_BIAS, "a direct call of torch.cudnn_convolution"),
    "aten::cudnn_convolution_relu": "torch.cudnn_convolution_relu",
    "aten::cudnn_convolution_add_relu": "torch.cudnn_convolution_add_relu",
    "aten::_native_multi_head_attention": "the fast path of nn.MultiheadAttention, which has kernels of its own",
    "aten::_flash_attention_forward.quantized": "FP8 flash attention",
    "aten::_flash_attention_forward_no_dropout_inplace": "varlen_attn_out",
    "aten::_scaled_dot_product_fused_attention_overrideable": "attention on another vendor's device",
    "aten::_scaled_dot_product_attention_math_for_mps": "attention on another vendor's device",
    "mkldnn::_convolution_pointwise": "a convolution that torch.compile has fused",
    "mkldnn::_convolution_pointwise.binary": "a convolution that torch.compile has fused",
    "mkldnn::_convolution_pointwise_.binary": "a convolution that torch.compile has fused",
}


def describe_run(call: Call) -> dict[str, Any]:
    """Returns what a document records of the program that made the call."""
    run = {"version": str(torch.__version__), "backend": call.backend, "device": call.device.type}
    if call.device.type != "cuda":
        return {"pytorch": run}
    gpu = torch.cuda.get_device_properties(call.device)
    record: dict[str, Any] = {"pytorch": run | {"gpu": gpu.name}, "sm_version": 10 * gpu.major + gpu.minor}
    if call.backend == CUDNN and (number := torch._C._cudnn.getVersionInt()):
        record["cudnn_version"] = version_text(number)
    return record
