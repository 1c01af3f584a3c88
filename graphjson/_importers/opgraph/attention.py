"""Finds attention among the operations of a graph, as one SDPA_FWD or as cudnn-frontend decomposes it."""

from collections.abc import Callable
from functools import partial

from graphjson._importers.opgraph import attention_ops
from graphjson._importers.opgraph import scores as features
from graphjson._importers.opgraph.candidate import Candidate, Unmatched
from graphjson._importers.opgraph.patterns import Bindings, Matcher, Pattern, Single, call, operation_of, swap_last
from graphjson._importers.opgraph.scores import ScorePath, find_product, read_scores
from graphjson._ir import Node, Op, Tensor, present
from graphjson._ir.dtypes import FP8
from graphjson._ir.node import set_attributes
from graphjson._ops.attention import Sdpa, SdpaBackward, SdpaFp8, SdpaMxfp8, attention_of, page_tables, ports
from graphjson._ops.block_scale import BlockScaleDequantize
from graphjson._ops.common import X, Y
from graphjson._ops.matmul import OVERRIDES, A, B, C
from graphjson._ops.pointwise import IN_0, OUT_0

#: Names in capitals are ports of the SDPA node.
_QUERIES, _KEYS = ports.SEQ_LEN_Q, ports.SEQ_LEN_KV
_RANDOM_MASK = call("RNG", "Seed", "Offset", name="random mask")
_LEAST_BACKWARD_MATMULS = 4
_UNIT_FACTOR = "The log lacks the factor of rowsum(dO * O); it is taken to be 1 - p, as cudnn-frontend sets it."

# With a sink, cudnn-frontend leaves the reductions the shape of the scores. Only the nodes after them show the rows.
_ROW_MAX: Pattern = [
    call("ROW_MAX", "scores", name="Max"),
    call("MAX", [call("ROW_MAX", "scores"), call("REDUCE_MAX", "scores")], "SINK_TOKEN", name="Max"),
]
_EXPONENTIALS = call("EXP", call("SUB", "scores", _ROW_MAX), name="exponentials")
_SINK = call("EXP", call("SUB", "SINK_TOKEN", "Max"), name="sink")
_ROW_SUM: Pattern = [
    call("ROW_ADD", "exponentials", name="Sum_exp"),
    call("ADD", [call("ROW_ADD", "exponentials"), call("REDUCE_ADD", "exponentials")], _SINK, name="Sum_exp"),
]
_SOFTMAX: Pattern = [call("SOFTMAX", "scores", "SINK_TOKEN"), call("DIV", _EXPONENTIALS, _ROW_SUM)]


def find_attention(nodes: list[Node]) -> Candidate | None:
    """Returns the first attention in the graph that is not an SDPA node yet."""
    matcher = Matcher(nodes)
    for node in nodes:
        if found := _unified(matcher, node) or _forward(matcher, node) or _backward(matcher, node):
            return found
    return None


def _unified(matcher: Matcher, node: Node) -> Candidate | None:
    if not isinstance(node.op, attention_ops.UnifiedAttention):
        return None
    scores, score_type = ScorePath(), None
    if attention_ops.RAW_SCORES in node:
        raw = node[attention_ops.RAW_SCORES]
        scores, score_type = read_scores(matcher, raw, node[attention_ops.FINAL_SCORES]), raw.data_type
    lengths = {port.name: tensor for port, tensor in present(node, *attention_ops.LENGTHS)}
    found = scores.features()
    found.update({features.SCALE: int(ports.ATTN_SCALE in node), features.PADDING: int(bool(lengths))})
    query, key, complete = node[ports.Q], node[ports.K], partial(_complete_unified, node)
    return Candidate(matcher, scores, query, key, found, score_type, complete, lengths, is_unified=True)


def _complete_unified(node: Node, found: Candidate) -> Node:
    found.tensors |= node.inputs | node.outputs
    found.replaced.add(node)
    found.attributes |= {name: value for name, value in node.op if value is not None}
    found.attributes |= {"implementation": "UNIFIED"} | ({"padding_mask": True} if found.lengths else {})
    found.add_scores([] if ports.ATTN_SCALE in node else [ports.ATTN_SCALE])
    kind: type[Op] = Sdpa
    if node[ports.Q].data_type in FP8:
        kind = SdpaMxfp8 if any(t.data_type == "FP8_E8M0" for t in node.inputs.values()) else SdpaFp8
    if foreign := node.inputs.keys() - {*kind.inputs.names, attention_ops.FINAL_SCORES}:
        raise Unmatched(f"{kind.tag} has no port for its {min(foreign)}")
    scores = node.outputs.get(attention_ops.RAW_SCORES) or node.outputs.get(attention_ops.WEIGHTS)
    return _with_key_length(found.as_node(kind), scores)


def _with_key_length(node: Node, scores: Tensor | None) -> Node:
    """A paged cache may hold more keys than the graph attends to."""
    tables = [node[table] for table in page_tables(node).values()]
    is_paged = tables and all(len(table.dim) == 4 for table in tables)
    if scores and is_paged and attention_of(node).sizes(node).key_length != scores.dim[-1]:
        set_attributes(node, max_seq_len_kv=scores.dim[-1])
    return node


def _decomposed(matcher: Matcher, product: Node, scores: ScorePath, complete: Callable[[Candidate], Node]) -> Candidate:
    query, key = (_stored(matcher, product[port]) for port in (A, B))
    loader = matcher.uses.producer(product[B])
    if not (loader and isinstance(loader.op, attention_ops.PagedLoad)):
        key = Tensor(swap_last(key.dim), swap_last(key.stride), key.data_type)
    found = scores.features()
    if product[A].data_type in FP8 and query is product[A]:
        found[features.SCALE] -= 2  # Descale_Q and Descale_K
    lengths = {port.name: product[of] for port, of in zip((_QUERIES, _KEYS), OVERRIDES, strict=False) if of in product}
    return Candidate(matcher, scores, query, key, +found, product[C].data_type, complete, lengths)


def _stored(matcher: Matcher, operand: Tensor) -> Tensor:
    node = matcher.uses.producer(operand)
    return node[X] if node and isinstance(node.op, attention_ops.PagedLoad | BlockScaleDequantize) else operand


def _forward(matcher: Matcher, node: Node) -> Candidate | None:
    """Recognizes the last node of a softmax that lies between two matmuls."""
    weights = next(iter(node.outputs.values()))
    softmax = matcher.match(_SOFTMAX, weights)
    if not softmax or not (product := find_product(matcher, softmax["scores"])):
        return None
    if any(rows.dim != (*weights.dim[:-1], 1) for rows in map(softmax.get, ("Max", "Sum_exp")) if rows):
        return None
    matmuls = (other for other in matcher.nodes if C in other)
    if not any(node in matcher.uses.backward_slice([other[A]])[0] for other in matmuls):
        return None
    scores = read_scores(matcher, product[C], softmax["scores"])
    return _decomposed(matcher, product, scores, partial(_complete_forward, product, node, softmax))


def _loaded(port: str) -> Pattern:
    return [call("PAGED_CACHE_LOAD", port, _KEYS, f"Page_table_{port}"), port]


def _complete_forward(product: Node, last: Node, softmax: Bindings, found: Candidate) -> Node:
    matcher, is_fp8 = found.matcher, product[A].data_type in FP8
    if _stored(matcher, product[A]) is not product[A]:
        raise Unmatched("graphjson does not recognize decomposed MXFP8 attention")
    known = Bindings({**softmax.tensors, "weights": next(iter(last.outputs.values()))}, softmax.nodes)
    first = call("MATMUL", "Q", _loaded("K"), _QUERIES, _KEYS)
    known = found.take(matcher.match(first, product[C], known), "its scores")
    found.add_scores([ports.ATTN_SCALE, "Descale_Q", "Descale_K"] if is_fp8 else [ports.ATTN_SCALE])
    if isinstance(last.op, attention_ops.Softmax):
        found.tensors |= {port: tensor for port, tensor in last.outputs.items() if port != Y}
        found.attributes["stats_use_log2"] = last.op.stats_use_log2
    elif bool(known.get("sink")) != (operation_of(matcher.uses.producer(known["Max"]) or last) == "MAX"):
        raise Unmatched("its sink joins only one of the softmax's maximum and sum")
    elif stats := matcher.find(call("ADD", "Max", call("LOG", "Sum_exp"), name="Stats"), known):
        known = found.take(stats, "Stats")
    known = found.take(matcher.find(_output(is_fp8), known), "O")
    for amax, source in (("Amax_S", "dropped" if known.get("dropped") else "weights"), ("Amax_O", "unscaled")):
        if is_fp8 and (match := matcher.find([call(f"{r}_AMAX", source, name=amax) for r in ("REDUCE", "ROW")], known)):
            found.take(match, amax)
    if keep := known.get("random mask"):
        found.add_random_dropout(keep)
    if ports.PAGE_TABLE_K not in found.tensors:
        found.transpose_back(ports.K)
    found.attributes |= {"implementation": "COMPOSITE", "compute_data_type": product.op.own_compute_type()}
    return _with_key_length(found.as_node(SdpaFp8 if is_fp8 else Sdpa), product[C])


def _output(is_fp8: bool) -> Pattern:
    scale = Single("Dropout_scale")
    weights: Pattern = [
        "weights",
        call("MUL", call("MUL", "weights", _RANDOM_MASK), scale, name="dropped"),
        call("MUL", call("MUL", "weights", scale), "Dropout_mask", name="dropped"),
        call("MUL", call("MUL", "weights", "Dropout_mask"), scale, name="dropped"),
    ]
    if not is_fp8:
        return call("MATMUL", weights, _loaded("V"), _QUERIES, None, _KEYS, name="O")
    product = call("MATMUL", call("MUL", weights, Single("Scale_S")), _loaded("V"), _QUERIES, None, _KEYS)
    unscaled = call("MUL", call("MUL", product, Single("Descale_S")), Single("Descale_V"), name="unscaled")
    return call("MUL", unscaled, Single("Scale_O"), name="O")


def _backward(matcher: Matcher, node: Node) -> Candidate | None:
    """Recognizes the EXP with which a backward pass recomputes the softmax from the scores and Stats."""
    if operation_of(node) != "EXP" or sum(C in n for n in matcher.nodes) < _LEAST_BACKWARD_MATMULS:
        return None
    product = find_product(matcher, node[IN_0])
    if not product or len((scores := read_scores(matcher, product[C], node[IN_0])).having(features.STATS)) != 1:
        return None
    known = Bindings({"weights": node[OUT_0], "Stats": scores.having(features.STATS)[0]["operand"]}, frozenset([node]))
    gradient = _score_gradient(matcher, product, known)
    found = _decomposed(matcher, product, scores, partial(_complete_backward, gradient))
    found.is_backward = True
    if gradient:
        found.gradient = scaling = read_scores(matcher, gradient["gradient"], gradient["scaled"])
        # These come from the callback of the backward pass, `score_mod_bprop`.
        more = [*scaling.callback, *(other for _, match in scaling.modifiers for other in match.nodes)]
        found.features.update(map(operation_of, more))
        found.features[features.SCALE] += len(scaling.scales) > len(scores.scales)
    return found


def _score_gradient(matcher: Matcher, product: Node, known: Bindings) -> Bindings | None:
    """Matches the gradient of the scores, and dQ, which is computed from the scaled gradient."""
    row_sums = call("ROW_ADD", call("MUL", "dO", "O"), name="row sums")
    factored = call("MUL", row_sums, Single("Dropout_scale_inv"), name="factored row sums")
    of_weights = call("MATMUL", "dO", "V", _QUERIES, _KEYS)
    dropped = call("MUL", of_weights, [_RANDOM_MASK, "Dropout_mask"])
    with_dropout = call(
        "MUL", call("MUL", call("SUB", dropped, factored), "weights"), Single("Dropout_scale"), name="gradient"
    )
    plain = call("MUL", call("SUB", of_weights, factored), "weights", name="gradient")
    summed = partial(call, "MATMUL", "scaled", call("TRANSPOSED", "K"), _QUERIES, None, _KEYS)
    of_queries: Pattern = [call("IDENTITY", summed(name="accumulator"), name="dQ"), summed(name="dQ")]
    match = matcher.match(call("MATMUL", "Q", "K", _QUERIES, _KEYS), product[C], known)
    match = match and matcher.find([with_dropout, plain], match)
    return match and matcher.find(of_queries, match)


def _gradient_of_keys(weights: Pattern, operand: str, port: str) -> Pattern:
    """Makes the pattern of dK or dV, which are summed over the query heads that share a head."""
    product = partial(call, "MATMUL", call("TRANSPOSED", weights), operand, _KEYS, None, _QUERIES)
    return [call("REDUCE_ADD", product(name=f"{port} of each head"), name=port), product(name=port)]


def _complete_backward(gradient: Bindings | None, found: Candidate) -> Node:
    matcher = found.matcher
    if found.query.data_type in FP8:
        raise Unmatched("graphjson does not recognize the operations of FP8 backward attention")
    if gradient:
        found.take(gradient, "dQ")
    found.add_scores([ports.ATTN_SCALE])
    known = found.take(gradient, "dQ")
    if found.scores.scales:
        found.replaced.update(filter(None, [matcher.uses.producer(known["scaled"])]))
    keep = next((name for name in ("random mask", "Dropout_mask") if known.get(name)), None)
    weights = call("MUL", call("MUL", "weights", keep), "Dropout_scale") if keep else "weights"
    known = found.take(matcher.find(_gradient_of_keys(weights, "dO", "dV"), known), "dV")
    known = found.take(matcher.find(_gradient_of_keys("scaled", "Q", "dK"), known), "dK")
    of_sink = call("MUL", call("EXP", call("SUB", "SINK_TOKEN", "Stats")), "row sums")
    for port, source in ((ports.DBIAS, "gradient"), (ports.DSINK, of_sink)):
        if match := matcher.find([call(f"{kind}_ADD", source, name=port) for kind in ("REDUCE", "ROW")], known):
            found.take(match, port)
    if keep != "Dropout_mask":
        del found.tensors[ports.DROPOUT_SCALE_INV]
        found.notes.append(_UNIT_FACTOR)
    if mask := known.get("random mask"):
        found.add_random_dropout(mask)
    names = ("factored row sums", "accumulator", "dK of each head", "dV of each head")
    found.workspace += filter(None, map(known.get, names))
    # Without atomic additions into an accumulator, the result is deterministic. dBias forces the same form.
    found.attributes["is_deterministic_algorithm"] = not known.get("accumulator") and ports.DBIAS not in found.tensors
    found.transpose_back(ports.K)
    found.transpose_back(ports.V)
    return found.as_node(SdpaBackward)
