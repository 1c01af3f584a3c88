"""graphjson explain"""

import argparse

from graphjson._cli import CLEAN, UsageError
from graphjson._diagnostics import Rule, closest, did_you_mean, quote
from graphjson._diagnostics.rules import catalogue, examples, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "code", metavar="CODE", nargs="?", help="a rule's code (GJ301 or 301) or its name; without one, lists the rules"
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.code is None:
        print(*(f"{rule.code}  {rule.severity:7}  {rule.name}" for rule in catalogue().values()), sep="\n")
    else:
        shown = examples()
        print(*(page(rule) + shown.get(rule.code, "") for rule in find_rules(arguments.code)), sep="\n", end="")
    return CLEAN


def find_rules(word: str) -> list[Rule]:
    """Returns the rule with this code or number, or the rules with this name, which two areas may share."""
    rules, key = catalogue().values(), word.strip().upper()
    if not (found := [rule for rule in rules if key in (rule.code, rule.code.removeprefix("GJ"), rule.name.upper())]):
        raise UsageError(f"there is no rule {quote(word)}{did_you_mean(closest(word, (rule.name for rule in rules)))}")
    return found
