"""Ragged grouped-query attention: build it, write it, validate it and run it."""

import numpy as np

import graphjson

g = graphjson.Graph(io_data_type="HALF")
lengths = g.tensor([3], "lengths", data_type="INT32")
q_offsets, kv_offsets = (g.tensor([4], name, data_type="INT32") for name in ("q_offsets", "kv_offsets"))
q = g.tensor([3, 8, 32, 64], "q", layout="BSHD", ragged_offset=q_offsets)  # dim is [batch, heads, longest, width]
k, v = (g.tensor([3, 2, 32, 64], name, layout="BSHD", ragged_offset=kv_offsets) for name in "kv")
o, _ = g.sdpa(q, k, v, attn_scale=0.125, use_causal_mask=True, seq_len_q=lengths, seq_len_kv=lengths)
g.output(o, "o")  # ragged, as q is

graphjson.dump(g, "attention.json")
assert graphjson.validate("attention.json") == []

starts = np.array([0, 5, 37, 54], np.int32)  # sequences of 5, 32 and 17 tokens; offsets count elements
inputs = {"lengths": np.diff(starts), "q_offsets": starts * 8 * 64, "kv_offsets": starts * 2 * 64}
for name, heads in (("q", 8), ("k", 2), ("v", 2)):
    inputs[name] = np.random.default_rng(heads).standard_normal((54, heads, 64)).astype(np.float16)
print(graphjson.run(g, inputs)["o"].reshape(-1, 8, 64).shape)  # a ragged result is its packed buffer
