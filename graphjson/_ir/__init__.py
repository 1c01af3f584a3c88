"""The intermediate representation: tensors, ops, nodes and graphs. It knows nothing of JSON or NumPy.

The names that nearly every module needs can be imported from here.
"""

from graphjson._ir.dtypes import DataType
from graphjson._ir.graph import Context, Graph
from graphjson._ir.node import Findings, Node, connected, has, operand, present, report, shaped, tensors_of, title
from graphjson._ir.op import Inferred, Op
from graphjson._ir.ports import Port, Ports, Role
from graphjson._ir.rewriter import Rewriter
from graphjson._ir.strides import Dims
from graphjson._ir.tensor import Tensor, element_count, label, type_of
from graphjson._ir.uses import Uses

__all__ = [
    "Context", "DataType", "Dims", "Findings", "Graph", "Inferred", "Node", "Op", "Port", "Ports", "Rewriter", "Role",
    "Tensor", "Uses", "connected", "element_count", "has", "label", "operand", "present", "report", "shaped",
    "tensors_of", "title", "type_of",
]  # fmt: skip
