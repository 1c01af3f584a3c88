"""Graphs that the tests of comparisons and the benchmark of the reference share."""

import numpy as np

import graphjson


def attention(
    dim, data_type="BFLOAT16", *, kv_heads=None, backward=False, ragged=False, padded=False, scale=1, rate=0, **options
):
    """`scale` multiplies the usual one. The padded and ragged forms take "lengths" and "key_lengths"."""
    batch, heads, length, width = dim
    graph, layout = graphjson.Graph(io_data_type=data_type), {}
    options["attn_scale"] = scale / width**0.5
    if rate:
        options |= {name: graph.tensor([1, 1, 1, 1], name, data_type="INT64") for name in ("seed", "offset")}
        options["dropout_probability"] = rate
    if ragged or padded:
        options["seq_len_q"] = graph.tensor([batch], "lengths", data_type="INT32")
        options["seq_len_kv"] = graph.tensor([batch], "key_lengths", data_type="INT32")
    if ragged:
        layout = {"ragged_offset": graph.tensor([batch + 1], "offsets", data_type="INT32")}
    q = graph.tensor(dim, "q", **layout)
    k, v = (graph.tensor([batch, kv_heads or heads, length, width], name, **layout) for name in "kv")
    if backward:
        o, do = (graph.tensor(dim, name, **layout) for name in ("o", "do"))
        layout = ragged and {"ragged_offset": graph.tensor([batch + 1], "stats_offsets", data_type="INT32")}
        stats = graph.tensor([batch, heads, length, 1], "stats", data_type="FLOAT", **layout or {})
        results = dict(zip(("dq", "dk", "dv"), graph.sdpa_backward(q, k, v, o, do, stats, **options), strict=False))
    else:
        results = dict(zip(("o", "stats"), graph.sdpa(q, k, v, **options), strict=True))
    for name, result in results.items():
        if result is not None:
            graph.output(result, name)
    return graph


def matmul(m, k, n, data_type="BFLOAT16", *, gelu=False):
    graph = graphjson.Graph(io_data_type=data_type)
    result = graph.tensor([1, m, k], "a") @ graph.tensor([1, k, n], "b")
    graph.output(graph.gelu(result + graph.tensor([1, 1, n], "bias")) if gelu else result, "c")
    return graph


def convolution(dim, filters, data_type="BFLOAT16", *, kind="fprop", stride=1, groups=1):
    graph, weight = graphjson.Graph(io_data_type=data_type), [filters, dim[1] // groups, 3, 3]
    result = [dim[0], filters, *(-(-extent // stride) for extent in dim[2:])]
    shapes, geometry = {"x": dim, "w": weight, "dy": result}, {"padding": 1, "stride": stride}
    operands = {"fprop": ("x", "w"), "dgrad": ("dy", "w"), "wgrad": ("x", "dy")}[kind]
    geometry |= {} if kind == "fprop" else {"dim": dim if kind == "dgrad" else weight}
    tensors = (graph.tensor(shapes[name], name, layout="NHWC") for name in operands)
    graph.output(getattr(graph, f"conv_{kind}")(*tensors, **geometry), "y")
    return graph


def norm(rows, width, data_type="BFLOAT16", *, kind="rmsnorm"):
    graph = graphjson.Graph(io_data_type=data_type)
    operands = graph.tensor([rows, width], "x"), graph.tensor([1, width], "scale")
    graph.output(getattr(graph, kind)(*operands, epsilon=1e-5)[0], "y")
    return graph


def reference(graph, inputs):
    return graphjson.run(graph, inputs, backend="reference")


def changed(array, function):
    return function(array.astype(np.float64)).astype(array.dtype)
