"""Small PyTorch programs, one for each rule by which PyTorch makes a graph. Usage: programs.py NAME ..."""

import ctypes
import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF = {"dtype": torch.bfloat16}
#: PyTorch 2.8 does not choose cuDNN unless it is asked to.
PREFERRED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _step(result):
    result.backward(torch.zeros(result.shape, dtype=result.dtype))


def _heads(heads=4, length=64, width=64, batch=2):
    return torch.zeros(batch, length, heads, width, **HALF).transpose(1, 2).requires_grad_()


def grouped():
    _step(F.scaled_dot_product_attention(_heads(), _heads(2), _heads(2), dropout_p=0.125, enable_gqa=True))


def masked():
    mask = torch.ones(64, 64, dtype=torch.bool)
    F.scaled_dot_product_attention(_heads(), _heads(), _heads(width=32), mask).sum().backward()


def decoding():
    with torch.inference_mode():
        F.scaled_dot_product_attention(_heads(length=1, batch=1), _heads(batch=1), _heads(batch=1))


def fused():
    q, k, v = torch.zeros(1, 64, 3, 4, 64, **HALF, requires_grad=True).permute(2, 0, 3, 1, 4)
    o = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    _step(o.transpose(1, 2).reshape(1, 64, 256))


def packed():
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = torch.zeros(300, 3, 2, 64, **HALF, requires_grad=True).unbind(1)
    offsets = torch.tensor([0, 100, 300], dtype=torch.int32)
    _step(varlen_attn(q, k, v, offsets, offsets, 200, 200))


def convolutions():
    image = torch.zeros(2, 8, 16, 16, **HALF, requires_grad=True)
    _step(nn.Conv2d(8, 16, 3, 2, padding=1, groups=2, **HALF).to(memory_format=torch.channels_last)(image))
    _step(nn.ConvTranspose2d(8, 16, 3, 2, output_padding=1, **HALF)(image))
    _step(nn.Conv1d(8, 16, 3, dilation=2, **HALF)(torch.zeros(1, 20, 8, **HALF).transpose(1, 2)))
    with torch.no_grad():
        nn.Conv3d(2, 4, 1)(torch.zeros(1, 2, 3, 4, 5))
        F.conv2d(image.contiguous(memory_format=torch.channels_last), torch.zeros(16, 8, 1, 1, **HALF))
        F.conv2d(torch.zeros(132)[4:].view(1, 2, 8, 8), torch.zeros(4, 2, 8, 8))


def others():
    """PyTorch gives none of these to cuDNN."""
    with torch.no_grad():
        F.conv2d(torch.zeros(2, 8, 16, 16), torch.zeros(8, 1, 3, 3), groups=8)
        F.scaled_dot_product_attention(*(_heads().float() for _ in "qkv"))
        F.scaled_dot_product_attention(_heads(), _heads(length=1), _heads(length=1))


def other_backends():
    """These differ from cuDNN's operators in their layouts and their diagonals."""
    with torch.device("cpu"):  # in PyTorch 2.8, this import runs operators that need the driver
        from torch.nn.attention.bias import causal_lower_right

    tokens = torch.zeros(7, 2, 64, **HALF, requires_grad=True)
    offsets = torch.tensor([0, 3, 7])
    for backend in PREFERRED[1:3]:
        with sdpa_kernel(backend):
            keys = _heads(length=9)
            _step(F.scaled_dot_product_attention(_heads(length=7), keys, keys, causal_lower_right(7, 9)))
            x = torch.nested.nested_tensor_from_jagged(tokens, offsets, min_seqlen=3, max_seqlen=7).transpose(1, 2)
            _step(F.scaled_dot_product_attention(x, x, x).values())


def watching():
    """Makes calls while the device is busy, and overwrites their input. The third is made to look bad."""
    from graphjson._importers.torch import values

    library, steps = ctypes.CDLL(None), itertools.count(1)
    waits = ctypes.c_int.in_dll(library, "absent_gpu_waits")
    is_busy = ctypes.c_int.in_dll(library, "absent_gpu_is_busy")
    x, w = torch.empty(1, 2, 7, 1), torch.empty(2, 2, 1, 1)
    F.conv2d(x, w)
    # No kernel runs here, so the test decides what the sums and the scans say. Only copies are real.
    values._total = lambda name, tensor: bad if next(steps) == 2 else good
    values.Snapshot._first_bad = lambda self, names: "Y" if "Y" in names else None
    good, bad = torch.tensor(0.0), torch.tensor(torch.nan)
    is_busy.value, before = 1, waits.value
    for step in range(2, 20):
        (ctypes.c_float * 14).from_address(x.data_ptr())[:] = [step] * 14
        F.conv2d(x, w)
    print(f"waits: {waits.value - before}")


def run(names):
    with sdpa_kernel(PREFERRED, set_priority=True):
        for name in names:
            globals()[name]()


if __name__ == "__main__":
    torch.set_default_device("cuda")
    run(sys.argv[1:])
