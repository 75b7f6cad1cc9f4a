"""One shard of conversations to training samples, with the target's own replies or the data's."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, requests_by_turn
from drafthead.data.endpoint.apis import ReplyRequest
from drafthead.data.endpoint.client import write_counts
from drafthead.data.endpoint.replies import ReplyEndpoint
from drafthead.data.exchanges import Exchange, join_exchanges, kept_exchanges, prompt_within
from drafthead.data.settings import DataSettings
from drafthead.data.store import HELD_OUT, ReplyStore, Sample, shard_name
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.replay import FeatureRecorder
from drafthead.inference.sequence import Request
from drafthead.model.target import Features, Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import Progress, say, warn

Advance = Callable[[int], None]
Answer = Callable[[Sequence[ReplyRequest]], Iterable[tuple[list[int], Features | None]]]


@dataclass
class SampleBuilder:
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
        return self._converse(shard, lambda asked: ((reply, None) for reply in server.generate(asked, counts, advance)))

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


_GB = 10**9


class PromptSource(Protocol):
    def prepare(self) -> None:
        """Do the long work that is certain to be needed."""

    def held_out(self) -> list[Conversation]: ...

    def shards(self) -> Iterator[list[Conversation]]:
        """Training prompts, the same on every call. None repeats, and none is held out."""


class _Written(NamedTuple):
    tokens: int = 0
    feature_bytes: int = 0
    fresh: bool = False


@dataclass
class ReplyGenerator:
    """Workers take shards in turns. The store is the fewest first shards that meet the budget, however many work."""

    store: ReplyStore
    prompts: PromptSource
    writer: SampleBuilder
    ranks: Ranks
    load_target: Callable[[], Target]
    layers: Collection[int]  # whose features are kept, if they fit
    feature_bytes_per_token: int
    server: ReplyEndpoint | None = None  # writes the replies in the target's place

    def fill(self) -> tuple[list[str], int]:
        """Returns the training shards and their reply tokens."""
        settings, ranks = self.writer.settings, self.ranks
        held_out = self.prompts.held_out()
        self._room = ranks.on_main_process(lambda: self._feature_room(held_out))
        with Progress("Writing held-out replies", len(held_out) * settings.max_new_tokens, "tokens") as progress:
            self._take_turn([(HELD_OUT, held_out)], progress)
        self.store.await_shard(HELD_OUT)

        counts: dict[str, int] = {}
        shards = ((shard_name(index), shard) for index, shard in enumerate(self.prompts.shards()))
        tokens = 0
        with Progress("Writing replies", settings.token_budget, "tokens") as progress:
            while tokens < settings.token_budget and (turn := list(islice(shards, ranks.dp_size))):
                for (name, _), written in zip(turn, self._take_turn(turn, progress), strict=False):
                    if tokens < settings.token_budget:
                        counts[name], tokens = written.tokens, tokens + written.tokens
                        self.store.await_shard(name)  # not a surplus one, which the leader may have dropped
                    elif ranks.is_main_process:
                        self.store.drop_shard(name)
                longest = self.writer.max_length
                require(tokens, f"No prompt leaves room for a reply within {longest:,} tokens. Raise data.max_length.")
        if cut_short := [origin for origins in ranks.gather_from_groups(self.writer.cut_short) for origin in origins]:
            warn(
                f"{len(cut_short):,} conversations lost their later turns, the first at {cut_short[0]}. A turn is "
                "lost if it does not fit data.max_length, has no reply to keep, or the chat template refuses it."
            )
        if tokens < settings.token_budget:
            say(f"The prompts ran out at {tokens:,} of {settings.token_budget:,} reply tokens.")
        return list(counts), tokens

    @property
    def _runs_target(self) -> bool:
        return self.writer.settings.replies != "keep" and not self.server

    def _take_turn(self, turn: Sequence[tuple[str, Sequence[Conversation]]], progress: Progress) -> list[_Written]:
        own, before = _Written(), progress.done
        whole = self.ranks.on_main_process(lambda: {name for name, _ in turn if self.store.has_shard(name)})
        for name, shard in self.ranks.partition(turn):
            if name not in whole:
                self._write(name, shard, progress.advance)
            if self.ranks.is_group_main:
                own = _Written(len(self.store.reply_tokens(name)), self.store.feature_bytes(name), name not in whole)
        everyone = self.ranks.gather_from_groups(own)
        self._room -= sum(each.feature_bytes for each in everyone)
        progress.advance(sum(each.tokens for each in everyone if each.fresh) - (progress.done - before))
        progress.skip(sum(each.tokens for each in everyone if not each.fresh))
        return everyone

    def _write(self, name: str, shard: Sequence[Conversation], advance: Callable[[int], None]) -> None:
        if self._runs_target and shard:
            samples = self.writer.generate(shard, self.load_target(), self.layers if self._room > 0 else (), advance)
        elif not self.ranks.is_group_main:
            return
        elif self.server:
            counts: Counter[str] = Counter()
            samples = self.writer.fetch(shard, self.server, counts, advance)
            write_counts(self.store.folder, name, counts)
        else:
            samples = self.writer.keep(shard, advance)
        if self.ranks.is_group_main:
            self.store.write_shard(name, samples)

    def _feature_room(self, typical: Sequence[Conversation]) -> float:
        """Bytes that features may take. Kept and recomputed ones round differently, so a run keeps to its choice."""
        settings, store = self.writer.settings, self.store
        allowed = settings.feature_cache_gb * _GB
        if not self._runs_target:
            return 0
        if store.has_shard(HELD_OUT) and typical:
            return allowed if store.feature_bytes() else 0
        prompt_length = sum(len(Dialogue(row, self.writer.chat).prompt()) for row in typical) / max(len(typical), 1)
        size = stored_tokens(settings.token_budget, settings.max_new_tokens, prompt_length)
        size *= self.feature_bytes_per_token
        if size <= min(allowed, (shutil.disk_usage(store.folder).free + store.feature_bytes()) / 2):
            say(f"Keeping the target's features for training: about {size / _GB:.1f} GB in {store.feature_folder}.")
            return allowed
        say(
            f"The target's features would take about {size / _GB:.1f} GB, more than data.feature_cache_gb or "
            "half of the free disk. Training will compute them as it goes."
        )
        return 0


def stored_tokens(token_budget: int, max_new_tokens: int, prompt_length: float) -> float:
    """Prompts included, if a reply takes three quarters of its limit."""
    return token_budget * (1 + prompt_length / (0.75 * max_new_tokens))
