"""Fill a reply store up to the token budget, going on from its whole shards."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.endpoint.counts import write_counts
from drafthead.data.endpoint.server import ReplyEndpoint
from drafthead.data.prompts import HELD_OUT, PromptSource, shard_name
from drafthead.data.replies import ReplyWriter
from drafthead.data.store import ReplyStore
from drafthead.model.target import Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import require
from drafthead.runtime.progress import Progress, say, warn

_GB = 10**9


class _Written(NamedTuple):
    tokens: int = 0
    feature_bytes: int = 0
    fresh: bool = False


@dataclass
class ReplyGenerator:
    """Workers take shards in turns. The store is the fewest first shards that meet the budget, however many work."""

    store: ReplyStore
    prompts: PromptSource
    writer: ReplyWriter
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
