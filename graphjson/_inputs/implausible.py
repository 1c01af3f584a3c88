"""Finds values that cuDNN takes without complaint, and that make no sense on their port."""

from collections.abc import Callable, Iterator

import numpy as np

from graphjson._arrays.biases import score_biases
from graphjson._arrays.groups import groups_of
from graphjson._arrays.rounding import Array, Arrays, compact
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import values
from graphjson._ir import Graph, Node, Port, Role, connected, operand, title
from graphjson._ops.attention.ports import ATTN_SCALE, DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV
from graphjson._ops.batchnorm import MOMENTUM, PREV_RUNNING_VAR
from graphjson._ops.norm import EPSILON, INV_VARIANCE
from graphjson._verify.advice import scale_mistake

#: No bias is this large unless it is meant to mask.
_MASKING = 1e4
#: For a port or a role: a test for the values that make no sense, and what to give instead.
_RANGES: dict[Port | Role, tuple[Callable[[Array], Array], str]] = {
    Role.SCALE: (lambda x: x <= 0, "Give a positive factor. A scale of 0 was often never initialized."),
    DROPOUT_MASK: (lambda x: (x != 0) & (x != 1), "Give 1 to keep and 0 to drop; Dropout_scale does the scaling."),
    DROPOUT_SCALE: (lambda x: x < 1, "Give 1 / (1 - p), where p is the probability of dropping."),
    EPSILON: (lambda x: (x < 0) | (x >= 1), "Give a small positive number, such as 1e-5."),
    MOMENTUM: (lambda x: (x < 0) | (x > 1), "Give the weight of the new batch, from 0 to 1."),
    INV_VARIANCE: (lambda x: x < 0, "Give 1 / sqrt(variance + epsilon). It may have changed places with the mean."),
    PREV_RUNNING_VAR: (lambda x: x < 0, "Give the running variance. It may have changed places with the mean."),
}
#: A node undoes the one with the other, so their product is 1.
_RECIPROCALS = {DROPOUT_SCALE_INV: DROPOUT_SCALE, "Descale_S": "Scale_S", "Descale_dP": "Scale_dP"}


def marking_value(array: Array) -> float | None:
    """Returns the positive value of an array that holds only that one and 0."""
    distinct = compact(array)
    if not distinct.flat[0] >= 0 or not 0 < (count := np.count_nonzero(distinct)) < distinct.size:
        return None
    largest = distinct.max()
    return float(largest) if np.count_nonzero(distinct == largest) == count else None


def check_biases(graph: Graph, arrays: Arrays) -> Iterator[Finding]:
    for bias, reader in score_biases(graph).items():
        with np.errstate(invalid="ignore"):
            value = marking_value(arrays[bias]) if bias in arrays else None
        if value and (value == 1 or _MASKING <= value < np.inf):
            effect = "it masks nothing" if value == 1 else "the keys that it marks get all the attention"
            problem = f"{reader} and holds only 0 and {value:g}, so {effect}"
            yield values.MASK_AS_BIAS.at(bias, (), problem)


def check_plausible(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node in graph.nodes:
        given = {port: known[t] for port, t in connected(node) if port in node.inputs and t in known}
        for port in given:
            if found := _out_of_range(port, given[port]) or _out_of_place(node, port, given):
                problem, help = found
                yield values.IMPLAUSIBLE.at(node[port], (), f"{title(node)}: {operand(node, port)} {problem}", help)


def _out_of_range(port: Port, array: Array) -> tuple[str, str] | None:
    if entry := _RANGES.get(port) or _RANGES.get(port.role):
        is_senseless, help = entry
        distinct = compact(array)
        with np.errstate(invalid="ignore"):
            places = is_senseless(distinct) & np.isfinite(distinct)  # NaN and infinity have their own rule
        if places.any():
            return f"holds {float(distinct.flat[places.argmax()]):g}", help
    return None


def _out_of_place(node: Node, port: Port, given: dict[Port, Array]) -> tuple[str, str] | None:
    """Checks a value against the node's sizes and its other values."""
    if port.role is Role.GROUP_OFFSETS:
        offsets, groups = given[port].ravel(), groups_of(node)
        if len(offsets) == groups.count and offsets[0] > 0 and offsets[-1] == groups.rows:
            problem = f"starts at {offsets[0]} and ends at the last row, {groups.rows}, as the ends of the groups would"
            return problem, "Give the first row of each group: put 0 in front, and drop the last entry."
    scalars = {str(name): float(array.flat[0]) for name, array in given.items() if name.scalar}
    if (value := scalars.get(port)) is None:
        return None
    if port == ATTN_SCALE:
        return scale_mistake(node, value)
    if port == EPSILON and 0 < scalars.get(MOMENTUM, 1) < 1e-3 < value:
        return f"is {value:g}, and MOMENTUM is {scalars[MOMENTUM]:g}", "The two look swapped. Exchange them."
    partner = _RECIPROCALS.get(port, "")
    if (other := scalars.get(partner, 0)) > 0 and abs(value * other - 1) > 0.02:
        return f"is {value:g}, which does not undo {partner}, {other:g}", f"Give {1 / other:g}, or change {partner}."
    return None
