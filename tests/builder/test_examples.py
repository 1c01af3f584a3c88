import runpy
import sys

import pytest

import graphjson
from tests.builder.test_editing import attention
from tests.support import ROOT

PRINTED = {
    "check_gemma_attention": "out: MISMATCH",
    "packed_llama_block": "(190, 256)\n(256, 256)\n(101, 256)\n",
    "paged_decoding": "(3, 4, 1, 64)\n",
    "ragged_attention": "(54, 8, 64)\n",
    "shrink_attention": "q [2, 4, 64, 16]\n",
    "inspect_intermediate": "a corner and a centre: 32.0 72.0\nthe epilogue alone agrees: True\n",
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_large_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphjson.dump(attention(64, 8192, 8192), "large.json")


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "large.json", "small.json"])

    runpy.run_path(str(script), run_name="__main__")

    assert capsys.readouterr().out.startswith(PRINTED[script.stem])
