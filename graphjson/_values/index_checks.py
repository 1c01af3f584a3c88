"""Checks on the values that say where other values are: lengths, offsets, page tables and routing."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from graphjson._diagnostics import Finding, Rule
from graphjson._diagnostics.rules import values
from graphjson._interpreter import with_derived
from graphjson._ir import Graph, Node, Role, Tensor, connected, label, title, type_of
from graphjson._ir.dtypes import BITS, INT32_MAX
from graphjson._ops import Opaque
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._runtime.binding import bind_partly
from graphjson._runtime.errors import RunError
from graphjson._runtime.groups import destinations, groups_of, index_limits, override_limits
from graphjson._runtime.ragged import Packing, is_placed, packing, ragged_tensors, sequence_span, token_stride
from graphjson._runtime.rounding import Array, Arrays
from graphjson._runtime.sides import Side, attentions, rows_in_use
from graphjson._verify import unknown_parts

_ROW_ALIGNMENT_BITS = 128
_MOST_SHOWN = 6


def check_inputs(graph: Graph, given: Mapping[str, ArrayLike]) -> list[Finding]:
    """Checks the keys, shapes, types and values of the arrays in a tensor file."""
    if any(isinstance(node.op, Opaque) for node in graph.nodes):
        return unknown_parts(graph)  # the shapes after such a node may be unknown too
    arrays, findings = bind_partly(graph, given)
    return findings + check_values(graph, arrays)


def check_values(graph: Graph, arrays: Arrays) -> list[Finding]:
    """Checks the values of some or all of the inputs. One mistake gives one finding."""
    try:
        known = with_derived(graph, arrays)
        ragged_tensors(graph)  # refuses offsets that are nested too deeply
    except RunError as error:
        return error.findings
    findings: dict[tuple[Rule, object], Finding] = {}
    for check in (_check_lengths, _check_offsets, _check_workspaces, _check_pages, _check_overrides, _check_groups):
        for finding in check(graph, known):
            findings.setdefault((finding.rule, finding.subject), finding)
            if finding.is_error and isinstance(finding.subject, Tensor):
                known.pop(finding.subject, None)  # the checks are lazy, so none goes on to use it
    return list(findings.values())


def _at(rule: Rule, tensor: Tensor, problem: str, help: str | None = None) -> Finding:
    return rule.at(tensor, (), f"{label(tensor)}: {problem}", help)


def _shown(numbers: Sequence[int]) -> str:
    return f"[{', '.join(map(str, numbers[:_MOST_SHOWN]))}{', …' if len(numbers) > _MOST_SHOWN else ''}]"


def _disorder(numbers: Sequence[int]) -> str | None:
    for index, (before, number) in enumerate(pairwise([0, *numbers])):
        if number < before:
            cause = "negative" if number < 0 else f"less than the {before} before it"
            return f"entry {index} is {number}, which is {cause}"
    return None


def _outside(numbers: Array, highest: int, first: int = 0) -> str | None:
    """Describes the first entry that is not from 0 to `highest`, counting entries from `first`."""
    for index in np.flatnonzero((numbers < 0) | (numbers > highest)):
        return f"entry {first + index} is {numbers.flat[index]}, outside 0 to {highest}"
    return None


def _check_lengths(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node, queries, keys in attentions(graph):
        yield from filter(None, (_check_side(node, side, known) for side in (queries, keys)))
        # A dense Q has rows for a sequence whatever its length.
        query_lengths = (node["Q"].ragged_offset and queries.lengths(known)) or [1] * keys.batch
        for sequence, (asked, length) in enumerate(zip(query_lengths, keys.lengths(known) or (), strict=False)):
            if asked and not length and keys.source:
                yield _at(values.NO_KEYS, keys.source, f"sequence {sequence} has no keys")


def _check_side(node: Node, side: Side, known: Arrays) -> Finding | None:
    if side.source is None or (lengths := side.lengths(known)) is None:
        return None
    if side.is_cumulative and (problem := _disorder(known[side.source].ravel().tolist())):
        return _at(values.OFFSETS_ORDER, side.source, problem)
    for sequence, length in enumerate(lengths):
        if not 0 <= length <= side.longest:
            problem = f"sequence {sequence} has length {length}, but {title(node)} takes 0 to {side.longest}"
            return _at(values.LENGTH_RANGE, side.source, problem)
    if side.total is not None and sum(lengths) > side.total and any(t.ragged_offset for t in side.holders):
        problem = f"the lengths add up to {sum(lengths)}, but {title(node)} declares a total of {side.total}"
        return _at(values.TOKEN_TOTAL, side.source, problem)
    return None


def _check_offsets(graph: Graph, known: Arrays) -> Iterator[Finding]:
    ragged, in_use = ragged_tensors(graph), rows_in_use(graph, known)
    offsets = {tensor.ragged_offset for tensor in ragged}
    absent = offsets - known.keys()
    with_buffers = {tensor.ragged_offset for tensor in ragged if tensor in known}
    attended = {node[port] for node, *_ in attentions(graph) for port in "QKVO"}
    for tensor in ragged:
        assert tensor.ragged_offset is not None
        source, rows = tensor.ragged_offset, in_use.get(tensor)
        finding = _check_int32_range(source, tensor, rows or []) if source in absent else None
        if source not in absent and is_placed(tensor, known):
            places, buffer = packing(tensor, known), known.get(tensor)
            is_best_evidence = tensor not in offsets and (buffer is not None or source not in with_buffers)
            finding = (
                _check_order(source, places)
                or (_check_spacing(source, places, rows) if rows else None)
                or (_check_unit(source, places, buffer) if not rows and is_best_evidence else None)
                or _check_buffer_size(source, places, buffer, tensor in offsets)
                or (_check_alignment(source, places) if tensor in attended else None)
            )
        if finding:
            yield finding


def _check_int32_range(source: Tensor, tensor: Tensor, rows: list[int]) -> Finding | None:
    """Checks, from the lengths alone, that INT32 offsets could reach the last token."""
    end = sum(rows) * token_stride(tensor) // tensor.ragged_offset_multiplier
    if source.data_type != "INT32" or end <= INT32_MAX:
        return None
    return _at(values.OFFSETS_WRAPPED, source, f"the {sum(rows)} tokens of {label(tensor)} take INT32 offsets to {end}")


def _check_order(source: Tensor, places: Packing) -> Finding | None:
    problem, tensor = _disorder(places.offsets), places.tensor
    if problem is None:
        return None
    steps = [step % 2**32 for step in places.steps]
    longest = max(tensor.dim[2] * token_stride(tensor), tensor.stride[0]) // tensor.ragged_offset_multiplier
    if places.offsets[0] >= 0 and min(places.offsets) != -1 and max(steps) <= min(longest, INT32_MAX):
        end = places.offsets[0] + sum(steps)
        problem += f": the offsets look wrapped at 32 bits on the way to {end}"
        return _at(values.OFFSETS_WRAPPED, source, problem)
    return _at(values.OFFSETS_ORDER, source, problem)


def _check_spacing(source: Tensor, places: Packing, rows: list[int]) -> Finding | None:
    short = next((sequence for sequence, fit in enumerate(places.rows) if fit < rows[sequence]), None)
    if short is None:
        return None
    tensor, steps = places.tensor, places.steps
    stride, multiplier = token_stride(tensor), tensor.ragged_offset_multiplier
    nearer_to_tokens = sum(steps) ** 2 * multiplier < sum(rows) ** 2 * stride
    if nearer_to_tokens and all(step >= count for step, count in zip(steps, rows, strict=True)):
        return _in_tokens(source, places)
    problem = (
        f"sequence {short} of {label(tensor)} has {rows[short]} rows of stride {stride}, which take "
        f"{rows[short] * stride} elements, but the next offset is {steps[short] * multiplier} elements on"
    )
    return _at(values.OFFSETS_TOO_CLOSE, source, problem)


def _check_unit(source: Tensor, places: Packing, buffer: Array | None) -> Finding | None:
    """Checks, with no lengths to go by, for offsets that hold no row or would suit the buffer better as tokens."""
    stride, multiplier = token_stride(places.tensor), places.tensor.ragged_offset_multiplier
    if stride <= multiplier or not any(places.steps):
        return None
    if buffer is None:
        return None if any(places.rows) else _in_tokens(source, places)
    spare = buffer.size - places.offsets[-1] * stride
    splits_rows = any(step * multiplier % stride for step in places.steps)
    return _in_tokens(source, places) if spare == 0 or (spare > 0 and splits_rows) else None


def _in_tokens(source: Tensor, places: Packing) -> Finding:
    tensor, stride = places.tensor, token_stride(places.tensor)
    wanted = [offset * stride // tensor.ragged_offset_multiplier for offset in places.offsets]
    problem = f"{_shown(places.offsets)} look like tokens, but a token of {label(tensor)} is {stride} elements"
    return _at(values.OFFSETS_IN_TOKENS, source, problem, f"Give {_shown(wanted)}, or set the multiplier to {stride}.")


def _check_buffer_size(source: Tensor, places: Packing, buffer: Array | None, holds_offsets: bool) -> Finding | None:
    tensor = places.tensor
    # The last token needs no padding after it: K's buffer may be a view into a packed QKV.
    needed = places.size - max(0, token_stride(tensor) - sequence_span(tensor, 1))
    if holds_offsets:
        needed = max(needed, places.starts[-2] + 1)
    if buffer is None or buffer.size >= needed:
        return None
    problem = f"the offsets reach {needed} elements into {label(tensor)}, but its buffer has {buffer.size}"
    return _at(values.OFFSETS_PAST_BUFFER, source, problem)


def _check_alignment(source: Tensor, places: Packing) -> Finding | None:
    for sequence, (start, rows) in enumerate(zip(places.starts, places.rows, strict=False)):
        if rows and (bits := start * BITS[type_of(places.tensor)]) % _ROW_ALIGNMENT_BITS:
            problem = f"sequence {sequence} of {label(places.tensor)} starts at byte {bits // 8}"
            return _at(values.OFFSETS_UNALIGNED, source, problem)
    return None


def _check_workspaces(graph: Graph, known: Arrays) -> Iterator[Finding]:
    """cuDNN sizes backward attention's workspace by the declared totals, and addresses it by the caller's offsets."""
    for node, queries, keys in attentions(graph):
        if not node.op.is_backward:
            continue
        # Keys have a workspace only where the gradients of several query heads are summed into one.
        grouped = [port for port in ("dK", "dV") if node[port].dim[1] != node["Q"].dim[1]]
        for side, name, ports in ((queries, "q", ["dQ", "Stats"]), (keys, "kv", grouped)):
            for tensor in (node[port] for port in ports):
                lengths = side.lengths(known)
                if side.total is None or not (lengths and tensor.ragged_offset and is_placed(tensor, known)):
                    continue
                starts = (-(-start // token_stride(tensor)) for start in packing(tensor, known).starts)
                ends = [start + length if length else 0 for start, length in zip(starts, lengths, strict=False)]
                if (end := max(ends)) > side.total:
                    problem = (
                        f"sequence {ends.index(end)} of {label(tensor)} ends at token {end}, but {title(node)} "
                        f"declares a total of {side.total}, so cuDNN would write past its workspace"
                    )
                    help = f"The total must count the gaps too. Set max_total_seq_len_{name} to at least {end}."
                    yield _at(values.TOKEN_TOTAL, tensor.ragged_offset, problem, help)
                    break


def _check_pages(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node, _, keys in attentions(graph):
        for port, table in connected(node, Role.PAGE_TABLE):
            lengths, pool = keys.lengths(known), node[port.like or port]
            if table not in known or not is_placed(table, known):
                continue
            rows = packing(table, known).sequences(known[table]) if table.ragged_offset else known[table]
            for sequence, pages in enumerate(rows):
                pages = pages.ravel()
                # With the lengths unknown, a negative entry may be a filler that is never read.
                used = pages.clip(0) if lengths is None else pages[: -(-lengths[sequence] // pool.dim[2])]
                if problem := _outside(used, pool.dim[0] - 1):
                    problem = f"in sequence {sequence}, {problem}, the pages of {label(pool)}"
                    yield _at(values.PAGE_RANGE, table, problem)
                    break


def _check_overrides(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node in graph.nodes:
        for port, highest in override_limits(node).items():
            if node[port] in known and (problem := _outside(known[node[port]], highest)):
                yield _at(values.LENGTH_RANGE, node[port], f"{problem}, the {port[0]} of {title(node)}")


def _check_groups(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node in graph.nodes:
        for _, offsets in connected(node, Role.GROUP_OFFSETS):
            groups = groups_of(node)
            if offsets in known:
                problem = _disorder(known[offsets].ravel().tolist()) or _outside(known[offsets], groups.rows)
                if problem:
                    yield _at(values.GROUP_OFFSETS, offsets, f"{problem}; {title(node)} has {groups.rows} rows")
            if isinstance(node.op, MoeGroupedMatmul):
                rows = groups.covered(known[offsets]) if offsets in known else slice(0, groups.rows)
                yield from _check_routing(node.op, node, rows, known)


def _check_routing(op: MoeGroupedMatmul, node: Node, rows: slice, known: Arrays) -> Iterator[Finding]:
    for port, limit in index_limits(op, node).items():
        if node[port] in known and (problem := _outside(known[node[port]].ravel()[rows], limit - 1, rows.start)):
            yield _at(values.ROUTING, node[port], f"{problem}, the range of {port} in {title(node)}")
    if op.mode == "SCATTER" and node["TokenIndex"] in known and node["TokenKs"] in known:
        places = destinations(op, rows, known[node["TokenIndex"]], known[node["TokenKs"]])
        distinct, counts = np.unique(places, return_counts=True)
        if problem := _outside(places, node["Output"].dim[1] - 1, rows.start):
            yield _at(values.ROUTING, node["TokenIndex"], f"as a row of Output, {problem}")
        elif (counts > 1).any():
            problem = f"{counts.max()} rows are scattered to row {distinct[counts.argmax()]} of Output"
            yield _at(values.ROUTING, node["TokenIndex"], problem)
