"""Finds the tensor to change when a node's tensors disagree, whichever check noticed.

A check compares two tensors and reports the second, which need not be the wrong one. So each small repair is tried on
a copy of the graph, and the one that mends it by changing the fewest tensors names the cause.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphjson._diagnostics import Finding, abridged, listing
from graphjson._diagnostics.rules import attention, ragged, shapes, tensors
from graphjson._ir import Context, Node, Tensor, label, operand, report, tensors_of, title
from graphjson._ir.graph import with_offsets
from graphjson._ir.node import node_over, set_attributes
from graphjson._ir.ports import Axis
from graphjson._ir.strides import axis_order, packed
from graphjson._ir.tensor import ownerless_copy
from graphjson._verify.nodes import Verifier
from graphjson._verify.ragged import check_shared_offsets
from graphjson._verify.repairs import (
    Agreement,
    Repair,
    named_axes,
    offset_repairs,
    shape_repairs,
    type_repairs,
    would_be_packed,
)
from graphjson._verify.tensors import check_declared

#: How many tensors and nodes all the trials for one graph may check together.
_BUDGET = 50_000
_MOST_LISTED = 6
_OVERLAPS = (tensors.INPUT_OVERLAP, tensors.OUTPUT_OVERLAP)
_OF_OFFSETS = (ragged.OFFSETS_SHARED_WRONGLY, ragged.MIXED_RAGGEDNESS)
_OF_SHAPES = (
    shapes.OPERAND_SHAPES, shapes.OUTPUT_SHAPE, shapes.OPERAND_RANK, attention.ATTENTION_SHAPES, ragged.OFFSETS_SHAPE,
    ragged.MIXED_RAGGEDNESS, ragged.NO_RAGGED_MEANING, ragged.RAGGED_LAYOUT, *_OVERLAPS,
)  # fmt: skip
_DISAGREEMENTS = frozenset({*_OF_SHAPES, *_OF_OFFSETS, shapes.OPERAND_TYPE})
#: Attributes that shape a node's results, and for which no repair is proposed.
_SHAPING = ("slices", "permutation", "block_size", "reduction_dims")


def blame(
    findings: list[Finding], nodes: Sequence[Node], context: Context, originals: Mapping[Any, Any] | None = None
) -> list[Finding]:
    """Replaces the errors that one repair mends by one error, whose help gives that repair.

    The nodes have been through the verifier. `originals` gives each tensor as it was before that filled it in.
    """
    if nodes and (errors := [finding for finding in findings if finding.rule in _DISAGREEMENTS and finding.is_error]):
        inquiry = _Inquiry(nodes, context, originals or {})
        for error in errors:
            if inquiry.spend() and error in findings:
                findings = inquiry.settle(error, findings)
    return findings


class _Outcome(NamedTuple):
    repair: Repair
    #: The messages of the errors that are left.
    errors: set[str]
    #: The other tensors that agree with the first changed extent, after the change.
    witnesses: list[Tensor]


class _Inquiry:
    def __init__(self, nodes: Sequence[Node], context: Context, originals: Mapping[Any, Any]) -> None:
        self._nodes, self._context = nodes, context
        table = with_offsets(tensor for node in nodes for tensor in (*tensors_of(node), *node.peer_stats))
        self._originals: dict[Tensor, Tensor] = {tensor: originals.get(tensor, tensor) for tensor in table}
        self._declared = {tensor for tensor, original in self._originals.items() if original.dim}
        self._trials_left = _BUDGET // (len(table) + len(nodes))
        if self._trials_left and any(map(check_declared, table)):
            self._trials_left = 0  # no arithmetic on such a shape means anything
        self._agreement = Agreement(nodes if self._trials_left else (), self._declared)

    def spend(self) -> bool:
        """Pays for one pass over the graph, and returns whether the budget allows it."""
        self._trials_left -= 1
        return self._trials_left >= 0

    def settle(self, error: Finding, findings: list[Finding]) -> list[Finding]:
        accused = _accused(error)
        others = {finding.message for finding in findings if finding.is_error} - {error.message}
        if accused and error.rule in _OVERLAPS:
            restriding: Repair = {accused: {"stride": packed(accused.dim, axis_order(accused.stride))}}
            if self._try(restriding, others):
                return findings  # only the strides are wrong
        scene = self._scene(error)
        proposed = (
            {subject: repair[subject] for subject in (*tensors_of(node), *repair) if subject in repair}  # Q before O
            for node in scene
            for repair in self._repairs(error, node)
        )
        repairs = sorted({_identity(repair): repair for repair in proposed}.values(), key=len)
        outcomes: list[_Outcome] = []
        for repair in repairs:
            if any(not found.errors and len(found.repair) < len(repair) for found in outcomes):
                break
            if not self.spend():
                return findings  # a repair that was not tried may be the better one
            if (outcome := self._try(repair, others)) and (len(repair) == 1 or len(repair) <= len(outcome.witnesses)):
                outcomes.append(outcome)
        # An error that is gone with no repair comes from a tensor that no node has, and so no trial sees it.
        if not outcomes or self._try({}, others):
            return findings
        best = _best(outcomes, accused)
        verdict = _verdict(
            error, best, next((n for n in scene if best[0].repair.keys() & {n, *tensors_of(n)}), scene[0])
        )
        kept = (f for f in findings if f is error or not f.is_error or f.message in best[0].errors)
        return [verdict if finding is error else finding for finding in kept]

    def _scene(self, error: Finding) -> list[Node]:
        """Returns the node that an error is about, or those that use its tensor or the same offsets."""
        if isinstance(error.subject, Node):
            return [error.subject]
        involved = {error.subject, getattr(error.subject, "ragged_offset", None)} - {None}
        return [node for node in self._nodes if node.op.is_known and involved & with_offsets(tensors_of(node)).keys()]

    def _repairs(self, error: Finding, node: Node) -> Iterator[Repair]:
        if error.rule in _OF_SHAPES:
            yield from shape_repairs(node, _accused(error), self._agreement, self._declared)
        if error.rule in _OF_OFFSETS:
            yield from offset_repairs(node)
        if error.rule is shapes.OPERAND_TYPE:
            yield from type_repairs(node)

    def _try(self, repair: Repair, tolerated: set[str]) -> _Outcome | None:
        """Verifies a repaired copy of the graph. Returns None if it has an error that is not among the tolerated."""
        copies = {tensor: self._unfilled(tensor, repair.get(tensor, {})) for tensor in self._originals}
        for copy in copies.values():
            copy.ragged_offset = copy.ragged_offset and copies[copy.ragged_offset]
        verifier, nodes, errors = Verifier(self._context), [], set()
        for node in self._nodes:
            nodes.append(node_over(node, copies))
            if node in repair:
                set_attributes(nodes[-1], **repair[node])
            errors |= {finding.message for finding in verifier.verify(nodes[-1]) if finding.is_error}
            if errors - tolerated:
                return None
        errors |= {finding.message for finding in check_shared_offsets(filter(verifier.is_verified, copies.values()))}
        if errors - tolerated:
            return None
        first, witnesses = next(iter(repair), None), []
        if isinstance(first, Tensor) and len(axes := _changed_axes(first, repair)) == 1:
            sources = {copies[tensor]: tensor for tensor in self._declared}
            agreeing = Agreement(nodes, sources).moved((copies[first], axes[0]), 0)
            witnesses = [sources[copy] for copy, _ in agreeing if sources[copy] not in repair]
        return _Outcome(repair, errors, list(dict.fromkeys(witnesses)))

    def _unfilled(self, tensor: Tensor, changes: Mapping[str, Any]) -> Tensor:
        copy, original = ownerless_copy(tensor), self._originals[tensor]
        copy.dim, copy.stride = copy.dim if original.dim else (), copy.stride if original.stride else ()
        copy.data_type = original.data_type
        if not original.ragged_offset:
            copy.ragged_offset, copy.ragged_offset_multiplier = None, original.ragged_offset_multiplier
        for key, value in changes.items():
            setattr(copy, key, value)
        return copy


def _identity(repair: Repair) -> frozenset[object]:
    return frozenset((subject, *changes.items()) for subject, changes in repair.items())


def _accused(error: Finding) -> Tensor | None:
    subject, path = error.subject, error.path
    if isinstance(subject, Node):
        return subject[str(path[1])] if len(path) == 2 else None
    return subject if isinstance(subject, Tensor) else None


def _changed_axes(tensor: Tensor, repair: Repair) -> list[int]:
    dim = repair[tensor].get("dim", ())
    return [axis for axis, extent in enumerate(dim) if len(dim) == len(tensor.dim) and extent != tensor.dim[axis]]


def _suits_strides(repair: Repair) -> bool:
    """Returns whether the strides were made for the new extents, and so bear witness against the old ones."""
    return all(
        isinstance(tensor, Tensor) and changes.get("stride") == tensor.stride
        and would_be_packed(tensor, changes["dim"]) and not would_be_packed(tensor, tensor.dim)
        for tensor, changes in repair.items()
    )  # fmt: skip


def _best(outcomes: list[_Outcome], accused: Tensor | None) -> list[_Outcome]:
    """Returns the best repair of each set of tensors that may equally well be the wrong one."""

    def cost(outcome: _Outcome) -> tuple[int, int, bool]:
        return len(outcome.errors), len(outcome.repair), not _suits_strides(outcome.repair)

    least, tied = min(map(cost, outcomes)), dict[object, _Outcome]()
    for outcome in outcomes:
        if cost(outcome) == least:
            tied.setdefault(frozenset((s, *new) for s, new in outcome.repair.items()), outcome)
    return sorted(tied.values(), key=lambda outcome: accused not in outcome.repair)


def _port(node: Node, tensor: Tensor) -> str | None:
    return next((port for port, held in (node.inputs | node.outputs).items() if held is tensor), None)


def _name(node: Node, tensor: Tensor) -> str:
    return operand(node, port) if (port := _port(node, tensor)) else label(tensor)


def _shown(value: object) -> object:
    return label(value) if isinstance(value, Tensor) else list(value) if isinstance(value, tuple) else value


def _instruction(node: Node, repair: Repair) -> str:
    parts = []
    for subject, changes in repair.items():
        if isinstance(subject, Node):
            return f"set {listing([f'{key} to {list(values)}' for key, values in changes.items()])}"
        # The strides are always given, since the document may hold them in another form than the verifier saw.
        shown = [key for key, value in changes.items() if value != getattr(subject, key) or (key == "stride" and value)]
        fields = [f"{key} {_shown(changes[key])}" for key in shown]
        parts.append(f"{_name(node, subject)} {listing(fields)}")
    return f"give {', and '.join(parts)}"


def _verdict(error: Finding, best: list[_Outcome], node: Node) -> Finding:
    repair = best[0].repair
    first, *alternatives = (_instruction(node, outcome.repair) for outcome in best[:_MOST_LISTED])
    help = f"{first[0].upper()}{first[1:]}." + "".join(f" Or {alternative}." for alternative in alternatives)
    help += f" Or change one of {len(best) - _MOST_LISTED} other tensors." if best[_MOST_LISTED:] else ""
    help += " The graph does not tell which is wrong." if alternatives else ""
    if error.rule in _OF_SHAPES and (shaping := [name for name in _SHAPING if getattr(node.op, name, None)]):
        help += f" If the shapes are right, correct {listing(shaping)}."
    culprit = next(iter(repair))
    is_as_reported = bool(alternatives) or (_accused(error) in repair and len(repair) == 1)
    if isinstance(culprit, Node) or (is_as_reported and error.rule not in _OVERLAPS):
        return replace(error, help=help)

    key = next(key for key, value in repair[culprit].items() if value != getattr(culprit, key))
    rule, port, symptom = error.rule, _port(node, culprit), error.message.removeprefix(f"{title(node)}: ")
    if key != "dim":
        message = f"{_name(node, culprit)} differs from the other tensors in its {key}: {symptom}"
    else:
        message = _outvoted(node, culprit, best[0])
        if len(best[0].witnesses) < 2 and error.rule not in _OVERLAPS:
            message += f": {symptom}"
        if len(repair[culprit]["dim"]) != len(culprit.dim):
            rule = shapes.OPERAND_RANK
        elif port in node.outputs:
            rule = shapes.OUTPUT_SHAPE
        else:
            rule = attention.ATTENTION_SHAPES if node.op.is_attention else shapes.OPERAND_SHAPES
    return (
        report(rule, node, port, message, help) if port else rule.at(culprit, ("dim",) * (key == "dim"), message, help)
    )


def _outvoted(node: Node, culprit: Tensor, outcome: _Outcome) -> str:
    wrong = listing([f"{_name(node, t)} has dim {list(t.dim)}" for t in outcome.repair if isinstance(t, Tensor)])
    dim = outcome.repair[culprit]["dim"]
    if len(outcome.witnesses) < 2:
        return f"{wrong}, but the rest of the graph calls for {list(dim)}"
    (position,) = _changed_axes(culprit, outcome.repair)
    axis = dict(named_axes(node)).get((culprit, position))
    meaning = f" ({axis.name.replace('_', ' ')})" if isinstance(axis, Axis) and axis.name[0].isalpha() else ""
    witnesses = abridged([_port(node, tensor) or label(tensor) for tensor in outcome.witnesses], _MOST_LISTED)
    return f"{wrong}, but {listing(witnesses)} agree on {dim[position]} for axis {position}{meaning}"
