"""Holds the calls that run in a worker process, where cuDNN may crash or hang. Each takes a resolved document."""

import functools
from dataclasses import dataclass
from typing import Literal

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.installation import installation
from graphjson._backends.cudnn.frontend.libraries import cudnn_folders
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._diagnostics import JsonPath
from graphjson._diagnostics.rules import backends

Status = Literal["builds", "split", "refused", "unknown"]

_target = functools.cache(load_target)


@dataclass(frozen=True)
class Answer:
    """Records what became of one graph on one GPU with one cuDNN. It is cached as JSON."""

    status: Status
    engine: str | None = None
    workspace: int | None = None
    reason: str = ""
    #: The version of cuDNN that lifts the limit.
    needs: str | None = None
    #: The finding for `validate`, if there is one. `node` is a position in the graph.
    code: str | None = None
    node: int | None = None
    path: JsonPath = ()
    message: str = ""
    help: str = ""
    #: Whether the table of known limits gives the reason.
    is_explained: bool = False
    #: One of the frontend's Python engines that claims a graph which cuDNN's own engines refuse.
    python_engine: str | None = None


def describe_libraries() -> tuple[dict[str, object], list[str]]:
    return installation(), cudnn_folders()


def check_target(target: str) -> None:
    _target(target)


def as_written(document: str, target: str) -> Answer:
    """Has cuDNN build the graph as one plan."""
    from graphjson._backends.cudnn.compiler.support_query import Refused, known_crashes, plan_as_written
    from graphjson._runtime.errors import RunError, refuse

    graph = loads(document)
    try:
        refuse(known_crashes(graph, _target(target).stack))
        _, plan = plan_as_written(graph, _target(target))
    except RunError as error:
        found = error.findings[0]
        node = next((position for position, node in enumerate(graph.nodes) if node is found.subject), None)
        finding = found.rule.code, node, found.path, found.message, found.help
        if found.rule is backends.CUDNN_CRASHES:
            return Answer("refused", None, None, found.message, None, *finding, is_explained=True)
        if isinstance(error, Refused):
            status: Status = "unknown" if error.needs_a_gpu else "refused"
            return Answer(status, None, None, error.reason, error.needs, *finding, error.is_explained)
        rule = backends.CUDNN_NOT_ASKED
        return Answer("unknown", None, None, found.message, None, rule.code, node, found.path, found.message, rule.help)
    return Answer("builds", plan.engine, plan.workspace_size)


def nearby(document: str, target: str, culprit: int) -> str | None:
    from graphjson._backends.cudnn.support.nearby import smallest_change

    return smallest_change(document, culprit, _target(target))


def python_engine(document: str, target: str) -> str | None:
    from graphjson._backends.cudnn.frontend.python_engines import python_engine_for

    return python_engine_for(loads(document), _target(target))


def as_run(document: str, target: str, engine: str | None) -> Answer:
    """Compiles the graph as `graphjson run` would, unless that is with `engine`, which builds it as it is written."""
    from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
    from graphjson._backends.cudnn.compiler.engine_choice import ban_on
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.compiler.pipeline import compile_program, obstacles
    from graphjson._backends.cudnn.compiler.program import CudnnStep
    from graphjson._runtime.errors import RunError

    graph, stack = loads(document), _target(target).stack
    if engine and not (
        any(obstacles(graph)) or why_not_allowlisted(graph, stack) or ban_on(engine, graph.nodes, stack)
    ):
        return Answer("builds")
    try:
        program = compile_program(identify(graph), _target(target))
    except RunError as error:
        return Answer("refused", reason=error.findings[0].message)
    engines = (step.plan.engine if isinstance(step, CudnnStep) else "generated kernels" for step in program.steps)
    return Answer("split", ", ".join(dict.fromkeys(engines)), program.workspace_size)
