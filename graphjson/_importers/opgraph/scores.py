"""Recognizes what attention does to its scores: the scale, the bias, the masks, and the operations of a callback."""

from collections import Counter
from dataclasses import dataclass, field

from graphjson._importers.opgraph.attention_ops import LENGTHS
from graphjson._importers.opgraph.patterns import Bindings, Matcher, Pattern, Single, call, operation_of
from graphjson._ir import Node, Tensor
from graphjson._ops.matmul import C

#: The features of attention, as messages name them.
SCALE, BIAS, ALIBI = "MUL by a scalar", "ADD of a bias", "ALiBi"
PADDING, RIGHT_BOUND, LEFT_BOUND = "a padding mask", "a causal mask", "a left bound"
#: Backward attention subtracts the forward pass's statistics from the scores.
STATS = "SUB of the statistics"

#: A known fill value above this does not mask a score.
_LARGEST_FILL = -1e30

_ROW, _COLUMN = call("GEN_INDEX 2", "scores"), call("GEN_INDEX 3", "scores")


def _shifted(index: Pattern) -> Pattern:
    """Makes the pattern of an index with up to three terms added or subtracted."""
    for name in ("shift", "second shift", "third shift"):
        index = [call("ADD", index, name), call("SUB", index, name), index]
    return index


def _masked(keep: Pattern) -> Pattern:
    return call("BINARY_SELECT", "scores", Single("fill"), keep)


def _band(comparison: str, left: Pattern, right: Pattern) -> Pattern:
    return call(f"BAND {comparison}", "scores", Single("fill"), *LENGTHS, left, right)


_BOTTOM_RIGHT_ROW = call("SUB", call("ADD", _ROW, "SEQ_LEN_KV"), "SEQ_LEN_Q")
_MODIFIERS: dict[str, Pattern] = {
    PADDING: _masked(call("LOGICAL_AND", call("CMP_LT", _ROW, "SEQ_LEN_Q"), call("CMP_LT", _COLUMN, "SEQ_LEN_KV"))),
    RIGHT_BOUND: [
        _band("CMP_GE", None, "shift"),
        _masked(call("CMP_GE", [_ROW, _BOTTOM_RIGHT_ROW, _shifted(_ROW)], _COLUMN)),
    ],
    LEFT_BOUND: [_band("CMP_GT", "shift", None), _masked(call("CMP_GT", _shifted(_COLUMN), _ROW))],
    ALIBI: call("ADD", "scores", call("MUL", call("SUB", _COLUMN, _ROW), "slopes")),
    BIAS: call("ADD", "scores", "operand"),
    STATS: call("SUB", "scores", "operand"),
}


@dataclass
class ScorePath:
    """Describes the way from the product of Q and K to the input of the softmax."""

    #: The one-element factors that are applied first.
    scales: list[Tensor] = field(default_factory=list)
    #: The features that are applied last.
    modifiers: list[tuple[str, Bindings]] = field(default_factory=list)
    #: The nodes between the two, which only a callback makes.
    callback: list[Node] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)
    #: The first tensor, the result of each scale, and the last tensor.
    stops: list[Tensor] = field(default_factory=list)

    def having(self, feature: str) -> list[Bindings]:
        return [match for name, match in self.modifiers if name == feature]

    def features(self) -> Counter[str]:
        features = Counter(name for name, _ in self.modifiers if name != STATS)
        features[SCALE] = len(self.scales)
        features[PADDING] = min(features[PADDING], 1)  # cuDNN 9.0 to 9.9 get it twice in a backward pass
        return features + Counter(map(operation_of, self.callback))


def find_product(matcher: Matcher, scores: Tensor) -> Node | None:
    """Returns the matmul that the scores come from, if there is exactly one."""
    products, pending, seen = set(), [scores], {scores}
    for tensor in pending:
        node = matcher.uses.producer(tensor)
        if node and C in node:
            products.add(node)
        elif node:
            operands = [operand for operand in node.inputs.values() if operand.dim == scores.dim]
            pending += [operand for operand in operands if operand not in seen]
            seen.update(operands)
    return products.pop() if len(products) == 1 and len(scores.dim) == 4 else None


def read_scores(matcher: Matcher, start: Tensor, end: Tensor) -> ScorePath:
    """Describes the nodes that compute `end` from `start`."""
    found, seen = ScorePath(stops=[start, end]), set()
    while end is not start and end not in seen and (modifier := _last_modifier(matcher, start, end)):
        seen.add(end)
        found.modifiers.append(modifier)
        found.nodes |= modifier[1].nodes
        end = modifier[1]["scores"]
    between, _ = matcher.uses.backward_slice([end], {start})
    while len(readers := [node for node in matcher.uses.readers(start) if node in between]) == 1:
        (result, *_) = readers[0].outputs.values()
        if not (scaled := matcher.match(call("MUL", "scores", Single("scale")), result, Bindings({"scores": start}))):
            break
        found.scales.append(scaled["scale"])
        found.nodes |= scaled.nodes
        found.stops.insert(-1, start := result)
        between, _ = matcher.uses.backward_slice([end], {start})
        between -= found.nodes
    found.callback = [node for node in matcher.nodes if node in between]
    return found


def _last_modifier(matcher: Matcher, start: Tensor, end: Tensor) -> tuple[str, Bindings] | None:
    def comes_from_scores(tensor: Tensor) -> bool:
        return start in matcher.uses.backward_slice([tensor], {start})[1]

    node = matcher.uses.producer(end)
    for scores in filter(comes_from_scores, node.inputs.values() if node else ()):
        for feature, pattern in _MODIFIERS.items():
            match = matcher.match(pattern, end, Bindings({"scores": scores}))
            if not match or any(t and t is not scores and comes_from_scores(t) for t in match.tensors.values()):
                continue
            is_mask = (fill := match.get("fill")) is None or _may_mask(fill)
            is_per_row = feature != STATS or match["operand"].dim == (*end.dim[:-1], 1)
            if is_mask and is_per_row and match.get("operand") is not scores:
                return feature, match
    return None


def _may_mask(fill: Tensor) -> bool:
    return fill.is_pass_by_value and (fill.scalar is None or (fill.scalar.value or 0) < _LARGEST_FILL)
