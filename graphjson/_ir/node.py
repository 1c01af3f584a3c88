"""A node binds an op to tensors. The functions here look up its ports and report findings about them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphjson._diagnostics import Finding, Rule, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir.ports import Port, Role, declared_ports
from graphjson._ir.tensor import ExtraFields, Tensor, label, pickled_state, restore_state
from graphjson._ir.watched import WatchedDict, notify

if TYPE_CHECKING:
    from graphjson._ir.op import Op

Findings = Iterable[Finding]


@dataclass(slots=True, init=False, eq=False, repr=False)
class Node:
    """An operation and the tensors on its ports. Nodes compare by identity.

    Attributes:
        op: The kind and its attributes, as an immutable instance of a class in `graphjson.ops`.
        inputs: The tensors that it reads, by the ports' names in the document. `node[port]` looks on both sides.
        outputs: The tensors that it writes.
        name: A label, which need not be unique.
        peer_stats: The buffers that a batch norm exchanges with other GPUs.
    """

    __module__ = "graphjson"

    op: "Op"
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    name: str = ""
    peer_stats: tuple[Tensor, ...] = ()
    _extra: ExtraFields | None = None

    def __init__(
        self, op: "Op", inputs: dict[str, Tensor], outputs: dict[str, Tensor], name: str = "",
        peer_stats: tuple[Tensor, ...] = (), _extra: ExtraFields | None = None,
    ) -> None:  # fmt: skip
        assign = object.__setattr__  # nothing watches a new node yet, and the hook below is slow
        assign(self, "op", op)
        assign(self, "inputs", WatchedDict(inputs))
        assign(self, "outputs", WatchedDict(outputs))
        assign(self, "name", name)
        assign(self, "peer_stats", peer_stats)
        assign(self, "_extra", _extra)

    def __setattr__(self, key: str, value: Any) -> None:
        if key in ("inputs", "outputs"):
            notify(getattr(self, key, None))
            value = WatchedDict(value)
        object.__setattr__(self, key, value)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        _, state = pickled_state(self, self.__slots__)
        return None, state | {"inputs": dict(self.inputs), "outputs": dict(self.outputs)}

    __setstate__ = restore_state

    @property
    def tag(self) -> str:
        """The node's kind as a document spells it, such as "SDPA"."""
        return self.op.tag

    def __getitem__(self, port: str) -> Tensor:
        return self.inputs[port] if port in self.inputs else self.outputs[port]

    def __contains__(self, port: str) -> bool:
        return port in self.inputs or port in self.outputs

    def __repr__(self) -> str:
        return f"<Node {title(self)}>"


def node_over(node: Node, copies: Mapping[Tensor, Tensor]) -> Node:
    """Returns a copy of the node that has the copies of its tensors."""
    inputs, outputs = {}, {}
    for port, tensor in node.inputs.items():
        inputs[port] = copies[tensor]
    for port, tensor in node.outputs.items():
        outputs[port] = copies[tensor]
    peers = node.peer_stats and tuple(map(copies.__getitem__, node.peer_stats))
    return Node(node.op, inputs, outputs, node.name, peers, node._extra)


def tensors_of(node: Node) -> list[Tensor]:
    """Returns the tensors on the node's inputs and then on its outputs."""
    return [*node.inputs.values(), *node.outputs.values()]


def has(node: Node, *ports: Port) -> bool:
    """Returns whether the node has any of the ports."""
    return not (node.inputs.keys().isdisjoint(ports) and node.outputs.keys().isdisjoint(ports))


def present(node: Node, *ports: Port) -> list[tuple[Port, Tensor]]:
    """Returns those of the ports that the node has, with their tensors."""
    inputs, outputs, found = node.inputs, node.outputs, []
    for port in ports:
        if port in inputs:
            found.append((port, inputs[port]))
        elif port in outputs:
            found.append((port, outputs[port]))
    return found


def connected(node: Node, *roles: Role) -> list[tuple[Port, Tensor]]:
    """Returns the node's declared ports with their tensors: those that have one of the roles, or else all."""
    declared, found = declared_ports(type(node.op)), []
    for name, tensor in (*node.inputs.items(), *node.outputs.items()):
        if (port := declared.get(name) or node.op.port(name)) and (not roles or port.role in roles):
            found.append((port, tensor))
    return found


def set_attributes(node: Node, **attributes: object) -> None:
    """Changes attributes of the node's op, and checks nothing."""
    node.op = node.op.model_copy(update=attributes)


def numbered(ports: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns the tensors on numbered ports, in numeric order."""
    return [ports[str(index)] for index in range(len(ports))]


def title(node: Node) -> str:
    """Names a node in a message, as in `MATMUL "fc1"`."""
    return f"{node.tag} {quote(node.name)}" if node.name else node.tag


def operand(node: Node, port: str) -> str:
    """Names a port and its tensor in a message, as in `A "x" (uid 1)`."""
    tensor = node[port]
    return f"{port} {label(tensor)}" if tensor.name else f"{port} ({label(tensor)})"


def shaped(node: Node, port: str) -> str:
    """States a port's shape in a message, as in `A "x" (uid 1) has dim [8, 128]`."""
    return f"{operand(node, port)} has dim {list(node[port].dim)}"


def report(rule: Rule, node: Node, where: str, message: str, help: str | None = None) -> Finding:
    """Makes a finding that points at one of the node's ports or keys."""
    path = ("inputs", where) if where in node.inputs else ("outputs", where) if where in node.outputs else (where,)
    return rule.at(node, path, f"{title(node)}: {message}", help)


def require(node: Node, ports: Iterable[Port], cause: str) -> Findings:
    """Gives one finding if the node lacks any of the ports, which `cause` calls for."""
    if missing := [port for port in ports if port not in node]:
        side = "outputs" if missing[0] in node.op.outputs.names else "inputs"
        yield report(structure.MISSING_PORT, node, side, f"{cause} needs {' and '.join(missing)}, which the node lacks")


def exclude(node: Node, ports: Iterable[Port], cause: str) -> Findings:
    """Gives one finding if the node has any of the ports, which `cause` rules out."""
    if extra := [port for port in ports if port in node]:
        yield report(structure.UNEXPECTED_PORT, node, extra[0], f"{cause} has no {' or '.join(extra)}")
