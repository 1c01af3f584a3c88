"""Writes calls on cudnn-frontend as Python. Values become literals, so that no text of a document turns into code."""

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from itertools import count

from graphjson._backends.cudnn.frontend.calls import Callback, Enumerator, FrontendCall, SetterCalls
from graphjson._backends.cudnn.frontend.lowering import Lowering
from graphjson._ir import Tensor

_WIDTH = 116
_RESERVED = frozenset({"graph", "options", "defaults", "cudnn", "os", "dict", "float", "slice", *keyword.kwlist})
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,24}")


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


def call_lines(head: str, positional: Sequence[object] = (), keywords: Mapping[str, object] | None = None) -> list[str]:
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


def _chain(subject: str, calls: Mapping[str, object]) -> list[str]:
    """Returns the lines that call each of a subject's setters with its one argument."""
    lines = [subject]
    for method, value in calls.items():
        step = f".{method}({literal(value)})"
        if lines[-1] != subject and len(lines[-1] + step) > _WIDTH:
            lines.append(subject)
        lines[-1] += step
    return lines


def source_of(lowering: Lowering) -> list[str]:
    """Returns the lines that make `graph`, a `cudnn.pygraph`, with the constructor's arguments in `options`."""
    if document := lowering.document:
        return [
            "graph = cudnn.pygraph(**options)",
            "# The Python methods cannot set all of this graph's ports and attributes.",
            "graph.deserialize(",
            *(f"    {literal(document[start : start + 100])}" for start in range(0, len(document), 100)),
            ")",
        ]
    printer = _Printer()
    context = {key: printer.argument(value) for key, value in lowering.context.items()}
    defaults = call_lines("defaults = dict", (), context)
    return [*defaults, "graph = cudnn.pygraph(**{**defaults, **options})", "", *printer.lines(lowering.calls)]


class _Printer:
    """Gives each tensor and each callback a variable of its own."""

    def __init__(self) -> None:
        self._variables: dict[Tensor, Code] = {}
        self._taken = set(_RESERVED)

    def lines(self, calls: Sequence[FrontendCall]) -> list[str]:
        lines: list[str] = []
        is_after_node = False
        for each in calls:
            if isinstance(each, SetterCalls):
                setters = {setter: self.argument(value) for setter, value in each.arguments.items()}
                lines += _chain(self._variables[each.tensor], setters)
                continue
            lines += [""] * is_after_node
            is_after_node = each.method not in ("tensor", "tensor_scalar")
            keywords = {}
            for key, value in each.keywords.items():
                keywords[key] = self._define(key, value, lines) if isinstance(value, Callback) else self.argument(value)
            operands = list(map(self.argument, each.operands))
            targets = ", ".join(self._bind(tensor, port) if tensor else "_" for port, tensor in each.results.items())
            lines += call_lines(f"{targets} = graph.{each.method}", operands, keywords)
        return lines

    def argument(self, value: object) -> object:
        """Returns an argument as `literal` takes it."""
        match value:
            case Tensor():
                return self._variables[value]
            case list() | tuple():
                return type(value)(map(self.argument, value))
            case Enumerator():  # its words come from graphjson's declarations
                # The frontend exports no name for a flipped filter.
                module = "cudnn._pybind_module" if value.enumeration == "convolution_mode" else "cudnn"
                return Code(f"{module}.{value.enumeration}.{value.name}")
        return value

    def _define(self, key: str, callback: Callback, lines: list[str]) -> Code:
        """Appends a function to the lines, and returns its name."""
        name = self._fresh(key)
        parameters = ["graph", *(self._bind(tensor, port) for port, tensor in callback.parameters.items())]
        body, result = [*filter(None, self.lines(callback.body))], self._variables[callback.result]
        if callback.saved:  # for the backward callback
            lines.append(f"{(saved := self._fresh('saved'))} = {{}}")
            for tensor in callback.saved:
                variable = self._variables[tensor]
                self._variables[tensor] = Code(f'{saved}["{variable}"]')
                body.append(f"{self._variables[tensor]} = {variable}")
        body.append(f"return {result}")
        lines += [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]
        return name

    def _bind(self, tensor: Tensor, port: str) -> Code:
        """Names a tensor's variable after the tensor if its name is a plain word, and otherwise after its port."""
        stem = tensor.name if _PLAIN_NAME.fullmatch(tensor.name) else port.lower()
        self._variables[tensor] = self._fresh(f"input_{stem}" if stem.isdigit() else stem)
        return self._variables[tensor]

    def _fresh(self, stem: str) -> Code:
        name = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in self._taken)
        self._taken.add(name)
        return Code(name)
