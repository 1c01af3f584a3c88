"""Writes repro.py, and makes sure that its `build` gives the graph."""

import os
import warnings
from collections.abc import Callable
from importlib.resources import files
from string import Template
from typing import Any

from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.errors import refuse
from graphjson._backends.cudnn.frontend.engine_names import EngineName, is_python_engine
from graphjson._backends.cudnn.frontend.libraries import missing_installation
from graphjson._backends.cudnn.frontend.lowering import Lowering, build_faithfully, by_methods, by_reader, uncarried_key
from graphjson._backends.cudnn.frontend.pygraph import changes_in, would_change
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._debug.repro.data import Buffer
from graphjson._debug.repro.source import Code, call_lines, literal, source_of
from graphjson._diagnostics.rules import legacy
from graphjson._ir import Graph, has, report
from graphjson._ops.matmul import OVERRIDES

#: The frontend's methods take no argument for these attributes.
_ONLY_IN_JSON = ("elu_alpha", "softplus_beta", "is_deterministic")
#: Left to itself, the frontend takes UNIFIED attention where this cuDNN has it, and falls back as graphjson does.
_LEFT_OPEN = ("UNIFIED",)
_THRESHOLD_VARIABLE = "CUDNN_RESCALE_THRESHOLD"


def build_lines(graph: Graph) -> list[str]:
    """Returns the body of `build`, or raises RunError. It is tried out if cudnn-frontend is installed."""
    refuse(report(legacy.NO_COUNTERPART, node, *found) for node in graph.nodes if (found := uncarried_key(node)))
    settings = _environment(graph)
    if missing_installation():
        needs_reader = any(has(n, *OVERRIDES) or any(map(vars(n.op).get, _ONLY_IN_JSON)) for n in graph.nodes)
        return settings + source_of((needs_reader and by_reader(graph)) or by_methods(graph, _LEFT_OPEN))

    def attempt(lowering: Lowering) -> tuple[list[str], list[str]]:
        lines = settings + source_of(lowering)
        try:
            return lines, _changes(graph, lines)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            if lowering.document:
                raise
            return lines, [str(error).partition("\n")[0]]

    lines, changes = build_faithfully(graph, attempt, _LEFT_OPEN)
    if changes:  # the frontend may have found no implementation of its own
        lines, changes = build_faithfully(graph, attempt)
    refuse(map(would_change, changes))
    return lines


def _environment(graph: Graph) -> list[str]:
    """Returns the lines that set the one attribute which the frontend takes from the environment."""
    thresholds = [value for node in graph.nodes if (value := vars(node.op).get("rescale_threshold")) is not None]
    return [f'os.environ["{_THRESHOLD_VARIABLE}"] = "{value:.9g}"' for value in thresholds[:1]]


def _changes(graph: Graph, body: list[str]) -> list[str]:
    """Runs a body of `build`, and returns the ways in which its graph differs."""
    namespace: dict[str, Any] = {"__name__": "repro"}
    exec(script(graph, body, [], None), namespace)  # the document's text is only ever a literal in it
    build: Callable[..., Any] = namespace["build"]
    ours = os.environ.pop(_THRESHOLD_VARIABLE, None)  # only the script's own setting may count
    try:
        with warnings.catch_warnings(action="ignore"):
            return changes_in(build(**load_target("h100").graph_arguments), graph)
    finally:
        os.environ.pop(_THRESHOLD_VARIABLE, None)
        if ours is not None:
            os.environ[_THRESHOLD_VARIABLE] = ours


def script(graph: Graph, body: list[str], outputs: list[Buffer], engine: str | None) -> str:
    keys, inputs = keys_of(graph), inputs_of(graph)
    planning = ["graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])"]
    prefix, no_plan = "eng", "cuDNN builds no plan for the graph"
    if engine and is_python_engine(engine):
        prefix, no_plan = f"{engine}_", f"this cudnn-frontend does not offer the plan {engine} for the graph"
    elif engine:
        name = EngineName.parse(engine)
        prefix, no_plan = f"eng{name.number}_", f"this cuDNN lacks the engine {name} for the graph"
        if knobs := ", ".join(f"cudnn.knob_type.{knob}: {value}" for knob, value in name.named_knobs().items()):
            creation = call_lines("graph.create_execution_plan", (name.number, Code(f"{{{knobs}}}")))
            planning = [
                "try:",
                *(f"    {line}" for line in creation),
                "except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:",
                "    print(error)",
            ]
    views = {
        each.key: (each.uid, each.torch_type, each.size, *((each.shape, each.stride) if each.shape else (None, None)))
        for each in outputs
    }
    return template("script.py.txt").substitute(
        verdict=template("verdict.py.txt").template,
        os="import os\n" * any(line.startswith("os.environ") for line in body),
        inputs=dict_entries({keys[tensor]: tensor.uid for tensor in inputs}),
        on_host=literal([keys[tensor] for tensor in inputs if tensor.is_pass_by_value]),
        outputs=dict_entries(views),
        unjudged=dict_entries({each.key: each.skipped for each in outputs if each.skipped}),
        body=indented(body),
        planning=indented([f"    {line}" for line in planning]),
        prefix=literal(prefix),
        no_plan=literal(no_plan),
    )


def template(name: str) -> Template:
    return Template(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def indented(lines: list[str]) -> str:
    return "\n".join(line and f"    {line}" for line in lines)


def dict_entries(table: dict[str, Any]) -> str:
    entries = [f"{literal(key)}: {literal(value)}" for key, value in table.items()]
    return line if len(line := ", ".join(entries)) < 100 else f"\n{indented([f'{entry},' for entry in entries])}\n"
