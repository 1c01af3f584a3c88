"""The builder's documents against cudnn-frontend's own, and against its reader."""

import pytest

import graphjson
from graphjson._backends.cudnn.frontend import libraries
from graphjson._ops import KINDS
from tests.builder.rebuilt import CASES
from tests.builder.support import differ, load, reloaded, tags

#: The tags that cudnn-frontend's `deserialize` rebuilds.
READABLE = {
    "POINTWISE", "REDUCTION", "MATMUL", "CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD", "RESAMPLE", "SLICE", "TRANSPOSE",
    "MOE_GROUPED_MATMUL", "SDPA", "SDPA_BWD",
}  # fmt: skip
FOR_THE_FRONTEND = [name for name in CASES if set(tags(load(name))) <= READABLE]
#: What a case needs of cuDNN beyond 9.19.
NEWER = {"sdpa_ragged_multiplier": 92400}


@pytest.mark.parametrize("name", CASES)
def test_rebuilt_graph_is_the_same_as_the_frontends(name):
    assert differ(load(name), reloaded(CASES[name]())) == []


def test_cases_cover_every_kind_that_a_frontend_writes():
    written = {tag for tag, kind in KINDS.items() if not kind.has_score_mod}
    assert {tag for name in CASES for tag in tags(load(name))} == written - {"MATMUL_FP8"}
    assert {tag for name in FOR_THE_FRONTEND for tag in tags(load(name))} == READABLE


@pytest.mark.cudnn
@pytest.mark.parametrize("name", FOR_THE_FRONTEND)
def test_frontend_reads_and_validates_the_builders_document(name):
    frontend = libraries.frontend()
    if frontend.backend_version() < NEWER.get(name, 0):
        pytest.skip("needs a newer cuDNN")
    graph = CASES[name]()

    theirs = frontend.backend_graph(sm_version=90)
    theirs.deserialize(graphjson.dumps(graph))
    theirs.validate()

    assert differ(graph, graphjson.loads(repr(theirs))) == []
