"""Finds the JSON of graphs within the lines of other text, whatever its prefix, indentation and key order."""

import hashlib
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, Literal, NamedTuple

#: The most characters in one logged document, which is some 50,000 nodes.
MAX_DOCUMENT = 32 * 2**20
LABEL = "[cudnn_frontend]"
LONGEST_PREFIX = 512

Kind = Literal["document", "backend", "fragment"]

_LONGEST_CACHED = 2**16
_MOST_BLOCKS = 256
#: A block gives up after this many lines of other processes. One that has only its first line gives up sooner.
_PATIENCE, _FIRST_PATIENCE = 4096, 64
_OPENING = '{"context":{"compute_data_type"'

_FIRST_KEYS = (
    r"(?:context|nodes|tensors|json_version|gid|graph_uid|cudnn_(?:backend|frontend)_version|\$schema"
    r"|cudnnVersion|schemaVersion|operationGraph|engine)"
)
_START = re.compile(rf'\{{\s*"{_FIRST_KEYS}"\s*:')
_QUOTED_START = re.compile(rf'\{{(?:\s|\\[nrt])*+\\"{_FIRST_KEYS}\\"(?:[^"\\]|\\[^u]|\\u[0-9a-fA-F]{{4}})*+')
_BEFORE_FIRST_VALUE = re.compile(r'\{(?:\s*|"[\w$]*"?)')
_ANY_START = re.compile(r'\{\s*"')
_NEW_DOCUMENT = re.compile(r'\{"(?:context":\{|cudnnVersion":)')
_MESSAGE = re.compile(r'\[cudnn_frontend\] |! CuDNN \(|\{\\"engineId')
_GRAPH_WORDS = re.compile(r'"(?:(?:compute|intermediate|io)_data_type|cudnn_frontend_version|cudnnVersion|is_virtual)"')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
#: The letters are those of true, false and null.
_JSON_CHARACTERS = re.compile(r"[\s\[\]{}:,\d.eE+\-truefalsn]*+")
_DIGIT, _LETTER = re.compile(r"\d"), re.compile(r"[\w ]")
_GID = re.compile(r'"(?:gid|graph_uid)":\s*(\d{1,20})')
_DECODER = json.JSONDecoder()


class Json(NamedTuple):
    """A frontend's document, an entry of cuDNN's own log, or a fragment of either."""

    kind: Kind
    text: str
    #: Equal for two texts that differ only in their gid.
    digest: bytes = b""
    gid: int | None = None


class Logged(NamedTuple):
    json: Json
    #: The text before it in its first line.
    prefix: str
    line: int
    #: Whether JSON went on in the line after the one in which it broke off.
    is_wrapped: bool = False


def _without_digits(text: str) -> str:
    return _DIGIT.sub("0", text)


@dataclass(eq=False)
class _Block:
    """JSON that goes on past the end of its first line."""

    prefix: str
    #: The width of the prefix of its other lines, once one was seen.
    width: int | None = None
    bodies: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    size: int = 0
    depth: int = 0
    is_in_string: bool = False
    is_wrapped: bool = False
    missed: int = 0

    def add(self, number: int, body: str) -> bool:
        """Appends a line, unless it holds something other than JSON before the outermost object ends."""
        body = body.lstrip().rjust(len(body))  # a web page indents with no-break spaces
        bare, quote, _ = _STRING.sub("", body).partition('"')
        end = match.end() if (match := _JSON_CHARACTERS.match(bare)) else 0
        depth = self.depth + bare.count("{", 0, end) - bare.count("}", 0, end)
        if (end < len(bare) and depth > 0) or self.is_in_string or self.size > MAX_DOCUMENT:
            return False
        self.bodies.append(body)
        self.numbers.append(number)
        self.size, self.depth, self.is_in_string, self.missed = self.size + len(body), depth, bool(quote), 0
        return True

    def adopt(self, number: int, line: str) -> bool:
        """Appends the very next line even though it lacks the first line's prefix, which may have been a message."""
        if self.width is not None or self.missed:
            return False
        # Digits are masked so that a timestamp counts as shared.
        first, second = _without_digits(self.prefix), _without_digits(line[: len(self.prefix)])
        shared = sum(takewhile(bool, map(eq, first, second)))
        expects_key = self.bodies[0].rstrip().endswith("{")
        if (expects_key and not line[shared:].lstrip().startswith('"')) or not self.add(number, line[shared:]):
            return False
        self.prefix, self.width = line[:shared], shared
        return True


class Finder:
    """Takes lines without their ends. It needs every line while it has `blocks`, and otherwise those with `{`.

    `writer_of` tells from a prefix which process wrote the line.
    """

    def __init__(self, writer_of: Callable[[str], Hashable]) -> None:
        self._writer_of = writer_of
        self.blocks: list[_Block] = []

    def read(self, number: int, line: str) -> tuple[list[Logged], bool]:
        """Returns the graphs that are complete with this line, and whether the line continued some JSON."""
        found: list[Logged] = []
        if self.blocks and self._continue(number, line, found):
            return found, True
        if "{" in line:
            found += self._start(number, line)
        return found, False

    def finish(self) -> list[Logged]:
        return [logged for block in self.blocks[:] for logged in self._close(block)]

    def _continue(self, number: int, line: str, found: list[Logged]) -> bool:
        # The JSON of a notebook or an export holds a log, and is no graph.
        may_continue = not (_NEW_DOCUMENT.search(line) or _MESSAGE.search(line) or _QUOTED_START.search(line))
        owners = [block for block in self.blocks if self._owns(block, line[: len(block.prefix)])]
        for block in sorted(self.blocks, key=lambda block: (block not in owners, -len(block.prefix))):
            is_own = block in owners
            if is_own and may_continue and block.add(number, line[len(block.prefix) :]):
                block.width = len(block.prefix)
            elif not (may_continue and block.adopt(number, line)):
                block.is_wrapped |= block.is_in_string and may_continue and not block.missed and '"' in line
                block.missed += 1
                patience = _FIRST_PATIENCE if block.width is None else _PATIENCE
                if is_own or block.missed > patience or len(self.blocks) > _MOST_BLOCKS:
                    found += self._close(block)
                continue
            if block.depth <= 0:
                found += self._close(block)
            return True
        return False

    def _owns(self, block: _Block, prefix: str) -> bool:
        is_alike = prefix == block.prefix or _LETTER.sub("0", prefix) == _LETTER.sub("0", block.prefix)
        return is_alike and self._writer_of(prefix) == self._writer_of(block.prefix)

    def _start(self, number: int, line: str) -> list[Logged]:
        graphs = list(_graphs(line))
        prefix = line[: min(graphs[0][0], LONGEST_PREFIX)] if graphs else ""
        start = _unfinished(line, graphs)
        if start is not None and (block := _Block(line[:start])).add(number, line[start:]) and block.depth > 0:
            self.blocks.append(block)
            graphs = [graph for graph in graphs if graph[0] < start]
        found = [Logged(graph, prefix, number) for _, graph in graphs]
        # Structured logs, such as Docker's, hold each line as a JSON string.
        for quoted in _QUOTED_START.finditer(line) if "\\" in line else ():
            with suppress(json.JSONDecodeError):
                inner = json.loads(f'"{quoted[0].rstrip()}"', strict=False)
                found += [Logged(graph, line[: quoted.start()], number) for _, graph in _graphs(inner)]
        return found

    def _close(self, block: _Block) -> Iterator[Logged]:
        self.blocks.remove(block)
        starts = list(accumulate((len(body) + 1 for body in block.bodies[:-1]), initial=0))
        for start, graph in _graphs("\n".join(block.bodies)):
            yield Logged(graph, block.prefix, block.numbers[bisect_right(starts, start) - 1], block.is_wrapped)


def _unfinished(line: str, graphs: list[tuple[int, Json]]) -> int | None:
    """Returns where JSON starts that may be a graph and may go on in the next line."""
    if graphs and graphs[-1][1].kind == "fragment":
        return graphs[-1][0] if line.endswith(graphs[-1][1].text) else None
    if not graphs and (match := _START.search(line)):
        return match.start()
    start = line.rfind("{")
    return start if _BEFORE_FIRST_VALUE.fullmatch(line, start) else None


def _graphs(text: str) -> Iterator[tuple[int, Json]]:
    """Yields each graph or fragment with its start. Other programs' JSON is passed over, but searched for graphs."""
    match = _ANY_START.search(text)
    while match:
        start = match.start()
        graph, is_whole = _parse(text, start)
        match = _START.search(text, start + (len(graph.text) if graph else 1))
        if graph:
            yield start, graph
        elif not is_whole and _START.match(text, start):
            piece = text[start : match.start() if match else len(text)]
            head = "".join(piece[:LONGEST_PREFIX].split()).partition(LABEL)[0]
            if _GRAPH_WORDS.search(piece) or _OPENING.startswith(head):
                yield start, Json("fragment", piece)


def _parse(text: str, start: int) -> tuple[Json | None, bool]:
    """Returns the graph at a position, if there is one, and whether the JSON there is whole."""
    if len(text) - start > _LONGEST_CACHED:
        try:
            text = text[start : _DECODER.raw_decode(text, start)[1]]
        except (ValueError, RecursionError):
            return None, False
        start = 0
    # A frontend logs one graph again and again with only a new gid.
    key, gid = text[start:], None
    if match := _GID.match(key, _gid_position(key)):
        key, gid = f"{key[: match.start(1)]}0{key[match.end(1) :]}", match[1]
    kind, length, digest = (_classify if len(key) <= _LONGEST_CACHED else _classify.__wrapped__)(key)
    if not kind:
        return None, length > 0
    if match and gid and match.start() < length:
        return Json(kind, text[start : start + length + len(gid) - 1], digest, int(gid)), True
    return Json(kind, text[start : start + length], digest), True


def _gid_position(text: str) -> int:
    position = text.find('"graph_uid"')
    return position if position >= 0 else max(text.find('"gid"'), 0)


@lru_cache(maxsize=256)
def _classify(text: str) -> tuple[Kind | None, int, bytes]:
    """Returns the kind of graph that the text starts with, the length of its JSON (0 if broken), and its digest."""
    try:
        value, length = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None, 0, b""
    kind: Kind = "document"
    identity = text[:length]
    if "operationGraph" in value and "cudnnVersion" in value:
        # cuDNN repeats a graph for each engine, and then with the name of the pattern that it matched.
        graph = value["operationGraph"]
        graph = graph | {"finalizeMode": None} if isinstance(graph, dict) else graph
        kind, identity = "backend", json.dumps([value["cudnnVersion"], graph])
    elif not _is_document(value):
        return None, length, b""
    return kind, length, hashlib.sha256(identity.encode(errors="replace")).digest()


def _is_document(value: dict[str, Any]) -> bool:
    nodes, context = value.get("nodes", 0), value.get("context")
    if not isinstance(nodes, list | None):
        return False
    has_types = isinstance(context, dict) and any(key in context for key in ("compute_data_type", "io_data_type"))
    has_tags = any(isinstance(node, dict) and {"tag", "inputs", "outputs"} <= node.keys() for node in nodes or ())
    return has_types or "cudnn_frontend_version" in value or ("tensors" in value and has_tags)
