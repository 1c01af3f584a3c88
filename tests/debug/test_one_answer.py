"""The commands that ask cuDNN about a graph cannot disagree."""

import json

import pytest

import graphjson
from tests.support import cli, document

pytestmark = pytest.mark.cudnn


def test_a_matmul_that_only_a_gpu_can_be_asked_about_is_unknown_to_every_command(tmp_path):
    g = graphjson.Graph(io_data_type="DOUBLE", compute_data_type="DOUBLE")
    g.output(g.tensor([1, 8, 32]) @ g.tensor([1, 32, 8]))
    graphjson.dump(g, path := tmp_path / "doc.json")
    target, unknown = ("--target", "h100"), "only a real GPU can tell"

    assert graphjson.support(path, targets="h100")[0].verdict == "unknown"
    status, out, _ = cli("validate", path, *target)
    assert (status, "warning[GJ703]" in out, unknown in out) == (0, True, True)
    status, _, err = cli("reduce", path, "--until", "refused", *target, "-o", tmp_path / "small")
    assert (status, "does not fail" in err, unknown in err) == (1, True, True)
    assert cli("repro", path, *target, "-o", tmp_path / "report").status == 0
    readme = (tmp_path / "report/README.md").read_text()
    assert unknown in readme and "refuses" not in readme


@pytest.mark.parametrize(
    ("engine", "is_of_this_cudnn", "is_pinned"),
    [("eng1", True, True), ("eng1", False, False), ("sdpa_fwd_sm90_f16_three_wg[TILE_M=128]", False, True)],
)
def test_repro_pins_the_plan_that_the_program_used(engine, is_of_this_cudnn, is_pinned, tmp_path):
    from graphjson._backends.cudnn.frontend.libraries import versions

    record = {"cudnn_version": versions()["cuDNN"] if is_of_this_cudnn else "9.1.0", "outcome": "ran", "engine": engine}
    (path := tmp_path / "doc.json").write_text(json.dumps(document("sdpa_composite") | {"graphjson_log": record}))
    status, _, err = cli("repro", path, "--target", "h100", "-o", tmp_path / "report")
    assert (status, f"{engine}_" in (tmp_path / "report/repro.py").read_text()) == (0, is_pinned)
    assert ("is not pinned" in err) != is_pinned


@pytest.mark.gpu
def test_a_pass_does_not_clear_a_plan_that_was_not_the_one_tried():
    record = {"outcome": "ran", "engine": "sdpa_fwd_sm90_f16_three_wg"}
    result = graphjson.check(graphjson.loads(json.dumps(document("sdpa") | {"graphjson_log": record})))
    assert result and "does not clear cuDNN: the program that the graph came from used the plan sdpa_fwd" in str(result)


@pytest.mark.gpu
def test_a_check_as_written_names_the_command_that_tries_the_plan_of_the_program(tmp_path):
    record = {"outcome": "ran", "engine": "eng999"}
    (path := tmp_path / "doc.json").write_text(json.dumps(document("sdpa") | {"graphjson_log": record}))
    assert "--check --no-split --engine eng999\n" in cli("run", path, "--check", "--no-split").out
