"""Draws each output's error by head and token. matplotlib is an optional extra."""

import io
from collections.abc import Sequence

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._compare.verdict import Comparison

_MOST_LINES, _MOST_COLUMNS, _MOST_PANELS = 128, 400, 8
_RANGE = 100


def draw(comparisons: Sequence[Comparison], format: str) -> bytes:
    """Returns a picture with a panel for each output, the wrong ones first. Raises ImportError without matplotlib."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import MaxNLocator

    shown = sorted((found for found in comparisons if found._output), key=lambda found: found.matches)[:_MOST_PANELS]
    figure = Figure(figsize=(10, 0.6 + 2.9 * max(len(shown), 1)), layout="constrained")
    for number, found in enumerate(shown, 1):
        panel, (ratios, down, across) = figure.add_subplot(len(shown), 1, number), found._map()
        lines, columns = ratios.shape
        image = panel.imshow(
            _pooled(ratios).clip(1 / _RANGE, _RANGE),
            colormaps["RdBu_r"].with_extremes(bad="0.6"),
            LogNorm(1 / _RANGE, _RANGE),
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, columns - 0.5, lines - 0.5, -0.5),
        )
        wrong_lines, wrong_columns = np.nonzero(ratios > 1)
        if wrong_lines.size and np.ptp(wrong_columns) < columns / 20:  # a ring, for what is too small to notice
            left, top = wrong_columns.min() - 0.5 - columns / 80, wrong_lines.min() - 0.5 - lines / 30
            size = np.ptp(wrong_columns) + 1 + columns / 40, np.ptp(wrong_lines) + 1 + lines / 15
            panel.add_patch(Rectangle((left, top), *size, fill=False, edgecolor="red", clip_on=False))
        title = f"{found.name}: {found.descriptions[0] if found.descriptions else found.status}"
        panel.set_title(title[:120], loc="left", fontsize=10, parse_math=False)
        panel.set(xlabel=across, ylabel=down)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
        figure.colorbar(image, label="error / limit (grey: not compared)", extend="both")
    picture = io.BytesIO()
    figure.savefig(picture, format=format, dpi=100)
    return picture.getvalue()


def _pooled(ratios: Array) -> Array:
    """Keeps the worst of the rows that share a cell, so that one wrong row among millions still shows."""
    for axis, most in enumerate((_MOST_LINES, _MOST_COLUMNS)):
        cells = min(ratios.shape[axis], most // 4 if axis and np.isnan(ratios).mean() > 0.9 else most)
        ratios = np.fmax.reduceat(ratios, np.arange(cells) * ratios.shape[axis] // cells, axis)
    return ratios
