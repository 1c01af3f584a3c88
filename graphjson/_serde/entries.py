"""Validates a document's entries one by one, and restates Pydantic's errors in the document's terms."""

import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import ErrorDetails, ValidationError

from graphjson._diagnostics import Finding, JsonPath, closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir import Tensor, label
from graphjson._ir.graph import NEWEST_FRONTEND
from graphjson._ir.scalars import Float32
from graphjson._ops import KINDS
from graphjson._ops.attention.steps import ARGUMENTS, STEP_KEYS
from graphjson._serde.json_text import TOO_LARGE
from graphjson._serde.models import SIDES, Entry, Model, OpaqueEntry, TensorEntry, node_model

_UNKNOWN_RULES = (structure.UNKNOWN_KEY, structure.UNKNOWN_PORT, structure.UNKNOWN_NAME)
#: These replace a tensor's values that only a newer frontend knows.
_PLACEHOLDERS = {"data_type": None, "reordering_type": "NONE"}
_SCALAR_KEYS = {"pass_by_value": ("index", "value"), "compile_time_constant_value": ("type", "raw")}
_HEX_FLOATS = r"relu_.*|.*_(beta|alpha)|attn_scale_value|dropout_probability|output_scale|rescale_threshold"
_EXPECTED = {
    "int_type": "an integer", "float_type": "a number", "bool_type": "true or false",
    "string_type": "a string", "list_type": "an array", "tuple_type": "an array", "dict_type": "an object",
    "model_attributes_type": "an object", "string_pattern_mismatch": "hex digits for every bit of its type",
    "string_too_long": "hex digits for every bit of its type", "too_short": "longer", "too_long": "shorter",
    "greater_than_equal": "at least {ge}", "less_than_equal": "at most {le}", "less_than": "below {lt}",
    "union_tag_invalid": "an object whose {discriminator} is one of {expected_tags}",
    "union_tag_not_found": "an object with the key {discriminator}", "literal_error": "one of {expected}",
}  # fmt: skip
#: Other frameworks' names for things, which a search by spelling would not find.
_SYNONYMS = {
    "SUM": "ADD", "MEAN": "AVG", "PROD": "MUL", "SILU": "SWISH_FWD", "WHERE": "BINARY_SELECT", "GEMM": "MATMUL",
    "CONV": "CONV_FPROP", "CONV_FWD": "CONV_FPROP", "FP16": "HALF", "FLOAT16": "HALF", "BF16": "BFLOAT16",
    "FP32": "FLOAT", "FLOAT32": "FLOAT", "FLOAT64": "DOUBLE", "SDPA_FWD": "SDPA", "shape": "dim", "dtype": "data_type",
}  # fmt: skip
_MOST_LISTED = 10
_LONGEST_VALUE = 60


class EntryValidator:
    """Collects the findings about a document's entries. What a newer frontend added is only warned of."""

    def __init__(self, document: Entry) -> None:
        version = document.get("cudnn_frontend_version")
        self._is_newer = isinstance(version, int) and version > NEWEST_FRONTEND
        self.findings: list[Finding] = []

    def validate(self, model: Model, entry: Any, path: JsonPath) -> tuple[Entry, Entry] | None:
        """Returns the validated entry and the keys that a newer frontend added to it, or None if it is invalid."""
        try:
            return model.validate(entry), {}
        except ValidationError as error:
            return self._recover(model, entry, path, list(_explain(error, model, entry, path)))

    def validate_node(self, entry: Any, path: JsonPath) -> tuple[Entry, Entry] | None:
        """Validates a node by the model of its kind. The tag becomes None if only its links can be understood."""
        if not isinstance(entry, dict) or not isinstance(tag := entry.get("tag"), str):
            return self.validate(OpaqueEntry, entry, path)
        if tag in KINDS:
            return self.validate(node_model(KINDS[tag]), entry, path)
        return self._recover(None, entry, path, [_unknown_name((*path, "tag"), tag, KINDS)])

    def _recover(
        self, model: Model | None, entry: Entry, path: JsonPath, found: list[Finding]
    ) -> tuple[Entry, Entry] | None:
        """Reports the findings. If all are about what a newer frontend added, returns the entry without that."""
        if self._is_newer and all(finding.rule in _UNKNOWN_RULES for finding in found):
            warnings = [structure.NEWER_FEATURE.at(None, finding.path, finding.message) for finding in found]
            unknown = {key: entry[key] for key in (str(finding.path[len(path)]) for finding in found)}
            known = {key: value for key, value in entry.items() if key not in unknown}
            known |= {key: value for key, value in _PLACEHOLDERS.items() if key in unknown and model is TensorEntry}
            with suppress(ValidationError):
                if model is not None:
                    known = model.validate(known)
                    self.findings += warnings
                    return known, unknown
            if path[:1] == ("nodes",):
                self.findings += warnings
                links = self.validate(OpaqueEntry, entry, path)
                return links and (links[0] | {"tag": None}, {key: entry[key] for key in entry if key not in links[0]})
        self.findings += found
        return None


def owner_of(entry: Any, table: object) -> str:
    """Names an entry of "nodes" or "tensors" in a message, even if the entry is invalid."""
    members = entry if isinstance(entry, dict) else {}
    name, tag, uid = members.get("name"), members.get("tag"), members.get("uid")
    name = name if isinstance(name, str) else ""
    if table == "tensors":
        return f"tensor {label(Tensor(name=name, uid=uid))}" if type(uid) is int else "the tensor"
    if not isinstance(tag, str):
        return "the node"
    return f"{tag if tag in KINDS else quote(tag)} {quote(name) if name else ''}".rstrip()


def quote_value(value: object) -> str:
    """Quotes a JSON value in a message, cutting a long one short."""
    if isinstance(value, str):
        return quote(value)
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


@lru_cache(maxsize=1024)
def _advice(word: str, known: tuple[str, ...]) -> tuple[str | None, str | None]:
    """Returns the known word that was probably meant, and a help that lists the choices if they are few."""
    choices = f"Use {listing(known, 'or')}." if 0 < len(known) <= _MOST_LISTED else None
    synonym = _SYNONYMS.get(word) or _SYNONYMS.get(word.upper())
    return synonym if synonym in known else closest(word, known), choices


def _unknown_name(path: JsonPath, word: str, known: Collection[str]) -> Finding:
    meant, choices = _advice(word, tuple(known))
    return structure.UNKNOWN_NAME.at(None, path, f"unknown {_key_of(path)} {quote(word)}{did_you_mean(meant)}", choices)


def _explain(error: ValidationError, model: Model, entry: object, root: JsonPath) -> Iterator[Finding]:
    owner = owner_of(entry, root[0]) if len(root) > 1 else "the context" if root else "the document"
    missing: dict[JsonPath, list[str]] = {}
    unknown: dict[JsonPath, list[str]] = {}
    for details in error.errors(include_url=False):
        path = existing_steps(entry, details["loc"], skip=True)  # some steps only name a union's branch
        path += details["loc"][-1:] if details["type"] == "missing" else ()
        if details["type"] == "missing" and isinstance(path[-1], str):
            missing.setdefault(path[:-1], []).append(path[-1])
        elif details["type"] == "extra_forbidden" or details["loc"][-1:] == ("[key]",):
            unknown.setdefault(path[:-1], []).append(str(path[-1]))
        else:
            yield _wrong_value(details, (*root, *path), owner)
    for container, keys in unknown.items():
        absent, known, side = missing.get(container, []), _known_keys(model, container), _side(container)
        for key in keys:
            meant, choices = _advice(key, known)
            if meant is None and side and len(keys) == len(absent) == 1:
                meant = absent[0]
            if meant in absent:
                absent.remove(meant)  # one typo, one finding
            rule, noun = (structure.UNKNOWN_PORT, f"{side[:-1]} port") if side else (structure.UNKNOWN_KEY, "key")
            message = f"{owner} has no {noun} {quote(key)}{did_you_mean(meant)}"
            yield rule.at(None, (*root, *container, key), message, choices if side else None)
    for container, keys in missing.items():
        if keys:
            rule, noun = (structure.MISSING_PORT, "port") if _side(container) else (structure.MISSING_KEY, "key")
            message = f"{owner} lacks the {noun}{'s' * (len(keys) > 1)} {listing([quote(key) for key in keys])}"
            yield rule.at(None, (*root, *container), message)


def _side(path: JsonPath) -> str:
    return str(path[-1]) if path and path[-1] in SIDES else ""


def existing_steps(value: Any, path: JsonPath, *, skip: bool = False) -> JsonPath:
    """Follows a path into a JSON value, and returns it up to the first missing step, or with `skip` without any."""
    steps: list[str | int] = []
    for step in path:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            value = value[step]
            steps.append(step)
        elif not skip:
            break
    return tuple(steps)


def _key_of(path: JsonPath) -> str:
    return next((step for step in reversed(path) if isinstance(step, str)), "the document")


@lru_cache(maxsize=256)
def _known_keys(model: Model, container: JsonPath) -> tuple[str, ...]:
    if not container:
        return tuple(model.keys)
    if container[0] in SIDES:
        return tuple(model.keys[str(container[0])]["schema"].get("fields", ()))
    if container[0] in ARGUMENTS:
        return STEP_KEYS
    return _SCALAR_KEYS.get(str(container[-1])) or tuple(TensorEntry.keys)


def _wrong_value(details: ErrorDetails, path: JsonPath, owner: str) -> Finding:
    value, key, context = details["input"], _key_of(path), details.get("ctx", {})
    if isinstance(value, float) and math.isinf(value):
        return structure.WRONG_VALUE.at(None, path, TOO_LARGE)
    if details["type"] == "literal_error" and isinstance(value, str):
        return _unknown_name(path, value, re.findall("'([^']+)'", context["expected"]))
    expected, help = _EXPECTED.get(details["type"], "a pair").format_map(context), None
    if details["type"].startswith("string") and (key == "value" or re.fullmatch(_HEX_FLOATS, key)):
        expected, help = "the eight hex digits of a binary32", _hex_advice(value)
    if details["type"] == "literal_error" and context["expected"].count(",") > _MOST_LISTED:
        expected = "a name"
    subject = f"an entry of {key}" if isinstance(path[-1], int) else key
    where = f"{owner}: " if len(path) > 2 or path[0] == "context" else ""
    return structure.WRONG_VALUE.at(None, path, f"{where}{subject} must be {expected}, not {quote_value(value)}", help)


def _hex_advice(value: Any) -> str | None:
    try:
        return f'Write {float(value):g} as "{Float32.of(float(value)).digits}".'
    except (TypeError, ValueError, OverflowError):
        return None
