"""Gathers what `repro` knows of a failure, and makes the files of its folder from that."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Arrays
from graphjson._arrays.tensor_files import encode_tensors
from graphjson._backends.cudnn.frontend.engine_names import EngineName, is_python_engine
from graphjson._backends.cudnn.frontend.libraries import missing_installation
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._cli import remark
from graphjson._cli.bug_reports import SavedCall
from graphjson._debug.ask import Answer, ask, new_worker
from graphjson._debug.reduce import probes
from graphjson._debug.reduce.blanking import Blanker, Filling
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.criteria import InWorker, Probe, encoded
from graphjson._debug.reduce.sources import Sources
from graphjson._debug.repro.data import Data, script_data
from graphjson._debug.repro.report import failing_cudnn, is_about_cudnn, readme
from graphjson._debug.repro.script import build_lines, script
from graphjson._debug.repro.torch_script import NoSuchCall, pytorch_run, torch_script
from graphjson._debug.trial import Judging, judge_outputs
from graphjson._diagnostics.rules import backends
from graphjson._inputs.index_checks import review_inputs
from graphjson._inputs.non_finite import nonfinite_places
from graphjson._ir import Graph
from graphjson._reference import refusals
from graphjson._serde.provenance import provenance, recorded_engine, recorded_gpu
from graphjson._serde.writer import serialize
from graphjson._show.listing import as_text
from graphjson._verify import Checked
from graphjson._verify.known_bugs import Version, parse_version, stack_of

FILE_NAMES = "repro.py", "data.safetensors", "README.md"
PROFILE, TORCH_SCRIPT = "device.json", "repro_torch.py"


class Reproducer:
    """Asks cuDNN about `target`, if there is one. With `scratch`, a folder for trials, it uses this machine's GPU."""

    def __init__(self, checked: Checked, target: str | None, engine: str | None, scratch: Path | None) -> None:
        graph = self._graph = checked.require()
        self._checked, self._body = checked, build_lines(graph)
        if missing := missing_installation():
            remark(f"the script's graph was not compared with the document, since {missing}")
        self._target = None if target is None else load_target(target)
        self._cudnn = failing_cudnn(graph, was_asked_here=bool(target or scratch))
        engine = self._engine = engine or _recorded_engine(graph, self._cudnn)
        # graphjson cannot run a Python engine, and what cuDNN's own do would say nothing about it.
        is_ours = not (engine and is_python_engine(engine))
        answer = _answer(graph, target, engine) if target and is_ours else None
        self._observed = [answer.message] if answer and answer.message else []
        self._is_refused = answer is not None and (answer.status == "refused" or answer.crash)
        probe = Probe(probes.mismatch, (engine,), launches=True)
        self._on_gpu = InWorker(scratch, None, probe) if scratch and is_ours else None
        self._inputs: Arrays = {}
        self._data, self._sources = Data({}, [], {}), Sources()

    def add_data(self, read: Callable[[], SavedCall], *, is_needed: bool) -> None:
        """Adds the inputs and what they should give. A refusal does without them, unless they are needed."""
        graph = self._graph
        try:
            call = read()
            inputs, sources = _blanked(Case(graph, call.inputs), call.sources, self._on_gpu)
            data = script_data(graph, inputs)
            self._observed += _observed(graph, call, inputs, self._on_gpu)
        except RunError:
            if is_needed or not self._is_refused:
                raise
            remark("no data could be made for the graph, and its refusal needs none")
            return
        self._inputs, self._data, self._sources = inputs, data, sources
        if "NaN or infinity" in nonfinite_places(graph, inputs, data.expected):
            remark(
                "the reference's outputs are not finite either, so the script expects that; the inputs may be at fault"
            )

    def files(self) -> dict[str, bytes]:
        graph, target, outputs, run = self._graph, self._target, self._data.outputs, pytorch_run(self._graph)
        bugs = self._checked.analysis.known_bugs(self._cudnn, target.stack.sm if target else recorded_gpu(graph))
        findings = bugs if is_about_cudnn(run) else []
        findings += review_inputs(graph, self._inputs, {}) if self._inputs else []
        more = {PROFILE: target.provenance.encode()} if target else {}
        try:
            more |= {TORCH_SCRIPT: torch_script(graph, self._inputs, outputs, run).encode()} if run else {}
        except NoSuchCall as reason:
            remark(f"there is no {TORCH_SCRIPT}, since {reason}")
        text = readme(
            graph,
            shown=as_text(graph, is_valid=True),
            outputs=outputs,
            observed=self._observed,
            causes=[finding for finding in findings if finding.rule.severity != "note"],
            about_data=self._about_data(),
            engine=self._engine,
            gpu=target.name if target else None,
            cudnn=self._cudnn,
            run=run,
            has_torch_script=TORCH_SCRIPT in more,
        )
        program = script(graph, self._body, outputs, self._engine)
        contents = program.encode(), encode_tensors(self._data.arrays), text.encode()
        return dict(zip(FILE_NAMES, contents, strict=True)) | more

    def summary(self) -> list[str]:
        """Returns what the user should know before passing the folder on."""
        skipped = [f"{each.key} is not compared: {each.skipped}" for each in self._data.outputs if each.skipped]
        return [*self._observed, *skipped, *(self._about_data() if self._sources.given else ())]

    def _about_data(self) -> list[str]:
        graph, sources = self._graph, self._sources
        return [*sources.describe(graph), *sources.describe_unread(graph)] if self._inputs else []


def _recorded_engine(graph: Graph, cudnn: Version | None) -> str | None:
    """Returns the plan that the program used, unless the report is for a cuDNN that numbers its engines otherwise."""
    if not (engine := recorded_engine(graph)) or is_python_engine(engine):
        return engine
    recorded = parse_version(str(provenance(graph).get("cudnn_version"))) or stack_of(graph).cudnn
    if recorded == cudnn:
        with contextlib.suppress(ValueError):
            return str(EngineName.parse(engine))
    remark(f"the program used the engine {engine}, which is not pinned, since the report is for another cuDNN")
    return None


def _answer(graph: Graph, target: str, engine: str | None) -> Answer:
    with new_worker() as worker:
        answer = ask(worker, json.dumps(serialize(graph)), target, engine)
    if answer.lacks_engine:
        raise RunError([backends.CUDNN_REFUSES.at(None, (), answer.message, answer.help)])
    return answer


def _blanked(case: Case, sources: Sources, on_gpu: InWorker | None) -> tuple[Arrays, Sources]:
    """Takes out what the call does not read. Where the failure shows on this machine's GPU, what it needs stays."""
    settled = {uid for uid, filling in sources.unread.items() if filling is not Filling.ZEROS}  # by `reduce`
    blanker = Blanker(case, [tensor for tensor in sources.private(case.graph) if tensor.uid not in settled])
    if blanker.suspects and on_gpu and on_gpu.start(encoded(case)).is_failure:
        blanker.tested(lambda candidate: on_gpu.test(encoded(candidate)))
    elif blanker.suspects:
        blanker.untested()
        remark(
            "what the call does not read was blanked; if the script then passes, run `reduce` on the failing GPU first"
        )
    return blanker.best.inputs, sources.after(blanker)


def _observed(graph: Graph, call: SavedCall, inputs: Arrays, on_gpu: InWorker | None) -> list[str]:
    """Says how the original run's outputs differ from the reference's, and how this GPU's do for the new inputs."""
    lines = []
    if call.outputs and not refusals(graph):
        original = judge_outputs(graph, call.inputs, call.outputs, Judging(untrusted=call.inputs))
        lines += ["The outputs of the original run:", *str(original).split("\n")]
    symptom = on_gpu.start(encoded(Case(graph, inputs))) if on_gpu else probes.Symptom()
    if symptom.lack:
        raise RunError([backends.CUDNN_REFUSES.at(None, (), *symptom.lack)])
    return [*lines, *symptom.report]
