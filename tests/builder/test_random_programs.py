"""Whatever order the calls come in, one that is accepted leaves a valid graph and one that is not changes nothing."""

import random

import pytest

import graphjson
from tests.builder.support import ragged, reloaded

TYPES = [None, None, "HALF", "FLOAT", "INT32"]
KEYS = [0, -1, None, ..., slice(1, None), slice(None, None, 2)]
CALLS = [
    lambda g, r, x, y: x * y,
    lambda g, r, x, y: g.add(x, r.choice([2, 0.5]), data_type=r.choice(TYPES)),
    lambda g, r, x, y: g.binary_select(x, 0, y),
    lambda g, r, x, y: x @ y,
    lambda g, r, x, y: x[tuple(r.choices(KEYS, k=2))],
    lambda g, r, x, y: x[r.choice(KEYS)],
    lambda g, r, x, y: g.transpose(x, r.sample(range(len(x.dim)), len(x.dim))),
    lambda g, r, x, y: g.reshape(x, x.dim[::-1], reshape_mode=r.choice(["LOGICAL", "VIEW_ONLY"])),
    lambda g, r, x, y: g.concatenate([x, y], -1),
    lambda g, r, x, y: g.reduction(x, "ADD", axes=r.randrange(4)),
    lambda g, r, x, y: g.sdpa(x, y, y, seq_len_q=g["lengths"], seq_len_kv=g["lengths"])[0],
    lambda g, r, x, y: g.output(x, data_type=r.choice(TYPES), layout=r.choice([None, None, "BSHD", "COLUMN_MAJOR"])),
    lambda g, r, x, y: g.output(x, ragged_offset=r.choice([False, y, g["x_offsets"]])),
    lambda g, r, x, y: g.resize({x: r.choices([None, None, 1, 3, 16], k=len(x.dim))}),
    lambda g, r, x, y: g.retype("BFLOAT16", x),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_program(seed):
    r, g = random.Random(seed), graphjson.Graph(io_data_type="HALF")
    g.tensor([2], "lengths", data_type="INT32")
    tensors = [ragged(g, dim=[2, 2, 8, 8]), g.tensor([2, 2, 8, 8]), g.tensor([1, 2, 1, 8], layout="BSHD")]
    for call in r.choices(CALLS, k=30):
        before = graphjson.dumps(g)
        try:
            result = call(g, r, r.choice(tensors[-3:]), r.choice(tensors))
        except graphjson.GraphError:
            assert graphjson.dumps(g) == before
        else:
            tensors += filter(None, [result])
        reloaded(g)
