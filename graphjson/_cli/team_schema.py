"""A team's own JSON Schema, applied beside graphjson's rules."""

import json
from pathlib import Path

from jiter import from_json
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from graphjson._cli import UsageError
from graphjson._diagnostics import Finding, pointer
from graphjson._diagnostics.rules import structure
from graphjson._serde.file_kinds import file_kind

_LONGEST_MESSAGE = 300


class TeamSchema:
    def __init__(self, path: str) -> None:
        self._path = path
        data = Path(path).read_bytes()
        if kind := file_kind(data):
            raise UsageError(f"{path} is {kind.name}, not a JSON Schema. {kind.help}")
        try:
            # A repeated key, or a bound of NaN, would turn one of the team's rules off in silence.
            text = data.decode(json.detect_encoding(data))
            schema = from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True)
            Draft202012Validator({"type": ["object", "boolean"]}).validate(schema)
            dialect = validator_for(schema, Draft202012Validator)
            dialect.check_schema(schema)
        except Exception as error:  # the parser, the dialect's lookup and the meta-schema each raise their own
            cause = error.message if isinstance(error, SchemaError) else str(error).partition("\n")[0]
            raise UsageError(f"{path} is not a JSON Schema: {cause}") from None
        # An empty registry has no way to retrieve anything; jsonschema's default would fetch remote references.
        self._validator = dialect(schema, registry=Registry())

    def check(self, document: object) -> list[Finding]:
        try:
            errors = list(self._validator.iter_errors(document))  # type: ignore[arg-type]
        except Unresolvable as error:
            raise UsageError(f"{self._path} refers to {error.ref}, which is not in it; nothing is fetched") from None
        except RecursionError:
            raise UsageError(f"{self._path} has a reference that leads back to itself") from None
        return [
            structure.TEAM_SCHEMA.at(
                None,
                tuple(error.absolute_path),
                _shortened(error.message),
                f"The rule is at #{pointer(tuple(error.absolute_schema_path))} in {self._path}.",
            )
            for error in errors
        ]


def _shortened(message: str) -> str:
    """Drops the middle of a long message, which starts with the whole offending value and ends with the reason."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"
