"""Records the `score_mod` callbacks of a live pygraph, by calling each on a scratch graph that is then printed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._diagnostics import Finding, quote
from graphjson._diagnostics.rules import legacy
from graphjson._ir import Graph, Node, Tensor, Uses
from graphjson._ir.strides import row_major
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.score_mod import WITH_SCORE_MOD, with_callbacks, with_lost_callback
from graphjson._ops.attention.steps import ARGUMENTS, Ends
from graphjson._serde.document import read

#: The attribute for each of the frontend's keywords.
_KEYWORDS = {"score_mod": "score_mod", "fn": "score_mod", "score_mod_bprop": "score_mod_bprop"}


def record_callbacks(pygraph: Any, graph: Graph) -> Iterator[Finding]:
    """Gives the nodes that were read from a pygraph their callbacks, and yields a finding for each that is lost."""
    for theirs in getattr(pygraph, "nodes", ()):
        functions = {name: value for name, value in theirs.params.items() if callable(value)}
        results = {tensor.uid for tensor in theirs.outputs.values() if tensor is not None}
        ours = (n for n, node in enumerate(graph.nodes) if any(t.uid in results for t in node.outputs.values()))
        index = next(ours, None) if functions else None
        reason = "graph JSON drops it"
        if index is not None and graph.nodes[index].tag in WITH_SCORE_MOD:
            node = graph.nodes[index]
            try:
                graph.nodes[index] = _recorded(graph, node, {_KEYWORDS[key]: f for key, f in functions.items()})
                continue
            except Exception as error:  # the callback is the user's code, and may raise anything
                graph.nodes[index] = with_lost_callback(node)
                reason = f"it could not be recorded, so the graph cannot run: {str(error).partition(chr(10))[0]}"
        for name in functions:
            yield legacy.BINDS_MORE.at(None, (), f"{name} of {quote(theirs.name)} is a callback, and {reason}")


class _Scratch:
    """Stands in for the graph that a callback gets, and copies the pygraph's tensors as the callback uses them."""

    def __init__(self, graph: Graph) -> None:
        keys = ("io_data_type", "intermediate_data_type", "compute_data_type")
        types = {key: getattr(frontend().data_type, getattr(graph.context, key) or "NOT_SET") for key in keys}
        self._graph = private.new_compiled_graph(frontend(), sm_version=90, **types)  # so that it asks no GPU
        self._copies: dict[int, Any] = {}

    def _own(self, value: Any) -> Any:
        import cudnn

        if isinstance(value, list | tuple):
            return type(value)(map(self._own, value))
        if not isinstance(value, cudnn.Tensor):
            return value
        if value.uid not in self._copies:
            self._copies[value.uid] = self._copy(value)
        return self._copies[value.uid]

    def _copy(self, tensor: Any) -> Any:
        if getattr(tensor, "scalar_type", None) is not None:
            copy = self._graph.tensor_scalar(tensor.pass_by_value, tensor.scalar_type)
            copy.set_uid(tensor.uid)
            return copy
        keys = ("data_type", "is_pass_by_value", "name", "uid")
        fields = {key: value for key in keys if (value := getattr(tensor, key)) is not None}
        return self._graph.tensor(tensor.dim, tensor.stride, **fields)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._graph, name)
        return lambda *operands, **more: method(*self._own(operands), **{k: self._own(v) for k, v in more.items()})


def _recorded(graph: Graph, node: Node, functions: Mapping[str, Callable[..., Any]]) -> Node:
    scratch, dim, single = _Scratch(graph), attention_of(node).sizes(node)[:4], frontend().data_type.FLOAT
    keys = [key for key in ARGUMENTS if key in functions]
    for key in keys:
        argument = scratch.tensor(list(dim), list(row_major(dim)), single)
        # Each end is marked by a node of its own, since a callback may rename its tensors.
        scratch.identity(argument, name=f"argument of {key}")
        scratch.identity(functions[key](scratch, argument), name=f"result of {key}")
    recorded = read(repr(scratch._graph), Graph()).require()
    marks = {each.name: each["IN_0"] for each in recorded.nodes if each.op.is_elementwise}
    known, uses, context = {tensor.uid: tensor for tensor in graph.tensors}, Uses(recorded.nodes), graph.context

    def outer(tensor: Tensor) -> Tensor:
        if tensor.uid in known and tensor.uid in scratch._copies:
            return known[tensor.uid]
        tensor.uid, tensor._owner = None if tensor.uid in known else tensor.uid, graph
        return tensor

    for step in recorded.nodes:
        step.op = step.op.model_copy(
            update={"compute_data_type": step.op.own_compute_type() or context.compute_data_type}
        )
        for result in step.outputs.values():
            result.data_type = result.data_type or context.intermediate_data_type or "FLOAT"
    ends = {key: Ends(marks[f"argument of {key}"], marks[f"result of {key}"]) for key in keys}
    changed = with_callbacks(node, ends, uses.producer)
    changed.inputs |= {port: outer(tensor) for port, tensor in changed.inputs.items() if port not in node}
    return changed
