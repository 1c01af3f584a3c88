"""Follows the backward pass of PyTorch's math attention, which is no operator but a stretch of autograd's graph."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from graphjson._importers.torch.calls import Arguments, Call, Values, as_batch, operand_of
from graphjson._importers.torch.graphs import AttentionForm

#: The backend of attention that torch.compile breaks up. It is seen once, while it is traced.
TRACED = "math, traced"
_GRADIENTS = {"query": "dQ", "key": "dK", "value": "dV"}


def watch(
    forward: Call,
    arguments: Arguments,
    o: torch.Tensor,
    first_node: int,
    wants_values: bool,
    start: Callable[[list[Call]], list[tuple[Call, Callable[[Values], None]]]],
    guarded: Callable[[], AbstractContextManager[None]],
) -> None:
    """Reports the call when the gradient of `o` arrives. It adds hooks to autograd's nodes, and no node."""
    form, backend, device, obstacle = forward.form, forward.backend, forward.device, forward.obstacle
    assert isinstance(form, AttentionForm) and o.grad_fn
    form, lead = form._replace(has_stats=True), tuple(o.shape[:-3])
    if backend == TRACED:
        for _, after in start([forward._replace(form=form._replace(do=form.operands()[1]["O"]))]):
            after({})
        return
    edges = dict(_edges(arguments, o.grad_fn, first_node))
    # Under checkpointing, keeping the inputs would undo the saving. A broadcast operand gets a sum of gradients.
    is_plain = all(arguments[key].numel() == forward.inputs[name[1]].numel() for key, name in _GRADIENTS.items())
    is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    kept: Values = {}
    if wants_values and forward.has_values and edges and is_plain and not is_checkpointed:
        kept = forward.inputs | {"O": as_batch(o, lead)}
        kept = {name: each.detach() if isinstance(each, torch.Tensor) else each for name, each in kept.items()}
    versions, names, gradients = _versions(kept), set(edges), Values()
    started: list[tuple[Call, Callable[[Values], None]]] = []

    def finish() -> None:
        while started:
            started.pop()[1](dict(gradients))
        gradients.clear()

    def arrive(incoming: tuple[torch.Tensor | None, ...]) -> None:
        with guarded():
            if incoming[0] is not None:
                inputs = kept | {"DO": as_batch(incoming[0], lead)}
                has_values = bool(kept) and _versions(kept) == versions
                backward = form._replace(do=operand_of(inputs["DO"]))
                started[:] = start([Call(backward, backend, device, inputs, dict, obstacle, has_values)])
                kept.clear()
                if not has_values:
                    finish()

    def leave(name: str, position: int, outgoing: tuple[torch.Tensor | None, ...], _: object) -> None:
        with guarded():
            if started and (gradient := outgoing[position]) is not None:
                gradients[name] = as_batch(gradient, lead)
                if gradients.keys() == names:
                    finish()

    o.grad_fn.register_prehook(arrive)
    for name, (node, position) in edges.items() if kept else ():
        node.register_hook(partial(leave, name, position))


def _versions(values: Values) -> list[int]:
    return [each._version for each in values.values() if isinstance(each, torch.Tensor) and not each.is_inference()]


def _edges(arguments: Arguments, last: Any, first_node: int) -> Iterator[tuple[str, tuple[Any, int]]]:
    """Yields the node and the position at which each gradient leaves. Q is used first and V last, if they are one."""
    nodes, exits = [last], []
    for node in nodes:  # the list grows meanwhile
        for position, (target, number) in enumerate(node.next_functions):
            if target is not None and not first_node <= target._sequence_nr() <= last._sequence_nr():
                exits.append((node, position, target, number))
            elif target is not None and target not in nodes:
                nodes.append(target)
    waiting = {name: arguments[key] for key, name in _GRADIENTS.items()}
    for node, position, target, number in sorted(exits, key=lambda each: each[0]._sequence_nr()):
        for name, tensor in waiting.items():
            if getattr(target, "variable", None) is tensor or (target is tensor.grad_fn and number == tensor.output_nr):
                yield name, (node, position)
                del waiting[name]
                break
