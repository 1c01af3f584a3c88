"""Lone FLOAT nodes that map where cuDNN's pointwise and reduction engines are right, wrong or refuse.

In a name such as mul_r3_010, a 1 marks an axis that the second operand, or the sum, spans.
"""

import itertools
from collections.abc import Iterator
from functools import partial

from tools.recorder.case import BSHD, NHWC, Axes, Case, Recipe, packed

LAYOUTS = {"r3": ((2, 4, 16), None), "nchw": ((2, 8, 4, 4), None), "nhwc": ((2, 8, 4, 4), NHWC)}

# The dims, then the strides of the source and of the target.
COPIES = {
    "rows_gapped_in": ([2, 4, 16], [256, 32, 1], [64, 16, 1]),
    "rows_gapped_out": ([2, 4, 16], [64, 16, 1], [256, 32, 1]),
    "outer_transposed": ([2, 4, 16], [16, 32, 1], [64, 16, 1]),
    "inner_transposed": ([2, 8, 16], [128, 1, 8], [128, 16, 1]),
    "step_two": ([2, 4, 16], [128, 32, 2], [64, 16, 1]),
    "odd": ([3, 5, 7], [35, 7, 1], [35, 7, 1]),
    "bshd_to_bhsd": ([2, 4, 8, 16], [512, 16, 64, 1], [512, 128, 16, 1]),
    "nchw_to_nhwc": ([2, 8, 4, 4], [128, 16, 4, 1], [128, 1, 32, 8]),
}


def multiply(case: Case, dim: Axes, order: Axes | None, part: Axes, zero_strides: bool = False) -> None:
    graph = case.start("FLOAT")
    stride = [0 if zero_strides and n == 1 else step for n, step in zip(part, packed(part, order), strict=True)]
    product = graph.mul(case.tensor("x", dim, order), case.tensor("y", part, stride=stride))
    case.output(product, "out", dim=dim, order=order)


def total(case: Case, dim: Axes, order: Axes | None, part: Axes) -> None:
    graph = case.start("FLOAT")
    result = graph.reduction(case.tensor("x", dim, order), case.cudnn.reduction_mode.ADD)
    case.output(result, "out", dim=part, order=order)


def copy(case: Case, dim: Axes, source: Axes, target: Axes) -> None:
    graph = case.start("FLOAT")
    case.output(graph.identity(case.tensor("x", dim, stride=source)), "out").set_dim(dim).set_stride(target)


def ragged_negation(case: Case) -> None:
    graph = case.start("FLOAT")
    dim, offset = (3, 2, 8, 16), case.vector("offset", [0, 96, 160, 352])
    x = case.tensor("x", dim, BSHD, data=case.rng.standard_normal(352), ragged_offset=offset)
    case.output(graph.neg(x), "out", dim=dim, order=BSHD).set_ragged_offset(offset)


def _broadcasts() -> Iterator[tuple[str, Recipe]]:
    for layout, (dim, order) in LAYOUTS.items():
        for part in itertools.product(*((1, extent) for extent in dim)):
            if part == dim:
                continue
            suffix = f"{layout}_{''.join('0' if extent == 1 else '1' for extent in part)}"
            yield f"mul_{suffix}", partial(multiply, dim=dim, order=order, part=part)
            yield f"sum_{suffix}", partial(total, dim=dim, order=order, part=part)
            if layout == "r3":
                yield f"mulzero_{suffix}", partial(multiply, dim=dim, order=order, part=part, zero_strides=True)


CASES: dict[str, Recipe] = {
    **dict(_broadcasts()),
    **{f"copy_{name}": partial(copy, dim=dim, source=a, target=b) for name, (dim, a, b) in COPIES.items()},
    "ragged_pointwise": ragged_negation,
}
