"""Finds the inputs that are added to scores before a softmax, where a boolean mask has no place."""

from graphjson._ir import Graph, Node, Tensor, Uses, label, title
from graphjson._ops.attention.ports import BIAS


def score_biases(graph: Graph) -> dict[Tensor, str]:
    """Returns each such input, with a clause that says so. Attention may be one node, or be spelled out."""
    uses, found = Uses(graph.nodes), {}
    for node in graph.nodes:
        if node.op.is_attention:
            added, adder = [node[BIAS]] if BIAS in node else [], f"the scores of {title(node)}"
        elif _adds_before_softmax(node, uses):
            added, adder = list(node.inputs.values()), f"scores by {title(node)}"
        else:
            continue
        for tensor in added:
            while (producer := uses.producer(tensor)) and (producer.op.is_view or _is(producer, "IDENTITY")):
                (tensor,) = producer.inputs.values()
            if not producer:
                found[tensor] = f"{label(tensor)} is added to {adder}"
    return found


def _is(node: Node, mode: str) -> bool:
    return node.op.is_elementwise and node.op.mode_name() == mode


def _adds_before_softmax(node: Node, uses: Uses) -> bool:
    """A softmax subtracts each row's largest score, and exponentiates the rest."""
    if not _is(node, "ADD") or not any(map(uses.producer, node.inputs.values())):
        return False
    shifts = [reader for reader in uses.readers(node["OUT_0"]) if _is(reader, "SUB")]
    return any(_is(reader, "EXP") for shift in shifts for reader in uses.readers(shift["OUT_0"]))
