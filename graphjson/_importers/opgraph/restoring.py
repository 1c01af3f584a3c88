"""Gives a frontend's document back the callbacks that cuDNN's own JSON of the same graph shows."""

from typing import Any

from graphjson._importers.opgraph import scores as features
from graphjson._importers.opgraph.attention import find_attention
from graphjson._importers.opgraph.candidate import Unmatched
from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._importers.opgraph.operations import Translator
from graphjson._importers.opgraph.summary import features_of
from graphjson._ir import Graph, Node, has
from graphjson._ops.attention import attention_of, ports
from graphjson._ops.attention.score_mod import may_hide_callback, with_callbacks, with_lost_callback
from graphjson._ops.attention.steps import NotSteps


def restore_callbacks(graph: Graph, operation_graph: Any, *, has_same_uids: bool) -> Node | None:
    """Replaces the graph's attention node with one that has its callbacks, or that is marked as having lost them.

    Returns the new node, or None if `operation_graph` shows no callback or is not understood.
    """
    nodes = [node for node in graph.nodes if node.op.is_attention]
    if len(nodes) != 1 or not may_hide_callback(node := nodes[0]):
        return None
    try:
        found = find_attention(Translator(operation_graph).nodes)
    except (Untranslatable, RecursionError):
        return None
    if not found or found.is_backward != node.op.is_backward:
        return None
    op, own = attention_of(node), features_of(node)
    scales = own[features.SCALE] + 2 * op.is_fp8
    is_padded = op.padding_mask or bool(found.lengths and not has(node, ports.SEQ_LEN_Q, *ports.CUMULATIVE_LENGTHS))
    own[features.PADDING] = 2 * is_padded  # cuDNN 9.0 to 9.9 get it twice in a backward pass
    try:
        callbacks = found.callbacks_beyond(0 if found.is_unified else scales, own)
        if all(ends.result is ends.argument for ends in callbacks.values()) and (is_padded or not found.lengths):
            return None
        restored = with_callbacks(node, callbacks, found.matcher.uses.producer)
    except (Unmatched, NotSteps):
        restored = with_lost_callback(node)
    by_uid = {tensor.uid: tensor for tensor in graph.tensors}
    lengths = {tensor: node[port] for port, tensor in found.lengths.items() if port in node}
    for port, tensor in [(port, tensor) for port, tensor in restored.inputs.items() if port not in node]:
        if tensor in lengths or (has_same_uids and tensor.uid in by_uid):
            restored.inputs[port] = lengths.get(tensor) or by_uid[tensor.uid]
        else:
            tensor.name, tensor.uid = port, None if tensor.uid in by_uid else tensor.uid
    graph.nodes[graph.nodes.index(node)] = restored
    return restored
