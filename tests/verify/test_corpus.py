import json
from random import Random

import pytest

import graphjson
from tests.mutation import mutate
from tests.support import CURRENT, FIXTURES, cli, document, fixture_id, fixtures, found

MISTAKES = json.loads((FIXTURES / "mistakes/manifest.json").read_text())
WARNINGS = {
    "graphs/pointwise_broadcast": ["GJ705"],  # cuDNN's recorded answer is wrong
    "graphs/sdpa_ragged_nested_offsets": ["GJ705"],  # right only because its outer offsets are the identity
    "graphs/sdpa_mxfp8": ["GJ507"],  # an H100 cannot run it
    "graphs/sdpa_mxfp8_backward": ["GJ507"],
    # These name 9.19, which refused them on the H100.
    **{f"graphs/{name}": ["GJ506"] for name in ("layout_transpose", "moe_grouped_matmul_backward")},
    **{f"graphs/{name}": ["GJ506"] for name in ("rope", "rope_backward", "rope_sdpa")},
    "mistakes/base/slice_transpose": ["GJ506"],
    # The H100 ran these rightly, but other GPUs refuse the first and get the second wrong with the same cuDNN.
    **{f"{folder}/sdpa_backward_ragged": ["GJ507"] for folder in ("graphs", "built", "older/1.27.0", "older/1.32.0")},
    "graphs/sdpa_paged_decode": ["GJ705"],
    "graphs/select_logical_not": ["GJ120"],  # its recorder left a comparison unread
}


@pytest.mark.parametrize("path", fixtures("graphs", "mistakes/base", "older/1.27.0", "older/1.32.0"), ids=fixture_id)
def test_a_real_graph_raises_no_false_alarm(path):
    assert [code for code, _ in found(path)] == WARNINGS.get(fixture_id(path), [])


@pytest.mark.parametrize("path", fixtures("built"), ids=fixture_id)
def test_a_built_document_gets_only_a_note(path):
    note, *others = found(path)
    assert (note, [code for code, _ in others]) == (("GJ504", "/nodes/0/inputs"), WARNINGS.get(fixture_id(path), []))


@pytest.mark.parametrize("path", fixtures("special"), ids=fixture_id)
def test_a_special_document_has_no_error(path):
    assert {diagnostic.severity for diagnostic in graphjson.validate(path)} <= {"warning"}


def entry_of(pointer):
    return "/".join(pointer.split("/")[:3])


def touching(doc, entry):
    """The entry, and the nodes or tensors that it is linked to."""
    at = {tensor["uid"]: f"/tensors/{index}" for index, tensor in enumerate(doc["tensors"])}
    links = [
        {f"/nodes/{index}", at.get(uid)}
        for index, node in enumerate(doc["nodes"])
        for uid in (node["inputs"] | node["outputs"]).values()
    ]
    return {entry}.union(*(link for link in links if entry in link))


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake["file"])
def test_a_mistake_gives_one_error_where_it_is(mistake):
    status, out, _ = cli("validate", "--format", "json", FIXTURES / "mistakes" / mistake["file"])
    (error,) = json.loads(out)
    assert (status, error["severity"]) == (1, "error")
    assert error["line"] and error["column"] and error["help"]
    if error["code"] != "GJ101" and mistake["pointer"] != "/tensors":
        base = document(f"mistakes/base/{mistake['base'].removesuffix('.json')}")
        assert entry_of(error["pointer"]) in touching(base, entry_of(mistake["pointer"]))


@pytest.mark.parametrize("seed", range(4))
def test_random_slips_give_findings_and_whatever_loads_round_trips(seed):
    random, loaded = Random(seed), 0
    for path in CURRENT * 5:
        doc = json.loads(path.read_text())
        if seed == 3:
            doc["cudnn_frontend_version"] = 20000
        for _ in range(random.randint(1, 3)):
            mutate(doc, random)
        is_valid = all(diagnostic.severity != "error" for diagnostic in graphjson.validate(doc))
        try:
            graph = graphjson.loads(json.dumps(doc))
        except graphjson.GraphError:
            assert not is_valid
            continue
        if doc.get("json_version") == "2.0":
            loaded += 1
            assert all(diagnostic.severity != "error" for diagnostic in graphjson.validate(graph)) == is_valid
            assert json.loads(graphjson.dumps(graph)) == doc
    assert loaded > 100
