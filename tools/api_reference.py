"""Writes the API reference from the docstrings of the public names."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import graphjson
from graphjson._builder.node_methods import NodeMethods
from graphjson._builder.pointwise_methods import PointwiseMethods

_NOTICE = "<!-- Generated from the docstrings by `make generate`. -->"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_ALIASES = {
    "DataTypeLike": "A `DataType`, or a type object of NumPy, PyTorch or cudnn-frontend.",
    "Layout": "One of these names, or a list of the axes from the outermost to the innermost:",
    "Scalar": "A `Constant` or an `Embedded`.",
}
_NODE_METHODS = {name for base in (NodeMethods, PointwiseMethods) for name in vars(base) if not name.startswith("_")}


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
    entries = [_entry("##", name, getattr(graphjson.Graph, name)) for name in sorted(_NODE_METHODS)]
    counts = Counter(line for entry in entries for line in entry.splitlines() if line.startswith("- `"))
    # A name that some method takes without describing it, as `add` takes `a`, has no one meaning.
    signatures = (inspect.signature(getattr(graphjson.Graph, name)).parameters for name in sorted(_NODE_METHODS))
    bare = {key for keys, entry in zip(signatures, entries, strict=True) for key in keys if f"- `{key}`" not in entry}
    usual: dict[str, str] = {}
    for line, count in counts.most_common():
        if count > 1 and line.split("`")[1] not in bare:
            usual.setdefault(line.split(":")[0], line)
    shared = sorted(usual.values())
    own = ("\n".join(line for line in entry.splitlines() if line not in shared) for entry in entries)
    return _page(
        "# Node methods",
        "Each of these methods of [`Graph`](api.md#graph) adds a node, and returns its result or a tuple of results. "
        "[The builder](builder.md) gives the rules that they share.",
        "## Shared parameters",
        "These have the same meaning in every method that does not describe them itself.",
        "\n".join(shared),
        *(re.sub(r"\n\n\*\*Arguments:\*\*\n(?!\n- )", "", entry) for entry in own),
    )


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
        kept = (each for each in inspect.signature(value).parameters.values() if each.name != "self")
        parts.append(f"`{name}{inspect.Signature([each.replace(annotation=each.empty) for each in kept])}`")
    return "\n\n".join([*parts, _markdown(value)])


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
