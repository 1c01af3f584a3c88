"""Says why a subgraph gets no plan. cuDNN gives a call stack for each engine that it tried, which becomes a line."""

import re

_ENGINE_HEADING = re.compile(r'^\{"engineId".*$', re.MULTILINE)
_INNERMOST_REASON = re.compile(r"CUDNN_STATUS_\w+; Reason: (.*?)(?: at: .*)?$", re.MULTILINE)
_LIFTING_VERSION = re.compile(r"(?:requires|starting|since|version <|needs)[^.]*?(9\.\d+)", re.IGNORECASE)
_OTHER_GPU = re.compile(r"FORT_NATIVE_1|cannot run on device|is_cutlass_sm7x")
_CONDITION = re.compile(r"[(=]|^!|^Unsupported node")
#: What an engine says of its own settings or of being the wrong engine, which tells nothing about the graph.
_BESIDE_THE_POINT = re.compile(r"knob|the chosen engine does not|NOT_INITIALIZED == status|initBackends", re.IGNORECASE)
_WRAPPING = re.compile(
    r"^\[cudnn_frontend\] Error:|^detail::\S+ failed with message:|,? (and code|cudnn_status): \w+"
    r"|^CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: cudnnFinalize Failed(?=\w)"
)
_MOST_REASONS = 3
_LONGEST_REASON = 160

ONLY_ON_A_GPU = "the cuBLASLt engine can only be asked on a GPU"
NO_ENGINE = "no engine takes it"

# What cuDNN's less telling messages mean.
_GLOSSES = {
    "COMPILATION_FAILED": "its generated kernel does not compile",
    "OPERATIONGRAPH_DESCRIPTOR: cudnnFinalize Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED": NO_ENGINE,
    "finalize(reduction_descriptor": "no engine has this reduction mode",
    "No suitable implementation": "no implementation of attention takes this form",
    "create_cublas_handle": ONLY_ON_A_GPU,
    "is_NHWC": "the layout must be channels-last",
    "isNSpatialC_ordered_fullyPacked": "the layout must be packed and channels-last",
    "isColumnReduction": "only rows, columns or everything can be reduced",
    "mmaNodeCount == 0": "without a matmul or convolution, only pointwise nodes are fused",
}


class Refusal(Exception):
    """A subgraph gets no plan. Unless a subclass says otherwise, the message is cuDNN's own reason."""


class Inexpressible(Refusal):
    """The frontend's Python API cannot set the port or the attribute `key` of the node at `index`."""

    def __init__(self, index: int, key: str, reason: str) -> None:
        super().__init__(reason)
        self.index, self.key = index, key


def _readable(reason: str) -> str:
    for sign, gloss in _GLOSSES.items():
        if sign in reason:
            return gloss
    line = " ".join(_WRAPPING.sub("", reason).split()).rstrip(".") or reason
    return line if len(line) <= _LONGEST_REASON else line[:_LONGEST_REASON] + "…"


def _rank(reason: str) -> int:
    """Ranks sentences before C++ conditions, and those before the reasons of engines meant for another GPU."""
    return 2 if _OTHER_GPU.search(reason) else 1 if _CONDITION.search(reason) else 0


def condense(message: str) -> str:
    summary, *engines = _ENGINE_HEADING.split(message)
    found = [_readable(match[1]) for engine in engines if (match := _INNERMOST_REASON.search(engine))]
    if not found:
        return NO_ENGINE if summary.startswith("No valid engine configs") else _readable(summary)
    if not (found := [reason for reason in found if not _BESIDE_THE_POINT.search(reason)]):
        return NO_ENGINE
    best = min(map(_rank, found))
    reasons = dict.fromkeys(reason for reason in found if _rank(reason) == best)
    return "; ".join(list(reasons)[:_MOST_REASONS])


def lifting_version(reason: str) -> str | None:
    """Returns the version of cuDNN that a refusal asks for, if it names one."""
    match = _LIFTING_VERSION.search(reason)
    return match[1] if match else None
