"""Convert messages to token ids and back with the target's own chat template, for data, evaluation and decoding."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from drafthead.chat.images import Image
from drafthead.chat.messages import IMAGE_MARK, Message, images_of
from drafthead.chat.processor import PROCESSOR_KWARGS, PlacedImage, Processor
from drafthead.chat.reply_text import unfinished_reasoning, written_text
from drafthead.chat.template import END_THINK, MARK, Inexpressible, Template
from drafthead.runtime.errors import require

__all__ = ["OVERRIDE", "Chat", "Message"]

OVERRIDE = "chat_template"  # the template argument that replaces the template, as in transformers
_RESERVED = frozenset({"conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message"})
_PASSED_TO_TEMPLATE = frozenset({"tools", "documents", "kwargs"})  # parameters that transformers only passes on
_ANCHOR_CHARACTERS = 64  # how much of a prompt is tokenised together with the text that follows it
_CHARACTERS_PER_TOKEN = 16  # an upper estimate, well over twice the usual


class Chat:
    """A tokenizer and its chat template. A target with no template, such as GPT-2, continues the plain text.

    The `limit` of the encoding methods saves time on very long text. Tokens past it may be missing or wrong, but a
    result that was truncated is always longer than the limit.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: frozenset[int],
        template_args: Mapping[str, Any],
        processor: Processor | None = None,
    ) -> None:
        self.tokenizer, self.end_tokens, self._processor = tokenizer, end_tokens, processor
        options = template_args.get(PROCESSOR_KWARGS, {})
        require(isinstance(options, Mapping), f"{PROCESSOR_KWARGS} must hold the processor's options by name.")
        self._image_options = json.dumps(options, sort_keys=True)
        added = tokenizer.added_tokens_decoder
        self.control_tokens = frozenset(token for token in added if added[token].special) | end_tokens
        consumed = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - _PASSED_TO_TEMPLATE
        self._forbidden_in_requests = _RESERVED | consumed | {PROCESSOR_KWARGS}
        self._variant = lru_cache(maxsize=64)(self._make_variant)
        self._decode_one: Callable[..., str] = lru_cache(maxsize=2**14)(
            partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        )
        self._set_template(template_args)

    def with_options(
        self, tools: Sequence[Any] | None = None, template_args: Mapping[str, Any] | None = None
    ) -> "Chat":
        """A copy for one row or request, whose own tools and template arguments take precedence."""
        own = {**(template_args or {}), **({"tools": list(tools)} if tools else {})}
        _refuse_reserved(own, self._forbidden_in_requests)
        return self._variant(json.dumps(self.template_args | own)) if own and self._template else self

    def without_template(self) -> "Chat":
        """A copy that encodes text as it stands, for completion requests."""
        plain = copy.copy(self)
        plain._template = None
        return plain

    @property
    def template(self) -> Template | None:
        return self._template

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def shows_tools(self) -> bool:
        return bool(self._template and self._template.shows_tools)

    @property
    def reasons(self) -> bool:
        """Whether the template expects reasoning before an answer. A prompt that closes the reasoning turns it off."""
        if not (template := self._template):
            return False
        prompt, (opening, closing) = self.render_prompt([{"role": "user", "content": MARK}]), template.think_tags
        has_place = bool(template.after_reasoning or template.knows_think_tags)
        return prompt.rstrip().endswith(opening) or (has_place and not prompt.rstrip().endswith(closing))

    def check(self, messages: Sequence[Message]) -> None:
        """Raise Inexpressible if the template would silently leave out part of these messages."""
        if self._template:
            self._template.check(messages)
        elif any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            raise Inexpressible("tool calls, since the target has none")

    @property
    def takes_images(self) -> bool:
        return bool(self._processor and self._processor.is_expected)

    def check_images(self, images: Sequence[Image]) -> None:
        """Raise InputError unless the target can read each image. Before this, only its header has been decoded."""
        for image in images:
            self.render_prompt([{"role": "user", "content": IMAGE_MARK, "images": [image]}])

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """The text that the target reads before it replies to `messages`, with the tokens of their images."""
        if images := images_of(messages):
            require(self._template and self._processor, "The target has no chat template, so it takes no images.")
            assert self._template and self._processor
            return self._processor.expand(self._template.render(messages, True), images, self._image_options)
        if self._template:
            return self._template.render(messages, add_generation_prompt=True)
        return "\n\n".join(message["content"] for message in messages)

    def encode_prompt(self, messages: Sequence[Message], limit: int | None = None) -> list[int]:
        return self.encode_rendered(self.render_prompt(messages), limit)

    def place_images(self, tokens: Sequence[int], messages: Sequence[Message]) -> tuple[PlacedImage, ...]:
        """Where the images of `messages` lie in the tokens of their prompt, which must not have been truncated."""
        images = images_of(messages)
        return self._processor.place(tokens, images, self._image_options) if images and self._processor else ()

    def encode_rendered(self, text: str, limit: int | None = None) -> list[int]:
        """The tokens of a rendered prompt. A start token is added only if no template or text has written one."""
        start = self.tokenizer.bos_token
        adds_start = not self._template and not (start and text.startswith(start))
        return self._encode(self._truncate(text, limit), add_special_tokens=adds_start)

    def encode_user_prefix(self, text: str) -> list[int]:
        """A first user turn that breaks off after `text`, for the target to continue as the user."""
        rendered = self.render_prompt([{"role": "user", "content": MARK}])
        require(MARK in rendered, "The target's chat template leaves out the user's text.")
        return self.encode_rendered(rendered.partition(MARK)[0] + text)

    def encode_reply(
        self, messages: Sequence[Message], reply: Message, finished: bool = True, limit: int | None = None
    ) -> list[int]:
        """The tokens that the target would have written, had it answered `messages` with `reply`."""
        self.check([*messages, reply])
        # The reply is found in what the template renders, where each image is still one placeholder.
        prompt = self._template.render(messages, True) if self._template else self.render_prompt(messages)
        if not self._template:
            return self.encode_continuation(prompt, self._truncate(reply["content"], limit), finished)
        if not finished and (reasoning := unfinished_reasoning(self._template, messages, reply, prompt)):
            return self.encode_continuation(prompt, self._truncate(reasoning, limit), finished)
        closing, trailer = self._template.ending
        written = self._truncate(written_text(self._template, messages, reply, prompt).removesuffix(trailer), limit)
        if finished and reply.get("tool_calls"):
            if opener := self._template.result_opener:
                return self._with_end_token(self._encode_after(prompt, written.rstrip() + opener), None)
            if not written.endswith(closing):  # a call may have an end token of its own
                return self._with_end_token(self._encode_after(prompt, written), None)
        return self.encode_continuation(prompt, written.removesuffix(closing), finished)

    def encode_continuation(self, prompt: str, text: str, finished: bool) -> list[int]:
        """The tokens of `text` as the target would write it after `prompt`, and the end of its turn if `finished`."""
        closing = self._template.ending[0] if self._template and finished else ""
        default_end = min(self.end_tokens, default=None) if finished and not closing else None
        return self._with_end_token(self._encode_after(prompt, text + closing), default_end)

    def encode_document(self, text: str, limit: int | None = None) -> list[int]:
        """The tokens of raw text, between a start token and an end token."""
        start = self.tokenizer.bos_token_id
        tokens = self._encode(self._truncate(text, limit))
        opening = [] if start is None or tokens[:1] == [start] else [start]
        ends = [] if tokens[-1:] and tokens[-1] in self.end_tokens else sorted(self.end_tokens)[:1]
        return opening + tokens + ends

    def parse_reply(self, reply: Sequence[int]) -> Message:
        """The target's reply as a message for the history, with its reasoning apart if the template expects that."""
        separator = self._template.after_reasoning if self._template else ""
        if separator and END_THINK not in separator:  # templates with think tags look for them in the content
            reasoning, found, answer = self.decode(reply).rpartition(separator)
            if found:
                texts = [self.decode_text(self._encode(part)) for part in (answer, reasoning)]
                return {"role": "assistant", "content": texts[0], "reasoning_content": texts[1]}
        return {"role": "assistant", "content": self.decode_text(reply)}

    def decode_text(self, tokens: Sequence[int], keep: frozenset[int] = frozenset()) -> str:
        """The text that a user sees, without end tokens and without special tokens other than those to `keep`."""
        hidden = self.control_tokens if keep else self.end_tokens
        shown = [token for token in tokens if token not in hidden or token in keep]
        if len(shown) == 1:  # a stream decodes every token alone as well
            return self._decode_one(shown[0], skip_special_tokens=not keep)
        return str(self.tokenizer.decode(shown, skip_special_tokens=not keep, clean_up_tokenization_spaces=False))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of all tokens, special ones included."""
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _set_template(self, template_args: Mapping[str, Any]) -> None:
        _refuse_reserved(template_args, _RESERVED)
        self.template_args = dict(template_args)
        self._template: Template | None = None
        if self.tokenizer.chat_template or template_args.get(OVERRIDE):
            ends = [text for token in sorted(self.end_tokens) if (text := self.decode([token]))]
            arguments = {name: value for name, value in template_args.items() if name != PROCESSOR_KWARGS}
            self._template = Template(self.tokenizer, arguments, ends, self._processor)

    def _make_variant(self, arguments: str) -> "Chat":
        variant = copy.copy(self)
        variant._set_template(json.loads(arguments))
        return variant

    def _truncate(self, text: str, limit: int | None) -> str:
        """Truncate long text to a prefix of well over `limit` tokens, since tokenising megabytes takes seconds."""
        if limit is None or len(text) <= (size := limit * _CHARACTERS_PER_TOKEN):
            return text
        return text[:size] if len(self._encode(text[:size])) > 2 * limit else text

    def _with_end_token(self, tokens: list[int], default_end: int | None) -> list[int]:
        """End a reply with one end token: its own last one, or else `default_end`.

        The target stops at its first end token, so one inside a reply is encoded again as ordinary tokens.
        """
        body = len(tokens)
        while body and tokens[body - 1] == tokens[-1] and tokens[-1] in self.end_tokens:
            body -= 1
        closed: list[int] = []
        for token in tokens[:body]:
            is_end = token in self.end_tokens
            closed += self._encode(self.decode([token]), split_special_tokens=True) if is_end else [token]
        return closed + (tokens[body : body + 1] or ([] if default_end is None else [default_end]))

    def _encode(self, text: str, add_special_tokens: bool = False, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False, **options))

    def _encode_after(self, prompt: str, text: str) -> list[int]:
        """Encode text after its prompt, since alone it gains a space under SentencePiece, unless the two then merge."""
        anchor = prompt[-_ANCHOR_CHARACTERS:]
        before, both = self._encode(anchor), self._encode(anchor + text)
        return both[len(before) :] if both[: len(before)] == before else self._encode(text)


def _refuse_reserved(template_args: Mapping[str, Any], reserved: frozenset[str]) -> None:
    found = sorted(reserved & template_args.keys())
    require(not found, f"Remove {', '.join(found)} from the template arguments: drafthead sets it.")
