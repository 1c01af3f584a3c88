"""Puts a wrong region into the graph's terms, and names the pattern of its place and of its values."""

import numpy as np

from graphjson._arrays.rounding import Array, widen
from graphjson._arrays.sides import band, sides_of
from graphjson._compare.criterion import SEGMENT, UNVERIFIED, Scores
from graphjson._compare.output import Output
from graphjson._compare.regions import Box, slices
from graphjson._diagnostics import listing
from graphjson._ops.attention import attention_of, token_axis
from graphjson._ops.attention.ports import QUERIES
from graphjson._ops.convolution import DW

_TILES = (128, 256, 64, 32, 16)
_MOST_ROWS, _MOST_COLUMNS, _MOST_SEARCHED = 256, 1024, 2**22


def describe_region(output: Output, box: Box) -> str:
    """Returns words such as "sequence 2, head 17, tokens 4096 to 4223, all columns: zero"."""
    extents = list(output.dim)
    if output.lengths:
        extents[2] = max(output.lengths[slice(*box[0])])
    names = axis_names(output)
    axes = [(name, *bounds, extent) for name, bounds, extent in zip(names, box, extents, strict=True)]
    place = ", ".join(_range(*axis) for axis in axes if axis[-1] > 1 or axis[0] in ("sequence", "head", "token"))
    scores = output.scores[box[0][0] if output.lengths else 0]
    local = ((0, 1), *box[1:]) if output.lengths else box[: output.rank]
    text = f"{place or 'its one element'}: {_values(scores, local, names)}"
    return f"{text} ({pattern})" if (pattern := _place_pattern(output, box, axes)) else text


def axis_names(output: Output) -> list[str]:
    rank, (node, port) = len(output.dim), output.root or (None, None)
    if output.has_tokens or (node and node.op.data_axes == "heads" and rank == 4):
        is_over_scores = node and node.op.is_attention and not output.has_tokens
        return ["sequence", "head", "token", "key" if is_over_scores else "column"]
    if node and node.op.data_axes == "channels" and rank <= 5:
        first = "filter" if port == DW else "image"
        return [first, "channel", *["layer", "row", "column"][5 - rank :]][:rank]
    outer = output.rank if node is None or not node.op.is_contraction else rank
    batches = ["batch"] if outer == 3 else [f"axis-{axis} position" for axis in range(outer - 2)]
    return [*batches, *["row", "column"][-outer:], *["position"] * (rank - outer)]


def _range(name: str, start: int, stop: int, extent: int) -> str:
    plural = f"{name}es" if name == "batch" else f"{name}s"
    if stop - start == 1:
        return f"{name} {start}"
    return f"all {plural}" if stop - start == extent else f"{plural} {start} to {stop - 1}"


def _place_pattern(output: Output, box: Box, axes: list[tuple[str, int, int, int]]) -> str | None:
    cut = [axis for axis in axes if axis[2] - axis[1] < axis[3]]
    if window := _window(output, box, axes):
        return window
    for name, start, stop, extent in reversed(cut):
        if stop == extent and name in ("token", "row", "column", "channel", "key"):
            for tile in (tile for tile in _TILES if start % tile == 0 and stop - start <= tile):
                return f"the last {'partial tile' if stop - start < tile else 'tile'} of {tile} {name}s"
    if cut and cut[-1][0] == "head" and cut[-1][2] - cut[-1][1] == 1:
        return "one head"
    return "one sequence" if [(name, stop - start) for name, start, stop, _ in cut] == [("sequence", 1)] else None


def _window(output: Output, box: Box, axes: list[tuple[str, int, int, int]]) -> str | None:
    """The first queries that a window hides keys from lose only a few, and so may still match."""
    node, port = output.root or (None, None)
    if not (node and port and token_axis(port) is QUERIES and (op := attention_of(node)).left_bound):
        return None
    queries, keys = ((side.lengths(output.known) or side.decode(None))[box[0][0]] for side in sides_of(op, node))
    first = 1 - band(op, queries, keys)[0]
    _, start, stop, extent = axes[2]
    is_past = 0 < first <= start + 1 <= first + max(8, op.left_bound // 4) and extent - stop <= (extent - start) // 8
    return f"past the window of {op.left_bound} keys" if is_past else None


def _values(scores: Scores, box: Box, names: list[str]) -> str:
    """Looks at up to 256 of the failing rows, spread over the box."""
    start, stop = box[-1]
    ratio = scores.ratio[slices(box[:-1])][..., start // SEGMENT : -(-stop // SEGMENT)]
    failing = np.argwhere(np.atleast_1d((ratio > 1).any(-1)))
    rows = failing[:: -(-len(failing) // _MOST_ROWS)][:, : len(box) - 1] + np.array([s for s, _ in box[:-1]], int)
    columns = slice(start, min(stop, start + _MOST_COLUMNS))
    got, expected = (np.atleast_2d(widen(side[(*rows.T, columns)])) for side in (scores.got, scores.expected))
    if got.size == 1 and not (ratio == UNVERIFIED).any():
        return f"{shown_number(got[0, 0])} where {shown_number(expected[0, 0])} is expected"
    kinds = [
        name for name, found in (("NaN", np.isnan), ("infinity", np.isinf)) if (found(got) > found(expected)).any()
    ]
    if kinds:
        return listing(kinds) if not np.isfinite(got).any() else f"holds {listing(kinds)}"
    if not got.any():
        return "zero"
    if (np.isfinite(got) > np.isfinite(expected)).any():
        return "finite where NaN or infinity is expected"
    got, expected = (np.where(np.isfinite(expected), side, 0).astype(float) for side in (got, expected))
    with np.errstate(all="ignore"):
        error, size = np.linalg.norm(got - expected), np.linalg.norm(expected)
        factor, offset = np.vdot(got, expected) / size**2, (got - expected).mean()
        by_factor, by_offset = np.linalg.norm(got - factor * expected), np.linalg.norm(got - expected - offset)
        if got.size >= 8 and min(by_factor, by_offset) < min(error / 4, np.linalg.norm(got) * 0.1):
            is_factor = by_factor <= by_offset
            return f"{factor:.4g} times the expected values" if is_factor else f"off by a constant {offset:.4g}"
        if source := _source_row(scores, tuple(rows[0]), columns, got[0], names):
            return source
        return f"off by {error / size:.2g} of the expected norm" if size else "not zero, as is expected"


def _source_row(scores: Scores, row: tuple[int, ...], columns: slice, values: Array, names: list[str]) -> str | None:
    """Looks along each axis for the row whose expected values a wrong row holds."""
    for axis in reversed(range(len(row) if len(values) >= 8 else 0)):
        line = np.moveaxis(scores.expected[..., columns], axis, -2)[row[:axis] + row[axis + 1 :]]
        line = line[: _MOST_SEARCHED // len(values)]
        distance = np.nan_to_num(np.linalg.norm(widen(line) - values, axis=1), nan=np.inf)
        is_close = distance.min() <= 2 * scores.limit.tolerance * np.linalg.norm(values)
        if is_close and 4 * distance.min() < np.linalg.norm(widen(scores.expected[row][columns]) - values):
            return f"{names[axis]} {row[axis]} holds the values of {names[axis]} {distance.argmin()}"
    return None


def shown_number(number: np.generic) -> str:
    return f"{number:.6g}" if number.dtype == np.float64 else str(number)
