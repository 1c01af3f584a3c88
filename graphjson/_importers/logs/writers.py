"""Tells apart the processes that share a log, by the prefixes of their lines.

Nothing in a prefix's spelling says which of its words name the writer and which are a clock: `10.0.0.1` and `10:00:01`
look alike. The messages do. A process cannot finish what it never began, so when a new prefix continues the work of
one that is not seen again, the words in which they differ name nobody. Every other word counts as part of the name.

Three rare logs read exactly like other ones, and can mislead this: a word cycles through a few values and by chance
fits as a name at every step of every build; a process whose start was cut off appears just as another falls silent for
good; or processes with no prefix share their ids.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import compress, islice
from typing import NamedTuple

from graphjson._importers.logs.census import MOST_REMEMBERED, forget_oldest
from graphjson._importers.logs.finder import LABEL, LONGEST_PREFIX

#: The words of a prefix that may name its writer, each with its position.
_Name = frozenset[tuple[int, bytes]]

#: Bounds on the search for the prefix that another one continues.
_MOST_ORPHANS, _MOST_EARLIER = 32, 128
#: A word with more values than this is a clock even if its values come round again.
_FEW_VALUES = 16
_GID = re.compile(r"\b(?:gid|graph_uid)\W{1,4}(\d+)")
_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))


class _Step(NamedTuple):
    """A kind of message, the work that it begins, and the work that its writer must have begun."""

    pattern: str
    begins: str = ""
    needs: str = ""
    #: Whether it ends the work that it needs, which then has to begin again.
    is_ending: bool = False


_STEPS = (
    _Step(r"I! CuDNN \(.*GraphVisualize", begins="entry graph"),
    _Step(r"I! CuDNN \(.*(?:CfgVisualize|_checks)", begins="entry", needs="graph"),
    _Step(r"I! CuDNN \(.*DestroyDescriptor", begins="entry", needs="call"),
    _Step(r"I! CuDNN \(|W! CuDNN \(|E! CuDNN \(", begins="entry"),
    _Step(r"i! +descriptor: type=CUDNN_BACKEND_(?:ENGINE|EXECUTION|KNOB)", begins="call", needs="entry graph"),
    _Step(r"i! +(?:descriptor|apiLog)", begins="call", needs="entry"),
    _Step(r"i! +status: ", needs="entry call"),
    _Step(r"i! |w! |e! ", needs="entry"),
    _Step(r"VALIDATING GRAPH", begins="validation"),
    _Step(r'\{\\?"context\\?":', begins="document", needs="validation"),
    _Step(r"VALIDATED ALL OK", begins="heuristics", needs="validation", is_ending=True),
    _Step(r"1/4 INFER", begins="inference", needs="document"),
    _Step(r"2/4 CREATE", begins="tensors", needs="inference", is_ending=True),
    _Step(r"3/4 CREATE", begins="operations", needs="tensors", is_ending=True),
    _Step(r"4/4 LOWERING", begins="lowering", needs="operations", is_ending=True),
    _Step(r"BUILD OP GRAPH ALL OK", needs="lowering", is_ending=True),
    _Step(r"QUERY ALL OK", needs="heuristics document"),
    _Step(r"\] ERROR: No valid", begins="refusal", needs="document"),
    _Step(r"PLAN_DESCRIPTOR : |INFO: Executing |Tensor Dump|\] ERROR: (?!Unified|\S+ at /)", needs="document"),
    _Step(r"ConvolutionParams", begins="convolution"),
    _Step(r"input: Tensor|output: Tensor|weight: Filter|data_type = |padding = |dimA = ", needs="convolution"),
    _Step(r"\{\s*$", begins="object"),
    _Step(r'"(?<= ")\w+": (?:[\[{]|"?[\w.]*"?,?)\s*$', needs="object"),
)
#: With no groups, the search can pass quickly over the characters that start no message.
_MESSAGE = re.compile("|".join(step.pattern for step in _STEPS))
_WHICH = re.compile("|".join(f"({step.pattern})" for step in _STEPS))
_WORK = [(frozenset(step.begins.split()), frozenset(step.needs.split()), step.is_ending) for step in _STEPS]


class _Message(NamedTuple):
    name: _Name
    begins: frozenset[str]
    needs: frozenset[str]
    is_ending: bool = False


class Writers:
    """Gives each writer a number. It reads ahead in the current chunk only when it meets a new name."""

    def __init__(self) -> None:
        #: For each position, whether the word there may be part of a name.
        self._is_naming = [True] * LONGEST_PREFIX
        #: The writer of each name, the last one to write last.
        self._numbers: dict[_Name, int] = {}
        self._count = 0
        self._last: tuple[str | None, int] = (None, 0)
        self._chunks = b"", b""
        self._is_studied = False

    def turn_to(self, chunk: bytes) -> None:
        self._chunks, self._is_studied = (self._chunks[1], chunk), False

    def of(self, prefix: str) -> int:
        """Returns the writer of a line, given the text before its message or a whole line of the frontend."""
        prefix = "" if prefix.startswith(LABEL) else prefix[:LONGEST_PREFIX].partition(LABEL)[0]
        if prefix != self._last[0]:
            name = self._name(prefix)
            if name not in self._numbers and (name or self._numbers) and not self._is_studied:
                self._study()
                name = self._name(prefix)
            if (number := self._numbers.pop(name, None)) is None:
                number = self._count = self._count + 1
            self._numbers[name], self._last = number, (prefix, number)
            forget_oldest(self._numbers, MOST_REMEMBERED)
        return self._last[1]

    def may_be_one(self, first: int, second: int) -> bool:
        """Returns whether two writers differ only in that one has more words, as when a message leads into a graph."""
        names = sorted((name for name, number in self._numbers.items() if number in (first, second)), key=len)
        return first == second or (len(names) == 2 and names[0] <= names[1])

    def _name(self, prefix: str) -> _Name:
        words = prefix.encode(errors="replace").translate(_TO_SPACES).split()
        return frozenset(compress(enumerate(words), self._is_naming))

    def _study(self) -> None:
        self._is_studied = True
        messages = list(self._messages())
        while found := _changing_words(messages, list(self._numbers)):
            for position in found:
                self._is_naming[position] = False
            self._numbers = {_without(name, found): number for name, number in self._numbers.items()}
            messages = [_Message(_without(message.name, found), *message[1:]) for message in messages]

    def _messages(self) -> Iterator[_Message]:
        names: dict[str, _Name] = {}
        for line in b"".join(self._chunks).decode(errors="replace").splitlines():
            if (found := _MESSAGE.search(line)) and (match := _WHICH.match(line, found.start())):
                prefix = line[: match.start() + (match[0][0] == "]")][:LONGEST_PREFIX].partition(LABEL)[0]
                name = names.get(prefix) or names.setdefault(prefix, self._name(prefix))
                begins, needs, is_ending = _WORK[(match.lastindex or 1) - 1]
                if "document" in begins | needs and "refusal" not in begins and (gid := _GID.search(line)):
                    begins, needs = (begins | {gid[1]}, needs) if begins else (begins, needs | {gid[1]})
                yield _Message(name, begins, needs, is_ending)
            elif 0 <= (start := line.find(LABEL)) < LONGEST_PREFIX:
                yield _Message(self._name(line[:start]), frozenset(), frozenset())


def _without(name: _Name, positions: set[int]) -> _Name:
    return frozenset([word for word in name if word[0] not in positions])


def _changing_words(messages: list[_Message], known: list[_Name]) -> set[int]:
    """Returns the positions of the words that most plainly changed in the middle of some writer's work."""
    if not (orphans := list(islice(_orphans(messages, known), _MOST_ORPHANS))):
        return set()
    last_of_name = dict.fromkeys(known, -1) | {message.name: at for at, message in enumerate(messages)}
    first_of_name = {message.name: at for at, message in reversed(list(enumerate(messages)))} | dict.fromkeys(known, -1)
    first: dict[tuple[int, bytes], int] = {}
    last: dict[tuple[int, bytes], int] = {}
    for name, end in last_of_name.items():
        for word in name:
            first[word] = min(first.get(word, end), first_of_name[name])
            last[word] = max(last.get(word, end), end)
    values = Counter(position for position, _ in first)

    explanations = []
    for name, earlier, may_be_cut in orphans:
        for before in earlier:
            old, new = dict(before - name), dict(name - before)
            positions = old.keys() | new.keys()
            # A clock's old value ends before its new one starts, and a message in front of a line only adds words.
            unclear = [p for p in old.keys() & new.keys() if last[p, old[p]] > first[p, new[p]]]
            is_clock = all(values[p] > _FEW_VALUES for p in old.keys() & new.keys())
            cost = sum(1 / values[p] for p in unclear), len(positions)
            if last_of_name[before] < first_of_name[name] or is_clock:
                explanations.append((*cost, sorted(positions)))
            elif not may_be_cut:
                # Words that come and go at random may shift those after them.
                explanations.append((math.inf, len(positions), list(range(min(positions), max(values) + 1))))
    return set(min(explanations)[2]) if explanations else set()


def _orphans(messages: list[_Message], known: list[_Name]) -> Iterator[tuple[_Name, list[_Name], bool]]:
    """Yields each new name that continues work that it did not begin, and the names that began such.

    Also says whether this may be a writer whose first lines were cut off, which shows nothing about its prefix.
    """
    begun: defaultdict[str, dict[_Name, None]] = defaultdict(lambda: dict.fromkeys(known))
    steps = Counter(work for message in messages for work in message.begins)
    is_cut = steps["heuristics"] > steps["validation"]
    under_way = Counter[tuple[_Name, str]]()
    reported = set()
    refused: set[_Name] = set()  # these have no work left to continue

    def may_have_begun(name: _Name, work: str, is_ending: bool) -> bool:
        """Each stage ends once, which also exposes a word that cycles through a few values."""
        return name in begun[work] and (not is_ending or under_way[name, work] > 0 or name in known)

    for name, begins, needs, is_ending in messages:
        for work in sorted(needs):
            if may_have_begun(name, work, is_ending):
                under_way[name, work] -= is_ending
            elif (name, work) not in reported and begun[work]:
                reported.add((name, work))
                may_be_cut = is_cut or work.isdecimal() or (work != "validation" and name not in begun["validation"])
                others = (other for other in reversed(begun[work]) if may_have_begun(other, work, is_ending))
                earlier = islice(others, _MOST_EARLIER)
                yield name, [other for other in earlier if not (may_be_cut and other in refused)], may_be_cut
        for work in begins:
            under_way[name, work] += 1
            (refused.add if work == "refusal" else refused.discard)(name)
            begun[work].pop(name, None)
            begun[work][name] = None
