"""Turn one row of a data file into a conversation. Each row's keys decide its shape, so a file may mix shapes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any, TypeGuard

from drafthead.chat.images import ImageReader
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
from drafthead.chat.response_format import is_response_format, schema_in
from drafthead.data import columns
from drafthead.data.columns import AmbiguousRow, Cells, Fields, is_empty, list_in, named_inputs, parse_nested
from drafthead.data.conversation import Conversation, Turn
from drafthead.data.row_images import with_column_images, with_images_loaded
from drafthead.data.sources.records import CONVERSATION_ID, TOO_DEEP, BadRow, is_too_deep
from drafthead.runtime.errors import InputError, require

_TEMPLATE_ARGS = ("chat_template_kwargs", "template_args")
_MAX_TEMPERATURE, _MAX_REPLY_LIMIT = 100, 2**31
_LOGGED = "logged request"
_PROMPT_ROLES = ("user", "tool")  # the roles whose messages call for a reply
_SPEAKERS = ("role", "from", "speaker", "sender", "author")
_FAILED_STATUS = re.compile(r"[45]\d\d\b|failed|error", re.IGNORECASE)
# A list of messages that is cut short or lacks commas. One that closes and is followed by words is part of a prompt.
_BROKEN_MESSAGES = re.compile(r"""(?s)\s*\[\s*\{\s*["'](?:role|from|content)["']\s*:(?!.*\}\s*\][\s,]*+[^]{}"'])""")


def parse_row(
    row: Any,
    options: Mapping[str, str] | None = None,
    logged: bool = False,
    image_reader: Callable[[bool], ImageReader] = lambda _: ImageReader(),
) -> Conversation:
    """`options` are the source's column options. Raises BadRow or AmbiguousRow.

    With `logged`, the row is one request from a log: its earlier replies are history, and only a last one carries loss.
    `image_reader` is told whether the row is such a request.
    """
    try:
        cells = Cells({"messages": row} if isinstance(row, list) else row, options)
        parsed = _parse_shape(cells, logged)
        conversation = with_column_images(parsed, cells)
        if conversation.images:
            reader = image_reader(logged or conversation.shape == _LOGGED)
            is_guessed = not parsed.images and not cells.image_is_named
            conversation = with_images_loaded(conversation, reader, is_guessed)
        return replace(conversation, columns=cells.scalars(), unused_columns=tuple(cells.unused()))
    except InputError as error:
        raise BadRow(str(error)) from None
    except RecursionError:  # from deeply nested JSON inside a text cell
        raise BadRow(TOO_DEEP) from None


def _parse_shape(cells: Cells, logged: bool) -> Conversation:
    """Try the shapes in order: a logged request, a list of messages or turns, prompt columns, and plain text."""
    for key in columns.REQUESTS:
        if request := _request_in(cells.fields.get(key)):
            cells.take(key)  # a request holds all that was sent, so no other column belongs to its prompt
            return _with_inputs(_from_request(Cells(request), cells), cells)
    lists = {key: items for key in (*columns.MESSAGES, "turns") if (items := list_in(cells.fields.get(key)))}
    require(not lists.keys() >= {"messages", "turns"}, 'it has both "messages" and "turns"')
    if lists:
        key, items = next(iter(lists.items()))
        conversation = _with_inputs(_from_list(cells, key, items, logged), cells)
        option = "turns" if key == "turns" else "messages"
    elif prompt_key := _prompt_key(cells):
        key, option, conversation = prompt_key, "prompt", _from_prompt(cells, prompt_key, logged)
    else:
        key, conversation = _from_text(cells, logged)
        conversation = _with_inputs(conversation, cells)
        option = "text" if conversation.kind == "text" else "messages"
    columns.check_nothing_left_out(cells, conversation, f"{option}={key}")
    return conversation


def _request_in(value: Any) -> Fields | None:
    """The body of an API request, which a log may wrap with its URL and headers. None for any other value."""
    if not isinstance(value := parse_nested(value), dict):
        return None
    fields = read_fields(value, "the request")
    return fields if fields.keys() & {"messages", "input", "prompt"} else _request_in(fields.get("body"))


def _from_list(cells: Cells, key: str, items: list[Any], logged: bool) -> Conversation:
    cells.take(key)
    if all(not isinstance(item, dict) for item in items):
        if key == "turns":  # the texts are all the user's, and each starts a turn
            items, logged = [message for text in items for message in _message_pair(text, None)][:-1], False
        else:  # in any other list of plain texts, the user and the assistant take turns
            items = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(items)]
    elif key == "messages" and _looks_logged(cells, items):
        return _from_request(cells, cells)
    if "reply" in cells.named and not _ends_in_reply(items):
        items = _with_reply(items, cells.take("reply"))
    return _from_messages(items, cells, key, logged)


def _message_pair(prompt: Any, reply: Any) -> list[Fields]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _looks_logged(cells: Cells, items: list[Any]) -> bool:
    """Whether these messages are a request: beside a model or a response, and not ending in a reply."""
    has_log_columns = cells.fields.keys() & {"model", "response", "completion", "reply"} or _has_response_choices(cells)
    return not _ends_in_reply(items) and bool(has_log_columns)


def _ends_in_reply(items: list[Any]) -> bool:
    return read_role(read_fields(items[-1], "a message")) in ("assistant", "call")


def _has_response_choices(cells: Cells) -> bool:
    """Whether `choices` holds the replies of an OpenAI response, and not the answers to a multiple-choice question."""
    choices = list_in(cells.fields.get("choices"))
    keys = choices[0].keys() if choices and isinstance(choices[0], dict) else set()
    return bool(keys & {"message", "finish_reason"}) or (
        "model" in cells.fields and "text" in keys and "label" not in keys
    )


def _prompt_key(cells: Cells) -> str | None:
    """The column that holds the prompt, if the row has one."""
    paired = (ask for ask, answer in columns.PAIRS if answer in cells.fields and isinstance(cells.fields.get(ask), str))
    if key := cells.find_or_empty(*columns.PROMPTS, *paired):
        return key
    return "input" if cells.inputs and not cells.find(*columns.TEXTS) else None


def _from_prompt(cells: Cells, key: str, logged: bool) -> Conversation:
    """Read a row whose column `key` holds the prompt: as text, as messages, or as a whole request."""
    prompt = cells.fields.get(key)
    if isinstance(inner := parse_nested(prompt), dict) and _messages_in(inner.get("messages")):
        cells.take(key)
        return _with_inputs(_from_request(Cells(inner), cells), cells)
    messages = _messages_in(prompt)
    if not messages and key in ("prompt", "input") and _has_response_choices(cells):
        return _with_inputs(_from_request(cells, cells), cells)
    reply_key = cells.find_or_empty(*columns.REPLIES)
    reply, shape = cells.take(reply_key), f" and {reply_key}" if reply_key else ""
    if messages:
        cells.take(key)
        items = _with_reply(messages, reply, may_continue=isinstance(prompt, str) or not isinstance(reply, str))
        return _with_inputs(_from_messages(items, cells, key + shape, logged), cells)
    if not reply_key:
        _refuse_message_per_row(cells, key)
    is_broken = isinstance(inner, str) and _BROKEN_MESSAGES.match(inner)
    require(not is_broken, f'its "{key}" opens a list of messages that is not valid JSON')
    require(not isinstance(prompt, dict | list), f'its "{key}" is neither text nor a list of messages')
    require(not is_empty(prompt) or named_inputs(cells), f'its "{key}" is empty')
    parts = columns.prompt_parts(cells, key, reply)
    items = _with_reply([{"role": "user", "content": "\n\n".join(parts.values())}], reply)
    return _from_messages([*_history(cells), *items], cells, " + ".join(parts) + shape, logged)


def _with_reply(prompt: list[Any], reply: Any, may_continue: bool = False) -> list[Any]:
    """Append the reply. A JSON string is literal text, unless it repeats or continues the prompt's messages."""
    reply_messages = _messages_in(reply)
    if reply_messages[: len(prompt)] == prompt:
        return reply_messages
    continues = (
        may_continue
        and reply_messages
        and read_role(read_fields(reply_messages[0], "a message")) in ("assistant", "call")
    )
    return prompt + (reply_messages if continues else _reply_messages(reply))


def _history(cells: Cells) -> list[Any]:
    """The `history` column as messages, if it holds messages or pairs of prompt and reply. Else it is left unused."""
    history = list_in(cells.fields.get("history"))
    if history and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [message for pair in history for message in _message_pair(*pair)]
    if not _are_messages(history):
        return []
    cells.take("history")
    return history


def _from_text(cells: Cells, logged: bool) -> tuple[str, Conversation]:
    """Read a row that has no prompt column. Returns the column that was read, and the conversation."""
    fields = cells.fields
    _refuse_message_per_row(cells, cells.find(*columns.TEXTS, "value", "message"))
    if messages := _messages_in(fields.get("chosen")):
        cells.take("chosen")
        return "chosen", _from_messages(messages, cells, "chosen", logged)
    key = cells.find_or_empty(*columns.TEXTS)
    if key is None:
        if name := cells.find_or_empty(*columns.MESSAGES, "turns"):
            raise InputError(f'its "{name}" is {"empty" if is_empty(parse_nested(fields[name])) else "not a list"}')
        require("custom_id" not in fields or "response" not in fields, "it is a response without its request")
        raise InputError(
            'it has no "messages", "conversations", "turns", "prompt", "instruction", "question" or "text"; '
            "name the column with ::prompt=COLUMN"
        )
    text = cells.take(key)
    if messages := _messages_in(text):
        return key, _from_messages(messages, cells, key, logged)
    require(read_text(text).strip(), f'its "{key}" is empty')
    if "system" in cells.named:  # a document has no system prompt, so this text is a user's
        return key, _from_messages([{"role": "user", "content": text}], cells, key, logged)
    return key, Conversation(_split_turns([{"role": "user", "content": text}]), kind="text", shape=key)


def _refuse_message_per_row(cells: Cells, content: str | None) -> None:
    """Refuse a source with one message per row, since the assistant's messages would become prompts."""
    for name in cells.fields if content and not cells.prompt_is_named else ():
        role = read_role({"role": cells.fields[name]}) if name.endswith((*_SPEAKERS, "type")) else None
        # Any role in a speaker's column is evidence, unless the text is in a prompt column, which may name its sender.
        # Other columns, such as `type`, must say assistant, or say system beside a conversation id.
        is_other_side = role == "assistant" or (role == "system" and any(map(CONVERSATION_ID.fullmatch, cells.fields)))
        if is_other_side or (role and name in _SPEAKERS and content not in columns.PROMPTS):
            raise AmbiguousRow(
                f"it is one message ({name}, {content}), so the source seems to have one message per row. Save each "
                f'conversation as one row, with a list of "messages", or add ::prompt={content} if every row is a '
                "prompt"
            )


def _from_request(request: Cells, row: Cells) -> Conversation:
    """Read a request to OpenAI's chat, responses or completions API. The row around it may hold the response."""
    require("embeddings" not in str(row.fields.get("url", "")), "it asks for an embedding, not a reply")
    response = row.take("response", "response_body", "completion", "reply")
    if isinstance(stored := parse_nested(response), dict) and stored.keys() & {"choices", "body", "error"}:
        response = stored  # any other JSON in a text cell is the model's own reply
    if response is None and _has_response_choices(row):
        response = {**row.fields, "choices": parse_nested(row.take("choices"))}
    replies = [] if _has_failed_status(row.fields) else _reply_messages(response)
    request.fields |= {key: row.named[key] for key in ("system", "tools") if key in row.named}
    question = parse_nested(request.take("messages")) if "messages" in request.fields else request.take("input")
    if question is None and request.find(*columns.SYSTEMS):  # as in Ollama, the prompt is then a chat message
        question = request.take("prompt")
    if question is not None:
        items = question if isinstance(question, list) else [{"role": "user", "content": question}]
        return _from_messages([*items, *replies], request, _LOGGED, True, (*columns.SYSTEMS, "instructions"))
    prompt = request.take("prompt")
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    require(isinstance(prompt, str), 'its request has no "messages", and no "prompt" that is one text')
    turns = _split_turns([{"role": "user", "content": prompt}, *replies], logged=True)
    return _with_sampling(Conversation(turns, kind="completion", shape="logged completion"), request)


def _with_sampling(conversation: Conversation, request: Cells) -> Conversation:
    """Add the temperature, the length limit and the format that a request asked for."""
    temperature = request.take_number(columns.TEMPERATURES, 0, _MAX_TEMPERATURE)
    limit = request.take_number(columns.REPLY_LIMITS, 1, _MAX_REPLY_LIMIT)
    asked = replace(conversation, temperature=temperature, max_new_tokens=int(limit) if limit else None)
    for path in columns.RESPONSE_FORMATS:
        if is_response_format(response_format := parse_nested(columns.look_up(request.fields, path))):
            request.take(path.partition(".")[0])
            require(not is_too_deep(response_format), TOO_DEEP)
            return replace(asked, schema=schema_in(read_json_value(response_format, "its response_format")))
    return asked


def _reply_messages(value: Any) -> list[Any]:
    """The assistant messages in a reply column or an API response. A failed request has none."""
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
        has_reply = response.keys() & {"content", "tool_calls"} or is_message(response)
        messages = [{"role": "assistant", **response}] if has_reply else []
    is_cut_off = response.get("finish_reason") == "length" or response.get("status") == "incomplete"
    return [{**message, "finish_reason": "length"} for message in messages] if is_cut_off else messages


def _has_failed_status(fields: Fields) -> bool:
    return any(_FAILED_STATUS.match(str(fields.get(key))) for key in ("status_code", "status"))


def _from_messages(
    items: list[Any], cells: Cells, shape: str, logged: bool = False, systems: tuple[str, ...] = columns.SYSTEMS
) -> Conversation:
    """Split messages into turns, and add the row's system prompt, tools and template arguments."""
    turns = _split_turns(items, logged)
    if system := cells.take(*systems):
        turns = _with_system(turns, system)
    given = cells.take(*_TEMPLATE_ARGS)
    arguments = read_json_value(given, "chat_template_kwargs") if given else {}
    require(isinstance(arguments, dict), "its chat_template_kwargs are not a JSON object")
    if isinstance(effort := cells.take("reasoning_effort"), str):
        arguments.setdefault("reasoning_effort", read_text(effort))
    tools = read_tools(cells.take("tools", "functions"))
    require(not is_too_deep([tools, arguments]), TOO_DEEP)
    conversation = Conversation(turns, tools=tuple(tools), template_args=arguments, shape=shape)
    # A row of `messages` has the form of a request's body. In any other data set, a temperature could be anything.
    return _with_sampling(conversation, cells) if logged or shape == "messages" else conversation


def _with_system(turns: tuple[Turn, ...], system: Any) -> tuple[Turn, ...]:
    """Put the column's system prompt first. It is joined to one that the messages have, unless it repeats that."""
    (message,), messages = read_messages([{"role": "system", "content": system}]), turns[0].messages
    if messages[0]["role"] == "system":
        own, messages = messages[0]["content"], messages[1:]
        message["content"] = own if message["content"].strip() in own else f"{message['content']}\n\n{own}".strip()
    return (replace(turns[0], messages=(message, *messages)), *turns[1:])


def _with_inputs(conversation: Conversation, cells: Cells) -> Conversation:
    """Append the columns that `::input` names to the last user message before the first reply."""
    if not (inputs := named_inputs(cells)):
        return conversation
    first, *later = conversation.turns
    messages = list(first.messages)
    index = max(index for index, message in enumerate(messages) if message["role"] == "user")
    messages[index] = {**messages[index], "content": "\n\n".join([messages[index]["content"], *inputs.values()])}
    return replace(conversation, turns=(replace(first, messages=tuple(messages)), *later))


def _messages_in(value: Any) -> list[Any]:
    """The messages in a cell, which may hold them as JSON text. Empty if it holds anything else."""
    if not isinstance(value, str):
        return value if _are_messages(value) else []
    # Text may be a prompt that merely quotes JSON, so here every item needs a known role and content.
    items = parse_nested(value)
    items = items if isinstance(items, list) else [items]
    return items if all(map(is_message, items)) else []


def _are_messages(value: Any) -> TypeGuard[list[Any]]:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and {"role", "from"} & set(map(field_name, item)) for item in value)
    )


def _split_turns(items: Any, logged: bool = False) -> tuple[Turn, ...]:
    """Split messages into turns, one for each reply that carries loss. In a logged request, only a final one does."""
    messages = read_messages(items)
    last_prompt = max((index for index, message in enumerate(messages) if message["role"] in _PROMPT_ROLES), default=0)
    answered: list[tuple[Turn, list[Message]]] = []  # each turn, and the messages that make up its reply
    pending: list[Message] = []
    needs_reply = False
    for index, (item, message) in enumerate(zip(items, messages, strict=True)):
        if message["role"] != "assistant":
            pending.append(message)
            needs_reply = needs_reply or message["role"] in _PROMPT_ROLES
            continue
        fields = read_fields(item, "a message")
        is_history = fields.get("weight") in (0, "0") or (logged and index < last_prompt)
        cut_off = fields.get("finish_reason") == "length"
        if needs_reply and not is_history:
            answered.append((Turn(tuple(pending), cut_off=cut_off), [message]))
            pending, needs_reply = [], False
        elif answered and not pending and not is_history:  # one reply in several messages, such as text and then a call
            turn, parts = answered[-1]
            parts.append(message)
            answered[-1] = replace(turn, cut_off=cut_off), parts
        else:  # history, or a greeting that answers nobody
            pending.append(message)
    turns = [replace(turn, reply=_join_reply(parts)) for turn, parts in answered]
    if needs_reply and pending[-1]["role"] != "assistant":
        turns.append(Turn(tuple(pending)))
    require(turns and _has_role(turns[0].messages, "user"), "it has no user turn")
    for turn in turns:
        has_text = any(message["role"] == "user" and message["content"].strip() for message in turn.messages)
        require(has_text or _has_role(turn.messages, "tool"), "a turn has no text from the user")
    return tuple(turns)


def _has_role(messages: Sequence[Message], role: str) -> bool:
    return any(message["role"] == role for message in messages)


def _join_reply(parts: Sequence[Message]) -> Message | None:
    """Join consecutive assistant messages into one reply. None if they are all empty."""
    replies = list(dropwhile(lambda part: not part["content"].strip() and part.keys() == {"role", "content"}, parts))
    if len(replies) <= 1:
        return replies[0] if replies else None
    joined: dict[str, Any] = {"role": "assistant", "content": ""}
    for key in ("content", "reasoning_content"):
        if texts := [reply[key] for reply in replies if reply.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for reply in replies for call in reply.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
