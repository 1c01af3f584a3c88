"""Break one thing in a valid fixture: the one error names that thing, and its help makes the graph valid again."""

import json
import re
from collections import Counter
from random import Random

import pytest

import graphjson
from graphjson._diagnostics.rules.ragged import OFFSETS_CYCLE, OFFSETS_SHARED_WRONGLY, RAGGED_LAYOUT
from graphjson._ir.strides import axis_order, packed
from tests.support import by_uid, fixture_id, fixtures, on_port
from tests.verify.cases import RAGGED, extent
from tests.verify.test_rules import edited

TENSOR = r'(?:\w+ )?(?:"[^"]*" )?\(?uid (\d+)\)?'


def errors_of(doc):
    return [found for found in graphjson.validate(doc) if found.severity == "error"]


def shaped_tensors(doc):
    return [entry for entry in doc["tensors"] if entry["dim"] and entry["stride"] and not entry["is_pass_by_value"]]


def extent_alone(doc, random):
    """As when someone edits a document."""
    entry = random.choice(shaped_tensors(doc))
    axis = random.choice([axis for axis, n in enumerate(entry["dim"]) if n > 1] or [0])
    was = entry["dim"][axis]
    entry["dim"][axis] = random.choice([was + 1, was * 2, was * 3 // 4 or 3])
    return entry


def extent_with_strides(doc, random):
    """As when a program computes the strides from the wrong extent."""
    entry = extent_alone(doc, random)
    entry["stride"] = list(packed(entry["dim"], axis_order(entry["stride"])))
    return entry


def order_of_axes(doc, random):
    entry = random.choice(shaped_tensors(doc))
    axis = random.randrange(max(1, len(entry["dim"]) - 1))
    for key in ("dim", "stride"):
        entry[key][axis : axis + 2] = reversed(entry[key][axis : axis + 2])
    return entry


def rank(doc, random):
    entry = random.choice(shaped_tensors(doc))
    if 1 in entry["dim"][:-1]:
        axis = entry["dim"].index(1)
        del entry["dim"][axis], entry["stride"][axis]
    else:
        entry["dim"].insert(0, 1), entry["stride"].insert(0, max(entry["stride"]))
    return entry


def data_type(doc, random):
    entry = random.choice(shaped_tensors(doc))
    entry["data_type"] = random.choice(["HALF", "FLOAT", "INT32"])
    return entry


def multiplier(doc, random):
    if ragged := [entry for entry in doc["tensors"] if entry.get("ragged_offset_uid")]:
        entry = random.choice(ragged)
        entry["ragged_offset_multiplier"] = entry.get("ragged_offset_multiplier", 1) * 2
        return entry
    return None


def window(doc, random):
    if nodes := [node for node in doc["nodes"] if "pre_padding" in node]:
        node, keys = random.choice(nodes), random.choice([["pre_padding", "post_padding"], ["stride"]])
        node.update({key: [value + 1 for value in node[key]] for key in keys})
        return {"uid": keys[0]}
    return None


def follow(doc, instruction):
    """Does what one sentence of a help says, and returns what it changed: uids, or the names of attributes."""
    if settings := {key: json.loads(values) for key, values in re.findall(r"(\w+) to (\[.*?\])", instruction)}:
        next(node for node in doc["nodes"] if "pre_padding" in node).update(settings)
        return list(settings)[:1]
    changed = []
    for part in instruction[len("give ") :].split(", and ") if instruction.lower().startswith("give ") else ():
        if match := re.fullmatch(rf"{TENSOR} (.*)", part):
            entry = by_uid(doc, int(match[1]))
            for key, value in re.findall(r"(dim|stride|data_type|ragged_offset_multiplier) (\[.*?\]|\w+)", match[2]):
                entry[key] = value if key == "data_type" else json.loads(value)
            changed.append(entry["uid"])
    return changed


def judge(doc, broken):
    """Says whether the one error names what is broken alone, or among others that it cannot be told from."""
    if len(errors := errors_of(doc)) != 1:
        return "several errors" if errors else "still valid"
    named = []
    for instruction in re.split(r"\. (?:Or )?", errors[0].help.removesuffix(".")):
        if changed := follow(mended := json.loads(json.dumps(doc)), instruction):
            if errors_of(mended):
                return "wrong help"
            named.append(changed)
    if not named:
        return "no repair"
    return "named" if named == [[broken["uid"]]] else "tied" if [broken["uid"]] in named else "blames another"


#: For these, the rule's own help says what to do, or the document holds too little to propose one value.
WITHOUT_REPAIR = {"GJ304", "GJ403", "GJ408"}


@pytest.mark.parametrize(
    ("slip", "least_named"),
    [(extent_alone, 0.8), (extent_with_strides, 0.5), (order_of_axes, 0.6), (rank, 0.55), (data_type, 0.7),
     (multiplier, 1), (window, 0)],
)  # fmt: skip
def test_one_slip_is_named_and_its_help_mends_it(slip, least_named):
    random, outcomes = Random(1), Counter()
    for path in fixtures("graphs", "mistakes/base"):
        doc = json.loads(path.read_text())
        if (broken := slip(doc, random)) and (outcome := judge(doc, broken)) != "still valid":
            assert outcome in ("named", "tied") or errors_of(doc)[0].code in WITHOUT_REPAIR, (fixture_id(path), outcome)
            outcomes[outcome] += 1
    assert outcomes["named"] >= least_named * outcomes.total() and outcomes["no repair"] <= 2 < outcomes.total()


@pytest.mark.parametrize(
    ("name", "edit", "port", "words"),
    [
        ("sdpa_paged", extent("Q O", 0, 17), "Q", "agree on 3 for axis 0 (batch)"),
        ("sdpa", extent("Q", 0, 17), "Q", "K, V and O agree on"),
        ("sdpa_backward", extent("K", 2, 48), "K", "V, dK and dV agree on"),
        ("batchnorm_inference", extent("X Y", 1, 24), "X", "agree on 16 for axis 1"),
        (RAGGED, extent("Q", 0, 3), "Q", "agree on 2 for axis 0 (batch)"),  # the check of its offsets trips first
    ],
)
def test_the_outvoted_operand_is_blamed(name, edit, port, words):
    (error,) = errors_of(edited(name, [edit]))
    assert error.pointer == f"/nodes/0/inputs/{port}"
    assert words in error.message


def test_two_tensors_with_no_third_are_both_offered():
    (error,) = errors_of(edited("pointwise_relu", [extent("IN_0", 2, 12)]))
    assert re.fullmatch(r"Give OUT_0 .* Or give IN_0 .* The graph does not tell which is wrong\.", error.help)


def test_a_slip_is_traced_back_through_inferred_tensors():
    g = graphjson.Graph(io_data_type="HALF")
    product = g.tensor([1, 8, 16], "a") @ g.tensor([1, 16, 32], "b")
    g.output(g.relu(product) + g.tensor([1, 1, 32], "bias"), "y")
    doc = json.loads(graphjson.dumps(g))
    for entry in doc["tensors"]:
        if entry["is_virtual"]:
            entry.update(dim=[], stride=[])
    extent("B", 2, 24)(doc)
    (error,) = errors_of(doc)
    assert error.message.startswith('"b"') and judge(doc, on_port(doc, "B")) == "named"


def test_unrelated_slips_are_all_reported():
    errors = errors_of(edited("sdpa_backward", [extent("dO", 2, 48), extent("Stats", 1, 5)]))
    assert sorted(error.help.split()[1] for error in errors) == ["Stats", "dO"]


def test_no_repair_is_offered_for_an_error_of_a_tensor_that_no_node_has():
    doc = edited(RAGGED, [])
    query = on_port(doc, "Q")
    doc["tensors"].append(query | {"uid": 1000, "name": "spare", "stride": [2 * step for step in query["stride"]]})
    (error,) = errors_of(doc)
    assert error.message.startswith('"spare"') and error.help == OFFSETS_SHARED_WRONGLY.help


def test_a_tensor_is_checked_where_no_node_could_be_read():
    doc = edited("matmul_int8", [])
    weights, data, product = doc["tensors"]
    weights["ragged_offset_uid"], product["ragged_offset_uid"] = data["uid"], product["uid"]
    assert {error.code for error in errors_of(doc)} == {OFFSETS_CYCLE.code, RAGGED_LAYOUT.code}
