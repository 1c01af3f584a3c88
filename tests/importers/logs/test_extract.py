import io
import json
import re
import sys
import tracemalloc

import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from tests.support import FIXTURES, cli, document, on_port, path_of

PYTORCH, JAX = FIXTURES / "logs/pytorch-2.11.log", FIXTURES / "logs/jax-0.11.log"
BEGIN, OK = (f"[cudnn_frontend] ||| ===   {words}   == |||" for words in ("VALIDATING GRAPH", "VALIDATED ALL OK"))
REFUSAL = '[cudnn_frontend] ERROR: Tensor A not set. ["ATTRIBUTE_NOT_SET"] because (!has_a) at /node.h:1'


def line(name, **keys):
    return json.dumps(document(name) | keys, separators=(",", ":"))


@pytest.fixture
def extract(tmp_path):
    def run(log, *flags):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else "\n".join([*log, ""]).encode())
        status, out, err = cli("extract", tmp_path / "log", "-o", tmp_path / "out", *flags)
        return status, [re.split("  +", row) for row in out.splitlines()[1:]], err

    return run


def graphs(folder):
    return {graphjson.load(path).fingerprint() for path in folder.glob("*.json")}


def expected(*names):
    return {graphjson.load(path_of(name)).fingerprint() for name in names}


@pytest.mark.parametrize("log, count", [(PYTORCH, 7), (JAX, 2), (FIXTURES / "logs/frontend-1.35.1.log", 1)])
def test_recorded_logs_give_graphs_that_validate_and_run(log, count, extract, tmp_path):
    status, rows, _ = extract(log.read_bytes(), "--offset-type", "int32")

    assert status == 0 and [row[3:5] for row in rows] == [["1", "yes"]] * count
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(row[1] for row in rows)
    for path in (tmp_path / "out").iterdir():
        assert all("1/16" in finding.message for finding in graphjson.validate(path))  # one has dropout of 0.1
        assert cli("run", path, "--backend", "reference").status == 0


@pytest.mark.cudnn
@pytest.mark.parametrize("log", [PYTORCH, JAX], ids=["pytorch", "jax"])
def test_and_compile_for_the_h100(log, extract, tmp_path):
    assert extract(log.read_bytes(), "--offset-type", "int32")[0] == 0
    for path in (tmp_path / "out").iterdir():
        status, _, err = cli("compile", path, "--target", "h100", "-o", tmp_path / "plan")
        assert status == 0, err


def test_the_nested_graph_waits_for_its_flag(extract, tmp_path):
    status, rows, err = extract(PYTORCH.read_bytes())
    assert status == 1 and len(graphs(tmp_path / "out")) == 6
    assert rows[6] == ["7", "(not written)", "2697", "1", "yes", "needs --offset-type"]
    assert "log:2697: error[GJ801]" in err and "2147483647" in err

    status, rows, _ = extract(PYTORCH.read_bytes(), "--offset-type", "int64")
    assert status == 0 and len(list((tmp_path / "out").iterdir())) == 7
    (node,) = graphjson.load(tmp_path / "out" / rows[6][1]).nodes
    assert [node[port].ragged_offset.data_type for port in "QKVO"] == ["INT64"] * 4


def test_the_table_says_why_plans_are_rebuilt(extract):
    _, rows, _ = extract(PYTORCH.read_bytes() * 3, "--offset-type", "int32")
    assert [row[3] for row in rows] == ["3"] * 7
    assert rows[2][5].startswith("from #1: Q, K, V, O dim [2, 4, 64, 64] → [2, 4, 96, 64];")
    assert rows[5][5] == "from #3: right_bound 0 → none; Bias added"


def each_line(change):
    return lambda text: "".join(change(number, row) + "\n" for number, row in enumerate(text.splitlines())).encode()


def indented(row):
    return json.dumps(json.loads(row), indent=4) if row.startswith('{"context"') else row


SAVED_AS = {
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "binary noise": lambda text: b"\0" * 64 + b"\xff\xfe\x80" + text.encode(),
    "colour": each_line(lambda _, row: "\x1b[36mweb-1  |\x1b[0m " + row.replace("context", "\x1b[1;31mcontext\x1b[m")),
    "timestamps": each_line(lambda n, row: f"2026-01-02T03:04:{n % 60:02}.{n:04}Z [rank3]: {row} (pid=7)"),
    "numbered": each_line(lambda n, row: f"{n:6}\t{row}"),
    "docker": each_line(lambda _, row: json.dumps({"log": row + "\n", "stream": "stderr"})),
    "error message": each_line(lambda _, row: f"E0102 conv.cc:4 {{Status}} failed with the cudnn frontend json: {row}"),
    "indented": each_line(lambda _, row: indented(row)),
    "indented, with prefixes": each_line(lambda _, row: re.sub("(?m)^", "web-1  | ", indented(row))),
    "huge line": lambda text: text.replace('{"context"', "x" * (2**21 - 5) + '{"context"').encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_log_as_people_save_it_gives_the_same_graphs(form, extract):
    _, clean, _ = extract(JAX.read_bytes())
    status, rows, err = extract(SAVED_AS[form](JAX.read_text()))
    assert status == 0, err
    assert [(row[1], *row[3:]) for row in rows] == [(row[1], "1", "yes") for row in clean]


def test_standard_input(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JAX.read_bytes())))
    assert cli("extract", "-", "-o", tmp_path).status == 0
    assert len(graphs(tmp_path)) == 2


def test_one_graph_in_two_stages_and_formats_is_written_once(extract):
    _, rows, _ = extract([line(f"{folder}/sdpa_causal_stats") for folder in ("older/1.26.0", "built", "graphs")])
    assert [row[3:] for row in rows] == [["3", "not logged"]]


def test_each_verdict_goes_to_its_own_rank(extract):
    log = ["0: " + BEGIN, "1: " + BEGIN, "0: " + line("sdpa"), "1: " + line("conv_fprop"), "0: " + OK]
    assert [row[4] for row in extract(log)[1]] == ["yes", "not logged"]
    log.append("1: " + REFUSAL)
    assert [(row[0], row[4]) for row in extract(log)[1]] == [("2", "no"), ("1", "yes")]


@pytest.mark.parametrize("kept", [12, 40, -1])
@pytest.mark.parametrize("between", ["\n", "", "[cudnn_frontend] INFO: more\n"])
def test_a_truncated_document_is_reported_and_the_rest_come_out(kept, between, extract, tmp_path):
    cut = line("conv_fprop")[:kept]
    status, rows, err = extract([BEGIN, line("sdpa"), cut + between + line("sdpa_sink"), cut, OK])
    assert status == 1 and "log:3: error[GJ101] the document is truncated" in err and "2 truncated" in err
    assert graphs(tmp_path / "out") == expected("sdpa", "sdpa_sink")
    assert [row[4] for row in rows] == ["not logged"] * 2


def test_a_truncated_indented_document(extract):
    status, rows, err = extract([*indented(line("sdpa")).splitlines()[:30], "Killed", indented(line("conv_fprop"))])
    assert (status, len(rows)) == (1, 1) and "log:1: error[GJ101] the document is truncated" in err


def test_an_invalid_graph_is_written_since_it_is_the_reproducer(extract, tmp_path):
    status, (row,), err = extract([BEGIN, line("mistakes/matmul-k-mismatch"), REFUSAL])
    assert status == 1 and row[4] == "no" and row[6].startswith("invalid: GJ") and "cannot contract" in err
    assert (tmp_path / "out" / row[1]).exists()


def test_other_programs_json_is_no_graph(extract, tmp_path):
    status, _, err = extract(['{"context": {"user": 1}, "message": "hi"}', '{"context": "cut sho', "plain"])
    assert status == 2 and "CUDNN_FRONTEND_LOG_INFO" in err and not (tmp_path / "out").exists()


def test_names_from_the_log_never_reach_a_path(extract, tmp_path):
    doc = document("sdpa") | {"cudnn_frontend_version": 19900}
    doc["nodes"][0].update(name="../../a\x1b[2J", tag="../../b")
    _, (row,), _ = extract([json.dumps(doc)])
    assert re.fullmatch(r"b-[0-9a-f]{8}\.json", row[1]) and (tmp_path / "out" / row[1]).exists()


def test_no_file_of_the_users_is_replaced(extract, tmp_path):
    _, (row,), _ = extract([line("sdpa")])
    for name in (row[1], "notes.json"):
        (tmp_path / "out" / name).write_text("mine")

    _, (again,), err = extract([line("sdpa")])

    assert again[1] == row[1].replace(".json", "-2.json") and "2 other .json files" in err
    assert [(tmp_path / "out" / name).read_text() for name in (row[1], "notes.json")] == ["mine", "mine"]


def dumps(doc, lengths, *, spelling="uid", uid_of=lambda tensor: tensor["uid"]):
    offsets = [64 * sum(lengths[:count]) for count in range(4)]
    data = {"seq_len_q": lengths, "seq_len_kv": lengths, "q_offset": offsets}
    return [
        f"[cudnn_frontend] Tensor Dump {spelling}: {uid_of(tensor)} Name: {tensor['name']} Data: {data[tensor['name']]}"
        for tensor in doc["tensors"]
        if tensor["name"] in data
    ]


def lengths_in(folder, row, suffix=".inputs.safetensors"):
    graph, inputs = folder / row[1], folder / row[1].replace(".json", suffix)
    assert cli("run", graph, "--inputs", inputs, "--backend", "reference").status == 0
    arrays = read_tensors(inputs)
    assert len(arrays) == 3
    return arrays[str(on_port(json.loads(graph.read_text()), "SEQ_LEN_Q")["uid"])].ravel().tolist()


def test_dumps_become_input_files_under_the_uids_of_the_written_graph(extract, tmp_path):
    name = "sdpa_ragged_shared_offset"
    renumbered = graphjson.load(path_of(name))
    for tensor in renumbered.tensors:
        tensor.uid = 9 - tensor.uid
    other = json.loads(graphjson.dumps(renumbered)) | {"gid": 2}
    log = [line(name, gid=1), json.dumps(other), line("sdpa", gid=3)]
    log += ["[cudnn_frontend] INFO: Executing gid 1", *dumps(document(name), [1, 2, 3])]
    log += ["[cudnn_frontend] INFO: Executing gid 2", *dumps(other, [32, 5, 17])]

    status, rows, _ = extract(log)

    assert status == 0 and len(list((tmp_path / "out").iterdir())) == 4
    assert lengths_in(tmp_path / "out", rows[0]) == [32, 5, 17]
    assert lengths_in(tmp_path / "out", rows[0], ".inputs-2.safetensors") == [1, 2, 3]


def test_dumps_of_format_1_go_by_name_and_come_before_their_call(extract, tmp_path):
    name = "sdpa_ragged_shared_offset"
    log = [line(f"older/1.26.0/{name}", graph_uid=1), line("older/1.26.0/sdpa_backward_ragged", graph_uid=2)]
    log += ["[cudnn_frontend] INFO: Executing graph_uid 2", "[cudnn_frontend] INFO: Executing eng6..."]
    log += dumps(document(name), [4, 5, 6], spelling="Uid", uid_of=lambda tensor: 8 - tensor["uid"])
    log += ["[cudnn_frontend] INFO: Executing graph_uid 1"]
    _, rows, _ = extract(log, "--offset-type", "int32")
    assert lengths_in(tmp_path / "out", rows[0]) == [4, 5, 6]


@pytest.mark.parametrize("gid, lengths", [(9, [1, 2, 3]), (1, [1, 2]), (1, [1, 2, 2**40])])
def test_dumps_that_do_not_fit_are_not_written(gid, lengths, extract, tmp_path):
    name = "sdpa_ragged_shared_offset"
    call = [f"[cudnn_frontend] INFO: Executing gid {gid}", *dumps(document(name), lengths)]
    status, _, err = extract([line(name, gid=1), *call, *call])
    assert status == 0 and err.count("GJ810") == 1 and len(list((tmp_path / "out").iterdir())) == 1


def test_memory_does_not_grow_with_the_log(extract, tmp_path):
    extract(JAX.read_bytes())  # imports everything
    with (tmp_path / "log").open("wb") as log:
        log.writelines([b"x" * 2**20] * 40 + [JAX.read_bytes()] * 20)
    tracemalloc.start()
    status, out, _ = cli("extract", tmp_path / "log", "-o", tmp_path / "out")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0 and out.count("  20  ") == 2 and peak < 8 * 2**20
