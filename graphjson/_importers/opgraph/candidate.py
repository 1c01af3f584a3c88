"""Collects the ports and attributes of the SDPA node that may replace the operations of attention."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphjson._importers.opgraph import scores as features
from graphjson._importers.opgraph.attention_ops import LENGTHS
from graphjson._importers.opgraph.patterns import Bindings, Matcher, call, swap_last
from graphjson._importers.opgraph.scores import ScorePath
from graphjson._importers.opgraph.summary import AttentionSummary, summary_of
from graphjson._ir import DataType, Node, Op, Role, Tensor, Uses, label, tensors_of
from graphjson._ir.dtypes import FP8
from graphjson._ir.scalars import Float32
from graphjson._ops.attention import ports
from graphjson._ops.attention.score_mod import WITH_SCORE_MOD, with_callbacks
from graphjson._ops.attention.steps import Ends, NotSteps
from graphjson._ops.rng import Rng

_MASKS_ARE_INFINITE = "The log lacks the value of masked scores; it is taken to be -inf, as cudnn-frontend sets it."
_SCALE_FOLLOWS_DROPOUT = "The log lacks dropout's scale; it is taken to be 1 / (1 - p), as cudnn-frontend sets it."


class Unmatched(Exception):
    """The message says why the log does not determine an SDPA node."""


@dataclass
class Candidate:
    """Attention that was found in a graph."""

    matcher: Matcher
    scores: ScorePath
    #: Q, and K in the order of an SDPA node's.
    query: Tensor
    key: Tensor
    #: All that is done to the scores and to their gradient.
    features: Counter[str]
    score_type: DataType | None
    #: Matches the rest of the operations and returns the SDPA node, or raises Unmatched.
    complete: Callable[["Candidate"], Node]
    #: The lengths that the product of Q and K has, by port.
    lengths: dict[str, Tensor]
    is_unified: bool = False
    is_backward: bool = False
    notes: list[str] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The nodes that the SDPA node replaces.
    replaced: set[Node] = field(default_factory=set)
    #: The buffers that the frontend adds for intermediate results.
    workspace: list[Tensor] = field(default_factory=list)
    #: Backward, the way from the gradient of the softmax's input to the matmuls, if that was recognized.
    gradient: ScorePath | None = None
    callbacks: dict[str, Ends] = field(default_factory=dict)

    def outline(self) -> str:
        direction = "backward" if self.is_backward else "forward"
        return f"{direction} attention, Q {self.query.data_type} {list(self.query.dim)}, K {list(self.key.dim)}"

    def summary(self) -> AttentionSummary:
        tensors = (tensor for node in self.matcher.nodes for tensor in tensors_of(node))
        return summary_of(self.query, self.key, self.features, tensors, is_backward=self.is_backward)

    def callbacks_beyond(self, scales: int, own: Counter[str]) -> dict[str, Ends]:
        """Takes for callbacks all but so many scales and these features, and leaves only those in `scores`."""
        scores, kept = self.scores, []
        if not scores.stops:
            return {}
        if scales > len(scores.scales):
            raise Unmatched("graphjson does not recognize its scale")
        own, result = own + Counter({features.STATS: self.is_backward}), scores.stops[-1]
        for feature, match in scores.modifiers:
            if not own[feature]:
                break
            own[feature] -= 1
            result = match["scores"]
            kept.append((feature, match))
        callbacks = {"score_mod": Ends(scores.stops[scales], result)}
        if self.is_backward:
            if not self.gradient or not (last := self._unscaled_gradient() if scales else self.gradient.stops[-1]):
                raise Unmatched("graphjson does not recognize how it computes dQ")
            callbacks["score_mod_bprop"] = Ends(self.gradient.stops[0], last)
        scores.scales, scores.modifiers = scores.scales[:scales], kept
        return callbacks

    def _unscaled_gradient(self) -> Tensor | None:
        """Returns what the last operation on the gradient multiplies by the scores' scale, if it does that."""
        known = Bindings({"scale": self.scores.scales[0]})
        match = self.gradient and self.matcher.match(call("MUL", "rest", "scale"), self.gradient.stops[-1], known)
        return match["rest"] if match else None

    def _take_callbacks(self, scale_ports: list[str]) -> None:
        """Finds the callbacks, if there are operations that the frontend's options cannot have made."""
        scores, gradient = self.scores, self.gradient
        signs = (
            scores.callback,
            len(scores.scales) > len(scale_ports),
            len(scores.having(features.BIAS)) > 1,
            len(scores.having(features.STATS)) > self.is_backward,
            scores.having(features.ALIBI) and not scores.having(features.RIGHT_BOUND),
            gradient and (gradient.callback or gradient.modifiers or gradient.scales != scores.scales),
        )
        if not any(signs):
            return
        scales = min(len(scores.scales), len(scale_ports))
        # Only FP8 attention takes masks beside a callback.
        masks = [features.PADDING, features.RIGHT_BOUND, features.LEFT_BOUND] * (self.query.data_type in FP8)
        self.callbacks = self.callbacks_beyond(
            0 if gradient and scales and not self._unscaled_gradient() else scales, Counter([features.BIAS, *masks])
        )
        arguments = {ends.argument for ends in self.callbacks.values()}
        steps, _ = self.matcher.uses.backward_slice([ends.result for ends in self.callbacks.values()], arguments)
        self.replaced |= steps
        if not masks:
            self.attributes.pop("padding_mask", None)

    def take(self, match: Bindings | None, missing: str) -> Bindings:
        """Adds a match's nodes to those that are replaced. Its names are taken for ports where the kind has them."""
        if match is None:
            raise Unmatched(f"graphjson does not recognize how it computes {missing}")
        self.replaced |= match.nodes
        self.tensors |= {name: tensor for name, tensor in match.tensors.items() if tensor}
        return match

    def add_scores(self, scale_ports: list[str]) -> None:
        """Turns the score features into ports and attributes. The scales go to the last of `scale_ports`."""
        self._take_callbacks(scale_ports)
        scores, biases = self.scores, self.scores.having(features.BIAS)
        if scores.having(features.ALIBI):
            raise Unmatched("the log lacks the values of its ALiBi slopes")
        if scores.having(features.LEFT_BOUND):
            raise Unmatched("the log lacks the value of its left bound")
        self.replaced |= scores.nodes
        self.tensors |= zip(reversed(scale_ports), reversed(scores.scales), strict=False)
        if biases:
            self.tensors[ports.BIAS] = biases[0]["operand"]
        for match in scores.having(features.PADDING):
            if any(self.tensors.setdefault(port, match[port]) is not match[port] for port in LENGTHS[:2]):
                raise Unmatched("its padding mask has lengths of its own")
            self.attributes["padding_mask"] = True
        if any(port in self.tensors for port in LENGTHS) and not ("padding_mask" in self.attributes or self.callbacks):
            raise Unmatched("it has sequence lengths but no padding mask")
        if bounds := scores.having(features.RIGHT_BOUND):
            alignments = set(map(self._alignment, bounds))
            if len(alignments) > 1:
                raise Unmatched("it has several right bounds")
            self.attributes |= {"right_bound": 0, "diagonal_alignment": alignments.pop()}
        if any(match.get("fill") for _, match in scores.modifiers):
            self.notes.append(_MASKS_ARE_INFINITE)

    def _alignment(self, bound: Bindings) -> str:
        if any(tensor for name, tensor in bound.tensors.items() if name.endswith("shift")):
            raise Unmatched("the log lacks the value of its right bound")
        if not any(map(bound.get, LENGTHS)):
            return "TOP_LEFT"
        if any(bound.get(port) is not self.tensors.get(port) for port in LENGTHS):
            raise Unmatched("the log lacks the values that shift the diagonal of its causal mask")
        return "BOTTOM_RIGHT"

    def add_random_dropout(self, keep: Tensor) -> None:
        node = self.matcher.uses.producer(keep)
        assert node and isinstance(node.op, Rng)
        share = node.op.bernoulli_probability or 0
        if not 0 < share <= 1:
            raise Unmatched(f"its dropout keeps each weight with probability {share}")
        # A backward pass logs 1 - p in single precision, which hides the last digits of p.
        short = Float32.of(round(1 - share, 6))
        self.attributes["dropout_probability"] = short if Float32.of(1 - short) == share else 1 - share
        self.tensors.pop(ports.DROPOUT_SCALE, None)
        self.tensors[ports.RNG_DUMP] = keep
        self.notes.append(_SCALE_FOLLOWS_DROPOUT)

    def transpose_back(self, port: str) -> None:
        """Undoes the frontend's in-place swap of an operand's last two axes."""
        tensor, uses = self.tensors[port], self.matcher.uses
        is_shared = sum(self.tensors.get(name) is tensor for name in (ports.Q, ports.K, ports.V, ports.DO, ports.O)) > 1
        if is_shared or uses.producer(tensor) or not self.replaced.issuperset(uses.readers(tensor)):
            raise Unmatched(f"its transposed {port} is computed or used elsewhere")
        tensor.dim, tensor.stride = swap_last(tensor.dim), swap_last(tensor.stride)

    def as_node(self, kind: type[Op]) -> Node:
        """Makes the node, unless a result of the replaced nodes would be lost."""

        def is_needed(tensor: Tensor) -> bool:
            is_read = not self.replaced.issuperset(self.matcher.uses.readers(tensor))
            return is_read or (not tensor.is_virtual and tensor not in self.workspace)

        inputs = {port.name: self.tensors[port] for port in kind.inputs if port in self.tensors}
        outputs = {
            port.name: tensor
            for port in kind.outputs
            if (tensor := self.tensors.get(port))
            and (is_needed(tensor) or port in kind.outputs.required or port.role is Role.SCALE)
        }
        results = [tensor for node in self.replaced for tensor in node.outputs.values()]
        if lost := [t for t in results if (is_needed(t) or t in inputs.values()) and t not in outputs.values()]:
            raise Unmatched(f"an SDPA node has no port for its result {label(lost[0])}")
        if not (kind.inputs.admit(inputs) and kind.outputs.admit(outputs)):
            raise Unmatched(f"it lacks some of the operands of {kind.tag}")
        if any(len(inputs[port].dim) != 4 or inputs[port].stride[-1] != 1 for port in (ports.Q, ports.K, ports.V)):
            raise Unmatched("Q, K and V are not all of rank 4 with a last stride of 1")
        if kind.is_attention and not kind.is_backward:
            self.attributes["generate_stats"] = ports.STATS in outputs
        if not 0 <= self.attributes.get("dropout_probability", 0) < 1:
            raise Unmatched("its dropout probability is not from 0 to below 1")
        node = Node(kind().with_attributes(**self.attributes), inputs, outputs)
        if not self.callbacks:
            return node
        try:
            if kind.tag not in WITH_SCORE_MOD:
                raise NotSteps(f"{kind.tag} takes none")
            return with_callbacks(node, self.callbacks, self.matcher.uses.producer)
        except NotSteps as error:
            raise Unmatched(f"what it does to its scores cannot be stored as a callback: {error}") from None

    def rewritten(self) -> list[Node]:
        """Returns the graph's nodes with an SDPA node in place of those that it replaces, or raises Unmatched."""
        node = self.complete(self)
        others = [other for other in self.matcher.nodes if other not in self.replaced]
        before, _ = Uses(others).backward_slice(node.inputs.values())
        return [*(n for n in others if n in before), node, *(n for n in others if n not in before)]
