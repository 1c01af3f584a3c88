"""Real models for `benchmarks.capture`, and a check that their captured graphs are the ones that PyTorch builds.

    python -m benchmarks.models FOLDER

It needs a CUDA PyTorch, transformers, timm and a C compiler, and no GPU. Each model takes a training step in BFLOAT16
on the CPU, on the meta device, and on `tests/absent_gpu`, where PyTorch's own logs give the graphs.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import graphjson

Step = Callable[[], None]
_LAYERS = 2


def _transformer(name: str, pretrained: bool, **changes: Any) -> Any:
    import transformers

    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa")
    config = transformers.AutoConfig.from_pretrained(name, **changes)
    return transformers.AutoModel.from_config(config, attn_implementation="sdpa")


def _stepping(model: Any, dtype: Any, **inputs: Any) -> Step:
    model.to(dtype).train()
    inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}

    def step() -> None:
        model.zero_grad()
        result = model(**inputs)
        loss = (
            result.loss if "labels" in inputs else getattr(result, "last_hidden_state", result).float().square().mean()
        )
        loss.backward()

    return step


def llama(dtype: Any, pretrained: bool = False) -> Step:
    import torch

    changes = {"num_hidden_layers": _LAYERS, "vocab_size": 512}
    model, tokens = (
        _transformer("HuggingFaceTB/SmolLM2-135M-Instruct", pretrained, **changes),
        torch.randint(512, (2, 64)),
    )
    return _stepping(model, dtype, input_ids=tokens, **{"labels": tokens} if pretrained else {})


def whisper(dtype: Any) -> Step:
    import torch

    model = _transformer("openai/whisper-tiny", False, encoder_layers=1, decoder_layers=1)
    return _stepping(
        model, dtype, input_features=torch.randn(1, 80, 3000), decoder_input_ids=torch.randint(512, (1, 16))
    )


def vit(dtype: Any) -> Step:
    import torch

    model = _transformer("google/vit-base-patch16-224", False, num_hidden_layers=1)
    return _stepping(model, dtype, pixel_values=torch.randn(2, 3, 224, 224))


def resnet(dtype: Any, pretrained: bool = False) -> Step:
    import timm
    import torch

    x = torch.randn(4, 3, 224, 224) if pretrained else torch.randn(2, 3, 64, 64)
    return _stepping(timm.create_model("resnet18.a1_in1k", pretrained=pretrained), dtype, x=x)


MODELS = {"llama": llama, "whisper": whisper, "vit": vit, "resnet": resnet}


def _capture_all(folder: Path, devices: list[str]) -> None:
    import torch

    for device in devices:
        for name, make in MODELS.items():
            with torch.device(device), graphjson.capture(folder / device / name):
                make(torch.bfloat16)()


def _fingerprints(folder: Path) -> set[str]:
    return {graphjson.load(path).fingerprint() for path in folder.rglob("*.json")}


def main(folder: Path) -> None:
    from tests import absent_gpu

    folder.mkdir()
    variables = os.environ | absent_gpu.environment(folder) | absent_gpu.logging_to(folder)
    subprocess.run([sys.executable, "-m", __spec__.name, folder, "cuda"], env=variables, check=True)
    extract = [sys.executable, "-m", "graphjson", "extract", *folder.glob("*.log"), "-o", folder / "logged"]
    subprocess.run(extract, capture_output=True, check=True)
    _capture_all(folder, ["cpu", "meta"])
    logged = _fingerprints(folder / "logged")
    print(f"PyTorch built {len(logged)} graphs")
    for device in ("cuda", "cpu", "meta"):
        found = {name: _fingerprints(folder / device / name) for name in MODELS}
        counts = ", ".join(f"{name} {len(each & logged)} of {len(each)}" for name, each in found.items())
        print(f"{device}: {counts} are among them; {len(logged.difference(*found.values()))} were not captured")


if __name__ == "__main__":
    _capture_all(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[2:] else main(Path(sys.argv[1]))
