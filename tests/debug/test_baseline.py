"""`support --baseline` compares like with like. cuDNN 9.5 is answered from the table, so these need no cuDNN."""

import json
import shutil
from dataclasses import replace

import pytest

from graphjson import Verdict
from graphjson._backends.cudnn.frontend.gpus import shipped_profile
from graphjson._debug.support.baseline import changes
from graphjson._verify.known_bugs import TABLE
from tests.support import FIXTURES, cli, path_of

#: The paged graph is refused by cuDNN 9.4.
BUILT = {"file": "graphs/paged.json", "target": "a100", "cudnn": "9.3.0", "verdict": "builds"}
REFUSED = BUILT | {"verdict": "refused"}
RELEASED = FIXTURES / "baselines/0.2.0.json"


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")


@pytest.fixture
def compare(tmp_path, monkeypatch):
    (tmp_path / "graphs").mkdir()
    shutil.copy(path_of("sdpa_paged"), tmp_path / "graphs/paged.json")
    (tmp_path / "link").symlink_to("graphs")
    (tmp_path / "card.json").write_bytes(shipped_profile("a100"))
    monkeypatch.chdir(tmp_path)

    def run(baseline, *paths, target="a100", encoding="utf-8"):
        (tmp_path / "baseline.json").write_text(json.dumps(baseline), encoding)
        flags = "--target", target, "--cudnn", "9.4", "--baseline", tmp_path / "baseline.json"
        return cli("support", *(paths or ["graphs"]), *flags)

    return run


def assert_compared(compare, *paths, written=(), **options):
    worse, same = (compare([cell | dict(written)], *paths, **options) for cell in (BUILT, REFUSED))
    assert (worse.status, same.status) == (1, 0) and "worse: " in worse.out and "0 changes" in same.err


@pytest.mark.parametrize("target", ["A100", "sm80", "sm_80", "card.json"])
def test_each_name_of_a_gpu_is_that_gpu(target, compare):
    assert_compared(compare, target=target)
    assert_compared(compare, written={"target": target})


@pytest.mark.parametrize("path", ["{}/graphs", "./graphs/../graphs/paged.json", "link"])
def test_each_path_of_a_document_is_that_document(path, compare, tmp_path):
    assert_compared(compare, path.format(tmp_path))


@pytest.mark.parametrize("file", ["graphs\\paged.json", "/another/checkout/graphs/paged.json", "link/paged.json"])
def test_a_baseline_from_elsewhere(file, compare):
    assert_compared(compare, written={"file": file})


def test_a_run_from_another_folder(compare, monkeypatch):
    monkeypatch.chdir("graphs")
    assert_compared(compare, ".")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_baseline_opens_in_the_encodings_of_a_document(encoding, compare):
    assert_compared(compare, encoding=encoding)


@pytest.mark.parametrize("baseline", [[], [REFUSED | {"target": "h100"}], [REFUSED | {"file": "other/paged.json"}]])
def test_a_baseline_that_matches_nothing_fails(baseline, compare):
    result = compare(baseline)
    assert result.status == 1 and "nothing was compared" in result.err


@pytest.mark.parametrize("lost", [{"target": "h100"}, {"file": "graphs/deleted.json"}])
def test_a_cell_that_has_vanished_fails(lost, compare):
    result = compare([REFUSED, REFUSED | lost])
    assert result.status == 1 and "gone: " in result.out


def test_a_new_document_passes_unless_it_is_invalid(compare):
    assert compare([REFUSED], "graphs", path_of("sdpa")).status == 0
    assert compare([REFUSED], "graphs", path_of("mistakes/matmul-k-mismatch")).status == 1


def test_a_new_known_bug_fails_even_if_the_verdict_is_better():
    before = Verdict("g.json", "h100", "9.19.0", "split", known_bugs=("cuDNN gives NaN when Q is odd (here 3)",))
    reworded = replace(before, known_bugs=("cuDNN on SM90 gives NaN or hangs when Q is odd (here 5)",))
    assert changes([before], [reworded]) == []
    for verdict in ("split", "builds"):
        (change,) = changes([before], [replace(before, verdict=verdict, known_bugs=("cuDNN hangs when K is odd",))])
        assert change.is_worse and str(change).startswith("new known bug: ")


def test_a_bug_whose_condition_was_reworded_is_not_new():
    entry = next(entry for entry in TABLE if entry.effect)
    before, after = (
        Verdict("g.json", "h100", "9.19.0", "builds", known_bugs=(f"cuDNN {entry.effect} when {condition}",))
        for condition in ("it is as an earlier release put it", entry.condition)
    )
    assert changes([before], [after]) == []


def test_a_baseline_that_the_last_release_wrote(monkeypatch, tmp_path):
    monkeypatch.chdir(FIXTURES)
    cells = json.loads(RELEASED.read_text())
    arguments = "support", *{cell["file"] for cell in cells}, "--target", "sm80", "sm90", "--cudnn"
    same, older = (cli(*arguments, version, "--baseline", RELEASED) for version in ("9.5", "9.4"))
    assert same.status == 0 and "0 changes" in same.err
    assert older.status == 1 and "worse: graphs/sdpa_paged.json on sm90: unknown with 9.5.0, now refused" in older.out

    (tmp_path / "no bugs.json").write_text(json.dumps([cell | {"known_bugs": []} for cell in cells]))
    found = cli(*arguments, "9.5", "--baseline", tmp_path / "no bugs.json")
    assert found.status == 1 and "new known bug: graphs/sdpa_backward_ragged.json on sm90" in found.out
