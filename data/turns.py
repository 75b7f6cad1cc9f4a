"""A list of messages, split at the replies that are to be learnt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from drafthead.chat.messages import Message, read_fields, read_messages
from drafthead.data.conversation import Turn
from drafthead.runtime.errors import require

_ASKING = ("user", "tool")


def split_turns(items: Any, logged: bool = False) -> tuple[Turn, ...]:
    """In a logged request only a reply at the very end is one; all before it is history."""
    messages = read_messages(items)
    last_asked = max((at for at, message in enumerate(messages) if message["role"] in _ASKING), default=0)
    answered: list[tuple[Turn, list[Message]]] = []  # each turn, and the messages that make up its reply
    said: list[Message] = []
    asked = False
    for at, (item, message) in enumerate(zip(items, messages, strict=True)):
        if message["role"] != "assistant":
            said.append(message)
            asked = asked or message["role"] in _ASKING
            continue
        marks = read_fields(item, "a message")
        is_history = marks.get("weight") in (0, "0") or (logged and at < last_asked)
        if asked and not is_history:
            answered.append((Turn(tuple(said), cut_off=marks.get("finish_reason") == "length"), [message]))
            said, asked = [], False
        elif answered and not said and not is_history:  # one reply in several messages, such as text and then a call
            answered[-1][1].append(message)
        else:  # a greeting that answers nobody is history too
            said.append(message)
    turns = [replace(turn, reply=_joined(parts)) for turn, parts in answered]
    if asked and said[-1]["role"] != "assistant":
        turns.append(Turn(tuple(said)))
    require(turns and _has_role(turns[0].messages, "user"), "it has no user turn")
    for turn in turns:
        has_text = any(message["role"] == "user" and message["content"].strip() for message in turn.messages)
        require(has_text or _has_role(turn.messages, "tool"), "a turn has no text from the user")
    return tuple(turns)


def _has_role(messages: Sequence[Message], role: str) -> bool:
    return any(message["role"] == role for message in messages)


def _is_empty(reply: Message) -> bool:
    return not reply["content"].strip() and not reply.keys() - {"role", "content"}


def _joined(parts: Sequence[Message]) -> Message | None:
    replies = list(dropwhile(_is_empty, parts))
    if len(replies) <= 1:
        return replies[0] if replies else None
    joined: dict[str, Any] = {"role": "assistant", "content": ""}
    for key in ("content", "reasoning_content"):
        if texts := [reply[key] for reply in replies if reply.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for reply in replies for call in reply.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
