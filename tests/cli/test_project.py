"""A project states its GPUs and its cuDNN in pyproject.toml."""

import json
import shutil

import pytest

import graphjson
from graphjson._backends.cudnn.frontend.gpus import shipped_profile
from tests.support import cli, path_of


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Returns a function that writes the settings of a project, which holds one graph that needs SM100 and 9.21."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.chdir(tmp_path)

    def write(settings, name="project", encoding="utf-8"):
        (tmp_path / name / "graphs").mkdir(parents=True)
        shutil.copy(path_of("sdpa_mxfp8"), tmp_path / name / "graphs")
        (tmp_path / name / "pyproject.toml").write_text(f"[tool.graphjson]\n{settings}\n", encoding)
        return tmp_path / name

    return write


def codes(*arguments):
    findings = json.loads(cli("validate", "--format", "json", *arguments).out)
    return [finding["code"] for finding in findings if finding["code"] in ("GJ506", "GJ507")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ["GJ507"]),
        ('targets = ["b200", "GB300"]', []),
        ('targets = ["b200", "h100", "rtx5090"]', ["GJ507"]),
        ('targets = "b200"\ncudnn = "9.20"', ["GJ506"]),
        ('targets = "b200"\ncudnn = 92100', []),
    ],
)
def test_validate_warns_only_of_what_concerns_the_project(project, settings, expected):
    assert codes(project(settings)) == expected


def test_each_document_has_its_own_project_or_else_the_current_one(project, monkeypatch):
    blackwell, hopper = project('targets = ["b200"]', "a", "utf-8-sig"), project('targets = ["h100"]', "b")
    assert codes(blackwell, hopper) == ["GJ507"]
    assert f"held to the GPUs and cuDNN in {blackwell}" in cli("validate", blackwell).err
    monkeypatch.chdir(blackwell / "graphs")
    assert codes(path_of("sdpa_mxfp8")) == []


def test_an_option_wins_and_a_profile_is_found_from_the_root(project):
    root = project('targets = ["ours.profile"]\ncudnn = "9.20"')
    (root / "ours.profile").write_bytes(shipped_profile("b200"))
    assert (codes(root), codes(root, "--cudnn", "9.29")) == (["GJ506"], [])


def test_a_gpu_that_cudnn_has_dropped_is_named(project):
    project('targets = ["v100"]\ncudnn = "9.19"', ".")
    assert "cuDNN 9.10 is the last release for SM70" in cli("validate", path_of("conv_fprop")).out


def test_support_takes_its_defaults_from_the_project(project):
    (verdict,) = json.loads(cli("support", project('targets = ["b200"]\ncudnn = "9.4"'), "--format", "json").out)
    assert (verdict["target"], verdict["cudnn"]) == ("b200", "9.4.0")
    assert "name the GPUs with --target" in cli("support", path_of("sdpa")).err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("cudnn = 9.20", "in quotes"),
        ('target = "h100"', "the only keys are"),
        ("targets = [90]", "a list of names"),
        ('targets = ["h1000"]', "neither a known GPU nor a file"),
        ('cudnn = "nine"', "neither a version"),
        ("targets = [", "is not TOML"),
    ],
)
def test_a_mistake_in_the_settings_names_the_file(project, settings, words):
    result = cli("validate", project(settings))
    assert (result.status, "pyproject.toml" in result.err, words in result.err) == (2, True, True)


def test_settings_in_utf_16_are_not_passed_over(project):
    result = cli("validate", project('cudnn = "9.20"', encoding="utf-16"))
    assert (result.status, "pyproject.toml is not TOML in UTF-8" in result.err) == (2, True)


def test_a_built_graph_is_not_held_to_a_cudnn_that_nobody_named():
    graph = graphjson.load(path_of("sdpa_ragged_multiplier"))
    unnamed = json.loads(graphjson.dumps(graph)) | {"cudnn_backend_version": "0.0.0"}
    assert "GJ506" not in [finding.code for finding in graphjson.validate(unnamed)]
    assert "GJ506" in [finding.code for finding in graphjson.validate(unnamed | {"cudnn_backend_version": "9.19.0"})]
