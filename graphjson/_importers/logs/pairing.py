"""Finds the frontend's document for each graph of cuDNN's own log, and restores the callbacks that documents lack."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from graphjson._analysis.canonical import canonical
from graphjson._diagnostics import listing
from graphjson._diagnostics.rules import legacy
from graphjson._importers.logs.census import Entry
from graphjson._importers.logs.outcome import Outcome
from graphjson._importers.opgraph import scores
from graphjson._importers.opgraph.restoring import restore_callbacks
from graphjson._importers.opgraph.summary import AttentionSummary
from graphjson._ir import Graph, present
from graphjson._ir.node import set_attributes
from graphjson._ir.scalars import Embedded
from graphjson._ops.attention import ports
from graphjson._serde.document import read
from graphjson._verify import check_graph


def pair(entries: list[Entry]) -> list[Entry]:
    """Merges each graph of cuDNN's own log into its frontend document, and returns the entries that remain."""
    documents = [entry for entry in entries if entry.is_from_frontend and entry.document]
    translated = [entry for entry in entries if not entry.is_from_frontend]
    merged: set[Entry] = set()
    if documents and translated:
        merged = _pair_attention(documents, translated) | _pair_others(documents, translated)
    # Where cuDNN's own log has the graph, it has told more exactly what a callback did.
    logged = {entry.attention.key for entry in translated if entry.attention}
    for entry in documents:
        if entry.attention and entry.attention.key not in logged and not entry.counts[False]:
            _refuse_if_expanded(entry)
    return [entry for entry in entries if entry not in merged]


def _refuse_if_expanded(entry: Entry) -> None:
    """Refuses attention that the frontend's log shows to have been built with more nodes than it has."""
    if not entry.document or entry.builds_with_unnamed_nodes < entry.counts[True] or b'"POINTWISE"' in entry.document:
        return
    message = "the frontend built this attention, or one logged beside it, with a callback that its document lacks"
    help = "Add cuDNN's own log, which holds the callback's operations: set CUDNN_LOGLEVEL_DBG=3 and CUDNN_LOGDEST_DBG."
    entry.refuse(legacy.CALLBACK_LOST.at(None, (), message, help), "attention with a score callback")


def _merge(entry: Entry, documents: list[Entry]) -> None:
    """With several documents, which differ in values that cuDNN does not log, the outcome is of an unknown one."""
    for document in documents:
        for process, outcome in entry.outcomes.items():
            known = outcome if len(documents) == 1 else Outcome(outcome.cudnn_version, outcome.sm_version)
            document.outcomes.setdefault(process, known)


def _pair_others(documents: list[Entry], translated: list[Entry]) -> set[Entry]:
    translated = [entry for entry in translated if entry.document and not entry.attention]
    by_shape: defaultdict[str, list[Entry]] = defaultdict(list)
    for document in documents if translated else ():
        if not document.attention:
            by_shape[_without_values(document)].append(document)
    merged = {entry: found for entry in translated if (found := by_shape.get(_without_values(entry)))}
    for entry, found in merged.items():
        _merge(entry, found)
    return set(merged)


def _without_values(entry: Entry) -> str:
    """Returns a fingerprint that ignores what cuDNN's own log lacks."""
    graph = check_graph(read(entry.document or b"", Graph())).analysis.resolved
    graph.context = replace(graph.context, sm_count=-1)
    for tensor in graph.tensors:
        if tensor.is_pass_by_value and (tensor.scalar is None or isinstance(tensor.scalar, Embedded)):
            tensor.scalar, tensor.dim, tensor.stride = None, (1,), (1,)
    for node in graph.nodes:
        if node.op.is_elementwise:
            zeros = [name for name in ("relu_lower_clip", "relu_lower_clip_slope") if getattr(node.op, name) == 0]
            set_attributes(node, **dict.fromkeys(zeros))
    return canonical(graph).fingerprint


def _lost(logged: AttentionSummary, document: AttentionSummary) -> list[str]:
    return [name for name in logged.features - document.features if name not in document.optional]


def _nearest(logged: AttentionSummary, documents: Iterable[Entry]) -> list[Entry]:
    """Returns the documents that cuDNN's graph may have been built from. A callback only ever adds to a graph."""
    by_distance: defaultdict[tuple[int, ...], list[Entry]] = defaultdict(list)
    for entry in documents:
        document = entry.attention
        assert document
        if document.optional.issuperset(document.features - logged.features):
            missing, extra = document.buffers - logged.buffers, logged.buffers - document.buffers
            unlike = (document.features - logged.features) + (logged.features - document.features)
            by_distance[missing.total(), len(_lost(logged, document)), extra.total(), unlike.total()].append(entry)
    return by_distance[min(by_distance)] if by_distance else []


def _pair_attention(documents: list[Entry], translated: list[Entry]) -> set[Entry]:
    by_key: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry in documents:
        if entry.attention:
            by_key[entry.attention.key].append(entry)
    # A document with the very fingerprint of a graph in cuDNN's log has absorbed that graph already.
    merged, confirmed = set(), {entry for entry in documents if entry.counts[False]}
    with_callback = []
    for entry in translated:
        if entry.attention and (nearest := _nearest(entry.attention, by_key.get(entry.attention.key, ()))):
            assert nearest[0].attention
            if lost := _lost(entry.attention, nearest[0].attention):
                with_callback.append((entry, nearest, lost))
            else:
                _merge(entry, nearest)
                merged.add(entry)
                confirmed.update(nearest)
    for entry, nearest, lost in with_callback:
        if len(nearest) == 1 and _restore(entry, nearest[0]):
            if nearest[0] not in confirmed:  # it was never built without a callback
                entry.counts[True] = nearest[0].counts[True]
                _merge(nearest[0], [entry])
                merged.add(nearest[0])
            continue
        if lost != [scores.BIAS] and b"_SCORE_MOD" not in (entry.document or b""):
            entry.document = None  # a callback's masks need not fill in -inf, as the frontend's do
        # One document may have been built both with a callback and without. Of several, nothing says which had it.
        if len(nearest) == 1 and nearest[0] in confirmed:
            if not entry.document:
                _refuse(entry, entry, lost)
            continue
        for document in nearest:
            _refuse(document, entry, lost)
        if not entry.document:
            _merge(entry, nearest)
            merged.add(entry)
    return merged


def _restore(logged: Entry, frontends: Entry) -> bool:
    """Gives a graph of cuDNN's log the frontend's document, with its names and values, and the logged callback."""
    if not (frontends.document and logged.attention):
        return False
    graph = read(frontends.document, Graph()).graph
    node = restore_callbacks(graph, logged.attention.operation_graph, has_same_uids=False)
    if node is None or node.op.has_lost_score_mod():
        return False
    logged.set_graph(graph)
    is_open = any(tensor.is_pass_by_value and not tensor.scalar for _, tensor in present(node, *ports.CAPTURES))
    logged.notes = ["The log lacks the values of the scalars that its callback reads, so they are inputs."] * is_open
    return True


def _refuse(entry: Entry, logged: Entry, lost: list[str]) -> None:
    message = (
        f"{logged.outline}: cuDNN's log ({logged.log}:{logged.line}) shows a score callback that the frontend's "
        f"document lacks: {listing(lost)}"
    )
    outline = f"{logged.outline}, with a score callback: {listing(lost)}"
    entry.refuse(legacy.CALLBACK_LOST.at(None, (), message), outline)
