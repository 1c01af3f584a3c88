"""Launches a few built-in graphs on this machine's GPU, and compares each with the reference."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from graphjson._arrays.rounding import Arrays
from graphjson._backends.cudnn.launch.session import CudnnSession
from graphjson._backends.errors import CudaError, InstallationError
from graphjson._backends.interface import Options
from graphjson._builder.graph import Graph
from graphjson._debug.trial import Judging, Trial, run_trial
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Tensor
from graphjson._verify import resolve

RowStatus = Literal["passed", "FAILED", "refused", "not run"]


class Row(NamedTuple):
    name: str
    #: `refused` means that this GPU or this cuDNN does not take the graph, which is not a failure.
    status: RowStatus
    seconds: float
    detail: str


def _packed_sequences(graph: Graph, *names: str) -> list[Tensor]:
    """Declares the lengths of three sequences, and then a ragged tensor of each name."""
    lengths, offsets = graph.tensor([3], "lengths", data_type="INT32"), graph.tensor([4], "offsets", data_type="INT32")
    return [lengths, *(graph.tensor([3, 4, 160, 64], name, layout="BSHD", ragged_offset=offsets) for name in names)]


def _attention_forward(graph: Graph) -> None:
    lengths, q, k, v = _packed_sequences(graph, "q", "k", "v")
    o, _ = graph.sdpa(q, k, v, attn_scale=0.125, use_causal_mask=True, seq_len_q=lengths, seq_len_kv=lengths)
    graph.output(o, "o")


def _attention_backward(graph: Graph) -> None:
    lengths, q, k, v, o, do = _packed_sequences(graph, "q", "k", "v", "o", "do")
    offsets = graph.tensor([4], "stats_offsets", data_type="INT32")
    stats = graph.tensor([*q.dim[:3], 1], "stats", data_type="FLOAT", layout="BSHD", ragged_offset=offsets)
    gradients = graph.sdpa_backward(
        q, k, v, o, do, stats, attn_scale=0.125, use_causal_mask=True, seq_len_q=lengths, seq_len_kv=lengths
    )
    for gradient, name in zip(gradients, ("dq", "dk", "dv"), strict=True):
        graph.output(gradient, name)


def _convolution(graph: Graph) -> None:
    x, w = graph.tensor([4, 32, 14, 14], "x", layout="NHWC"), graph.tensor([64, 32, 3, 3], "w", layout="NHWC")
    graph.output(graph.conv_fprop(x, w, padding=1), "y")


def _matmul(graph: Graph) -> None:
    graph.output(graph.tensor([2, 64, 128], "a") @ graph.tensor([2, 128, 96], "b"), "c")


def _norm(graph: Graph) -> None:
    scale, bias = (graph.tensor([1, 256, 1, 1], name) for name in ("scale", "bias"))
    graph.output(graph.layernorm(graph.tensor([64, 256, 1, 1], "x"), scale, bias, epsilon=1e-5)[0], "y")


def _split_graph(graph: Graph) -> None:
    """Builds a matmul for cuDNN, with generated kernels that scale before it and take the mean after it."""
    scaled = graph.mul(graph.tensor([2, 64, 128], "x"), graph.tensor([1, 1, 128], "scale"), data_type="HALF")
    product = scaled @ graph.tensor([2, 128, 96], "w")
    graph.output(graph.reduction(graph.abs(product), mode="AVG", dim=[2, 64, 1]), "mean")


#: How to build each graph, and how often to launch it. From the second launch on, a call is replayed.
_CASES: dict[str, tuple[Callable[[Graph], None], int]] = {
    "matmul": (_matmul, 1),
    "convolution": (_convolution, 1),
    "layer norm": (_norm, 1),
    "ragged attention": (_attention_forward, 1),
    "ragged attention, backward": (_attention_backward, 1),
    "split graph": (_split_graph, 1),
    "replay as a CUDA graph": (_split_graph, 3),
}
NAMES = tuple(_CASES)


def self_test() -> Iterator[Row]:
    has_faulted = False
    for name, (build, launches) in _CASES.items():
        if has_faulted:
            yield Row(name, "not run", 0, "the failure above left the GPU unusable for this process")
            continue
        began = time.perf_counter()
        build(built := Graph(io_data_type="HALF"))
        graph, launch = resolve(built), partial(_launch, launches=launches)
        try:
            trial = run_trial(graph, random_inputs(graph, {}), Options(cache=False), Judging(), launch=launch)
            (status, detail), has_faulted = _verdict(trial), trial.has_spoilt_the_gpu()
        except InstallationError as error:
            status, detail = "FAILED", str(error)
        yield Row(name, status, time.perf_counter() - began, detail)


def _launch(session: CudnnSession, inputs: Arrays, poison: bool, launches: int) -> Arrays:
    with session.device, session.prepare(inputs, {}, poison=poison) as buffers:
        for _ in range(launches):
            buffers.poison_outputs()
            outputs = session.execute(buffers)
    if session.executable.replay_count != launches - 1:
        raise CudaError(f"the call could not be recorded: {session.executable.replay_failure}")
    return outputs


def _verdict(trial: Trial) -> tuple[RowStatus, str]:
    if trial.refusal:
        return "refused", trial.refusal.findings[0].message
    if trial.failure:
        return "FAILED", str(trial.failure)
    worst = max(trial.verdict().outputs.values(), key=lambda found: (not found.matches, found.error))
    detail = f"error {worst.error:.1e}, tolerance {worst.tolerance:.0e}" if worst.matches else str(worst)
    return "passed" if worst.matches else "FAILED", f"{worst.name}: {detail}"
