"""Whatever the prefixes, and however processes interleave or are cut off, no outcome is a wrong one."""

import json
import random
import re
from functools import cache

import pytest

from graphjson._importers.logs.census import Census
from graphjson._importers.logs.outcome import combined
from graphjson._importers.logs.scanner import Scanner
from tests.importers.logs.support import extract, whole
from tests.support import FIXTURES, document

#: The last ones found faults in longer runs.
SEEDS = [*range(20), 159, 581, 632, 1084, 1531, 2216, 2981, 4117, 4216, 6085, 6148, 10531]
#: How launchers and clusters name the process of a rank.
NAMES = [
    "[rank{0}]:", "{0}:", "10.0.0.{0}:", "gpu-1-{0}:", "[0:{0}]", "[{0}/3]", "[pod/job-0-{0}/main]", "[1,{0}]<stderr>:",
    "(Worker pid=41{0}7, ip=10.1.{0}.2)", "web-{0}  |", "node{1} {2}:",
]  # fmt: skip
#: What changes from line to line, given the time in microseconds and the number of the line.
CLOCKS = [
    lambda us, _: "",
    lambda us, _: f"2026-03-01 10:{us // 60_000_000:02}:{us // 10**6 % 60:02},{us // 1000 % 1000:03} INFO ",
    lambda us, _: f"2026-03-01T10:{us // 60_000_000:02}:{us // 10**6 % 60:02}.{us % 10**6:06}Z ",
    lambda us, _: f"Mar  1 10:{us // 60_000_000:02}:{us // 10**6 % 60:02} ",
    lambda us, _: f"{1772359200000 + us // 1000} ",
    lambda us, _: f"\x5fbk;t={1772359200000 + us // 1000}\a",
    lambda us, number: f"{number:6}\t[{us / 1e6:10.4f}] ",
    lambda us, number: f"id={random.Random(number).getrandbits(48):x} ",
]


@cache
def backend(name):
    """Returns a recorded log with a few of its entries of each kind that says nothing of an outcome."""
    entries = whole(name).split("\n\n\n")
    telling = re.compile(r"Finalize|_checks|LastError|DestroyDescriptor.*\n.*OPERATIONGRAPH")
    start = next(index for index, entry in enumerate(entries) if "GraphVisualize" in entry)
    kept = entries[:3] + [entry for entry in entries[start:] if telling.search(entry[:200])]
    return "".join(f"{entry}\n\n\n" for entry in kept).splitlines()


@cache
def frontend(name):
    if name == "refused":
        lines = whole("refused.frontend").splitlines()
    else:
        lines = (FIXTURES / f"logs/{name}.log").read_text().splitlines()[: 977 if "pytorch" in name else None]
    return [line for line in lines if not re.match(r" {8}|\S+ (INFO)?:? {5}", line)]


LOGS = {
    backend: ["built", "refused", "not-compiled", "no-pattern", "callback"],
    frontend: ["refused", "jax-0.11", "pytorch-2.11", "frontend-1.35.1"],
}


def outcomes(lines, chunk_lines=10**6):
    census = Census("int32", lambda diagnostics: None)
    pieces = ("\n".join([*lines[at : at + chunk_lines], ""]).encode() for at in range(0, len(lines), chunk_lines))
    Scanner(census, "log").scan(pieces)
    merged = {key: combined(list(entry.outcomes.values())) for key, entry in census.entries.items()}
    return {key: (outcome.error or outcome.stage, outcome.engine) for key, outcome in merged.items()}


@cache
def truth(kind, name):
    return outcomes(kind(name))


@cache
def with_same_ids(kind, name):
    return [re.sub(r"(Process|Thread)=\d+", r"\1=1", line) for line in kind(name)]


def shared_log(rng, kind, prefix):
    """Returns the lines of a few processes as one log, and the true outcome of each graph."""
    names = rng.sample(LOGS[kind], rng.choice([1, 2, 2, 3]))
    # Processes in containers of their own may have the same id.
    has_same_ids = rng.random() < 0.5 and prefix(0, 0, 0) != prefix(1, 0, 0)
    logs = (with_same_ids(kind, name) if has_same_ids else kind(name) for name in names)
    waiting = {rank: log[::-1] for rank, log in enumerate(logs)}
    burst, pace = rng.choice([1, 5, 100, 3000]), rng.choice([3, 300, 5000, 40_000])
    lines, time = [], rng.randrange(10**8)
    while waiting:
        rank = rng.choice(list(waiting))
        for _ in range(min(rng.randint(1, burst), len(waiting[rank]))):
            time += rng.randrange(pace)
            lines.append(prefix(rank, time, len(lines)) + waiting[rank].pop())
        waiting = {rank: rest for rank, rest in waiting.items() if rest}
    return lines, {key: value for name in names for key, value in truth(kind, name).items()}


def usual_prefix(rng):
    name, clock, is_name_first = rng.choice(NAMES), rng.choice(CLOCKS), rng.random() < 0.5

    def prefix(rank, time, number):
        parts = [f"{name.format(rank, rank // 2, rank % 2)} ", clock(time, number)]
        return "".join(parts if is_name_first else parts[::-1])

    return prefix


def any_prefix(rng):
    """Joins names, clocks, cycles and noise at random. It may leave the processes with no name."""
    period = rng.choice([2, 7, 60])
    words = [
        lambda rank, time, number: rank,
        lambda rank, time, number: "abc"[rank] + "-x" * rank,
        lambda rank, time, number: rank % 2,
        lambda rank, time, number: time // 10**period if period < 9 else time,
        lambda rank, time, number: time // 1000 % period,
        lambda rank, time, number: number % period,
        lambda rank, time, number: number // 500,
        lambda rank, time, number: random.Random(number).choice(["INFO", "WARNING", "a b", ""]),
        lambda rank, time, number: f"{time}{rank}",
    ]
    chosen = [(word, rng.choice(":.,- /|") + rng.choice(["", " "])) for word in rng.sample(words, rng.randint(0, 4))]
    return lambda *line: "".join(f"{word(*line)}{separator}" for word, separator in chosen)


def assert_none_wrong(found, true):
    for key, (outcome, engine) in found.items():
        true_outcome, true_engine = true[key]
        is_success = true_outcome in ("built", "ran")
        assert outcome in ("", "built", true_outcome) if is_success else outcome not in ("built", "ran")
        # A plan may be named otherwise when it is loaded again to be run.
        assert engine.partition("_")[0] in ("", true_engine.partition("_")[0])


@pytest.mark.parametrize("kind", LOGS)
def test_the_recorded_logs_have_outcomes(kind):
    found = [outcome[:22] for name in LOGS[kind] for outcome, _ in truth(kind, name).values()]
    failures = ["No valid engine config", "CUDNN_STATUS_INTERNAL_", "CUDNN_STATUS_NOT_SUPPO"]
    assert found == (["built", *failures, "built"] if kind is backend else [failures[0], *["ran"] * 5])


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("seed", SEEDS)
def test_usual_prefixes_give_the_true_outcomes(seed, kind):
    rng = random.Random(seed)
    lines, true = shared_log(rng, kind, usual_prefix(rng))
    assert outcomes(lines, rng.choice([1500, 10**6])) == true


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_prefix_and_no_cut_gives_a_wrong_outcome(seed, kind):
    rng = random.Random(seed)
    lines, true = shared_log(rng, kind, rng.choice([usual_prefix, any_prefix, any_prefix])(rng))
    end = rng.randrange(len(lines))
    for kept in (lines, [*lines[:end], lines[end][: rng.randint(0, len(lines[end]))]]):
        found = outcomes(kept, rng.choice([1500, 10**6]))
        assert_none_wrong(found, true)


@pytest.mark.parametrize("name", ["built", "callback"])
def test_a_good_log_that_ends_at_any_entry_has_no_failure(name):
    lines = backend(name)
    ends = [index for index, line in enumerate(lines) if "Process=" in line and "CfgVis" not in lines[index - 3]]
    for end in ends:
        assert_none_wrong(outcomes(lines[: end + 1]), truth(backend, name))


def test_a_log_that_ends_between_two_engines_says_so(tmp_path):
    text = whole("not-compiled")
    record = extract(tmp_path, text[: text.index("cudnnGetErrorString", text.index("E! CuDNN"))]).record()
    assert "outcome" not in record and "so far: CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED" in record["notes"][-1]


STEPS = {
    "engines": "||| ===   HEURISTICS QUERY ALL OK   == |||",
    "plan": "CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR : eng1, numeric_notes:[]",
    "loading": "||| ===  DESERIALIZE PLAN WITH HANDLE   == |||",
    "other plan": "CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR : eng2, numeric_notes:[]",
    "call": "INFO: Executing gid 7",
    "other launch": "INFO: Executing eng2...",
    "no engines": "ERROR: No valid engine configs returned from heuristics.",
    "passed on": "ERROR: heuristics_status at /graph_interface.h:1",
    "bad plan": "ERROR: CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: cudnnFinalize Descriptor Failed. ",
    "no plans": 'ERROR: No valid execution plans built. ["FAILED"] because (candidate == -1) at /plans.h:1',
    "probe": 'ERROR: Unified SDPA node requires cuDNN 9.13.1. ["GRAPH_NOT_SUPPORTED"] because (old) at /sdpa.h:1',
}


def outcomes_of(steps):
    lines = []
    for step in steps.split(", "):
        if step in STEPS:
            lines.append(f"[cudnn_frontend] {STEPS[step]}")
        else:
            lines += ["[cudnn_frontend] VALIDATING GRAPH", json.dumps(document(step) | {"gid": 7 + len(lines)})]
            lines.append("[cudnn_frontend] VALIDATED ALL OK")
    return list(outcomes(lines).values())


@pytest.mark.parametrize(
    "steps, expected",
    [
        ("sdpa, conv_fprop, engines, plan", ["", ""]),
        ("sdpa, conv_fprop, engines, engines, plan, plan", ["built", "built"]),
        ("sdpa, conv_fprop, no engines, passed on, engines, plan", ["", ""]),
        ("sdpa, engines, conv_fprop, no engines, passed on, plan", ["built", "No valid"]),
        ("sdpa, sdpa, engines, plan, sdpa, conv_fprop, engines, plan", ["built", "built"]),
        ("sdpa, engines, bad plan", [""]),
        ("sdpa, engines, bad plan, plan", ["built"]),
        ("sdpa, engines, bad plan, no plans", ["CUDNN_BA"]),
        ("sdpa, engines, probe", [""]),
    ],
)
def test_a_step_counts_only_if_its_graph_is_certain_and_an_error_only_if_it_is_the_last_word(steps, expected):
    assert [outcome[:8] for outcome, _ in outcomes_of(steps)] == expected


@pytest.mark.parametrize(
    "steps, expected",
    [
        ("loading, other plan, sdpa, engines, plan", [("built", "eng1")]),
        ("sdpa, engines, loading, other plan", [("", "")]),
        ("sdpa, engines, loading, other plan, plan", [("built", "")]),
        ("sdpa, conv_fprop, engines, engines, plan, other plan, call, other launch", [("ran", ""), ("built", "")]),
    ],
)
def test_a_plan_that_may_be_another_graphs_names_no_engine(steps, expected):
    assert outcomes_of(steps) == expected


def test_a_frameworks_error_goes_to_the_graph_of_its_own_rank():
    error = "10.0.0.1: RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
    graphs = [f"10.0.0.{rank}: {json.dumps(document(name))}" for rank, name in [(2, "sdpa"), (1, "conv_fprop")]]
    assert [bool(outcome) for outcome, _ in outcomes([error, *graphs]).values()] == [False, True]


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("seed", [*SEEDS[:10], 1281])
def test_a_log_that_lost_its_start_gives_no_wrong_outcome(seed, kind):
    rng = random.Random(seed)
    lines, true = shared_log(rng, kind, usual_prefix(rng))
    found = outcomes(lines[rng.randrange(len(lines) // 2) :])
    assert_none_wrong(found, true)


def test_json_lines_that_start_with_a_time(tmp_path):
    lines = backend("built") + backend("refused")
    log = "\n".join(json.dumps({"time": 1772359200.5 + at / 3000, "message": line}) for at, line in enumerate(lines))
    assert [row["outcome"].partition(",")[0] for row in extract(tmp_path, log).rows] == ["FAILED", "built eng47"]
