import contextlib
import sys

import pytest

import graphjson
from graphjson._backends.cudnn.frontend.engine_names import EngineName, is_python_engine
from graphjson._backends.cudnn.frontend.python_engines import posing_as
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._debug.repro.script import build_lines, script
from tests.debug.repro.test_script import without_gpu, written
from tests.support import cli, path_of, resolved
from tests.verify.attention_graphs import attention


@pytest.fixture(scope="module")
def offered():
    from graphjson._backends.cudnn.compiler.pinning import candidates
    from tests.backends.cudnn.support import h100

    return candidates(resolved("conv_fprop"), h100())


def compiled(engine, folder, name="conv_fprop"):
    return cli("compile", path_of(name), "--target", "h100", "--engine", engine, "-o", folder / "a.plan")


def test_names_are_read_as_logs_write_them():
    assert str(EngineName.parse("eng2{k24=7,k3=0}")) == str(EngineName.parse("eng2_k3=0_k24=7")) == "eng2_k3=0_k24=7"
    assert str(EngineName.parse("eng47 TILE_SIZE=2 KERNEL_CFG=1")) == "eng47_k2=2_k24=1"
    assert EngineName.parse("eng2").admits("eng2_k24=7") and not EngineName.parse("eng2").admits("eng23_k2=1")


@pytest.mark.parametrize("arguments", ["fastest", "eng2_k999=1", "all", "eng2 --tune", "eng2 --backend reference"])
def test_wrong_usage(arguments):
    assert cli("run", path_of("sdpa"), "--engine", *arguments.split()).status == 2


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["conv_fprop", "matmul_half", "sdpa", "layernorm_training"])
def test_the_knobs_have_the_frontends_names(name):
    from graphjson._backends.cudnn.frontend.engines import engine_names, list_engines
    from tests.backends.cudnn.support import h100

    for index, text in enumerate(engine_names(lowered := list_engines(resolved(name), h100()))):
        number, knobs = lowered.get_engine_and_knobs_at_index(index)
        parsed = EngineName.parse(text)
        assert (parsed.number, parsed.named_knobs()) == (number, {knob.name: value for knob, value in knobs.items()})


@pytest.mark.cudnn
def test_compile_takes_the_named_engine_and_leaves_the_cache_alone(offered, tmp_path):
    assert offered[1] in compiled(offered[1], tmp_path).out
    assert (
        offered[1]
        not in cli("compile", path_of("conv_fprop"), "--target", "h100", "--no-split", "-o", tmp_path / "b.plan").out
    )


@pytest.mark.cudnn
def test_an_engine_that_this_cudnn_lacks_is_said_to_be_so(offered, tmp_path):
    status, _, err = compiled("eng999_k24=7", tmp_path)
    assert status == 1 and "lacks the engine eng999_k24=7" in err and offered[0] in err and not [*tmp_path.iterdir()]
    arguments = path_of("conv_fprop"), "--target", "h100", "--engine", "eng999", "-o", tmp_path
    assert "lacks the engine eng999" in cli("repro", *arguments).err


@pytest.mark.cudnn
def test_a_script_pins_its_engine(offered, tmp_path):
    path = written("conv_fprop", tmp_path, "--target", "h100", "--engine", offered[1])
    status, printed = without_gpu(path)
    assert status == 0 and f"engine: {offered[1]}\n" in printed
    profile = path.with_name("device.json").read_bytes()
    written("conv_fprop", tmp_path, "--engine", "eng999_k24=7")
    path.with_name("device.json").write_bytes(profile)
    status, printed = without_gpu(path)
    assert status == 1 and "lacks the engine eng999_k24=7" in printed


@pytest.mark.gpu
def test_run_checks_one_engine_or_all():
    status, out, _ = cli("run", path_of("sdpa"), "--check", "--engine", "all")
    engines = [line.partition(":")[0] for line in out.splitlines() if line.endswith(": matches")]
    assert status == 0 and len(engines) > 1
    status, _, err = cli("run", path_of("sdpa"), "--check", "--engine", engines[-1])
    assert status == 0 and engines[-1] in err


@pytest.mark.cudnn
def test_an_engine_that_the_heuristics_leave_out_is_built_too():
    from graphjson._backends.cudnn.compiler.pinning import MissingEngine, candidates, plan_with_engine
    from tests.backends.cudnn.support import h100

    graph = resolved("matmul_bias_gelu")
    offered = candidates(graph, h100())
    names = [name for name in map(EngineName.parse, offered) if 24 in name.knobs][:1]
    for value in range(32):
        wanted = str(names[0]._replace(knobs=names[0].knobs | {24: value}))
        with contextlib.suppress(MissingEngine):
            if wanted not in offered:
                assert plan_with_engine(graph, h100(), wanted)[1].engine == wanted
                return
    pytest.fail("no other configuration builds")


def planning_of(graph, engine, gpu):
    """Runs a script's planning as it goes on a real GPU of that kind, where the frontend applies its guards."""

    target, namespace = load_target(gpu), {}
    exec(script(graph, build_lines(graph), [], engine), namespace)
    pygraph = namespace["cudnn"].pygraph
    with pytest.MonkeyPatch.context() as patch, posing_as(target):
        for name in ("_backend_guard_reason", "_backend_plan_guard", "_backend_engine_exclusions"):
            patch.setattr(pygraph, name, getattr(pygraph, name))  # the script replaces these
        patch.setattr(pygraph, "_compile_python_plan", lambda *_: None)  # only a GPU can
        namespace["build_plan"](namespace["build"](**target.graph_arguments))


@pytest.mark.cudnn
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_script_builds_an_engine_that_the_public_api_would_drop(is_pinned, capsys):
    from graphjson._backends.cudnn.compiler.pinning import candidates

    graph = attention(
        queries=1, heads=32, kv_heads=8, batch=24, keys=1024, widths=(128, 128), ragged="K V", implementation="UNIFIED"
    )
    first = candidates(graph, load_target("b200"))[0]
    planning_of(graph, first if is_pinned else None, "b200")
    assert first.startswith("eng10_") and f"engine: {first}\n" in capsys.readouterr().out


@pytest.mark.cudnn
def test_a_script_takes_the_python_engine_that_ran(capsys):
    graph = attention(widths=(128, 128), data_type="BFLOAT16", queries=4096, keys=4096, right_bound=0)
    with pytest.raises(SystemExit, match="does not offer the plan sdpa_fwd_none"):
        planning_of(graph, "sdpa_fwd_none", "h100")
    names = []
    for gpu in ("h100", "b200"):
        pygraph = graphjson.to_pygraph(graph, **load_target(gpu).graph_arguments)
        with posing_as(load_target(gpu)):
            pygraph.create_execution_plans([sys.modules["cudnn"].heur_mode.A])
        offered = map(pygraph.get_plan_name_at_index, range(pygraph.get_execution_plan_count()))
        names.append([name for name in offered if not name.startswith("eng")][-1])
        planning_of(graph, names[-1], gpu)
    assert all(map(is_python_engine, names)) and capsys.readouterr().out.split("engine: ")[1:] == [
        f"{n}\n" for n in names
    ]
