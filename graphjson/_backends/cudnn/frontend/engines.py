"""Asks cuDNN whether it supports a subgraph, and has it build the plan."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.engine_names import EngineName
from graphjson._backends.cudnn.frontend.libraries import frontend, likely_cause, load_cudnn, nvrtc_version
from graphjson._backends.cudnn.frontend.lowering import lower
from graphjson._backends.cudnn.frontend.reasons import NO_ENGINE, Refusal, condense
from graphjson._backends.cudnn.frontend.targets import Target, load_target
from graphjson._backends.errors import InstallationError, UnfitForGpu
from graphjson._ir import Graph, Node, Tensor
from graphjson._ops.matmul import Matmul
from graphjson._verify.known_bugs import dotted
from graphjson._verify.known_bugs.toolchain import why_cudnn_unfit, why_nvrtc_unfit

#: cuDNN's limit for one plan.
MOST_NODES = 250


@dataclass(frozen=True, eq=False)
class Built:
    """A frontend graph that holds a compiled plan."""

    lowered: Any
    engine: str
    #: A phrase for each known bug for whose sake an engine that cuDNN preferred was not taken.
    passed_over: tuple[str, ...] = ()

    @property
    def workspace_size(self) -> int:
        return int(self.lowered.get_workspace_size())

    @property
    def variant_pack(self) -> frozenset[int]:
        """The uids whose addresses reach cuDNN. The frontend drops any other address that it is given."""
        return frozenset(private.variant_pack_uids(self.lowered))

    def serialize(self) -> bytes:
        with _refusals():
            return bytes(self.lowered.serialize(as_bytes=True))


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, frontend().cudnnGraphNotSupportedError) as error:
        raise Refusal(condense(str(error))) from error


def list_engines(graph: Graph, target: Target) -> Any:
    """Returns the frontend's graph with its candidate engines listed. This takes milliseconds; a build, a second."""
    if len(graph.nodes) > MOST_NODES:
        # The frontend would take minutes over a large graph before it came to say so.
        raise Refusal(f"a plan holds at most {MOST_NODES} nodes")
    if reason := why_cudnn_unfit(target.sm_version, load_cudnn().version):
        raise Refusal(reason)  # cuDNN would build plans that fail when they are launched
    try:
        return _list_engines(graph, target, any_implementation=False)
    except Refusal:
        # Attention's `implementation` is what suited the writer's cuDNN, which may not be this one.
        if not any(node.op.is_attention and not node.op.is_backward for node in graph.nodes):
            raise
    return _list_engines(graph, target, any_implementation=True)


def _list_engines(graph: Graph, target: Target, any_implementation: bool) -> Any:
    with _refusals():
        lowered = lower(graph, target, any_implementation)
        lowered.validate()
        lowered.build_operation_graph()
        lowered.create_execution_plans([frontend().heur_mode.A, frontend().heur_mode.FALLBACK])
        lowered.check_support()
    return lowered


def build(lowered: Any, candidate: int | None = None) -> Built:
    """Compiles this candidate of a graph from `list_engines`, or else the first candidate that compiles."""
    refusal = Refusal(NO_ENGINE)
    for index in range(lowered.get_execution_plan_count()) if candidate is None else [candidate]:
        try:
            with _refusals():
                lowered.build_plan_at_index(index)
                lowered.build_plans()  # keeps that choice, and makes it ready to launch
                return Built(lowered, lowered.get_plan_name_at_index(index))
        except Refusal as error:
            refusal = error
    raise refusal


def engine_names(lowered: Any) -> list[str]:
    """Returns the name of each candidate of a graph from `list_engines`."""
    return [lowered.get_plan_name_at_index(index) for index in range(lowered.get_execution_plan_count())]


def configure(lowered: Any, name: EngineName) -> int:
    """Adds a candidate that the heuristics need not have offered, and returns its index."""
    index = int(lowered.get_execution_plan_count())
    knobs = {getattr(frontend().knob_type, knob): value for knob, value in name.named_knobs().items()}
    with _refusals():
        lowered.create_execution_plan(name.number, knobs)
    return index


def restore(serialized: bytes, engine: str, target: Target) -> Built:
    lowered, handle = target.new_graph(), target.graph_arguments.get("handle")
    # The warm-up would capture our stream and wait for the whole GPU, and it leaves the capture open if it fails.
    with _refusals():
        if handle is None:
            lowered.deserialize(serialized, run_warmup=False)
        else:
            lowered.deserialize(handle, serialized, run_warmup=False)
    return Built(lowered, engine)


@functools.cache
def require_health(target: Target) -> None:
    """Raises InstallationError if cuDNN refuses everything, which a broken one does in the words of a true refusal.

    Where the GPU is what this cuDNN or NVRTC does not support, the error is an UnfitForGpu.
    """
    sm, cudnn = target.sm_version, load_cudnn().version
    if reason := why_cudnn_unfit(sm, cudnn) or why_nvrtc_unfit(sm, nvrtc_version()):
        raise UnfitForGpu(reason)
    if not (refusal := _refusal_of_a_matmul(target)):
        return
    message = f"cuDNN {dotted(cudnn)} cannot compile even a plain matmul for {target} ({refusal})"
    if sm != 90 and not _refusal_of_a_matmul(load_target("h100")):
        raise UnfitForGpu(f"{message}, so it does not support that GPU")
    raise InstallationError(message + likely_cause())


def _refusal_of_a_matmul(target: Target) -> Refusal | None:
    a, b, c = (Tensor((1, 16, 16), (256, 16, 1), "HALF", uid=uid) for uid in (1, 2, 3))
    product = Node(Matmul(compute_data_type="FLOAT"), {"A": a, "B": b}, {"C": c})
    try:
        build(list_engines(Graph([product]), target))
    except Refusal as refusal:
        return refusal
    return None
