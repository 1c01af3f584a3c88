"""Round-trip, validate and execute the graph JSON that NVIDIA's cudnn-frontend writes."""

import importlib

from graphjson._version import __version__

TYPE_CHECKING = False  # importing `typing` for this would take longer than all the rest
if TYPE_CHECKING:
    from graphjson._api import dump, dumps, load, loads, validate
    from graphjson._backends.cudnn.frontend.pygraph import from_pygraph, to_pygraph
    from graphjson._backends.plan import Plan, compile, run
    from graphjson._builder.graph import Graph
    from graphjson._diagnostics import Diagnostic, GraphError
    from graphjson._ir.op import Node
    from graphjson._ir.tensor import Tensor

__all__ = [
    "Diagnostic",
    "Graph",
    "GraphError",
    "Node",
    "Plan",
    "Tensor",
    "__version__",
    "compile",
    "dump",
    "dumps",
    "from_pygraph",
    "load",
    "loads",
    "run",
    "to_pygraph",
    "validate",
]

#: Names are imported on first use: some need NumPy, and a command must be ready for Ctrl-C before any slow import.
_LATE = {
    **dict.fromkeys(("dump", "dumps", "load", "loads", "validate"), "graphjson._api"),
    **dict.fromkeys(("Diagnostic", "GraphError"), "graphjson._diagnostics"),
    "Graph": "graphjson._builder.graph",
    "Node": "graphjson._ir.op",
    "Tensor": "graphjson._ir.tensor",
    **dict.fromkeys(("Plan", "compile", "run"), "graphjson._backends.plan"),
    **dict.fromkeys(("from_pygraph", "to_pygraph"), "graphjson._backends.cudnn.frontend.pygraph"),
}

if not TYPE_CHECKING:  # type checkers would take any misspelt name for a late one

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'graphjson' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LATE[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
