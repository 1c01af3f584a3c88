"""Lowers a graph to calls on cudnn-frontend, and makes sure that nothing is dropped when they are made."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from graphjson._backends.cudnn.frontend.calls import (
    Callback,
    Enumerator,
    FrontendCall,
    GraphCall,
    SetterCalls,
    as_argument,
    make_calls,
    tensors_in,
)
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.op_table import ENUMERATIONS, METHODS, why_unreachable
from graphjson._backends.cudnn.frontend.reasons import Inexpressible
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._ir import Graph, Node, Role, Tensor, has, tensors_of
from graphjson._ir.coverage import first_unhandled
from graphjson._ir.scalars import Constant
from graphjson._ops.attention.ports import CAPTURES
from graphjson._ops.attention.score_mod import inline, score_mod_of
from graphjson._ops.attention.steps import ARGUMENTS
from graphjson._ops.common import X
from graphjson._ops.matmul import OVERRIDES, TOKEN, TOP_K_SCORES
from graphjson._ops.pointwise import OUT_0, Pointwise
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._serde.writer import serialize

#: cuDNN takes this attribute from the environment, and only its kernels for SM100 and later use it.
_RESCALE_THRESHOLD = "rescale_threshold"
_FIRST_TO_RESCALE = 100

#: The frontend prints the first port of each pair under the name of the second.
_COLLIDING_PORTS = ((GROUP_OFFSET, X), (TOP_K_SCORES, TOKEN))
#: These are the frontend's defaults, and so are not passed.
_DEFAULTS = ("CROSS_CORRELATION", "TOP_LEFT")

_Made = TypeVar("_Made")
_Loss = TypeVar("_Loss")


class Lowering(NamedTuple):
    """The arguments of a new graph's constructor, and the calls that fill it."""

    context: Mapping[str, object]
    calls: list[FrontendCall]
    #: The JSON that the frontend's reader is given, in place of any calls.
    document: str | None = None

    def build(self, new_graph: Callable[..., Any]) -> tuple[Any, dict[Tensor, Any]]:
        """Returns the frontend's graph, and the tensors that the calls made."""
        graph = new_graph(**{key: as_argument(argument, {}) for key, argument in self.context.items()})
        if self.document:
            graph.deserialize(self.document)
        return graph, make_calls(self.calls, graph)


def by_methods(graph: Graph, left_open: Container[str] = ()) -> Lowering:
    """Adds each node with its method. The frontend chooses attention's implementation if it is one of `left_open`."""
    context, calls, made = graph.context, list[FrontendCall](), set[Tensor]()

    def add(call: FrontendCall, ports: Mapping[str, Tensor]) -> None:
        port_of = {tensor: port for port, tensor in ports.items()}
        for tensor in tensors_in(call):
            if tensor not in made:
                made.add(tensor)
                calls.extend(_declaration(tensor, port_of.get(tensor, "offsets")))
        calls.append(call)

    for node in graph.nodes:
        add(call := _call_of(node, left_open), node.inputs | node.outputs)
        for tensor in filter(None, call.results.values()):
            made.add(tensor)
            calls.append(SetterCalls(tensor, {"set_output": not tensor.is_virtual} | _setters(tensor)))
    # Linking last takes no recursion, however long a chain of offsets is.
    for tensor in graph.tensors:
        if tensor.ragged_offset is not None:
            add(SetterCalls(tensor, {"set_ragged_offset": tensor.ragged_offset}), {})
    types = ("io_data_type", "intermediate_data_type", "compute_data_type")
    arguments: dict[str, object] = {key: _data_type(getattr(context, key)) for key in types}
    # The Python layer's engines decline the -1 by which a document says "all".
    arguments |= {"sm_count": context.sm_count} if context.sm_count > 0 else {}
    return Lowering(arguments | _flags(context, "is_dynamic_shape_enabled", "is_override_shape_enabled"), calls)


def by_reader(graph: Graph) -> Lowering | None:
    """Uses the frontend's JSON reader, which takes a few things that its methods do not, unless it would err."""
    is_readable = all(METHODS[type(node.op)].readable and GROUP_OFFSET not in node for node in graph.nodes)
    return Lowering({}, [], json.dumps(serialize(graph))) if is_readable else None


def build_faithfully(
    graph: Graph, attempt: Callable[[Lowering], tuple[_Made, list[_Loss]]], left_open: Container[str] = ()
) -> tuple[_Made, list[_Loss]]:
    """Tries the methods and then the reader. `attempt` returns what it made, and the ways in which that differs."""
    made, lost = attempt(by_methods(graph, left_open))
    if lost and (reading := by_reader(graph)):
        with suppress(RuntimeError, ValueError):  # what the methods lost says more than the reader's failure
            return attempt(reading)
    return made, lost


def uncarried_key(node: Node) -> tuple[str, str] | None:
    """Returns the key of a node that no call can carry, and the reason."""
    if reason := why_unreachable(node):
        return "tag", reason
    key = first_unhandled(node, METHODS[type(node.op)].handles)
    return (key, _why_dropped(node, key)) if key else None


def lower(graph: Graph, target: Target, any_implementation: bool = False) -> Any:
    """Returns the frontend's graph, or raises Inexpressible. `any_implementation` lets it choose attention's."""
    for index, node in enumerate(graph.nodes):
        if found := uncarried_key(node):
            raise Inexpressible(index, *found)
        if vars(node.op).get("padding_value", 0) is None and has(node, *OVERRIDES):
            raise Inexpressible(index, "padding_value", "padding_value is null, which may have been inf, -inf or NaN")
        for tensor in tensors_of(node):
            if not hasattr(frontend().data_type, str(tensor.data_type)):
                raise Inexpressible(index, "tag", f"cudnn-frontend's Python API has no type {tensor.data_type}")
    document = serialize(graph)
    if target.sm_version < _FIRST_TO_RESCALE:
        for entry in document["nodes"]:
            entry.pop(_RESCALE_THRESHOLD, None)

    def attempt(lowering: Lowering) -> tuple[Any, list[tuple[int, str]]]:
        lowered, tensors = lowering.build(target.new_graph)
        for tensor, made in tensors.items():
            made.set_alignment(tensor.alignment)  # only the compiled graph's tensors have one
        return lowered, list(islice(_dropped(graph, document, lowered), 1))

    lowered, dropped = build_faithfully(graph, attempt, ("UNIFIED", "COMPOSITE") if any_implementation else ())
    if dropped:
        index, key = dropped[0]
        raise Inexpressible(index, key, _why_dropped(graph.nodes[index], key))
    return lowered


def _why_dropped(node: Node, key: str) -> str:
    if key == _RESCALE_THRESHOLD:
        value = getattr(node.op, key)
        return f"cuDNN takes {key} only from the environment, so set CUDNN_RESCALE_THRESHOLD={value:.9g}"
    return f"cudnn-frontend's Python API cannot set {key} as it is here"


def _call_of(node: Node, left_open: Container[str]) -> GraphCall:
    op, method = node.op, METHODS[type(node.op)]
    name, operands, keywords = method.name, [], dict[str, object]()
    if isinstance(op, Pointwise):
        name = op.mode.removesuffix("_FWD").replace("_BWD", "_BACKWARD").lower()
        operands = [node[port] for port in sorted(node.inputs)]
    for key, keyword in method.keywords.items():
        value = vars(op).get(key)
        if key in node:
            keywords[keyword] = node[key]
        elif keyword == "mode":
            keywords[keyword] = Enumerator(f"{name}_mode", value or "NONE")
        elif isinstance(value, str):
            if value not in _DEFAULTS and value not in left_open:
                keywords[keyword] = Enumerator(ENUMERATIONS.get(keyword, keyword), value)
        elif value is not None and value is not False:
            keywords[keyword] = list(value) if isinstance(value, tuple) else value
    keywords |= method.derive(op, node) | ({"name": node.name} if node.name else {})
    keywords |= _callbacks(node) if op.has_score_mod else {}
    # The builder always makes the Amax outputs, and a virtual one is not computed.
    amaxes = (port for port in op.outputs if port.role is Role.SCALE)
    outputs = {port: Tensor((1, 1, 1, 1), (1, 1, 1, 1), "FLOAT", is_virtual=True) for port in amaxes} | node.outputs
    return GraphCall(name, operands, keywords, {port: outputs.get(port) for port in method.results})


def _callbacks(node: Node) -> dict[str, Callback]:
    """Returns the callbacks by the frontend's keywords. A score_mod with no steps stays, since it allows lengths."""
    callbacks, read_later = {}, set[Tensor]()
    for key, (argument, steps, result) in reversed(inline(node).items()):
        body = list[FrontendCall]()
        for step in steps:
            body += [_call_of(step, ()), SetterCalls(step[OUT_0], {"set_data_type": _data_type(step[OUT_0].data_type)})]
        saved = [tensor for tensor in (argument, *(step[OUT_0] for step in steps)) if tensor in read_later]
        read_later.update(tensor for step in steps for tensor in step.inputs.values())
        if steps or key == "score_mod":
            keyword = "fn" if score_mod_of(node).is_fp8 else key
            callbacks[keyword] = Callback({ARGUMENTS[key]: argument}, body, result, saved)
    return dict(reversed(callbacks.items()))


def _declaration(tensor: Tensor, port: str) -> list[FrontendCall]:
    """Returns the calls that make a tensor which no method returns."""
    if tensor.scalar is None or tensor.scalar.value is None:
        keywords = _fields(tensor) | _flags(tensor, "is_virtual", "is_pass_by_value")
        return [GraphCall("tensor", (), keywords, {port: tensor})]
    kind = Enumerator("scalar_type", "COMPILE_TIME_CONST" if isinstance(tensor.scalar, Constant) else "RUNTIME_PARAM")
    setters = _setters(tensor) | ({"set_is_virtual": True} if tensor.is_virtual else {})
    return [GraphCall("tensor_scalar", (tensor.scalar.value, kind), {}, {port: tensor}), SetterCalls(tensor, setters)]


def _fields(tensor: Tensor) -> dict[str, object]:
    fields: dict[str, object] = {"name": tensor.name} if tensor.name else {}
    fields |= {"uid": tensor.uid} if tensor.uid is not None else {}
    fields |= {"dim": list(tensor.dim), "stride": list(tensor.stride), "data_type": _data_type(tensor.data_type)}
    if tensor.reordering_type != "NONE":
        fields["reordering_type"] = Enumerator("tensor_reordering", tensor.reordering_type)
    if tensor.ragged_offset_multiplier != 1:
        fields["ragged_offset_multiplier"] = tensor.ragged_offset_multiplier
    return fields


def _setters(tensor: Tensor) -> dict[str, object]:
    return {f"set_{key}": value for key, value in _fields(tensor).items()}


def _flags(holder: object, *names: str) -> dict[str, object]:
    return {name: True for name in names if getattr(holder, name)}


def _data_type(name: str | None) -> Enumerator:
    return Enumerator("data_type", name or "NOT_SET")


def _dropped(graph: Graph, wanted: dict[str, Any], lowered: Any) -> Iterator[tuple[int, str]]:
    """Yields the ports and attributes that the frontend prints otherwise than the document has them."""
    printed = json.loads(repr(lowered))
    wanted_tensors, printed_tensors = (_tensor_table(version) for version in (wanted, printed))
    for index, (node, entry, echo) in enumerate(zip(graph.nodes, wanted["nodes"], printed["nodes"], strict=True)):
        links = echo["inputs"] | echo["outputs"]
        colliding = next((pair for pair in _COLLIDING_PORTS if pair[0] in node), ())
        for port, tensor in (node.inputs | node.outputs).items():
            if node.op.has_score_mod and port in CAPTURES:
                continue
            is_linked = links.get(port) == tensor.uid or port in colliding
            if not is_linked or printed_tensors.get(tensor.uid) != wanted_tensors[tensor.uid]:
                yield index, port
        method = METHODS[type(node.op)]
        # An attribute that neither the table nor the frontend knows is unset, or the node would have been refused.
        free = {"name", "inputs", "outputs", "peer_stats", *method.free, *(entry.keys() - method.handles - echo.keys())}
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
