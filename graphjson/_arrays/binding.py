"""Matches a caller's keys with a graph's tensors, and converts the arrays to host form."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from graphjson._arrays.biases import score_biases
from graphjson._arrays.capacity import require_span
from graphjson._arrays.errors import RunError, refuse
from graphjson._arrays.host_arrays import as_numpy
from graphjson._arrays.rounding import Array, Arrays, compact, is_floating, is_whole, limits, store, unsupported_type
from graphjson._arrays.storage import lay_out, survives
from graphjson._diagnostics import Finding, abridged, closest, listing, quote
from graphjson._diagnostics.rules import values
from graphjson._ir import Dims, Graph, Tensor, label, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS
from graphjson._ir.strides import overlaps

Key = str | int | Tensor
K = TypeVar("K", bound=Key)

_MOST_LISTED = 8


def inputs_of(graph: Graph) -> list[Tensor]:
    """Returns the graph's inputs, and the scalars whose value the document lost for not being finite."""
    lost = (t for node in graph.nodes for t in node.inputs.values() if t.scalar and t.scalar.value is None)
    return [*graph.inputs, *dict.fromkeys(lost)]


def keys_of(graph: Graph) -> dict[Tensor, str]:
    """Returns each tensor's key: its name where that is unique and a file can hold it, or else its uid."""
    tensors = graph.tensors
    taken = Counter(key for tensor in tensors for key in {tensor.name, str(tensor.uid)})
    taken.update(["", "", "__metadata__"])  # safetensors keeps the last for itself
    return {t: t.name if taken[t.name] == 1 and t.name.isprintable() else str(t.uid) for t in tensors}


def match_keys(graph: Graph, keys: Iterable[K], candidates: list[Tensor], role: str = "input") -> dict[K, Tensor]:
    """Returns the candidate that each key names, or raises."""
    matched, findings = _match(graph, keys, candidates, role)
    refuse(findings)
    return matched


def bind(graph: Graph, given: Mapping[K, ArrayLike]) -> Arrays:
    """Returns the given inputs in host form, or raises. Some inputs may be missing, and outputs are passed over."""
    arrays, findings = bind_partly(graph, given)
    # With nothing to run on, what is otherwise a warning is an error.
    refuse(replace(f, rule=values.ARRAY_VALUES) if f.rule is values.MASK_AS_BIAS else f for f in findings)
    return arrays


def bind_partly(graph: Graph, given: Mapping[K, ArrayLike]) -> tuple[Arrays, list[Finding]]:
    """Returns those of the given inputs that fit their tensors, and findings for the others."""
    matched, findings = _match(graph, given, inputs_of(graph), "input")
    if findings:  # a launch comes through here, so outputs are looked for only now
        matched, findings = _match(graph, without_outputs(graph, given), inputs_of(graph), "input")
    arrays = {}
    for key, tensor in matched.items():
        try:
            array = _numbers(tensor, given[key])
            if array.dtype == bool and type_of(tensor) not in BOOLEANS and (role := score_biases(graph).get(tensor)):
                problem = f"{role}, but its array is boolean, and as 0 and 1 it would mask nothing"
                raise RunError([values.MASK_AS_BIAS.at(tensor, (), problem)])
            arrays[tensor] = _shaped(tensor, _converted(tensor, array))
        except RunError as error:
            findings += error.findings
    return arrays, findings


def bind_output(tensor: Tensor, given: ArrayLike) -> Array:
    """Returns an output in the shape of its host form. Its type stays, so that no wrong value is rounded away."""
    return _shaped(tensor, _numbers(tensor, given))


def names_any(key: Key, tensors: Iterable[Tensor]) -> bool:
    return any(_written(key) in _aliases(tensor) for tensor in tensors)


def keys_naming(keys: Iterable[K], tensors: Iterable[Tensor]) -> dict[K, Tensor]:
    """Returns the keys that name any of the tensors, each with one that it names."""
    index = {alias: tensor for tensor in tensors for alias in _aliases(tensor)}
    return {key: index[_written(key)] for key in keys if _written(key) in index}


def without_outputs(graph: Graph, given: Mapping[K, ArrayLike]) -> dict[K, ArrayLike]:
    """Leaves out the arrays of outputs, so that one dump serves as the inputs of every command."""
    outputs = keys_naming(given, graph.outputs).keys() - keys_naming(given, inputs_of(graph)).keys()
    return {key: array for key, array in given.items() if key not in outputs}


def _aliases(tensor: Tensor) -> set[Key | None]:
    return {tensor.name or None, str(tensor.uid), tensor.uid}


def _written(key: Key) -> str | int:
    """A caller's tensor belongs to the graph that the resolved one is a copy of, so it goes by its uid or name."""
    return (key.name if key.uid is None else key.uid) if isinstance(key, Tensor) else key


def require_all(graph: Graph, bound: Iterable[Tensor]) -> None:
    supplied = set(bound)
    missing = [tensor for tensor in inputs_of(graph) if tensor not in supplied]
    refuse(values.MISSING_INPUT.at(tensor, (), f"no value is given for {label(tensor)}") for tensor in missing)


def _match(
    graph: Graph, keys: Iterable[K], candidates: list[Tensor], role: str
) -> tuple[dict[K, Tensor], list[Finding]]:
    findings = []
    index: dict[Key | None, list[Tensor]] = defaultdict(list)
    for tensor in candidates:
        for alias in _aliases(tensor):
            index[alias].append(tensor)
    key_of: dict[Tensor, K] = {}
    for key in keys:
        written = _written(key)
        shown = quote(written) if isinstance(written, str) else f"uid {written}"
        if not (found := index[written]):
            findings.append(_unknown(graph, written, shown, candidates, role))
        elif len(found) > 1:
            message = f"{shown} could be {listing([label(tensor) for tensor in found[:_MOST_LISTED]], 'or')}"
            findings.append(values.AMBIGUOUS_KEY.at(found[0], (), message))
        elif found[0] in key_of:
            findings.append(values.AMBIGUOUS_KEY.at(found[0], (), f"{label(found[0])} is given twice"))
        else:
            key_of[found[0]] = key
    return {key: tensor for tensor, key in key_of.items()}, findings


def _unknown(graph: Graph, key: Key, shown: str, candidates: list[Tensor], role: str) -> Finding:
    named = abridged(list(map(label, candidates)), _MOST_LISTED)
    help = f"The {role}s are {listing(named)}." if named else f"The graph has no {role}s."
    for tensor in graph.tensors:
        if key in (tensor.name, tensor.uid, str(tensor.uid)):
            cause = "; the document holds its value" if tensor.scalar else ""
            return values.UNKNOWN_KEY.at(tensor, (), f"{label(tensor)} is not an {role}{cause}", help)
    if meant := closest(str(key), (tensor.name for tensor in candidates if tensor.name)):
        help = f"Did you mean {quote(meant)}? {help}"
    return values.UNKNOWN_KEY.at(None, (), f"{shown} is the name or uid of no tensor", help)


def _value_error(tensor: Tensor, problem: str, help: str | None = None) -> RunError:
    message = f"{label(tensor)} is {tensor.data_type}, but {problem}"
    return RunError([values.ARRAY_VALUES.at(tensor, ("data_type",), message, help)])


def _numbers(tensor: Tensor, given: ArrayLike) -> Array:
    data_type = type_of(tensor)
    if reason := unsupported_type(data_type):
        raise _value_error(tensor, reason)
    try:
        array = as_numpy(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _value_error(tensor, f"what is given for it is not an array: {error}") from None
    if array.dtype.kind not in "biufV" or not np.can_cast(array.dtype, np.float64):
        raise _value_error(tensor, f"its array holds {array.dtype}, not real numbers")
    if is_floating(data_type) and array.dtype.kind in "iu" and array.itemsize * 8 == max(BITS[data_type], 8) <= 16:
        raise _value_error(
            tensor, f"its array is {array.dtype}, which could be values or raw bits", "Give it as floats."
        )
    return array


def _converted(tensor: Tensor, array: Array) -> Array:
    """Converts an array to the tensor's type. Only floats may be rounded, and only within range."""
    distinct, data_type = compact(array), type_of(tensor)
    stored = store(distinct, data_type)
    if stored.dtype != distinct.dtype:
        if is_floating(data_type) and not is_whole(array) and data_type != "FP8_E8M0":
            (lowest, highest), wide = limits(data_type), distinct.astype(np.float64)
            exact = stored.astype(np.float64) == wide
            changed = (((wide < lowest) | (wide > highest)) & ~exact) | (np.isnan(wide) & ~np.isnan(stored))
        else:
            changed = stored.astype(np.int64 if is_whole(stored) else np.float64) != distinct
            if data_type == "INT64" and not is_whole(array):
                changed |= distinct.astype(np.float64) == 2.0**63  # as a float, it equals the largest INT64
        if changed.any():
            where = np.unravel_index(changed.argmax(), changed.shape)
            raise _value_error(tensor, f"cannot hold {distinct[where]}, at {list(map(int, where))} in its array")
    return np.broadcast_to(stored, array.shape)


def _squeezed(shape: Dims) -> Dims:
    return tuple(extent for extent in shape if extent != 1)


def _shaped(tensor: Tensor, array: Array) -> Array:
    if tensor.ragged_offset:
        return _packed(tensor, array)
    if _squeezed(array.shape) != _squeezed(tensor.dim):
        message = f"{label(tensor)} has dim {list(tensor.dim)}, but its array has shape {list(array.shape)}"
        raise RunError([values.ARRAY_SHAPE.at(tensor, ("dim",), message)])
    array = array.reshape(tensor.dim)
    if tensor.reordering_type == "NONE":
        _require_equal_aliases(tensor, array, tensor.stride)
    return array


def _packed(tensor: Tensor, array: Array) -> Array:
    _, heads, _, width = tensor.dim
    token, shape = _squeezed((heads, width)), _squeezed(array.shape)
    if array.ndim <= 1 or (not token and len(shape) <= 1):
        return array.ravel()
    if array.ndim > 3 or token not in (shape, _squeezed(array.shape[1:])):
        message = f"{label(tensor)} is ragged, so its array is flat or [tokens, {heads}, {width}], "
        message += f"not {list(array.shape)}"
        raise RunError([values.ARRAY_SHAPE.at(tensor, ("dim",), message, "Pack the sequences one after another.")])
    if not array.size:
        return array.ravel()
    tokens, stride = array.reshape(-1, heads, width), (tensor.stride[2], tensor.stride[1], tensor.stride[3])
    _require_equal_aliases(tensor, tokens, stride)
    require_span(tensor, tokens, stride)
    return lay_out(tokens, stride)


def _require_equal_aliases(tensor: Tensor, array: Array, stride: Dims) -> None:
    if overlaps(array.shape, stride) is not False and not survives(tensor, array, stride):
        message = f"{label(tensor)} has stride {list(tensor.stride)}, but elements that share an address differ"
        help = "Repeat the values along each axis of stride 0, or give the tensor strides that do not overlap."
        raise RunError([values.ARRAY_VALUES.at(tensor, ("stride",), message, help)])
