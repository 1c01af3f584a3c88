"""Short ways to write the graphs that the tests run."""

from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.strides import row_major
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction
from graphjson._verify import resolve


def tensor(dim, data_type="FLOAT", stride=None, **fields):
    return Tensor(tuple(dim), tuple(stride or row_major(dim)), data_type, **fields)


def virtual(data_type="FLOAT", dim=(), stride=()):
    return Tensor(tuple(dim), tuple(stride), data_type, is_virtual=True)


def real(data_type="FLOAT", dim=(), stride=()):
    """An output whose empty shape or strides are inferred."""
    return Tensor(tuple(dim), tuple(stride), data_type)


class Sketch:
    def __init__(self):
        self.nodes = []

    def add(self, op, inputs, result=None):
        """`inputs` are in the order of the kind's ports."""
        ports = map(str, range(len(inputs))) if op.inputs.numbered else op.inputs.names
        result = result or virtual()
        self.nodes.append(Node(op, dict(zip(ports, inputs, strict=False)), {op.outputs.required[0]: result}))
        return result

    def apply(self, mode, *inputs, into=None, compute="FLOAT", **attributes):
        return self.add(Pointwise(mode=mode, compute_data_type=compute, **attributes), inputs, into)

    def fold(self, mode, source, into, compute="FLOAT"):
        return self.add(Reduction(mode=mode, compute_data_type=compute), [source], into)

    def graph(self):
        return resolve(Graph(self.nodes, Context("FLOAT", "FLOAT", "FLOAT")))


def one_node(op, inputs, result):
    sketch = Sketch()
    sketch.add(op, inputs, result)
    return sketch.graph()
