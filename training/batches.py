"""Training batches: which samples make up each step, and the tensors that this rank gets for them."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from drafthead.data.endpoint.target import Fetch, ServedTarget
from drafthead.data.packing import Batch, epoch_batches, load_batch, split_step
from drafthead.data.store import ReplyStore
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features, Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import RunError
from drafthead.runtime.hashing import derive_seed
from drafthead.training.settings import TrainSettings

MicroBatch = Sequence[Batch]  # the samples of one forward and backward pass, by rank

_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class EarlierTraining:
    """What the head of a run that grows has learnt from so far."""

    steps: int = 0
    reply_tokens: int = 0
    epochs: int = 0


class BatchSampler:
    """Chooses the samples of each optimizer step. The choice follows from the seed, whatever the number of ranks."""

    def __init__(
        self, store: ReplyStore, settings: TrainSettings, seed: int, earlier: EarlierTraining | None = None
    ) -> None:
        self._store, self._epochs, self._seed = store, settings.epochs, seed
        self.shards: list[str] = store.manifest()["shards"]
        self.longest_sample = max(sample.length for shard in self.shards for sample in store.samples([shard]))
        self.batch_tokens = settings.batch_tokens  # a sample is never split, so a longer one is a step of its own
        self._earlier_epochs, self._new_shards = 0, self.shards
        if earlier and earlier.reply_tokens:
            totals = list(accumulate(len(store.reply_tokens(shard)) for shard in self.shards))
            if earlier.reply_tokens in totals:  # otherwise shards were added in the middle, and all count as new
                self._new_shards = self.shards[totals.index(earlier.reply_tokens) + 1 :]
                self._earlier_epochs = earlier.epochs

    def batches(self, epochs: int | None = None) -> Iterator[Batch]:
        """A run that grows makes only the passes that a shard lacks. The last has all shards, lest the head forget."""
        for epoch in range(epochs or self._epochs):
            has_all = epoch >= min(self._earlier_epochs, self._epochs - 1)
            seed = derive_seed(self._seed, "order", epoch)
            yield from epoch_batches(self._store, self.shards if has_all else self._new_shards, self.batch_tokens, seed)


@dataclass(frozen=True)
class BatchLoader:
    """Reads samples from the reply store, and gets the target's features for them."""

    store: ReplyStore
    target: Target
    layers: Collection[int]  # the target's layers whose features the head and the loss read
    ranks: Ranks
    seed: int
    micro_batch_tokens: int  # on one rank

    def micro_batches(self, batch: Batch) -> Sequence[MicroBatch]:
        return split_step(batch, self.ranks.world_size, self.micro_batch_tokens)

    @property
    def is_served(self) -> bool:
        return isinstance(self.target, ServedTarget)

    def with_features(
        self, batches: Iterable[Batch], interrupted: threading.Event, save: Callable[[Batch], None]
    ) -> Generator[Batch, None, None]:
        """Yield each step once every rank has its features from the server, and fetch those of later steps meanwhile.

        If a fetch fails on any rank, or one is interrupted while they wait, all ranks `save` after the last step that
        they were given, and raise.
        """
        if not isinstance(target := self.target, ServedTarget):
            yield from batches
            return
        ahead, tokens_ahead, last = deque[tuple[Batch, list[Fetch], int]](), 0, None
        budget = target.prefetch_tokens
        try:
            for batch in chain(batches, [[]]):  # the empty step at the end empties the queue
                own = [each for parts in self.micro_batches(batch) for each in parts[self.ranks.rank]] if batch else []
                missing = [each for each in own if each.length > 1 and not self.store.has_features(each, self.layers)]
                # Stored features count too, so that the queue is bounded when there is nothing to fetch.
                tokens = sum(sample.length for sample in own)
                # The first in the queue is the next to train, and at least one more is fetched while it does.
                while ahead and (not batch or (len(ahead) > 1 and tokens_ahead - ahead[0][2] + tokens > budget)):
                    step, fetches, step_tokens = ahead.popleft()
                    if failure := self._wait_on_all_ranks(target, fetches, interrupted):
                        if last:
                            save(last)
                        raise failure
                    yield step
                    last, tokens_ahead = step, tokens_ahead - step_tokens
                ahead.append(
                    (batch, [target.prefetch(self.store.read(each)[0], self.layers) for each in missing], tokens)
                )
                tokens_ahead += tokens
        finally:
            target.drop_prefetched()

    def _wait_on_all_ranks(
        self, target: ServedTarget, fetches: Sequence[Fetch], interrupted: threading.Event
    ) -> BaseException | None:
        while True:
            done, pending = wait(fetches, _WAIT_SECONDS, FIRST_EXCEPTION)
            error = next(filter(None, (fetch.exception() for fetch in done)), target.failure)
            own = error, bool(pending), interrupted.is_set()
            errors, waiting, interrupts = zip(*self.ranks.all_gather(own), strict=True)
            if not any(waiting) and not any(errors):
                return None
            if any(interrupts) or any(errors):
                return KeyboardInterrupt() if any(interrupts) else next(filter(None, errors))

    def reply_tokens(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """The token ids of all replies in a step, [N]. Each rank reads its own samples and gathers the rest."""
        samples = (self.store.read(sample) for each in micro_batches for sample in each[self.ranks.rank])
        own = torch.cat([tokens[supervised] for tokens, supervised in samples]).numpy()
        return torch.from_numpy(np.concatenate(self.ranks.all_gather(own)))

    def load(self, batch: Batch, step: int = 0) -> tuple[PackedBatch, Features]:
        """Pack the samples into one sequence of T tokens, with [T, H] features by layer. `step` seeds any noise."""
        return load_batch(self.store, batch, self.target, self.layers, derive_seed(self.seed, "step", step))

    def load_own(self, micro_batch: MicroBatch, step: int) -> tuple[PackedBatch, Features]:
        """Load this rank's samples. A tensor-parallel group must run the target together, so it loads all of its."""
        for rank in self.ranks.tp_ranks:
            loaded = self.load(micro_batch[rank], step)
            if rank == self.ranks.rank:
                own = loaded
        return own

    def check_features_finite(self, batch: Batch, note: str = "") -> None:
        loaded = (self.load_own(micro_batch, 0)[1] for micro_batch in self.micro_batches(batch))
        finite = [bool(states.isfinite().all()) for features in loaded for states in features.values()]
        if not all(self.ranks.all_gather(all(finite))):
            raise RunError(
                "Training stopped: the target's hidden states are not finite, so the loss cannot be. "
                f"Use dtype=bfloat16 or dtype=float32. {note}".rstrip()
            )
