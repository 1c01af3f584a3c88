"""Translates each operation of cuDNN's own log into a node."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from pydantic import ValidationError

from graphjson._diagnostics import abridged, listing, quote
from graphjson._importers.opgraph import attention_ops
from graphjson._importers.opgraph.attributes import OPS, Tensors, pointwise_parameters
from graphjson._importers.opgraph.fields import Fields, Untranslatable
from graphjson._importers.opgraph.keys import PORTS
from graphjson._importers.opgraph.steps import Steps
from graphjson._importers.opgraph.tensors import TensorTable
from graphjson._ir import DataType, Node, Op, Tensor
from graphjson._ops import convolution, layout, matmul, pointwise
from graphjson._ops.attention import ports as attention
from graphjson._ops.common import X, Y

_MOST_PROBLEMS = 5
#: cuDNN documents alpha1 and alpha2 as factors of the operands only for these modes.
_SCALABLE_MODES = ("ADD", "MUL", "MIN", "MAX")


class Translator:
    """Reads the value of a log entry's `operationGraph` into nodes, or raises Untranslatable."""

    def __init__(self, operation_graph: Any) -> None:
        self.nodes: list[Node] = []
        self.notes: list[str] = []
        #: The compute type of the nodes that cannot state their own.
        self.default_compute_type: DataType = "FLOAT"
        self._tensors = TensorTable()
        graph = Fields(operation_graph, "the graph")
        self.is_dynamic = graph.take("isDynamicShapeEnabled", bool, False)
        self.is_overridable = graph.take("isOverrideShapeEnabled", bool, False)
        self._add_graph(graph)

    def _add_graph(self, graph: Fields) -> None:
        """Adds the nodes of a graph or a subgraph, or raises Untranslatable with the problem of each operation."""
        graph.ignore("finalizeMode")  # the pattern that cuDNN matched, which follows from the operations
        for entry in graph.take("tensors", list):
            self._tensors.add(entry)
        problems: dict[str, None] = {}
        for entry in graph.take("nodes", list):
            try:
                self.nodes += self._operation(entry)
            except Untranslatable as error:
                problems[str(error)] = None
        if problems:
            raise Untranslatable("; ".join(abridged(list(problems), _MOST_PROBLEMS)))
        graph.finish()
        self._tensors.number_new()

    def _operation(self, entry: Any) -> list[Node]:
        fields = Fields(entry, "an operation")
        descriptor = fields.take("operation", str)
        name = fields.owner = descriptor.removeprefix("CUDNN_BACKEND_OPERATION_").removesuffix("_DESCRIPTOR")
        if name not in PORTS:
            raise Untranslatable(f"graphjson does not know the operation {quote(descriptor)}")
        tensors = {port: self._tensors[fields.take(key, str)] for key, port in PORTS[name].items() if key in fields}
        try:
            nodes = (
                [_node(OPS[name](fields, tensors), tensors)] if name in OPS else _READERS[name](self, fields, tensors)
            )
        except KeyError as port:
            raise fields.refuse(f"it has no tensor for {port}") from None
        except ValidationError as invalid:
            raise fields.refuse(f"graph JSON cannot hold its {invalid.errors()[0]['loc'][0]}") from None
        fields.finish()
        return nodes

    def _convolution(self, fields: Fields, tensors: Tensors, *, kind: type[convolution.Convolution]) -> list[Node]:
        is_even = "pad" in fields
        before = fields.integers("pad" if is_even else "pad_lower")
        compute_type = fields.data_type("mathPrec")
        op = kind(
            compute_data_type=compute_type,
            pre_padding=before,
            post_padding=before if is_even else fields.integers("pad_upper"),
            stride=fields.integers("stride"),
            dilation=fields.integers("dilation"),
            math_mode=fields.choice("mode", "CUDNN_", ("CROSS_CORRELATION", "CONVOLUTION")),
        )
        node = _node(op, tensors)
        image, weight = (tensors[port].dim for port in kind.operands[:2])
        if not len(image) == len(weight) == len(before) + 2:
            raise fields.refuse(f"graph JSON cannot express {len(before)} spatial axes in tensors of rank {len(image)}")
        if "groupCount" in fields and (groups := fields.take("groupCount", int)) * weight[1] != image[1]:
            raise fields.refuse(f"{groups} groups of {weight[1]} channels are not the image's {image[1]}")
        return self._blended(node, fields, compute_type)

    def _blended(self, node: Node, fields: Fields, compute_type: DataType) -> list[Node]:
        """Makes a convolution's output alpha * result + beta * the output's earlier contents."""
        alpha, beta = fields.take("alpha", float, 1.0), fields.take("beta", float, 0.0)
        if (alpha, beta) == (1, 0):
            return [node]
        ((port, output),) = node.outputs.items()
        steps = Steps(compute_type, self._tensors.new)
        node.outputs[port] = result = steps.virtual(output, compute_type)
        result = steps.scaled(result, alpha)
        if beta:
            if output.is_virtual:
                raise fields.refuse(f"beta is {beta}, but the output is virtual and so has no earlier contents")
            earlier = Tensor(output.dim, output.stride, output.data_type, f"{port}_before", alignment=output.alignment)
            steps.apply("ADD", result, steps.scaled(self._tensors.new(earlier), beta))
            self.notes.append(f"beta is not 0, so the earlier contents of {port} are the input {port}_before.")
        return [node, *steps.ending_in(output)]

    def _pointwise(self, fields: Fields, tensors: Tensors) -> list[Node]:
        mode = fields.choice("pointwiseMode", "CUDNN_POINTWISE_", get_args(pointwise.PointwiseMode))
        fields.owner = f"POINTWISE {mode}"
        compute_type = fields.data_type("mathPrec")
        op = pointwise.Pointwise(mode=mode, compute_data_type=compute_type, **pointwise_parameters(mode, fields))
        if mode.endswith("_BWD"):
            gradient, result = (self._tensors[fields.take(key, str)] for key in ("dY", "dX"))
            if tensors.keys() != {pointwise.IN_0}:
                raise fields.refuse("it has other operands than X, dY and dX")
            tensors = {pointwise.IN_0: gradient, pointwise.IN_1: tensors[pointwise.IN_0], pointwise.OUT_0: result}
        steps = Steps(compute_type, self._tensors.new)
        for key, port in (("alpha1", pointwise.IN_0), ("alpha2", pointwise.IN_1)):
            if (factor := fields.take(key, float, 1.0)) != 1 and port in tensors:
                if mode not in _SCALABLE_MODES:
                    raise fields.refuse(f"graphjson does not know what {key} = {factor} does in this mode")
                tensors[port] = steps.scaled(tensors[port], factor)
        return [*steps.nodes, _node(op, tensors)]

    def _concatenate(self, fields: Fields, tensors: Tensors) -> list[Node]:
        inputs = {str(index): self._tensors[name] for index, name in enumerate(fields.take("inputDescs", list))}
        in_place = fields.take("inplaceIndex", int, -1)
        op = layout.Concatenate(axis=fields.take("axis", int), in_place_index=None if in_place < 0 else in_place)
        return [Node(op, inputs, {Y: tensors[Y]})]

    def _experts(self, fields: Fields, tensors: Tensors, *, is_backward: bool) -> list[Node]:
        self.default_compute_type = fields.data_type("mathPrec")
        if is_backward:
            return [_node(matmul.MoeGroupedMatmulBackward(), tensors)]
        mode = fields.choice("mode", "CUDNN_MOE_GROUPED_MATMUL_MODE_", ("NONE", "GATHER", "SCATTER"))
        return [_node(matmul.MoeGroupedMatmul(mode=mode, top_k=fields.take("topK", int, 0)), tensors)]

    def _unified_attention(self, fields: Fields, tensors: Tensors) -> list[Node]:
        """Returns the attention operation, with its softmax's ports. The nodes of its subgraph join the graph."""
        stats_use_log2 = False
        if "subgraph" in fields:
            self._add_graph(Fields(fields.take("subgraph", dict), "the subgraph of SDPA_FWD"))
            tensors[attention_ops.RAW_SCORES] = self._tensors[fields.take("subgraphInputUid", int)]
            tensors[attention_ops.FINAL_SCORES] = self._tensors[fields.take("subgraphOutputUid", int)]
        if "softmax" in fields:
            *_, softmax = self._operation(fields.take("softmax", dict))
            if not isinstance(softmax.op, attention_ops.Softmax):
                raise fields.refuse(f'its "softmax" is a {softmax.tag}')
            stats_use_log2, tensors[attention_ops.WEIGHTS] = softmax.op.stats_use_log2, softmax[Y]
            tensors |= {port: t for port, t in (softmax.inputs | softmax.outputs).items() if port not in (X, Y)}
        op = attention_ops.UnifiedAttention(
            compute_data_type=fields.data_type("computeType", "FLOAT"),
            dropout_probability=fields.single("dropoutProbability", 0.0),
            unfuse_fma=fields.take("unfuseFma", bool, False),
            stats_use_log2=stats_use_log2,
        )
        if any(len(tensors[port].dim) != 4 for port in (attention.Q, attention.K, attention.V)):
            raise fields.refuse("Q, K and V must have rank 4")
        return [_node(op, tensors)]


def _node(op: Op, tensors: Tensors) -> Node:
    if foreign := [port for port in tensors if op.port(port) is None]:
        raise Untranslatable(f"{op.tag} has no port for {listing(foreign)}")
    if missing := [port for port in (*op.inputs.required, *op.outputs.required) if port not in tensors]:
        raise Untranslatable(f"{op.tag} has no tensor for {listing(missing)}")
    inputs, outputs = (
        {port: tensors[port] for port in side.names if port in tensors} for side in (op.inputs, op.outputs)
    )
    return Node(op, inputs, outputs)


#: The operations that need more than their own attributes, or that become several nodes.
_READERS: dict[str, Callable[[Translator, Fields, Tensors], list[Node]]] = {
    "CONVOLUTION_FORWARD": partial(Translator._convolution, kind=convolution.ConvFprop),
    "CONVOLUTION_BACKWARD_DATA": partial(Translator._convolution, kind=convolution.ConvDgrad),
    "CONVOLUTION_BACKWARD_FILTER": partial(Translator._convolution, kind=convolution.ConvWgrad),
    "POINTWISE": Translator._pointwise,
    "CONCAT": Translator._concatenate,
    "MOE_GROUPED_MATMUL": partial(Translator._experts, is_backward=False),
    "MOE_GROUPED_MATMUL_BWD": partial(Translator._experts, is_backward=True),
    "SDPA_FWD": Translator._unified_attention,
}
