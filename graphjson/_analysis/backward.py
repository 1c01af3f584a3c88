"""Finds backward attention that reads a tensor in another layout than its forward graph writes it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import legacy
from graphjson._ir import Graph, Node, Tensor, has, report
from graphjson._ops.attention import attention_of, ports

_SAVED = (ports.O, ports.STATS)


def disagreements(graphs: Mapping[str, Graph]) -> Iterator[tuple[str, Finding]]:
    """Takes resolved graphs by name, and yields each finding with the name of its backward graph."""
    passes: defaultdict[tuple[bool, Hashable], list[tuple[str, Node]]] = defaultdict(list)
    for name, graph in graphs.items():
        for node in graph.nodes:
            if node.op.is_attention and all(has(node, port) for port in (ports.Q, ports.K, ports.V, *_SAVED)):
                passes[attention_of(node).is_backward, _problem(node)].append((name, node))
    for (is_backward, problem), readers in passes.items():
        writers = passes.get((False, problem), []) if is_backward else []
        for name, backward in readers if writers else ():
            other, forward = min(writers, key=lambda writer: len(_unlike(writer[1], backward)))
            for port in _unlike(forward, backward):
                message = (
                    f"this graph reads {port} with {_described(backward[port])}, but {other}, the forward graph over "
                    f"the same Q, K and V, writes it with {_described(forward[port])}"
                )
                yield name, report(legacy.PASSES_DISAGREE, backward, port, message)


def _problem(node: Node) -> Hashable:
    """Returns what the two passes of one call have in common."""
    op, operands = attention_of(node), (node[port] for port in (ports.Q, ports.K, ports.V))
    return (*((t.dim, t.data_type, _layout(t)) for t in operands), op.left_bound, op.right_bound, ports.BIAS in node)


def _unlike(forward: Node, backward: Node) -> list[str]:
    return [port for port in _SAVED if _layout(forward[port]) != _layout(backward[port])]


def _layout(tensor: Tensor) -> Hashable:
    """Leaves out the strides that are never used: those of extents of 1, and that of a ragged batch."""
    is_ragged = tensor.ragged_offset is not None
    steps = [step * (extent > 1) for extent, step in zip(tensor.dim, tensor.stride, strict=False)]
    return is_ragged, *steps[is_ragged:]


def _described(tensor: Tensor) -> str:
    return f"strides {list(tensor.stride)}{' and ragged offsets' if tensor.ragged_offset else ''}"
