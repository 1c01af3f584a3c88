"""What a JSON parser drops without a word: the earlier values of a repeated key, and numbers beyond a double."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from graphjson._diagnostics import Finding, JsonPath, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir.graph import NEWEST_FRONTEND
from graphjson._serde.models import ENVELOPE_KEYS

_PLAIN_KEYS = ENVELOPE_KEYS | {"$schema"}


def lost_in_parsing(text: str, value: Any) -> list[Finding]:
    if _accounts_for_every_colon(text, value):
        return []
    return list(_search(json.loads(text, object_pairs_hook=tuple), ()))


def _accounts_for_every_colon(text: str, document: Any) -> bool:
    """A quick proof that no key is repeated, for an ordinary document. Its models refuse the large numbers.

    Each key has a colon, and the only others are in strings. A repeated key leaves one unaccounted for.
    """
    try:
        if document["cudnn_frontend_version"] > NEWEST_FRONTEND or not _PLAIN_KEYS.issuperset(document):
            return False
        context, nodes, tensors = document["context"], document["nodes"], document["tensors"]
        objects = [document, context, *nodes, *tensors]
        names = "".join([document.get("$schema", ""), *map(dict.get, objects, repeat("name"), repeat(""))])
        objects += map(dict.get, nodes, repeat("inputs"))
        objects += map(dict.get, nodes, repeat("outputs"))
        objects += filter(None, map(dict.get, tensors, repeat("pass_by_value")))
        colons = sum(map(dict.__len__, objects)) + names.count(":")
    except (KeyError, TypeError):
        return False
    has_escaped_colon = "\\" in text and ("\\u003a" in text or "\\u003A" in text)
    return colons == text.count(":") and not has_escaped_colon


def _search(value: object, path: JsonPath) -> Iterator[Finding]:
    """Objects come as tuples of pairs."""
    if isinstance(value, tuple):
        members = dict(value)
        if len(members) < len(value):
            for key, times in Counter(key for key, _ in value).items():
                if times > 1:
                    yield structure.DUPLICATE_KEY.at(None, (*path, key), f"the key {quote(key)} appears {times} times")
        for key, member in members.items():
            yield from _search(member, (*path, key))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _search(member, (*path, index))
    elif isinstance(value, float) and not math.isfinite(value):
        yield structure.WRONG_VALUE.at(None, path, "the number is too large for a double")
