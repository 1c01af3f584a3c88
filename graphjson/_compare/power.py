"""Whether a comparison that found nothing wrong could have found anything.

A row is blind if its limit and its bounds are so wide that zeros would pass. Rows within the tolerance need no bound,
and pass whatever their bounds are. Only if a blind row that matters passes with a larger error are the bounds of more
rows worked out, to learn what share of them is blind.
"""

from collections.abc import Callable
from math import sqrt

import numpy as np

from graphjson._arrays.rounding import Array, compact, widen
from graphjson._compare.output import Output, any_in_row, count, spread_over
from graphjson._ir import type_of
from graphjson._ops.attention import SdpaBackward
from graphjson._ops.attention.ports import DK, DO, DQ, V

#: A comparison is inconclusive if a zeroed row would pass in more than this share of the rows that matter.
MOST_BLIND = 0.1
_SURVEYED = 512
_SMALLEST_NORMAL_HALF = 2.0**-14


def _excused(output: Output, is_off: Callable[[Array], Array]) -> int:
    """Counts the rows that matter, have such an error, and pass under a limit that zeros would pass too."""
    masks = (s.is_blind & is_off(s.error) & (s.ratio <= 1) for s in output.scores)
    return count([any_in_row(m & s.matters()) for m, s in zip(masks, output.scores, strict=True) if m.any()])


def survey(output: Output) -> list[Array]:
    """Returns rows whose bounds show how many are blind. There are none if no row's pass rests on such a bound."""
    if not _excused(output, lambda error: error > output.limit.share):
        return []
    return spread_over([any_in_row(scores.matters()) for scores in output.scores], _SURVEYED)


def doubt(output: Output, surveyed: list[Array]) -> str | None:
    """Returns why a pass would mean too little, if it would."""
    if not surveyed:
        return None
    blind = [any_in_row(s.is_blind & s.matters()) & rows for s, rows in zip(output.scores, surveyed, strict=True)]
    if (share := count(blind) / count(surveyed)) > MOST_BLIND:
        return f"a zeroed row would pass in {share:.0%} of the rows, since {_cause(output)}"
    if zeroed := _excused(output, lambda error: error == 1):  # no rounding error is exactly a row's norm
        return f"{zeroed:,} of its rows are zero, which rounding could explain, since {_cause(output)}"
    return None


def _cause(output: Output) -> str:
    if words := underflow(output):
        return words
    if output.root and output.root[0].op.is_attention:
        return "large scores or terms that cancel magnify the rounding, or the values underflow; try smaller Q and K"
    return "the rounding of the operands is as large as the result, or the values underflow; try other inputs or types"


def underflow(output: Output) -> str | None:
    """Names the underflow of dS, if the output is a gradient that it can reach."""
    node, port = output.root or (None, None)
    if not (node and isinstance(node.op, SdpaBackward) and port in (DQ, DK) and type_of(node[DO]) == "HALF"):
        return None
    if not {node[DO], node[V]} <= output.known.keys():
        return None
    gradient, value = (_typical(output.known[node[each]]) for each in (DO, V))
    sizes = node.op.sizes(node)
    if gradient * value * sqrt(sizes.value_width) / sizes.key_length > _SMALLEST_NORMAL_HALF:
        return None
    return "dS, the gradient of the scores, underflows in HALF; raise the loss scale"


def _typical(array: Array) -> float:
    """Returns the median magnitude of some of the elements that are finite and not 0."""
    distinct = compact(array)
    some = np.abs(widen(distinct.flat[:: distinct.size // 2**16 * 2 + 1]))
    return float(np.median(some)) if (some := some[np.isfinite(some) & (some > 0)]).size else 0
