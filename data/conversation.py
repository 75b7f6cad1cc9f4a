"""A conversation as the data gives it, and the multi-turn loop that reply generation and evaluation share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from drafthead.chat.chat import Chat, Message
from drafthead.chat.images import Image
from drafthead.chat.messages import images_of
from drafthead.chat.processor import PlacedImage
from drafthead.chat.response_format import Schema, as_response_format
from drafthead.inference.grammar import Grammar, reply_grammar
from drafthead.runtime.hashing import digest

# A completion is a prompt that is continued with no chat template. Text is a chat model's prompt, or else a document.
Kind = Literal["chat", "completion", "text"]

_NO_REPLY: Message = {"role": "assistant", "content": None}


@dataclass(frozen=True)
class Turn:
    messages: tuple[Message, ...]  # the messages since the last reply; for a logged request, its whole history
    reply: Message | None = None  # the reply in the data, if there is one
    cut_off: bool = False  # whether that reply stopped at a length limit


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    workload: str = ""
    origin: str = field(default="", compare=False)  # file and line, for messages
    tools: Sequence[Mapping[str, Any]] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    kind: Kind = "chat"
    # What a logged request asked for. An evaluation follows these, and they are no part of `id`.
    temperature: float | None = None
    max_new_tokens: int | None = None
    schema: Schema | None = None  # of its `response_format`, which reply writing follows too
    shape: str = field(default="", compare=False)  # how its row was read, such as "instruction and output"
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    unused_columns: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def id(self) -> str:
        """A hash of the prompts alone, so that seeds and the split survive reordering rows and renaming files."""
        prompts = [turn.messages for turn in self.turns]
        options = (list(self.tools), dict(self.template_args), self.kind == "completion")
        return digest(prompts, *options) if any(options) else digest(prompts)

    @property
    def replies_id(self) -> str:
        """A hash of the data's replies. Runs store it and `id`, so neither formula may change."""
        replies = [turn.reply for turn in self.turns]
        return digest(
            [reply["content"] if reply and reply.keys() == {"role", "content"} else reply for reply in replies]
        )

    @property
    def prompts(self) -> list[Message]:
        """The messages of all turns, without the replies."""
        return [message for turn in self.turns for message in turn.messages]

    @property
    def images(self) -> list[Image]:
        return images_of(self.prompts)

    @property
    def format_field(self) -> dict[str, Any]:
        """The `response_format` for the body of a request, or nothing if the reply is free text."""
        return {} if self.schema is None else {"response_format": as_response_format(self.schema)}

    def with_prompts(self, messages: Iterable[Message]) -> "Conversation":
        left = iter(messages)
        turns = (replace(turn, messages=tuple(islice(left, len(turn.messages)))) for turn in self.turns)
        return replace(self, turns=tuple(turns))

    def as_row(self, name_image: Callable[[Image], str] = Image.location) -> dict[str, Any]:
        """A JSON row that `parse_row` reads back as this conversation."""
        first = self.turns[0]
        row: dict[str, Any] = {"workload": self.workload}
        if self.kind == "text":
            return row | {"text": first.messages[0]["content"]}
        asked = {"temperature": self.temperature, "max_tokens": self.max_new_tokens, **self.format_field}
        asked = {key: value for key, value in asked.items() if value is not None}
        if self.kind == "completion":
            choice = {"text": first.reply["content"], **_ending(first)} if first.reply else {}
            request = {"prompt": first.messages[0]["content"], **asked}
            return row | {"request": request, "response": {"choices": [choice]}}
        messages: list[Message] = []
        for turn in self.turns:
            messages += [{**each, "weight": 0} if each["role"] == "assistant" else each for each in turn.messages]
            messages.append({**_NO_REPLY, **(turn.reply or {}), **_ending(turn)})
        messages = [{**m, "images": list(map(name_image, m["images"]))} if "images" in m else m for m in messages]
        if messages[-1] == _NO_REPLY and messages[-2]["role"] != "assistant":
            messages.pop()  # the empty reply is implied, and could take the row past the limit on messages
        options = {"tools": list(self.tools), "chat_template_kwargs": dict(self.template_args)}
        return row | {"messages": messages, **asked} | {key: value for key, value in options.items() if value}


def _ending(turn: Turn) -> dict[str, str]:
    return {"finish_reason": "length"} if turn.cut_off else {}


class History:
    """A conversation in progress: the number of the current turn, and the messages that make up its prompt."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.turn = 0
        self.messages: list[Message] = list(conversation.turns[0].messages)

    @property
    def finished(self) -> bool:
        return self.turn == len(self.conversation.turns)

    def add_reply(self, reply: Message) -> None:
        """Answer the current turn with `reply`, and move on to the next one.

        If the next turn holds tool results, they answer the calls in the data's own reply, so that reply is kept.
        """
        turns = self.conversation.turns
        own_reply = turns[self.turn].reply
        self.turn += 1
        following = () if self.finished else turns[self.turn].messages
        results_follow = any(message["role"] == "tool" for message in following)
        self.messages += [own_reply if own_reply and results_follow else reply, *following]


class Dialogue(History):
    """A history whose prompts and replies are tokens of the target's chat template."""

    def __init__(self, conversation: Conversation, chat: Chat) -> None:
        super().__init__(conversation)
        if conversation.kind == "completion":
            self.chat = chat.without_template()
        else:
            self.chat = chat.with_options(conversation.tools, conversation.template_args)

    def prompt(self, limit: int | None = None) -> list[int]:
        """The current turn's prompt. Raises InputError if the template cannot express its messages."""
        self.chat.check(self.messages)
        return self.chat.encode_prompt(self.messages, limit)

    def images_in(self, prompt: Sequence[int]) -> tuple[PlacedImage, ...]:
        return self.chat.place_images(prompt, self.messages)

    def grammar_after(self, prompt: Sequence[int]) -> Grammar | None:
        """Raises InputError if the row's schema cannot be used."""
        return reply_grammar(self.chat, prompt, self.conversation.schema)

    def add_reply_tokens(self, tokens: Sequence[int]) -> None:
        self.add_reply(self.chat.parse_reply(tokens))


HistoryT = TypeVar("HistoryT", bound=History)
RequestT = TypeVar("RequestT")


class TurnQueue(Generic[HistoryT, RequestT]):
    """The multi-turn loop. It hands out a conversation's next request as soon as the last one has been answered.

    A conversation ends early when it is given no reply, or when `make_request` returns None for it.
    """

    def __init__(self, histories: Sequence[HistoryT], make_request: Callable[[HistoryT], RequestT | None]) -> None:
        self._make_request = make_request
        self._asked = dict.fromkeys(histories, -1)  # the latest turn that was handed out

    def take(self, histories: Iterable[HistoryT] | None = None) -> dict[HistoryT, RequestT]:
        """The requests that are due, for `histories` or for all."""
        due = [each for each in histories or self._asked if each.turn > self._asked[each] and not each.finished]
        self._asked.update((each, each.turn) for each in due)
        return {each: request for each in due if (request := self._make_request(each)) is not None}


def requests_by_turn(
    histories: Sequence[HistoryT], make_request: Callable[[HistoryT], RequestT | None]
) -> Iterator[dict[HistoryT, RequestT]]:
    """All first turns, then all second turns, and so on. The caller answers each batch before it takes the next."""
    return iter(TurnQueue(histories, make_request).take, {})
