"""Gives the commands that run a graph their graph and their inputs."""

import contextlib
import sys
from collections.abc import Iterator

from graphjson._arrays.binding import inputs_of
from graphjson._arrays.rounding import Arrays
from graphjson._backends.errors import CudaError
from graphjson._backends.plan import locating_errors
from graphjson._cli import remark
from graphjson._cli.paths import open_document
from graphjson._cli.report import write_text
from graphjson._compare.dumps import named
from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules import backends
from graphjson._diagnostics.rules.ragged import OFFSETS_MAY_WRAP
from graphjson._inputs.random_inputs import random_inputs
from graphjson._inputs.random_inputs.consistency import make_consistent
from graphjson._ir import Graph, Tensor
from graphjson._reference import with_derived
from graphjson._verify import Checked, check_graph, require_runnable


@contextlib.contextmanager
def runnable(path: str, *, has_values: bool = False) -> Iterator[tuple[Graph, Checked]]:
    """Prints a document's warnings and yields its resolved graph. A backend's failure becomes a user's error.

    With `has_values`, the command checks real offsets, and so the warning that they might wrap is left out.
    """
    checked = check_graph(open_document(path))
    graph = require_runnable(checked)
    warnings = [found for found in checked.diagnostics() if not has_values or found.code != OFFSETS_MAY_WRAP.code]
    write_text(warnings, sys.stderr, checked.document.text)
    try:
        with locating_errors(checked):
            yield graph, checked
    except CudaError as error:
        raise GraphError(checked.place([backends.LAUNCH_FAILED.at(None, (), str(error))])) from None


def fill_inputs(graph: Graph, given: Arrays, seed: int) -> tuple[Arrays, list[Tensor]]:
    """Makes up the inputs that are not given, and says how. Returns all inputs, and which of them are random."""
    remarks: list[str] = []
    known = with_derived(graph, random_inputs(graph, given, seed, agreeing=False, remark=remarks.append))
    missing = [tensor for tensor in inputs_of(graph) if tensor not in given]
    make_consistent(graph, known, left := set(missing))
    if random := [tensor for tensor in missing if tensor in left]:
        remark(f"random inputs with seed {seed}: {named(random)}", *remarks)
    if computed := [tensor for tensor in missing if tensor not in left]:
        remark(f"computed by the forward pass: {named(computed)}")
    return {tensor: known[tensor] for tensor in inputs_of(graph)}, random
