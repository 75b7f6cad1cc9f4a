"""Tools, calls and their results as ordinary text, for a target whose chat template has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from drafthead.chat.messages import Message, images_of
from drafthead.chat.reply_format import CallSyntax

# A target that was never taught to call tools would not know when to stop, so a reply holds one call.
PLAIN_CALLS = CallSyntax('{"name": "', '", "arguments": ', None, "}")


def plain_call(name: str, arguments: Any) -> str:
    """Arguments that are a string are JSON already, or were meant to be."""
    written = arguments if isinstance(arguments, str) else _json(arguments)
    return PLAIN_CALLS.opening + name + PLAIN_CALLS.before_arguments + written + PLAIN_CALLS.closing


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Make each earlier call a line of its reply, and each result a message from the user."""
    names: dict[str, str] = {}
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            name = names.get(message.get("tool_call_id", "")) or message.get("name", "the tool")
            plain.append({**message, "role": "user", "content": f"The result of {name}:\n{message['content']}"})
        elif calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            lines = [message["content"], *(plain_call(**call["function"]) for call in calls)]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(others | {"content": "\n".join(filter(None, lines))})
        else:
            plain.append(message)
    return _joined(plain)


def with_request_to_call(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Describe the tools at the end, which keeps the template's own system prompt and the cached prefix."""
    lines = ['Call one of these functions. Reply only with {"name": ..., "arguments": {...}} in JSON.']
    lines += [_json({key: value for key, value in tool["function"].items() if key != "strict"}) for tool in tools]
    return _joined([*messages, {"role": "user", "content": "\n".join(lines)}])


def with_request_to_answer(messages: Sequence[Message]) -> list[Message]:
    """After a result and without this, a small model copies its call."""
    return _joined([*messages, {"role": "user", "content": "Use it to answer me in words."}])


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Join the user's consecutive messages, since many templates insist that the roles alternate."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == runs[-1][0]["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_user_message(run) if run[0]["role"] == "user" else run[0] for run in runs]


def _user_message(run: Sequence[Message]) -> Message:
    images = {"images": found} if (found := images_of(run)) else {}
    return {"role": "user", "content": "\n\n".join(message["content"] for message in run), **images}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
