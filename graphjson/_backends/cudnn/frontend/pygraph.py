"""Converts graphs to and from a live `cudnn.pygraph`. Only this module uses the private names of that class."""

import copy
import json
import warnings
from contextlib import suppress
from typing import Any

from graphjson._analysis.differences import Difference, differences
from graphjson._backends.cudnn.frontend import lowering
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.op_table import why_unreachable
from graphjson._builder.graph import Graph
from graphjson._diagnostics import GraphError, quote
from graphjson._diagnostics.rules import legacy
from graphjson._ir import Node, Tensor, report
from graphjson._ir import graph as _graph
from graphjson._passes.normalize import normalize
from graphjson._serde.document import read
from graphjson._serde.writer import serialize
from graphjson._verify import check, require_runnable

#: Lets the frontend print a graph without asking a GPU what it is. It is not written into the document.
_ANY_ARCHITECTURE = 90


def from_pygraph(pygraph: Any) -> Graph:
    """Returns the graph that a `cudnn.pygraph` holds, at any stage and whether or not cuDNN accepts it.

    It warns (UserWarning) of each callback, such as `score_mod`, since the returned graph computes without it.

    Args:
        pygraph: The frontend's graph, which is not changed.

    Raises:
        GraphError: It uses something that only the frontend's Python engines know.
    """
    if not hasattr(pygraph, "build_operation_graph"):
        raise TypeError(f"expected a cudnn.pygraph, not {type(pygraph).__name__}")
    lowered = getattr(pygraph, "_lowered_graph", pygraph)  # before 1.27 there is no Python layer
    document = read(repr(_lowered_twin(pygraph) if lowered is None else lowered), graph := Graph())
    document.require()
    if graph._declared and not graph.nodes:
        message = "a pygraph that was restored from a plan blob keeps no nodes"
        raise GraphError([legacy.UNREADABLE_PLAN.at(None, (), message, "Load the blob itself.").diagnostic()])
    normalize(graph)
    findings = [finding for finding in document.findings if finding.rule.severity == "warning"]
    for node in getattr(pygraph, "nodes", ()):
        for parameter in (name for name, value in node.params.items() if callable(value)):
            message = f"{parameter} of {quote(node.name)} is a callback, which graph JSON drops"
            findings.append(legacy.BINDS_MORE.at(None, (), message))
    for finding in findings:
        warnings.warn(str(finding.diagnostic()), UserWarning, stacklevel=2)
    return graph


def _lowered_twin(pygraph: Any) -> Any:
    """Lowers a copy of the pygraph, since lowering would fill in the original, freeze it and need a GPU."""
    if node := pygraph._unlowerable_node():
        message = f"{node.node_type.name} {quote(node.name)} uses what only the frontend's Python engines know"
        raise GraphError([legacy.NO_COUNTERPART.at(None, (), f"{message}, so it has no graph JSON").diagnostic()])
    twin = copy.copy(pygraph)
    tensors = twin._tensor_by_uid = {uid: copy.copy(tensor) for uid, tensor in pygraph._tensor_by_uid.items()}
    for tensor in tensors.values():
        tensor.owner = None

    def relinked(ports: dict[str, Any]) -> dict[str, Any]:
        return {key: tensor and tensors.get(tensor.uid, tensor) for key, tensor in ports.items()}

    twin._tensors = relinked(pygraph._tensors)
    twin._nodes = [copy.copy(node) for node in pygraph._nodes]
    for node in twin._nodes:
        node.inputs, node.outputs, node.params = relinked(node.inputs), relinked(node.outputs), dict(node.params)
    twin._cpp_graph_kwargs = {"sm_version": _ANY_ARCHITECTURE, **pygraph._cpp_graph_kwargs}
    twin._backend_handle_for_lowering = lambda _: None
    twin._backend_lowerable = lambda: False  # so that validating only infers
    # The graph that the frontend refuses is the one that a user most wants to see.
    refusals = (ValueError, RuntimeError, frontend().cudnnGraphNotSupportedError)
    with suppress(*refusals):
        twin.validate()
    lowered = twin._lower_to_cpp()
    with suppress(*refusals):
        lowered.validate()
    return lowered


def to_pygraph(graph: Graph, **options: Any) -> Any:
    """Returns a new `cudnn.pygraph` with the graph's nodes, uids and names, ready for `build`.

    Args:
        graph: The graph to convert.
        options: Arguments for the pygraph's constructor, such as `handle` or `device_property`.

    Raises:
        GraphError: The graph is invalid, or the frontend's Python API cannot express it. Nothing is dropped or split.
    """
    checked = check(graph)
    wanted = require_runnable(checked)
    if unreachable := {node: reason for node in wanted.nodes if (reason := why_unreachable(node))}:
        raise GraphError(checked.place(report(legacy.NO_COUNTERPART, n, "tag", why) for n, why in unreachable.items()))
    frontend()  # loads the libraries, or says what is missing
    import cudnn

    pygraph = _Builder(wanted, lambda **context: cudnn.pygraph(**context | options)).lowered
    lost = _lost(wanted, pygraph)
    if lost and lowering.is_readable(wanted):
        with suppress(RuntimeError):  # the frontend's reader takes a few things that its builder does not
            pygraph = cudnn.pygraph(**options)
            pygraph._ensure_lowered()  # or deserializing forgets some of the options
            pygraph.deserialize(json.dumps(serialize(wanted)))
            lost = _lost(wanted, pygraph)
    if lost:
        messages = (f"cudnn-frontend's Python API would change the graph: {difference}" for difference in lost)
        raise GraphError(legacy.NO_COUNTERPART.at(None, (), message).diagnostic() for message in messages)
    return pygraph


def _lost(wanted: _graph.Graph, pygraph: Any) -> list[Difference]:
    return differences(wanted, check(from_pygraph(pygraph)).analysis.resolved)


class _Builder(lowering.Builder):
    """The Python layer has the compiled one's calls for nodes, but tensors of its own."""

    def _new_tensor(self, tensor: Tensor) -> Any:
        return self.lowered.tensor(tensor.dim, is_pass_by_value=tensor.is_pass_by_value)

    def _set_storage(self, made: Any, tensor: Tensor) -> None:
        made.set_data_type(getattr(frontend().data_type, str(tensor.data_type), None))

    def _add(self, node: Node) -> None:
        super()._add(node)
        made = self.lowered.nodes[-1]
        made.name = node.name or made.name
