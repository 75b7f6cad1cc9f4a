"""Normalise messages and tools, as APIs and data sets write them, to the one form that chat templates take."""

import json
import math
import re
import unicodedata
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from drafthead.chat.images import Image, ImageReader, listed_images
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import is_valid_text

# `role`, `content` (always text), and optionally `reasoning_content`, `tool_calls`, `tool_call_id`, `name`.
# A message with `images` has one IMAGE_MARK in its content for each, at the image's place.
Message = Mapping[str, Any]

IMAGE_MARK = "<image>"
MAX_MESSAGES = 2000
FAILED_ENDINGS = ("abort", "error", "content_filter")  # values of `finish_reason`
NOT_UTF8 = "its text is not valid UTF-8"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    "function_call_output": "tool",
}
_CONTENT = ("content", "value", "text", "parts", "output")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_REASONING = ("reasoning_content", "reasoning", "thinking")


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """Normalise a key, a column name or a role, so that letter case and spacing do not matter."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().lower())


def is_missing(value: Any) -> bool:
    """pandas writes NaN where other programs write null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def read_fields(value: Any, what: str) -> dict[str, Any]:
    """A JSON object's members by normalised name, without those that are null. `what` names it in the error."""
    require(isinstance(value, Mapping), f"{what} is not a JSON object")
    return {field_name(key): item for key, item in value.items() if not is_missing(item)}


def first_of(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def read_text(value: Any) -> str:
    """A value as text. A number, a date or a truth value is spelled out."""
    require(not isinstance(value, Mapping | list | bytes), "a message's content is not text")
    text = "" if is_missing(value) else json.dumps(value) if isinstance(value, bool) else str(value)
    require(is_valid_text(text), NOT_UTF8)
    return text


def read_json_value(value: Any, what: str) -> Any:
    """Plain JSON data, from a value that is either such data or its JSON text."""
    try:
        plain = json.loads(value if isinstance(value, str) else json.dumps(value, default=str), strict=False)
        read_text(json.dumps(plain, ensure_ascii=False))
    except (ValueError, RecursionError):
        raise InputError(f"{what} is not valid JSON") from None
    return plain


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Tool definitions in the form of OpenAI's chat API, which wraps each function."""
    tools = read_json_value(value, "the list of tools") if value else []
    tools = [tools] if isinstance(tools, dict) else tools or []
    require(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "a tool is not a JSON object")
    return [
        {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def read_messages(items: Any) -> list[dict[str, Any]]:
    """Normalise each item. A tool call with no id gets one, and a result with none answers the oldest open call.

    Images are left as their sources, for `with_images_read`.
    """
    require(isinstance(items, list), "its messages are not a list")
    require(len(items) <= MAX_MESSAGES, f"it has more messages than the limit of {MAX_MESSAGES:,}")
    messages = [_read_message(read_fields(item, "a message")) for item in items]
    unanswered: OrderedDict[str, None] = OrderedDict()  # the ids of unanswered calls
    calls = 0
    for message in messages:
        if message["role"] == "user":
            unanswered.clear()
        for call in message.get("tool_calls", ()):
            calls += 1
            unanswered[call.setdefault("id", call_id(calls))] = None
        if message["role"] == "tool" and unanswered:
            unanswered.pop(message.setdefault("tool_call_id", next(iter(unanswered))), None)
    return messages


def with_images_read(messages: Sequence[Message], reader: ImageReader) -> list[Message]:
    images = iter(reader.read_all(images_of(messages)))
    return [{**m, "images": [next(images) for _ in m["images"]]} if "images" in m else m for m in messages]


def with_images_added(messages: Sequence[Message], sources: Sequence[Any]) -> list[Message]:
    """Put images that came beside the messages into them: at their empty parts or marks, or else before the text."""
    left = iter(sources)
    if empty := sum(source is None for source in images_of(messages)):
        _check_count(empty, len(sources))
        return [
            {**m, "images": [next(left) if each is None else each for each in m["images"]]} if "images" in m else m
            for m in messages
        ]
    counts = [m["content"].count(IMAGE_MARK) if m["role"] == "user" and "images" not in m else 0 for m in messages]
    if any(counts):
        _check_count(sum(counts), len(sources))
        return [
            {**m, "images": [next(left) for _ in range(count)]} if count else m
            for m, count in zip(messages, counts, strict=True)
        ]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    require(first is not None or not sources, "it has images, but no message from the user")
    return [
        {**m, "content": IMAGE_MARK * len(sources) + m["content"], "images": [*sources, *m.get("images", ())]}
        if sources and index == first
        else m
        for index, m in enumerate(messages)
    ]


def images_of(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def content_parts(message: Message, image_part: Callable[[Image], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's content as a list of texts and images."""
    if not (images := message.get("images")):
        return [{"type": "text", "text": message["content"]}]
    _check_count(message["content"].count(IMAGE_MARK), len(images))
    parts = []
    for text, image in zip(message["content"].split(IMAGE_MARK), [*images, None], strict=True):
        parts += [{"type": "text", "text": text}] * bool(text) + ([image_part(image)] if image else [])
    return parts


def _check_count(places: int, images: int) -> None:
    require(places == images, f"it has {images} image{'s' * (images != 1)} for {places} of {IMAGE_MARK} or image parts")


def call_id(number: int) -> str:
    """An id of nine letters and digits, the one form that every template accepts."""
    return f"call{number:05d}"


def read_role(fields: Mapping[str, Any]) -> str | None:
    """`system`, `user`, `assistant` or `tool`, or `call` for a message that is only a tool call. None if unknown."""
    return _ROLES.get(field_name(str(first_of(fields, "role", "from", "speaker", "type"))[:40]).rstrip(".:"))


def is_message(value: Any) -> bool:
    """Whether this has a role and content. A role alone is not enough, since a row of prompts may have a sender."""
    if not isinstance(value, Mapping):
        return False
    fields = {field_name(key): item for key, item in value.items()}
    return bool(read_role(fields) and fields.keys() & {*_CONTENT, "tool_calls", "function_call", "arguments"})


def _read_message(fields: dict[str, Any]) -> dict[str, Any]:
    role = read_role(fields)
    require(role, "a message's role is not system, developer, user, assistant or tool")
    content = first_of(fields, *_CONTENT)
    if role == "call":
        return {"role": "assistant", "content": "", "tool_calls": _read_calls(fields if content is None else content)}
    if role == "tool" and isinstance(content, Mapping | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, images, reasonings, calls = _read_parts(content if isinstance(content, list) else [content])
    message: dict[str, Any] = {"role": role, "content": text}
    if images:
        require(role in ("user", "tool"), "an image is in a message that is not the user's or a tool's")
        _check_count(text.count(IMAGE_MARK), len(images))
        message["images"] = images
    if role in ("user", "tool") and (beside := listed_images(fields.get("images"))):  # as in Ollama's API
        message = {**with_images_added([message | {"role": "user"}], beside)[0], "role": role}
    if role == "assistant":
        if reasoning := "\n".join(reasonings) or read_text(first_of(fields, *_REASONING)):
            message["reasoning_content"] = reasoning
        if calls := calls + _read_calls(fields.get("tool_calls") or fields.get("function_call") or []):
            message["tool_calls"] = calls
    elif role == "tool":
        labels = {"tool_call_id": first_of(fields, "tool_call_id", "call_id"), "name": fields.get("name")}
        message |= {key: read_text(label) for key, label in labels.items() if label}
    return message


def _are_parts(content: Any) -> bool:
    """A tool's own records often have a `url`, a `path` or a `source`, so only a stated type makes one a part."""
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and "type" in part and (part["type"] == "text" or _image_source(part))
        for part in content
    )


def _image_source(part: Mapping[str, Any]) -> Any:
    """What an image part holds, in the forms of OpenAI, Anthropic and transformers. None if it only marks a place."""
    is_image = part.get("type", "image") in _IMAGE_PARTS
    return first_of(part, "image_url", "image", "url", "path", "base64", "bytes", "source") if is_image else None


def _read_parts(parts: Sequence[Any]) -> tuple[str, list[Any], list[str], list[dict[str, Any]]]:
    """Sort the parts of a message into its text, the sources of its images, reasoning and tool calls."""
    runs: list[list[str]] = [[]]  # the texts before each image, and after the last
    texts, images, reasonings, calls = runs[0], [], [], []
    for part in parts:
        if not isinstance(part, Mapping):
            texts.append(read_text(part))
            continue
        fields = read_fields(part, "a part")
        kind, body = fields.get("type", "text"), first_of(fields, "text", "value", "content", "refusal", *_REASONING)
        if kind in ("tool_call", "tool_use", "function_call"):
            calls += _read_calls(fields if body is None else body)
        elif kind in _REASONING:
            reasonings.append(read_text(body))
        elif kind in _IMAGE_PARTS or ("type" not in fields and body is None and _image_source(fields)):
            images.append(_image_source(fields))
            runs.append(texts := [])
        else:
            is_text = kind in ("text", "input_text", "output_text", "refusal") and body is not None
            require(is_text, "a message has a part that is neither text nor an image, such as a sound")
            texts.append(read_text(body))
    return IMAGE_MARK.join(map("\n".join, runs)), images, reasonings, calls


def _read_calls(value: Any) -> list[dict[str, Any]]:
    items = read_json_value(value, "a tool call") if value else []
    calls = []
    for item in items if isinstance(items, list) else [items]:
        fields = read_fields(item, "a tool call")
        function = read_fields(fields.get("function", fields), "a tool call")
        require(isinstance(function.get("name"), str) and function["name"], "a tool call has no name")
        arguments = _read_arguments(first_of(function, "arguments", "parameters", "input"))
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        given = first_of(fields, "call_id", "id")
        calls.append({"id": read_text(given), **call} if given else call)
    return calls


def _read_arguments(arguments: Any) -> Any:
    """Parse JSON arguments, since templates would quote a string once more. Invalid JSON stays as it was written."""
    try:
        return read_json_value(arguments, "arguments") if arguments else {}
    except InputError:
        return read_text(arguments)
