"""`graphjson support`, and what `validate` makes of cuDNN's answers. Only the tests marked `cudnn` ask it."""

import json
import zipfile
from dataclasses import asdict

import pytest

import graphjson
from graphjson._backends.cudnn.frontend.libraries import cudnn_folders, versions
from graphjson._backends.errors import InstallationError
from graphjson._debug.support import Verdict, releases, support
from graphjson._debug.support.baseline import changes
from graphjson._debug.support.matrix import matrix_as_markdown, matrix_as_text
from graphjson._debug.support.overview import overview_as_text
from graphjson._debug.support.releases import find_release
from tests.backends.cudnn.support import cudnn_is_before
from tests.support import FIXTURES, cli, document, path_of

SDPA = path_of("sdpa")


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    """For a version that is too old, `support` would fetch the oldest that can be asked."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")


@pytest.fixture
def one_worker(monkeypatch):
    """Each further worker would spend seconds on loading cuDNN and checking its health."""
    monkeypatch.setattr("graphjson._debug.support.probe.host_cores", lambda: 1)


def row(target, *statuses, needs=None):
    cells = zip(("9.13.1", "9.19.0", "9.29.0"), statuses, strict=True)
    return [
        Verdict("g.json", target, version, status, needs_cudnn=None if status == "builds" else needs, reason="why")
        for version, status in cells
    ]


@pytest.mark.parametrize(
    ("verdicts", "lines"),
    [
        (row("h100", "split", "split", "builds", needs="9.24"), ["needs cuDNN 9.24 or later"]),
        (row("h100", "refused", "builds", "builds"), ["needs a cuDNN later than 9.13.1; 9.19.0 builds it"]),
        (row("h100", "builds", "builds", "refused"), ["builds with cuDNN 9.13.1 but not with 9.29.0"]),
        (row("a100", *["refused"] * 3) + row("h100", *["builds"] * 3), ["needs SM90 or later, of these GPUs"]),
        (row("b200", *["refused"] * 3) + row("h100", *["builds"] * 3), ["builds only on h100"]),
        (row("h100", "unknown", "builds", "builds"), []),
    ],
)
def test_the_matrix_says_what_a_graph_needs(verdicts, lines):
    assert [line[4:-2] for line in matrix_as_markdown(verdicts).splitlines() if line.startswith("- **")] == lines
    assert all(f"\n  {line}\n" in matrix_as_text(verdicts) for line in lines)


def test_a_users_text_stays_text():
    verdicts = [Verdict("a|<b>\x1b*.json", "h100", "9.1.0", "refused", reason="[x](y) `z`")]
    assert "### a\\|\\<b\\>\\\\x1b\\*.json\n" in matrix_as_markdown(verdicts)
    assert "\\[x\\](y) \\`z\\`" in matrix_as_markdown(verdicts)
    assert "\x1b" not in matrix_as_text(verdicts)


def test_a_whole_model_fits_one_screen_with_the_problems_first():
    def cells(name, status="builds", **facts):
        asked = {"cuda": "12", "nvrtc": "12.8"}
        file = f"graphs/{name}.json"
        return [
            Verdict(file, "l40s", "9.19.0", "builds", **asked),
            Verdict(file, "b300", "9.19.0", status, **facts, **asked),
        ]

    verdicts = [cell for number in range(48) for cell in cells(f"conv{number}")]
    verdicts += cells("a", known_bugs=("it is wrong (here 1)",)) + cells("b", known_bugs=("it is wrong (here 2)",))
    verdicts += cells("c", "refused", reason="why")
    assert overview_as_text(verdicts).splitlines()[:4] == [
        "Verdict    Where          Documents          Why",
        "refused    b300           c.json             why",
        "known bug  b300           a.json and 1 more  it is wrong",
        "builds     l40s and b300  the other 48",
    ]
    verdicts += [cell for number in range(40) for cell in cells(f"d{number}", "split", reason=str(number))]
    text = overview_as_text(verdicts)
    assert len(text.splitlines()) <= 24
    assert all(words in text for words in ("26 more rows", "for CUDA 12, with NVRTC 12.8", "NVRTC 12.9", "PyTorch"))


def test_one_version_with_two_nvrtcs_has_two_columns():
    cells = [("refused", "12.8"), ("builds", "13.0")]
    text = matrix_as_text([Verdict("g.json", "b300", "9.19.0", status, nvrtc=nvrtc) for status, nvrtc in cells])
    assert "GPU   cuDNN 9.19.0 (NVRTC 12.8)  cuDNN 9.19.0 (NVRTC 13.0)\n  b300  refused " in text


def test_a_program_gets_no_verdict_but_the_way_to_its_graphs(tmp_path):
    (tmp_path / "x.py").write_text("import torch\n")
    result = cli("support", tmp_path / "x.py", "--target", "h100")
    assert (result.status, "refused" in result.out + result.err, "graphjson capture" in result.err) == (1, False, True)
    assert [each.verdict for each in support(tmp_path / "x.py", targets="h100", cudnn="9.4")] == ["unknown"]


@pytest.mark.cudnn
def test_strict_fails_on_a_gpu_that_cudnn_has_dropped():
    volta, spark = (cli("support", path_of("conv_fprop"), "--target", gpu, "--strict") for gpu in ("v100", "sm121"))
    assert (volta.status, spark.status) == (1, 0)
    assert "v100: refused: cuDNN 9.10 is the last release for SM70 (Volta)\n" in volta.out


def test_an_upgrade_is_compared_with_the_newest_earlier_version():
    baseline = row("h100", "refused", "builds", "builds")[:2] + row("t4", *["refused"] * 3)
    now = [
        Verdict("./g.json", "H100", "9.29.0", "split", reason="why"),
        Verdict("new.json", "h100", "9.29.0", "refused"),
    ]
    assert [(str(change), change.is_worse) for change in changes(baseline, now)] == [
        ("worse: ./g.json on H100: builds with 9.19.0, now split with 9.29.0: why", True),
        ("gone: g.json on t4: refused with 9.29.0", True),
        ("new: new.json on h100: refused with 9.29.0", False),
    ]


def test_a_version_too_old_to_ask_is_answered_from_the_table():
    graphs = [path_of("sdpa_paged"), graphjson.load(SDPA), FIXTURES / "mistakes/matmul-k-mismatch.json"]
    paged, plain, invalid = support(graphs, targets="a100", cudnn="9.4")
    assert (paged.verdict, paged.needs_cudnn, paged.cudnn) == ("refused", "9.5", "9.4.0")
    assert (plain.file, plain.verdict) == ("graph 1", "unknown")
    assert (invalid.verdict, "GJ301" in invalid.reason) == ("refused", True)


def test_the_baseline_fails_only_when_a_verdict_gets_worse(tmp_path):
    def result(version, *more):
        return cli("support", path_of("sdpa_paged"), "--target", "a100", "h100", "--cudnn", version, *more)

    for version in ("9.4", "9.5"):
        saved = result(version, "--format", "json")
        assert saved.status == 0
        assert {"file", "target", "cudnn", "verdict", "engine", "workspace", "reason"} <= {*json.loads(saved.out)[0]}
        (tmp_path / version).write_text(saved.out)
    better, same, worse = (
        result(now, "--baseline", tmp_path / old) for old, now in [("9.4", "9.5"), ("9.4", "9.4"), ("9.5", "9.4")]
    )
    assert (better.status, same.status, worse.status) == (0, 0, 1)
    assert (better.out.count("better: "), "baseline" in same.out, worse.out.count("worse: ")) == (2, False, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--target", "a1000"], "give v100, t4, a100"),
        (["--target", "h100", "--cudnn", "nine"], "neither a version"),
        (["--target", "h100", "--cuda", "11.8"], "give 12, 13"),
        (["--target", "h100", "--cudnn", "91002", "--cuda", "13"], "9.10.2 exists only for CUDA 12"),
        (["--target", "h100", "--baseline", SDPA], "is not a result of `graphjson support --format json`"),
    ],
)
def test_wrong_usage_exits_2(arguments, words):
    result = cli("support", SDPA, *arguments)
    assert (result.status, words in result.err) == (2, True)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Gives pip a folder that holds one wheel, with an empty file in place of the library, and no index."""
    (tmp_path / "wheels").mkdir()
    stem = "nvidia_cudnn_cu13-9.98.1.2"
    with zipfile.ZipFile(tmp_path / "wheels" / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("nvidia/cudnn/lib/libcudnn.so.9", "")
        wheel.writestr(
            f"{stem}.dist-info/METADATA", "Metadata-Version: 2.1\nName: nvidia-cudnn-cu13\nVersion: 9.98.1.2\n"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path / "wheels", "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(releases, "usual_cuda", lambda: 13)
    return tmp_path / "graphjson" / "cudnn"


def test_a_version_is_fetched_once_after_a_notice_with_the_size(wheels, capsys):
    first = find_release("9.98")
    assert first.folder == wheels / "9.98.1.2/nvidia/cudnn/lib"
    assert " MB " in capsys.readouterr().err
    assert [find_release(name) for name in ("9.98", "9.98.1", 99801, wheels / "9.98.1.2")] == [first] * 4
    assert capsys.readouterr().err == ""


def test_a_fetch_that_fails_leaves_nothing(wheels):
    with pytest.raises(InstallationError, match=r"pip could not fetch cuDNN 9\.97"):
        find_release("9.97")
    assert list(wheels.iterdir()) == []


@pytest.mark.cudnn
def test_each_status_comes_from_cudnn_and_a_second_run_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    graphs = [SDPA, path_of("reduction_avg"), path_of("special/rng")]
    version, (folder,) = versions()["cuDNN"], cudnn_folders()

    verdicts = support(graphs, targets=["t4", "sm90"], cudnn=folder)

    assert [each.verdict for each in verdicts] == ["refused", "builds", "split", "split", "unknown", "unknown"]
    assert {verdict.cudnn for verdict in verdicts} == {version}
    assert (verdicts[0].reason, verdicts[2].engine) == ("attention needs SM80 or later", "generated kernels")
    assert verdicts[1].engine.startswith("eng") and verdicts[1].workspace is not None
    entries = {path: path.stat().st_ino for path in (tmp_path / "graphjson/verdicts").iterdir()}
    result = cli("support", *graphs, "--target", "t4", "--target", "sm90", "--format", "json")
    assert json.loads(result.out) == json.loads(json.dumps([asdict(verdict) for verdict in verdicts]))
    assert len(entries) == 6
    assert {path: path.stat().st_ino for path in (tmp_path / "graphjson/verdicts").iterdir()} == entries


@pytest.mark.cudnn
def test_a_broken_folder_is_blamed_and_no_other_cudnn_answers_for_it(tmp_path):
    (tmp_path / "libcudnn.so.9").touch()
    result = cli("support", SDPA, "--target", "h100", "--cudnn", tmp_path)
    assert (result.status, result.out) == (2, "")
    assert f"the cuDNN in {tmp_path}" in result.err and "reinstall" not in result.err


def batchnorm_of_35_channels():
    graph = graphjson.load(path_of("batchnorm_training"))
    graph.resize({graph.nodes[0]["X"]: [None, 35, None, None]})
    return graph


def mixed_product():
    g = graphjson.Graph(io_data_type="HALF")
    g.output(g.tanh(g.tensor([1, 16, 16], data_type="FLOAT", name="a") @ g.tensor([1, 16, 16])))
    return g


@pytest.mark.cudnn
def test_a_refusal_names_the_smallest_change_that_builds(one_worker):
    paths = map(path_of, ("scalar_runtime_param", "sweep/copy_inner_transposed", "sweep/mul_nhwc_0001"))
    extent, one_type, all_types, *verdicts = support(
        [batchnorm_of_35_channels(), mixed_product(), *paths], targets="h100"
    )
    assert "35 channels are refused; 40 build" in extent.reason
    assert 'it builds with "a" (uid 1) as HALF in place of FLOAT' in one_type.reason
    assert "as FLOAT in place of DOUBLE" in all_types.reason
    if cudnn_is_before(20):
        assert ["with stride" in verdicts[0].reason, "not broadcast" in verdicts[1].reason] == [True, True]
    else:
        assert [each.verdict for each in verdicts] == ["builds", "builds"]


def validated(tmp_path, name, version, *arguments):
    (tmp_path / "doc.json").write_text(json.dumps(document(name) | {"cudnn_backend_version": version}))
    result = cli("validate", "--strict", "--format", "json", tmp_path / "doc.json", *arguments)
    return result.status, {finding["code"]: finding["message"] for finding in json.loads(result.out)}


@pytest.mark.cudnn
def test_every_target_is_asked(tmp_path, one_worker):
    status, found = validated(tmp_path, "sdpa", "0.0.0", "--target", "t4", "--target", "h100")
    assert (status, list(found), "Tesla T4" in found["GJ701"]) == (1, ["GJ701"], True)


@pytest.mark.cudnn
def test_a_plan_settles_a_limit_unless_only_the_table_can_speak_for_the_version(tmp_path):
    name, answering = "sdpa", versions()["cuDNN"]
    assert validated(tmp_path, name, "9.12.0")[0] == 1

    status, found = validated(tmp_path, name, "9.12.0", "--target", "h100")
    assert (status, list(found)) == (0, ["GJ711"])
    assert f"cuDNN 9.12.0, but this verdict is from {answering}" in found["GJ711"]
    assert "needs cuDNN 9.13.1" in found["GJ711"]

    assert validated(tmp_path, name, "9.0.0", "--target", "h100")[1].keys() == {"GJ506", "GJ711"}
    assert validated(tmp_path, name, answering, "--target", "h100") == (0, {})


@pytest.mark.cudnn
def test_an_answer_from_a_newer_cudnn_does_not_hide_a_bug_of_the_documents_own(tmp_path):
    if cudnn_is_before(26):
        pytest.skip("this cuDNN may have the bug itself")
    g = graphjson.Graph(io_data_type="BFLOAT16")
    q, k, v = (g.tensor([2, 4, length, 64], name) for name, length in zip("qkv", (1, 256, 256), strict=True))
    g.output(g.sdpa(q, k, v, attn_scale=0.125)[0], "o")
    (path := tmp_path / "g.json").write_text(
        json.dumps(json.loads(graphjson.dumps(g)) | {"cudnn_backend_version": "9.20.0"})
    )

    (by_default,), (chosen,) = (support(path, targets="b200", cudnn=name) for name in ((), versions()["cuDNN"]))

    assert any(bug.startswith("the document's cuDNN 9.20.0 on SM10x") for bug in by_default.known_bugs)
    assert (by_default.verdict, chosen.known_bugs) == ("builds", ())
