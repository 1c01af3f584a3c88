"""The Pydantic models of graph JSON 2.0, as cudnn-frontend 1.27 to 1.35.1 write it.

They are TypedDicts, which keep absent apart from null and validate faster than classes. Each node's is derived from
its declaration in `_ops`, on first use.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Discriminator, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from graphjson._ir import DataType, Op, Ports
from graphjson._ir.attributes import HexFloat, Int, Ints, Number
from graphjson._ir.dtypes import BITS, INT32_MAX, Reordering
from graphjson._ir.graph import NEWEST_FRONTEND
from graphjson._ir.scalars import SCALAR_TYPES
from graphjson._ir.tensor import DEFAULT_ALIGNMENT

#: A JSON object of a document.
Entry = dict[str, Any]

VERSION = "2.0"
#: The keys that every frontend writes.
ENVELOPE_KEYS = frozenset(
    {"json_version", "gid", "cudnn_frontend_version", "cudnn_backend_version", "context", "nodes", "tensors"}
)
#: The key under which `extract` records what a log says about the graph. cudnn-frontend ignores it.
LOG_KEY = "graphjson_log"
#: Keys that plan blobs add to a document, and that exporters leave behind.
PLAN_KEYS = (
    "cudnn_backend_data", "variant_pack_uids", "pass_by_values", "workspace_modifications", "variant_pack_replacements",
    "fe_workspace_size", "behavior_notes", "tensors_to_dump", "aligned_operands", "ragged_aligned_operands",
    "runtime_scalar_uids",
)  # fmt: skip
#: The fields of a tensor that are written only if they differ from these defaults.
TENSOR_DEFAULTS = {"name": "", "ragged_offset_multiplier": 1, "alignment": DEFAULT_ALIGNMENT}

_STRICT = ConfigDict(strict=True, extra="forbid")
Int32 = Annotated[int, Field(ge=-INT32_MAX - 1, le=INT32_MAX)]
_EMBEDDED_VALUES = {"INT64": Int, "INT32": Int32, "DOUBLE": Number | None}


def _described(annotation: Any, description: str | None, *, optional: bool = False) -> Any:
    annotated = Annotated[annotation, Field(description=description)]
    return NotRequired[annotated] if optional else annotated


def _model(name: str, description: str | None, keys: Mapping[str, Any]) -> Any:
    model = TypedDict(name, dict(keys))  # type: ignore[misc]  # noqa: UP013
    model.__doc__ = description
    return with_config(_STRICT)(model)


def _tagged(key: str, models: Iterable[Any]) -> Any:
    return Annotated[reduce(or_, models), Discriminator(key)]


def _embedded_model(name: str, index: int) -> Any:
    keys = {"index": Literal[index], "value": _EMBEDDED_VALUES.get(name, HexFloat)}
    return _model(f"Embedded{name}", f"A run-time scalar stored as {name}.", keys)


def _constant_model(name: str, digits: int) -> Any:
    raw = Annotated[str, Field(pattern=f"^[0-9A-Fa-f]{{{digits}}}$", max_length=digits)]
    keys = {"type": Literal[name], "raw": raw}
    return _model(f"Constant{name}", f"A compile-time {name}, as the hex digits of its bits.", keys)


EmbeddedEntry = _tagged("index", (_embedded_model(name, index) for index, name in enumerate(SCALAR_TYPES)))
ConstantEntry = _tagged("type", (_constant_model(name, BITS[name] // 4) for name in SCALAR_TYPES))

TensorEntry = _model(
    "Tensor",
    "A tensor. It is an input if it is neither virtual nor produced, and an output if it is produced and not virtual.",
    {
        "uid": _described(Int, "The tensor's identity; ports and ragged tensors refer to it."),
        "name": _described(str, "A label, which need not be unique.", optional=True),
        "data_type": _described(DataType | None, "Null takes the context's: intermediate if virtual, else io."),
        "dim": _described(Ints, "Logical extents; empty if not inferred yet."),
        "stride": _described(Ints, "Strides in elements; empty if not inferred yet."),
        "is_virtual": _described(bool, "Whether the value is internal, with no buffer of the caller's."),
        "is_pass_by_value": _described(bool, "Whether it is a host scalar, not device memory."),
        "pass_by_value": _described(EmbeddedEntry | None, "The host scalar's value; null if the caller supplies it."),
        "reordering_type": _described(Reordering, "A tiled layout, which the strides do not describe."),
        "ragged_offset_uid": _described(Int, "The tensor that holds where each sequence starts.", optional=True),
        "ragged_offset_name": _described(str, "Repeats the name of that tensor.", optional=True),
        "ragged_offset_multiplier": _described(Int, "Elements per unit of offset; 1 if absent.", optional=True),
        "alignment": _described(Int, "The pointer's alignment in bytes; 16 if absent.", optional=True),
        "has_compile_time_constant": _described(bool, "Whether the value is compiled in.", optional=True),
        "compile_time_constant_value": _described(ConstantEntry, "The value that is compiled in.", optional=True),
        "uid_assigned": _described(bool, "Left over from format 1.0; it has no effect.", optional=True),
    },
)

ContextEntry = _model(
    "Context",
    "Graph-wide defaults.",
    {
        key: _described(annotation, description, optional=True)
        for key, annotation, description in (
            ("io_data_type", DataType | None, "The type of a tensor that is not virtual and names none."),
            ("intermediate_data_type", DataType | None, "The type of a virtual tensor that names none."),
            ("compute_data_type", DataType | None, "The compute type of a node that names none."),
            ("name", str, "A label."),
            ("sm_count", Int32, "The multiprocessors that cuDNN's heuristics aim at; -1 is unset."),
            ("is_dynamic_shape_enabled", bool, "Whether kernels are reused across shapes."),
            ("is_override_shape_enabled", bool, "Whether the caller may pass other shapes at execution."),
        )
    },
)

#: The context, the nodes and the tensors are validated one by one, so that an error in one does not hide the others.
DocumentEntry = _model(
    "Document",
    "An operation graph as NVIDIA's cudnn-frontend writes it: a tensor table keyed by uid, and nodes that refer to it.",
    {
        "$schema": _described(str, "Where an editor finds this schema.", optional=True),
        LOG_KEY: _described(dict[str, Any], "What the log that the graph came from says about it.", optional=True),
        "json_version": _described(Literal["2.0"], "The version of the format."),
        "gid": _described(Annotated[int, Field(ge=0, lt=2**64)], "The writer's count of graphs; it has no meaning."),
        "cudnn_frontend_version": _described(Int, "The writer: major * 10000 + minor * 100 + patch.", optional=True),
        "cudnn_backend_version": _described(str, "The cuDNN that the writer had loaded.", optional=True),
        "context": _described(dict[str, Any], "Graph-wide defaults.", optional=True),
        "nodes": _described(list[Any], "The operations, each after those that it reads from."),
        "tensors": _described(list[Any], "The tensors on ports, and their ragged offsets."),
        **{
            key: _described(Any, "Metadata of a compiled plan; it is kept and not read.", optional=True)
            for key in PLAN_KEYS
        },
    },
)

_NumberedPorts = Annotated[dict[Annotated[str, Field(pattern="^(0|[1-9][0-9]*)$")], Int], Field(min_length=1)]
#: The keys that a node of any kind has.
OpaqueEntry = with_config(ConfigDict(strict=True))(
    TypedDict("OpaqueEntry", {"tag": str, "name": str, "inputs": dict[str, Int], "outputs": dict[str, Int]})  # type: ignore[operator]
)


def is_fully_modelled(document: object) -> bool:
    """Returns whether the document is one of which the reader validates every value, and sets none aside."""
    if not isinstance(document, dict) or document.keys() != ENVELOPE_KEYS or document["json_version"] != VERSION:
        return False
    return document["cudnn_frontend_version"] in range(NEWEST_FRONTEND + 1)


def _ports_model(name: str, ports: Ports) -> Any:
    if ports.numbered:
        return _NumberedPorts
    return _model(name, None, {port.name: Int if port in ports.required else NotRequired[Int] for port in ports})


@cache
def node_model(kind: type[Op]) -> Any:
    keys = {
        "tag": _described(Literal[kind.tag], "The node kind."),
        "name": _described(str, "A label; may be empty."),
        "inputs": _described(_ports_model(f"{kind.tag}_inputs", kind.inputs), "The uid on each input port."),
        "outputs": _described(_ports_model(f"{kind.tag}_outputs", kind.outputs), "The uid on each output port."),
    }
    for name, info in kind.model_fields.items():
        keys[name] = _described(info.rebuild_annotation(), info.description, optional=name in kind.optional_keys)
    if kind.has_peer_stats:
        keys["peer_stats"] = _described(list[TensorEntry], "Whole entries of the buffers exchanged between GPUs.")  # type: ignore[valid-type]
    return _model(kind.tag, kind.__doc__, keys)


@cache
def validator(model: Any) -> Callable[[Any], Any]:
    """Returns a function that gives a validated copy of a JSON value, or raises ValidationError."""
    return TypeAdapter(model).validator.validate_python
