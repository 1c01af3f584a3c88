import copy
import random

import pytest

import graphjson
from graphjson._analysis.canonical import canonical
from tests.analysis.edits import changes, disguised, filled, fingerprint, pointwise
from tests.support import document, fixture_id, fixtures, on_port, path_of


def rings(*sizes):
    """Sums of neighbouring inputs, around rings of these sizes."""
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    pairs = [
        (start + n, start + (n + 1) % size) for start, size in zip(starts, sizes, strict=True) for n in range(size)
    ]
    return pointwise(*(("ADD", 10_000 + a, a, b) for a, b in pairs))


SYMMETRIC = {
    "twin branches": pointwise(("NEG", 2, 1), ("NEG", 3, 1), ("ABS", 4, 2), ("ABS", 5, 3)),
    "ladder": pointwise(("ADD", 3, 1, 2), ("ADD", 4, 2, 1), ("MUL", 5, 3, 4), ("MUL", 6, 4, 3)),
    "one ring": rings(6),
    "two rings": rings(3, 3),
    "large rings": rings(200, 100, 100),
}


@pytest.mark.parametrize("path", fixtures("graphs")[::4], ids=fixture_id)
def test_uids_names_order_and_writer_do_not_count(path):
    doc = document(fixture_id(path))
    assert fingerprint(disguised(doc, random.Random(path.stem))) == fingerprint(doc)


@pytest.mark.parametrize("name", SYMMETRIC)
def test_nor_do_they_in_symmetric_graphs(name):
    assert len({fingerprint(disguised(SYMMETRIC[name], random.Random(seed))) for seed in range(5)}) == 1


def test_the_corpus_has_no_two_alike_but_for_the_callback_that_the_format_drops():
    by_fingerprint = {}
    for path in fixtures("graphs"):
        by_fingerprint.setdefault(graphjson.load(path).fingerprint(), []).append(path.stem)
    assert [names for names in by_fingerprint.values() if len(names) > 1] == [["sdpa", "sdpa_score_mod"]]


def test_a_stored_fingerprint_keeps_its_meaning():
    """A change here needs a new scheme in the hash, since plan files and users' caches hold fingerprints."""
    pinned = "b2bf4a8ea17d78ad696ab57a556fa76e5ef5abf0d11fe99c96df81bb8472330a"
    assert graphjson.load(path_of("sdpa_ragged_shared_offset")).fingerprint() == pinned


def test_sharing_counts():
    assert fingerprint(pointwise(("MUL", 3, 1, 1))) != fingerprint(pointwise(("MUL", 3, 1, 2)))
    assert fingerprint(rings(6)) != fingerprint(rings(3, 3))
    one_copy = pointwise(("NEG", 2, 1), ("ADD", 4, 2, 2))
    assert fingerprint(one_copy) != fingerprint(pointwise(("NEG", 2, 1), ("NEG", 3, 1), ("ADD", 4, 2, 3)))


def test_tensors_at_one_position_play_one_role():
    doc = document("sdpa_backward_ragged")

    def roles(doc):
        graph = filled(doc)
        (node,) = graph.nodes
        ports = {tensor: port for port, tensor in (node.inputs | node.outputs).items()}
        ports |= {node[port].ragged_offset: f"offsets of {port}" for port in ("Q", "Stats")}
        return [ports[tensor] for tensor in canonical(graph).tensors]

    assert roles(doc) == roles(disguised(doc, random.Random(1)))


def with_scalar(value):
    doc = pointwise(("MUL", 3, 1, 2))
    data_type = value.get("type") or {3: "FLOAT", 4: "DOUBLE"}[value["index"]]
    held = {"pass_by_value": value}
    if "raw" in value:
        held = {"has_compile_time_constant": True, "compile_time_constant_value": value}
    doc["tensors"][1].update(held, dim=[1, 1], stride=[1, 1], is_pass_by_value=True, data_type=data_type)
    return doc


def test_every_bit_of_a_scalar_counts():
    digits = ("00000000", "80000000", "3F800000", "3F800001", "7FC00000", "7FC00001", "7F7FFFFF", "7F800000")
    scalars = [{"index": 3, "value": bits} for bits in digits] + [{"type": "FLOAT", "raw": bits} for bits in digits]
    scalars += [{"index": 4, "value": value} for value in (0.0, -0.0, 1.0, 1.0000000000000002)]
    assert len({fingerprint(with_scalar(scalar)) for scalar in scalars}) == len(scalars)


@pytest.mark.parametrize("index, first, second", [(3, "3f80000a", "3F80000A"), (4, 2, 2.0)])
def test_the_spelling_of_a_scalar_does_not(index, first, second):
    assert changes(*(with_scalar({"index": index, "value": value}) for value in (first, second))) == []


@pytest.mark.parametrize("place", ["document", "context", "node", "tensor", "mode"])
def test_what_a_newer_frontend_added_counts(place):
    def written(value):
        doc = pointwise(("NEG", 2, 1)) | {"cudnn_frontend_version": 19900}
        entry = {"document": doc, "context": doc["context"], "tensor": doc["tensors"][0]}.get(place, doc["nodes"][0])
        entry["mode" if place == "mode" else "novelty"] = value
        return doc

    assert fingerprint(written("A")) != fingerprint(written("B"))
    (change,) = changes(written("A"), written("B"))
    assert change.endswith('"A" → "B"')


def test_what_cannot_change_results_does_not_count():
    doc, other = document("sdpa"), document("sdpa")
    other["nodes"][0]["implementation"] = "COMPOSITE" if doc["nodes"][0]["implementation"] == "UNIFIED" else "UNIFIED"
    for port in "QKVO":
        on_port(other, port)["data_type"] = doc["context"]["io_data_type"]
    other["context"]["io_data_type"] = None
    assert fingerprint(other) == fingerprint(doc)

    doc = pointwise(("NEG", 2, 1))
    other = copy.deepcopy(doc)
    other["nodes"][0].update(swish_beta="40000000", compute_data_type="FLOAT")
    other["tensors"][1].update(dim=[], stride=[])
    assert fingerprint(other) == fingerprint(doc)


@pytest.mark.parametrize("key", ["intermediate_data_type", "compute_data_type"])
def test_the_types_within_attention_count(key):
    doc = document("sdpa_backward")
    doc["context"][key] = "HALF"
    assert changes(document("sdpa_backward"), doc) == [f"SDPA_BWD (node 0): {key} FLOAT → HALF"]


def test_long_chains_need_no_recursion():
    doc = pointwise(*(("NEG", uid + 1, uid) for uid in range(3000)))
    offsets = doc["tensors"][0] | {"data_type": "INT32", "stride": [1] * 4}
    for tensor in doc["tensors"]:
        tensor.update(dim=[1, 1, 2, 4], stride=[8, 4, 4, 1], ragged_offset_uid=-1)
    doc["tensors"] += [
        offsets | {"uid": -n, "dim": [n + 1, 1, 1, 1], "ragged_offset_uid": -n - 1} for n in range(1, 3000)
    ]
    del doc["tensors"][-1]["ragged_offset_uid"]
    other = disguised(doc, random.Random(0))
    assert fingerprint(other) == fingerprint(doc)

    doc["tensors"][-1]["data_type"] = "INT64"
    assert changes(doc, other) == ["POINTWISE NEG (node 0): the offsets of uid -2998: data_type INT64 → INT32"]
