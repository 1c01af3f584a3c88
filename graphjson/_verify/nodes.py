"""Verifying nodes one at a time, in dependency order, and filling in their tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir.graph import Context, Graph
from graphjson._ir.op import Computing, Findings, Inferred, Node, Op, fault, shaped
from graphjson._ir.tensor import Tensor, label
from graphjson._ops import Opaque
from graphjson._verify.attention import check_attention
from graphjson._verify.ragged import check_ragged
from graphjson._verify.stages import Step, stages_of
from graphjson._verify.tensors import check_declared, check_filled


def _description(t: Tensor) -> tuple[Any, ...]:
    """All that the checks read of a tensor. Inference fills in the first five."""
    return (
        t.dim, t.stride, t.data_type, t.ragged_offset, t.ragged_offset_multiplier,
        t.is_virtual, t.is_pass_by_value, t.reordering_type, t.scalar, t.alignment,
    )  # fmt: skip


class _Outcome(NamedTuple):
    """What verifying a faultless node did: its op afterwards, and the fields given to the tensor at each position."""

    op: Op
    filled: list[tuple[int, tuple[Any, ...]]]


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
        linked = [*node.inputs.values(), *node.outputs.values()]
        situation: list[object] = [id(op), *node.inputs, None, *node.outputs]
        for tensor in linked:
            situation.append(sound.get(tensor))
            situation.append(_description(tensor))
        if (outcome := self._outcomes.get(key := tuple(situation))) is not None:
            node.op, filled = outcome
            for position, values in filled:
                t = linked[position]
                t.dim, t.stride, t.data_type, t.ragged_offset, t.ragged_offset_multiplier = values
            for tensor in linked:
                sound[tensor] = True
            return []
        before = list(map(_description, linked))
        if not self._verify_anew(node) and not self.skipped_any:
            after = enumerate(map(_description, linked))
            self._outcomes[key] = _Outcome(node.op, [(at, now[:5]) for at, now in after if now != before[at]])
        return self._found

    def verify_unused(self, graph: Graph) -> list[Finding]:
        self._found = []
        for tensor in graph._declared:
            if tensor.dim and tensor.stride:
                self._settle(tensor)
        return self._found

    def _verify_anew(self, node: Node) -> list[Finding]:
        self._found = []
        if type(node.op) is Opaque or not self._passes_every_stage(node):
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
        stages = stages_of(type(node.op))
        return (
            self._passes(node, stages.check_ports)
            and self._settle_inputs(node)
            and self._passes(node, stages.check)
            and self._settle_outputs(node, stages.infer)
            and self._passes(node, stages.check_outputs)
            and self._passes(node, [(self._check_in_context, None)])
        )

    def _passes(self, node: Node, steps: list[Step]) -> bool:
        """Run the checks until one finds an error."""
        passed = True
        for check, ports in steps:
            if ports is None or not (ports.isdisjoint(node.inputs) and ports.isdisjoint(node.outputs)):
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
        passed, sound = True, self._sound
        for port, tensor in node.inputs.items():
            if tensor not in sound:
                if tensor.scalar is not None or not (tensor.dim and tensor.stride):
                    _fill_input(node, port)
                self._settle(tensor)
            passed &= sound[tensor]
        for tensor in node.peer_stats:
            passed &= self._settle(tensor)
        for tensor in node.outputs.values():
            passed &= sound.get(tensor, True) and ((found := check_declared(tensor)) is None or self._accepts(found))
        return passed

    def _settle_outputs(self, node: Node, sources: list[Callable[[Node], Mapping[str, Inferred]]]) -> bool:
        passed = True
        inferred: dict[str, Inferred] = {}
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
            if tensor.data_type is None and getattr(self._context, _default_key(tensor)) is None:
                tensor.data_type = shape.fallback_type
            passed &= self._settle(tensor, is_output=True)
        return passed

    def _settle(self, tensor: Tensor, *, is_output: bool = False) -> bool:
        """Give the tensor its type and check it, once, after the chain of its offsets."""
        sound, offsets = self._sound, tensor.ragged_offset
        if tensor in sound:
            return sound[tensor]
        chain = []
        while offsets is not None and offsets not in sound:
            chain.append(offsets)
            offsets = offsets.ragged_offset
        while chain:
            self._settle(chain.pop())
        is_sound = sound[tensor] = self._fill_type(tensor) and self._check_tensor(tensor, is_output)
        return is_sound

    def _fill_type(self, tensor: Tensor) -> bool:
        if tensor._kept and tensor._kept.unknown.keys() & {"data_type", "reordering_type"}:
            return False
        if tensor.data_type is None:
            key = _default_key(tensor)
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


def _default_key(tensor: Tensor) -> str:
    """The key under which the context has the tensor's default type."""
    return "intermediate_data_type" if tensor.is_virtual else "io_data_type"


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
