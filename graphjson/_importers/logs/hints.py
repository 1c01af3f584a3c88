"""Says what a text with no graph is, and how to get a log that has one."""

import re
from dataclasses import dataclass

from graphjson._verify.known_bugs.record import version_text

_FRONTEND_VARIABLES = "CUDNN_FRONTEND_LOG_INFO=1 CUDNN_FRONTEND_LOG_FILE=frontend.log"
_BACKEND_VARIABLES = "CUDNN_LOGLEVEL_DBG=3 CUDNN_LOGDEST_DBG=backend.log"
_BOTH = f"Run the program again with {_FRONTEND_VARIABLES} {_BACKEND_VARIABLES}, and give `extract` both logs."

_BACKEND_VERSION = re.compile(rb"! CuDNN \(v(\d{4,6})")
_FRONTEND_LINE = re.compile(rb"\[cudnn_frontend\] (?!Error:)")
#: A graph's key within quotes that an export has escaped.
_WRAPPED_GRAPH = re.compile(rb'(?:compute_data_type|operationGraph)(?:\\+["u]|""|&#?\w+;|%22)')


@dataclass
class Signs:
    """Collects the marks that the kinds of text leave."""

    has_text: bool = False
    backend_version: int = 0
    has_backend_calls: bool = False
    has_backend_api: bool = False
    has_frontend_lines: bool = False
    has_frontend_builds: bool = False
    has_frontend_calls: bool = False
    has_wrapped_graph: bool = False
    is_hlo: bool = False
    is_stablehlo: bool = False

    @property
    def is_log(self) -> bool:
        return bool(self.backend_version) or self.has_frontend_lines or self.has_wrapped_graph

    def look_at(self, chunk: bytes) -> None:
        self.has_text = self.has_text or bool(chunk.strip())
        if version := _BACKEND_VERSION.search(chunk):
            self.backend_version = int(version[1])
            self.has_backend_calls = self.has_backend_calls or b"I! CuDNN" in chunk
            self.has_backend_api = self.has_backend_api or b"function cudnnBackend" in chunk
        if b"[cudnn_frontend] " in chunk and _FRONTEND_LINE.search(chunk):
            self.has_frontend_lines = True
            self.has_frontend_builds = self.has_frontend_builds or b"_DESCRIPTOR" in chunk or b"Validating" in chunk
            self.has_frontend_calls = self.has_frontend_calls or b"Executing " in chunk
        if b"compute_data_type" in chunk or b"operationGraph" in chunk:
            self.has_wrapped_graph = self.has_wrapped_graph or bool(_WRAPPED_GRAPH.search(chunk))
        self.is_hlo = self.is_hlo or b"HloModule" in chunk
        self.is_stablehlo = self.is_stablehlo or b" = stablehlo." in chunk

    def explain(self) -> list[str]:
        """Returns sentences for the user."""
        if self.has_wrapped_graph:
            return ["It holds a graph, but an export has escaped or split its JSON. Save the log as plain text."]
        if logs := [*filter(None, (self._of_backend_log(), self._of_frontend_log()))]:
            return logs
        if self.is_stablehlo:
            return ['It is StableHLO. Save the module as HLO, with `as_text("hlo")`.']
        if self.is_hlo:
            return ["It is XLA's HLO, with no convolution and no whole call of cuDNN.", _BOTH]
        return ["It is no log of cuDNN or cudnn-frontend." if self.has_text else "It is empty.", _BOTH]

    def _of_backend_log(self) -> str:
        if not self.backend_version:
            return ""
        kind = f"It is the log of cuDNN {version_text(self.backend_version)}"
        if self.backend_version < 90000:
            return f"{kind}, which is too old to log graphs. Use cuDNN 9, or set {_FRONTEND_VARIABLES}."
        if not self.has_backend_calls:
            return f"{kind}, with only warnings and errors. Graphs need CUDNN_LOGLEVEL_DBG=3."
        if not self.has_backend_api:
            return f"{kind}, with no call of the graph API. If it is an excerpt, use the whole log."
        return (
            f"{kind}, but no operation graph was finalized in it. If it is an excerpt, use the whole log. A graph that "
            f"cuDNN refuses earlier is only in the frontend's log: set {_FRONTEND_VARIABLES}."
        )

    def _of_frontend_log(self) -> str:
        if not self.has_frontend_lines:
            return ""
        if self.has_frontend_calls and not self.has_frontend_builds:
            return "It is an excerpt of cudnn-frontend's log in which no graph is built. Use the log from its start."
        return (
            "It is cudnn-frontend's log, so its variables were set, but this frontend wrote no JSON: it is too old, or "
            "the program uses its legacy API, as PyTorch's convolutions do. cuDNN's own log has those graphs: "
            f"set {_BACKEND_VARIABLES}."
        )
