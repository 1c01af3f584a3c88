"""The checks that each node kind goes through, stage by stage: those of every kind, of its traits, and its own."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from graphjson._diagnostics import closest, did_you_mean, quote
from graphjson._diagnostics.rules import ragged, structure
from graphjson._ir.op import Checks, Findings, Inferred, Node, Op, Ports, fault, operand, require
from graphjson._ops.traits import OnPorts

#: A check, and the ports without any of which it has nothing to say. None stands for every node.
Step = tuple[Callable[[Node], Findings], frozenset[str] | None]


class Stages(NamedTuple):
    """The stages of `Checks`, without the steps that do nothing."""

    check_ports: list[Step]
    check: list[Step]
    infer: list[Callable[[Node], Mapping[str, Inferred]]]
    check_outputs: list[Step]


@cache
def stages_of(kind: type[Op]) -> Stages:
    return Stages(
        [(_check_declared_ports, None), *_steps(kind, "check_ports")],
        [(_check_ragged_ports, None), *_steps(kind, "check")],
        [infer for infer, _ in _steps(kind, "infer")],
        _steps(kind, "check_outputs"),
    )


def _steps(kind: type[Op], stage: str) -> list[tuple[Callable[[Node], Any], frozenset[str] | None]]:
    idle, own = getattr(Checks, stage), getattr(kind, stage)
    steps = [
        (getattr(trait, stage), frozenset(trait.ports.split()) if isinstance(trait, OnPorts) else None)
        for trait in kind.traits
        if getattr(type(trait), stage) is not idle
    ]
    return steps if own is idle else [*steps, (lambda node: own(node.op, node), None)]


def _check_declared_ports(node: Node) -> Findings:
    kind = type(node.op)
    return [*_misfit(node, "inputs", kind.inputs), *_misfit(node, "outputs", kind.outputs)]


def _misfit(node: Node, side: str, declared: Ports) -> Findings:
    ports = getattr(node, side)
    if declared.admit(ports):
        return ()
    if declared.numbered:
        gap = next(n for n in count() if str(n) not in ports)
        return [fault(structure.MISSING_PORT, node, side, f"its {side} are numbered from 0, but {gap} is missing")]
    if unknown := [port for port in ports if port not in declared.names]:
        message = f"it has no port {quote(unknown[0])}{did_you_mean(closest(unknown[0], declared.names))}"
        return [fault(structure.UNKNOWN_PORT, node, unknown[0], message)]
    return require(node, " ".join(declared.required), "its kind")


def _check_ragged_ports(node: Node) -> Findings:
    allowed = node.op.ragged_ports
    for side in (node.inputs, node.outputs):
        for port, tensor in side.items():
            if tensor.ragged_offset is not None and port not in allowed:
                message = f"{operand(node, port)} is ragged, which has no meaning on this port of {node.tag}"
                return [fault(ragged.NO_RAGGED_MEANING, node, port, message)]
    return ()
