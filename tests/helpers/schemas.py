"""JSON schemas whose values are short, so that even a random model finishes a reply."""

import json

import jsonschema


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 5}, {"type": "integer", "minimum": -3, "maximum": 9}
PERSON = record(name=WORD, age=DIGIT, animal={"enum": ["cat", "dog", "the river"]})
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"anyOf": [{"type": "boolean"}, {"type": "null"}, DIGIT]}, "minItems": 2, "maxItems": 4},
    record(answer={"$ref": "#/$defs/code"}, sum=WORD)
    | {"$defs": {"code": {"type": "string", "pattern": "^[a-c]{3}$"}}},
    record(question=WORD, naïve={"const": "日本"}, day={"type": "string", "format": "date"}) | {"required": ["day"]},
    DIGIT,
]


def check_valid(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
