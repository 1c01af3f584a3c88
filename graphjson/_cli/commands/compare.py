"""graphjson compare"""

import argparse
import json
import math
import sys
from importlib.util import find_spec
from pathlib import Path

from graphjson._arrays.tensor_files import read_tensors
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark
from graphjson._cli.execution import runnable
from graphjson._cli.options import add_document, add_judging
from graphjson._cli.paths import check_output
from graphjson._cli.report import write_text
from graphjson._compare import Comparison
from graphjson._compare.dumps import Dump, compare_dumps
from graphjson._compare.result import result_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument("got", metavar="GOT", help="a safetensors or .npz file of outputs; it may hold the inputs too")
    parser.add_argument("expected", metavar="EXPECTED", nargs="?", help="outputs to use in place of the reference's")
    parser.add_argument("--inputs", metavar="FILE", help="the inputs, all of which the reference needs")
    add_judging(parser)
    parser.add_argument("--format", choices=["text", "json"], default="text")
    parser.add_argument("--plot", metavar="FILE", help="draw the error by head and token, as PNG; needs matplotlib")


def main(arguments: argparse.Namespace) -> int:
    paths = arguments.got, arguments.expected, arguments.inputs
    check_output(arguments.plot, "PNG, SVG or PDF", (".png", ".svg", ".pdf"), (arguments.document, *paths))
    if arguments.plot is not None and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib; install it with `pip install 'graphjson[plot]'`")
    with runnable(arguments.document, has_values=True) as (graph, checked):
        dumps = {path: Dump(path, read_tensors(path)) for path in dict.fromkeys(paths) if path is not None}
        if arguments.expected is not None and Path(arguments.got).samefile(arguments.expected):
            dumps[arguments.expected] = Dump(arguments.expected, dumps[arguments.got].arrays)
        comparisons, findings, remarks = compare_dumps(
            graph,
            dumps[arguments.got],
            dumps.get(arguments.expected),
            dumps.get(arguments.inputs),
            sample=arguments.sample,
            only=arguments.only,
            trust_inputs=arguments.trust_inputs,
        )
    write_text(checked.place(findings), sys.stderr, checked.document.text)
    remark(*remarks)
    result = result_of(comparisons, [])
    if arguments.format == "json":
        print("[\n  " + ",\n  ".join(json.dumps(_as_json(found)) for found in comparisons) + "\n]")
    else:
        print(result)
    if arguments.plot is not None:
        result.plot(arguments.plot)
    return CLEAN if result else FINDINGS


def _as_json(found: Comparison) -> dict[str, object]:
    return {
        "name": found.name,
        "status": found.status,
        "matches": None if found.reason else found.matches,
        "regions": found.regions,
        "descriptions": found.descriptions,
        "error": found.error if math.isfinite(found.error) and not found.skipped else None,
        "tolerance": found.tolerance,
        "details": [*filter(None, [found.reason]), *found.details],
        "hint": found.hint,
    }
