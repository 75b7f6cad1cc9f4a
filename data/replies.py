"""One shard of conversations to training samples, with the target's own replies or the data's."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, requests_by_turn
from drafthead.data.endpoint.apis import ReplyRequest
from drafthead.data.endpoint.server import ReplyEndpoint
from drafthead.data.exchanges import Exchange, join_exchanges, kept_exchanges, prompt_within
from drafthead.data.settings import DataSettings
from drafthead.data.store import Sample
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.replay import FeatureRecorder
from drafthead.inference.sequence import Request
from drafthead.model.target import Features, Target
from drafthead.runtime.errors import InputError
from drafthead.runtime.hashing import derive_seed

Advance = Callable[[int], None]
Answer = Callable[[Sequence[ReplyRequest]], Iterable[tuple[list[int], Features | None]]]


@dataclass
class ReplyWriter:
    settings: DataSettings
    chat: Chat
    max_length: int
    seed: int
    cut_short: list[str] = field(default_factory=list)  # where the conversations that lost turns came from

    def generate(
        self, shard: Sequence[Conversation], target: Target, layers: Collection[int], advance: Advance
    ) -> list[Sample]:
        """Rounding depends on what shares a batch, so a shard always starts from an empty engine."""
        recorder = FeatureRecorder(layers)
        engine = Engine(target, recorder, batch_size=self.settings.batch_size)

        def answer(questions: Sequence[ReplyRequest]) -> Iterable[tuple[list[int], Features | None]]:
            generations = [
                engine.add(
                    Request(each.prompt, each.max_tokens, SamplingParams(temperature=each.temperature, seed=each.seed))
                )
                for each in questions
            ]
            for advanced in engine.steps(generations):
                advance(len(advanced))
            return ((generation.tokens, recorder.take(generation.slot)) for generation in generations)

        return self._converse(shard, answer)

    def fetch(
        self, shard: Sequence[Conversation], server: ReplyEndpoint, counts: Counter[str], advance: Advance
    ) -> list[Sample]:
        return self._converse(shard, lambda asked: ((reply, None) for reply in server.answer(asked, counts, advance)))

    def keep(self, shard: Sequence[Conversation], advance: Advance) -> list[Sample]:
        samples = []
        for conversation in shard:
            exchanges = list(kept_exchanges(conversation, self.chat, self.max_length))
            advance(sum(len(each.reply) for each in exchanges))
            samples += self._samples(conversation, [(each, None) for each in exchanges])
        return samples

    def _converse(self, shard: Sequence[Conversation], answer: Answer) -> list[Sample]:
        """Answer all first turns, then all second turns, and so on. A conversation ends when it is too long."""
        answered: dict[Dialogue, list[tuple[Exchange, Features | None]]] = {
            Dialogue(row, self.chat): [] for row in shard
        }
        for requests in requests_by_turn(list(answered), self._next_question):
            replies = answer(list(requests.values()))
            for (dialogue, request), (reply, features) in zip(requests.items(), replies, strict=True):
                if reply:
                    earlier = answered[dialogue]
                    if earlier and earlier[-1][0].begins(request.prompt):
                        earlier[-1] = (earlier[-1][0], None)  # this turn's features cover that one's
                    earlier.append((Exchange(request.prompt, reply), features))
                    dialogue.add_reply_tokens(reply)
        return [sample for each, turns in answered.items() for sample in self._samples(each.conversation, turns)]

    def _next_question(self, dialogue: Dialogue) -> ReplyRequest | None:
        try:
            prompt = prompt_within(dialogue, self.max_length)
        except InputError:  # first turns were checked on reading; the template refuses a later one
            return None
        if not prompt:
            return None
        seed = derive_seed(self.seed, "reply", dialogue.conversation.id, dialogue.turn)
        temperature = self.settings.temperatures[seed % len(self.settings.temperatures)]
        length = min(self.settings.max_new_tokens, self.max_length - len(prompt))
        return ReplyRequest(dialogue, prompt, length, temperature, seed)

    def _samples(self, conversation: Conversation, turns: Sequence[tuple[Exchange, Features | None]]) -> list[Sample]:
        if len(turns) < len(conversation.turns):
            self.cut_short.append(conversation.origin)
        return [
            Sample(tokens, supervised, tokens[-1] not in self.chat.end_tokens, turns[last][1])
            for tokens, supervised, last in join_exchanges([exchange for exchange, _ in turns])
        ]
