"""Checks an attention node, whose shapes agree, against cuDNN's limits on every GPU and version, and on some."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from graphjson._diagnostics import Finding, any_error, listing
from graphjson._diagnostics.rules import attention, tensors
from graphjson._ir import Context, Node, Role, connected, has, operand, present, report, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS, FP8
from graphjson._ir.strides import row_major, same_layout
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import LARGEST_BATCH, Attention, page_tables, ports, token_axis
from graphjson._ops.attention.ports import BIAS, DROPOUT_MASK, SINK, STATS, K, O, Q, V
from graphjson._verify.ragged import check_wrap

Version = tuple[int, ...]

_RELEASE = re.compile(r"([1-9]\d?)\.(\d{1,3})\.(\d{1,3})")
_ASSUMED_BACKEND = (9, 19, 0)
_CALLBACK = (
    "Set padding_mask. If the graph was built with a score_mod callback, the document does not record it, "
    "and cannot reproduce the graph."
)


class _Facts:
    """Describes an attention node in the terms of the rules. Attributes that its kind lacks read as None."""

    def __init__(self, op: Attention, node: Node) -> None:
        self.node, self.op, self.sizes = node, op, op.sizes(node)
        self.attribute: Any = vars(op).get
        self.ports = dict(connected(node))
        self.ragged = {port: tensor for port, tensor in self.ports.items() if tensor.ragged_offset is not None}
        self.is_backward, self.is_fp8, self.is_mx = op.is_backward, op.is_fp8, op.is_mx
        self.is_wide_forward = not (op.is_fp8 or op.is_backward)
        self.is_wide_backward = op.is_backward and not op.is_fp8
        self.is_ragged = any(port.role is Role.DATA if op.is_fp8 else port in (Q, K, V, O) for port in self.ragged)
        self.is_paged = has(node, *ports.PAGE_TABLES)
        self.is_unified = self.attribute("implementation") == "UNIFIED"
        self.has_multiplier = any(tensor.ragged_offset_multiplier != 1 for tensor in self.ragged.values())
        self.has_lengths = has(node, ports.SEQ_LEN_Q, ports.SEQ_LEN_KV)
        self.has_totals = has(node, *ports.CUMULATIVE_LENGTHS)
        self.has_dropout = op.dropout_probability is not None or DROPOUT_MASK in node
        self.has_bounds = op.left_bound is not None or op.right_bound is not None
        self.is_bottom_right = op.diagonal_alignment == "BOTTOM_RIGHT" and op.right_bound is not None


def check_attention(op: Attention, node: Node, context: Context, backend_version: str) -> Iterator[Finding]:
    facts = _Facts(op, node)
    if context.intermediate_data_type is None:
        yield report(tensors.MISSING_TYPE, node, "tag", "attention needs the context's intermediate_data_type")
    # An odd head size also misaligns every row.
    found = [
        *_check_options(facts),
        *(list(_check_head_sizes(facts)) or _check_rows(facts)),
        *_check_offset_range(facts),
    ]
    yield from found
    if not any_error(found):
        numbers = _RELEASE.fullmatch(backend_version)
        backend = tuple(map(int, numbers.groups())) if numbers else _ASSUMED_BACKEND
        yield from _check_versions(facts, backend)
        yield from _check_devices(facts)
        yield from _check_implementation(facts, context)
        yield from _check_pages(facts)
        yield from _check_reported_bugs(facts, backend)


def _conflict(facts: _Facts, where: str, message: str, help: str | None = None) -> Finding:
    return report(attention.ATTENTION_OPTIONS, facts.node, where, message, help)


def _check_options(facts: _Facts) -> Iterator[Finding]:
    """The frontend checks 16-bit and FP8 nodes apart, and forward and backward ones, so few rules hold for all."""
    yield from _check_padding(facts)
    yield from _check_band(facts)
    yield from _check_key_length(facts)
    node, queries, keys = facts.node, facts.sizes.query_length, facts.sizes.key_length
    if facts.is_wide_backward and queries == keys == 1:
        yield _conflict(facts, "Q", "backward attention needs more than one query or key")
    if facts.is_wide_forward and queries == 1 and SINK in node:
        yield _conflict(facts, "SINK_TOKEN", "a sink needs more than one query")
    if BIAS in node and facts.is_fp8 and not facts.is_backward:
        yield _conflict(facts, "Bias", "forward FP8 attention takes no Bias")
    elif BIAS in node and node["Bias"].data_type in BOOLEANS:
        yield _conflict(facts, "Bias", "Bias must not be boolean")
    if facts.is_mx and facts.is_paged:
        yield _conflict(facts, "inputs", "MXFP8 attention cannot be paged")
    if facts.attribute("is_mxfp8") not in (None, facts.is_mx):
        yield _conflict(facts, "is_mxfp8", f"is_mxfp8 contradicts the tag {node.tag}")
    if facts.is_wide_forward and facts.attribute("mma_core_mode") != "HALF":
        yield _conflict(facts, "mma_core_mode", "an FP8 mma_core_mode calls for the tag SDPA_FP8_FWD")


def _check_padding(facts: _Facts) -> Iterator[Finding]:
    if not facts.op.padding_mask:
        ragged_needs_lengths = not facts.is_backward or (facts.is_wide_backward and facts.has_bounds)
        if facts.has_lengths or facts.has_totals:
            yield _conflict(facts, "padding_mask", "it has sequence lengths, but padding_mask is false", _CALLBACK)
        elif facts.is_paged and not (facts.is_fp8 and facts.is_unified):
            yield _conflict(facts, "padding_mask", "paging needs padding_mask and the lengths of both sides")
        elif facts.is_ragged and ragged_needs_lengths:
            yield _conflict(facts, "padding_mask", "ragged data needs padding_mask and sequence lengths", _CALLBACK)
    for key in ("max_total_seq_len_q", "max_total_seq_len_kv"):
        total = facts.attribute(key)
        if total is not None and (total < 0 or not facts.ragged):
            yield _conflict(facts, key, f"{key} is negative" if total < 0 else f"{key} is set, but nothing is ragged")
            break


def _check_band(facts: _Facts) -> Iterator[Finding]:
    node, op, alibi = facts.node, facts.op, facts.attribute("alibi_mask")
    queries, keys = facts.sizes.query_length, facts.sizes.key_length
    fp8_backward = facts.is_fp8 and facts.is_backward
    if facts.is_bottom_right:
        # FP8 backward does not count a given mask as dropout.
        has_dropout = op.dropout_probability is not None if fp8_backward else facts.has_dropout
        where = "diagonal_alignment"
        if BIAS in node or alibi or has_dropout:
            yield _conflict(facts, where, "a BOTTOM_RIGHT bound excludes bias, ALiBi and dropout")
        elif queries > keys and (fp8_backward or not op.padding_mask):
            yield _conflict(facts, where, f"a BOTTOM_RIGHT bound needs at most {keys} queries, not {queries}")
        elif fp8_backward and (queries % 64 or keys % 64):
            yield _conflict(facts, where, "a BOTTOM_RIGHT bound needs lengths that are multiples of 64")
    elif (
        op.left_bound is not None and queries > keys and not op.padding_mask and (facts.is_backward or not facts.is_fp8)
    ):
        yield _conflict(facts, "left_bound", f"a left_bound needs at most {keys} queries, not {queries}, unless padded")
    if not facts.is_fp8:
        if op.right_bound is not None and op.right_bound < 0:
            yield _conflict(facts, "right_bound", f"right_bound is {op.right_bound}, but must not be negative")
        elif alibi and op.right_bound != 0:
            yield _conflict(facts, "alibi_mask", "ALiBi needs a causal mask, which is right_bound 0")
    if facts.is_wide_backward and op.left_bound is not None and op.left_bound < 1:
        yield _conflict(facts, "left_bound", f"left_bound is {op.left_bound}, but must be positive")


def _check_key_length(facts: _Facts) -> Iterator[Finding]:
    node, where, keys = facts.node, "max_seq_len_kv", facts.sizes.key_length
    if (stated := facts.attribute(where)) is None:
        return
    if facts.is_fp8:
        # It sizes the scores, which UNIFIED spells out only for a mask or for the softmax's own ports.
        is_used = not facts.is_unified or _modifies_scores(facts) or STATS in node
        if stated != keys and is_used:
            message = f"{where} is {stated}, but {operand(node, 'K')} is not paged and has {keys} keys"
            yield _conflict(facts, where, message, f"Set {where} to {keys} or to null.")
    elif not facts.is_paged:
        yield _conflict(facts, where, f"{where} is set, but K and V are not paged", f"Set {where} to null.")
    elif BIAS in node and node["Bias"].dim[3] != keys:
        yield _conflict(facts, where, f"{where} is {keys}, but Bias has {node['Bias'].dim[3]} columns")


def _check_head_sizes(facts: _Facts) -> Iterator[Finding]:
    multiple = 16 if facts.is_fp8 else 8
    for port, width in (("Q", facts.sizes.key_width), ("V", facts.sizes.value_width)):
        if width % multiple:
            message = f"the head size {width} is not a multiple of {multiple}"
            yield report(attention.ATTENTION_OPTIONS, facts.node, port, message, "Pad the heads.")
            return


def _check_rows(facts: _Facts) -> Iterator[Finding]:
    node = facts.node
    for port, tensor in facts.ports.items():
        if not (port.role is Role.DATA or port == BIAS or (port == STATS and facts.is_backward)):
            continue
        if tensor.stride[3] != 1:
            message = f"{operand(node, port)} has stride {list(tensor.stride)}, but the last must be 1"
            yield report(attention.ATTENTION_LAYOUT, node, port, message)
        elif port.role is Role.DATA and not tensor.is_virtual:
            bits, wanted = BITS[type_of(tensor)], max(tensor.alignment, DEFAULT_ALIGNMENT)
            for axis in (0, 1, 2) if tensor.ragged_offset is None else (1, 2):
                size = tensor.stride[axis] * bits // 8
                if size % wanted and tensor.dim[axis] != 1 and tensor.stride[axis] != 1:
                    is_refused = size % tensor.alignment and not (facts.is_fp8 and facts.is_backward)
                    rule = attention.ATTENTION_LAYOUT if is_refused else attention.UNALIGNED_ROWS
                    message = f"{operand(node, port)} steps {size} bytes along axis {axis}, not a multiple of {wanted}"
                    yield report(rule, node, port, message, f"Pad the rows to a multiple of {wanted} bytes.")
                    break


def _check_offset_range(facts: _Facts) -> Iterable[Finding]:
    found: dict[object, Finding] = {}
    for port, tensor in facts.ragged.items():
        totals = {ports.QUERIES: facts.op.max_total_seq_len_q, ports.KEYS: facts.op.max_total_seq_len_kv, None: None}
        finding = check_wrap(tensor, totals[token_axis(port)])
        if finding and (finding.is_error or tensor.ragged_offset not in found):
            found[tensor.ragged_offset] = finding
    return found.values()


def _modifies_scores(facts: _Facts) -> bool:
    is_aligned = facts.op.diagonal_alignment == "BOTTOM_RIGHT"
    is_masked = is_aligned or facts.has_bounds or facts.attribute("alibi_mask") or facts.attribute("unfuse_fma")
    return is_masked or has(facts.node, BIAS, SINK, ports.MAX, ports.SUM_EXP)


#: The cuDNN that brought each feature, newest first, and whether a node uses it.
_FEATURES: tuple[tuple[Version, str, Callable[[_Facts], object]], ...] = (
    ((9, 28), "UNIFIED with dropout and Stats", lambda f: f.is_unified and f.has_dropout and STATS in f.ports),
    ((9, 27), "stats_use_log2", lambda f: f.attribute("stats_use_log2")),
    ((9, 26), "a ragged backward with a sink", lambda f: f.is_backward and f.is_ragged and SINK in f.ports),
    ((9, 25), "UNIFIED with FP8", lambda f: f.is_unified and f.is_fp8),
    ((9, 25), "mixing SEQ_LEN and CU_SEQ_LEN", lambda f: f.has_totals and f.has_lengths),
    ((9, 24), "CU_SEQ_LEN", lambda f: f.has_totals),
    ((9, 24), "a ragged_offset_multiplier", lambda f: f.has_multiplier),
    ((9, 22), "UNIFIED with dropout", lambda f: f.is_unified and f.has_dropout),
    ((9, 21), "UNIFIED with more than a padding mask", lambda f: f.is_unified and _modifies_scores(f)),
    ((9, 21), "MXFP8", lambda f: f.is_mx),
    ((9, 15), "UNIFIED with padding", lambda f: f.is_unified and f.op.padding_mask),
    ((9, 14), "Block_mask", lambda f: ports.BLOCK_MASK in f.ports),
    ((9, 13, 1), "UNIFIED", lambda f: f.is_unified),
    ((9, 13), "a sink", lambda f: SINK in f.ports),
    ((9, 10, 2), "a ragged page table", lambda f: any(port in f.ragged for port in ports.PAGE_TABLES)),
    ((9, 10), "a left_bound below 1", lambda f: f.op.left_bound is not None and f.op.left_bound < 1),
    ((9, 7), "paging with ragged data", lambda f: f.is_paged and f.is_ragged),
    ((9, 5), "paging", lambda f: f.is_paged),
)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _check_versions(facts: _Facts, backend: Version) -> Iterator[Finding]:
    lacking = []
    for since, name, is_used in _FEATURES:
        if backend >= since:
            break
        if is_used(facts):
            lacking.append(f"{name} needs cuDNN {_dotted(since)}")
    if backend == (9, 10, 0) or (backend == (9, 10, 1) and not facts.is_fp8):
        lacking.append("cudnn-frontend needs cuDNN 9.10.2 in place of 9.10.0 and 9.10.1")
    if lacking:
        yield report(attention.NEEDS_NEWER_CUDNN, facts.node, "tag", f"{listing(lacking)}, not {_dotted(backend)}")


def _check_devices(facts: _Facts) -> Iterator[Finding]:
    node, widths = facts.node, facts.sizes[4:]
    conditions = []
    if facts.is_mx:
        conditions.append("MXFP8 needs SM100 or later")
    elif facts.is_fp8:
        if facts.is_bottom_right or node["dQ" if facts.is_backward else "O"].data_type not in FP8:
            conditions.append("FP8 with a BOTTOM_RIGHT bound or 16-bit results needs SM100 or later")
        if facts.is_backward and (widths != (128, 128) or facts.is_ragged):
            conditions.append("on SM90, FP8 backward needs a head size of 128 and dense data")
        if not facts.is_backward and max(widths) > 256:
            conditions.append("on SM90, FP8 needs a head size of at most 256")
    elif facts.is_backward and max(widths) > 128:
        conditions.append(
            f"backward with head size {max(widths)} needs SM90 (up to 256) or SM10x (192/128, 256/256, or 257 to 512)"
        )
    if conditions:
        yield report(attention.NEEDS_OTHER_GPU, node, "tag", "; ".join(conditions))


def _check_implementation(facts: _Facts, context: Context) -> Iterator[Finding]:
    implementation = facts.attribute("implementation")
    if implementation == "COMPOSITE" and facts.op.needs_unified(facts.node):
        lacks = "Block_mask, CU_SEQ_LEN or ragged_offset_multiplier"
    elif implementation == "UNIFIED" and (DROPOUT_MASK in facts.ports or facts.node["Q"].data_type == "FLOAT"):
        lacks = "Dropout_mask or FLOAT data"
    elif implementation == "UNIFIED" and context.is_dynamic_shape_enabled:
        lacks = "dynamic shapes"
    else:
        return
    yield report(attention.IMPLEMENTATION, facts.node, "implementation", f"{implementation} takes no {lacks}")


def _check_pages(facts: _Facts) -> Iterator[Finding]:
    node, keys = facts.node, facts.sizes.key_length
    tables = page_tables(node)
    for pool, port in tables.items():
        table = node[port]
        size = node[pool].dim[2]
        pages = -(-keys // size)
        if size & (size - 1):
            yield report(attention.PAGE_SIZES, node, pool, f"{operand(node, pool)} has pages of {size} tokens")
            return
        if table.dim[2] != pages and not any(node[other].ragged_offset for other in tables.values()):
            message = f"{operand(node, port)} lists {table.dim[2]} pages of {size} tokens, but {keys} keys take {pages}"
            yield report(attention.PAGE_SIZES, node, port, message)
            return


def _check_reported_bugs(facts: _Facts, backend: Version) -> Iterator[Finding]:
    node = facts.node
    if facts.sizes.batch > LARGEST_BATCH:
        yield report(attention.BATCH_TOO_LARGE, node, "Q", f"the batch is {facts.sizes.batch}, above {LARGEST_BATCH}")
    for port, stats in present(node, STATS):
        is_packed = (
            stats.ragged_offset or stats.is_virtual or same_layout(stats.dim, stats.stride, row_major(stats.dim))
        )
        if not is_packed and backend < (9, 26):
            message = f"{operand(node, port)} has stride {list(stats.stride)}, which is wrong before cuDNN 9.26"
            yield report(attention.STATS_LAYOUT, node, port, message)
        elif ports.DSINK in node and Q in facts.ragged and port not in facts.ragged and backend < (9, 30):
            message = f"{operand(node, port)} is dense while Q is ragged, so DSINK_TOKEN is wrong before cuDNN 9.30"
            yield report(attention.STATS_LAYOUT, node, port, message, "Make Stats ragged.")
    for port, tensor in present(node, K, V, ports.SEQ_LEN_Q, ports.SEQ_LEN_KV, *ports.CUMULATIVE_LENGTHS):
        usual = node["Q"].data_type if port in (K, V) else "INT32"
        if tensor.data_type != usual:
            yield report(
                attention.ATTENTION_TYPES, node, port, f"{operand(node, port)} is {tensor.data_type}, not {usual}"
            )
            break
