"""Which axes of a node's tensors have one extent, in the manner of an einsum.

Each port has a letter for each axis, or "." where there is none. Axes with the same letter and the same extent change
together. A capital marks an axis that may broadcast, and so is free while its extent is 1.
"""

from graphjson._ir.op import Node
from graphjson._ops.attention import Attention
from graphjson._ops.convolution import Convolution, Resample
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8, MoeGroupedMatmul, MoeGroupedMatmulBackward
from graphjson._ops.rope import Rotation

_BY_POSITION = "STUVWXYZ"


def _table(**ports_by_letters: str) -> dict[str, str]:
    """Keyword names stand for letters, with _ for the dot."""
    return {port: letters.replace("_", ".") for letters, ports in ports_by_letters.items() for port in ports.split()}


#: Batch, heads of queries and of keys, query and key lengths, and the two head sizes.
_ATTENTION = _table(
    bhqd="Q dQ Q_T",
    bgkd="K dK K_T",
    bgke="V dV",
    bhqe="O dO dO_T dO_f16",
    bhq="Stats Max Sum_exp",
    bhqk="RNG_DUMP",
    BHQK="Bias dBias Dropout_mask",
    bh="Block_mask",
    _h="SINK_TOKEN DSINK_TOKEN",
    b="SEQ_LEN_Q SEQ_LEN_KV CU_SEQ_LEN_Q CU_SEQ_LEN_KV Page_table_K Page_table_V",
)
_PAGED = {"K": ".g.d", "V": ".g.e"}
_EXPERTS = _table(
    _tk="Token", ekn="Weight DWeight", __n="Output", _tn="DOutput", _t="TokenIndex TokenKs", e="FirstTokenOffset"
)


def letters(node: Node) -> dict[str, str]:
    """By default the last axes of all ports are aligned, as in broadcasting."""
    op, ports = node.op, node.inputs | node.outputs
    if isinstance(op, Attention):
        return _ATTENTION | {port: axes for port, axes in _PAGED.items() if f"Page_table_{port}" in node}
    if isinstance(op, MoeGroupedMatmul | MoeGroupedMatmulBackward):
        return _EXPERTS
    if isinstance(op, Convolution):
        return dict(zip(op.roles, ("nc", "kC", "nk"), strict=True))
    if isinstance(op, Resample):
        return dict.fromkeys(ports, "nc")
    if isinstance(op, Rotation):
        return dict.fromkeys(ports, "bhsd") | {"FREQS": "s..d"}
    if isinstance(op, Reshape):
        return {}
    aligned = {port: _BY_POSITION[-len(tensor.dim) :] for port, tensor in ports.items() if port != "scale"}
    if isinstance(op, Matmul | MatmulFp8):
        matrices = {"A": "mk", "B": "kn", "C": "mn"}
        return {port: axes[:-2] + matrices.get(port, "") for port, axes in aligned.items()}
    if isinstance(op, Transpose):
        source = aligned["X"].lower()
        return {"X": source, "Y": "".join(source[axis] for axis in op.permutation)}
    if isinstance(op, Slice | Concatenate):
        result = aligned["Y"].lower()
        if isinstance(op, Slice):
            is_whole = [taken == extent for taken, extent in zip(node["Y"].dim, node["X"].dim, strict=True)]
        else:
            is_whole = [axis != op.axis for axis in range(len(result))]
        return dict.fromkeys(ports, "".join(a if whole else "." for a, whole in zip(result, is_whole, strict=True)))
    return aligned
