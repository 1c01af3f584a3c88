"""Reads the inputs of `reduce` and `repro`, and checks the folder that they are to write."""

import argparse
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from graphjson._arrays.binding import bind, bind_output, inputs_of, keys_naming, match_keys, require_all
from graphjson._arrays.rounding import Arrays
from graphjson._arrays.tensor_files import read_tensors
from graphjson._cli import UsageError, remark
from graphjson._cli.execution import fill_inputs
from graphjson._cli.output_folder import OutputFolder, read_note
from graphjson._cli.paths import check_output
from graphjson._debug.reduce.sources import Sources
from graphjson._diagnostics import abridged, listing, quote
from graphjson._ir import Graph

_MOST_NAMED = 12


def require_folder(
    arguments: argparse.Namespace, names: Collection[str], optional: Collection[str] = ()
) -> OutputFolder:
    """Returns the output folder, unless these files would replace one of the user's, or one that the command reads."""
    folder = OutputFolder(Path(arguments.output), names, optional)
    for name in names:
        check_output(str(folder.path / name), "", (Path(name).suffix,), (arguments.document, arguments.inputs))
    return folder


def require_nodes(graph: Graph) -> None:
    if not graph.nodes:
        raise UsageError("the graph has no nodes, so there is nothing that could fail")


class SavedCall(NamedTuple):
    """Every input, the outputs that the original run made from them if the file has any, and whose data it all is."""

    inputs: Arrays
    outputs: Arrays
    sources: Sources


def read_dump(graph: Graph, path: str | None, seed: int) -> SavedCall:
    """Reads --inputs, and makes up the inputs that it lacks."""
    given, outputs = ({}, {}) if path is None else _sorted_out(graph, path)
    inputs, random = fill_inputs(graph, given, seed)
    if random:
        outputs = {}  # they were made from other inputs
    sources = Sources(given=[tensor.uid for tensor in given], random=[tensor.uid for tensor in random])
    if path is not None and given and inputs.keys() <= given.keys():
        with suppress(ValidationError):
            sources = Sources.model_validate_json(read_note(Path(path)))
    return SavedCall(inputs, outputs, sources)


def _sorted_out(graph: Graph, path: str) -> tuple[Arrays, Arrays]:
    """Returns the inputs and the outputs in a file. While an input is missing, any other array is an error."""
    arrays, inputs = read_tensors(path), inputs_of(graph)
    input_keys, output_keys = keys_naming(arrays, inputs), keys_naming(arrays, graph.outputs)
    given = bind(graph, {key: arrays[key] for key in input_keys})
    others = arrays.keys() - set(input_keys)
    if unused := sorted(others - set(output_keys)):
        if len(given) < len(inputs):
            match_keys(graph, unused, inputs)  # this raises, and says which name may have been meant
        shown = list(map(quote, unused))
        remark(f"{path} also holds {listing(abridged(shown, _MOST_NAMED))}, which the graph does not use")
    if not given:
        require_all(graph, given)
    results = match_keys(graph, (key for key in output_keys if key in others), graph.outputs, "output")
    return given, {tensor: bind_output(tensor, arrays[key]) for key, tensor in results.items()}
