"""A Llama block over packed tokens as one graph. One plan serves every batch that fits its capacity."""

import numpy as np

import graphjson


def build(tokens=256, batch=4, longest=128, hidden=256, heads=4, kv_heads=2, inner=512):
    width = hidden // heads
    # Intermediates have the weights' type. Left at FLOAT, they would make every matmul copy its weights to FLOAT.
    g = graphjson.Graph(io_data_type="BFLOAT16", intermediate_data_type="BFLOAT16")
    x = g.tensor([tokens, hidden], "x")
    cu_seqlens = g.tensor([batch + 1], "cu_seqlens", data_type="INT32")
    positions = g.tensor([tokens], "positions", data_type="INT32")
    frequencies = g.tensor([width // 2], "frequencies", data_type="FLOAT")

    def norm(x, name):
        return g.rmsnorm(x, g.tensor([hidden], name), epsilon=1e-5)[0]

    def linear(x, name, features):
        # Column-major [in, out] is the memory of torch.nn.Linear's weight, so pass `weight.T`.
        return x @ g.tensor([x.shape[-1], features], name, layout="COLUMN_MAJOR")

    qkv = linear(norm(x, "attention_norm"), "w_qkv", (heads + 2 * kv_heads) * width)
    q, k, v = g.split(g.reshape(qkv, [tokens, -1, width]), [heads, kv_heads, kv_heads], axis=1)
    q, k = (g.rope(part, frequencies, positions=positions) for part in (q, k))
    q, k, v = (g.as_ragged(part, cu_seqlens, longest) for part in (q, k, v))
    o, _ = g.sdpa(
        q, k, v, attn_scale=width**-0.5, use_causal_mask=True, cu_seq_len_q=cu_seqlens, cu_seq_len_kv=cu_seqlens
    )
    x = x + linear(g.reshape(g.as_packed(o, tokens), [tokens, -1]), "w_o", hidden)

    normal = norm(x, "mlp_norm")
    gated = g.silu(linear(normal, "w_gate", inner)) * linear(normal, "w_up", inner)
    g.output(x + linear(gated, "w_down", hidden), "y")
    return g


def random_weights(g):
    random = np.random.default_rng(0)
    weights = {t.name: random.standard_normal(t.dim) / t.dim[0] ** 0.5 for t in g.inputs if t.name.startswith("w_")}
    weights |= {t.name: random.uniform(0.5, 1.5, t.dim) for t in g.inputs if t.name.endswith("_norm")}
    return weights | {"frequencies": 10000 ** -np.linspace(0, 1, g["frequencies"].dim[0], endpoint=False)}


def random_batch(g, lengths):
    """Packs sequences of these lengths. A batch with fewer sequences ends with empty ones."""
    positions = np.zeros(g["positions"].dim, np.int32)
    positions[: sum(lengths)] = np.concatenate([np.arange(length) for length in lengths])
    x = np.random.default_rng(sum(lengths)).standard_normal(g["x"].dim)
    return {"x": x, "positions": positions, "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32)}


if __name__ == "__main__":
    block = build()
    graphjson.dump(block, "block.json")
    with graphjson.compile(block) as plan:
        for lengths in ([5, 128, 17, 40], [64, 64, 64, 64], [100, 1, 0, 0]):
            y = plan(random_weights(block) | random_batch(block, lengths))["y"]
            print(y[: sum(lengths)].shape)  # the rows after these are undefined
