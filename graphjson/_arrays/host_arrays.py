"""Views a caller's array as a NumPy array. PyTorch's tensors are recognized without importing PyTorch."""

import sys
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array, numpy_type
from graphjson._arrays.storage import unpack


def is_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(array: Any) -> Array:
    """Returns the array itself, or a view of a PyTorch tensor's memory, also in the types that NumPy lacks."""
    if not is_torch(array):
        return np.asarray(array)
    torch, tensor = sys.modules["torch"], array.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":  # two values in each byte, so this one is a copy
        pairs = tensor.view(torch.uint8).numpy()
        return unpack(pairs.ravel(), 4).view(numpy_type("FP4_E2M1")).reshape(*pairs.shape[:-1], -1)
    if tensor.is_floating_point() and not hasattr(np, name):
        import ml_dtypes

        bits: Array = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8).numpy()
        return np.asarray(bits.view(getattr(ml_dtypes, name)))
    return np.asarray(tensor)
