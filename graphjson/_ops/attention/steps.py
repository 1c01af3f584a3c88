"""The steps that a `score_mod` callback is stored as, and their conversion to and from pointwise nodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, cast, get_args

from pydantic import GetPydanticSchema, Strict
from pydantic_core import core_schema as core

from graphjson._ir import DataType, Node, Tensor, label, title, type_of
from graphjson._ir.attributes import hex_float_schema
from graphjson._ops.attention.ports import CAPTURES
from graphjson._ops.pointwise import OUT_0, Pointwise, PointwiseMode

#: The attributes that hold steps, with the name of each callback's argument.
ARGUMENTS = {"score_mod": "scores", "score_mod_bprop": "gradient"}
MOST_STEPS = 256
_PARAMETERS = [name for name in Pointwise.model_fields if name not in ("mode", "compute_data_type")]
STEP_KEYS = ("mode", "operands", "data_type", "compute_data_type", *_PARAMETERS)


@dataclass(frozen=True)
class ScoreStep:
    """One pointwise operation of a `score_mod` callback.

    Attributes:
        mode: The function, as in POINTWISE.
        operands: Each is "scores", "gradient", a port such as "Capture_0", or an earlier result such as "step_0".
        data_type: The type of the result.
        compute_data_type: The type to compute in.
        parameters: The other attributes of POINTWISE that are set, as pairs of a name and a value.
    """

    __module__ = "graphjson.ops"

    mode: PointwiseMode
    operands: tuple[str, ...]
    data_type: DataType = "FLOAT"
    compute_data_type: DataType = "FLOAT"
    parameters: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        arguments = [*self.operands, *(f"{name}={value!r}" for name, value in op_of(self).parameters().items())]
        computed = f" in {self.compute_data_type}" * (self.compute_data_type != "FLOAT")
        return f"{self.mode}({', '.join(arguments)}){computed}" + f" as {self.data_type}" * (self.data_type != "FLOAT")


def op_of(step: ScoreStep) -> Pointwise:
    return Pointwise.model_construct(mode=step.mode, compute_data_type=step.compute_data_type, **dict(step.parameters))


def entry_of(step: ScoreStep) -> dict[str, object]:
    """Returns a step as a document has it."""
    return {key: value for key, value in vars(step).items() if key != "parameters"} | dict(step.parameters)


def _read(value: object, check: Callable[[object], dict[str, Any]]) -> ScoreStep:
    entry = check(entry_of(value) if isinstance(value, ScoreStep) else value)
    parameters = tuple((name, entry.pop(name)) for name in _PARAMETERS if name in entry)
    return ScoreStep(**entry, parameters=parameters)


def _step_schema(*_: object) -> core.CoreSchema:
    def key(schema: Any, description: str | None, required: bool = True) -> core.TypedDictField:
        return core.typed_dict_field(schema, required=required, metadata={"description": description})

    names = core.tuple_schema([core.str_schema(strict=True)], variadic_item_index=0, strict=False)
    types = core.literal_schema(list(get_args(DataType)))
    keys = {
        "mode": key(core.literal_schema(list(get_args(PointwiseMode))), "The function, as in POINTWISE."),
        "operands": key(names, "Each is scores, gradient, a port such as Capture_0, or a result such as step_0."),
        "data_type": key(types, "The type of the result."),
        "compute_data_type": key(types, "The type to compute in."),
    }
    for name in _PARAMETERS:
        schema = core.int_schema(strict=True) if name == "axis" else hex_float_schema()
        keys[name] = key(schema, Pointwise.model_fields[name].description, required=False)
    about = {"description": "One pointwise operation of a score_mod callback."}
    entry = core.typed_dict_schema(keys, ref="ScoreStep", metadata=about, extra_behavior="forbid")
    return core.no_info_wrap_validator_function(_read, entry)


Steps = Annotated[tuple[Annotated[ScoreStep, GetPydanticSchema(_step_schema)], ...], Strict(False)]


def step_name(number: int) -> str:
    return f"step_{number}"


class Ends(NamedTuple):
    """The argument and the result of a callback that is spelt out as nodes."""

    argument: Tensor
    result: Tensor


class NotSteps(Exception):
    """The message says why a callback cannot be stored as steps."""


def outline(
    callbacks: Mapping[str, Ends], producer: Callable[[Tensor], Node | None]
) -> tuple[dict[str, tuple[ScoreStep, ...]], dict[str, Tensor]]:
    """Returns the steps of each callback, and the captured tensors by port. Raises NotSteps.

    A tensor is captured if `producer` gives no node for it. The order of the nodes has no effect on the result.
    """
    names = {ends.argument: ARGUMENTS[key] for key, ends in callbacks.items()}
    steps, captures, bodies = list[ScoreStep](), dict[str, Tensor](), {}

    def name_of(tensor: Tensor, depth: int) -> str:
        if max(depth, len(steps)) > MOST_STEPS:
            raise NotSteps(f"it has more than {MOST_STEPS} operations")
        if tensor in names:
            return names[tensor]
        if (node := producer(tensor)) is None:
            if len(captures) == len(CAPTURES):
                raise NotSteps(f"it reads more than {len(CAPTURES)} tensors and numbers")
            names[tensor] = CAPTURES[len(captures)].name
            captures[names[tensor]] = tensor
            return names[tensor]
        if not node.op.is_elementwise:
            raise NotSteps(f"{title(node)} is not pointwise")
        op = cast("Pointwise", node.op)
        if not tensor.is_virtual:
            raise NotSteps(f"it makes {label(tensor)} an output")
        operands = tuple(name_of(node[port], depth + 1) for port in sorted(node.inputs))
        parameters = tuple(op.parameters().items())
        steps.append(ScoreStep(op.mode, operands, type_of(tensor), op.compute_data_type or "FLOAT", parameters))
        return names.setdefault(tensor, step_name(len(steps) - 1))

    for key in (key for key in ARGUMENTS if key in callbacks):
        start, result = len(steps), name_of(callbacks[key].result, 0)
        if len(steps) == start and result != ARGUMENTS[key]:  # a callback's result is that of its last step
            steps.append(ScoreStep("IDENTITY", (result,)))
        bodies[key] = tuple(steps[start:])
    return bodies, captures


def as_node(op: Pointwise, operands: list[Tensor], data_type: DataType) -> Node:
    """Returns a node whose result has the shape to which the operands broadcast, and no strides."""
    dim = tuple(map(max, zip(*((1, 1, 1, *tensor.dim)[-4:] for tensor in operands), strict=True)))
    result = Tensor(dim, data_type=data_type, is_virtual=True)
    return Node(op, dict(zip(op.inputs.names, operands, strict=False)), {OUT_0.name: result})
