"""Writes the API reference from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import graphjson
from graphjson._builder.node_methods import NodeMethods

_NOTICE = "<!-- Generated from the docstrings by `make generate`. -->"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_ALIASES = {
    "DataTypeLike": "A `DataType`, or a type object of NumPy, PyTorch or cudnn-frontend.",
    "Layout": "One of these names, or a list of the axes from the outermost to the innermost:",
    "Scalar": "A `Constant` or an `Embedded`.",
}
_NODE_METHODS = sorted(name for name in vars(NodeMethods) if not name.startswith("_"))


def api_page() -> str:
    public = {name: getattr(graphjson, name) for name in graphjson.__all__ if name not in ("__version__", "ops")}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    aliases = (_alias(name, value) for name, value in public.items() if name not in functions | classes)
    kinds = ", ".join(f"`{name}`" for name in graphjson.ops.__all__)
    return _page(
        "# Python API",
        "All of these names are in the module `graphjson`, beside `__version__`. The methods of `Graph` that add one "
        "node each have [a page of their own](node-methods.md).",
        "## Functions",
        *(_entry("###", name, function) for name, function in functions.items()),
        *(part for name, value in classes.items() for part in _class(name, value)),
        "## Type aliases",
        "\n".join(aliases),
        "## `ops`",
        _markdown(graphjson.ops),
        f"The classes are {kinds}.",
    )


def node_methods_page() -> str:
    methods = {name: getattr(graphjson.Graph, name) for name in _NODE_METHODS}
    modes = {name: method for name, method in methods.items() if method.__doc__.startswith("POINTWISE")}
    entries = (_entry("###", name, method) for name, method in methods.items() if name not in modes)
    rows = (_mode_row(name, method) for name, method in modes.items())
    return _page(
        "# Node methods",
        "Each of these methods of [`Graph`](api.md#graph) adds a node, and returns its result or a tuple of results. "
        "That page describes `name`, `data_type` and `compute_data_type`, and [The builder](builder.md) gives the "
        "rules that the methods share.",
        "## Node kinds",
        *(re.sub(r"(?<=as\sfor\s)`(\w+)`", r"[`\1`](#\1)", entry) for entry in entries),
        "## Pointwise modes",
        "Each of these adds a POINTWISE node, and also takes `compute_data_type`, `data_type` and `name`. An operand "
        "is a tensor or a number.",
        "\n".join(["| Method | Mode | Returns |", "|---|---|---|", *rows]),
    )


def _mode_row(name: str, method: Any) -> str:
    summary, _, arguments = _markdown(method).partition("**Arguments:**")
    mode, _, result = " ".join(summary.split()).removeprefix("POINTWISE ").partition(": Returns ")
    call = re.sub(r"(, \*)?, compute_data_type.*", ")", _signature(name, method))
    cell = "<br>".join([result, *re.findall(r"^- (.*)", arguments, re.MULTILINE)])
    return f"| `{call}` | {mode} | {cell} |"


def _page(title: str, *parts: str) -> str:
    return "\n\n".join(filter(None, (title, _NOTICE, *parts))) + "\n"


def _class(name: str, value: type) -> Iterator[str]:
    yield _entry("##", name, value)
    inherited = {member for base in (Exception, float, tuple) for member in dir(base)}
    for member in ("__call__", *(member for member in dir(value) if not member.startswith("_"))):
        found = inspect.getattr_static(value, member, None)
        if isinstance(found, property | classmethod) or inspect.isfunction(found):
            is_listed = member not in inherited and not (value is graphjson.Graph and member in _NODE_METHODS)
            if is_listed and inspect.getdoc(getattr(value, member)):
                yield _entry("###", f"{name}.{member}", getattr(value, member))


def _entry(level: str, name: str, value: Any) -> str:
    parts = [f"{level} `{name}`"]
    if inspect.isroutine(value) or value is graphjson.Graph:
        parts.append(f"`{_signature(name, value)}`")
    return "\n\n".join([*parts, _markdown(value)])


def _signature(name: str, value: Any) -> str:
    kept = (each for each in inspect.signature(value).parameters.values() if each.name != "self")
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in kept])}"


def _markdown(value: object) -> str:
    def section(match: re.Match[str]) -> str:
        items = [" ".join(item.split()) for item in re.split(r"\n(?=    \S)", match[2].rstrip())]
        if match[1] == "Returns":
            return f"**Returns:** {' '.join(items)}\n"
        bullets = "".join("- `{}`: {}\n".format(*item.split(": ", 1)) for item in items)
        return f"**{match[1].replace('Args', 'Arguments')}:**\n\n{bullets}"

    return _SECTION.sub(section, inspect.getdoc(value) or "").strip()


def _alias(name: str, value: object) -> str:
    literals = [each for each in (value, *get_args(value)) if get_origin(each) is Literal and name != "DataTypeLike"]
    choices = ", ".join(f'`"{choice}"`' for each in literals for choice in get_args(each))
    return " ".join(filter(None, (f"- `{name}`:", _ALIASES.get(name, "One of"), choices and f"{choices}.")))
