"""Turns a graph into boxes and arrows, and writes those as DOT or Mermaid for other programs to lay out."""

import re
from dataclasses import dataclass
from textwrap import TextWrapper
from typing import NamedTuple

from graphjson._analysis import meaning
from graphjson._diagnostics import printable, quote
from graphjson._ir import Graph, Node, Tensor, Uses
from graphjson._ir.graph import reachable
from graphjson._show.facts import TensorRoles, attributes, extras

#: The fill and the outline of each kind of box.
COLOURS = {
    "node": ("#fff4d6", "#b7791f"),
    "input": ("#e3f0ff", "#2b6cb0"),
    "output": ("#e2f7e6", "#2f855a"),
    "virtual": ("#f4f4f5", "#71717a"),
    "scalar": ("#ffffff", "#2b6cb0"),
}
RAGGED_COLOUR = "#a21caf"
_LONGEST_LINE = 80
_MOST_NODES_ACROSS = 3
_WRAPPER = TextWrapper(36, break_on_hyphens=False)
#: All that Mermaid could take for markup. An underscore within a word is not.
_MERMAID_SYNTAX = re.compile(r"[^\w ,.\[\]=×·-]|(?<![^\W_])_|_(?![^\W_])|^[\d\[= -]")


@dataclass(frozen=True, eq=False)
class Box:
    """Stands for a node or a tensor. `key` is an identifier that holds none of the user's text."""

    key: str
    kind: str
    lines: list[str]


class Arrow(NamedTuple):
    """Leads to or from a node's port, or from offsets to the tensor that is ragged over them."""

    tail: Box
    head: Box
    label: str
    is_ragged: bool = False


class Picture:
    """Holds a graph's boxes and arrows.

    A small graph runs from left to right, with a box for each tensor. A larger one would be too wide for a page, so it
    `is_tall`: it runs from top to bottom, each node's box lists its own inputs and results, and a view is only a shape
    on an arrow.
    """

    def __init__(self, graph: Graph) -> None:
        self.boxes: list[Box] = []
        self.arrows: list[Arrow] = []
        self.is_tall = len(graph.nodes) > _MOST_NODES_ACROSS
        (self._add_nodes if self.is_tall else self._add_nodes_and_tensors)(graph, TensorRoles(graph))

    def _add_nodes_and_tensors(self, graph: Graph, roles: TensorRoles) -> None:
        tensors = {
            tensor: _box(f"t{index}", roles.role(tensor), _tensor_lines(roles, tensor))
            for index, tensor in enumerate(reachable(graph, peer_stats=True))
        }
        self.boxes += tensors.values()
        for index, node in enumerate(graph.nodes):
            lines = [meaning.kind(node), node.name and quote(node.name), *attributes(node, graph)]
            self.boxes.append(box := _box(f"n{index}", "node", lines))
            for side, port, tensor in meaning.in_port_order(node):
                ends = (box, tensors[tensor]) if side == "outputs" else (tensors[tensor], box)
                self.arrows.append(Arrow(*ends, _fitted(port)))
        for tensor, box in tensors.items():
            if tensor.ragged_offset is not None:
                self.arrows.append(Arrow(tensors[tensor.ragged_offset], box, "ragged offsets", is_ragged=True))

    def _add_nodes(self, graph: Graph, roles: TensorRoles) -> None:
        uses, boxes = Uses(graph.nodes), {}
        earlier, folded, origins = set[Node | None]([None]), set[Node](), dict[Tensor, Tensor]()
        for node in graph.nodes:
            # In an invalid graph, a view may come before the node that it reads from, or be part of a cycle.
            if _is_folded(node, uses) and uses.producer(node["X"]) in earlier:
                folded.add(node)
                origins[node["Y"]] = origins.get(node["X"], node["X"])
            earlier.add(node)

        def origin(tensor: Tensor) -> Tensor:
            return origins.get(tensor, tensor)

        def viewed(tensor: Tensor) -> str:
            return f" as {'×'.join(map(str, tensor.dim))}" * (tensor in origins)

        for index, node in enumerate(graph.nodes):
            if node in folded:
                continue
            lines = [f"{index}  {meaning.kind(node)}", node.name and quote(node.name), *attributes(node, graph)]
            for side, port, tensor in meaning.in_port_order(node):
                if side == "outputs":
                    lines.append(f"{port} → {_summary(roles, tensor)}")
                elif not uses.producer(origin(tensor)):
                    lines.append(f"{port} ← {_summary(roles, origin(tensor))}{viewed(tensor)}")
            wrapped = [piece for line in lines for piece in _WRAPPER.wrap(_fitted(line))]
            is_output = any(not tensor.is_virtual for tensor in node.outputs.values())
            boxes[node] = Box(f"n{index}", "output" if is_output else "virtual" if node.op.is_view else "node", wrapped)
        self.boxes += boxes.values()
        for node, box in boxes.items():
            for side, port, tensor in meaning.in_port_order(node):
                if side == "inputs" and (source := uses.producer(origin(tensor))):
                    written = [f"{name} → " for name, result in source.outputs.items() if result is origin(tensor)]
                    label = f"{written[0] if len(source.outputs) > 1 else ''}{port}{viewed(tensor)}"
                    self.arrows.append(Arrow(boxes[source], box, _fitted(label), tensor.ragged_offset is not None))


def _is_folded(node: Node, uses: Uses) -> bool:
    """Returns whether the node is a view that only leads to other nodes, and so is shown on their arrows."""
    if not (node.op.is_view and node.inputs.keys() == {"X"} and node.outputs.keys() == {"Y"}):
        return False
    return node["Y"].is_virtual and bool(uses.readers(node["Y"])) and uses.producer(node["Y"]) is node


def _summary(roles: TensorRoles, tensor: Tensor) -> str:
    if tensor.scalar:
        return meaning.scalar_text(tensor.scalar)
    offsets = tensor.ragged_offset and f"ragged over {tensor.ragged_offset.name or f'uid {tensor.ragged_offset.uid}'}"
    name = "" if tensor.is_virtual else tensor.name[:_LONGEST_LINE] or f"uid {tensor.uid}"
    layout = "" if tensor.is_virtual or roles.layout(tensor) == "row-major" else roles.layout(tensor)
    return " ".join(filter(None, (name, tensor.data_type or "?", "×".join(map(str, tensor.dim)), offsets or layout)))


def _tensor_lines(roles: TensorRoles, tensor: Tensor) -> list[str]:
    shape = "×".join(map(str, tensor.dim)) or "?"
    name = f"{tensor.name[:_LONGEST_LINE]} · " * bool(tensor.name)
    return [f"{name}uid {tensor.uid}", f"{tensor.data_type or '?'} {shape}", roles.layout(tensor), *extras(tensor)]


def _fitted(line: str) -> str:
    return printable(line if len(line) <= 2 * _LONGEST_LINE else f"{line[: 2 * _LONGEST_LINE]}…")


def _box(key: str, kind: str, lines: list[str]) -> Box:
    return Box(key, kind, [_fitted(line) for line in lines if line])


def as_dot(picture: Picture) -> str:
    def quoted(*lines: str) -> str:
        escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
        return '"' + "\\n".join(escaped) + '"'

    statements = [f"rankdir={'TB' if picture.is_tall else 'LR'}", 'node [shape=box, fontname="monospace", fontsize=11]']
    statements.append('edge [fontname="monospace", fontsize=9]')
    for box in picture.boxes:
        (fill, outline), style = COLOURS[box.kind], "filled" if box.kind == "node" else "filled,rounded"
        look = f'style="{style}", fillcolor="{fill}", color="{outline}"'
        statements.append(f"{box.key} [label={quoted(*box.lines)}, {look}]")
    for arrow in picture.arrows:
        look = f', style=dashed, color="{RAGGED_COLOUR}", fontcolor="{RAGGED_COLOUR}"' * arrow.is_ragged
        statements.append(f"{arrow.tail.key} -> {arrow.head.key} [label={quoted(arrow.label)}{look}]")
    return "digraph graphjson {\n" + "".join(f"    {statement};\n" for statement in statements) + "}\n"


def as_mermaid(picture: Picture) -> str:
    def quoted(*lines: str) -> str:
        return '"' + "<br>".join(_MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", line) for line in lines) + '"'

    statements = []
    for box in picture.boxes:
        opening, closing = "[]" if box.kind == "node" else "()"
        statements.append(f"{box.key}{opening}{quoted(*box.lines)}{closing}:::{box.kind}Box")
    for arrow in picture.arrows:
        line = "-.->" if arrow.is_ragged else "-->"
        statements.append(f"{arrow.tail.key} {line}|{quoted(arrow.label or ' ')}| {arrow.head.key}")
    for kind, (fill, outline) in COLOURS.items():
        statements.append(f"classDef {kind}Box fill:{fill},stroke:{outline},color:#111")
    return f"flowchart {'TB' if picture.is_tall else 'LR'}\n" + "".join(
        f"    {statement}\n" for statement in statements
    )
