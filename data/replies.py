"""Fill the reply store up to the token budget, with replies from the target, from a server or from the data."""

import shutil
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, TurnQueue
from drafthead.data.endpoint.apis import ReplyRequest
from drafthead.data.endpoint.counts import write_counts
from drafthead.data.endpoint.pool import Route
from drafthead.data.endpoint.replies import ReplyEndpoint
from drafthead.data.exchanges import Exchange, join_exchanges, kept_exchanges, prompt_within
from drafthead.data.index import PromptIndex
from drafthead.data.self_prompts import SelfPrompts
from drafthead.data.settings import DataSettings
from drafthead.data.store import HELD_OUT, ReplyStore, Sample, shard_name
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy
from drafthead.inference.replay import NO_IMAGES_IN_SERVERS, FeatureRecorder
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.target import Features, Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import Progress, say, warn

_GB = 10**9
_TIMED_SHARE = 0.25
# While a shard's longest conversation ends, a server gets through several times its batch. So this many times the
# concurrency is queued behind the shard.
_ROWS_AHEAD = 8
_PROGRESS_SECONDS = 0.5

PromptSource = PromptIndex | SelfPrompts
Advance = Callable[[int], None]  # reports that this many more reply tokens are done
Revise = Callable[[int], tuple[int, int]]  # from the reply tokens so far to the budget and the tokens to expect
_AnsweredTurn = tuple[Exchange, Features | None]  # the features are [prompt and reply length, H] by layer


@dataclass
class _Submitted:
    """A shard that a server is answering. The pool's thread fills it in."""

    answered: dict[Dialogue, list[_AnsweredTurn]]
    jobs: list[Future[None]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    tokens: int = 0


@dataclass
class SampleBuilder:
    """Turns one shard of conversations into training samples."""

    settings: DataSettings
    chat: Chat
    max_length: int
    seed: int
    cut_short: list[str] = field(default_factory=list)  # the origins of the conversations that lost turns

    def generate(
        self, shard: Sequence[Conversation], target: Target, layers: Collection[int], advance: Advance
    ) -> list[Sample]:
        """Decode the replies, recording the features of `layers`.

        A conversation's next turn takes the place of its last, so the batch stays full and the history is still cached.
        The engine is new, since on some devices rounding depends on the batch, and a resumed run must not differ.
        """
        recorder, limits = FeatureRecorder(layers), Limits(cache_bytes=int(self.settings.cache_gb * _GB))
        engine = Engine(target, recorder, FixedPolicy(NO_DRAFTS), self.settings.batch_size, limits=limits)
        answered = self._dialogues(shard)
        # Those with the most turns start first, so that few are left to finish alone.
        turns = TurnQueue(sorted(answered, key=lambda each: -len(each.conversation.turns)), self._next_request)
        unfinished: dict[SequenceState, ReplyRequest] = {}

        def start(requests: Iterable[ReplyRequest]) -> None:
            for request in requests:
                length, dialogue = len(request.prompt) + request.max_tokens, request.dialogue
                require(
                    length <= engine.kv.max_length,
                    f"{dialogue.conversation.origin} needs {length:,} tokens of KV cache, and data.cache_gb holds "
                    f"{engine.kv.max_length:,}. Raise it, or lower data.max_length.",
                )
                sampling_params = SamplingParams(temperature=request.temperature, seed=request.seed)
                images, grammar = dialogue.images_in(request.prompt), dialogue.grammar_after(request.prompt)
                own = Request(request.prompt, request.max_tokens, sampling_params, images=images, grammar=grammar)
                unfinished[engine.add(own, first=dialogue.turn > 0)] = request

        start(turns.take().values())
        while unfinished:
            advance(len(advanced := engine.step()))
            for sequence in (each for each in advanced if each.finish_reason):
                request = unfinished.pop(sequence)
                _add_reply(answered[request.dialogue], request, sequence.tokens, recorder.take(sequence.slot))
                start(turns.take([request.dialogue]).values())
        return self._all_samples(answered)

    def submit(self, shard: Sequence[Conversation], server: ReplyEndpoint, layers: Collection[int]) -> _Submitted:
        """Start to ask a server for the replies. A conversation's next turn follows its last at once."""
        require(not any(row.images for row in shard), NO_IMAGES_IN_SERVERS)
        submitted = _Submitted(self._dialogues(shard))

        async def converse(dialogue: Dialogue) -> None:
            turns, route = TurnQueue([dialogue], self._next_request), Route(counts=submitted.counts)
            while request := turns.take().get(dialogue):
                reply, states = await server.reply(request, route, layers)
                _add_reply(submitted.answered[dialogue], request, reply, states or None)
                submitted.tokens += len(reply)

        submitted.jobs += [server.pool.submit(partial(converse, each), is_ahead=True) for each in submitted.answered]
        return submitted

    def collect(self, submitted: _Submitted, server: ReplyEndpoint, advance: Advance) -> list[Sample]:
        """Wait for a submitted shard."""
        unfinished, reported = set(submitted.jobs), 0
        while unfinished:
            finished, unfinished = wait(unfinished, _PROGRESS_SECONDS, FIRST_EXCEPTION)
            for job in finished:
                job.result()
            advance((tokens := submitted.tokens) - reported)
            reported = tokens
        for turns in submitted.answered.values():
            turns[:] = [(exchange, states and server.as_features(states)) for exchange, states in turns]
        return self._all_samples(submitted.answered)

    def keep(self, shard: Sequence[Conversation], advance: Advance) -> list[Sample]:
        """Tokenise the data's own replies."""
        samples = []
        for conversation in shard:
            exchanges = list(kept_exchanges(conversation, self.chat, self.max_length))
            advance(sum(len(each.reply) for each in exchanges))
            samples += self._samples(conversation, [(each, None) for each in exchanges])
        return samples

    def _dialogues(self, shard: Sequence[Conversation]) -> dict[Dialogue, list[_AnsweredTurn]]:
        return {Dialogue(row, self.chat): [] for row in shard}

    def _all_samples(self, answered: Mapping[Dialogue, Sequence[_AnsweredTurn]]) -> list[Sample]:
        return [sample for each, turns in answered.items() for sample in self._samples(each.conversation, turns)]

    def _next_request(self, dialogue: Dialogue) -> ReplyRequest | None:
        try:
            prompt = prompt_within(dialogue, self.max_length)
        except InputError:  # the template refuses a later turn; first turns were checked on reading
            return None
        if not prompt:
            return None
        seed = derive_seed(self.seed, "reply", dialogue.conversation.id, dialogue.turn)
        temperature = self.settings.temperatures[seed % len(self.settings.temperatures)]
        length = min(self.settings.max_new_tokens, self.max_length - len(prompt))
        return ReplyRequest(dialogue, prompt, length, temperature, seed)

    def _samples(self, conversation: Conversation, turns: Sequence[_AnsweredTurn]) -> list[Sample]:
        if len(turns) < len(conversation.turns):
            self.cut_short.append(conversation.origin)
        samples = []
        for tokens, supervised, last in join_exchanges([exchange for exchange, _ in turns]):
            messages = [message for turn in conversation.turns[: last + 1] for message in turn.messages]
            images = self.chat.place_images(tokens, messages)
            samples.append(Sample(tokens, supervised, tokens[-1] not in self.chat.end_tokens, turns[last][1], images))
        return samples


def _add_reply(turns: list[_AnsweredTurn], request: ReplyRequest, reply: list[int], features: Features | None) -> None:
    if reply:
        if turns and turns[-1][0].is_prefix_of(request.prompt):
            turns[-1] = (turns[-1][0], None)  # this turn's features include those
        turns.append((Exchange(request.prompt, reply), features))
        request.dialogue.add_reply_tokens(reply)


class _ShardStats(NamedTuple):
    tokens: int = 0
    feature_bytes: int = 0
    is_new: bool = False  # false if an earlier attempt wrote the shard


class _Round(NamedTuple):
    """One shard for each data-parallel group."""

    shards: list[tuple[str, list[Conversation]]]
    complete: set[str]  # those that an earlier attempt wrote
    submitted: _Submitted | None  # this rank's, if a server is answering it

    @property
    def rows(self) -> int:
        return sum(len(shard) for _, shard in self.shards)


@dataclass
class ReplyGenerator:
    """Writes the shards that the store lacks, one for each data-parallel group at a time.

    The store keeps the fewest first shards that meet the budget, so it does not depend on the number of ranks.
    """

    store: ReplyStore
    prompts: PromptSource
    builder: SampleBuilder
    ranks: Ranks
    load_target: Callable[[], Target]
    layers: Collection[int]  # the layers whose features are stored, if they fit
    feature_bytes: float  # what they are expected to take, for the whole store
    server: ReplyEndpoint | None = None  # writes the replies in the target's place

    def write_held_out(self, reply_length: float) -> list[str]:
        """Answer the held-out prompts, and return the names of their shards. Call it before `fill`."""
        shards = self.prompts.held_out_shards()
        self._feature_bytes_left = self.ranks.on_main_process(lambda: self._feature_budget(any(shards.values())))
        turns = [len(row.turns) for shard in shards.values() for row in shard]
        expected, self._tokens_per_row = round(reply_length * sum(turns)), reply_length * fmean(turns or [1])
        with Progress("Writing held-out replies", expected, "tokens") as progress:
            for name, shard in shards.items():
                self._finish_round(self._begin_round([(name, shard)]), progress)
                self.store.await_shard(name)
        return list(shards)

    def fill(self, budget: int, expected: int, revise: Revise | None = None) -> tuple[list[str], int]:
        """Return the names of the training shards, and their reply tokens. The prompts may give only `expected`.

        `revise` is called once, when a part of the budget is written, and gives the budget from then on.
        """
        ranks = self.ranks
        names: list[str] = []
        shards = ((shard_name(index), shard) for index, shard in enumerate(self.prompts.shards()))
        tokens, rows, begun = 0, 0, deque[_Round]()
        with Progress("Writing replies", min(budget, expected), "tokens") as progress:
            while tokens < budget:
                while self._may_begin(begun, budget - tokens) and (next_shards := list(islice(shards, ranks.dp_size))):
                    begun.append(self._begin_round(next_shards))
                if not begun:
                    break
                current = begun.popleft()
                for (name, _), written in zip(current.shards, self._finish_round(current, progress), strict=False):
                    if tokens < budget:
                        names.append(name)
                        tokens += written.tokens
                        self.store.await_shard(name)  # never a surplus shard, which rank 0 may have deleted
                    elif ranks.is_main_process:
                        self.store.drop_shard(name)
                longest = self.builder.max_length
                require(tokens, f"No prompt leaves room for a reply within {longest:,} tokens. Raise data.max_length.")
                rows += current.rows
                self._tokens_per_row = tokens / rows
                if revise and _TIMED_SHARE * budget <= tokens < budget:
                    (budget, expected), revise = revise(tokens), None
                    progress.total = min(budget, expected)
        for job in (job for each in begun if each.submitted for job in each.submitted.jobs):
            job.cancel()
        if cut_short := [origin for origins in ranks.gather_from_groups(self.builder.cut_short) for origin in origins]:
            warn(
                f"{len(cut_short):,} conversations lost their later turns, the first at {cut_short[0]}. A turn is "
                "lost if it does not fit data.max_length, has no reply to keep, or the chat template refuses it."
            )
        if tokens < budget:
            say(f"The prompts ran out at {tokens:,} of {budget:,} reply tokens.")
        return names, tokens

    @property
    def _runs_target(self) -> bool:
        return self.builder.settings.replies != "keep" and not self.server

    @property
    def _kept_layers(self) -> Collection[int]:
        return self.layers if self._feature_bytes_left > 0 else ()

    def _may_begin(self, begun: Sequence[_Round], tokens_left: int) -> bool:
        """A server works on later shards too, so that its batch stays full. All ranks reach the same answer."""
        if not (begun and self.server):
            return not begun
        rows, concurrency = sum(each.rows for each in begun), self.server.pool.concurrency * self.ranks.dp_size
        return rows - begun[0].rows < _ROWS_AHEAD * concurrency and rows * self._tokens_per_row < tokens_left

    def _begin_round(self, shards: list[tuple[str, list[Conversation]]]) -> _Round:
        complete = self.ranks.on_main_process(lambda: {name for name, _ in shards if self.store.shard_is_intact(name)})
        submitted = None
        for name, shard in self.ranks.partition(shards):
            if self.server and self.ranks.is_group_main and name not in complete:
                submitted = self.builder.submit(shard, self.server, self._kept_layers)
        return _Round(shards, complete, submitted)

    def _finish_round(self, current: _Round, progress: Progress) -> list[_ShardStats]:
        """Write this rank's shard, and return what every data-parallel group has written."""
        own, before = _ShardStats(), progress.done
        for name, shard in self.ranks.partition(current.shards):
            if name not in current.complete:
                self._write(name, shard, current.submitted, progress.advance)
            if self.ranks.is_group_main:
                tokens = len(self.store.reply_tokens(name))
                own = _ShardStats(tokens, self.store.feature_bytes(name), is_new=name not in current.complete)
        stats = self.ranks.gather_from_groups(own)
        self._feature_bytes_left -= sum(each.feature_bytes for each in stats)
        progress.advance(sum(each.tokens for each in stats if each.is_new) - (progress.done - before))
        progress.skip(sum(each.tokens for each in stats if not each.is_new))
        return stats

    def _write(self, name: str, shard: Sequence[Conversation], submitted: _Submitted | None, advance: Advance) -> None:
        if self._runs_target and shard:
            samples = self.builder.generate(shard, self.load_target(), self._kept_layers, advance)
        elif not self.ranks.is_group_main:  # the other ranks of a group are needed only to run the target
            return
        elif self.server and submitted:
            samples = self.builder.collect(submitted, self.server, advance)
            write_counts(self.store.folder, name, submitted.counts)
        else:
            samples = self.builder.keep(shard, advance)
        if self.ranks.is_group_main:
            self.store.write_shard(name, samples)

    def _feature_budget(self, has_held_out: bool) -> float:
        """The bytes that features may take. Recomputed ones round differently, so a resumed run keeps its choice."""
        settings, store = self.builder.settings, self.store
        allowed = settings.feature_cache_gb * _GB
        if not (self.server.has_features if self.server else self._runs_target):
            return 0
        if store.shard_is_intact(HELD_OUT) and has_held_out:
            return allowed if store.feature_bytes() else 0
        size = self.feature_bytes
        if size <= min(allowed, (shutil.disk_usage(store.folder).free + store.feature_bytes()) / 2):
            say(f"Keeping the target's features for training: about {size / _GB:.1f} GB in {store.feature_folder}.")
            return allowed
        say(
            f"The target's features would take about {size / _GB:.1f} GB, more than data.feature_cache_gb or "
            f"half of the free disk. Training will {'fetch' if self.server else 'compute'} them as it goes."
        )
        return 0
