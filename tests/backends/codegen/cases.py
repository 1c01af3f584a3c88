"""Graphs with inputs, in groups that are each compiled at once."""

from itertools import product
from typing import NamedTuple

import numpy as np

from graphjson._arrays.ragged import packing, strided
from graphjson._arrays.rounding import limits, numpy_type, store
from graphjson._arrays.storage import lay_out
from graphjson._backends.cudnn.codegen.formulas import POINTWISE, REDUCTIONS
from graphjson._backends.cudnn.codegen.limits import ELEMENT_TYPES, exact_type
from graphjson._ir import Graph, Node
from graphjson._ir.dtypes import BITS, INTEGERS
from graphjson._ir.scalars import Constant, Embedded, Float32
from graphjson._ir.strides import channels_last, row_major
from graphjson._ops import batchnorm
from graphjson._ops.convolution import Resample
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8
from graphjson._ops.pointwise import ARITY
from graphjson._ops.rope import Rope, RopeBackward
from graphjson._reference import with_derived
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor, virtual
from tests.backends.codegen.random_graphs import random_graph
from tests.support import fixture_id, fixtures, resolved


class Case(NamedTuple):
    name: str
    graph: Graph
    inputs: dict


def case(name, graph, **given):
    """Inputs that are not given by name are drawn: whole numbers from -9 to 9, others from ±[0.5, 1.5]."""
    rng = np.random.default_rng(0)
    inputs = {t: store(given[t.name], t.data_type) for t in graph.inputs if t.name in given}
    inputs |= {t: array.reshape(t.dim) for t, array in inputs.items() if not t.ragged_offset}
    known = with_derived(graph, inputs)
    for t in graph.inputs:
        if t not in inputs:
            shape = packing(t, known).size if t.ragged_offset else t.dim
            values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
            array = store(rng.integers(-9, 10, shape) if t.data_type in INTEGERS else values, t.data_type)
            # Elements that share an address must agree.
            inputs[t] = array if t.ragged_offset else strided(lay_out(array, t.stride), t.dim, t.stride)
    return Case(name, graph, inputs)


_REALS = [0.0, -0.0, 0.3, -0.3, 0.5, 1, -1, 1.5, 2, -2.5, 3, 7.25, -9, 30, -40, 1000, -1000, np.inf, -np.inf, np.nan]
_PARAMETERS = [
    ("RELU", {"relu_lower_clip": -0.3, "relu_upper_clip": 1.5}),
    ("RELU", {"relu_lower_clip_slope": 0.1}),
    ("RELU", {"relu_lower_clip": 0.5, "relu_upper_clip": 2, "relu_lower_clip_slope": -0.25}),
    ("RELU", {"relu_upper_clip": np.inf, "swish_beta": 3}),
    ("ELU", {"elu_alpha": 0.4}),
    ("SOFTPLUS", {"softplus_beta": 2.5}),
    ("SWISH", {"swish_beta": 1.702}),
]


def modes():
    """Every mode on every pair of awkward values."""
    for data_type in ("FLOAT", "DOUBLE", "HALF", "INT32", "INT64", "UINT8"):
        values = np.array(_REALS)
        if data_type in INTEGERS:
            low, high = limits(data_type)
            values = np.array([0, 1, -1, 2, -2, 3, 7, -7, 30, low, high, high - 1, high // 2 + 2])
        sketch, size = Sketch(), len(values)
        a, b = tensor((size, 1), data_type, name="a"), tensor((1, size), data_type, name="b")
        finite = tensor((size, 1), data_type, name="finite")
        variants = [(mode, {}) for mode in ARITY]
        variants += [(f"{name}_{way}", given) for name, given in _PARAMETERS for way in ("FWD", "BWD")]
        for mode, given in variants:
            if data_type == "INT64" and (given or not POINTWISE[mode].whole):
                continue  # computed in double, whose last digits are whole units here
            # An infinite gradient times a slope that is 0 only in FLOAT has no one right answer.
            is_scaled = mode.endswith("_BWD") and mode != "RELU_BWD"
            operands = [finite if is_scaled else a, b, b][: ARITY[mode]]
            result = real(data_type, (size, size if len(operands) > 1 else 1))
            result.stride, result.name = row_major(result.dim), f"{mode} {given}"
            parameters = {key: Float32.of(value) for key, value in given.items()}
            sketch.apply(mode, *operands, into=result, compute=data_type, axis=0, **parameters)
        yield case(data_type, sketch.graph(), a=values, b=values, finite=np.where(np.isinf(values), 5, values))


def _boundaries(data_type):
    """Every value of a narrow type. For a wide one, each HALF and FP8 value, the ties between them, and the limits."""
    if BITS[data_type] <= 16:
        codes = np.arange(2 ** BITS[data_type] if "BOOLEAN" not in data_type else 2)
        return codes.astype(f"u{numpy_type(data_type).itemsize}").view(numpy_type(data_type))
    whole = [sign * 2**power + near for power in range(63) for sign in (1, -1) for near in (-1, 0, 1)]
    if data_type in INTEGERS:
        return np.array([*whole, 2**63 - 1, -(2**63)])
    exact = np.sort(_boundaries("HALF")[::3].astype(np.float32))
    ties = (exact.view(np.uint32) | 0x1000).view(np.float32)
    neighbours = [np.nextafter(ties, np.float32(limit)) for limit in (np.inf, -np.inf)]
    extremes = [65519, 65520, 2.0**-25, 3 * 2.0**-25, 1e-45, 3.4e38, 2.0**63, -1e30, *_REALS, *whole]
    return np.concatenate([exact, ties, *neighbours, np.float32(extremes)])


def conversions():
    for source in ELEMENT_TYPES:
        with np.errstate(invalid="ignore"):
            values = _boundaries(source)
        sketch, x = Sketch(), tensor(values.shape, source, name="x")
        for target in ELEMENT_TYPES:
            if (source, target) != ("FP8_E5M2", "FP8_E5M2"):  # a copy keeps inf, which rounding would saturate
                sketch.apply("IDENTITY", x, into=tensor(x.dim, target, name=target), compute=exact_type(source))
        yield case(source, sketch.graph(), x=values)


def _sum(x, y, result):
    sketch = Sketch()
    sketch.apply("ADD", x, y, into=result)
    return sketch.graph()


def addressing():
    dim = (2, 3, 8)
    for first, second in product(product(*((1, extent) for extent in dim)), [(2, 3, 8), (2, 1, 1), (1, 3, 1), (8,)]):
        result = tensor(np.broadcast_shapes(first, second))
        yield case(f"{first} + {second}", _sum(tensor(first), tensor(second), result))
    for data_type, size in product(("DOUBLE", "HALF", "INT8", "BOOLEAN"), (1, 3, 16, 4099)):
        yield case(f"{size} {data_type}", _sum(*(tensor((size,), data_type) for _ in range(3))))
    yield case("poorly aligned", _sum(*(tensor((64,), "HALF", alignment=alignment) for alignment in (2, 8, 4))))
    yield case("mixed widths", _sum(tensor((5, 32), "INT8"), tensor((5, 32), "DOUBLE"), tensor((5, 32), "HALF")))
    yield case("rank 8", _sum(tensor((2, 1) * 4), tensor((1, 3) * 4), tensor((2, 3) * 4)))
    yield case("bits with gaps", _sum(*(tensor((5, 3), "BOOLEAN", (step, 2)) for step in (7, 9, 11))))
    layouts = [(24, 8, 1), (1, 2, 6), (8, 16, 1), (40, 12, 1), (33, 11, 1), (48, 16, 2)]
    for source, target in product([*layouts, (0, 8, 1), (1, 1, 1), (3, 1, 0)], layouts[::2]):
        graph = _sum(tensor(dim, stride=source), tensor(dim), tensor(dim, stride=target))
        yield case(f"strides {source} to {target}", graph)
    sketch = Sketch()
    for axis, thin in product(range(3), (dim, (2, 1, 8))):
        index = sketch.apply("GEN_INDEX", tensor(thin), axis=axis)
        sketch.apply("ADD", index, tensor(dim), into=real(stride=channels_last(dim), dim=dim))
    yield case("coordinates", sketch.graph())


def _host_scalar(data_type, scalar=None, dim=(1, 1)):
    return tensor(dim, data_type, is_pass_by_value=True, scalar=scalar)


def scalars():
    held = [
        Embedded("DOUBLE", 0.3),
        Embedded("DOUBLE", 1e300),
        Embedded("INT64", -(2**63)),
        Embedded("INT32", -7),
        Embedded("HALF", Float32.of(1.5)),
        Embedded("FLOAT", Float32("FF800000")),
        Constant("FLOAT", "7FC00000"),
        Constant("BFLOAT16", "3FC0"),
        Constant("DOUBLE", "3FF8000000000001"),
        Constant("INT64", "0020000000000001"),
    ]
    for compute in ("FLOAT", "DOUBLE", "BFLOAT16", "INT32", "INT64"):
        sketch, x = Sketch(), tensor((2, 4), compute)
        operands = [_host_scalar(scalar.data_type, scalar) for scalar in held]
        operands += [_host_scalar(data_type) for data_type in ("HALF", "DOUBLE", "INT64", "INT8", "BYTE_BOOLEAN")]
        operands += [
            _host_scalar("HALF", held[0]),
            _host_scalar("DOUBLE", held[0], (1,)),
            _host_scalar("FLOAT", dim=(1,)),
        ]
        for operand in operands:
            sketch.apply("ADD", x, operand, into=real(compute), compute=compute)
        yield case(compute, sketch.graph())
    sketch = Sketch()
    moved = sketch.add(Transpose(permutation=(1, 0)), [_host_scalar("HALF", held[4])], virtual("HALF"))
    sketch.add(Concatenate(axis=1), [moved, _host_scalar("HALF"), tensor((1, 3), "HALF")], real("HALF"))
    sketch.fold("AVG", _host_scalar("DOUBLE", held[0]), tensor((1, 1)))
    yield case("in layout nodes", sketch.graph())


def reductions():
    awkward = np.resize([1.25, 0, -1, np.nan, 0.75, -0.5, 1], (4, 150))
    awkward[1], awkward[2], awkward[3] = np.nan, 0, np.resize([1.25, -0.75, 0, 1], 150)
    for data_type in ("FLOAT", "HALF", "INT32", "INT64"):
        sketch, x = Sketch(), tensor((4, 150), data_type, name="x")
        for mode in REDUCTIONS:
            sketch.fold(mode, x, tensor((4, 1), data_type, name=mode), data_type)
        whole = np.resize([3, -1, 0, 2**31 - 5, 1, -7, 1], (4, 150))
        yield case(f"modes in {data_type}", sketch.graph(), x=whole if data_type in INTEGERS else awkward)
    dim = (3, 9, 5, 14)
    for stride in (row_major(dim), (1000, 1, 150, 10)):
        sketch, x = Sketch(), tensor(dim, "BFLOAT16", stride)
        for kept in product(*((1, extent) for extent in dim)):
            sketch.fold("AVG", x, real("FLOAT", kept))
        yield case(f"axes of strides {stride}", sketch.graph())
    for dim, kept in [((300_001,), (1,)), ((9000, 3), (1, 3)), ((3, 9000), (3, 1))]:
        sketch = Sketch()
        sketch.fold("NORM2", tensor(dim), tensor(kept))
        yield case(f"{dim} to {kept}", sketch.graph())
    yield case("softmax", softmax())


def softmax():
    sketch, x = Sketch(), tensor((4, 40))
    exp = sketch.apply("EXP", sketch.apply("SUB", x, sketch.fold("MAX", x, virtual(dim=(4, 1)))))
    sketch.apply("DIV", exp, sketch.fold("ADD", exp, virtual(dim=(4, 1))), into=real())
    return sketch.graph()


def _offsets(data_type="INT32", name="offsets", entries=4, **fields):
    return tensor((entries, 1, 1, 1), data_type, name=name, **fields)


def ragged_chain(offsets, multiplier=1, length=5, stride=(0, 8, 16, 1), sketch=None):
    sketch, batch = sketch or Sketch(), offsets.dim[0] - 1
    x, y = (
        tensor((batch, 2, length, 8), "HALF", stride, ragged_offset=offsets, ragged_offset_multiplier=multiplier)
        for _ in range(2)
    )
    biased = sketch.apply("ADD", sketch.apply("MUL", x, y), tensor((1, 2, 1, 8)))
    for axis in range(4):
        biased = sketch.apply("ADD", biased, sketch.apply("GEN_INDEX", x, axis=axis))
    sketch.apply("TANH_BWD", biased, x, into=real("HALF"))
    sketch.apply("CMP_GT", x, y, into=real("BOOLEAN"))
    return sketch.graph()


def ragged():
    tokens = np.array([0, 3, 3, 8])
    for data_type in ("INT32", "INT64"):
        yield case(data_type, ragged_chain(_offsets(data_type)), offsets=tokens * 16)
    yield case("multiplier", ragged_chain(_offsets(), 16), offsets=tokens)
    yield case("gaps and odd starts", ragged_chain(_offsets()), offsets=[3, 40, 200, 215])
    yield case("padded tokens", ragged_chain(_offsets(), 4, stride=(0, 10, 20, 1)), offsets=tokens * 5)
    yield case("heads outermost", ragged_chain(_offsets(), 8, stride=(0, 64, 8, 1)), offsets=tokens)
    yield case("strided offsets", ragged_chain(_offsets(stride=(3, 1, 1, 1)), 16), offsets=tokens)
    yield case("huge length", ragged_chain(_offsets("INT64"), 16, length=2**40), offsets=tokens)
    yield case("no tokens", ragged_chain(_offsets(), 16), offsets=[0, 0, 0, 0])
    outer = _offsets("INT64", "outer", 5)
    nested = ragged_chain(_offsets(ragged_offset=outer, ragged_offset_multiplier=2), 16)
    yield case("nested offsets", nested, outer=[0, 1, 3, 4, 5], offsets=[0, 99, 3, 99, 99, 99, 3, 99, 8, 99])

    sketch = Sketch()
    scale = _host_scalar("INT32", Embedded("INT32", 16), (1, 1, 1, 1))
    computed = sketch.apply("MUL", _offsets(), scale, into=virtual("INT32", (4, 1, 1, 1), (1,) * 4), compute="INT32")
    yield case("computed offsets", ragged_chain(computed, sketch=sketch), offsets=tokens)

    sketch = Sketch()
    per_token = tensor((3, 1, 5, 1), stride=(5, 1, 1, 1), ragged_offset=_offsets())
    sketch.apply("MUL", sketch.apply("NEG", per_token, into=real()), tensor((1, 2, 1, 8)), into=real())
    yield case("tokens that widen", sketch.graph(), offsets=tokens)


def sliced_matmul(columns, step=1):
    sketch = Sketch()
    part = sketch.add(Slice(slices=((0, 2), (2, 6), columns), slice_strides=(1, 1, step)), [tensor((2, 8, 32))])
    sketch.add(Matmul(), [part, tensor((2, 8, 4))], real())
    return sketch.graph()


def layouts():
    logical = Reshape(reshape_mode="LOGICAL")
    for data_type in ("INT64", "DOUBLE", "FP8_E4M3", "BOOLEAN"):
        x = tensor((4, 6, 5), data_type, name="x")
        sketch, values = Sketch(), np.arange(120) % 7 * (2**55 + 1)
        part = sketch.add(Slice(slices=((1, 4), (1, 6), (0, 5)), slice_strides=(2, 3)), [x], virtual(data_type))
        turned = sketch.add(Transpose(permutation=(2, 0, 1)), [part], virtual(data_type))
        sketch.add(logical, [turned], tensor((2, 10), data_type))
        sketch.add(Concatenate(axis=1), [turned, turned], real(data_type))
        yield case(f"chain in {data_type}", sketch.graph(), x=values)
    for stride, dim in product([(24, 4, 1), (32, 4, 1), (1, 2, 12), (0, 4, 1)], [(12, 4), (2, 1, 2, 12)]):
        yield case(f"{stride} as {dim}", one_node(logical, [tensor((2, 6, 4), stride=stride)], real(dim=dim)))
    yield case("view that converts", one_node(Reshape(), [tensor((4, 6), "HALF")], tensor((6, 4), stride=(1, 6))))
    yield case("view with gaps", one_node(Reshape(), [tensor((4, 6), stride=(8, 1))], real(dim=(6, 4), stride=(1, 8))))
    sketch = Sketch()
    turned = sketch.add(Transpose(permutation=(1, 0)), [tensor((4, 6))], virtual(dim=(6, 4), stride=(4, 1)))
    sketch.add(Reshape(), [turned], tensor((3, 8)))
    yield case("view of declared strides", sketch.graph())
    yield case("150 parts", one_node(Concatenate(axis=0), [tensor((1, 2)) for _ in range(150)], real()))
    for columns, step in [((8, 16), 1), ((1, 9), 1), ((0, 16), 2)]:
        yield case(f"matmul of columns {columns} by {step}", sliced_matmul(columns, step))


def _all_ports(op, **inputs):
    outputs = {port: real() for port in op.outputs.names}
    for port, operand in inputs.items():
        operand.name = port
    sketch = Sketch()
    sketch.nodes.append(Node(op, inputs, outputs))
    return sketch.graph()


def expansions():
    dim = (4, 8, 5, 5)

    def channels(ports):
        return {port: tensor((1, 8, 1, 1)) for port in ports.split()}

    def data():
        return tensor(dim, "HALF", channels_last(dim))

    yield case("GENSTATS", _all_ports(batchnorm.GenStats(), X=data()))
    ports = channels("SCALE MEAN INV_VARIANCE")
    yield case("DBN_WEIGHT", _all_ports(batchnorm.BatchNormWeightBackward(), DY=data(), X=data(), **ports))
    ports = channels("SUM SQ_SUM SCALE BIAS PREV_RUNNING_MEAN PREV_RUNNING_VAR")
    ports |= {"EPSILON": _host_scalar("FLOAT", dim=(1,)), "ACCUM_COUNT": _host_scalar("INT64", dim=(1,) * 4)}
    ports["MOMENTUM"] = _host_scalar("DOUBLE", Embedded("DOUBLE", 0.1), (1,) * 5)
    given = {"SUM": np.arange(8) * 100, "SQ_SUM": np.arange(8) ** 2 * 100 + 7, "EPSILON": 1e-5, "ACCUM_COUNT": 100}
    yield case("BN_FINALIZE", _all_ports(batchnorm.BatchNormFinalize(), **ports), **given)
    yield case("MATMUL_FP8", matmul_fp8())
    for kind, rotated in product((Rope, RopeBackward), (0, 4)):
        op = kind(rope_dim=rotated, output_scale=Float32.of(0.7))
        operands = [tensor((2, 3, 5, 10), "HALF", (150, 10, 30, 1)), tensor((7, 1, 1, rotated or 10))]
        yield case(f"{kind.tag} of {rotated}", one_node(op, operands, real("HALF")))


def pooling():
    x = np.random.default_rng(0).uniform(-2, 1, (2, 3, 7, 6))
    x[0, 0, 3, 3] = np.nan
    kinds = [(mode, None) for mode in ("MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING")]
    kinds += [("MAXPOOL", "ZERO_PAD"), ("AVGPOOL_INCLUDE_PADDING", "EDGE_VAL_PAD")]
    geometries = [((3, 2), (2, 1), (2, 0), (1, 1)), ((7, 1), (1, 4), (0, 0), (0, 0))]
    for (mode, padding), geometry in product(kinds, geometries):
        sizes = dict(zip(("window", "stride", "pre_padding", "post_padding"), geometry, strict=True))
        op, source = Resample(resample_mode=mode, padding_mode=padding, **sizes), tensor(x.shape, "HALF", name="x")
        yield case(f"{mode} {padding} {sizes}", one_node(op, [source], real("HALF")), x=x)
    yield case("an Index that nothing reads", resolved("special/resample"))


def matmul_fp8():
    scales = {port: tensor((1, 1, 1, 1)) for port in ("Descale_A", "Descale_B", "Scale_C")}
    return _all_ports(MatmulFp8(), A=tensor((2, 4, 16), "FP8_E4M3"), B=tensor((2, 16, 8), "FP8_E4M3"), **scales)


_GLUE_IN_CORPUS = (
    "pointwise_", "select_", "reduction_", "layout_", "rope", "scalar_",
    "batchnorm_inference", "conv_genstats", "feed_forward_block", "slice_matmul", "names_",
)  # fmt: skip


def corpus():
    for path in fixtures("graphs"):
        if path.stem.startswith(_GLUE_IN_CORPUS):
            graph = resolved(path.stem)
            epsilons = {node["EPSILON"].name: 1e-5 for node in graph.nodes if "EPSILON" in node}
            yield case(path.stem, graph, **epsilons)


def sweep():
    for path in fixtures("sweep"):
        graph = resolved(fixture_id(path))
        offsets = {t.ragged_offset.name: np.array([0, 3, 3, 4]) * t.stride[2] for t in graph.inputs if t.ragged_offset}
        yield case(path.stem, graph, **offsets)


def random_graphs():
    return [case(f"seed {seed}", random_graph(seed)) for seed in range(60)]


GROUPS = (
    modes, conversions, addressing, scalars, reductions, ragged, layouts, expansions, pooling,
    corpus, sweep, random_graphs,
)  # fmt: skip
