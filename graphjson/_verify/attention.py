"""Checks the options and layouts of an attention node whose shapes agree.

An error here means that the node contradicts itself or has no one meaning. What cuDNN merely refuses is a warning, and
most of that is in the table of known limits.
"""

from collections.abc import Iterable, Iterator

from graphjson._diagnostics import Finding, any_error
from graphjson._diagnostics.rules import attention, tensors
from graphjson._ir import Context, Node, Role, operand, present, report, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import page_tables, ports, token_axis
from graphjson._ops.attention.ports import BIAS, DROPOUT_MASK, STATS, K, V
from graphjson._verify.advice import check_mask, check_scale
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.ragged import check_wrap

_CALLBACK = (
    "Set padding_mask. If the graph was built with a score_mod callback, cudnn-frontend's document has lost it: "
    "save the graph with graphjson.from_pygraph or graphjson.capture."
)


def check_attention(facts: AttentionFacts, context: Context) -> list[Finding]:
    """The frontend checks 16-bit and FP8 nodes apart, and forward and backward ones, so few rules hold for all."""
    node = facts.node
    found = [*_check_padding(facts), *_check_band(facts), *_check_key_length(facts), *_check_precision(facts)]
    found += (*_check_rows(facts), *_check_offset_range(facts))
    if not any_error(found):
        found += (*_check_implementation(facts, context), *_check_pages(facts), *_check_types(node), *check_mask(facts))
    if context.intermediate_data_type is None:
        found.insert(
            0, report(tensors.MISSING_TYPE, node, "tag", "attention needs the context's intermediate_data_type")
        )
    return [*found, *check_scale(node, facts.op.attn_scale_value)]


def _conflict(facts: AttentionFacts, where: str, message: str, help: str) -> Finding:
    return report(attention.ATTENTION_OPTIONS, facts.node, where, message, help)


def _check_precision(facts: AttentionFacts) -> Iterator[Finding]:
    node = facts.node
    if BIAS in node and node["Bias"].data_type in BOOLEANS:
        help = (
            "Give Bias a floating-point type, with 0 for a key that is seen and a large negative number for the others."
        )
        yield _conflict(facts, "Bias", "Bias must not be boolean", help)
    if facts.attribute("is_mxfp8") not in (None, facts.is_mx):
        help = f"Set is_mxfp8 to {str(facts.is_mx).lower()}."
        yield _conflict(facts, "is_mxfp8", f"is_mxfp8 contradicts the tag {node.tag}", help)
    if facts.is_wide_forward and facts.attribute("mma_core_mode") != "HALF":
        message = "an FP8 mma_core_mode calls for the tag SDPA_FP8_FWD"
        yield _conflict(facts, "mma_core_mode", message, "Set mma_core_mode to HALF.")


def _check_padding(facts: AttentionFacts) -> Iterator[Finding]:
    if not facts.is_padded:
        ragged_needs_lengths = not facts.is_backward or (facts.is_wide_backward and facts.has_bounds)
        if facts.has_lengths or facts.has_totals:
            yield _conflict(facts, "padding_mask", "it has sequence lengths, but padding_mask is false", _CALLBACK)
        elif facts.is_ragged and ragged_needs_lengths:
            yield _conflict(facts, "padding_mask", "ragged data needs padding_mask and sequence lengths", _CALLBACK)
    for key in ("max_total_seq_len_q", "max_total_seq_len_kv"):
        total = facts.attribute(key)
        if total is not None and (total < 0 or not facts.ragged):
            message = f"{key} is negative" if total < 0 else f"{key} is set, but nothing is ragged"
            yield _conflict(facts, key, message, f"Set {key} to null.")
            break


def _check_band(facts: AttentionFacts) -> Iterator[Finding]:
    op, unbounded = facts.op, "For no bound, set it to null."
    if not facts.is_fp8:
        if op.right_bound is not None and op.right_bound < 0:
            message = f"right_bound is {op.right_bound}, but must not be negative"
            yield _conflict(facts, "right_bound", message, unbounded)
        elif facts.attribute("alibi_mask") and op.right_bound != 0:
            message = "ALiBi needs a causal mask, since the format gives later keys no bias"
            yield _conflict(facts, "alibi_mask", message, "Set right_bound to 0.")
    if facts.is_wide_backward and op.left_bound is not None and op.left_bound < 1:
        yield _conflict(facts, "left_bound", f"left_bound is {op.left_bound}, but must be positive", unbounded)


def _check_key_length(facts: AttentionFacts) -> Iterator[Finding]:
    node, where, keys = facts.node, "max_seq_len_kv", facts.sizes.key_length
    if (stated := facts.attribute(where)) is None:
        return
    if facts.is_fp8:
        # It sizes the scores, which UNIFIED spells out only for a mask or for the softmax's own ports.
        is_used = not facts.is_unified or facts.modifies_scores or STATS in node
        if stated != keys and is_used:
            message = f"{where} is {stated}, but {operand(node, 'K')} is not paged and has {keys} keys"
            yield _conflict(facts, where, message, f"Set {where} to {keys} or to null.")
    elif not facts.is_paged:
        yield _conflict(facts, where, f"{where} is set, but K and V are not paged", f"Set {where} to null.")


def _check_rows(facts: AttentionFacts) -> Iterator[Finding]:
    if facts.odd_head:
        return  # it misaligns every row, and has a finding of its own
    node = facts.node
    for port, tensor in facts.ports.items():
        if not (port.role is Role.DATA or port == BIAS or (port == STATS and facts.is_backward)):
            continue
        if tensor.stride[3] != 1:
            message = f"{operand(node, port)} has stride {list(tensor.stride)}, but cuDNN needs the last to be 1"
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


def _check_offset_range(facts: AttentionFacts) -> Iterable[Finding]:
    found: dict[object, Finding] = {}
    for port, tensor in facts.ragged.items():
        axis = token_axis(port)
        total = facts.op.max_total_seq_len_q if axis is ports.QUERIES else facts.op.max_total_seq_len_kv
        finding = check_wrap(tensor, total if axis else None, axis is ports.QUERIES)
        if finding and (finding.is_error or tensor.ragged_offset not in found):
            found[tensor.ragged_offset] = finding
    return found.values()


def _check_implementation(facts: AttentionFacts, context: Context) -> Iterator[Finding]:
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


def _check_pages(facts: AttentionFacts) -> Iterator[Finding]:
    node, keys = facts.node, facts.sizes.key_length
    tables = page_tables(node) if facts.is_paged else {}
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


def _check_types(node: Node) -> Iterator[Finding]:
    majority = node[K if node[K].data_type == node[V].data_type else ports.Q].data_type
    for port, tensor in present(node, ports.Q, K, V, ports.SEQ_LEN_Q, ports.SEQ_LEN_KV, *ports.CUMULATIVE_LENGTHS):
        usual = majority if port.role is Role.DATA else "INT32"
        if tensor.data_type != usual:
            yield report(
                attention.ATTENTION_TYPES, node, port, f"{operand(node, port)} is {tensor.data_type}, not {usual}"
            )
            break
