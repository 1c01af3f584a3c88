"""Start-up, calls, tuning and generated kernels, beside cudnn-frontend in the same run.

Start-up needs only a device profile. The rest needs a GPU, and without one is reported as not measured.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import graphjson
from benchmarks.cpu import Row, interleaved, median_round
from benchmarks.documents import FIXTURES
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.program import CudnnStep
from graphjson._backends.cudnn.frontend.libraries import missing_gpu, missing_installation, versions
from graphjson._backends.cudnn.frontend.targets import Target, load_target
from graphjson._backends.cudnn.launch.operands import Operands
from graphjson._backends.cudnn.provider import CudnnProvider
from graphjson._backends.cudnn.storage.cache import Cache
from graphjson._backends.cudnn.storage.programs import obtain
from graphjson._backends.interface import Options
from graphjson._inputs.random_inputs import random_inputs
from graphjson._verify import resolve

_SMALL, _LARGE, _CACHE_HIT, _COPY = 0.3, 1.03, 1 / 30, 1 / 0.8
_Recipe = Callable[[], graphjson.Graph]


def attention(*dim: int) -> graphjson.Graph:
    graph = graphjson.Graph(io_data_type="HALF")
    q, k, v = (graph.tensor(dim, name) for name in "qkv")
    graph.output(graph.sdpa(q, k, v, attn_scale=dim[3] ** -0.5, use_causal_mask=True)[0], "o")
    return graph


def linear(rows: int, width: int) -> graphjson.Graph:
    graph = graphjson.Graph(io_data_type="HALF")
    weights = graph.tensor([1, width, width], "w", stride=[width * width, 1, width])
    product = graph.matmul(graph.tensor([1, rows, width], "x"), weights)
    graph.output(graph.gelu(product + graph.tensor([1, 1, width], "bias")), "y")
    return graph


def rms_norm(rows: int, width: int) -> graphjson.Graph:
    graph = graphjson.Graph(io_data_type="HALF")
    x, scale = graph.tensor([1, rows, width], "x"), graph.tensor([1, 1, width], "scale")
    graph.output(graph.rmsnorm(x, scale, epsilon=1e-5)[0], "y")
    return graph


def feed_forward_block() -> graphjson.Graph:
    return graphjson.load(FIXTURES / "graphs/feed_forward_block.json")


def broadcast_product() -> graphjson.Graph:
    graph = graphjson.Graph()
    graph.output(graph.tensor([64, 1024, 1024], "x") * graph.tensor([1, 1, 1024], "y"), "z")
    return graph


def concatenation() -> graphjson.Graph:
    graph = graphjson.Graph()
    graph.output(graph.concatenate([graph.tensor([32, 1024, 1024], name) for name in "xy"], axis=0), "z")
    return graph


#: Each graph that cuDNN takes whole, with the most of the frontend's time per call that it may take.
CALLS: dict[str, tuple[_Recipe, float]] = {
    "causal attention [2,4,64,64]": (partial(attention, 2, 4, 64, 64), _SMALL),
    "matmul, bias, GELU 64×256×256": (partial(linear, 64, 256), _SMALL),
    "causal attention [4,32,4096,128]": (partial(attention, 4, 32, 4096, 128), _LARGE),
    "matmul, bias, GELU 4096³": (partial(linear, 4096, 4096), _LARGE),
    "RMS norm 16384×4096": (partial(rms_norm, 16384, 4096), _LARGE),
}
START_UP = {name: recipe for name, (recipe, _) in CALLS.items()} | {"feed-forward block, split": feed_forward_block}
TUNED: dict[str, _Recipe] = {
    "causal attention [2,4,64,64]": partial(attention, 2, 4, 64, 64),
    "matmul, bias, GELU 64×4096×4096": partial(linear, 64, 4096),
}
KERNELS: dict[str, _Recipe] = {"broadcast product": broadcast_product, "concatenation": concatenation}


def start_up(recipe: _Recipe, target: Target) -> tuple[float, float]:
    """Returns the milliseconds from a graph to its plans: through the cache, and by building them."""
    graph = recipe()
    with tempfile.TemporaryDirectory() as folder:
        jobs = (partial(_plans, graph, target, cache) for cache in (Cache(Path(folder), 2**30), None))
        return interleaved(*jobs, clock=perf_counter)


def _plans(graph: graphjson.Graph, target: Target, cache: Cache | None) -> object:
    return obtain(identify(resolve(graph)), target, cache)


class _Bound:
    """A graph's buffers on the GPU, with random data, and the ways to launch on them."""

    def __init__(self, recipe: _Recipe) -> None:
        self.graph = recipe()
        resolved = resolve(self.graph)
        self.session = CudnnProvider().start(resolved, Options(cache=False))
        self.device = self.session.device
        self.buffers = self.session.prepare(random_inputs(resolved, {}, agreeing=False), {})

    def ours(self, tune: bool = False) -> Callable[[], None]:
        resolved = self.session.graph
        inputs, outputs = ({t.uid: self.buffers.lend(t) for t in side} for side in (resolved.inputs, resolved.outputs))
        plan = graphjson.compile(self.graph, backend="cudnn", tune=tune, cache=False)
        return plan.bind(inputs, outputs, stream=self.device.stream)

    def frontends(self) -> Callable[[], None]:
        """Returns a call of `pygraph.execute`, on the same engine and the same buffers."""
        import cudnn

        from graphjson._backends.cudnn.launch.memory import Memory

        (step,) = self.session.program.steps
        assert isinstance(step, CudnnStep)
        handle = cudnn.create_handle()
        cudnn.set_stream(handle, self.device.stream)
        pygraph = cudnn.pygraph(handle=handle)
        pygraph.deserialize(handle, step.plan.serialize())
        self.workspace = Memory(self.device, step.plan.workspace_size)
        self.operands = Operands(self.session.program, self.buffers.arguments, self.workspace.address)
        addresses = {uid: self.operands.address(place) for uid, place in step.operands.items()}
        return partial(pygraph.execute, addresses, self.workspace.address, handle=handle)

    def copy(self) -> Callable[[], Any]:
        """Returns a device-to-device copy of as many bytes as the graph writes."""
        from cuda.bindings import driver

        from graphjson._backends.cudnn.launch.device import checked
        from graphjson._backends.cudnn.launch.memory import Memory

        size = sum(self.buffers.staging.sizes[tensor] for tensor in self.session.graph.outputs)
        source, target = Memory(self.device, size), Memory(self.device, size)
        return lambda: checked(driver.cuMemcpyDtoDAsync(target.address, source.address, size, self.device.stream))


def per_call(recipe: _Recipe, *ways: Callable[[_Bound], Callable[[], object]]) -> tuple[float, float]:
    """Returns the microseconds of each of two ways to launch, between CUDA events."""
    bound = _Bound(recipe)
    with bound.device, bound.session, bound.buffers:
        launches = [way(bound) for way in ways]
        return median_round(lambda: tuple(bound.device.median_seconds(launch) * 1e6 for launch in launches))


def block_beside_pytorch(tokens: int = 8192, hidden: int = 4096) -> tuple[float, float]:
    """Returns the microseconds of the packed Llama block, and of the same block in eager PyTorch on the same arrays."""
    import torch

    from benchmarks.eager import llama_block
    from examples import packed_llama_block as example
    from graphjson._backends.cudnn.launch.device import open_device

    lengths, heads = [tokens // 2, tokens // 4, tokens // 8, tokens // 8], hidden // 128
    graph = example.build(tokens, len(lengths), max(lengths), hidden, heads, max(1, heads // 4), hidden * 7 // 2)
    arrays, inputs = example.random_weights(graph) | example.random_batch(graph, lengths), {}
    for tensor in graph.inputs:
        dtype = {"BFLOAT16": torch.bfloat16, "FLOAT": torch.float32, "INT32": torch.int32}[tensor.data_type]
        inputs[tensor.name] = torch.empty_strided(tensor.dim, tensor.stride, dtype=dtype, device="cuda")
        inputs[tensor.name].copy_(torch.from_numpy(arrays[tensor.name]))
    with (
        open_device() as device,
        graphjson.compile(graph, backend="cudnn") as plan,
        torch.cuda.stream(torch.cuda.ExternalStream(device.stream)),
    ):
        ways = plan.bind(inputs, {"y": torch.empty_like(inputs["x"])}), partial(llama_block, inputs, lengths)
        return median_round(lambda: tuple(device.median_seconds(launch) * 1e6 for launch in ways))


def _on_gpu(work: str, target: float | None, recipe: _Recipe, *ways: Callable[[_Bound], Any]) -> Row | str:
    if missing_gpu():
        return f"| {work} | not measured | not measured | | {'none' if target is None else f'{target:g}'} |"
    ours, beside = per_call(recipe, *ways)
    return Row(work, ours, beside, "µs", target)


def rows(target: Target) -> Iterator[Row | str]:
    for name, recipe in START_UP.items():
        hit, build = start_up(recipe, target)
        yield Row(f"Cache hit beside building, {name}", hit, build, "ms", round(_CACHE_HIT, 3))
    for name, (recipe, most) in CALLS.items():
        yield _on_gpu(f"Bound call beside `pygraph.execute`, {name}", most, recipe, _Bound.ours, _Bound.frontends)
    for name, recipe in TUNED.items():
        yield _on_gpu(f"Tuned beside first choice, {name}", None, recipe, partial(_Bound.ours, tune=True), _Bound.ours)
    for name, recipe in KERNELS.items():
        yield _on_gpu(f"Generated kernel beside a copy, {name} of 256 MB", _COPY, recipe, _Bound.ours, _Bound.copy)
    work = "Packed Llama block beside eager PyTorch, 8,192 tokens of width 4,096"
    if missing_gpu() or not find_spec("torch"):
        yield f"| {work} | not measured | not measured | | none |"
    else:
        yield Row(work, *block_beside_pytorch(), "µs", None)


def main() -> None:
    # NVIDIA's own cache of compiled kernels would make every build but the first a hit.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    if missing := missing_installation():
        print(f"The GPU figures were not measured: {missing}")
    elif missing := missing_gpu():
        _report(load_target("h100"), f"its device profile; {missing}")
    else:
        from graphjson._backends.cudnn.launch.device import open_device

        with open_device() as device:
            _report(device.target, device.target.provenance)


def _report(target: Target, remark: str) -> None:
    print(f"{target.name} ({remark}); {', '.join(' '.join(pair) for pair in versions().items())}\n")
    print("| Work | graphjson | Beside | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows(target):
        print(row, flush=True)


if __name__ == "__main__":
    main()
