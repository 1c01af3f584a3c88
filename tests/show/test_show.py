import itertools
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import graphjson
from graphjson._show import layers
from tests.analysis.edits import pointwise
from tests.support import ROOT, cli, document, fixture_id, fixtures, on_port, path_of

HOSTILE = 'a"];<script>&lt;\\N`*b*` $$x$$ #35; %%{init}\n\x1b[2J\u202e漢'
SHOWN = HOSTILE.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


@pytest.fixture
def show(tmp_path):
    def run(doc, form="text"):
        (tmp_path / "doc.json").write_text(json.dumps(doc))
        return cli("show", tmp_path / "doc.json", "--format", form).out

    return run


def row(listing, name):
    return next(re.split("  +", line) for line in listing.splitlines() if re.match(rf'-?\d+ +"{name}" ', line))


def loads(path):
    try:
        return bool(graphjson.load(path))
    except graphjson.GraphError:
        return False


@pytest.mark.parametrize("path", [*fixtures("graphs", "special"), *filter(loads, fixtures("mistakes"))], ids=fixture_id)
def test_every_graph_that_loads_is_listed_and_drawn(path):
    is_valid = all(finding.severity != "error" for finding in graphjson.validate(path))
    status, listing, _ = cli("show", path)
    assert status == (not is_valid)
    assert all(node["tag"] in listing for node in document(fixture_id(path))["nodes"])

    picture = ElementTree.fromstring(cli("show", path, "--format", "svg").out)
    keys = ("x", "y", "width", "height")
    boxes = [[float(box.get(key)) for key in keys] for box in picture.iterfind("{*}g/{*}rect")]
    for (x, y, width, height), (other_x, other_y, *_) in itertools.permutations(boxes, 2):
        assert not (x <= other_x < x + width and y <= other_y < y + height)
        assert 0 <= x + width <= float(picture.get("width")) and 0 <= y + height <= float(picture.get("height"))


def test_the_listing_of_ragged_attention(show):
    listing = show(document("sdpa_ragged_shared_offset"))
    assert "attn_scale 0.2, padding_mask true, right_bound 0" in listing
    assert row(listing, "q")[2:] == [
        "input", "HALF", "[3, 2, 32, 32]", "[2048, 32, 64, 1]", "ragged THD", "≤ 12,288", 'offsets "q_offset" (uid 2)',
    ]  # fmt: skip


@pytest.mark.parametrize(
    "name, port, stride, layout",
    [
        ("sdpa", "Q", [2048, 1024, 32, 1], "BHSD"),
        ("sdpa", "Q", [2048, 32, 64, 1], "BSHD"),
        ("sdpa", "Q", [64, 32, 128, 1], "SBHD"),
        ("sdpa", "Q", [6144, 32, 192, 1], "BSHD, gaps"),
        ("sdpa", "K", [0, 1024, 32, 1], "BHSD, broadcast"),
        ("conv_bias_relu", "X", [648, 1, 72, 8], "NHWC"),
        ("conv_bias_relu", "X", [648, 81, 9, 1], "NCHW"),
        ("scalar_runtime_param", "IN_0", [64, 16, 1], "row-major"),
        ("scalar_runtime_param", "IN_0", [64, 1, 4], "column-major"),
        ("scalar_runtime_param", "IN_0", [16, 32, 1], "axes 1 0 2"),
    ],
)
def test_layouts(name, port, stride, layout, show):
    doc = document(name)
    on_port(doc, port).update(stride=stride, name="it")
    assert row(show(doc), "it")[6] == layout


def test_bytes_flops_and_scalars(show):
    listing = show(document("conv_bias_relu"))
    outputs = 2 * 16 * 9 * 9
    assert f"FLOPs: {2 * outputs * 8 * 3 * 3 + 2 * outputs:,}\n" in listing
    assert f"{2 * (2 * 8 * 9 * 9 + 16 * 8 * 3 * 3 + 16):,} in inputs, {2 * outputs:,} in outputs" in listing
    assert f"FLOPs: {2 * (2 * 2 * 32 * 32) * (32 + 32):,}\n" in show(document("sdpa"))
    assert "FLOPs: 0, not counting LAYER_NORM" in show(document("layernorm_training"))
    assert "= FLOAT 0.3" in show(document("older/1.26.0/scalar_runtime_param"))


@pytest.mark.parametrize("form, link", [("dot", "style=dashed"), ("mermaid", "-.->"), ("svg", "stroke-dasharray")])
def test_ragged_offsets_are_drawn_as_links(form, link, show):
    legend = form == "svg"
    assert show(document("sdpa_ragged_nested_offsets"), form).count(link) == 5 + legend
    assert link not in show(document("sdpa"), form)


def labels(text, form):
    if form == "svg":
        return [element.text for element in ElementTree.fromstring(text).iterfind(".//{*}text")]
    if form == "dot":
        quoted = re.findall(r'label="((?:[^"\\]|\\.)*)"[,\]]', text)
        return [re.sub(r'\\(["\\])', r"\1", label).replace("&amp;", "&") for label in quoted]
    quoted = [label.replace("<br>", " ") for label in re.findall('"([^"]*)"', text)]
    assert not any(re.search(r"[<>&`*$%\\]", label) for label in quoted)
    return [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in quoted]


@pytest.mark.parametrize("form", ["text", "dot", "mermaid", "svg"])
def test_names_stay_text(form, show):
    doc = document("sdpa")
    doc["nodes"][0]["name"] = on_port(doc, "Q")["name"] = HOSTILE
    text = show(doc, form)
    assert text.replace("\n", "").isprintable()
    assert sum(SHOWN in label for label in (text.splitlines() if form == "text" else labels(text, form))) >= 2


def test_a_picture_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(layers, "MAX_PLACES", 20)
    (tmp_path / "doc.json").write_text(
        json.dumps(pointwise(*(("ADD", n + 1, n, 1 if n > 1 else 0) for n in range(1, 30))))
    )
    status, out, err = cli("show", tmp_path / "doc.json", "--format", "svg")
    assert (status, out) == (1, "") and "--format dot" in err


def test_the_picture_in_the_docs_is_current():
    drawn = cli("show", path_of("sdpa_ragged_shared_offset"), "--format", "svg").out
    assert (ROOT / "docs/images/ragged-attention.svg").read_text(encoding="utf-8") == drawn


@pytest.mark.parametrize(
    ("attributes", "mask"),
    [
        ({"right_bound": 0}, "0 to i"),
        ({"left_bound": 1, "right_bound": 2}, "i to i+2"),
        ({"left_bound": 4, "right_bound": None}, "i\N{MINUS SIGN}3 to the last"),
        (
            {"left_bound": 4, "right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT"},
            "i+5 to i+8; that is FlashAttention's window (3, 0), and its (4, 0) is left_bound 5",
        ),
    ],
)
def test_a_mask_is_spelled_out_as_the_reference_applies_it(show, attributes, mask):
    g = graphjson.Graph(io_data_type="FLOAT")
    q, k, v = (g.tensor([1, 1, length, 16], name=name) for name, length in zip("qkv", (8, 16, 16), strict=True))
    g.output(g.sdpa(q, k, v, **attributes)[0], name="o")
    assert f"    mask: query i sees keys {mask}\n" in show(json.loads(graphjson.dumps(g)))
    inputs = {"q": np.zeros(q.dim), "k": np.zeros(k.dim), "v": np.eye(16).reshape(v.dim)}
    seen = np.flatnonzero(graphjson.run(g, inputs, backend="reference")["o"][0, 0, 5])
    ends = mask.partition(";")[0].replace("\N{MINUS SIGN}", "-").replace("the last", "15").split(" to ")
    assert [seen[0], seen[-1]] == [5 + int(end[1:] or 0) if end[0] == "i" else int(end) for end in ends]
