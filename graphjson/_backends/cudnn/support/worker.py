"""Holds the calls that run in a worker process, where cuDNN may crash or hang. Each takes a resolved document."""

import functools
from dataclasses import dataclass
from typing import Literal

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.libraries import cudnn_folders, versions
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


def describe_libraries() -> tuple[dict[str, str], list[str]]:
    return versions(), cudnn_folders()


def check_target(target: str) -> None:
    _target(target)


def as_written(document: str, target: str) -> Answer:
    """Has cuDNN build the graph as one plan."""
    from graphjson._backends.cudnn.compiler.support_query import Refused, plan_as_written
    from graphjson._runtime.errors import RunError

    graph = loads(document)
    try:
        _, plan = plan_as_written(graph, _target(target))
    except RunError as error:
        (found,) = error.findings
        node = next((position for position, node in enumerate(graph.nodes) if node is found.subject), None)
        if isinstance(error, Refused):
            status: Status = "unknown" if error.needs_a_gpu else "refused"
            finding = found.rule.code, node, found.path, found.message, found.help
            return Answer(status, None, None, error.reason, error.needs, *finding, error.is_explained)
        rule = backends.CUDNN_NOT_ASKED
        return Answer("unknown", None, None, found.message, None, rule.code, node, found.path, found.message, rule.help)
    return Answer("builds", plan.engine, plan.workspace_size)


def nearby(document: str, target: str, culprit: int) -> str | None:
    from graphjson._backends.cudnn.support.nearby import smallest_change

    return smallest_change(document, culprit, _target(target))


def as_run(document: str, target: str, is_built: bool) -> Answer:
    """Compiles the graph as `graphjson run` would. The status is `refused` if that fails."""
    from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.compiler.pipeline import compile_program, obstacles
    from graphjson._backends.cudnn.compiler.program import CudnnStep
    from graphjson._runtime.errors import RunError

    graph = loads(document)
    if is_built and not any(obstacles(graph)) and not why_not_allowlisted(graph, _target(target).stack):
        return Answer("builds")
    try:
        program = compile_program(identify(graph), _target(target))
    except RunError as error:
        return Answer("refused", reason=error.findings[0].message)
    engines = (step.plan.engine if isinstance(step, CudnnStep) else "generated kernels" for step in program.steps)
    return Answer("split", ", ".join(dict.fromkeys(engines)), program.workspace_size)
