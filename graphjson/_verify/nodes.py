"""Verifying nodes one at a time, in dependency order, and filling in their tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from graphjson._diagnostics import Finding, closest, did_you_mean, listing, quote
from graphjson._graph import Context, Graph
from graphjson._ops import Opaque
from graphjson._ops.base import Checks, Computing, Findings, Inferred, Node, Op, fault, operand, require, shaped
from graphjson._rules import ragged, shapes, structure, tensors
from graphjson._tensor import Tensor, label
from graphjson._verify.attention import check_attention
from graphjson._verify.ragged import check_ragged
from graphjson._verify.tensors import check_declared, check_filled

_FILLED = ("dim", "stride", "data_type", "ragged_offset", "ragged_offset_multiplier")
_filled_fields = attrgetter(*_FILLED)
#: All that the checks read of a tensor.
_description = attrgetter(*_FILLED, "is_virtual", "is_pass_by_value", "reordering_type", "scalar", "alignment")


class _Stages(NamedTuple):
    """For one node kind, the checks of its traits that do something in each stage."""

    check_ports: list[Callable[[Node], Findings]]
    check: list[Callable[[Node], Findings]]
    infer: list[Callable[[Node], Mapping[str, Inferred]]]
    check_outputs: list[Callable[[Node], Findings]]


@cache
def _stages(kind: type[Op]) -> _Stages:
    def of_traits(stage: str) -> list[Callable[[Node], Findings]]:
        return [
            getattr(trait, stage) for trait in kind.traits if getattr(type(trait), stage) is not getattr(Checks, stage)
        ]

    return _Stages(*map(of_traits, _Stages._fields))  # type: ignore[arg-type]


class _Outcome(NamedTuple):
    """What verifying a faultless node did: its op afterwards, and the fields given to the tensor at each position."""

    op: Op
    filled: list[tuple[int, tuple[object, ...]]]


class Verifier:
    """Each mistake gives one finding: a node is checked only against tensors that nothing has been found wrong with."""

    def __init__(self, context: Context, backend_version: str, doubtful: Iterable[Tensor] = ()) -> None:
        self._context = context
        self._backend_version = backend_version
        #: Whether each tensor seen so far is filled and can be trusted.
        self._sound: dict[Tensor, bool] = dict.fromkeys(doubtful, False)
        self._found: list[Finding] = []
        self._missing_defaults: set[str] = set()
        #: The ops seen, by id; holding them keeps their ids from being reused.
        self._ops: dict[int, Op] = {}
        self._outcomes: dict[tuple[object, ...], _Outcome] = {}
        self._sound_descriptions: set[tuple[object, ...]] = set()
        self.skipped_any = False

    def is_sound(self, tensor: Tensor) -> bool:
        return self._sound.get(tensor, False)

    def verify(self, node: Node) -> list[Finding]:
        """Check a node whose producers have been verified, and fill in its tensors and its compute type.

        Large graphs repeat their layers, so a node that equals an earlier, faultless one in all that the checks read
        takes that one's outcome.
        """
        op, sound = node.op, self._sound
        if id(op) not in self._ops or node.peer_stats:
            self._ops[id(op)] = op
            return self._verify_anew(node)
        inputs, outputs = node.inputs, node.outputs
        linked = [*inputs.values(), *outputs.values()]
        situation = (id(op), *inputs, None, *outputs, *map(sound.get, linked), *map(_description, linked))
        if (outcome := self._outcomes.get(situation)) is not None:
            node.op = outcome.op
            for position, values in outcome.filled:
                for name, value in zip(_FILLED, values, strict=True):
                    setattr(linked[position], name, value)
            for tensor in linked:
                sound[tensor] = True
            return []
        before = list(map(_filled_fields, linked))
        if not self._verify_anew(node) and not self.skipped_any:
            after = enumerate(map(_filled_fields, linked))
            self._outcomes[situation] = _Outcome(
                node.op, [(at, fields) for at, fields in after if fields != before[at]]
            )
        return self._found

    def verify_unused(self, graph: Graph) -> list[Finding]:
        self._found = []
        for tensor in graph._declared:
            if tensor.dim and tensor.stride:
                self._settle(tensor)
        return self._found

    def _verify_anew(self, node: Node) -> list[Finding]:
        self._found = []
        if isinstance(node.op, Opaque) or not self._passes_every_stage(node):
            self.skipped_any = True
            self._found = _merge_echoes(node, self._found)
            inherits = any(tensor.ragged_offset for tensor in node.inputs.values())
            for tensor in node.outputs.values():
                if tensor.dim and tensor.stride and tensor.data_type and not inherits:
                    self._settle(tensor, is_output=True)
                else:
                    self._sound.setdefault(tensor, False)
        return self._found

    def _passes_every_stage(self, node: Node) -> bool:
        op = node.op
        stages = _stages(type(op))
        return (
            self._passes(node, [_check_declared_ports, *stages.check_ports, op.check_ports])
            and self._settle_inputs(node)
            and self._passes(node, [_check_ragged_ports, *stages.check, op.check])
            and self._settle_outputs(node, [*stages.infer, op.infer])
            and self._passes(node, [*stages.check_outputs, op.check_outputs, self._check_in_context])
        )

    def _passes(self, node: Node, checks: list[Callable[[Node], Findings]]) -> bool:
        """Run the checks until one finds an error."""
        passed = True
        for check in checks:
            for finding in check(node):
                passed &= self._accepts(finding)
            if not passed:
                break
        return passed

    def _accepts(self, finding: Finding) -> bool:
        """Record the finding. If it is an error, stop trusting the tensor that it is about."""
        self._found.append(finding)
        if finding.is_error:
            subject, path = finding.subject, finding.path
            if isinstance(subject, Tensor):
                self._sound[subject] = False
            elif isinstance(subject, Node) and len(path) == 2:
                self._sound[getattr(subject, str(path[0]))[path[1]]] = False
        return not finding.is_error

    def _settle_inputs(self, node: Node) -> bool:
        passed = True
        for port, tensor in node.inputs.items():
            if tensor not in self._sound:
                if tensor.scalar is not None or not (tensor.dim and tensor.stride):
                    _fill_input(node, port)
                self._settle(tensor)
            passed &= self._sound[tensor]
        for tensor in node.peer_stats:
            passed &= self._settle(tensor)
        for tensor in node.outputs.values():
            passed &= self._sound.get(tensor, True) and (
                (found := check_declared(tensor)) is None or self._accepts(found)
            )
        return passed

    def _settle_outputs(self, node: Node, sources: list[Callable[[Node], Mapping[str, Inferred]]]) -> bool:
        passed, inferred = True, dict[str, Inferred]()
        for infer in sources:
            inferred.update(infer(node))
        for port, tensor in node.outputs.items():
            shape = inferred[port]
            if tensor.dim and tensor.dim != shape.dim:
                message = f"{shaped(node, port)}, but the node gives {list(shape.dim)}"
                passed &= self._accepts(fault(shapes.OUTPUT_SHAPE, node, port, message))
                continue
            if shape.ragged_offset and not tensor.ragged_offset and (tensor.is_virtual or not tensor.stride):
                tensor.ragged_offset = shape.ragged_offset
                tensor.ragged_offset_multiplier = shape.ragged_offset_multiplier
                tensor.stride = ()
            tensor.dim = shape.dim
            tensor.stride = tensor.stride or shape.stride(shape.dim)
            tensor.data_type = tensor.data_type or shape.data_type
            passed &= self._settle(tensor, is_output=True)
        return passed

    def _settle(self, tensor: Tensor, *, is_output: bool = False) -> bool:
        """Give the tensor its type and check it, once, after the chain of its offsets."""
        sound, chain = self._sound, []
        link: Tensor | None = tensor
        while link is not None and link not in sound:
            chain.append(link)
            link = link.ragged_offset
        while chain:
            link = chain.pop()
            sound[link] = self._fill_type(link) and self._check_tensor(link, is_output and link is tensor)
        return sound[tensor]

    def _fill_type(self, tensor: Tensor) -> bool:
        if tensor._kept and tensor._kept.unknown.keys() & {"data_type", "reordering_type"}:
            return False
        if tensor.data_type is None:
            key = "intermediate_data_type" if tensor.is_virtual else "io_data_type"
            tensor.data_type = getattr(self._context, key) or (tensor.scalar.data_type if tensor.scalar else None)
            if tensor.data_type is None and key not in self._missing_defaults:
                self._missing_defaults.add(key)
                message = f"{label(tensor)} has no data_type, and the context has no {key}"
                self._accepts(tensors.MISSING_TYPE.at(tensor, ("data_type",), message))
        return tensor.data_type is not None

    def _check_tensor(self, tensor: Tensor, is_output: bool) -> bool:
        offsets, description = tensor.ragged_offset, (is_output, _description(tensor))
        if offsets is not None and not self._sound[offsets]:
            return False
        if description in self._sound_descriptions:
            return True
        found = (
            check_declared(tensor)
            or _check_has_shape(tensor)
            or (offsets and check_ragged(tensor, offsets))
            or check_filled(tensor, is_output=is_output)
        )
        if found is None:
            self._sound_descriptions.add(description)
        return found is None or self._accepts(found)

    def _check_in_context(self, node: Node) -> Findings:
        op, default = node.op, self._context.compute_data_type
        if op.lacks_compute_type():
            if default is not None:
                node.op = op.with_attributes(compute_data_type=default)
            elif isinstance(op, Computing) and op.needs_compute_type and "compute" not in self._missing_defaults:
                self._missing_defaults.add("compute")
                message = "it has no compute_data_type, and the context has none"
                return [fault(tensors.MISSING_TYPE, node, "compute_data_type", message)]
        return check_attention(node, self._context, self._backend_version) if op.is_attention else ()


def _merge_echoes(node: Node, findings: list[Finding]) -> list[Finding]:
    """Three or more errors of one rule on one node have one cause, such as a wrong X that every port is held to."""
    errors = [finding for finding in findings if finding.is_error and finding.subject is node]
    echoes = [finding for finding in errors[1:] if finding.rule is errors[0].rule]
    if len(echoes) < 2:
        return findings
    places = listing(list(dict.fromkeys(str(finding.path[-1]) for finding in echoes)))
    merged = replace(errors[0], message=f"{errors[0].message}; likewise {places}")
    return [merged if finding is errors[0] else finding for finding in findings if finding not in echoes]


def _fill_input(node: Node, port: str) -> None:
    tensor = node.inputs[port]
    if tensor.scalar is not None and tensor.dim in ((), (1,)):
        ranks = [len(other.dim) for other in node.inputs.values() if other.scalar is None]
        tensor.dim = tensor.stride = (1,) * max(1, 1, *ranks)
    elif not (tensor.dim and tensor.stride) and (default := node.op.input_default(node, port)):
        tensor.dim = tensor.dim or default.dim
        tensor.stride = tensor.stride or default.stride(tensor.dim)


def _check_has_shape(tensor: Tensor) -> Finding | None:
    if tensor.dim and tensor.stride:
        return None
    key = "stride" if tensor.dim else "dim"
    return tensors.MISSING_SHAPE.at(tensor, (key,), f"{label(tensor)} is an input, but its {key} is empty")


def _check_declared_ports(node: Node) -> Iterator[Finding]:
    op = node.op
    for side, ports, declared in (("inputs", node.inputs, op.inputs), ("outputs", node.outputs, op.outputs)):
        if declared.numbered:
            if gap := next((str(n) for n in range(len(ports) or 1) if str(n) not in ports), None):
                yield fault(structure.MISSING_PORT, node, side, f"its {side} are numbered from 0, but {gap} is missing")
        elif not declared.allowed.issuperset(ports):
            unknown = next(port for port in ports if port not in declared.allowed)
            message = f"it has no port {quote(unknown)}{did_you_mean(closest(unknown, declared.names))}"
            yield fault(structure.UNKNOWN_PORT, node, unknown, message)
        elif not all(map(ports.__contains__, declared.required)):
            yield from require(node, " ".join(declared.required), "its kind")


def _check_ragged_ports(node: Node) -> Findings:
    allowed = node.op.ragged_ports
    for side in (node.inputs, node.outputs):
        for port, tensor in side.items():
            if tensor.ragged_offset is not None and port not in allowed:
                message = f"{operand(node, port)} is ragged, which has no meaning on this port of {node.tag}"
                return [fault(ragged.NO_RAGGED_MEANING, node, port, message)]
    return ()
