"""What whole logs say around each graph: the version, the GPU, the engine, and cuDNN's reasons."""

import json
import shlex

import pytest

import graphjson
from tests.importers.logs.support import corpus, entry, extract, graph_entry, logged, whole
from tests.support import FIXTURES, cli, document

BUILT = {
    "cudnn_version": "9.29.0",
    "sm_version": 90,
    "outcome": "built",
    "engine": "eng47 TILE_SIZE=2 LDGA=3 TILEK=1 STAGES=0 LDGC=1",
}
NO_ENGINE = "without a matmul or convolution, only pointwise nodes are fused"


def test_failed_graphs_come_first_with_the_command_to_run_next(tmp_path):
    extracted = extract(tmp_path, whole("built") + whole("refused"))

    assert extracted.status == 0
    assert [(row["#"], row["outcome"]) for row in extracted.rows] == [
        ("2", "FAILED, cuDNN 9.29.0, SM90"),
        ("1", "built eng47, cuDNN 9.29.0, SM90"),
    ]
    assert extracted.record(1) == BUILT and extracted.record(0)["reasons"].startswith(NO_ENGINE)
    assert f"#2 failed: No valid engine configs: {NO_ENGINE}" in extracted.err
    assert f"next: graphjson compile {shlex.quote(str(extracted.path(0)))} --target h100 --no-split" in extracted.err


@pytest.mark.parametrize(
    "name, error, reason",
    [
        ("not-compiled", "CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED", "kernel compilation failure"),
        ("no-pattern", "CUDNN_STATUS_NOT_SUPPORTED_GRAPH_PATTERN", "matchPattern"),
        ("refused.frontend", "No valid engine configs returned from heuristics", NO_ENGINE),
    ],
)
def test_a_failure_at_each_stage(name, error, reason, tmp_path):
    record = extract(tmp_path, whole(name)).record()
    assert (record["outcome"], record["error"]) == ("failed", error) and reason in record["reasons"]


def test_an_error_before_any_graph_is_not_blamed_on_the_last_one(tmp_path):
    extracted = extract(tmp_path, whole("built") + whole("bad-operation"))
    assert extracted.record() == BUILT and "none of these graphs" in extracted.err and "A_K=64 B_K=48" in extracted.err


def test_the_record_round_trips_validates_and_has_no_meaning(tmp_path):
    extracted = extract(tmp_path, whole("built"))
    path = extracted.path()

    assert graphjson.validate(path) == [] and graphjson.dumps(extracted.graph()) == path.read_text()
    assert extracted.graph().fingerprint() == graphjson.load(FIXTURES / "graphs/conv_fprop.json").fingerprint()
    assert cli("upgrade", path, "-o", tmp_path / "again.json").status == 0
    assert (tmp_path / "again.json").read_text() == path.read_text()


def test_the_frontends_log_names_the_engine_that_ran(tmp_path):
    extracted = extract(tmp_path, (FIXTURES / "logs/jax-0.11.log").read_text())
    assert [(extracted.record(row)["outcome"], extracted.record(row)["engine"]) for row in (0, 1)] == [
        ("ran", "eng2_k24=7"),
        ("ran", "eng6_k14=-1_k24=26"),
    ]


def test_repeated_calls_hide_no_first_call_of_a_graph(tmp_path):
    def calls(gid, times):
        return f"[cudnn_frontend] INFO: Executing gid {gid}\n[cudnn_frontend] INFO: Executing eng{gid}...\n" * times

    documents = [json.dumps(document(name) | {"gid": gid}) for gid, name in enumerate(["sdpa", "conv_fprop"], 1)]
    extracted = extract(tmp_path, "\n".join([*documents, calls(1, 8000) + calls(2, 1) + calls(1, 8000)]))
    assert [extracted.record(row)["engine"] for row in (0, 1)] == ["eng1", "eng2"]


def test_a_launch_that_fails_is_told_from_those_of_other_threads(tmp_path):
    def launch(name, engine, thread):
        value = logged(name) | {"engine": {"engineId": engine, "smVersion": 800, "knobChoices": {}}}
        return graph_entry(value, "cudnnBackendExecuteGraphVisualize", thread=thread)

    reason = "    Error: CUDNN_STATUS_EXECUTION_FAILED; Reason: kernel launch"
    error = entry("cudnnBackendExecute", "Info: Traceback contains 1 message(s)", reason, severity="E", thread=1)
    extracted = extract(tmp_path, launch("matmul_half", 3, 1) + launch("conv_fprop", 5, 2) + error)

    assert [(row["graph"][:4], row["outcome"]) for row in extracted.rows] == [
        ("matm", "FAILED, cuDNN 9.29.0, SM80"),
        ("conv", "ran eng5, cuDNN 9.29.0, SM80"),
    ]
    assert extracted.record()["engine"] == "eng3" and extracted.err.endswith("--check --no-split\n")


def each_line(change):
    return lambda text: "".join(f"{change(number, row)}\n" for number, row in enumerate(text.splitlines()))


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no-break spaces": each_line(lambda _, row: row if "{" in row else row.replace(" ", "\xa0")),
    "utf-16": lambda text: text.encode("utf-16"),
    "timestamps": each_line(lambda n, row: f"2026-01-02T03:04:{n % 60:02}.{n:05}Z [rank3]: {row}"),
    "numbered": each_line(lambda n, row: f"{n:6}\t{row}"),
    "docker": each_line(lambda _, row: json.dumps({"log": row + "\n", "stream": "stderr"})),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("name", ["refused", "not-compiled"])
def test_a_log_as_people_save_it_gives_the_same_document(name, form, tmp_path):
    clean = extract(tmp_path, whole(name))
    assert extract(tmp_path, SAVED_AS[form](whole(name))).rows == clean.rows


def test_ranks_whose_lines_alternate_keep_their_own_outcomes(tmp_path):
    built, refused = (
        [f"{rank}: {row}\n" for row in whole(name).splitlines()] for rank, name in enumerate(["built", "refused"])
    )
    start = next(index for index, row in enumerate(built) if "EXECUTION_PLAN_DESCRIPTOR" in row)
    mixed = [row for pair in zip(built[start:], refused, strict=False) for row in pair]
    rest = built[start + len(refused) :] + refused[len(built) - start :]

    extracted = extract(tmp_path, "".join(built[:start] + mixed + rest))

    assert extracted.record(1) == BUILT and extracted.record(0)["reasons"].startswith(NO_ENGINE)


def test_both_logs_give_one_row_in_either_order(tmp_path):
    for logs in (["refused", "refused.frontend"], ["refused.frontend", "refused"]):
        extracted = extract(tmp_path, *map(whole, logs))
        assert [(row["built"], row["validated"]) for row in extracted.rows] == [("1", "yes")]
        assert extracted.record()["sm_version"] == 90 and len(list(extracted.folder.iterdir())) == 1


def test_a_callback_is_restored_from_whole_logs(tmp_path):
    status, (row,), _, _ = extracted = extract(tmp_path, whole("callback.frontend"), whole("callback"))
    assert status == 0 and "TANH_FWD" in [step.mode for step in extracted.graph().nodes[0].op.score_mod]
    assert row["outcome"] == "built eng9, cuDNN 9.29.0, SM90"


def test_a_callback_is_noticed_in_the_frontends_log_alone(tmp_path):
    status, (row,), err, folder = extract(tmp_path, whole("callback.frontend"))
    assert (status, row["graph"], folder.exists()) == (1, "(not written)", False) and "GJ814" in err


def test_a_truncated_entry_is_reported(tmp_path):
    status, rows, err, _ = extract(tmp_path, corpus("9.29")["matmul_half"] + corpus("9.29")["conv_fprop"][:700])
    assert (status, len(rows)) == (1, 1) and "truncated" in err and "CUDNN_LOGDEST_DBG" in err
