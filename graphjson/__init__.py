"""Round-trip, validate and execute the graph JSON that NVIDIA's cudnn-frontend writes."""

from graphjson._api import dump, dumps, load, loads, validate
from graphjson._builder.graph import Graph
from graphjson._diagnostics import Diagnostic, GraphError
from graphjson._ops.base import Node
from graphjson._tensor import Tensor
from graphjson._version import __version__

__all__ = [
    "Diagnostic",
    "Graph",
    "GraphError",
    "Node",
    "Tensor",
    "__version__",
    "dump",
    "dumps",
    "load",
    "loads",
    "validate",
]
