"""OpenAI's `response_format`, in the forms in which requests, logs and users give it. Each comes down to a schema."""

import json
from collections.abc import Mapping
from typing import Any

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import read_bytes, user_path

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
_TYPES = ("text", "json_object", "json_schema")  # none of them is a type in JSON Schema
_MAX_FILE_BYTES = 2**22  # a file's indentation does not count towards the limit on a schema


def is_response_format(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in _TYPES


def schema_in(response_format: Mapping[str, Any]) -> Schema | None:
    """None stands for free text. The chat API nests the schema, and the responses API and llama.cpp do not."""
    if response_format["type"] == "text":
        return None
    holder = response_format.get("json_schema") or response_format
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if schema is None and response_format["type"] == "json_object":
        return ANY_OBJECT
    if not isinstance(schema, Mapping):
        raise InputError('the response_format has no object at "json_schema": {"schema": ...}')
    return schema


def as_response_format(schema: Schema) -> dict[str, Any]:
    if schema == ANY_OBJECT:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def read_schema(value: Any) -> Schema | None:
    """From a `response_format`, its type alone, a bare JSON schema, or a pydantic model as the openai client takes."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return _closed(value.model_json_schema())
    value = {"type": value or "text"} if value in (None, "text", "json_object") else value
    require(
        isinstance(value, Mapping),
        'response_format must be "json_object", a JSON schema, a pydantic model or the object of OpenAI\'s API.',
    )
    try:
        return schema_in(value) if is_response_format(value) else dict(value)
    except InputError as error:
        raise InputError(f"Cannot read the schema: {error}.") from None


def load_schema(option: str | None) -> Schema | None:
    """Read the value of --response-format, which is a type, JSON text or the name of a file with such text."""
    if option is None or option in ("text", "json_object"):
        return read_schema(option)
    require(option != "json_schema", "Give --response-format the schema itself, as a file or as JSON text.")
    is_inline = option.lstrip().startswith("{")
    name = "--response-format" if is_inline else f"The schema {option}"
    text = option if is_inline else read_bytes(user_path(option), "schema", _MAX_FILE_BYTES + 1)
    require(len(text) <= _MAX_FILE_BYTES, f"{name} is over {_MAX_FILE_BYTES:,} bytes. Shorten it.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {first_line(error)}.") from None
    require(isinstance(value, dict), f'{name} must hold a JSON object, such as {{"type": "object"}}.')
    return read_schema(value)


def _closed(schema: dict[str, Any]) -> Schema:
    """pydantic ignores extra keys, so its schemas allow them. A model would only spend tokens on them."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema
