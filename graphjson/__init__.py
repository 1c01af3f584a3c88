"""Round-trip, validate and execute the graph JSON that NVIDIA's cudnn-frontend writes."""

import importlib

from graphjson._os import old_pickles as _old_pickles  # noqa: F401
from graphjson._version import __version__

TYPE_CHECKING = False  # importing `typing` for this would take longer than all the rest
if TYPE_CHECKING:
    from graphjson import ops
    from graphjson._api import dump, dumps, load, loads, validate
    from graphjson._attention_checking import AttentionResult, compare_attention
    from graphjson._backends.cudnn.frontend.pygraph import from_pygraph, to_pygraph
    from graphjson._backends.cudnn.launch.dlpack import GpuArray
    from graphjson._backends.plan import Backend, Plan, compile, run
    from graphjson._builder.graph import Graph
    from graphjson._capture.session import Captured, capture
    from graphjson._checking import check, compare, random_inputs
    from graphjson._compare import Comparison
    from graphjson._compare.result import CheckResult
    from graphjson._debug.reduce.api import cut
    from graphjson._debug.support import Verdict, support
    from graphjson._diagnostics import Diagnostic, GraphError, Severity
    from graphjson._ir import Context, DataType, Node, Tensor
    from graphjson._ir.dtypes import DataTypeLike, Reordering
    from graphjson._ir.layouts import Layout
    from graphjson._ir.scalars import Constant, Embedded, Float32, Scalar
    from graphjson._serde.document import OffsetType

__all__ = [
    "AttentionResult", "Backend", "Captured", "CheckResult", "Comparison", "Constant", "Context", "DataType",
    "DataTypeLike", "Diagnostic", "Embedded", "Float32", "GpuArray", "Graph", "GraphError", "Layout", "Node",
    "OffsetType", "Plan", "Reordering", "Scalar", "Severity", "Tensor", "Verdict", "__version__", "capture", "check",
    "compare", "compare_attention", "compile", "cut", "dump", "dumps", "from_pygraph", "load", "loads", "ops",
    "random_inputs", "run", "support", "to_pygraph", "validate",
]  # fmt: skip

#: Names are imported on first use: some need NumPy, and a command must be ready for Ctrl-C before any slow import.
_HOMES = {
    "_api": "dump dumps load loads validate",
    "_attention_checking": "AttentionResult compare_attention",
    "_backends.cudnn.frontend.pygraph": "from_pygraph to_pygraph",
    "_backends.cudnn.launch.dlpack": "GpuArray",
    "_debug.support": "Verdict support",
    "_backends.plan": "Backend Plan compile run",
    "_builder.graph": "Graph",
    "_checking": "check compare random_inputs",
    "_compare.result": "CheckResult",
    "_diagnostics": "Diagnostic GraphError Severity",
    "_ir": "Context DataType Node Tensor",
    "_ir.dtypes": "DataTypeLike Reordering",
    "_ir.layouts": "Layout",
    "_ir.scalars": "Constant Embedded Float32 Scalar",
    "_debug.reduce.api": "cut",
    "_capture.session": "Captured capture",
    "_serde.document": "OffsetType",
    "_compare": "Comparison",
}

if not TYPE_CHECKING:  # type checkers would take any misspelt name for a late one

    def __getattr__(name: str) -> object:
        if name == "ops":
            return importlib.import_module("graphjson.ops")
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(f"graphjson.{home}"), name))
        raise AttributeError(f"module 'graphjson' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
