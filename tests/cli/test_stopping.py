"""Signals end the installed command wherever it is, and no document makes `validate --target` run for ever."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import graphjson
from graphjson._os.isolation import Crash, Worker
from tests.support import COMMAND, TIMEOUT, command, document, path_of, with_start_up_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these watch processes through /proc")
by_name = {"ids": lambda number: number.name}

SDPA = path_of("sdpa")


def at_event(folder, condition, action):
    return with_start_up_code(folder, f"import os, sys\nsys.addaudithook(lambda event, args: {condition} and {action})")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def living(group):
    """The seconds of processor time that each process of a group has used."""
    members = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if int(fields[2]) == group and fields[0] != b"Z":
                members[int(path.parent.name)] = int(fields[11]) / os.sysconf("SC_CLK_TCK")
    return members


@contextmanager
def started(*arguments, **options):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options |= {"stderr": subprocess.PIPE, "process_group": 0, "preexec_fn": as_in_a_terminal}
    with subprocess.Popen([COMMAND, *arguments], **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ending(process):
    err = process.communicate(timeout=TIMEOUT)[1]
    return process.returncode, err


def parallel_branches(count, path):
    """cuDNN's graph builder takes time and memory that are exponential in `count`."""
    graph = graphjson.Graph()
    x = graph.tensor((4, 64, 64), "x", data_type="HALF")
    total = graph.relu(x)
    for number in range(1, count):
        total = total + graph.relu(x) * graph.tensor((4, 64, 64), f"w{number}", data_type="HALF")
    graph.output(total, "y", data_type="HALF")
    graphjson.dump(graph, path)
    return path


@pytest.mark.parametrize("module", ["argparse", "pydantic_core"])
def test_ctrl_c_during_start_up_prints_nothing(module, tmp_path):
    environment = at_event(tmp_path, f"event == 'import' and args[0] == {module!r}", "os.kill(os.getpid(), 2)")
    with started("validate", SDPA, env=environment) as process:
        assert ending(process) == (-signal.SIGINT, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], **by_name)
def test_a_signal_ends_a_native_call_that_never_returns(number, tmp_path):
    # This loop is in C and never looks for signals, like cuDNN's graph builder.
    endless = "(os.write(1, b'!'), sum(__import__('itertools').repeat(0)))"
    environment = at_event(tmp_path, f"event == 'open' and str(args[0]) == {str(SDPA)!r}", endless)
    with started("run", SDPA, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"!"
        before = living(process.pid)[process.pid]
        wait_until(lambda: living(process.pid)[process.pid] > before + 0.1)
        process.send_signal(number)
        assert ending(process) == (-number, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], **by_name)
def test_a_signal_leaves_no_draft(number, tmp_path):
    (tmp_path / "work").mkdir()
    (path := tmp_path / "work/graph.json").write_text(text := json.dumps(document("sdpa")))
    has_draft = "event == 'os.chmod' and '.graphjson-' in str(args[0])"
    with started("fmt", path, env=at_event(tmp_path, has_draft, f"os.kill(os.getpid(), {number:d})")) as process:
        assert ending(process) == (-number, b"")
    assert [(entry, entry.read_text()) for entry in path.parent.iterdir()] == [(path, text)]


def test_sigkill_leaves_no_draft_of_large_tensors(tmp_path):
    graph = graphjson.Graph()
    graph.output(-graph.tensor((2048, 1024), "x", data_type="FLOAT"), "y", data_type="FLOAT")
    graphjson.dump(graph, tmp_path / "graph.json")
    environment = at_event(
        tmp_path, "event == 'os.rename' and '.graphjson-' in str(args[0])", "os.kill(os.getpid(), 9)"
    )
    arguments = "run", "graph.json", "--backend", "reference", "--output", "y.safetensors"
    with started(*arguments, env=environment, cwd=tmp_path) as process:
        assert ending(process)[0] == -signal.SIGKILL
    wait_until(lambda: not list(tmp_path.glob(".graphjson-*")))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], **by_name)
def test_a_signal_ends_a_fetch_and_leaves_no_part_of_it(number, tmp_path):
    # pip stops for good as it starts, with a file in its temporary folder.
    stall = "import os, sys, tempfile, time\nif 'pip' in sys.orig_argv:\n"
    stall += " tempfile.mkstemp('.whl'); open('new', 'w').write(str(os.getpid())); os.rename('new', 'pid')\n"
    stall += " time.sleep(600); os._exit(1)"
    environment = with_start_up_code(tmp_path, stall) | {"XDG_CACHE_HOME": str(tmp_path), "PIP_NO_INDEX": "1"}
    fetch = "from graphjson._debug.support.releases import find_release; find_release('9.98')"
    with subprocess.Popen([sys.executable, "-c", fetch], env=environment, cwd=tmp_path) as process:
        wait_until((tmp_path / "pid").exists)
        assert list(tmp_path.glob("graphjson/cudnn/*/*.whl"))
        process.send_signal(number)
        assert process.wait(TIMEOUT) == -number
    pip = int((tmp_path / "pid").read_text())
    wait_until(lambda: not living(pip) and not list(tmp_path.glob("graphjson/cudnn/*")))


@pytest.mark.cudnn
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], **by_name)
def test_no_worker_outlives_the_command(number, tmp_path):
    with started("validate", "--target", "h100", parallel_branches(20, tmp_path / "slow.json")) as process:
        wait_until(lambda: any(used > 2 for pid, used in living(process.pid).items() if pid != process.pid))
        process.send_signal(number)
        assert ending(process) == (-number, b"")
        wait_until(lambda: not living(process.pid))


@pytest.mark.cudnn
@pytest.mark.parametrize(("branches", "seconds", "cause"), [(20, 5, "5 seconds of processor time"), (40, 60, "memory")])
def test_a_document_that_exhausts_cudnn_is_one_finding_and_the_batch_goes_on(branches, seconds, cause, tmp_path):
    heavy, refused = parallel_branches(branches, tmp_path / "heavy.json"), path_of("rope_sdpa")
    shorter = f"from graphjson._debug import ask; ask.PLAN_CPU_SECONDS = {seconds}"
    environment = with_start_up_code(tmp_path, shorter)
    paths = heavy, path_of("conv_fprop"), refused  # its engines come compiled, so the second is far within the limit

    status, out, _ = command("validate", "--format", "json", "--target", "h100", *paths, env=environment)

    first, second = (finding for finding in json.loads(out) if finding["severity"] == "error")
    assert (status, first["file"], first["code"], cause in first["message"]) == (1, str(heavy), "GJ702", True)
    assert (second["file"], second["code"]) == (str(refused), "GJ701")


def test_a_worker_is_stopped_at_its_limits_and_starts_again():
    with Worker(TIMEOUT, memory=2**27) as worker:
        with pytest.raises(Crash, match=r"more than 0\.125 GiB"):
            worker.call(exec, "held = b'x' * 2**28; import time; time.sleep(600)")
        with pytest.raises(Crash, match="ran out of memory"):
            worker.call(bytearray, 2**60)
        worker.cpu_seconds = 0.2
        with pytest.raises(Crash, match="processor time"):
            worker.call(exec, "while True: pass")
        worker.cpu_seconds = TIMEOUT
        assert worker.call(divmod, 7, 2) == (3, 1)


@pytest.mark.parametrize("wants_log", [False, True])
def test_what_a_worker_prints_shows_only_on_request_or_in_a_crash(wants_log, capfd, monkeypatch):
    if wants_log:
        monkeypatch.setenv("CUDNN_LOGLEVEL_DBG", "3")
    worker = Worker(TIMEOUT)
    worker.call(os.write, 1, b"noise\n")
    with pytest.raises(Crash) as crash:
        worker.call(exec, "import os; os.write(2, b'last words'); os._exit(3)")
    assert capfd.readouterr() == ("", "noise\nlast words" * wants_log)
    assert str(crash.value) == "died (exit status 3)" + " after it printed: last words" * (not wants_log)
