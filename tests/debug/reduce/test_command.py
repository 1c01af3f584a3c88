import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from tests.support import COMMAND, TIMEOUT, cli, path_of

CAUSAL = path_of("sdpa_causal_stats")
#: Fails while the document has the causal mask.
HAS_MASK = """sh -c 'grep -Eq "right_bound.: *0" "$1" && test -s "$2"' sh"""


def reduced(folder):
    graph, inputs = graphjson.load(folder / "graph.json"), read_tensors(folder / "inputs.safetensors")
    graphjson.run(graph, inputs, backend="reference")
    return graph, inputs


def test_a_command_decides_and_the_end_says_what_mattered(tmp_path):
    status, out, err = cli("reduce", CAUSAL, "--test", HAS_MASK, "-o", tmp_path / "a b")
    assert status == 0 and out.endswith("needs: the causal mask\n") and "try 1: " in err
    assert reduced(tmp_path / "a b")[0].nodes[0]["Q"].dim == (1, 1, 1, 8)
    assert sorted(path.name for path in (tmp_path / "a b").iterdir()) == ["graph.json", "inputs.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--test", "echo broken; false"], "exits 1, not 0, and prints:\nbroken"),
        (["--test", "sleep 60; true", "--timeout", "0.1"], "no answer in 0.1 seconds"),
        (["--until", "nonfinite", "--backend", "reference"], "every output is finite"),
    ],
)
def test_a_start_that_does_not_fail_is_refused(tmp_path, arguments, words):
    status, _, err = cli("reduce", CAUSAL, *arguments, "-o", tmp_path / "out")
    assert status == 1 and "the start does not fail" in err and words in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    ["--until refused", "--test true --target h100", "--test true --engine eng1", "--test true --timeout 0", ""],
)
def test_wrong_usage(tmp_path, arguments):
    assert cli("reduce", CAUSAL, *arguments.split(), "-o", tmp_path / "out").status == 2


def test_the_files_that_are_read_are_not_replaced(tmp_path):
    (tmp_path / "graph.json").write_bytes(CAUSAL.read_bytes())
    assert cli("reduce", tmp_path / "graph.json", "--test", "true", "-o", tmp_path).status == 2
    assert (tmp_path / "graph.json").read_bytes() == CAUSAL.read_bytes()


def test_a_hunt_for_nan_ends_at_the_node_that_makes_it(tmp_path):
    g = graphjson.Graph()
    g.output(g.tanh(g.neg(g.sqrt(g.tensor([64, 32], "x") + 1, name="root")) * 2), "y")
    x = np.ones((64, 32), np.float32)
    x[41, 7] = -3
    graphjson.dump(g, tmp_path / "g.json")
    write_tensors(tmp_path / "dump.safetensors", {"x": x, "y": x, "step": np.ones(1)})
    files = tmp_path / "g.json", "--inputs", tmp_path / "dump.safetensors", "-o", tmp_path / "out"
    status, _, err = cli("reduce", *files, "--until", "nonfinite", "--backend", "reference")
    graph, inputs = reduced(tmp_path / "out")
    assert status == 0 and 'also holds "step"' in err
    assert [node.name for node in graph.nodes] == ["root"] and [a.tolist() for a in inputs.values()] == [[[-2]]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_the_best_so_far_and_nothing_else(tmp_path, number):
    script = tmp_path / "test.sh"
    script.write_text(
        "echo >> count; [ $(wc -l < count) -le 2 ] && exit 0; echo $$ > new; mv new pid; exec sleep 300\n"
    )
    line = [COMMAND, "reduce", CAUSAL, "--test", "sh test.sh", "-o", "out"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=default) as process:
        while not (tmp_path / "pid").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(TIMEOUT) == -number
    assert number == signal.SIGKILL or len(list((tmp_path / "out").iterdir())) == 2
    assert reduced(tmp_path / "out")[0].nodes[0]["Q"].dim[0] == 1 < graphjson.load(CAUSAL).nodes[0]["Q"].dim[0]
    state, deadline = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cwd"), time.monotonic() + TIMEOUT / 10
    while state.exists() or list(tmp_path.glob("**/.candidate-*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.cudnn
def test_a_refusal_keeps_its_reason_and_needs_no_data(tmp_path):
    g = graphjson.Graph(io_data_type="HALF")
    product = g.matmul(g.tensor([1, 2**16, 2**14], "a"), g.tensor([1, 2**14, 64], "b"))
    g.output(g.reduction(g.relu(product), mode="NORM2", dim=[1, 1, 1]), "y", data_type="FLOAT")
    graphjson.dump(g, tmp_path / "g.json")
    status, _, err = cli(
        "reduce", tmp_path / "g.json", "--until", "refused", "--target", "h100", "-o", tmp_path / "out"
    )
    graph, inputs = reduced(tmp_path / "out")
    assert status == 0 and [node.op.mode for node in graph.nodes] == ["NORM2"], err
    assert sum(array.size for array in inputs.values()) <= 2


@pytest.mark.gpu
def test_a_graph_that_cudnn_gets_right_is_no_start(tmp_path):
    status, _, err = cli("reduce", path_of("sdpa"), "--until", "mismatch", "-o", tmp_path / "out")
    assert status == 1 and "cuDNN matches the reference" in err
