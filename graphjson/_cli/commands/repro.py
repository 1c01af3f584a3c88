"""graphjson repro"""

import argparse
import contextlib
import json

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Arrays
from graphjson._arrays.tensor_files import encode_tensors
from graphjson._backends.cudnn.frontend.engine_names import EngineName, is_python_engine
from graphjson._backends.cudnn.frontend.libraries import missing_gpu, missing_installation
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._cli import CLEAN, remark
from graphjson._cli.bug_reports import SavedCall, add_files, read_dump, require_folder, require_nodes
from graphjson._cli.execution import add_document, add_engine, runnable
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
from graphjson._debug.trial import Judging, judge
from graphjson._diagnostics import printable
from graphjson._diagnostics.rules import backends
from graphjson._inputs.index_checks import review_inputs
from graphjson._inputs.non_finite import nonfinite_places
from graphjson._ir import Graph
from graphjson._reference import refusals
from graphjson._serde.provenance import provenance, recorded_engine, recorded_gpu
from graphjson._serde.writer import serialize
from graphjson._show.listing import as_text
from graphjson._verify.known_bugs import Version, parse_version, stack_of

_FILE_NAMES = "repro.py", "data.safetensors", "README.md"
_PROFILE, _TORCH_SCRIPT = "device.json", "repro_torch.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_files(parser, "repro.py, its data and a README")
    add_engine(parser)
    parser.add_argument("--target", metavar="GPU", help="add this GPU's profile, so that a refusal shows with no GPU")


def main(arguments: argparse.Namespace) -> int:
    names = [*_FILE_NAMES, *[_PROFILE] * bool(arguments.target)]
    folder = require_folder(arguments, names, (_PROFILE, _TORCH_SCRIPT))
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, checked):
        require_nodes(graph)
        if run := pytorch_run(graph):
            folder = require_folder(arguments, [*names, _TORCH_SCRIPT], (_PROFILE,))
        body = build_lines(graph)
        if missing := missing_installation():
            remark(f"the script's graph was not compared with the document, since {missing}")
        target = None if arguments.target is None else load_target(arguments.target)
        cudnn = failing_cudnn(graph, was_asked_here=target is not None or not missing_gpu())
        engine = arguments.engine or _recorded_engine(graph, cudnn)
        # graphjson cannot run a Python engine, and what cuDNN's own do would say nothing about it.
        is_ours = not (engine and is_python_engine(engine))
        answer = _answer(graph, arguments.target, engine) if target and is_ours else None
        observed = [answer.message] if answer and answer.message else []
        refusal = answer is not None and (answer.status == "refused" or answer.crash)
        probe = Probe(probes.mismatch, (engine,), launches=True)
        on_gpu = InWorker(folder.nearest, None, probe) if is_ours and not (target or missing_gpu()) else None
        try:
            call = read_dump(graph, arguments)
            inputs, sources = _blanked(Case(graph, call.inputs), call.sources, on_gpu)
            data = script_data(graph, inputs)
            observed += _observed(graph, call, inputs, on_gpu)
        except RunError:
            if not refusal or arguments.inputs is not None:
                raise
            remark("no data could be made for the graph, and its refusal needs none")
            data, inputs, sources = Data({}, [], {}), {}, Sources()
    if "NaN or infinity" in nonfinite_places(graph, inputs, data.expected):
        remark("the reference's outputs are not finite either, so the script expects that; the inputs may be at fault")
    about_data = [*sources.describe(graph), *sources.describe_unread(graph)] if inputs else []
    findings = checked.analysis.known_bugs(cudnn, target.stack.sm if target else recorded_gpu(graph))
    findings = findings if is_about_cudnn(run) else []
    findings += review_inputs(graph, inputs, {}) if inputs else []
    more = {_PROFILE: target.provenance.encode()} if target else {}
    try:
        more |= {_TORCH_SCRIPT: torch_script(graph, inputs, data.outputs, run).encode()} if run else {}
    except NoSuchCall as reason:
        remark(f"there is no {_TORCH_SCRIPT}, since {reason}")
    text = readme(
        graph,
        shown=as_text(graph, is_valid=True),
        outputs=data.outputs,
        observed=observed,
        causes=[finding for finding in findings if finding.rule.severity != "note"],
        about_data=about_data,
        engine=engine,
        gpu=target.name if target else None,
        cudnn=cudnn,
        run=run,
        has_torch_script=_TORCH_SCRIPT in more,
    )
    contents = [
        script(graph, body, data.outputs, engine).encode(),
        encode_tensors(data.arrays),
        text.encode(),
    ]
    files = dict(zip(_FILE_NAMES, contents, strict=True)) | more
    folder.write(files)
    skipped = [f"{each.key} is not compared: {each.skipped}" for each in data.outputs if each.skipped]
    for line in (*observed, *skipped, *(about_data if sources.given else ())):
        remark(line)
    print(printable(f"wrote {', '.join(files)} in {folder.path}"))
    return CLEAN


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
    worker = new_worker()
    try:
        answer = ask(worker, json.dumps(serialize(graph)), target, engine)
    finally:
        worker.stop()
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
        original = judge(graph, call.inputs, call.outputs, Judging(untrusted=call.inputs))
        lines += ["The outputs of the original run:", *str(original).split("\n")]
    symptom = on_gpu.start(encoded(Case(graph, inputs))) if on_gpu else probes.Symptom()
    if symptom.lack:
        raise RunError([backends.CUDNN_REFUSES.at(None, (), *symptom.lack)])
    return [*lines, *symptom.report]
