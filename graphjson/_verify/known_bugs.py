"""Known bugs: patterns that cuDNN accepts and then gets wrong.

`validate` warns of them, and the cuDNN backend avoids them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Op, report
from graphjson._ops.attention import Attention
from graphjson._ops.pointwise import Pointwise


@dataclass(frozen=True)
class KnownBug:
    effect: str
    seen_with: tuple[str, ...]
    kind: type[Op]
    #: Returns the port or the attribute that shows the pattern, if a node of that kind has it.
    find: Callable[[Node], str | None]
    #: Whether only the engine for graphs of pointwise nodes and reductions has the bug.
    unfused_only: bool = False


def _vector_against_batch(node: Node) -> str | None:
    dim = node["OUT_0"].dim
    if len(dim) != 3 or 1 in dim:
        return None
    for port, tensor in node.inputs.items():
        if len(tensor.dim) - tensor.dim.count(1) == 1:
            return port
    return None


def _no_unit_stride(node: Node) -> str | None:
    for port, tensor in (*node.inputs.items(), *node.outputs.items()):
        if 1 in tensor.stride or tensor.is_virtual:
            continue
        if tensor.dim == node["OUT_0"].dim and max(tensor.dim) > 1 and 0 not in tensor.stride:
            return port
    return None


def _leaky_and_clipped(node: Node) -> str | None:
    op = node.op
    assert isinstance(op, Pointwise)
    clipped = op.mode == "RELU_FWD" and op.relu_lower_clip_slope and op.relu_upper_clip is not None
    return "relu_upper_clip" if clipped else None


def _nested_offsets(node: Node) -> str | None:
    ports = (node.inputs | node.outputs).items()
    return next((port for port, tensor in ports if tensor.ragged_offset and tensor.ragged_offset.ragged_offset), None)


KNOWN_BUGS = (
    KnownBug(
        "computes only batch entry 0 correctly when an operand of rank 3 is broadcast along two axes",
        ("9.19", "9.27"),
        Pointwise,
        _vector_against_batch,
        unfused_only=True,
    ),
    KnownBug(
        "faults with a misaligned address when an operand has no axis of stride 1",
        ("9.19", "9.27"),
        Pointwise,
        _no_unit_stride,
        unfused_only=True,
    ),
    KnownBug(
        "lets large results pass the upper clip of a RELU that also has a slope",
        ("9.19",),
        Pointwise,
        _leaky_and_clipped,
    ),
    KnownBug(
        "never receives the offsets of nested offsets, and reads the inner ones as if they were dense",
        ("9.19", "9.29"),
        Attention,
        _nested_offsets,
    ),
)


def bugs_in(graph: Graph) -> Iterator[tuple[Node, str, KnownBug]]:
    """Yields each known bug that a resolved graph meets, with its node and its port or attribute."""
    is_unfused = all(node.op.converts_operands for node in graph.nodes)
    bugs = [bug for bug in KNOWN_BUGS if is_unfused or not bug.unfused_only]
    for node in graph.nodes:
        for bug in bugs:
            if isinstance(node.op, bug.kind) and (where := bug.find(node)):
                yield node, where, bug


def check_known_bugs(graph: Graph) -> Iterator[Finding]:
    for node, where, known in bugs_in(graph):
        yield report(backends.KNOWN_BUG, node, where, f"cuDNN {known.effect} (seen with {listing(known.seen_with)})")
