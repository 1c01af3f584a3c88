"""A compiled program is a list of steps that run in order on one stream, over the caller's tensors and one workspace.

A program names tensors and nodes by their canonical positions, so it serves every graph with its fingerprint.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from graphjson._backends.cudnn.frontend.engines import Built
from graphjson._ir import Graph
from graphjson._verify.known_bugs import Match


class Place(NamedTuple):
    """A buffer slot, which lies `offset` bytes into the buffer at `position` in its `area`."""

    area: Literal["caller", "workspace", "ragged", "constant"]
    position: int
    offset: int = 0


#: Begins the `why` of a step that the user asked for with `--no-split` or `--engine`.
AS_WRITTEN = "as written"


@dataclass(frozen=True)
class CudnnStep:
    nodes: tuple[int, ...]
    why: str
    plan: Built
    #: By the uids that the plan knows them by.
    operands: dict[int, Place]
    #: The subgraph that was built. The plan files of the first releases do not hold it.
    graph: Graph | None = None
    #: The known bugs that the plan meets.
    bugs: tuple[Match, ...] = ()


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
    #: Phrases on how it differs from cuDNN on the graph as it is written, besides `why_split`.
    changes: tuple[str, ...] = ()

    def known_bugs(self) -> list[str]:
        return list(dict.fromkeys(bug.with_fix() for s in self.steps if isinstance(s, CudnnStep) for bug in s.bugs))

    @cached_property
    def drops_operands(self) -> bool:
        """Whether a plan never sees one of its step's operands, as one built from nested offsets does not."""
        return any(isinstance(s, CudnnStep) and s.operands.keys() - s.plan.variant_pack for s in self.steps)

    @property
    def workspace_size(self) -> int:
        scratch = [step.plan.workspace_size for step in self.steps if isinstance(step, CudnnStep)]
        return self.tensors_size + max(scratch, default=0)
