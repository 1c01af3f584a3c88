"""Gives the equivalent forms of an attention node that cuDNN refuses, or is known to get wrong."""

from collections.abc import Iterator

from graphjson import ops
from graphjson._backends.cudnn.codegen.views import copying
from graphjson._backends.cudnn.compiler.allowlist import is_packed
from graphjson._backends.cudnn.compiler.emitter import Emitter
from graphjson._backends.cudnn.compiler.form import Edit, Form
from graphjson._backends.cudnn.compiler.score_mod_forms import fold_into_score_mod
from graphjson._ir import Node, Role, Tensor, connected, has, present, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.node import set_attributes
from graphjson._ir.scalars import Embedded
from graphjson._ir.strides import row_major
from graphjson._ops.attention import attention_of, token_axis
from graphjson._ops.attention.ports import CUMULATIVE_LENGTHS, MAX, QUERIES, RNG_DUMP, SINK, STATS, SUM_EXP, O, Q
from graphjson._verify.facts import AttentionFacts

_LOWEST_FLOAT = -3.4e38


def attention_attempts(root: Node, widen: Edit, repack: Edit) -> list[tuple[Edit, ...]]:
    """Returns the edits to try, the cheapest first."""
    facts = AttentionFacts(root)
    widening, narrowing = ([(edit,), (edit, repack)] for edit in (widen, _narrow))
    # Ragged and paged attention has been checked only on 16-bit data, and widening would copy whole pools.
    if facts.is_paged or facts.ragged:
        conversions = [*narrowing, widening[0], (repack,), widening[1]]
    else:
        conversions = [widening[0], (repack,), widening[1], *narrowing]
    folding = (_plain_lengths, fold_into_score_mod) if root.op.has_score_mod else ()
    return [
        (*folding, *conversion, *rewrite, _gather_offsets, *plain)
        for conversion in [(), (_usual_types,), (_usual_types, repack), *conversions]
        for rewrite in _rewrites(facts)
        for plain in ((), (_plain_offsets,))
    ]


def _rewrites(facts: AttentionFacts) -> Iterator[tuple[Edit, ...]]:
    yield ()
    if facts.has_permuted_stats:
        yield (_pack_stats,)
    if facts.queries != 1 or facts.is_backward:
        return
    yield (_drop_idle_bound,)
    node = facts.node
    if not facts.op.is_fp8 and SINK in node and not (has(node, STATS, MAX, SUM_EXP) or facts.ragged.keys() & {Q, O}):
        yield _drop_idle_bound, _fold_sink
    # A second query would draw random numbers, need block scales, or count towards an amax through its own mask.
    has_amax = any(port in node.outputs and not t.is_virtual for port, t in connected(node, Role.SCALE))
    spoils_amax = has_amax and facts.has_bounds and not facts.op.padding_mask
    if not (facts.has_dropout or RNG_DUMP in node or facts.is_mx or spoils_amax):
        yield _drop_idle_bound, _add_a_query


def _pack_stats(form: Form) -> None:
    form.convert(STATS, stride=row_major(form.node[STATS].dim))


def _drop_idle_bound(form: Form) -> None:
    """Leaves out a right bound that hides nothing, since one query at the bottom right is level with the last key."""
    op = attention_of(form.node)
    if op.diagonal_alignment == "BOTTOM_RIGHT" and (op.right_bound or 0) >= 0 and not op.depends_on_position():
        alignment = {"diagonal_alignment": "TOP_LEFT"} if op.left_bound is None else {}
        form.node.op = op.model_copy(update={"right_bound": None, **alignment})


def _fold_sink(form: Form) -> None:
    """Takes the sink out. It only adds exp(sink) to the softmax's denominator, which scales O by a sigmoid."""
    node = form.node
    result, sink = node[O], node[SINK]
    column = (*result.dim[:3], 1)
    stats, share = (Tensor(column, row_major(column), "FLOAT", is_virtual=True) for _ in range(2))
    unscaled = Tensor(result.dim, row_major(result.dim), node[Q].data_type, is_virtual=True)
    set_attributes(node, generate_stats=True, stats_use_log2=False)
    for port, tensor in {SINK: None, O: unscaled, STATS: stats}.items():
        form.set_port(node, port, tensor)
    multiply = ops.Pointwise(mode="MUL", compute_data_type="FLOAT")
    form.insert_after(node, scaling := Node(multiply, {"IN_0": unscaled, "IN_1": share}, {"OUT_0": result}))
    emit = Emitter(form, scaling, "FLOAT")
    finite = emit.apply("MAX", stats, _LOWEST_FLOAT)  # a row with no keys and a sink of -inf would give NaN
    emit.apply("SIGMOID_FWD", emit.apply("SUB", finite, sink), into=share)
    added = (each for each in form.graph.nodes if each is not node and each not in form.purposes)
    form.purposes |= dict.fromkeys(added, "applies the sink to O")


def _add_a_query(form: Form) -> None:
    """Declares two queries, which keeps the node from cuDNN's kernels for decoding. Only one's results are used."""
    node, op = form.node, attention_of(form.node)
    # With lengths, the diagonal follows those, and the second query is padding.
    used = int(op.diagonal_alignment == "BOTTOM_RIGHT" and not op.padding_mask)
    for port, tensor in connected(node):
        if token_axis(port) is not QUERIES:
            continue
        batch, heads, _, width = tensor.dim
        dim = batch, heads, 2, width
        if tensor.ragged_offset:
            form.redescribe(port, dim=dim)
        elif port in node.inputs:
            form.redescribe(port, dim=dim, stride=(*tensor.stride[:2], 0, tensor.stride[3]))
            both = Tensor(dim, row_major(dim), tensor.data_type, is_virtual=True)
            form.substitute(port, both, both, f"repeats {port} as a second query")
        else:
            both = Tensor(dim, row_major(dim), tensor.data_type, is_virtual=True)
            form.substitute(port, both, form.alias(both, used * width, dim=tensor.dim), f"takes one query's {port}")


def _usual_types(form: Form) -> None:
    """Gives attention FLOAT scale factors, and results in the 16-bit type to which it rounds its probabilities."""
    for port, _ in connected(form.node, Role.SCALE):
        form.convert(port, "FLOAT")
    if BITS[data_type := type_of(form.node["Q"])] == 16:
        for port in sorted(port for port, _ in connected(form.node, Role.DATA) if port in form.node.outputs):
            form.convert(port, data_type)


def _narrow(form: Form) -> None:
    """Converts all of attention's data to the 16-bit type that some of it has."""
    data = connected(form.node, Role.DATA)
    narrow = {type_of(tensor) for _, tensor in data} - {"FLOAT"}
    if narrow in ({"HALF"}, {"BFLOAT16"}):
        for port, _ in data:
            form.convert(port, min(narrow))


def _gather_offsets(form: Form) -> None:
    """Makes dense copies of offsets that are ragged themselves, since cuDNN never receives the offsets of offsets."""
    gathered: dict[Tensor, Tensor] = {}
    for port, tensor in connected(form.node):
        if (offsets := tensor.ragged_offset) and offsets.ragged_offset:
            if offsets not in gathered:
                gathered[offsets] = form.compute(copying(type_of(offsets)), type_of(offsets), offsets)
            form.redescribe(port, ragged_offset=gathered[offsets])


def _plain_lengths(form: Form) -> None:
    """Gives the lengths one by one, in place of their running totals."""
    node, subtract = form.node, ops.Pointwise(mode="SUB", compute_data_type="INT64")
    for port, totals in present(node, *CUMULATIVE_LENGTHS):
        if port.like and totals.ragged_offset is None:
            dim = (totals.dim[0] - 1, *totals.dim[1:])
            ends, starts = form.alias(totals, totals.stride[0], dim=dim), form.alias(totals, dim=dim)
            form.set_port(node, port.like, form.compute(subtract, "INT32", ends, starts))
            form.set_port(node, port, None)


def _plain_offsets(form: Form) -> None:
    """Gives offsets in elements and lengths one by one, as cuDNN needs before 9.24."""
    _plain_lengths(form)
    node, multiply = form.node, ops.Pointwise(mode="MUL", compute_data_type="INT64")
    ragged = {port: (t.ragged_offset, t.ragged_offset_multiplier) for port, t in connected(node) if t.ragged_offset}
    if all(multiplier == 1 and is_packed(offsets) for offsets, multiplier in ragged.values()):
        return
    scaled = {}
    for offsets, multiplier in dict.fromkeys(ragged.values()):
        ones = (1,) * len(offsets.dim)
        factor = Tensor(ones, ones, "INT64", is_pass_by_value=True, scalar=Embedded("INT64", multiplier))
        scaled[offsets, multiplier] = form.compute(multiply, "INT64", offsets, factor)
    for port, key in ragged.items():
        form.redescribe(port, ragged_offset=scaled[key], ragged_offset_multiplier=1)
