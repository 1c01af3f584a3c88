"""The documents that the CPU benchmark reads, laid out as cudnn-frontend prints them."""

import json
from pathlib import Path
from typing import Any

import graphjson
from graphjson._ir.scalars import Float32

FIXTURES = Path(__file__).parent.parent / "fixtures"
ATTENTION = FIXTURES / "graphs/sdpa_ragged_shared_offset.json"

_MODES = ("ADD", "RELU_FWD", "MUL", "TANH_FWD")


def chain(length: int, *, inferred: bool = True, all_different: bool = False) -> str:
    """Pointwise nodes in a row, every other one with a second operand of its own.

    Unless `inferred`, the types and the shapes of the results are left empty, as before the frontend's `validate`.
    Real graphs repeat their layers, and graphjson checks equal nodes once. With `all_different` no two are equal.
    """
    document = json.loads((FIXTURES / "graphs/pointwise_add.json").read_text())
    node, tensor = document["nodes"][0], document["tensors"][0]
    virtual: dict[str, Any] = {"is_virtual": True}
    if not inferred:
        node["compute_data_type"] = tensor["data_type"] = None
        virtual |= {"dim": [], "stride": []}
    nodes: list[dict[str, Any]] = []
    tensors = [tensor | {"uid": 1, "name": "x"}]

    def new_tensor(name: str, *, is_virtual: bool) -> int:
        tensors.append(tensor | {"uid": len(tensors) + 1, "name": name} | (virtual if is_virtual else {}))
        return len(tensors)

    for index in range(length):
        inputs = {"IN_0": len(tensors)}
        if index % 2 == 0:
            inputs["IN_1"] = new_tensor(f"operand{index}", is_virtual=False)
        outputs = {"OUT_0": new_tensor(f"{index}::OUT_0", is_virtual=index < length - 1)}
        clip = Float32.of(index).digits if all_different else None
        links = {"name": str(index), "inputs": inputs, "outputs": outputs}
        nodes.append(node | links | {"mode": _MODES[index % len(_MODES)], "relu_upper_clip": clip})
    return graphjson.dumps(graphjson.loads(json.dumps(document | {"nodes": nodes, "tensors": tensors})))
