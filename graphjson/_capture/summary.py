"""Sums up a capture: its graphs, what it did not see or judge, its findings, and the next command."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from graphjson._capture.journal import Count, Event, JournalReader, Settings
from graphjson._capture.judge import NO_VERDICT, Judge
from graphjson._diagnostics import abridged, counted, listing, printable
from graphjson._show.listing import table

_MOST_ROWS, _MOST_NUMBERS = 60, 12
_NOTHING = (
    "no graph was seen. Only PyTorch's attention and convolutions and cudnn.pygraph are watched, in a Python that has "
    "graphjson and keeps the PYTHONPATH that it is given. For other programs, use `graphjson extract` on a log."
)


class Summary(NamedTuple):
    text: str
    #: Whether a call went wrong, or what was asked for was not done.
    has_failed: bool
    #: Whether anything went unseen or unjudged.
    has_gaps: bool


@dataclass
class _Row:
    """One graph on one backend, or one kind of unseen call, over all processes."""

    first: Event
    counts: Counter[Count] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    #: Why a process that ran it has no verdict on it.
    unjudged: str | None = None
    unfinished: list[Event] = field(default_factory=list)


def _on_rank(event: Event) -> str:
    return "" if event.get("rank") is None else f" on rank {event['rank']}"


def _place(event: Event) -> str:
    return f"call {event['number']:,}{_on_rank(event)}, from {event['origin']}"


def headline(event: Event) -> str:
    what = "made NaN or infinity from finite inputs" if event["kind"] == "nonfinite" else "gave a wrong result"
    return f"{Path(event['document']).name} {what}: {_place(event)}"


def summarize(judge: Judge, shown: str) -> Summary:
    """Waits for the verdicts, and sums up. `shown` is the folder as the user wrote it."""
    judge.finish()
    events, settings = sorted(judge.events, key=lambda event: event["time"]), judge.settings
    rows = _rows(events, judge.reader, settings)
    graphs = [row for row in rows if row.first["kind"] == "graph"]
    findings = [event for event in events if event["kind"] in ("nonfinite", "mismatch")]
    gaps = list(dict.fromkeys(_gaps(events, rows, graphs, settings)))
    is_idle = not graphs or (settings.wants_values and not any(row.counts[Count.WATCHED] for row in rows))
    if is_idle:
        gaps.append("the values of no call were seen" if graphs else _NOTHING)
    number = len({row.first["document"] for row in graphs})
    lines = [*_table(graphs, settings), f"{counted(number, 'graph')} in {shown}", *_remarks(events, graphs)]
    lines += gaps
    for event in findings:
        lines += ["", *_finding(event, events, shown)]
    is_wrong = bool(findings) or any(row.statuses["mismatch"] for row in rows)
    if findings:
        lines += ["", *_next_steps(max(findings, key=_is_mismatch), shown)]
    elif graphs:
        lines.append(f"next: graphjson support {shlex.quote(shown)} --target h100 b200")
    has_failed = is_wrong or is_idle or (settings.check and bool(gaps))
    return Summary("\n".join(map(printable, lines)), has_failed, bool(gaps))


def _rows(events: list[Event], reader: JournalReader, settings: Settings) -> list[_Row]:
    verdicts, rows = defaultdict(list), dict[object, _Row]()
    for event in (event for event in events if "verdict" in event):
        verdicts[event["process"], event["row"]].append(event["verdict"])
    for event in (event for event in events if event["kind"] in ("graph", "missed")):
        row = rows.setdefault(event.get("what") or (event["document"], event["backend"]), _Row(event))
        counts, own = reader.counts(event), verdicts[event["process"], event["row"]]
        row.counts.update(dict(zip(Count, counts, strict=True)))
        row.statuses.update(verdict.status for verdict in own)
        row.unfinished += [event] * (counts[Count.STARTED] > counts[Count.RETURNED])
        if settings.check and counts[Count.WATCHED] and not {v.status for v in own} & {"matches", "mismatch"}:
            row.unjudged = own[0].report if own else "each call had a bad input, or found the queue full or stopped"
    return list(rows.values())


def _table(graphs: list[_Row], settings: Settings) -> list[str]:
    cells = [["#", "graph", "calls", "backend", *["judged"] * settings.check, "first from"]]
    for number, row in enumerate(graphs[:_MOST_ROWS], 1):
        judged = ", ".join(f"{count} {status}" for status, count in row.statuses.items()) or "none"
        document, backend, origin = (row.first[key] for key in ("document", "backend", "origin"))
        calls = f"{row.counts[Count.STARTED]:,}"
        cells.append([str(number), document, calls, backend, *[judged] * settings.check, origin])
    return [*table(cells), *[f"… and {len(graphs) - _MOST_ROWS:,} more"] * (len(graphs) > _MOST_ROWS)] if graphs else []


def _grouped(graphs: list[_Row], texts: list[str | None]) -> Iterator[str]:
    """Says each text once, after the graphs that it is about."""
    groups = defaultdict(list)
    for number, (row, text) in enumerate(zip(graphs, texts, strict=True), 1):
        if text:
            groups[text].append(f"#{number}" if number <= _MOST_ROWS else row.first["document"])
    return (f"{listing(abridged(names, _MOST_NUMBERS))}: {text}" for text, names in groups.items())


def _remarks(events: list[Event], graphs: list[_Row]) -> Iterator[str]:
    obstacles = (row.first["obstacle"] for row in graphs)
    yield from _grouped(graphs, [text and f"PyTorch would not give this to cuDNN: {text}" for text in obstacles])
    for name in dict.fromkeys(event["name"] for event in events if event["kind"] == "library"):
        yield f"the program imported {name}, whose own kernels are not seen"
    if saved := [Path(event["tensors"]).name for event in events if event["kind"] in ("last", "passed on")]:
        yield f"saved {listing(abridged(saved, _MOST_NUMBERS))}"
    first = next((event for event in events if event["kind"] in ("inherited", "nonfinite")), None)
    if first and first["kind"] == "inherited":
        document = _row_of(first, events).get("document", "a graph")
        yield (
            f"{document} was given NaN or infinity in {first['name']}: {_place(first)}. "
            "That call is not to blame, and no watched call had made any, so the cause lies elsewhere before it."
        )


def _row_of(event: Event, events: list[Event]) -> Event:
    rows = (each for each in events if each["kind"] in ("graph", "missed"))
    return next((each for each in rows if (each["process"], each["row"]) == (event["process"], event["row"])), {})


def _gaps(events: list[Event], rows: list[_Row], graphs: list[_Row], settings: Settings) -> Iterator[str]:
    for row in (row for row in rows if row.first["kind"] == "missed"):
        calls = counted(row.counts[Count.STARTED], "call")
        yield f"no graph for {calls}: {row.first['what']}, first from {row.first['origin']}"
    unfinished = [f"a call{_on_rank(row.unfinished[0])} did not return" if row.unfinished else None for row in graphs]
    yield from _grouped(graphs, unfinished)
    unwatched = [row.counts[Count.RETURNED] - row.counts[Count.WATCHED] for row in graphs]
    if settings.wants_values:
        text = "the values of some calls were not seen, as on meta tensors, in a CUDA graph, when traced or in flex"
        yield from _grouped(graphs, [text if number else None for number in unwatched])
    yield from _grouped(graphs, [row.unjudged and f"not judged: {row.unjudged}" for row in graphs])
    if left := sum(event["kind"] == "sample" and "verdict" not in event for event in events):
        yield f"the judging was stopped with {counted(left, 'call')} left"
    yield from (event["message"] for event in events if event["kind"] == "fault")


def _is_mismatch(event: Event) -> bool:
    return "verdict" in event and event["verdict"].status == "mismatch"


def _finding(event: Event, events: list[Event], shown: str) -> Iterator[str]:
    yield headline(event)
    backend = _row_of(event, events).get("backend")
    yield f"  saved as {Path(shown, Path(event['tensors']).name)}" + (f"; the backend was {backend}" if backend else "")
    if verdict := event.get("verdict"):
        if verdict.status not in ("mismatch", NO_VERDICT):
            yield "  the reference is not finite there either, so these inputs are at fault and not the kernel"
        if verdict.status != "matches":
            yield from (f"  {line}" for line in verdict.report.split("\n"))
            yield from (f"  known bug that fits: {bug}" for bug in verdict.known_bugs)


def _next_steps(event: Event, shown: str) -> Iterator[str]:
    document, tensors = (shlex.quote(str(Path(shown, Path(event[key]).name))) for key in ("document", "tensors"))
    if not _is_mismatch(event):
        only = event["verdict"].only if "verdict" in event else ()
        yield f"next: graphjson compare {document} {tensors}" + f" --only {shlex.join(only)}" * bool(only)
        return
    if event["verdict"].is_cudnn:
        yield f"to shrink it on that GPU: graphjson reduce {document} --inputs {tensors} --until mismatch -o small"
    yield f"next: graphjson repro {document} --inputs {tensors} -o report"
