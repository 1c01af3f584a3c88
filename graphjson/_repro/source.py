"""Writes Python source. Values become literals, so that no text from a document can turn into code."""

import math
from collections.abc import Mapping, Sequence

_WIDTH = 116


class Code(str):
    """An expression that is written as it is."""


def literal(value: object) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        text = repr(value)  # it escapes whatever is not printable
        return text if '"' in value or "'" in value else f'"{text[1:-1]}"'
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    assert value is None or isinstance(value, int | slice), value
    return repr(value)


def call(head: str, positional: Sequence[object] = (), keywords: Mapping[str, object] | None = None) -> list[str]:
    """Returns the lines of `head(arguments)`, wrapped between arguments."""
    arguments = [*map(literal, positional), *(f"{key}={literal(value)}" for key, value in (keywords or {}).items())]
    if len(line := f"{head}({', '.join(arguments)})") <= _WIDTH:
        return [line]
    lines = ["   "]
    for argument in arguments:
        if lines[-1].strip() and len(lines[-1]) + len(argument) + 2 > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {argument},"
    return [f"{head}(", *lines, ")"]


def chain(subject: str, calls: Mapping[str, object]) -> list[str]:
    """Returns the lines that call each of a subject's setters with its one argument."""
    lines = [subject]
    for method, value in calls.items():
        step = f".{method}({literal(value)})"
        if lines[-1] != subject and len(lines[-1] + step) > _WIDTH:
            lines.append(subject)
        lines[-1] += step
    return lines
