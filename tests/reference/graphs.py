"""Short ways to put one node in a graph and to run it on the reference."""

import numpy as np

import graphjson
from graphjson._arrays.binding import bind
from graphjson._inputs.index_checks import check_values
from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.scalars import Float32
from graphjson._ir.strides import row_major
from graphjson._ops.pointwise import Pointwise
from graphjson._reference import execute
from graphjson._verify import resolve
from tests.support import path_of

hexed = Float32.of
_TYPES = {"float64": "DOUBLE", "float32": "FLOAT", "int32": "INT32", "int64": "INT64", "uint8": "UINT8", "int8": "INT8"}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def ints(values, rank=4):
    """INT32 [n, 1, ...]."""
    return np.array(values, np.int32).reshape(-1, *[1] * (rank - 1))


def tensor(dim, data_type="DOUBLE", stride=None, **fields):
    return Tensor(tuple(dim), tuple(stride or row_major(dim)), data_type, **fields)


def graph_of(*nodes, data_type="DOUBLE"):
    """Unnamed tensors are named after their ports."""
    for node in nodes:
        for port, held in (node.inputs | node.outputs).items():
            held.name = held.name or f"{port}{'_' * port.isdigit()}"
    return resolve(Graph(nodes, Context(data_type, data_type, data_type)))


def with_length(name, length):
    """A fixture, resolved, whose ragged tensors declare this length."""
    graph = graphjson.load(path_of(name))
    for held in graph.tensors:
        if held.ragged_offset and held.dim[2] > 1:
            held.dim = (*held.dim[:2], length, held.dim[3])
    return resolve(graph)


def with_produced_offsets():
    """Ragged attention whose "q_offset" is "tokens" times "factor"."""
    graph = graphjson.load(path_of("sdpa_ragged_shared_offset"))
    offsets = graph.nodes[0]["Q"].ragged_offset
    offsets.is_virtual = True
    inputs = {"IN_0": tensor(offsets.dim, "INT32", name="tokens"), "IN_1": tensor([1] * 4, "INT32", name="factor")}
    graph.nodes.append(Node(Pointwise(mode="MUL", compute_data_type="INT32"), inputs, {"OUT_0": offsets}))
    return resolve(graph)


def run_graph(graph, arrays):
    """Outputs by name."""
    inputs = bind(graph, arrays)
    assert [finding.message for finding in check_values(graph, inputs) if finding.is_error] == []
    return {output.name: array for output, array in execute(graph, inputs).items()}


def run(op, inputs, outputs=None, *, data_type="DOUBLE", more=None):
    """An input is an array, or a tensor and its array. Outputs are tensors, or space-separated ports to infer."""
    pairs = {
        port: value if isinstance(value, tuple) else (tensor(value.shape, _TYPES[value.dtype.name]), value)
        for port, value in inputs.items()
    }
    if not isinstance(outputs, dict):
        outputs = {port: Tensor() for port in (outputs.split() if outputs else op.outputs.required)}
    node = Node(op, {port: held for port, (held, _) in pairs.items()}, outputs)
    graph = graph_of(node, data_type=data_type)
    return run_graph(graph, {held.name: array for held, array in pairs.values()} | (more or {}))


def assert_gradient(loss, at, gradient, *, step=1e-6, tolerance=1e-6):
    """Central differences along three random directions."""
    for seed in range(3):
        direction = normal(*at.shape, seed=seed + 100)
        slope = (loss(at + step * direction) - loss(at - step * direction)) / (2 * step)
        np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=tolerance, atol=tolerance)
