"""The two sides of an attention node, queries and keys: their lengths, and the tensors that hold their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from graphjson._arrays.rounding import Array, Arrays
from graphjson._ir import Graph, Node, Tensor, present
from graphjson._ir.ports import Axis
from graphjson._ops.attention import Attention, attention_of, length_port, page_tables, token_axis
from graphjson._ops.attention.ports import CUMULATIVE_LENGTHS, KEYS, QUERIES


@dataclass(frozen=True, eq=False)
class Side:
    batch: int
    longest: int
    #: The most tokens that the whole batch may have, if the node says.
    total: int | None
    #: The tensor that gives the lengths. With none, every sequence is the longest.
    source: Tensor | None
    is_cumulative: bool
    #: Each tensor with rows for the tokens, and the tokens that a row stands for: more than one in a page table.
    holders: dict[Tensor, int]

    def decode(self, values: Array | None) -> list[int]:
        """Returns the lengths, from the values of `source`."""
        if values is None:
            return [self.longest] * self.batch
        listed: list[int] = values.ravel().tolist()
        return [end - start for start, end in pairwise(listed)] if self.is_cumulative else listed

    def lengths(self, arrays: Arrays) -> list[int] | None:
        """Returns the lengths, or None if they are not among the arrays."""
        values = arrays.get(self.source) if self.source else None
        return None if self.source and values is None else self.decode(values)

    def rows(self, holder: Tensor, lengths: list[int]) -> list[int]:
        return [-(-length // self.holders[holder]) for length in lengths]


def sides_of(op: Attention, node: Node) -> tuple[Side, Side]:
    sizes, tables = op.sizes(node), page_tables(node)

    def side(tokens: Axis, longest: int, total: int | None) -> Side:
        own = (port for port, _ in present(node, *op.inputs, *op.outputs) if token_axis(port) is tokens)
        holders = {node[tables.get(port, port)]: node[port].dim[2] if port in tables else 1 for port in own}
        lengths = length_port(node, tokens)
        return Side(sizes.batch, longest, total, node.inputs.get(lengths), lengths in CUMULATIVE_LENGTHS, holders)

    queries = side(QUERIES, sizes.query_length, op.max_total_seq_len_q)
    return queries, side(KEYS, sizes.key_length, op.max_total_seq_len_kv)


def band(op: Attention, queries: int, keys: int) -> tuple[int, int]:
    """Returns the first and the last key that query 0 sees, were there keys without end. Query n sees n further."""
    diagonal, far = (keys - queries) * (op.diagonal_alignment == "BOTTOM_RIGHT"), queries + keys
    first = -far if op.left_bound is None else diagonal - op.left_bound + 1
    last = far if op.right_bound is None else diagonal + op.right_bound
    return max(-far, min(first, far)), max(-far, min(last, far))


def attentions(graph: Graph) -> Iterator[tuple[Node, Side, Side]]:
    """Yields each attention node, with its query side and its key side."""
    for node in graph.nodes:
        if node.op.is_attention:
            yield node, *sides_of(attention_of(node), node)


def rows_in_use(graph: Graph, arrays: Arrays) -> dict[Tensor, list[int]]:
    """Returns the rows of each sequence that attention reads or writes, for the tensors whose lengths are known."""
    used: dict[Tensor, list[int]] = {}
    for _, *sides in attentions(graph):
        for side in sides:
            if (lengths := side.lengths(arrays)) is not None:
                for holder in side.holders:
                    rows = side.rows(holder, lengths)
                    used[holder] = list(map(max, rows, used.get(holder, rows)))
    return used
