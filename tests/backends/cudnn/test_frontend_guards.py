"""cudnn-frontend keeps `cudnn.pygraph` off the engines that NVIDIA has measured to be wrong, and graphjson goes round
that layer. So whatever the installed frontend bans, the table of known bugs must ban too.
"""

import ast
import dataclasses
import importlib
import inspect
import itertools
from random import Random

import pytest

import graphjson
from graphjson._backends.cudnn.compiler.engine_choice import ban_on, why_avoided
from graphjson._backends.cudnn.frontend.engine_names import EngineName
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._verify.known_bugs import Stack
from tests.verify.attention_graphs import KEY_SIDE, PACKED, QUERY_SIDE, attention

pytestmark = pytest.mark.cudnn

GUARDS = ("backend_guard", "backend_engine_guard", "backend_plan_guard")
SM_VERSIONS = (80, 86, 89, 90, 100, 103, 107, 110, 120, 121)
GRAPHS, ENGINES, KNOB_VALUES = 800, range(24), range(4)


@pytest.fixture(scope="module")
def cudnn():
    frontend()
    return importlib.import_module("cudnn")


@pytest.fixture(scope="module")
def manifest(cudnn):
    return importlib.import_module("cudnn.engines.manifest")


def guard_modules(manifest):
    named = (getattr(family, guard) for family in manifest.MANIFEST for guard in GUARDS)
    return [importlib.import_module(module) for module in sorted({module for module, _ in filter(None, named)})]


def versions_of_interest(manifest):
    """Each version that a guard names, the one before it, and one that is yet to come."""
    nodes = (node for module in guard_modules(manifest) for node in ast.walk(ast.parse(inspect.getsource(module))))
    named = {n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is int and 90000 < n.value < 10**5}
    return sorted({*named, *(version - (1 if version % 100 else 100) for version in named), 91900, max(named) + 500})


def messages(manifest):
    """The longest fixed piece of each message with which a guard bans something."""
    for module in guard_modules(manifest):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            pieces = [piece.value for piece in getattr(node, "values", ()) if isinstance(piece, ast.Constant)]
            if isinstance(node, ast.JoinedStr) and pieces:
                yield max(pieces, key=len)


def random_attention(random):
    kind = random.choice(["", "", "", "backward", "backward", "fp8", "fp8", "fp8 backward", "mxfp8", "mxfp8 backward"])
    heads, kv_heads = random.choice([(4, 4), (8, 2), (16, 1), (17, 1), (64, 2)])
    sizes = [64, 128, 128, 128, 192, 256] + [72, 96, 200, 512] * ("fp8" not in kind)
    options = {
        "batch": random.choice([1, 3]),
        "heads": heads,
        "kv_heads": kv_heads,
        "queries": random.choice([1, 1, 1, 2, 128]),
        "keys": random.choice([128, 256, 272, 4096]),
        "widths": random.choice([(size := random.choice(sizes), size), (size, 128), (size, random.choice(sizes))]),
        "data_type": random.choice(["HALF", "BFLOAT16"]),
        "right_bound": random.choice([None, None, 0]),
        "left_bound": random.choice([None, None, None, 16]),
        "diagonal_alignment": random.choice(["TOP_LEFT", "BOTTOM_RIGHT"]),
    }
    extra = [port for port in ("SINK_TOKEN", "Bias", "Stats", "Max") if random.random() < 0.2]
    if "mx" not in kind:
        options["paged"] = "backward" not in kind and random.random() < 0.4
        options["ragged"] = random.choice(["", QUERY_SIDE] if options["paged"] else ["", "", PACKED, KEY_SIDE])
        options["padded"] = bool(options["paged"] or options["ragged"] or random.random() < 0.3)
    if "fp8" in kind:
        options["result"] = random.choice(["HALF", "BFLOAT16", "BFLOAT16", "FP8_E4M3"])
    if "backward" in kind:
        options["is_deterministic_algorithm"] = random.random() < 0.3
    else:
        options["implementation"] = random.choice(["COMPOSITE", "UNIFIED"])
    if random.random() < 0.1:
        options["dropout_probability"] = 0.25
    changes = {"Bias": {"data_type": "FLOAT"}} if random.random() < 0.6 else {}
    return attention(kind, extra=" ".join(extra), changes=changes, **options)


def bans_of_frontend(cudnn, manifest, pygraph, facts):
    """Yields the engine that each ban is on, or None for all of them, with the frontend's reason."""
    family = manifest.family_for(pygraph)
    whole, by_engine, by_plan = (getattr(manifest, f"resolve_{guard}")(family) for guard in GUARDS)
    if reason := whole and whole(pygraph, facts):
        yield None, reason
    for engine, reason in (by_engine(pygraph, facts) if by_engine else {}).items():
        yield f"eng{engine}", reason
    # The guard declines cuDNN's own choice of plan wherever it declines any one plan.
    if by_plan and by_plan(pygraph, facts, cudnn.engines.engine_ids.BACKEND_HEURISTIC_ENGINE_ID, None):
        for engine, knob, value in itertools.product(ENGINES, cudnn.knob_type.__members__.values(), KNOB_VALUES):
            if reason := by_plan(pygraph, facts, engine, {knob: value}):
                yield str(EngineName.parse(f"eng{engine} {knob.name}={value}")), reason


def test_the_sweep_knows_every_kind_of_guard_and_every_family_that_has_one(manifest):
    assert [field.name for field in dataclasses.fields(manifest.EngineFamily) if "guard" in field.name] == [*GUARDS]
    guarded = [family.name for family in manifest.MANIFEST if any(getattr(family, guard) for guard in GUARDS)]
    assert guarded == ["frost_sdpa_fwd", "frost_sdpa_bwd"]


def test_graphjson_takes_nothing_that_the_frontend_bans(cudnn, manifest, monkeypatch):
    random, versions, reasons, taken = Random(0), versions_of_interest(manifest), set(), {}
    for _ in range(GRAPHS):
        graph = random_attention(random)
        try:
            pygraph = graphjson.to_pygraph(graph)
        except graphjson.GraphError:
            continue  # the frontend's Python API has no such graph
        facts = manifest.resolve_analyzer(manifest.family_for(pygraph))(pygraph)
        for sm, version in random.sample([*itertools.product(SM_VERSIONS, versions)], 40):
            stack = Stack((9, version % 10000 // 100, version % 100), sm, any_implementation=True)
            with monkeypatch.context() as patch:
                patch.setattr(cudnn, "backend_version", lambda version=version: version)
                on_gpu = dataclasses.replace(facts, device_cc=divmod(sm, 10))
                for engine, reason in bans_of_frontend(cudnn, manifest, pygraph, on_gpu):
                    reasons.add(reason)
                    if not (why_avoided(graph.nodes, stack) or (engine and ban_on(engine, graph.nodes, stack))):
                        taken.setdefault(reason, (stack, engine, graph.nodes[0]))

    assert taken == {}, "add these to the table of known bugs"
    unreached = [piece for piece in messages(manifest) if not any(piece in reason for reason in reasons)]
    assert unreached == [], "no graph of the sweep meets these guards; widen it"
