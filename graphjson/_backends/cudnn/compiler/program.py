"""A compiled program is a list of steps that run in order on one stream, over the caller's tensors and one workspace.

A program names tensors and nodes by their canonical positions, so it serves every graph with its fingerprint.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from graphjson._backends.cudnn.frontend.engines import Built
from graphjson._ir import Graph


class Place(NamedTuple):
    """A buffer slot, which lies `offset` bytes into the buffer at `position` in its `area`."""

    area: Literal["caller", "workspace", "ragged", "constant"]
    position: int
    offset: int = 0


@dataclass(frozen=True)
class CudnnStep:
    nodes: tuple[int, ...]
    why: str
    plan: Built
    #: By the uids that the plan knows them by.
    operands: dict[int, Place]
    #: The subgraph that was built, for tuning. A step that was read from a file has none.
    graph: Graph | None = None


@dataclass(frozen=True)
class KernelStep:
    nodes: tuple[int, ...]
    why: str
    cubin: bytes
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    operands: tuple[Place, ...]


Step = CudnnStep | KernelStep


class RaggedScratch(NamedTuple):
    """A ragged tensor between steps. Only its offsets' values would give its size, so it is sized at launch, in
    proportion to the tensor at position `like` of `Identity.sized`, which has the same offsets.
    """

    like: int
    numerator: int
    denominator: int
    slack: int

    def size(self, size_of_like: int) -> int:
        return size_of_like * self.numerator // self.denominator + self.slack


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    #: Why the graph is not one cuDNN plan as it is written; empty if it is.
    why_split: str
    #: Bytes of workspace that the tensors between steps take. cuDNN's own scratch space follows them.
    tensors_size: int
    constants: tuple[bytes, ...]
    ragged: tuple[RaggedScratch, ...]
    is_tuned: bool = False

    @cached_property
    def drops_operands(self) -> bool:
        """Whether a plan never sees one of its step's operands, as one built from nested offsets does not."""
        return any(isinstance(s, CudnnStep) and s.operands.keys() - s.plan.variant_pack for s in self.steps)

    @property
    def workspace_size(self) -> int:
        scratch = [step.plan.workspace_size for step in self.steps if isinstance(step, CudnnStep)]
        return self.tensors_size + max(scratch, default=0)
