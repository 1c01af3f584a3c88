"""A user's program: builds the named graphs with cudnn-frontend for an H100, so that both logs can be taken of it."""

import sys
from contextlib import suppress

from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.targets import load_target

cudnn = frontend()
HALF, FLOAT = cudnn.data_type.HALF, cudnn.data_type.FLOAT


def new_graph():
    return load_target("h100").new_graph(io_data_type=HALF, intermediate_data_type=FLOAT, compute_data_type=FLOAT)


def tensor(graph, dim, stride=None, data_type=HALF, **more):
    stride = stride or [dim[1] * dim[2] * dim[3], dim[2] * dim[3], dim[3], 1]
    return graph._make_tensor(dim=dim, stride=stride, data_type=data_type, **more)


def output(result, dim, data_type=HALF):
    result.set_output(True).set_dim(dim).set_stride([dim[1] * dim[2] * dim[3], dim[2] * dim[3], dim[3], 1])
    result._set_data_type(data_type)


def convolution(graph):
    image, weight = tensor(graph, [2, 8, 9, 9], [648, 1, 72, 8]), tensor(graph, [16, 8, 3, 3], [72, 1, 24, 8])
    graph.conv_fprop(image, weight, padding=[1, 1], stride=[1, 1], dilation=[1, 1]).set_output(True)


def refused(graph):
    """No engine quantizes blocks alone on an H100."""
    source = graph._make_tensor(dim=[1, 128, 128], stride=[16384, 128, 1], data_type=HALF)
    values, scales = graph.block_scale_quantize(source, block_size=32, axis=2)
    scales.set_reordering_type(cudnn.tensor_reordering.F8_128x4)
    values.set_output(True)._set_data_type(cudnn.data_type.FP8_E4M3)
    scales.set_output(True)._set_data_type(cudnn.data_type.FP8_E8M0)


def scalar(graph):
    return tensor(graph, [1, 1, 1, 1], data_type=FLOAT, is_pass_by_value=True)


def causal(graph, scores):
    row, column = (graph.gen_index(scores, axis=axis) for axis in (2, 3))
    keep = graph.cmp_ge(row, column, compute_data_type=cudnn.data_type.BOOLEAN)
    keep._set_data_type(cudnn.data_type.BOOLEAN)
    return graph.binary_select(scores, scalar(graph), keep)


CALLBACKS = {
    "plain": None,
    "softcap": lambda graph, scores: graph.mul(graph.tanh(graph.div(scores, scalar(graph))), scalar(graph)),
    "rescale": lambda graph, scores: graph.mul(scores, scalar(graph)),
    "bias": lambda graph, scores: graph.add(scores, tensor(graph, [1, 1, 128, 128])),
    "causal": causal,
}
DIM = [2, 2, 128, 64]


def forward(graph, callback, scale="0.125"):
    q, k, v = (tensor(graph, DIM) for _ in range(3))
    result, _ = graph.sdpa(q, k, v, generate_stats=False, attn_scale=float(scale), score_mod=CALLBACKS[callback])
    output(result, DIM)


def backward(graph, callback, of_gradient="plain"):
    operands = [*(tensor(graph, DIM) for _ in range(5)), tensor(graph, [*DIM[:3], 1], data_type=FLOAT)]
    callbacks = {"score_mod": CALLBACKS[callback], "score_mod_bprop": CALLBACKS[of_gradient]}
    for gradient in graph.sdpa_backward(*operands, attn_scale=0.125, **callbacks):
        output(gradient, DIM)


if __name__ == "__main__":
    graphs = {}
    for argument in sys.argv[1:]:
        name, *options = argument.split(":")
        globals()[name](graph := new_graph(), *options)
        graph.validate()
        with suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
            graph.build_operation_graph()
            if not options:  # attention takes seconds to compile
                graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
                graphs[name] = graph
    for graph in graphs.values():
        graph.check_support()
        graph.build_plans()
