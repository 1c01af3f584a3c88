"""graphjson repro"""

import argparse

from graphjson._backends.cudnn.frontend.libraries import missing_gpu, missing_installation
from graphjson._backends.cudnn.frontend.targets import ProfileError, load_target
from graphjson._checking import result_of
from graphjson._cli import CLEAN, UsageError, remark
from graphjson._cli.bug_reports import add_files, read_dump, require_folder
from graphjson._cli.execution import add_document, add_engine, runnable
from graphjson._diagnostics import printable
from graphjson._interpreter import refusals
from graphjson._ir import Graph
from graphjson._repro.data import Data, lay_out
from graphjson._repro.report import readme
from graphjson._repro.script import build_lines, script
from graphjson._repro.verdict import outcome_on_gpu, refusal_of
from graphjson._runtime.errors import RunError
from graphjson._runtime.tensor_files import encode_tensors
from graphjson._show.listing import as_text
from graphjson._values.comparison import check_outputs
from graphjson._values.non_finite import nonfinite_places

_FILE_NAMES = "repro.py", "data.safetensors", "README.md", "device.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_files(parser, "repro.py, its data and a README")
    add_engine(parser)
    parser.add_argument("--target", metavar="GPU", help="add this GPU's profile, so that a refusal shows with no GPU")


def main(arguments: argparse.Namespace) -> int:
    folder = require_folder(arguments, _FILE_NAMES if arguments.target else _FILE_NAMES[:-1], _FILE_NAMES[-1:])
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, _):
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
            data = _data(graph, arguments, observed)
        except RunError:
            if not refusal or arguments.inputs is not None:
                raise
            remark("no data could be made for the graph, and its refusal needs none")
            data = Data({}, [], {})
    gpu = target.name if target else None
    text = readme(
        graph,
        shown=as_text(graph, is_valid=True),
        outputs=data.outputs,
        observed=observed,
        engine=arguments.engine,
        gpu=gpu,
    )
    contents = [
        script(graph, body, data.outputs, arguments.engine).encode(),
        encode_tensors(data.arrays),
        text.encode(),
    ]
    files = dict(zip(_FILE_NAMES, contents + ([target.provenance.encode()] if target else []), strict=False))
    folder.write(files)
    for line in (*observed, *(f"{each.key} is not compared: {each.skipped}" for each in data.outputs if each.skipped)):
        remark(line)
    print(printable(f"wrote {', '.join(files)} in {folder.path}"))
    return CLEAN


def _data(graph: Graph, arguments: argparse.Namespace, observed: list[str]) -> Data:
    """Returns the script's data, and adds how the user's outputs and this GPU's differ from the reference's."""
    inputs, outputs = read_dump(graph, arguments)
    data = lay_out(graph, inputs)
    if outputs and not refusals(graph):
        observed += [
            "The outputs of the original run:",
            *str(result_of(check_outputs(graph, inputs, outputs), [])).split("\n"),
        ]
    if arguments.target is None and not missing_gpu():
        observed += outcome_on_gpu(graph, inputs, arguments.engine)
    if "NaN or infinity" in nonfinite_places(graph, inputs, data.expected):
        remark("the reference's outputs are not finite either, so the script expects that; the inputs may be at fault")
    return data
