"""The reference backend: each node kind's mathematics in NumPy, in float64 or exact integers."""

# Importing a module of kernels registers them.
from graphjson._reference import attention, block_scale, convolution, elementwise, layout, matmul, norm  # noqa: F401
from graphjson._reference.executor import evaluate, execute, refusals, support_by_tag, with_derived

__all__ = ["evaluate", "execute", "refusals", "support_by_tag", "with_derived"]
