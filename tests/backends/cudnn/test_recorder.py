import json
from pathlib import Path

import pytest

from graphjson._backends.cudnn.frontend.libraries import versions
from tools.recorder.cases import CORPUS, SWEEP

FIXTURES = Path(__file__).parents[3] / "fixtures"
# These were written by a later cuDNN than the rest, since 9.19 does not even validate them.
NEED_LATER_CUDNN = {"sdpa_ragged_cumulative_lengths", "sdpa_mxfp8", "sdpa_mxfp8_backward"}


@pytest.mark.parametrize(("folder", "cases"), [("graphs", CORPUS), ("sweep", SWEEP)])
def test_every_fixture_has_a_recipe(folder, cases):
    assert {path.stem for path in (FIXTURES / folder).glob("*.json")} == set(cases)


@pytest.mark.cudnn
@pytest.mark.parametrize(("folder", "cases"), [("graphs", CORPUS), ("sweep", SWEEP)])
def test_recipes_write_the_fixtures(folder, cases):
    from tools.recorder.record import describe

    is_9_19 = versions()["cuDNN"].startswith("9.19.")
    for name in cases.keys() - (NEED_LATER_CUDNN if is_9_19 else set()):
        written = json.loads(repr(describe(name, cases[name]).graph))
        recorded = json.loads((FIXTURES / folder / f"{name}.json").read_text())
        for document in (written, recorded):
            del document["gid"], document["cudnn_backend_version"]
            if not is_9_19:
                # The frontend picks attention's implementation by the version of cuDNN.
                document["nodes"] = [node | {"implementation": None} for node in document["nodes"]]
        assert written == recorded, name
