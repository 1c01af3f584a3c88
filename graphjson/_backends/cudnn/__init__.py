"""The cuDNN backend: a small compiler whose steps are cuDNN plans and generated kernels.

Only this package imports `cuda` and `cudnn`, and its modules do so late, so that they load without the gpu extra.
"""
