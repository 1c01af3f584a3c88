"""Checks on the values of ragged offsets."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from graphjson._arrays.ragged import Packing, is_placed, packing, ragged_tensors, sequence_span, token_stride
from graphjson._arrays.rounding import Array, Arrays
from graphjson._arrays.sides import attentions, rows_in_use
from graphjson._diagnostics import Finding, Rule
from graphjson._diagnostics.rules import values
from graphjson._inputs.undefined import defined_rows
from graphjson._ir import Graph, Tensor, label, title, type_of
from graphjson._ir.dtypes import BITS, INT32_MAX
from graphjson._ops.layout import packed_view

_ROW_ALIGNMENT_BITS = 128
_MOST_SHOWN = 6


def at(rule: Rule, tensor: Tensor, problem: str, help: str | None = None) -> Finding:
    return rule.at(tensor, (), f"{label(tensor)}: {problem}", help)


def _shown(numbers: Sequence[int]) -> str:
    return f"[{', '.join(map(str, numbers[:_MOST_SHOWN]))}{', …' if len(numbers) > _MOST_SHOWN else ''}]"


def disorder(numbers: Sequence[int]) -> str | None:
    for index, (before, number) in enumerate(pairwise([0, *numbers])):
        if number < before:
            cause = "negative" if number < 0 else f"less than the {before} before it"
            return f"entry {index} is {number}, which is {cause}"
    return None


def check_offsets(graph: Graph, known: Arrays) -> Iterator[Finding]:
    ragged, in_use = ragged_tensors(graph), rows_in_use(graph, known)
    offsets = {tensor.ragged_offset for tensor in ragged}
    absent = offsets - known.keys()
    with_buffers = {tensor.ragged_offset for tensor in ragged if tensor in known}
    attended = {node[port] for node, *_ in attentions(graph) for port in "QKVO"}
    for tensor in ragged:
        assert tensor.ragged_offset is not None
        source, rows = tensor.ragged_offset, in_use.get(tensor)
        finding = _check_int32_range(source, tensor, rows or []) if source in absent else None
        if source not in absent and is_placed(tensor, known):
            places, buffer = packing(tensor, known), known.get(tensor)
            is_best_evidence = tensor not in offsets and (buffer is not None or source not in with_buffers)
            finding = (
                _check_order(source, places)
                or (_check_spacing(source, places, rows) if rows else None)
                or (_check_unit(source, places, buffer) if not rows and is_best_evidence else None)
                or _check_buffer_size(source, places, buffer, tensor in offsets, rows, ragged)
                or (_check_scaling(source, places, rows, ragged) if rows else None)
                or (_check_alignment(source, places) if tensor in attended else None)
            )
        if finding:
            yield finding


def _check_int32_range(source: Tensor, tensor: Tensor, rows: list[int]) -> Finding | None:
    """Checks, from the lengths alone, that INT32 offsets could reach the last token."""
    end = sum(rows) * token_stride(tensor) // tensor.ragged_offset_multiplier
    if source.data_type != "INT32" or end <= INT32_MAX:
        return None
    return at(values.OFFSETS_WRAPPED, source, f"the {sum(rows)} tokens of {label(tensor)} take INT32 offsets to {end}")


def _check_order(source: Tensor, places: Packing) -> Finding | None:
    problem, tensor = disorder(places.offsets), places.tensor
    if problem is None:
        return None
    steps = [step % 2**32 for step in places.steps]
    longest = max(tensor.dim[2] * token_stride(tensor), tensor.stride[0]) // tensor.ragged_offset_multiplier
    if places.offsets[0] >= 0 and min(places.offsets) != -1 and max(steps) <= min(longest, INT32_MAX):
        end = places.offsets[0] + sum(steps)
        problem += f": the offsets look wrapped at 32 bits on the way to {end}"
        help = "The offsets are INT64 already, so they wrapped before they were widened. Widen first, then multiply."
        return at(values.OFFSETS_WRAPPED, source, problem, help if source.data_type == "INT64" else None)
    return at(values.OFFSETS_ORDER, source, problem)


def _check_spacing(source: Tensor, places: Packing, rows: list[int]) -> Finding | None:
    short = next((sequence for sequence, fit in enumerate(places.rows) if fit < rows[sequence]), None)
    if short is None:
        return None
    tensor, steps = places.tensor, places.steps
    stride, multiplier = token_stride(tensor), tensor.ragged_offset_multiplier
    nearer_to_tokens = sum(steps) ** 2 * multiplier < sum(rows) ** 2 * stride
    if nearer_to_tokens and all(step >= count for step, count in zip(steps, rows, strict=True)):
        return _in_tokens(source, places)
    problem = (
        f"sequence {short} of {label(tensor)} has {rows[short]} rows of stride {stride}, which take "
        f"{rows[short] * stride} elements, but the next offset is {steps[short] * multiplier} elements on"
    )
    return at(values.OFFSETS_TOO_CLOSE, source, problem)


def _check_scaling(source: Tensor, places: Packing, rows: list[int], ragged: list[Tensor]) -> Finding | None:
    """Checks for offsets that are the lengths times the token stride of another tensor."""
    tensor = places.tensor
    stride, multiplier = token_stride(tensor), tensor.ragged_offset_multiplier
    for other in ragged if any(rows[:-1]) else ():
        scaled = [count * token_stride(other) for count in rows]
        if token_stride(other) != stride and [step * multiplier for step in places.steps] == scaled:
            problem = (
                f"every step is a sequence's length times {token_stride(other)}, the token stride of {label(other)}, "
                f"but a token of {label(tensor)} is {stride} elements"
            )
            wanted = [places.offsets[0] + total * stride // multiplier for total in accumulate(rows, initial=0)]
            return at(values.OFFSETS_OF_ANOTHER, source, problem, f"Unless the gaps are meant, give {_shown(wanted)}.")
    return None


def _check_unit(source: Tensor, places: Packing, buffer: Array | None) -> Finding | None:
    """Checks, with no lengths to go by, for offsets that hold no row or would suit the buffer better as tokens."""
    stride, multiplier = token_stride(places.tensor), places.tensor.ragged_offset_multiplier
    if stride <= multiplier or not any(places.steps):
        return None
    if buffer is None:
        return None if any(places.rows) else _in_tokens(source, places)
    spare = buffer.size - places.offsets[-1] * stride
    splits_rows = any(step * multiplier % stride for step in places.steps)
    return _in_tokens(source, places) if spare == 0 or (spare > 0 and splits_rows) else None


def _in_tokens(source: Tensor, places: Packing) -> Finding:
    tensor, stride = places.tensor, token_stride(places.tensor)
    wanted = [offset * stride // tensor.ragged_offset_multiplier for offset in places.offsets]
    problem = f"{_shown(places.offsets)} look like tokens, but a token of {label(tensor)} is {stride} elements"
    return at(values.OFFSETS_IN_TOKENS, source, problem, f"Give {_shown(wanted)}, or set the multiplier to {stride}.")


def _check_buffer_size(
    source: Tensor,
    places: Packing,
    buffer: Array | None,
    holds_offsets: bool,
    rows: list[int] | None,
    ragged: list[Tensor],
) -> Finding | None:
    tensor = places.tensor
    # The last token needs no padding after it: K's buffer may be a view into a packed QKV.
    needed = places.size - max(0, token_stride(tensor) - sequence_span(tensor, 1))
    if holds_offsets:
        needed = max(needed, places.starts[-2] + 1)
    if buffer is None or buffer.size >= needed:
        return None
    problem = f"the offsets reach {needed} elements into {label(tensor)}, but its buffer has {buffer.size}"
    causes = {} if holds_offsets else _causes_of_overrun(places, buffer.size, rows, ragged)
    if not causes:
        return at(values.OFFSETS_PAST_BUFFER, source, problem)
    wanted = next(iter(causes.values()))
    problem += "; " + ", or ".join(cause for cause, offsets in causes.items() if offsets == wanted)
    return at(values.OFFSETS_PAST_BUFFER, source, problem, f"Give {_shown(wanted)}.")


def _causes_of_overrun(
    places: Packing, size: int, rows: list[int] | None, ragged: list[Tensor]
) -> dict[str, list[int]]:
    """Returns the mistakes that would give these offsets, each with the right ones. The best fit comes first."""
    tensor = places.tensor
    stride, multiplier, width = token_stride(tensor), tensor.ragged_offset_multiplier, BITS[type_of(tensor)] // 8
    factors = {Fraction(token_stride(other), stride): other for other in reversed(ragged)}
    mistakes = [
        (f, f"they suit the token stride of {label(other)}, {token_stride(other)}") for f, other in factors.items()
    ]
    mistakes += [(Fraction(multiplier), "they already count elements, which the multiplier multiplies again")]
    mistakes += [(Fraction(width), "they count bytes, and not elements")]
    if rows and any(rows):
        factor = Fraction(sum(places.steps) * multiplier, sum(rows) * stride)
        if factor not in dict(mistakes) and (factor * stride).denominator == 1:
            mistakes += [(factor, f"they suit a token stride of {factor * stride}")]
    causes = {}
    for factor, mistake in mistakes:
        tokens = [start / factor / stride for start in places.starts] if factor > 1 else []
        if tokens and tokens[-1] * stride <= size + stride - sequence_span(tensor, 1):
            lengths = [end - start for start, end in pairwise(tokens)]
            if all(token.denominator == 1 for token in tokens) and lengths == (rows or lengths):
                cause = f"{mistake}, and so are {float(factor):g} times too large for a token of {stride} elements"
                causes[cause] = [int(token) * stride // multiplier for token in tokens]
    if rows and len(rows) > 1 and {step * multiplier for step in places.steps} == {tensor.dim[2] * stride}:
        packed = [total * stride // multiplier for total in accumulate(rows, initial=0)]
        if sum(rows) < len(rows) * tensor.dim[2] and sum(rows) * stride <= size:
            causes = {f"they pad each sequence to {tensor.dim[2]} tokens, and the buffer is packed": packed} | causes
    return dict(sorted(causes.items(), key=lambda cause: -cause[1][-1]))


def _check_alignment(source: Tensor, places: Packing) -> Finding | None:
    for sequence, (start, rows) in enumerate(zip(places.starts, places.rows, strict=False)):
        if rows and (bits := start * BITS[type_of(places.tensor)]) % _ROW_ALIGNMENT_BITS:
            problem = f"sequence {sequence} of {label(places.tensor)} starts at byte {bits // 8}"
            return at(values.OFFSETS_UNALIGNED, source, problem)
    return None


def check_packed_views(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for packed, ragged in filter(None, map(packed_view, graph.nodes)):
        if not (offsets := ragged.ragged_offset) or not is_placed(ragged, known):
            continue
        starts, stride = packing(ragged, known).starts, token_stride(ragged)
        lengths = [(end - start) // stride for start, end in pairwise(starts)]
        if any(start % stride for start in starts):
            problem = f"a sequence of {label(ragged)} does not start on a whole token, so it has no packed form"
            yield at(values.OFFSETS_UNALIGNED, offsets, problem)
        elif (end := starts[-1] // stride) > packed.dim[0]:
            problem = f"the offsets reach token {end}, but {label(packed)} holds {packed.dim[0]}"
            help = "Give a smaller batch, or build the graph for more tokens."
            yield at(values.OFFSETS_PAST_BUFFER, offsets, problem, help)
        elif (longest := max(lengths)) > ragged.dim[2]:
            problem = (
                f"sequence {lengths.index(longest)} has {longest} tokens, but {label(ragged)} takes {ragged.dim[2]}"
            )
            yield at(values.LENGTH_RANGE, offsets, problem)


def check_workspaces(graph: Graph, known: Arrays) -> Iterator[Finding]:
    """cuDNN sizes backward attention's workspace by the declared totals, and addresses it by the caller's offsets."""
    for node, queries, keys in attentions(graph):
        if not node.op.is_backward:
            continue
        # Keys have a workspace only where the gradients of several query heads are summed into one.
        grouped = [port for port in ("dK", "dV") if node[port].dim[1] != node["Q"].dim[1]]
        for side, name, ports in ((queries, "q", ["dQ", "Stats"]), (keys, "kv", grouped)):
            for tensor in (node[port] for port in ports):
                lengths = side.lengths(known)
                if side.total is None or not (lengths and tensor.ragged_offset and is_placed(tensor, known)):
                    continue
                starts = (-(-start // token_stride(tensor)) for start in packing(tensor, known).starts)
                ends = [start + length if length else 0 for start, length in zip(starts, lengths, strict=False)]
                if (end := max(ends)) > side.total:
                    problem = (
                        f"sequence {ends.index(end)} of {label(tensor)} ends at token {end}, but {title(node)} "
                        f"declares a total of {side.total}, so cuDNN would write past its workspace"
                    )
                    help = f"The total must count the gaps too. Set max_total_seq_len_{name} to at least {end}."
                    yield at(values.TOKEN_TOTAL, tensor.ragged_offset, problem, help)
                    break


def check_output_buffers(graph: Graph, known: Arrays, outputs: Arrays) -> Iterator[Finding]:
    """Checks that the buffers of ragged outputs hold the tokens that are compared."""
    lengths, _ = defined_rows(graph, known)
    for tensor in (tensor for tensor in outputs if tensor.ragged_offset):
        places = packing(tensor, known)
        rows = zip(places.starts, lengths.get(tensor, places.rows), strict=False)
        needed = max(start + sequence_span(tensor, count) if count else 0 for start, count in rows)
        if outputs[tensor].size < needed:
            problem = f"its tokens reach {needed} elements into its buffer, which has {outputs[tensor].size}"
            yield at(values.OFFSETS_PAST_BUFFER, tensor, problem)
