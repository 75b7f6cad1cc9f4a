"""From conversations to the engine's requests, turn by turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, requests_by_turn
from drafthead.eval.settings import EvalSettings
from drafthead.inference.sequence import Request
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import warn


class _HasTokens(Protocol):
    @property
    def tokens(self) -> list[int]: ...


Reply = TypeVar("Reply", bound=_HasTokens)


def turn_seed(seed: int, conversation: Conversation, turn: int) -> int:
    """From the first turn alone, so that `turns` does not change a reply."""
    return derive_seed(seed, "eval", conversation.turns[0].messages, turn)


@dataclass(frozen=True)
class RequestBuilder:
    chat: Chat
    context: int
    settings: EvalSettings
    seed: int

    def first_request(self, conversation: Conversation) -> Request:
        return self._request(Dialogue(conversation, self.chat))

    def converse(
        self, conversations: Sequence[Conversation], answer: Callable[[list[Request]], Sequence[Reply]]
    ) -> list[list[Reply]]:
        """The replies of each conversation. `answer` gets one turn of all that still go on."""
        replies: dict[Dialogue, list[Reply]] = {Dialogue(each, self.chat): [] for each in conversations}
        for requests in requests_by_turn(list(replies), self._next):
            for dialogue, reply in zip(requests, answer(list(requests.values())), strict=True):
                replies[dialogue].append(reply)
                dialogue.add_reply_tokens(reply.tokens)
        return list(replies.values())

    def _next(self, dialogue: Dialogue) -> Request | None:
        if len((request := self._request(dialogue)).prompt) >= self.context:
            origin = dialogue.conversation.origin
            warn(f"{origin}: turn {dialogue.turn + 1} no longer fits the context, so it ends before.")
            return None
        return request

    def _request(self, dialogue: Dialogue) -> Request:
        settings, seed = self.settings, turn_seed(self.seed, dialogue.conversation, dialogue.turn)
        return Request(dialogue.prompt(), settings.max_new_tokens, settings.sampling_params(seed), stop=settings.stop)
