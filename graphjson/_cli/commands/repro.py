"""graphjson repro"""

import argparse
import contextlib
from pathlib import Path

from graphjson._backends.cudnn.frontend.libraries import missing_gpu, missing_installation
from graphjson._backends.cudnn.frontend.targets import ProfileError, load_target
from graphjson._checking import result_of
from graphjson._cli import CLEAN, UsageError, remark
from graphjson._cli.bug_reports import Call, add_files, read_dump, require_folder, require_nodes
from graphjson._cli.execution import add_document, add_engine, runnable
from graphjson._diagnostics import printable
from graphjson._interpreter import refusals
from graphjson._ir import Graph
from graphjson._reduce import probes
from graphjson._reduce.blanking import Blanker, Filling
from graphjson._reduce.case import Case
from graphjson._reduce.criteria import InWorker, Probe, encoded
from graphjson._reduce.sources import Sources
from graphjson._repro.data import Data, lay_out
from graphjson._repro.report import failing_cudnn, readme
from graphjson._repro.script import build_lines, script
from graphjson._repro.verdict import outcome_on_gpu, refusal_of
from graphjson._runtime.errors import RunError
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.tensor_files import encode_tensors
from graphjson._show.listing import as_text
from graphjson._values.comparison import check_outputs
from graphjson._values.index_checks import review_inputs
from graphjson._values.non_finite import nonfinite_places
from graphjson._values.saved_inputs import distrust

_FILE_NAMES = "repro.py", "data.safetensors", "README.md", "device.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_files(parser, "repro.py, its data and a README")
    add_engine(parser)
    parser.add_argument("--target", metavar="GPU", help="add this GPU's profile, so that a refusal shows with no GPU")


def main(arguments: argparse.Namespace) -> int:
    folder = require_folder(arguments, _FILE_NAMES if arguments.target else _FILE_NAMES[:-1], _FILE_NAMES[-1:])
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, checked):
        require_nodes(graph)
        body = build_lines(graph)
        if missing := missing_installation():
            remark(f"the script's graph was not compared with the document, since {missing}")
        try:
            target = None if arguments.target is None else load_target(arguments.target)
        except ProfileError as error:
            raise UsageError(str(error)) from None
        refusal = None if target is None else refusal_of(graph, arguments.target, arguments.engine)
        observed = [refusal] if refusal else []
        try:
            call = read_dump(graph, arguments)
            inputs, sources = _blanked(Case(graph, call.inputs), call.sources, arguments, folder.nearest)
            data = lay_out(graph, inputs)
            observed += _observed(graph, call, inputs, arguments)
        except RunError:
            if not refusal or arguments.inputs is not None:
                raise
            remark("no data could be made for the graph, and its refusal needs none")
            data, inputs, sources = Data({}, [], {}), {}, Sources()
    if "NaN or infinity" in nonfinite_places(graph, inputs, data.expected):
        remark("the reference's outputs are not finite either, so the script expects that; the inputs may be at fault")
    about_data = [*sources.describe(graph), *sources.describe_unread(graph)] if inputs else []
    cudnn = failing_cudnn(graph, was_asked_here=target is not None or not missing_gpu())
    findings = checked.analysis.known_bugs(cudnn, target.stack.sm if target else None)
    findings += review_inputs(graph, inputs, {}) if inputs else []
    text = readme(
        graph,
        shown=as_text(graph, is_valid=True),
        outputs=data.outputs,
        observed=observed,
        causes=[finding for finding in findings if finding.rule.severity != "note"],
        about_data=about_data,
        engine=arguments.engine,
        gpu=target.name if target else None,
        cudnn=cudnn,
    )
    contents = [
        script(graph, body, data.outputs, arguments.engine).encode(),
        encode_tensors(data.arrays),
        text.encode(),
    ]
    files = dict(zip(_FILE_NAMES, contents + ([target.provenance.encode()] if target else []), strict=False))
    folder.write(files)
    skipped = [f"{each.key} is not compared: {each.skipped}" for each in data.outputs if each.skipped]
    for line in (*observed, *skipped, *(about_data if sources.given else ())):
        remark(line)
    print(printable(f"wrote {', '.join(files)} in {folder.path}"))
    return CLEAN


def _blanked(case: Case, sources: Sources, arguments: argparse.Namespace, scratch: Path) -> tuple[Arrays, Sources]:
    """Takes out what the call does not read. Where the failure shows on this machine's GPU, what it needs stays."""
    settled = {uid for uid, filling in sources.unread.items() if filling is not Filling.ZEROS}  # by `reduce`
    blanker = Blanker(case, [tensor for tensor in sources.private(case.graph) if tensor.uid not in settled])
    is_tested = False
    if blanker.suspects and arguments.target is None and not missing_gpu():
        probe = Probe(probes.mismatch, (arguments.engine,), launches=True)
        with contextlib.closing(InWorker(scratch, None, probe, judges_values=True)) as criterion:
            if is_tested := criterion.start(encoded(case)).is_failure:
                blanker.tested(lambda candidate: criterion.test(encoded(candidate)))
    if blanker.suspects and not is_tested:
        blanker.untested()
        remark(
            "what the call does not read was blanked; if the script then passes, run `reduce` on the failing GPU first"
        )
    return blanker.best.inputs, sources.after(blanker)


def _observed(graph: Graph, call: Call, inputs: Arrays, arguments: argparse.Namespace) -> list[str]:
    """Says how the original run's outputs differ from the reference's, and how this GPU's do for the new inputs."""
    lines = []
    if call.outputs and not refusals(graph):
        verdicts = distrust(graph, call.inputs, check_outputs(graph, call.inputs, call.outputs))
        lines += ["The outputs of the original run:", *str(result_of(verdicts, [])).split("\n")]
    if arguments.target is None and not missing_gpu():
        lines += outcome_on_gpu(graph, inputs, arguments.engine)
    return lines
