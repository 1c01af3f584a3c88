"""Hands cuDNN a document as it is written, known faults and all, and says which node it stumbles on."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations

from graphjson._backends.cudnn.compiler.subgraphs import Part, cut
from graphjson._backends.cudnn.frontend.engines import MOST_NODES, Built, Refusal, ask, build, require_health
from graphjson._backends.cudnn.frontend.libraries import frontend, versions
from graphjson._backends.cudnn.frontend.lowering import Inexpressible
from graphjson._backends.cudnn.frontend.reasons import lifting_version
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Node, has, operand, present, report, title
from graphjson._ops.attention.ports import CUMULATIVE_LENGTHS, DO, K, Q, V
from graphjson._runtime.errors import RunError


def plan_as_written(graph: Graph, target: Target) -> tuple[Part, Built]:
    """Raises RunError with one finding: CUDNN_REFUSES, or NOT_ON_GPU if cuDNN cannot be asked."""
    part = cut(graph.nodes, graph.context, as_written=True)
    try:
        return part, build(ask(part.graph, target))
    except Inexpressible as error:
        raise RunError([report(backends.NOT_ON_GPU, graph.nodes[error.index], error.key, str(error))]) from None
    except Refusal as refusal:
        require_health(target)
        raise RunError([_refused(graph, target, str(refusal))]) from None


def crashes_as_written(graph: Graph) -> Iterator[Finding]:
    """Composite attention transposes K in place, and backward V too, which reaches every port that holds the tensor."""
    for node in graph.nodes:
        if node.op.is_attention and dict(node.op).get("implementation") != "UNIFIED":
            for (first, tensor), (second, other) in combinations(present(node, K, V, Q, DO), 2):
                if tensor is other and (first == "K" or (first == "V" and "dO" in node)):
                    message = f"{operand(node, first)} is also its {second}, which cuDNN crashes on or refuses"
                    help = "Let graphjson split the graph, or give each port a tensor of its own."
                    yield report(backends.CUDNN_CRASHES, node, first, message, help)
                    break


def _refused(graph: Graph, target: Target, reason: str) -> Finding:
    culprit = _first_too_many(graph, target)
    what = "the graph"
    if culprit:
        what = title(culprit) if culprit is graph.nodes[0] else f"{title(culprit)} after the nodes before it"
    version = lifting_version(reason)
    if culprit and has(culprit, *CUMULATIVE_LENGTHS) and frontend().backend_version() < 92400:
        version = "9.24"  # the frontend's refusal does not say so
    return backends.CUDNN_REFUSES.at(
        culprit,
        ("tag",) if culprit else ("nodes",),
        f"cuDNN {versions()['cuDNN']} refuses {what} on {target.name}: {reason}",
        f"cuDNN {version} lifts this limit." if version else None,
    )


def _first_too_many(graph: Graph, target: Target) -> Node | None:
    """A node such that cuDNN takes the nodes before it, but not those and it."""

    def is_refused(last: int) -> bool:
        later_inputs = {tensor for node in graph.nodes[last + 1 :] for tensor in node.inputs.values()}
        try:
            ask(cut(graph.nodes[: last + 1], graph.context, later_inputs, as_written=True).graph, target)
        except (Refusal, Inexpressible):
            return True
        return False

    candidates = range(min(len(graph.nodes) - 1, MOST_NODES))
    return graph.nodes[bisect_left(candidates, True, key=is_refused)] if graph.nodes else None
