"""The rule catalogue: every module of this package declares the rules of one area."""

import importlib
import re

from graphjson._diagnostics import Rule

_PART = r"(?m)^@(\w+)\n"


def catalogue() -> dict[str, Rule]:
    """Returns every rule, by code and in the order of the codes."""
    import pkgutil  # every command imports this package, and few list it

    areas = [importlib.import_module(f"{__name__}.{area.name}") for area in pkgutil.iter_modules(__path__)]
    rules = [value for area in areas for value in vars(area).values() if isinstance(value, Rule)]
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}


def page(rule: Rule) -> str:
    """Returns a rule's page, in Markdown that also reads well in a terminal."""
    return f"## {rule.code} {rule.name} ({rule.severity})\n\n{rule.reason}\n\nNext step: {rule.help}\n"


def examples() -> dict[str, str]:
    """Returns the Markdown that follows each rule's page, by code. examples.toml describes its own notation."""
    import pkgutil
    import tomllib  # only `explain` pays for it

    data = tomllib.loads((pkgutil.get_data(__name__, "examples.toml") or b"").decode())
    shown = {}
    for code, program in data["examples"].items():
        while re.search(_PART, program):
            program = re.sub(_PART, lambda part: data["parts"][part[1]], program)
        imports = "".join(f"{line}\n" for name, line in data["imports"].items() if re.search(rf"\b{name}\.", program))
        good = "".join(re.findall(r"(?m)^\+ (.*\n)", program))
        bad = re.sub(r"(?m)^\+ .*\n", "", program)
        bad = re.sub(r"(?m)^- (.*?)(?:  # (.*))?$", lambda line: f"{line[1]}  # bad: {line[2] or ''}".rstrip(": "), bad)
        shown[code] = f"\nExample:\n\n```python\n{imports}\n{bad}```\n\nUse instead:\n\n```python\n{good}```\n"
    return shown
