"""Compares verdicts with earlier ones."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._backends.errors import ProfileError
from graphjson._debug.support import Verdict
from graphjson._verify.known_bugs import TABLE, parse_version

_BEST_FIRST = ("builds", "split", "unknown", "refused")


class Change(NamedTuple):
    before: Verdict | None
    after: Verdict | None

    @property
    def is_worse(self) -> bool:
        """Whether the verdict fell, met a new known bug, or can no longer be compared."""
        before, after = self
        if not (before and after):
            return after is None
        return _BEST_FIRST.index(after.verdict) > _BEST_FIRST.index(before.verdict) or bool(_new_bugs(before, after))

    def __str__(self) -> str:
        before, after = self
        either = after or before
        assert either
        states = [f"{verdict.verdict} with {verdict.cudnn}" for verdict in self if verdict]
        text = f"{either.file} on {either.target}: {', now '.join(states)}"
        if not (before and after):
            return f"{'new' if after else 'gone'}: {text}"
        if _BEST_FIRST.index(after.verdict) > _BEST_FIRST.index(before.verdict):
            return f"worse: {text}: {after.reason}"
        bugs = _new_bugs(before, after)
        return f"new known bug: {text}: {'; '.join(bugs)}" if bugs else f"better: {text}"


def _new_bugs(before: Verdict, after: Verdict) -> list[str]:
    if after.verdict == "refused":
        return []  # what does not run computes nothing wrongly
    known = set(map(_condition, before.known_bugs))
    new = [bug for bug in after.known_bugs if _condition(bug) not in known]
    # A condition that the table no longer has was reworded since, so the bug's effect has to identify it.
    conditions = {entry.condition for entry in TABLE} | set(map(_condition, after.known_bugs))
    reworded = [bug for bug in before.known_bugs if _condition(bug) not in conditions]
    effects = {entry.condition: entry.effect for entry in TABLE if entry.effect}
    return [bug for bug in new if not any(f" {effects.get(_condition(bug))} when " in old for old in reworded)]


def _condition(bug: str) -> str:
    """Identifies a bug by when it strikes, since what is known of its GPUs, engines and effects grows."""
    return bug.split(" when ", 1)[-1].partition(" (here ")[0]


def changes(baseline: Sequence[Verdict], verdicts: Sequence[Verdict], folder: Path = Path()) -> list[Change]:
    """Lists the changes, the worse first. A version that the baseline lacks is compared with its newest earlier one.

    `folder` holds the baseline, whose paths may start there.
    """
    files = {os.path.realpath(verdict.file) for verdict in verdicts}
    gpu = cache(_gpu)
    earlier: dict[tuple[str, str], list[Verdict]] = {}
    for verdict in sorted(baseline, key=_version):
        earlier.setdefault((_file(verdict.file, folder, files), gpu(verdict.target, folder)), []).append(verdict)
    cells = [(os.path.realpath(verdict.file), gpu(verdict.target, Path())) for verdict in verdicts]
    found = []
    for cell, after in zip(cells, verdicts, strict=True):
        known = earlier.get(cell, [])
        # A version older than all of the baseline's, as in a downgrade, is compared with the oldest.
        before = next(iter([old for old in known if _version(old) <= _version(after)][-1:] or known), None)
        if before is None or before.verdict != after.verdict or _new_bugs(before, after):
            found.append(Change(before, after))
    present = set(cells)
    found += [Change(known[-1], None) for cell, known in earlier.items() if cell not in present]
    return sorted(found, key=lambda change: not change.is_worse)


def _file(written: str, folder: Path, files: set[str]) -> str:
    """Returns which of the files a baseline means. It may have been written in another folder or another checkout."""
    path = PureWindowsPath(written)  # this takes either kind of slash
    places: list[str | Path] = [written, path.as_posix(), folder / path.as_posix()]
    if path.anchor and not Path(written).exists():
        places += [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
    return next((real for place in places if (real := os.path.realpath(place)) in files), written)


def _gpu(target: str, folder: Path) -> str:
    """Returns the profile that a target stands for, which is the same under all its names."""
    for name in (target, str(folder / target)):
        with suppress(ProfileError):
            return read_profile(name).text
    return target


def _version(verdict: Verdict) -> tuple[int, ...]:
    return parse_version(verdict.cudnn) or ()
