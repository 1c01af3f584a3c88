"""A command names the true cause when it is given the wrong file, a pipe or a closed stream."""

import gzip
import json
import pickle
import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from graphjson._arrays.tensor_files import read_tensors
from tests.support import FIXTURES, TIMEOUT, cli, command, document, path_of

SDPA, BAD = path_of("sdpa"), path_of("mistakes/matmul-k-mismatch")
PLAN = FIXTURES / "plans/rope_sdpa.graphjson-plan"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
#: What each file is called, and a word of the advice.
OTHER_FILES = {
    "x.npy": ("a NumPy .npy file", "numpy.savez"),
    "x.pt": ("a file from torch.save", "save_file"),
    "legacy.pt": ("a file from torch.save", "save_file"),
    "x.pkl": ("a Python pickle", "never unpickles"),
    "pointer": ("a Git LFS pointer", "git lfs pull"),
    "x.plan": ("a plan file from `graphjson compile`", "graphjson show"),
    "x.gz": ("compressed with gzip", "gunzip"),
    "npz": ("a NumPy .npz archive", "ends in .npz"),
    "x.safetensors": ("a safetensors file", "--inputs"),
}


class LeavesATrace:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.fixture
def others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save(tmp_path / "x.npy", np.zeros(3))
    with (tmp_path / "npz").open("wb") as stream:
        np.savez(stream, x=np.zeros(3))
    payload = pickle.dumps(LeavesATrace(), 2)
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", payload)
    (tmp_path / "legacy.pt").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + payload)
    (tmp_path / "x.pkl").write_bytes(payload)
    (tmp_path / "pointer").write_text(POINTER)
    (tmp_path / "x.gz").write_bytes(gzip.compress(SDPA.read_bytes()))
    shutil.copy(PLAN, tmp_path / "x.plan")
    shutil.copy(SDPA.with_suffix(".inputs.safetensors"), tmp_path / "x.safetensors")
    yield tmp_path
    assert not (tmp_path / "unpickled").exists()


def test_a_file_that_is_no_document_is_named(others):
    status, out, _ = cli("validate", "--format", "json", *OTHER_FILES)
    assert status == 1
    for finding, (name, (kind, advice)) in zip(json.loads(out), OTHER_FILES.items(), strict=True):
        assert (finding["file"], finding["message"]) == (name, f"this is {kind}, not a graph document")
        assert advice in finding["help"]


@pytest.mark.parametrize(
    ("arguments", "name", "status"),
    [
        (("run", SDPA, "--inputs"), "x.npy", 1),
        *((("validate", SDPA, "--inputs"), name, 1) for name in ("pointer", "x.plan", "npz")),
        (("run", SDPA, "--plan"), "pointer", 1),
        (("validate", SDPA, "--schema"), "pointer", 2),
        (("extract", "-o", "out"), "x.plan", 2),
    ],
)
def test_the_other_inputs_name_it_too(arguments, name, status, others):
    result = cli(*arguments, name)
    assert (result.status, [words in result.err for words in OTHER_FILES[name]]) == (status, [True, True])


def test_a_file_from_torch_is_named_under_the_suffix_of_numpy(others):
    (others / "x.pt").rename(others / "x.npz")
    status, _, err = cli("validate", SDPA, "--inputs", "x.npz")
    assert (status, "it is a file from torch.save" in err) == (1, True)


def test_safetensors_under_another_suffix_still_loads(others):
    assert read_tensors((others / "x.safetensors").rename(others / "o.pt")).keys() == {"1", "2", "3"}


def test_show_lists_a_plan_file():
    status, out, _ = command("show", "-", after=f"< {shlex.quote(str(PLAN))}")
    target, versions, _, count, first, second = out.splitlines()
    assert (status, count[:7]) == (0, "2 steps")
    assert target.endswith("for NVIDIA H100 80GB HBM3 (sm_90, 132 multiprocessors)")
    assert versions == "graphjson 0.1.0, cuDNN 9.19.0, cudnn-frontend 1.35.1"
    assert (first, second) == (
        "  1. generated kernel: 1 node (ROPE is rewritten)",
        "  2. cuDNN engine eng9_k24=7: 1 node (on its own)",
    )


def test_show_says_that_a_plan_file_is_damaged(tmp_path):
    (tmp_path / "cut.plan").write_bytes(PLAN.read_bytes()[:-100])
    status, _, err = cli("show", tmp_path / "cut.plan")
    assert (status, "GJ706" in err, "damaged" in err) == (1, True, True)


def test_a_log_is_pointed_to_extract_however_it_starts(tmp_path):
    starts = [b"engine search came back empty", b'{"engineId":4}', b"======= test session starts", b"caf\xe9", b"[E] x"]
    for number, start in enumerate(starts):
        (tmp_path / f"{number}.json").write_bytes(start + b"\ngraph: " + json.dumps(document("sdpa")).encode() + b"\n")
    (tmp_path / "typo.json").write_text(SDPA.read_text().replace('"Q": 3', '"Q" 3'))

    *logs, typo = json.loads(cli("validate", "--format", "json", tmp_path).out)

    assert ["`graphjson extract`" in found["help"] and "line 2" in found["help"] for found in logs] == [True] * 5
    assert "extract" not in typo["help"]


@pytest.mark.cudnn
def test_a_live_pygraph_is_pointed_to_from_pygraph():
    program = (
        "import graphjson; from graphjson._backends.cudnn.frontend.libraries import frontend; frontend(); import cudnn;"
        "print(graphjson.validate(cudnn.pygraph())[0].help); graphjson.dumps(cudnn.pygraph())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=TIMEOUT)
    assert "graphjson.from_pygraph" in done.stdout
    assert "TypeError: expected a Graph, not a cudnn.pygraph" in done.stderr


def test_a_linked_folder_is_followed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("graphs/real", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(BAD, tmp_path / folder / "bad.json")
    for link, target in {"a": "../elsewhere", "b": "../elsewhere", "alias": "real", "real/loop": ".."}.items():
        (tmp_path / "graphs" / link).symlink_to(target)

    status, out, _ = cli("validate", "--format", "json", "graphs")

    assert (status, [found["file"] for found in json.loads(out)]) == (1, ["graphs/a/bad.json", "graphs/real/bad.json"])


@pytest.mark.parametrize(
    ("flags", "source", "status"), [("--check", "cat", 0), ("--check", "tr -d '\\n' <", 1), ("", "tr -d '\\n' <", 2)]
)
def test_fmt_reads_a_pipe_once_and_never_writes_to_it(flags, source, status):
    assert command("fmt", after=f"{flags} <({source} {shlex.quote(str(SDPA))})").status == status


@pytest.mark.parametrize(
    ("arguments", "closing", "expected"),
    [
        (("validate", "-"), "<&-", (2, "", "graphjson: standard input: It is closed\n")),
        (("extract", "-", "-o", "out"), "<&-", (2, "", "graphjson: standard input: It is closed\n")),
        (("show", SDPA), ">&-", (2, "", "graphjson: standard output: It is closed\n")),
        (("validate", SDPA), ">&-", (0, "", "1 document: no findings\n")),
        (("validate", "--format", "json", SDPA), "2>&-", (0, "[]\n", "")),
    ],
)
def test_a_closed_stream_matters_only_to_a_command_that_needs_it(arguments, closing, expected, tmp_path):
    assert command(*arguments, after=closing, cwd=tmp_path) == expected
