import ast
import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig

import pytest

import graphjson
from graphjson._arrays.binding import bind, bind_output, keys_of
from graphjson._arrays.storage import to_memory
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from graphjson._debug.repro.script import build_lines, script
from graphjson._verify import resolve
from tests.builder.support import differ
from tests.support import TIMEOUT, cli, document, fixture_id, fixtures, path_of

FAMILIES = ["sdpa_backward_ragged", "sdpa_paged", "conv_bias_relu", "matmul_bias_gelu", "rmsnorm_training"]


def written(name, folder, *arguments):
    inputs = path_of(name).with_suffix(".inputs.safetensors")
    outcome = cli("repro", path_of(name), *(["--inputs", inputs] * inputs.exists()), "-o", folder, *arguments)
    assert outcome.status == 0, outcome.err
    return folder / "repro.py"


def without_gpu(path):
    line = [sys.executable, "-X", "importtime", path, path.with_name("device.json")]
    # The oldest cuDNN lies in a folder of its own, where it does not find cuBLAS as an installed wheel does.
    libraries = f"{os.environ.get('LD_LIBRARY_PATH', '')}:{sysconfig.get_path('purelib')}/nvidia/cu13/lib"
    environment = os.environ | {"LD_LIBRARY_PATH": libraries}
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT, env=environment)
    assert not {"torch", "graphjson"} & set(done.stderr.split())
    return done.returncode, done.stdout + done.stderr


@pytest.mark.cudnn
@pytest.mark.parametrize("path", fixtures("graphs", "special"), ids=fixture_id)
def test_build_gives_every_graph_that_the_python_api_can_express(path):
    from tests.backends.cudnn.support import h100

    graph, namespace = graphjson.load(path), {}
    try:
        graphjson.to_pygraph(graph, **h100().graph_arguments)
    except graphjson.GraphError:
        with pytest.raises(graphjson.GraphError):
            build_lines(resolve(graph))
        return
    source = script(resolved := resolve(graph), build_lines(resolved), [], None)
    exec(source, namespace)
    assert differ(graph, graphjson.from_pygraph(namespace["build"](**h100().graph_arguments))) == []
    assert ("._" in source.replace(".__", "").replace("pygraph._backend_", "")) == ("flipped" in path.name)


def test_names_stay_text(tmp_path):
    names = ['"); import os #', "graph", "a\nb\\", "```", "$body", "class", "ü\u202e'"]
    g = graphjson.Graph()
    total, *others = (g.tensor([4, 8], name) for name in names)
    for tensor in others:
        total = g.add(total, tensor, name=tensor.name)
    g.output(total, '"""')
    graphjson.dump(g, tmp_path / "g.json")
    assert cli("repro", tmp_path / "g.json", "-o", tmp_path).status == 0
    nodes = list(ast.walk(ast.parse((tmp_path / "repro.py").read_text(encoding="utf-8"))))
    assert {*names, '"""'} <= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names} == {
        "json",
        "sys",
        "cudnn",
        "torch",
    }
    assert "\n````text\n" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_the_readme_says_what_the_original_run_got_wrong(tmp_path):
    dump = {
        k: a.copy()
        for side in ("inputs", "outputs")
        for k, a in read_tensors(path_of("sdpa").with_suffix(f".{side}.safetensors")).items()
    }
    dump[str(graphjson.load(path_of("sdpa")).outputs[0].uid)][1, 1, 5] = 0
    write_tensors(tmp_path / "dump.safetensors", dump)
    assert cli("repro", path_of("sdpa"), "--inputs", tmp_path / "dump.safetensors", "-o", tmp_path).status == 0
    assert "sequence 1, head 1, token 5" in (tmp_path / "README.md").read_text()


def test_what_the_python_api_lacks_is_refused(tmp_path):
    status, _, err = cli("repro", path_of("special/resample"), "-o", tmp_path / "out")
    assert status == 1 and "cannot build this kind of node" in err and not (tmp_path / "out").exists()


@pytest.mark.cudnn
def test_a_refusal_reproduces_with_no_gpu_and_no_pytorch(tmp_path):
    status, printed = without_gpu(written("reduction_norm2", tmp_path, "--target", "h100"))
    assert status == 1 and "the profile of" in printed and "refuses" in (tmp_path / "README.md").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FAMILIES, "scalar_by_value", "sdpa_fp8", "sdpa_padding"])
def test_the_script_runs_and_tells_right_from_wrong(name, tmp_path, torch, capsys, monkeypatch):
    monkeypatch.setattr("graphjson._cli.commands.repro.missing_gpu", lambda: "none")  # a trial takes a process
    main = runpy.run_path(written(name, tmp_path))["main"]
    assert main() == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("cuDNN 9.", "PyTorch", "GPU: ", "engine: eng", "matches"))
    data = {key: array.copy() for key, array in read_tensors(tmp_path / "data.safetensors").items()}
    expected = max((array for key, array in data.items() if key.startswith("expected/")), key=lambda array: array.size)
    expected.flat[abs(expected).argmax()] *= -4
    write_tensors(tmp_path / "data.safetensors", data)
    assert main() == 1 and "MISMATCH in 1 of" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_scripts_criterion_passes_what_an_h100_computed(torch):
    from safetensors.torch import load

    from graphjson._arrays.tensor_files import encode_tensors
    from graphjson._debug.repro.data import script_data

    namespace, compared = {}, 0
    exec(script(resolve(graphjson.load(path_of("sdpa"))), [], [], None), namespace)
    for path in fixtures("graphs"):
        if not (recording := path.with_suffix(".outputs.safetensors")).exists() or "score_mod" in path.name:
            continue
        graph, got = resolve(graphjson.load(path)), read_tensors(recording)
        inputs = read_tensors(path.with_suffix(".inputs.safetensors"))
        verdicts = graphjson.compare(graph, got, inputs=inputs).outputs
        data = script_data(graph, bind(graph, inputs))
        stored = load(encode_tensors(data.arrays))
        for tensor, each in zip(graph.outputs, data.outputs, strict=True):
            if not each.skipped:
                array = next(a for key, a in got.items() if key in (keys_of(graph)[tensor], str(tensor.uid)))
                memory = to_memory(graph, tensor, bind_output(tensor, array).astype(data.expected[tensor].dtype))
                view = torch.tensor(memory).view(getattr(torch, each.torch_type)).as_strided(each.shape, each.stride)
                limits = (stored[f"{key}/{each.key}"] for key in ("expected", "slack", "limit"))
                assert namespace["matches"](each.key, view, *limits) == verdicts[each.key].matches, path.name
                compared += 1
    assert compared > 150


@pytest.mark.cudnn
def test_the_script_sets_the_threshold_that_the_frontend_takes_from_the_environment(tmp_path):
    graph = graphjson.load(path_of("sdpa_fp8"))
    graph.set_attributes(graph.nodes[0], rescale_threshold=4.0)
    graphjson.dump(graph, tmp_path / "g.json")

    assert cli("repro", tmp_path / "g.json", "--target", "h100", "-o", tmp_path).status == 0

    assert 'os.environ["CUDNN_RESCALE_THRESHOLD"] = "4"' in (tmp_path / "repro.py").read_text()
    assert without_gpu(tmp_path / "repro.py")[0] == 0 and "CUDNN_RESCALE_THRESHOLD" not in os.environ


@pytest.mark.cudnn
def test_an_implementation_that_this_cudnn_lacks_is_no_refusal_of_its_own(tmp_path):
    graph = graphjson.load(path_of("sdpa_fp8"))
    graph.nodes[0].op = graph.nodes[0].op.with_attributes(implementation="UNIFIED")
    graphjson.dump(graph, tmp_path / "g.json")

    assert cli("repro", tmp_path / "g.json", "--target", "h100", "-o", tmp_path).status == 0
    assert without_gpu(tmp_path / "repro.py")[0] == 0


def test_a_graph_with_no_nodes_is_refused(tmp_path):
    for words in (("repro",), ("reduce", "--test", "true")):
        status, _, err = cli(*words, path_of("special/empty"), "-o", tmp_path / "out")
        assert (status, "has no nodes" in err, (tmp_path / "out").exists()) == (2, True, False)


def test_the_readme_pins_the_versions_and_names_the_known_bugs(tmp_path):
    doc = document("sdpa_backward_ragged") | {"cudnn_backend_version": "9.12.0"}
    (tmp_path / "g.json").write_text(json.dumps(doc))
    known = [found for found in graphjson.validate(doc) if found.severity == "warning" and "cuDNN" in found.message]
    assert known and cli("repro", tmp_path / "g.json", "-o", tmp_path).status == 0
    readme = (tmp_path / "README.md").read_text()
    assert all(f"{found.code}: {found.message}" in readme for found in known)
    assert re.search(r"frontend==\d.*\n.*nvidia-cudnn-cu1[23]==9\.12\.0\.\*", readme)
