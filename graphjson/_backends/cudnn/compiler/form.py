"""Holds one equivalent form of a root op while legalization edits it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphjson._backends.cudnn.codegen import View
from graphjson._backends.cudnn.codegen.views import copy_node
from graphjson._ir import DataType, Dims, Graph, Node, Op, Rewriter, Role, Tensor, connected, type_of
from graphjson._ir.strides import row_major, same_layout
from graphjson._ir.tensor import DEFAULT_ALIGNMENT


class Form(Rewriter):
    """Holds a copy of a root op, `node`, in a graph of its own with the nodes that convert its operands."""

    def __init__(self, root: Node, views: dict[Tensor, View]) -> None:
        self.root, self.node, self.views = root, replace(root), views
        super().__init__(Graph([self.node]))
        #: What each added node does, for the list of steps.
        self.purposes: dict[Node, str] = {}

    def alias(self, tensor: Tensor, start: int = 0, **changes: Any) -> Tensor:
        """Returns another description of the tensor's memory, and adds it to `views`."""
        alias = replace(tensor, uid=None, is_virtual=True, **changes)
        view = self.views.get(tensor, View(tensor, 0))
        self.views[alias] = View(view.base, view.offset + start)
        return alias

    def redescribe(self, port: str, **changes: Any) -> None:
        self.set_port(self.node, port, self.alias(self.node[port], **changes))

    def compute(self, op: Op, data_type: DataType, *operands: Tensor) -> Tensor:
        dim = operands[0].dim
        result = Tensor(dim, row_major(dim), data_type, is_virtual=True)
        node = Node(op, dict(zip(op.inputs.names, operands, strict=False)), {"OUT_0": result})
        self.insert_before(self.node, node)
        self.purposes[node] = "computes plain offsets and lengths"
        return result

    def convert(self, port: str, data_type: DataType | None = None, stride: Dims = ()) -> None:
        """Puts a copy on the port, unless its tensor is aligned, and of this type and layout, already."""
        tensor = self.node[port]
        data_type, stride = data_type or type_of(tensor), stride or tensor.stride
        is_alike = data_type == tensor.data_type and same_layout(tensor.dim, stride, tensor.stride)
        if tensor.is_pass_by_value or (is_alike and tensor.alignment >= DEFAULT_ALIGNMENT):
            return
        copy = replace(
            tensor, uid=None, is_virtual=True, data_type=data_type, stride=stride, alignment=DEFAULT_ALIGNMENT
        )
        self.substitute(port, copy, copy)

    def substitute(self, port: str, operand: Tensor, copy: Tensor, purpose: str = "") -> None:
        """Puts `operand` on the port. The values pass through `copy`, which is the operand or a view of it."""
        tensor = self.node[port]
        self.set_port(self.node, port, operand)
        source, target = (tensor, copy) if port in self.node.inputs else (copy, tensor)
        node = copy_node(source, target)
        (self.insert_before if source is tensor else self.insert_after)(self.node, node)
        is_cast = source.data_type != target.data_type
        change = f"from {source.data_type} to {target.data_type}" if is_cast else f"to stride {list(target.stride)}"
        peers = (other for other, t in connected(self.root, Role.DATA, Role.WEIGHT) if t.data_type == copy.data_type)
        if is_cast and (peer := next(peers, None)):
            change += f" to match {peer}"
        self.purposes[node] = purpose or f"{'converts' if is_cast else 'copies'} {port} {change}"


Edit = Callable[[Form], None]
