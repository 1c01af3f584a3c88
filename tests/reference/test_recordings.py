"""The reference against what cuDNN computed on an H100."""

import numpy as np
import pytest

import graphjson
from graphjson import _reference as reference
from graphjson._arrays.binding import bind
from graphjson._arrays.errors import RunError
from graphjson._arrays.tensor_files import read_tensors
from graphjson._compare import check_outputs
from graphjson._compare.tolerance import tolerances
from graphjson._inputs.index_checks import check_values
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ops import KINDS
from graphjson._verify import resolve
from tests.support import FIXTURES, fixture_id, fixtures, resolved

#: cuDNN's answer is wrong; the graph had a callback that its document lacks.
MISMATCHES = ("pointwise_broadcast", "sdpa_score_mod")
RECORDED = [
    path
    for path in fixtures("graphs", "built")
    if (FIXTURES / "graphs" / f"{path.stem}.outputs.safetensors").exists() and path.stem not in MISMATCHES
]
REFUSED = {
    "batchnorm_peer_stats": ("GJ630", "peer_stats"),
    "custom_reduction": ("GJ630", "callback"),
    "scalars_of_every_type": ("GJ606", "inf, -inf or NaN"),
}


def is_fine(found):
    return found.matches or "a sample checks it only for NaN" in str(found)


def recording(graph, name):
    inputs, outputs = (
        read_tensors(FIXTURES / "graphs" / f"{name}.{side}.safetensors") for side in ("inputs", "outputs")
    )
    return bind(graph, inputs), {tensor: outputs[str(tensor.uid)] for tensor in graph.outputs}


@pytest.mark.parametrize("path", RECORDED, ids=fixture_id)
def test_the_reference_reproduces_the_recording(path):
    graph = resolve(graphjson.load(path))
    inputs, recorded = recording(graph, path.stem)
    dumps = {tensor: array for tensor, array in recorded.items() if tensor.name == "rng_dump"}

    outputs = reference.execute(graph, inputs, dumps)

    assert check_values(graph, inputs) == []
    assert all(comparison.matches for comparison in check_outputs(graph, inputs, recorded))
    # Once more without the comparison under test, and over the elements that it leaves out.
    for tensor, expected in recorded.items():
        assert (outputs[tensor].shape, outputs[tensor].dtype) == (expected.shape, expected.dtype)
        got, expected = outputs[tensor].astype(float), expected.astype(float)
        finite, infinite = np.isfinite(expected), np.isinf(expected)
        allowed = 0 if tensor.data_type == "INT32" else tolerances(graph)[tensor] * np.linalg.norm(expected[finite])
        assert np.linalg.norm(got[finite] - expected[finite]) <= allowed
        assert (got[infinite] == expected[infinite]).all()


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_wrong_recording_is_reported(name):
    graph = resolved(name)

    (comparison,) = check_outputs(graph, *recording(graph, name))

    assert not comparison.matches
    assert comparison.error > 0.5


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pointwise_add", 1e-4),
        ("matmul_float", 1e-3),
        ("conv_fprop_nchw_float", 1e-3),
        ("sdpa", 2e-3),
        ("moe_grouped_matmul", 1e-2),
        ("sdpa_fp8", 8e-2),
    ],
)
def test_the_tolerance_follows_the_narrowest_type(name, expected):
    assert max(tolerances(resolved(name)).values()) == expected


@pytest.mark.parametrize("path", fixtures("graphs", "built", "special"), ids=fixture_id)
def test_every_document_runs_on_drawn_inputs_or_is_refused(path):
    graph = resolve(graphjson.load(path))
    if path.stem in REFUSED:
        with pytest.raises(RunError, match=REFUSED[path.stem][1]) as refusal:
            reference.execute(graph, random_inputs(graph, {}))
        assert [found.code for found in refusal.value.diagnostics] == [REFUSED[path.stem][0]]
        return
    for tensor in graph.tensors:
        tensor.is_virtual &= tensor.name.endswith("::Index")  # most special documents have no output of their own
    inputs = random_inputs(graph, {})

    outputs = reference.execute(graph, inputs)

    assert check_values(graph, inputs) == []
    assert list(outputs) == graph.outputs
    for tensor, array in outputs.items():
        values = array.astype(float)
        assert np.isfinite(values[values != -np.inf] if tensor.name == "stats" else values).all()


def test_every_tag_is_implemented_or_refused_with_a_reason():
    table = reference.support_by_tag()

    assert table.keys() == KINDS.keys()
    assert {tag: note for tag, (runs, note) in table.items() if not runs} == {
        "CUSTOM_REDUCTION": "Refuses a reducer, since the document does not hold the callback."
    }


@pytest.mark.parametrize("path", [path for path in RECORDED if path.parent.name == "graphs"], ids=fixture_id)
def test_a_recording_matches_in_a_sample_and_not_with_its_largest_element_zeroed(path):
    """A mismatch also takes each kind through its error bounds."""
    graph = resolve(graphjson.load(path))
    inputs, recorded = recording(graph, path.stem)

    assert [str(found) for found in check_outputs(graph, inputs, recorded, sample=True) if not is_fine(found)] == []
    for tensor, array in recorded.items():
        wrong, magnitudes = array.copy(), np.nan_to_num(np.abs(array.astype(float)), posinf=0)
        wrong.flat[magnitudes.argmax()] = 0
        (found,) = (
            found for found in check_outputs(graph, inputs, recorded | {tensor: wrong}) if found.tensor is tensor
        )
        assert tensor.name == "rng_dump" or len(found.regions) == 1


@pytest.mark.parametrize("path", [path for path in fixtures("special") if path.stem not in REFUSED], ids=fixture_id)
def test_the_bounds_of_a_kind_with_no_recording_do_not_excuse_a_wrong_sign(path):
    graph = resolve(graphjson.load(path))
    for tensor in graph.tensors:
        tensor.is_virtual &= tensor.name.endswith("::Index")
    inputs = random_inputs(graph, {})
    outputs = reference.execute(graph, inputs)
    wrong = {tensor: -array.astype(float) for tensor, array in outputs.items() if array.astype(float).any()}

    assert all(map(is_fine, check_outputs(graph, inputs, outputs, sample=True))) or path.stem == "rng"  # too few draws
    assert [found.name for found in check_outputs(graph, inputs, wrong) if found.matches] == []
