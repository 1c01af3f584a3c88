"""`validate` holds backward attention against the forward graphs that it is given with."""

import graphjson
from tests.analysis.test_backward import backward, forward
from tests.support import cli


def test_a_folder_whose_graphs_disagree_on_a_layout_is_warned_of(tmp_path):
    graphjson.dump(forward(stats="BSHD"), tmp_path / "forward.json")
    graphjson.dump(backward(), tmp_path / "backward.json")
    assert "backward.json: warning[GJ816]" in cli("validate", tmp_path).out
    assert "GJ816" not in cli("validate", tmp_path, "--ignore", "GJ816").out
