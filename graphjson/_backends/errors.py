"""Defines the failures that lie in the installation or the GPU, and not in the graph."""


class InstallationError(RuntimeError):
    """A library or a GPU is missing. This says nothing about the graph."""


class UnfitForGpu(InstallationError):
    """The libraries work, but this cuDNN or this NVRTC does not support the GPU."""


class ProfileError(ValueError):
    """A target that is neither a shipped profile nor a file that cuDNN reads as one."""


class CudaError(RuntimeError):
    """The GPU, its driver or cuDNN failed while running a plan."""
