"""Describes tensors and nodes in the words that a listing and a picture share."""

from math import prod

from graphjson._analysis import meaning
from graphjson._ir import Graph, Node, Role, Tensor, connected
from graphjson._ir.dtypes import byte_size
from graphjson._ir.op import defaults_of
from graphjson._ir.strides import MAX_RANK, span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import Attention, token_axis

#: The letters of a tensor's axes in logical order, and its other usual order.
_ATTENTION_LAYOUTS = ("BHSD", "BSHD")
_IMAGE_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


class TensorRoles:
    """Names the roles and layouts of a graph's tensors, which depend on the nodes around them."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = set(graph.outputs)
        self._usual: dict[Tensor, tuple[str, str] | None] = {}
        for node in graph.nodes:
            for port, tensor in (node.inputs | node.outputs).items():
                self._usual[tensor] = self._usual.get(tensor) or self._usual_layouts(node, port)

    def _usual_layouts(self, node: Node, port: str) -> tuple[str, str] | None:
        rank = len(node[port].dim)
        if node.op.data_axes == "heads":
            is_heads = (declared := node.op.port(port)) and (declared.role is Role.DATA or token_axis(declared))
            return _ATTENTION_LAYOUTS if is_heads and rank == 4 else None
        if node.op.data_axes == "channels":
            return _IMAGE_LAYOUTS.get(rank)
        if node.op.is_elementwise:
            known = (self._usual.get(tensor) for tensor in node.inputs.values() if len(tensor.dim) == rank)
            return next(filter(None, known), None)
        return None

    def role(self, tensor: Tensor) -> str:
        if tensor.is_virtual:
            return "virtual"
        return "output" if tensor in self._outputs else "scalar" if tensor.is_pass_by_value else "input"

    def layout(self, tensor: Tensor) -> str:
        """Names the layout, as in `BSHD` or `row-major, gaps`. A plain vector gets no name."""
        if not is_laid_out(tensor):
            return ""
        dim, stride = tensor.dim, tensor.stride
        if tensor.reordering_type != "NONE":
            return tensor.reordering_type
        if tensor.ragged_offset is not None:
            return "ragged THD" if len(dim) == 4 and dim[2] > 1 and (dim[1] == 1 or stride[2] > stride[1]) else "ragged"
        stepped = [axis for axis, extent in enumerate(dim) if extent > 1 and stride[axis]]
        order = sorted(stepped, key=lambda axis: -stride[axis])
        name = _order_name(order, len(dim), self._usual.get(tensor)) if len(order) > 1 else ""
        stored = prod(dim[axis] for axis in stepped)
        marks = name, "broadcast" * (stored < prod(dim)), "gaps" * (span(dim, stride) > stored)
        return ", ".join(filter(None, marks))


def _order_name(order: list[int], rank: int, usual: tuple[str, str] | None) -> str:
    """Names an order of axes. It lists those that matter, outermost first; the others fit anywhere."""
    if order == sorted(order):
        return usual[0] if usual else "row-major"
    for letters, other in [usual] if usual else (_IMAGE_LAYOUTS[4], _IMAGE_LAYOUTS[5], _ATTENTION_LAYOUTS):
        if len(letters) == rank and order == sorted(order, key=lambda axis: other.index(letters[axis])):
            return other
    if usual and len(order) == rank:
        return "".join(usual[0][axis] for axis in order)
    is_transposed = [*order[:-2], *order[:-3:-1]] == sorted(order) and order[-1] == rank - 2
    return "column-major" if is_transposed else f"axes {' '.join(map(str, order))}"


def is_laid_out(tensor: Tensor) -> bool:
    dim, stride = tensor.dim, tensor.stride
    return 0 < len(dim) == len(stride) <= MAX_RANK and min(dim) > 0 and min(stride) >= 0


def size_in_bytes(tensor: Tensor) -> int | None:
    """Returns the size with its gaps, and for a ragged tensor with every sequence at its longest."""
    if tensor.data_type is None or not is_laid_out(tensor):
        return None
    dim, stride = tensor.dim, tensor.stride
    elements = dim[0] * span(dim[1:], stride[1:]) if tensor.ragged_offset else span(dim, stride)
    return byte_size(tensor.data_type, elements)


def extras(tensor: Tensor) -> list[str]:
    """Lists the tensor's unusual properties, apart from its offsets."""
    found = {
        f"= {tensor.scalar and meaning.scalar_text(tensor.scalar)}": tensor.scalar is not None,
        f"multiplier {tensor.ragged_offset_multiplier}": tensor.ragged_offset_multiplier != 1,
        f"alignment {tensor.alignment}": tensor.alignment != DEFAULT_ALIGNMENT,
    }
    unknown = [f"{key} {value}" for key, value in meaning.unknown(tensor._extra).items()]
    return [text for text, applies in found.items() if applies] + unknown


def attributes(node: Node, graph: Graph) -> list[str]:
    """Lists the attributes that are not at their defaults, except the mode, which is shown with the tag."""
    defaults = {name: meaning.text(default) for name, default in defaults_of(type(node.op)).items()}
    defaults |= {"tag": node.tag, "mode": node.op.mode_name()}
    defaults |= {key: getattr(graph.context, key) for key in ("compute_data_type", "intermediate_data_type")}
    properties = meaning.of_node(node, graph.context)
    return [f"{name} {value}" for name, value in properties.items() if value not in (None, defaults.get(name))]


def band_mask(op: Attention, node: Node) -> str | None:
    """Spells out the keys that an attention node's bounds let a query see, if it has bounds."""
    left, right = op.left_bound, op.right_bound
    if left is None and right is None:
        return None
    sizes, is_top_left = op.sizes(node), op.diagonal_alignment == "TOP_LEFT"
    varies = bool(connected(node, Role.LENGTHS)) and not is_top_left
    shift = 0 if is_top_left or varies else sizes.key_length - sizes.query_length

    def key(offset: int) -> str:
        distance = f"{shift + offset:+}".replace("-", "\N{MINUS SIGN}") if shift + offset else ""
        return ("i+d" if varies else "i") + distance

    text = f"query i sees keys {0 if left is None else key(1 - left)} to {'the last' if right is None else key(right)}"
    text += ", where d is the sequence's keys less its queries" * varies
    # FlashAttention aligns its diagonal to the bottom right, and does not count it.
    if left is not None and left > 0 and (not is_top_left or sizes.key_length == sizes.query_length):
        after = -1 if right is None else right
        text += f"; that is FlashAttention's window ({left - 1}, {after})"
        text += f", and its ({left}, {after}) is left_bound {left + 1}"
    return text
