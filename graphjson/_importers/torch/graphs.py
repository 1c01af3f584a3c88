"""The graphs that PyTorch hands to cuDNN, made from the shapes of a call. This needs no PyTorch.

The rules are those of PyTorch's C++, and `tests/capture/test_against_pytorch.py` holds them to its own logs.
"""

from math import prod
from typing import Any, Literal, NamedTuple

from graphjson._builder.graph import Graph
from graphjson._ir import Dims, Tensor
from graphjson._ir.strides import channels_last, nested_span, packed, row_major, same_layout
from graphjson._ops.traits import per_channel

Direction = Literal["fprop", "dgrad", "wgrad"]
Release = tuple[int, int]

#: PyTorch states how far each tensor of a convolution is aligned, up to this many bytes.
MOST_ALIGNMENT = 32
_SCALAR = (1, 1, 1, 1)
#: PyTorch gives a ragged tensor this stride between sequences.
_INT_MAX = 2**31 - 1
_HALVES = ("HALF", "BFLOAT16")


class Operand(NamedTuple):
    data_type: Any
    dim: Dims
    stride: Dims
    alignment: int = 16

    def add_to(self, graph: Graph, name: str, **more: Any) -> Tensor:
        options = {"data_type": self.data_type, "stride": self.stride, "alignment": self.alignment}
        return graph.tensor(self.dim, name, **options, **more)

    def like(self, dim: Dims | None = None) -> "Operand":
        """Returns a new tensor with its axes in the same order, as `torch.empty_like` does."""
        if dim in (None, self.dim) and nested_span(self.dim, self.stride) == prod(self.dim):
            return self
        # An axis of stride 0 keeps its place.
        moving = [axis for axis, step in enumerate(self.stride) if step]
        ordered = iter(sorted(moving, key=lambda axis: (-self.stride[axis], -self.dim[axis])))
        order = [next(ordered) if step else axis for axis, step in enumerate(self.stride)]
        return Operand(self.data_type, dim or self.dim, packed(dim or self.dim, order))


class PackedBatch(NamedTuple):
    """The sequences of variable-length attention, whose operands are [tokens, heads, width]."""

    sequences: int
    max_q: int
    max_k: int


class AttentionForm(NamedTuple):
    """A call of attention, which is the backward one if it has `do`."""

    release: Release
    q: Operand
    k: Operand
    v: Operand
    bias: Operand | None = None
    do: Operand | None = None
    dropout: float = 0.0
    #: How many keys before and after the diagonal a query sees. None is all of them.
    window: tuple[int | None, int | None] = (None, None)
    is_bottom_right: bool = False
    has_stats: bool = True
    packing: PackedBatch | None = None

    def operands(self) -> tuple[dict[str, Operand], dict[str, Operand]]:
        """Returns the inputs and the outputs that have tokens, by their names."""
        inputs, rows = {"Q": self.q, "K": self.k, "V": self.v}, (*self.q.dim[:-1], 1)
        o = self.q.like((*self.q.dim[:-1], self.v.dim[-1]))
        stats = Operand("FLOAT", rows, (1, rows[0], 1) if self.packing else row_major(rows))
        if self.do is None:
            return inputs, {"O": o} | ({"Stats": stats} if self.has_stats else {})
        gradients = {f"d{name}": operand.like() for name, operand in inputs.items()}
        return inputs | {"O": o, "DO": self.do if self.do.stride[-1] == 1 else o, "Stats": stats}, gradients

    def offsets(self) -> dict[str, str]:
        """Maps each packed operand to its offsets. A gradient shares those of its tensor if their tokens lie alike."""
        inputs, outputs = self.operands()
        shared = {
            n: n[1:] for n, each in outputs.items() if n[1:] in inputs and each.stride[0] == inputs[n[1:]].stride[0]
        }
        return {name: f"cum_seq_{shared.get(name, name).lower()}" for name in inputs | outputs}

    def has_seed(self) -> bool:
        return bool(self.dropout) or (self.release < (2, 9) and self.do is None)

    def graph(self) -> Graph:
        g, (inputs, outputs) = Graph(io_data_type=self.q.data_type), self.operands()
        offsets: dict[str, Tensor] = {}
        if self.packing:
            column = (self.packing.sequences + 1, 1, 1, 1)
            made = {key: g.tensor(column, key, data_type="INT32") for key in dict.fromkeys(self.offsets().values())}
            offsets = {name: made[key] for name, key in self.offsets().items()}
        operands = [self._batched(n, each).add_to(g, n, ragged_offset=offsets.get(n)) for n, each in inputs.items()]
        results: Any
        if self.do is None:
            results = g.sdpa(*operands, **self._options(g), generate_stats=self.has_stats, name="CUDNN_SDPA")
        else:
            results = g.sdpa_backward(*operands, **self._options(g), name="CUDNN_SDPA_BACKWARD")
        for result, (name, each) in zip(results, outputs.items(), strict=False):
            stride = self._batched(name, each).stride
            g.output(result, name, data_type=each.data_type, stride=stride, ragged_offset=offsets.get(name))
        return g

    def _batched(self, name: str, operand: Operand) -> Operand:
        if not self.packing:
            return operand
        (_, heads, width), (token, head, column) = operand.dim, operand.stride
        longest = self.packing.max_k if is_keyed(name) else self.packing.max_q
        dim = (self.packing.sequences, heads, longest, width)
        return Operand(operand.data_type, dim, (_INT_MAX, head, token, column))

    def _options(self, g: Graph) -> dict[str, Any]:
        before, after = self.window
        options: dict[str, Any] = {
            "attn_scale": g.tensor(_SCALAR, "Attn_scale", data_type="FLOAT", is_pass_by_value=True),
            "left_bound": None if before is None else before + 1,  # cuDNN counts the diagonal too
            "right_bound": after,
            "diagonal_alignment": "BOTTOM_RIGHT" if self.is_bottom_right else "TOP_LEFT",
        }
        if self.bias:
            options["bias"] = self.bias.add_to(g, "bias")
        if self.has_seed():
            options |= {name.lower(): g.tensor(_SCALAR, name, data_type="INT64") for name in ("Seed", "Offset")}
            options["dropout_probability"] = self.dropout
        if self.packing:
            column = (self.packing.sequences, 1, 1, 1)
            options |= {f"seq_len_{side}": g.tensor(column, f"Seq_{side}", data_type="INT32") for side in ("q", "kv")}
        return options

    def obstacle(self) -> str | None:
        """Says why PyTorch would give the call to cuDNN on no GPU, if one of its usual rules forbids that."""
        operands, is_old = (self.q, self.k, self.v), self.release < (2, 9)
        queries, keys = (self.packing.max_q, self.packing.max_k) if self.packing else (self.q.dim[2], self.k.dim[2])
        rules = {
            f"it is {self.q.data_type}, and only 16-bit attention goes there": self.q.data_type not in _HALVES,
            "a head size is not a multiple of 8": any(each.dim[-1] % 8 for each in operands),
            "a head size is above 256": any(each.dim[-1] > 256 for each in operands),
            "the last axis of Q, K or V has a stride other than 1": any(each.stride[-1] != 1 for each in operands),
            "it has only one key": keys == 1,
            "it has only one query": queries == 1 and (is_old or bool(self.dropout)),
            "its dropout is not a multiple of 1/16": self.release >= (2, 14) and bool(self.dropout * 16 % 1),
            "it has a window or a bottom-right diagonal": self.is_bottom_right or self.window[0] is not None,
            "no packed sequence may have over 128 queries": bool(self.packing) and queries <= 128,
        }
        return next((reason for reason, applies in rules.items() if applies), None)


def is_keyed(name: str) -> bool:
    """Returns whether the tokens of attention's operand are keys, and not queries."""
    return name in ("K", "V", "dK", "dV")


class ConvolutionForm(NamedTuple):
    """One pass of a convolution from `x` to `y`. The forward pass of a transposed one is a "dgrad"."""

    direction: Direction
    x: Operand
    w: Operand
    y: Operand
    padding: Dims
    stride: Dims
    dilation: Dims
    #: PyTorch adds a bias in a step of its own, so this is never part of cuDNN's graph.
    has_bias: bool = False

    def names(self) -> tuple[str, str, str]:
        """Returns the names of the two inputs and the output."""
        return {"fprop": ("X", "W", "Y"), "dgrad": ("DY", "W", "DX"), "wgrad": ("X", "DY", "DW")}[self.direction]

    def graph(self) -> Graph:
        data_type, names = self.w.data_type, self.names()
        wide: Any = "DOUBLE" if data_type == "DOUBLE" else "FLOAT"
        g = Graph(io_data_type=data_type, intermediate_data_type=wide, compute_data_type=wide)
        *inputs, output = ({"X": self.x, "W": self.w, "Y": self.y}[name[-1]] for name in names)
        operands = [each.add_to(g, name) for each, name in zip(inputs, names, strict=False)]
        result = getattr(g, f"conv_{self.direction}")(
            *operands,
            *[output.dim] * (self.direction != "fprop"),
            padding=self.padding,
            stride=self.stride,
            dilation=self.dilation,
            data_type=output.data_type,
        )
        if result.dim != output.dim:
            raise ValueError(f"its result has dim {list(output.dim)}, but its operands give {list(result.dim)}")
        if self.has_bias:
            result = g.add(result, g.tensor(per_channel(output.dim), "bias"), data_type=output.data_type)
        g.output(result, names[2], stride=output.stride).alignment = output.alignment
        return g

    def for_cudnn(self) -> "ConvolutionForm":
        """Lays the tensors out as PyTorch does before it calls cuDNN. A 1-D convolution gets a height of 1."""
        x, w, y, geometry = self.x, self.w, self.y, (self.padding, self.stride, self.dilation)
        if len(w.dim) == 3:
            x, w, y = (_with_height(each) for each in (x, w, y))
            geometry = (0, *self.padding), (1, *self.stride), (1, *self.dilation)
        is_last = len(self.w.dim) > 3 and w.data_type != "DOUBLE" and any(map(_is_channels_last, (x, w, y)))
        laid_out = []
        for each in (x, w, y):
            stride = (channels_last if is_last else row_major)(each.dim)
            is_kept = same_layout(each.dim, stride, each.stride or stride)
            laid_out.append(Operand(each.data_type, each.dim, stride, each.alignment if is_kept else MOST_ALIGNMENT))
        x, w, y = laid_out
        return ConvolutionForm(self.direction, x, w, y, *geometry, self.has_bias)

    def obstacle(self) -> str | None:
        """Says why PyTorch would give the convolution to cuDNN on no GPU, if its usual rule forbids that."""
        is_depthwise = self.w.dim[1] == 1 < self.x.dim[1]
        if is_depthwise and self.w.data_type != "HALF" and self.x.stride[1] != 1:
            return "it has a kernel of its own for a depthwise convolution that is not HALF or channels-last"
        return None


def _with_height(operand: Operand) -> Operand:
    dim, stride = operand.dim, operand.stride
    return operand._replace(dim=(*dim[:2], 1, dim[2]), stride=stride and (*stride[:2], 1, stride[2]))


def _is_channels_last(operand: Operand) -> bool:
    """PyTorch's guess, for which strides that fit both layouts are row-major. A new tensor has no strides yet."""
    dim, stride = operand.dim, operand.stride
    if not stride or not (least := stride[1]):
        return False
    for axis in (1, *range(len(dim) - 1, 1, -1), 0):
        if stride[axis] < least or (axis == 0 and least == stride[1]):
            return False
        least = stride[axis] * dim[axis]
    return True
