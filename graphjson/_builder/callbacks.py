"""Gives an attention node its `score_mod`, by calling the callback once and taking back the nodes that it added."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from numbers import Real
from typing import TYPE_CHECKING, Any

from graphjson._builder.conventions import ScoreMod
from graphjson._builder.editor import Editor, owned
from graphjson._diagnostics.rules import attention
from graphjson._ir import Dims, Node, Tensor, Uses
from graphjson._ir.arguments import graph_error, wrong_value
from graphjson._ir.node import set_attributes
from graphjson._ir.strides import row_major
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.score_mod import with_callbacks
from graphjson._ops.attention.steps import ARGUMENTS, Ends, NotSteps

if TYPE_CHECKING:
    from graphjson._builder.graph import Graph


def given(arguments: Mapping[str, Any]) -> dict[str, list[ScoreMod]]:
    """Returns the functions that each of a node's callbacks is made of, in the order in which they apply."""
    functions = {key: [arguments[key]] for key in ARGUMENTS if arguments.get(key) is not None}
    for key, (function,) in functions.items():
        if not callable(function):
            raise wrong_value(key, function, "a function of the graph and a tensor")
    if (cap := arguments.get("softcap")) is not None:
        if isinstance(cap, bool) or not (isinstance(cap, Real) and isfinite(cap) and float(cap) > 0):
            raise wrong_value("softcap", cap, "a positive number, or None for no cap")
        forward, backward = softcap(float(cap))
        functions.setdefault("score_mod", []).insert(0, forward)
        if "score_mod_bprop" in arguments:
            functions.setdefault("score_mod_bprop", []).append(backward)
    return functions


def softcap(cap: float) -> tuple[ScoreMod, ScoreMod]:
    """Returns the callbacks for cap * tanh(scores / cap) and for its gradient."""
    ratios = []

    def forward(graph: "Graph", scores: Tensor) -> Tensor:
        ratios.append(scores / cap)
        return graph.tanh(ratios[-1]) * cap

    return forward, lambda graph, gradient: graph.tanh_backward(gradient, ratios[-1])


def add_callbacks(graph: "Graph", node: Node, functions: Mapping[str, list[ScoreMod]]) -> Node:
    """Replaces the graph's last node, which is plain attention, with one that has the callbacks."""
    with graph._editing() as editor:
        editor.erase(node)
    earlier = set(graph.nodes)
    try:
        callbacks = _call(graph, attention_of(node).sizes(node)[:4], functions)
        with graph._editing() as editor:
            added = [each for each in graph.nodes if each not in earlier]
            inside = _inside(editor, added, {ends.argument for ends in callbacks.values()})
            node = with_callbacks(node, callbacks, Uses(_tidied(inside)).producer)
            editor.verify(node)
            editor.commit(node)
    except BaseException as error:
        graph.nodes[:] = [each for each in graph.nodes if each in earlier]
        if isinstance(error, NotSteps):
            raise graph_error(attention.SCORE_MOD_STEPS, f"the callback cannot be stored: {error}") from None
        raise
    return node


def _call(graph: "Graph", dim: Dims, functions: Mapping[str, list[ScoreMod]]) -> dict[str, Ends]:
    context, callbacks = graph.context, {}
    # cuDNN holds the scores in FLOAT, whatever a model's other intermediates are.
    graph.context = replace(context, intermediate_data_type="FLOAT", compute_data_type="FLOAT")
    try:
        for key in (key for key in ARGUMENTS if key in functions):
            with graph._editing():
                result = argument = Tensor(dim, row_major(dim), "FLOAT", ARGUMENTS[key], _owner=graph)
            for function in functions[key]:
                result = owned(graph, f"the result of {key}", function(graph, result), graph.producer)
            callbacks[key] = Ends(argument, result)
    finally:
        graph.context = context
    return callbacks


def _inside(editor: Editor, added: list[Node], varying: set[Tensor]) -> list[Node]:
    """Takes the callbacks' nodes out of the graph. A view of a table, and whatever that reads, stays in it."""
    for node in added:
        if not varying.isdisjoint(node.inputs.values()):
            varying.update(node.outputs.values())
    inside = []
    for node in reversed(added):
        results = node.outputs.values()
        is_private = all(tensor.is_virtual and not editor.is_used(tensor) for tensor in results)
        if not varying.isdisjoint(results) or (node.op.is_elementwise and is_private):
            editor.erase(node)
            inside.append(node)
    return inside


def _tidied(nodes: list[Node]) -> list[Node]:
    """Returns copies in which a number that was written several times is one tensor, and so takes one port.

    Their logic is computed in FLOAT, which gives the same results, since cuDNN has no BOOLEAN arithmetic in a callback.
    """
    first: dict[str, Tensor] = {}

    def shared(tensor: Tensor) -> Tensor:
        is_number = tensor.scalar and not tensor.name and tensor.uid is None
        return first.setdefault(repr(tensor.scalar), tensor) if is_number else tensor

    copies = [replace(node, inputs={port: shared(tensor) for port, tensor in node.inputs.items()}) for node in nodes]
    for node in (node for node in copies if node.op.own_compute_type() == "BOOLEAN"):
        set_attributes(node, compute_data_type="FLOAT")
    return copies
