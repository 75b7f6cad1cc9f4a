"""Prompts as callers hold them: text, messages with tools, or token ids in any form that a tokenizer returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers.utils import get_json_schema

from drafthead.chat.chat import Chat, Message
from drafthead.chat.images import ImageReader
from drafthead.chat.messages import (
    is_message,
    read_messages,
    read_role,
    read_tools,
    with_images_added,
    with_images_read,
)
from drafthead.chat.processor import PlacedImage
from drafthead.inference.arguments import wrong_type
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import is_valid_text

Prompt = str | Sequence[Message] | Sequence[int] | Tensor | Mapping[str, Any]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]

_MESSAGE = '{"role": "user", "content": "..."}'
_FORMS = f"a string, a list of messages such as {_MESSAGE}, or token ids"


LOCAL_IMAGES = ImageReader(Path(), url_advice="download it, and give its path or its bytes")


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    images: tuple[PlacedImage, ...] = ()


def encode_prompt(
    prompt: Prompt | None,
    chat: Chat,
    vocab_size: int,
    tools: Tools | None = None,
    images: Any = None,
    reader: ImageReader = LOCAL_IMAGES,
) -> EncodedPrompt:
    """Text and messages go through the chat template. Token ids are taken as they are."""
    images = [] if images is None else images if isinstance(images, list | tuple) else [images]
    if isinstance(prompt, str):
        require(is_valid_text(prompt), "The prompt is not valid UTF-8.")
        prompt = [{"role": "user", "content": prompt}]
    items = _unpacked(prompt)
    if not isinstance(items, list | tuple):
        raise wrong_type("prompt", _FORMS, prompt)
    if any(isinstance(item, Mapping) for item in items):
        return _encode_messages(items, _with_tools(chat, tools), images, reader)
    require(not images, "images go into the chat template, which token ids have passed already. Give messages instead.")
    require(
        tools in (None, [], ()),
        "tools go into the chat template, which token ids have passed already. Give messages instead.",
    )
    return EncodedPrompt(_token_ids(items, vocab_size))


def split_prompts(prompts: object) -> list[Any]:
    """The prompts of a batch, which is any collection of prompts, or what a tokenizer returns for several texts."""
    items = _unpacked(prompts)
    if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise wrong_type("prompts", "a list of prompts", prompts)
    items = list(items)
    require(
        not any(isinstance(item, Integral) or is_message(item) for item in items),
        "prompts holds the tokens or messages of one prompt. Put that prompt in a list, or use generate.",
    )
    return items


def _unpacked(value: Any) -> Any:
    """A tensor or an array as lists, and a tokenizer's result as its ids without padding. Anything else stays."""
    if not (isinstance(value, Mapping) and "input_ids" in value):
        return value.tolist() if hasattr(value, "tolist") else value
    require(
        not any(word in str(name) for name in value for word in ("pixel", "image", "features")),
        "The prompt is a processor's result, of which only the token ids would be read. Give messages with images.",
    )
    ids, mask = _unpacked(value["input_ids"]), _unpacked(value.get("attention_mask"))
    try:
        return ids if mask is None else _unpadded(ids, mask)
    except (TypeError, ValueError) as error:
        raise InputError("The prompt's attention_mask must have the shape of its input_ids.") from error


def _unpadded(ids: Any, mask: Any) -> list[Any]:
    pairs = zip(ids, mask, strict=True)
    return [_unpadded(item, kept) if isinstance(item, list) else item for item, kept in pairs if kept]


def _token_ids(items: Sequence[Any], vocab_size: int) -> list[int]:
    items = [_unpacked(item) for item in items]
    if items and all(isinstance(item, list | tuple | str) for item in items):
        require(len(items) == 1, f"prompt holds {len(items)} prompts. Use generate_batch for several.")
        items = items if isinstance(items[0], str) else items[0]  # a tokenizer returns a batch of one
    for token in items:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise InputError(f"prompt must be {_FORMS}, but it holds a {type(token).__name__}.")
        require(
            0 <= int(token) < vocab_size,
            f"prompt holds the token id {token}, and the target's go from 0 to {vocab_size - 1}. Check the tokenizer.",
        )
    return [int(token) for token in items]


def _with_tools(chat: Chat, tools: Tools | None) -> Chat:
    """As in transformers, a tool is a JSON schema, or a function with type hints and a docstring."""
    if tools is None:
        return chat
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise wrong_type("tools", "a list of JSON schemas or functions", tools)
    try:
        schemas = read_tools([get_json_schema(tool) if callable(tool) else tool for tool in tools])
    except Exception as error:  # transformers raises errors of several types for a function that it cannot describe
        raise InputError(f"Cannot read tools: {first_line(error)}.") from error
    chat = chat.with_options(schemas)
    require(not tools or chat.shows_tools, "The target's chat template ignores tools. Leave them out.")
    return chat


def _encode_messages(items: Sequence[Any], chat: Chat, images: Sequence[Any], reader: ImageReader) -> EncodedPrompt:
    for index, item in enumerate(items):
        require(is_message(item), f"Item {index} of the prompt is not a message such as {_MESSAGE}, with a known role.")
        # The reader of data sets spells out a number, which from a program is more likely a mistake.
        if read_role(item) != "tool" and not isinstance(item.get("content"), str | list | None):
            raise wrong_type(f"The content of message {index} of the prompt", "a string", item["content"])
    try:
        given = read_messages(list(items))
        messages = with_images_read(with_images_added(given, images) if images else given, reader)
    except InputError as error:
        raise InputError(f"Cannot read the prompt: {error}.") from error
    require(
        any(message["content"] or message.get("tool_calls") for message in messages),
        "The prompt is empty. Give some text to reply to.",
    )
    chat.check(messages)
    tokens = chat.encode_prompt(messages)
    return EncodedPrompt(tokens, chat.place_images(tokens, messages))
