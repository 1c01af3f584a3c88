"""Several logs, compressed logs, folders, pasted text, and text with no graph."""

import gzip
import json
import re
import textwrap

import pytest

import graphjson
from graphjson._importers.logs import dumps
from tests.importers.logs.support import BACKEND, PASTED, corpus, entry, extract, extract_paths, whole
from tests.support import FIXTURES, cli, document, path_of

PARAMS = (PASTED / "pytorch-convolution-params.log").read_text()


def fingerprints(extracted):
    return [extracted.graph(row).fingerprint() for row in range(len(extracted.rows))]


def expected(*names):
    return [graphjson.load(path_of(name)).fingerprint() for name in names]


def compact(name):
    return json.dumps(document(name), separators=(",", ":"))


def test_each_rank_has_its_own_log_and_its_own_gids(tmp_path):
    call = "\n[cudnn_frontend] INFO: Executing gid 1\n[cudnn_frontend] INFO: Executing eng7...\n"
    extracted = extract(tmp_path, compact("sdpa"), compact("conv_fprop") + "\n" + compact("sdpa"), call)
    assert [(row["line"][-7:], row["built"]) for row in extracted.rows] == [("0.log:1", "2"), ("1.log:1", "1")]
    assert extracted.record(0) is None


def test_a_folder_is_searched_but_not_the_output_within_it(tmp_path):
    (tmp_path / "module").mkdir()
    (tmp_path / "module/cudnn_fusion.json").write_text(json.dumps(document("matmul_half"), indent=1))
    (tmp_path / "module/after_optimizations.txt").write_text("HloModule m")
    (tmp_path / "built.log.gz").write_bytes((BACKEND / "built.log.gz").read_bytes())
    for _ in range(2):
        extracted = extract_paths(tmp_path / "out", tmp_path, tmp_path / "built.log.gz")
        assert extracted.status == 0 and fingerprints(extracted) == expected("conv_fprop", "matmul_half")
        assert [row["built"] for row in extracted.rows] == ["1", "1"]


def test_a_compressed_log_that_is_cut_short_gives_what_it_has(tmp_path):
    data = gzip.compress(whole("built").encode())
    status, rows, err, _ = extract(tmp_path, data[: len(data) // 2])
    assert (status, len(rows)) == (1, 1) and "cut short" in err


def test_a_missing_log_does_not_stop_the_rest(tmp_path):
    status, rows, err, _ = extract_paths(tmp_path, tmp_path / "absent.log", BACKEND / "refused.log.gz")
    assert (status, len(rows)) == (2, 1) and "absent.log: No such file" in err


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(member) for key, member in reversed(value.items())}
    return [reversed_keys(member) for member in value] if isinstance(value, list) else value


LAYOUTS = {
    "reversed": lambda doc: json.dumps(reversed_keys(doc)),
    "reversed, with tabs": lambda doc: json.dumps(reversed_keys(doc), indent="\t"),
    "carriage returns": lambda doc: f"dump:{json.dumps(doc, indent=2)}".replace("\n", "\r"),
    "no-break spaces": lambda doc: json.dumps(doc, indent="\xa0"),
    "no indent": lambda doc: json.dumps(doc, indent=0),
    "after a message": lambda doc: f"E0102 the graph is {json.dumps(doc, indent=2)} (see above)",
    "message and prefixes": lambda doc: textwrap.indent(f"graph: {json.dumps(doc, indent=2)}", "[rank1]: "),
    "in other JSON": lambda doc: json.dumps({"level": "error", "graph": doc}),
    "in other indented JSON": lambda doc: json.dumps({"level": "error", "graph": doc}, indent=2),
    "with metadata first": lambda doc: json.dumps({"fe_workspace_size": 0} | doc),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_document_is_found_whatever_its_layout(layout, tmp_path):
    names = ("conv_fprop", "sdpa")
    extracted = extract(tmp_path, "\n".join(LAYOUTS[layout](document(name)) for name in names))
    assert extracted.status == 0 and fingerprints(extracted) == expected(*names)


@pytest.mark.parametrize("width", [60, 79, 80, 81, 120])
def test_a_document_that_a_terminal_wrapped_is_called_wrapped(width, tmp_path):
    for text in (compact("conv_fprop"), corpus("9.29")["matmul_half"]):
        status, rows, err, _ = extract(tmp_path, re.sub(f"(.{{{width}}})(?=.)", "\\1\n", text))
        assert (status, rows) == (1, []) and "was wrapped" in err


@pytest.mark.parametrize(
    "text",
    [
        (PASTED / "other_json.log").read_text(),
        '{"nodes": [{"name": "a"}], "tensors": []}',
        '{"context": {"user_data_type": "admin", "cut',
        '{\n  "context": {\n    "user": 1\n  },\n  "nodes": []\n}',
        "int main() {\n  return 0;\n}",
    ],
)
def test_other_programs_json_is_left_alone(text, tmp_path):
    status, rows, err, _ = extract(tmp_path, f"{text}\n{compact('sdpa')}")
    assert (status, len(rows)) == (0, 1) and "error" not in err


@pytest.mark.parametrize(
    "name, line, tag",
    [
        ("graph-indented-by-hand", "2", "SDPA"),
        ("backend-api-log", "2", "SDPA"),
        ("tqdm", "2", "SDPA"),
        ("nul", "1", "SDPA"),
    ],
)
def test_pasted_graphs(name, line, tag, tmp_path):
    extracted = extract_paths(tmp_path, PASTED / f"{name}.log")
    assert (extracted.status, [row["line"] for row in extracted.rows]) == (0, [line])
    assert [node.tag for node in extracted.graph().nodes] == [tag]


def test_the_error_beside_a_document_is_recorded(tmp_path):
    assert extract_paths(tmp_path, PASTED / "conv-error-names-sm75.log").record() == {
        "cudnn_version": "9.8.0",
        "sm_version": 75,
        "outcome": "failed",
        "error": "CUDNN_FE failure 8: HEURISTIC_QUERY_FAILED",
    }


def test_pytorchs_text_is_a_convolution(tmp_path):
    extracted = extract(tmp_path, f"RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR\n{PARAMS}")
    (node,) = extracted.graph().nodes

    assert extracted.status == 0 and extracted.record()["error"] == "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
    assert (node.tag, node.op.pre_padding, node.op.stride, node.op.dilation) == ("CONV_FPROP", *[(1, 1)] * 3)
    assert [(node[port].dim, node[port].stride) for port in "XWY"] == [
        ((2, 8, 12, 12), (1152, 144, 12, 1)),
        ((4, 8, 3, 3), (72, 9, 3, 1)),
        ((2, 4, 12, 12), (576, 144, 12, 1)),
    ]


def test_each_rank_of_pytorch_has_its_own_pass_and_filter_layout(tmp_path):
    last = PARAMS.rpartition("    nbDims")
    channels_last = f"{last[0]}    tensor_format = CUDNN_TENSOR_NHWC\n{last[1]}{last[2]}Backward filter algorithm: 1"
    texts = [channels_last.splitlines(), f"{PARAMS}Additional pointer addresses:\n    grad_input: 0x1".splitlines()]
    mixed = [f"[rank{rank}]: {line}" for lines in zip(*texts, strict=True) for rank, line in enumerate(lines)]

    extracted = extract(tmp_path, "\n".join(mixed))

    weight, data = (extracted.graph(row).nodes[0] for row in (0, 1))
    assert (weight.tag, weight["DW"].stride, data.tag) == ("CONV_WGRAD", (72, 1, 24, 8), "CONV_DGRAD")


@pytest.mark.parametrize(
    "text, message",
    [(PARAMS[:-60], "truncated"), ("".join(line * 2 for line in PARAMS.splitlines(keepends=True)), "mixed")],
    ids=["truncated", "mixed"],
)
def test_damaged_text_of_pytorch_is_not_written(text, message, tmp_path):
    status, rows, err, _ = extract(tmp_path, text)
    assert (status, rows) == (1, []) and message in err


@pytest.mark.parametrize(
    "text, said, unsaid",
    [
        ((PASTED / "error-line-only.log").read_text(), ["forward attention", "SM86", "graphjson capture"], ""),
        ((PASTED / "frontend-log-without-json.log").read_text(), ["wrote no JSON", "too old"], "FRONTEND_LOG_INFO"),
        ("HloModule m\n  a = f32[] parameter(0)\n", ["HLO", "no convolution", "LOGLEVEL_DBG=3"], ""),
        ("%0 = stablehlo.add %a, %b", ['as_text("hlo")'], "LOGLEVEL"),
        ("[cudnn_frontend] INFO: Executing gid 1\n", ["from its start"], "FRONTEND_LOG_INFO"),
        (entry("cudnnBackendFinalize", "Info: …", severity="W"), ["only warnings", "LOGLEVEL_DBG=3"], "FRONTEND"),
        (entry("cudnnCreate").replace("v92900 40", "v8907"), ["cuDNN 8.9.7", "too old"], "LOGLEVEL"),
        (whole("bad-operation"), ["A_K=64 B_K=48", "only in the frontend's log"], ""),
        ("", ["empty"], ""),
    ],
    ids=["error", "no JSON", "HLO", "StableHLO", "excerpt", "level", "cuDNN 8", "refused early", "empty"],
)
def test_text_with_no_graph_is_named(text, said, unsaid, tmp_path):
    status, _, err, _ = extract(tmp_path, text)
    assert status == 2 and all(words in err for words in said) and not (unsaid and unsaid in err)


def test_validate_sends_cudnns_log_to_extract(tmp_path):
    (tmp_path / "backend.txt").write_text(corpus("9.29")["conv_fprop"])
    assert "graphjson extract" in "".join(cli("validate", tmp_path / "backend.txt")[1:])


def test_dumps_with_no_gid_are_not_tried_on_every_graph(tmp_path, monkeypatch):
    doc, log = json.loads((FIXTURES / "graphs/sdpa_padding.json").read_text()), []
    lengths = [tensor for tensor in doc["tensors"] if tensor["data_type"] == "INT32"]
    for scale in range(20):
        doc["nodes"][0]["attn_scale_value"] = f"3E{scale:02X}0000"
        log.append(json.dumps(doc))
    call = [f"[cudnn_frontend] Tensor Dump Uid: {t['uid']} Name: x Data: {[1] * t['dim'][0]}" for t in lengths]
    tried, fit = [], dumps.fit
    monkeypatch.setattr(dumps, "fit", lambda *arguments: tried.append(1) or fit(*arguments))

    extracted = extract(tmp_path, "\n".join(log + [*call, "[cudnn_frontend] INFO: Executing eng1..."] * 10))

    assert "fit several graphs" in extracted.err and len(tried) == 10
