"""Upgrades the tags, attributes and ports that nodes had before cudnn-frontend 1.25."""

import re

from graphjson._diagnostics import listing
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ops import KINDS
from graphjson._serde.legacy.draft import Draft, entry_label, linked, ports, rank_four, string_at
from graphjson._serde.models import SIDES, Entry

#: Attributes that some frontend from 1.5 on does not write, since it has no way to set them otherwise.
_LATER_ATTRIBUTES = frozenset({
    "math_mode", "is_deterministic", "swish_beta", "elu_alpha", "softplus_beta", "is_negative_scale", "slice_strides",
    "reshape_mode", "max_seq_len_kv", "mma_core_mode", "unfuse_fma", "is_mxfp8", "stats_use_log2", "left_bound",
    "right_bound", "diagonal_alignment", "max_total_seq_len_q", "max_total_seq_len_kv", "is_deterministic_algorithm",
})  # fmt: skip
#: The FP8 nodes had attributes of their own, and fewer.
_LATER_IN_FP8 = frozenset({"alibi_mask", "padding_mask", "dropout_probability"})
_CAUSAL_FLAGS = {"causal_mask": "TOP_LEFT", "causal_mask_bottom_right": "BOTTOM_RIGHT"}
_OUTPUT_ROLES = ("Max", "Sum_exp", "DSINK_TOKEN", "O", "dQ")


def upgrade_nodes(draft: Draft) -> None:
    table = draft.table()
    attention = []
    for index, node in draft.entries("nodes"):
        node.update({side: {} for side in SIDES if side in node and node[side] is None})
        if string_at(node, "tag") in ("SDPA_FWD", "SDPA", "SDPA_FP8_FWD", "SDPA_FP8_BWD"):
            node["tag"] = _attention_tag(node, table)
        if (kind := KINDS.get(string_at(node, "tag"))) is None:
            continue
        later = _LATER_ATTRIBUTES
        if kind.is_attention:
            attention.append((index, node))
            later |= {"compute_data_type", *(_LATER_IN_FP8 if "FP8" in kind.tag else ())}
            _upgrade_masks(draft, index, node)
            if "Amax_d" in ports(node, "outputs"):
                node["outputs"]["Amax_dP"] = node["outputs"].pop("Amax_d")
        fields = kind.model_fields
        if "implementation" in fields and node.get("implementation") in (None, "AUTO"):
            node["implementation"] = "COMPOSITE"
        if kind.tag == "BLOCK_SCALE_DEQUANTIZE" and type(node.get("block_size")) is int:
            node["block_size"] = [node["block_size"]]
        for generate in fields.keys() & {"generate_stats", "generate_index"}:
            if generate not in node and isinstance(node.get("is_inference", 0), bool | None):
                node[generate] = None if (flag := node.pop("is_inference")) is None else not flag
        for name in later & fields.keys():
            node.setdefault(name, fields[name].default)
    if attention and draft.written_before(12400) and not draft.written_before(11500):
        _repair_ports(draft, attention, table)


def _attention_tag(node: Entry, table: dict[int, Entry]) -> str:
    direction = "BWD" if node["tag"] == "SDPA_FP8_BWD" else "FWD"
    uid = linked(node).get("Descale_Q")
    scale = {} if uid is None else table.get(uid, {})
    if (scale.get("data_type"), scale.get("reordering_type")) == ("FP8_E8M0", "F8_128x4"):
        return f"SDPA_MXFP8_{direction}"
    return f"SDPA_FP8_{direction}" if scale or "FP8" in node["tag"] else "SDPA"


def _upgrade_masks(draft: Draft, index: int, node: Entry) -> None:
    """Turns causal flags and windows into bounds. Where a node has both, the frontend went by the bound."""
    corners = [corner for flag, corner in _CAUSAL_FLAGS.items() if isinstance(node.get(flag), bool) and node.pop(flag)]
    if corners and node.get("right_bound") is None:
        node["right_bound"], node["diagonal_alignment"] = 0, corners[0]
        if len(corners) > 1:
            message = "causal_mask and causal_mask_bottom_right exclude each other"
            draft.findings.append(structure.WRONG_VALUE.at(None, ("nodes", index, "causal_mask"), message))
    if "sliding_window_length" in node and node.get("left_bound") is None:
        node["left_bound"] = node.pop("sliding_window_length")


def _repair_ports(draft: Draft, attention: list[tuple[int, Entry]], table: dict[int, Entry]) -> None:
    """Restores ports that the frontend wrote as Q, O or dQ. One tensor got that name, and the others no port."""
    used = [uid for _, node in draft.entries("nodes") for uid in linked(node).values()]
    used += [uid for entry in table.values() if type(uid := entry.get("ragged_offset_uid")) is int]
    spare = [table[uid] for uid in sorted(table.keys() - used) if rank_four(table[uid], "dim")]
    if not spare:
        return
    index, node = attention[0]
    is_backward = "dO" in linked(node)
    hosts = {port: table.get(uid, {}) for port, uid in linked(node).items() if port in ("Q", "O", "dQ")}
    # A tensor of rows or of mask bits on one of these ports has pushed the right one out.
    vacant = [port for port, entry in hosts.items() if _extra_role(entry, port, is_backward)]
    roles = [(_extra_role(hosts[port], port, is_backward), hosts[port]) for port in vacant]
    roles += [(_extra_role(entry, "", is_backward) or _data_role(entry, vacant), entry) for entry in spare]
    if len(attention) == 1 and all(role is None for role, _ in roles):
        return  # it is merely unused
    placed = {role: entry for role, entry in roles if role not in (None, "?")}
    if len(attention) > 1 or len(placed) < len(roles) or not placed.keys() >= set(vacant):
        lost = listing([entry_label(entry) for _, entry in roles[:8]])
        message = f"attention ports collided, and nothing says which are those of {lost}"
        draft.give_up(legacy.PORT_LOST.at(None, ("nodes", index), message))
        return
    for role, entry in placed.items():
        ports(node, "outputs" if role in _OUTPUT_ROLES else "inputs")[str(role)] = entry["uid"]
    reading = listing([f"{entry_label(entry)} as {role}" for role, entry in placed.items()])
    draft.findings.append(structure.COLLIDING_PORTS.at(None, ("nodes", index), f"ports collided; reading {reading}"))


def _extra_role(entry: Entry, found_on: str, is_backward: bool) -> str | None:
    """Returns the port of a tensor that cannot be Q, O or dQ, or "?". Only names tell ports of one shape apart."""
    dim, name = rank_four(entry, "dim"), string_at(entry).lower()
    if entry.get("data_type") == "UINT8":
        return "Block_mask"
    if not dim or dim[3] != 1:
        return None
    if found_on == "Q":
        return "SINK_TOKEN"
    if is_backward:
        return "DSINK_TOKEN" if found_on or re.search("(^|[^a-z])d_?sink|grad", name) else "SINK_TOKEN"
    if ("sum" in name) != ("max" in name.replace("softmax", "")):
        return "Sum_exp" if "sum" in name else "Max"
    return "SINK_TOKEN" if not found_on and dim[0] == dim[2] == 1 else "?"


def _data_role(entry: Entry, vacant: list[str]) -> str | None:
    named = [port for port in vacant if string_at(entry).rpartition("::")[2].lower() == port.lower()]
    return vacant[0] if len(vacant) == 1 else named[0] if named else None
