"""One parsed row to the turns of a conversation."""

from typing import Any

from drafthead.data.conversation import Turn
from drafthead.model.chat import Message
from drafthead.runtime.files import is_valid_text

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class BadRow(Exception):
    """This row cannot be used; the others still can. The message is the reason."""


def parse_row(row: Any) -> tuple[Turn, ...]:
    fields = _fields(row, "the row")
    messages, turns = fields.get("messages"), fields.get("turns")
    if messages is not None and turns is not None:
        raise BadRow('it has both "messages" and "turns"')
    if messages is None and turns is None:
        raise BadRow('it has neither "messages" nor "turns"')
    items = turns if messages is None else messages
    if not isinstance(items, list):
        raise BadRow('"messages" or "turns" is not a list')
    if messages is None:
        parsed = [Turn(({"role": "user", "content": _text(text)},)) for text in items]
    else:
        parsed = _split_at_replies(items)
    if not parsed:
        raise BadRow("it has no user turn")
    for turn in parsed:
        if not any(message["role"] == "user" and message["content"].strip() for message in turn.messages):
            raise BadRow("a turn has no text from the user")
    return tuple(parsed)


def _split_at_replies(messages: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    said: list[Message] = []
    for message in messages:
        fields = _fields(message, "a message")
        name = str(fields.get("role")).strip().lower()
        if fields.get("tool_calls") or fields.get("function_call") or name in ("tool", "function"):
            raise BadRow("it holds tool calls")
        if name not in _ROLES:
            raise BadRow("a message's role is not system, user or assistant")
        role, content = _ROLES[name], fields.get("content")
        if role == "assistant" and any(earlier["role"] == "user" for earlier in said):
            turns.append(Turn(tuple(said), None if content is None else _text(content)))
            said = []
        else:  # a greeting that answers nobody is history
            said.append({"role": role, "content": _text(content)})
    if any(message["role"] == "user" for message in said):
        turns.append(Turn(tuple(said)))
    return turns


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} is not a JSON object")
    return {key.strip().lower(): field for key, field in value.items()}


def _text(content: Any) -> str:
    if content is None:
        return ""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise BadRow("a message has a part that is not text")
        content = "\n".join(map(str, parts))
    if not isinstance(content, str):
        raise BadRow("a message's content is not text")
    if not is_valid_text(content):
        raise BadRow("its text is not valid UTF-8")
    return content
