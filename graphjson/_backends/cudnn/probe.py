"""Gets cuDNN's own verdict on documents, with no GPU: worker processes compile each for a device profile."""

import functools
import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

from graphjson._api import loads
from graphjson._backends.cudnn.frontend.libraries import InstallationError
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph
from graphjson._serde.writer import serialize
from graphjson._support.host import host_cores, host_memory
from graphjson._support.isolation import Crash, Worker

#: For one plan. It is processor time, so that the verdict does not depend on how busy the machine is.
_PLAN_CPU_SECONDS = 60
_PATIENCE_SECONDS = 600
_WORKER_BYTES = 4 * 2**30

_target = functools.cache(load_target)


def ask_cudnn(graphs: Sequence[Graph], target: str) -> list[list[Finding]]:
    """Returns each resolved graph's findings. Raises InstallationError or ProfileError if cuDNN cannot be asked."""
    if sys.platform == "win32":
        raise InstallationError("asking cuDNN needs Linux")
    memory = host_memory() * 3 // 4
    count = max(1, min(host_cores(), len(graphs), memory // _WORKER_BYTES))
    workers = [Worker(_PATIENCE_SECONDS, min(_WORKER_BYTES, memory)) for _ in range(count)]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def examine(graph: Graph) -> list[Finding]:
        worker = idle.get()
        try:
            return _examine(graph, target, worker)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        workers[0].call(_check_target, target)
        return list(threads.map(examine, graphs))
    except Crash as crash:
        raise InstallationError(f"the process that loads cuDNN {crash}") from None
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


def _examine(graph: Graph, target: str, worker: Worker) -> list[Finding]:
    if not graph.nodes:
        return []
    document = json.dumps(serialize(graph))
    worker.cpu_seconds = _PLAN_CPU_SECONDS
    try:
        verdict = worker.call(_as_written, document, target)
        worker.cpu_seconds = math.inf  # a large graph may be split into many plans
    except Crash as crash:
        # The short limit stays, since compiling the graph for `run` may meet the same fate.
        verdict = backends.CUDNN_CRASHES.at(None, (), f"the process in which cuDNN compiled the graph {crash}")
    try:
        obstacle = worker.call(_obstacle, document, target, verdict is None)
        outlook = _outlook(obstacle, verdict)
    except Crash as crash:
        obstacle = f"the process that compiled it {crash}"
        outlook = f"Whether graphjson can run it is not known: {obstacle}."
    if verdict is None:
        message = f"cuDNN compiles the graph, but graphjson does not run it: {obstacle}"
        return [backends.COMPILED_BUT_NOT_RUN.at(None, (), message)] if obstacle else []
    subject = graph.nodes[verdict.subject] if isinstance(verdict.subject, int) else None
    return [replace(verdict, subject=subject, help=f"{verdict.help} {outlook}")]


def _outlook(obstacle: str | None, verdict: Finding | None) -> str:
    if not obstacle:
        return "graphjson can run it on this GPU; `graphjson compile` shows how."
    is_news = verdict is None or obstacle.rpartition(": ")[2] not in verdict.message
    return f"graphjson cannot run it on this GPU either{f': {obstacle}' if is_news else ''}."


# The rest runs in the workers.


def _check_target(target: str) -> None:
    _target(target)


def _as_written(document: str, target: str) -> Finding | None:
    """Returns cuDNN's refusal, if any, with the node's position as its subject."""
    from graphjson._backends.cudnn.compiler.support_query import plan_as_written
    from graphjson._runtime.errors import RunError

    graph = loads(document)
    try:
        plan_as_written(graph, _target(target))
    except RunError as error:
        (found,) = error.findings
        if found.rule is backends.NOT_ON_GPU:
            found = backends.CUDNN_NOT_ASKED.at(found.subject, found.path, found.message)
        return replace(found, subject=next((i for i, node in enumerate(graph.nodes) if node is found.subject), None))
    return None


def _obstacle(document: str, target: str, is_accepted: bool) -> str | None:
    """Says why `graphjson run` could not run the graph on this GPU."""
    from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.compiler.pipeline import compile_program, obstacles
    from graphjson._runtime.errors import RunError

    graph = loads(document)
    try:
        if not is_accepted or any(obstacles(graph)) or why_not_allowlisted(graph):
            compile_program(identify(graph), _target(target))
    except RunError as error:
        return error.findings[0].message
    return None
