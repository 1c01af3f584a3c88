"""Writes the body of a script's `build`: the calls on cudnn-frontend's public Python API that make a graph."""

import json
import keyword
import re
from collections.abc import Container
from itertools import count

from graphjson._backends.cudnn.frontend.op_table import CALLS, ENUMERATIONS
from graphjson._ir import Graph, Node, Role, Tensor
from graphjson._ir.scalars import Constant
from graphjson._ops.pointwise import Pointwise
from graphjson._repro.source import Code, call, chain, literal
from graphjson._serde.writer import serialize

_RESERVED = frozenset({"graph", "options", "defaults", "cudnn", "os", "dict", "float", "slice", *keyword.kwlist})
_DEFAULTS = ("CROSS_CORRELATION", "TOP_LEFT")
_LONGEST_VARIABLE = 24


def reading(graph: Graph) -> list[str]:
    """Returns a body that uses the frontend's JSON reader, which takes a few things that its builder does not."""
    document = json.dumps(serialize(graph))
    pieces = (document[start : start + 100] for start in range(0, len(document), 100))
    return [
        "graph = cudnn.pygraph(**options)",
        "# The Python methods cannot set all of this graph's ports and attributes.",
        "graph.deserialize(",
        *(f"    {literal(piece)}" for piece in pieces),
        ")",
    ]


def building(graph: Graph, *, names_unified: bool = False) -> list[str]:
    """Returns a body that adds each node with its method.

    Left to itself, the frontend takes UNIFIED attention where this cuDNN has it, and falls back as graphjson does.
    """
    return _Writer(graph, _DEFAULTS if names_unified else (*_DEFAULTS, "UNIFIED")).lines


def _enumerator(kind: str, name: str | None) -> Code:
    return Code(f"cudnn.{kind}.{name}")  # both come from graphjson's declarations


class _Writer:
    def __init__(self, graph: Graph, omitted: Container[str]) -> None:
        self._omitted = omitted
        self._variables: dict[Tensor, Code] = {}
        self._taken = set(_RESERVED)
        self._ports = {t: port for node in reversed(graph.nodes) for port, t in (node.inputs | node.outputs).items()}
        context, self._io_type = graph.context, graph.context.io_data_type
        types = {key: getattr(context, key) for key in ("io_data_type", "intermediate_data_type", "compute_data_type")}
        defaults: dict[str, object] = {key: _enumerator("data_type", name) for key, name in types.items() if name}
        defaults |= {"sm_count": context.sm_count} if context.sm_count > 0 else {}
        defaults |= {
            key: True for key in ("is_dynamic_shape_enabled", "is_override_shape_enabled") if getattr(context, key)
        }
        self.lines = [*call("defaults = dict", (), defaults), "graph = cudnn.pygraph(**{**defaults, **options})"]
        for node in graph.nodes:
            self.lines.append("")
            self._add(node)

    def _variable(self, tensor: Tensor) -> Code:
        """Names a tensor's variable after the tensor if its name is a plain word, and otherwise after its port."""
        is_plain = re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{_LONGEST_VARIABLE}}}", tensor.name)
        stem = tensor.name if is_plain else self._ports.get(tensor, "offsets").lower()
        stem = f"input_{stem}" if stem.isdigit() else stem
        name = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in self._taken)
        self._taken.add(name)
        self._variables[tensor] = Code(name)
        return self._variables[tensor]

    def _fields(self, tensor: Tensor) -> dict[str, object]:
        fields: dict[str, object] = {"name": tensor.name} if tensor.name else {}
        fields |= {"uid": tensor.uid} if tensor.uid is not None else {}
        fields |= {"dim": list(tensor.dim), "stride": list(tensor.stride)}
        fields["data_type"] = _enumerator("data_type", tensor.data_type)
        if tensor.reordering_type != "NONE":
            fields["reordering_type"] = _enumerator("tensor_reordering", tensor.reordering_type)
        if tensor.ragged_offset:
            fields["ragged_offset"] = self._tensor(tensor.ragged_offset)
        if tensor.ragged_offset_multiplier != 1:
            fields["ragged_offset_multiplier"] = tensor.ragged_offset_multiplier
        return fields

    def _tensor(self, tensor: Tensor) -> Code:
        """Returns a tensor's variable, once the lines that declare it have been written."""
        if tensor not in self._variables:
            fields = self._fields(tensor)
            variable = self._variable(tensor)
            if tensor.scalar is None or tensor.scalar.value is None:
                if not tensor.is_virtual and tensor.data_type == self._io_type:
                    del fields["data_type"]
                flags = {key: True for key in ("is_virtual", "is_pass_by_value") if getattr(tensor, key)}
                self.lines += call(f"{variable} = graph.tensor", (), fields | flags)
            else:
                kind = "COMPILE_TIME_CONST" if isinstance(tensor.scalar, Constant) else "RUNTIME_PARAM"
                self.lines += call(
                    f"{variable} = graph.tensor_scalar", (tensor.scalar.value, _enumerator("scalar_type", kind))
                )
                self.lines += chain(variable, {f"set_{key}": value for key, value in fields.items()})
        return self._variables[tensor]

    def _add(self, node: Node) -> None:
        op, entry = node.op, CALLS[type(node.op)]
        method, operands, arguments = entry.method, [], dict[str, object]()
        if isinstance(op, Pointwise):
            method = op.mode.removesuffix("_FWD").replace("_BWD", "_BACKWARD").lower()
            operands = [self._tensor(node[port]) for port in sorted(node.inputs)]
        for key, name in entry.keywords.items():
            value = vars(op).get(key)
            if key in node:
                arguments[name] = self._tensor(node[key])
            elif name == "mode":
                arguments[name] = _enumerator(f"{method}_mode", value or "NONE")
            elif isinstance(value, str):
                arguments |= {} if value in self._omitted else {name: self._choice(name, value)}
            elif value is not None and value is not False:
                arguments[name] = list(value) if isinstance(value, tuple) else value
        arguments |= entry.derive(op, node, self._tensor) | ({"name": node.name} if node.name else {})
        # The frontend always makes the Amax outputs, and a virtual one is not computed.
        amaxes = (port for port in op.outputs if port.role is Role.SCALE)
        outputs = {port: Tensor((1, 1, 1, 1), (1, 1, 1, 1), "FLOAT", is_virtual=True) for port in amaxes} | node.outputs
        results = {port: tensor for port, tensor in outputs.items() if port in entry.results}
        self._ports = {tensor: port for port, tensor in results.items()} | self._ports
        fields = {tensor: self._fields(tensor) for tensor in results.values()}
        targets = (self._variable(results[port]) if port in results else "_" for port in entry.results)
        self.lines += call(f"{', '.join(targets)} = graph.{method}", operands, arguments)
        for tensor, own in fields.items():
            setters = {f"set_{key}": value for key, value in own.items()}
            self.lines += chain(
                self._variables[tensor], setters if tensor.is_virtual else {"set_output": True} | setters
            )

    @staticmethod
    def _choice(name: str, value: str) -> Code:
        # The frontend exports no name for a flipped filter.
        module = "cudnn._pybind_module" if name == "convolution_mode" else "cudnn"
        return Code(f"{module}.{ENUMERATIONS.get(name, name)}.{value}")
