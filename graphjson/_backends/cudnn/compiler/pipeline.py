"""Compiles a resolved graph into a program for a target. It needs no GPU."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from graphjson._arrays.errors import refuse
from graphjson._arrays.rounding import embedded
from graphjson._arrays.storage import obstacle, to_memory
from graphjson._backends.cudnn.codegen import Kernel, View, base_of, kernels
from graphjson._backends.cudnn.codegen.nvrtc import compile_kernel
from graphjson._backends.cudnn.codegen.views import place_views
from graphjson._backends.cudnn.compiler.decompose import decompose, working_copy
from graphjson._backends.cudnn.compiler.engine_choice import bugs_with
from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.memory_plan import Lifetime, place_buffers
from graphjson._backends.cudnn.compiler.partition import Fused, Partition, Partitioner
from graphjson._backends.cudnn.compiler.pinning import plan_with_engine
from graphjson._backends.cudnn.compiler.plan_query import PlanQuery, crashes_as_written, plan_as_written
from graphjson._backends.cudnn.compiler.program import (
    AS_WRITTEN,
    CudnnStep,
    KernelStep,
    Place,
    Program,
    RaggedScratch,
    Step,
)
from graphjson._backends.cudnn.compiler.subgraphs import extract
from graphjson._backends.cudnn.frontend.engines import MOST_NODES, Built
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Tensor, label, report, type_of
from graphjson._ir.dtypes import BITS, byte_size
from graphjson._ir.strides import span
from graphjson._serde.writer import serialize


def compile_program(
    identity: Identity, target: Target, may_split: bool = True, dump: Path | None = None, engine: str | None = None
) -> Program:
    """Runs the stages, and writes what each gives into the folder `dump`. Raises RunError for what cannot run."""
    compilation = Compilation(identity, target)
    for number, stage in enumerate(compilation.stages(may_split and not engine, engine)):
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            for suffix, text in compilation.snapshot():
                (dump / f"{identity.fingerprint[-8:]}-{number}-{stage}{suffix}").write_text(text, encoding="utf-8")
    return compilation.program


def obstacles(graph: Graph) -> Iterator[Finding]:
    """Yields what no partitioning would get around."""
    for tensor in (*graph.inputs, *graph.outputs):
        if reason := obstacle(graph, tensor):
            yield backends.NOT_ON_GPU.at(tensor, (), f"{label(tensor)}: {reason}", "Change its type or reordering.")
    for node in graph.nodes:
        if node.peer_stats:
            yield report(backends.NOT_ON_GPU, node, "peer_stats", "peer_stats exchange data with other GPUs")


class Compilation:
    """Holds what the stages hand on to each other."""

    program: Program

    def __init__(self, identity: Identity, target: Target) -> None:
        self.identity, self.graph, self.query = identity, identity.graph, PlanQuery(target)
        self.origins = {node: node for node in self.graph.nodes}
        self.views: dict[Tensor, View] = {}
        self.reasons: dict[Node, str] = {}
        self.conversions: dict[Node, tuple[str, str]] = {}
        self.launches: list[Fused | Kernel] = []
        self.changes: list[str] = []

    def stages(self, may_split: bool = True, engine: str | None = None) -> Iterator[str]:
        """Runs the compiler's stages in order, and yields the name of each once it is done."""
        refuse(obstacles(self.graph))
        yield "input"
        # A program has one set of shapes, so the engines that serve only one need not be ruled out.
        context = replace(self.graph.context, is_dynamic_shape_enabled=False, is_override_shape_enabled=False)
        whole = self._plan_whole(Graph(self.graph.nodes, context)) if may_split else self._plan_as_written(engine)
        if isinstance(whole, Fused):
            partitions: list[Partition] = [whole]
            if may_split and context != self.graph.context:
                self.changes.append("fixed the shapes, which the document leaves open")
            if crash := next(crashes_as_written(self.graph, self.query.target.stack), None):
                self.changes.append(f"gave each port a tensor of its own, because {crash.message}")
        else:
            rewriter = working_copy(Graph(self.graph.nodes, context))
            self.graph, self.origins = rewriter.graph, rewriter.origins
            decompose(rewriter)
            yield "decompose"
            self.views = place_views(rewriter)
            yield "place-views"
            partitioner = Partitioner(rewriter, self.views, self.query)  # it legalizes what cuDNN refuses
            partitions, self.reasons, self.conversions = partitioner.run(), partitioner.reasons, partitioner.conversions
            nodes = (node for each in partitions for node in (each.subgraph.nodes if isinstance(each, Fused) else each))
            self.graph = Graph(dict.fromkeys(nodes), context)
            yield "partition"
        self._generate(partitions)
        yield "generate"
        self.program = self._assemble("" if isinstance(whole, Fused) else whole)  # plans memory, and calls NVRTC

    def snapshot(self) -> Iterator[tuple[str, str]]:
        """Yields the ends of file names with their text: the graph, and each step's subgraph or source."""
        yield ".json", json.dumps(serialize(self.graph), indent=2)
        for step, launch in enumerate(self.launches, 1):
            if isinstance(launch, Fused):
                yield f"-step{step}.json", json.dumps(serialize(launch.subgraph.graph), indent=2)
            else:
                yield f"-step{step}.cu", launch.source

    def _plan_as_written(self, engine: str | None) -> Fused:
        refuse(crashes_as_written(self.graph, self.query.target.stack))
        if engine:
            return Fused(
                *plan_with_engine(self.graph, self.query.target, engine), f"{AS_WRITTEN}, with the engine pinned"
            )
        return Fused(*plan_as_written(self.graph, self.query.target), AS_WRITTEN)

    def _plan_whole(self, graph: Graph) -> Fused | str:
        if not 0 < len(graph.nodes) <= MOST_NODES:
            return f"a plan of cuDNN's holds from 1 to {MOST_NODES} nodes"
        answer = self.query.plan(subgraph := extract(graph.nodes, graph.context))
        return Fused(subgraph, answer, "whole") if isinstance(answer, Built) else answer

    def _generate(self, partitions: list[Partition]) -> None:
        """Turns each run of nodes into kernels. Going backward tells each run what later ones read."""
        needed: set[Tensor] = set()
        for partition in reversed(partitions):
            latest = [partition] if isinstance(partition, Fused) else kernels(partition, needed, self.views)[::-1]
            needed.update(tensor for launch in latest for tensor in _operands(launch))
            self.launches += latest
        self.launches.reverse()

    def _assemble(self, why_split: str) -> Program:
        slots = _Slots(self.identity, self.views, self.launches)
        positions = {node: position for position, node in enumerate(self.identity.nodes)}
        cubin_of = functools.cache(compile_kernel)

        def origins(nodes: Iterable[Node]) -> tuple[int, ...]:
            return tuple(dict.fromkeys(positions[self.origins[node]] for node in nodes))

        steps: list[Step] = []
        for launch in self.launches:
            if isinstance(launch, Fused):
                subgraph = launch.subgraph
                operands = {uid: slots[tensor] for uid, tensor in subgraph.sources.items()}
                why = "; ".join(filter(None, (launch.why, subgraph.note)))
                bugs = tuple(bugs_with(launch.plan.engine, subgraph.graph.nodes, self.query.target.stack))
                steps.append(CudnnStep(origins(subgraph.nodes), why, launch.plan, operands, subgraph.graph, bugs))
                self.changes += launch.plan.passed_over
            else:
                code = cubin_of(launch.source, self.query.target.sm_version), launch.entry, launch.grid, launch.block
                arguments = tuple(slots[tensor] for tensor in launch.arguments)
                steps.append(KernelStep(origins(launch.nodes), self._why_generated(launch.nodes), *code, arguments))
        memory = slots.tensors_size, tuple(slots.constants), tuple(slots.ragged)
        return Program(tuple(steps), why_split, *memory, changes=tuple(dict.fromkeys(self.changes)))

    def _why_generated(self, nodes: tuple[Node, ...]) -> str:
        refused = [self.reasons[node] for node in nodes if node in self.reasons]
        if conversions := [self.conversions[node] for node in nodes if node in self.conversions]:
            purposes, causes = (dict.fromkeys(filter(None, column)) for column in zip(*conversions, strict=True))
            return ", because ".join([listing(list(purposes)), *list(causes)[:1]])
        replaced = [origin.op for node in nodes if (origin := self.origins[node]).tag != node.tag]
        rewritten = [
            "it copies a view into another layout" if op.is_view else f"{op.tag} is rewritten" for op in replaced
        ]
        return (*refused, *rewritten, "there is no cuDNN part to fuse it onto")[0]


def _operands(launch: Fused | Kernel) -> Iterable[Tensor]:
    return launch.subgraph.sources.values() if isinstance(launch, Fused) else launch.arguments


class _Slots:
    """Gives each operand of the launches a buffer slot."""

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
                    size = byte_size(type_of(tensor), span(tensor.dim, tensor.stride))
                    lifetimes[tensor] = Lifetime(first, step, size)
                elif tensor not in self._places:
                    self._places[tensor] = self._outside_workspace(tensor)
        offsets, self.tensors_size = place_buffers(lifetimes)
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
