"""The base class of node kinds. Its class variables and methods are the questions that passes may ask of an op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from graphjson._diagnostics import closest, did_you_mean, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir.arguments import graph_error
from graphjson._ir.attributes import attribute, from_python
from graphjson._ir.dtypes import DataType
from graphjson._ir.node import Findings, Node
from graphjson._ir.ports import Axes, Axis, Port, Ports, broadcasting, declared_ports
from graphjson._ir.relations import Extent, Relation
from graphjson._ir.strides import MAX_RANK, Dims, axis_order, packed, row_major
from graphjson._ir.tensor import Tensor

O = TypeVar("O", bound="Op")
_BY_POSITION = tuple(Axis(str(position - MAX_RANK)) for position in range(MAX_RANK))


class Inferred(NamedTuple):
    """What a node infers for one output. `dim` must equal a declared one; the rest only fills what is empty."""

    dim: Dims
    stride: Callable[[Dims], Dims] = row_major
    data_type: DataType | None = None
    ragged_offset: Tensor | None = None
    ragged_offset_multiplier: int = 1
    #: The type of an output for which the context has none either.
    fallback_type: DataType | None = None


def copy_of(tensor: Tensor) -> Inferred:
    """Infers the tensor's shape and strides, gaps included."""
    return Inferred(tensor.dim, lambda _: tensor.stride)


def ordered_like(tensor: Tensor) -> Callable[[Dims], Dims]:
    """Infers packed strides whose axes nest as the tensor's do."""
    return lambda dim: packed(dim, axis_order(tensor.stride))


def positional_axes(tensor: Tensor) -> tuple[Axis, ...]:
    """Names a tensor's axes by their distance from the last one."""
    return _BY_POSITION[-len(tensor.dim) :]


class Option(NamedTuple):
    """Something that a node can do without: the ports that then go, and the values that attributes then take."""

    name: str
    ports: Sequence[str]
    attributes: Mapping[str, object]


class Trait:
    """Checks and inference for a node, in four stages. Each stage may trust the stages and the traits before it."""

    def check_ports(self, node: Node) -> Findings:
        """Checks ports and attributes that need or exclude each other. Shapes may still be empty."""
        return ()

    def check(self, node: Node) -> Findings:
        """Checks the inputs, which now have types, shapes and strides, and the attributes against them."""
        return ()

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        """Infers the outputs by port, and changes nothing. Entries for ports that the node lacks are ignored."""
        return {}

    def check_outputs(self, node: Node) -> Findings:
        """Checks the outputs, which are now filled in."""
        return ()

    def refit(self, old: Node, node: Node) -> None:
        """Updates whatever only repeats the extents and strides of the tensors, which have changed since `old`."""


Traits = tuple[Trait, ...]


class Op(Trait, BaseModel):
    """A node kind and its attributes, under their names in the document. Ops are immutable.

    Only `tag`, the attributes and `with_attributes` are public.
    """

    __module__ = "graphjson.ops"
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True, protected_namespaces=())

    tag: ClassVar[str]
    inputs: ClassVar[Ports]
    outputs: ClassVar[Ports]
    traits: ClassVar[Traits] = ()
    #: Attributes that some frontends from 1.27 on do not write.
    optional_keys: ClassVar[frozenset[str]] = frozenset()
    #: Attributes that are written only when they are set.
    omitted_when_unset: ClassVar[frozenset[str]] = frozenset()
    has_peer_stats: ClassVar[bool] = False
    #: Whether cuDNN refuses the node when neither it nor the context names a compute type.
    needs_compute_type: ClassVar[bool] = False

    #: Whether graphjson knows what the kind computes.
    is_known: ClassVar[bool] = True
    is_attention: ClassVar[bool] = False
    #: Whether it is attention whose scores pass through the steps of a callback.
    has_score_mod: ClassVar[bool] = False
    #: Whether it gives the gradients of another kind, from that kind's operands and statistics.
    is_backward: ClassVar[bool] = False
    #: Whether it sums products, as a matmul, a convolution and attention do.
    is_contraction: ClassVar[bool] = False
    #: Whether each output element depends only on the input elements at its place.
    is_elementwise: ClassVar[bool] = False
    is_convolution: ClassVar[bool] = False
    is_normalization: ClassVar[bool] = False
    #: Whether it only moves elements, and changes no value.
    is_data_movement: ClassVar[bool] = False
    #: Whether its output Y can lie in the memory of its input X.
    is_view: ClassVar[bool] = False
    #: Whether its result exists only inside a fusion with its readers, and so can never be stored.
    has_virtual_result: ClassVar[bool] = False
    #: Whether it converts its operands to its compute type first, so that this type decides its results.
    converts_operands: ClassVar[bool] = False
    #: Whether its data is [batch, heads, tokens, width] or [batch, channels, spatial...], if it is either.
    data_axes: ClassVar[Literal["heads", "channels"] | None] = None

    def with_attributes(self, **changes: object) -> Self:
        """Returns a copy with some attributes changed. `Graph.set_attributes` also checks them against a node.

        Raises:
            GraphError: The kind has no such attribute, or the attribute cannot hold the value.
        """
        return make_op(type(self), dict(self) | changes)

    def port(self, name: str) -> Port | None:
        """Returns the declaration of a port, or None if the kind has no such port."""
        return declared_ports(type(self)).get(name) or (self.inputs.numbered if name.isdigit() else None)

    def own_compute_type(self) -> DataType | None:
        """Returns the compute type that the op names, if its kind has one."""
        return vars(self).get("compute_data_type")

    def lacks_compute_type(self) -> bool:
        """Returns whether the op has a compute type, and leaves it to the context."""
        return vars(self).get("compute_data_type", "") is None

    def mode_name(self) -> str | None:
        """Returns the mode, for a kind that has several, such as "ADD"."""
        return vars(self).get("mode")

    def written_attributes(self) -> dict[str, object]:
        """Returns the attributes as values that JSON has, apart from tuples and `Float32`."""
        return vars(self)

    def effective_attributes(self) -> dict[str, object]:
        """Returns the attributes that decide the results, each in one spelling, in the order of fingerprints."""
        return dict(vars(self))

    def input_default(self, node: Node, port: str) -> Inferred | None:
        """Infers the shape of an input that cudnn-frontend lets a caller leave empty. Nothing is checked yet."""
        return None

    def axes(self, node: Node) -> Mapping[str, Axes]:
        """Names the axes of a valid node's ports. Axes with one name and one extent are resized and cut together.

        A kind whose ports declare no axes aligns their last axes, as in broadcasting.
        """
        if any(port.axes for port in self.inputs):
            return {name: port.axes for name in node.inputs | node.outputs if (port := self.port(name))}
        return {name: broadcasting(*positional_axes(tensor)) for name, tensor in (node.inputs | node.outputs).items()}

    def relations(self, node: Node) -> Iterable[Relation]:
        """States how a valid node's axes relate, where their names in `axes` cannot."""
        return ()

    def batch_and_lengths(self, node: Node) -> list[Extent]:
        """Returns the batch, and then the lengths of the sequences or the sides of the image, if the kind has them."""
        return []

    def spanned_axes(self, node: Node) -> Mapping[str, Dims]:
        """Returns, for operands that line up with the results, the axes that one element of a result reads in full.

        Along the other axes it reads only its own place. An operand that is left out may be read anywhere.
        """
        return dict.fromkeys(node.inputs, ()) if self.is_elementwise else {}

    def normalized_axes(self, node: Node) -> Dims:
        """Returns the axes of X that the node's statistics span."""
        return ()

    def source_ranges(self, node: Node, taken: list[range]) -> list[range] | None:
        """Maps indices of a view's result to its input's, if it only selects, or moves axes of extent 1."""
        return None

    def groups(self, node: Node) -> tuple[int, int]:
        """Returns the number of groups of a node that has group offsets, and the rows that they divide."""
        raise NotImplementedError

    def index_limits(self, node: Node) -> dict[str, int]:
        """Returns the ports whose values route rows, and the number that each stays below."""
        return {}

    def options(self) -> list[Option]:
        """Returns the optional parts that have a name of their own, or that span several ports and attributes."""
        return []

    def scale_blocks(self, node: Node) -> Mapping[Port, Dims]:
        """Returns, for each port of block scales, a block's extent on each axis of the port that it is `like`."""
        return {}

    def terms(self, node: Node) -> int:
        """Returns how many elements a node that only adds them up sums into each result, and otherwise 0."""
        return 0

    def resized_attributes(self, old: Node, node: Node, extent: Callable[[Extent], int]) -> dict[str, object]:
        """Returns the attributes that change with a resize. `extent` gives the new extent of an axis of `old`."""
        return {}

    def why_not_resized(self, old: Node, node: Node) -> str | None:
        """Says why the document does not tell what the node should mean at its new extents."""
        return None

    def cut_attributes(self, old: Node, kept: Callable[[Tensor, int], Sequence[int]]) -> dict[str, object]:
        """Returns the attributes that change with a cut. `kept` gives the indices that stay of an axis of `old`."""
        return {}

    def flops(self, node: Node) -> int | None:
        """Counts a valid node's arithmetic, a multiply-add as two. Returns None where there is no usual count."""
        return 0 if self.is_data_movement else None

    def reads_memory(self) -> bool:
        """Returns whether the result depends on the strides of the input."""
        return False

    def depends_on_position(self) -> bool:
        """Returns whether the indices of elements enter the results, so that renumbering them changes those."""
        return False

    def has_lost_score_mod(self) -> bool:
        """Returns whether the node is known to have had a callback that its document does not hold."""
        return False

    def asked_implementation(self) -> str | None:
        """Returns how cuDNN is asked to build the node, for a kind that has a choice. It changes no result."""
        return vars(self).get("implementation")

    def draws_random_numbers(self) -> bool:
        return False


# Pydantic would evaluate these again for every kind. It has already noted which names are class variables.
Op.__annotations__ = {}


class Computing(Op):
    """A node kind that has a compute type of its own."""

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)


@cache
def defaults_of(kind: type[Op]) -> dict[str, Any]:
    """Returns each attribute's default, or PydanticUndefined where it has none."""
    return {name: info.default for name, info in kind.model_fields.items()}


def make_op(kind: type[O], attributes: Mapping[str, object], spelling: Callable[[str], str] = str) -> O:
    """Makes an op from a caller's values, or raises GraphError. `spelling` gives an attribute's name in messages."""
    fields, values = kind.model_fields, {}
    for name, value in attributes.items():
        if name not in fields:
            message = f"{kind.tag} has no attribute {quote(name)}{did_you_mean(closest(name, fields))}"
            raise graph_error(structure.UNKNOWN_KEY, message, "Correct the name.")
        values[name] = from_python(spelling(name), fields[name].annotation, value)
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str(error["loc"][0])
        rule = structure.UNKNOWN_NAME if error["type"] == "literal_error" else structure.WRONG_VALUE
        message = f"{kind.tag}: {spelling(name)} cannot be {values.get(name)!r}"
        raise graph_error(rule, message, f"{error['msg']}.") from None


#: A stage's method, and the trait that it is called on. None stands for the node's op.
StageMethod = tuple[Callable[[Any, Node], Any], Trait | None]


def methods_of(stage: str, traits: Iterable[Trait], kind: type[Op]) -> list[StageMethod]:
    """Lists the methods that do something in a stage: those of the traits, and then the kind's own."""
    methods: list[StageMethod] = [
        *((getattr(type(trait), stage), trait) for trait in traits),
        (getattr(kind, stage), None),
    ]
    return [(method, trait) for method, trait in methods if method is not getattr(Trait, stage)]


@cache
def _inference(kind: type[Op]) -> list[StageMethod]:
    return methods_of("infer", kind.traits, kind)


def infer_outputs(node: Node) -> dict[str, Inferred]:
    """Infers the outputs of a node whose inputs have passed its checks, from its traits and then from its op."""
    inferred: dict[str, Inferred] = {}
    for infer, trait in _inference(type(node.op)):
        inferred |= infer(trait or node.op, node)
    return inferred
