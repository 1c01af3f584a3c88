"""Seeded random small graphs of matmuls, norms, pointwise nodes, reductions and layout nodes.

Every function in them is smooth and grows slowly, so on inputs of moderate size a relative tolerance holds.
"""

import random
from math import prod

from graphjson._ir.scalars import Embedded, Float32
from graphjson._ir.strides import packed, row_major
from graphjson._ops.batchnorm import BatchNormInference
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.matmul import Matmul
from graphjson._ops.norm import LayerNorm, RmsNorm
from graphjson._ops.rope import Rope, RopeBackward
from graphjson._ops.traits import per_channel
from tests.backends.codegen.graphs import Sketch, tensor, virtual

_UNARY = ["IDENTITY", "NEG", "ABS", "ERF", "RELU_FWD", "TANH_FWD", "SIGMOID_FWD", "GELU_FWD", "SOFTPLUS_FWD"]
_BINARY = ["ADD", "SUB", "MUL", "MIN", "MAX", "TANH_BWD", "SWISH_BWD"]
_FOLDS = ["ADD", "MIN", "MAX", "AMAX", "AVG", "NORM1", "NORM2"]


def random_graph(seed):
    """A resolved graph of 2 to 8 nodes. Its matmuls and norms have layouts that cuDNN takes."""
    return _Grower(random.Random(seed)).grow()


class _Grower(Sketch):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.data_type = rng, rng.choice(["FLOAT", "FLOAT", "HALF", "BFLOAT16"])
        outer = rng.choices([1, 2, 3], k=rng.choice([1, 2]))
        self.values = [self._input((*outer, rng.choice([1, 5, 8, 16]), rng.choice([3, 8, 8, 16, 24])))]

    def grow(self):
        steps = [self._pointwise] * 4 + [self._matmul, self._norm] * 2
        steps += [self._reduction, self._transpose, self._slice, self._reshape, self._concatenate]
        steps += [self._batchnorm, self._rope]
        size = self.rng.randint(2, 8)
        while len(self.nodes) < size:
            source = self.values[-1] if self.rng.random() < 0.7 else self.rng.choice(self.values)
            if result := self.rng.choice(steps)(source):
                self.values.append(result)
        read = {operand for node in self.nodes for operand in node.inputs.values()}
        for node in self.nodes:
            for result in node.outputs.values():
                result.is_virtual = result in read and self.rng.random() < 0.8
        return self.graph()

    def _strides(self, dim):
        order = list(range(len(dim)))
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        return packed([extent + (self.rng.random() < 0.1) for extent in dim], order)

    def _input(self, dim):
        return tensor(dim, self.data_type, self._strides(dim))

    def _result(self, dim):
        return virtual(self.data_type, dim, self._strides(dim))

    def _plain(self, dim):
        return virtual(self.data_type, dim, row_major(dim))

    def _made_plain(self, source):
        is_plain = source.stride == row_major(source.dim)
        return source if is_plain else self.apply("IDENTITY", source, into=self._plain(source.dim))

    def _thinned(self, dim):
        return tuple(self.rng.choice([1, extent]) for extent in dim)

    def _pointwise(self, x):
        if self.rng.random() < 0.35:
            return self.apply(self.rng.choice(_UNARY), x, into=self._result(x.dim))
        wider = tuple(extent if extent > 1 else self.rng.choice([1, 1, 2]) for extent in x.dim)
        scalar = tensor((1,) * len(x.dim), "DOUBLE", is_pass_by_value=True, scalar=Embedded("DOUBLE", 0.3))
        fitting = [y for y in self.values if y is not x and len(y.dim) == len(x.dim) and _broadcast(x.dim, y.dim)]
        y = self.rng.choice([self._input(self._thinned(wider)), self._input(wider), scalar, *fitting, *fitting])
        operands = self.rng.sample([x, y], 2)
        return self.apply(self.rng.choice(_BINARY), *operands, into=self._result(_broadcast(x.dim, y.dim)))

    def _reduction(self, x):
        return self.fold(self.rng.choice(_FOLDS), x, self._result(self._thinned(x.dim)))

    def _matmul(self, x):
        *batch, rows, inner = x.dim
        if inner % 8 or len(batch) != 1:
            return None
        columns = self.rng.choice([8, 16])
        weights = tensor((*self._thinned(batch), inner, columns), self.data_type)
        return self.add(Matmul(), [self._made_plain(x), weights], self._plain((*batch, rows, columns)))

    def _norm(self, x):
        if x.dim[-1] % 8:
            return None
        features = (1,) * (len(x.dim) - 1) + x.dim[-1:]
        epsilon = tensor((1,) * len(x.dim), is_pass_by_value=True, scalar=Embedded("FLOAT", Float32.of(0.1)))
        scale, bias = (tensor(features, self.data_type) for _ in range(2))
        op = self.rng.choice([LayerNorm, RmsNorm])(forward_phase="INFERENCE")
        ports = {"X": self._made_plain(x), "SCALE": scale, "BIAS": bias, "EPSILON": epsilon}
        return self.add(op, [ports[port] for port in op.inputs.names], self._plain(x.dim))

    def _batchnorm(self, x):
        statistics = [tensor(per_channel(x.dim)) for _ in range(4)]
        return self.add(BatchNormInference(), [x, *statistics], self._result(x.dim))

    def _rope(self, x):
        if len(x.dim) != 4 or x.dim[3] < 2:
            return None
        rotated = self.rng.randrange(2, x.dim[3] + 1, 2)
        op = self.rng.choice([Rope, RopeBackward])(rope_dim=rotated, output_scale=Float32.of(0.5))
        return self.add(op, [x, tensor((x.dim[2] + 1, 1, 1, rotated))], self._result(x.dim))

    def _transpose(self, x):
        permutation = tuple(self.rng.sample(range(len(x.dim)), len(x.dim)))
        return self.add(Transpose(permutation=permutation), [x], self._result([x.dim[axis] for axis in permutation]))

    def _slice(self, x):
        starts = [self.rng.choice([0, self.rng.randrange(extent)]) for extent in x.dim]
        slices = tuple(
            (start, self.rng.choice([n, self.rng.randint(start + 1, n)]))
            for start, n in zip(starts, x.dim, strict=True)
        )
        op = Slice(slices=slices, slice_strides=tuple(self.rng.choices([1, 1, 1, 2], k=len(x.dim))))
        return self.add(op, [x], self._result([len(taken) for taken in op.ranges()]))

    def _reshape(self, x):
        dim, left = [], prod(x.dim)
        for _ in range(self.rng.choice([2, 3])):
            dim.append(self.rng.choice([divisor for divisor in range(1, min(left, 8) + 1) if left % divisor == 0]))
            left //= dim[-1]
        dim.append(left)
        if self.rng.random() < 0.6:
            return self.add(Reshape(reshape_mode="LOGICAL"), [x], self._result(dim))
        stride = packed(dim, self.rng.sample(range(len(dim)), len(dim)))
        return self.add(Reshape(), [self._made_plain(x)], virtual(self.data_type, dim, stride))

    def _concatenate(self, x):
        axis = self.rng.randrange(len(x.dim))

        def with_extent(extent):
            return (*x.dim[:axis], extent, *x.dim[axis + 1 :])

        parts = self.rng.sample([x, x, self._input(x.dim), self._input(with_extent(3))], self.rng.randint(2, 4))
        return self.add(Concatenate(axis=axis), parts, self._result(with_extent(sum(part.dim[axis] for part in parts))))


def _broadcast(first, second):
    fits = all(a == b or 1 in (a, b) for a, b in zip(first, second, strict=True))
    return tuple(map(max, first, second)) if fits else None
