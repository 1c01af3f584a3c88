"""Comparing two backends' outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphjson._interpreter import execute
from graphjson._ir import Graph, Node, Role, Tensor, connected, type_of
from graphjson._ops.attention.ports import MAX, STATS, SUM_EXP
from graphjson._runtime.rounding import Array, Arrays, is_floating, widen
from graphjson._values.undefined import defined, poisoned, poisoned_padding

__all__ = ["Comparison", "check_outputs", "compare", "poisoned", "random_outputs", "reached_by_padding", "tolerance"]

_TOLERANCES = {"HALF": 2e-3, "BFLOAT16": 1e-2, "FP8_E4M3": 8e-2, "FP8_E5M2": 8e-2, "FP4_E2M1": 8e-2}
_FLOAT, _TF32 = 1e-4, 1e-3


@dataclass(frozen=True)
class Comparison:
    """The distance of one output from the expected one."""

    tensor: Tensor
    #: The norm of the difference over the norm of the expected values; inf where NaNs or infinities differ.
    error: float = 0.0
    tolerance: float = 0.0
    #: Where the two differ most, and anything else that a reader should know.
    details: tuple[str, ...] = ()
    #: Why the output was not compared.
    skipped: str | None = None

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.skipped:
            return f"not compared: {self.skipped}"
        return "; ".join([f"error {self.error:.1e}, tolerance {self.tolerance:.0e}", *self.details])


def tolerance(graph: Graph) -> float:
    """Returns the tolerance of floating outputs, which follows the narrowest type in the graph."""
    tensors = [t for node in graph.nodes for t in (node.inputs | node.outputs).values() if not t.is_pass_by_value]
    least = _TF32 if any(node.op.is_contraction for node in graph.nodes) else _FLOAT
    return max([least, *(_TOLERANCES.get(type_of(tensor), 0) for tensor in tensors)])


def check_outputs(graph: Graph, inputs: Arrays, got: Arrays) -> list[Comparison]:
    """Compares outputs with the reference's. The reference reuses any random numbers that are among them."""
    reused = {dump: got[dump] for node in graph.nodes if (dump := _random_numbers(node)) in got and dump}
    skipped = dict.fromkeys(random_outputs(graph, reused), "cuDNN's random stream decides it, and no output holds that")
    skipped |= dict.fromkeys(reused, "it holds cuDNN's random numbers, which the reference took over")
    return [
        Comparison(found.tensor, skipped=skipped[found.tensor]) if found.tensor in skipped else found
        for found in compare(graph, inputs, got, execute(graph, inputs, reused))
    ]


def reached_by_padding(
    graph: Graph, inputs: Arrays, got: Arrays, run: Callable[[Arrays], Arrays]
) -> list[Tensor] | None:
    """Returns the outputs that change when the rows past each length are NaN, or None if there are no such rows."""
    padded = poisoned_padding(graph, inputs)
    if not padded:
        return None
    again = run(poisoned(graph, inputs) | padded)
    return [found.tensor for found in compare(graph, inputs, again, got) if not found.matches]


def compare(graph: Graph, inputs: Arrays, got: Arrays, expected: Arrays) -> list[Comparison]:
    """Compares each of the graph's outputs over its defined elements. Integers must be equal."""
    masks, allowed = defined(graph, inputs), tolerance(graph)
    comparisons = []
    for tensor in graph.outputs:
        # A ragged buffer may run on past its last sequence.
        size = len(masks[tensor]) if tensor.ragged_offset else None
        actual, wanted = widen(got[tensor][:size]), widen(expected[tensor][:size])
        mask = np.broadcast_to(masks.get(tensor, True), wanted.shape)
        with np.errstate(all="ignore"):
            error, details = _difference(actual, wanted, mask)
        comparisons.append(Comparison(tensor, error, allowed if is_floating(type_of(tensor)) else 0, details))
    return comparisons


def _difference(actual: Array, wanted: Array, mask: Array) -> tuple[float, tuple[str, ...]]:
    both_nan = mask & np.isnan(actual) & np.isnan(wanted)
    remarks: tuple[str, ...] = (f"{both_nan.sum()} NaN in both",) if both_nan.any() else ()
    differs = mask & (actual != wanted) & ~both_nan
    if not differs.any():
        return 0.0, remarks
    finite = np.isfinite(actual) & np.isfinite(wanted)
    # Two large integers that differ may be one float.
    distance = np.maximum(np.abs(actual.astype(float) - wanted), actual.dtype == np.int64)
    distance = np.where(differs, np.where(finite, distance, np.inf), 0)
    if count := np.count_nonzero(differs & ~finite):
        remarks += (f"{count} NaN or infinite in only one",)
    unit = distance.max()  # keeps the squares within range
    error = np.linalg.norm(distance / unit) / np.linalg.norm(wanted[mask & finite] / unit) if unit < np.inf else unit
    worst = np.unravel_index(distance.argmax(), distance.shape)
    shown = [f"{side[worst]:.6g}" if side.dtype == np.float64 else str(side[worst]) for side in (actual, wanted)]
    return float(error), (f"worst at {list(map(int, worst))}: {shown[0]} against {shown[1]}", *remarks)


def _random_numbers(node: Node) -> Tensor | None:
    """Returns the output that holds a node's random numbers, if it has one."""
    return next((tensor for _, tensor in connected(node, Role.RANDOM)), None)


def random_outputs(graph: Graph, reused: Arrays | None = None) -> list[Tensor]:
    """Returns the outputs that depend on a random stream which the `reused` numbers do not replace."""
    random: set[Tensor] = set()
    for node in graph.nodes:
        if not random.isdisjoint(node.inputs.values()):
            random.update(node.outputs.values())
        elif node.op.draws_random_numbers() and _random_numbers(node) not in (reused or ()):
            # The softmax's statistics are taken before dropout.
            random.update(tensor for port, tensor in node.outputs.items() if port not in (STATS, MAX, SUM_EXP))
    return [tensor for tensor in graph.outputs if tensor in random]
