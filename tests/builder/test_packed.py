"""as_ragged and as_packed, on the reference and through the compiler."""

import json

import numpy as np
import pytest

import graphjson
from graphjson import Graph, GraphError
from graphjson._arrays.binding import bind
from graphjson._verify import resolve
from tests.support import cli

TOKENS, LONGEST = 24, 10
CU_SEQLENS = np.array([1, 4, 4, 14], np.int32)


def start(data_type="HALF"):
    g = Graph(io_data_type=data_type, intermediate_data_type=data_type)
    return g, g.tensor([TOKENS, 6, 16], "x"), g.tensor([4], "cu", data_type="INT32")


def doubled():
    g, x, cu = start()
    g.output(g.as_packed(g.as_ragged(x[:, 2:4], cu, LONGEST) * 2, TOKENS), "y")
    return g


def there_and_back():
    g, x, cu = start()
    g.output(g.as_packed(g.as_ragged(x[:, 2:4] * 2, cu, LONGEST), TOKENS - 4), "y")
    return g


def ragged_output():
    g, x, cu = start()
    ragged = g.output(g.as_ragged(x[:, 2:4], cu, LONGEST), "ragged")
    g.output(g.as_packed(ragged, TOKENS) * 2, "y")
    return g


def twice_packed():
    g, x, cu = start()
    ragged = g.as_ragged(x[:, 2:4], cu, LONGEST) * 1
    g.output(g.as_packed(ragged, TOKENS) + g.as_packed(ragged, TOKENS), "y", stride=[1, 16 * TOKENS, TOKENS])
    return g


def offsets_in_elements():
    g, _, cu = start()
    ragged = g.tensor([3, 2, LONGEST, 16], "r", ragged_offset=g.mul(cu, 32))
    g.output(g.as_packed(ragged, TOKENS), "y", stride=[40, 16, 1])
    return g


GRAPHS = [doubled, there_and_back, ragged_output, twice_packed, offsets_in_elements]
X = np.random.default_rng(0).standard_normal((TOKENS, 6, 16)).astype(np.float16)


def inputs(g, cu=CU_SEQLENS):
    x = X.copy()
    x[cu[-1] :] = np.nan
    return {t.name: {"x": x, "cu": cu, "r": 2 * X[: cu[-1], 2:4]}[t.name] for t in g.inputs}


@pytest.mark.parametrize("build", GRAPHS)
def test_the_views_round_trip_validate_and_run(build):
    g = graphjson.loads(graphjson.dumps(build().clone()[0]))

    assert graphjson.dumps(g) == graphjson.dumps(build())
    assert [found.code for found in graphjson.validate(g) if found.code != "GJ118"] == []
    np.testing.assert_array_equal(graphjson.run(g, inputs(g), backend="reference")["y"][1:14], 2 * X[1:14, 2:4])


@pytest.mark.cudnn
@pytest.mark.parametrize(("build", "steps"), list(zip(GRAPHS, [1, 2, 2, 3, 3], strict=True)))
def test_the_compiled_program_copies_only_where_it_must(build, steps):
    from tests.backends.cudnn.support import HostProgram

    g = resolve(build())
    program = HostProgram(g)

    results = program.run(bind(g, inputs(g)))

    np.testing.assert_array_equal(next(a for t, a in results.items() if t.name == "y")[1:14], 2 * X[1:14, 2:4])
    assert len(program.program.steps) == steps


@pytest.mark.parametrize(
    ("build", "cu", "words"),
    [
        (doubled, [0, 10, 20, 25], "reach token 25, but .* holds 24"),
        (there_and_back, [0, 10, 20, 21], "reach token 21, but .* holds 20"),
        (doubled, [0, 11, 12, 13], "sequence 0 has 11 tokens"),
        (doubled, [0, 5, 4, 9], "less than the 5 before it"),
    ],
)
def test_offsets_that_do_not_fit_are_refused(build, cu, words):
    g = build()
    with pytest.raises(GraphError, match=words):
        graphjson.run(g, {"x": X, "cu": np.array(cu)}, backend="reference")


def test_a_ragged_tensor_on_another_node_points_to_the_views():
    g, x, cu = start()
    ragged = g.as_ragged(x, cu, LONGEST)
    for call in (lambda: ragged @ ragged, lambda: g.reshape(ragged, [3, -1]), lambda: ragged[:1]):
        with pytest.raises(GraphError, match=r"GJ407.*\n.*as_packed"):
            call()


@pytest.mark.parametrize("edit", [{"reshape_mode": "VIEW_ONLY"}, {"dim": [3, 4, LONGEST, 8]}])
def test_a_document_with_another_kind_of_ragged_reshape_is_invalid(edit):
    document = json.loads(graphjson.dumps(there_and_back()))
    node = document["nodes"][2]
    (next(t for t in document["tensors"] if t["uid"] == node["outputs"]["Y"]) if "dim" in edit else node).update(edit)

    assert [found.code for found in graphjson.validate(document)] == ["GJ407"]


def test_the_views_are_not_handed_to_cudnn_frontend(tmp_path):
    graphjson.dump(doubled(), tmp_path / "g.json")
    status, _, err = cli("repro", tmp_path / "g.json", "-o", tmp_path / "report")

    assert status == 1 and "graphjson's extension" in err
    with pytest.raises(GraphError, match="graphjson's extension"):
        graphjson.to_pygraph(doubled())


def test_resizing_carries_the_heads_and_widths_through_the_views():
    g = doubled()
    g.resize({"x": [None, None, 8], "cu": [3]})
    assert (g["y"].dim, g.nodes[2]["OUT_0"].dim) == ((20, 2, 8), (2, 2, LONGEST, 8))


def test_a_comparison_leaves_out_the_rows_that_no_sequence_has():
    g, x, cu = start()
    tokens = g.reshape(g.as_packed(g.as_ragged(x, cu, LONGEST), TOKENS), [TOKENS, -1])
    g.output(g.relu(g.rmsnorm(tokens, g.tensor([96], "gain"), epsilon=1e-5)[0] @ g.tensor([96, 8], "w")), "y")
    arrays = graphjson.random_inputs(g) | {"cu": CU_SEQLENS}
    y = graphjson.run(g, arrays, backend="reference")["y"]

    y[0] = y[14:] = np.nan
    assert graphjson.compare(g, {"y": y}, inputs=arrays).matches
    y[13] = np.nan
    assert not graphjson.compare(g, {"y": y}, inputs=arrays).matches
