"""Builds a graph as it is written with a chosen engine, in place of the first that cuDNN's heuristics offer."""

from contextlib import suppress

from graphjson._arrays.errors import RunError, refuse
from graphjson._backends.cudnn.compiler.plan_query import crashes_as_written, plan_as_written
from graphjson._backends.cudnn.compiler.subgraphs import Subgraph, extract
from graphjson._backends.cudnn.frontend.engine_names import EngineName
from graphjson._backends.cudnn.frontend.engines import Built, build, configure, engine_names, list_engines
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import abridged, listing
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph

_MOST_LISTED = 6


class MissingEngine(RunError):
    """cuDNN builds the graph, but not with the engine that was named."""


def candidates(graph: Graph, target: Target) -> list[str]:
    """Returns the engines that cuDNN offers for the graph as it is written, best first. Raises RunError for none."""
    refuse(crashes_as_written(graph, target.stack))
    with suppress(Refusal):
        lowered = list_engines(extract(graph.nodes, graph.context, as_written=True).graph, target)
        return list(dict.fromkeys(engine_names(lowered)))
    return [plan_as_written(graph, target)[1].engine]  # it words the refusal


def plan_with_engine(graph: Graph, target: Target, engine: str) -> tuple[Subgraph, Built]:
    """Builds the graph with this engine, even one that the heuristics leave out, or raises RunError."""
    name, subgraph = EngineName.parse(engine), extract(graph.nodes, graph.context, as_written=True)
    try:
        lowered = list_engines(subgraph.graph, target)
    except Refusal:
        lowered = plan_as_written(graph, target)[1].lowered  # it words the refusal
    offered = engine_names(lowered)
    for index in (index for index, candidate in enumerate(offered) if name.admits(candidate)):
        with suppress(Refusal):
            return subgraph, build(lowered, index)
    try:
        plan = build(lowered, configure(lowered, name))
        if name.admits(plan.engine):
            return subgraph, plan
        reason = f"it builds {plan.engine} in its place"
    except Refusal as refusal:
        reason = str(refusal)
    message = f"cuDNN {versions()['cuDNN']} lacks the engine {name} for this graph on {target.name}: {reason}"
    others = listing(abridged(list(dict.fromkeys(offered)), _MOST_LISTED))
    help = f"Engines are numbered anew in each version, so use the cuDNN that wrote the log. This one offers {others}."
    raise MissingEngine([backends.CUDNN_REFUSES.at(None, (), message, help)])
