"""What lies between cuDNN's nodes: rewrites into a few simple kinds, and CUDA source for those. Nothing here runs."""

from collections import ChainMap
from collections.abc import Iterable

from graphjson._backends.cudnn.codegen.emit_cuda import NVRTC_OPTIONS, Kernel, write
from graphjson._backends.cudnn.codegen.fusion import fuse
from graphjson._backends.cudnn.codegen.loop_ir import statements
from graphjson._backends.cudnn.codegen.support import refusal
from graphjson._backends.cudnn.codegen.views import View, base_of
from graphjson._ir import Node, Tensor

__all__ = ["NVRTC_OPTIONS", "Kernel", "View", "base_of", "kernels", "refusal"]


def kernels(nodes: Iterable[Node], needed: Iterable[Tensor], views: dict[Tensor, View]) -> list[Kernel]:
    """Kernels that, launched in order, write the nodes' real outputs and the `needed` virtual ones.

    The nodes are from a rewritten graph, in its order, and have no refusal. Each virtual argument needs workspace.
    """
    places = ChainMap({}, views)
    steps = [statement for node in nodes for statement in statements(node, places)]
    return [write(loop, places) for loop in fuse(steps, needed, places)]
