"""The training loop, the same for every head family and any number of ranks."""

import copy
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.data.packing import Batch, idle_batch
from drafthead.data.vocabulary import count_tokens
from drafthead.heads.base import Head
from drafthead.runtime.errors import RunError
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.process import deferred_interrupt
from drafthead.runtime.progress import Progress, hours, say
from drafthead.runtime.tracking import Log
from drafthead.training.checkpoint import Checkpoint, Checkpoints, all_tensors, head_tensors, load_head
from drafthead.training.ddp import DDPStrategy
from drafthead.training.loader import BatchLoader
from drafthead.training.metrics import MetricsLog, peak_memory
from drafthead.training.objective import Objective
from drafthead.training.schedule import BatchSampler
from drafthead.training.settings import TrainSettings
from drafthead.training.shortlist import SampledSoftmax
from drafthead.training.start import start_head
from drafthead.training.validation import Validation, Validator
from drafthead.training.zero import ZeroStrategy

_STEPS_FOR_A_PACE = 5


@dataclass(frozen=True)
class Trained:
    steps: int
    reply_tokens: int
    longest_sample: int
    held_out_accuracy: list[float] | None
    held_out_acceptance: float | None = None
    best_step: int | None = None  # whose weights were kept


class _Report(NamedTuple):
    """What the ranks tell each other after a step, so that they all decide alike."""

    loss: float
    interrupted: bool
    seconds: float
    memory: int


class Trainer:
    def __init__(
        self,
        head: Head,
        feed: BatchLoader,
        settings: TrainSettings,
        output: Path,
        zero: Mapping[str, Any] | None,
        log: Log,
    ) -> None:
        self.head, self.settings, self._feed, self._ranks = head, settings, feed, feed.ranks
        self._schedule = BatchSampler(feed.store, settings, feed.seed)
        self._checkpoints = Checkpoints(output / "train", settings.keep_checkpoints)
        newest = self._ranks.on_main_process(self._checkpoints.newest)
        resumed = Checkpoint(newest) if newest else None
        self._done, self._seconds = (resumed.step, resumed.seconds) if resumed else (0, 0.0)
        self._metrics = MetricsLog(output, self._done, log) if self._ranks.is_main_process else None

        counts = count_tokens(map(feed.store.reply_tokens, self._schedule.shards), head.shape.vocab_size)
        start_head(head.to(self._ranks.device), feed, self._schedule, counts, resuming=bool(resumed))
        if resumed:
            resumed.load_head(head)
        # A copy trains, which DDP or ZeRO may take apart. `head` stays whole, to be validated and saved.
        objective = Objective(copy.deepcopy(head), feed.target, settings.recomputes(self._schedule.longest_sample))
        self._shortlist = SampledSoftmax(head.cpu().vocabulary, counts, settings.loss_tokens)
        parts = (objective, settings, self._ranks)
        self._replicas = ZeroStrategy(*parts, zero) if zero else DDPStrategy(*parts)
        if resumed:
            resumed.load_optimizer(self._replicas, feed.whole(idle_batch(next(self._schedule.batches()))))
        self._validator = Validator(feed, settings)

    def train(self) -> Trained:
        """Go on from the last checkpoint, if there is one. It leaves the leader's head ready to be saved."""
        schedule = self._schedule
        schedule.fit_deadline(self._done, self._seconds)
        if self._done:
            say(f"Resuming training after step {self._done:,} of {schedule.steps:,}.")
        # A head from `head.init` is the one to beat, and a run may have stopped just before a validation.
        is_due = self._done % self.settings.validate_every == 0 if self._done else self.head.settings.init
        if is_due and self._done < schedule.steps:
            self._compete()
        self._take_steps()
        found, best_step = self._validate(self._weights()), self._done
        best = self._ranks.on_main_process(lambda: (best := self._checkpoints.best()) and (best.step, best.acceptance))
        if best and found and found.acceptance and best[1] > found.acceptance:
            say(f"Keeping the weights of step {best[0]:,}, which did best on held-out prompts.")
            found, best_step = self._validator.validate(self._best_head()), best[0]
        if found:
            self.head.sharpness = found.sharpness
        reply_tokens = self._feed.store.manifest()["reply_tokens"]
        accuracy, acceptance = (found.accuracy, found.acceptance) if found else (None, None)
        return Trained(self._done, reply_tokens, schedule.longest_sample, accuracy, acceptance, best_step)

    def _take_steps(self) -> None:
        settings, schedule, first = self.settings, self._schedule, self._done
        batches, started = islice(schedule.batches(), first, None), time.monotonic() - self._seconds
        losses, tokens, logged_at = [], 0, self._seconds
        with Progress("Training", schedule.steps, "steps", first) as progress, deferred_interrupt() as interrupted:
            while self._done < schedule.steps:
                step, batch = self._done + 1, next(batches)
                rate = schedule.rate(step)
                own_loss = self._step(batch, step, rate)
                own = _Report(
                    own_loss, interrupted.is_set(), time.monotonic() - started, peak_memory(self._ranks.device)
                )
                reports = self._ranks.all_gather(own)
                losses.append(sum(report.loss for report in reports))
                if not math.isfinite(losses[-1]):
                    raise self._diverged("the loss", step, batch)
                self._done, self._seconds = step, reports[0].seconds
                schedule.fit_deadline(step, self._seconds)
                tokens += sum(sample.length for sample in batch)
                progress.total, progress.note = schedule.steps, f"loss {losses[-1]:.3f}"
                progress.advance()
                if step == first + _STEPS_FOR_A_PACE:
                    say(f"Expected for the {schedule.steps:,} steps of training: {hours(progress.seconds_left())}.")
                last, stopping = step == schedule.steps, any(report.interrupted for report in reports)
                if step % settings.log_every == 0 or last:
                    figures = {
                        "loss": sum(losses) / len(losses),
                        "learning_rate": rate,
                        "tokens_per_second": tokens / (self._seconds - logged_at),
                        "memory_gb": max(report.memory for report in reports) / 1e9,
                    }
                    self._record("train", figures)
                    losses, tokens, logged_at = [], 0, self._seconds
                if stopping or last or step % settings.checkpoint_every == 0:
                    self._save(batch)
                if stopping:
                    raise KeyboardInterrupt
                if step % settings.validate_every == 0 and not last:
                    self._compete()

    def _step(self, batch: Batch, step: int, rate: float) -> float:
        """This rank's part of the loss: the mean over the reply tokens of all ranks and rounds."""
        rounds = self._feed.rounds(batch)
        replies, loss = self._feed.reply_tokens(rounds), torch.zeros((), device=self._ranks.device)
        scale = 1 / max(len(replies), 1)
        scored = self._shortlist.rows(replies, derive_seed(self._feed.seed, "shortlist", step))
        for parts in rounds:
            loss += self._replicas.accumulate(*self._feed.load(parts, step), scale, parts is rounds[-1], scored)
        self._replicas.step(rate)
        return float(loss)

    def _save(self, batch: Batch) -> None:
        tensors = self._on_host(all_tensors(self._replicas), self._ranks.is_main_process)
        if not self._ranks.on_main_process(lambda: bool(torch.nn.utils.get_total_norm(_floats(tensors)).isfinite())):
            raise self._diverged("the size of the weights", self._done, batch)
        self._ranks.on_main_process(lambda: self._checkpoints.save(self._done, tensors, self._seconds))

    def _compete(self) -> None:
        weights = self._weights()
        found = self._validate(weights)
        if self._ranks.is_main_process and found and found.acceptance:
            self._checkpoints.offer_best(self._done, weights, found.acceptance)

    def _validate(self, weights: dict[str, Tensor]) -> Validation | None:
        load_head(self.head, weights)
        if found := self._validator.validate(self.head):
            accuracy = ", ".join(f"{share:.1%}" for share in found.accuracy)
            acceptance = f"; acceptance length {found.acceptance:.2f}" if found.acceptance else ""
            say(f"Step {self._done:,}: held-out accuracy by draft step {accuracy}{acceptance}")
            figures = {f"accuracy_{step}": share for step, share in enumerate(found.accuracy, start=1)}
            self._record("held_out", figures | ({"acceptance_length": found.acceptance} if found.acceptance else {}))
        if self._metrics:
            self._metrics.plot()
        return found

    def _best_head(self) -> Head:
        best = self._checkpoints.best()
        assert best
        best.load_head(self.head)
        return self.head

    def _weights(self) -> dict[str, Tensor]:
        return self._on_host(head_tensors(self._replicas), True)

    @staticmethod
    def _on_host(tensors: Iterable[tuple[str, Tensor]], wanted: bool) -> dict[str, Tensor]:
        """Every rank takes part in gathering each tensor, whether or not it wants them."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if wanted}

    def _record(self, group: str, figures: Mapping[str, float]) -> None:
        if self._metrics:
            self._metrics.add(self._done, {f"{group}/{name}": value for name, value in figures.items()})

    def _diverged(self, what: str, step: int, batch: Batch) -> RunError:
        newest = self._checkpoints.newest()
        kept = f"The last good checkpoint is {newest}." if newest else "No checkpoint was written."
        self._feed.check_features(batch, kept)
        return RunError(
            f"Training diverged at step {step:,}: {what} is not finite, though the target's features are. {kept} "
            f"To start again from the same replies, lower train.learning_rate (now {self.settings.learning_rate:g}) "
            f"and move {self._checkpoints.folder} away."
        )


def _floats(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors.values() if tensor.is_floating_point()]
