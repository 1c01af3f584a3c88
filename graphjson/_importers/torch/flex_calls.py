"""Reads a call of FlexAttention's higher-order operator, whose kernels and values the dispatcher never sees."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from graphjson._builder.graph import Graph

#: The shape, the strides and the type of a tensor, or else a number as it is.
_StandIn = Any


class FlexForm(NamedTuple):
    """All that decides the graph of a call. Each function takes the tensors that it captured as its last arguments."""

    operands: tuple[_StandIn, ...]
    score_mod: tuple[Callable[..., Any], tuple[_StandIn, ...]]
    mask_mod: tuple[Callable[..., Any], tuple[_StandIn, ...]]
    scale: float
    is_backward: bool

    def graph(self) -> Graph:
        # The call may come from the compiler's tracing, which a new thread is free of.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._translate).result()

    def _translate(self) -> Graph:
        from graphjson._importers.torch.flex import flex_graph

        q, k, v = map(_on_meta, self.operands)
        functions = _bound(*self.score_mod), _bound(*self.mask_mod)
        return flex_graph(q, k, v, *functions, self.scale, backward=self.is_backward)[0]

    def obstacle(self) -> str:
        return "FlexAttention has kernels of its own"


def forms(arguments: Sequence[Any]) -> list[FlexForm]:
    """Returns the forward call and, if there will be one, the backward call. Raises ValueError."""
    padded: list[Any] = [*arguments, (), ()]  # the last two may be left out
    *operands, score_mod, block_mask, scale, _, of_score, of_mask = padded[:9]
    described = [tuple(map(_stand_in, values)) for values in (operands, of_score, of_mask)]
    passes = (False, True) if torch.is_grad_enabled() and any(each.requires_grad for each in operands) else (False,)
    functions = (score_mod, described[1]), (block_mask[-1], described[2])
    return [FlexForm(described[0], *functions, _stand_in(scale), is_backward) for is_backward in passes]


def _stand_in(value: Any) -> _StandIn:
    if isinstance(value, torch.SymInt | torch.SymFloat) or getattr(value, "_has_symbolic_sizes_strides", False):
        raise ValueError("flex_attention that torch.compile traced with dynamic shapes")
    return (tuple(value.shape), value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def _on_meta(value: _StandIn) -> Any:
    return torch.empty_strided(*value[:2], dtype=value[2], device="meta") if isinstance(value, tuple) else value


def _bound(function: Callable[..., Any], captured: tuple[_StandIn, ...]) -> Callable[..., Any]:
    tensors = list(map(_on_meta, captured))
    return lambda *indices: function(*indices, *tensors)
