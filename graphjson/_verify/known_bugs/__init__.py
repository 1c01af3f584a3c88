"""The table of cuDNN's known bugs and limits, and what it says of a graph.

`validate` warns from it, the compiler avoids its wrong results, and its page in docs/ is written from it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import attention
from graphjson._ir import Graph, Node, Op, report
from graphjson._serde.provenance import recorded_frontend
from graphjson._verify.facts import AttentionFacts, Facts, GraphFacts
from graphjson._verify.known_bugs import (
    attention_limits,
    backward_attention_bugs,
    convolution_bugs,
    forward_attention_bugs,
    other_kinds,
)
from graphjson._verify.known_bugs.record import EVERY_GPU, NEWEST_CUDNN, KnownBug, Stack, Version, dotted, parse_version

__all__ = [
    "RULES", "TABLE", "KnownBug", "Match", "Stack", "Version", "check_known_bugs", "dotted", "explain_refusal",
    "matches", "parse_version", "stack_of",
]  # fmt: skip

TABLE = (
    *attention_limits.EVERYWHERE, *attention_limits.BY_VERSION, *attention_limits.BY_GPU, *other_kinds.LIMITS,
    *forward_attention_bugs.DECODING, *forward_attention_bugs.OTHERS, *backward_attention_bugs.BUGS,
    *convolution_bugs.BUGS, *other_kinds.BUGS,
)  # fmt: skip
#: The rules that `check_known_bugs` reports under.
RULES = frozenset({attention.LIMITED_ON_SOME_GPUS, *(entry.reported_as for entry in TABLE if entry.applies)})

#: Where no version is named, attention is held to the newest that is known, and other kinds to what none has fixed.
_UNRELEASED = (99, 0, 0)
_NO_FACTS: Mapping[Node, Facts] = {}


class Match(NamedTuple):
    node: Node
    #: The port or the attribute that shows it.
    where: str
    entry: KnownBug
    detail: str

    def __str__(self) -> str:
        entry = self.entry
        gpus = "" if entry.gpus is EVERY_GPU else f" on {entry.gpus.name}"
        condition = entry.condition + (f" (here {self.detail})" if self.detail else "")
        if entry.effect:
            return " ".join(filter(None, (f"cuDNN{gpus}", entry.effect, entry.with_engines(), "when", condition)))
        if entry.is_everywhere:
            return f"cuDNN's own engines do not take {condition}"
        if entry.fixed:
            needs = "needs" if entry.is_confirmed else "is said to need"
            return f"{condition}{gpus} {needs} cuDNN {dotted(entry.fixed)}"
        return f"{condition} needs {entry.way_round}"

    def with_fix(self) -> str:
        return str(self) + (f" (cuDNN {dotted(self.entry.fixed)} has the fix)" if self.entry.fixed else "")


def stack_of(graph: Graph) -> Stack:
    """Returns the versions that the graph's document names. An unknown frontend is taken to cure nothing."""
    return Stack(parse_version(graph._envelope.cudnn_backend_version), None, recorded_frontend(graph) or 0)


@lru_cache(maxsize=1024)
def _entries(kind: type[Op], stack: Stack, only_reported: bool) -> list[tuple[Callable[[Facts], object], KnownBug]]:
    """Lists the entries that a node of this kind may meet, each with its test."""
    assumed = NEWEST_CUDNN if kind.is_attention else _UNRELEASED
    entries = [entry for entry in TABLE if issubclass(kind, entry.kinds) and entry.affects(stack, assumed)]
    if only_reported:  # a limit that holds everywhere hides the others, even if it is quiet
        entries = [entry for entry in entries if entry.is_everywhere or _is_reported(entry, stack)]
    return [(entry.applies, entry) for entry in entries if entry.applies]


def _is_reported(entry: KnownBug, stack: Stack) -> bool:
    """Where the GPU is not known, a limit that only concerns old or rare GPUs is left out."""
    if entry.effect:
        return not entry.is_quiet
    if stack.sm or entry.is_quiet:
        return bool(stack.sm)
    if not entry.fixed:
        return entry.gpus.sms[-1] >= 90
    # The limit on all attention goes unsaid, since no older cuDNN is found on a newer GPU.
    return 90 in entry.gpus.sms or bool(stack.cudnn and entry.condition != "attention")


def matches(
    nodes: Sequence[Node], stack: Stack, known: Mapping[Node, Facts] = _NO_FACTS, *, only_reported: bool = False
) -> Iterator[Match]:
    """Yields the entries that a graph's verified nodes meet on this stack. Some nodes' facts may be `known` already."""
    graph = GraphFacts(nodes)
    for node in nodes:
        if entries := _entries(type(node.op), stack, only_reported):
            facts = known.get(node) or (AttentionFacts if node.op.is_attention else Facts)(node, graph)
            facts.graph = graph
            for applies, entry in entries:
                if found := applies(facts):
                    where = found if isinstance(found, str) else entry.where
                    yield Match(node, where, entry, entry.detail(facts) if entry.detail else "")


class Explanation(NamedTuple):
    node: Node
    reason: str
    #: The first version that takes the graph, unless no version does on this GPU.
    needs: str | None
    help: str


def explain_refusal(nodes: Sequence[Node], stack: Stack, *, was_refused: bool = False) -> Explanation | None:
    """Says why this stack refuses the graph, if the table knows. A limit that no version lifts comes first.

    If the installed frontend has refused it, only what NVIDIA states counts, and so do the bugs that it guards against.
    """

    def explains(entry: KnownBug) -> bool:
        return was_refused and entry.is_guarded if entry.effect else entry.is_confirmed or not was_refused

    limits = [match for match in matches(nodes, stack) if explains(match.entry)]
    if not (limits := [match for match in limits if not match.entry.fixed] or limits):
        return None
    first, needs = limits[0].entry, dotted(max(match.entry.fixed or () for match in limits))
    reasons = ("cudnn-frontend guards against a bug: " * bool(match.entry.effect) + str(match) for match in limits)
    help = (
        f"cuDNN {needs} lifts this limit." if needs else first.way_round if first.is_everywhere else "Use such a GPU."
    )
    return Explanation(limits[0].node, listing(list(dict.fromkeys(reasons))), needs or None, help)


def check_known_bugs(nodes: Sequence[Node], stack: Stack, known: Mapping[Node, Facts] = _NO_FACTS) -> Iterator[Finding]:
    """Gives a finding for each bug, and for each node one for the versions and one for the GPUs that it needs."""
    if not (met := list(matches(nodes, stack, known, only_reported=True))):
        return
    limits: dict[Node, list[Match]] = {}
    refused = {match.node for match in met if match.entry.is_everywhere}  # nothing else about these matters yet
    for match in met:
        entry = match.entry
        if not _is_reported(entry, stack) or (match.node in refused and not entry.is_everywhere):
            continue
        if entry.effect:
            status = "; ".join(filter(None, (entry.versions(), "" if entry.is_confirmed else "reported only")))
            guarded = " Recent frontends refuse the graph for this reason, and older ones run it." * entry.is_guarded
            source = f" See {entry.source}" if entry.source.startswith("https:") else ""
            help = f"{entry.advice() or entry.reported_as.help}{guarded}{source}"
            yield report(entry.reported_as, match.node, match.where, f"{match} ({status})".replace(") (", "; "), help)
        elif entry.is_everywhere:
            yield report(entry.reported_as, match.node, match.where, str(match), entry.way_round)
        else:
            limits.setdefault(match.node, []).append(match)
    for node, found in limits.items():
        yield from _check_limits(node, found, stack)


def _check_limits(node: Node, found: Iterable[Match], stack: Stack) -> Iterator[Finding]:
    """Where the GPU is not known, a limit that a version lifts and that spares SM90 is only a note."""
    everywhere, somewhere, gpus = [], [], []
    for match in found:
        if not match.entry.fixed:
            gpus.append(match)
        elif stack.sm or 90 in match.entry.gpus.sms:
            everywhere.append(match)
        else:
            somewhere.append(match)
    somewhere = [] if gpus else somewhere  # the warning already names the GPUs to avoid
    for rule, lacking in ((attention.NEEDS_NEWER_CUDNN, everywhere), (attention.LIMITED_ON_SOME_GPUS, somewhere)):
        if lacking:
            newest = max(match.entry.fixed or () for match in lacking)
            help = f"Use cuDNN {dotted(newest)} or later{' on those GPUs' if lacking is somewhere else ''}."
            yield report(rule, node, "tag", f"{listing(lacking)}, not {dotted(stack.cudnn or NEWEST_CUDNN)}", help)
    if gpus:
        yield report(attention.NEEDS_OTHER_GPU, node, "tag", "; ".join(map(str, gpus)))
