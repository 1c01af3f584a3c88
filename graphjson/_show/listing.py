"""Lists a graph as text."""

from collections.abc import Iterable, Iterator, Sequence

from graphjson._analysis import meaning
from graphjson._diagnostics import listing, printable, quote
from graphjson._ir import Graph, Node, Tensor, label
from graphjson._ir.graph import reachable
from graphjson._ops.attention import attention_of
from graphjson._show.facts import TensorRoles, attributes, band_mask, extras, size_in_bytes

_HEADINGS = ("uid", "name", "role", "type", "dim", "stride", "layout", "bytes", "")


def as_text(graph: Graph, *, is_valid: bool) -> str:
    roles, flops = TensorRoles(graph), {node: node.op.flops(node) for node in graph.nodes if is_valid}
    tensors = sorted(reachable(graph, peer_stats=True), key=lambda tensor: tensor.uid or 0)
    sections = (
        _context(graph),
        _nodes(graph, flops),
        table([_HEADINGS, *(_row(roles, tensor) for tensor in tensors)]),
        _totals(roles, tensors, flops) if is_valid else ["The graph is invalid, so it is filled in only in part."],
    )
    return "\n".join(filter(None, ("".join(f"{printable(line)}\n" for line in lines) for lines in sections)))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _context(graph: Graph) -> Iterator[str]:
    context = graph.context
    types = {kind: getattr(context, f"{kind}_data_type") for kind in ("io", "intermediate", "compute")}
    usual = meaning.of_graph(Graph())
    settings = {name: value for name, value in meaning.of_graph(graph).items() if value != usual.get(name)}
    stated = ", ".join(f"{name} {value}" for name, value in (types | settings).items() if value)
    yield f"graph{f' {quote(context.name)}' if context.name else ''}: {stated or 'no default types'}"


def _nodes(graph: Graph, flops: dict[Node, int | None]) -> Iterator[str]:
    for index, node in enumerate(graph.nodes):
        name, count = f" {quote(node.name)}" if node.name else "", flops.get(node)
        yield f"node {index}: {meaning.kind(node)}{name}" + (f", {count:,} FLOPs" if count else "")
        if stated := attributes(node, graph):
            yield f"    {', '.join(stated)}"
        if node.op.is_attention and node in flops and (mask := band_mask(attention_of(node), node)):
            yield f"    mask: {mask}"
        ports = [(port, "→" if side == "outputs" else "←", label(t)) for side, port, t in meaning.in_port_order(node)]
        yield from (f"    {line}" for line in table(ports))


def _row(roles: TensorRoles, tensor: Tensor) -> tuple[str, ...]:
    size, offsets = size_in_bytes(tensor), tensor.ragged_offset
    return (
        str(tensor.uid),
        quote(tensor.name) if tensor.name else "",
        roles.role(tensor),
        tensor.data_type or "?",
        *(str(list(values)) if values else "?" for values in (tensor.dim, tensor.stride)),
        roles.layout(tensor),
        "?" if size is None else f"{'≤ ' * bool(offsets)}{size:,}",
        ", ".join(([f"offsets {label(offsets)}"] if offsets else []) + extras(tensor)),
    )


def _totals(roles: TensorRoles, tensors: Iterable[Tensor], flops: dict[Node, int | None]) -> Iterator[str]:
    sizes = dict.fromkeys(("input", "output", "virtual", "scalar"), 0)
    for tensor in tensors:
        sizes[roles.role(tensor)] += size_in_bytes(tensor) or 0
    yield f"bytes: {sizes['input']:,} in inputs, {sizes['output']:,} in outputs, {sizes['virtual']:,} virtual"
    uncounted = sorted({node.tag for node, count in flops.items() if count is None})
    yield f"FLOPs: {sum(filter(None, flops.values())):,}" + (
        f", not counting {listing(uncounted)}" if uncounted else ""
    )
