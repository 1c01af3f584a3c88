"""One step of decoding: each sequence's new query attends to its keys and values in a paged cache."""

import numpy as np

import graphjson


def build(batch=3, heads=4, kv_heads=2, width=64, pages=16, page_size=16, pages_per_sequence=4):
    g = graphjson.Graph(io_data_type="BFLOAT16", intermediate_data_type="BFLOAT16")
    q = g.tensor([batch, heads, 1, width], "q")
    keys, values = (g.tensor([pages, kv_heads, page_size, width], name, layout="BSHD") for name in ("keys", "values"))
    table = g.tensor([batch, pages_per_sequence], "page_table", data_type="INT32")
    positions, new, cached = (g.tensor([batch], name, data_type="INT32") for name in ("positions", "new", "cached"))

    # The cache holds keys that are rotated already, the new token's among them.
    q = g.rope(q, g.tensor([width // 2], "frequencies", data_type="FLOAT"), positions=positions)
    o, _ = g.sdpa(
        q,
        keys,
        values,
        attn_scale=width**-0.5,
        seq_len_q=new,
        seq_len_kv=cached,
        page_table_k=table,
        page_table_v=table,
    )
    g.output(o, "o")
    return g


def random_step(g, lengths):
    random = np.random.default_rng(0)
    inputs = {name: random.standard_normal(g[name].dim) for name in ("q", "keys", "values")}
    batch, pages = g["page_table"].dim
    return inputs | {
        "page_table": random.permutation(g["keys"].dim[0])[: batch * pages].reshape(batch, pages),
        "frequencies": 10000 ** -np.linspace(0, 1, g["frequencies"].dim[0], endpoint=False),
        "positions": np.array(lengths) - 1,
        "new": np.ones(batch, np.int32),
        "cached": np.array(lengths),
    }


if __name__ == "__main__":
    step = build()
    print(graphjson.run(step, random_step(step, [1, 37, 64]))["o"].shape)
