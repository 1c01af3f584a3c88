"""Graphs with inputs, and a search that asks a Python function in place of another process."""

import tempfile

import numpy as np

import graphjson
from graphjson._arrays.binding import bind
from graphjson._arrays.tensor_files import read_tensors
from graphjson._debug.reduce.bisection import Attempt
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.search import Progress, Search
from graphjson._verify import resolve

#: No random input has this value, and every type holds it.
MARK = 12.0


def ragged_backward(lengths, heads=32, key_heads=8, width=64, **attributes):
    """Returns the graph, and inputs whose O and Stats are random, since a forward pass takes long."""
    g, batch, longest = graphjson.Graph(io_data_type="BFLOAT16"), len(lengths), max(lengths)
    starts, rng = np.cumsum([0, *lengths]), np.random.default_rng(0)
    inputs = {"len_q": np.array(lengths), "len_kv": np.array(lengths)}

    def offsets(name, token):
        inputs[f"{name}_offsets"] = starts * token
        return g.tensor([batch + 1], f"{name}_offsets", data_type="INT32")

    def ragged(name, count, size, data_type=None):
        inputs[name] = rng.random((starts[-1], count, size), np.float32)
        dim = [batch, count, longest, size]
        return g.tensor(dim, name, data_type=data_type, ragged_offset=offsets(name, count * size))

    q, o, do = (ragged(name, heads, width) for name in ("q", "o", "do"))
    k, v = (ragged(name, key_heads, width) for name in "kv")
    len_q, len_kv = (g.tensor([batch], name, data_type="INT32") for name in ("len_q", "len_kv"))
    totals = {"max_total_seq_len_q": sum(lengths), "max_total_seq_len_kv": sum(lengths)}
    stats = ragged("stats", heads, 1, "FLOAT")
    results = g.sdpa_backward(q, k, v, o, do, stats, seq_len_q=len_q, seq_len_kv=len_kv, **totals, **attributes)
    for result, name in zip(results, ("dq", "dk", "dv"), strict=False):
        g.output(result, name)
    return g, inputs


def block(batch=2, tokens=64, heads=4, width=16):
    """Returns a transformer block of 25 nodes."""
    g, model = graphjson.Graph(io_data_type="HALF", intermediate_data_type="HALF"), heads * width

    def norm(x, name):
        scale = g.tensor([1, 1, model], f"{name}_scale")
        return g.rmsnorm(x, scale=scale, epsilon=1e-5, name=name, forward_phase="INFERENCE")[0]

    def linear(x, columns, name):
        return g.matmul(x, g.tensor([1, x.dim[-1], columns], f"{name}_weight"), name=name)

    def split(x, name):
        projected = g.reshape(linear(x, model, name), dim=[batch, tokens, heads, width], reshape_mode="LOGICAL")
        return g.transpose(projected, permutation=[0, 2, 1, 3])

    x = g.tensor([batch, tokens, model], "x")
    h = norm(x, "norm1")
    o, _ = g.sdpa(*(split(h, name) for name in "qkv"), attn_scale=0.25, use_causal_mask=True, name="attention")
    merged = g.reshape(g.transpose(o, permutation=[0, 2, 1, 3]), dim=[batch, tokens, model], reshape_mode="LOGICAL")
    x = x + (linear(merged, model, "out") + g.tensor([1, 1, model], "out_bias"))
    h = norm(x, "norm2")
    gate = g.swish(linear(h, 4 * model, "gate"), name="swish")
    g.output(
        x + (linear(gate * g.tanh(linear(h, 4 * model, "up")), model, "down") + g.tensor([1, 1, model], "bias")), "y"
    )
    assert len(g.nodes) == 25
    return g


class Predicate:
    avoids_warnings = avoids_new_nan = keeps_outputs = shrinks_last = False

    def __init__(self, fails):
        self.fails = fails

    def test(self, files):
        with tempfile.NamedTemporaryFile() as file:
            file.write(files[1])
            file.flush()
            graph, inputs = graphjson.loads(files[0]), read_tensors(file.name)
        assert not [found for found in graphjson.validate(graph) if found.severity == "error"]
        return Attempt.FAILS if self.fails(graph, inputs) else Attempt.PASSES


def searched(graph, inputs, fails, location=None):
    resolved = resolve(graph)
    search = Search(Case(resolved, bind(resolved, inputs)), Predicate(fails), Progress(lambda: None, lambda *_: None))
    search.run(location)
    return search
