"""Graphs that cuDNN does not take as they are, each with the steps that it should become."""

import graphjson
from graphjson._ir import Node
from graphjson._ir.scalars import Embedded, Float32
from graphjson._ir.strides import packed
from graphjson._ops.attention import Sdpa
from graphjson._ops.convolution import ConvFprop
from graphjson._ops.layout import Slice, Transpose
from graphjson._ops.matmul import Matmul
from graphjson._ops.norm import LayerNorm, RmsNorm
from graphjson._verify import resolve
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor, virtual


def half(*dim, order=None):
    return tensor(dim, "HALF", order and packed(dim, order))


def product(a, b, data_type="HALF", compute="FLOAT"):
    return one_node(Matmul(compute_data_type=compute), [a, b], real(data_type))


def with_epilogue(a, b, *operands):
    sketch = Sketch()
    result = sketch.add(Matmul(), [a, b])
    for operand in operands:
        result = sketch.apply("ADD", result, operand)
    sketch.apply("TANH_FWD", result, into=real("HALF"))
    return sketch.graph()


def _epsilon(rank):
    return tensor((1,) * rank, is_pass_by_value=True, scalar=Embedded("FLOAT", Float32.of(1e-3)))


def layer_norm(x, scale):
    operands = [x, _epsilon(len(x.dim)), scale, tensor(scale.dim, scale.data_type)]
    return one_node(LayerNorm(forward_phase="INFERENCE"), operands, real("HALF"))


def layers(count, intermediate="HALF"):
    """Each layer is a norm, a matmul with an activation, and a residual."""
    sketch, x = Sketch(), half(1, 16, 32)
    for layer in range(count):
        operands = [x, _epsilon(3), half(1, 1, 32)]
        normal = sketch.add(RmsNorm(forward_phase="INFERENCE"), operands, virtual(intermediate))
        hidden = sketch.apply("TANH_FWD", sketch.add(Matmul(), [normal, half(1, 32, 32)]))
        x = sketch.apply("ADD", hidden, x, into=real("HALF") if layer == count - 1 else virtual("HALF"))
    return sketch.graph()


def attention_by_hand():
    sketch = Sketch()
    keys = sketch.add(Transpose(permutation=(0, 1, 3, 2)), [half(2, 2, 16, 8)], virtual("HALF"))
    scores = sketch.add(Matmul(), [half(2, 2, 16, 8), keys])
    largest = sketch.fold("MAX", scores, virtual("FLOAT", (2, 2, 16, 1)))
    weights = sketch.apply("EXP", sketch.apply("SUB", scores, largest))
    weights = sketch.apply(
        "DIV", weights, sketch.fold("ADD", weights, virtual("FLOAT", (2, 2, 16, 1))), into=virtual("HALF")
    )
    sketch.add(Matmul(), [weights, half(2, 2, 16, 8)], real("HALF"))
    return sketch.graph()


def sliced_projection():
    """Both halves of one product, as views of the workspace, feed another."""
    sketch = Sketch()
    both = sketch.add(Matmul(), [half(1, 16, 32), half(1, 32, 32)], virtual("HALF"))
    left, right = (
        sketch.add(Slice(slices=((0, 1), (0, 16), (start, start + 16))), [both], virtual("HALF")) for start in (0, 16)
    )
    sketch.add(Matmul(), [left, right], real("FLOAT"))
    return sketch.graph()


def attention_with_float_result():
    sketch = Sketch()
    attended = sketch.add(Sdpa(), [half(1, 2, 16, 16) for _ in "qkv"])
    sketch.apply("ADD", attended, half(1, 2, 16, 16), into=real("HALF"))
    return sketch.graph()


def ragged_attention_between_pointwise_nodes():
    sketch, dim, stride = Sketch(), (3, 2, 16, 16), (512, 16, 32, 1)
    offsets, lengths = tensor((4, 1, 1, 1), "INT32"), tensor((3, 1, 1, 1), "INT32")
    q, k, v = (tensor(dim, "HALF", stride, ragged_offset=offsets) for _ in "qkv")
    attended = tensor(dim, "HALF", stride, ragged_offset=offsets, is_virtual=True)
    inputs = {"Q": sketch.apply("TANH_FWD", q, into=virtual("HALF")), "K": k, "V": v}
    inputs |= {"SEQ_LEN_Q": lengths, "SEQ_LEN_KV": lengths}
    sketch.nodes.append(Node(Sdpa(padding_mask=True), inputs, {"O": attended}))
    sketch.apply("NEG", attended, into=real("FLOAT"))
    return sketch.graph()


def attention_with_loose_operands():
    """A bias whose rows are not aligned, and lengths with gaps between them."""
    lengths = tensor((2, 1, 1, 1), "INT32", (2, 1, 1, 1))
    inputs = {port: half(2, 1, 12, 16) for port in "QKV"} | {"Bias": half(1, 1, 12, 12)}
    sketch = Sketch()
    inputs |= {"SEQ_LEN_Q": lengths, "SEQ_LEN_KV": lengths}
    sketch.nodes.append(Node(Sdpa(padding_mask=True), inputs, {"O": real("HALF")}))
    return sketch.graph()


def convolution(x, w, data_type):
    op = ConvFprop(pre_padding=(1, 1), post_padding=(1, 1), stride=(1, 1), dilation=(1, 1))
    return one_node(op, [x, w], real(data_type))


def with_outputs(graph, *results):
    for result in results:
        graph.output(result)
    return resolve(graph)


def attention_on(names):
    """A name for each of Q, K and V."""
    graph = graphjson.Graph(io_data_type="HALF")
    tensors = {name: graph.tensor([2, 2, 16, 16], name) for name in dict.fromkeys(names)}
    return with_outputs(graph, graph.sdpa(*map(tensors.get, names), attn_scale=0.25)[0])


def squared_activation():
    graph = graphjson.Graph(io_data_type="HALF")
    hidden = graph.tanh(graph.tensor([1, 16, 16]), data_type="HALF")
    return with_outputs(graph, hidden @ hidden)


def attention_forward_and_backward():
    """O is a FLOAT between the two."""
    graph = graphjson.Graph(io_data_type="HALF")
    q, k, v, do = (graph.tensor([1, 2, 16, 16]) for _ in range(4))
    o, stats = graph.sdpa(q, k, v, attn_scale=0.25, generate_stats=True, data_type="FLOAT")
    return with_outputs(graph, *graph.sdpa_backward(q, k, v, o, do, stats, attn_scale=0.25))


def paged_attention_on_scaled_queries():
    graph = graphjson.Graph(io_data_type="HALF")
    table, queries, keys = (graph.tensor([2, 1, count, 1], data_type="INT32") for count in (2, 1, 1))
    q, k, v = graph.tensor([2, 2, 8, 32]) * 0.125, graph.tensor([6, 2, 16, 32]), graph.tensor([6, 2, 16, 32])
    o, _ = graph.sdpa(q, k, v, seq_len_q=queries, seq_len_kv=keys, page_table_k=table, page_table_v=table)
    return with_outputs(graph, o)


def statistics_with_offsets_of_their_own():
    graph = graphjson.Graph(io_data_type="HALF")
    offsets, own, lengths = (graph.tensor([count, 1, 1, 1], data_type="INT32") for count in (4, 4, 3))
    q, k, v, do = (graph.tensor([3, 2, 16, 16], ragged_offset=offsets) for _ in range(4))
    options = {"attn_scale": 0.25, "seq_len_q": lengths, "seq_len_kv": lengths}
    o, stats = graph.sdpa(q, k, v, generate_stats=True, **options)
    o, stats = graph.output(o), graph.output(stats, ragged_offset=own, layout="BSHD")
    gradients = graph.sdpa_backward(q, k, v, o, do, stats, **options)
    stats.is_virtual = True
    return with_outputs(graph, *gradients)


def batch_norm_and_its_gradients(*dim):
    graph = graphjson.Graph(io_data_type="HALF")
    x, dy = graph.tensor(dim), graph.tensor(dim)
    scale, bias = (graph.tensor([1, dim[1], *[1] * (len(dim) - 2)], data_type="FLOAT") for _ in range(2))
    y, mean, inv_variance, *_ = graph.batchnorm(x, scale, bias, epsilon=1e-3)
    return with_outputs(graph, y, *graph.batchnorm_backward(dy, x, scale, mean, inv_variance))


def nested_offsets(depth, multiplier=1):
    """Attention whose offsets are ragged themselves, with a ragged result that a kernel goes on to read."""
    graph, offsets = graphjson.Graph(io_data_type="HALF"), None
    for count in range(4 + depth, 3, -1):
        offsets = graph.tensor([count, 1, 1, 1], data_type="INT32", ragged_offset=offsets)
    lengths = graph.tensor([3], data_type="INT32")
    q, k, v = (graph.tensor([3, 2, 16, 16], ragged_offset=offsets, ragged_offset_multiplier=multiplier) for _ in "qkv")
    return with_outputs(graph, -graph.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths, data_type="HALF")[0])


def parallel_branches(count, after_matmul=False):
    """The weighted sum of ReLUs, on which cuDNN's graph builder takes exponential time."""
    graph = graphjson.Graph(io_data_type="HALF")
    x = graph.tensor([1, 16, 16]) @ graph.tensor([1, 16, 16]) if after_matmul else graph.tensor([2, 16, 16])
    branches = [graph.relu(x * graph.tensor(x.dim)) for _ in range(count)]
    return with_outputs(graph, sum(branches[1:], branches[0]))


#: `c` stands for a cuDNN plan and `k` for a generated kernel.
SPLIT_GRAPHS = {
    "matmul_of_rank_2": ("c", lambda: with_epilogue(half(16, 32), half(32, 8), half(1, 8))),
    "matmul_of_rank_4": ("c", lambda: with_epilogue(half(3, 2, 16, 32), half(1, 1, 32, 8), half(3, 2, 16, 8))),
    "matmul_broadcast_along_one_batch_axis": ("kc", lambda: product(half(3, 2, 16, 32), half(1, 2, 32, 8))),
    "matmul_with_interleaved_batch": ("kc", lambda: product(half(3, 2, 8, 8, order=(0, 2, 1, 3)), half(3, 2, 8, 8))),
    "matmul_with_batch_innermost": ("kc", lambda: product(half(8, 16, 32, order=(1, 2, 0)), half(8, 32, 8))),
    "matmul_of_two_types": ("kc", lambda: product(tensor((2, 16, 32)), half(2, 32, 8))),
    "matmul_in_bfloat16": ("c", lambda: product(half(1, 16, 16), half(1, 16, 16), compute="BFLOAT16")),
    "matmul_with_two_biases": ("ck", lambda: with_epilogue(half(2, 8, 8), half(2, 8, 8), half(1, 1, 8), half(2, 1, 1))),
    "norm_over_a_middle_axis": ("kck", lambda: layer_norm(half(2, 8, 16), half(1, 8, 1))),
    "norm_with_gaps": ("kck", lambda: layer_norm(tensor((2, 4, 16), "HALF", (256, 32, 1)), half(1, 1, 16))),
    "norm_over_axes_apart": ("kkck", lambda: layer_norm(half(2, 6, 4, 8), half(1, 6, 1, 8))),
    "batch_norm_of_three_channels": ("kkckkckk", lambda: batch_norm_and_its_gradients(4, 3, 5, 5)),
    "batch_norm_of_rank_2": ("kkckkckk", lambda: batch_norm_and_its_gradients(8, 16)),
    "batch_norm_of_rank_3": ("kkckkckk", lambda: batch_norm_and_its_gradients(4, 8, 5)),
    "convolution_into_float": ("kkc", lambda: convolution(half(2, 3, 5, 5), half(5, 3, 3, 3), "FLOAT")),
    "layers": ("cccccc", lambda: layers(3)),
    "layers_with_float_between": ("ckcckc", lambda: layers(2, "FLOAT")),
    "many_parallel_branches": ("k", lambda: parallel_branches(32)),
    "many_parallel_branches_after_a_matmul": ("ck", lambda: parallel_branches(24, after_matmul=True)),
    "offsets_nested_twice": ("kck", lambda: nested_offsets(2)),
    "nested_offsets_in_tokens": ("kck", lambda: nested_offsets(1, multiplier=32)),
    "attention_by_hand": ("ckkkc", attention_by_hand),
    "sliced_projection": ("cc", sliced_projection),
    "attention_with_float_result": ("ck", attention_with_float_result),
    "attention_with_loose_operands": ("kkc", attention_with_loose_operands),
    "attention_with_one_operand": ("c", lambda: attention_on("xxx")),
    "attention_whose_keys_are_its_values": ("c", lambda: attention_on("qkk")),
    "matmul_of_a_result_with_itself": ("kc", squared_activation),
    "attention_forward_and_backward": ("ckc", attention_forward_and_backward),
    "paged_attention_on_scaled_queries": ("kc", paged_attention_on_scaled_queries),
    "statistics_with_offsets_of_their_own": ("cc", statistics_with_offsets_of_their_own),
    "ragged_attention_between_pointwise_nodes": ("kck", ragged_attention_between_pointwise_nodes),
}  # fmt: skip
