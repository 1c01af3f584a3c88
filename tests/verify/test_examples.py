"""Runs the bad and the good example of every rule, as `graphjson explain` prints them."""

import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import graphjson
from graphjson._diagnostics.rules import catalogue, examples
from tests.support import COMMAND, TIMEOUT, cli

MARKERS = {"# This needs cuDNN": pytest.mark.cudnn, "# This needs a GPU": pytest.mark.gpu}
SHOWN = examples()


def programs(page):
    """Returns the bad program, and the one that a reader gets by replacing its marked lines."""
    bad, instead = re.findall(r"(?s)```python\n(.*?)```", page)
    before, after = re.split(r"(?m)(?:^.*  # bad\b.*\n)+", bad)
    return bad, before + instead + after


def run_here(program):
    """Returns all that a program reports, and whether it succeeds. Its commands run in this process too."""
    said, statuses = [], []

    def system(line):
        name, *arguments = shlex.split(line)
        assert name == "graphjson"
        status, out, err = cli(*arguments)
        said.extend([out, err])
        statuses.append(status)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        patch.setattr(os, "system", system)
        try:
            exec(program, {"print": lambda *values, sep=" ": said.extend(values)})
        except graphjson.GraphError as error:
            said.append(error)
            statuses.append(1)
    return "\n".join(map(str, [*said, *(warning.message for warning in warned)])), not any(statuses)


def run_apart(program):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # A cuDNN that was installed apart from cuBLASLt does not find it by itself.
    folders = {"PATH": COMMAND.parent, "LD_LIBRARY_PATH": Path(load_nvidia_dynamic_lib("cublasLt").abs_path).parent}
    environment = os.environ | {name: f"{path}{os.pathsep}{os.getenv(name, '')}" for name, path in folders.items()}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=TIMEOUT, env=environment)
    return (done.stdout + done.stderr).decode(), done.returncode == 0


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, marks=[MARKERS[need] for need in MARKERS if need in page]) for code, page in SHOWN.items()],
)
def test_the_bad_example_breaks_its_rule_and_the_good_one_does_not(code, tmp_path, monkeypatch):
    bad, good = programs(SHOWN[code])
    run = run_apart if "os.environ" in bad else run_here  # cuDNN reads its variables once
    monkeypatch.chdir(tmp_path)

    said, _ = run(bad)
    assert f"[{code}]" in said and set(re.findall(r"error\[(GJ\d+)]", said)) <= {code}, said

    said, succeeds = run(good)
    assert succeeds and f"[{code}]" not in said and "error[" not in said, said


def test_every_rule_has_an_example():
    missing = sorted(catalogue().keys() - SHOWN.keys())
    assert not missing, f"Add an example of {', '.join(missing)} to graphjson/_diagnostics/rules/examples.toml."


@pytest.mark.parametrize("word", ["GJ507", "gj507", "507", "needs-other-gpu"])
def test_explain_shows_the_example_for_a_code_a_number_or_a_name(word):
    status, out, _ = cli("explain", word)
    assert status == 0 and out.startswith("## GJ507 needs-other-gpu") and out.endswith(SHOWN["GJ507"])


def test_explain_shows_every_rule_that_has_the_name():
    assert re.findall(r"(?m)^## (\w+)", cli("explain", "unknown-key").out) == ["GJ107", "GJ602"]


def test_explain_lists_the_rules_when_it_is_given_none():
    rows = [line.split() for line in cli("explain").out.splitlines()]
    assert rows == [[rule.code, rule.severity, rule.name] for rule in catalogue().values()]
