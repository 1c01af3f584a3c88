"""Matches expression trees against the nodes that compute a tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from graphjson._importers.opgraph.attention_ops import BandMask
from graphjson._ir import Dims, Node, Tensor, Uses, element_count
from graphjson._ir.strides import same_layout
from graphjson._ops.common import X, Y
from graphjson._ops.layout import Reshape
from graphjson._ops.matmul import Matmul
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction

_COMMUTATIVE = ("ADD", "MUL", "MAX", "LOGICAL_AND")


@dataclass(frozen=True)
class Single:
    """Matches a tensor of one element, and binds it to the name."""

    name: str


@dataclass(frozen=True)
class NodePattern:
    """Matches the first output of a node, and binds it to `name` if there is one."""

    operation: str
    operands: tuple["Pattern", ...]
    name: str = ""


#: A string binds a name to any tensor, or to None on an empty port; a name that is bound already must agree. None
#: matches only an empty port. A list holds alternatives, the preferred one first.
Pattern = str | Single | NodePattern | None | list["Pattern"]


def call(operation: str, *operands: Pattern, name: str = "") -> NodePattern:
    """Makes the pattern of a node. The operands are in the order of its ports, and the ports after them are empty."""
    return NodePattern(operation, operands, name)


@dataclass(frozen=True)
class Bindings:
    """Holds the tensors that were bound to names, and the nodes that were matched."""

    tensors: Mapping[str, Tensor | None] = field(default_factory=dict)
    nodes: frozenset[Node] = frozenset()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        assert tensor is not None
        return tensor

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(name)


def operation_of(node: Node) -> str:
    """Names a node in patterns and in messages. The name includes each attribute that a pattern depends on."""
    op = node.op
    if isinstance(op, Pointwise):
        return op.mode if op.axis is None else f"{op.mode} {op.axis}"
    if isinstance(op, Reduction):
        is_over_rows = node[Y].dim == (*node[X].dim[:-1], 1)
        return f"{'ROW' if is_over_rows else 'REDUCE'}_{op.mode}"
    if isinstance(op, Matmul) and op.padding_value:
        return "PADDED_MATMUL"
    if isinstance(op, Reshape) and op.reshape_mode == "VIEW_ONLY" and _is_transposed(node[X], node[Y]):
        return "TRANSPOSED"
    if isinstance(op, BandMask):
        return f"BAND {op.comparison.removeprefix('CUDNN_POINTWISE_')}"
    return node.tag


def swap_last(values: Dims) -> Dims:
    return values[:-2] + values[:-3:-1]


def _is_transposed(source: Tensor, view: Tensor) -> bool:
    return view.dim == swap_last(source.dim) and same_layout(view.dim, view.stride, swap_last(source.stride))


class Matcher:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.uses = Uses(nodes)
        self._operations = {node: operation_of(node) for node in nodes}

    def match(self, pattern: Pattern, tensor: Tensor | None, known: Bindings | None = None) -> Bindings | None:
        """Extends `known` with the first way in which the pattern describes the tensor."""
        return next(self._matches(pattern, tensor, known or Bindings()), None)

    def find(self, pattern: Pattern, known: Bindings) -> Bindings | None:
        """Matches the pattern against the result of any node."""
        results = [tensor for node in self.nodes for tensor in node.outputs.values()]
        options = pattern if isinstance(pattern, list) else [pattern]
        return next(filter(None, (self.match(option, tensor, known) for option in options for tensor in results)), None)

    def _matches(self, pattern: Pattern, tensor: Tensor | None, known: Bindings) -> Iterator[Bindings]:
        if isinstance(pattern, list):
            for option in pattern:
                yield from self._matches(option, tensor, known)
        elif isinstance(pattern, str):
            if known.tensors.get(pattern, tensor) is tensor:
                yield replace(known, tensors={**known.tensors, pattern: tensor})
        elif pattern is None or tensor is None:
            if pattern is None and tensor is None:
                yield known
        elif isinstance(pattern, Single):
            if element_count(tensor) == 1:
                yield from self._matches(pattern.name, tensor, known)
        elif (node := self.uses.producer(tensor)) and self._operations[node] == pattern.operation:
            yield from self._node_matches(pattern, node, tensor, replace(known, nodes=known.nodes | {node}))

    def _node_matches(self, pattern: NodePattern, node: Node, result: Tensor, known: Bindings) -> Iterator[Bindings]:
        operands, given = [node.inputs.get(port) for port in node.op.inputs], len(pattern.operands)
        if result is not node[node.op.outputs.names[0]] or any(operands[given:]):
            return
        orders = [operands[:given], *([operands[1::-1]] if pattern.operation in _COMMUTATIVE else [])]
        for order in orders:
            pairs = list(zip(pattern.operands, order, strict=True))
            yield from self._all_match([(pattern.name, result), *pairs] if pattern.name else pairs, known)

    def _all_match(self, pairs: list[tuple[Pattern, Tensor | None]], known: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield known
            return
        for extended in self._matches(*pairs[0], known):
            yield from self._all_match(pairs[1:], extended)
