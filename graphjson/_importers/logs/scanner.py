"""Finds the few lines of a log that matter, and hands each to the reader of its kind of text."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from graphjson._diagnostics.rules import structure
from graphjson._importers import xla
from graphjson._importers.logs import backend_log, errors, frontend_log, pytorch
from graphjson._importers.logs.census import MOST_REMEMBERED, Census, Entry, forget_oldest
from graphjson._importers.logs.excerpt import Excerpt
from graphjson._importers.logs.finder import LABEL, LONGEST_PREFIX, Finder, Logged
from graphjson._importers.logs.hints import Signs
from graphjson._importers.logs.writers import Writers
from graphjson._importers.xla.hlo import HloReader, Instruction

#: The search uses vector instructions only for up to 16 keywords of several bytes, which is why `{` is not among them.
_KEYWORDS = (*frontend_log.KEYWORDS, *backend_log.KEYWORDS, *errors.KEYWORDS, pytorch.KEYWORD)
_OF_FRONTEND = range(len(frontend_log.KEYWORDS))
_CALL = _KEYWORDS.index(frontend_log.CALL)
#: XLA prints the instruction in the line of such a message, or in the next.
_XLA_ERROR = re.compile(
    rb"Failed to determine best cudnn convolution algorithm|All algorithms tried|[Nn]ot find any supported configs"
    rb"|No (?:supported|valid) config found|Autotuning failed|Detected cudnn out-of-bounds write"
    rb"|Results (?:mismatch between different convolution algorithms|do not match the reference)"
)
_LINE_END = ord("\n")
_WORTH_NUMPY = 1024


@cache
def _searcher() -> BytesAhoCorasick:
    keywords = [keyword.encode() for keyword in _KEYWORDS]
    return BytesAhoCorasick(keywords, MatchKind.LeftmostFirst, Implementation.DFA)


class Scanner:
    """Reads one log into a census."""

    def __init__(self, census: Census, log: str) -> None:
        self._census, self._log = census, log
        self._has_graph = False
        self._writers = writers = Writers()
        self._finder = Finder(writers.of)
        self._frontend = frontend_log.FrontendLog(census, log, writers)
        self._backend = backend_log.BackendLog(census, log, writers)
        self._errors = errors.ErrorReader(census, log, writers)
        self._convolutions = pytorch.ConvolutionReader(writers)
        self._hlo = HloReader()
        self._instructions: dict[Instruction, Entry] = {}
        self.excerpt = Excerpt()
        self._line = 1

    def scan(self, chunks: Iterable[bytes]) -> Signs | None:
        """Returns the signs of what else the text is, if it has no graph."""
        signs = Signs()
        try:
            for chunk in chunks:
                self._writers.turn_to(chunk)
                self.excerpt.add(self._line, chunk, has_graph=self._has_graph)
                self._take_instructions(chunk)
                self._scan(chunk)
                if not self._has_graph:
                    signs.look_at(chunk)
        finally:
            self._take(self._finder.finish())
            self._take_convolutions(self._convolutions.finish())
            for reader in (self._frontend, self._backend, self._errors):
                reader.finish()
        return None if self._has_graph else signs

    def _scan(self, chunk: bytes) -> None:
        size = len(chunk)
        hits, last = iter(_keywords_in(chunk)), (-1, size, size)
        kind, keyword, brace, position = -1, -1, -1, 0
        is_line_end = np.frombuffer(chunk, np.uint8) == _LINE_END  # four times as fast as bytes.count
        while position < size:
            while keyword < position:
                kind, keyword, _ = next(hits, last)
            if brace < position:
                brace = chunk.find(b"{", position) % (size + 1)  # the size, if there is none
            target, read = keyword if keyword < brace else brace, self._read
            is_following = self._finder.blocks or self._convolutions.is_open or self._errors.explained
            is_in_entry = self._backend.open or self._backend.struggling
            if is_following:
                target = position
            elif is_in_entry:
                target = self._backend.next_needed(chunk, position, target)
            elif kind in _OF_FRONTEND:
                read = self._frontend.read
            if target == size:
                break
            start = chunk.rfind(b"\n", position, target) + 1 or position
            end = chunk.find(b"\n", target) + 1 or size
            if start - position > _WORTH_NUMPY:
                self._line += int(np.count_nonzero(is_line_end[position:start]))
            elif start > position:
                self._line += chunk.count(_LINE_END, position, start)
            line = chunk[start:end].decode(errors="replace").rstrip("\r\n")
            if brace < end <= keyword and "\r" not in line and not (is_following or is_in_entry):
                self._read_json(self._line, line, is_backend="engineConfig" in line[: brace - start])
            elif brace < end or "\r" in line:
                # A progress bar's carriage returns separate messages, but do not count as lines.
                for message in line.split("\r"):
                    self._read(self._line, message)
            else:
                read(self._line, line)
            self._line += chunk[end - 1] == _LINE_END
            position = end
        self._line += int(np.count_nonzero(is_line_end[position:]))

    def _read(self, number: int, line: str) -> None:
        is_backend = ("!" in line or bool(self._backend.open)) and self._backend.read(number, line)
        is_frontend = not is_backend and line.find(LABEL, 0, LONGEST_PREFIX) >= 0
        if not (is_backend or is_frontend) or (is_frontend and "] Error: " in line):
            self._errors.read(number, line)
        elif self._errors.explained:
            self._errors.read(number, "")
        if self._convolutions.is_open or (not is_backend and not is_frontend and pytorch.KEYWORD in line):
            self._take_convolutions(self._convolutions.read(number, line))
        is_json = (bool(self._finder.blocks) or "{" in line) and self._read_json(number, line, is_backend=is_backend)
        if not is_backend and not is_json:
            self._frontend.read(number, line)

    def _read_json(self, number: int, line: str, *, is_backend: bool) -> bool:
        """Returns whether the line ends in a graph's JSON, and so has no other message."""
        found, is_continued = self._finder.read(number, line)
        self._take(found)
        if is_continued or (found and line.endswith(found[-1].json.text)):
            return True
        if not is_backend and "engineId" in line:
            self._errors.read_engine(number, line, self._frontend.failing)
        return False

    def _take(self, found: list[Logged]) -> None:
        for logged in found:
            self._has_graph = True
            if logged.json.kind == "backend":
                self._backend.add_graph(logged)
            elif logged.json.kind == "fragment":
                self._census.add_fragment(logged, self._log)
                self._frontend.add_fragment(logged)
            elif outcome := self._frontend.add_document(logged):
                self._errors.add_graph(logged.line, self._writers.of(logged.prefix), outcome)

    def _take_instructions(self, chunk: bytes) -> None:
        lines: list[bytes] = []
        for index, instruction in self._hlo.read(chunk, is_log=self._has_graph):
            self._has_graph, lines = True, lines or chunk.split(b"\n")
            if not (entry := self._instructions.get(instruction)):
                translation = xla.translate(instruction)
                entry = self._census.add_translation(translation, self._log, self._line + index, translation.outline)
                self._instructions[instruction] = entry
                forget_oldest(self._instructions, MOST_REMEMBERED)
            entry.counts[False] += 1
            if error := _XLA_ERROR.search(b"\n".join(lines[max(index - 1, 0) : index + 1])):
                entry.outcome_in((self._log, "XLA")).fail(error[0].decode())

    def _take_convolutions(self, texts: list[pytorch.ConvolutionText]) -> None:
        for text in texts:
            self._has_graph = True
            if problem := text.problem():
                self._census.truncated += 1
                message, help = f"PyTorch's {pytorch.KEYWORD} text {problem}", "Copy one process's whole message."
                self._census.say(structure.SYNTAX.at(None, (), message, help), self._log, text.line)
                continue
            entry = self._census.add_translation(text.translation(), self._log, text.line, str(text.values))
            entry.counts[False] += 1
            outcome = entry.outcome_in((self._log, pytorch.KEYWORD))
            self._errors.add_graph(text.line, text.writer, outcome)
            outcome.fail(errors.UNSTATED)


def _keywords_in(chunk: bytes) -> list[tuple[int, int, int]]:
    """Returns the index, the start and the end of each keyword, without the calls that a training run repeats."""
    hits = _searcher().find_matches_as_indexes(chunk)
    if any(kind != _CALL for kind, _, _ in hits):
        return hits
    lines = [chunk[chunk.rfind(b"\n", 0, start) + 1 : chunk.find(b"\n", start)] for _, start, _ in hits]
    if len({line.partition(b"Executing")[0] for line in set(lines)}) != 1:
        return hits  # the lines of several ranks may alternate
    # One line may name a graph and the next its engine, so a launch stays together with the line before it.
    latest = {pair: index for index, pair in enumerate(pairwise(lines), 1)}
    wanted = {*range(len(hits))[:2], *range(len(hits))[-2:]}  # these calls may go on in another chunk
    for (before, line), index in latest.items():
        if line.rstrip().endswith(b"..."):
            wanted |= {index} if before.rstrip().endswith(b"...") else {index - 1, index}
    return [hits[index] for index in sorted(wanted)]
