"""One shard of conversations to training samples, with the target's own replies or the data's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.settings import DataSettings
from drafthead.data.store import Sample
from drafthead.inference.engine import Engine
from drafthead.inference.replay import FeatureRecorder
from drafthead.inference.request import Request
from drafthead.inference.sampling import Sampling
from drafthead.model.chat import Chat
from drafthead.model.target import Features, Target
from drafthead.runtime.errors import InputError
from drafthead.runtime.hashing import derive_seed

Asked = Sequence[tuple[Dialogue, list[int]]]  # each dialogue with the prompt of its current turn
Answer = Callable[[Asked], Iterator[tuple[list[int], Features | None]]]


@dataclass
class ReplyWriter:
    settings: DataSettings
    chat: Chat
    max_length: int
    seed: int
    cut_short: list[str] = field(default_factory=list)  # where the conversations that lost turns came from

    def generate(
        self, shard: Sequence[Conversation], target: Target, layers: Collection[int], advance: Callable[[int], None]
    ) -> list[Sample]:
        """Rounding depends on what shares a batch, so a shard always starts from an empty engine."""
        recorder = FeatureRecorder(layers)
        engine = Engine(target, recorder, batch_size=self.settings.batch_size)

        def answer(asked: Asked) -> Iterator[tuple[list[int], Features | None]]:
            generations = [engine.add(self._request(dialogue, prompt)) for dialogue, prompt in asked]
            for advanced in engine.steps(generations):
                advance(len(advanced))
            return ((generation.tokens, recorder.take(generation.slot)) for generation in generations)

        return self._converse(shard, answer)

    def keep(self, shard: Sequence[Conversation], advance: Callable[[int], None]) -> list[Sample]:
        def answer(asked: Asked) -> Iterator[tuple[list[int], None]]:
            for dialogue, prompt in asked:
                text = dialogue.conversation.turns[dialogue.turn].reply
                reply = self.chat.reply(dialogue.messages, text)[: self.max_length - len(prompt)] if text else []
                advance(len(reply))
                yield reply, None

        return self._converse(shard, answer)

    def _request(self, dialogue: Dialogue, prompt: list[int]) -> Request:
        seed = derive_seed(self.seed, "reply", dialogue.conversation.id, dialogue.turn)
        temperatures = self.settings.temperatures
        length = min(self.settings.max_new_tokens, self.max_length - len(prompt))
        return Request(prompt, length, Sampling(temperatures[seed % len(temperatures)], seed=seed))

    def _converse(self, shard: Sequence[Conversation], answer: Answer) -> list[Sample]:
        """Answer all first turns, then all second turns, and so on. A conversation ends when it is too long."""
        samples: dict[Dialogue, list[Sample]] = {Dialogue(row, self.chat): [] for row in shard}
        dialogues = list(samples)
        while asked := [(each, prompt) for each in dialogues if (prompt := self._next_prompt(each))]:
            dialogues = []
            for (dialogue, prompt), (reply, features) in zip(asked, answer(asked), strict=True):
                if reply:
                    self._add_sample(samples[dialogue], prompt, reply, features)
                    dialogue.answer(reply)
                    dialogues.append(dialogue)
        self.cut_short += [each.conversation.origin for each in samples if not each.finished]
        return [sample for each in samples.values() for sample in each]

    def _next_prompt(self, dialogue: Dialogue) -> list[int] | None:
        if dialogue.finished:
            return None
        try:
            prompt = dialogue.prompt()
        except InputError:  # first turns were checked on reading; the template refuses a later one
            return None
        return prompt if len(prompt) < self.max_length else None

    def _add_sample(
        self, samples: list[Sample], prompt: list[int], reply: list[int], features: Features | None
    ) -> None:
        """A turn joins the sample before it only if the template left that sample's ids as they were."""
        earlier: list[bool] = []
        if samples and prompt[: len(samples[-1].tokens)] == samples[-1].tokens:
            earlier = samples.pop().supervised
        supervised = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(reply)
        samples.append(Sample(prompt + reply, supervised, reply[-1] not in self.chat.end_tokens, features))
