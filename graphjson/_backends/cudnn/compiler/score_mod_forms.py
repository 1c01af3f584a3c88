"""Rewrites a `score_mod` callback into one that cuDNN takes."""

import math

from graphjson._backends.cudnn.compiler.emitter import real_scalar
from graphjson._backends.cudnn.compiler.form import Form
from graphjson._ir import DataType, Node, Tensor, Uses, present, type_of
from graphjson._ir.dtypes import BOOLEANS, INTEGERS
from graphjson._ir.node import set_attributes
from graphjson._ir.scalars import Embedded
from graphjson._ops.attention.ports import CAPTURES, CUMULATIVE_LENGTHS, SEQ_LEN_KV, SEQ_LEN_Q
from graphjson._ops.attention.score_mod import inline, score_mod_of, with_callbacks
from graphjson._ops.attention.steps import Ends, NotSteps, as_node
from graphjson._ops.pointwise import IN_0, OUT_0, Pointwise, PointwiseMode

_HEADS, _ROWS, _COLUMNS = 1, 2, 3
_NO_MASKS = {"left_bound": None, "right_bound": None, "diagonal_alignment": "TOP_LEFT"}


def fold_into_score_mod(form: Form) -> None:
    """Moves ALiBi and the masks into the callback, since cuDNN takes none of them beside one. Raises NotSteps."""
    node = form.node
    for port, tensor in present(node, *CAPTURES):
        if tensor.data_type in BOOLEANS:
            form.convert(port, "HALF")
    callbacks = inline(node)
    ends = {key: Ends(callback.argument, callback.result) for key, callback in callbacks.items()}
    body = _Body(ends["score_mod"].argument)
    body.adopt([step for callback in callbacks.values() for step in callback.nodes])
    ends["score_mod"] = Ends(body.scores, _masked(body, node, _with_alibi(body, node, ends["score_mod"].result)))
    folded = with_callbacks(node, ends, Uses(body.nodes).producer)
    node.op = folded.op.model_copy(update=_NO_MASKS | {"padding_mask": False, "alibi_mask": False})
    for port in (port for port in CAPTURES if port in folded or port in node):
        form.set_port(node, port, folded.inputs.get(port))


class _Body:
    """Collects the nodes of the callbacks."""

    def __init__(self, scores: Tensor) -> None:
        self.scores, self.nodes = scores, list[Node]()
        self._indices: dict[int, Tensor] = {}
        self._numbers: dict[str, Tensor] = {}
        self._zero: Tensor | None = None

    def adopt(self, nodes: list[Node]) -> None:
        """Adds the callbacks' own nodes in the forms that cuDNN has kernels for.

        It computes nothing in BOOLEAN, and wants the first operand of every operation to have the scores' size.
        """
        shapes = {tensor: tensor.dim for node in nodes for tensor in node.inputs.values()}
        for node in nodes:
            if node.op.own_compute_type() in BOOLEANS:
                set_attributes(node, compute_data_type="FLOAT")
            first, axis = node[IN_0], vars(node.op)["axis"]
            if node.op.depends_on_position() and (1, 1, 1, *shapes[first])[axis - 4] != self.scores.dim[axis]:
                # The operand is broadcast along the axis, so every coordinate is 0.
                node.op, first = Pointwise(mode="IDENTITY", compute_data_type="FLOAT"), self._zeros()
            elif first.dim != self.scores.dim:
                first = self.scores if node.op.depends_on_position() else self.apply("ADD", self._zeros(), first)
            node.inputs[IN_0.name] = first
            node[OUT_0].dim = self.scores.dim
            self.nodes.append(node)

    def _zeros(self) -> Tensor:
        self._zero = self._zero or self.apply("MUL", self.index(_ROWS), 0)
        return self._zero

    def index(self, axis: int) -> Tensor:
        if axis not in self._indices:
            op = Pointwise(mode="GEN_INDEX", axis=axis, compute_data_type="INT32")
            self._indices[axis] = self._add(op, [self.scores], "INT32")
        return self._indices[axis]

    def apply(self, mode: PointwiseMode, *operands: Tensor | float) -> Tensor:
        tensors = [each if isinstance(each, Tensor) else self._number(each) for each in operands]
        if mode.startswith(("CMP_", "LOGICAL_")):
            return self._add(Pointwise(mode=mode, compute_data_type="FLOAT"), tensors, "BOOLEAN")
        types = set(map(type_of, tensors))
        data_type: DataType = "FLOAT" if types - INTEGERS else "INT64" if "INT64" in types else "INT32"
        return self._add(Pointwise(mode=mode, compute_data_type=data_type), tensors, data_type)

    def _add(self, op: Pointwise, operands: list[Tensor], data_type: DataType) -> Tensor:
        self.nodes.append(as_node(op, operands, data_type))
        return self.nodes[-1][OUT_0]

    def _number(self, value: float) -> Tensor:
        scalar = Embedded("INT32", value) if isinstance(value, int) else real_scalar(value, "FLOAT")
        tensor = Tensor((1, 1, 1, 1), (1, 1, 1, 1), scalar.data_type, is_pass_by_value=True, scalar=scalar)
        return self._numbers.setdefault(repr(value), tensor)


def _with_alibi(body: _Body, node: Node, scores: Tensor) -> Tensor:
    op, apply = score_mod_of(node), body.apply
    if not op.has_alibi():
        return scores
    heads, head = op.sizes(node).heads, body.index(_HEADS)
    whole = 1 << (heads.bit_length() - 1)
    place = apply("ADD", head, 1.0)
    if whole < heads:  # the heads past a power of two get the slopes between those of the others
        place = apply("BINARY_SELECT", place, apply("SUB", head, whole - 0.5), apply("CMP_LT", head, whole))
    slope = apply("EXP", apply("MUL", place, -8 * math.log(2) / whole))
    return apply("ADD", scores, apply("MUL", apply("SUB", body.index(_COLUMNS), body.index(_ROWS)), slope))


def _masked(body: _Body, node: Node, scores: Tensor) -> Tensor:
    op, apply = score_mod_of(node), body.apply
    sizes, row, column, kept = op.sizes(node), body.index(_ROWS), body.index(_COLUMNS), []
    diagonal, shift, far = row, 0, sizes.query_length + sizes.key_length
    if present(node, *CUMULATIVE_LENGTHS):
        raise NotSteps("its running totals are ragged, so the callback cannot read the lengths")
    if SEQ_LEN_Q in node:
        within = apply("CMP_LT", row, node[SEQ_LEN_Q]), apply("CMP_LT", column, node[SEQ_LEN_KV])
        kept.append(apply("LOGICAL_AND", *within))
    if op.diagonal_alignment == "BOTTOM_RIGHT" and SEQ_LEN_Q in node:
        diagonal = apply("SUB", apply("ADD", row, node[SEQ_LEN_KV]), node[SEQ_LEN_Q])
    elif op.diagonal_alignment == "BOTTOM_RIGHT":
        shift = sizes.key_length - sizes.query_length

    def moved(index: Tensor, by: int) -> Tensor:
        return apply("ADD", index, max(-2 * far, min(by, 2 * far))) if by else index

    if op.right_bound is not None:
        kept.append(apply("CMP_GE", moved(diagonal, shift + op.right_bound), column))
    if op.left_bound is not None:
        kept.append(apply("CMP_GT", moved(column, op.left_bound - shift), diagonal))
    for keep in kept:
        scores = apply("BINARY_SELECT", scores, -math.inf, keep)
    return scores
