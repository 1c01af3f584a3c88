"""Rebuilds a part in cudnn-frontend, and makes sure that nothing was dropped on the way."""

import json
from collections.abc import Iterator
from typing import Any

from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.op_table import CALLS, ENUMERATIONS, UNREACHABLE
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._ir import Graph, Node, Tensor
from graphjson._ops.matmul import Matmul
from graphjson._ops.pointwise import Pointwise
from graphjson._serde.writer import serialize

#: The kinds that the frontend's reader rebuilds correctly. It carries a few things that the builder cannot set.
READABLE = frozenset(
    {"POINTWISE", "REDUCTION", "MATMUL", "CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD", "SLICE", "TRANSPOSE"}
)

#: Keys that may differ in the lowered node, since they repeat what its tensors say or have no effect on its result.
FREE_KEYS = {
    "RESHAPE": {"dim", "stride", "compute_data_type"},
    "SLICE": {"slice_strides"},
    "SDPA": {"generate_stats", "implementation"},
    "SDPA_FP8_FWD": {"generate_stats", "implementation", "mma_core_mode"},
    "SDPA_MXFP8_FWD": {"generate_stats", "implementation", "mma_core_mode"},
}

#: cuDNN takes this attribute from the environment, and only its kernels for SM100 and later use it.
RESCALE_THRESHOLD = "rescale_threshold"
_FIRST_TO_RESCALE = 100

#: The frontend prints the first port of each pair under the name of the second.
_COLLIDING_PORTS = (("Group_offset", "X"), ("TopKScores", "Token"))


class Inexpressible(Exception):
    """The frontend's Python API has no way to say what the node at `index` says under `key`."""

    def __init__(self, index: int, key: str, reason: str) -> None:
        super().__init__(reason)
        self.index, self.key = index, key


def lower(graph: Graph, target: Target, any_implementation: bool = False) -> Any:
    """The frontend's graph for that of a part. `any_implementation` lets the frontend choose how to build attention."""
    for index, node in enumerate(graph.nodes):
        if node.tag in UNREACHABLE:
            raise Inexpressible(index, "tag", UNREACHABLE[node.tag])
        if isinstance(node.op, Matmul) and node.op.padding_value is None and len(node.inputs) > 2:
            raise Inexpressible(index, "padding_value", "padding_value is null, which may have been inf, -inf or NaN")
        for tensor in (*node.inputs.values(), *node.outputs.values()):
            if not hasattr(frontend().data_type, str(tensor.data_type)):
                raise Inexpressible(index, "tag", f"cudnn-frontend's Python API has no type {tensor.data_type}")
    document = serialize(graph)
    if target.sm_version < _FIRST_TO_RESCALE:
        for entry in document["nodes"]:
            entry.pop(RESCALE_THRESHOLD, None)
    lowered = Builder(graph, target, any_implementation).lowered
    dropped = next(_dropped(graph, document, lowered), None)
    if dropped and all(node.tag in READABLE and "Group_offset" not in node for node in graph.nodes):
        lowered = target.new_graph()
        lowered.deserialize(json.dumps(document))
        dropped = next(_dropped(graph, document, lowered), None)
    if dropped:
        index, key = dropped
        raise Inexpressible(index, key, _why_dropped(graph.nodes[index], key))
    return lowered


def _why_dropped(node: Node, key: str) -> str:
    if key == RESCALE_THRESHOLD:
        return f"cuDNN takes {key} only from the environment, so set CUDNN_RESCALE_THRESHOLD={dict(node.op)[key]:.9g}"
    return f"cudnn-frontend's Python API cannot set {key} as it is here"


class Builder:
    """Adds a part's nodes to a new graph of the frontend's, `lowered`."""

    def __init__(self, graph: Graph, target: Target, any_implementation: bool) -> None:
        context = graph.context
        self._any_implementation = any_implementation
        self._tensors: dict[Tensor, Any] = {}
        self.lowered = target.new_graph(
            io_data_type=_data_type(context.io_data_type),
            intermediate_data_type=_data_type(context.intermediate_data_type),
            compute_data_type=_data_type(context.compute_data_type),
            sm_count=context.sm_count,
            is_dynamic_shape_enabled=context.is_dynamic_shape_enabled,
            is_override_shape_enabled=context.is_override_shape_enabled,
        )
        for node in graph.nodes:
            self._add(node)
        # Linking last takes no recursion, however long a chain of offsets is.
        for tensor in graph.tensors:
            if tensor.ragged_offset is not None:
                self._tensor(tensor).set_ragged_offset(self._tensor(tensor.ragged_offset))

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor not in self._tensors:
            if tensor.scalar is None:
                made = self.lowered._make_tensor(tensor.dim, tensor.stride, is_pass_by_value=tensor.is_pass_by_value)
            else:
                made = self.lowered.tensor_scalar(tensor.scalar.value, frontend().scalar_type.COMPILE_TIME_CONST)
            self._describe(made, tensor)
        return self._tensors[tensor]

    def _describe(self, made: Any, tensor: Tensor) -> None:
        self._tensors[tensor] = made
        made.set_uid(tensor.uid).set_dim(tensor.dim).set_stride(tensor.stride).set_is_virtual(tensor.is_virtual)
        made._set_data_type(_data_type(tensor.data_type)).set_alignment(tensor.alignment)
        made.set_reordering_type(getattr(frontend().tensor_reordering, tensor.reordering_type))
        made.set_ragged_offset_multiplier(tensor.ragged_offset_multiplier)

    def _add(self, node: Node) -> None:
        call, attributes = CALLS[node.tag], dict(node.op)
        if self._any_implementation:
            attributes.pop("implementation", None)
        arguments = call.derived(node, self._tensor)
        for key, keyword in call.keywords().items():
            if key in node:
                arguments[keyword] = self._tensor(node[key])
            elif (value := attributes.get(key)) is not None:
                enumeration = ENUMERATIONS.get(keyword)
                arguments[keyword] = getattr(getattr(frontend(), enumeration), value) if enumeration else value
        operands = [self._tensor(node[port]) for port in sorted(node.inputs)] if isinstance(node.op, Pointwise) else []
        method = call.method if isinstance(call.method, str) else call.method(node.op)
        results = getattr(self.lowered, method)(*operands, **arguments)
        for port, made in zip(call.results.split(), results if isinstance(results, list) else [results], strict=True):
            if port in node.outputs and made is not None:
                self._describe(made, node.outputs[port])
            elif port.startswith("Amax"):
                # The builder always makes these, and a virtual one is not computed.
                made.set_dim([1, 1, 1, 1]).set_stride([1, 1, 1, 1])._set_data_type(_data_type("FLOAT"))


def _data_type(name: str | None) -> Any:
    return getattr(frontend().data_type, name or "NOT_SET")


def _dropped(graph: Graph, wanted: dict[str, Any], lowered: Any) -> Iterator[tuple[int, str]]:
    """Each node's ports and attributes that the frontend prints otherwise than the document has them."""
    printed = json.loads(repr(lowered))
    wanted_tensors, printed_tensors = (_tensor_table(version) for version in (wanted, printed))
    for index, (node, entry, echo) in enumerate(zip(graph.nodes, wanted["nodes"], printed["nodes"], strict=True)):
        links = echo["inputs"] | echo["outputs"]
        colliding = next((pair for pair in _COLLIDING_PORTS if pair[0] in node), ())
        for port, tensor in (node.inputs | node.outputs).items():
            is_linked = links.get(port) == tensor.uid or port in colliding
            if not is_linked or printed_tensors.get(tensor.uid) != wanted_tensors[tensor.uid]:
                yield index, port
        free = {"name", "inputs", "outputs", "peer_stats", *FREE_KEYS.get(node.tag, ())}
        if isinstance(node.op, Pointwise):
            free |= entry.keys() - node.op.parameters().keys() - {"mode", "compute_data_type"}
        for key in entry.keys() - free:
            if entry[key] is not None and _folded(entry[key]) != _folded(echo.get(key)):
                yield index, key


def _tensor_table(document: dict[str, Any]) -> dict[int | None, dict[str, Any]]:
    return {
        entry["uid"]: {key: value for key, value in entry.items() if not key.endswith("name")}
        for entry in document["tensors"]
    }


def _folded(value: object) -> object:
    """Hex digits may be in either case."""
    return value.upper() if isinstance(value, str) else value
