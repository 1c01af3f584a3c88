"""Rounding, and the bytes of device buffers."""

import math

import numpy as np
import pytest

from graphjson._arrays.ragged import packing
from graphjson._arrays.rounding import store, unsupported_type
from graphjson._arrays.storage import from_memory, memory_size, obstacle, to_memory
from graphjson._ir import Graph
from graphjson._ir.strides import packed, span
from tests.reference.graphs import tensor
from tests.support import resolved

NOTHING = Graph()
TYPES = ["BOOLEAN", "BYTE_BOOLEAN", "INT4", "INT8", "UINT8", "INT32", "UINT32", "INT64", "FP4_E2M1", "FP8_E4M3"]
TYPES += ["FP8_E5M2", "FP8_E8M0", "FP8_E5M3", "HALF", "BFLOAT16", "FLOAT", "DOUBLE"]


@pytest.mark.parametrize(
    ("data_type", "values", "expected"),
    [
        ("INT8", [0.5, 1.5, -2.5, 300, -300, math.nan], [0, 2, -2, 127, -128, 0]),
        ("UINT8", [-1, 256], [0, 255]),
        ("INT4", [-9.0, 8], [-8, 7]),
        ("INT32", [2**40, -(2**40)], [2**31 - 1, -(2**31)]),
        ("INT64", [math.inf, -1e30], [2**63 - 1, -(2**63)]),
        ("FP8_E4M3", [17, 19, 1e6, -math.inf, math.nan], [16, 20, 448, -448, math.nan]),
        ("FP8_E5M2", [1e6], [57344]),
        ("FP4_E2M1", [2.5, -100], [2, -6]),
        ("HALF", [1e6, 2049], [math.inf, 2048]),
        ("BOOLEAN", [0, -0.25, 2], [0, 1, 1]),
    ],
)
def test_stores_round_to_even_and_saturate(data_type, values, expected):
    np.testing.assert_equal([value.item() for value in store(values, data_type)], expected)


@pytest.mark.parametrize("data_type", [data_type for data_type in TYPES if not unsupported_type(data_type)])
def test_any_strides_round_trip(data_type):
    random = np.random.default_rng(0)
    for _ in range(10):
        dim = random.integers(1, 5, 3)
        held = tensor(dim.tolist(), data_type, packed((dim + random.integers(0, 2, 3)).tolist(), random.permutation(3)))
        array = store(random.integers(-4, 5, dim), data_type)

        memory = to_memory(NOTHING, held, array, poison=True)

        assert len(memory) == memory_size(NOTHING, held, {})
        assert from_memory(NOTHING, held, memory).tobytes() == array.tobytes()


def test_elements_lie_at_their_strides_and_gaps_can_be_nan():
    held, array = tensor((2, 2), "FLOAT", (1, 3)), np.float32([[1, 2], [3, 4]])

    assert to_memory(NOTHING, held, array).view(np.float32).tolist() == [1, 3, 0, 2, 4]
    np.testing.assert_equal(to_memory(NOTHING, held, array, poison=True).view(np.float32), [1, 3, np.nan, 2, 4])


def test_a_broadcast_is_stored_once():
    held = tensor((2**40, 2), "INT8", (0, 1))

    assert to_memory(NOTHING, held, np.broadcast_to(np.int8([1, 2]), held.dim)).tolist() == [1, 2]
    assert span(held.dim, held.stride) == memory_size(NOTHING, held, {})


@pytest.mark.parametrize(
    ("data_type", "values", "expected"),
    [
        ("BOOLEAN", [1, 0, 0, 1, 0, 0, 0, 0, 1], [0b1001, 1]),
        ("INT4", [1, -2, 7], [0xE1, 0x07]),
        ("FP4_E2M1", [0.5, -6], [0xF1]),
    ],
)
def test_packed_types_fill_the_low_bits_first(data_type, values, expected):
    assert to_memory(NOTHING, tensor([len(values)], data_type), store(values, data_type)).tolist() == expected


@pytest.mark.parametrize(
    ("name", "scale", "is_transposed"),
    [("block_scale_matmul", "sA", False), ("block_scale_matmul", "sB", True), ("sdpa_mxfp8", "descale_v", True)],
)
def test_tiled_scales_have_their_blocks_along_the_columns(name, scale, is_transposed):
    graph = resolved(name)
    (held,) = (tensor for tensor in graph.tensors if tensor.name == scale)
    rows, columns = 130, 6
    matrices = np.random.default_rng(0).integers(1, 255, (2, rows, columns), np.uint8)
    array = (matrices.mT if is_transposed else matrices).view(store(1, "FP8_E8M0").dtype)
    held.dim = array.shape

    memory = to_memory(graph, held, array, poison=True)

    expected = np.zeros(2 * 4 * 512, np.uint8)
    for matrix, r, c in np.ndindex(matrices.shape):
        tile = matrix * 4 + r // 128 * 2 + c // 4
        expected[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = matrices[matrix, r, c]
    assert memory.tolist() == expected.tolist()
    assert len(memory) == memory_size(graph, held, {})
    assert from_memory(graph, held, memory).tobytes() == array.tobytes()


def test_what_has_no_known_bytes_says_why():
    assert obstacle(NOTHING, tensor([4], "HALF")) is None
    assert "not documented" in obstacle(NOTHING, tensor([4], "HALF", reordering_type="F16x16"))
    assert "vectorized" in obstacle(NOTHING, tensor([4], "INT8x32"))
    assert "last two axes" in obstacle(NOTHING, tensor([4], "FP8_E8M0", reordering_type="F8_128x4"))


def test_nested_offsets_and_multipliers_locate_the_sequences():
    outer = tensor((4, 1, 1, 1), "INT32")
    inner = tensor((3, 1, 1, 1), "INT32", ragged_offset=outer, ragged_offset_multiplier=2)
    held = tensor((2, 1, 3, 2), "HALF", (6, 2, 2, 1), ragged_offset=inner, ragged_offset_multiplier=3)
    arrays = {outer: np.array([0, 1, 3, 4]), inner: np.array([0, -1, 1, -1, -1, -1, 9, -1])}

    places = packing(held, arrays)

    assert [part.ravel().tolist() for part in places.sequences(np.arange(27))] == [[0, 1], [3, 4, 5, 6, 7, 8]]
    assert memory_size(NOTHING, held, arrays) == 54


def test_a_large_array_rounds_to_bfloat16_as_its_elements_do():
    near_ties = (1 + (2 * np.arange(64) + 1) * 2.0**-8) * np.array([[1 - 2.0**-40], [1], [1 + 2.0**-40]])

    assert store(near_ties, "BFLOAT16").tolist() == [[store(x, "BFLOAT16").item() for x in row] for row in near_ties]
