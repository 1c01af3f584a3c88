"""Writes repro_torch.py, which makes a captured call through PyTorch's own functions."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.ragged import packing, token_stride
from graphjson._arrays.rounding import Arrays
from graphjson._debug.repro.data import Buffer
from graphjson._debug.repro.script import dict_entries, indented, template
from graphjson._debug.repro.source import Code, call_lines, literal
from graphjson._ir import Graph, Node, Tensor
from graphjson._serde.provenance import provenance

_BACKENDS = {
    "flash": "FLASH_ATTENTION", "cpu flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "math": "MATH",
}  # fmt: skip
_DENSE_PORTS = {"Q", "K", "V", "O", "dO", "Stats", "Attn_scale", "Bias", "Seed", "Offset"}
_PACKED_PORTS = {"Q", "K", "V", "O", "dO", "Stats", "Attn_scale", "SEQ_LEN_Q", "SEQ_LEN_KV"}
_TYPES = ("HALF", "BFLOAT16", "FLOAT", "DOUBLE", "INT32", "INT64")
#: The first PyTorch whose `varlen_attn` takes a scale and a window.
_FIRST_WITH_VARLEN = (2, 11)


class NoSuchCall(Exception):
    """No function of PyTorch's makes the graph. The message says why."""


def pytorch_run(graph: Graph) -> Mapping[str, str] | None:
    """Returns what `capture` recorded of the program, if the graph comes from a call of PyTorch's."""
    run = provenance(graph).get("pytorch")
    is_whole = isinstance(run, dict) and all(isinstance(run.get(key), str) for key in ("version", "backend", "device"))
    return run if is_whole else None


def torch_script(graph: Graph, inputs: Arrays, outputs: list[Buffer], run: Mapping[str, str]) -> str:
    writer, node = _Writer(graph, inputs, run), graph.nodes[0]
    if not inputs or any(tensor.data_type not in _TYPES for tensor in inputs_of(graph)):
        raise NoSuchCall("it has no data that PyTorch reads")
    if node.tag in ("SDPA", "SDPA_BWD") and len(graph.nodes) == 1:
        results = writer.attention(node)
    elif node.tag in ("CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD"):
        results = writer.convolution(node, graph.nodes[1:])
    else:
        raise NoSuchCall("the graph is no longer one attention or one convolution")
    shown = {writer.keys[tensor]: Code(value) for tensor, value in results.items()}
    has_run = run["device"] != "meta"
    return template("torch_script.py.txt").substitute(
        unjudged=dict_entries({each.key: each.skipped for each in outputs if each.skipped and each.key in shown}),
        body=indented([*writer.lines, f"return {{{dict_entries(shown)}}}"]),
        verdict=template("verdict.py.txt").template.replace("    import torch\n\n", ""),
        device=literal(run["device"] if has_run else "cuda"),
        backend=literal(_BACKENDS.get(run["backend"] if has_run else "", "CUDNN_ATTENTION")),
    )


class _Writer:
    def __init__(self, graph: Graph, inputs: Arrays, run: Mapping[str, str]) -> None:
        self._inputs, self._run, self.keys, self.lines = inputs, run, keys_of(graph), list[str]()

    def _given(self, variable: str, tensor: Tensor, lengths: list[int] | None = None, end: str = "") -> Code:
        if tensor not in self._inputs or bool(tensor.ragged_offset) != bool(lengths):
            raise NoSuchCall("the graph's inputs are no longer those of the call")
        shape, stride = tensor.dim, tensor.stride
        if lengths:
            if packing(tensor, self._inputs).starts != [n * token_stride(tensor) for n in (0, *accumulate(lengths))]:
                raise NoSuchCall("its sequences have gaps between them")
            shape, stride = (sum(lengths), shape[1], shape[3]), (stride[2], stride[1], stride[3])
        self.lines.append(f"{variable} = given({literal(self.keys[tensor])}, {shape}, {stride}){end}")
        return Code(variable)

    def attention(self, node: Node) -> dict[Tensor, str]:
        op: Any = node.op
        is_packed = node["Q"].ragged_offset is not None
        if not node.inputs.keys() <= (_PACKED_PORTS if is_packed else _DENSE_PORTS) or op.alibi_mask:
            raise NoSuchCall("PyTorch's attention lacks one of its features")
        sides = [node.inputs.get(port) for port in ("SEQ_LEN_Q", "SEQ_LEN_KV")]
        queries, keys = (self._inputs[side].ravel().tolist() if side in self._inputs else None for side in sides)
        tracked = ".requires_grad_()" * ("Stats" in node)  # only then does PyTorch ask for Stats
        operands = [self._given(p.lower(), node[p], queries if p == "Q" else keys, tracked) for p in "QKV"]
        scale = node.inputs.get("Attn_scale")
        value = (scale.scalar.value if scale.scalar else self._inputs[scale].item()) if scale else op.attn_scale_value
        options: dict[str, object] = {"scale": 1.0 if value is None else float(value)}
        options |= {"enable_gqa": True} if node["Q"].dim[1] != node["K"].dim[1] else {}
        if queries and keys:
            self._packed(node, operands, queries, keys, options)
        else:
            self._dense(node, operands, options)
        if not op.is_backward:
            return {node["O"]: "o"}
        self.lines.append(f"o.backward({self._given('do', node['dO'], queries)})")
        return {node[f"d{port}"]: f"{port.lower()}.grad" for port in "QKV"}

    def _dense(self, node: Node, operands: list[Code], options: dict[str, object]) -> None:
        op: Any = node.op
        if op.left_bound is not None or op.right_bound or (op.right_bound == 0 and "Bias" in node):
            raise NoSuchCall("scaled_dot_product_attention has no such mask")
        if "Bias" in node:
            options["attn_mask"] = self._given("mask", node["Bias"])
        if op.right_bound == 0 and op.diagonal_alignment == "BOTTOM_RIGHT":
            self.lines.append("from torch.nn.attention.bias import causal_lower_right")
            options["attn_mask"] = Code("causal_lower_right(q.size(2), k.size(2))")
        elif op.right_bound == 0:
            options["is_causal"] = True
        options |= {"dropout_p": float(op.dropout_probability)} if op.dropout_probability else {}
        self.lines += call_lines("o = torch.nn.functional.scaled_dot_product_attention", operands, options)

    def _packed(
        self, node: Node, operands: list[Code], queries: list[int], keys: list[int], options: dict[str, object]
    ) -> None:
        op: Any = node.op
        release = tuple(int(part) for part in self._run["version"].split(".")[:2] if part.isdecimal())
        window = (-1 if op.left_bound is None else op.left_bound - 1, -1 if op.right_bound is None else op.right_bound)
        is_top_left = window != (-1, -1) and op.diagonal_alignment == "TOP_LEFT" and queries != keys
        if release < _FIRST_WITH_VARLEN or is_top_left or (self._run["backend"] == "cuDNN" and window != (-1, -1)):
            raise NoSuchCall("varlen_attn cannot make this call")
        self.lines.append("from torch.nn.attention.varlen import varlen_attn")
        for name, lengths in (("cu_q", queries), ("cu_k", keys)):
            where = {"dtype": Code("torch.int32"), "device": Code("device")}
            self.lines += call_lines(f"{name} = torch.tensor", [[0, *accumulate(lengths)]], where)
        bounds = Code("cu_q"), Code("cu_k"), node["Q"].dim[2], node["K"].dim[2]
        self.lines += call_lines("o = varlen_attn", [*operands, *bounds], options | {"window_size": window})

    def convolution(self, node: Node, others: list[Node]) -> dict[Tensor, str]:
        op: Any = node.op
        tensors = {port[-1]: tensor for port, tensor in (node.inputs | node.outputs).items()}
        (result,) = node.outputs.values()
        if op.pre_padding != op.post_padding or op.math_mode != "CROSS_CORRELATION":
            raise NoSuchCall("PyTorch has no such convolution")
        for role, tensor in tensors.items():
            if tensor is not result:
                self._given(role.lower(), tensor)
            elif role != "Y":  # only its shape and layout are read
                self.lines.append(f"{role.lower()} = y.new_empty_strided({tensor.dim}, {tensor.stride})")
        bias = None
        if others:
            added = [tensor for tensor in others[0].inputs.values() if tensor is not result]
            if len(others) > 1 or others[0].op.mode_name() != "ADD" or len(added) != 1 or not result.is_virtual:
                raise NoSuchCall("the graph is no longer one convolution")
            bias, (result,) = self._given("bias", added[0]), others[0].outputs.values()
        groups = tensors["X"].dim[1] // tensors["W"].dim[1]
        geometry = op.stride, op.pre_padding, op.dilation, False, (0,) * len(op.stride), groups
        x, w, y = map(Code, "xwy")
        if node.tag == "CONV_FPROP":
            self.lines += call_lines(
                "result = torch.convolution", (x, w, Code("bias.flatten()") if bias else None, *geometry)
            )
            return {result: "result"}
        wanted = [node.tag == "CONV_DGRAD", node.tag == "CONV_WGRAD", False]
        self.lines += call_lines("dx, dw, _ = torch.ops.aten.convolution_backward", (y, x, w, None, *geometry, wanted))
        return {result: ("dx" if wanted[0] else "dw") + " + bias" * bool(bias)}
