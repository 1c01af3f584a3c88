"""Computes the steps of `score_mod` callbacks on a tile of scores, and carries error bounds through them."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from graphjson._arrays.rounding import Array, epsilon, is_floating, store, unsupported_type, widen
from graphjson._ir import Node, Tensor, present, type_of
from graphjson._ir.dtypes import BOOLEANS
from graphjson._ops.attention.ports import CAPTURES
from graphjson._ops.attention.score_mod import inline
from graphjson._ops.pointwise import OUT_0, Pointwise
from graphjson._reference.elementwise import apply_pointwise
from graphjson._reference.kernels import Values

if TYPE_CHECKING:
    from graphjson._reference.tiles import Tile

#: A few rows go through all the steps at a time, so that their results take little memory and stay in the cache.
_SCORES_AT_ONCE = 2**15
_FLOAT_ERROR = 2.0**-21
#: GPUs have an approximate tanh with this relative error, and kernels make these modes and their gradients from it.
_TANH, _FROM_TANH = 2.0**-11, ("TANH", "SIGMOID", "SWISH", "GELU")


class Callbacks:
    """The callbacks of one attention node."""

    def __init__(self, node: Node, x: Values) -> None:
        self._inlined, self._captures, self._x = inline(node), present(node, *CAPTURES), x
        self._steps = [step for callback in self._inlined.values() for step in callback.nodes]
        #: The tensors that depend on the values of the scores. A kernel computes the others as the reference does.
        self._varying = {callback.argument for callback in self._inlined.values()}
        for step in self._steps:
            if not self._varying.isdisjoint(_operands(step)):
                self._varying.add(step[OUT_0])

    def has(self, key: str) -> bool:
        return key in self._inlined and bool(self._inlined[key].nodes)

    def apply(self, key: str, tile: "Tile", arguments: Mapping[str, Array]) -> None:
        """Overwrites a callback's argument with its result. `arguments` has that of each callback up to this one."""
        for rows, values, _ in self._blocks(key, tile, arguments, {}):
            arguments[key][rows] = values

    def variance(
        self, key: str, tile: "Tile", arguments: Mapping[str, Array], variances: Mapping[str, Array], errors: Values
    ) -> Array:
        """Returns the squared errors of a callback's result, from those of the arguments and the captures' `errors`."""
        known = {self._inlined[name].argument: np.sqrt(variance) for name, variance in variances.items()}
        known |= {tensor: _part(tile, errors[port]) for port, tensor in self._captures if port in errors}
        result = np.empty(arguments[key].shape)
        for rows, values, error in self._blocks(key, tile, arguments, known):
            result[rows] = np.where(np.isfinite(values), error, 0) ** 2
        return result

    def _blocks(
        self, key: str, tile: "Tile", arguments: Mapping[str, Array], known_errors: Mapping[Tensor, Array]
    ) -> Iterator[tuple[slice, Array, Array | float]]:
        result, (height, width) = self._inlined[key].result, arguments[key].shape
        needed, steps = {result}, []
        for step in reversed(self._steps):
            if step[OUT_0] in needed:
                needed.update(_operands(step))
                steps.append(step)
        known = {self._inlined[name].argument: array for name, array in arguments.items()}
        known |= {tensor: _part(tile, self._x[port]) for port, tensor in self._captures if tensor in needed}
        queries, keys = tile.indices()
        count = max(1, _SCORES_AT_ONCE // max(width, 1))
        for rows in (slice(start, start + count) for start in range(0, height if width else 0, count)):
            values, errors = (
                {tensor: widen(array[rows] if len(array) > 1 else array) for tensor, array in arrays.items()}
                for arrays in (known, known_errors)
            )
            with np.errstate(all="ignore"):
                for step in reversed(steps):
                    self._compute(step, (tile.sequence, tile.head, queries[rows], keys), values, errors)
            yield rows, values[result], errors.get(result, 0.0)

    def _compute(
        self, step: Node, at: tuple[int | Array, ...], values: dict[Tensor, Array], errors: dict[Tensor, Array]
    ) -> None:
        result, tensors = step[OUT_0], _operands(step)
        if not tensors:
            axis = vars(step.op)["axis"]
            values[result] = _rounded(step, np.atleast_2d(at[axis] if result.dim[axis] > 1 else 0), True)
            return
        operands, is_exact = [values[tensor] for tensor in tensors], result not in self._varying
        values[result] = _evaluated(step, operands, is_exact)
        if errors and not (is_exact and errors.keys().isdisjoint(tensors)):
            variance = _own_error(step, operands, values[result]) ** 2
            for position, error in ((n, errors[tensor]) for n, tensor in enumerate(tensors) if tensor in errors):
                variance = variance + _change(step, operands, position, error, values[result]) ** 2
            errors[result] = np.sqrt(variance)


def _operands(step: Node) -> list[Tensor]:
    """Returns the tensors whose values the step reads."""
    return [] if step.op.depends_on_position() else list(step.inputs.values())


def _part(tile: "Tile", array: Array) -> Array:
    return tile.within(array if array.ndim == 4 else array.reshape(1, 1, 1, 1))


def _evaluated(step: Node, operands: list[Array], is_exact: bool) -> Array:
    op, through = cast("Pointwise", step.op), step.op.own_compute_type()
    if through is None or through in ("FLOAT", *BOOLEANS) or unsupported_type(through):
        # An integer passes through FLOAT on its way in. Every other operand has been rounded already.
        converted = [each if each.dtype.kind == "f" else widen(store(each, "FLOAT")) for each in operands]
        return _rounded(step, apply_pointwise(op, step[OUT_0], converted), is_exact)
    result = apply_pointwise(op, step[OUT_0], [widen(store(each, through)) for each in operands])
    return _rounded(step, store(result, through), is_exact)


def _rounded(step: Node, result: Array, is_exact: bool) -> Array:
    """FLOAT scores keep the reference's precision. A mask may hinge on the last bit of anything else."""
    data_type = type_of(step[OUT_0])
    is_kept = (data_type == "FLOAT" and not is_exact and result.dtype.kind == "f") or unsupported_type(data_type)
    return widen(result if is_kept else store(result, data_type))


def _own_error(step: Node, operands: list[Array], result: Array) -> Array:
    mode, types = step.op.mode_name() or "", (type_of(step[OUT_0]), step.op.own_compute_type() or "FLOAT")
    if not is_floating(types[0]):
        return np.zeros((1, 1))
    error = max(_FLOAT_ERROR, *(epsilon(each) for each in types if is_floating(each))) * np.abs(result)
    if mode.startswith(_FROM_TANH):  # a derivative such as 1 - tanh^2 keeps that error where it is small itself
        error = np.maximum(error, 2 * _TANH * np.abs(operands[0]) if mode.endswith("_BWD") else _TANH * np.abs(result))
    return np.asarray(np.where(np.isfinite(error), error, 0))


def _change(step: Node, operands: list[Array], position: int, error: Array, result: Array) -> Array:
    """Returns how far the result moves when one operand moves by its error, in either direction."""
    before, operand, after = operands[:position], operands[position], operands[position + 1 :]
    moved = (_evaluated(step, [*before, operand + shift, *after], False) for shift in (error, -error))
    change = np.fmax(*(np.abs(each - result) for each in moved))
    return np.asarray(np.where(np.isfinite(change), change, 0))
