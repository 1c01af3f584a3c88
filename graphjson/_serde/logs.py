"""Tells cheaply whether a file is a log with a graph in it."""

import json
import re

_GRAPH = r'\{\s*\\?"(?:context\\?":\s*\{\s*\\?"compute_data_type|cudnnVersion)'


def encoding_of(head: bytes) -> str:
    return "utf-8" if head.startswith(b"\0") else json.detect_encoding(head)  # log rotation leaves zero bytes


def first_graph_line(data: bytes) -> int | None:
    """Returns the line of the first graph that follows other text."""
    text = data.decode(encoding_of(data), "replace")
    match = re.compile(_GRAPH).search(text, len(text) - len(text.lstrip()) + 1)
    return match and text.count("\n", 0, match.start()) + 1
