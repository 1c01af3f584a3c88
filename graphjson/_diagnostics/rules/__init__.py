"""The rule catalogue: every module of this package declares the rules of one area."""

import importlib
import pkgutil

from graphjson._diagnostics import Rule


def catalogue() -> dict[str, Rule]:
    """Returns every rule, by code and in the order of the codes."""
    areas = [importlib.import_module(f"{__name__}.{area.name}") for area in pkgutil.iter_modules(__path__)]
    rules = [value for area in areas for value in vars(area).values() if isinstance(value, Rule)]
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}


def page(rule: Rule) -> str:
    """Returns a rule's page, in Markdown that also reads well in a terminal."""
    return f"## {rule.code} {rule.name} ({rule.severity})\n\n{rule.reason}\n\nNext step: {rule.help}\n"
