"""Says what an error of cuDNN means, where its fault lies, what may have caused it, and which command would tell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from graphjson._debug.diagnosis.clues import Clues, known_errors
from graphjson._verify.known_bugs import toolchain
from graphjson._verify.known_bugs.record import dotted

_AMPERE = 80
#: No framework runs on Blackwell at all with a CUDA older than this.
_USUAL_NVRTC = (12, 8)
_LITTLE_MEMORY = 2**30
#: The first cuDNN with kernels for each of the newer architectures.
_FIRST_CUDNN = {89: (8, 6), 90: (8, 6), 100: (9, 7), 103: (9, 11), 107: (9, 25), 120: (9, 7)}
_GENERATED = re.compile(r"_sm\d+_(\w+?)_knob")


@dataclass
class Diagnosis:
    clues: Clues
    #: installation, graph or launch, or none for a harmless message.
    fault: str
    #: The causes that the text's GPU, versions or free memory point to, and then the usual ones.
    specific_causes: list[str]
    usual_causes: list[str]
    command: str

    def lines(self) -> Iterator[str]:
        """Yields all but the command."""
        clues = self.clues
        assert clues.line
        yield f"error: {clues.line.place}: {clues.line.text}"
        yield from (f"reason: {reason}" for reason in clues.reasons if reason not in clues.line.text)
        if setting := ", ".join(_setting(clues)):
            yield f"setting: {setting}"
        if clues.kernel:
            yield f"kernel: {clues.kernel}, {_described(clues.kernel)}"
        yield f"meaning: {clues.entry['meaning']}"
        if self.fault != "none":
            yield f"fault: most likely in the {self.fault}{', and not the graph' * (self.fault == 'installation')}"
            yield "causes, the likeliest first:"
            yield from (f"  {at}. {cause}" for at, cause in enumerate(self.specific_causes + self.usual_causes, 1))


def diagnose(clues: Clues) -> Diagnosis | None:
    """Returns None if the clues hold no error."""
    if not (entry := clues.entry):
        return None
    fault, command = entry["fault"], entry.get("next", "")
    specific = [found for check in entry.get("checks", ()) if (found := _CHECKS[check](clues))]
    if specific:
        fault = specific[0].fault
        command = specific[0].command or command
    if command == "sanitizer" and clues.kernel:
        command = "graphs"
    if command == "graphs" and clues.library == "PyTorch":
        command = "capture"
    words = {clues.library, *clues.operation.split(), "" if clues.kernel else "unnamed kernel"}
    usual = []
    for cause in entry.get("causes", ()):
        condition, _, text = (known_errors()["causes"][cause[1:]] if cause[0] == "@" else cause).rpartition("] ")
        if not condition or condition[1:] in words:
            usual.append(text)
    command = known_errors()["commands"].get(command, "")
    return Diagnosis(clues, fault, [found.text for found in specific], usual, command)


@dataclass
class _Cause:
    text: str
    fault: str = "installation"
    #: Takes the place of the error's own command.
    command: str = ""


def _nvrtc_unfit(clues: Clues) -> _Cause | None:
    if not (sm := clues.sm_version):
        return None
    if clues.nvrtc:
        why = toolchain.why_nvrtc_unfit(sm, clues.nvrtc)
        return _Cause(f"{why}.", command="versions") if why else None
    if (first := toolchain.first_nvrtc(sm)) <= _USUAL_NVRTC:
        return None
    text = f"SM{sm} needs NVRTC {dotted(first)} or later, which a build for an older CUDA lacks."
    return _Cause(text, command="versions")


def _cudnn_unfit(clues: Clues) -> _Cause | None:
    if not (sm := clues.sm_version):
        return None
    if not clues.cudnn:
        last = toolchain.last_cudnn(sm)
        return _Cause(f"cuDNN {dotted(last)} is the last release for SM{sm}, and this may be later.") if last else None
    why = toolchain.why_cudnn_unfit(sm, clues.cudnn)
    if clues.cudnn < (first := _FIRST_CUDNN.get(sm, ())):
        why = f"SM{sm} needs cuDNN {dotted(first)} or later"
    return _Cause(f"{why}, but this is {dotted(clues.cudnn)}.", command="versions") if why else None


def _attention_unfit(clues: Clues) -> _Cause | None:
    is_unfit = "attention" in clues.operation and (clues.sm_version or _AMPERE) < _AMPERE
    return _Cause(f"cuDNN's attention needs SM{_AMPERE} or later.", "graph") if is_unfit else None


def _memory_short(clues: Clues) -> _Cause | None:
    if clues.free_bytes is None or clues.free_bytes >= _LITTLE_MEMORY:
        return None
    return _Cause(f"Only {clues.free_bytes >> 20} MiB of the GPU's memory were free.", "launch", "gpu")


_CHECKS = {"nvrtc": _nvrtc_unfit, "cudnn": _cudnn_unfit, "attention": _attention_unfit, "memory": _memory_short}


def _setting(clues: Clues) -> Iterator[str]:
    yield from filter(None, (clues.library, clues.operation, f"SM{clues.sm_version}" * bool(clues.sm_version)))
    versions = {"cuDNN": clues.cudnn, "NVRTC": clues.nvrtc}
    yield from (f"{name} {dotted(version)}" for name, version in versions.items() if version)


def _described(kernel: str) -> str:
    """A generated kernel is named after the nodes of its graph."""
    if not (match := _GENERATED.search(kernel)):
        return "which is one of cuDNN's"
    if "flash" in match[1]:
        return f"which cuDNN generated for {'backward' if 'bprop' in match[1] else 'forward'} attention"
    return f"which cuDNN generated for the nodes {', '.join(match[1].lower().split('_'))}"
