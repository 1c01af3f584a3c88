"""Cuts a paged cache, and turns one into plain keys and values."""

from collections.abc import Mapping

import numpy as np

from graphjson._arrays.ragged import packing
from graphjson._arrays.rounding import Array
from graphjson._debug.reduce.case import Case, CaseDraft
from graphjson._ir import Node, Tensor
from graphjson._ir.node import set_attributes
from graphjson._ir.strides import row_major
from graphjson._ops.attention import attention_of, page_tables


def _slots(case: Case, pool: Tensor, table: Tensor, keys: Array) -> Array:
    """Returns, for each sequence and key, the row of the pool that holds it, or -1 if the table names no page."""
    entries = np.full((table.dim[0], table.dim[2]), -1, np.int64)
    rows = packing(table, case.inputs).sequences(case.inputs[table]) if table.ragged_offset else case.inputs[table]
    for own, pages in zip(entries, rows, strict=True):
        own[: pages.size] = pages.ravel()
    pages, size = entries[:, keys // pool.dim[2]], pool.dim[2]
    return np.where((pages >= 0) & (pages < pool.dim[0]), pages * size + keys % size, -1)


def _gathered(case: Case, pool: Tensor, slots: Array) -> Array:
    """Returns [n, heads, rows, width] for [n, rows] slots."""
    page, row = np.divmod(slots, pool.dim[2])
    return case.inputs[pool][page, :, row].swapaxes(1, 2)


def repage(draft: CaseDraft, old: Node, kept: Mapping[Tensor, list[Array]], keys: Array) -> None:
    """Fills new pages with the kept keys of the kept sequences. Pages keep their order, and shared ones stay shared."""
    case, node, ports = draft.case, draft.nodes[old], page_tables(old)
    for port in ports.values():
        draft.values.pop(node[port], None)
    for pool_port, port in ports.items():
        pool, table, new_pool, new_table = old[pool_port], old[port], node[pool_port], node[port]
        batch, size = kept[table][0], new_pool.dim[2]
        count = -(-len(keys) // size)
        new_table.dim, new_pool.dim = (len(batch), 1, count, 1), (len(batch) * count, *new_pool.dim[1:])
        if not case.inputs:
            continue
        # The last page keeps what lay behind its last key, which a kernel may read.
        filled = np.append(keys, keys[-1] + 1 + np.arange(count * size - len(keys)))
        slots = _slots(case, pool, table, filled.clip(max=table.dim[2] * pool.dim[2] - 1))[batch].reshape(-1, size)
        is_named = slots[:, 0] >= 0
        pages, numbers = np.unique(np.where(slots < 0, slots[:, :1], slots)[is_named], axis=0, return_inverse=True)
        entries = np.full(len(slots), -1, case.inputs[table].dtype)
        entries[is_named] = numbers.ravel()
        values = _gathered(case, pool, pages if len(pages) else np.zeros((1, size), int))
        draft.values[new_pool] = values[:, kept[pool][1]][..., kept[pool][3]]
        new_pool.dim = draft.values[new_pool].shape
        if table.ragged_offset:
            covered = np.searchsorted(keys, np.take(packing(table, case.inputs).rows, batch) * pool.dim[2])
            rows = draft.rows[new_table] = (-(-covered // size)).tolist()
            sequences = entries.reshape(len(batch), 1, count, 1)
            draft.sequences[new_table] = [s[:, :n] for s, n in zip([*sequences, sequences[0]], [*rows, 0], strict=True)]
        else:
            draft.rewriter.set_port(node, port, assigned := draft.assign(new_table, entries))
            assigned.stride = assigned.stride if assigned is new_table else row_major(assigned.dim)
    if vars(node.op)["max_seq_len_kv"] is not None or attention_of(node).sizes(node).key_length != len(keys):
        set_attributes(node, max_seq_len_kv=len(keys))


def unpaged(case: Case, old: Node) -> Case:
    """Returns the case with the node's keys and values in plain tensors. Raises GraphError if that is not valid."""
    draft, sizes = CaseDraft(case), attention_of(old).sizes(old)
    node = draft.nodes[old]
    for pool_port, port in page_tables(old).items():
        pool, new = old[pool_port], node[pool_port]
        new.dim = (sizes.batch, pool.dim[1], sizes.key_length, pool.dim[3])
        new.stride = row_major(new.dim)
        if pool in case.inputs:
            draft.values[new] = _gathered(
                case, pool, _slots(case, pool, old[port], np.arange(sizes.key_length)).clip(0)
            )
        draft.rows.pop(node[port], None)
        draft.rewriter.set_port(node, port, None)
    set_attributes(node, max_seq_len_kv=None)
    return draft.finish()
