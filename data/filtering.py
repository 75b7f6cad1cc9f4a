"""Whether a conversation can be trained on with this target and these settings, and what of it will be."""

import unicodedata
from dataclasses import dataclass
from typing import Literal, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.chat.template import Inexpressible
from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.exchanges import Exchange, kept_exchanges, prompt_within
from drafthead.data.sources.records import BadRow
from drafthead.runtime.errors import InputError

Replies = Literal["generate", "keep", "given"]  # `given` keeps those that there are, and else shows the prompt


class TooLong(BadRow):
    """Dropped by the policy for over-long samples, and not because anything is wrong with it."""


class Screened(NamedTuple):
    exchanges: list[Exchange]  # one with no reply, if the target is to write them
    notes: list[str]


@dataclass(frozen=True)
class SampleFilter:
    chat: Chat
    max_length: int
    replies: Replies
    overlong: str = "cut"

    def __call__(self, conversation: Conversation) -> Screened:
        """Raises BadRow."""
        try:
            dialogue = Dialogue(conversation, self.chat)
            screened = self._kept(dialogue) if self._keeps(conversation) else self._asked(dialogue)
            if conversation.tools and not dialogue.chat.shows_tools:
                screened.notes.append("have tools that the chat template does not show")
            if any(_has_lookalikes(message["content"]) for turn in conversation.turns for message in turn.messages):
                screened.notes.append("have no-break spaces or decomposed accents, which are kept as typed")
            return screened
        except Inexpressible as error:
            raise BadRow(error.reason) from None
        except InputError as error:
            raise BadRow(str(error).rstrip(".")) from None

    def _keeps(self, conversation: Conversation) -> bool:
        if self.replies != "given":
            return self.replies == "keep"
        return not self.chat.has_template if conversation.kind == "text" else bool(conversation.turns[0].reply)

    def _asked(self, dialogue: Dialogue) -> Screened:
        if not (prompt := prompt_within(dialogue, self.max_length)):
            raise self._too_long("its prompt leaves no room for a reply in")
        return Screened([Exchange(prompt, [])], [])

    def _kept(self, dialogue: Dialogue) -> Screened:
        conversation = dialogue.conversation
        turns = conversation.turns
        exchanges = list(kept_exchanges(conversation, self.chat, self.max_length))
        if not exchanges:
            if turns[0].reply:
                self._asked(dialogue)
            raise BadRow("it has no reply to keep")
        notes = []
        if any(each.was_cut for each in exchanges) or (len(exchanges) < len(turns) and turns[len(exchanges)].reply):
            if self.overlong == "drop":
                raise self._too_long("it is longer than")
            notes.append(f"are cut at {self.max_length:,} tokens")
        elif any(turn.reply for turn in turns[len(exchanges) :]):
            notes.append("end early, at a turn with no reply")
        for turn, exchange in zip(turns, exchanges, strict=False):
            reasoning = (turn.reply or {}).get("reasoning_content", "").strip()
            if reasoning and reasoning[:20] not in self.chat.decode(exchange.reply):
                notes.append("have reasoning for which the chat template has no place, and keep only the answer")
                break
        return Screened(exchanges, notes)

    def _too_long(self, problem: str) -> TooLong:
        return TooLong(f"{problem} {self.max_length:,} tokens (data.max_length, or the target's context)")


def _has_lookalikes(text: str) -> bool:
    """Such text looks ordinary, but gets other tokens than the same words typed by hand."""
    return "\xa0" in text or not unicodedata.is_normalized("NFC", text)
