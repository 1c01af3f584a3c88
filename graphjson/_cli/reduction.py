"""Runs the search of `reduce`, saves each smaller case that it finds, and says what is left."""

import sys

import numpy as np

from graphjson._arrays.binding import inputs_of
from graphjson._arrays.rounding import Array, is_floating
from graphjson._cli import CLEAN, FINDINGS, remark, say
from graphjson._cli.bug_reports import SavedCall
from graphjson._cli.output_folder import OutputFolder
from graphjson._debug.reduce.axes import name_of
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.criteria import FILE_NAMES, Criterion, Files, encoded, with_data
from graphjson._debug.reduce.probes import first_error_in
from graphjson._debug.reduce.search import Progress, Search
from graphjson._diagnostics import abridged, counted
from graphjson._ir import Graph, element_count, type_of
from graphjson._os.progress import progress

_MOST_SHOWN = 4


def reduce_into(folder: OutputFolder, graph: Graph, call: SavedCall, criterion: Criterion, seed: int) -> int:
    """Returns the exit status."""
    start = Case(graph, call.inputs)
    symptom = criterion.start(encoded(start))
    finding = symptom.remark or symptom.kind
    if not symptom.is_failure:
        remark(*f"graphjson: the start does not fail, so there is nothing to reduce: {finding}".splitlines())
        return FINDINGS
    remark(f"the start fails: {finding}", f"start: {_size(start)}")

    with progress(label="reducing", unit=" tries") as bar:

        def save(case: Case, files: Files) -> None:
            files, sources = with_data(case, files, search.sources, seed)
            folder.write(dict(zip(FILE_NAMES, files, strict=True)), sources.model_dump_json())

        def improved(case: Case, files: Files) -> None:
            save(case, files)
            bar.write(f"try {search.tries}: {_size(case)}", file=sys.stderr)

        search = Search(start, criterion, Progress(bar.update, improved, save), call.sources)
        search.run(symptom.location or first_error_in(start, call.outputs))
    if criterion.timeouts:
        remark(f"{criterion.timeouts} of the tries gave no answer in {criterion.seconds:g} seconds; see --timeout")
    say(
        f"reduced {_size(start)} to {_size(search.best)}, in {search.tries} {'try' if search.tries == 1 else 'tries'}",
        f"wrote {' and '.join(str(folder.path / name) for name in FILE_NAMES)}",
    )
    if kept := _kept(search.best):
        say(f"kept: {kept}")
    remark(*search.sources.describe_unread(search.best.graph))
    say(f"needs: {', '.join(search.needs) or 'nothing more than the smallest graph that could be tried'}")
    return CLEAN


def _size(case: Case) -> str:
    sizes = (case.inputs[t].size if t in case.inputs else element_count(t) for t in inputs_of(case.graph))
    return f"{counted(len(case.graph.nodes), 'node')} with {counted(sum(sizes), 'input element')}"


def _kept(case: Case) -> str:
    """Says which part of the original each of the first few inputs is, as NumPy would index it."""
    parts = []
    for tensor in case.graph.inputs:
        origins = [case.origins.get((tensor.uid, axis)) for axis in range(len(tensor.dim))]
        if is_floating(type_of(tensor)) and any(own is not None for own in origins):
            parts.append(f"{name_of(tensor)}[{', '.join(map(_indexing, origins))}]")
    return ", ".join(abridged(parts, _MOST_SHOWN))


def _indexing(indices: Array | None) -> str:
    if indices is None:
        return ":"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs]
    return shown[0] if len(runs) == 1 else f"({', '.join(abridged(shown, _MOST_SHOWN))})"
