"""The reference backend: each node kind's mathematics in NumPy, in float64 or exact integers."""

from graphjson._interpreter import attention, block_scale, convolution, elementwise, layout, matmul, norm
from graphjson._interpreter.executor import evaluate, execute, host_form, operands, refusals, support, with_derived

__all__ = [
    "attention",
    "block_scale",
    "convolution",
    "elementwise",
    "evaluate",
    "execute",
    "host_form",
    "layout",
    "matmul",
    "norm",
    "operands",
    "refusals",
    "support",
    "with_derived",
]
