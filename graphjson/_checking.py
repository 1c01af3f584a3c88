"""The public way to make random inputs, and to check outputs against the reference."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from graphjson._arrays.binding import Key, bind, keys_of
from graphjson._arrays.errors import refuse
from graphjson._arrays.rounding import Array
from graphjson._backends.interface import Options
from graphjson._backends.plan import checked_graph, locating_errors
from graphjson._compare.dumps import Dump, compare_dumps, select_outputs
from graphjson._compare.result import CheckResult, result_of
from graphjson._debug.trial import Judging, require_backend, run_trial
from graphjson._diagnostics import printable
from graphjson._inputs import random_inputs as generation
from graphjson._inputs.index_checks import review_inputs
from graphjson._ir import Graph
from graphjson._verify import Checked


def random_inputs(graph: Graph, given: Mapping[Any, Any] | None = None, *, seed: int = 0) -> dict[str, Array]:
    """Makes inputs that suit a graph, as `graphjson run` does.

    Args:
        graph: The graph.
        given: Some of the inputs, by name, uid or tensor. The random ones agree with their lengths and offsets.
        seed: The same seed gives the same inputs.

    Returns:
        A NumPy array for every input, by its name where that is unique and otherwise by its decimal uid.

    Raises:
        GraphError: The graph is invalid, a given input does not fit, or no random values would suit the graph.
    """
    checked = checked_graph(graph)
    resolved = checked.require()
    with locating_errors(checked):
        arrays = generation.random_inputs(resolved, bind(resolved, checked.rekeyed(given)), seed)
    keys = keys_of(resolved)
    return {keys[tensor]: array.copy() for tensor, array in arrays.items()}


def compare(
    graph: Graph,
    got: Mapping[Any, Any],
    expected: Mapping[Any, Any] | None = None,
    *,
    inputs: Mapping[Any, Any] | None = None,
    sample: bool = False,
    only: Iterable[Any] | None = None,
    trust_inputs: bool = False,
) -> CheckResult:
    """Compares outputs from anywhere with the reference, or with other outputs, as `graphjson compare` does.

    Args:
        graph: The graph that the outputs are meant to be of.
        got: NumPy arrays or PyTorch tensors by name, uid or tensor. They may include the inputs.
        expected: The outputs to compare them with. By default, the reference computes those.
        inputs: The inputs. The reference needs all of them, here or in `got`.
        sample: Whether the reference computes only about one row in 64 of attention, matmuls and convolutions.
        only: The outputs to judge, by name, uid or tensor. By default, every output has to be there and be judged.
        trust_inputs: Whether to take backward attention's O and Stats and a norm's saved statistics as they are given,
            as under context parallelism. By default, they have to be those of the forward pass.

    Returns:
        The verdict. A mismatch raises nothing: use `assert result` or `result.assert_matches()`.

    Raises:
        GraphError: The graph is invalid, the reference cannot run it, or an array is missing or does not fit.
    """
    checked = checked_graph(graph)
    given = {"expected": expected, "inputs": inputs}
    others = (None if arrays is None else Dump(name, checked.rekeyed(arrays)) for name, arrays in given.items())
    outputs = Dump("got", checked.rekeyed(got))
    with locating_errors(checked):
        comparisons, findings, remarks = compare_dumps(
            checked.require(), outputs, *others, sample=sample, only=_rekeyed(checked, only), trust_inputs=trust_inputs
        )
    return result_of(comparisons, [*map(str, checked.place(findings)), *remarks])


def check(
    graph: Graph,
    inputs: Mapping[Any, Any] | None = None,
    *,
    seed: int = 0,
    sample: bool = False,
    split: bool | None = None,
    only: Iterable[Any] | None = None,
    trust_inputs: bool = False,
) -> CheckResult:
    """Runs a graph on cuDNN and compares its outputs with the reference, as `graphjson run --check` does.

    Args:
        graph: The graph.
        inputs: Some or all of the inputs, by name, uid or tensor. The others are random.
        seed: The seed of the random inputs.
        sample: As for `compare`.
        split: False gives cuDNN the graph as it is written, known bugs included: use it when you suspect cuDNN. True
            lets graphjson rewrite the graph. So does None, but a pass that does not clear cuDNN then warns.
        only: As for `compare`.
        trust_inputs: As for `compare`.

    Returns:
        The verdict. A mismatch raises nothing: use `assert result` or `result.assert_matches()`.

    Raises:
        GraphError: The graph is invalid, a backend cannot run it, or an input does not fit.
        RuntimeError: cuDNN or the GPU is missing, or failed.
    """
    checked, notes = checked_graph(graph), list[str]()
    resolved, given = checked.require(), checked.rekeyed(inputs)
    with locating_errors(checked):
        wanted = select_outputs(resolved, _rekeyed(checked, only))
        require_backend(resolved, "cudnn", is_judged=True)
        bound = bind(resolved, given)
        arrays = generation.random_inputs(resolved, bound, seed, remark=notes.append)
        refuse(findings := review_inputs(resolved, arrays, given, is_launched=True))
        judging = Judging(sample, wanted, untrusted=() if trust_inputs else bound, tries_padding=True)
        trial = run_trial(resolved, arrays, Options(split=split is None or split), judging)
        found = trial.verdict()
    if split is None and found and found.departures:  # `assert check(graph)` never prints the verdict that says this
        advice = "Pass split=False to test the graph as it is written, or split=True to accept this."
        message = f"the outputs match, but this does not clear cuDNN: {'; '.join(found.departures)}. {advice}"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
    return replace(found, notes=(*found.notes, *map(str, checked.place(findings)), *notes, *trial.known_bugs))


def _rekeyed(checked: Checked, only: Iterable[Any] | None) -> list[Key] | None:
    return None if only is None else list(checked.rekeyed(dict.fromkeys([only] if isinstance(only, Key) else only)))
