"""Holds an amax of attention to the tensor that was written, since the bound on the reference's amax is wide."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from graphjson._arrays.rounding import epsilon, limits, smallest, widen
from graphjson._compare.criterion import blocks
from graphjson._compare.output import Output
from graphjson._compare.verdict import Comparison
from graphjson._ir import Tensor
from graphjson._reference.kernels import amax


def wrong_amaxes(outputs: list[Output], found: Mapping[Tensor, Comparison]) -> Iterator[Comparison]:
    """Yields a new verdict for each amax that matched the reference's, but that its tensor does not bear out."""
    by_tensor = {output.tensor: output for output in outputs}
    for tensor, output in by_tensor.items():
        if not (output.root and output.root[0].op.is_attention and output.is_direct):
            continue
        node, port = output.root
        held, scale = node.outputs.get(f"Amax_{port}"), node.inputs.get(f"Scale_{port}")
        if held is None or held not in by_tensor or not found[held].matches:
            continue
        if not found[tensor].matches or (scale and not output.known.get(scale, 0)):
            if found[held].error > epsilon("BFLOAT16"):
                yield replace(
                    found[held], inconclusive=f"only a matching {found[tensor].name} can bear it out", details=()
                )
            continue
        factor, data_type = abs(float(output.known[scale].item())) if scale else 1, output.limit.data_type
        largest = max(amax(widen(each.got[index])) for each in output.scores for index in blocks(each.got.shape))
        claimed = float(by_tensor[held].got.item())
        slack = (epsilon(data_type) / 2 + epsilon("BFLOAT16")) * largest + smallest(data_type)
        if abs(min(claimed * factor, limits(data_type)[1]) - largest) > slack:
            words = f"{claimed:.6g}, but the largest magnitude in {found[tensor].name} is {largest / factor:.6g}"
            yield replace(found[held], regions=(((0, 1),) * len(held.dim),), descriptions=(words,), details=())
