"""One record to a conversation. Its shape is told from its own keys, so a file may mix them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any, TypeGuard

from drafthead.chat.messages import (
    FAILED_ENDINGS,
    Message,
    field_name,
    first_of,
    is_message,
    read_fields,
    read_json_value,
    read_messages,
    read_role,
    read_text,
    read_tools,
)
from drafthead.data.columns import (
    MESSAGES,
    PAIRS,
    PROMPTS,
    REPLIES,
    REQUESTS,
    SYSTEMS,
    TEXTS,
    AmbiguousRow,
    Cells,
    Fields,
    check_nothing_left_out,
    is_empty,
    joined_prompt,
    named_inputs,
    structured,
)
from drafthead.data.conversation import Conversation, Turn
from drafthead.data.sources.records import TOO_DEEP, BadRow, is_too_deep
from drafthead.runtime.errors import InputError, require

_TEMPLATE_ARGS = ("chat_template_kwargs", "template_args")
_SPEAKERS = ("role", "from", "speaker", "sender", "author")
_FAILED_STATUS = re.compile(r"[45]\d\d\b|failed|error", re.IGNORECASE)
_MESSAGES_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from|content)["']\s*:""")


def parse_row(row: Any, columns: Mapping[str, str] | None = None, logged: bool = False) -> Conversation:
    """`columns` maps our names to the row's. Raises BadRow or AmbiguousRow."""
    try:
        cells = Cells({"messages": row} if isinstance(row, list) else row, columns)
        conversation = _detect(cells, logged)
        return replace(conversation, columns=cells.scalars(), unused_columns=tuple(cells.unused()))
    except InputError as error:
        raise BadRow(str(error)) from None
    except RecursionError:  # in JSON that was stored as text
        raise BadRow(TOO_DEEP) from None


def _detect(cells: Cells, logged: bool) -> Conversation:
    for key in REQUESTS:
        if request := _request_in(cells.fields.get(key)):
            cells.take(key)  # a request holds all that was sent, so no other column belongs to its prompt
            return _with_inputs(_request(Cells(request), cells), cells)
    lists = {key: items for key in (*MESSAGES, "turns") if (items := _list_in(cells.fields.get(key)))}
    require(not lists.keys() >= {"messages", "turns"}, 'it has both "messages" and "turns"')
    if lists:
        key, items = next(iter(lists.items()))
        conversation = _with_inputs(_from_list(cells, key, items, logged), cells)
        option = "turns" if key == "turns" else "messages"
    elif prompt_key := _prompt_key(cells):
        key, option, conversation = prompt_key, "prompt", _from_prompt(cells, prompt_key, logged)
    else:
        key, conversation = _from_text(cells, logged)
        option, conversation = "text" if conversation.kind == "text" else "messages", _with_inputs(conversation, cells)
    check_nothing_left_out(cells, conversation, f"{option}={key}")
    return conversation


def _list_in(value: Any) -> list[Any]:
    return items if isinstance(items := structured(value), list) else []


def _request_in(value: Any) -> Fields | None:
    """A request's body, which a log may wrap with its URL and headers."""
    if not isinstance(value := structured(value), dict):
        return None
    fields = read_fields(value, "the request")
    return fields if fields.keys() & {"messages", "input", "prompt"} else _request_in(fields.get("body"))


def _from_list(cells: Cells, key: str, items: list[Any], logged: bool) -> Conversation:
    cells.take(key)
    if all(not isinstance(item, dict) for item in items):
        has_replies = key != "turns"
        return _conversation(_plain_messages(items, has_replies), cells, key, logged and has_replies)
    if key == "messages" and _looks_logged(cells, items):
        return _request(cells, cells)
    return _conversation(items, cells, key, logged)


def _plain_messages(texts: list[Any], alternate: bool) -> list[Fields]:
    if alternate:
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [message for text in texts for message in _exchange(text, None)]


def _exchange(prompt: Any, reply: Any) -> list[Fields]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _looks_logged(cells: Cells, items: list[Any]) -> bool:
    """A data set may name a model too, but its conversations end in a reply."""
    ends_in_reply = read_role(read_fields(items[-1], "a message")) in ("assistant", "call")
    is_marked = cells.fields.keys() & {"model", "response", "completion", "reply"} or _has_response_choices(cells)
    return not ends_in_reply and bool(is_marked)


def _has_response_choices(cells: Cells) -> bool:
    """`choices` holds the replies of an OpenAI response, or else the options of a multiple-choice question."""
    choices = _list_in(cells.fields.get("choices"))
    keys = choices[0].keys() if choices and isinstance(choices[0], dict) else set()
    return bool(keys & {"message", "finish_reason"}) or (
        "model" in cells.fields and "text" in keys and "label" not in keys
    )


def _prompt_key(cells: Cells) -> str | None:
    """An empty one only if the row has no other, for the sake of the message."""
    fields = cells.fields
    names = (*PROMPTS, *(ask for ask, answer in PAIRS if answer in fields and isinstance(fields.get(ask), str)))
    if key := cells.find(*names) or next((name for name in names if name in fields), None):
        return key
    return "input" if cells.inputs and not cells.find(*TEXTS) else None


def _from_prompt(cells: Cells, key: str, logged: bool) -> Conversation:
    prompt = cells.fields.get(key)
    if isinstance(inner := structured(prompt), dict) and _messages_in(inner.get("messages")):
        cells.take(key)
        return _with_inputs(_request(Cells(inner), cells), cells)
    messages = _messages_in(prompt)
    if not messages and key in ("prompt", "input") and _has_response_choices(cells):
        return _with_inputs(_request(cells, cells), cells)
    reply_key = cells.find(*REPLIES) or next((name for name in REPLIES if name in cells.fields), None)
    reply, shape = cells.take(reply_key), f" and {reply_key}" if reply_key else ""
    if messages:
        cells.take(key)
        replies = _messages_in(reply) or _reply_messages(reply)
        items = replies if replies[: len(messages)] == messages else messages + replies
        return _with_inputs(_conversation(items, cells, key + shape, logged), cells)
    is_broken = isinstance(inner, str) and _MESSAGES_OPENING.match(inner)
    require(not is_broken, f'its "{key}" opens a list of messages that is not valid JSON')
    require(not isinstance(prompt, dict | list), f'its "{key}" is neither text nor a list of messages')
    require(not is_empty(prompt) or named_inputs(cells), f'its "{key}" is empty')
    parts = joined_prompt(cells, key, reply)
    asked = {"role": "user", "content": "\n\n".join(parts.values())}
    replies = _reply_messages(_messages_in(reply) or reply)
    return _conversation([*_history(cells), asked, *replies], cells, " + ".join(parts) + shape, logged)


def _history(cells: Cells) -> list[Any]:
    """Messages, or pairs of a prompt and its reply. In any other form it is left unused, and so refused."""
    history = _list_in(cells.fields.get("history"))
    if history and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [message for pair in history for message in _exchange(*pair)]
    if not _are_messages(history):
        return []
    cells.take("history")
    return history


def _from_text(cells: Cells, logged: bool) -> tuple[str, Conversation]:
    """Also returns the column that was read."""
    fields = cells.fields
    _check_is_no_message(cells)
    if messages := _messages_in(fields.get("chosen")):
        cells.take("chosen")
        return "chosen", _conversation(messages, cells, "chosen", logged)
    key = cells.find(*TEXTS) or next((name for name in TEXTS if name in fields), None)
    if key is None:
        for name in fields.keys() & {*MESSAGES, "turns"}:
            raise InputError(f'its "{name}" is {"empty" if is_empty(structured(fields[name])) else "not a list"}')
        require("custom_id" not in fields or "response" not in fields, "it is a response without its request")
        raise InputError(
            'it has no "messages", "conversations", "turns", "prompt", "instruction", "question" or "text"; '
            "name the column with ::prompt=COLUMN"
        )
    text = cells.take(key)
    if messages := _messages_in(text):
        return key, _conversation(messages, cells, key, logged)
    require(read_text(text).strip(), f'its "{key}" is empty')
    if "system" in cells.named:  # a document has no system prompt, so this text is a user's
        return key, _conversation([{"role": "user", "content": text}], cells, key, logged)
    return key, Conversation(split_turns([{"role": "user", "content": text}]), kind="text", shape=key)


def _check_is_no_message(cells: Cells) -> None:
    """Read as rows of text, the system's and the assistant's messages would become prompts."""
    speaker = next((name for name in _SPEAKERS if read_role({"role": cells.fields.get(name)})), None)
    content = cells.find(*TEXTS, "value", "message")
    if speaker and content and not cells.is_settled:
        raise AmbiguousRow(
            f"it is one message ({speaker}, {content}), so the source seems to have one message per row. Save each "
            f'conversation as one row, with a list of "messages", or add ::prompt={content} if every row is a prompt'
        )


def _request(request: Cells, row: Cells) -> Conversation:
    """OpenAI's chat, responses and completions requests, alone, in a batch file, or logged with their response."""
    require("embeddings" not in str(row.fields.get("url", "")), "it asks for an embedding, not a reply")
    response = row.take("response", "response_body", "completion", "reply")
    if isinstance(stored := structured(response), dict) and stored.keys() & {"choices", "body", "error"}:
        response = stored  # any other JSON in a text is what the model wrote
    if response is None and _has_response_choices(row):
        response = {**row.fields, "choices": structured(row.take("choices"))}
    replies = [] if _has_failed_status(row.fields) else _reply_messages(response)
    request.fields |= {key: row.named[key] for key in ("system", "tools") if key in row.named}
    asked = structured(request.take("messages")) if "messages" in request.fields else request.take("input")
    if asked is None and request.find(*SYSTEMS):  # then its prompt was put into a template too, as Ollama does
        asked = request.take("prompt")
    if asked is not None:
        items = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        return _conversation([*items, *replies], request, "logged request", True, (*SYSTEMS, "instructions"))
    prompt = request.take("prompt")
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


def _conversation(
    items: list[Any], cells: Cells, shape: str, logged: bool = False, systems: tuple[str, ...] = SYSTEMS
) -> Conversation:
    turns = split_turns(items, logged)
    if system := cells.take(*systems):
        turns = _with_system(turns, system)
    given = cells.take(*_TEMPLATE_ARGS)
    arguments = read_json_value(given, "chat_template_kwargs") if given else {}
    require(isinstance(arguments, dict), "its chat_template_kwargs are not a JSON object")
    if isinstance(effort := cells.take("reasoning_effort"), str):
        arguments.setdefault("reasoning_effort", read_text(effort))
    tools = read_tools(cells.take("tools", "functions"))
    require(not is_too_deep([tools, arguments]), TOO_DEEP)
    return Conversation(turns, tools=tuple(tools), template_args=arguments, shape=shape)


def _with_system(turns: tuple[Turn, ...], system: Any) -> tuple[Turn, ...]:
    """If the messages have a system prompt of their own, the column's goes before it, unless it is a copy."""
    (message,), messages = read_messages([{"role": "system", "content": system}]), turns[0].messages
    if messages[0]["role"] == "system":
        own, messages = messages[0]["content"], messages[1:]
        message["content"] = own if message["content"].strip() in own else f"{message['content']}\n\n{own}".strip()
    return (replace(turns[0], messages=(message, *messages)), *turns[1:])


def _with_inputs(conversation: Conversation, cells: Cells) -> Conversation:
    """The columns of the option `input` follow the last user message before the first reply."""
    if not (inputs := named_inputs(cells)):
        return conversation
    first, *later = conversation.turns
    messages = list(first.messages)
    at = max(at for at, message in enumerate(messages) if message["role"] == "user")
    messages[at] = {**messages[at], "content": "\n\n".join([messages[at]["content"], *inputs.values()])}
    return replace(conversation, turns=(replace(first, messages=tuple(messages)), *later))


def _messages_in(value: Any) -> list[Any]:
    """The messages in a cell, which may hold them as text. Empty if it holds anything else."""
    if not isinstance(value, str):
        return value if _are_messages(value) else []
    items = structured(value)
    items = items if isinstance(items, list) else [items]
    return items if all(map(is_message, items)) else []


def _are_messages(value: Any) -> TypeGuard[list[Any]]:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and {"role", "from"} & set(map(field_name, item)) for item in value)
    )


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
