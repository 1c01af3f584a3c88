"""graphjson explain"""

import argparse

from graphjson._cli import CLEAN, UsageError
from graphjson._diagnostics import Rule, closest, did_you_mean, quote
from graphjson._diagnostics.rules import catalogue, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", metavar="CODE", help="a rule's code, such as GJ301, or its name")


def main(arguments: argparse.Namespace) -> int:
    print(page(find_rule(arguments.code)), end="")
    return CLEAN


def find_rule(word: str) -> Rule:
    rules = {key.upper(): rule for rule in catalogue().values() for key in (rule.code, rule.name)}
    if (rule := rules.get(word.strip().upper())) is None:
        names = [rule.name for rule in rules.values()]
        raise UsageError(f"there is no rule {quote(word)}{did_you_mean(closest(word, names))}")
    return rule
