"""Checks on ragged tensors and their offsets."""

from collections.abc import Iterable, Iterator

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import ragged
from graphjson._ir.dtypes import INDEX_TYPES, INT32_MAX
from graphjson._ir.graph import Graph
from graphjson._ir.op import Node, present
from graphjson._ir.strides import as_column
from graphjson._ir.tensor import Tensor, label
from graphjson._ops.attention import LENGTH_PORTS


def widen_index_vectors(graph: Graph, ragged_tensors: list[Tensor], attention: list[Node]) -> None:
    """Make rank-1 offsets and lengths [n,1,1,1], as cudnn-frontend does, unless another node relies on their rank."""
    indices = [tensor.ragged_offset for tensor in ragged_tensors]
    indices += [tensor for node in attention for _, tensor in present(node, LENGTH_PORTS)]
    vectors = {tensor for tensor in indices if tensor and len(tensor.dim) == len(tensor.stride) == 1}
    for node in graph.nodes if vectors else ():
        if not node.op.is_attention:
            vectors.difference_update(node.inputs.values(), node.outputs.values())
    for tensor in vectors:
        tensor.dim, tensor.stride = as_column(tensor.dim), as_column(tensor.stride)


def check_ragged(tensor: Tensor, offsets: Tensor) -> Finding | None:
    """The first fault of a ragged tensor or its offsets; both are filled."""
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


def check_wrap(tensor: Tensor, total_tokens: int | None) -> Finding | None:
    """Whether the last INT32 offset wraps: for the declared total of tokens, or else with every sequence full."""
    tokens = tensor.dim[0] * tensor.dim[2] if total_tokens is None else total_tokens
    last = tokens * tensor.stride[2] // tensor.ragged_offset_multiplier
    offsets = tensor.ragged_offset
    if last <= INT32_MAX or offsets is None or offsets.data_type != "INT32":
        return None
    rule, verb = (ragged.OFFSETS_MAY_WRAP, "could") if total_tokens is None else (ragged.OFFSETS_WRAP, "must")
    message = f"{label(offsets)} is INT32, but {verb} reach {last} for {tokens} tokens of {label(tensor)}"
    return rule.at(offsets, ("data_type",), message)
