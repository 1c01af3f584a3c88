"""What the installed command does with full disks, descriptors, links and other people's files."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from tests.support import COMMAND, TIMEOUT, cli, command, document, path_of, with_start_up_code

pytestmark = pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="these use Linux's devices")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")

SDPA = path_of("sdpa")
COMPACT = json.dumps(document("sdpa"), separators=(",", ":"))
#: The disk is full once a file has 1,024 bytes. Python would cut its own bytecode files short too.
SMALL_DISK = "ulimit -f 1; export PYTHONDONTWRITEBYTECODE=1"


@pytest.fixture
def compact(tmp_path):
    (tmp_path / "work").mkdir()
    path = tmp_path / "work/graph.json"
    path.write_text(COMPACT)
    return path


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        (("upgrade", SDPA, "-o", "-"), "1"),
        (("fmt", "-"), "1"),
        (("show", SDPA, "--format", "svg"), "1"),
        (("schema",), ""),
    ],
    ids=["upgrade", "fmt", "show", "buffered"],
)
def test_a_short_write_fails_with_its_cause(arguments, unbuffered, tmp_path):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    after = f"< {shlex.quote(str(SDPA))} > out"
    status, _, err = command(*arguments, before=SMALL_DISK, after=after, cwd=tmp_path, env=environment)
    assert (status, err) == (2, "graphjson: standard output: File too large\n")


@pytest.mark.parametrize("arguments", [("show", SDPA), ("--help",)], ids=["show", "help"])
def test_a_full_device_fails_with_its_cause(arguments):
    assert command(*arguments, after="> /dev/full") == (2, "", "graphjson: standard output: No space left on device\n")


def test_findings_that_cannot_be_written_are_no_success():
    assert command("validate", SDPA, after="2> /dev/full").status == 2


def test_a_reader_that_has_left_is_not_complained_of():
    reading, writing = os.pipe()
    os.close(reading)
    assert command("schema", after=f">&{writing}", pass_fds=[writing]) == (141, "", "")
    os.close(writing)


def test_a_non_blocking_pipe_gets_every_byte():
    doc = document("sdpa")
    doc["nodes"][0]["name"] = "n" * 2**20
    with subprocess.Popen(
        [COMMAND, "fmt", "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: [os.set_blocking(descriptor, False) for descriptor in (0, 1)],
    ) as process:
        out, _ = process.communicate(json.dumps(doc).encode(), TIMEOUT)
    assert (process.returncode, json.loads(out)) == (0, doc)


@pytest.mark.parametrize(("name", "descriptor"), [("/dev/stdout", 1), ("/dev/fd/5", 5), ("link", 1)])
def test_a_path_that_names_a_descriptor_is_written_to(name, descriptor, tmp_path):
    (tmp_path / "link").symlink_to("/proc/self/fd/1")
    (tmp_path / "log").write_text("earlier\n")
    assert command("upgrade", SDPA, "-o", name, after=f"{descriptor}>> log", cwd=tmp_path).status == 0
    assert (tmp_path / "log").read_text() == "earlier\n" + SDPA.read_text()


def test_a_named_pipe_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reading = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert command("upgrade", SDPA, "-o", pipe).status == 0
    assert (pipe.is_fifo(), os.read(reading, 2**16)) == (True, SDPA.read_bytes())
    os.close(reading)


def test_tensors_on_standard_output_are_not_mixed_with_the_table(tmp_path):
    arguments = ("run", SDPA, "--backend", "reference", "--output", "/dev/stdout")
    status, _, err = command(*arguments, after="> o.safetensors", cwd=tmp_path)
    assert (status, list(read_tensors(tmp_path / "o.safetensors")), "NaN" in err) == (0, ["o"], True)


@as_root
def test_another_users_file_keeps_its_owner_and_mode(compact):
    os.chown(compact, 1234, 5678)
    compact.chmod(0o640)
    assert command("fmt", compact).status == 0
    after = compact.stat()
    assert (after.st_uid, after.st_gid, after.st_mode & 0o777) == (1234, 5678, 0o640)
    assert compact.read_text() == SDPA.read_text()


@as_root
@pytest.mark.skipif(not shutil.which("setpriv"), reason="setpriv is not installed")
def test_the_owner_is_kept_by_a_user_who_cannot_give_files_away(compact):
    os.chown(compact, 1234, 5678)
    without_chown = 'set -- setpriv --bounding-set -chown "$@"'
    assert command("fmt", compact, before=without_chown).status == 0
    assert (compact.stat().st_uid, compact.read_text()) == (1234, SDPA.read_text())
    assert list(compact.parent.iterdir()) == [compact]


def test_the_draft_of_a_private_file_is_never_readable_by_others(compact, tmp_path):
    compact.chmod(0o600)
    watch = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event in ('os.chmod', 'os.rename') and '.graphjson-' in str(args[0])"
        " and print(oct(os.stat(args[0]).st_mode), file=sys.stderr))"
    )
    status, _, err = command("fmt", compact, before="umask 022", env=with_start_up_code(tmp_path, watch))
    assert (status, {line for line in err.splitlines() if line.startswith("0o")}) == (0, {"0o100600"})


@pytest.mark.parametrize("padding", ["", " " * 10_000], ids=["grows", "shrinks"])
def test_hard_links_stay_one_file(compact, padding):
    compact.write_text(COMPACT + padding)
    (other := compact.with_name("other")).hardlink_to(compact)
    assert command("fmt", compact).status == 0
    assert (other.samefile(compact), other.read_text()) == (True, SDPA.read_text())


@pytest.mark.parametrize("is_linked", [False, True], ids=["one name", "hard link"])
def test_a_full_disk_leaves_the_file_as_it_was(compact, is_linked, tmp_path):
    if is_linked:
        (tmp_path / "other").hardlink_to(compact)
    status, _, err = command("fmt", compact, before=SMALL_DISK)
    assert (status, f"{compact}: File too large" in err) == (2, True)
    assert [(path, path.read_text()) for path in compact.parent.iterdir()] == [(compact, COMPACT)]


@pytest.mark.parametrize(
    ("arguments", "name", "advice"),
    [
        (("run", SDPA, "--output"), "o.pt", ".safetensors"),
        (("run", SDPA, "--output"), "o.NPY", ".safetensors"),
        (("upgrade", SDPA, "-o"), "g.json.gz", ".json"),
        (("compile", SDPA, "--target", "h100", "-o"), "g.json", ".plan"),
    ],
    ids=["pt", "npy", "gz", "json"],
)
def test_a_suffix_that_promises_another_format_is_refused(arguments, name, advice, tmp_path):
    status, _, err = cli(*arguments, tmp_path / name)
    assert (status, err.endswith(f"end the name in {advice}\n"), list(tmp_path.iterdir())) == (2, True, [])


def test_the_memory_check_counts_writing_the_output(tmp_path):
    """The outputs take 256 MiB, and writing them takes twice as much again."""
    graph = graphjson.Graph()
    x = graph.tensor((1, 1024, 1024), "x", data_type="DOUBLE")
    for number in range(32):
        graph.output(-x, f"y{number}", data_type="DOUBLE")
    graphjson.dump(graph, tmp_path / "graph.json")
    arguments = ("run", "graph.json", "--backend", "reference")
    options = {"before": "ulimit -d 700000", "cwd": tmp_path, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}

    assert command(*arguments, **options).status == 0
    status, _, err = command(*arguments, "--output", "o.safetensors", **options)
    assert (status, "GJ631" in err, "with o.safetensors to write" in err) == (1, True, True)
    assert not (tmp_path / "o.safetensors").exists()
