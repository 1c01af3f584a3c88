"""Times a training step under `capture`, beside the plain step and beside `detect_anomaly`.

    python -m benchmarks.capture [ROUNDS]

It needs PyTorch, transformers and timm, and runs in FLOAT on one CPU thread. The time is this process's processor
time, which leaves out the judge's. With `check`, one of four timed steps writes out its calls to be judged.
"""

import contextlib
import statistics
import sys
import tempfile
import time
import timeit
import warnings

import torch

import graphjson
from benchmarks import models
from graphjson._show.listing import table

#: The options and the target of each way to watch.
MODES = {"graphs": ({}, 1.03), "nonfinite": ({"tensors": "nonfinite"}, 1.10), "check": ({"check": True}, 1.15)}


def _seconds(step: models.Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def _ratios(step: models.Step, context: contextlib.AbstractContextManager[object], rounds: int) -> list[float]:
    """Plain steps come before and after the block, whose first step saves the graphs and is not timed."""
    before = [_seconds(step) for _ in range((rounds + 1) // 2)]
    with context:
        step()
        watched = [_seconds(step) for _ in range(rounds)]
    plain = before + [_seconds(step) for _ in range(rounds // 2)]
    return [min(watched) / min(plain), statistics.mean(watched) / statistics.mean(plain), min(plain)]


def _microseconds(context: contextlib.AbstractContextManager[object]) -> str:
    """Times tiny calls. A step on a GPU that waits for the host pays this for each call."""
    convolution, x = torch.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 8, 8)
    calls = lambda: convolution(x), lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x)
    with context:
        best = [min(timeit.repeat(call, timer=time.process_time, number=1000, repeat=3)) for call in calls]
    return f"convolution {best[0] * 1000:.0f} µs, attention {best[1] * 1000:.0f} µs"


def main(rounds: int = 4) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    rows = [["model", "watching", "plain step, s", "fastest steps", "mean steps", "target"]]
    for name, make in (("SmolLM2-135M", models.llama), ("ResNet-18", models.resnet)):
        (step := make(torch.float32, pretrained=True))()
        for mode, (options, target) in {**MODES, "detect_anomaly": (None, None)}.items():
            with tempfile.TemporaryDirectory() as folder:
                context = torch.autograd.detect_anomaly() if options is None else graphjson.capture(folder, **options)
                fastest, mean, plain = _ratios(step, context, rounds)
            verdict = f"{target}, {'met' if fastest <= target else 'missed'}" if target else ""
            rows.append([name, mode, f"{plain:.2f}", f"{fastest:.3f}", f"{mean:.3f}", verdict])
    print(*table(rows), sep="\n")
    print(f"one call, plain: {_microseconds(contextlib.nullcontext())}")
    for mode in ("graphs", "nonfinite"):
        with tempfile.TemporaryDirectory() as folder:
            print(f"one call, {mode}: {_microseconds(graphjson.capture(folder, **MODES[mode][0]))}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
