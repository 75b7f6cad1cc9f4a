"""Which samples make each step, and at what rate. None of it depends on the number of ranks."""

from collections.abc import Iterator
from itertools import islice

from drafthead.data.packing import Batch, epoch_batches, padded_length
from drafthead.data.store import ReplyStore
from drafthead.runtime.hashing import derive_seed
from drafthead.training.settings import TrainSettings


class BatchSampler:
    def __init__(self, store: ReplyStore, settings: TrainSettings, seed: int) -> None:
        self._store, self._settings, self._seed = store, settings, seed
        self.shards: list[str] = store.manifest()["shards"]
        self.longest_sample = max(sample.length for shard in self.shards for sample in store.samples([shard]))
        self.step_tokens = max(settings.batch_tokens, padded_length(self.longest_sample))  # no sample is ever split
        self.steps = self._planned = sum(1 for _ in islice(self.batches(), settings.max_steps))

    def batches(self, epochs: int | None = None) -> Iterator[Batch]:
        for number in range(epochs or self._settings.epochs):
            yield from epoch_batches(
                self._store, self.shards, self.step_tokens, derive_seed(self._seed, "order", number)
            )

    def rate(self, step: int) -> float:
        """Steps count from 1."""
        return self._settings.rate_at(step - 1, self.steps)

    def fit_deadline(self, done: int, seconds: float) -> None:
        """End where `max_hours` will, at the pace so far. The rate then falls to zero by that step."""
        if (hours := self._settings.max_hours) and done and seconds:
            self.steps = min(self._planned, max(int(done * hours * 3600 / seconds), done))
