"""The functions that a worker process runs on a candidate's two files, to see how it goes wrong."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphjson._api import load
from graphjson._backends.cudnn.frontend.libraries import CudaError
from graphjson._backends.interface import Options
from graphjson._backends.plan import select_provider
from graphjson._diagnostics import GraphError, listing
from graphjson._interpreter import with_derived
from graphjson._ir import Tensor, label
from graphjson._runtime.binding import bind
from graphjson._runtime.ragged import packing
from graphjson._runtime.rounding import Array, Arrays
from graphjson._runtime.tensor_files import read_tensors
from graphjson._values.comparison import Comparison, check_outputs, poisoned
from graphjson._values.non_finite import nonfinite_places
from graphjson._verify import resolve


class Location(NamedTuple):
    """An output, and a start and a stop on each of its logical axes."""

    uid: int | None
    box: tuple[tuple[int, int], ...]


class Symptom(NamedTuple):
    """The way in which a run went wrong, if it did. Two runs fail alike if they have the same `kind`."""

    kind: str = ""
    #: False for trouble of another sort than the one sought, such as a refusal in a hunt for a mismatch.
    is_failure: bool = False
    remark: str = ""
    location: Location | None = None


def mismatch(document: str, inputs: str, engine: str | None) -> Symptom:
    """Compares cuDNN's outputs for the graph as it is written with the reference's."""
    graph = resolve(load(document))
    arrays = bind(graph, read_tensors(inputs))
    try:
        with select_provider("cudnn").start(graph, Options(split=False, cache=False, engine=engine)) as session:
            comparisons = check_outputs(graph, arrays, session.run(poisoned(graph, arrays), poison=True))
    except (GraphError, CudaError) as error:
        return _trouble(error)
    if location := first_error(comparisons):
        wrong = listing([label(found.tensor) for found in comparisons if not found.matches])
        return Symptom("a mismatch", True, f"cuDNN differs from the reference in {wrong}", location)
    return Symptom(remark="cuDNN matches the reference")


def first_error(comparisons: Iterable[Comparison]) -> Location | None:
    return next((Location(found.tensor.uid, found.regions[0]) for found in comparisons if found.regions), None)


def nonfinite(document: str, inputs: str, engine: str | None, backend: str) -> Symptom:
    """Looks for NaN and infinity among the defined elements of the outputs."""
    graph = resolve(load(document))
    arrays = bind(graph, read_tensors(inputs))
    try:
        with select_provider(backend).start(graph, Options(split=False, cache=False, engine=engine)) as session:
            found = nonfinite_places(graph, arrays, session.run(arrays))
    except (GraphError, CudaError) as error:
        return _trouble(error)
    if not found:
        return Symptom(remark=f"every output is finite on the {session.backend} backend")
    # A mask makes -inf on purpose, so a hunt for NaN must not end at one.
    kind = min(found, key=lambda kind: kind == "-inf")
    tensor, places = found[kind]
    remark = f"{label(tensor)} holds {kind} on the {session.backend} backend"
    return Symptom(kind, True, remark, _first(tensor, places, with_derived(graph, arrays)))


def _first(tensor: Tensor, places: Array, known: Arrays) -> Location:
    outer: tuple[int, ...] = ()
    if tensor.ragged_offset:
        sequences = packing(tensor, known).sequences(places)
        number, places = next((number, own) for number, own in enumerate(sequences) if own.any())
        outer = (number,)
    index = (*outer, *map(int, np.unravel_index(places.argmax(), places.shape)))
    return Location(tensor.uid, tuple((n, n + 1) for n in index))


def refused(document: str, _: str, target: str) -> Symptom:
    """Has cuDNN build the graph as it is written, for a device profile."""
    from graphjson._backends.cudnn.compiler.support_query import Refused, plan_as_written
    from graphjson._backends.cudnn.frontend.targets import load_target

    graph, gpu = resolve(load(document)), load_target(target)
    try:
        plan_as_written(graph, gpu)
    except Refused as refusal:
        return Symptom(f"cuDNN refuses it: {refusal.reason}", is_failure=True)
    except GraphError as error:
        return _trouble(error)
    return Symptom(remark=f"cuDNN builds it for {gpu.name}")


def _trouble(error: GraphError | CudaError) -> Symptom:
    """A launch that fails is a crash, and so a failure. A refusal leaves the question open."""
    if isinstance(error, CudaError):
        return Symptom(f"the launch fails: {error}", is_failure=True)
    return Symptom(error.diagnostics[0].message)
