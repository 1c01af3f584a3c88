"""Makes a graph of one attention node of any kind from a few words, for tests that need many such graphs."""

from graphjson import ops
from graphjson._ir import Context, Graph, Node, Role, Tensor
from graphjson._ir.strides import packed, row_major
from graphjson._ops.attention import mx_block, ports, token_axis
from graphjson._verify import resolve

KINDS = {
    "": ops.Sdpa,
    "backward": ops.SdpaBackward,
    "fp8": ops.SdpaFp8,
    "fp8 backward": ops.SdpaFp8Backward,
    "mxfp8": ops.SdpaMxfp8,
    "mxfp8 backward": ops.SdpaMxfp8Backward,
    "score_mod": ops.SdpaScoreMod,
}
QUERY_SIDE, KEY_SIDE = "Q O dO dQ", "K V dK dV"
PACKED = f"{QUERY_SIDE} {KEY_SIDE}"
_PAGE = 16
_TYPES = {Role.LENGTHS: "INT32", Role.PAGE_TABLE: "INT32", Role.BLOCK_SCALE: "FP8_E8M0"}


def is_amax(port):
    """The frontend always makes these."""
    return port.startswith("Amax_")


def attention(
    kind="", *, batch=2, heads=4, kv_heads=None, queries=128, keys=128, widths=(64, 64), ragged="", paged=False,
    padded=None, extra="", changes=None, result=None, data_type="HALF", **attributes,
):  # fmt: skip
    """Returns the resolved graph.

    `ragged` and `extra` list ports: those with offsets, and the optional ones to connect. `changes` gives fields of
    the tensors on some ports, and `result` is the type of O or of the gradients.
    """
    kind, ragged, extra = KINDS[kind], ragged.split(), extra.split()
    stored = "FP8_E4M3" if kind.is_fp8 else data_type
    result = result or ("BFLOAT16" if kind.is_mx else stored)
    if padded := bool(ragged or paged) if padded is None else padded:
        extra += [f"SEQ_LEN_{side}" for side in ("Q", "KV") if f"CU_SEQ_LEN_{side}" not in extra]
    extra += ["Page_table_K", "Page_table_V"] * paged + ["Seed", "Offset"] * ("dropout_probability" in attributes)
    if not kind.is_backward:
        attributes = {"generate_stats": "Stats" in extra, "implementation": "COMPOSITE"} | attributes
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads or heads, "query_length": queries, "key_length": keys}
    sizes |= {"key_width": widths[0], "value_width": widths[1]}
    node = Node(kind().with_attributes(padding_mask=padded, attn_scale_value=0.125, **attributes), {}, {})
    pages, offsets = -(-keys // _PAGE), {}

    def dim_of(port):
        if port.role is Role.BLOCK_SCALE:
            *outer, rows, columns = (
                -(-n // block) for n, block in zip(node[port.like].dim, mx_block(node, port), strict=True)
            )
            tile = (4, 128) if mx_block(node, port)[2] > 1 else (128, 4)
            return (*outer, -(-rows // tile[0]) * tile[0], -(-columns // tile[1]) * tile[1])
        dim = [
            pages if a is None else a if isinstance(a, int) else a.length(sizes[a.name]) for a in port.axes or [1] * 4
        ]
        return (batch * pages, dim[1], _PAGE, dim[3]) if paged and port in (ports.K, ports.V) else tuple(dim)

    def type_of(port):
        if port.role is Role.DATA and (port in kind.outputs.names or port == ports.O):
            return result
        if port in (ports.BIAS, ports.DBIAS, ports.DO_F16):
            return "BFLOAT16" if kind.is_fp8 else stored
        if port.role in (Role.DATA, Role.COPY):
            return stored
        return {"Seed": "INT64", "Offset": "INT64", "Block_mask": "UINT8"}.get(port, _TYPES.get(port.role, "FLOAT"))

    for side, declared in ((node.inputs, kind.inputs), (node.outputs, kind.outputs)):
        for port in (port for port in declared if port in (*declared.required, *extra) or is_amax(port)):
            dim = dim_of(port)
            stride = packed(dim, (0, 2, 1, 3)) if port in ragged else row_major(dim)
            side[str(port)] = tensor = Tensor(dim, stride, type_of(port), port.lower())
            tensor.reordering_type = "F8_128x4" if port.role is Role.BLOCK_SCALE else "NONE"
            tensor.is_virtual = is_amax(port) and port not in extra
            for field, value in (changes or {}).get(port, {}).items():
                setattr(tensor, field, value)
            if port in ragged and not tensor.ragged_offset:
                fresh = Tensor((batch + 1, 1, 1, 1), (1, 1, 1, 1), "INT32", f"{port.lower()}_offsets")
                tensor.ragged_offset = offsets.setdefault((token_axis(port), tensor.stride[2]), fresh)
    return resolve(Graph([node], Context(stored, "FLOAT", "FLOAT")))
