"""Compiles a graph into a program of cuDNN plans and generated kernels. It needs no GPU."""
