import json
import os
import pty
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from graphjson._diagnostics.rules import catalogue
from tests.support import FIXTURES, cli, document, path_of

BAD, GOOD, WARNED = path_of("mistakes/matmul-k-mismatch"), path_of("sdpa"), path_of("sdpa_mxfp8")
HOSTILE = "a\x1b[2J\n::error::x%0A[click](http://example.invalid){0}\u202e"


def process(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "graphjson", *map(str, arguments)], capture_output=True, **options)


def write(path, doc):
    path.write_text(json.dumps(doc))
    return path


@pytest.fixture
def hostile(tmp_path):
    doc = document("mistakes/matmul-k-mismatch")
    doc["nodes"][0]["name"] = HOSTILE
    path = tmp_path / "a,b c.json"
    path.write_text(json.dumps(doc, ensure_ascii=False), encoding="utf-8")
    return path


def test_text_shows_the_place_the_line_and_the_next_step():
    assert cli("validate", BAD) == (
        1,
        f'{BAD}:19:10: error[GJ301] MATMUL "matmul": cannot contract the 64 columns of A "A" (uid 2) '
        'with the 48 rows of B "B" (uid 1)\n'
        ' 19 |     "B": 1\n'
        "    |          ^ at /nodes/0/inputs/B\n"
        '  help: Give B "B" (uid 1) dim [4, 64, 128] and stride [8192, 128, 1].\n\n',
        "1 document: 1 error\n",
    )


def test_a_one_line_document_shows_a_window(tmp_path):
    _, source, caret, *_ = cli("validate", write(tmp_path / "g.json", document("mistakes/negative-dim"))).out.split(
        "\n"
    )
    assert len(source) < 120
    assert source[caret.index("^") :].startswith("-1, 16")


def test_colour_is_for_terminals():
    reading, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    subprocess.run([sys.executable, "-m", "graphjson", "validate", BAD], stdout=terminal, env=environment)
    shown = os.read(reading, 4096)
    os.close(reading), os.close(terminal)
    assert b"\x1b[1;31merror[GJ301]\x1b[0m" in shown


def test_json_has_the_documented_keys():
    (finding,) = json.loads(cli("validate", "--format", "json", BAD, GOOD).out)
    assert list(finding) == ["file", "line", "column", "pointer", "code", "severity", "message", "help"]
    assert json.loads(cli("validate", "--format", "json", GOOD).out) == []


def test_a_name_cannot_drive_the_terminal(hostile):
    out = cli("validate", hostile).out
    assert r"a\x1b[2J\n::error" in out
    assert all(line.isprintable() and not line.startswith("::") for line in out.split("\n"))


def test_a_name_cannot_start_a_workflow_command(hostile):
    (command,) = cli("validate", "--format", "github", hostile).out.splitlines()
    assert command.startswith(f"::error file={hostile.parent}/a%2Cb c.json,line=1,col=")
    assert r"a\x1b[2J%0A::error::x%250A" in command


def test_sarif_places_results_and_holds_no_link_or_placeholder(hostile, monkeypatch):
    monkeypatch.chdir(hostile.parent)
    log = json.loads(cli("validate", "--format", "sarif", hostile.name).out)
    ((result,), rules) = log["runs"][0]["results"], log["runs"][0]["tool"]["driver"]["rules"]
    assert (log["version"], result["ruleId"], result["level"]) == ("2.1.0", "GJ301", "error")
    assert [rule["id"] for rule in rules] == list(catalogue())
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("a%2Cb%20c.json", 1)
    assert r"\[click\](http://example.invalid){{0}}" in result["message"]["text"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([WARNED], 0),
        ([WARNED, "--strict"], 1),
        ([WARNED, "--strict", "--ignore", "GJ301,gj507"], 0),
        ([BAD, "--ignore", "operand-shapes"], 0),
        ([BAD, "--ignore", "GJ999"], 2),
        ([path_of("built/sdpa"), "--strict"], 0),
        ([FIXTURES / "manifest.json"], 1),
        ([FIXTURES / "manifest.json", "--only-graphs"], 0),
        ([FIXTURES / "plans"], 2),
        ([], 2),
    ],
)
def test_exit_status(arguments, status):
    assert cli("validate", *arguments).status == status


def test_ignoring_a_name_leaves_out_every_rule_that_has_it(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(json.loads(path_of("built/sdpa").read_text()) | {"gidd": 1}))
    assert "GJ107" in cli("validate", path, "--ignore", "GJ602").out
    assert "GJ107" not in cli("validate", path, "--ignore", "unknown-key").out


def test_a_bad_file_does_not_stop_the_rest(tmp_path):
    (tmp_path / "deep").mkdir()
    shutil.copy(BAD, tmp_path / "deep/z.json")
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "package.json").write_text('{"name": "x"}')
    (tmp_path / "notes.txt").write_text("{")

    status, out, err = cli("validate", "--format", "json", tmp_path / "absent.json", tmp_path, GOOD)

    assert [(found["file"], found["code"]) for found in json.loads(out)] == [
        (str(tmp_path / "broken.json"), "GJ101"),
        (str(tmp_path / "deep/z.json"), "GJ301"),
    ]
    assert status == 2
    assert "absent.json: No such file" in err
    assert "3 documents: 2 errors; skipped 1 other JSON file" in err


def test_standard_input_in_an_ascii_terminal(hostile):
    done = process(
        "validate", "-", input=hostile.read_text().encode("utf-16"), env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stdout[:10], done.stderr) == (1, b"<stdin>:1:", b"1 document: 1 error\n")


def test_inputs_are_checked_against_the_document():
    ragged = path_of("sdpa_ragged_shared_offset")
    assert cli("validate", ragged, "--inputs", ragged.with_suffix(".inputs.safetensors")).status == 0
    status, out, _ = cli("validate", ragged, "--inputs", GOOD.with_suffix(".inputs.safetensors"))
    assert (status, "error[GJ6" in out) == (1, True)


def test_a_teams_schema_applies_too(tmp_path):
    only_bf16 = {"properties": {"context": {"properties": {"io_data_type": {"const": "BFLOAT16"}}}}}
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps(only_bf16), encoding="utf-16")
    status, out, _ = cli("validate", "--format", "json", "--schema", schema, GOOD, path_of("sdpa_causal_stats"))
    assert status == 1
    assert [(d["code"], d["pointer"], d["line"]) for d in json.loads(out)] == [("GJ901", "/context/io_data_type", 5)]


@pytest.mark.parametrize("schema", ["{", "[]", '{"type": 3}', '{"$schema": []}', '{"$ref": "#"}', '{"pattern": "("}'])
def test_a_broken_schema_is_wrong_usage(schema, tmp_path):
    (tmp_path / "schema.json").write_text(schema)
    status, _, err = cli("validate", "--schema", tmp_path / "schema.json", GOOD)
    assert (status, "schema.json" in err) == (2, True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"required": ["owner"], "required": ["nodes"]}', 'duplicate key "required"'),
        ('{"properties": {"gid": {"minimum": NaN}}}', "line 1 column 36"),
    ],
)
def test_no_rule_of_a_schema_is_lost_in_reading_it(schema, cause, tmp_path):
    (tmp_path / "schema.json").write_text(schema)
    status, _, err = cli("validate", "--schema", tmp_path / "schema.json", GOOD)
    assert (status, cause in err) == (2, True), err


def test_a_remote_reference_is_never_fetched(tmp_path):
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        schema = write(tmp_path / "schema.json", {"$ref": f"http://127.0.0.1:{server.server_port}/rules.json"})
        status, _, err = cli("validate", "--schema", schema, GOOD)
        server.shutdown()
    assert (status, requests, "nothing is fetched" in err) == (2, [], True)


def test_explain_prints_a_rule_by_code_or_name():
    assert cli("explain", "gj301") == cli("explain", "operand-shapes")
    assert catalogue()["GJ301"].reason in cli("explain", "GJ301").out
    assert cli("explain", "operand-shape") == (
        2,
        "",
        'graphjson: there is no rule "operand-shape"; did you mean "operand-shapes"?\n',
    )


def test_importing_and_validating_load_neither_numpy_nor_cuda():
    program = (
        "import sys, graphjson; from graphjson._cli.main import main;"
        f"graphjson.validate({str(GOOD)!r}); main(['validate', {str(BAD)!r}]);"
        "print({'numpy', 'cuda', 'cudnn', 'jsonschema'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")
