"""Compiles a resolved graph into a program for a target. It needs no GPU."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from graphjson._backends.cudnn.codegen import Kernel, View, base_of, kernels
from graphjson._backends.cudnn.codegen.nvrtc import compile_kernel
from graphjson._backends.cudnn.compiler.decompose import rewrite
from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.memory_plan import Lifetime, lay_out
from graphjson._backends.cudnn.compiler.partition import Fused, Split, split
from graphjson._backends.cudnn.compiler.program import CudnnStep, KernelStep, Place, Program, RaggedScratch, Step
from graphjson._backends.cudnn.compiler.subgraphs import cut
from graphjson._backends.cudnn.compiler.support_query import Oracle
from graphjson._backends.cudnn.compiler.unsplit import crashes_as_written, plan_as_written
from graphjson._backends.cudnn.frontend.engines import MOST_NODES, Built, require_health
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Tensor, label, report, type_of
from graphjson._ir.dtypes import BITS, byte_size
from graphjson._ir.strides import span
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import embedded
from graphjson._runtime.storage import obstacle, to_memory


def compile_program(identity: Identity, target: Target, may_split: bool = True) -> Program:
    """Raises RunError, naming each node that cannot run."""
    graph = identity.graph
    refuse(obstacles(graph))
    themselves = {node: node for node in graph.nodes}
    if not may_split:
        refuse(crashes_as_written(graph))
        whole = Fused(*plan_as_written(graph, target), "as written")
        return _assemble(identity, target, Split([whole], origins=themselves), "")

    # A program has one set of shapes, so the engines that serve only one need not be ruled out.
    context = replace(graph.context, is_dynamic_shape_enabled=False, is_override_shape_enabled=False)
    oracle, why_split = Oracle(target), f"a plan of cuDNN's holds from 1 to {MOST_NODES} nodes"
    if 0 < len(graph.nodes) <= MOST_NODES:
        part = cut(graph.nodes, context)
        if isinstance(answer := oracle.plan(part), Built):
            return _assemble(identity, target, Split([Fused(part, answer, "whole")], origins=themselves), "")
        why_split = answer
    rewritten = rewrite(graph)
    rewritten.graph.context = context
    stages = split(rewritten, oracle)
    if stages.refusals:
        require_health(target)
    refuse(stages.refusals)
    return _assemble(identity, target, stages, why_split)


def obstacles(graph: Graph) -> Iterator[Finding]:
    """What no choice of parts would get around."""
    for tensor in (*graph.inputs, *graph.outputs):
        if reason := obstacle(graph, tensor):
            yield backends.NOT_ON_GPU.at(tensor, (), f"{label(tensor)}: {reason}", "Change its type or reordering.")
    for node in graph.nodes:
        if node.peer_stats:
            yield report(backends.NOT_ON_GPU, node, "peer_stats", "peer_stats exchange data with other GPUs")


def _operands(launch: Fused | Kernel) -> Iterable[Tensor]:
    return launch.part.sources.values() if isinstance(launch, Fused) else launch.arguments


def _launches(stages: Split) -> list[Fused | Kernel]:
    """The stages with kernels in place of the glue. Going backward tells each run what later ones read."""
    launches: list[Fused | Kernel] = []
    needed: set[Tensor] = set()
    for stage in reversed(stages.stages):
        latest = [stage] if isinstance(stage, Fused) else kernels(stage, needed, stages.views)[::-1]
        needed.update(tensor for launch in latest for tensor in _operands(launch))
        launches += latest
    return launches[::-1]


def _assemble(identity: Identity, target: Target, stages: Split, why_split: str) -> Program:
    launches = _launches(stages)
    places = _Places(identity, stages.views, launches)
    positions = {node: position for position, node in enumerate(identity.nodes)}
    cubin_of = functools.cache(compile_kernel)

    def origins(nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(positions[stages.origins[node]] for node in nodes))

    def why_generated(nodes: tuple[Node, ...]) -> str:
        refused = [stages.reasons[node] for node in nodes if node in stages.reasons]
        rewritten = [f"{tag} is rewritten" for node in nodes if (tag := stages.origins[node].tag) != node.tag]
        return (*refused, *rewritten, "there is no cuDNN part to fuse it onto")[0]

    steps: list[Step] = []
    for launch in launches:
        if isinstance(launch, Fused):
            operands = {uid: places[tensor] for uid, tensor in launch.part.sources.items()}
            why = "; ".join(filter(None, (launch.why, launch.part.note)))
            steps.append(CudnnStep(origins(launch.part.nodes), why, launch.plan, operands, launch.part.graph))
        else:
            code = cubin_of(launch.source, target.sm_version), launch.entry, launch.grid, launch.block
            arguments = tuple(places[tensor] for tensor in launch.arguments)
            steps.append(KernelStep(origins(launch.nodes), why_generated(launch.nodes), *code, arguments))
    return Program(tuple(steps), why_split, places.tensors_size, tuple(places.constants), tuple(places.ragged))


class _Places:
    """Gives each operand of the launches a place."""

    def __init__(self, identity: Identity, views: Mapping[Tensor, View], launches: list[Fused | Kernel]) -> None:
        self._identity, self._views = identity, views
        self.constants: list[bytes] = []
        self.ragged: list[RaggedScratch] = []
        # Rewriting copies the tensors, and keeps their uids.
        self._callers = {tensor.uid: position for position, tensor in enumerate(identity.operands)}
        self._places: dict[Tensor, Place] = {}
        lifetimes: dict[Tensor, Lifetime] = {}
        for step, launch in enumerate(launches):
            for operand in _operands(launch):
                tensor = base_of(operand, views)
                if tensor.is_virtual and tensor.ragged_offset is None:
                    first = lifetimes[tensor].first if tensor in lifetimes else step
                    lifetimes[tensor] = Lifetime(
                        first, step, byte_size(type_of(tensor), span(tensor.dim, tensor.stride))
                    )
                elif tensor not in self._places:
                    self._places[tensor] = self._outside_workspace(tensor)
        offsets, self.tensors_size = lay_out(lifetimes)
        self._places |= {tensor: Place("workspace", 0, offset) for tensor, offset in offsets.items()}

    def __getitem__(self, tensor: Tensor) -> Place:
        view = self._views.get(tensor, View(tensor, 0))
        place = self._places[view.base]
        return place._replace(offset=place.offset + byte_size(type_of(tensor), view.offset))

    def _outside_workspace(self, tensor: Tensor) -> Place:
        if tensor.is_virtual:
            self.ragged.append(self._ragged_scratch(tensor))
            return Place("ragged", len(self.ragged) - 1)
        if tensor.uid in self._callers:
            return Place("caller", self._callers[tensor.uid])
        self.constants.append(to_memory(self._identity.graph, tensor, embedded(tensor)).tobytes())
        return Place("constant", len(self.constants) - 1)

    def _ragged_scratch(self, tensor: Tensor) -> RaggedScratch:
        assert tensor.ragged_offset is not None
        position, like = next(
            (position, like)
            for position, like in enumerate(self._identity.sized)
            if like.ragged_offset and like.ragged_offset.uid == tensor.ragged_offset.uid
        )
        ours, theirs = (BITS[type_of(t)] * t.ragged_offset_multiplier for t in (tensor, like))
        token = span((1, tensor.dim[1], 2, tensor.dim[3]), tensor.stride)
        return RaggedScratch(position, ours, theirs, byte_size(type_of(tensor), token))
