"""Asks cuDNN whether it builds a graph as it is written, for a device profile.

`validate --target`, `support`, `reduce` and `repro` are views of this. cuDNN may crash or hang, so it is asked in a
worker process, under one set of limits.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.libraries import ASKING
from graphjson._backends.cudnn.frontend.targets import Target, load_target
from graphjson._backends.cudnn.frontend.wheels import NotFetched
from graphjson._backends.errors import UnfitForGpu
from graphjson._diagnostics import Finding, JsonPath
from graphjson._diagnostics.rules import backends, catalogue
from graphjson._ir import Graph
from graphjson._os.host import host_memory
from graphjson._os.isolation import Crash, Worker
from graphjson._verify.known_bugs import explain_refusal

Status = Literal["builds", "split", "refused", "unknown"]
Result = TypeVar("Result")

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

    @classmethod
    def of(cls, status: Status, reason: str, found: Finding, node: int | None = None, **facts: Any) -> "Answer":
        facts |= {"code": found.rule.code, "path": found.path, "message": found.message, "help": found.help}
        return cls(status, reason=reason, node=node, **facts)

    def finding(self, graph: Graph) -> Finding | None:
        subject = None if self.node is None else graph.nodes[self.node]
        return catalogue()[self.code].at(subject, self.path, self.message, self.help) if self.code else None


def new_worker(folder: Path | None = None, cuda: str = "") -> Worker:
    """Returns a worker that loads the cuDNN in this folder, or else the usual one. `cuda` is as for `--cuda`."""
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    memory = min(WORKER_BYTES, host_memory() * 3 // 4)
    return Worker(_PATIENCE_SECONDS, memory, {ASKING: cuda} | ({"LD_LIBRARY_PATH": search_path} if folder else {}))


def call_fetching(worker: Worker, function: Callable[..., Result], *arguments: object) -> Result:
    """Fetches the wheels that the worker lacks. That happens here, where the user sees it and no limit applies."""
    fetched = set()
    while True:
        try:
            return worker.call(function, *arguments)
        except NotFetched as error:
            if (wheel := error.args[0]) in fetched:
                raise
            wheel.fetch()
            fetched.add(wheel)


def ask(worker: Worker, document: str, target: str, engine: str | None = None) -> Answer:
    """Has cuDNN build a resolved document as one plan, with this engine or its first choice."""
    worker.cpu_seconds = PLAN_CPU_SECONDS
    try:
        return call_fetching(worker, _build, document, target, engine)
    except Crash as crash:
        with contextlib.suppress(Crash):
            if answer := worker.call(_crash_for_want_of_a_gpu, document, target):
                return answer
        reason = f"the process in which cuDNN compiled the graph {crash}"
        return Answer.of("unknown", reason, backends.CUDNN_CRASHES.at(None, (), reason), crash=crash.cause)


def _crash_for_want_of_a_gpu(document: str, target: str) -> Answer | None:
    """XLA met this crash too. It comes from the device profile, so it is no fault of the graph's."""
    cudnn, sm = cached_target(target).stack[:2]
    has_convolution = any(node.op.is_convolution for node in loads(document).nodes)
    if not (has_convolution and (cudnn or ()) < (9, 19) and (sm or 0) >= 100):
        return None
    reason = "cuDNN before 9.19 crashes when it plans a convolution for a Blackwell GPU that is not present"
    message = f"only a real GPU can tell whether cuDNN builds the graph: {reason}"
    help = "Run it on that GPU, or ask with `--cudnn 9.19`."
    return Answer.of("unknown", reason, backends.CUDNN_NOT_ASKED.at(None, (), message, help), is_explained=True)


def _build(document: str, target: str, engine: str | None) -> Answer:
    from graphjson._arrays.errors import RunError, refuse
    from graphjson._backends.cudnn.compiler.pinning import MissingEngine, plan_with_engine
    from graphjson._backends.cudnn.compiler.plan_query import Refused, known_crashes, plan_as_written

    graph, gpu = loads(document), cached_target(target)
    try:
        refuse(known_crashes(graph, gpu.stack))
        _, plan = plan_with_engine(graph, gpu, engine) if engine else plan_as_written(graph, gpu)
    except UnfitForGpu as error:
        return _unfit(graph, gpu, str(error))
    except RunError as error:
        found = error.findings[0]
        node = next((position for position, node in enumerate(graph.nodes) if node is found.subject), None)
        answer = Answer.of("refused", found.message, found, node)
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


def _unfit(graph: Graph, gpu: Target, reason: str) -> Answer:
    limit = explain_refusal(graph.nodes, gpu.stack, was_refused=True)
    reason += f"; besides, {limit.reason}" if limit else ""
    message = f"cuDNN does not build the graph on {gpu.name}: {reason}"
    help = "The cause is in the installation. `--cudnn` and `--cuda` ask other versions."
    found = backends.CUDNN_REFUSES.at(None, ("nodes",), message, help)
    return Answer.of("refused", reason, found, needs=limit.needs if limit else None, is_explained=True)
