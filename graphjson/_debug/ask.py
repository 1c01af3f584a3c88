"""Asks cuDNN whether it builds a graph as it is written, for a device profile.

`validate --target`, `support`, `reduce` and `repro` are views of this. cuDNN may crash or hang, so it is asked in a
worker process, under one set of limits.
"""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._diagnostics import Finding, JsonPath
from graphjson._diagnostics.rules import backends, catalogue
from graphjson._ir import Graph
from graphjson._os.host import host_memory
from graphjson._os.isolation import Crash, Worker

Status = Literal["builds", "split", "refused", "unknown"]

#: For one plan. It is processor time, so that the verdict does not depend on how busy the machine is.
PLAN_CPU_SECONDS = 60
WORKER_BYTES = 4 * 2**30
_PATIENCE_SECONDS = 600

cached_target = functools.cache(load_target)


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
    #: How the worker ended, if it gave no answer.
    crash: str = ""
    #: Whether cuDNN builds the graph, but not with the engine that was named.
    lacks_engine: bool = False

    def finding(self, graph: Graph) -> Finding | None:
        subject = None if self.node is None else graph.nodes[self.node]
        return catalogue()[self.code].at(subject, self.path, self.message, self.help) if self.code else None


def new_worker(folder: Path | None = None) -> Worker:
    """Returns a worker that loads the cuDNN in this folder, or else the usual one."""
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    memory = min(WORKER_BYTES, host_memory() * 3 // 4)
    return Worker(_PATIENCE_SECONDS, memory, {"LD_LIBRARY_PATH": search_path} if folder else {})


def ask(worker: Worker, document: str, target: str, engine: str | None = None) -> Answer:
    """Has cuDNN build a resolved document as one plan, with this engine or its first choice."""
    worker.cpu_seconds = PLAN_CPU_SECONDS
    try:
        return worker.call(_build, document, target, engine)
    except Crash as crash:
        rule, reason = backends.CUDNN_CRASHES, f"the process in which cuDNN compiled the graph {crash}"
        return Answer("unknown", reason=reason, code=rule.code, message=reason, help=rule.help, crash=crash.cause)


def _build(document: str, target: str, engine: str | None) -> Answer:
    from graphjson._arrays.errors import RunError, refuse
    from graphjson._backends.cudnn.compiler.pinning import MissingEngine, plan_with_engine
    from graphjson._backends.cudnn.compiler.plan_query import Refused, known_crashes, plan_as_written

    graph, gpu = loads(document), cached_target(target)
    try:
        refuse(known_crashes(graph, gpu.stack))
        _, plan = plan_with_engine(graph, gpu, engine) if engine else plan_as_written(graph, gpu)
    except RunError as error:
        found = error.findings[0]
        node = next((position for position, node in enumerate(graph.nodes) if node is found.subject), None)
        finding = found.rule.code, node, found.path, found.message, found.help
        answer = Answer("refused", None, None, found.message, None, *finding)
        if isinstance(error, MissingEngine):
            return replace(answer, lacks_engine=True)
        if found.rule is backends.CUDNN_CRASHES:
            return replace(answer, is_explained=True)
        if isinstance(error, Refused) and not error.needs_a_gpu:
            return replace(answer, reason=error.reason, needs=error.needs, is_explained=error.is_explained)
        rule = backends.CUDNN_NOT_ASKED
        unknown = replace(answer, status="unknown", code=rule.code, help=rule.help)
        if isinstance(error, Refused):
            message = f"only a real GPU can tell whether cuDNN builds the graph: {error.reason}"
            return replace(unknown, reason=error.reason, message=message, help="Run it on that GPU.")
        return unknown
    return Answer("builds", plan.engine, plan.workspace_size)
