"""The public way to cut a graph and its inputs together."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from graphjson._arrays.binding import bind, inputs_of, keys_of, match_keys, names_any, require_all
from graphjson._arrays.errors import refuse
from graphjson._arrays.rounding import Array
from graphjson._backends.plan import checked_graph, locating_errors
from graphjson._builder.graph import Graph
from graphjson._debug.reduce.axes import Factoring, keys_axis
from graphjson._debug.reduce.case import Case, agrees_with_forward, has_slopes, recomputed
from graphjson._debug.reduce.cutting import select, tightened
from graphjson._debug.reduce.nodes import with_index_inputs, with_nodes
from graphjson._diagnostics.rules import shapes
from graphjson._inputs.index_checks import check_values
from graphjson._ir import Node, label
from graphjson._ir.arguments import graph_error, integer, integers, wrong_value
from graphjson._ir.graph import copy_into, reachable
from graphjson._ir.relations import Extent, Factor, extent_of
from graphjson._ops.attention import page_tables
from graphjson._verify import Checked

#: An index, a slice, or several indices. Their order does not matter.
Indices = int | slice | Iterable[int]


def cut(
    graph: Graph,
    inputs: Mapping[Any, Any],
    *,
    sequences: Indices | None = None,
    heads: Indices | None = None,
    tokens: Indices | None = None,
    queries: Indices | None = None,
    keys: Indices | None = None,
    pages: Indices | None = None,
    channels: Indices | None = None,
    axes: Mapping[tuple[Any, int], Indices] | None = None,
    nodes: Iterable[Node] | None = None,
) -> tuple[Graph, dict[str, Array]]:
    """Keeps a part of a graph and the same part of its inputs. Offsets, lengths and page tables follow.

    Where the graph allows no such part, the smallest one that holds it is kept, such as whole blocks of a block scale.
    A backward node's O, Stats and statistics are computed again if the cut changes them, unless they were wrong before.

    Args:
        graph: The graph, which is not changed.
        inputs: Every input, by name, uid or tensor, or none to cut only the graph. Outputs among them are ignored.
        sequences: The entries of the batch to keep, of attention or a convolution.
        heads: The query heads to keep. With grouped queries, each brings its whole group.
        tokens: The positions to keep in every sequence, of both the queries and the keys.
        queries: The positions to keep of the queries alone.
        keys: The positions to keep of the keys alone.
        pages: The pages to keep of every sequence, by their positions in the page table.
        channels: The columns to keep of each head of attention, or the input channels of a convolution.
        axes: The indices to keep of any other axes, as in `{("x", 1): range(8)}`.
        nodes: The nodes to keep. The reference computes the inputs that they then lack.

    Returns:
        A new graph with the same names and uids, and its inputs by name where that is unique and otherwise by uid.

    Raises:
        GraphError: An index is out of range, an input does not fit, or the part would not be a valid graph.
    """
    checked = checked_graph(graph)
    resolved = checked.require()
    with locating_errors(checked):
        arrays = bind(
            resolved, {key: a for key, a in checked.rekeyed(inputs).items() if not names_any(key, resolved.outputs)}
        )
        if arrays:
            require_all(resolved, arrays)
            refuse(check_values(resolved, arrays))
    case = Case(resolved, arrays)
    if nodes is not None:
        chosen, origins = list(nodes), checked.analysis.origins()
        if not chosen or any(node not in graph.nodes for node in chosen):
            raise wrong_value("nodes", chosen, "one or more nodes of the graph")
        case = with_nodes(case, {node for node in resolved.nodes if origins[node] in chosen})
    named = dict(sequences=sequences, heads=heads, tokens=tokens, queries=queries, keys=keys, pages=pages)  # noqa: C408
    given = {name: wanted for name, wanted in (named | {"channels": channels}).items() if wanted is not None}
    if given or axes:
        case = _selected(with_index_inputs(case), given, axes or {}, checked)
    copies = copy_into(result := Graph(), case.graph, reachable(case.graph, peer_stats=True))
    for tensor in copies.values():
        tensor._owner = result
    names = keys_of(case.graph)
    return result, {names[t]: case.inputs[t].copy() for t in inputs_of(case.graph) if t in case.inputs}


def _selected(
    case: Case, named: Mapping[str, Indices], others: Mapping[tuple[Any, int], Indices], checked: Checked
) -> Case:
    axes, selection = Factoring(case.graph), dict[Factor, list[int]]()
    free = axes.free_factors()
    for name, axis, wanted in (*_named_axes(case, named), *_other_axes(case, others, checked)):
        chosen = axes.covering(axis, wanted)
        if len(set(wanted)) < extent_of(axis) and not (chosen and free.issuperset(chosen)):
            help = "Cut the tensor that its extent follows from, or first cut away the node that fixes it."
            raise graph_error(shapes.OPERAND_SHAPES, f"{name} cannot be cut in this graph", help)
        for factor, kept in chosen.items():
            if selection.setdefault(factor, kept) != kept:
                message = f"{name} shares an axis with another argument, which keeps other indices of it"
                raise graph_error(shapes.OPERAND_SHAPES, message, "Give only one of the two.")
    result = select(case, axes, selection)
    result = tightened(result) if case.inputs else result
    changes_forward = others or has_slopes(case.graph) or named.keys() - {"sequences", "heads"}
    return recomputed(result) if case.inputs and changes_forward and agrees_with_forward(case) else result


def _named_axes(case: Case, named: Mapping[str, Indices]) -> Iterator[tuple[str, Extent, list[int]]]:
    attention = [node for node in case.graph.nodes if node.op.is_attention]
    images = [node["X" if "X" in node else "DX"] for node in case.graph.nodes if node.op.is_convolution][:1]
    for name, given in named.items():
        wanted = given if isinstance(given, slice | int | Integral) else list(given)
        found = [each for node in attention for each in _of_attention(node, name, wanted)]
        if not found and (position := {"sequences": 0, "channels": 1}.get(name)) is not None:
            found = [((image, position), _listed(name, wanted, image.dim[position])) for image in images]
        if not found:
            message = f"no node of the graph says which axis holds the {name}"
            raise graph_error(shapes.OPERAND_SHAPES, message, 'Name the axis, as in axes={("x", 1): range(8)}.')
        yield from ((f"the {name}", axis, indices) for axis, indices in found)


def _of_attention(node: Node, name: str, wanted: Indices) -> Iterator[tuple[Extent, list[int]]]:
    query, keys = node["Q"], keys_axis(node)
    if name == "heads":
        group = query.dim[1] // min(node["K"].dim[1], node["V"].dim[1])
        firsts = {head // group * group for head in _listed(name, wanted, query.dim[1])}
        yield (query, 1), [first + head for first in firsts for head in range(group)]
    elif name == "pages":
        for size in [node[pool].dim[2] for pool in page_tables(node)][:1]:
            pages = _listed(name, wanted, -(-extent_of(keys) // size))
            yield keys, [key for page in pages for key in range(page * size, min((page + 1) * size, extent_of(keys)))]
    else:
        table: dict[str, list[Extent]] = {
            "sequences": [(query, 0)],
            "tokens": [(query, 2), keys],
            "queries": [(query, 2)],
            "keys": [keys],
            "channels": [(query, 3), (node["V"], 3)],
        }
        yield from ((axis, _listed(name, wanted, extent_of(axis))) for axis in table[name])


def _other_axes(
    case: Case, axes: Mapping[tuple[Any, int], Indices], checked: Checked
) -> Iterator[tuple[str, Extent, list[int]]]:
    for key, wanted in axes.items():
        if not isinstance(key, tuple) or len(key) != 2:
            raise wrong_value("a key of axes", key, "a tensor, its name or its uid, and then an axis")
        (tensor,) = match_keys(case.graph, [checked.counterpart(key[0])], case.graph.tensors, "operand").values()
        (position,) = _listed(f"the axis of {label(tensor)}", integer("an axis", key[1]), len(tensor.dim))
        name = f"axis {position} of {label(tensor)}"
        yield name, (tensor, position), _listed(name, wanted, tensor.dim[position])


def _listed(name: str, wanted: Indices, extent: int) -> list[int]:
    if isinstance(wanted, slice):
        indices = list(range(extent)[wanted])
    else:
        indices = list(integers(name, wanted if isinstance(wanted, Iterable) else [wanted]))
    if not indices or not -extent <= min(indices) <= max(indices) < extent:
        shown = wanted if isinstance(wanted, slice) or not indices else max(indices, key=abs)
        raise wrong_value(f"an index of {name}", shown, f"from 0 to {extent - 1}")
    return [index % extent for index in indices]
