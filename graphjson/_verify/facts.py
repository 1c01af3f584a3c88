"""Describes a verified node in the terms that the attention rules and the table of known bugs use."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from graphjson._ir import DataType, Node, Port, Role, Tensor, Uses, connected, has, present
from graphjson._ir.dtypes import FP8
from graphjson._ir.strides import row_major, same_layout
from graphjson._ops.attention import Attention, ports
from graphjson._ops.attention.ports import DROPOUT_MASK, K, O, Q, V


class GraphFacts:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        #: A fused node goes to other engines, which have numbers of their own.
        self.is_one_node = len(nodes) == 1

    @cached_property
    def uses(self) -> Uses:
        return Uses(self._nodes)

    @cached_property
    def is_unfused(self) -> bool:
        """Whether the graph goes to cuDNN's engine for pointwise nodes and reductions alone."""
        return all(node.op.converts_operands for node in self._nodes)


class Facts:
    def __init__(self, node: Node, graph: GraphFacts | None = None) -> None:
        self.node, self.graph = node, graph or GraphFacts([node])
        self.op: Any = node.op


class AttentionFacts(Facts):
    """Attributes that the node's kind lacks read as None through `attribute`."""

    op: Attention

    def __init__(self, node: Node, graph: GraphFacts | None = None) -> None:
        super().__init__(node, graph)
        op = self.op
        self.sizes = sizes = op.sizes(node)
        self.queries, self.keys = sizes.query_length, sizes.key_length
        self.widths = sizes.key_width, sizes.value_width
        self.attribute: Any = vars(op).get
        self.ports = dict(connected(node))
        self.ragged: dict[Port, Tensor] = {}
        self.is_ragged = self.has_multiplier = False
        for port, tensor in self.ports.items():
            if tensor.ragged_offset is not None:
                self.ragged[port] = tensor
                self.is_ragged |= port.role is Role.DATA if op.is_fp8 else port in (Q, K, V, O)
                self.has_multiplier |= tensor.ragged_offset_multiplier != 1
        self.is_backward, self.is_fp8, self.is_mx = op.is_backward, op.is_fp8, op.is_mx
        self.is_wide_forward = not (op.is_fp8 or op.is_backward)
        self.is_wide_backward = op.is_backward and not op.is_fp8
        self.is_16_bit = self.ports[Q].data_type in ("HALF", "BFLOAT16")
        self.is_paged = has(node, *ports.PAGE_TABLES)
        self.is_grouped = self.ports[K].dim[1] != sizes.heads or self.ports[V].dim[1] != sizes.heads
        self.is_unified = self.attribute("implementation") == "UNIFIED"
        self.has_lengths = has(node, ports.SEQ_LEN_Q, ports.SEQ_LEN_KV)
        self.has_totals = has(node, *ports.CUMULATIVE_LENGTHS)
        #: Beside a callback, which excludes padding_mask, the lengths alone say so.
        self.is_padded = op.padding_mask or (op.has_score_mod and (self.has_lengths or self.has_totals))
        self.has_dropout = op.dropout_probability is not None or DROPOUT_MASK in node
        self.has_window = op.left_bound is not None
        self.has_bounds = self.has_window or op.right_bound is not None
        self.is_bottom_right = op.diagonal_alignment == "BOTTOM_RIGHT" and op.right_bound is not None

    def type_of(self, port: Port) -> DataType | None:
        return self.ports[port].data_type if port in self.ports else None

    @property
    def captures(self) -> dict[Port, Tensor]:
        return dict(present(self.node, *ports.CAPTURES)) if self.op.has_score_mod else {}

    @property
    def bias_types(self) -> set[DataType | None]:
        """The types of Bias and of the captures that cuDNN loads as it loads a Bias."""
        planes = (tensor for tensor in self.captures.values() if min(tensor.dim[-2:]) > 1)
        return {self.type_of(ports.BIAS), *(tensor.data_type for tensor in planes)}

    @property
    def has_wide_results(self) -> bool:
        return self.type_of(ports.DQ if self.is_backward else O) not in FP8

    @property
    def odd_head(self) -> Port | None:
        """Q or V, if its head size is no multiple of what cuDNN's kernels read at once."""
        multiple = 16 if self.is_fp8 else 8
        return Q if self.sizes.key_width % multiple else V if self.sizes.value_width % multiple else None

    @property
    def has_permuted_stats(self) -> bool:
        stats = self.ports.get(ports.STATS)
        if stats is None or stats.ragged_offset or stats.is_virtual:
            return False
        return not same_layout(stats.dim, stats.stride, row_major(stats.dim))

    @property
    def modifies_scores(self) -> bool:
        is_aligned = self.op.diagonal_alignment == "BOTTOM_RIGHT"
        is_masked = is_aligned or self.has_bounds or self.attribute("alibi_mask") or self.attribute("unfuse_fma")
        return is_masked or self.op.has_score_mod or has(self.node, ports.BIAS, ports.SINK, ports.MAX, ports.SUM_EXP)
