"""Checks on ragged tensors and their offsets."""

from collections.abc import Iterable, Iterator

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import ragged
from graphjson._ir import Tensor, label
from graphjson._ir.dtypes import INDEX_TYPES, INT32_MAX
from graphjson._ir.strides import as_column


def check_ragged(tensor: Tensor, offsets: Tensor) -> Finding | None:
    """Returns the first problem with a ragged tensor or its offsets. Both are filled in."""
    if len(tensor.dim) != 4:
        return ragged.RAGGED_LAYOUT.at(
            tensor, ("dim",), f"{label(tensor)} is ragged, but has rank {len(tensor.dim)}, not 4"
        )
    if tensor.ragged_offset_multiplier < 1:
        message = f"{label(tensor)} has the multiplier {tensor.ragged_offset_multiplier}, which is not positive"
        return ragged.RAGGED_LAYOUT.at(tensor, ("ragged_offset_multiplier",), message)
    if tensor.stride[2] < 1:
        return ragged.RAGGED_LAYOUT.at(tensor, ("stride", 2), f"{label(tensor)} is ragged, but its token stride is 0")
    if offsets.data_type not in INDEX_TYPES:
        return ragged.OFFSETS_TYPE.at(offsets, ("data_type",), f"{_role(offsets, tensor)}, but is {offsets.data_type}")
    wanted = (tensor.dim[0] + 1, 1, 1, 1)
    if as_column(offsets.dim) != wanted:
        needs = f"a batch of {tensor.dim[0]} calls for dim {list(wanted)}, not {list(offsets.dim)}"
        message = f"{_role(offsets, tensor)}, but {needs}"
        return ragged.OFFSETS_SHAPE.at(offsets, ("dim",), message)
    return None


def _role(offsets: Tensor, tensor: Tensor) -> str:
    return f"{label(offsets)} holds the offsets of {label(tensor)}"


def check_shared_offsets(tensors: Iterable[Tensor]) -> Iterator[Finding]:
    """Tensors over the same offsets must find the same tokens through them."""
    first_user: dict[Tensor, Tensor] = {}
    reported = set()
    for tensor in tensors:
        offsets = tensor.ragged_offset
        # A lone sequence starts at the first offset whatever its tokens' size.
        if offsets is None or offsets in reported or tensor.dim[0] == 1:
            continue
        first = first_user.setdefault(offsets, tensor)
        if tensor.stride[2] * first.ragged_offset_multiplier != first.stride[2] * tensor.ragged_offset_multiplier:
            reported.add(offsets)
            message = f"{_tokens(tensor)} and {_tokens(first)} share the offsets {label(offsets)}"
            yield ragged.OFFSETS_SHARED_WRONGLY.at(tensor, ("ragged_offset_uid",), message)


def _tokens(tensor: Tensor) -> str:
    return f"{label(tensor)} (token stride {tensor.stride[2]}, multiplier {tensor.ragged_offset_multiplier})"


def check_wrap(tensor: Tensor, total_tokens: int | None, holds_queries: bool) -> Finding | None:
    """Checks that the last INT32 offset does not wrap, at the declared total of tokens or with every sequence full."""
    tokens = tensor.dim[0] * tensor.dim[2] if total_tokens is None else total_tokens
    last = tokens * tensor.stride[2] // tensor.ragged_offset_multiplier
    offsets = tensor.ragged_offset
    if last <= INT32_MAX or offsets is None or offsets.data_type != "INT32":
        return None
    rule, verb = (ragged.OFFSETS_MAY_WRAP, "could") if total_tokens is None else (ragged.OFFSETS_WRAP, "must")
    message = f"{label(offsets)} is INT32, but {verb} reach {last} for {tokens} tokens of {label(tensor)}"
    remedies = ["Use INT64 offsets"]
    if tensor.ragged_offset_multiplier < tensor.stride[2] and tokens <= INT32_MAX:
        remedies.append(f"count tokens and set `ragged_offset_multiplier` to {tensor.stride[2]}")
    if total_tokens is None:
        remedies += [f"set `max_total_seq_len_{'q' if holds_queries else 'kv'}`", "check real offsets with `--inputs`"]
    return rule.at(offsets, ("data_type",), message, f"{listing(remedies, 'or')}.")
