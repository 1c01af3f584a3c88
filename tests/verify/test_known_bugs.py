"""The table of cuDNN's known bugs and limits: entries hold on the versions and GPUs that their sources name."""

import json

import pytest

import graphjson
from graphjson._backends.cudnn.compiler.allowlist import why_not_allowlisted
from graphjson._verify import resolve
from graphjson._verify.known_bugs import TABLE, Stack, check_known_bugs, matches
from tests.support import cli, document, found, resolved
from tests.verify.attention_graphs import PACKED, attention
from tests.verify.cases import connect, envelope, extent, node, offsets, tensor
from tests.verify.test_known_bug_conditions import experts, pairs_for
from tests.verify.test_rules import edited
from tools import known_bugs_page

QUERY_SIDE, KEY_SIDE = "Q O dO dQ Stats", "K V dK dV"
DROPOUT = "sdpa_dropout_philox"
ONE_QUERY = extent(QUERY_SIDE, 2, 1)


def biased(*dim, gradient=False):
    stride = [dim[1] * dim[2] * dim[3], dim[2] * dim[3], dim[3], 1]
    keys = {"dim": list(dim), "stride": stride}
    return [connect("Bias", "Q", **keys), *[connect("dBias", "dQ", "outputs", **keys)] * gradient]


def graph_of(name, *edits):
    return resolve(graphjson.loads(json.dumps(edited(name, edits))))


def decode(**options):
    g = graphjson.Graph(io_data_type="HALF")
    g.output(g.sdpa(g.tensor([2, 8, 1, 64]), g.tensor([2, 2, 64, 64]), g.tensor([2, 2, 64, 64]), **options)[0])
    return resolve(g)


def ragged_decode():
    graph = decode()
    stats = graphjson.Tensor((2, 8, 1, 1), (8, 1, 8, 1), "FLOAT", ragged_offset=graphjson.Tensor((3, 1, 1, 1)))
    graph.nodes[0].outputs["Stats"] = stats
    return graph


def head_major_stats():
    graph = resolved("sdpa_backward")
    backward = graph.nodes[0]
    backward["Stats"].ragged_offset = graphjson.Tensor((3, 1, 1, 1))
    backward.op = backward.op.with_attributes(max_total_seq_len_q=64)
    return graph


def convolution(data_type, *spatial, epilogue=lambda g, y: y):
    g = graphjson.Graph(io_data_type=data_type)
    x, w = (
        g.tensor([2, 8, *extents], layout="NHWC" if len(spatial) == 2 else None)
        for extents in (spatial, [3] * len(spatial))
    )
    g.output(epilogue(g, g.conv_fprop(x, w)))
    return resolve(g)


def scale_bias_relu(g, y):
    scale, bias = (g.tensor([1, 2, 1, 1], data_type="FLOAT") for _ in range(2))
    return g.relu(y * scale + bias)


#: Words of the message, a graph, a stack that has the bug, and stacks that do not.
BUGS = {
    "reads dO with O's strides": (
        lambda: graph_of("sdpa_backward", tensor("dO", stride=[4096, 32, 128, 1])),
        Stack((9, 5, 0)),
        [Stack((9, 5, 1))],
    ),
    "fails when backward has one query": (
        lambda: graph_of("sdpa_backward", ONE_QUERY),
        Stack((9, 1, 0)),
        [Stack((9, 6, 0))],
    ),
    "NaN in dK and dV": (
        lambda: graph_of("sdpa_backward", ONE_QUERY),
        Stack((9, 26, 0), 90),
        [Stack((9, 26, 0), 100)],
    ),
    "crashes the process": (
        lambda: graph_of("sdpa_backward", ONE_QUERY, *(extent(f"{QUERY_SIDE} {KEY_SIDE}", axis, 1) for axis in (0, 1))),
        Stack((9, 26, 1)),
        [Stack((9, 25, 1)), Stack((9, 27, 0))],
    ),
    "backward has one key": (lambda: graph_of("sdpa_backward", extent(KEY_SIDE, 2, 1)), Stack((9, 18, 1)), []),
    "NaN in dQ": (
        lambda: graph_of("sdpa_backward", extent(KEY_SIDE, 2, 192), *biased(1, 1, 1, 192)),
        Stack((9, 20, 0)),
        [Stack((9, 26, 0)), Stack((9, 20, 0), 80)],
    ),
    "more than 2^31 elements": (
        lambda: graph_of("sdpa_backward", extent(f"{QUERY_SIDE} {KEY_SIDE}", 2, 2**16), *biased(1, 1, 2**16, 2**16)),
        Stack((9, 13, 1)),
        [],
    ),
    "[1,1,1,s]": (
        lambda: graph_of("sdpa_backward", extent(KEY_SIDE, 2, 128), *biased(1, 1, 1, 128, gradient=True)),
        Stack((9, 18, 0)),
        [],
    ),
    "replay of a CUDA graph": (
        lambda: graph_of("sdpa_backward", extent(KEY_SIDE, 2, 100)),
        Stack((9, 15, 0), frontend=11500),
        [Stack((9, 15, 1), frontend=11500), Stack((9, 15, 0), frontend=11600)],
    ),
    "zero gradients": (head_major_stats, Stack((9, 24, 0), frontend=12600), [Stack((9, 24, 0), frontend=12700)]),
    "gaps between its sequences": (
        lambda: resolved("sdpa_backward_ragged"),
        Stack((9, 17, 1)),
        [Stack((9, 18, 0)), Stack((9, 17, 1), 100)],
    ),
    "answers NOT_SUPPORTED": (lambda: resolved("adalayernorm_backward"), Stack((9, 9, 0)), [Stack((9, 10, 2))]),
    "has a bug when backward has two different head sizes": (
        lambda: graph_of("sdpa_backward", extent("Q K dQ dK", 3, 256), extent("V O dO dV", 3, 128)),
        Stack((9, 12, 0), 90),
        [Stack((9, 10, 2), 90), Stack((9, 13, 0), 90)],
    ),
    "when attention has dropout": (
        lambda: resolved(DROPOUT),
        Stack((9, 12, 0)),
        [Stack((9, 10, 2)), Stack((9, 14, 0))],
    ),
    "one query has dropout": (
        lambda: graph_of(DROPOUT, lambda doc: extent(" ".join(["Q", *doc["nodes"][0]["outputs"]]), 2, 1)(doc)),
        Stack((9, 29, 0)),
        [],
    ),
    "over 1024 keys": (
        lambda: graph_of("sdpa", extent("K V", 2, 2048), node(left_bound=8)),
        Stack((9, 14, 0)),
        [Stack((9, 13, 1)), Stack((9, 14, 1))],
    ),
    "one query has a causal mask": (
        lambda: decode(right_bound=0, diagonal_alignment="BOTTOM_RIGHT"),
        Stack((9, 29, 0)),
        [Stack((9, 9, 0))],
    ),
    "only one head of each group": (ragged_decode, Stack((9, 27, 0), 80), []),
    "scales O wrongly": (
        lambda: attention("fp8", result="HALF"),
        Stack((9, 25, 1), 103),
        [Stack((9, 23, 2)), Stack((9, 26, 0)), Stack((9, 24, 0), 90)],
    ),
    "most of all for very negative scores": (
        decode,
        Stack((9, 25, 0), 110),
        [Stack((9, 18, 1)), Stack((9, 24, 1)), Stack((9, 24, 2)), Stack((9, 25, 1)), Stack((9, 24, 0), 120)],
    ),
    "only the first expert": (lambda: experts(4, 4, "FP8_E4M3")(), Stack((9, 20, 0)), [Stack((9, 21, 0))]),
    "wrong gradients when dense Stats": (
        lambda: attention("backward", changes={"Stats": {"stride": (512, 1, 4, 1)}}),
        Stack((9, 25, 1), 80),
        [Stack((9, 26, 0), 80), Stack((9, 25, 1), 90)],
    ),
    "with engine 7 when a ragged dO": (
        lambda: attention("backward", ragged=PACKED, changes={"dO": {"stride": (65536, 64, 512, 1)}}),
        Stack((9, 29, 0), 80),
        [Stack((9, 29, 0), 90)],
    ),
    "with engine 58": (
        lambda: resolved("conv_fprop"),
        Stack((9, 23, 0), 120),
        [Stack((9, 22, 0), 120), Stack((9, 23, 0), 121)],
    ),
    "infinities and NaN": (lambda: resolved("sdpa_mxfp8"), Stack((9, 23, 1)), [Stack((9, 23, 2)), Stack((9, 22, 0))]),
    "writes Stats as if it were packed": (
        lambda: graph_of("sdpa_composite", tensor("Stats", stride=[64, 1, 2, 1])),
        Stack((9, 11, 0)),
        [Stack((9, 12, 0))],
    ),
    "crashes at execution": (lambda: convolution("INT8", 8, 8, epilogue=scale_bias_relu), Stack((9, 4, 0)), []),
    "with engine 23": (lambda: convolution("HALF", 8, 8, 8), Stack((9, 8, 0)), [Stack((9, 15, 0)), Stack()]),
    "broken kernel": (lambda: convolution("FLOAT", 8, 8, 8), Stack((9, 15, 1)), [Stack((9, 16, 0)), Stack()]),
}

#: Words of the message, a graph, and the last version that refuses it.
LIMITS = {
    "head size above 128 (here 192) needs cuDNN 9.5": (
        lambda: graph_of("sdpa_backward", extent("Q K dQ dK", 3, 192)),
        (9, 4, 0),
    ),
    "multiples of 64 (here 32 and 100) needs cuDNN 9.5": (
        lambda: graph_of("sdpa_backward", extent(KEY_SIDE, 2, 100), *biased(1, 1, 32, 100, gradient=True)),
        (9, 4, 0),
    ),
    "INT64 offsets needs cuDNN 9.5": (
        lambda: graph_of("sdpa_ragged_shared_offset", offsets("Q", data_type="INT64")),
        (9, 4, 0),
    ),
    "one query with a right_bound needs cuDNN 9.10": (lambda: decode(right_bound=0), (9, 9, 0)),
    "a left_bound needs cuDNN 9.2": (lambda: resolved("sdpa_sliding_window"), (9, 1, 1)),
    "ragged data on SM8x needs cuDNN 9.18.1": (lambda: resolved("sdpa_ragged_shared_offset"), (9, 18, 0)),
    "RoPE needs cuDNN 9.24": (lambda: resolved("rope"), (9, 23, 2)),
}


def meets(graph, stack, words):
    return any(words in str(match) for match in matches(graph.nodes, stack))


@pytest.mark.parametrize("words", BUGS)
def test_a_bug_is_found_on_its_stack_and_on_no_other(words):
    make, affected, spared = BUGS[words]
    graph = make()
    assert [meets(graph, stack, words) for stack in (affected, *spared)] == [True, *[False] * len(spared)]


@pytest.mark.parametrize("words", LIMITS)
def test_a_limit_is_found_until_it_is_lifted(words):
    make, last = LIMITS[words]
    assert (meets(make(), Stack(last), words), meets(make(), Stack((9, 29, 0)), words)) == (True, False)


@pytest.mark.parametrize("name", ["sdpa", "sdpa_backward", "conv_bias_relu", "matmul_bias_gelu"])
def test_a_plain_graph_meets_nothing_on_hopper_in_any_version_but_the_withdrawn_ones(name):
    stacks = [Stack((9, minor, 0), 90, any_implementation=True) for minor in range(30) if minor != 10]
    assert [str(match) for stack in stacks for match in matches(resolved(name).nodes, stack)] == []


def test_every_entry_has_a_source_and_every_bug_says_what_it_is_seen_on():
    assert all(entry.source.startswith(("https://", "cudnn_frontend/", "cudnn/", "recorded")) for entry in TABLE)
    assert all(entry.advice() or entry.last or entry.engines for entry in TABLE)


def spoils_every_engine(match):
    return match.entry.is_avoided and not match.entry.engines


def test_no_advice_to_upgrade_leads_to_a_version_with_a_like_bug():
    for entry in (entry for entry in TABLE if entry.effect and entry.applies and entry.fixed):
        for graph, _ in pairs_for(entry.condition):
            for sm in {80, 90, 100, 103, 120} & set(entry.gpus.sms):
                before, after = (
                    {m.entry.condition for m in matches(graph.nodes, Stack(version, sm)) if spoils_every_engine(m)}
                    for version in ((*entry.since, 0, 0, 0)[:3] if entry.since else (9, 19, 0), (*entry.fixed, 0)[:3])
                )
                # A bug that is met on both versions has a warning of its own, with its own advice.
                assert after <= before, entry.condition


@pytest.mark.parametrize(
    ("graph", "stack"),
    [
        (attention(implementation="UNIFIED", dropout_probability=0.25, extra="Stats"), Stack((9, 27, 0), 100)),
        (attention("backward", ragged=PACKED, extra="SINK_TOKEN"), Stack((9, 25, 0), 90)),
        (attention(implementation="UNIFIED", extra="Block_mask"), Stack((9, 25, 0), 100)),
    ],
)
def test_a_bug_that_only_recent_frontends_refuse_is_called_a_bug(graph, stack):
    (bug,) = (found for found in check_known_bugs(graph.nodes, stack) if found.rule.code == "GJ705")
    assert "older ones run it" in bug.help


def test_the_page_is_current():
    assert known_bugs_page.PAGE.read_text(encoding="utf-8") == known_bugs_page.page(), "run `make generate`"


def test_the_allowlist_keeps_a_wrong_result_from_the_versions_that_give_it():
    graph = BUGS["over 1024 keys"][0]()
    assert why_not_allowlisted(graph, Stack((9, 14, 0), 90)).endswith("(cuDNN 9.14.1 has the fix)")
    assert why_not_allowlisted(graph, Stack((9, 14, 1), 90)) is None


def test_a_limit_of_other_gpus_than_hopper_is_only_a_note():
    doc = edited("sdpa_ragged_shared_offset", [envelope(cudnn_backend_version="9.17.0")])
    assert found(doc) == [("GJ515", "/nodes/0/tag")]


@pytest.mark.parametrize(
    ("version", "codes"), [(None, []), ("9.12", ["GJ705"]), ("9.14.0.64", []), ("9.10.1", ["GJ506"])]
)
def test_validate_holds_a_document_to_the_version_that_is_given(tmp_path, version, codes):
    (tmp_path / "doc.json").write_text(json.dumps(document(DROPOUT)))
    result = cli("validate", "--format", "json", tmp_path / "doc.json", *(["--cudnn", version] if version else []))
    assert [finding["code"] for finding in json.loads(result.out)] == codes


def test_validate_takes_one_version():
    result = cli("validate", "doc.json", "--cudnn", "9.1", "--cudnn", "9.2")
    assert (result.status, "graphjson support" in result.err) == (2, True)
