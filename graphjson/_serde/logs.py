"""Finding documents, verdicts and tensor dumps in a log, in memory that does not grow with it."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

#: Characters in one logged document: some 50,000 nodes.
MAX_DOCUMENT = 32 * 2**20

_CHUNK = 2**20
_LONGEST_PREFIX = 256
_MOST_SOURCES = 1024
_LABEL = "[cudnn_frontend]"
_OPENING = '{"context":{"compute_data_type"'

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"\d+(?:[-:./T]\d+)+")
_START = re.compile(r'\{\s*"context"\s*:')
_QUOTED_START = re.compile(r'\{(?:\s|\\[nrt])*+\\"context\\"(?:[^"\\]|\\[^u]|\\u[0-9a-fA-F]{4})*+')
_INDENTED_START = re.compile(r'"context": *\{\s*$')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_ONLY_JSON = re.compile(r"(?:[\s\[\]{}:,\d.eE+-]|true|false|null)*+")
_EXECUTING = re.compile(r"Executing (?:(?:gid|graph_uid) +(\d{1,20}))?")
_DUMP = re.compile(r"Tensor Dump ([Uu])id: +(-?\d{1,20}) Name: ?(.*?) Data: (.*)")


@dataclass(frozen=True)
class Logged:
    """A document, which may be cut short. `source` tells apart the processes that share a log."""

    source: str
    line: int
    text: str
    is_whole: bool


@dataclass(frozen=True)
class Banner:
    """The frontend starts to validate a graph, or has found the last one valid."""

    source: str
    is_verdict: bool


@dataclass(frozen=True)
class Dump:
    uid: int
    name: str
    data: str


@dataclass
class Execution:
    """The tensors that were dumped for one call. Frontends before 1.26 do not say which graph it was."""

    source: str
    line: int
    gid: int | None
    dumps: dict[int, Dump] = field(default_factory=dict)
    is_launched: bool = False


Event = Logged | Banner | Execution


@dataclass
class _Block:
    """An indented document that is still being read. Each of its lines has a prefix of this width."""

    line: int
    width: int
    text: io.StringIO = field(default_factory=io.StringIO)
    depth: int = 1


def scan(stream: BinaryIO) -> Iterator[Event]:
    scanner = _Scanner()
    for number, line in _lines(stream):
        if scanner.blocks or _matters(line):
            yield from scanner.read(number, _COLOUR.sub("", line))
    for source in [*scanner.blocks, *scanner.executions]:
        yield from scanner.close(source)


def _matters(line: str) -> bool:
    return "context" in line or "VALIDAT" in line or "Executing " in line or "Tensor Dump" in line


def _lines(stream: Any) -> Iterator[tuple[int, str]]:
    """A very long line loses what comes before anything that matters, and is cut up after that."""
    buffered = io.BufferedReader(stream)
    head = buffered.peek(4)[:4]
    # Processes that share a log file leave runs of zero bytes in it, which are no sign of UTF-32.
    text = io.TextIOWrapper(buffered, json.detect_encoding(head) if any(head) else "utf-8", errors="replace")
    number, kept = 1, ""
    while piece := text.readline(_CHUNK):
        kept += piece
        if piece.endswith("\n"):
            yield number, kept
            number, kept = number + 1, ""
        elif len(kept) >= _CHUNK and not _matters(kept):
            kept = kept[-_LONGEST_PREFIX:]
        elif len(kept) > MAX_DOCUMENT:
            cut = max(kept.rfind(_OPENING), 0) or len(kept)
            yield number, kept[:cut]
            kept = kept[cut:]
    yield number, kept


def _source(prefix: str) -> str:
    """What a line's prefix says of who wrote it: a rank or a container, but not the time."""
    return _TIME.sub("", prefix[:_LONGEST_PREFIX].partition(_LABEL)[0]).strip()


def _document(source: str, line: int, text: str) -> Iterator[Logged]:
    """The document that `text` starts with, unless that is some other program's JSON."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        head = "".join(text[:_LONGEST_PREFIX].split())
        if "_data_type" in head or _OPENING.startswith(head.partition(_LABEL)[0]):
            yield Logged(source, line, text.rstrip(), is_whole=False)
    else:
        if "nodes" in value:
            yield Logged(source, line, text[:end], is_whole=True)


def _documents(source: str, line: int, text: str) -> Iterator[Logged]:
    starts = [match.start() for match in _START.finditer(text)]
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        yield from _document(source, line, text[start:end])


class _Scanner:
    def __init__(self) -> None:
        self.blocks: dict[str, _Block] = {}
        self.executions: dict[str, Execution] = {}

    def close(self, source: str) -> Iterator[Event]:
        """Hand over whatever of this source is still open."""
        if (execution := self.executions.pop(source, None)) and execution.dumps:
            yield execution
        if block := self.blocks.pop(source, None):
            yield from _document(source, block.line, block.text.getvalue())

    def read(self, number: int, line: str) -> Iterator[Event]:
        for source in [source for source, block in self.blocks.items() if _source(line[: block.width]) == source]:
            is_taken = self._continue(self.blocks[source], line)
            if not is_taken or not self.blocks[source].depth:
                yield from self.close(source)
            if is_taken:
                return
        for opened in (self.blocks, self.executions):
            if len(opened) > _MOST_SOURCES:
                yield from self.close(next(iter(opened)))
        if start := _START.search(line) or _QUOTED_START.search(line):
            yield from self._read_documents(_source(line[: start.start()]), number, line)
        elif start := _INDENTED_START.search(line):
            prefix = line[: start.start()].rstrip()
            yield from self.close(_source(prefix))
            block = self.blocks[_source(prefix)] = _Block(number - 1, len(prefix), depth=2)
            block.text.write("{\n" + line[len(prefix) :])
        if "VALIDATING GRAPH" in line or "VALIDATED ALL OK" in line:
            yield Banner(_source(line), is_verdict="VALIDATED ALL OK" in line)
        elif _LABEL in line:
            yield from self._read_execution(_source(line), number, line)

    @staticmethod
    def _continue(block: _Block, line: str) -> bool:
        body = line[block.width :]
        bare = _STRING.sub("", body)
        if not _ONLY_JSON.fullmatch(bare) or '"context":' in body or block.text.tell() > MAX_DOCUMENT:
            return False
        block.text.write(body)
        block.depth += bare.count("{") - bare.count("}")
        return True

    def _read_documents(self, source: str, number: int, line: str) -> Iterator[Event]:
        yield from self.close(source)
        yield from _documents(source, number, line)
        # Structured logs, such as Docker's, hold each line as a JSON string.
        for quoted in _QUOTED_START.finditer(line):
            with suppress(json.JSONDecodeError):
                yield from _documents(source, number, json.loads(f'"{quoted[0].rstrip()}"', strict=False))

    def _read_execution(self, source: str, number: int, line: str) -> Iterator[Event]:
        current = self.executions.get(source)
        if dump := _DUMP.search(line):
            # Only since the spelling "uid" do the dumps of a call follow the line that names its graph.
            if current is None or (current.is_launched and dump[1] == "U"):
                yield from self.close(source)
                current = self.executions[source] = Execution(source, number, None)
            current.dumps[int(dump[2])] = Dump(int(dump[2]), dump[3], dump[4])
        elif executing := _EXECUTING.search(line):
            if executing[1] is None:
                if current:
                    current.is_launched = True
            elif current and current.gid is None and not current.is_launched:
                current.gid = int(executing[1])
            else:
                yield from self.close(source)
                self.executions[source] = Execution(source, number, int(executing[1]))
