"""Defines an entry of the table of cuDNN's known bugs and limits, and the stack that an entry is held against."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from graphjson._diagnostics import Rule, listing
from graphjson._diagnostics.rules import attention, backends
from graphjson._ir import Op
from graphjson._ir.graph import NEWEST_FRONTEND

Version = tuple[int, ...]

#: The newest cuDNN that graphjson has been tried with.
NEWEST_CUDNN = (9, 29, 0)

_VERSION = re.compile(r"([1-9]\d?)\.(\d{1,3})(?:\.(\d{1,3})(?:\.\d{1,4})?)?", re.ASCII)


@lru_cache(maxsize=64)
def parse_version(text: str) -> Version | None:
    """Reads `9.15`, `9.15.1` or a wheel's `9.15.1.9` as three numbers. Returns None for anything else."""
    match = _VERSION.fullmatch(text)
    return tuple(map(int, match.groups("0"))) if match else None


def parse_number(number: int) -> Version:
    """Reads a version as cuDNN and PyTorch give it: 91002 is 9.10.2, and 8902 is 8.9.2."""
    major, rest = divmod(number, 10000 if number >= 10000 else 1000)
    return major, *divmod(rest, 100)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def version_text(number: int) -> str:
    return dotted(parse_number(number))


def spelled_out(name: str) -> str:
    """Turns a version that a user gives as PyTorch's number into `9.10.2`. Any other name is returned as it is."""
    return version_text(int(name)) if re.fullmatch(r"8\d{3}|9\d{4}", name, re.ASCII) else name


class Stack(NamedTuple):
    """A cuDNN version, a compute capability without its dot, and a frontend version. None is not known."""

    cudnn: Version | None = None
    sm: int | None = None
    frontend: int = NEWEST_FRONTEND
    #: Whether the frontend chooses attention's implementation again, as it does for another cuDNN than the writer's.
    any_implementation: bool = False


class Gpus(NamedTuple):
    name: str
    sms: Sequence[int]


EVERY_GPU = Gpus("all", range(1000))
BELOW_SM80, BELOW_SM90, BELOW_SM100 = (Gpus(f"GPUs before SM{sm}", range(sm)) for sm in (80, 90, 100))
SM8X, SM90, SM10X = Gpus("SM8x", range(80, 90)), Gpus("SM90", [90]), Gpus("SM10x", range(100, 110))
SM12X = Gpus("SM12x", range(120, 130))
SM8X_AND_SM12X = Gpus("SM8x and SM12x", [*range(80, 90), *range(120, 130)])
BLACKWELL = Gpus("SM100 and later", range(100, 1000))

FRONTEND = "https://github.com/NVIDIA/cudnn-frontend"
PYTORCH = "https://github.com/pytorch/pytorch"
TRANSFORMER_ENGINE = "https://github.com/NVIDIA/TransformerEngine"
PYTORCH_ATTENTION = f"{PYTORCH}/blob/001f694aef6f/aten/src/ATen/native/transformers/cuda/sdp_utils.cpp"
TRANSFORMER_ENGINE_ATTENTION = (
    f"{TRANSFORMER_ENGINE}/blob/015d346d81da/transformer_engine/common/fused_attn/fused_attn.cpp"
)
FLASHINFER = "https://github.com/flashinfer-ai/flashinfer"
JAX = "https://github.com/jax-ml/jax/blob/cec06d116c/jax/_src/cudnn/fused_attention_stablehlo.py"
RELEASE_NOTES = "https://docs.nvidia.com/deeplearning/cudnn/backend/latest/release-notes.html"
#: The source of what was seen on a GPU for this project; `fixtures/README.md` describes the recordings.
RECORDED = "recorded"


def header(name: str) -> str:
    """Cites a node's header, as it is in the wheel of cudnn-frontend 1.35.1."""
    return f"cudnn_frontend/node/{name}.h"


def in_wheel(package: str, version: str, path: str) -> str:
    """Cites a file of another project as it is in a wheel."""
    return f"https://pypi.org/project/{package}/{version}/#{path}"


class KnownBug(NamedTuple):
    """Something that cuDNN gets wrong or, with no `effect`, a limit: something that it refuses.

    Attributes:
        kinds: The node kinds that it concerns.
        condition: Describes the nodes. For a bug it follows "when", and for a limit it is a noun phrase.
        applies: Tests a node, given as `Facts`. It is None where the values of the inputs decide.
        source: Where this is stated.
        effect: What happens, following "cuDNN".
        where: The port or the attribute to point at, unless `applies` returns one.
        since: The first version that has it.
        fixed: The first version that no longer has it, if one is known.
        backported: A patch release of an older version that has the fix too.
        last: Where no fix is named, the last minor version that the source speaks for.
        frontend_fixed: The first cudnn-frontend that cures or avoids it, whatever the cuDNN.
        engines: The numbers of the engines that have it, where the others are right.
        knobs: The settings with which those engines have it, by the names in `cudnn.knob_type`.
        seen_with: The versions on which it was seen, where the source gives no range.
        way_round: What to do, other than upgrading. For a limit of some GPUs, the GPUs that it needs.
        is_confirmed: Whether NVIDIA states it or a recording shows it, rather than only users or a framework.
        is_avoided: Whether graphjson's compiler keeps such nodes from those engines, or else from cuDNN.
        crashes: Whether building the plan ends the process, so that not even `--no-split` may try it.
        is_guarded: Whether recent frontends refuse such nodes for the bug's sake. Older ones run them.
        is_quiet: Whether a graph alone says too little to warn of it. Such a limit is reported once the GPU is
            known, and such a bug once the plan is.
        is_of_implementation: Whether only one of attention's implementations has it.
        detail: Gives the node's own figures, for the message.
        rule: The rule to report it under, where that is not the usual one.
    """

    kinds: type[Op] | tuple[type[Op], ...]
    condition: str
    applies: Callable[[Any], object] | None
    source: str
    effect: str = ""
    where: str = "tag"
    since: Version = ()
    fixed: Version | None = None
    backported: Version | None = None
    last: Version | None = None
    frontend_fixed: int | None = None
    gpus: Gpus = EVERY_GPU
    engines: tuple[int, ...] = ()
    knobs: tuple[tuple[str, int], ...] = ()
    seen_with: tuple[str, ...] = ()
    way_round: str = ""
    is_confirmed: bool = True
    is_avoided: bool = False
    crashes: bool = False
    is_guarded: bool = False
    is_quiet: bool = False
    is_of_implementation: bool = False
    detail: Callable[[Any], str] | None = None
    rule: Rule | None = None

    @property
    def is_everywhere(self) -> bool:
        """Whether it is a limit that no GPU and no version lifts."""
        return not (self.effect or self.fixed) and self.gpus is EVERY_GPU

    @property
    def reported_as(self) -> Rule:
        if self.rule or self.effect:
            return self.rule or backends.KNOWN_BUG
        if self.is_everywhere:
            return attention.BEYOND_CUDNN
        return attention.NEEDS_NEWER_CUDNN if self.fixed else attention.NEEDS_OTHER_GPU

    def affects(self, stack: Stack, assumed: Version) -> bool:
        cudnn, sm, frontend = stack.cudnn or assumed, stack.sm, stack.frontend
        return (
            self.since <= cudnn < (self.fixed or (100,))
            and not (self.backported and cudnn[:2] == self.backported[:2] and cudnn >= self.backported)
            and cudnn[:2] <= (self.last or cudnn)
            and (self.frontend_fixed is None or frontend < self.frontend_fixed)
            and (sm is None or sm in self.gpus.sms)
            and not (self.is_of_implementation and stack.any_implementation)
        )

    def affects_engine(self, number: int, knobs: Mapping[str, int]) -> bool:
        return not self.engines or (number in self.engines and set(self.knobs) <= knobs.items())

    def with_engines(self) -> str:
        """Words the affected engines, as in `with engine 3 or 10 and TILE_N=1`."""
        settings = "".join(f" and {knob}={value}" for knob, value in self.knobs)
        return f"with engine {listing(self.engines, 'or')}{settings}" if self.engines else ""

    def versions(self) -> str:
        """Words the affected versions, as in `from 9.11, before 9.13`."""
        phrases = {
            f"from {dotted(self.since)}": self.since,
            f"before {dotted(self.fixed or ())}": self.fixed,
            f"but not {dotted(self.backported or ())}": self.backported,
            f"up to {dotted(self.last or ())}": self.last,
            f"with cudnn-frontend before {self.frontend_release()}": self.frontend_fixed,
            f"seen with {listing(self.seen_with or [''])}": self.seen_with,
        }
        return ", ".join(phrase for phrase, applies in phrases.items() if applies)

    def frontend_release(self) -> str:
        return dotted(divmod((self.frontend_fixed or 0) // 100, 100))

    def advice(self) -> str:
        upgrades = [f"cuDNN {dotted(self.fixed)}"] if self.fixed else []
        upgrades += [f"cudnn-frontend {self.frontend_release()}"] if self.frontend_fixed else []
        remedies = [f"use {' or '.join(upgrades)} or later."] if upgrades else []
        remedies += [self.way_round[0].lower() + self.way_round[1:]] if self.way_round else []
        if self.engines and not self.is_quiet:
            remedies.append("use another engine, if cuDNN offers one.")
        advice = " Or ".join(remedies)
        return advice[:1].upper() + advice[1:]
