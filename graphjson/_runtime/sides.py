"""The two sides of an attention node, queries and keys: their lengths, and the tensors that hold their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from graphjson._ir.graph import Graph
from graphjson._ir.op import Node, present
from graphjson._ir.tensor import Tensor
from graphjson._ops.attention import KEY_SIDE, QUERY_SIDE, Attention
from graphjson._runtime.rounding import Array, Arrays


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
        """The lengths, from the values of `source`."""
        if values is None:
            return [self.longest] * self.batch
        listed: list[int] = values.ravel().tolist()
        return [end - start for start, end in pairwise(listed)] if self.is_cumulative else listed

    def lengths(self, arrays: Arrays) -> list[int] | None:
        """None if they are not among the arrays."""
        if self.source is None:
            return self.decode(None)
        return self.decode(arrays[self.source]) if self.source in arrays else None

    def rows(self, holder: Tensor, lengths: list[int]) -> list[int]:
        return [-(-length // self.holders[holder]) for length in lengths]


def length_port(node: Node, side: str) -> str:
    return f"CU_SEQ_LEN_{side}" if f"CU_SEQ_LEN_{side}" in node else f"SEQ_LEN_{side}"


def sides_of(op: Attention, node: Node) -> tuple[Side, Side]:
    sizes = op.sizes(node)

    def side(name: str, longest: int, total: int | None, ports: str) -> Side:
        holders = {}
        for port, tensor in present(node, ports):
            table = node.inputs.get(f"Page_table_{port}")
            holders[table or tensor] = tensor.dim[2] if table else 1
        port = length_port(node, name)
        return Side(sizes.batch, longest, total, node.inputs.get(port), port.startswith("CU_"), holders)

    return (
        side("Q", sizes.query_length, op.max_total_seq_len_q, QUERY_SIDE),
        side("KV", sizes.key_length, op.max_total_seq_len_kv, KEY_SIDE),
    )


def attentions(graph: Graph) -> Iterator[tuple[Node, Side, Side]]:
    """Each attention node, with its query side and its key side."""
    for node in graph.nodes:
        if isinstance(node.op, Attention):
            yield node, *sides_of(node.op, node)


def rows_in_use(graph: Graph, arrays: Arrays) -> dict[Tensor, list[int]]:
    """For each sequence, the rows of a tensor that attention reads or writes, where the lengths are known."""
    used: dict[Tensor, list[int]] = {}
    for _, *sides in attentions(graph):
        for side in sides:
            if (lengths := side.lengths(arrays)) is not None:
                for holder in side.holders:
                    rows = side.rows(holder, lengths)
                    used[holder] = list(map(max, rows, used.get(holder, rows)))
    return used
