"""Times the reference and checks beside PyTorch in float64 on the CPU. It needs PyTorch.

Both sides have one thread and run back to back. Times are CPU times, and a row shows the round with the median ratio.
PyTorch is given float64 tensors; graphjson is given 16-bit arrays, and its time includes converting and rounding them.
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

import graphjson
from tests.compare import workloads

Job = Callable[[], object]
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _prepared(graph: graphjson.Graph) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    inputs = graphjson.random_inputs(graph)
    return inputs, {name: torch.from_numpy(array.astype(np.float64)) for name, array in inputs.items()}


def attention(
    dim: tuple[int, ...], *, backward: bool = False, causal: bool = True, sample: bool | None = None
) -> tuple[Job, Job]:
    """Times the reference, or with `sample` a check of PyTorch's result."""
    graph = workloads.attention(dim, backward=backward, use_causal_mask=causal)
    inputs, t = _prepared(graph)

    def theirs() -> object:
        if backward:
            return _FLASH_BACKWARD(t["do"], t["q"], t["k"], t["v"], t["o"], t["stats"][..., 0], 0.0, causal)
        return _FLASH(t["q"], t["k"], t["v"], is_causal=causal)

    if sample is None:
        return lambda: workloads.reference(graph, inputs), theirs
    names = ("dq", "dk", "dv") if backward else ("o",)
    got = {name: result.bfloat16() for name, result in zip(names, theirs(), strict=False)}
    if not backward:  # a real kernel's errors decide how many rows need float64
        got = {"o": _FLASH(*(t[name].bfloat16() for name in "qkv"), is_causal=causal)[0]}
    return lambda: graphjson.compare(graph, got, inputs=inputs, sample=sample).assert_matches(), theirs


def other(graph: graphjson.Graph, theirs: Callable[..., object]) -> tuple[Job, Job]:
    inputs, tensors = _prepared(graph)
    return lambda: workloads.reference(graph, inputs), lambda: theirs(**tensors)


def checked(graph: graphjson.Graph, theirs: Callable[..., torch.Tensor]) -> tuple[Job, Job]:
    """Times a check of PyTorch's 16-bit result, since a real kernel's errors decide how many rows need float64."""
    inputs, tensors = _prepared(graph)
    narrow = {name: tensor.to(getattr(torch, inputs[name].dtype.name)) for name, tensor in tensors.items()}
    got = {graph.outputs[0].name: theirs(**narrow)}
    return lambda: graphjson.compare(graph, got, inputs=inputs).assert_matches(), lambda: theirs(**tensors)


def many_outputs(count: int) -> Job:
    graph = graphjson.Graph(io_data_type="BFLOAT16")
    for n in range(count):
        graph.output(graph.relu(graph.tensor([1, 8, 8], f"x{n}")), f"y{n}")
    got = workloads.reference(graph, inputs := graphjson.random_inputs(graph))
    return lambda: graphjson.compare(graph, got, inputs=inputs).assert_matches()


def on_two_cores_and_one() -> tuple[Job, Job]:
    job = attention((1, 4, 8192, 128), sample=False)[0]

    def on(cores: int) -> None:
        with threadpool_limits(cores, "blas"):
            job()

    return lambda: on(2), lambda: on(1)


def _rows(sampled: tuple[int, ...], data_type: str) -> dict[str, tuple[float, Callable[[], tuple[Job, Job]]]]:
    long, short = (1, 2, 8192, 128), (2, 8, 1024, 64)
    return {
        f"Causal attention {list(long)}": (1.3, lambda: attention(long)),
        f"Causal attention {list(long)}, backward": (1.3, lambda: attention(long, backward=True)),
        f"Attention {list(short)}, no mask": (1.3, lambda: attention(short, causal=False)),
        f"Attention {list(short)}, no mask, backward": (1.3, lambda: attention(short, backward=True, causal=False)),
        "Convolution [32, 64, 56, 56], 64 filters of 3×3": (
            1.5,
            lambda: other(
                workloads.convolution([32, 64, 56, 56], 64, data_type), lambda x, w: functional.conv2d(x, w, padding=1)
            ),
        ),
        "Matmul 2048³, bias, GELU": (
            1.5,
            lambda: other(
                workloads.matmul(2048, 2048, 2048, data_type, gelu=True),
                lambda a, b, bias: functional.gelu(a @ b + bias),
            ),
        ),
        "RMS norm 8192×4096": (
            1.5,
            lambda: other(
                workloads.norm(8192, 4096, data_type), lambda x, scale: functional.rms_norm(x, [4096], scale[0], 1e-5)
            ),
        ),
        f"Full check of causal attention {list(long)}": (0.55, lambda: attention(long, sample=False)),
        "Attention's full check on two cores, beside one, in elapsed time": (0.6, on_two_cores_and_one),
        "Full check of matmul 2048³": (
            0.55,
            lambda: checked(workloads.matmul(2048, 2048, 2048, data_type), lambda a, b: a @ b),
        ),
        "Full check of convolution [32, 64, 56, 56]": (
            0.55,
            lambda: checked(
                workloads.convolution([32, 64, 56, 56], 64, data_type), lambda x, w: functional.conv2d(x, w, padding=1)
            ),
        ),
        "Full check of 3,000 outputs, beside 300": (12, lambda: (many_outputs(3000), many_outputs(300))),
        f"Sampled check of causal attention {list(sampled)}": (0.125, lambda: attention(sampled, sample=True)),
        f"Sampled check of causal attention {list(sampled)}, backward": (
            0.125,
            lambda: attention(sampled, backward=True, sample=True),
        ),
    }


def _seconds(job: Job, clock: Callable[[], float]) -> float:
    start = clock()
    job()
    return clock() - start


def _print_row(name: str, ours: float, theirs: float, target: float) -> None:
    verdict = "met" if ours <= target * theirs else "**missed**"
    print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.3f} | {target}, {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="sample [4, 32, 8192, 128], which takes 15 minutes and 16 GB"
    )
    parser.add_argument("--only", default="", metavar="WORDS", help="time only the rows whose names hold these words")
    parser.add_argument(
        "--type", default="BFLOAT16", choices=["BFLOAT16", "HALF"], help="of the work other than attention"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}, NumPy {np.__version__}\n")
    print("| Work | graphjson | Beside | Ratio | Target |\n|---|---|---|---|---|")
    for name, (target, prepare) in _rows(
        (4, 32, 8192, 128) if arguments.full else (1, 4, 8192, 128), arguments.type
    ).items():
        if arguments.only in name:
            jobs, clock = prepare(), time.perf_counter if "elapsed" in name else time.process_time
            rounds = [[_seconds(job, clock) for job in jobs] for _ in range(arguments.rounds)]
            rounds.sort(key=lambda pair: pair[0] / pair[1])
            _print_row(name, *rounds[len(rounds) // 2], target)


if __name__ == "__main__":
    main()
