"""All that a call does before it touches the GPU. NumPy's arrays speak DLPack too, so they serve as the caller's."""

import ctypes
import gc
import itertools
import random
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from graphjson._arrays.cost import operations, traffic
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.memory_plan import Lifetime, place_buffers
from graphjson._backends.cudnn.compiler.program import KernelStep, Place, Program
from graphjson._backends.cudnn.launch.arguments import (
    CallLayout,
    HostScalars,
    checked_size,
    index_inputs,
    padded_size,
    view_of,
)
from graphjson._backends.cudnn.launch.dlpack import ArrayView, GpuArray, borrow
from graphjson._backends.cudnn.launch.operands import Arguments, Operands
from graphjson._backends.cudnn.launch.streams import library_of, stream_handle
from graphjson._backends.interface import CPU, CUDA, gpu_of
from tests.backends.cudnn.support import bytes_at, recorded_inputs
from tests.support import MANIFEST, resolved

NO_STEPS = Program((), "", 0, (), ())
RAGGED = "sdpa_ragged_shared_offset"


def named(graph):
    return {tensor.name: tensor for tensor in graph.tensors}


def stage(name, **arrays):
    """The recorded inputs on the host, except for those that the caller lends."""
    graph = resolved(name)
    borrowed = {named(graph)[key]: borrow(array, 0) for key, array in arrays.items()}
    on_host = {tensor: array for tensor, array in recorded_inputs(graph, name).items() if tensor not in borrowed}
    return CallLayout(identify(graph), NO_STEPS, on_host, borrowed, 0, bytes_at)


def test_a_borrowed_array_is_described_as_it_lies():
    array = np.zeros((4, 6, 8), np.float16)[1:, ::2].transpose(2, 0, 1)
    view = borrow(array, 0)
    assert view == ArrayView(array.ctypes.data, (CPU, 0), "HALF", (8, 3, 3), (1, 48, 16), view.owner)
    assert borrow(np.zeros(2, np.uint16), 0).data_type is None
    assert (gpu_of(array), gpu_of([1.0]), library_of(array)) == (None, None, None)


def test_a_lent_array_shares_its_memory_and_keeps_it_until_the_consumer_is_done():
    memory, consumers = np.arange(6, dtype=np.float32), []
    lent = GpuArray(ArrayView(memory.ctypes.data, (CPU, 0), "FLOAT", (3, 2), (1, 3), memory), consumers.append)
    taken, alive = np.from_dlpack(lent), weakref.ref(memory)
    memory[0] = 9
    del memory, lent
    gc.collect()
    assert (taken.tolist(), consumers) == ([[9, 3], [1, 4], [2, 5]], [None])
    assert alive() is not None
    del taken
    assert alive() is None


@pytest.mark.parametrize("name", MANIFEST)
def test_each_tensor_can_be_lent_and_then_borrowed_back(name):
    graph, streams = resolved(name), []
    for tensor in (tensor for tensor in (*graph.inputs, *graph.outputs) if not tensor.is_pass_by_value):
        lent = GpuArray(view_of(tensor, 4096, 1 << 16, (CUDA, 3), None), streams.append)
        assert gpu_of(lent) == 3
        foreign = SimpleNamespace(__dlpack__=lent.__dlpack__, __dlpack_device__=lent.__dlpack_device__)
        assert checked_size(graph, tensor, borrow(lent, 0), 3) <= 1 << 16
        assert replace(borrow(foreign, 0), owner=None) == borrow(lent, 0)
    assert set(streams) == {1}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"device": (CUDA, 1)}, "is on GPU 1, but the plan is for GPU 0"),
        ({"data_type": "BFLOAT16"}, "is HALF, but its array is BFLOAT16"),
        ({"data_type": None}, "a type that cuDNN lacks"),
        ({"address": 4104}, "multiple of 16 bytes"),
        ({"strides": (2048, 32, 1)}, r"stride \[2048, 1, 64\], but .* strides \[2048, 32, 1\]"),
        ({"shape": (2, 64, 16)}, r"shape \[2, 64, 16\]"),
    ],
)
def test_an_unfit_array_is_refused(changes, words):
    graph = resolved("matmul_half")
    tensor = named(graph)["B"]
    with pytest.raises(RunError, match=f'GJ708.*"B".*{words}'):
        checked_size(graph, tensor, replace(view_of(tensor, 4096, 0, (CUDA, 0), None), **changes), 0)


def test_axes_of_extent_one_may_be_left_out():
    staging = stage(RAGGED, seq_len_q=np.array([5, 32, 17], np.int32))
    assert staging.sizes[named(staging.graph)["seq_len_q"]] == 12


def test_a_host_scalar_cannot_be_on_the_gpu():
    with pytest.raises(RunError, match="passed by value"):
        stage("scalar_by_value", alpha=np.ones(1, np.float32))


def test_tiled_scales_are_taken_as_their_bytes():
    graph = resolved("block_scale_matmul")
    scale = named(graph)["sA"]
    assert checked_size(graph, scale, borrow(np.zeros(512, np.uint8), 0), 0) == 512
    with pytest.raises(RunError, match="contiguous array of 512 bytes"):
        checked_size(graph, scale, borrow(np.zeros(511, np.uint8), 0), 0)


@pytest.mark.parametrize("shape", [(54 * 64,), (54, 2, 32), (60, 2, 32)])
def test_a_ragged_array_is_flat_or_has_a_row_for_each_token(shape):
    staging = stage(RAGGED, q=np.zeros(shape, np.float16), o=np.zeros(shape, np.float16))
    assert {tensor.name for tensor in staging.ours} == {"k", "v", "q_offset", "seq_len_q", "seq_len_kv"}


@pytest.mark.parametrize(
    ("arrays", "code"),
    [
        ({"q": np.zeros((53, 2, 32), np.float16)}, "GJ614"),
        ({"o": np.zeros(54 * 64 - 1, np.float16)}, "GJ614"),
        ({"q": np.zeros((2, 54, 32), np.float16).swapaxes(0, 1)}, "GJ708"),
        ({"q_offset": np.array([0, 5, 37, 54], np.int32)}, "GJ612"),
        ({"seq_len_kv": np.array([5, 33, 17], np.int32)}, "GJ616"),
    ],
)
def test_offsets_and_lengths_on_the_device_are_read_back_and_held_against_the_buffers(arrays, code):
    with pytest.raises(RunError, match=code):
        stage(RAGGED, **arrays)


def test_only_index_inputs_are_read_back():
    assert {t.name for t in index_inputs(resolved("sdpa_paged"))} == {
        "seq_len_q",
        "seq_len_kv",
        "k_table",
        "v_table",
    }
    assert index_inputs(resolved("matmul_int8")) == set()


def test_an_output_must_not_lie_over_another_operand():
    memory = np.zeros((3, 4, 16), np.float32)
    with pytest.raises(RunError, match=r'"out".* would be written over "x"'):
        stage("pointwise_neg", x=memory[:2], out=memory[1:])
    assert stage("pointwise_add", x=memory[:2], y=memory[:2]).total == 512


def test_our_buffers_are_aligned_and_apart():
    staging = stage("sdpa_backward_ragged")
    ranges = sorted((staging.address(t, 512), padded_size(t, staging.sizes[t])) for t in staging.ours)
    assert all(start % 256 == 0 for start, _ in ranges)
    assert all(start + room <= following for (start, room), (following, _) in itertools.pairwise(ranges))
    assert sum(ranges[-1]) <= 512 + staging.total


@pytest.mark.parametrize(
    "stream",
    [
        7,
        SimpleNamespace(cuda_stream=7),
        SimpleNamespace(ptr=7),
        SimpleNamespace(native_handle=7),
        SimpleNamespace(__cuda_stream__=lambda: (0, 7)),
    ],
)
def test_a_stream_may_be_of_any_library(stream):
    assert stream_handle(stream) == 7


def test_what_is_no_stream_is_named():
    with pytest.raises(TypeError, match="stream must be a CUDA stream or its handle, not str"):
        stream_handle("cuda")


def test_a_scalar_that_is_changed_in_place_changes_the_arguments():
    staging, alpha = stage("scalar_by_value"), np.array([0.3], np.float32)
    before = staging.arguments(512)
    scalars = HostScalars(identify(staging.graph), {named(staging.graph)["alpha"]: alpha}, before)
    assert scalars.arguments() is before
    alpha[0] = -0.0
    changes = set(scalars.arguments().caller) ^ set(before.caller)
    assert changes == {np.float32(0.3).tobytes(), np.float32(-0.0).tobytes()}


def test_kernel_parameters_point_at_pointers_and_at_the_bytes_of_scalars():
    places = (Place("caller", 0, 8), Place("caller", 1), Place("constant", 0), Place("workspace", 0, 256))
    step = KernelStep((), "", b"", "", (1, 1, 1), (1, 1, 1), (*places, Place("ragged", 0)))
    operands = Operands(Program((step,), "", 512, (b"\x07",), ()), Arguments((2**40, b"\x05\x01"), (64,)), 4096)
    values = [ctypes.c_uint64.from_address(address).value for address in operands.parameters(step)]
    assert (values, operands.scratch) == ([2**40 + 8, 0x105, 7, 4352, 64], 4608)


@pytest.fixture
def executable():
    """The module needs the gpu extra's bindings, but no driver."""
    from graphjson._backends.cudnn.launch import executable

    return executable


@pytest.mark.cudnn
def test_a_call_is_recorded_when_it_comes_again_and_only_that_call_replays_it(executable):
    recorded = []
    replays = executable.ReplayCache(lambda key: recorded.append(key) or f"graph {len(recorded)}", pytest.fail)
    first, moved, rescaled = Arguments((16, b"a")), Arguments((32, b"a")), Arguments((16, b"b"))
    calls = [first, first, moved, rescaled, first, rescaled]
    assert [replays.find(call) for call in calls] == [None, "graph 1", None, None, "graph 1", "graph 2"]
    assert recorded == [first, rescaled]


@pytest.mark.cudnn
def test_every_recording_is_destroyed_once_and_the_least_recent_first(executable):
    destroyed = []
    replays = executable.ReplayCache(lambda key: key, destroyed.append)
    for key in range(1, executable.REPLAY_CAPACITY + 2):
        for call in (key, key, 1):
            replays.find(call)
    assert destroyed == [2]
    replays.shrink(0)
    assert sorted(destroyed) == list(range(1, executable.REPLAY_CAPACITY + 2))


@pytest.mark.cudnn
def test_a_program_that_cannot_be_recorded_is_tried_once(executable):
    attempts = []
    replays = executable.ReplayCache(attempts.append, pytest.fail)
    assert [replays.find(key) for key in "aaabb"] == [None] * 5
    assert attempts == ["a"]


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_share_a_byte(seed):
    rng = random.Random(seed)
    firsts = [rng.randrange(20) for _ in range(30)]
    lifetimes = {n: Lifetime(first, first + rng.randrange(5), rng.randint(1, 2000)) for n, first in enumerate(firsts)}
    offsets, total = place_buffers(lifetimes)
    for step in range(25):
        alive = sorted((offsets[n], life.size) for n, life in lifetimes.items() if life.first <= step <= life.last)
        assert all(
            start + size <= following for (start, size), (following, _) in itertools.pairwise([*alive, (total, 0)])
        )
    assert total < sum(life.size for life in lifetimes.values())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("matmul_half", 2 * 2 * 16 * 32 * 64),
        ("conv_fprop_grouped", 2 * (2 * 16 * 7 * 7) * (8 * 3 * 3)),
        ("sdpa", 4 * 2 * 2 * 32 * 32 * 32),
        ("sdpa_backward", 10 * 2 * 2 * 32 * 32 * 32),
        ("sdpa_sliding_window", 4 * 2 * 2 * 32 * (21 + 26 * 7)),
        (RAGGED, 4 * 2 * 32 * sum(n * (n + 1) // 2 for n in (5, 32, 17))),
        ("pointwise_add", 128),
    ],
)
def test_operations_are_counted(name, count):
    graph = resolved(name)
    assert operations(graph, recorded_inputs(graph, name)) == count


def test_traffic_counts_the_tokens_that_are_there():
    graph = resolved(RAGGED)
    assert traffic(graph, recorded_inputs(graph, RAGGED)) == 4 * 54 * 64 * 2 + (4 + 3 + 3) * 4
