"""What cuDNN asks of an attention node whose shapes agree: on every GPU and version, and on some."""

import re
from collections.abc import Iterator
from typing import Any

from graphjson._diagnostics import Finding, any_error, listing
from graphjson._dtypes import BITS, BOOLEANS, FP8
from graphjson._graph import Context
from graphjson._layout import row_major, same_layout
from graphjson._ops.attention import KEY_SIDE, LENGTH_PORTS, QUERY_SIDE, Attention, BackwardAttention
from graphjson._ops.base import Node, fault, operand, present
from graphjson._rules import attention, tensors
from graphjson._tensor import DEFAULT_ALIGNMENT, type_of
from graphjson._verify.ragged import check_wrap

Version = tuple[int, ...]

_DATA = "Q K V O dO dQ dK dV"
_ASSUMED_BACKEND = (9, 19, 0)
_LARGEST_BATCH = 65535
_CALLBACK = (
    "Set padding_mask. If the graph was built with a score_mod callback, the document does not record it, "
    "and cannot reproduce the graph."
)


class _Facts:
    """An attention node in the terms of the rules. Attributes that its kind lacks read as None."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, Attention)
        self.node, self.op, self.sizes = node, node.op, node.op.sizes(node)
        self.attribute: Any = vars(node.op).get
        self.is_backward = isinstance(node.op, BackwardAttention)
        self.is_fp8 = node["Q"].data_type in FP8
        self.is_mx = "MXFP8" in node.tag
        self.is_ragged = any(tensor.ragged_offset for _, tensor in present(node, _DATA))
        self.is_paged = self.has("Page_table_K Page_table_V")
        self.has_multiplier = any(tensor.ragged_offset_multiplier != 1 for _, tensor in present(node, _DATA + " Stats"))
        self.has_dropout = self.op.dropout_probability is not None or "Dropout_mask" in node
        self.has_bounds = self.op.left_bound is not None or self.op.right_bound is not None
        self.is_bottom_right = self.op.diagonal_alignment == "BOTTOM_RIGHT" and self.op.right_bound is not None

    def has(self, ports: str) -> bool:
        return any(present(self.node, ports))


def check_attention(node: Node, context: Context, backend_version: str) -> Iterator[Finding]:
    facts = _Facts(node)
    if context.intermediate_data_type is None:
        yield fault(tensors.MISSING_TYPE, node, "tag", "attention needs the context's intermediate_data_type")
    # An odd head size also misaligns every row.
    found = [
        *_check_options(facts),
        *(list(_check_head_sizes(facts)) or _check_rows(facts)),
        *_check_offset_range(facts),
    ]
    yield from found
    if not any_error(found):
        numbers = re.fullmatch(r"([1-9]\d?)\.(\d{1,3})\.(\d{1,3})", backend_version)
        backend = tuple(map(int, numbers.groups())) if numbers else _ASSUMED_BACKEND
        yield from _check_versions(facts, backend)
        yield from _check_devices(facts)
        yield from _check_implementation(facts)
        yield from _check_reported_faults(facts, backend)


def _check_options(facts: _Facts) -> Iterator[Finding]:
    node, op, has = facts.node, facts.op, facts.has
    queries, keys, alibi = facts.sizes.query_length, facts.sizes.key_length, facts.attribute("alibi_mask")
    fp8_backward, wide_backward = facts.is_fp8 and facts.is_backward, node.tag == "SDPA_BWD"

    def conflict(where: str, message: str, help: str | None = None) -> Finding:
        return fault(attention.ATTENTION_OPTIONS, node, where, message, help)

    if not op.padding_mask:
        if has(LENGTH_PORTS):
            yield conflict("padding_mask", "it has sequence lengths, but padding_mask is false", _CALLBACK)
        elif facts.is_paged:
            yield conflict("padding_mask", "paging needs padding_mask and the lengths of both sides")
        elif facts.is_ragged and (not facts.is_backward or (wide_backward and facts.has_bounds)):
            yield conflict("padding_mask", "ragged data needs padding_mask and sequence lengths", _CALLBACK)
    for key in ("max_total_seq_len_q", "max_total_seq_len_kv"):
        total = facts.attribute(key)
        if total is not None and (
            total < 0 or not (facts.is_ragged or ("Stats" in node and node["Stats"].ragged_offset))
        ):
            yield conflict(key, f"{key} is negative" if total < 0 else f"{key} is set, but nothing is ragged")
            break
    if facts.is_bottom_right:
        if has("Bias") or alibi or facts.has_dropout:
            yield conflict("diagonal_alignment", "a BOTTOM_RIGHT bound excludes bias, ALiBi and dropout")
        elif queries > keys and (fp8_backward or not op.padding_mask):
            yield conflict("diagonal_alignment", f"a BOTTOM_RIGHT bound needs at most {keys} queries, not {queries}")
        elif fp8_backward and (queries % 64 or keys % 64):
            yield conflict("diagonal_alignment", "a BOTTOM_RIGHT bound needs lengths that are multiples of 64")
    elif (
        op.left_bound is not None and queries > keys and not op.padding_mask and (facts.is_backward or not facts.is_fp8)
    ):
        yield conflict("left_bound", f"a left_bound needs at most {keys} queries, not {queries}, unless padded")
    if not facts.is_fp8:
        if op.right_bound is not None and op.right_bound < 0:
            yield conflict("right_bound", f"right_bound is {op.right_bound}, but must not be negative")
        elif alibi and op.right_bound != 0:
            yield conflict("alibi_mask", "ALiBi needs a causal mask, which is right_bound 0")
    if wide_backward and op.left_bound is not None and op.left_bound < 1:
        yield conflict("left_bound", f"left_bound is {op.left_bound}, but must be positive")
    if wide_backward and queries == keys == 1:
        yield conflict("Q", "backward attention needs more than one query or key")
    if node.tag == "SDPA" and queries == 1 and has("SINK_TOKEN"):
        yield conflict("SINK_TOKEN", "a sink needs more than one query")
    if has("Bias") and (node["Bias"].data_type in BOOLEANS or (facts.is_fp8 and not facts.is_backward)):
        yield conflict("Bias", "forward FP8 attention takes no Bias" if facts.is_fp8 else "Bias must not be boolean")
    if facts.is_mx and facts.is_paged:
        yield conflict("inputs", "MXFP8 attention cannot be paged")
    if facts.attribute("max_seq_len_kv") is not None:
        if not facts.is_paged:
            yield conflict("max_seq_len_kv", "max_seq_len_kv is set, but K and V are not paged")
        elif has("Bias") and node["Bias"].dim[3] != keys:
            yield conflict("max_seq_len_kv", f"max_seq_len_kv is {keys}, but Bias has {node['Bias'].dim[3]} columns")
    if facts.attribute("is_mxfp8") not in (None, facts.is_mx):
        yield conflict("is_mxfp8", f"is_mxfp8 contradicts the tag {node.tag}")
    if node.tag == "SDPA" and facts.attribute("mma_core_mode") != "HALF":
        yield conflict("mma_core_mode", "an FP8 mma_core_mode calls for the tag SDPA_FP8_FWD")


def _check_head_sizes(facts: _Facts) -> Iterator[Finding]:
    multiple = 16 if facts.is_fp8 else 8
    for port, width in (("Q", facts.sizes.key_width), ("V", facts.sizes.value_width)):
        if width % multiple:
            message = f"the head size {width} is not a multiple of {multiple}"
            yield fault(attention.ATTENTION_OPTIONS, facts.node, port, message, "Pad the heads.")
            return


def _check_rows(facts: _Facts) -> Iterator[Finding]:
    node = facts.node
    for port, tensor in present(node, f"{_DATA} Bias" + " Stats" * facts.is_backward):
        if tensor.stride[3] != 1:
            message = f"{operand(node, port)} has stride {list(tensor.stride)}, but the last must be 1"
            yield fault(attention.ATTENTION_LAYOUT, node, port, message)
            continue
        if port == "Stats" or tensor.is_virtual:
            continue
        is_checked_upstream = port != "Bias" and not (facts.is_fp8 and facts.is_backward)
        for axis in range(0 if tensor.ragged_offset is None else 1, 3):
            size = tensor.stride[axis] * BITS[type_of(tensor)] // 8
            if (
                tensor.dim[axis] == 1
                or tensor.stride[axis] == 1
                or size % max(tensor.alignment, DEFAULT_ALIGNMENT) == 0
            ):
                continue
            is_error = is_checked_upstream and size % tensor.alignment
            rule = attention.ATTENTION_LAYOUT if is_error else attention.UNALIGNED_ROWS
            multiple = tensor.alignment if is_error else max(tensor.alignment, DEFAULT_ALIGNMENT)
            message = f"{operand(node, port)} steps {size} bytes along axis {axis}, not a multiple of {multiple}"
            yield fault(rule, node, port, message, f"Pad the rows to a multiple of {multiple} bytes.")
            break


def _check_offset_range(facts: _Facts) -> Iterator[Finding]:
    found: dict[object, Finding] = {}
    for ports, total in ((QUERY_SIDE, facts.op.max_total_seq_len_q), (KEY_SIDE, facts.op.max_total_seq_len_kv)):
        for _, tensor in present(facts.node, ports):
            offsets = tensor.ragged_offset
            if (
                offsets
                and (finding := check_wrap(tensor, offsets, total))
                and (offsets not in found or finding.is_error)
            ):
                found[offsets] = finding
    return iter(found.values())


def _version_needs(facts: _Facts) -> Iterator[tuple[object, str, Version]]:
    """Whether the node uses each feature, its name, and the cuDNN that brought it."""
    has, node = facts.has, facts.node
    ragged_tables = any(table.ragged_offset for _, table in present(node, "Page_table_K Page_table_V"))
    yield facts.is_paged, "paging", (9, 5)
    yield facts.is_paged and facts.is_ragged, "paging with ragged data", (9, 7)
    yield ragged_tables, "a ragged page table", (9, 10, 2)
    yield facts.op.left_bound is not None and facts.op.left_bound < 1, "a left_bound below 1", (9, 10)
    yield has("SINK_TOKEN"), "a sink", (9, 13)
    yield has("Block_mask"), "Block_mask", (9, 14)
    yield facts.is_mx, "MXFP8", (9, 21)
    yield facts.attribute("unfuse_fma"), "unfuse_fma", (9, 21)
    yield has("CU_SEQ_LEN_Q CU_SEQ_LEN_KV"), "CU_SEQ_LEN", (9, 24)
    yield facts.has_multiplier, "a ragged_offset_multiplier", (9, 24)
    yield has("CU_SEQ_LEN_Q") != has("CU_SEQ_LEN_KV"), "mixing SEQ_LEN and CU_SEQ_LEN", (9, 25)
    yield facts.is_backward and facts.is_ragged and has("SINK_TOKEN"), "a ragged backward with a sink", (9, 26)
    yield facts.attribute("stats_use_log2"), "stats_use_log2", (9, 27)
    if facts.attribute("implementation") == "UNIFIED":
        scored = has("Bias SINK_TOKEN Max Sum_exp") or facts.has_bounds or facts.attribute("alibi_mask")
        yield True, "UNIFIED", (9, 13, 1)
        yield facts.op.padding_mask, "UNIFIED with padding", (9, 15)
        yield scored, "UNIFIED with a bias, bounds, ALiBi, a sink, Max or Sum_exp", (9, 21)
        yield facts.has_dropout, "UNIFIED with dropout", (9, 22)
        yield facts.is_fp8, "UNIFIED with FP8", (9, 25)
        yield facts.has_dropout and has("Stats"), "UNIFIED with dropout and Stats", (9, 28)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _check_versions(facts: _Facts, backend: Version) -> Iterator[Finding]:
    lacking = [
        f"{name} needs cuDNN {_dotted(since)}"
        for uses, name, since in _version_needs(facts)
        if uses and backend < since
    ]
    if backend == (9, 10, 0) or (backend == (9, 10, 1) and not facts.is_fp8):
        lacking.append("cudnn-frontend needs cuDNN 9.10.2 in place of 9.10.0 and 9.10.1")
    if lacking:
        yield fault(attention.NEEDS_NEWER_CUDNN, facts.node, "tag", f"{listing(lacking)}, not {_dotted(backend)}")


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
        yield fault(attention.NEEDS_OTHER_GPU, node, "tag", "; ".join(conditions))


def _check_implementation(facts: _Facts) -> Iterator[Finding]:
    implementation = facts.attribute("implementation")
    if implementation == "COMPOSITE" and (facts.has("Block_mask CU_SEQ_LEN_Q CU_SEQ_LEN_KV") or facts.has_multiplier):
        lacks = "Block_mask, CU_SEQ_LEN or ragged_offset_multiplier"
    elif implementation == "UNIFIED" and (facts.has("Dropout_mask") or facts.node["Q"].data_type == "FLOAT"):
        lacks = "Dropout_mask or FLOAT data"
    else:
        return
    yield fault(attention.IMPLEMENTATION, facts.node, "implementation", f"{implementation} takes no {lacks}")


def _check_reported_faults(facts: _Facts, backend: Version) -> Iterator[Finding]:
    node = facts.node
    if facts.sizes.batch > _LARGEST_BATCH:
        yield fault(attention.BATCH_TOO_LARGE, node, "Q", f"the batch is {facts.sizes.batch}, above {_LARGEST_BATCH}")
    for port, stats in present(node, "Stats"):
        is_packed = (
            stats.ragged_offset or stats.is_virtual or same_layout(stats.dim, stats.stride, row_major(stats.dim))
        )
        if not is_packed and backend < (9, 26):
            message = f"{operand(node, port)} has stride {list(stats.stride)}, which is wrong before cuDNN 9.26"
            yield fault(attention.STATS_LAYOUT, node, port, message)
    for port, tensor in present(node, f"K V {LENGTH_PORTS}"):
        usual = node["Q"].data_type if port in "KV" else "INT32"
        if tensor.data_type != usual:
            yield fault(
                attention.ATTENTION_TYPES, node, port, f"{operand(node, port)} is {tensor.data_type}, not {usual}"
            )
            break
