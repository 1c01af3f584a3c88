"""Rewrites and generated kernels give the reference's results."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from graphjson import _reference as reference
from graphjson._arrays.rounding import is_floating, numpy_type
from graphjson._backends.cudnn.codegen.nvrtc import compile_kernel
from graphjson._ir import label
from graphjson._verify import check_graph
from tests.backends.codegen import cases
from tests.backends.codegen.launching import GpuLibrary, HostLibrary, Program, by_uid, one_program

pytestmark = [
    pytest.mark.parametrize("group", cases.GROUPS, ids=lambda group: group.__name__),
    pytest.mark.filterwarnings("ignore:invalid value encountered in cast"),  # signalling NaNs are among the inputs
]


@cache
def prepared(group):
    return [(case, Program(case.graph), reference.execute(case.graph, case.inputs)) for case in group()]


def kernels_of(group):
    return [kernel for _, program, _ in prepared(group) for kernel in program.kernels]


def tolerances(group, graph, tensor, wanted):
    """Conversions and single sums are exact. A mode is held to each element's size, and a graph to its largest's."""
    if group in (cases.conversions, cases.addressing, cases.scalars):
        return 0, 0
    rounded = graph.tensors if group is cases.random_graphs else [tensor]
    epsilon = max(float(ml_dtypes.finfo(numpy_type(t.data_type)).eps) for t in rounded)
    # A narrow type may round the other way; FLOAT and DOUBLE show the math library's own error.
    relative = epsilon if epsilon > 1e-6 else 16 * epsilon
    if group is cases.modes:
        return relative, min(epsilon**2, 1e-14)
    return relative, relative * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)


def assert_equal_to_reference(group, run):
    faults = []
    for case, program, expected in prepared(group):
        got = run(program, case.inputs)
        assert got.keys() == expected.keys()
        for tensor, wanted in expected.items():
            actual = got[tensor]
            wrong = actual != wanted
            if is_floating(tensor.data_type):
                actual, wanted = actual.astype(float), wanted.astype(float)
                wrong = ~np.isclose(actual, wanted, *tolerances(group, case.graph, tensor, wanted), equal_nan=True)
            if wrong.any():
                place = f"{case.name}, {label(tensor)} at {np.argwhere(wrong)[:3].tolist()}"
                faults.append(f"{place}: {actual[wrong][:3]} is not {wanted[wrong][:3]}")
    assert not faults, "\n".join(faults)


def test_rewritten_graphs_are_valid_and_equal_on_the_reference(group):
    def run(program, inputs):
        graph, origins = program.rewritten.graph, program.rewritten.origins
        assert check_graph(graph).is_valid, check_graph(graph).diagnostics()
        assert {origins[node] for node in graph.nodes} == set(program.original.nodes)
        return by_uid(program.original, reference.execute(graph, by_uid(graph, inputs)))

    assert_equal_to_reference(group, run)


@pytest.mark.parametrize("library_type", [HostLibrary, pytest.param(GpuLibrary, marks=pytest.mark.gpu)])
def test_kernels_equal_the_reference(group, library_type):
    library = library_type(kernels_of(group))

    assert_equal_to_reference(group, lambda program, inputs: program.run(library, inputs))


@pytest.mark.cudnn
def test_kernels_compile_for_the_h100(group):
    source, names = one_program(kernels_of(group))

    cubin = compile_kernel(source, 90)

    assert names
    assert all(f".text.{name}\0".encode() in cubin for name in names.values())
