"""Translates an operation graph, as cuDNN's own log prints it, into a graph.

Whatever is not understood stops the translation, since a graph without it could compute something else.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from graphjson._diagnostics import Finding, Rule
from graphjson._diagnostics.rules import legacy
from graphjson._importers.opgraph.attention import find_attention
from graphjson._importers.opgraph.candidate import Unmatched
from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._importers.opgraph.operations import Translator
from graphjson._importers.opgraph.summary import AttentionSummary
from graphjson._ir import Context, Graph, Node, Uses
from graphjson._ops import KINDS

_SCALARS_ARE_INPUTS = "The log lacks the values of by-value scalars, so they are inputs."


@dataclass
class Translation:
    """Holds the graph, or else the finding that says why there is none."""

    graph: Graph | None = None
    refusal: Finding | None = None
    #: Describes a graph that could not be translated.
    outline: str = ""
    attention: AttentionSummary | None = None
    #: Whether this is only the `subgraph` of an attention operation, which cuDNN also logs alone.
    is_subgraph: bool = False
    #: Sentences about what the log left open, and how it was settled.
    notes: list[str] = field(default_factory=list)
    #: The names of its operations and the shapes of its buffers, as the dump of a plan spells them.
    traits: frozenset[str] = frozenset()

    @classmethod
    def refused(cls, rule: Rule, problem: str) -> "Translation":
        return cls(refusal=rule.at(None, (), problem), outline=problem)


def translate(operation_graph: Any) -> Translation:
    """Translates the value of a log entry's `operationGraph`."""
    result, score_type = Translation(), None
    try:
        translator = Translator(operation_graph)
        nodes = translator.nodes
        if _is_subgraph(nodes):
            return Translation(is_subgraph=True)
        shapes = (str(t["dim"]).replace(" ", "") for t in operation_graph["tensors"] if not t["isVirtual"])
        result.traits = frozenset([*shapes, *(node["operation"] for node in operation_graph["nodes"])])
        while attention := find_attention(nodes):
            result.outline = attention.outline()
            if not result.attention:
                result.attention = replace(attention.summary(), operation_graph=operation_graph)
                score_type = attention.score_type
            nodes = attention.rewritten()
            result.notes += attention.notes
        if foreign := [node.tag for node in nodes if node.tag not in KINDS]:
            raise Untranslatable(f"graph JSON has no node for {', '.join(dict.fromkeys(foreign))} outside attention")
    except Unmatched as error:
        result.refusal = legacy.ATTENTION_UNDETERMINED.at(None, (), f"{result.outline}: {error}")
        return result
    except (Untranslatable, RecursionError) as error:
        result.outline = "the graph is nested too deeply" if isinstance(error, RecursionError) else str(error)
        result.refusal = legacy.UNTRANSLATABLE.at(None, (), result.outline)
        return result
    context = Context(
        intermediate_data_type=score_type or "FLOAT",
        compute_data_type=translator.default_compute_type,
        is_dynamic_shape_enabled=translator.is_dynamic,
        is_override_shape_enabled=translator.is_overridable,
    )
    result.graph = Graph(nodes, context)
    _name_after_ports(result.graph)
    result.notes += translator.notes
    if any(tensor.is_pass_by_value for tensor in result.graph.inputs):
        result.notes.append(_SCALARS_ARE_INPUTS)
    return result


def _is_subgraph(nodes: list[Node]) -> bool:
    uses = Uses(nodes)
    has_free_scores = any(t.is_virtual and not uses.producer(t) for node in nodes for t in node.inputs.values())
    return has_free_scores and all(t.is_virtual for node in nodes for t in node.outputs.values())


def _name_after_ports(graph: Graph) -> None:
    """Names each input and output after its first port, since the log has only uids."""
    external, taken = {*graph.inputs, *graph.outputs}, set()
    for node in graph.nodes:
        for port, tensor in (node.inputs | node.outputs).items():
            if tensor in external and not tensor.name:
                # A name that is a number would be mistaken for a uid in a tensor file.
                name = f"IN_{port}" if port.isdigit() else str(port)
                tensor.name = f"{name}_{tensor.uid}" if name in taken else name
                taken.add(name)
