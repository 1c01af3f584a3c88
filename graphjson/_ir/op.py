"""What every node kind declares, and the node that binds one to its tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, Strict
from pydantic_core import core_schema

from graphjson._diagnostics import Finding, Rule, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir.dtypes import INT64_MAX, DataType
from graphjson._ir.scalars import Float32
from graphjson._ir.strides import Dims, axis_order, packed, row_major
from graphjson._ir.tensor import Kept, Tensor, label

Findings = Iterable[Finding]


def _hex_float_schema(*_: object) -> core_schema.CoreSchema:
    digits = core_schema.str_schema(pattern="^[0-9A-Fa-f]{8}$", max_length=8, strict=True)
    return core_schema.no_info_wrap_validator_function(
        lambda value, check: value if isinstance(value, Float32) else Float32(check(value)), digits
    )


def _number_schema(*_: object) -> core_schema.CoreSchema:
    def keep_as_written(value: object, check: Callable[[object], float]) -> object:
        check(value)
        return value

    number = core_schema.float_schema(allow_inf_nan=False, strict=True)
    return core_schema.no_info_wrap_validator_function(keep_as_written, number)


Int = Annotated[int, Field(strict=True, ge=-INT64_MAX - 1, le=INT64_MAX)]
Ints = Annotated[tuple[Int, ...], Strict(False)]
HexFloat = Annotated[Float32, GetPydanticSchema(_hex_float_schema)]
Number = Annotated[float, GetPydanticSchema(_number_schema)]


def attribute(description: str, default: object = ...) -> Any:
    return Field(default, description=description)


class Ports:
    """The ports on one side of a node kind, as space-separated names. Numbered ports are "0" to "n-1"."""

    def __init__(self, required: str = "", optional: str = "", *, numbered: bool = False) -> None:
        self.required = tuple(required.split())
        self.optional = tuple(optional.split())
        self.names = self.required + self.optional
        self.numbered = numbered
        self._least, self._most = frozenset(self.required), frozenset(self.names)

    def admit(self, ports: Collection[str]) -> bool:
        """Whether a node may have just these ports on this side."""
        if self.numbered:
            return all(str(n) in ports for n in range(len(ports) or 1))
        return self._least <= {*ports} <= self._most


class Inferred(NamedTuple):
    """What a node says of one output. `dim` is compared with a declared one; the rest only fills what is empty."""

    dim: Dims
    stride: Callable[[Dims], Dims] = row_major
    data_type: DataType | None = None
    ragged_offset: Tensor | None = None
    ragged_offset_multiplier: int = 1
    #: The type of an output for which the context has none either.
    fallback_type: DataType | None = None


def copy_of(tensor: Tensor) -> Inferred:
    """The tensor's shape and strides, gaps included."""
    return Inferred(tensor.dim, lambda _: tensor.stride)


def ordered_like(tensor: Tensor) -> Callable[[Dims], Dims]:
    """Packed strides, with the axes nested as the tensor's are."""
    return lambda dim: packed(dim, axis_order(tensor.stride))


class Checks:
    """The stages in which a node is verified. Each may trust the stages and the traits before it."""

    def check_ports(self, node: "Node") -> Findings:
        """Ports and attributes that need or exclude each other. Shapes may still be empty."""
        return ()

    def check(self, node: "Node") -> Findings:
        """Inputs, which now have types, shapes and strides, and the attributes against them."""
        return ()

    def infer(self, node: "Node") -> Mapping[str, Inferred]:
        """The outputs, by port; ports that the node lacks are ignored. Pure."""
        return {}

    def check_outputs(self, node: "Node") -> Findings:
        """Outputs, which are now filled and of the inferred shape."""
        return ()


Traits = tuple[Checks, ...]
_NO_EXTRAS = {"__pydantic_extra__": None, "__pydantic_private__": None}


class Op(Checks, BaseModel):
    """A node kind and its attributes. Immutable, so nodes may share one."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    tag: ClassVar[str]
    inputs: ClassVar[Ports]
    outputs: ClassVar[Ports]
    traits: ClassVar[Traits] = ()
    #: Ports on which a ragged tensor has a meaning.
    ragged_ports: ClassVar[frozenset[str]] = frozenset()
    #: Attributes that some frontends from 1.27 on do not write.
    optional_keys: ClassVar[frozenset[str]] = frozenset()
    #: Attributes that are written only when they are set.
    omitted_when_unset: ClassVar[frozenset[str]] = frozenset()
    has_peer_stats: ClassVar[bool] = False
    is_attention: ClassVar[bool] = False

    def lacks_compute_type(self) -> bool:
        """Whether the op has a compute type, and leaves it to the context."""
        return vars(self).get("compute_data_type", "") is None

    @classmethod
    def of_valid(cls, attributes: dict[str, Any], given: set[str]) -> Self:
        """An op that takes over `attributes`: every one of the kind's, already validated. `given` are not defaults."""
        op = cls.__new__(cls)
        # The pickle protocol is the quick way in; model_construct takes longer than validating again.
        op.__setstate__({**_NO_EXTRAS, "__dict__": attributes, "__pydantic_fields_set__": given})
        return op

    def with_attributes(self, **changes: object) -> Self:
        return self.of_valid(vars(self) | changes, self.model_fields_set.union(changes))

    def input_default(self, node: "Node", port: str) -> Inferred | None:
        """The shape of an input that cudnn-frontend lets a caller leave empty. Nothing has been checked yet."""
        return None


@cache
def defaults_of(kind: type[Op]) -> dict[str, Any]:
    """Each attribute's default; PydanticUndefined where it has none."""
    return {name: info.default for name, info in kind.model_fields.items()}


class Computing(Op):
    """A node kind that has a compute type of its own."""

    #: Whether cuDNN refuses the node when neither it nor the context names a compute type.
    needs_compute_type: ClassVar[bool] = False

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An operation and the tensors on its ports. `op` holds the attributes, under their names in the document."""

    op: Op
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    name: str = ""
    peer_stats: tuple[Tensor, ...] = ()
    _kept: Kept | None = None

    @property
    def tag(self) -> str:
        return self.op.tag

    def __getitem__(self, port: str) -> Tensor:
        return self.inputs[port] if port in self.inputs else self.outputs[port]

    def __contains__(self, port: str) -> bool:
        return port in self.inputs or port in self.outputs

    def __repr__(self) -> str:
        return f"<Node {title(self)}>"


def title(node: Node) -> str:
    """How messages name a node: `MATMUL "fc1"`."""
    return f"{node.tag} {quote(node.name)}" if node.name else node.tag


def operand(node: Node, port: str) -> str:
    """How messages name a port with its tensor: `A "x" (uid 1)`."""
    tensor = node[port]
    return f"{port} {label(tensor)}" if tensor.name else f"{port} ({label(tensor)})"


def shaped(node: Node, port: str) -> str:
    """`A "x" (uid 1) has dim [8, 128]`."""
    return f"{operand(node, port)} has dim {list(node[port].dim)}"


def fault(rule: Rule, node: Node, where: str, message: str, help: str | None = None) -> Finding:
    """A finding at one of the node's ports or keys."""
    path = ("inputs", where) if where in node.inputs else ("outputs", where) if where in node.outputs else (where,)
    return rule.at(node, path, f"{title(node)}: {message}", help)


_split = cache(str.split)


@cache
def _named(ports: str) -> frozenset[str]:
    return frozenset(ports.split())


def has(node: Node, ports: str) -> bool:
    """Whether the node has any of the space-separated ports."""
    names = _named(ports)
    return not (names.isdisjoint(node.inputs) and names.isdisjoint(node.outputs))


def present(node: Node, ports: str) -> list[tuple[str, Tensor]]:
    """Those of the space-separated ports that the node has, with their tensors."""
    inputs, outputs, found = node.inputs, node.outputs, []
    for port in _split(ports):
        if port in inputs:
            found.append((port, inputs[port]))
        elif port in outputs:
            found.append((port, outputs[port]))
    return found


def numbered(ports: Mapping[str, Tensor]) -> list[Tensor]:
    """The tensors on numbered ports, in numeric order."""
    return [ports[str(index)] for index in range(len(ports))]


def require(node: Node, ports: str, cause: str) -> Findings:
    """One finding if any of the space-separated ports, which `cause` calls for, is missing."""
    missing = _named(ports).difference(node.inputs, node.outputs)
    if not missing:
        return ()
    names = sorted(missing, key=ports.split().index)
    side = "outputs" if names[0] in node.op.outputs.names else "inputs"
    return [fault(structure.MISSING_PORT, node, side, f"{cause} needs {' and '.join(names)}, which the node lacks")]


def exclude(node: Node, ports: str, cause: str) -> Findings:
    """One finding if any of the space-separated ports, which `cause` rules out, is there."""
    if not has(node, ports):
        return ()
    extra = [port for port, _ in present(node, ports)]
    return [fault(structure.UNEXPECTED_PORT, node, extra[0], f"{cause} has no {' or '.join(extra)}")]
