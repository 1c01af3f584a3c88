"""Other forms of an anchor, for when cuDNN does not take it as it is: generated kernels convert its operands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod

from graphjson._backends.cudnn.codegen import View, refusal
from graphjson._backends.cudnn.codegen.views import copying
from graphjson._backends.cudnn.compiler.allowlist import is_factor, is_packed, is_plain_matrix, suits_attention
from graphjson._backends.cudnn.compiler.fold_batches import is_foldable
from graphjson._ir import DataType, Dims, Node, Op, Tensor, element_count, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.scalars import Embedded
from graphjson._ir.strides import channels_last, packed, row_major, same_layout
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import Attention
from graphjson._ops.batchnorm import BatchNorm, BatchNormBackward
from graphjson._ops.norm import Normalization
from graphjson._ops.pointwise import Pointwise, PointwiseMode

#: The ports that cuDNN wants of one type: the operands of products, and their gradients.
_DATA_PORTS = frozenset({
    "A", "B", "X", "W", "Y", "DX", "DW", "DY", "Q", "K", "V", "O", "dO", "dQ", "dK", "dV", "Token", "Weight", "DOutput",
})  # fmt: skip
#: The types whose every value FLOAT holds.
_WITHIN_FLOAT = frozenset({"FLOAT", "HALF", "BFLOAT16", "FP8_E4M3", "FP8_E5M2", "INT8", "UINT8"})


@dataclass
class Restaged:
    """`before`, `node` and `after` in turn do what the anchor does."""

    node: Node
    #: Gains the tensors that lie in another's memory.
    views: dict[Tensor, View]
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)

    def alias(self, tensor: Tensor, start: int = 0, **changes: object) -> Tensor:
        """Another description of the tensor's memory."""
        alias = replace(tensor, uid=None, is_virtual=True, **changes)  # type: ignore[arg-type]
        view = self.views.get(tensor, View(tensor, 0))
        self.views[alias] = View(view.base, view.offset + start)
        return alias

    def compute(self, op: Op, data_type: DataType, *operands: Tensor) -> Tensor:
        dim = operands[0].dim
        result = Tensor(dim, row_major(dim), data_type, is_virtual=True)
        self.before.append(Node(op, dict(zip(op.inputs.names, operands, strict=False)), {"OUT_0": result}))
        return result

    def readdress(self, port: str, offsets: Tensor, multiplier: int) -> None:
        """Puts an alias of a ragged tensor on its port, over other offsets that lead to the same elements."""
        ports = self.node.inputs if port in self.node.inputs else self.node.outputs
        ports[port] = self.alias(ports[port], ragged_offset=offsets, ragged_offset_multiplier=multiplier)

    def convert(self, port: str, data_type: DataType | None = None, stride: Dims = ()) -> None:
        """Puts a copy on the port, unless its tensor is aligned, and of this type and layout, already."""
        tensor = self.node[port]
        data_type, stride = data_type or type_of(tensor), stride or tensor.stride
        is_alike = data_type == tensor.data_type and same_layout(tensor.dim, stride, tensor.stride)
        if tensor.is_pass_by_value or (is_alike and tensor.alignment >= DEFAULT_ALIGNMENT):
            return
        copy = replace(
            tensor, uid=None, is_virtual=True, data_type=data_type, stride=stride, alignment=DEFAULT_ALIGNMENT
        )
        self.substitute(port, copy, copy)

    def substitute(self, port: str, operand: Tensor, copy: Tensor) -> None:
        """Puts `operand` on the port. The values pass through `copy`, which is the operand or a view of it."""
        tensor = self.node[port]
        if port in self.node.inputs:
            self.node.inputs[port] = operand
            self.before.append(Node(copying(type_of(tensor)), {"IN_0": tensor}, {"OUT_0": copy}))
        else:
            self.node.outputs[port] = operand
            self.after.insert(0, Node(copying(type_of(copy)), {"IN_0": copy}, {"OUT_0": tensor}))


def restagings(anchor: Node, views: dict[Tensor, View]) -> Iterator[Restaged]:
    """The forms to offer cuDNN, those with fewer copies first."""
    attempts: list[tuple[Callable[[Restaged], None], ...]] = [(), (_widen,), (_repack,), (_widen, _repack)]
    if isinstance(anchor.op, Attention):
        # Ragged and paged attention has been checked only on 16-bit data, and widening would copy whole pools.
        is_dense = not any(t.ragged_offset or port.startswith("Page_table") for port, t in _ports(anchor).items())
        narrow_at = len(attempts) if is_dense else 1
        attempts[narrow_at:narrow_at] = [(_narrow,), (_narrow, _repack)]
        attempts[1:1] = [(_usual_types,), (_usual_types, _repack)]
        attempts = [
            edits + offsets for edits in attempts for offsets in ((_gather_offsets,), (_gather_offsets, _plain_offsets))
        ]
    elif isinstance(anchor.op, BatchNorm | BatchNormBackward):
        attempts.append((_as_padded_images,))
    elif anchor.tag.startswith(("LAYER_NORM", "RMS_NORM")):
        attempts.append((_as_rows,))
    for edits in attempts:
        restaged = Restaged(replace(anchor, inputs=dict(anchor.inputs), outputs=dict(anchor.outputs)), views)
        for edit in (_simplify, *edits):
            edit(restaged)
        copies = restaged.before + restaged.after
        if (restaged.node.op, _ports(restaged.node)) != (anchor.op, _ports(anchor)) and not any(map(refusal, copies)):
            yield restaged


def _ports(node: Node) -> dict[str, Tensor]:
    return node.inputs | node.outputs


def _simplify(restaged: Restaged) -> None:
    """What needs no copy: computing in FLOAT, and leaving out what has no effect."""
    node = restaged.node
    if "EPSILON" in node and "INV_VARIANCE" in node.inputs:
        del node.inputs["EPSILON"]
    if dict(node.op).get("dropout_probability") == 0 and "Seed" not in node:
        node.op = node.op.with_attributes(dropout_probability=None)
    if dict(node.op).get("compute_data_type") in ("HALF", "BFLOAT16"):
        node.op = node.op.with_attributes(compute_data_type="FLOAT")


def _widen(restaged: Restaged) -> None:
    """Everything in FLOAT, which changes no value. An integer product is instead cast after it is complete."""
    node = restaged.node
    if dict(node.op).get("compute_data_type") == "INT32":
        for port in list(node.outputs):
            restaged.convert(port, "INT32")
        return
    is_norm = "EPSILON" in node or "SCALE" in node
    ports = {port: tensor for port, tensor in _ports(node).items() if is_norm or port in _DATA_PORTS}
    if "Descale_Q" not in node and all(
        tensor.data_type in _WITHIN_FLOAT or tensor.is_pass_by_value for tensor in ports.values()
    ):
        for port in ports:
            restaged.convert(port, "FLOAT")


def _usual_types(restaged: Restaged) -> None:
    """Attention's results in the type of its 16-bit operands, to which it rounds its probabilities anyway, and its
    scale factors in FLOAT.
    """
    node = restaged.node
    for port, tensor in _ports(node).items():
        if is_factor(port, tensor):
            restaged.convert(port, "FLOAT")
    if BITS[data_type := type_of(node["Q"])] == 16:
        for port in sorted(_DATA_PORTS & node.outputs.keys()):
            restaged.convert(port, data_type)


def _narrow(restaged: Restaged) -> None:
    """All of attention's data in the 16-bit type that some of it has."""
    data = {port: type_of(tensor) for port, tensor in _ports(restaged.node).items() if port in _DATA_PORTS}
    narrow = set(data.values()) - {"FLOAT"}
    if narrow in ({"HALF"}, {"BFLOAT16"}):
        for port in data:
            restaged.convert(port, min(narrow))


def _repack(restaged: Restaged) -> None:
    node = restaged.node
    for port, tensor in _ports(node).items():
        if tensor.reordering_type != "NONE" or element_count(tensor) == 1:
            continue
        if node.tag == "MATMUL":
            tensor = _with_whole_batch(restaged, port)
            # Only 8-bit operands need one particular axis innermost.
            suits = BITS[type_of(tensor)] > 8 and is_foldable(tensor) and is_plain_matrix(tensor)
        else:
            suits = node.op.is_attention and suits_attention(node, port, tensor)
        restaged.convert(port, stride=tensor.stride if suits or tensor.ragged_offset else _usual_stride(node, port))


def _with_whole_batch(restaged: Restaged, port: str) -> Tensor:
    """cuDNN has one batch axis, so an operand that is broadcast along only some of several must be repeated."""
    node = restaged.node
    tensor, batch = node[port], node["C"].dim[:-2]
    if tensor.dim[:-2] != batch and max(tensor.dim[:-2]) > 1:
        stride = tuple(step if extent > 1 else 0 for extent, step in zip(tensor.dim[:-2], tensor.stride, strict=False))
        node.inputs[port] = restaged.alias(tensor, dim=batch + tensor.dim[-2:], stride=stride + tensor.stride[-2:])
    return node[port]


def _usual_stride(node: Node, port: str) -> Dims:
    dim = node[port].dim
    axes = range(len(dim))
    if port == "Bias":
        return row_major((*dim[:3], -(-dim[3] // 8) * 8))
    if port in ("B", "Weight"):
        return packed(dim, (*axes[:-2], axes[-1], axes[-2]))
    if isinstance(node.op, Normalization) and "INSTANCE" not in node.tag:
        normalized = node.op.normalized_axes(node)
        return packed(dim, sorted(axes, key=normalized.__contains__))
    return channels_last(dim) if "X" in node or "W" in node else row_major(dim)


def _as_padded_images(restaged: Restaged) -> None:
    """Batch norm on a multiple of 8 channels. What the added ones hold reaches no other."""

    def padded(dim: Dims) -> tuple[Dims, Dims]:
        batch, channels = dim[0], -(-dim[1] // 8) * 8
        return (batch, channels, prod(dim[2:]), 1), channels_last((batch, channels, *dim[2:]))

    _at_rank_4(restaged, padded)


def _as_rows(restaged: Restaged) -> None:
    """A layer or RMS norm of the rows of a matrix, wherever its axes lie."""
    assert isinstance(restaged.node.op, Normalization)
    normalized = restaged.node.op.normalized_axes(restaged.node)

    def rows(dim: Dims) -> tuple[Dims, Dims]:
        columns = prod(dim[axis] for axis in normalized)
        return (prod(dim) // columns, columns, 1, 1), packed(dim, sorted(range(len(dim)), key=normalized.__contains__))

    _at_rank_4(restaged, rows)


def _at_rank_4(restaged: Restaged, form: Callable[[Dims], tuple[Dims, Dims]]) -> None:
    """A norm on channels-last FLOAT copies. For an operand's dim, `form` gives the copy's, and its strides in that."""
    ports = _ports(restaged.node)
    if not all(tensor.data_type in _WITHIN_FLOAT or tensor.is_pass_by_value for tensor in ports.values()):
        return
    for port, tensor in ports.items():
        if port in ("EPSILON", "MOMENTUM"):
            restaged.node.inputs[port] = restaged.alias(tensor, dim=(1, 1, 1, 1), stride=(1, 1, 1, 1))
        else:
            dim, stride = form(tensor.dim)
            operand = Tensor(dim, channels_last(dim), "FLOAT", is_virtual=True)
            restaged.substitute(port, operand, restaged.alias(operand, dim=tensor.dim, stride=stride))


def _gather_offsets(restaged: Restaged) -> None:
    """Dense copies of offsets that are ragged themselves, since cuDNN never receives the offsets of offsets."""
    gathered: dict[Tensor, Tensor] = {}
    for port, tensor in _ports(restaged.node).items():
        if (offsets := tensor.ragged_offset) and offsets.ragged_offset:
            if offsets not in gathered:
                gathered[offsets] = restaged.compute(copying(type_of(offsets)), type_of(offsets), offsets)
            restaged.readdress(port, gathered[offsets], tensor.ragged_offset_multiplier)


def _plain_offsets(restaged: Restaged) -> None:
    """Offsets in elements and lengths one by one, as cuDNN needs before 9.24."""
    node = restaged.node
    for side in ("Q", "KV"):
        if (totals := node.inputs.get(f"CU_SEQ_LEN_{side}")) and totals.ragged_offset is None:
            dim = (totals.dim[0] - 1, *totals.dim[1:])
            ends, starts = restaged.alias(totals, totals.stride[0], dim=dim), restaged.alias(totals, dim=dim)
            node.inputs[f"SEQ_LEN_{side}"] = restaged.compute(_whole("SUB"), "INT32", ends, starts)
            del node.inputs[f"CU_SEQ_LEN_{side}"]
    ragged = {
        port: (t.ragged_offset, t.ragged_offset_multiplier) for port, t in _ports(node).items() if t.ragged_offset
    }
    are_plain = all(multiplier == 1 and is_packed(offsets) for offsets, multiplier in ragged.values())
    if are_plain:
        return
    scaled = {}
    for offsets, multiplier in dict.fromkeys(ragged.values()):
        ones = (1,) * len(offsets.dim)
        factor = Tensor(ones, ones, "INT64", is_pass_by_value=True, scalar=Embedded("INT64", multiplier))
        scaled[offsets, multiplier] = restaged.compute(_whole("MUL"), "INT64", offsets, factor)
    for port, key in ragged.items():
        restaged.readdress(port, scaled[key], 1)


def _whole(mode: PointwiseMode) -> Pointwise:
    return Pointwise(mode=mode, compute_data_type="INT64")
