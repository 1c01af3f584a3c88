"""Writes repro.py, and makes sure that its `build` gives the graph."""

import os
import warnings
from collections.abc import Callable
from importlib.resources import files
from string import Template
from typing import Any

from graphjson._analysis.differences import differences
from graphjson._backends.cudnn.frontend.coverage import first_unhandled
from graphjson._backends.cudnn.frontend.engine_names import EngineName, is_python_engine
from graphjson._backends.cudnn.frontend.libraries import missing_installation
from graphjson._backends.cudnn.frontend.lowering import is_readable
from graphjson._backends.cudnn.frontend.op_table import CALLS, why_unreachable
from graphjson._backends.cudnn.frontend.pygraph import from_pygraph
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import legacy
from graphjson._ir import Graph, Node, has, report
from graphjson._ops.matmul import OVERRIDES
from graphjson._repro.builder import building, reading
from graphjson._repro.data import Buffer
from graphjson._repro.source import Code, call, literal
from graphjson._runtime.binding import inputs_of, keys_of
from graphjson._runtime.errors import RunError, refuse
from graphjson._verify import check

#: The frontend's methods take no argument for these attributes.
_ONLY_IN_JSON = ("elu_alpha", "softplus_beta", "is_deterministic")
_THRESHOLD_VARIABLE = "CUDNN_RESCALE_THRESHOLD"


def build_lines(graph: Graph) -> list[str]:
    """Returns the body of `build`, or raises RunError. It is tried out if cudnn-frontend is installed."""
    refuse(finding for node in graph.nodes if (finding := _obstacle(node)))
    settings = _environment(graph)
    if missing_installation():
        needs_reader = any(has(n, *OVERRIDES) or any(map(vars(n.op).get, _ONLY_IN_JSON)) for n in graph.nodes)
        return settings + (reading(graph) if needs_reader and is_readable(graph) else building(graph))
    if not (lost := _lost(graph, lines := settings + building(graph))):
        return lines
    if not _lost(graph, lines := settings + building(graph, names_unified=True)):  # the frontend found none of its own
        return lines
    if is_readable(graph) and not _lost(graph, lines := settings + reading(graph)):
        return lines
    messages = (f"cudnn-frontend's Python API would change the graph: {change}" for change in lost)
    raise RunError(legacy.NO_COUNTERPART.at(None, (), message) for message in messages)


def _environment(graph: Graph) -> list[str]:
    """Returns the lines that set the one attribute which the frontend takes from the environment."""
    thresholds = [value for node in graph.nodes if (value := vars(node.op).get("rescale_threshold")) is not None]
    return [f'os.environ["{_THRESHOLD_VARIABLE}"] = "{value:.9g}"' for value in thresholds[:1]]


def _obstacle(node: Node) -> Finding | None:
    if reason := why_unreachable(node):
        return report(legacy.NO_COUNTERPART, node, "tag", reason)
    if key := first_unhandled(node, CALLS[type(node.op)].handles):
        return report(legacy.NO_COUNTERPART, node, key, f"cudnn-frontend's Python API cannot set {key}")
    return None


def _lost(graph: Graph, body: list[str]) -> list[str]:
    """Runs a body of `build`, and returns the ways in which its graph differs."""
    namespace: dict[str, Any] = {"__name__": "repro"}
    exec(script(graph, body, [], None), namespace)  # the document's text is only ever a literal in it
    build: Callable[..., Any] = namespace["build"]
    ours = os.environ.pop(_THRESHOLD_VARIABLE, None)  # only the script's own setting may count
    try:
        with warnings.catch_warnings(action="ignore"):
            rebuilt = from_pygraph(build(**load_target("h100").graph_arguments))
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        return [str(error).partition("\n")[0]]
    finally:
        os.environ.pop(_THRESHOLD_VARIABLE, None)
        if ours is not None:
            os.environ[_THRESHOLD_VARIABLE] = ours
    return list(map(str, differences(graph, check(rebuilt).analysis.resolved)))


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
            planning = [
                "try:",
                *(f"    {line}" for line in call("graph.create_execution_plan", (name.number, Code(f"{{{knobs}}}")))),
                "except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:",
                "    print(error)",
            ]
    views = {
        each.key: (each.uid, each.torch_type, each.size, *((None, None) if each.skipped else (each.shape, each.stride)))
        for each in outputs
    }
    return Template(files(__package__).joinpath("script.py.txt").read_text(encoding="utf-8")).substitute(
        os="import os\n" * any(line.startswith("os.environ") for line in body),
        inputs=_entries({keys[tensor]: tensor.uid for tensor in inputs}),
        on_host=literal([keys[tensor] for tensor in inputs if tensor.is_pass_by_value]),
        outputs=_entries(views),
        body=_indented(body),
        planning=_indented([f"    {line}" for line in planning]),
        prefix=literal(prefix),
        no_plan=literal(no_plan),
    )


def _indented(lines: list[str]) -> str:
    return "\n".join(line and f"    {line}" for line in lines)


def _entries(table: dict[str, Any]) -> str:
    entries = [f"{literal(key)}: {literal(value)}" for key, value in table.items()]
    return line if len(line := ", ".join(entries)) < 100 else f"\n{_indented([f'{entry},' for entry in entries])}\n"
