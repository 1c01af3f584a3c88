"""The package as its users get it: built from the committed files, and used outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from graphjson._serde.schema import FILE_NAME
from tests.support import ROOT, path_of

pytestmark = [pytest.mark.install, pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")]

RAGGED = path_of("sdpa_ragged_shared_offset")
PIP = (sys.executable, "-m", "pip")
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")


def call(*command, cwd, status=0, **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_DIR"))}
    inherited["PIP_COMPILE"] = "0"  # of all that pip installs, for the build and for pre-commit too, little is used
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def commit_everything(folder):
    call(*GIT, "init", "-q", cwd=folder)
    call(*GIT, "add", ".", cwd=folder)
    call(*GIT, "commit", "-qm", "Everything", cwd=folder)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("graphjson", "schemas"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    commit_everything(folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It starts empty. The dependencies that one route brings stay for the other, since both declare the same."""
    call(sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("env"), cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_validates_round_trips_and_runs(route, repository, environment, tmp_path):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        call(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    for earlier in environment.glob("lib/*/site-packages/graphjson*"):
        shutil.rmtree(earlier)
    (environment / "bin/graphjson").unlink(missing_ok=True)
    call(*PIP, "--python", environment / "bin/python", "install", source, cwd=tmp_path)
    graphjson, inputs = environment / "bin/graphjson", RAGGED.with_suffix(".inputs.safetensors")

    call(graphjson, "validate", RAGGED, "--inputs", inputs, cwd=tmp_path)
    call(graphjson, "fmt", "--check", RAGGED, cwd=tmp_path)
    call(graphjson, "run", RAGGED, "--inputs", inputs, "--output", "out.safetensors", cwd=tmp_path)
    call(graphjson, "run", RAGGED, "--backend", "cudnn", cwd=tmp_path, status=2)
    call(graphjson, "validate", RAGGED, "--target", "h100", cwd=tmp_path, status=2, PIP_NO_INDEX="1")

    (got,), (recorded,) = (
        [array.ravel().astype(float) for array in load_file(path).values()]
        for path in (tmp_path / "out.safetensors", RAGGED.with_suffix(".outputs.safetensors"))
    )
    assert sum((got - recorded) ** 2) ** 0.5 <= 2e-3 * sum(recorded**2) ** 0.5

    (installed,) = environment.glob("lib/*/site-packages/graphjson")
    assert (installed / "schemas" / FILE_NAME).read_text() == call(graphjson, "schema", cwd=tmp_path)
    sources = call(*GIT, "ls-files", cwd=repository / "graphjson").split()
    assert [name for name in sources if not (installed / name).exists()] == []


def test_the_hooks_work_in_pre_commit(repository, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    revision = call(*GIT, "rev-parse", "HEAD", cwd=repository).strip()
    hooks = "[{id: graphjson-validate}, {id: graphjson-fmt}]"
    (project / ".pre-commit-config.yaml").write_text(
        f"repos: [{{repo: {repository}, rev: '{revision}', hooks: {hooks}}}]"
    )
    (project / "package.json").write_text('{"name":"not a graph"}')
    shutil.copy(RAGGED, project / "good.json")
    shutil.copy(path_of("mistakes/matmul-k-mismatch"), project / "bad.json")
    commit_everything(project)

    def pre_commit(*files, status):
        command = (sys.executable, "-m", "pre_commit", "run", "--files", *files)
        return call(*command, cwd=project, status=status, PRE_COMMIT_HOME=str(tmp_path / "home"))

    assert pre_commit("package.json", status=0).count("Passed") == 2
    report = pre_commit("bad.json", "good.json", "package.json", status=1)
    assert "error[GJ301]" in report
    assert "reformatted bad.json" in report
    assert call(*GIT, "diff", "--name-only", cwd=project) == "bad.json\n"
