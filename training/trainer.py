"""The training loop, which is the same for every head family and any number of ranks."""

import copy
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.data.packing import Batch, idle_batch, padded_length, split_step
from drafthead.heads.base import Head
from drafthead.heads.eagle3 import Eagle3
from drafthead.model.target import Features
from drafthead.runtime.errors import RunError
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.process import deferred_interrupt, immediate_interrupt
from drafthead.runtime.progress import Progress, hours, say, warn
from drafthead.runtime.tracking import Log
from drafthead.training.batches import BatchLoader, BatchSampler, EarlierTraining
from drafthead.training.checkpoint import Checkpoint, CheckpointFolder, all_tensors, head_tensors, load_head
from drafthead.training.forecast import gain_between_heads, gain_within_training
from drafthead.training.loss import Objective, SampledSoftmax, count_tokens, most_frequent_tokens
from drafthead.training.metrics import MetricsLog, peak_memory
from drafthead.training.settings import VALIDATIONS, TrainSettings
from drafthead.training.strategies import DDPStrategy, ZeroStrategy
from drafthead.training.validation import Validation, Validator

_STEPS_BEFORE_TIME_ESTIMATE = 5
_INITIALISATION_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class TrainingSummary:
    """What a saved head's config.json says about its training."""

    steps: int
    reply_tokens: int
    longest_sample: int
    held_out_accuracy: list[float] | None
    held_out_acceptance: float | None
    best_step: int  # the step whose weights were kept
    first_step: int  # above 0 if the run has grown, and its earlier head had taken that many
    initial_acceptance: float | None  # of the head that training started from, unless that was a new one
    gain_per_doubling: float | None  # what twice the data would probably add to the acceptance length
    state_rms: float | None  # of EAGLE-3's first state, which an export needs if it has to move the residual's norm


class Trainer:
    def __init__(
        self,
        head: Head,
        loader: BatchLoader,
        settings: TrainSettings,
        output: Path,
        zero_config: Mapping[str, Any] | None,
        log: Log,
        earlier: EarlierTraining,
        refits_vocabulary: bool = False,
    ) -> None:
        """Initialise the head, or restore it from the newest checkpoint in `output`.

        A run that grows numbers its steps on from the `earlier` ones, with a new schedule of the learning rate.
        """
        self.head, self.settings, self._loader, self._ranks = head, settings, loader, loader.ranks
        self._earlier, self._reply_tokens = earlier, loader.store.manifest()["reply_tokens"]
        self._sampler = sampler = BatchSampler(loader.store, settings, loader.seed, earlier)
        keep = settings.keep_checkpoints
        self._checkpoints = CheckpointFolder(output / "train", keep, earlier.steps, self._reply_tokens)
        newest = self._ranks.on_main_process(self._checkpoints.newest)
        resumed = Checkpoint(newest) if newest else None
        if not resumed and self._ranks.is_main_process and self._checkpoints.has_later_steps():
            warn(
                f"The checkpoints in {self._checkpoints.path} are of a training on other replies, or from a head that "
                f"is gone, so training starts {'from the saved head' if earlier.steps else 'anew'}."
            )
        if resumed:  # a checkpoint that does not state the size of its steps had them raised to the longest sample
            longest = padded_length(sampler.longest_sample)
            sampler.batch_tokens = resumed.batch_tokens or max(settings.batch_tokens, longest)
        self._planned_steps = sum(1 for _ in islice(sampler.batches(), settings.max_steps))
        self._validate_every = settings.validate_every or max(math.ceil(self._planned_steps / VALIDATIONS), 1)
        self._steps_done, self._seconds = (resumed.step, resumed.seconds) if resumed else (earlier.steps, 0.0)
        self._metrics = MetricsLog(output, self._steps_done, log) if self._ranks.is_main_process else None

        token_counts = count_tokens(map(loader.store.reply_tokens, sampler.shards), head.shape.vocab_size)
        calibration = _initialise_head(head.to(self._ranks.device), loader, sampler, token_counts, bool(resumed))
        self._calibration = {layer: states.float().cpu() for layer, states in calibration.items()}
        self._earlier_vocabulary = head.vocabulary.to("cpu", copy=True) if refits_vocabulary else None
        if refits_vocabulary:
            vocabulary = most_frequent_tokens(token_counts, head.shape.draft_vocab_size)
            head.set_vocabulary(vocabulary.to(self._ranks.device), loader.target.output)
        if resumed:
            resumed.load_head(head)
        # It is a copy that trains, since ZeRO may partition it. `head` stays whole, to be validated and saved.
        objective = Objective(copy.deepcopy(head), loader.target, settings.recomputes(sampler.longest_sample))
        self._sampled_softmax = SampledSoftmax(head.cpu().vocabulary.clone(), token_counts, settings.loss_tokens)
        arguments = (objective, settings, self._ranks)
        self._strategy = ZeroStrategy(*arguments, zero_config) if zero_config else DDPStrategy(*arguments)
        if resumed:
            resumed.load_optimizer(self._strategy, loader.load(idle_batch(next(sampler.batches()))))
        self._validator = Validator(loader, settings)

    @property
    def _total_steps(self) -> int:
        """With `max_hours`, the steps that fit at the pace so far, so that the learning rate has decayed by then."""
        first, max_hours = self._earlier.steps, self.settings.max_hours
        if not (max_hours and (done := self._steps_done - first) and self._seconds):
            return first + self._planned_steps
        return first + min(self._planned_steps, max(int(done * max_hours * 3600 / self._seconds), done))

    def train(self) -> TrainingSummary:
        """Take the remaining steps, and leave `head` with the weights that did best on held-out prompts."""
        done, first = self._steps_done, self._earlier.steps
        if done > first:
            say(f"Resuming training after step {done:,} of {self._total_steps:,}.")
        # A run may have stopped just before a validation, and a head from `head.init` sets the score to beat.
        is_due = (done - first) % self._validate_every == 0 if done > first else self.head.settings.init
        if is_due and done < self._total_steps:
            # The score to beat is that of the earlier head as it was saved, with its own draft vocabulary.
            is_earlier = done == first and self._earlier_vocabulary is not None
            self._validate_and_keep_best({"head/vocabulary": self._earlier_vocabulary} if is_earlier else {})
        self._take_steps()
        result, best_step = self._validate(self._weights()), self._steps_done
        best_path = self._ranks.on_main_process(self._checkpoints.best)
        if (
            best_path
            and result
            and result.acceptance
            and (best := Checkpoint(best_path)).acceptance > result.acceptance
        ):
            say(f"Keeping the weights of step {best.step:,}, which did best on held-out prompts.")
            best.load_head(self.head)
            self._follow_vocabulary()
            result, best_step = self._validator.validate(self.head), best.step
        if result:
            self.head.sharpness = result.sharpness
        accuracy, acceptance = (result.accuracy, result.acceptance) if result else (None, None)
        curve = self._metrics.acceptance_by_step() if self._metrics else {}
        return TrainingSummary(
            steps=self._steps_done,
            reply_tokens=self._reply_tokens,
            longest_sample=self._sampler.longest_sample,
            held_out_accuracy=accuracy,
            held_out_acceptance=acceptance,
            best_step=best_step,
            first_step=first,
            initial_acceptance=curve.get(first) if self.head.settings.init else None,
            gain_per_doubling=self._gain_per_doubling(curve, acceptance),
            state_rms=self.head.usual_state_rms(self._calibration) if isinstance(self.head, Eagle3) else None,
        )

    def _gain_per_doubling(self, curve: Mapping[int, float], acceptance: float | None) -> float | None:
        first, earlier_tokens = self._earlier.steps, self._earlier.reply_tokens
        if earlier_tokens and first in curve and acceptance:
            return gain_between_heads({earlier_tokens: curve[first], self._reply_tokens: acceptance})
        return gain_within_training(curve, self._steps_done, self.settings.decay_share)

    def _take_steps(self) -> None:
        settings, first, offset = self.settings, self._steps_done, self._earlier.steps
        started = time.monotonic() - self._seconds
        losses, tokens, logged_at = [], 0, self._seconds  # since the last row of metrics
        with Progress("Training", self._total_steps, "steps", first) as progress, deferred_interrupt() as interrupted:
            planned = islice(self._sampler.batches(), first - offset, self._planned_steps)
            batches = self._loader.with_features(planned, interrupted, save=self._save_checkpoint)
            while self._steps_done < self._total_steps:
                step, batch = self._steps_done + 1, next(batches)
                learning_rate = settings.learning_rate_at(step - 1 - offset, self._total_steps - offset)
                own_loss = self._step(batch, step, learning_rate)
                # All ranks must reach the same decisions, so they share their losses, signals and rank 0's clock.
                own = own_loss, interrupted.is_set(), time.monotonic() - started, peak_memory(self._ranks.device)
                rank_losses, interrupts, clocks, memories = zip(*self._ranks.all_gather(own), strict=True)
                losses.append(sum(rank_losses))
                if not math.isfinite(losses[-1]):
                    raise self._divergence_error("the loss", step, batch)
                self._steps_done, self._seconds = step, clocks[0]
                tokens += sum(sample.length for sample in batch)
                progress.total, progress.note = self._total_steps, f"loss {losses[-1]:.3f}"
                progress.advance()
                if step == first + _STEPS_BEFORE_TIME_ESTIMATE:
                    say(f"Expected for the {progress.total - step:,} steps left: {hours(progress.seconds_left())}.")
                is_last = step == self._total_steps
                if step % settings.log_every == 0 or is_last:
                    metrics = {
                        "loss": sum(losses) / len(losses),
                        "learning_rate": learning_rate,
                        "tokens_per_second": tokens / (self._seconds - logged_at),
                        "memory_gb": max(memories) / 1e9,
                    }
                    self._log("train", metrics)
                    losses, tokens, logged_at = [], 0, self._seconds
                validates = (step - offset) % self._validate_every == 0 and not is_last
                may_fail = validates and self._loader.is_served  # a validation needs the server too
                if any(interrupts) or is_last or may_fail or step % settings.checkpoint_every == 0:
                    self._save_checkpoint(batch)
                if any(interrupts):
                    raise KeyboardInterrupt
                if validates:
                    with immediate_interrupt() if may_fail else nullcontext():
                        self._validate_and_keep_best()
            batches.close()

    def _step(self, batch: Batch, step: int, learning_rate: float) -> float:
        """One optimizer step. Returns this rank's share of the loss, which is a mean over all ranks' reply tokens."""
        micro_batches = self._loader.micro_batches(batch)
        reply_tokens, loss = self._loader.reply_tokens(micro_batches), torch.zeros((), device=self._ranks.device)
        scale = 1 / max(len(reply_tokens), 1)
        candidates = self._sampled_softmax.candidates(reply_tokens, derive_seed(self._loader.seed, "shortlist", step))
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            loss += self._strategy.accumulate(*self._loader.load_own(micro_batch, step), scale, is_last, candidates)
        self._strategy.step(learning_rate)
        return float(loss)

    def _save_checkpoint(self, last_batch: Batch) -> None:
        tensors = _gather_to_cpu(all_tensors(self._strategy), keep=self._ranks.is_main_process)
        floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
        if not self._ranks.on_main_process(lambda: bool(torch.nn.utils.get_total_norm(floats).isfinite())):
            raise self._divergence_error("the size of the weights", self._steps_done, last_batch)
        state = (self._steps_done, tensors, self._seconds, self._sampler.batch_tokens)
        self._ranks.on_main_process(lambda: self._checkpoints.save(*state))

    def _follow_vocabulary(self) -> None:
        """Stored weights hold the draft vocabulary, but not the frozen output rows that belong to it."""
        if self._earlier_vocabulary is not None:
            self.head.set_vocabulary(self.head.vocabulary, self._loader.target.output)

    def _validate_and_keep_best(self, replaced: Mapping[str, Any] | None = None) -> None:
        weights = self._weights() | dict(replaced or {})
        result = self._validate(weights)
        if self._ranks.is_main_process and result and result.acceptance:
            self._checkpoints.save_if_best(self._steps_done, weights, result.acceptance)

    def _validate(self, weights: dict[str, Tensor]) -> Validation | None:
        """Load `weights` into `head`, and measure and log how it does on the held-out prompts, if there are any."""
        load_head(self.head, weights)
        self._follow_vocabulary()
        if result := self._validator.validate(self.head):
            accuracy = ", ".join(f"{share:.1%}" for share in result.accuracy)
            acceptance = f"; acceptance length {result.acceptance:.2f}" if result.acceptance else ""
            say(f"Step {self._steps_done:,}: held-out accuracy by draft step {accuracy}{acceptance}")
            metrics = {f"accuracy_{step}": share for step, share in enumerate(result.accuracy, start=1)}
            self._log("held_out", metrics | ({"acceptance_length": result.acceptance} if result.acceptance else {}))
        if self._metrics:
            self._metrics.plot()
        return result

    def _weights(self) -> dict[str, Tensor]:
        return _gather_to_cpu(head_tensors(self._strategy), keep=True)

    def _log(self, group: str, metrics: Mapping[str, float]) -> None:
        if self._metrics:
            self._metrics.add(self._steps_done, {f"{group}/{name}": value for name, value in metrics.items()})

    def _divergence_error(self, what: str, step: int, batch: Batch) -> RunError:
        """If the cause is the target's features, this raises the error that says so instead."""
        newest = self._checkpoints.newest()
        kept = f"The last good checkpoint is {newest}." if newest else "No checkpoint was written."
        self._loader.check_features_finite(batch, kept)
        return RunError(
            f"Training diverged at step {step:,}: {what} is not finite, though the target's features are. {kept} "
            f"To start again from the same replies, lower train.learning_rate (now {self.settings.learning_rate:g}) "
            f"and move {self._checkpoints.path} away."
        )


def _gather_to_cpu(tensors: Iterable[tuple[str, Tensor]], keep: bool) -> dict[str, Tensor]:
    """Producing each tensor is a collective, so a rank goes through all of them even if it does not `keep` them."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if keep}


def _initialise_head(
    head: Head, loader: BatchLoader, sampler: BatchSampler, counts: Tensor, resuming: bool
) -> Features:
    """Give the head its state before step 1, which is the same on every rank and for any number of ranks.

    Returns the [R, H] features of the reply tokens that its scales were fitted to.
    """
    samples, target = _first_samples(sampler), loader.target
    packed, features = loader.load(samples)
    # Scales are fitted on reply tokens only: a text's first token has activations thousands of times the usual size.
    calibration = {layer: states[packed.supervised.roll(-1)] for layer, states in features.items()}
    if not all(states.isfinite().all() for states in calibration.values()):
        loader.check_features_finite(samples)
    calibration[0] = target.embed(packed.tokens[packed.supervised])
    if head.settings.init:  # a given head keeps its draft vocabulary, or its output rows would change meaning
        head.fit_scales(calibration)
        return calibration
    vocabulary = most_frequent_tokens(counts, head.shape.draft_vocab_size)
    torch.manual_seed(derive_seed(loader.seed, "weights"))
    head.initialise(vocabulary.to(target.device), target.output, calibration)
    if not resuming:  # a checkpoint replaces all trained weights anyway
        splits = (split_step(batch, 1, _INITIALISATION_BATCH_TOKENS) for batch in sampler.batches(epochs=1))
        head.init_induction_heads((loader.load(batch) for (batch,) in chain.from_iterable(splits)), target.embed)
    return calibration


def _first_samples(sampler: BatchSampler) -> Batch:
    samples: Batch = []
    tokens_left = min(_INITIALISATION_BATCH_TOKENS, 2 * sampler.batch_tokens)
    for sample in chain.from_iterable(sampler.batches()):
        tokens_left -= sample.length
        if samples and tokens_left < 0:
            break
        samples.append(sample)
    return samples
