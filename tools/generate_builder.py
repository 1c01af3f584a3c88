"""Writes the builder's typed methods from the declarations of the node kinds: python -m tools.generate_builder"""

import inspect
import re
import textwrap
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, NamedTuple, Union, get_args, get_origin

from graphjson._builder.conventions import data_outputs, parameter, returned
from graphjson._ir import DataType, Op, Port, Role
from graphjson._ops import KINDS
from graphjson._ops.attention import Attention, Sdpa, SdpaBackward, SdpaFp8
from graphjson._ops.convolution import ConvDgrad, Convolution, ConvWgrad, Resample
from graphjson._ops.layout import Reshape, Slice, Transpose
from graphjson._ops.norm import ForwardNorm, Normalization, RmsNormBackward
from graphjson._ops.pointwise import ARITY, Pointwise
from graphjson._ops.reduction import Reduction
from graphjson._ops.rng import Rng
from graphjson._ops.rope import Rotation

COMMAND = "python -m tools.generate_builder"
PATH = Path(__file__).parent.parent / "graphjson/_builder/node_methods.py"
_WIDTH = 120


class Parameter(NamedTuple):
    annotation: str
    default: str | None = None
    is_positional: bool = False
    #: Empty takes the description of the port or the attribute that has this name.
    doc: str = ""


class Method(NamedTuple):
    name: str
    kind: type[Op]
    #: None hides an attribute.
    parameters: dict[str, Parameter | None]
    result: str
    summary: str
    body: str


_PER_AXIS = "int | Sequence[int]"
_POSITIONS = (
    "The position of each token: [tokens] for packed [tokens, heads, width], or [batch, length]. [batch] gives each "
    "sequence's first one. `freqs` then holds only the frequency of each pair of features."
)
_CALLBACK = "ScoreMod | None"
_SCORE_MOD = (
    "`score_mod(graph, scores)` returns the new scores, by pointwise methods. It is called once, and applies after the "
    "scale and `softcap`, and before `bias` and the masks."
)
_BPROP = (
    "`score_mod_bprop(graph, gradient)` takes the gradient of what `score_mod` returns, and returns that of its "
    "argument. It may use the tensors that `score_mod` made. None leaves the gradient as it is."
)
_DERIVED_IN_ATTENTION = (
    "attn_scale_value", "padding_mask", "mma_core_mode", "implementation", "is_mxfp8", "rescale_threshold",
)  # fmt: skip
#: Where a method departs from its declaration; None hides an attribute. `_builder/defaults.py` gives the meaning.
_SUGAR: list[tuple[type[Op] | tuple[type[Op], ...], dict[str, Parameter | None]]] = [
    (Rotation, {"positions": Parameter("Tensor | None", "None", doc=_POSITIONS)}),
    (
        Attention,
        dict.fromkeys(_DERIVED_IN_ATTENTION)
        | {"use_causal_mask": Parameter("bool", "False", doc="Short for `right_bound=0`.")},
    ),
    (
        (Sdpa, SdpaFp8, SdpaBackward),
        {
            "softcap": Parameter(
                "float | None", "None", doc="Turns each scaled score s into softcap * tanh(s / softcap)."
            ),
            "score_mod": Parameter(_CALLBACK, "None", doc=_SCORE_MOD),
        },
    ),
    (SdpaBackward, {"score_mod_bprop": Parameter(_CALLBACK, "None", doc=_BPROP)}),
    ((ConvDgrad, ConvWgrad, Reshape, Rng), {"dim": Parameter("Sequence[int]", None, True, "The result's extents.")}),
    (
        (Convolution, Resample),
        {
            "padding": Parameter(_PER_AXIS, "0", doc="The default of `pre_padding` and `post_padding`."),
            "stride": Parameter(_PER_AXIS, "1"),
        }
        | dict.fromkeys(("pre_padding", "post_padding"), Parameter(f"{_PER_AXIS} | None", "None")),
    ),
    (Convolution, {"dilation": Parameter(_PER_AXIS, "1")}),
    (
        Resample,
        {
            "resample_mode": Parameter("ResampleMode", is_positional=True),
            "window": Parameter(_PER_AXIS, is_positional=True),
        },
    ),
    (ForwardNorm, {"forward_phase": Parameter('Literal["TRAINING", "INFERENCE"]', '"INFERENCE"')}),
    (RmsNormBackward, {"has_dbias": Parameter("bool", "False", doc="Whether to give DBIAS too.")}),
    (
        Reduction,
        {
            "axes": Parameter(f"{_PER_AXIS} | None", "None", doc="The axes to reduce; all by default."),
            "dim": Parameter("Sequence[int] | None", "None", doc="The result's extents, in place of `axes`."),
        },
    ),
    ((Reshape, Transpose), {"data_type": None}),
    (
        Reshape,
        {
            "layout": Parameter(
                "Layout | None", "None", doc="The result's layout, in place of `stride`; row-major by default."
            ),
            "stride": Parameter("Sequence[int] | None", "None"),
            "dim": Parameter("Sequence[int]", None, True, "The result's extents. One may be -1."),
            "reshape_mode": Parameter('Literal["VIEW_ONLY", "LOGICAL"]', '"LOGICAL"'),
        },
    ),
    (
        Rng,
        {
            "seed": Parameter("Tensor | int", doc="The seed of the random stream."),
            "offset": Parameter("Tensor | int | None", "None"),
        },
    ),
]
#: cudnn-frontend's spellings, where they are not the snake case of the declaration's name.
_SPELLINGS = {
    "_norm": "norm",
    "ada_layer": "adalayer",
    "gen_stats": "genstats",
    "moe_grouped_matmul_backward": "moe_grouped_matmul_bwd",
    "batchnorm_weight_backward": "dbn_weight",
    "batchnorm_finalize": "bn_finalize",
}
#: Every norm takes these first and in this order, whichever of them its kind requires.
_NORM_OPERANDS = ("DY", "X", "SCALE", "BIAS")
#: The modes whose names do not say what they compute.
_FORMULAS = {
    "IDENTITY": "a copy of x",
    "GEN_INDEX": "each element's coordinate along an axis, in the shape of x",
    "ADD_SQUARE": "a + b * b",
    "MOD": "the remainder of a / b, with the sign of a",
    "BINARY_SELECT": "a where mask is not 0, and b elsewhere",
}
_COMMON = ("compute_data_type", "data_type")
_TYPE = Parameter("_Type", "None")
_NAME = Parameter("str", '""')

_HEADER = f'''"""A method for each node kind but SLICE, and for each mode of POINTWISE.

Generated by `{COMMAND}`; do not edit.
"""

# fmt: off
# mypy: disable-error-code="no-any-return"
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from graphjson._builder.conventions import ScoreMod
from graphjson._ir import DataType, Tensor
from graphjson._ir.dtypes import DataTypeLike
from graphjson._ir.layouts import Layout
from graphjson._ops.convolution import ResampleMode

_Type = DataTypeLike | None


class NodeMethods:
    def _apply(self, tag: str, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _pointwise(self, mode: str, arguments: dict[str, Any], *operands: Tensor | float) -> Any:
        raise NotImplementedError
'''


def method_name(kind: type[Op]) -> str:
    name = re.sub("(?<!^)(?=[A-Z])", "_", kind.__name__).lower()
    for spelling, usual in _SPELLINGS.items():
        name = name.replace(spelling, usual)
    return name


def mode_name(mode: str) -> str:
    return mode.lower().removesuffix("_fwd").replace("_bwd", "_backward")


def _annotation(annotation: object) -> str:
    """The type of an attribute as a caller sees it, without its None."""
    origin, members = get_origin(annotation), get_args(annotation)
    if annotation == DataType:
        return "DataType"
    if origin is Literal:
        return f"Literal[{', '.join(map(_literal, members))}]"
    if origin in (Annotated, Union, UnionType):
        return _annotation(next(member for member in members if member is not NoneType))
    if origin is tuple:
        return f"Sequence[{_annotation(members[0])}]"
    assert isinstance(annotation, type)
    return "float" if issubclass(annotation, float) else annotation.__name__


def _literal(value: object) -> str:
    return repr(value).replace("'", '"')


def _attribute(kind: type[Op], name: str) -> Parameter:
    field = kind.model_fields[name]
    annotation = _annotation(field.annotation)
    if field.is_required():
        return Parameter(annotation, is_positional=True)
    if field.default is None:
        return _TYPE if annotation == "DataType" else Parameter(f"{annotation} | None", "None")
    return Parameter(annotation, _literal(field.default))


def _port(kind: type[Op], port: Port) -> Parameter:
    is_scalar, is_required = port.scalar, port in kind.inputs.required
    annotation = "Tensor | float" if is_scalar else "Tensor"
    is_positional = port in _NORM_OPERANDS if issubclass(kind, Normalization) else is_required and not is_scalar
    if is_required:
        return Parameter(annotation, None, is_positional)
    return Parameter(f"{annotation} | None", "None", is_positional)


def _node_method(kind: type[Op]) -> Method:
    ports = [*kind.inputs, *(port for port in kind.outputs if port.on_request)]
    if kind is ConvWgrad:
        ports.reverse()  # cudnn-frontend's order; the two often have one shape, so a swap would pass unnoticed
    parameters: dict[str, Parameter | None] = {parameter(port): _port(kind, port) for port in ports}
    if kind.inputs.numbered:
        parameters["inputs"] = Parameter("Sequence[Tensor]", None, True, kind.inputs.numbered.doc)
    parameters |= {parameter(name): _attribute(kind, name) for name in kind.model_fields}
    if data_outputs(kind):
        parameters["data_type"] = _TYPE
    for kinds, changes in _SUGAR:
        if issubclass(kind, kinds):
            parameters |= changes

    ports = list(returned(kind))
    is_certain = [port in kind.outputs.required or port.role is Role.SCALE for port in ports]
    results = ", ".join("Tensor" if certain else "Tensor | None" for certain in is_certain)
    result = "Tensor" if len(ports) == 1 else f"tuple[{results or 'Tensor, ...'}]"
    doc = f"{kind.tag}: {inspect.getdoc(kind)}" + (f" Returns {', '.join(ports)}." if len(ports) > 1 else "")
    return Method(method_name(kind), kind, parameters, result, doc, f'self._apply("{kind.tag}", locals())')


def _formula(mode: str, operands: list[str]) -> str:
    if mode in _FORMULAS:
        return _FORMULAS[mode]
    if mode.endswith("_BWD"):
        return f"dy times the derivative of {mode.lower().removesuffix('_bwd')} at the forward input x"
    return f"{mode_name(mode)}({', '.join(operands)}), element by element"


def _pointwise_method(mode: str) -> Method:
    operands = (
        ["dy", "x"] if mode.endswith("_BWD") else ["x"] if ARITY[mode] == 1 else ["a", "b", "mask"][: ARITY[mode]]
    )
    parameters: dict[str, Parameter | None] = dict.fromkeys(operands, Parameter("Tensor | float", is_positional=True))
    everything = Pointwise.model_construct(**dict.fromkeys(Pointwise.model_fields, 0) | {"mode": mode})
    for name in everything.parameters():
        parameters[parameter(name)] = Parameter("int", None, True) if name == "axis" else _attribute(Pointwise, name)
    parameters |= {"compute_data_type": _TYPE, "data_type": _TYPE}
    call = f'self._pointwise("{mode}", locals(), {", ".join(operands)})'
    doc = f"POINTWISE {mode}: Returns {_formula(mode, operands)}."
    return Method(mode_name(mode), Pointwise, parameters, "Tensor", doc, call)


def _arguments(method: Method) -> list[str]:
    """Documents the parameters, but for those that every method has, which the class's docstring covers."""
    kind = method.kind
    declared = {parameter(name): field.description for name, field in kind.model_fields.items()}
    if kind is not Pointwise:  # its formula names its operands
        declared |= {parameter(port): port.doc for port in kind.inputs}
        declared |= {
            parameter(port): f"A new tensor for this output. {port.doc}" for port in kind.outputs if port.on_request
        }
    own = {key: value for key, value in method.parameters.items() if value and key not in _COMMON}
    docs = {key: value.doc or declared.get(key) for key, value in own.items()}
    return [f"{key}: {doc.replace('null', 'None')}" for key, doc in docs.items() if doc]


def _head(method: Method) -> str:
    positional, keywords = [], []
    for key, value in (method.parameters | {"name": _NAME}).items():
        if value is not None:
            text = f"{key}: {value.annotation}" + (f" = {value.default}" if value.default else "")
            (positional if value.is_positional else keywords).append(text)
    # Lines break between parameters, so the spaces inside one are hidden while they are filled.
    signature = ", ".join(text.replace(" ", "\0") for text in ["self", *positional, "*", *keywords])
    result = method.result.replace(" ", "\0")
    return _filled(f"def {method.name}({signature})\0->\0{result}:", 4, 12).replace("\0", " ")


def _docstring(method: Method, in_full: dict[str, list[str]]) -> str:
    """A method that shares most of its arguments with one of those `in_full` refers to it. Any other joins them."""
    summary, arguments = '"""' + " ".join(method.summary.split()), _arguments(method)
    shared = {name: set(arguments) & set(lines) for name, lines in in_full.items()}
    model = max(shared, key=lambda name: len(shared[name]), default="")
    if len(shared.get(model, ())) > max(1, len(arguments) / 2):
        arguments = [line for line in arguments if line not in shared[model]]
        summary += f" {'Arguments not listed here' if arguments else 'The arguments'} are as for `{model}`."
    else:
        in_full[method.name] = arguments
    if not arguments:
        return _filled(summary + '"""', 8, 8)
    lines = [_filled(summary, 8, 8), "", "        Args:", *(_filled(text, 12, 16) for text in arguments), '        """']
    return "\n".join(lines)


def _filled(text: str, first: int, rest: int) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=" " * first, subsequent_indent=" " * rest, break_long_words=False)


def source() -> str:
    kinds = [kind for kind in KINDS.values() if kind not in (Pointwise, Slice) and not kind.has_score_mod]
    methods = [*map(_node_method, kinds), *map(_pointwise_method, ARITY)]
    in_full: dict[str, list[str]] = {}
    return _HEADER + "".join(
        f"\n{_head(method)}\n{_docstring(method, in_full)}\n        return {method.body}\n" for method in methods
    )


if __name__ == "__main__":
    PATH.write_text(source(), encoding="utf-8")
