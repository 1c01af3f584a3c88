"""Writes the graphs that `extract` found, and reports on them."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from graphjson._backends.cudnn.frontend.gpus import ARCHITECTURES
from graphjson._backends.cudnn.frontend.reasons import condense
from graphjson._cli import CLEAN, FINDINGS, UNUSABLE, remark
from graphjson._cli.log_reader import LogReader, first_few
from graphjson._debug.diagnosis import Diagnosis, diagnose
from graphjson._debug.diagnosis.clues import Line, find_clues
from graphjson._diagnostics import counted
from graphjson._diagnostics.rules import legacy
from graphjson._importers.logs.dumps import Inputs
from graphjson._importers.logs.results import Extracted, extracted
from graphjson._os.files import write_together
from graphjson._show.listing import table

_HOPPER = 90


def explain_absence(reader: LogReader) -> int:
    """Says what logs with no graph hold instead, and returns the exit status."""
    clues, signs = reader.clues, reader.most_telling()
    if reader.census.stray_error:
        clues = clues.completed_by(find_clues([Line(*reader.census.stray_error)]))
    diagnosis, sentences = diagnose(clues), signs.explain()
    if diagnosis and diagnosis.fault != "none" and not signs.has_wrapped_graph:
        is_log_at_fault = signs.is_log and diagnosis.fault == "graph"
        sentences = ["It holds an error, but not the graph.", *sentences * is_log_at_fault]
    remark(f"graphjson: found no graph in {first_few(reader.names)}. {' '.join(sentences)}")
    if diagnosis:
        remark(*diagnosis.lines(), *_next(diagnosis.command))
    return UNUSABLE


def write_graphs(reader: LogReader, folder: Path) -> int:
    """Returns the exit status."""
    census = reader.census
    output = _Output(folder)
    files = {
        result: output.add(result.entry.stem, ".json", document) if document else None
        for result, document in extracted(census, condense)
    }
    dumps = list(_add_dumps(files, output))
    if output.new:
        write_together(folder, output.new)
    if files:
        print(*_table(files, has_several_logs=len(reader.signs) > 1), sep="\n", flush=True)
    remark(*dumps, *reader.without_graphs())
    _remark_on(files, census.stray_error)
    diagnosis = _diagnosis(reader, files)
    if diagnosis:
        remark(*diagnosis.lines())
    written = set(filter(None, files.values()))
    if others := [path for path in folder.glob("*.json") if path.name not in written]:
        remark(f"{folder} also holds {counted(len(others), 'other .json file')}, left untouched")
    counts = {
        "not written": sum(not file for file in files.values()),
        "invalid": sum(bool(file and result.entry.errors) for result, file in files.items()),
        "truncated": census.truncated + reader.cut_short,
    }
    problems = [f"; {number} {problem}" for problem, number in counts.items() if number]
    remark(f"{counted(len(written), 'graph')} in {folder}{''.join(problems)}")
    # Running the graph with graphjson's libraries says nothing of those that the program loads.
    if diagnosis and (not written or (diagnosis.fault == "installation" and not _may_be_the_graphs(diagnosis))):
        remark(*_next(diagnosis.command))
    elif written:
        remark(*_next(_next_command(files, folder)))
    return UNUSABLE if reader.is_unreadable else FINDINGS if problems else CLEAN


class _Output:
    """Chooses the names of files, so that none is ever replaced and all can be written together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.new: dict[str, bytes] = {}

    def add(self, stem: str, suffix: str, data: bytes) -> str:
        """Returns the first name that is free or holds the data already."""
        for number in count(1):
            path = self.folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
            if os.path.lexists(path):
                if path.is_file() and path.read_bytes() == data:
                    break
            elif self.new.setdefault(path.name, data) == data:
                break
        return path.name


def _add_dumps(files: dict[Extracted, str | None], output: _Output) -> Iterator[str]:
    for result, file in files.items():
        for age, inputs in enumerate(reversed(result.entry.calls) if file else ()):
            name = output.add(f"{str(file).removesuffix('.json')}.inputs", ".safetensors", _encoded(inputs))
            call = "an earlier" if age else "the last"
            yield f"{output.folder / name}: the tensors dumped by {call} call of #{result.number}"


def _encoded(inputs: Inputs) -> bytes:
    from graphjson._arrays.tensor_files import encode_tensors

    arrays = {slot.key: np.array(values, slot.data_type.lower()).reshape(slot.dim) for slot, values in inputs}
    return encode_tensors(arrays)


def _failed_first(files: dict[Extracted, str | None]) -> list[Extracted]:
    return sorted(files, key=lambda result: not result.outcome.error)


def _table(files: dict[Extracted, str | None], *, has_several_logs: bool) -> list[str]:
    rows = [("#", "graph", "line", "built", "validated", "outcome", "what varies")]
    for result in _failed_first(files):
        entry = result.entry
        needs_flag = entry.errors == [legacy.OFFSET_TYPE_UNKNOWN.code]
        problem = f"invalid: {', '.join(entry.errors)}" if entry.errors else ""
        if needs_flag or (entry.outline and not files[result]):
            problem = "needs --offset-type" if needs_flag else f"{', '.join(entry.errors)}: {entry.outline}"
        rows.append((
            str(result.number),
            files[result] or "(not written)",
            f"{entry.log}:{entry.line}" if has_several_logs else str(entry.line),
            str(max(entry.counts.values())),
            {True: "yes", False: "no", None: "not logged"}[entry.is_validated],
            _outcome(result),
            "; ".join(filter(None, (problem, result.varies))),
        ))  # fmt: skip
    # A frontend's log in which all went well has nothing to say here that is worth the width.
    has_outcomes = any(
        r.outcome.error or r.outcome.sm_version or (r.entry.outcomes and not r.entry.is_from_frontend) for r in files
    )
    return table(rows if has_outcomes else [(*row[:5], row[6]) for row in rows])


def _outcome(result: Extracted) -> str:
    outcome = result.outcome
    what = "FAILED" if outcome.error else " ".join(filter(None, (outcome.stage, re.split("[ _]", outcome.engine)[0])))
    where = [f"cuDNN {outcome.cudnn_version}"] * bool(outcome.cudnn_version)
    where += [f"SM{outcome.sm_version}"] * bool(outcome.sm_version)
    return ", ".join(filter(None, (what, *where))) or "not logged"


def _remark_on(files: dict[Extracted, str | None], stray_error: tuple[str, str] | None) -> None:
    """States each failure and each note once, with the graphs that it is true of."""
    numbers: defaultdict[str, list[str]] = defaultdict(list)
    for result in _failed_first(files):
        if result.outcome.error:
            failure = ": ".join(filter(None, ("failed", result.outcome.error, result.reasons)))
            numbers[failure].append(f"#{result.number}")
    if stray_error and not numbers:
        remark(f"an error that belongs to none of these graphs: {': '.join(stray_error)}")
    for result, file in files.items():
        for note in result.notes if file else ():
            numbers[f"note: {note}"].append(f"#{result.number}")
    for text, graphs in numbers.items():
        remark(f"{first_few(graphs)} {text}")


def _diagnosis(reader: LogReader, files: dict[Extracted, str | None]) -> Diagnosis | None:
    """Explains the first failure, unless cuDNN or the validator has already said what is wrong with its graph."""
    clues, failed = reader.clues, next((result for result in files if result.outcome.error), None)
    if failed:
        outcome, place = failed.outcome, f"{failed.entry.log}:{failed.entry.line}"
        texts = [outcome.error, *outcome.refusal().splitlines(), failed.entry.stem, f"cuDNN {outcome.cudnn_version}"]
        clues = find_clues(Line(place, text) for text in texts).completed_by(clues)
        clues.sm_version = outcome.sm_version or clues.sm_version
    diagnosis = diagnose(clues)
    if not diagnosis or diagnosis.fault == "none":
        return None
    is_explained = failed and (failed.reasons or failed.entry.errors) and diagnosis.fault == "graph"
    return None if is_explained and not diagnosis.specific_causes else diagnosis


def _may_be_the_graphs(diagnosis: Diagnosis) -> bool:
    """Returns whether building the graph elsewhere would tell a fault of the installation from one of the graph."""
    return "nvrtc" in diagnosis.clues.entry.get("checks", ()) and not diagnosis.specific_causes


def _next(command: str) -> list[str]:
    return [f"next{', with your own command as PROGRAM' * ('PROGRAM' in command)}: {command}"] if command else []


def _next_command(files: dict[Extracted, str | None], folder: Path) -> str:
    """Suggests how to reproduce the first failure, or else how to check the first graph."""
    written = [result for result in _failed_first(files) if files[result]]
    result = min(written, key=lambda result: 0 if result.outcome.error else 1 if result.entry.errors else 2)
    path, outcome = shlex.quote(str(folder / str(files[result]))), result.outcome
    if result.entry.errors:
        return f"graphjson validate {path}"
    if outcome.error and not outcome.stage and outcome.sm_version == _HOPPER:
        return f"graphjson compile {path} --target h100 --no-split -o {shlex.quote(str(folder / 'graph.plan'))}"
    was_refused = outcome.error and not outcome.stage and "EXECUTION_FAILED" not in outcome.error
    if was_refused and f"sm{outcome.sm_version}" in ARCHITECTURES:
        return f"graphjson support {path} --target sm{outcome.sm_version}"
    return f"graphjson run {path} --check{' --no-split' * bool(outcome.error)}"
