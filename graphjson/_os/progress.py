"""Shows the progress of long work."""

from typing import Never

from tqdm import tqdm

_QUIET_SECONDS = 1.5


def progress(label: str, total: float | None = None, unit: str = "it") -> "tqdm[Never]":
    """Returns a bar on standard error. It appears only on a terminal, once the work has proved to be slow."""
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=_QUIET_SECONDS, disable=None, leave=False
    )
