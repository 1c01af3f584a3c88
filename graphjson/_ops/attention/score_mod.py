"""Attention with a `score_mod` callback.

cudnn-frontend writes nothing for a callback, and its reader drops a key that it does not know. So these kinds have
tags of their own, which it refuses. Each is a subclass of the plain kind, and so has its checks and its known bugs.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, cast

from graphjson._diagnostics import quote
from graphjson._diagnostics.rules import attention, shapes, structure
from graphjson._ir import Findings, Node, Ports, Role, Tensor, Uses, connected, element_count, present, report, shaped
from graphjson._ir.attributes import attribute
from graphjson._ir.node import require
from graphjson._ir.op import Option
from graphjson._ir.ports import Axes
from graphjson._ops.attention import Attention, Sdpa, SdpaBackward, SdpaFp8, attention_of, length_port
from graphjson._ops.attention.ports import CAPTURES, KEYS, QUERIES
from graphjson._ops.attention.steps import (
    ARGUMENTS,
    MOST_STEPS,
    Ends,
    ScoreStep,
    Steps,
    as_node,
    entry_of,
    op_of,
    outline,
    step_name,
)
from graphjson._ops.pointwise import ARITY, OUT_0

LOST = "a score_mod callback that the document does not hold"
_RESTORE = "Save the graph with graphjson.from_pygraph or graphjson.capture, or build it with score_mod=."


class ScoreModAttention(Attention):
    """Holds what the kinds with a callback share. Lengths bound the sequences even where padding_mask is false."""

    has_score_mod = True
    plain: ClassVar[type[Attention]]

    score_mod: Steps | None = attribute("The steps from the scaled scores to the new ones; null if they are lost.", ())

    def bodies(self) -> dict[str, tuple[ScoreStep, ...]]:
        """Returns the steps of each of the kind's callbacks."""
        return {key: vars(self)[key] or () for key in ARGUMENTS if key in vars(self)}

    def named_steps(self) -> Iterator[tuple[str, str, ScoreStep]]:
        """Yields each step with its attribute and the name of its result. The numbers run on through both callbacks."""
        steps = ((key, step) for key, body in self.bodies().items() for step in body)
        return ((key, step_name(number), step) for number, (key, step) in enumerate(steps))

    def has_lost_score_mod(self) -> bool:
        return self.score_mod is None

    def written_attributes(self) -> dict[str, object]:
        return vars(self) | {key: list(map(entry_of, body)) for key, body in self.bodies().items() if body}

    def effective_attributes(self) -> dict[str, object]:
        attributes = super().effective_attributes()
        for key in self.bodies():
            attributes[key] = tuple(f"{name} = {step}" for own, name, step in self.named_steps() if own == key)
        return attributes | ({"score_mod": "lost"} if self.has_lost_score_mod() else {})

    def depends_on_position(self) -> bool:
        return super().depends_on_position() or any(step.mode == "GEN_INDEX" for *_, step in self.named_steps())

    def options(self) -> list[Option]:
        return [Option("the score_mod", CAPTURES, dict.fromkeys(self.bodies(), ())), *super().options()]

    def axes(self, node: Node) -> Mapping[str, Axes]:
        return {**super().axes(node), **{port: () for port, t in present(node, *CAPTURES) if len(t.dim) != 4}}

    def check_ports(self, node: Node) -> Findings:
        yield from super().check_ports(node)
        if not self.padding_mask and (lengths := connected(node, Role.LENGTHS)):
            yield from require(node, (length_port(node, QUERIES), length_port(node, KEYS)), lengths[0][0])
        if self.has_lost_score_mod():
            yield report(shapes.NOT_CHECKABLE, node, "score_mod", f"it had {LOST}, so it cannot run", _RESTORE)
        elif fault := next(self._check_steps(node), None):
            yield report(attention.SCORE_MOD_STEPS, node, *fault)
        elif unread := self._unread(node):
            yield report(structure.UNEXPECTED_PORT, node, unread[0], f"no step reads {unread[0]}")

    def _unread(self, node: Node) -> list[str]:
        read = {name for *_, step in self.named_steps() for name in step.operands}
        return [port for port, _ in present(node, *CAPTURES) if port not in read]

    def _check_steps(self, node: Node) -> Iterator[tuple[str, str]]:
        steps = list(self.named_steps())
        if len(steps) > MOST_STEPS:
            yield "score_mod", f"it has {len(steps):,} steps, and the limit is {MOST_STEPS}"
        known = {"scores", *(port for port, _ in present(node, *CAPTURES))}
        for key, name, step in steps:
            known.add(ARGUMENTS[key])
            if len(step.operands) != ARITY[step.mode]:
                yield key, f"{name} has {len(step.operands)} operands, but {step.mode} takes {ARITY[step.mode]}"
            for unknown in (each for each in step.operands if each not in known):
                yield key, f"{name} reads {quote(unknown)}, which is no argument, Capture port or earlier step"
            if step.mode == "GEN_INDEX" and op_of(step).axis not in range(4):
                yield key, f"{name} needs an axis from 0 to 3"
            known.add(name)
        read = {operand for *_, step in steps for operand in step.operands}
        results = {key: name for key, name, _ in steps}.values()
        for key, name, _ in steps:
            if name not in read and name not in results:
                yield key, f"nothing reads {name}, and only the last step is the result"

    def check(self, node: Node) -> Findings:
        found = list(super().check(node))
        for port, tensor in present(node, *CAPTURES):
            if len(tensor.dim) != 4 and element_count(tensor) > 1:
                message = f"{shaped(node, port)}, but what a callback reads must have rank 4 or one element"
                found.append(report(shapes.OPERAND_RANK, node, port, message, "Add axes of extent 1."))
        for key, callback in ({} if found else inline(node)).items():
            if (dim := callback.result.dim) != callback.argument.dim:
                message = f"{key} gives dim {list(dim)}, but the scores have {list(callback.argument.dim)}"
                found.append(report(attention.SCORE_MOD_STEPS, node, key, message))
        return found


def _capturing(plain: type[Attention]) -> Ports:
    return Ports(*plain.inputs.required, optional=(*plain.inputs.optional, *CAPTURES))


class SdpaScoreMod(ScoreModAttention, Sdpa):
    """SDPA whose scaled scores pass through the steps of score_mod, before Bias and the masks."""

    tag = "SDPA_SCORE_MOD"
    plain = Sdpa
    inputs = _capturing(Sdpa)


class SdpaFp8ScoreMod(ScoreModAttention, SdpaFp8):
    """SDPA_FP8_FWD whose scaled and descaled scores pass through the steps of score_mod, before the masks."""

    tag = "SDPA_FP8_SCORE_MOD"
    plain = SdpaFp8
    inputs = _capturing(SdpaFp8)


class SdpaScoreModBackward(ScoreModAttention, SdpaBackward):
    """The gradients of SDPA_SCORE_MOD. Nothing is differentiated: score_mod_bprop gives the scores' gradient."""

    tag = "SDPA_SCORE_MOD_BWD"
    plain = SdpaBackward
    inputs = _capturing(SdpaBackward)

    score_mod_bprop: Steps = attribute("The steps from the new scores' gradient to that of the scaled scores.", ())


#: The kind with a callback, for each plain kind to which cudnn-frontend can give one.
WITH_SCORE_MOD = {kind.plain.tag: kind for kind in (SdpaScoreMod, SdpaFp8ScoreMod, SdpaScoreModBackward)}


def may_hide_callback(node: Node) -> bool:
    """Returns whether cudnn-frontend would write this very node for attention with a callback."""
    if node.tag not in WITH_SCORE_MOD:
        return False
    op = attention_of(node)
    # Backward, the frontend may itself have added the padding mask.
    has_mask = op.left_bound is not None or op.right_bound is not None or (op.padding_mask and not op.is_backward)
    return op.is_fp8 or not (has_mask or op.has_alibi())


def score_mod_of(node: Node) -> ScoreModAttention:
    """Returns the op of a node that is known to have a callback, with its type."""
    assert node.op.has_score_mod
    return cast("ScoreModAttention", node.op)


class Inlined(NamedTuple):
    """A callback that is spelt out as nodes. The backward one may read the forward one's tensors."""

    argument: Tensor
    nodes: list[Node]
    result: Tensor


def inline(node: Node) -> dict[str, Inlined]:
    """Returns the callbacks of a node whose steps are valid, by attribute. They capture its own tensors."""
    op = score_mod_of(node)
    tensors, callbacks = dict(node.inputs), {}
    for key in op.bodies():
        tensors[ARGUMENTS[key]] = argument = Tensor(op.sizes(node)[:4], data_type="FLOAT", is_virtual=True)
        nodes = []
        for name, step in ((name, step) for own, name, step in op.named_steps() if own == key):
            nodes.append(as_node(op_of(step), [tensors[each] for each in step.operands], step.data_type))
            tensors[name] = nodes[-1][OUT_0]
        callbacks[key] = Inlined(argument, nodes, nodes[-1][OUT_0] if nodes else argument)
    return callbacks


def with_callbacks(node: Node, callbacks: Mapping[str, Ends], producer: Callable[[Tensor], Node | None]) -> Node:
    """Returns a copy of an attention node that has these callbacks and no others. Raises NotSteps."""
    bodies, captures = outline(callbacks, producer)
    return _as_kind(node, WITH_SCORE_MOD[_plain(node).tag], bodies, captures)


def in_usual_order(node: Node) -> Node:
    """Returns a copy of a valid node with its steps and captures numbered as `with_callbacks` numbers them."""
    callbacks = inline(node)
    uses = Uses([step for callback in callbacks.values() for step in callback.nodes])
    return with_callbacks(node, {key: Ends(c.argument, c.result) for key, c in callbacks.items()}, uses.producer)


def with_lost_callback(node: Node) -> Node:
    """Returns a copy of an attention node that is marked as having had a callback, so that it never runs."""
    return _as_kind(node, WITH_SCORE_MOD[_plain(node).tag], {"score_mod": None}, {})


def without_callbacks(node: Node) -> Node:
    return _as_kind(node, _plain(node), {"padding_mask": bool(connected(node, Role.LENGTHS))}, {})


def _plain(node: Node) -> type[Attention]:
    return score_mod_of(node).plain if node.op.has_score_mod else type(attention_of(node))


def _as_kind(node: Node, kind: type[Attention], changes: Mapping[str, Any], captures: dict[str, Tensor]) -> Node:
    kept = {name: value for name, value in node.op if name in node.op.model_fields_set and name not in ARGUMENTS}
    inputs = {port: tensor for port, tensor in node.inputs.items() if port not in CAPTURES} | captures
    return Node(kind.model_construct(**kept | dict(changes)), inputs, node.outputs, node.name, (), node._extra)
