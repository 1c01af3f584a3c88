"""Encodes a program as bytes, for plan files and the cache: JSON, in gzip for the sake of its checksum."""

import gzip
import json
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

from graphjson._api import loads
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.engine_choice import bugs_with
from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.program import (
    AS_WRITTEN,
    CudnnStep,
    KernelStep,
    Place,
    Program,
    RaggedScratch,
    Step,
)
from graphjson._backends.cudnn.frontend.engines import Built, restore
from graphjson._backends.cudnn.frontend.libraries import load_cudnn, versions
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import counted
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph
from graphjson._serde.file_kinds import PLAN_FILE, file_kind
from graphjson._serde.writer import serialize
from graphjson._verify.known_bugs import Match
from graphjson._verify.known_bugs.record import RECORDED
from graphjson._version import __version__

FORMAT = "graphjson-plan"
#: Files outlive the release that wrote them, so a new version needs a reader for the old ones.
FORMAT_VERSION = 1


def stamp(identity: Identity, target: Target) -> dict[str, str]:
    """Returns all that must be as it was when a program was compiled."""
    return {"fingerprint": identity.fingerprint, "device": str(target), **versions(), "CUDA": str(load_cudnn().cuda)}


def encode(program: Program, identity: Identity, target: Target) -> bytes:
    """Returns the file's bytes. Steps that are alike share their code."""
    positions: dict[bytes, int] = {}

    def entry(step: Step) -> dict[str, Any]:
        code = _serialized(step.plan) if isinstance(step, CudnnStep) else step.cubin
        shared = {"nodes": step.nodes, "why": step.why, "code": positions.setdefault(code, len(positions))}
        if isinstance(step, CudnnStep):
            # A later release holds the subgraph against the bugs that it knows.
            graph = step.graph and serialize(step.graph)
            return shared | {"engine": step.plan.engine, "operands": list(step.operands.items()), "graph": graph}
        return shared | {"entry": step.entry, "grid": step.grid, "block": step.block, "operands": step.operands}

    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "graphjson": __version__,
        **stamp(identity, target),
        "steps": [entry(step) for step in program.steps],
        "why_split": program.why_split,
        "tensors_size": program.tensors_size,
        "constants": [constant.hex() for constant in program.constants],
        "ragged": program.ragged,
        "is_tuned": program.is_tuned,
        "changes": program.changes,
        "code": [b64encode(code).decode() for code in positions],
    }
    return gzip.compress(json.dumps(content).encode(), compresslevel=1, mtime=0)


def _serialized(plan: Built) -> bytes:
    try:
        return plan.serialize()
    except Refusal as refusal:
        message = f"cuDNN cannot save the plan of engine {plan.engine}: {refusal}"
        raise RunError([backends.NOT_ON_GPU.at(None, (), message, "Run the graph without a plan file.")]) from None


@dataclass(frozen=True)
class PlanFile:
    """Whatever is wrong with one is raised as a RunError that begins with its `name`."""

    name: str
    content: dict[str, Any]

    @classmethod
    def parse(cls, name: str, data: bytes, identity: Identity) -> "PlanFile":
        """Checks all that can be checked with no GPU and no cuDNN."""
        file = cls.read(name, data)
        if file.content.get("fingerprint") != identity.fingerprint:
            raise _mismatch(f"{name} was compiled from another graph: the fingerprints differ")
        return file

    @classmethod
    def read(cls, name: str, data: bytes) -> "PlanFile":
        """Reads the file, whichever graph it was compiled from."""
        try:
            content = json.loads(gzip.decompress(data))
        except (OSError, EOFError, zlib.error, ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            if (kind := file_kind(data)) and kind is not PLAN_FILE:
                raise _mismatch(f"{name} is not a plan file from `graphjson compile`: it is {kind.name}", kind.help)
            raise _mismatch(f"{name} is not a plan file from `graphjson compile`, or is damaged")
        file = cls(name, {"CUDA": "13"} | content)  # files of 0.2.0 do not name it
        file._require({"format_version": FORMAT_VERSION})
        return file

    def describe(self) -> list[str]:
        """Lists the target, the versions and the steps. The file holds no graph, so nodes have no names here."""
        content = self.content
        try:
            lines = [
                f"plan file of format {content['format_version']}, for {content['device']}",
                ", ".join(f"{name} {content[name]}" for name in ("graphjson", "cuDNN", "cudnn-frontend")),
                f"graph fingerprint {content['fingerprint']}",
                counted(len(content["steps"]), "step") + (", tuned" if content["is_tuned"] else ""),
            ]
            if content["why_split"]:
                lines[-1] += f"; not one plan as written, because {content['why_split']}"
            for number, step in enumerate(content["steps"], 1):
                runs_on = f"cuDNN engine {step['engine']}" if "engine" in step else "generated kernel"
                lines.append(f"  {number}. {runs_on}: {counted(len(step['nodes']), 'node')} ({step['why']})")
            lines += [f"  graphjson {change}" for change in content.get("changes", ())]
        except (LookupError, TypeError):
            raise _mismatch(f"{self.name} is damaged") from None
        return lines

    def load(self, identity: Identity, target: Target) -> Program:
        self._require(stamp(identity, target))
        try:
            return self._program(identity, target)
        except Refusal as refusal:
            raise _mismatch(f"{self.name} holds a plan that cuDNN does not load: {refusal}") from None
        except (LookupError, TypeError, ValueError):
            raise _mismatch(f"{self.name} is damaged") from None

    def _require(self, wanted: dict[str, Any]) -> None:
        for key, value in wanted.items():
            if self.content.get(key) != value:
                raise _mismatch(f"{self.name} was compiled for {key} {self.content.get(key)}, but here it is {value}")

    def _program(self, identity: Identity, target: Target) -> Program:
        content = self.content
        code = [b64decode(text) for text in content["code"]]
        plans: dict[int, Built] = {}
        steps: list[Step] = []
        for entry in content["steps"]:
            nodes, why, position = tuple(entry["nodes"]), entry["why"], entry["code"]
            if "engine" in entry:
                if position not in plans:
                    plans[position] = restore(code[position], entry["engine"], target)
                by_uid = {uid: Place(*place) for uid, place in entry["operands"]}
                steps.append(CudnnStep(nodes, why, plans[position], by_uid, *_held_to_table(entry, identity, target)))
            else:
                launch = entry["entry"], tuple(entry["grid"]), tuple(entry["block"])
                places = tuple(Place(*place) for place in entry["operands"])
                steps.append(KernelStep(nodes, why, code[position], *launch, places))
        return Program(
            tuple(steps),
            content["why_split"],
            content["tensors_size"],
            tuple(map(bytes.fromhex, content["constants"])),
            tuple(RaggedScratch(*scratch) for scratch in content["ragged"]),
            content["is_tuned"],
            tuple(content.get("changes", ())),
        )


def _held_to_table(step: dict[str, Any], identity: Identity, target: Target) -> tuple[Graph | None, tuple[Match, ...]]:
    """Returns a step's subgraph, and the bugs that its plan is known today to meet."""
    graph = loads(json.dumps(step["graph"])) if step.get("graph") else None
    nodes = graph.nodes if graph else [identity.nodes[position] for position in step["nodes"]]
    # With no subgraph, the document's nodes stand in. They may show a recorded bug, which every release has cured.
    is_cured = graph is None and not step["why"].startswith(AS_WRITTEN)
    bugs = bugs_with(step["engine"], nodes, target.stack)
    return graph, tuple(bug for bug in bugs if not (is_cured and bug.entry.source == RECORDED))


def _mismatch(message: str, help: str | None = None) -> RunError:
    return RunError([backends.PLAN_MISMATCH.at(None, (), message, help)])
