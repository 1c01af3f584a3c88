"""Backward norms whose SCALE has another rank than X."""

import numpy as np
import pytest

from graphjson._ops.norm import LayerNormBackward, RmsNormBackward
from tests.reference.graphs import normal, run

#: The dim of X and of the statistics, and SCALE's at the rank of X and at another.
SHAPES = {
    "a vector": ((8, 8, 8), (8, 8, 1), (1, 1, 8), (8,)),
    "a vector for the middle axis": ((4, 8, 1, 1), (4, 1, 1, 1), (1, 8, 1, 1), (8,)),
    "a matrix": ((4, 6, 8), (4, 1, 1), (1, 6, 8), (6, 8)),
    "a higher rank": ((4, 8), (4, 1), (1, 8), (1, 8, 1, 1)),
}


@pytest.mark.parametrize("kind", [RmsNormBackward, LayerNormBackward])
@pytest.mark.parametrize(("source", "statistics", "usual", "other"), SHAPES.values(), ids=SHAPES)
def test_the_scale_spans_the_axes_of_the_statistics(kind, source, statistics, usual, other):
    shapes = {"X": source, "DY": source, "MEAN": statistics, "INV_VARIANCE": statistics}
    inputs = {port: normal(*shapes[port], seed=seed) for seed, port in enumerate(kind.inputs.required)}
    scale = normal(*usual)

    expected, got = (run(kind(), inputs | {"SCALE": scale.reshape(dim)}, "DX DSCALE DBIAS") for dim in (usual, other))

    np.testing.assert_array_equal(got["DX"], expected["DX"])
    for port in ("DSCALE", "DBIAS"):
        np.testing.assert_array_equal(got[port], expected[port].reshape(other), strict=True)
