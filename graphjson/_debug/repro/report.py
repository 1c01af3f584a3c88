"""Writes the README of a reproducer, which is ready to paste into a bug report."""

import re
import shlex
from collections.abc import Iterable, Mapping
from importlib import metadata

from graphjson._backends.cudnn.frontend.libraries import missing_installation, versions
from graphjson._debug.repro.data import Buffer
from graphjson._debug.support.releases import FIRST_FOR_CUDA_13
from graphjson._diagnostics import Finding, abridged, listing, printable
from graphjson._ir import Graph
from graphjson._ir.graph import NEWEST_FRONTEND, NO_BACKEND
from graphjson._serde.provenance import recorded_frontend
from graphjson._verify.known_bugs import Version, dotted, parse_version, stack_of
from graphjson._verify.known_bugs.record import version_text
from graphjson._version import __version__

_MOST_KINDS = 4


def readme(
    graph: Graph,
    *,
    shown: str,
    outputs: list[Buffer],
    observed: list[str],
    causes: list[Finding],
    about_data: list[str],
    engine: str | None,
    gpu: str | None,
    cudnn: Version | None,
    run: Mapping[str, str] | None = None,
    has_torch_script: bool = False,
) -> str:
    """Returns the text. `shown` is the graph's listing, and `gpu` the name in device.json, if there is that file.

    `run` is what `capture` recorded of a PyTorch program.
    """
    kinds = listing(abridged(list(dict.fromkeys(node.tag for node in graph.nodes)), _MOST_KINDS))
    sections = [
        f"# {'cuDNN' if is_about_cudnn(run) else 'PyTorch'} reproducer: {kinds}",
        "## To reproduce",
        *(_with_pytorch(run, has_torch_script) if run else ()),
        _fenced([*_installation(cudnn, _requirement(run) if run else "torch"), "python repro.py"], "sh"),
        "The script uses only cudnn-frontend's Python API, PyTorch and safetensors. It prints the versions, the GPU "
        "and the engine, and exits 1 if cuDNN builds no plan or an output is wrong."
        + (f" It pins the engine `{engine}`." if engine else ""),
    ]
    if gpu:
        sections += ["This builds the plan with no GPU and no PyTorch:", _fenced(["python repro.py device.json"], "sh")]
    sections += [
        "## Expected",
        "The outputs match those in `data.safetensors`. These were computed in float64, with "
        "each tensor rounded to its own type. The limits allow for a kernel's rounding, and leave out the elements "
        "that cuDNN need not write. Memory that belongs to no element of an input holds NaN.",
    ]
    if skipped := [f"{each.key} is not compared: {each.skipped}" for each in outputs if each.skipped]:
        sections.append(_fenced(skipped))
    if observed:
        sections += ["## Observed", _fenced(observed)]
    if causes:
        lines = [line for each in causes for line in (f"{each.rule.code}: {each.message}", f"  {each.help}")]
        sections += ["## Known bugs and warnings that fit", _fenced(lines)]
    if about_data:
        sections += ["## The inputs", _fenced(about_data)]
    sections += ["## The graph", _fenced(shown.splitlines()), "## Versions", _fenced(_versions(graph, gpu))]
    return "\n\n".join(sections) + "\n"


def is_about_cudnn(run: Mapping[str, str] | None) -> bool:
    """Returns False for a captured call that another of PyTorch's backends computed."""
    return run is None or run["backend"] == "cuDNN" or run["device"] == "meta"


def _requirement(run: Mapping[str, str]) -> str:
    return shlex.quote(f"torch=={run['version'].partition('+')[0]}")


def _with_pytorch(run: Mapping[str, str], has_script: bool) -> Iterable[str]:
    device = run.get("gpu", run["device"])
    yield _fenced([f"Captured from PyTorch {run['version']}. Device: {device}. Backend: {run['backend']}."])
    if not is_about_cudnn(run):
        yield "cuDNN did not compute the captured call."
    if has_script:
        yield "This makes the same call with PyTorch alone, and exits 1 if a result is wrong:"
        yield _fenced([f"pip install {_requirement(run)}", "python repro_torch.py"], "sh")
    yield "This gives the call's graph straight to cuDNN:"


def failing_cudnn(graph: Graph, *, was_asked_here: bool) -> Version | None:
    """Returns the cuDNN on which the failure was seen: the installed one if it was asked, or else the document's."""
    here, recorded = None if missing_installation() else parse_version(versions()["cuDNN"]), stack_of(graph).cudnn
    return (here or recorded) if was_asked_here else (recorded or here)


def _installation(cudnn: Version | None, torch: str) -> list[str]:
    frontend = version_text(NEWEST_FRONTEND) if missing_installation() else versions()["cudnn-frontend"]
    lines = [f"pip install nvidia-cudnn-frontend=={frontend} {torch} safetensors"]
    if cudnn:
        is_cuda_12 = cudnn < FIRST_FOR_CUDA_13 or any(metadata.distributions(name="nvidia-cudnn-cu12"))
        wheel = f"nvidia-cudnn-cu{12 if is_cuda_12 else 13}=={dotted(cudnn)}.*"
        lines.append(f"pip install --no-deps '{wheel}'  # in place of the one that PyTorch brings")
    return lines


def _versions(graph: Graph, gpu: str | None) -> Iterable[str]:
    if (recorded := graph._envelope.cudnn_backend_version) != NO_BACKEND:
        frontend = f" and cudnn-frontend {version_text(number)}" if (number := recorded_frontend(graph)) else ""
        yield f"The graph was recorded with cuDNN {recorded}{frontend}."
    libraries = [] if missing_installation() else [f"{name} {version}" for name, version in versions().items()]
    yield f"This folder was written with {listing([f'graphjson {__version__}', *libraries])}."
    if gpu:
        yield f"device.json describes this GPU: {gpu}."


def _fenced(lines: Iterable[str], language: str = "text") -> str:
    """Returns a block of code, which no text in it can close."""
    text = "\n".join(map(printable, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
