"""The models of graph JSON 2.0, as cudnn-frontend 1.27 to 1.35.1 write it.

They are core schemas of dicts, which keep absent apart from null. Having Pydantic derive them from classes, and look
for its plugins, would add a fifth to a short run. Each node's model follows from its declaration in `_ops`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic_core import SchemaValidator
from pydantic_core import core_schema as core

from graphjson._ir import DataType, Op, Ports
from graphjson._ir.attributes import HexFloat, Int, Ints, Number
from graphjson._ir.dtypes import BITS, INT32_MAX, Reordering
from graphjson._ir.graph import NEWEST_FRONTEND
from graphjson._ir.scalars import SCALAR_TYPES
from graphjson._ir.tensor import DEFAULT_ALIGNMENT

#: A JSON object of a document.
Entry = dict[str, Any]

VERSION = "2.0"
SIDES = ("inputs", "outputs")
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

_CONSTRAINTS = ("strict", "ge", "le", "pattern")


def schema_of(annotation: Any) -> Any:
    """Returns the core schema of an attribute's type. A test holds it to Pydantic's own for every attribute."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if make := getattr(members[1], "get_pydantic_core_schema", None):
            return make(members[0], None)
        marks = [mark for member in members[1:] for mark in getattr(member, "metadata", [member])]
        return schema_of(members[0]) | {k: getattr(mark, k) for mark in marks for k in _CONSTRAINTS if hasattr(mark, k)}
    if origin is Literal:
        return core.literal_schema(list(members))
    if origin is tuple:
        items = [schema_of(member) for member in members if member is not ...]
        return core.tuple_schema(items, variadic_item_index=0 if ... in members else None)
    if members[1:] == (NoneType,):
        return core.nullable_schema(schema_of(members[0]))
    return {bool: core.bool_schema(), int: core.int_schema(), str: core.str_schema()}[annotation]


class Model:
    """The keys that one kind of JSON object has. `name` and `description` are for the JSON Schema."""

    def __init__(self, name: str, description: str | None, keys: Mapping[str, Any], *, is_open: bool = False) -> None:
        self.name, self.keys = name, dict(keys)
        self.schema = core.typed_dict_schema(
            self.keys, ref=name, metadata={"description": description},
            extra_behavior="ignore" if is_open else "forbid", config=core.CoreConfig(strict=True),
        )  # fmt: skip

    @cached_property
    def validate(self) -> Callable[[Any], Any]:
        """A function that gives a validated copy of a JSON value, or raises ValidationError."""
        return SchemaValidator(self.schema).validate_python


def _key(schema: Any, description: str | None = None, *, optional: bool = False) -> core.TypedDictField:
    return core.typed_dict_field(schema, required=not optional, metadata={"description": description})


_BOOL, _STR, _INT, _INTS, _TYPE = map(schema_of, (bool, str, Int, Ints, DataType | None))
_INT32 = core.int_schema(ge=-INT32_MAX - 1, le=INT32_MAX)
_OBJECT, _ARRAY = core.dict_schema(_STR, core.any_schema()), core.list_schema(core.any_schema())
_EMBEDDED_VALUES = {"INT64": _INT, "INT32": _INT32, "DOUBLE": schema_of(Number | None)}


def _tagged(key: str, models: Iterable[Model]) -> core.CoreSchema:
    return core.tagged_union_schema({model.keys[key]["schema"]["expected"][0]: model.schema for model in models}, key)


def _embedded_model(name: str, index: int) -> Model:
    keys = {"index": _key(core.literal_schema([index])), "value": _key(_EMBEDDED_VALUES.get(name, schema_of(HexFloat)))}
    return Model(f"Embedded{name}", f"A run-time scalar stored as {name}.", keys)


def _constant_model(name: str, digits: int) -> Model:
    raw = core.str_schema(pattern=f"^[0-9A-Fa-f]{{{digits}}}$", max_length=digits)
    keys = {"type": _key(core.literal_schema([name])), "raw": _key(raw)}
    return Model(f"Constant{name}", f"A compile-time {name}, as the hex digits of its bits.", keys)


_EMBEDDED = core.nullable_schema(_tagged("index", (_embedded_model(name, n) for n, name in enumerate(SCALAR_TYPES))))
_CONSTANT = _tagged("type", (_constant_model(name, BITS[name] // 4) for name in SCALAR_TYPES))

TensorEntry = Model(
    "Tensor",
    "A tensor. It is an input if it is neither virtual nor produced, and an output if it is produced and not virtual.",
    {
        "uid": _key(_INT, "The tensor's identity; ports and ragged tensors refer to it."),
        "name": _key(_STR, "A label, which need not be unique.", optional=True),
        "data_type": _key(_TYPE, "Null takes the context's: intermediate if virtual, else io."),
        "dim": _key(_INTS, "Logical extents; empty if not inferred yet."),
        "stride": _key(_INTS, "Strides in elements; empty if not inferred yet."),
        "is_virtual": _key(_BOOL, "Whether the value is internal, with no buffer of the caller's."),
        "is_pass_by_value": _key(_BOOL, "Whether it is a host scalar, not device memory."),
        "pass_by_value": _key(_EMBEDDED, "The host scalar's value; null if the caller supplies it."),
        "reordering_type": _key(schema_of(Reordering), "A tiled layout, which the strides do not describe."),
        "ragged_offset_uid": _key(_INT, "The tensor that holds where each sequence starts.", optional=True),
        "ragged_offset_name": _key(_STR, "Repeats the name of that tensor.", optional=True),
        "ragged_offset_multiplier": _key(_INT, "Elements per unit of offset; 1 if absent.", optional=True),
        "alignment": _key(_INT, "The pointer's alignment in bytes; 16 if absent.", optional=True),
        "has_compile_time_constant": _key(_BOOL, "Whether the value is compiled in.", optional=True),
        "compile_time_constant_value": _key(_CONSTANT, "The value that is compiled in.", optional=True),
        "uid_assigned": _key(_BOOL, "Left over from format 1.0; it has no effect.", optional=True),
    },
)

ContextEntry = Model(
    "Context",
    "Graph-wide defaults.",
    {
        key: _key(schema, description, optional=True)
        for key, schema, description in (
            ("io_data_type", _TYPE, "The type of a tensor that is not virtual and names none."),
            ("intermediate_data_type", _TYPE, "The type of a virtual tensor that names none."),
            ("compute_data_type", _TYPE, "The compute type of a node that names none."),
            ("name", _STR, "A label."),
            ("sm_count", _INT32, "The multiprocessors that cuDNN's heuristics aim at; -1 is unset."),
            ("is_dynamic_shape_enabled", _BOOL, "Whether kernels are reused across shapes."),
            ("is_override_shape_enabled", _BOOL, "Whether the caller may pass other shapes at execution."),
        )
    },
)

#: The context, the nodes and the tensors are validated one by one, so that an error in one does not hide the others.
DocumentEntry = Model(
    "Document",
    "An operation graph as NVIDIA's cudnn-frontend writes it: a tensor table keyed by uid, and nodes that refer to it.",
    {
        "$schema": _key(_STR, "Where an editor finds this schema.", optional=True),
        LOG_KEY: _key(_OBJECT, "What the log that the graph came from says about it.", optional=True),
        "json_version": _key(core.literal_schema([VERSION]), "The version of the format."),
        "gid": _key(core.int_schema(ge=0, lt=2**64), "The writer's count of graphs; it has no meaning."),
        "cudnn_frontend_version": _key(_INT, "The writer: major * 10000 + minor * 100 + patch.", optional=True),
        "cudnn_backend_version": _key(_STR, "The cuDNN that the writer had loaded.", optional=True),
        "context": _key(_OBJECT, "Graph-wide defaults.", optional=True),
        "nodes": _key(_ARRAY, "The operations, each after those that it reads from."),
        "tensors": _key(_ARRAY, "The tensors on ports, and their ragged offsets."),
        **{
            key: _key(core.any_schema(), "Metadata of a compiled plan; it is kept and not read.", optional=True)
            for key in PLAN_KEYS
        },
    },
)

_ANY_PORTS = _key(core.dict_schema(_STR, _INT))
#: The keys that a node of any kind has.
OpaqueEntry = Model(
    "Node", None, {"tag": _key(_STR), "name": _key(_STR), "inputs": _ANY_PORTS, "outputs": _ANY_PORTS}, is_open=True
)


def is_fully_modelled(document: object) -> bool:
    """Returns whether the document is one of which the reader validates every value, and sets none aside."""
    if not isinstance(document, dict) or document.keys() != ENVELOPE_KEYS or document["json_version"] != VERSION:
        return False
    return document["cudnn_frontend_version"] in range(NEWEST_FRONTEND + 1)


def _ports_schema(name: str, ports: Ports) -> core.CoreSchema:
    if ports.numbered:
        return core.dict_schema(core.str_schema(pattern="^(0|[1-9][0-9]*)$"), _INT, min_length=1)
    return Model(name, None, {port.name: _key(_INT, optional=port not in ports.required) for port in ports}).schema


@cache
def node_model(kind: type[Op]) -> Model:
    keys = {
        "tag": _key(core.literal_schema([kind.tag]), "The node kind."),
        "name": _key(_STR, "A label; may be empty."),
        "inputs": _key(_ports_schema(f"{kind.tag}_inputs", kind.inputs), "The uid on each input port."),
        "outputs": _key(_ports_schema(f"{kind.tag}_outputs", kind.outputs), "The uid on each output port."),
    }
    for name, info in kind.model_fields.items():
        keys[name] = _key(schema_of(info.rebuild_annotation()), info.description, optional=name in kind.optional_keys)
    if kind.has_peer_stats:
        peers = core.list_schema(TensorEntry.schema)
        keys["peer_stats"] = _key(peers, "Whole entries of the buffers exchanged between GPUs.")
    return Model(kind.tag, kind.__doc__, keys)
