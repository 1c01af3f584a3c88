"""Ways to write a document otherwise, and ways to change what it means."""

import copy
import json

import graphjson
from graphjson._analysis.canonical import canonical
from graphjson._analysis.differences import differences
from graphjson._verify import check_graph


def filled(doc):
    return check_graph(graphjson.loads(json.dumps(doc))).analysis.resolved


def fingerprint(doc):
    return canonical(filled(doc)).fingerprint


def changes(first, second):
    return [str(difference) for difference in differences(filled(first), filled(second))]


def disguised(doc, rng):
    """The same graph with other uids, names, orders and writer."""
    doc = copy.deepcopy(doc)
    uids = [tensor["uid"] for tensor in doc["tensors"]]
    renumbered = dict(zip(uids, rng.sample(range(1000, 1000 + 9 * len(uids)), len(uids)), strict=True))
    for tensor in doc["tensors"]:
        tensor.update(uid=renumbered[tensor["uid"]], name=f"t{rng.randrange(3)}")
        tensor.pop("ragged_offset_name", None)
        if "ragged_offset_uid" in tensor:
            tensor["ragged_offset_uid"] = renumbered[tensor["ragged_offset_uid"]]
    for node in doc["nodes"]:
        node["name"] = f"n{rng.randrange(3)}"
        for side in ("inputs", "outputs"):
            ports = rng.sample(list(node[side]), len(node[side]))
            node[side] = {port: renumbered[node[side][port]] for port in ports}
    rng.shuffle(doc["nodes"])
    rng.shuffle(doc["tensors"])
    doc["context"]["name"] = "another"
    return doc | {"gid": rng.randrange(99), "cudnn_frontend_version": 13200, "cudnn_backend_version": "9.27.0"}


def pointwise(*nodes):
    """A document of (mode, output, inputs...) on numbered tensors of one shape."""
    written = {output for _, output, *_ in nodes}
    read = {uid for _, _, *inputs in nodes for uid in inputs}
    unset = ("axis", "compute_data_type", "elu_alpha", "softplus_beta", "swish_beta")
    unset += ("relu_lower_clip", "relu_lower_clip_slope", "relu_upper_clip")
    tensor = {"data_type": None, "dim": [2, 4], "stride": [4, 1], "reordering_type": "NONE"}
    tensor |= {"is_pass_by_value": False, "pass_by_value": None}
    return {
        "json_version": "2.0",
        "gid": 1,
        "context": dict.fromkeys(("io_data_type", "intermediate_data_type", "compute_data_type"), "FLOAT"),
        "nodes": [
            dict.fromkeys(unset)
            | {"tag": "POINTWISE", "name": "", "mode": mode, "outputs": {"OUT_0": output}}
            | {"inputs": {f"IN_{index}": uid for index, uid in enumerate(inputs)}}
            for mode, output, *inputs in nodes
        ],
        "tensors": [
            copy.deepcopy(tensor) | {"uid": uid, "is_virtual": uid in written and uid in read}
            for uid in sorted(written | read)
        ],
    }
