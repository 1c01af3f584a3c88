"""Measures the criterion on a pretrained model's attention, beside `assert_close` and FlashAttention's rule.

    python -m benchmarks.criterion [MODEL ...]

It needs PyTorch and transformers, and no GPU. docs/reference/criterion.md explains the method and has the results.
"""

import argparse
import pydoc_data.topics
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import transformers

import graphjson
from graphjson._show.listing import table
from tests.compare import workloads

Tensors = dict[str, torch.Tensor]
TYPES = {"BFLOAT16": torch.bfloat16, "HALF": torch.float16}
FORWARD, BACKWARD = ("o",), ("dq", "dk", "dv")
#: English text that every Python has.
TEXT = pydoc_data.topics.topics["execmodel"]
LOSS_SCALE, TILE, RATE = 1024, 64, 0.1


def layers(name: str, tokens: int) -> list[Tensors]:
    """Returns Q, K, V and dO of each layer, from one training step in FLOAT."""
    found = []

    def attend(module: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
        o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        found.append(layer := {"q": q.detach(), "k": k.detach(), "v": v.detach()})
        o.register_hook(lambda gradient: layer.update(do=gradient * LOSS_SCALE))
        return o.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("recorded", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="recorded", dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[: 10 * tokens], return_tensors="pt").input_ids
    model.eval()(ids[:, :tokens], labels=ids[:, :tokens]).loss.backward()
    return found


def differentiated(x: Tensors, attend: Any) -> Tensors:
    q, k, v = (x[name].clone().requires_grad_() for name in "qkv")
    group = q.shape[1] // k.shape[1]
    o = attend(q, k, v, group)
    o.backward(x["do"])
    return {"o": o.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}


def eager(x: Tensors) -> Tensors:
    """Plain PyTorch in the operands' type. In 16 bits it is the baseline of FlashAttention's rule."""

    def attend(q: Any, k: Any, v: Any, group: int) -> torch.Tensor:
        scores = q / q.shape[-1] ** 0.5 @ k.repeat_interleave(group, 1).mT
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.repeat_interleave(group, 1)

    return differentiated(x, attend)


def pytorch(x: Tensors, backend: Any, rate: float = 0) -> Tensors:
    options = {"is_causal": True, "enable_gqa": True, "dropout_p": rate}
    with torch.nn.attention.sdpa_kernel(backend):
        return differentiated(
            x, lambda q, k, v, _: torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        )


def fused(x: Tensors, fault: str = "", keep: Any = 1.0) -> Tensors:
    """Rounds as a fused kernel does: P, dS and the results, and nothing else. `keep` multiplies P, as dropout does."""
    narrow, group = x["q"].dtype, x["q"].shape[1] // x["k"].shape[1]
    q, do = x["q"].float(), x["do"].float()
    k, v = (x[name].float().repeat_interleave(group, 1) for name in "kv")
    scale = q.shape[-1] ** -0.5 * (1.05 if fault == "scale 5% large" else 1)
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(2 if fault == "mask off by one" else 1)
    p = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
    weights = (p * keep).to(narrow).float()
    o = (weights @ v).to(narrow)
    ds = (p * (do @ v.mT * keep - (do * o.float()).sum(-1, keepdim=True))).to(narrow).float()
    dk, dv = (each.unflatten(1, (-1, group)).sum(2) for each in (ds.mT @ q * scale, weights.mT @ do))
    return {"o": o, "dq": (ds @ k * scale).to(narrow), "dk": dk.to(narrow), "dv": dv.to(narrow)}


def spoilt(outputs: Tensors, change: Any, rows: int) -> Iterator[Tensors]:
    """Yields each output in turn with one row or tile changed, at a random place."""
    for name, output in outputs.items():
        head, start = (int(torch.randint(n, ())) for n in (output.shape[1], output.shape[2] // rows))
        wrong = output.clone()
        wrong[0, head, start * rows : (start + 1) * rows] = change(output[0, head], start * rows, rows)
        yield {name: wrong}


def ours(x: Tensors, got: Tensors, own_o: torch.Tensor, data_type: str, rate: float = 0) -> str:
    """Backward, the dump holds the kernel's own O, as a user's does."""
    shape = {"kv_heads": x["k"].shape[1], "backward": "o" not in got, "rate": rate, "use_causal_mask": True}
    graph = workloads.attention(tuple(x["q"].shape), data_type, **shape)
    dump = x | {"o": own_o, "seed": 0, "offset": 0} | got
    return graphjson.compare(graph, dump, only=list(got), trust_inputs=True).status


def others(got: Tensors, exact: Tensors, baseline: Tensors) -> tuple[bool, bool]:
    """Returns whether `assert_close` passes, and whether no error is above twice the baseline's largest."""
    try:
        torch.testing.assert_close(got, {name: exact[name].to(each.dtype) for name, each in got.items()})
        is_close = True
    except AssertionError:
        is_close = False
    errors = ([(each[name].double() - exact[name]).abs().max() for each in (got, baseline)] for name in got)
    return is_close, all(error <= 2 * allowed for error, allowed in errors)


def directions(outputs: Tensors) -> Iterator[tuple[str, Tensors]]:
    for direction, names in (("forward", FORWARD), ("backward", BACKWARD)):
        yield direction, {name: outputs[name] for name in names}


CHANGES = {
    "zeroed": lambda head, start, rows: 0,
    "stale": lambda head, start, rows: head.roll(head.shape[0] // 2, 0)[start : start + rows],
    "10% large": lambda head, start, rows: 1.1 * head[start : start + rows],
}


def runs(x: Tensors) -> Iterator[tuple[str, Tensors, torch.Tensor]]:
    """Yields the name of each case, the outputs to judge, and the kernel's O."""
    backends, sound = torch.nn.attention.SDPBackend, fused(x)
    for outputs in (sound, pytorch(x, backends.FLASH_ATTENTION), pytorch(x, backends.MATH)):
        yield from ((f"sound, {direction}", got, outputs["o"]) for direction, got in directions(outputs))
    for fault in ("scale 5% large", "mask off by one"):
        yield from ((fault, got, sound["o"]) for _, got in directions(fused(x, fault)))
    for words, change in CHANGES.items():
        yield from ((f"one row {words}", got, sound["o"]) for got in spoilt(sound, change, 1))


def dropout_runs(x: Tensors, seeds: int) -> Iterator[tuple[str, Tensors, torch.Tensor]]:
    for _ in range(seeds):
        sound = pytorch(x, torch.nn.attention.SDPBackend.MATH, RATE)
        yield from ((f"sound, {direction}", got, sound["o"]) for direction, got in directions(sound))
    for words in ("zeroed", "stale"):
        yield from ((f"{TILE} rows {words}", got, sound["o"]) for got in spoilt(sound, CHANGES[words], TILE))
    draws = torch.rand(*x["q"].shape[:3], x["k"].shape[2])
    repeated = draws[:, :, ::4].repeat_interleave(4, 2)
    for case, keep in (
        ("sound, each draw in 4 rows", (repeated >= RATE) / (1 - RATE)),
        ("no 1/(1-p)", (draws >= RATE).float()),
        ("no dropout", 1.0),
        ("rate 0.2", (draws >= 0.2) / 0.8),
        ("rate 2/16", (draws >= 2 / 16) / (14 / 16)),
    ):
        outputs = fused(x, keep=keep)
        yield from ((f"{case}, {direction}", got, outputs["o"]) for direction, got in directions(outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--layers", type=int, default=6, help="of each model, spread over its depth")
    parser.add_argument("--seeds", type=int, default=3, help="of sound dropout, for each layer and type")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    plain, dropout = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for name in arguments.models:
        found = layers(name, arguments.tokens)
        for layer, (data_type, narrow) in product(found[:: -(-len(found) // arguments.layers)], TYPES.items()):
            x = {key: each.to(narrow).contiguous() for key, each in layer.items()}
            exact, baseline = eager({key: each.double() for key, each in x.items()}), eager(x)
            for case, got, own_o in runs(x):
                is_close, is_within = others(got, exact, baseline)
                plain[case].update({"runs": 1, ours(x, got, own_o, data_type): 1})
                plain[case].update({"assert_close passes": is_close, "twice passes": is_within})
            for case, got, own_o in dropout_runs(x, arguments.seeds):
                dropout[case].update({"runs": 1, ours(x, got, own_o, data_type, RATE): 1})
    columns = ("runs", "matches", "inconclusive", "mismatch", "assert_close passes", "twice passes")
    for title, counts, shown in (("no dropout", plain, columns), (f"dropout {RATE}", dropout, columns[:4])):
        rows = [(case, *(str(int(count[column])) for column in shown)) for case, count in counts.items()]
        print(*table([(title, *shown), *rows]), "", sep="\n")


if __name__ == "__main__":
    main()
