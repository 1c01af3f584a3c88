"""Checks the inputs that a forward pass saved for a backward node, since wrong ones give wrong gradients that match.

Attention's are judged as outputs of the forward pass. A norm's are held to X, within two roundings of its type or 1e-3.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from graphjson._arrays.rounding import Array, Arrays, epsilon, is_floating, widen
from graphjson._compare import Comparison, check_outputs, doubted
from graphjson._compare.draws import random_tensors
from graphjson._diagnostics import listing
from graphjson._inputs.random_inputs.consistency import moved_from
from graphjson._inputs.undefined import defined_rows
from graphjson._ir import Graph, Node, Tensor, Uses, operand, type_of
from graphjson._ops.attention import Sdpa, SdpaFp8, SdpaMxfp8, attention_of
from graphjson._ops.attention.ports import K_T, STATS, O, Q, V
from graphjson._ops.attention.score_mod import SdpaScoreMod
from graphjson._ops.norm import EPSILON, INV_VARIANCE, MEAN
from graphjson._reference import evaluate, norm, with_derived
from graphjson._reference.kernels import scalar

_SAVED = (O, STATS, MEAN, INV_VARIANCE)
#: A backward norm need not state the epsilon of its forward pass, which may then be up to this.
_LARGEST_EPSILON = 1e-2


def distrust(
    graph: Graph,
    inputs: Arrays,
    comparisons: list[Comparison],
    given: Collection[Tensor] | None = None,
    *,
    sample: bool = False,
) -> list[Comparison]:
    """Makes the outputs inconclusive that follow from a wrong saved input. Only the `given` inputs are checked."""
    uses, random, reasons = Uses(graph.nodes), random_tensors(graph), {}

    def is_given(tensor: Tensor) -> bool:
        return moved_from(tensor, uses)[0] in (inputs if given is None else given)

    for node in (node for node in graph.nodes if node.op.is_backward and random.isdisjoint(node.inputs.values())):
        if saved := {port: t for port, t in node.inputs.items() if port in _SAVED and is_given(t)}:
            known = with_derived(graph, inputs) | evaluate(graph, inputs, node.inputs.values())
            check = partial(_of_attention, sample=sample) if node.op.is_attention else _of_norm
            with np.errstate(all="ignore"):
                if faults := list(check(graph, node, known, saved)):
                    reasons[node] = f"it follows from a wrong input: {listing(faults)}"
    return list(doubted(graph, comparisons, reasons))


def _fault(node: Node, port: str, where: str, hint: str | None) -> str:
    return f"{operand(node, port)} is not what the forward pass gives ({'; '.join(filter(None, [where, hint]))})"


def _of_attention(graph: Graph, node: Node, known: Arrays, saved: dict[str, Tensor], sample: bool) -> Iterator[str]:
    op = attention_of(node)
    kind = SdpaMxfp8 if op.is_mx else SdpaFp8 if op.is_fp8 else SdpaScoreMod if op.has_score_mod else Sdpa
    inputs = {port: tensor for port, tensor in node.inputs.items() if port in kind.inputs.names}
    outputs = {port.name: replace(node[port], is_virtual=False) for port in (O, STATS)}
    if op.is_mx:  # forward, V has its scales along the tokens. K_T has those too, and serves to get Stats
        inputs |= {V: node[K_T], "Descale_V": node["Descale_K_T"]}
        outputs[O], saved = replace(node[Q], is_virtual=True, uid=None), {p: t for p, t in saved.items() if p != O}
    elif op.is_fp8:
        inputs["Scale_O"] = replace(node["Descale_O"], uid=None, scalar=None)
        known = known | {inputs["Scale_O"]: 1 / widen(known[node["Descale_O"]])}
    attributes = {name: value for name, value in op if name in kind.model_fields}
    forward = Graph([Node(kind.model_construct(**attributes, generate_stats=True), inputs, outputs)], graph.context)
    ports = {outputs[port]: port for port in saved}
    for found in check_outputs(forward, known, {t: known[saved[port]] for t, port in ports.items()}, sample=sample):
        if found.regions:
            yield _fault(node, ports[found.tensor], found.descriptions[0], found.hint)


def _of_norm(graph: Graph, node: Node, known: Arrays, saved: dict[str, Tensor]) -> Iterator[str]:
    """The forward pass may have seen X before it was rounded, and may have kept its statistics in X's type."""
    x = {port: widen(known[t]) for port, t in node.inputs.items() if port in ("X", MEAN, INV_VARIANCE, EPSILON)}
    mean, variance = norm.moments(node, x["X"])
    types = [type_of(tensor) for tensor in (node["X"], *saved.values())]
    step = max([1e-3, *(2 * epsilon(data_type) for data_type in types if is_floating(data_type))])
    slack = step * np.sqrt(variance + mean**2)
    is_used = np.isfinite(variance)
    if (defined := defined_rows(graph, known)[1].get(node["X"])) is not None:
        is_used &= norm.moments(node, np.where(np.broadcast_to(defined, node["X"].dim), 0, np.nan))[1] == 0

    def fault(port: str, expected: Array, is_near: Array, hint: str | None = None) -> Iterator[str]:
        if (wrong := is_used & ~is_near).any():
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            values = f"{x[port].reshape(wrong.shape)[first]:.6g} where {expected[first]:.6g} is expected"
            yield _fault(node, port, f"{wrong.sum():,} of {wrong.size:,} are wrong, first {values}", hint)

    if MEAN in saved and mean.ndim:
        yield from fault(MEAN, mean, np.abs(x[MEAN].reshape(mean.shape) - mean) <= slack)
    if INV_VARIANCE in saved:
        inverse = x[INV_VARIANCE].reshape(variance.shape)
        least = np.where(is_used, variance, np.inf).argmin()  # where epsilon shows best
        implied = np.clip(np.nan_to_num(inverse.flat[least] ** -2.0 - variance.flat[least]), 0, _LARGEST_EPSILON)
        deviation = np.sqrt(variance + scalar(x, EPSILON, implied))

        is_near = np.abs(1 / inverse - deviation) <= slack + step * deviation
        readings = {"the variance": np.sqrt(inverse), "1 / variance": inverse**-0.5, "the standard deviation": inverse}
        fits = (words for words, each in readings.items() if np.mean(np.abs(each / np.sqrt(variance) - 1) < 0.02) > 0.5)
        hint = (held := next(fits, None)) and f"it holds {held}, not 1 / sqrt(variance + epsilon)"
        yield from fault(INV_VARIANCE, 1 / deviation, is_near, hint)
