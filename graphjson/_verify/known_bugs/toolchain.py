"""Says which versions of NVRTC and cuDNN a GPU can be used with. `sm` is a compute capability without its dot."""

from graphjson._verify.known_bugs.record import Version, dotted

#: The first NVRTC that compiles for each architecture, where that is later than 12.0.
_FIRST_NVRTC = {100: (12, 8), 103: (12, 9), 107: (13, 4), 110: (13, 0), 120: (12, 8), 121: (12, 9)}
_TURING = 75


def first_nvrtc(sm: int) -> Version:
    return _FIRST_NVRTC.get(sm, (12, 0))


def last_cudnn(sm: int) -> Version | None:
    """Returns the last minor version for a GPU that cuDNN has dropped, as cudnn-frontend states it."""
    return (9, 10) if sm < _TURING else None


def why_nvrtc_unfit(sm: int, nvrtc: Version) -> str | None:
    """Says why this NVRTC cannot compile for the GPU, or returns None."""
    if nvrtc < (first := first_nvrtc(sm)):
        return f"NVRTC {dotted(nvrtc[:2])} is too old for SM{sm}, which needs NVRTC {dotted(first)} or later"
    if sm < _TURING and nvrtc >= (13,):
        return f"NVRTC {dotted(nvrtc[:2])} is too new for SM{sm}, which needs CUDA 12"
    return None


def why_cudnn_unfit(sm: int, cudnn: Version) -> str | None:
    """Says so if this cuDNN has dropped the GPU, or returns None."""
    if (last := last_cudnn(sm)) and cudnn[:2] > last:
        return f"cuDNN {dotted(last)} is the last release for SM{sm} ({'Volta' if sm >= 70 else 'before Volta'})"
    return None
