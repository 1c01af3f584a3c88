"""Generates CUDA source for the pointwise nodes, reductions and copies that do not go to cuDNN."""

from collections import ChainMap
from collections.abc import Iterable

from graphjson._backends.cudnn.codegen.emit_cuda import Kernel, KernelWriter
from graphjson._backends.cudnn.codegen.fusion import fuse
from graphjson._backends.cudnn.codegen.limits import why_no_kernel
from graphjson._backends.cudnn.codegen.loop_ir import statements
from graphjson._backends.cudnn.codegen.views import View, base_of
from graphjson._ir import Node, Tensor

__all__ = ["Kernel", "View", "base_of", "kernels", "why_no_kernel"]


def kernels(nodes: Iterable[Node], needed: Iterable[Tensor], views: dict[Tensor, View]) -> list[Kernel]:
    """Returns kernels that, launched in order, write the nodes' real outputs and the `needed` virtual ones.

    The nodes are in order, and their views are placed. Each virtual argument needs workspace.
    """
    places = ChainMap({}, views)
    steps = [statement for node in nodes for statement in statements(node, places)]
    return [KernelWriter(loop, places).kernel() for loop in fuse(steps, needed, places)]
