"""Checks on the values that say where other values are: lengths, offsets, page tables and routing."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphjson._arrays.binding import bind_partly, keys_naming
from graphjson._arrays.errors import RunError
from graphjson._arrays.groups import destinations, groups_of, override_limits
from graphjson._arrays.host_arrays import as_numpy
from graphjson._arrays.ragged import by_sequence, is_placed, ragged_tensors
from graphjson._arrays.rounding import Array, Arrays, numpy_type
from graphjson._arrays.sides import Side, attentions
from graphjson._diagnostics import Finding, Rule, any_error
from graphjson._diagnostics.rules import values
from graphjson._inputs.implausible import check_biases, check_plausible
from graphjson._inputs.non_finite import check_finite
from graphjson._inputs.offset_checks import at, check_offsets, check_packed_views, check_workspaces, disorder
from graphjson._ir import Graph, Node, Role, Tensor, connected, label, title, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._reference import with_derived
from graphjson._verify import unknown_parts

_NO_KEYS_FIXED = (9, 25)


def check_inputs(graph: Graph, given: Mapping[str, ArrayLike]) -> list[Finding]:
    """Checks the keys, shapes, types and values of the arrays in a tensor file."""
    if not all(node.op.is_known for node in graph.nodes):
        return unknown_parts(graph)  # the shapes after such a node may be unknown too
    arrays, findings = bind_partly(graph, given)
    return findings + review_inputs(graph, arrays, given)


def review_inputs(
    graph: Graph, arrays: Arrays, given: Mapping[Any, ArrayLike], *, is_launched: bool = False
) -> list[Finding]:
    """Checks the values of the inputs that a user has dumped, and also their types, and looks for NaN and infinity.

    `given` holds the arrays as they came. Unless they are launched here, they are for the document's cuDNN.
    """
    findings = check_values(graph, arrays)
    if not any_error(findings):
        known = with_derived(graph, arrays)
        findings += [*check_finite(graph, known), *check_plausible(graph, known)]
    release = re.match(r"(\d{1,9})\.(\d{1,9})", graph._envelope.cudnn_backend_version)
    if not is_launched and release and tuple(map(int, release.groups())) >= _NO_KEYS_FIXED:
        findings = [finding for finding in findings if finding.rule is not values.NO_KEYS]
    mistaken = {finding.subject: finding for finding in check_biases(graph, arrays)}
    keys = {tensor: key for key, tensor in keys_naming(given, arrays).items()}
    for tensor in arrays:
        if tensor in keys and not tensor.is_pass_by_value and tensor not in mistaken:
            findings += _check_type(tensor, given[keys[tensor]])
    return [*findings, *mistaken.values()]


def _check_type(tensor: Tensor, given: Any) -> Iterator[Finding]:
    # A list has no buffer, and an array of 4-bit or 1-bit values is never its tensor's buffer.
    if hasattr(given, "dtype") and BITS[type_of(tensor)] >= 8:
        held = as_numpy(given).dtype
        if held != numpy_type(type_of(tensor)):
            problem = f"{label(tensor)} is {tensor.data_type}, but its array is {held}"
            problem += "; graphjson converts it, and cuDNN would misread that buffer"
            yield values.ARRAY_TYPE.at(tensor, ("data_type",), problem)


def check_values(graph: Graph, arrays: Arrays) -> list[Finding]:
    """Checks the values of some or all of the inputs. One mistake gives one finding."""
    try:
        known = with_derived(graph, arrays)
        ragged_tensors(graph)  # refuses offsets that are nested too deeply
    except RunError as error:
        return error.findings
    findings: dict[tuple[Rule, object], Finding] = {}
    for check in (
        _check_lengths,
        check_offsets,
        check_packed_views,
        check_workspaces,
        _check_pages,
        _check_overrides,
        _check_groups,
    ):
        for finding in check(graph, known):
            findings.setdefault((finding.rule, finding.subject), finding)
            if finding.is_error and isinstance(finding.subject, Tensor):
                known.pop(finding.subject, None)  # the checks are lazy, so none goes on to use it
    return list(findings.values())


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
                yield at(values.NO_KEYS, keys.source, f"sequence {sequence} has no keys")


def _check_side(node: Node, side: Side, known: Arrays) -> Finding | None:
    if side.source is None or (lengths := side.lengths(known)) is None:
        return None
    if side.is_cumulative and (problem := disorder(known[side.source].ravel().tolist())):
        totals = known[side.source].ravel()
        if 0 <= totals.min() <= totals.max() <= side.longest:
            problem += "; these look like the lengths themselves, and not their running totals"
        return at(values.OFFSETS_ORDER, side.source, problem)
    for sequence, length in enumerate(lengths):
        if not 0 <= length <= side.longest:
            problem = f"sequence {sequence} has length {length}, but {title(node)} takes 0 to {side.longest}"
            steps = np.diff(lengths, prepend=0)
            if len(steps) > 1 and not side.is_cumulative and 0 <= steps.min() <= steps.max() <= side.longest:
                problem += "; these look like running totals, such as cu_seqlens"
                return at(values.LENGTH_RANGE, side.source, problem, "Give each sequence's own length.")
            return at(values.LENGTH_RANGE, side.source, problem)
    if side.total is not None and sum(lengths) > side.total and any(t.ragged_offset for t in side.holders):
        problem = f"the lengths add up to {sum(lengths)}, but {title(node)} declares a total of {side.total}"
        return at(values.TOKEN_TOTAL, side.source, problem)
    return None


def _check_pages(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node, _, keys in attentions(graph):
        for port, table in connected(node, Role.PAGE_TABLE):
            lengths, pool = keys.lengths(known), node[port.like or port]
            if table not in known or not is_placed(table, known):
                continue
            for sequence, pages in enumerate(by_sequence(table, known[table], known)):
                pages = pages.ravel()
                # With the lengths unknown, a negative entry may be a filler that is never read.
                used = pages.clip(0) if lengths is None else pages[: -(-lengths[sequence] // pool.dim[2])]
                if problem := _outside(used, pool.dim[0] - 1):
                    problem = f"in sequence {sequence}, {problem}, the pages of {label(pool)}"
                    if not (used % pool.dim[2]).any() and not _outside(used // pool.dim[2], pool.dim[0] - 1):
                        problem += f"; the entries look like tokens, and a page has {pool.dim[2]} of those"
                    yield at(values.PAGE_RANGE, table, problem)
                    break


def _check_overrides(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node in graph.nodes:
        for port, highest in override_limits(node).items():
            if node[port] in known and (problem := _outside(known[node[port]], highest)):
                yield at(values.LENGTH_RANGE, node[port], f"{problem}, the {port[0]} of {title(node)}")


def _check_groups(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for node in graph.nodes:
        for _, offsets in connected(node, Role.GROUP_OFFSETS):
            groups = groups_of(node)
            if offsets in known:
                problem = disorder(known[offsets].ravel().tolist()) or _outside(known[offsets], groups.rows)
                if problem and known[offsets].min() >= 0 and known[offsets].sum() == groups.rows:
                    problem += "; these look like the sizes of the groups"
                if problem:
                    yield at(values.GROUP_OFFSETS, offsets, f"{problem}; {title(node)} has {groups.rows} rows")
            if isinstance(node.op, MoeGroupedMatmul):
                rows = groups.covered(known[offsets]) if offsets in known else slice(0, groups.rows)
                yield from _check_routing(node.op, node, rows, known)


def _check_routing(op: MoeGroupedMatmul, node: Node, rows: slice, known: Arrays) -> Iterator[Finding]:
    for port, limit in op.index_limits(node).items():
        if node[port] in known and (problem := _outside(known[node[port]].ravel()[rows], limit - 1, rows.start)):
            yield at(values.ROUTING, node[port], f"{problem}, the range of {port} in {title(node)}")
    if op.mode == "SCATTER" and node["TokenIndex"] in known and node["TokenKs"] in known:
        places = destinations(op, rows, known[node["TokenIndex"]], known[node["TokenKs"]])
        distinct, counts = np.unique(places, return_counts=True)
        if problem := _outside(places, node["Output"].dim[1] - 1, rows.start):
            yield at(values.ROUTING, node["TokenIndex"], f"as a row of Output, {problem}")
        elif (counts > 1).any():
            problem = f"{counts.max()} rows are scattered to row {distinct[counts.argmax()]} of Output"
            yield at(values.ROUTING, node["TokenIndex"], problem)
