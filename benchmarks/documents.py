"""The documents that the CPU benchmark reads, laid out as cudnn-frontend prints them."""

import gzip
import json
from pathlib import Path
from typing import Any

import graphjson

FIXTURES = Path(__file__).parent.parent / "fixtures"
ATTENTION = FIXTURES / "graphs/sdpa_ragged_shared_offset.json"

_MODES = ("ADD", "RELU_FWD", "MUL", "TANH_FWD")


def real_graphs() -> list[str]:
    return [path.read_text() for path in sorted(FIXTURES.glob("graphs/*.json"))]


def recorded_logs() -> dict[str, bytes]:
    """Returns the frontend's logs of JAX, PyTorch and a corpus graph, and cuDNN's own logs of two whole builds."""
    frontend = b"".join(path.read_bytes() for path in sorted(FIXTURES.glob("logs/*.log")))
    backend = b"".join(
        gzip.decompress((FIXTURES / f"logs/backend/{name}.log.gz").read_bytes()) for name in ("built", "callback")
    )
    return {"the frontend's log": frontend, "cuDNN's own log": backend}


def chain(length: int) -> str:
    """Returns a document of pointwise nodes in a row, every other one with a second operand of its own."""
    document = json.loads((FIXTURES / "graphs/pointwise_add.json").read_text())
    node, tensor = document["nodes"][0], document["tensors"][0]
    nodes: list[dict[str, Any]] = []
    tensors = [tensor | {"uid": 1, "name": "x"}]

    def new_tensor(name: str, *, is_virtual: bool) -> int:
        tensors.append(tensor | {"uid": len(tensors) + 1, "name": name, "is_virtual": is_virtual})
        return len(tensors)

    for index in range(length):
        inputs = {"IN_0": len(tensors)}
        if index % 2 == 0:
            inputs["IN_1"] = new_tensor(f"operand{index}", is_virtual=False)
        outputs = {"OUT_0": new_tensor(f"{index}::OUT_0", is_virtual=index < length - 1)}
        links = {"name": str(index), "inputs": inputs, "outputs": outputs}
        nodes.append(node | links | {"mode": _MODES[index % len(_MODES)]})
    return graphjson.dumps(graphjson.loads(json.dumps(document | {"nodes": nodes, "tensors": tensors})))
