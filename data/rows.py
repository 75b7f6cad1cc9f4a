"""One record to a conversation. Its shape is told from its own keys, so a file may mix them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from drafthead.data.conversation import Conversation
from drafthead.data.sources.records import JSON, TOO_DEEP, BadRow, is_too_deep
from drafthead.data.turns import split_turns
from drafthead.model.messages import (
    FAILED_ENDINGS,
    field_name,
    first_of,
    read_fields,
    read_json_value,
    read_role,
    read_text,
    read_tools,
)
from drafthead.runtime.errors import InputError, require

Fields = dict[str, Any]

# Each in the order of preference.
_MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user_prompt", "user_message", "input", "inputs")
_REPLIES = ("reply", "completion", "response", "output", "answer", "solution", "assistant", "chosen", "targets")
_PAIRS = (("user", "assistant"), ("request", "response"))  # prompts only in such company
_SYSTEMS = ("system", "system_prompt", "system_message")
_TEXTS = ("text", "content", "document")
_REQUESTS = ("body", "request", "request_body")
_TEMPLATE_ARGS = ("chat_template_kwargs", "template_args")
_FAILED_STATUS = re.compile(r"[45]\d\d\b|failed|error", re.IGNORECASE)

LEADING_COLUMNS = frozenset((*_MESSAGES, "turns", *_PROMPTS, *_TEXTS, *_REQUESTS, "user"))  # a row needs one of them


def parse_row(row: Any, columns: Mapping[str, str] | None = None, logged: bool = False) -> Conversation:
    """`columns` maps our names to the row's. Raises BadRow."""
    try:
        fields = read_fields({"messages": row} if isinstance(row, list) else row, "the row")
        conversation = _detect(_mapped(fields, columns) if columns else fields, logged)
        return replace(conversation, columns=_scalars(fields))
    except InputError as error:
        raise BadRow(str(error)) from None
    except RecursionError:  # in JSON that was stored as text
        raise BadRow(TOO_DEEP) from None


def _mapped(fields: Fields, columns: Mapping[str, str]) -> Fields:
    found = {ours: _look_up(fields, theirs) for ours, theirs in columns.items()}
    for ours in found.keys() & {"prompt", "messages", "turns", "text"}:
        require(found[ours] is not None, f'it has no "{columns[ours]}"')
        fields = {key: value for key, value in fields.items() if key not in LEADING_COLUMNS and key != "context"}
    if "reply" in found:
        fields = {key: value for key, value in fields.items() if key not in _REPLIES}
    if "input" in found:
        found["instruction"] = found.pop("prompt", None) or first_of(fields, *_PROMPTS)
    return fields | {ours: value for ours, value in found.items() if value is not None}


def _look_up(fields: Fields, path: str) -> Any:
    """A column, or a dotted path into one."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    value: Any = fields
    for step in path.split("."):
        value = _structured(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = read_fields(value, path).get(field_name(step)) if isinstance(value, dict) else None
    return value


def _detect(fields: Fields, logged: bool) -> Conversation:
    for key in _REQUESTS:
        if request := _request_in(fields.get(key)):
            return _request(request, fields)
    lists = {key: value for key in (*_MESSAGES, "turns") if isinstance(value := _structured(fields.get(key)), list)}
    require(not lists.keys() >= {"messages", "turns"}, 'it has both "messages" and "turns"')
    if lists:
        key, items = next(iter(lists.items()))
        if all(not isinstance(item, dict) for item in items):
            has_replies = key != "turns"
            return _conversation(_plain_messages(items, has_replies), fields, key, logged and has_replies)
        if key == "messages" and _looks_logged(fields, items):
            return _request(fields, fields)
        return _conversation(items, fields, key, logged)
    return _from_columns(fields, logged)


def _request_in(value: Any) -> Fields | None:
    """A request's body, which a log may wrap with its URL and headers."""
    if not isinstance(value := _structured(value), dict):
        return None
    fields = read_fields(value, "the request")
    return fields if fields.keys() & {"messages", "input", "prompt"} else _request_in(fields.get("body"))


def _plain_messages(texts: list[Any], alternate: bool) -> list[Fields]:
    if alternate:
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [message for text in texts for message in _exchange(text, None)]


def _exchange(prompt: Any, reply: Any) -> list[Fields]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _looks_logged(fields: Fields, items: list[Any]) -> bool:
    """A data set may name a model too, but its conversations end in a reply."""
    ends_in_reply = read_role(read_fields(items[-1], "a message")) in ("assistant", "call")
    return not ends_in_reply and bool(fields.keys() & {"model", "choices", "response", "completion", "reply"})


def _from_columns(fields: Fields, logged: bool) -> Conversation:
    asking = (*_PROMPTS, *(ask for ask, answer in _PAIRS if answer in fields and isinstance(fields.get(ask), str)))
    key = next((key for key in asking if key in fields), None)
    reply_key = next((key for key in _REPLIES if key in fields), None)
    reply = fields.get(reply_key or "")
    if key is None:
        return _from_text(fields, logged)
    shape = f"{key} and {reply_key}" if reply_key else key
    if _are_messages(prompt := fields[key]):
        replies = reply if _are_messages(reply) else _reply_messages(reply)
        return _conversation(replies if replies[: len(prompt)] == prompt else prompt + replies, fields, shape, logged)
    if "choices" in fields and "model" in fields:
        return _request(fields, fields)
    require(not isinstance(prompt, dict | list), f'its "{key}" is neither text nor a list of messages')
    extra = first_of(fields, "input", "context") if key in ("instruction", "question") else None
    if isinstance(extra, dict | list):
        extra = json.dumps(extra, ensure_ascii=False, default=str) if extra else None
    parts = [read_text(part) for part in (prompt, extra)]
    require(any(part.strip() for part in parts), f'its "{key}" is empty')
    history = _structured(fields.get("history"))
    pairs = [pair for pair in history if isinstance(pair, list) and len(pair) == 2] if isinstance(history, list) else []
    earlier = history if _are_messages(history) else [message for pair in pairs for message in _exchange(*pair)]
    asked = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
    return _conversation([*earlier, asked, *_reply_messages(reply)], fields, shape, logged)


def _from_text(fields: Fields, logged: bool) -> Conversation:
    if _are_messages(fields.get("chosen")):
        return _conversation(fields["chosen"], fields, "chosen", logged)
    key = next((key for key in _TEXTS if key in fields), None)
    if key is None:
        for name in fields.keys() & {*_MESSAGES, "turns"}:
            raise InputError(f'its "{name}" is not a list')
        require("custom_id" not in fields or "response" not in fields, "it is a response without its request")
        raise InputError(
            'it has no "messages", "conversations", "turns", "prompt", "instruction", "question" or "text"; '
            "name the column with ::prompt=COLUMN"
        )
    require(read_text(fields[key]).strip(), f'its "{key}" is empty')
    return Conversation(split_turns([{"role": "user", "content": fields[key]}]), kind="text", shape=key)


def _request(request: Fields, row: Fields) -> Conversation:
    """OpenAI's chat, responses and completions requests, alone, in a batch file, or logged with their response."""
    require("embeddings" not in str(row.get("url", "")), "it asks for an embedding, not a reply")
    response = first_of(row, "response", "response_body", "completion", "reply")
    if isinstance(stored := _structured(response), dict) and stored.keys() & {"choices", "body", "error"}:
        response = stored  # any other JSON in a text is what the model wrote
    replies = (
        [] if _has_failed_status(row) else _reply_messages(row if response is None and "choices" in row else response)
    )
    asked = _structured(request["messages"]) if "messages" in request else request.get("input")
    if asked is not None:
        items = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        options = {**request, "system": first_of(request, *_SYSTEMS, "instructions")}
        return _conversation([*items, *replies], options, "logged request", logged=True)
    prompt = request.get("prompt")
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    require(isinstance(prompt, str), 'its request has no "messages", and no "prompt" that is one text')
    turns = split_turns([{"role": "user", "content": prompt}, *replies], logged=True)
    return Conversation(turns, kind="completion", shape="logged completion")


def _reply_messages(value: Any) -> list[Any]:
    """The reply in a column or a response. A failed request has none."""
    if isinstance(value, list):
        if value and all(isinstance(item, dict) and "type" in item and "role" not in item for item in value):
            return [{"role": "assistant", "content": value}]
        return _reply_messages(value[-1] if _are_messages(value) else value[0]) if value else []
    if not isinstance(value, dict):
        return [] if value is None else [{"role": "assistant", "content": value}]
    response = read_fields(value, "the response")
    is_error = response.get("error") or response.get("object") == "error" or _has_failed_status(response)
    if is_error or response.get("finish_reason") in FAILED_ENDINGS:
        return []
    if isinstance(response.get("output"), list):
        messages = [item for item in response["output"] if isinstance(item, dict) and item.get("type") != "reasoning"]
    elif (inner := first_of(response, "body", "choices", "message", "text")) is not None:
        messages = _reply_messages(inner)
    else:
        messages = [{"role": "assistant", **response}] if response.keys() & {"content", "tool_calls"} else []
    is_cut_off = response.get("finish_reason") == "length" or response.get("status") == "incomplete"
    return [{**message, "finish_reason": "length"} for message in messages] if is_cut_off else messages


def _has_failed_status(fields: Fields) -> bool:
    return any(_FAILED_STATUS.match(str(fields.get(key))) for key in ("status_code", "status"))


def _conversation(items: list[Any], fields: Fields, shape: str, logged: bool = False) -> Conversation:
    turns = split_turns(items, logged)
    system = first_of(fields, *_SYSTEMS)
    if system and turns[0].messages[0]["role"] != "system":
        turns = split_turns([{"role": "system", "content": system}, *items], logged)
    given = first_of(fields, *_TEMPLATE_ARGS)
    arguments = read_json_value(given, "chat_template_kwargs") if given else {}
    require(isinstance(arguments, dict), "its chat_template_kwargs are not a JSON object")
    if isinstance(fields.get("reasoning_effort"), str) and fields["reasoning_effort"]:
        arguments.setdefault("reasoning_effort", read_text(fields["reasoning_effort"]))
    tools = read_tools(first_of(fields, "tools", "functions"))
    require(not is_too_deep([tools, arguments]), TOO_DEEP)
    return Conversation(turns, tools=tuple(tools), template_args=arguments, shape=shape)


def _are_messages(value: Any) -> TypeGuard[list[Any]]:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and {"role", "from"} & set(map(field_name, item)) for item in value)
    )


def _structured(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return JSON.decode(value)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                return read_json_value(ast.literal_eval(value), "it")
        except (ValueError, SyntaxError, TypeError, MemoryError, InputError):
            return value


def _scalars(fields: Fields) -> dict[str, str]:
    flat = dict(fields)
    for key, value in fields.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in read_fields(value, key).items()}
    texts = {key: str(value) for key, value in flat.items() if not isinstance(value, dict | list | bytes)}
    return {key: text.encode(errors="replace").decode() for key, text in texts.items()}
