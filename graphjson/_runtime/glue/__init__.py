"""What lies between cuDNN's nodes: rewrites into a few simple kinds, and CUDA source for those. Nothing here runs."""

from collections import ChainMap
from collections.abc import Iterable

from graphjson._ops.base import Node
from graphjson._runtime.glue.fusion import fuse
from graphjson._runtime.glue.rewrites import Rewritten, rewrite
from graphjson._runtime.glue.source import NVRTC_OPTIONS, Kernel, write
from graphjson._runtime.glue.statements import statements
from graphjson._runtime.glue.support import refusal
from graphjson._runtime.glue.views import View, base_of
from graphjson._tensor import Tensor

__all__ = ["NVRTC_OPTIONS", "Kernel", "Rewritten", "View", "base_of", "kernels", "refusal", "rewrite"]


def kernels(nodes: Iterable[Node], needed: Iterable[Tensor], views: dict[Tensor, View]) -> list[Kernel]:
    """Kernels that, launched in order, write the nodes' real outputs and the `needed` virtual ones.

    The nodes are from a rewritten graph, in its order, and have no refusal. Each virtual argument needs workspace.
    """
    places = ChainMap({}, views)
    steps = [statement for node in nodes for statement in statements(node, places)]
    return [write(loop, places) for loop in fuse(steps, needed, places)]
