"""Chooses among the engines that cuDNN offers, passing over those that are known to be wrong for the graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphjson._backends.cudnn.frontend.engine_names import EngineName
from graphjson._backends.cudnn.frontend.engines import Built, build, engine_names
from graphjson._backends.cudnn.frontend.reasons import NO_ENGINE, Refusal
from graphjson._ir import Node
from graphjson._verify.known_bugs import Match, Stack, matches


class KnownWrong(Refusal):
    """cuDNN takes the graph, but only with engines that are known to be wrong."""


def why_avoided(nodes: Sequence[Node], stack: Stack) -> str | None:
    """Names a known bug that keeps the nodes from every engine."""
    bugs = (match for match in matches(nodes, stack) if match.entry.is_avoided and not match.entry.engines)
    return next((bug.with_fix() for bug in bugs), None)


def bugs_with(engine: str | None, nodes: Sequence[Node], stack: Stack) -> list[Match]:
    """Returns the known bugs that a plan with this engine meets. With no engine, the quiet ones are left out."""
    bugs = [match for match in matches(nodes, stack) if match.entry.effect]
    if engine is None:
        return [match for match in bugs if not match.entry.is_quiet]
    number, knobs = EngineName.settings(engine)
    return [match for match in bugs if match.entry.affects_engine(number, knobs)]


def ban_on(engine: str, nodes: Sequence[Node], stack: Stack) -> Match | None:
    """Returns a bug for whose sake graphjson does not run the nodes with this engine."""
    return next((match for match in bugs_with(engine, nodes, stack) if match.entry.is_avoided), None)


def candidates_with_bans(lowered: Any, nodes: Sequence[Node], stack: Stack) -> Iterator[tuple[str, Match | None]]:
    """Yields the name of each candidate of a graph from `list_engines`, best first, with the bug that rules it out."""
    return ((engine, ban_on(engine, nodes, stack)) for engine in engine_names(lowered))


def build_first_sound(lowered: Any, nodes: Sequence[Node], stack: Stack) -> Built:
    """Compiles the first candidate that is not known to be wrong and that compiles. Raises Refusal if there is none."""
    refusal, passed_over = Refusal(NO_ENGINE), dict[str, str]()
    for index, (engine, ban) in enumerate(candidates_with_bans(lowered, nodes, stack)):
        if ban:
            passed_over.setdefault(ban.with_fix(), engine)
            continue
        try:
            plan = build(lowered, index)
        except Refusal as error:
            refusal = error
        else:
            reasons = (f"passed over the engine {engine}, because {bug}" for bug, engine in passed_over.items())
            return replace(plan, passed_over=tuple(reasons))
    raise KnownWrong(f"{next(iter(passed_over))}, and no other engine builds") if passed_over else refusal
