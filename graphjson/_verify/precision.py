"""Warns of a 16-bit model whose FLOAT intermediates make every product run in FLOAT."""

from collections.abc import Iterator

from graphjson._diagnostics import Finding, abridged, listing
from graphjson._diagnostics.rules import shapes
from graphjson._ir import Graph, Node, Role, Tensor, Uses, connected, element_count, label, report

_MOST_NAMED = 8


def check_widened_weights(graph: Graph) -> Iterator[Finding]:
    """Gives one finding for all the 16-bit weights that meet an operand which is FLOAT only by default."""
    products = [node for node in graph.nodes if node.op.is_contraction and not node.op.is_attention]
    if not products or graph.context.intermediate_data_type != "FLOAT":
        return
    weights: dict[Tensor, Node] = {}
    uses = Uses(graph.nodes)
    for node in products:
        data = [tensor for port, tensor in connected(node, Role.DATA) if port in node.inputs]
        if len(products) == 1 and all(other.op.is_elementwise for other in uses.backward_slice(data)[0]):
            continue  # cuDNN fuses such a prologue into its product
        if any(tensor.data_type == "FLOAT" and _is_intermediate(tensor, uses) for tensor in data):
            for _, tensor in connected(node, Role.WEIGHT):
                while (view := uses.producer(tensor)) and view.op.is_view:
                    tensor = view["X"]
                if tensor.data_type in ("HALF", "BFLOAT16") and not uses.producer(tensor):
                    weights.setdefault(tensor, node)
    if weights:
        first, node = next(iter(weights.items()))
        names, size = listing(abridged(list(map(label, weights)), _MOST_NAMED)), 4 * sum(map(element_count, weights))
        message = (
            "its other operand is a FLOAT intermediate, so the product runs in FLOAT. At every call, graphjson copies "
            f"the {first.data_type} weights {names} to FLOAT, which writes {size:,} bytes"
        )
        help = f'Set intermediate_data_type="{first.data_type}" on the graph. Sums are still taken in the compute type.'
        yield report(shapes.WIDENED_WEIGHTS, node, "tag", message, help)


def _is_intermediate(tensor: Tensor, uses: Uses) -> bool:
    """Returns whether a node computes the tensor. A mere cast to FLOAT shows that the author wants FLOAT."""
    node = uses.producer(tensor)
    return bool(tensor.is_virtual and node and node.op.mode_name() != "IDENTITY")
