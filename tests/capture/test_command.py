"""`graphjson capture -- COMMAND`, with real processes."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, TIMEOUT, cli

CAPTURE = [sys.executable, "-m", "graphjson", "capture", "-o", "graphs"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def captured(source, *options, **more):
    line = [*CAPTURE, *options, "--", sys.executable, "-c", source]
    return subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT, **more)


def test_the_program_keeps_its_streams_its_status_and_its_own_start_up_file(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    source = "import sys, sitecustomize; print(input(), sys.path, 'numpy' in sys.modules); sys.exit(sitecustomize.MINE)"
    plain = subprocess.run([sys.executable, "-c", source], input="in", capture_output=True, text=True)
    done = captured(source, input="in")
    assert (done.returncode, done.stdout) == (7, plain.stdout) and list((tmp_path / "graphs").iterdir()) == []


def test_a_program_with_no_graph_is_no_success():
    done = captured("pass")
    assert done.returncode == 1 and done.stderr.startswith("0 graphs in graphs\nno graph was seen")


def test_wrong_usage(tmp_path):
    assert cli("capture", "-o", "graphs").status == 2
    missing = cli("capture", "-o", "graphs", "--", "no-such-program")
    assert missing.status == 2 and "no-such-program" in missing.err and list((tmp_path / "graphs").iterdir()) == []


def test_a_signal_goes_to_the_program(tmp_path):
    source = "import signal, sys; signal.signal(15, lambda *_: sys.exit(5)); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*CAPTURE, "--", sys.executable, "-c", source], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(TIMEOUT) == 5
    assert list((tmp_path / "graphs").iterdir()) == []


CRASH = """
import os, torch
def convolve(length):
    torch.conv1d(torch.ones(1, 2, length), torch.ones(2, 2, 1))
convolve(4)
if not os.fork():
    convolve(4), convolve(5)
    os._exit(0)
os.wait()
library = torch.library.Library("aten", "IMPL")
library.impl("convolution", lambda *_: os.kill(os.getpid(), 9), "CPU")
convolve(6)
"""


@pytest.mark.torch
def test_forks_are_followed_and_a_crash_leaves_its_graph(tmp_path):
    pytest.importorskip("torch")
    done = captured(CRASH)
    rows = [line.split()[1:3] for line in done.stderr.splitlines() if ".json" in line]
    assert [(name[11:18], calls) for name, calls in rows] == [("1x2x1x4", "2"), ("1x2x1x5", "1"), ("1x2x1x6", "1")]
    assert sorted(path.name for path in (tmp_path / "graphs").iterdir()) == [name for name, _ in rows]
    assert done.returncode == 128 + 9 and "#3: a call did not return" in done.stderr
