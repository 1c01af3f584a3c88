import json
import subprocess
import sys

import pytest

import graphjson
from tests.support import FIXTURES, cli, document, fixture_id, fixtures, path_of


def test_what_the_frontend_prints_is_already_formatted():
    assert cli("fmt", "--check", FIXTURES / "graphs") == (0, "", "153 documents: 0 to reformat\n")


@pytest.mark.parametrize("source", fixtures("special", "mistakes/base"), ids=fixture_id)
def test_it_keeps_the_value_agrees_with_dumps_and_settles(source, tmp_path):
    path = tmp_path / "graph.json"
    path.write_bytes(source.read_text().encode("utf-16"))
    assert cli("fmt", "--check", path)[:2] == (1, f"would reformat {path}\n")
    assert path.read_bytes() == source.read_text().encode("utf-16")

    assert cli("fmt", path).status == 0
    assert json.loads(path.read_text()) == json.loads(source.read_text())
    assert path.read_text() == graphjson.dumps(graphjson.load(source))
    assert cli("fmt", "--check", path).status == 0


def test_it_sorts_keys_and_infers_nothing(tmp_path):
    doc = document("pointwise_neg")
    doc["tensors"][1].update(dim=[], stride=[], data_type=None)
    path = tmp_path / "graph.json"
    path.write_text(json.dumps(dict(reversed(doc.items()))))
    cli("fmt", path)
    assert list(json.loads(path.read_text()).items()) == list(doc.items())


@pytest.mark.parametrize(
    "text", ['{"nodes": [], "nodes": []}', '{"nodes": [', path_of("mistakes/duplicate-uid").read_text()]
)
def test_a_faulty_file_is_left_as_it_is(text, tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(text)
    status, _, err = cli("fmt", path)
    assert (status, path.read_text()) == (1, text)
    assert f"{path}:" in err


def test_standard_input_goes_to_standard_output():
    compact = json.dumps(document("sdpa")).encode()
    done = subprocess.run([sys.executable, "-m", "graphjson", "fmt", "-"], input=compact, capture_output=True)
    assert (done.returncode, done.stdout) == (0, path_of("sdpa").read_bytes())
