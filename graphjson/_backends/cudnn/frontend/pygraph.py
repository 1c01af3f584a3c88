"""Converts graphs to and from a live `cudnn.pygraph`."""

import warnings
from typing import Any

from graphjson._analysis.differences import differences
from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.callbacks import record_callbacks
from graphjson._backends.cudnn.frontend.libraries import frontend, require_compiler
from graphjson._backends.cudnn.frontend.lowering import Lowering, build_faithfully
from graphjson._backends.cudnn.frontend.op_table import why_unreachable
from graphjson._builder.graph import Graph
from graphjson._diagnostics import Finding, GraphError, quote
from graphjson._diagnostics.rules import legacy
from graphjson._ir import graph as _graph
from graphjson._ir import report
from graphjson._ops.attention.score_mod import in_usual_order
from graphjson._passes.normalize import normalize
from graphjson._serde.document import read
from graphjson._verify import check_graph, require_runnable


def from_pygraph(pygraph: Any) -> Graph:
    """Returns the graph that a `cudnn.pygraph` holds, at any stage and whether or not cuDNN accepts it.

    It calls each `score_mod` callback once, on a scratch graph, to record it. If that fails, it warns (UserWarning) and
    marks the node, so that the graph never runs as plain attention.

    Args:
        pygraph: The frontend's graph, which is not changed.

    Raises:
        GraphError: It uses something that only the frontend's Python engines know.
    """
    if not hasattr(pygraph, "build_operation_graph"):
        raise TypeError(f"expected a cudnn.pygraph, not {type(pygraph).__name__}")
    document = read(repr(_compiled(pygraph)), graph := Graph())
    document.require()
    if graph._declared and not graph.nodes:
        message = "a pygraph that was restored from a plan blob keeps no nodes"
        raise GraphError([legacy.UNREADABLE_PLAN.at(None, (), message, "Load the blob itself.").diagnostic()])
    normalize(graph)
    findings = [finding for finding in document.findings if finding.rule.severity == "warning"]
    findings += record_callbacks(pygraph, graph)
    for finding in findings:
        warnings.warn(str(finding.diagnostic()), UserWarning, stacklevel=2)
    return graph


def _compiled(pygraph: Any) -> Any:
    if (lowered := private.compiled_graph_of(pygraph)) is not None:
        return lowered
    if node := private.python_only_node(pygraph):
        message = f"{node.node_type.name} {quote(node.name)} uses what only the frontend's Python engines know"
        raise GraphError([legacy.NO_COUNTERPART.at(None, (), f"{message}, so it has no graph JSON").diagnostic()])
    return private.lowered_twin(pygraph, (ValueError, RuntimeError, frontend().cudnnGraphNotSupportedError))


def to_pygraph(graph: Graph, **options: Any) -> Any:
    """Returns a new `cudnn.pygraph` with the graph's nodes, uids and names, ready for `build`.

    Args:
        graph: The graph to convert.
        options: Arguments for the pygraph's constructor, such as `handle` or `device_property`.

    Raises:
        GraphError: The graph is invalid, or the frontend's Python API cannot express it. Nothing is dropped or split.
    """
    checked = check_graph(graph)
    wanted = require_runnable(checked)
    if unreachable := {node: reason for node in wanted.nodes if (reason := why_unreachable(node))}:
        raise GraphError(checked.place(report(legacy.NO_COUNTERPART, n, "tag", why) for n, why in unreachable.items()))
    require_compiler()  # loads the libraries, or says what is missing
    import cudnn

    def attempt(lowering: Lowering) -> tuple[Any, list[str]]:
        def new_graph(**context: Any) -> Any:
            pygraph = cudnn.pygraph(**context | options)
            if lowering.document:
                private.lower_now(pygraph)  # or deserializing forgets some of the options
            return pygraph

        pygraph, _ = lowering.build(new_graph)
        return pygraph, changes_in(pygraph, wanted)

    pygraph, changes = build_faithfully(wanted, attempt)
    if changes:
        raise GraphError(would_change(change).diagnostic() for change in changes)
    return pygraph


def changes_in(pygraph: Any, wanted: _graph.Graph) -> list[str]:
    """Returns the ways in which a pygraph differs from the resolved graph that it was built from."""
    # A recording has its steps in the order in which the result needs them, and a document may have them in another.
    wanted = _graph.Graph([in_usual_order(n) if n.op.has_score_mod else n for n in wanted.nodes], wanted.context)
    return list(map(str, differences(wanted, check_graph(from_pygraph(pygraph)).analysis.resolved)))


def would_change(change: str) -> Finding:
    return legacy.NO_COUNTERPART.at(None, (), f"cudnn-frontend's Python API would change the graph: {change}")
