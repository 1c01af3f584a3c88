"""Asks cuDNN for plans: for the allowlisted subgraphs of the partitioner, or for a whole document as it is written."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations

from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
from graphjson._backends.cudnn.compiler.engine_choice import KnownWrong, build_first_sound
from graphjson._backends.cudnn.compiler.subgraphs import Subgraph, extract
from graphjson._backends.cudnn.frontend.engines import MOST_NODES, Built, build, list_engines, require_health
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.frontend.reasons import NO_ENGINE, ONLY_ON_A_GPU, Inexpressible, Refusal, lifting_version
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, Uses, operand, present, report, shaped, title
from graphjson._ir.layouts import nesting
from graphjson._ops.attention.ports import DO, K, Q, V
from graphjson._ops.common import X
from graphjson._ops.norm import SCALE
from graphjson._serde.writer import serialize
from graphjson._verify.known_bugs import Explanation, Stack, explain_refusal, matches

_ONE_NODE = "Try other types, layouts or sizes for this node, or ask a newer cuDNN with `graphjson support --cudnn`."


class PlanQuery:
    """Applies the allowlist and then asks cuDNN. Subgraphs that are alike, as a model's layers are, are built once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        #: How often cuDNN has been asked.
        self.count = 0
        self._plans: dict[str, Built | str] = {}

    def why_unsupported(self, subgraph: Subgraph, allowlist: bool = True) -> str | None:
        """Gives the reason against a subgraph, or None. Nothing is compiled, so one that passes may fail to build."""
        if allowlist and (reason := why_not_allowlisted(subgraph.graph, self.target.stack)):
            return reason
        if crash := next(known_crashes(subgraph.graph, self.target.stack), None):
            return crash.message
        self.count += 1
        try:
            list_engines(subgraph.graph, self.target)
        except Refusal as refusal:
            return _worded(refusal)
        return None

    def plan(self, subgraph: Subgraph) -> Built | str:
        """Returns the subgraph's plan, or the reason why it has none."""
        if reason := why_not_allowlisted(subgraph.graph, self.target.stack):
            return reason
        key = repr(serialize(subgraph.graph))
        if key not in self._plans:
            self._plans[key] = self._build(subgraph)
        return self._plans[key]

    def _build(self, subgraph: Subgraph) -> Built | str:
        self.count += 1
        try:
            plan = build_first_sound(list_engines(subgraph.graph, self.target), subgraph.graph.nodes, self.target.stack)
        except Refusal as refusal:
            return _worded(refusal)
        if dropped := subgraph.sources.keys() - plan.variant_pack:  # such a plan would compute something else
            ports = (port for node in subgraph.graph.nodes for port, t in node.inputs.items() if t.uid in dropped)
            return f"cuDNN's plan never reads {next(ports, 'the offsets of a ragged operand')}"
        return plan


class Refused(RunError):
    """cuDNN builds no plan for a graph as it is written. The attributes take its one finding apart."""

    reason: str
    #: The version that lifts the limit, if one is known.
    needs: str | None
    #: Whether the table of known limits gives the reason.
    is_explained: bool
    #: Whether an engine that might take the graph cannot be asked with a device profile.
    needs_a_gpu: bool


def _worded(refusal: Refusal) -> str:
    return str(refusal) if isinstance(refusal, Inexpressible | KnownWrong) else f"cuDNN refuses it: {refusal}"


def plan_as_written(graph: Graph, target: Target) -> tuple[Subgraph, Built]:
    """Builds the graph, known bugs and all. Raises Refused, or RunError with NOT_ON_GPU if it cannot ask."""
    subgraph = extract(graph.nodes, graph.context, as_written=True)
    try:
        return subgraph, build(list_engines(subgraph.graph, target))
    except Inexpressible as error:
        raise RunError([report(backends.NOT_ON_GPU, graph.nodes[error.index], error.key, str(error))]) from None
    except Refusal as refusal:
        require_health(target)
        raise _refused(graph, target, str(refusal)) from None


def known_crashes(graph: Graph, stack: Stack) -> Iterator[Finding]:
    for match in matches(graph.nodes, stack):
        if match.entry.crashes:
            yield report(backends.CUDNN_CRASHES, match.node, match.where, str(match), match.entry.advice())


def crashes_as_written(graph: Graph, stack: Stack) -> Iterator[Finding]:
    """Yields the reasons why cuDNN must not be given the graph as it is written, in a process that is to survive."""
    yield from known_crashes(graph, stack)
    # Composite attention transposes K in place, and backward V too, which reaches every port that holds the tensor.
    for node in graph.nodes:
        if node.op.is_attention and node.op.asked_implementation() != "UNIFIED":
            for (first, tensor), (second, other) in combinations(present(node, K, V, Q, DO), 2):
                if tensor is other and (first is K or (first is V and node.op.is_backward)):
                    message = f"{operand(node, first)} is also its {second}, which cuDNN crashes on or refuses"
                    help = "Let graphjson split the graph, or give each port a tensor of its own."
                    yield report(backends.CUDNN_CRASHES, node, first, message, help)
                    break


def _refused(graph: Graph, target: Target, reason: str) -> Refused:
    limit = explain_refusal(graph.nodes, target.stack, was_refused=True)
    culprit = limit.node if limit else _first_too_many(graph, target)
    what = "the graph"
    if culprit:
        what = title(culprit) if limit or culprit is graph.nodes[0] else f"{title(culprit)} after the nodes before it"
        if reason == NO_ENGINE and culprit is not graph.nodes[0] and not _is_refused([culprit], graph, target):
            reason = "no engine fuses these nodes into one plan"
    version, help = lifting_version(reason), _ONE_NODE if len(graph.nodes) == 1 else None
    help = f"cuDNN {version} lifts this limit." if version else help
    if limit:
        reason, version, help = limit.reason, limit.needs, limit.help
    elif culprit and (limit := _outer_normalized_axes(culprit)):
        what, reason, help = title(culprit), limit.reason, limit.help
    message = f"cuDNN {versions()['cuDNN']} refuses {what} on {target.name}: {reason}"
    error = Refused([backends.CUDNN_REFUSES.at(culprit, ("tag",) if culprit else ("nodes",), message, help)])
    error.reason, error.needs, error.is_explained = reason, version, bool(limit)
    suits_cublas = all(node.op.is_contraction or node.op.is_elementwise for node in graph.nodes)
    error.needs_a_gpu = suits_cublas and ONLY_ON_A_GPU in reason
    return error


def _outer_normalized_axes(node: Node) -> Explanation | None:
    """Explains a refusal for which cuDNN gives no reason: a layer or RMS norm works on contiguous rows."""
    if not node.op.is_normalization or node.op.data_axes or X not in node:
        return None
    longer = [axis for axis in nesting(node[X]) if node[X].dim[axis] > 1]
    axes = [axis for axis in longer if axis in node.op.normalized_axes(node)]
    if not axes or axes == longer[-len(axes) :]:
        return None
    cause = f"{shaped(node, SCALE)}, so " if SCALE in node else ""
    reason = f"{cause}it normalizes {'axes' if axes[1:] else 'axis'} {listing(sorted(axes))} of {operand(node, X)}"
    reason += ", and cuDNN normalizes only the axes that are innermost in memory"
    help = "Lay X out with those axes innermost. If other axes were meant, give SCALE the extents of X on those alone."
    return Explanation(node, reason, None, help)


def _is_refused(nodes: list[Node], graph: Graph, target: Target) -> bool:
    """Returns whether cuDNN has no engine for some of the graph's nodes."""
    others = Uses([node for node in graph.nodes if node not in nodes])
    stored = {tensor for node in nodes for tensor in node.outputs.values() if others.readers(tensor)}
    try:
        list_engines(extract(nodes, graph.context, stored, as_written=True).graph, target)
    except Refusal:
        return True
    return False


def _first_too_many(graph: Graph, target: Target) -> Node | None:
    """Returns a node such that cuDNN takes the nodes before it, but not those and it."""
    candidates = range(min(len(graph.nodes) - 1, MOST_NODES))
    last = bisect_left(candidates, True, key=lambda last: _is_refused(graph.nodes[: last + 1], graph, target))
    return graph.nodes[last] if graph.nodes else None
