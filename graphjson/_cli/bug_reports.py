"""The arguments that `reduce` and `repro` share, and the reading of their inputs."""

import argparse
from collections.abc import Collection
from pathlib import Path

from graphjson._cli import UsageError, remark
from graphjson._cli.output_folder import OutputFolder
from graphjson._cli.paths import check_output
from graphjson._diagnostics import abridged, listing, quote
from graphjson._ir import Graph
from graphjson._runtime.binding import bind, bind_output, inputs_of, match_keys, names_any
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.tensor_files import read_tensors
from graphjson._values.dumps import named
from graphjson._values.random_inputs import random_inputs

_MOST_NAMED = 12


def add_files(parser: argparse.ArgumentParser, contents: str) -> None:
    parser.add_argument("--inputs", metavar="FILE", help="a safetensors or .npz file; missing inputs are random")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the random inputs (default: 0)")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help=f"the folder for {contents}")


def require_folder(
    arguments: argparse.Namespace, names: Collection[str], optional: Collection[str] = ()
) -> OutputFolder:
    """Returns the output folder, unless these files would replace one of the user's, or one that the command reads."""
    if arguments.seed < 0:
        raise UsageError("--seed must not be negative")
    folder = OutputFolder(Path(arguments.output), names, optional)
    for name in names:
        check_output(str(folder.path / name), "", (Path(name).suffix,), (arguments.document, arguments.inputs))
    return folder


def read_dump(graph: Graph, arguments: argparse.Namespace) -> tuple[Arrays, Arrays]:
    """Returns every input, with random ones for those that the file lacks, and the outputs that the file holds too."""
    arrays, inputs = {} if arguments.inputs is None else read_tensors(arguments.inputs), inputs_of(graph)
    given = bind(graph, {key: array for key, array in arrays.items() if names_any(key, inputs)})
    others = [key for key in arrays if not names_any(key, inputs)]
    if unused := [quote(key) for key in others if not names_any(key, graph.outputs)]:
        remark(f"{arguments.inputs} also holds {listing(abridged(unused, _MOST_NAMED))}, which the graph does not use")
    results = match_keys(graph, (key for key in others if names_any(key, graph.outputs)), graph.outputs, "output")
    remarks: list[str] = []
    complete = random_inputs(graph, given, arguments.seed, remark=remarks.append)
    if generated := [tensor for tensor in inputs if tensor not in given]:
        remark(f"random inputs with seed {arguments.seed}: {named(generated)}", *remarks)
    return complete, {tensor: bind_output(tensor, arrays[key]) for key, tensor in results.items()}
