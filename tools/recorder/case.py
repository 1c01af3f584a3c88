"""One graph under construction in cudnn-frontend, with the data of its inputs."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

# The frontend's graphs and tensors are untyped extension objects.
FrontendGraph = Any
FrontendTensor = Any
Axes = Sequence[int]
Recipe = Callable[["Case"], None]

# Axis orders, from outermost to innermost.
NHWC = (0, 2, 3, 1)
BSHD = (0, 2, 1, 3)
COLUMN_MAJOR = (0, 2, 1)

NUMPY_TYPES: dict[str, Any] = {
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
    "HALF": np.float16,
    "BFLOAT16": ml_dtypes.bfloat16,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP8_E4M3": ml_dtypes.float8_e4m3fn,
    "FP8_E5M2": ml_dtypes.float8_e5m2,
    "FP8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def packed(dim: Axes, order: Axes | None = None) -> list[int]:
    """Strides of a gapless layout, row-major unless `order` is given."""
    stride, step = [0] * len(dim), 1
    for axis in reversed(order or range(len(dim))):
        stride[axis], step = step, step * dim[axis]
    return stride


class Case:
    """`device` holds the arguments that tie the frontend's graph to a GPU or to a device profile."""

    def __init__(self, name: str, cudnn: Any, device: dict[str, Any]) -> None:
        self.name, self.cudnn, self.device = name, cudnn, device
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.inputs: list[tuple[FrontendTensor, NDArray[Any]]] = []

    def data_type(self, name: str) -> Any:
        return getattr(self.cudnn.data_type, name)

    def start(
        self, io: str = "HALF", compute: str = "FLOAT", intermediate: str = "FLOAT", **more: Any
    ) -> FrontendGraph:
        bindings = self.cudnn._pybind_module
        # Frontends before 1.27, which write the older formats, have the class under its former name.
        graph_class = getattr(bindings, "backend_graph", None) or bindings.pygraph
        self.io = io
        self.graph = graph_class(
            name=self.name,
            io_data_type=self.data_type(io),
            intermediate_data_type=self.data_type(intermediate),
            compute_data_type=self.data_type(compute),
            **self.device | more,
        )
        return self.graph

    def tensor(
        self,
        name: str,
        dim: Axes,
        order: Axes | None = None,
        dtype: str | None = None,
        data: ArrayLike | None = None,
        stride: Axes | None = None,
        **more: Any,
    ) -> FrontendTensor:
        """An input. `data` has shape `dim`, or is the packed buffer of a ragged tensor; left out, it is drawn."""
        data_type = self.data_type(dtype or "NOT_SET")
        tensor = self.graph._make_tensor(list(dim), stride or packed(dim, order), data_type, name=name, **more)
        values = self.rng.standard_normal(dim) if data is None else np.asarray(data)
        values = values.ravel() if "ragged_offset" in more else values.reshape(dim)
        self.inputs.append((tensor, values.astype(NUMPY_TYPES[dtype or self.io])))
        return tensor

    def host_scalar(self, name: str, value: float, rank: int = 4, dtype: str = "FLOAT") -> FrontendTensor:
        return self.tensor(name, [1] * rank, dtype=dtype, data=[value], is_pass_by_value=True)

    def device_scalar(self, name: str, value: float, rank: int = 4, dtype: str = "FLOAT") -> FrontendTensor:
        return self.tensor(name, [1] * rank, dtype=dtype, data=[value])

    def vector(self, name: str, values: ArrayLike, dtype: str = "INT32", **more: Any) -> FrontendTensor:
        return self.tensor(name, [np.size(values), 1, 1, 1], dtype=dtype, data=values, **more)

    def output(
        self,
        tensor: FrontendTensor,
        name: str,
        dtype: str | None = None,
        dim: Axes | None = None,
        order: Axes | None = None,
    ) -> FrontendTensor:
        tensor.set_output(True).set_name(name)
        tensor._set_data_type(self.data_type(dtype or self.io))
        if dim:
            tensor.set_dim(list(dim)).set_stride(packed(dim, order))
        return tensor
