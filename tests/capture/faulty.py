"""Runs a script on a PyTorch whose backward attention goes wrong. Usage: faulty.py FACTOR CALL SCRIPT

On rank 1, or with no ranks, the kernel's call of that number multiplies head 2 of dK by the factor.
"""

import itertools
import os
import runpy
import sys
import warnings

import torch

factor, wrong_call, *sys.argv = sys.argv[1:]
calls = itertools.count(1)


def backward(do, q, k, v, o, stats, dropout_p, is_causal, *, attn_mask=None, scale=None):
    assert not is_causal and attn_mask is None
    scale, dtype = scale or q.size(-1) ** -0.5, q.dtype
    do, q, k, v, o = (each.float() for each in (do, q, k, v, o))
    p = (q @ k.mT * scale - stats[..., None]).exp()
    ds = p * (do @ v.mT - (do * o).sum(-1, keepdim=True)) * scale
    gradients = ds @ k, ds.mT @ q, p.mT @ do
    if next(calls) == int(wrong_call) and os.environ.get("RANK", "1") == "1":
        gradients[1][:, 2] *= float(factor)
    return tuple(each.to(dtype) for each in gradients)


with warnings.catch_warnings(action="ignore"):
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", backward, "CPU")
runpy.run_path(sys.argv[0], run_name="__main__")
