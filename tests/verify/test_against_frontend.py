"""graphjson beside the real cudnn-frontend."""

import json

import pytest

import graphjson
from graphjson._runtime.cudnn.libraries import frontend
from graphjson._verify import resolve
from tests.support import CURRENT, MANIFEST, fixture_id

pytestmark = pytest.mark.cudnn


def frontend_reads(text):
    """What the frontend makes of a document, or None if it refuses it."""
    graph = frontend()._pybind_module.backend_graph(sm_version=90)
    try:
        graph.deserialize(text)
        graph.validate()
    except Exception:
        return None
    return json.loads(repr(graph))


def test_the_frontend_reads_our_dump_wherever_it_reads_the_original():
    read = {path: reading for path in CURRENT if (reading := frontend_reads(path.read_text()))}
    assert len(read) > 120
    for path, reading in read.items():
        assert frontend_reads(graphjson.dumps(graphjson.load(path))) == reading, fixture_id(path)


@pytest.mark.parametrize("name", MANIFEST)
def test_inference_fills_in_what_the_frontend_does(name):
    from tools.recorder.case import Case
    from tools.recorder.cases import CORPUS

    case = Case(name, frontend(), {"sm_version": 90})
    try:
        CORPUS[name](case)
        logged = repr(case.graph)
        case.graph.validate()
    except (RuntimeError, frontend().cudnnGraphNotSupportedError):
        assert MANIFEST[name]["h100_cudnn_9_19"] == "refused"
        return
    validated = json.loads(repr(case.graph))

    ours = {t.uid: (list(t.dim), list(t.stride), t.data_type) for t in resolve(graphjson.loads(logged)).tensors}

    # The frontend leaves attention's types to the context until it builds.
    io_type = validated["context"]["io_data_type"]
    assert ours == {t["uid"]: (t["dim"], t["stride"], t["data_type"] or io_type) for t in validated["tensors"]}


def test_the_look_alike_that_pygraph_prints_is_named():
    cudnn = frontend()
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT)
    graph.relu(graph.tensor(dim=[2, 4, 8], stride=[32, 8, 1], name="x")).set_output(True)
    (finding,) = graphjson.validate(json.loads(repr(graph)))
    assert (finding.code, "repr(cudnn.pygraph)" in finding.message, "key()" in finding.help) == ("GJ104", True, True)
