"""Proposes small changes that might mend a node. `blame` tries each one, so a proposal may well be wrong."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from math import prod
from typing import Any

from graphjson._ir import Dims, Node, Tensor, connected, tensors_of
from graphjson._ir.graph import with_offsets
from graphjson._ir.layouts import restrided
from graphjson._ir.op import infer_outputs
from graphjson._ir.ports import Axis
from graphjson._ir.relations import Blocks, Equal, Regrouping, Relation, TensorAxis, Window, all_axes, extent_of
from graphjson._ir.strides import nested_span

#: New values for fields of tensors, or for attributes of nodes.
Repair = dict[Tensor | Node, dict[str, Any]]
_Extents = Mapping[TensorAxis, int]

#: Ops describe valid nodes. Of an invalid one, we take what they say before they trip over the mistake.
_TRIPS = (ArithmeticError, LookupError, TypeError, ValueError)
#: The attributes that place a window, each with its least value.
_WINDOW_SETTINGS = {("pre_padding", "post_padding"): 0, ("stride",): 1, ("dilation",): 1, ("window",): 1}
_LARGEST_SETTING = 8


def named_axes(node: Node) -> Iterator[tuple[TensorAxis, Axis | int | None]]:
    """Yields the axes of the node's tensors with what the op says of each. Ragged offsets count the batch."""
    with suppress(*_TRIPS):
        for port, axes in node.op.axes(node).items():
            for own, axis in zip(all_axes(node[port]) if port in node else (), axes, strict=False):
                if own[1] == 0 and (offsets := own[0].ragged_offset) and offsets.dim:
                    axis = axis if isinstance(axis, Axis) else Axis("batch")
                    yield (offsets, 0), Axis(axis.name, surplus=1)
                yield own, axis


def _relations(node: Node) -> Iterator[Relation]:
    with suppress(*_TRIPS):
        yield from node.op.relations(node) if all(tensor.dim for tensor in tensors_of(node)) else ()


class Agreement:
    """Links the axes, across all nodes, that must be equal and are. Such a group is right or wrong as a whole."""

    def __init__(self, nodes: Iterable[Node], declared: Container[Tensor]) -> None:
        self._declared = declared
        #: For each axis, the groups that follow it, and by how many entries for each of its own.
        self._links: dict[TensorAxis, list[tuple[list[TensorAxis], int]]] = defaultdict(list)
        for node in nodes:
            groups: dict[tuple[str, int], list[TensorAxis]] = defaultdict(list)
            for own, axis in named_axes(node):
                if isinstance(axis, Axis) and axis.tile == 1 and (extent_of(own) > 1 or not axis.broadcasts):
                    (group := groups[axis.name, extent_of(own) - axis.surplus]).append(own)
                    self._links[own].append((group, 1))
            for window in _relations(node):
                if isinstance(window, Window) and window.result[0] not in declared:
                    self._links[window.result].append(([window.image], window.step))

    def moved(self, axis: TensorAxis, extent: int) -> dict[TensorAxis, int]:
        """Returns the extents of the declared axes that agree with this one, once they have followed it."""
        growth, pending = {axis: extent - extent_of(axis)}, [axis]
        for own in pending:
            for group, factor in self._links[own]:
                for other in group:
                    if other not in growth:
                        growth[other] = growth[own] * factor
                        pending.append(other)
        return {own: extent_of(own) + more for own, more in growth.items() if own[0] in self._declared}


def shape_repairs(
    node: Node, accused: Tensor | None, agreement: Agreement, declared: Container[Tensor]
) -> list[Repair]:
    """Returns changes of shape. Of those to one tensor, the likelier come first."""
    tensors = [tensor for tensor in with_offsets(tensors_of(node)) if tensor.dim and tensor.scalar is None]
    inferred = _inferred(node)
    wishes = [*_by_name(node), *_by_example(tensors), *_by_inference(node, inferred), *_by_relation(node)]
    wishes += [{own: extent} for tensor in tensors for own, extent in _by_strides(tensor)]
    wishes += [{own: 1} for own in all_axes(accused)] if accused else []
    wishes = [changed for wish in wishes if (changed := {own: n for own, n in wish.items() if n != extent_of(own)})]
    repairs = [repair for wish in wishes for own, n in wish.items() for repair in _reordered(own, n)]
    repairs += _reranked(tensors, [*inferred.values(), *(tensor.dim for tensor in tensors)])
    for wish in wishes:
        together = {other: m for own, n in wish.items() for other, m in agreement.moved(own, n).items()}
        repairs += [_resized(each) for each in (wish, together) if each and min(each.values()) > 0]
    repairs = [repair for repair in repairs if all(tensor in declared for tensor in repair)]
    return repairs + list(_window_settings(node))


def _by_name(node: Node) -> Iterator[_Extents]:
    """Gives each axis the extents that others of its name have, the commonest first, and 1 if it may broadcast."""
    named = list(dict.fromkeys(named_axes(node)))
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for own, axis in named:
        if isinstance(axis, Axis) and axis.tile == 1 and (extent_of(own) > 1 or not axis.broadcasts):
            votes[axis.name][extent_of(own) - axis.surplus] += 1
    all_at_once: dict[Tensor, dict[TensorAxis, int]] = defaultdict(dict)
    for own, axis in named:
        if isinstance(axis, Axis):
            lengths = [axis.length(extent) for extent, _ in votes[axis.name].most_common()]
            others = [length for length in lengths if length != extent_of(own)]
            yield from ({own: length} for length in others + [1] * (axis.broadcasts and bool(others)))
            if others and (extent_of(own) > 1 or not axis.broadcasts):
                all_at_once[own[0]][own] = others[0]
        elif axis is not None:
            yield {own: axis}
    yield from all_at_once.values()


def _inferred(node: Node) -> dict[Tensor, Dims]:
    with suppress(*_TRIPS):
        if all(tensor.dim and tensor.stride for tensor in node.inputs.values()):
            return {node[port]: shape.dim for port, shape in infer_outputs(node).items() if port in node.outputs}
    return {}


def _by_inference(node: Node, inferred: Mapping[Tensor, Dims]) -> Iterator[_Extents]:
    """Gives an output the inferred extents, or an input what the output has more or less than those."""
    for result, dim in inferred.items():
        if len(dim) == len(result.dim) and dim != result.dim:
            yield dict(zip(all_axes(result), dim, strict=True))
            for tensor in node.inputs.values() if node.op.is_data_movement else ():
                per_axis = zip(all_axes(tensor), result.dim, dim, strict=False)
                yield {own: extent_of(own) + declared - given for own, declared, given in per_axis}


def _reach(window: Window) -> int:
    """Returns how much of the padded image the window covers in all of its positions."""
    taps = window.taps if isinstance(window.taps, int) else extent_of(window.taps)
    return (extent_of(window.result) - 1) * window.step + (taps - 1) * window.dilation + 1


def _missing_positions(window: Window) -> int:
    return (extent_of(window.image) + window.padding - _reach(window)) // window.step


def _by_relation(node: Node) -> Iterator[_Extents]:
    """Solves each relation that the op states for each of its axes."""
    with suppress(*_TRIPS):
        relations = list(_relations(node))
        windows = [window for window in relations if isinstance(window, Window)]
        if unmet := {window: missing for window in windows if (missing := _missing_positions(window))}:
            yield {window.result: extent_of(window.result) + missing for window, missing in unmet.items()}
            yield {window.image: _reach(window) - window.padding + window.step - 1 for window in unmet}
            for window, other in permutations(windows, 2):  # a filter is usually square
                if not isinstance(window.taps, int) and not isinstance(other.taps, int):
                    yield {window.taps: extent_of(other.taps)}
        for relation in relations:
            match relation:
                case Equal(axis, (Tensor() as tensor, int(position)), surplus):
                    yield {axis: tensor.dim[position] + surplus}
                    yield {(tensor, position): extent_of(axis) - surplus}
                case Blocks(axis, source, block) if extent_of(axis) != relation.length(-(-extent_of(source) // block)):
                    yield {axis: relation.length(-(-extent_of(source) // block))}
                    if isinstance(source[0], Tensor) and isinstance(source[1], int):
                        yield {(source[0], source[1]): (extent_of(axis) - relation.surplus) * block}
                case Regrouping():
                    for side, opposite in permutations(relation):
                        has, needs = (prod(map(extent_of, axes)) for axes in (side, opposite))
                        yield from ({own: extent_of(own) * needs // has} for own in side)


def _by_example(tensors: Sequence[Tensor]) -> Iterator[_Extents]:
    """Gives a tensor the shape of another that differs in one extent."""
    for dim in dict.fromkeys(tensor.dim for tensor in tensors):
        for tensor in tensors:
            if len(dim) == len(tensor.dim) and sum(map(int.__ne__, dim, tensor.dim)) == 1:
                yield dict(zip(all_axes(tensor), dim, strict=True))


def _by_strides(tensor: Tensor) -> Iterator[tuple[TensorAxis, int]]:
    """Yields the extents that the tensor's strides leave room for."""
    for axis, step in enumerate(tensor.stride):
        if step and (outer := [other for other in tensor.stride if other > step]):
            yield (tensor, axis), min(outer) // step


def _span(tensor: Tensor, dim: Dims) -> int | None:
    first = 1 if tensor.ragged_offset else 0  # the offsets take the place of the batch stride
    return nested_span(dim[first:], tensor.stride[first:])


def would_be_packed(tensor: Tensor, dim: Dims) -> bool:
    """Returns whether the tensor's strides would leave no gap and no overlap with these extents."""
    return len(dim) == len(tensor.stride) and _span(tensor, dim) == prod(dim[bool(tensor.ragged_offset) :])


def _resized(extents: _Extents) -> Repair:
    repair: Repair = {}
    for tensor in dict.fromkeys(tensor for tensor, _ in extents):
        dim = tuple(extents.get(own, extent_of(own)) for own in all_axes(tensor))
        keeps_strides = not tensor.stride or (_span(tensor, dim) and not would_be_packed(tensor, tensor.dim))
        repair[tensor] = {"dim": dim, "stride": tensor.stride if keeps_strides else restrided(tensor, dim)}
    return repair


def _reordered(axis: TensorAxis, extent: int) -> Iterator[Repair]:
    """Fetches the extent from another axis, as when `dim` was written in the order of memory."""
    tensor, here = axis
    for there in (other for other, n in enumerate(tensor.dim) if n == extent):
        swapped, moved = list(range(len(tensor.dim))), list(range(len(tensor.dim)))
        swapped[here], swapped[there] = there, here
        moved.insert(here, moved.pop(there))
        for order in (moved, swapped):
            dim, stride = (tuple(values[n] for n in order if values) for values in (tensor.dim, tensor.stride))
            yield {tensor: {"dim": dim, "stride": stride}}


def _reranked(tensors: Sequence[Tensor], models: Iterable[Dims]) -> Iterator[Repair]:
    """Adds or removes axes of extent 1, so that a tensor lines up with one of another rank."""
    for model in filter(None, dict.fromkeys(models)):
        for tensor in (tensor for tensor in tensors if len(tensor.dim) != len(model)):
            longer = [axis for axis, extent in enumerate(tensor.dim) if extent > 1]
            rest, shift = iter(enumerate(model)), len(model) - len(tensor.dim)
            matching = [next((n for n, extent in rest if extent == tensor.dim[axis]), -1) for axis in longer]
            for places in (matching, [axis + shift for axis in longer], longer):
                if all(0 <= place < len(model) for place in places):
                    yield {tensor: _placed(tensor, dict(zip(places, longer, strict=True)), len(model))}


def _placed(tensor: Tensor, sources: Mapping[int, int], rank: int) -> dict[str, Dims]:
    dim = tuple(tensor.dim[sources[axis]] if axis in sources else 1 for axis in range(rank))
    stride, reach = [], 1
    for axis in reversed(range(rank if tensor.stride else 0)):
        stride.append(tensor.stride[sources[axis]] if axis in sources else reach)
        reach = max(reach, stride[-1] * dim[axis])
    return {"dim": dim, "stride": tuple(reversed(stride))}


def _windows_fit(node: Node) -> bool:
    return not any(_missing_positions(window) for window in _relations(node) if isinstance(window, Window))


def _window_settings(node: Node) -> Iterator[Repair]:
    """Sets or shifts the padding, stride, dilation or window on all spatial axes alike, so that the shapes fit."""
    with suppress(*_TRIPS):
        for names, least in () if _windows_fit(node) else _WINDOW_SETTINGS.items():
            now = {name: getattr(node.op, name) for name in names if hasattr(node.op, name)}
            for value in range(least, _LARGEST_SETTING if now else 0):
                shift = value - min(now[names[0]])
                for changes in (
                    {name: (value,) * len(values) for name, values in now.items()},
                    {name: tuple(max(least, n + shift) for n in values) for name, values in now.items()},
                ):
                    if _windows_fit(Node(node.op.model_copy(update=changes), node.inputs, node.outputs)):
                        yield {node: changes}


def type_repairs(node: Node) -> list[Repair]:
    """Gives each tensor the types of the others, the commonest first, and those that ports call for."""
    tensors = [tensor for tensor in tensors_of(node) if tensor.data_type and tensor.scalar is None]
    types = [data_type for data_type, _ in Counter(tensor.data_type for tensor in tensors).most_common()]
    types += [only for port, _ in connected(node) if (only := port.only_type)]
    return [{tensor: {"data_type": other}} for other in types for tensor in tensors if other != tensor.data_type]


def offset_repairs(node: Node) -> list[Repair]:
    """Lets each tensor find its tokens as another with the same sequences does."""
    tensors = [tensor for tensor in dict.fromkeys(tensors_of(node)) if len(tensor.dim) == len(tensor.stride) == 4]
    counts_tokens = any(tensor.ragged_offset_multiplier != 1 for tensor in tensors)
    repairs: list[Repair] = []
    for tensor, model in permutations(tensors, 2):
        if model.ragged_offset and model.stride[2] and tensor.dim[::2] == model.dim[::2]:
            multiplier, spare = divmod(model.ragged_offset_multiplier * tensor.stride[2], model.stride[2])
            if not spare and (multiplier == 1 or counts_tokens):
                fields = {"ragged_offset": model.ragged_offset, "ragged_offset_multiplier": multiplier}
                repairs.append({tensor: fields})
    return repairs
