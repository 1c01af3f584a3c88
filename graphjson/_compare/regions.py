"""Gathers the failing segments of an output into a few boxes that hold all of them."""

from itertools import groupby

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._compare.criterion import SEGMENT, Scores

#: A start and a stop for each axis.
Box = tuple[tuple[int, int], ...]

_MOST_BOXES, _FEW_BOXES = 16, 4


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def beside_failures(ratio: Array) -> tuple[Array, Array]:
    """Marks the rows that were not compared and whose nearest compared row fails: the one before, and the one after."""
    unknown = np.isnan(ratio)
    if ratio.ndim < 2 or not unknown.any():
        return (np.zeros(ratio.shape, bool),) * 2

    def follows(ratio: Array) -> Array:
        index = np.arange(ratio.shape[-2], dtype=np.int32)[:, None]
        latest = np.maximum.accumulate(np.where(np.isnan(ratio), 0, index), -2)
        return np.asarray(np.take_along_axis(ratio > 1, latest, -2))

    return unknown & follows(ratio), unknown & follows(ratio[..., ::-1, :])[..., ::-1, :]


def boxes_of(scores: Scores) -> list[Box]:
    """Returns boxes of elements. A row that a sample left out counts as wrong if it lies between two wrong ones."""
    failing = scores.ratio > 1
    if not failing.any():
        return []
    boxes = _cover(failing | np.logical_and(*beside_failures(scores.ratio)))
    return [(*box[:-1], _columns(scores, box)) for box in boxes if failing[slices(box)].any()]


def _cover(mask: Array) -> list[Box]:
    """Returns a few exact boxes. A scatter is cut at its widest gaps, and each cluster gets the box around it."""
    around = _around(mask)
    inside = mask[slices(around)]
    boxes = _exact(inside, _FEW_BOXES if inside.mean() >= 0.25 else _MOST_BOXES)
    return [_moved(box, around) for box in boxes] if boxes else _clusters(mask, around, _MOST_BOXES)


def _occupied(mask: Array, axis: int) -> Array:
    return np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))


def _around(mask: Array) -> Box:
    return tuple((int((found := _occupied(mask, axis))[0]), int(found[-1]) + 1) for axis in range(mask.ndim))


def _moved(box: Box, outer: Box) -> Box:
    return tuple((start + origin, stop + origin) for (start, stop), (origin, _) in zip(box, outer, strict=True))


def _exact(mask: Array, most: int) -> list[Box] | None:
    """Returns boxes that hold exactly the marked elements, or None if that takes more than `most`."""
    if mask.ndim == 0:
        return [()] if mask else []
    flat = mask.reshape(len(mask), -1)
    starts = [0, *(np.flatnonzero((flat[1:] != flat[:-1]).any(1)) + 1).tolist()]
    boxes: list[Box] = []
    for start, stop in zip(starts, [*starts[1:], len(mask)], strict=True):
        inner = _exact(mask[start], most - len(boxes))
        if inner is None or len(boxes) + len(inner) > most:
            return None
        boxes += [((start, stop), *box) for box in inner]
    return boxes


def _clusters(mask: Array, box: Box, most: int) -> list[Box]:
    inside = mask[slices(box)]
    for axis in range(mask.ndim) if inside.mean() < 0.25 else ():
        found = _occupied(inside, axis)
        cuts = np.flatnonzero(np.diff(found) > max(1, inside.shape[axis] // 8)) + 1
        if 0 < len(cuts) < most:
            clusters = []
            for run in np.split(found, cuts):
                start = box[axis][0]
                slab = (*box[:axis], (start + int(run[0]), start + int(run[-1]) + 1), *box[axis + 1 :])
                clusters += _clusters(mask, _moved(_around(mask[slices(slab)]), slab), most // (len(cuts) + 1))
            return clusters
    return [box]


def _columns(scores: Scores, box: Box) -> tuple[int, int]:
    """Narrows a box of segments to its wrong elements. Small elements at the ends of a wrong row may look right."""
    failing, columns = scores.ratio[slices(box)] > 1, scores.columns[slices(box)]
    (first, stop), width = box[-1], scores.got.shape[-1]
    start = first * SEGMENT + int(columns[..., 0, 0][failing[..., 0]].min(initial=SEGMENT) % SEGMENT)
    ends = columns[..., -1, 1][failing[..., -1]]
    end = min(width, (stop - 1) * SEGMENT + 1 + (int(ends.max()) if ends.size else SEGMENT))
    edges, near = (first * SEGMENT, min(width, stop * SEGMENT)), min(6, (end - start) // 3)
    return edges[0] if start - edges[0] <= near else start, edges[1] if edges[1] - end <= near else end


def across_sequences(boxes: list[list[Box]], lengths: list[int]) -> list[Box]:
    """Numbers each sequence's boxes, and joins neighbouring sequences that are wrong in the same way."""

    def form(sequence: int) -> list[Box]:
        return [
            (heads, (0, -1) if tokens == (0, lengths[sequence]) else tokens, columns)
            for _, heads, tokens, columns in boxes[sequence]
        ]

    joined: list[Box] = []
    for shared, group in groupby(range(len(boxes)), form):
        sequences = list(group)
        longest = max(lengths[sequence] for sequence in sequences)
        for heads, (start, stop), columns in shared:
            joined.append(((sequences[0], sequences[-1] + 1), heads, (start, longest if stop < 0 else stop), columns))
    return joined
