"""Translates FlexAttention's `score_mod` and `mask_mod` into the builder's callbacks.

The functions are traced on single elements, with the gradient from autograd. What depends only on the indices, and has
no pointwise operation, is computed by PyTorch into a table that the callback captures.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from graphjson._builder.graph import Graph
from graphjson._ir import DataType, Tensor

Function = Callable[..., Any]
_Value = Tensor | float

#: The arguments of the traced function. The first four are the axes of the scores.
_QUERY, _KEY, _SCORE, _GRADIENT = 2, 3, 4, 5
_LARGEST_TABLE = 2**28

_SAME = "add sub mul div neg abs tanh sigmoid exp log sqrt rsqrt reciprocal floor ceil sin cos tan erf pow relu"
_METHODS = {name: name for name in _SAME.split()} | {"minimum": "min", "maximum": "max", "silu": "swish"}
_PREDICATES = {name: f"cmp_{name}" for name in ("eq", "gt", "ge", "lt", "le")} | {"ne": "cmp_neq"}
_LOGIC = {f"{kind}_{name}": f"logical_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")}
_LOGIC |= dict.fromkeys(("logical_xor", "bitwise_xor"), "cmp_neq")
_COPIES = ("detach", "alias", "clone", "lift_fresh_copy")
_FILLS = {"zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}


def _clamped(g: Graph, x: Tensor, least: _Value | None = None, most: _Value | None = None) -> Tensor:
    x = x if least is None else g.max(x, least)
    return x if most is None else g.min(x, most)


def _sign(g: Graph, x: Tensor) -> Tensor:
    return g.binary_select(1.0, g.binary_select(-1.0, 0.0, g.cmp_lt(x, 0)), g.cmp_gt(x, 0), data_type="FLOAT")


#: Operators on real numbers that take several steps. PyTorch's derivatives of tanh and sigmoid take their results,
#: and cuDNN takes no number as a first operand.
_FORMULAS: dict[str, Function] = {
    "tanh_backward": lambda _, gradient, y: gradient * (-(y * y) + 1.0),
    "sigmoid_backward": lambda _, gradient, y: gradient * y * (-y + 1.0),
    "silu_backward": lambda g, gradient, x: g.swish_backward(gradient, x),
    "threshold_backward": lambda g, gradient, x, limit: g.binary_select(gradient, 0.0, g.cmp_gt(x, limit)),
    "exp2": lambda g, x: g.exp(x * math.log(2)),
    "log2": lambda g, x: g.log(x) / math.log(2),
    "log1p": lambda g, x: g.log(x + 1.0),
    "clamp": _clamped,
    "clamp_min": _clamped,
    "clamp_max": lambda g, x, most: g.min(x, most),
    **dict.fromkeys(("sgn", "sign"), _sign),
}


class _IndexingByTensors(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Keeps `table[index]` an operation. Python would otherwise read the value of an index that has no axes."""

    def __torch_function__(self, function: Function, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            table, keys = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(torch.is_tensor, keys)) and all(torch.is_tensor(key) or type(key) is int for key in keys):
                indices = [key if torch.is_tensor(key) else torch.full((), key, device=table.device) for key in keys]
                return torch.ops.aten.index.Tensor(table, indices)
        return function(*args, **kwargs or {})


def _name(node: fx.Node) -> str:
    """Names the operator. On single elements, one that works in place gives what the other does."""
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", node.op)).removesuffix("_")


def _type_of(node: fx.Node) -> DataType:
    dtype = node.meta["val"].dtype
    return "BOOLEAN" if dtype is torch.bool else "FLOAT" if dtype.is_floating_point else "INT32"


def _constant(node: fx.Node) -> Any:
    """Returns the number that the node fills its result with, if it does that."""
    name = _name(node).removeprefix("new_").removesuffix("_like")
    return None if name not in _FILLS else node.args[-1] if _FILLS[name] is None else _FILLS[name]


class FlexCallbacks:
    """Its methods are the builder's callbacks. They raise ValueError for an operator that they cannot express.

    Args:
        device: The device of the tensors that the functions read.
        with_gradient: Whether `score_mod_bprop` will be used.
        may_tabulate: Whether a function of both the query and the key may be computed for every pair of them.
    """

    def __init__(
        self, score_mod: Function | None, mask_mod: Function | None, device: Any, *,
        with_gradient: bool, may_tabulate: bool = False,
    ) -> None:  # fmt: skip
        #: The values of the inputs that the callbacks have added to the graph, by name.
        self.tables: dict[str, torch.Tensor] = {}
        self._may_tabulate = may_tabulate
        self._tables: dict[fx.Node, Tensor] = {}

        def joint(*arguments: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            *indices, score, gradient = arguments
            with _IndexingByTensors():
                result = score_mod(score, *indices) if score_mod else score
                keep = mask_mod(*indices) if mask_mod else None
            result = result if getattr(result, "requires_grad", False) else result + score * 0
            # A masked score has no weight, so the mask needs no derivative.
            return result, keep, torch.autograd.grad(result, score, gradient)[0] if with_gradient else None

        with torch.inference_mode(False), torch.enable_grad():
            indices = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(4)]
            self._example = [
                *indices,
                torch.zeros((), device=device, requires_grad=True),
                torch.ones((), device=device),
            ]
            try:
                self._module = make_fx(joint)(*self._example)
            except RuntimeError as error:
                cause = "it reads the value of an index or a score, as `if` does" * ("local_scalar" in str(error))
                raise ValueError(f"score_mod or mask_mod cannot be traced: {cause or error}") from error
        #: For each node, the positions of the arguments that it depends on.
        self._reads: dict[fx.Node, set[int]] = {}
        for position, node in enumerate(self._module.graph.nodes):
            sources = node.all_input_nodes if _constant(node) is None else []
            reads = {each for source in sources for each in self._reads[source]}
            self._reads[node] = {position} if node.op == "placeholder" else reads
        self._result, self._keep, self._gradient = node.args[0]

    def score_mod(self, graph: Graph, scores: Tensor) -> Tensor:
        self._graph, self._scores = graph, scores
        self._values: dict[fx.Node, Any] = {list(self._reads)[_SCORE]: scores}
        result: Tensor = self._value(self._result)
        keep = True if self._keep is None else self._value(self._keep)
        return result if not isinstance(keep, Tensor) and keep else graph.binary_select(result, -math.inf, keep)

    def score_mod_bprop(self, graph: Graph, gradient: Tensor) -> Tensor:
        self._values[list(self._reads)[_GRADIENT]] = gradient
        result: Tensor = self._value(self._gradient)
        return result if _GRADIENT in self._reads[self._gradient] else gradient * 0.0

    def _value(self, node: Any) -> Any:
        """Returns the tensor of the graph, or the number, that an argument of an operator stands for."""
        if not isinstance(node, fx.Node):
            return int(node) if isinstance(node, bool) else node
        if node not in self._values:
            if (constant := _constant(node)) is not None:
                self._values[node] = float(constant) if _type_of(node) == "FLOAT" else int(constant)
            elif node.op == "placeholder":
                (axis,) = self._reads[node]
                self._values[node] = self._graph.gen_index(self._scores, axis, **_typed("INT32"))
            else:
                translate = self._translation(node) if self._reads[node] else None
                self._values[node] = translate(*map(self._value, node.args)) if translate else self._table(node)
        return self._values[node]

    def _translation(self, node: fx.Node) -> Function | None:
        """Returns the function that adds the node's steps, given its operands."""
        if any(each.meta["val"].dim() for each in (node, *node.all_input_nodes)):
            return None
        g, name, kind = self._graph, _name(node), _type_of(node)
        if name in _COPIES or (name == "_to_copy" and kind in ("FLOAT", _type_of(node.all_input_nodes[0]))):
            return lambda x: x if x.data_type == kind else g.identity(x, compute_data_type="FLOAT", data_type=kind)
        if name in ("floor_divide", "remainder") or node.kwargs == {"rounding_mode": "floor"}:
            # A table of one side is exact and small. The half keeps a GPU's inexact division above a whole quotient.
            if kind != "INT32" or type(node.args[1]) is not int or node.args[1] < 1 or not self._spans_scores(node):
                return None

            def quotient(a: Tensor, b: int) -> Tensor:
                return g.floor((a + 0.5) / float(b), data_type="INT32")

            return (lambda a, b: a - quotient(a, b) * b) if name == "remainder" else quotient
        if any(value is not None for value in node.kwargs.values()):
            return None
        if name in _PREDICATES:
            return getattr(g, _PREDICATES[name])  # type: ignore[no-any-return]
        if name in _LOGIC and kind == "BOOLEAN":
            return lambda *operands: getattr(g, _LOGIC[name])(*operands, **_typed(kind))
        if name in ("where", "masked_fill"):
            order = (1, 2, 0) if name == "where" else (2, 0, 1)
            return lambda *operands: g.binary_select(*_numbers_as(kind, [operands[n] for n in order]), **_typed(kind))
        if name in _FORMULAS and (kind == "FLOAT" or name.startswith("clamp")):
            return lambda *operands: _FORMULAS[name](g, *_numbers_as(kind, operands))
        if (name in _METHODS or name == "rsub") and kind != "BOOLEAN" and (kind, name) != ("INT32", "pow"):
            method, step = (g.sub, -1) if name == "rsub" else (getattr(g, _METHODS[name]), 1)
            return lambda *operands: method(*_numbers_as(kind, operands)[::step], **_typed(kind))
        return None

    def _spans_scores(self, node: fx.Node) -> bool:
        return {_QUERY, _KEY} <= self._reads[node]

    def _is_plain_read(self, node: fx.Node) -> bool:
        """Returns whether the query and the key meet only as separate indices of a tensor."""
        is_read = _name(node) in ("index", *_COPIES) and all(map(self._is_plain_read, node.all_input_nodes))
        return is_read or not self._spans_scores(node)

    def _table(self, node: fx.Node) -> Tensor:
        if node in self._tables:
            return self._tables[node]
        reads, what = self._reads[node], f"{node.target} has no counterpart among cuDNN's pointwise operations"
        dim = [extent if axis in reads else 1 for axis, extent in enumerate(self._scores.dim)]
        if reads & {_SCORE, _GRADIENT} or node.meta["val"].numel() != 1:
            raise ValueError(what)
        if not self._is_plain_read(node):
            what += ", at an index that is computed from both the query and the key" * (_name(node) == "index")
            if not self._may_tabulate:
                raise ValueError(what)
            if math.prod(dim) > _LARGEST_TABLE:
                raise ValueError(f"{what}, and a table of its results would have over {_LARGEST_TABLE:,} elements")
        values = self._tabulated(node, dim).reshape(dim)
        if values.dtype is torch.bool:  # a BOOLEAN tensor crashes cuDNN
            values = values.half()
        elif not values.is_floating_point():
            if self._may_tabulate and (values != values.int()).any():
                raise ValueError("score_mod or mask_mod reads integers that do not fit in 32 bits")
            values = values.int()
        elif values.element_size() != 2:
            values = values.float()
        self.tables[name := f"table_{len(self.tables)}"] = values
        return self._tables.setdefault(node, self._graph.tensor(dim, name, data_type=values.dtype))

    def _tabulated(self, node: fx.Node, dim: list[int]) -> torch.Tensor:
        def at(*arguments: torch.Tensor) -> Any:
            known = dict(zip(self._reads, arguments, strict=False))

            def value(each: fx.Node) -> Any:
                if each not in known and each.op == "get_attr":
                    known[each] = getattr(self._module, str(each.target))
                elif each not in known:
                    operands, keywords = fx.node.map_arg((each.args, each.kwargs), value)
                    known[each] = getattr(torch.ops.aten, _name(each))(*operands, **keywords)
                return known[each]

            return value(node)

        function, arguments = at, list(self._example)
        for axis in sorted(self._reads[node], reverse=True):
            function = torch.vmap(function, tuple(0 if n == axis else None for n in range(len(arguments))))
            arguments[axis] = torch.arange(dim[axis], device=arguments[axis].device)
        with torch.no_grad():
            return function(*arguments).detach()


def _typed(kind: DataType) -> dict[str, Any]:
    return {"data_type": kind, "compute_data_type": "INT32" if kind == "INT32" else "FLOAT"}


def _numbers_as(kind: DataType, operands: Sequence[Any]) -> list[Any]:
    return [float(each) if isinstance(each, int) and kind != "INT32" else each for each in operands]


def flex_graph(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, score_mod: Function | None, mask_mod: Function | None,
    scale: float, *, backward: bool = False,
) -> tuple[Graph, dict[str, torch.Tensor]]:  # fmt: skip
    """Returns the graph of a call of `flex_attention`, and the tables that it reads, by name. Raises ValueError."""
    g, flex = Graph(io_data_type=query.dtype), FlexCallbacks(score_mod, mask_mod, query.device, with_gradient=backward)
    q, k, v = (g.tensor(t.shape, name, stride=t.stride()) for name, t in zip("QKV", (query, key, value), strict=True))
    if backward:
        o, do = (g.tensor((*q.dim[:3], v.dim[3]), name) for name in ("O", "DO"))
        stats = g.tensor((*q.dim[:3], 1), "Stats", data_type="FLOAT")
        callbacks: dict[str, Any] = {"score_mod": flex.score_mod, "score_mod_bprop": flex.score_mod_bprop}
        results = zip(
            ("dQ", "dK", "dV"), g.sdpa_backward(q, k, v, o, do, stats, attn_scale=scale, **callbacks), strict=True
        )
    else:
        forward: Any = g.sdpa(q, k, v, attn_scale=scale, generate_stats=True, score_mod=flex.score_mod)
        results = zip(("O", "Stats"), forward, strict=True)
    for name, result in results:
        g.output(result, name)
    return g, flex.tables
