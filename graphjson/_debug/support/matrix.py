"""Lays verdicts out for people: a matrix of GPUs against versions for each document, and the reasons below it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._debug.support import Verdict
from graphjson._diagnostics import listing, printable
from graphjson._show.listing import table
from graphjson._verify.known_bugs import parse_version
from graphjson._verify.known_bugs.toolchain import why_nvrtc_unfit

Key = TypeVar("Key")


def matrix_as_text(verdicts: Sequence[Verdict]) -> str:
    blocks = []
    for document, own in grouped(verdicts, lambda verdict: verdict.file).items():
        lines = [*table(_rows(own)), *_conclusions(own), *_details(own)]
        blocks.append(printable(document) + "\n" + "".join(f"  {printable(line)}\n" for line in lines))
    return "\n".join([*blocks, "".join(f"{line}\n" for line in notes(verdicts))]) if blocks else ""


def matrix_as_markdown(verdicts: Sequence[Verdict]) -> str:
    blocks = []
    for document, own in grouped(verdicts, lambda verdict: verdict.file).items():
        blocks += [f"### {escaped(document)}\n", markdown_table(_rows(own))]
        conclusions = "".join(f"- **{escaped(line)}**\n" for line in _conclusions(own))
        blocks.append(conclusions + "".join(f"- {escaped(line)}\n" for line in _details(own)))
    return "\n".join([*blocks, *(f"{escaped(line)}\n" for line in notes(verdicts))])


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    heading, *lines = (f"| {' | '.join(map(escaped, row))} |\n" for row in rows)
    return heading + "|---" * len(rows[0]) + "|\n" + "".join(lines)


def notes(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Says which libraries answered, and what their answer does not cover."""
    asked = grouped((verdict for verdict in verdicts if verdict.nvrtc), lambda v: (v.cuda, v.nvrtc))
    for (cuda, nvrtc), own in asked.items():
        versions = listing(list(dict.fromkeys(verdict.cudnn for verdict in own)))
        yield f"Asked cuDNN {versions} for CUDA {cuda}, with NVRTC {nvrtc}."
        for sm in dict.fromkeys(read_profile(target).sm_version for target in grouped(own, lambda v: v.target)):
            if reason := why_nvrtc_unfit(sm, parse_version(nvrtc or "") or ()):
                yield f"{reason}, so cuDNN cannot compile the kernels that are made for it."
    if any(verdict.verdict == "builds" for verdict in verdicts):
        yield '"builds" is cuDNN\'s answer. PyTorch chooses a backend by its own rules, and may not use cuDNN.'


def escaped(text: str) -> str:
    """Makes a user's text, or cuDNN's, plain text in Markdown. An underscore inside a word is plain already."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def grouped(verdicts: Iterable[Verdict], key: Callable[[Verdict], Key]) -> dict[Key, list[Verdict]]:
    groups: dict[Key, list[Verdict]] = {}
    for verdict in verdicts:
        groups.setdefault(key(verdict), []).append(verdict)
    return groups


def _column(verdict: Verdict) -> tuple[str, str | None]:
    return verdict.cudnn, verdict.nvrtc


def _column_names(verdicts: Sequence[Verdict]) -> dict[tuple[str, str | None], str]:
    """A column goes by its version of cuDNN, unless another has that too."""
    columns = dict.fromkeys(map(_column, verdicts))
    counts = Counter(cudnn for cudnn, _ in columns)
    return {(cudnn, nvrtc): cudnn + f" (NVRTC {nvrtc})" * (counts[cudnn] > 1) for cudnn, nvrtc in columns}


def _rows(verdicts: Sequence[Verdict]) -> list[list[str]]:
    versions = (f"cuDNN {name}" for name in _column_names(verdicts).values())
    by_target = grouped(verdicts, lambda verdict: verdict.target)
    cells = ([target, *(_cell(verdict) for verdict in row)] for target, row in by_target.items())
    return [["GPU", *versions], *cells]


def _cell(verdict: Verdict) -> str:
    return verdict.verdict + ", known bug" * bool(verdict.known_bugs) + ", Python engine" * bool(verdict.python_engine)


def where(some: Sequence[Verdict], verdicts: Sequence[Verdict]) -> str:
    """Names some of a document's cells, as in `a100 and h100 with 9.13.1`."""
    targets_of: dict[tuple[str, ...], list[str]] = {}
    names = _column_names(verdicts)
    for target, row in grouped(some, lambda verdict: verdict.target).items():
        targets_of.setdefault(tuple(dict.fromkeys(names[_column(verdict)] for verdict in row)), []).append(target)
    return "; ".join(
        listing(targets) + (f" with {listing(versions)}" if len(versions) < len(names) else "")
        for versions, targets in targets_of.items()
    )


def _details(verdicts: Sequence[Verdict]) -> Iterator[str]:
    def text(verdict: Verdict) -> str:
        engine = re.sub(r"_k\d+=\d+", "", verdict.engine or "")  # the knobs differ from cell to cell; JSON has them
        runs = f"{engine}, {verdict.workspace:,} bytes of workspace" if verdict.engine else ""
        return f"{verdict.verdict}: {'; '.join(filter(None, (runs, verdict.reason)))}"

    for line, alike in grouped(verdicts, text).items():
        yield f"{where(alike, verdicts)}: {line}"
    for bug in dict.fromkeys(bug for verdict in verdicts for bug in verdict.known_bugs):
        yield f"{where([verdict for verdict in verdicts if bug in verdict.known_bugs], verdicts)}: known bug: {bug}"


def _conclusions(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Says which versions and GPUs the graph needs in order to build as it is written."""
    oldest_first = sorted(verdicts, key=lambda verdict: parse_version(verdict.cudnn) or ())
    by_target = grouped(oldest_first, lambda verdict: verdict.target)
    targets_of: dict[str, list[str]] = {}
    for target, row in by_target.items():
        if line := _version_needed(row):
            targets_of.setdefault(line, []).append(target)
    hopeful = [t for t, row in by_target.items() if row[-1].needs_cudnn or any(v.verdict == "builds" for v in row)]
    for line, targets in targets_of.items():
        yield line if targets == hopeful else f"on {listing(targets)}, {line}"
    building = [target for target, row in by_target.items() if any(each.verdict == "builds" for each in row)]
    failing = [target for target, row in by_target.items() if target not in hopeful and _is_refusal(row[-1])]
    if building and failing:
        first = min(read_profile(target).sm_version for target in building)
        is_threshold = all(read_profile(target).sm_version < first for target in failing)
        yield f"needs SM{first} or later, of these GPUs" if is_threshold else f"builds only on {listing(building)}"


def _is_refusal(verdict: Verdict) -> bool:
    return verdict.verdict in ("split", "refused")


def _version_needed(row: Sequence[Verdict]) -> str | None:
    """Concludes from one GPU's verdicts, oldest version first."""
    failing = [position for position, verdict in enumerate(row) if _is_refusal(verdict)]
    building = [position for position, verdict in enumerate(row) if verdict.verdict == "builds"]
    if not failing:
        return None
    last = row[failing[-1]]
    if building and building[0] < failing[-1]:
        return f"builds with cuDNN {row[building[0]].cudnn} but not with {last.cudnn}"
    if last.needs_cudnn:
        return f"needs cuDNN {last.needs_cudnn} or later"
    return f"needs a cuDNN later than {last.cudnn}; {row[building[0]].cudnn} builds it" if building else None
