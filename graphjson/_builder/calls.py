"""From the arguments of a builder method to a node of the graph."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from numbers import Integral, Real
from typing import Any, get_args

from pydantic import ValidationError

from graphjson._builder import defaults
from graphjson._builder.conventions import PASSED_OUTPUTS, data_outputs, parameter, returned, scalar_ports
from graphjson._builder.defaults import Call
from graphjson._builder.editor import Editor, restored_on_error
from graphjson._builder.scalars import NumberType, natural_type, real_type, scalar_tensor, single
from graphjson._diagnostics.rules import structure
from graphjson._ir.arguments import checked_name, checked_type, refusal, wrong_value
from graphjson._ir.op import Node, Op, numbered
from graphjson._ir.scalars import Float32
from graphjson._ir.tensor import Tensor, label
from graphjson._ops import KINDS
from graphjson._ops.pointwise import Pointwise

_COUNTING_PORTS = frozenset({"Seed", "Offset", "ACCUM_COUNT"})


def add_node(editor: Editor, tag: str, arguments: dict[str, Any]) -> tuple[Node, list[Tensor]]:
    """The new node, and those of its outputs whose type was left to the context."""
    checked_type(arguments.get("compute_data_type"))
    name, data_type = checked_name(arguments["name"]), checked_type(arguments.get("data_type"))
    kind = KINDS[tag]
    call = Call(kind, arguments, editor.graph.context)
    defaults.take_numbers_as_attributes(call)
    call.inputs = _inputs(editor, call)
    passed = _passed_outputs(editor, call)
    # Scalars take the rank of the node, and passed outputs its raggedness: these alone are changed before the check.
    with restored_on_error([*passed.values(), *(t for t in call.inputs.values() if t.scalar and t._owner)]):
        _rank_scalars(editor, call.inputs)
        call.outputs = {port: Tensor(is_virtual=True) for port in returned(kind)} | passed
        for port in returned(kind):
            is_data = port in data_outputs(kind)
            call.outputs[port].data_type = data_type if is_data else real_type(call.compute_type)
        defaults.complete(call)
        untyped = [call.outputs[port] for port in data_outputs(kind) if call.outputs[port].data_type is None]
        for port, tensor in call.outputs.items():
            tensor.name = tensor.name or (name and f"{name}::{port}")
        node = Node(_op(editor, call), call.inputs, call.outputs, name)
        if kind.is_attention:
            defaults.choose_implementation(node)
        editor.verify(node)
    editor.commit(node)
    return node, untyped


def pointwise_arguments(mode: str, operands: Iterable[object]) -> dict[str, object]:
    return {"mode": mode, **dict(zip(map(parameter, Pointwise.inputs.names), operands, strict=False))}


def results(node: Node) -> Tensor | tuple[Tensor | None, ...]:
    """What the node's method returns."""
    if node.op.outputs.numbered:
        return tuple(numbered(node.outputs))
    ports = returned(type(node.op))
    return node[ports[0]] if len(ports) == 1 else tuple(map(node.outputs.get, ports))


def _inputs(editor: Editor, call: Call) -> dict[str, Tensor]:
    ports, arguments = call.kind.inputs, call.arguments
    if ports.numbered:
        if not isinstance(arguments["inputs"], Iterable):
            raise wrong_value("inputs", arguments["inputs"], "a sequence of tensors")
        return {str(n): editor.own(f"input {n}", tensor) for n, tensor in enumerate(arguments["inputs"])}
    inputs = {}
    for port in ports.names:
        value = arguments.get(parameter(port))
        if isinstance(value, Real) and (call.kind is Pointwise or port in scalar_ports(call.kind)):
            inputs[port] = scalar_tensor(port, value, _scalar_type(call, port, value))
        elif value is not None:
            inputs[port] = editor.own(port, value)
    if not inputs.keys() >= set(ports.required):
        missing = next(port for port in ports.required if port not in inputs)
        raise wrong_value(missing, None, "a Tensor")
    return inputs


def _scalar_type(call: Call, port: str, value: object) -> NumberType:
    if call.kind is Pointwise:
        return natural_type(value, call.compute_type)
    return "INT64" if port in _COUNTING_PORTS else real_type(call.compute_type)


def _rank_scalars(editor: Editor, inputs: dict[str, Tensor]) -> None:
    """cuDNN wants a scalar to have its node's rank. One that is already in use at another rank is copied."""
    ones = (1,) * max((len(tensor.dim) for tensor in inputs.values() if not tensor.scalar), default=1)
    for port, tensor in inputs.items():
        if tensor.scalar and tensor.dim != ones:
            inputs[port] = tensor = replace(tensor, uid=None) if editor.is_read(tensor) else tensor
            tensor.dim = tensor.stride = ones


def _passed_outputs(editor: Editor, call: Call) -> dict[str, Tensor]:
    passed: dict[str, Tensor] = {}
    for port in call.kind.outputs.optional:
        if port in PASSED_OUTPUTS and (given := call.arguments[parameter(port)]) is not None:
            tensor = editor.own(port, given)
            is_taken = tensor in editor.producer or tensor in (*call.inputs.values(), *passed.values())
            if is_taken or editor.is_read(tensor) or tensor.is_pass_by_value:
                message = f"{port} is written to {label(tensor)}, which is already in use or is a host scalar"
                raise refusal(structure.TWO_PRODUCERS, message, "Pass a new tensor from Graph.tensor.")
            passed[port] = tensor
    return passed


def _op(editor: Editor, call: Call) -> Op:
    arguments = call.arguments | {"compute_data_type": call.compute_type}
    given = {name: arguments[key] for name, key in _attribute_parameters(call.kind) if arguments.get(key) is not None}
    return make_op(editor, call.kind, given)


@cache
def _attribute_parameters(kind: type[Op]) -> list[tuple[str, str]]:
    return [(name, "fixed_seed" if name == "seed" else parameter(name)) for name in kind.model_fields]


def make_op(editor: Editor, kind: type[Op], attributes: Mapping[str, object]) -> Op:
    values = {name: _plain(value) for name, value in attributes.items()}
    key = f"{kind.tag}{values}"
    if key not in editor.ops:
        for name in values:
            if _is_single(kind.model_fields[name].annotation):
                values[name] = single(parameter(name), values[name])
        try:
            editor.ops[key] = kind.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            rule = structure.UNKNOWN_NAME if fault["type"] == "literal_error" else structure.WRONG_VALUE
            message = f"{kind.tag}: {parameter(name)} cannot be {values.get(name)!r}"
            raise refusal(rule, message, f"{fault['msg']}.") from None
    return editor.ops[key]


def _plain(value: object) -> object:
    """NumPy's numbers and arrays as Python's."""
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return tuple(map(_plain, value)) if isinstance(value, Iterable) else value


def _is_single(annotation: object) -> bool:
    return annotation is Float32 or any(map(_is_single, get_args(annotation)))
