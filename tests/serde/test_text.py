import json

import pytest

import graphjson
from graphjson._serde.json_text import MAX_BYTES, MAX_DEPTH, TOO_LARGE
from tests.support import document, found, path_of

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
}


def places(path):
    return [(d.code, d.line, d.column, d.pointer, d.message) for d in graphjson.validate(path)]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(save, tmp_path):
    text = path_of("mistakes/matmul-k-mismatch").read_text().replace('"name": "B"', '"name": "权重"')
    clean, saved = tmp_path / "clean.json", tmp_path / "grafo ñ 图.json"
    clean.write_bytes(text.encode())
    saved.write_bytes(save(text))
    assert places(saved) == places(clean)
    assert "权重" in places(saved)[0][-1]
    assert graphjson.dumps(graphjson.load(saved)) == graphjson.dumps(graphjson.loads("\ufeff" + text))


@pytest.mark.parametrize(
    ("content", "code", "words", "line", "column"),
    [
        (b"", "GJ101", "empty", 1, 1),
        (b'{"nodes": ["caf\xe9"]}', "GJ101", "not UTF-8", 1, 1),
        ('{"é": 1,\n "é😀": 2,}'.encode(), "GJ101", "trailing comma", 2, 10),
        (b'{"nodes": NaN}', "GJ101", "not finite", 1, 11),
        (b"```json\n{}\n```", "GJ101", "Markdown fence", 1, 1),
        (b"{\n  // why\n}", "GJ101", "comment", 2, 3),
        (b"{\n<<<<<<< HEAD\n}", "GJ101", "merge conflict", 2, 1),
        (b"{'nodes': []}", "GJ101", "Python literal", 1, 2),
        (b'{"nodes": "\\ud800"}', "GJ101", "invalid JSON", 1, 18),
        (b'{"nodes": [', "GJ101", "truncated", 1, 11),
        (b"[" * 100_000, "GJ103", "nesting", 1, MAX_DEPTH + 2),
        (b" [1]", "GJ104", "not a graph", 1, 2),
        (b'{"nodes": [], "gid": 1e999}', "GJ106", "too large", 1, 22),
    ],
)
def test_text_that_gives_no_graph(content, code, words, line, column, tmp_path):
    path = tmp_path / "graph.json"
    path.write_bytes(content)
    (finding,) = graphjson.validate(path)
    assert (finding.code, finding.file, finding.line, finding.column) == (code, str(path), line, column)
    assert words in finding.message


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as stream:
        stream.truncate(MAX_BYTES * 8)
    assert found(path) == [("GJ103", "")]


@pytest.mark.parametrize(
    ("before", "after", "pointer"),
    [
        ('"gid": ', '"gid": 1e999, "x": ', "/gid"),
        ('"uid": 3', '"uid": -1e999', "/tensors/2/uid"),
        ('"gid": ', '"behavior_notes": [1e999], "gid": ', "/behavior_notes/0"),
        ('"cudnn_frontend_version": 13501', '"cudnn_frontend_version": 13600, "new": 1e999', "/new"),
    ],
)
def test_a_number_beyond_a_double_is_an_error_wherever_it_is(before, after, pointer):
    with pytest.raises(graphjson.GraphError) as error:
        graphjson.loads(path_of("sdpa").read_text().replace(before, after))
    assert [(d.pointer, d.message) for d in error.value.diagnostics] == [(pointer, TOO_LARGE)]


def test_a_syntax_error_after_a_repeated_key_is_the_one_reported():
    with pytest.raises(graphjson.GraphError, match="truncated"):
        graphjson.loads('{"nodes": [], "nodes": [')


def test_a_repeated_key_is_found_at_its_last_use(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(path_of("sdpa").read_text().replace('"Q": 3,', '"Q": 3,\n"\\u0051": 2,'))
    (finding,) = graphjson.validate(path)
    assert (finding.code, finding.pointer, finding.column) == ("GJ102", "/nodes/0/inputs/Q", 1)


def test_columns_count_characters_in_a_one_line_document(tmp_path):
    doc = document("sdpa")
    doc["nodes"][0]["name"] = '😀]}\\"'
    doc["tensors"][2]["dim"][3] = -77
    doc["tensors"][3]["a/b~"] = 1
    path, text = tmp_path / "graph.json", json.dumps(doc, ensure_ascii=False)
    path.write_bytes(text.encode())
    assert [place[:4] for place in places(path)] == [
        ("GJ202", 1, text.index("-77") + 1, "/tensors/2/dim/3"),
        ("GJ107", 1, text.index('"a/b~"') + 1, "/tensors/3/a~1b~0"),
    ]


def test_a_python_value_that_is_not_json_is_a_finding():
    circular = document("sdpa")
    circular["nodes"].append(circular)
    assert found(circular) == found({"nodes": {1, 2}}) == [("GJ101", "")]


def test_a_path_that_cannot_be_read_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        graphjson.validate(tmp_path / "absent.json")
