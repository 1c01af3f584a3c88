"""The table of kernels, and the little mathematics that several share.

A kernel takes the op, its node and its operands by port, and gives its results by port; results for ports that the
node lacks are dropped. An operand is a read-only int64 or float64 array of shape `dim`. A ragged one is a list with a
[heads, rows, width] array for each sequence. Strides, packing and rounding belong to the executor.
Attention takes its operands in their stored types, and widens one head at a time. A kernel whose rows are independent
(see `rows.py`) is called with a block of rows at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graphjson._arrays.rounding import Array, is_whole
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import values
from graphjson._ir import Dims, Node, Op, Port, report
from graphjson._ir.coverage import handled, unhandled

Values = Mapping[str, Any]
Compute = Callable[[Any, Node, Values], Values]
C = TypeVar("C", bound=Compute)

#: Where this key is among a kernel's operands, it maps output ports to masks, and only the masked rows are needed.
ROWS = "wanted rows"


class RefusedForm(NamedTuple):
    """A form of a node kind whose result the document does not determine."""

    #: The port or the attribute to point at.
    where: str
    reason: str
    applies: Callable[[Any, Node], object]
    #: Whether `where` is an output that the kernel leaves out, which does no harm while nothing reads it.
    only_if_read: bool = False


class Implementation(NamedTuple):
    compute: Compute | None
    refusals: tuple[RefusedForm, ...]
    remark: str = ""
    #: The ports and attributes that `compute` accounts for. A node that sets any other is refused.
    handles: frozenset[str] = frozenset()


KERNELS: dict[type[Op], Implementation] = {}


def kernel(
    *kinds: type[Op], implements: str, ignores: str = "", refuses: Iterable[RefusedForm] = (), remark: str = ""
) -> Callable[[C], C]:
    """Registers a kernel. A port or an attribute that is added to a kind later is refused until it is listed here.

    Args:
        implements: The ports and attributes that the kernel gives their meaning, separated by spaces.
        ignores: Those that do not change the result. The executor sees to `compute_data_type`.
    """
    handles = handled(kinds, f"{implements} {ignores}") | {"compute_data_type"}

    def register(compute: C) -> C:
        KERNELS.update(dict.fromkeys(kinds, Implementation(compute, tuple(refuses), remark, handles)))
        return compute

    return register


def run_kernel(node: Node, x: Values) -> Values:
    """Calls the kernel of a node that the reference does not refuse."""
    compute = KERNELS[type(node.op)].compute
    assert compute is not None
    return compute(node.op, node, x)


def unimplemented(node: Node) -> Iterator[Finding]:
    """Refuses each port that the node has, and each attribute away from its default, that its kernel does not list."""
    entry = KERNELS[type(node.op)]
    for name in unhandled(node, entry.handles) if entry.compute else ():
        yield refused(node, name, f"{name}, which it does not implement")


def refused(node: Node, where: str, reason: str) -> Finding:
    return report(values.NO_REFERENCE, node, where, f"the reference cannot run {reason}")


def scalar(x: Values, port: Port, default: float = 1.0) -> float:
    """Returns the number on an optional port."""
    return float(x[port].item()) if port in x else default


def each_sequence(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function to dense operands, or to each sequence where some are ragged."""
    count = next((len(operand) for operand in operands if isinstance(operand, list)), None)
    if count is None:
        return function(*operands)
    return [function(*(each[n] if isinstance(each, list) else each[0] for each in operands)) for n in range(count)]


def axes_to_fold(shape: Dims, target: Dims) -> Dims:
    return tuple(axis for axis, extent in enumerate(target) if extent == 1 != shape[axis])


def sum_to(array: Array, shape: Dims) -> Array:
    """Sums over the axes on which `shape` was broadcast."""
    return np.asarray(array.sum(axes_to_fold(array.shape, shape), keepdims=True))


def amax(array: Array) -> float:
    """Returns the largest magnitude. It ignores NaN, as the GPU does."""
    return float(np.fmax.reduce(np.abs(array), None, initial=0))


def product(left: Array, right: Array) -> Array:
    """Multiplies matrices. Integers go through BLAS too where that is exact, since NumPy's own loop is slow."""
    if is_whole(left) and is_whole(right):
        bound = amax(left.astype(float)) * amax(right.astype(float)) * left.shape[-1]
        if bound < 2**53:  # float64 holds every integer up to this
            return np.asarray(left.astype(float) @ right.astype(float), np.int64)
    return np.asarray(left @ right)
