import copy
import json
import random
from typing import get_args

import pytest

from graphjson._ir.scalars import Float32
from graphjson._ops import KINDS
from graphjson._ops.pointwise import ARITY
from tests.analysis.edits import changes, disguised, fingerprint, pointwise
from tests.support import cli, document, fixture_id, fixtures, on_port, path_of

OLDER = fixtures("built", "older/1.12.0", "older/1.18.0", "older/1.26.0", "older/1.27.0", "older/1.32.0")
#: Where the writer lost something, or wrote another graph.
UNLIKE = {
    **{f"older/{v}/names_duplicate_and_missing": "which is IN_0" for v in ("1.12.0", "1.18.0", "1.26.0")},
    **{f"older/{v}/scalar_runtime_param": "value FLOAT 0.3 → DOUBLE 0.3" for v in ("1.26.0", "1.27.0")},
    **{f"older/1.26.0/{name}": "--offset-type" for name in ("sdpa_backward_ragged", "sdpa_ragged_shared_offset")},
}


@pytest.mark.parametrize("path", OLDER, ids=fixture_id)
def test_each_built_and_older_document_is_its_twin(path):
    status, out, err = cli("diff", path, path_of(path.stem))
    if fixture_id(path) in UNLIKE:
        assert status == 1 and UNLIKE[fixture_id(path)] in out + err
    else:
        assert (status, out) == (0, "")


def test_changes_are_told_in_readable_terms(tmp_path):
    first, second = document("sdpa"), document("sdpa")
    first["nodes"][0]["attn_scale_value"] = Float32.of(0.125).digits
    second["nodes"][0]["attn_scale_value"] = Float32.of(0.0884).digits
    on_port(second, "K")["stride"] = [2048, 32, 64, 1]
    second["context"]["sm_count"] = 64
    for name, doc in (("a", first), ("b", disguised(second, random.Random(0)))):
        (tmp_path / name).write_text(json.dumps(doc))

    assert cli("diff", tmp_path / "a", tmp_path / "b") == (
        1,
        "context: sm_count -1 → 64\n"
        "SDPA (node 0): attn_scale 0.125 → 0.0884\n"
        "SDPA (node 0): K: stride [2048, 1024, 32, 1] → [2048, 32, 64, 1]\n",
        "3 differences\n",
    )


def test_a_node_put_into_a_chain_is_all_that_is_reported():
    chain = [("NEG", 2, 1), ("ABS", 3, 2), ("EXP", 4, 3), ("SIN", 5, 4)]
    longer = [*chain[:2], ("COS", 9, 3), ("EXP", 4, 9), chain[3]]
    added, relinked = sorted(changes(pointwise(*chain), pointwise(*longer)), key=len)
    assert added == "POINTWISE COS (node 2): added"
    assert relinked.startswith("POINTWISE EXP (node 2): IN_0: uid 3, which is OUT_0 of POINTWISE ABS (node 1) → uid 9")
    assert "POINTWISE COS (node 2): removed" in changes(pointwise(*longer), pointwise(*chain))


def test_one_changed_branch_among_twins_is_one_difference():
    doc = pointwise(*(("NEG", n, 1) for n in range(2, 9)), *(("ABS", n + 10, n) for n in range(2, 9)))
    other = copy.deepcopy(doc)
    other["nodes"][3]["mode"] = "EXP"
    (change,) = changes(doc, disguised(other, random.Random(0)))
    assert change.endswith("mode NEG → EXP")


def test_an_unreadable_path_is_no_difference(tmp_path):
    assert cli("diff", path_of("sdpa"), tmp_path / "absent").status == 2
    assert cli("diff", "-", "-").status == 2


def other_value(node, key, rng):
    value, annotation = node[key], KINDS[node["tag"]].model_fields[key].annotation
    choices = [choice for part in (annotation, *get_args(annotation)) for choice in get_args(part)]
    if key == "mode" and node["tag"] == "POINTWISE":
        choices = [mode for mode in ARITY if ARITY[mode] == ARITY[value]]
    if names := [choice for choice in choices if isinstance(choice, str)]:
        return rng.choice([name for name in names if name not in (value, "FLOAT" if value is None else "")] or [None])
    if isinstance(value, bool):
        return not value
    if "Float32" in str(annotation):
        return f"{int(value or '3E000000', 16) ^ 1:08X}"
    if isinstance(value, list):
        return [*value[:-1], [value[-1][0], value[-1][1] + 1] if isinstance(value[-1], list) else value[-1] + 1]
    return (value or 0) + 1


def change_attribute(doc, rng):
    node = rng.choice(doc["nodes"])
    keys = node.keys() & KINDS[node["tag"]].model_fields.keys() - {"implementation"}
    if node["tag"] == "POINTWISE":
        keys = {key for key in keys if node[key] is not None}
    if node["tag"] == "RESHAPE":
        keys -= {"dim", "stride"}
    key = rng.choice(sorted(keys or {"name"}))
    if keys and (value := other_value(node, key, rng)) is not None:
        node[key] = value
        return key.removesuffix("_value")
    return None


def change_tensor(doc, rng):
    tensor, key = rng.choice(doc["tensors"]), rng.choice(["dim", "stride", "data_type"])
    if key == "data_type":
        tensor[key] = "UINT32"
    else:
        tensor[key][rng.randrange(len(tensor[key]))] += 1
    return key


def change_link(doc, rng):
    """Makes a port or a ragged tensor use another's tensor, which leaves the graph with fewer of them."""
    if ragged := [tensor for tensor in doc["tensors"] if "ragged_offset_uid" in tensor]:
        tensor = rng.choice(ragged)
        for key in ("uid", "name", "multiplier"):
            tensor.pop(f"ragged_offset_{key}", None)
        return "ragged_offset"
    ports = rng.choice(doc["nodes"])["inputs"]
    if len(set(ports.values())) < 2:
        return None
    port = rng.choice(sorted(ports))
    ports[port] = rng.choice([uid for uid in ports.values() if uid != ports[port]])
    return "→"


@pytest.mark.parametrize("path", fixtures("graphs"), ids=fixture_id)
def test_any_change_is_found_and_named(path):
    rng, doc = random.Random(path.stem), document(path.stem)
    for change in (change_attribute, change_attribute, change_tensor, change_tensor, change_link):
        other = copy.deepcopy(doc)
        if named := change(other, rng):
            other = disguised(other, rng)
            assert any(named in line for line in changes(doc, other)), named
            assert fingerprint(other) != fingerprint(doc)
