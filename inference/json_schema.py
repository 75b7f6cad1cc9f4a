"""A user's JSON schema as a part of a Lark grammar, and the limits that keep its compiling short."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from drafthead.chat.response_format import Schema
from drafthead.runtime.errors import InputError, require

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 128 * 1024, 64  # as compact JSON, and in levels of its objects and arrays
MAX_PROPERTIES = 2500  # the time to compile an object grows with the square of its properties

# JSON is written on one line, spaced as `json.dumps` does it. A model cannot then loop on whitespace, and all that lies
# between two values is forced. These replace a schema's own options, some of which would let an invalid reply through.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")

# llguidance's dates include the year 0 and 29 February in every year, and each of its minutes has a leap second.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_REAL_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_FORMAT_PATTERNS = {"date": _REAL_DATE, "time": f"^{_REAL_TIME}", "date-time": f"{_REAL_DATE}[0-9-]*[Tt]{_REAL_TIME}"}

# llguidance reads every number as a float64, and makes a range from bounds that fit an int64.
_MAX_EXACT, _MAX_BOUND = 2**53, 9e18
_BOUND_SIDES = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXCLUSION_MARGIN = 1e-6  # as a share of a range


def json_rule(schema: Schema) -> str:
    """The Lark expression for a value that fits the schema. One that is too large is refused here."""
    require(isinstance(schema, Mapping), 'A JSON schema must be an object, such as {"type": "object"}.')
    _check_shape(schema)
    try:
        encoded = _compact(schema).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"The JSON schema is not valid JSON: {error}.") from None
    require(
        len(encoded) <= MAX_SCHEMA_BYTES,
        f"The JSON schema takes {len(encoded):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Shorten it.",
    )
    copy = json.loads(encoded)
    for each in _subschemas(copy):
        if each.get("format") not in _FORMATS:  # JSON Schema takes an unknown format as a mere annotation
            each.pop("format", None)
        elif (pattern := _FORMAT_PATTERNS.get(each["format"])) and isinstance(each.setdefault("allOf", []), list):
            each["allOf"].append({"pattern": pattern})
        _check_exact([each.get("const"), each.get("enum")])
        _tighten_bounds(each)
    return f"%json {_compact(copy | {'x-guidance': _OPTIONS})}"


def _compact(schema: Schema) -> str:
    return json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def _tighten_bounds(schema: dict[str, Any]) -> None:
    """Move the bounds inwards where llguidance would allow a number outside them."""
    bounds = {key: schema[key] for key in _BOUND_SIDES if type(schema.get(key)) in (int, float)}
    for key, bound in bounds.items():
        if bound * _BOUND_SIDES[key] >= _MAX_EXACT:
            bounds[key] = _BOUND_SIDES[key] * math.nextafter(min(abs(bound), _MAX_BOUND), 0)
        else:
            _check_exact(int(bound))
    for key, bound in bounds.items():
        side = _BOUND_SIDES[key]
        width = min((side * (bound - bounds[other]) for other in bounds if _BOUND_SIDES[other] != side), default=1)
        # In a range narrower than 1, it allows a whole number that the range only just excludes.
        excludes = key.startswith("exclusive") or schema.get(f"exclusive{key.title()}") is True  # as in draft 4
        schema[key] = bound - side * width * _EXCLUSION_MARGIN if excludes and 0 < width < 1 else bound


def _check_exact(value: Any) -> None:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_exact(each)
    elif isinstance(value, int) and abs(value) >= _MAX_EXACT:
        raise InputError("The JSON schema asks for a number of 2^53 or more, which would be rounded. Use a string.")


def _check_shape(schema: Schema) -> None:
    """It goes level by level, since the schema may be too deep for recursion."""
    level: list[Any] = [schema]
    containers = properties = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        for each in (each for each in level if isinstance(each, Mapping)):
            names = (each.get(key) for key in ("properties", "required"))
            properties += max(len(own) if isinstance(own, Mapping | list | tuple) else 0 for own in names)
        values = (value for each in level for value in (each.values() if isinstance(each, Mapping) else each))
        containers += len(level := [value for value in values if isinstance(value, Mapping | list | tuple)])
        require(containers <= MAX_SCHEMA_BYTES, f"The JSON schema is over {MAX_SCHEMA_BYTES:,} bytes. Shorten it.")
        require(properties <= MAX_PROPERTIES, f"The JSON schema has over {MAX_PROPERTIES:,} properties. Shorten it.")
    require(not level, f"The JSON schema is nested more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $ref.")


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SUBSCHEMAS or (key in _SCHEMA_MAPS and isinstance(value, dict)):
                yield from _subschemas(list(value.values()) if key in _SCHEMA_MAPS else value)
