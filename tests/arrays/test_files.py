"""Tensor files, and binding their arrays to a graph's inputs."""

import json
import struct
import zipfile

import numpy as np
import pytest

import graphjson
from graphjson import GraphError
from graphjson._arrays import tensor_files
from graphjson._arrays.binding import bind, keys_of, require_all
from graphjson._arrays.rounding import numpy_type, store
from graphjson._arrays.tensor_files import read_tensors, write_tensors
from graphjson._inputs.index_checks import check_inputs
from graphjson._ir import Node, Tensor
from graphjson._ir.scalars import Embedded
from graphjson._ops.pointwise import Pointwise
from tests.reference.graphs import graph_of, run_graph, tensor


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_values_survive_a_file_whatever_their_type_strides_and_key(tmp_path, suffix):
    keys = {"file": "FP8_E4M3", "a/b": "BFLOAT16", "::Y": "INT4", "größe": "FP4_E2M1", "7": "BOOLEAN", "x.npy": "INT64"}
    arrays = {key: store(np.arange(-2, 4).reshape(2, 3), data_type).T for key, data_type in keys.items()}

    write_tensors(tmp_path / f"t{suffix}", arrays)

    back = read_tensors(tmp_path / f"t{suffix}")
    assert {k: v.astype(float).tolist() for k, v in back.items()} == {
        k: v.astype(float).tolist() for k, v in arrays.items()
    }
    assert back["file"].dtype.name == ("float32" if suffix == ".npz" else "float8_e4m3fn")
    assert [path.name for path in tmp_path.iterdir()] == [f"t{suffix}"]


def test_files_that_other_libraries_write_are_read(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(np.arange(4, dtype=">f4").reshape(2, 2)))
    header = json.dumps({"x": {"dtype": "F4", "shape": [1, 2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "b.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\xf1")

    graph = negation(tensor((2, 2), "FLOAT", name="x"))
    assert run_graph(graph, read_tensors(tmp_path / "a.npz"))["OUT_0"].tolist() == [[0, -1], [-2, -3]]
    assert read_tensors(tmp_path / "b.safetensors")["x"].astype(float).tolist() == [[0.5, -6]]


def assert_unreadable(path, cause):
    with pytest.raises(GraphError, match=cause) as error:
        read_tensors(path)
    assert [(found.code, found.file) for found in error.value.diagnostics] == [("GJ601", str(path))]


@pytest.mark.parametrize("name", ["t.safetensors", "t.npz"])
@pytest.mark.parametrize("kept", [0, 5, 60, -3])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, kept):
    path = tmp_path / name
    write_tensors(path, {"x": np.arange(9.0)})
    path.write_bytes(path.read_bytes()[:kept])

    assert_unreadable(path, "cannot be read as")


@pytest.mark.parametrize(
    ("array", "cause"), [(np.array([{}]), "Object arrays cannot be loaded"), (store([1], "BFLOAT16"), "lost its type")]
)
def test_an_npz_of_objects_or_untyped_bytes_is_refused(tmp_path, array, cause):
    np.savez(tmp_path / "t.npz", x=array)

    assert_unreadable(tmp_path / "t.npz", cause)


def test_an_npz_with_a_key_twice_is_refused(tmp_path):
    np.savez(tmp_path / "t.npz", x=[1])
    with zipfile.ZipFile(tmp_path / "t.npz", "a") as archive:
        archive.writestr("x", archive.read("x.npy"))

    assert_unreadable(tmp_path / "t.npz", '"x" twice')


def negation(source):
    return graph_of(
        Node(
            Pointwise(mode="NEG"), {"IN_0": source}, {"OUT_0": Tensor() if source.ragged_offset else tensor(source.dim)}
        )
    )


def choice(*names):
    """Inputs with uids 1 to 3, and the output 4."""
    *inputs, result = (tensor([1], name=name, uid=uid) for uid, name in enumerate(names, 1))
    op = Pointwise(mode="BINARY_SELECT")
    return graph_of(Node(op, dict(zip(op.inputs.names, inputs, strict=True)), {"OUT_0": result}))


def test_a_key_is_a_name_where_that_is_unique_and_fit_for_a_file():
    assert list(keys_of(choice("x", "x", "1", "out")).values()) == ["1", "2", "3", "out"]
    assert list(keys_of(choice("1", "a\0b", "c", "__metadata__")).values()) == ["1", "2", "c", "4"]


def test_inputs_are_named_by_name_or_uid():
    graph = choice("a", "b", "c", "out")

    assert {held.name: array.item() for held, array in bind(graph, {"a": 5, "2": 6, 3: 7}).items()} == {
        "a": 5,
        "b": 6,
        "c": 7,
    }


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        (["querry"], "GJ602", 'Did you mean "query"'),
        (["same"], "GJ603", "could be"),
        (["query", "1"], "GJ603", "given twice"),
    ],
)
def test_a_key_that_does_not_name_one_input(keys, code, words):
    (finding,) = check_inputs(choice("query", "same", "same", "out"), dict.fromkeys(keys, 0))

    assert finding.rule.code == code
    assert words in finding.message + finding.help


def test_a_name_that_is_another_uid_is_ambiguous():
    assert [finding.rule.code for finding in check_inputs(choice("2", "b", "c", "out"), {"2": 0})] == ["GJ603"]


def test_missing_inputs_are_all_named():
    graph = choice("a", "b", "c", "out")

    with pytest.raises(GraphError) as error:
        require_all(graph, bind(graph, {"b": 0}))

    assert [(found.code, found.message[-11:]) for found in error.value.diagnostics] == [
        ("GJ606", '"a" (uid 1)'),
        ("GJ606", '"c" (uid 3)'),
    ]


def test_a_scalar_that_the_document_lost_can_be_given():
    graph = negation(tensor([1], is_pass_by_value=True, scalar=Embedded("DOUBLE", None)))

    assert run_graph(graph, {"IN_0": np.inf})["OUT_0"].item() == -np.inf


def codes(source, array):
    return [finding.rule.code for finding in check_inputs(negation(source), {"IN_0": array}) if finding.is_error]


@pytest.mark.parametrize(
    ("data_type", "value", "fits"),
    [
        ("HALF", 0.1, True),
        ("HALF", -np.inf, True),
        ("HALF", np.nan, True),
        ("HALF", 1e6, False),
        ("HALF", 2049, False),
        ("FP8_E4M3", 500.0, False),
        ("FP8_E4M3", np.inf, False),
        ("FP8_E4M3", np.uint8(56), False),
        ("BFLOAT16", np.uint16(16256), False),
        ("FP4_E2M1", np.nan, False),
        ("FP8_E8M0", 0.25, True),
        ("FP8_E8M0", 0.3, False),
        ("INT32", 3.0, True),
        ("INT32", 3.5, False),
        ("INT32", np.nan, False),
        ("INT32", 2**31 - 1, True),
        ("INT32", 2**31, False),
        ("INT64", np.uint64(2**63), False),
        ("INT64", 2.0**63, False),
        ("UINT8", -1, False),
        ("BOOLEAN", 1, True),
        ("BOOLEAN", 2, False),
        ("FLOAT", 1j, False),
        ("FLOAT", "1", False),
        ("FLOAT", None, False),
        ("FLOAT", [[1], [1, 2]], False),
    ],
)
def test_a_conversion_may_only_round(data_type, value, fits):
    assert codes(tensor([1], data_type), value) == ([] if fits else ["GJ605"])


@pytest.mark.parametrize(("shape", "fits"), [((2, 1, 3), True), ((2, 3), True), ((3, 2), False), ((6,), False)])
def test_a_dense_array_has_the_shape_of_its_tensor(shape, fits):
    assert codes(tensor((2, 1, 3)), np.zeros(shape)) == ([] if fits else ["GJ604"])


def ragged(stride=(24, 3, 6, 1)):
    return tensor((1, 2, 2, 3), stride=stride, ragged_offset=tensor((2, 1, 1, 1), "INT32"))


@pytest.mark.parametrize(
    ("shape", "fits"),
    [((12,), True), ((2, 2, 3), True), ((2, 3), True), ((0, 2, 3), True), ((2, 3, 2), False), ((1, 2, 2, 3), False)],
)
def test_a_ragged_array_is_flat_or_has_a_row_for_each_token(shape, fits):
    assert codes(ragged(), np.zeros(shape)) == ([] if fits else ["GJ604"])


def test_tokens_are_laid_out_at_the_strides_of_their_tensor():
    (buffer,) = bind(negation(ragged((24, 3, 8, 1))), {"IN_0": np.arange(1, 13).reshape(2, 2, 3)}).values()

    assert buffer.tolist() == [1, 2, 3, 4, 5, 6, 0, 0, 7, 8, 9, 10, 11, 12]


def test_elements_that_share_an_address_must_be_equal():
    def broadcast():
        return tensor((2, 2), stride=(0, 1))

    assert run_graph(negation(broadcast()), {"IN_0": [[1, 2], [1, 2]]})["OUT_0"].tolist() == [[-1, -2], [-1, -2]]
    assert codes(broadcast(), [[1, 2], [3, 4]]) == ["GJ605"]


def test_a_large_file_reads_as_a_small_one_does(tmp_path, monkeypatch):
    arrays = {name: np.arange(6).reshape(2, 3).astype(numpy_type(name)) for name in ("FP8_E4M3", "BFLOAT16", "INT64")}
    write_tensors(path := tmp_path / "t.safetensors", arrays | {"empty": np.zeros((0, 2))})
    small = read_tensors(path)
    monkeypatch.setattr(tensor_files, "_LARGEST_READ", 16)

    assert repr(read_tensors(path)) == repr(small)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(graphjson.GraphError, match="GJ601"):
        read_tensors(path)
