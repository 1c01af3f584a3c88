"""Asks cuDNN, in another process, whether it builds the graph of a reproducer and what it computes."""

import json

from graphjson._api import loads
from graphjson._backends.cudnn.compiler.pinning import MissingEngine, plan_with_engine
from graphjson._backends.cudnn.compiler.support_query import plan_as_written
from graphjson._backends.cudnn.frontend.libraries import CudaError
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._backends.interface import Options
from graphjson._backends.plan import select_provider
from graphjson._checking import result_of
from graphjson._diagnostics.rules import backends
from graphjson._interpreter import refusals
from graphjson._ir import Graph
from graphjson._runtime.binding import inputs_of
from graphjson._runtime.errors import RunError
from graphjson._runtime.rounding import Array, Arrays
from graphjson._serde.writer import serialize
from graphjson._support.isolation import Crash, Worker
from graphjson._values.comparison import check_outputs, poisoned
from graphjson._verify import resolve

_PATIENCE_SECONDS = 600


def refusal_of(graph: Graph, target: str, engine: str | None) -> str | None:
    """Returns cuDNN's reason if it builds no plan. Raises RunError if it builds one, but lacks the engine."""
    worker, document = Worker(_PATIENCE_SECONDS), json.dumps(serialize(graph))
    try:
        if refusal := worker.call(_build, document, target, None):
            return refusal[0]
        if engine and (lack := worker.call(_build, document, target, engine)):
            raise RunError([backends.CUDNN_REFUSES.at(None, (), *lack)])
    except Crash as crash:
        return f"the process in which cuDNN built the graph {crash}"
    finally:
        worker.stop()
    return None


def outcome_on_gpu(graph: Graph, inputs: Arrays, engine: str | None) -> list[str]:
    """Returns what cuDNN does with the graph on this machine's GPU. Raises RunError if it lacks the engine."""
    worker, arrays = Worker(_PATIENCE_SECONDS), {tensor.uid: array for tensor, array in inputs.items()}
    try:
        lines, lack = worker.call(_check, json.dumps(serialize(graph)), arrays, engine)
    except Crash as crash:
        return [f"the process in which cuDNN ran the graph {crash}"]
    finally:
        worker.stop()
    if lack:
        raise RunError([backends.CUDNN_REFUSES.at(None, (), *lack)])
    return lines


def _check(
    document: str, arrays: dict[int | None, Array], engine: str | None
) -> tuple[list[str], tuple[str, str] | None]:
    graph = resolve(loads(document))
    inputs, lines = {tensor: arrays[tensor.uid] for tensor in inputs_of(graph)}, list[str]()
    try:
        with select_provider("cudnn").start(graph, Options(split=False, cache=False, engine=engine)) as session:
            lines += session.report()
            outputs = session.run(poisoned(graph, inputs), poison=True)
    except MissingEngine as error:
        return [], (error.findings[0].message, error.findings[0].help)
    except RunError as error:
        return [*lines, error.findings[0].message], None
    except CudaError as error:
        return [*lines, f"the launch fails: {error}"], None
    verdicts = [] if refusals(graph) else str(result_of(check_outputs(graph, inputs, outputs), [])).split("\n")
    return lines + verdicts, None


def _build(document: str, target: str, engine: str | None) -> tuple[str, str] | None:
    graph, gpu = loads(document), load_target(target)
    try:
        plan_with_engine(graph, gpu, engine) if engine else plan_as_written(graph, gpu)
    except RunError as error:
        return error.findings[0].message, error.findings[0].help
    return None
