"""No command replaces a file of the user's in a folder, a log or a plan blob."""

import gzip
import json
import shutil

import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from tests.support import FIXTURES, cli, command, path_of

SMALL, OTHER = path_of("reduction_norm2"), path_of("matmul_bias_gelu")
COMMANDS = {"repro": ("repro",), "reduce": ("reduce", "--test", "true")}
FILES = {"repro": ["README.md", "data.safetensors", "repro.py"], "reduce": ["graph.json", "inputs.safetensors"]}
each_file = pytest.mark.parametrize(("name", "file"), [(name, file) for name in FILES for file in FILES[name]])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    for name, words in COMMANDS.items():
        assert cli(*words, SMALL, "-o", folder / name).status == 0
    return folder


def assert_refused(name, folder, file):
    before = contents(folder)
    status, _, err = cli(*COMMANDS[name], SMALL, "-o", folder)
    assert (status, file in err, "would be replaced" in err, contents(folder)) == (2, True, True, before)


@each_file
def test_a_file_of_the_users_is_not_replaced(name, file, tmp_path):
    (tmp_path / file).write_text("mine")
    assert_refused(name, tmp_path, file)


@each_file
@pytest.mark.parametrize("change", ["edited", "linked", "copied alone"])
def test_nor_is_one_that_the_user_has_taken_over(name, file, change, earlier, tmp_path):
    folder = shutil.copytree(earlier / name, tmp_path / "out")
    if change == "edited":
        (folder / file).write_bytes((folder / file).read_bytes()[:-1] + b"!")
    elif change == "linked":
        (folder / file).symlink_to((folder / file).rename(tmp_path / file))
    else:
        for other in set(FILES[name]) - {file}:
            (folder / other).unlink()
    assert_refused(name, folder, file)


def test_nor_is_a_folder_with_no_record_as_release_0_2_wrote_it(earlier, tmp_path):
    folder = shutil.copytree(earlier / "reduce", tmp_path / "out")
    write_tensors(folder / "inputs.safetensors", read_tensors(folder / "inputs.safetensors"))
    assert_refused("reduce", folder, "graph.json")
    assert cli("repro", folder / "graph.json", "--inputs", folder / "inputs.safetensors", "-o", folder).status == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_an_earlier_run_is_replaced_and_other_files_stay(name, earlier, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(earlier / name, tmp_path / "out"))
    (folder / "device.json").write_text("mine")
    (tmp_path / "backup").hardlink_to(folder / FILES[name][0])
    assert cli(*COMMANDS[name], OTHER, "-o", ".").status == 0
    new, old = contents(folder), contents(earlier / name)
    assert new.pop("device.json") == b"mine" and sorted(new) == FILES[name]
    assert all(new[file] != old[file] for file in new) and (tmp_path / "backup").read_bytes() == old[FILES[name][0]]


@pytest.mark.cudnn
def test_nothing_stale_stays(tmp_path):
    assert cli("repro", SMALL, "--target", "h100", "-o", tmp_path).status == 0 and "device.json" in contents(tmp_path)
    assert cli("repro", SMALL, "-o", tmp_path).status == 0 and sorted(contents(tmp_path)) == FILES["repro"]


@pytest.mark.parametrize("output", ["out", "new/deeper"])
def test_a_full_disk_leaves_the_folder_as_it_was(output, earlier, tmp_path):
    folder, limit = (
        shutil.copytree(earlier / "repro", tmp_path / "out"),
        "ulimit -f 20; export PYTHONDONTWRITEBYTECODE=1",
    )
    status, _, err = command("repro", path_of("sdpa"), "-o", output, before=limit, cwd=tmp_path)
    assert (status, "data.safetensors: File too large" in err) == (2, True)
    assert (contents(folder), list(tmp_path.iterdir())) == (contents(earlier / "repro"), [folder])


BLOB = (FIXTURES / "plans/conv_bias_relu.plan").read_bytes()
LOG = (FIXTURES / "logs/pytorch-2.11.log").read_bytes()
ORIGINALS = {
    "blob.bin": BLOB,
    "blob.json": json.dumps(list(BLOB)).encode(),
    "train.log": b"step 1\n",
    "train.log.1": b"step 1\n",
    "late.out": b"step\n" * 2**19 + LOG,
    "powershell.out": LOG.decode().encode("utf-16"),
    "compressed": gzip.compress(LOG),
    "cudnn.out": b"I! CuDNN (v91900 17) function cudnnCreate() called:\n",
    "printed.out": b"the graph: " + SMALL.read_bytes(),
    "export.json": json.dumps([{"message": line} for line in LOG.decode().splitlines()]).encode(),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_no_output_replaces_a_log_or_a_plan_blob(name, tmp_path):
    (path := tmp_path / name).write_bytes(ORIGINALS[name])
    (link := tmp_path / "link").symlink_to(path)
    for words in (
        ("upgrade", SMALL, "-o"),
        ("run", SMALL, "--output"),
        ("run", SMALL, "--save-inputs"),
        ("compile", SMALL, "--target", "h100", "-o"),
        ("compare", SMALL, "got.npz", "--plot"),
    ):
        status, _, err = cli(*words, link)
        assert (status, "never replaces" in err) == (2, True), words
    with pytest.raises(FileExistsError, match="a plan blob" if "blob" in name else "a log"):
        graphjson.dump(graphjson.load(SMALL), path)
    assert path.read_bytes() == ORIGINALS[name]


@pytest.mark.parametrize("old", [b"", b"notes", SMALL.read_bytes()[:300], SMALL.read_bytes()], ids=len)
def test_any_other_file_that_is_named_is_replaced(old, tmp_path):
    (path := tmp_path / "graph.txt").write_bytes(old)
    assert cli("upgrade", OTHER, "-o", path).status == 0 and graphjson.load(path).nodes[0].tag == "MATMUL"
