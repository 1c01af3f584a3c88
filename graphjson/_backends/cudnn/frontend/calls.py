"""Holds calls on cudnn-frontend as data, and executes them. `_debug/repro/source.py` prints the same data as Python.

An argument is a plain value, a `Tensor`, an `Enumerator`, or a list or a tuple of those. A keyword may also take a
`Callback`. A `Tensor` stands for the frontend's tensor that an earlier call gave as a result.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._ir import Tensor


@dataclass(frozen=True)
class Enumerator:
    enumeration: str
    name: str


@dataclass(frozen=True)
class GraphCall:
    """Calls a method of the graph."""

    method: str
    operands: Sequence[object]
    keywords: Mapping[str, object]
    #: What the method returns, in order, by port. None stands for a result that is not wanted.
    results: Mapping[str, Tensor | None]


@dataclass(frozen=True)
class SetterCalls:
    """Calls methods of a tensor, each with its one argument."""

    tensor: Tensor
    arguments: Mapping[str, object]


FrontendCall = GraphCall | SetterCalls


@dataclass(frozen=True)
class Callback:
    """A function that the frontend calls with a graph and tensors. Its body may also use tensors from outside."""

    parameters: Mapping[str, Tensor]
    body: Sequence[FrontendCall]
    result: Tensor
    #: Those of its own tensors that a later callback of the same call uses.
    saved: Sequence[Tensor] = ()


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields the tensors that must have been made before this call or argument is used."""
    match value:
        case Tensor():
            yield value
        case list() | tuple():
            yield from (tensor for item in value for tensor in tensors_in(item))
        case GraphCall():
            saved = {t for each in value.keywords.values() if isinstance(each, Callback) for t in each.saved}
            yield from (t for t in tensors_in([*value.operands, *value.keywords.values()]) if t not in saved)
        case SetterCalls():
            yield from tensors_in([value.tensor, *value.arguments.values()])
        case Callback():
            made = (t for call in value.body if isinstance(call, GraphCall) for t in call.results.values())
            own = {*value.parameters.values(), *made}
            yield from (tensor for tensor in tensors_in([*value.body, value.result]) if tensor not in own)


def make_calls(
    calls: Sequence[FrontendCall], graph: Any, outer: Mapping[Tensor, Any] | None = None
) -> dict[Tensor, Any]:
    """Makes the calls on a compiled graph or on a `cudnn.pygraph`, and returns its tensor for each of ours."""
    made = dict(outer or {})
    for call in calls:
        if isinstance(call, SetterCalls):
            for setter, argument in call.arguments.items():
                getattr(made[call.tensor], setter)(as_argument(argument, made))
            continue
        # Callbacks run later, when the graph is built, and share a scope of their own.
        scope = dict(made) if any(isinstance(each, Callback) for each in call.keywords.values()) else made
        keywords = {key: as_argument(argument, scope) for key, argument in call.keywords.items()}
        returned = getattr(graph, call.method)(*as_argument(call.operands, made), **keywords)
        results = returned if isinstance(returned, list) else [returned] * len(call.results)
        for tensor, result in zip(call.results.values(), results, strict=True):
            if tensor is not None:
                # A result that the frontend withholds gets a stand-in, so that the comparison can name its port.
                made[tensor] = graph.tensor(tensor.dim, tensor.stride) if result is None else result
    return made


def as_argument(argument: object, made: dict[Tensor, Any]) -> Any:
    """Returns an argument as the frontend takes it."""
    match argument:
        case Tensor():
            return made[argument]
        case list() | tuple():
            return type(argument)(as_argument(item, made) for item in argument)
        case Enumerator():
            # One that the frontend lacks is left unset, which the comparison finds.
            return getattr(getattr(frontend(), argument.enumeration), argument.name, None)
        case Callback():

            def replay(graph: Any, *tensors: Any) -> Any:
                passed = dict(zip(argument.parameters.values(), tensors, strict=True))
                own = make_calls(argument.body, graph, {**made, **passed})
                made.update((tensor, own[tensor]) for tensor in argument.saved)
                return own[argument.result]

            return replay
    return argument
