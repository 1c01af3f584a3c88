"""The table of cuDNN's known bugs and limits, and what it says of a graph.

`validate` warns from it, the compiler's allowlist avoids its wrong results, and its page in docs/ is written from it.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import attention
from graphjson._ir import Graph, Node, Op, report
from graphjson._verify.facts import AttentionFacts, Facts, GraphFacts
from graphjson._verify.known_bugs import attention_bugs, attention_limits, other_kinds
from graphjson._verify.known_bugs.record import EVERY_GPU, KnownBug, Stack, Version, dotted, parse_version

__all__ = [
    "RULES", "TABLE", "KnownBug", "Match", "Stack", "Version", "check_known_bugs", "dotted", "explain_refusal",
    "matches", "parse_version", "stack_of",
]  # fmt: skip

TABLE = (
    *attention_limits.BY_VERSION, *attention_limits.BY_GPU, *other_kinds.LIMITS,
    *attention_bugs.BUGS, *other_kinds.BUGS,
)  # fmt: skip
#: The rules that `check_known_bugs` reports under.
RULES = frozenset({attention.LIMITED_ON_SOME_GPUS, *(entry.reported_as for entry in TABLE if entry.applies)})

#: Where no version is known, attention is held to this one, and other kinds only to what no version has fixed.
_ASSUMED, _NEWEST = (9, 19, 0), (99, 0, 0)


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
            return f"cuDNN{gpus} {entry.effect} when {condition}"
        if entry.fixed:
            return (
                f"{condition}{gpus} {'needs' if entry.is_confirmed else 'is said to need'} cuDNN {dotted(entry.fixed)}"
            )
        return f"{condition} needs {entry.way_round}"


def stack_of(graph: Graph) -> Stack:
    """Returns the versions that the graph's document names."""
    return Stack(parse_version(graph._envelope.cudnn_backend_version), None, graph._envelope.cudnn_frontend_version)


@lru_cache(maxsize=1024)
def _entries(kind: type[Op], stack: Stack) -> list[KnownBug]:
    assumed = _ASSUMED if kind.is_attention else _NEWEST
    return [entry for entry in TABLE if issubclass(kind, entry.kinds) and entry.affects(stack, assumed)]


def matches(nodes: Sequence[Node], stack: Stack) -> Iterator[Match]:
    """Yields the entries that a graph's verified nodes meet on this stack."""
    graph = GraphFacts(nodes)
    for node in nodes:
        if entries := _entries(type(node.op), stack):
            facts = (AttentionFacts if node.op.is_attention else Facts)(node, graph)
            for entry in entries:
                if found := entry.applies and entry.applies(facts):
                    where = found if isinstance(found, str) else entry.where
                    yield Match(node, where, entry, entry.detail(facts) if entry.detail else "")


class Limit(NamedTuple):
    node: Node
    reason: str
    #: The first version that takes the graph, unless it needs another GPU.
    needs: str | None


def explain_refusal(nodes: Sequence[Node], stack: Stack, *, only_confirmed: bool = False) -> Limit | None:
    """Says why this stack refuses the graph, if the table knows. A GPU's limit comes first: no version lifts it."""
    limits = [m for m in matches(nodes, stack) if not m.entry.effect and (m.entry.is_confirmed or not only_confirmed)]
    if not (limits := [match for match in limits if not match.entry.fixed] or limits):
        return None
    needs = dotted(max(match.entry.fixed or () for match in limits))
    return Limit(limits[0].node, listing(list(dict.fromkeys(map(str, limits)))), needs or None)


def check_known_bugs(nodes: Sequence[Node], stack: Stack) -> Iterator[Finding]:
    """Gives a finding for each bug, and for each node one for the versions and one for the GPUs that it needs."""
    limits: dict[Node, list[Match]] = {}
    for match in matches(nodes, stack):
        entry = match.entry
        if entry.effect:
            status = "; ".join(filter(None, (entry.versions(), "" if entry.is_confirmed else "reported only")))
            source = f" See {entry.source}" if entry.source.startswith("https:") else ""
            help = f"{entry.advice() or entry.reported_as.help}{source}"
            yield report(entry.reported_as, match.node, match.where, f"{match} ({status})".replace(") (", "; "), help)
        else:
            limits.setdefault(match.node, []).append(match)
    for node, found in limits.items():
        yield from _check_limits(node, found, stack)


def _check_limits(node: Node, found: Iterable[Match], stack: Stack) -> Iterator[Finding]:
    """Where the GPU is not known, a limit that spares recent GPUs is only a note, or is left out."""
    everywhere, somewhere, gpus = [], [], []
    for match in found:
        sms = match.entry.gpus.sms
        if not match.entry.fixed:
            gpus += [match] if stack.sm or sms[-1] >= 90 else []
        elif stack.sm or 90 in sms:
            everywhere.append(match)
        elif stack.cudnn and match.entry.condition != "attention":  # no older cuDNN is found on a newer GPU
            somewhere.append(match)
    somewhere = [] if gpus else somewhere  # the warning already names the GPUs to avoid
    for rule, lacking in ((attention.NEEDS_NEWER_CUDNN, everywhere), (attention.LIMITED_ON_SOME_GPUS, somewhere)):
        if lacking:
            newest = max(match.entry.fixed or () for match in lacking)
            help = f"Use cuDNN {dotted(newest)} or later{' on those GPUs' if lacking is somewhere else ''}."
            yield report(rule, node, "tag", f"{listing(lacking)}, not {dotted(stack.cudnn or _ASSUMED)}", help)
    if gpus:
        yield report(attention.NEEDS_OTHER_GPU, node, "tag", "; ".join(map(str, gpus)))
