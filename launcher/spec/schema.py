"""The spec's JSON Schema. It takes what the reader takes, so that an editor never flags a good file."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from trainer.config.section import is_heading

# Editors that follow YAML 1.1 read 1e-4 as text, and those that follow 1.2 read 10_000 and `no` as text.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\+?\.?\d[\d_.]*([eE][-+]?\d+)?$"}


def json_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_AsPeopleType, ref_template="#/definitions/{model}")
    definitions = schema.pop("$defs", {})
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "definitions": definitions}


def _in_any_case(*words: str) -> JsonSchemaValue:
    """JSON Schema's patterns have no flags."""
    spellings = (
        "".join(
            f"[{c.lower()}{c.upper()}]" if c.isalpha() else re.sub(r"[^\w-]", r"\\\g<0>", c) for c in word
        )
        for word in words
    )
    return {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}


class _AsPeopleType(GenerateJsonSchema):
    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _NUMBER_AS_TEXT]}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), _NUMBER_AS_TEXT]}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, _in_any_case("true", "false", "yes", "no", "on", "off")]}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        words = [str(word) for word in schema["expected"]]
        return {"anyOf": [{"enum": schema["expected"]}, _in_any_case(*words)]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        model: Any = schema["cls"]
        for name, field in model.model_fields.items():
            key = section["properties"][name]
            if key.get("default") is None or isinstance(field.default, BaseModel):
                key.pop("default", None)
            if is_heading(field):
                notes = {note: key.pop(note) for note in ("description", "default") if note in key}
                section["properties"][name] = {"anyOf": [key, {"type": "null"}], **notes}
        if shorthand := getattr(model, "shorthand", None):
            return {
                "description": section.get("description", ""),
                "anyOf": [section, section["properties"][shorthand]],
            }
        return section
