"""Each tensor's tolerance, which follows from the roundings that lead to it. Inputs are exact.

A matmul rounds to its operands' type only if one of them is computed. In FP8, its accumulator counts as BFLOAT16.
"""

from collections.abc import Iterator

from graphjson._ir import DataType, Graph, Node, Tensor, type_of
from graphjson._ir.dtypes import BITS
from graphjson._reference.bounds import operand_type

_TOLERANCES = {"HALF": 2e-3, "BFLOAT16": 1e-2, "FP8_E4M3": 8e-2, "FP8_E5M2": 8e-2, "FP4_E2M1": 8e-2}
_OF_FLOAT, _OF_TF32 = 1e-4, 1e-3


def tolerances(graph: Graph) -> dict[Tensor, float]:
    """Returns the tolerance of each tensor that a node of the resolved graph computes."""
    found: dict[Tensor, float] = {}
    for node in graph.nodes:
        inherited = [found[tensor] for tensor in node.inputs.values() if tensor in found]
        inner = [_TOLERANCES.get(data_type, 0) for data_type in _inner_types(graph, node, bool(inherited))]
        least = max([_OF_TF32 if node.op.is_contraction else _OF_FLOAT, *inherited, *inner])
        found |= {tensor: max(least, _TOLERANCES.get(type_of(tensor), 0)) for tensor in node.outputs.values()}
    return found


def _inner_types(graph: Graph, node: Node, has_computed_operand: bool) -> Iterator[DataType]:
    """Yields the types that a kernel rounds to on its way from the operands to the results."""
    if not node.op.is_data_movement and "compute_data_type" in vars(node.op):
        yield node.op.own_compute_type() or graph.context.compute_data_type or "FLOAT"
    if not node.op.is_contraction or (narrowest := operand_type(node)) is None:
        return
    if node.op.is_attention:  # for P and dS
        yield narrowest
    elif BITS[narrowest] <= 8:  # tensor cores keep fewer bits of an FP8 sum than FLOAT has
        yield "BFLOAT16"
    elif has_computed_operand or node.op.is_convolution:  # Winograd's transforms are rounded too
        yield narrowest
