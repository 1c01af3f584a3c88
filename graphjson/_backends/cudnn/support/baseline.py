"""Compares verdicts with earlier ones."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from graphjson._backends.cudnn.support import Verdict
from graphjson._verify.known_bugs import parse_version

_BEST_FIRST = ("builds", "split", "unknown", "refused")


class Change(NamedTuple):
    before: Verdict | None
    after: Verdict | None

    @property
    def is_worse(self) -> bool:
        before, after = self
        return bool(before and after and _BEST_FIRST.index(after.verdict) > _BEST_FIRST.index(before.verdict))

    def __str__(self) -> str:
        before, after = self
        either = after or before
        assert either
        states = [f"{verdict.verdict} with {verdict.cudnn}" for verdict in self if verdict]
        text = f"{either.file} on {either.target}: {', now '.join(states)}"
        if not (before and after):
            return f"{'new' if after else 'gone'}: {text}"
        if before.verdict == after.verdict:
            return f"new known bug: {text}: {'; '.join(_new_bugs(before, after))}"
        return f"worse: {text}: {after.reason}" if self.is_worse else f"better: {text}"


def _new_bugs(before: Verdict, after: Verdict) -> list[str]:
    return [bug for bug in after.known_bugs if bug not in before.known_bugs]


def changes(baseline: Sequence[Verdict], verdicts: Sequence[Verdict]) -> list[Change]:
    """Lists the changes, the worse first. A version that the baseline lacks is compared with its newest earlier one."""
    earlier: dict[tuple[str, str], list[Verdict]] = {}
    for verdict in sorted(baseline, key=_version):
        earlier.setdefault(_cell(verdict), []).append(verdict)
    found = []
    for after in verdicts:
        known = earlier.get(_cell(after), [])
        # A version older than all of the baseline's, as in a downgrade, is compared with the oldest.
        before = next(iter([old for old in known if _version(old) <= _version(after)][-1:] or known), None)
        if before is None or before.verdict != after.verdict or _new_bugs(before, after):
            found.append(Change(before, after))
    present = set(map(_cell, verdicts))
    found += [Change(known[-1], None) for cell, known in earlier.items() if cell not in present]
    return sorted(found, key=lambda change: not change.is_worse)


def _cell(verdict: Verdict) -> tuple[str, str]:
    return os.path.normpath(verdict.file), verdict.target.lower()


def _version(verdict: Verdict) -> tuple[int, ...]:
    return parse_version(verdict.cudnn) or ()
