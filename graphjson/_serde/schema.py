"""Generates the JSON Schema of graph JSON 2.0 from the models."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from graphjson._ops import KINDS
from graphjson._serde.models import ContextEntry, DocumentEntry, TensorEntry, node_model

FILE_NAME = "graph-2.0.schema.json"


def _dispatch(key: str, branches: dict[Any, JsonSchemaValue]) -> JsonSchemaValue:
    """Writes a union as if/then, which reports only the errors of the intended branch; oneOf reports them all."""
    return {
        "type": "object",
        "required": [key],
        "properties": {key: {"enum": list(branches)}},
        "allOf": [
            {"if": {"required": [key], "properties": {key: {"const": value}}}, "then": branch}
            for value, branch in branches.items()
        ],
    }


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        generated = super().typed_dict_schema(schema) | _description(schema)
        for key, field in schema["fields"].items():
            generated["properties"][key] = generated["properties"][key] | _description(field)
        return generated | {"title": schema["ref"], "additionalProperties": False}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        branches = {value: self.generate_inner(choice) for value, choice in schema["choices"].items()}
        return _dispatch(str(schema["discriminator"]), branches)

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        generated = super().dict_schema(schema)
        return generated | {"additionalProperties": False} if "patternProperties" in generated else generated


def _description(schema: Mapping[str, Any]) -> JsonSchemaValue:
    text = schema["metadata"]["description"]
    return {"description": inspect.cleandoc(text)} if text else {}


def _reference(name: str) -> JsonSchemaValue:
    return {"$ref": f"#/$defs/{name}"}


def schema() -> JsonSchemaValue:
    models = [DocumentEntry, ContextEntry, TensorEntry, *map(node_model, KINDS.values())]
    _, generated = _Generator().generate_definitions([(model.name, "validation", model.schema) for model in models])
    definitions: dict[str, JsonSchemaValue] = {str(name): definition for name, definition in generated.items()}
    definitions["Tensor"] |= {
        "if": {"required": ["has_compile_time_constant"], "properties": {"has_compile_time_constant": {"const": True}}},
        "then": {"required": ["compile_time_constant_value"], "properties": {"pass_by_value": {"type": "null"}}},
        "else": {"not": {"required": ["compile_time_constant_value"]}},
    }
    definitions["Node"] = _dispatch("tag", {tag: _reference(tag) for tag in KINDS})
    document: JsonSchemaValue = definitions.pop("Document")
    document["properties"]["context"] = _reference("Context")
    document["properties"]["nodes"]["items"] = _reference("Node")
    document["properties"]["tensors"]["items"] = _reference("Tensor")
    return {"$schema": _Generator.schema_dialect, **document, "title": "cuDNN graph JSON 2.0", "$defs": definitions}


def schema_text() -> str:
    return json.dumps(schema(), indent=1, sort_keys=True) + "\n"
