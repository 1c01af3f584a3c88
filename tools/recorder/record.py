"""Takes one case as far as is asked: its document, its plan for a device profile, or its outputs on a GPU."""

import json
from pathlib import Path
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib
from safetensors.numpy import save_file

from tools.recorder.case import Case, Recipe


def describe(name: str, recipe: Recipe, gpu: bool = False, profile: Path | None = None) -> Case:
    """The case, built and validated; `repr(case.graph)` is its document."""
    for library in ("cudart", "nvrtc", "cublasLt"):
        load_nvidia_dynamic_lib(library)
    import cudnn

    device: dict[str, Any] = {"handle": cudnn._pybind_module.create_handle()} if gpu else {"sm_version": 90}
    if profile:
        device["device_property"] = cudnn.create_device_properties(profile.read_text())
    case = Case(name, cudnn, device)
    recipe(case)
    case.graph.validate()
    return case


def record(name: str, recipe: Recipe, folder: Path, gpu: bool, profile: Path | None) -> str:
    """Writes the case's files into `folder`, and returns the version of cuDNN that made them."""
    case = describe(name, recipe, gpu, profile)
    graph, document = case.graph, repr(case.graph)
    (folder / f"{name}.json").write_text(document + "\n")
    if gpu or profile:
        graph.build_operation_graph()
        if repr(graph) != document:
            (folder / f"{name}.built.json").write_text(repr(graph) + "\n")
        graph.create_execution_plans([case.cudnn.heur_mode.A, case.cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    if profile:
        (folder / f"{name}.plan").write_bytes(bytes(graph.serialize()))
    if gpu:
        from tools.recorder.launch import launch

        inputs, outputs = launch(case, json.loads(document))
        save_file(inputs, folder / f"{name}.inputs.safetensors")
        save_file(outputs, folder / f"{name}.outputs.safetensors")
    return str(case.cudnn.backend_version_string())
