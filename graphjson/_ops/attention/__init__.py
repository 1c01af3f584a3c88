"""Scaled dot-product attention: forward and backward, in 16 bits, FP8 and MXFP8.

These checks are the ones that give a node a meaning. What cuDNN supports is checked in `_verify.attention`.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import ClassVar, Literal, NamedTuple

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import attention, shapes
from graphjson._ir import (
    DataType,
    Dims,
    Findings,
    Inferred,
    Node,
    Op,
    Port,
    Ports,
    Role,
    connected,
    has,
    operand,
    present,
    report,
    shaped,
    tensors_of,
)
from graphjson._ir.attributes import HexFloat, Int, attribute
from graphjson._ir.dtypes import FP8
from graphjson._ir.node import exclude, require, set_attributes
from graphjson._ir.op import Option, Trait, Traits
from graphjson._ir.ports import Axes, Axis, typed
from graphjson._ir.relations import Blocks, Extent, Factor, Pages, Product, Relation
from graphjson._ir.strides import as_column, broadcasts_to
from graphjson._ops.attention import ports
from graphjson._ops.attention.ports import BIAS, DBIAS, DK, DO, DQ, DV, KEYS, PAGE_TABLES, QUERIES, STATS, K, O, Q, V
from graphjson._ops.block_scale import block_counts, covers, scale_relations
from graphjson._ops.rng import OFFSET, SEED
from graphjson._ops.traits import AllOrNone, Needs, Rank

#: A larger batch passes cuDNN's checks and fails at launch.
LARGEST_BATCH = 65535
MX_BLOCK = 32

_TOTALS = frozenset({"max_total_seq_len_q", "max_total_seq_len_kv"})
_WIDE_TYPES = frozenset({"HALF", "BFLOAT16", "FLOAT"})


class Sizes(NamedTuple):
    batch: int
    heads: int
    query_length: int
    key_length: int
    key_width: int
    value_width: int


class Attention(Op):
    """Holds what every attention kind shares."""

    traits: ClassVar[Traits] = (
        Needs(ports.DROPOUT_MASK, ports.DROPOUT_SCALE),
        AllOrNone(SEED, OFFSET),
        Rank(Q, K, V, *PAGE_TABLES, BIAS, exactly=4),
    )
    optional_keys = _TOTALS
    is_attention = is_contraction = True
    data_axes = "heads"
    is_fp8: ClassVar[bool] = False
    is_mx: ClassVar[bool] = False

    attn_scale_value: HexFloat | None = attribute("Multiplies the scores; null takes Attn_scale, or else 1.", None)
    padding_mask: bool = attribute("Whether only the tokens within each sequence's length take part.", False)
    left_bound: Int | None = attribute("A query sees this many keys up to and with the diagonal; null is all.", None)
    right_bound: Int | None = attribute("A query sees this many keys past the diagonal: 0 is causal, null all.", None)
    diagonal_alignment: Literal["TOP_LEFT", "BOTTOM_RIGHT"] = attribute(
        "The corner of the scores that the bounds' diagonal starts from.", "TOP_LEFT"
    )
    dropout_probability: HexFloat | None = attribute("Dropout drawn from Seed and Offset; null is none.", None)
    max_total_seq_len_q: Int | None = attribute("The most query tokens in a ragged batch.", None)
    max_total_seq_len_kv: Int | None = attribute("The most key tokens in a ragged batch.", None)

    def sizes(self, node: Node) -> Sizes:
        batch, heads, query_length, key_width = node.inputs["Q"].dim
        return Sizes(batch, heads, query_length, self._key_length(node), key_width, node.inputs["V"].dim[3])

    def _key_length(self, node: Node) -> int:
        return node.inputs["K"].dim[2]

    def needs_unified(self, node: Node) -> bool:
        """Returns whether the node uses something that cuDNN's COMPOSITE implementation lacks."""
        has_multiplier = any(tensor.ragged_offset_multiplier != 1 for tensor in tensors_of(node))
        return has_multiplier or has(node, ports.BLOCK_MASK, *ports.CUMULATIVE_LENGTHS)

    def draws_random_numbers(self) -> bool:
        return bool(self.dropout_probability)

    def has_alibi(self) -> bool:
        return bool(vars(self).get("alibi_mask"))

    def has_log2_stats(self) -> bool:
        return bool(vars(self).get("stats_use_log2"))

    def depends_on_position(self) -> bool:
        """The bounds are left aside: they only mask scores."""
        return self.has_alibi()

    def options(self) -> list[Option]:
        dropout = SEED, OFFSET, ports.DROPOUT_MASK, ports.DROPOUT_SCALE, ports.DROPOUT_SCALE_INV, ports.RNG_DUMP
        statistics = Option("the statistics", [STATS], {"generate_stats": False, "stats_use_log2": False})
        return [
            Option("the sliding window", (), {"left_bound": None}),
            Option("the causal mask" if self.right_bound == 0 else "the right bound", (), {"right_bound": None}),
            Option("dropout", dropout, {"dropout_probability": None}),
            *([] if self.is_backward else [statistics]),
        ]

    def axes(self, node: Node) -> Mapping[str, Axes]:
        pools = {pool.name: (None, pool.axes[1], None, pool.axes[3]) for pool in page_tables(node)}
        return {**super().axes(node), **pools}

    def extent(self, node: Node, axis: Axis) -> Extent:
        """Returns a named axis of the node. No tensor need have it: paged keys have no axis for their length."""
        return node, (axis.name, getattr(self.sizes(node), axis.name))

    def batch_and_lengths(self, node: Node) -> list[Extent]:
        return [self.extent(node, axis) for axis in (ports.BATCH, QUERIES, KEYS)]

    def scale_blocks(self, node: Node) -> Mapping[Port, Dims]:
        return {port: mx_block(node, port) for port, _ in connected(node, Role.BLOCK_SCALE)}

    def relations(self, node: Node) -> Iterator[Relation]:
        if tables := page_tables(node):
            yield Pages(self.extent(node, KEYS), [(node[pool], node[table]) for pool, table in tables.items()])
        for port, tensor in connected(node):
            for position, axis in enumerate(port.axes):
                if isinstance(axis, Axis) and axis.tile > 1:
                    yield Blocks((tensor, position), self.extent(node, axis), axis.tile)
        for shared in (node[K], node[V]):
            group = Factor(node[Q].dim[1] // shared.dim[1])
            yield Product((node[Q], 1), [(shared, 1), group], follower=(shared, 1) if group.extent == 1 else None)
        yield from scale_relations(node)

    def resized_attributes(self, old: Node, node: Node, extent: Callable[[Extent], int]) -> dict[str, object]:
        was = self.sizes(old)
        batch, queries, keys = (extent((old, (a.name, getattr(was, a.name)))) for a in (ports.BATCH, QUERIES, KEYS))
        changes: dict[str, object] = {"max_seq_len_kv": keys} if page_tables(old) and keys != was.key_length else {}
        if self.max_total_seq_len_q is not None and (batch, queries) != (was.batch, was.query_length):
            changes["max_total_seq_len_q"] = batch * queries
        if self.max_total_seq_len_kv is not None and (batch, keys) != (was.batch, was.key_length):
            changes["max_total_seq_len_kv"] = batch * keys
        return changes

    def flops(self, node: Node) -> int:
        """Counts masked scores too."""
        sizes = self.sizes(node)
        key_products, value_products = (3, 2) if self.is_backward else (1, 1)
        return 2 * prod(sizes[:4]) * (key_products * sizes.key_width + value_products * sizes.value_width)

    def check_ports(self, node: Node) -> Findings:
        if self.attn_scale_value is not None:
            yield from exclude(node, [ports.ATTN_SCALE], "a node with attn_scale_value")
        if self.dropout_probability is not None:
            yield from exclude(node, [ports.DROPOUT_MASK], "a node with dropout_probability")
            if not 0 <= self.dropout_probability < 1:
                message = f"dropout_probability is {self.dropout_probability:g}, but must be from 0 to below 1"
                yield report(shapes.ATTRIBUTE_VALUE, node, "dropout_probability", message)
            elif self.dropout_probability:
                yield from require(node, (SEED, OFFSET), "dropout_probability")
        if self.padding_mask:
            yield from require(node, (length_port(node, QUERIES), length_port(node, KEYS)), "padding_mask")

    def check(self, node: Node) -> Findings:
        sizes = self.sizes(node)
        # One disagreement among Q, K and V would be repeated by every other port.
        if mismatch := _check_keys_or_values(node, K, sizes) or _check_keys_or_values(node, V, sizes):
            yield mismatch
        else:
            yield from self._check_other_ports(node, sizes)

    def _check_other_ports(self, node: Node, sizes: Sizes) -> Findings:
        for port, tensor in connected(node):
            if port.broadcasts:
                if tensor.dim and not broadcasts_to(tensor.dim, sizes[:4]):
                    message = f"{shaped(node, port)}, which does not broadcast to the scores, {list(sizes[:4])}"
                    yield report(attention.ATTENTION_SHAPES, node, port, message)
            elif port.axes and port in node.inputs and port not in (Q, K, V):
                wanted = _dim_of(node, port, sizes)
                if (as_column(tensor.dim) if port.role is Role.LENGTHS else tensor.dim) != wanted:
                    message = f"{shaped(node, port)}, but Q, K and V call for {list(wanted)}"
                    yield report(attention.ATTENTION_SHAPES, node, port, message, f"Give {port} dim {list(wanted)}.")

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        sizes = self.sizes(node)
        return {
            port: Inferred(_dim_of(node, port, sizes), data_type=port.only_type)
            for port in self.outputs
            if port in node.outputs
        }


def attention_of(node: Node) -> Attention:
    """Returns the op of a node that is known to be attention, with its type."""
    assert isinstance(node.op, Attention)
    return node.op


def _dim_of(node: Node, port: Port, sizes: Sizes) -> Dims:
    """Returns the shape that Q, K and V give another port."""
    if port.broadcasts:
        return node[port].dim or node[port.like or port].dim
    dim = []
    for position, axis in enumerate(port.axes):
        if axis is None:
            dim.append(node[port].dim[position])
        elif axis is ports.KV_HEADS:
            dim.append(node[port.like or port].dim[position])
        else:
            dim.append(axis if isinstance(axis, int) else axis.length(getattr(sizes, axis.name)))
    return tuple(dim)


def page_tables(node: Node) -> dict[Port, Port]:
    """Maps K and V to the ports of their page tables, where they are paged."""
    return {table.like: table for table in PAGE_TABLES if table.like and table in node.inputs}


def length_port(node: Node, tokens: Axis) -> Port:
    """Returns the port that gives the lengths along QUERIES or KEYS. The node may lack it."""
    cumulative = ports.CU_SEQ_LEN_Q if tokens is QUERIES else ports.CU_SEQ_LEN_KV
    return cumulative if cumulative in node.inputs else cumulative.like or cumulative


def token_axis(port: Port) -> Axis | None:
    """Returns QUERIES or KEYS if the port has one row for each of those tokens."""
    axis = port.axes[2] if port.ragged and port.axes else None
    return axis if isinstance(axis, Axis) else None


def _check_keys_or_values(node: Node, port: Port, sizes: Sizes) -> Finding | None:
    batch, heads, length, width = node.inputs[port].dim
    table = node.inputs.get(ports.PAGE_TABLE_K if port is K else ports.PAGE_TABLE_V)
    if port is K and width != sizes.key_width:
        problem = f"its head size is not Q's, {sizes.key_width}"
    elif sizes.heads % heads:
        problem = f"its {heads} heads do not divide Q's {sizes.heads}"
    elif table is None and batch != sizes.batch:
        problem = f"its batch is not Q's, {sizes.batch}"
    elif table is None and length != sizes.key_length:
        problem = f"its length is not the keys', {sizes.key_length}"
    elif table is not None and table.dim[2] * length < sizes.key_length:
        problem = f"{table.dim[2]} pages of {length} tokens do not hold {sizes.key_length} keys"
    else:
        return None
    return report(attention.ATTENTION_SHAPES, node, port, f"{shaped(node, port)}, but {problem}")


def mx_block(node: Node, port: str) -> Dims:
    """Returns the extents of the block of its operand that one MXFP8 scale on a Descale port covers."""
    along_tokens = port.endswith("_T") or (port == f"Descale_{V}" and not node.op.is_backward)
    return (1, 1, MX_BLOCK, 1) if along_tokens else (1, 1, 1, MX_BLOCK)


class _BlockScales(Trait):
    """In MXFP8, each Descale port holds one tiled scale for each 32 elements of its operand."""

    def check(self, node: Node) -> Findings:
        for port in node.op.inputs:
            if port.role is not Role.BLOCK_SCALE or not port.like:
                continue
            scale, dim = node[port], node[port.like].dim
            if scale.reordering_type != "F8_128x4":
                message = f"{operand(node, port)} has reordering_type {scale.reordering_type}, but must have F8_128x4"
                yield report(shapes.OPERAND_TYPE, node, port, message, "Tile the scales as F8_128x4.")
            elif len(dim) == 4 and not covers(scale, counts := block_counts(dim, mx_block(node, port))):
                message = f"{shaped(node, port)}, but {port.like} has {list(counts)} blocks of {MX_BLOCK}"
                yield report(attention.ATTENTION_SHAPES, node, port, message)


class ForwardAttention(Attention):
    optional_keys = _TOTALS | {"compute_data_type", "stats_use_log2", "rescale_threshold"}
    omitted_when_unset = frozenset({"rescale_threshold"})

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)
    alibi_mask: bool = attribute("Whether each head adds its ALiBi slope times the distance to the key.", False)
    generate_stats: bool | None = attribute("Whether Stats, the log-sum-exp of each row, is an output.", False)
    stats_use_log2: bool = attribute("Whether Stats is in base 2.", False)
    max_seq_len_kv: Int | None = attribute("The longest key sequence of a paged cache; null derives it.", None)
    mma_core_mode: Literal["HALF", "FP8_E4M3", "FP8_E5M2"] = attribute("HALF for all but FP8 data.", "HALF")
    implementation: Literal["COMPOSITE", "UNIFIED"] = attribute(
        "How the writer's cuDNN chose to build the node; it does not change the meaning.", "UNIFIED"
    )
    unfuse_fma: bool = attribute("Whether the softmax rounds between its multiply and its add.", False)
    is_mxfp8: bool = attribute("Repeats what the tag says.", False)
    rescale_threshold: HexFloat | None = attribute("The writer's CUDNN_RESCALE_THRESHOLD.", None)

    def effective_attributes(self) -> dict[str, object]:
        return vars(self) | {"generate_stats": bool(self.generate_stats), "implementation": None}

    def _key_length(self, node: Node) -> int:
        if node.inputs.keys().isdisjoint(PAGE_TABLES):
            return super()._key_length(node)
        if self.max_seq_len_kv is not None:
            return self.max_seq_len_kv
        tables = page_tables(node)
        unpaged = [node[port].dim[2] for port in (K, V) if port not in tables]
        scores = [tensor.dim[-1] for _, tensor in present(node, BIAS, ports.RNG_DUMP) if tensor.dim]
        if stated := unpaged or scores:
            return stated[0]
        return min(node[table].dim[2] * node[pool].dim[2] for pool, table in tables.items())

    def check_ports(self, node: Node) -> Findings:
        yield from super().check_ports(node)
        if self.generate_stats:
            yield from require(node, [STATS], "generate_stats")
        else:
            yield from exclude(node, [STATS], "a node without generate_stats")
        for totals, _ in present(node, *ports.CUMULATIVE_LENGTHS):
            yield from exclude(node, filter(None, [totals.like]), f"a node with {totals}")
        if self.max_seq_len_kv is not None and self.max_seq_len_kv < 1:
            yield report(shapes.ATTRIBUTE_VALUE, node, "max_seq_len_kv", "max_seq_len_kv must be positive")


def choose_implementation(node: Node) -> None:
    """Gives a forward node COMPOSITE, which every cuDNN builds, unless it uses something that only UNIFIED has."""
    if isinstance(op := node.op, ForwardAttention):
        set_attributes(node, implementation="UNIFIED" if op.needs_unified(node) else "COMPOSITE")


class Sdpa(ForwardAttention):
    """O = softmax(mask(Q @ K^T * scale + Bias)) @ V, for Q [b,hq,sq,d], K [b,hk,skv,d] and V [b,hv,skv,dv]."""

    tag = "SDPA"
    inputs = Ports(*typed(_WIDE_TYPES, Q, K, V), optional=ports.FORWARD_INPUTS)
    outputs = Ports(O, optional=ports.FORWARD_OUTPUTS)


class SdpaFp8(ForwardAttention):
    """SDPA on FP8 data, with one scale factor for each tensor."""

    tag = "SDPA_FP8_FWD"
    inputs = Ports(
        *typed(FP8, Q, K, V), *ports.descales(Q, K, V, "S"), *ports.scales("S", O), optional=ports.FORWARD_INPUTS
    )
    outputs = Ports(O, optional=(*ports.FORWARD_OUTPUTS, *ports.amaxes("S", O)))
    is_fp8 = True

    mma_core_mode: Literal["FP8_E4M3", "FP8_E5M2"] = attribute("FP8_E4M3, also for E5M2 data.", "FP8_E4M3")


class SdpaMxfp8(ForwardAttention):
    """SDPA on FP8 data, with a scale for each 32 elements: along the features of Q and K, and the tokens of V."""

    tag = "SDPA_MXFP8_FWD"
    inputs = Ports(*typed(FP8, Q, K, V), *ports.block_scales(Q, K, V), optional=ports.FORWARD_INPUTS)
    outputs = Ports(O, optional=(*ports.FORWARD_OUTPUTS, *ports.amaxes(O)))
    traits = (*Attention.traits, _BlockScales())
    is_fp8 = is_mx = True

    mma_core_mode: Literal["FP8_E4M3", "FP8_E5M2"] = attribute("FP8_E4M3, also for E5M2 data.", "FP8_E4M3")
    is_mxfp8: bool = attribute("Repeats what the tag says.", True)


class BackwardAttention(Attention):
    traits: ClassVar[Traits] = (Needs(ports.DSINK, ports.SINK), *Attention.traits)
    is_backward = True

    is_deterministic_algorithm: bool = attribute("Whether the order of the additions is fixed.", False)

    def check_ports(self, node: Node) -> Findings:
        yield from super().check_ports(node)
        if DBIAS in node and not node[DBIAS].dim:
            yield from require(node, [BIAS], "a dBias with no dim")


class SdpaBackward(BackwardAttention):
    """The gradients of SDPA, from its O and Stats."""

    tag = "SDPA_BWD"
    inputs = Ports(*typed(_WIDE_TYPES, Q, K, V, O, DO), STATS, optional=ports.BACKWARD_INPUTS)
    outputs = Ports(DQ, DK, DV, optional=(DBIAS, ports.RNG_DUMP, ports.DSINK))
    optional_keys = frozenset()

    alibi_mask: bool = attribute("Whether each head adds its ALiBi slope times the distance to the key.", False)


class Fp8BackwardAttention(BackwardAttention):
    is_fp8 = True
    optional_keys = _TOTALS | {"rescale_threshold"}
    omitted_when_unset = frozenset({"rescale_threshold"})

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)
    is_mxfp8: bool = attribute("Repeats what the tag says.", False)
    rescale_threshold: HexFloat | None = attribute("The writer's CUDNN_RESCALE_THRESHOLD.", None)


class SdpaFp8Backward(Fp8BackwardAttention):
    """The gradients of SDPA_FP8_FWD. Each Amax is taken before its Scale is applied."""

    tag = "SDPA_FP8_BWD"
    inputs = Ports(
        *typed(FP8, Q, K, V), O, *typed(FP8, DO), STATS,
        *ports.descales(Q, K, V, O, DO, "S", "dP"), *ports.scales("S", DQ, DK, DV, "dP"),
        optional=ports.BACKWARD_INPUTS,
    )  # fmt: skip
    outputs = Ports(DQ, DK, DV, optional=(*ports.amaxes(DQ, DK, DV, "dP"), ports.DSINK))


class SdpaMxfp8Backward(Fp8BackwardAttention):
    """The gradients of SDPA_MXFP8_FWD. The _T ports hold the same values, quantized along the tokens."""

    tag = "SDPA_MXFP8_BWD"
    inputs = Ports(
        *typed(FP8, Q, K, V), O, *typed(FP8, DO), STATS, *typed(FP8, ports.Q_T, ports.K_T, ports.DO_T), ports.DO_F16,
        *ports.block_scales(Q, K, V, ports.Q_T, ports.K_T, DO, ports.DO_T),
        optional=ports.BACKWARD_INPUTS,
    )  # fmt: skip
    outputs = Ports(DQ, DK, DV, optional=(*ports.amaxes(DQ, DK, DV), ports.DSINK))
    traits = (*BackwardAttention.traits, _BlockScales())
    is_mx = True

    is_mxfp8: bool = attribute("Repeats what the tag says.", True)
