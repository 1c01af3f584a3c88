"""Rebuilds a subgraph in cudnn-frontend, and makes sure that nothing was dropped on the way."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from graphjson._backends.cudnn.frontend.coverage import first_unhandled
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.op_table import CALLS, ENUMERATIONS, why_unreachable
from graphjson._backends.cudnn.frontend.reasons import Inexpressible
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._ir import Graph, Node, Role, Tensor, has, tensors_of
from graphjson._ir.scalars import Constant
from graphjson._ops.common import X
from graphjson._ops.matmul import OVERRIDES, TOKEN, TOP_K_SCORES, Matmul
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._serde.writer import serialize

#: cuDNN takes this attribute from the environment, and only its kernels for SM100 and later use it.
_RESCALE_THRESHOLD = "rescale_threshold"
_FIRST_TO_RESCALE = 100

#: The frontend prints the first port of each pair under the name of the second.
_COLLIDING_PORTS = ((GROUP_OFFSET, X), (TOP_K_SCORES, TOKEN))


def lower(graph: Graph, target: Target, any_implementation: bool = False) -> Any:
    """Returns the frontend's graph, or raises Inexpressible. `any_implementation` lets it choose attention's."""
    for index, node in enumerate(graph.nodes):
        if reason := why_unreachable(node):
            raise Inexpressible(index, "tag", reason)
        if key := first_unhandled(node, CALLS[type(node.op)].handles):
            raise Inexpressible(index, key, _why_dropped(node, key))
        if isinstance(node.op, Matmul) and node.op.padding_value is None and has(node, *OVERRIDES):
            raise Inexpressible(index, "padding_value", "padding_value is null, which may have been inf, -inf or NaN")
        for tensor in tensors_of(node):
            if not hasattr(frontend().data_type, str(tensor.data_type)):
                raise Inexpressible(index, "tag", f"cudnn-frontend's Python API has no type {tensor.data_type}")
    document = serialize(graph)
    if target.sm_version < _FIRST_TO_RESCALE:
        for entry in document["nodes"]:
            entry.pop(_RESCALE_THRESHOLD, None)
    lowered = Builder(graph, target.new_graph, any_implementation).lowered
    dropped = next(_dropped(graph, document, lowered), None)
    if dropped and is_readable(graph):
        lowered = target.new_graph()
        lowered.deserialize(json.dumps(document))
        dropped = next(_dropped(graph, document, lowered), None)
    if dropped:
        index, key = dropped
        raise Inexpressible(index, key, _why_dropped(graph.nodes[index], key))
    return lowered


def is_readable(graph: Graph) -> bool:
    """Returns whether the frontend's JSON reader rebuilds every node correctly."""
    return all(CALLS[type(node.op)].readable and GROUP_OFFSET not in node for node in graph.nodes)


def _why_dropped(node: Node, key: str) -> str:
    if key == _RESCALE_THRESHOLD:
        value = getattr(node.op, key)
        return f"cuDNN takes {key} only from the environment, so set CUDNN_RESCALE_THRESHOLD={value:.9g}"
    return f"cudnn-frontend's Python API cannot set {key} as it is here"


class Builder:
    """Adds a graph's nodes to a new graph of the frontend's, `lowered`."""

    def __init__(self, graph: Graph, new_graph: Callable[..., Any], any_implementation: bool = False) -> None:
        context = graph.context
        self._any_implementation = any_implementation
        self._tensors: dict[Tensor, Any] = {}
        self.lowered = new_graph(
            io_data_type=_data_type(context.io_data_type),
            intermediate_data_type=_data_type(context.intermediate_data_type),
            compute_data_type=_data_type(context.compute_data_type),
            # The Python layer's engines decline the -1 by which a document says "all".
            **({"sm_count": context.sm_count} if context.sm_count > 0 else {}),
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
                made = self._new_tensor(tensor)
            else:
                kinds = frontend().scalar_type
                kind = kinds.COMPILE_TIME_CONST if isinstance(tensor.scalar, Constant) else kinds.RUNTIME_PARAM
                made = self.lowered.tensor_scalar(tensor.scalar.value, kind)
            self._describe(made, tensor)
        return self._tensors[tensor]

    def _describe(self, made: Any, tensor: Tensor) -> None:
        self._tensors[tensor] = made
        if tensor.uid is not None:
            made.set_uid(tensor.uid)
        if tensor.name:
            made.set_name(tensor.name)
        if tensor.reordering_type != "NONE":
            made.set_reordering_type(getattr(frontend().tensor_reordering, tensor.reordering_type))
        made.set_dim(tensor.dim).set_stride(tensor.stride).set_is_virtual(tensor.is_virtual)
        made.set_ragged_offset_multiplier(tensor.ragged_offset_multiplier)
        self._set_storage(made, tensor)

    def _new_tensor(self, tensor: Tensor) -> Any:
        return self.lowered._make_tensor(tensor.dim, tensor.stride, is_pass_by_value=tensor.is_pass_by_value)

    def _set_storage(self, made: Any, tensor: Tensor) -> None:
        made._set_data_type(_data_type(tensor.data_type)).set_alignment(tensor.alignment)

    def _add(self, node: Node) -> None:
        op, call = node.op, CALLS[type(node.op)]
        method, operands, arguments = call.method, [], call.derive(op, node, self._tensor)
        attributes = dict(op) | ({"implementation": None} if self._any_implementation else {})
        for key, keyword in call.keywords.items():
            if key in node:
                arguments[keyword] = self._tensor(node[key])
            elif keyword == "mode":
                arguments[keyword] = getattr(getattr(frontend(), f"{method}_mode"), attributes[key] or "NONE")
            elif isinstance(value := attributes.get(key), str):
                arguments[keyword] = getattr(getattr(frontend(), ENUMERATIONS.get(keyword, keyword)), value)
            elif value is not None:
                arguments[keyword] = value
        if isinstance(op, Pointwise):
            method = op.mode.removesuffix("_FWD").replace("_BWD", "_BACKWARD").lower()
            operands = [self._tensor(node[port]) for port in sorted(node.inputs)]
        results = getattr(self.lowered, method)(*operands, **arguments)
        # The builder always makes the Amax outputs, and a virtual one is not computed.
        amaxes = (port for port in op.outputs if port.role is Role.SCALE)
        outputs = {port: Tensor((1, 1, 1, 1), (1, 1, 1, 1), "FLOAT", is_virtual=True) for port in amaxes} | node.outputs
        for port, made in zip(call.results, results if isinstance(results, list) else [results], strict=True):
            if port in outputs and made is not None:
                self._describe(made, outputs[port])


def _data_type(name: str | None) -> Any:
    return getattr(frontend().data_type, name or "NOT_SET")


def _dropped(graph: Graph, wanted: dict[str, Any], lowered: Any) -> Iterator[tuple[int, str]]:
    """Yields the ports and attributes that the frontend prints otherwise than the document has them."""
    printed = json.loads(repr(lowered))
    wanted_tensors, printed_tensors = (_tensor_table(version) for version in (wanted, printed))
    for index, (node, entry, echo) in enumerate(zip(graph.nodes, wanted["nodes"], printed["nodes"], strict=True)):
        links = echo["inputs"] | echo["outputs"]
        colliding = next((pair for pair in _COLLIDING_PORTS if pair[0] in node), ())
        for port, tensor in (node.inputs | node.outputs).items():
            is_linked = links.get(port) == tensor.uid or port in colliding
            if not is_linked or printed_tensors.get(tensor.uid) != wanted_tensors[tensor.uid]:
                yield index, port
        call = CALLS[type(node.op)]
        # An attribute that neither the table nor the frontend knows is unset, or the node would have been refused.
        free = {"name", "inputs", "outputs", "peer_stats", *call.free, *(entry.keys() - call.handles - echo.keys())}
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
    return value.upper() if isinstance(value, str) else value  # hex digits may be in either case
