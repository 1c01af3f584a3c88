"""Lists the ports and attributes that some code handles, so that one declared later is refused and not ignored."""

from collections.abc import Collection, Iterator

from graphjson._ir.node import Node
from graphjson._ir.op import Op, defaults_of


def handled(kinds: type[Op] | tuple[type[Op], ...], names: str) -> frozenset[str]:
    """Returns the names, which are separated by spaces. Raises NameError for one that no kind declares."""
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    declared = {name for kind in kinds for name in (*kind.inputs.names, *kind.outputs.names, *kind.model_fields)}
    if misspelt := set(names.split()) - declared:
        raise NameError(f"{kinds[0].tag} has no port or attribute {min(misspelt)}")
    return frozenset(names.split())


def unhandled(node: Node, names: Collection[str]) -> Iterator[str]:
    """Yields the ports that the node has, and the attributes that it sets, which are not among the names."""
    ports = [port for port in node.inputs | node.outputs if not port.isdigit()]
    attributes = [name for name, value in node.op if value != defaults_of(type(node.op))[name]]
    return (name for name in ports + attributes if name not in names)


def first_unhandled(node: Node, names: Collection[str]) -> str | None:
    return next(unhandled(node, names), None)
