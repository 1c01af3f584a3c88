"""Verifies nodes one at a time, in dependency order, and fills in their tensors."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir import Context, Node, Op, Tensor, label, report, shaped
from graphjson._ir.node import set_attributes
from graphjson._ir.op import StageMethod, infer_outputs, methods_of
from graphjson._ops.rope import Rotation
from graphjson._verify.advice import InferredLayouts, check_frequencies
from graphjson._verify.attention import check_attention
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.ports import traits_of
from graphjson._verify.ragged import check_ragged
from graphjson._verify.tensors import check_declared, check_filled


@cache
def _stages(kind: type[Op]) -> list[list[StageMethod]]:
    return [methods_of(stage, traits_of(kind), kind) for stage in ("check_ports", "check", "check_outputs")]


class Verifier:
    """Checks a node only against tensors that have passed their own checks, so that one mistake gives one finding."""

    def __init__(self, context: Context, rejected: Iterable[Tensor] = ()) -> None:
        self._context = context
        self._layouts = InferredLayouts()
        #: Whether each tensor seen so far is filled in and free of errors.
        self._verified: dict[Tensor, bool] = dict.fromkeys(rejected, False)
        self._found: list[Finding] = []
        self._missing_defaults: set[str] = set()
        #: The nodes that have passed every stage.
        self.passed: list[Node] = []
        self.facts: dict[Node, AttentionFacts] = {}

    def is_verified(self, tensor: Tensor) -> bool:
        return self._verified.get(tensor, False)

    def verify(self, node: Node) -> list[Finding]:
        """Checks a node whose producers have been verified, and fills in its tensors and its compute type."""
        self._found = []
        if node.op.is_known and self._passes_every_stage(node):
            self.passed.append(node)
        else:
            self._found = _merge_repeats(node, self._found)
            inherits = any(tensor.ragged_offset for tensor in node.inputs.values())
            for tensor in node.outputs.values():
                if tensor.dim and tensor.stride and tensor.data_type and not inherits:
                    self._verify_tensor(tensor, is_output=True)
                else:
                    self._verified.setdefault(tensor, False)
        return self._found

    def verify_unused(self, tensors: Iterable[Tensor]) -> list[Finding]:
        self._found = []
        for tensor in tensors:
            if tensor.dim and tensor.stride:
                self._verify_tensor(tensor)
        return self._found

    def _passes_every_stage(self, node: Node) -> bool:
        of_ports, of_inputs, of_outputs = _stages(type(node.op))
        return (
            self._passes(node, of_ports)
            and self._verify_inputs(node)
            and self._passes(node, of_inputs)
            and self._infer_outputs(node)
            and self._passes(node, of_outputs)
            and self._passes_in_context(node)
        )

    def _passes(self, node: Node, checks: list[StageMethod]) -> bool:
        """Runs the checks until one finds an error."""
        passed = True
        for check, trait in checks:
            for finding in check(trait or node.op, node):
                passed &= self._accepts(finding)
            if not passed:
                break
        return passed

    def _accepts(self, finding: Finding) -> bool:
        """Records the finding. An error also rejects the tensor that it is about."""
        self._found.append(finding)
        if finding.is_error:
            subject, path = finding.subject, finding.path
            if isinstance(subject, Tensor):
                self._verified[subject] = False
            elif isinstance(subject, Node) and len(path) == 2:
                self._verified[getattr(subject, str(path[0]))[path[1]]] = False
        return not finding.is_error

    def _verify_inputs(self, node: Node) -> bool:
        passed, verified = True, self._verified
        for port, tensor in node.inputs.items():
            if tensor not in verified:
                if tensor.scalar is not None or not (tensor.dim and tensor.stride):
                    _fill_input(node, port)
                self._verify_tensor(tensor)
            passed &= verified[tensor]
        for tensor in node.peer_stats:
            passed &= self._verify_tensor(tensor)
        for tensor in node.outputs.values():
            passed &= verified.get(tensor, True) and ((found := check_declared(tensor)) is None or self._accepts(found))
        return passed

    def _infer_outputs(self, node: Node) -> bool:
        passed, inferred = True, infer_outputs(node)
        for port, tensor in node.outputs.items():
            shape = inferred[port]
            if tensor.dim and tensor.dim != shape.dim:
                message = f"{shaped(node, port)}, but the node gives {list(shape.dim)}"
                passed &= self._accepts(report(shapes.OUTPUT_SHAPE, node, port, message))
                continue
            if shape.ragged_offset and not tensor.ragged_offset and (tensor.is_virtual or not tensor.stride):
                tensor.ragged_offset = shape.ragged_offset
                tensor.ragged_offset_multiplier = shape.ragged_offset_multiplier
                tensor.stride = ()
            if tensor.dim and tensor.stride and tensor.data_type:
                passed &= self._verify_tensor(tensor, is_output=True, has_passed_as_declared=True)
                continue
            tensor.dim, had_strides = shape.dim, bool(tensor.stride)
            tensor.stride = tensor.stride or shape.stride(shape.dim)
            tensor.data_type = tensor.data_type or shape.data_type
            if tensor.data_type is None and getattr(self._context, _default_key(tensor)) is None:
                tensor.data_type = shape.fallback_type
            passed &= self._verify_tensor(tensor, is_output=True)
            if passed and not had_strides:
                self._found += self._layouts.check(node, port)
        return passed

    def _verify_tensor(self, tensor: Tensor, *, is_output: bool = False, has_passed_as_declared: bool = False) -> bool:
        """Gives the tensor its type and checks it, once, after the chain of its offsets."""
        verified, offsets = self._verified, tensor.ragged_offset
        if tensor in verified:
            return verified[tensor]
        passed = offsets is None or self._verify_offsets(offsets)
        if tensor.data_type is None or tensor._extra:
            passed &= self._fill_type(tensor)
        if passed and (
            found := (None if has_passed_as_declared else check_declared(tensor))
            or (None if tensor.dim and tensor.stride else _missing_shape(tensor))
            or (offsets and check_ragged(tensor, offsets))
            or check_filled(tensor, is_output=is_output)
        ):
            passed = self._accepts(found)
        verified[tensor] = passed
        return passed

    def _verify_offsets(self, offsets: Tensor) -> bool:
        """Starts at the far end of the chain, which may be too long for recursion."""
        chain: list[Tensor] = []
        link: Tensor | None = offsets
        while link is not None and link not in self._verified:
            chain.append(link)
            link = link.ragged_offset
        for link in reversed(chain):
            self._verify_tensor(link)
        return self._verified[offsets]

    def _fill_type(self, tensor: Tensor) -> bool:
        if tensor._extra and tensor._extra.unknown.keys() & {"data_type", "reordering_type"}:
            return False
        if tensor.data_type is None:
            key = _default_key(tensor)
            tensor.data_type = getattr(self._context, key) or (tensor.scalar.data_type if tensor.scalar else None)
            if tensor.data_type is None and key not in self._missing_defaults:
                self._missing_defaults.add(key)
                message = f"{label(tensor)} has no data_type, and the context has no {key}"
                self._accepts(tensors.MISSING_TYPE.at(tensor, ("data_type",), message))
        return tensor.data_type is not None

    def _passes_in_context(self, node: Node) -> bool:
        op, default = node.op, self._context.compute_data_type
        if op.lacks_compute_type():
            if default is not None:
                set_attributes(node, compute_data_type=default)
            elif op.needs_compute_type and "compute" not in self._missing_defaults:
                self._missing_defaults.add("compute")
                message = "it has no compute_data_type, and the context has none"
                return self._accepts(report(tensors.MISSING_TYPE, node, "compute_data_type", message))
        if op.is_attention:
            facts = self.facts[node] = AttentionFacts(node)
            verdicts = [self._accepts(finding) for finding in check_attention(facts, self._context)]
            return all(verdicts)
        if isinstance(op, Rotation):
            self._found += check_frequencies(op, node)
        return True


def _default_key(tensor: Tensor) -> str:
    """Returns the key under which the context has the tensor's default type."""
    return "intermediate_data_type" if tensor.is_virtual else "io_data_type"


def _merge_repeats(node: Node, findings: list[Finding]) -> list[Finding]:
    """Merges three or more errors of one rule on one node. They have one cause, such as a wrong X."""
    errors = [finding for finding in findings if finding.is_error and finding.subject is node]
    repeats = [finding for finding in errors[1:] if finding.rule is errors[0].rule]
    if len(repeats) < 2:
        return findings
    places = listing(list(dict.fromkeys(str(finding.path[-1]) for finding in repeats)))
    merged = replace(errors[0], message=f"{errors[0].message}; likewise {places}")
    return [merged if finding is errors[0] else finding for finding in findings if finding not in repeats]


def _fill_input(node: Node, port: str) -> None:
    tensor = node.inputs[port]
    if tensor.scalar is not None and tensor.dim in ((), (1,)):
        ranks = [len(other.dim) for other in node.inputs.values() if other.scalar is None]
        tensor.dim = tensor.stride = (1,) * max([1, *ranks])
    elif not (tensor.dim and tensor.stride) and (default := node.op.input_default(node, port)):
        tensor.dim = tensor.dim or default.dim
        tensor.stride = tensor.stride or default.stride(tensor.dim)


def _missing_shape(tensor: Tensor) -> Finding:
    key = "stride" if tensor.dim else "dim"
    return tensors.MISSING_SHAPE.at(tensor, (key,), f"{label(tensor)} is an input, but its {key} is empty")
