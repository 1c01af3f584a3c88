"""Turns the arguments of a builder method into a node of the graph."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

from graphjson._builder import defaults
from graphjson._builder.conventions import data_outputs, parameter, returned
from graphjson._builder.defaults import NodeCall
from graphjson._builder.editor import Editor, restored_on_error
from graphjson._builder.scalars import NumberType, natural_type, real_type, scalar_tensor
from graphjson._diagnostics.rules import structure
from graphjson._ir import Node, Op, Port, Role, Tensor, label
from graphjson._ir.arguments import checked_name, checked_type, graph_error, wrong_value
from graphjson._ir.node import numbered
from graphjson._ir.op import make_op
from graphjson._ops import KINDS
from graphjson._ops.attention import choose_implementation
from graphjson._ops.pointwise import Pointwise


def add_node(editor: Editor, tag: str, arguments: dict[str, Any]) -> tuple[Node, list[Tensor]]:
    """Returns the new node, and those of its outputs whose type was left to the context."""
    arguments["compute_data_type"] = checked_type(arguments.get("compute_data_type"))
    name, data_type = checked_name(arguments["name"]), checked_type(arguments.get("data_type"))
    kind = KINDS[tag]
    call = NodeCall(kind, arguments, editor.graph.context)
    defaults.take_numbers_as_attributes(call)
    call.inputs = _inputs(editor, call)
    passed = _passed_outputs(editor, call)
    # Scalars take the rank of the node, and passed outputs its raggedness: these alone are changed before the check.
    with restored_on_error([*passed.values(), *(t for t in call.inputs.values() if t.scalar and t._owner)]):
        _rank_scalars(editor, call.inputs)
        call.outputs = {port.name: Tensor(is_virtual=True) for port in returned(kind)} | passed
        for port in returned(kind):
            is_data = port in data_outputs(kind)
            call.outputs[port].data_type = data_type if is_data else real_type(call.compute_type)
        defaults.complete(call)
        untyped = [call.outputs[port] for port in data_outputs(kind) if call.outputs[port].data_type is None]
        for key, tensor in call.outputs.items():
            tensor.name = tensor.name or (name and f"{name}::{key}")
        node = Node(_op(call), call.inputs, call.outputs, name)
        choose_implementation(node)
        editor.verify(node)
    editor.commit(node)
    return node, untyped


def pointwise_arguments(mode: str, operands: Iterable[object]) -> dict[str, object]:
    return {"mode": mode, **dict(zip(map(parameter, Pointwise.inputs), operands, strict=False))}


def results(node: Node) -> Tensor | tuple[Tensor | None, ...]:
    """Returns the outputs of the node as its method returns them."""
    if node.op.outputs.numbered:
        return tuple(numbered(node.outputs))
    ports = returned(type(node.op))
    return node[ports[0]] if len(ports) == 1 else tuple(map(node.outputs.get, ports))


def _inputs(editor: Editor, call: NodeCall) -> dict[str, Tensor]:
    ports, arguments = call.kind.inputs, call.arguments
    if ports.numbered:
        if not isinstance(arguments["inputs"], Iterable):
            raise wrong_value("inputs", arguments["inputs"], "a sequence of tensors")
        return {str(n): editor.own(f"input {n}", tensor) for n, tensor in enumerate(arguments["inputs"])}
    inputs = {}
    for port in ports:
        value = arguments.get(parameter(port))
        if isinstance(value, Real) and (call.kind.is_elementwise or port.scalar):
            inputs[port.name] = scalar_tensor(port, value, _scalar_type(call, port, value))
        elif value is not None:
            inputs[port.name] = editor.own(port, value)
        elif port in ports.required:
            raise wrong_value(port, None, "a Tensor")
    return inputs


def _scalar_type(call: NodeCall, port: Port, value: object) -> NumberType:
    if call.kind.is_elementwise:
        return natural_type(value, call.compute_type)
    return "INT64" if port.role is Role.COUNT else real_type(call.compute_type)


def _rank_scalars(editor: Editor, inputs: dict[str, Tensor]) -> None:
    """cuDNN wants a scalar to have its node's rank. One that is already in use at another rank is copied."""
    ones = (1,) * max((len(tensor.dim) for tensor in inputs.values() if not tensor.scalar), default=1)
    for port, tensor in inputs.items():
        if tensor.scalar and tensor.dim != ones:
            inputs[port] = tensor = replace(tensor, uid=None) if editor.is_used(tensor) else tensor
            tensor.dim = tensor.stride = ones


def _passed_outputs(editor: Editor, call: NodeCall) -> dict[str, Tensor]:
    passed: dict[str, Tensor] = {}
    for port in call.kind.outputs.optional:
        if port.on_request and (given := call.arguments[parameter(port)]) is not None:
            tensor = editor.own(port, given)
            is_taken = editor.producer(tensor) or tensor in (*call.inputs.values(), *passed.values())
            if is_taken or editor.is_used(tensor) or tensor.is_pass_by_value:
                message = f"{port} is written to {label(tensor)}, which is already in use or is a host scalar"
                raise graph_error(structure.TWO_PRODUCERS, message, "Pass a new tensor from Graph.tensor.")
            passed[port.name] = tensor
    return passed


def _op(call: NodeCall) -> Op:
    arguments = call.arguments | {"compute_data_type": call.compute_type}
    given = {name: arguments[key] for name, key in _attribute_parameters(call.kind) if arguments.get(key) is not None}
    return make_op(call.kind, given, parameter)


@cache
def _attribute_parameters(kind: type[Op]) -> list[tuple[str, str]]:
    return [(name, "fixed_seed" if name == "seed" else parameter(name)) for name in kind.model_fields]
