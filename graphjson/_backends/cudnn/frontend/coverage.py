"""Lists the ports and attributes that some code handles, so that one declared later is refused and not ignored."""

from graphjson._ir import Node, Op
from graphjson._ir.op import defaults_of


def handled(kind: type[Op], names: str) -> frozenset[str]:
    """Returns the names, which are separated by spaces. Raises NameError for one that the kind does not declare."""
    if misspelt := set(names.split()) - {*kind.inputs.names, *kind.outputs.names, *kind.model_fields}:
        raise NameError(f"{kind.tag} has no port or attribute {min(misspelt)}")
    return frozenset(names.split())


def first_unhandled(node: Node, names: frozenset[str]) -> str | None:
    """Returns a port that the node has, or an attribute that it sets, which is not among the names."""
    ports = [port for port in node.inputs | node.outputs if not port.isdigit()]
    attributes = [name for name, value in node.op if value != defaults_of(type(node.op))[name]]
    return next((name for name in ports + attributes if name not in names), None)
