"""The training loop, the same for every head family."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator

from drafthead.data.packing import batch_length, load_batch, pack
from drafthead.data.prompts import HELD_OUT
from drafthead.data.store import ReplyStore, SampleRef
from drafthead.data.vocabulary import commonest_tokens
from drafthead.heads.base import Head
from drafthead.model.device import head_dtype
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.runtime.errors import RunError
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.interrupts import deferred_interrupt
from drafthead.runtime.memory import check_memory
from drafthead.runtime.progress import Progress, say
from drafthead.training.checkpoint import Checkpoints
from drafthead.training.loss import distillation_loss
from drafthead.training.optimizer import make_optimizers
from drafthead.training.settings import TrainSettings
from drafthead.training.validation import validate

_SCALE_BATCHES = 2
_ADAMW_CLIP = 1.0


@dataclass(frozen=True)
class Trained:
    steps: int
    reply_tokens: int
    longest_sample: int
    held_out_accuracy: list[float] | None


class Trainer:
    def __init__(
        self, head: Head, target: Target, store: ReplyStore, settings: TrainSettings, seed: int, folder: Path
    ) -> None:
        self.head, self.target, self.store = head.to(target.device), target, store
        self.settings, self.seed = settings, seed
        self._manifest = store.manifest()
        self._samples, self._held_out = store.samples(self._manifest["shards"]), store.samples([HELD_OUT])
        self._length = batch_length([*self._samples, *self._held_out], settings.batch_tokens)
        self._layers = {*head.taps, target.last_layer}
        self._dtype = head_dtype(target.dtype)
        if target.device.type == "cpu":
            check_memory(self._least_memory(), "a training step")
        optimizers = make_optimizers(head, settings)
        self._checkpoints = Checkpoints(folder, head, optimizers)
        self._start_head()
        self._teacher = target.output.restricted_to(head.vocabulary)
        self._accelerator = Accelerator(
            mixed_precision="bf16" if self._dtype == torch.bfloat16 else "no",
            cpu=target.device.type == "cpu",
            device_placement=False,
        )
        self._model, *self._optimizers = self._accelerator.prepare(head, *optimizers)

    def train(self) -> Trained:
        """Go on from the last checkpoint, if there is one. It leaves the head ready to be saved."""
        settings, batches = self.settings, list(islice(self._batches(), self.settings.max_steps))
        first = self._checkpoints.restore()
        if first:
            say(f"Resuming training after step {first:,} of {len(batches):,}.")
        with Progress("Training", len(batches), "steps", first) as progress, deferred_interrupt() as interrupted:
            for step in range(first + 1, len(batches) + 1):
                loss = self._step(batches[step - 1], step, settings.rate_at(step - 1, len(batches)))
                progress.note = f"loss {loss:.3f}"
                progress.advance()
                stopping = interrupted.is_set()
                if stopping or step % settings.checkpoint_every == 0 or step == len(batches):
                    self._checkpoints.save(step)
                if stopping:
                    raise KeyboardInterrupt
                if step % settings.validate_every == 0 and step < len(batches):
                    self._validate(step)
        accuracy = self._validate(len(batches))
        self._accelerator.unwrap_model(self._model, keep_fp32_wrapper=False)
        longest = max(sample.length for sample in self._samples)
        return Trained(len(batches), self._manifest["reply_tokens"], longest, accuracy)

    def _batches(self) -> Iterator[list[SampleRef]]:
        for epoch in range(self.settings.epochs):
            yield from pack(self._samples, self._length, derive_seed(self.seed, "order", epoch))

    def _load(self, batch: Sequence[SampleRef]) -> tuple[Packed, Features]:
        return load_batch(self.store, batch, self._length, self.target, self._layers)

    def _start_head(self) -> None:
        head, loaded = self.head, [self._load(batch) for batch in islice(self._batches(), _SCALE_BATCHES)]
        for _, features in loaded:
            self._check_features(features)
        # Reply tokens only: the first token of a text carries activations thousands of times the usual size.
        typical = {
            layer: torch.cat([features[layer][packed.supervised.roll(-1)] for packed, features in loaded])
            for layer in self._layers
        }
        typical[0] = self.target.embed(torch.cat([packed.tokens[packed.supervised] for packed, _ in loaded]))
        if head.settings.init:  # it keeps its draft vocabulary, or its output rows would change meaning
            head.fit_scales(typical)
            return
        replies = map(self.store.reply_tokens, self._manifest["shards"])
        vocabulary = commonest_tokens(replies, head.shape.draft_vocab_size, head.shape.vocab_size)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        head.initialise(vocabulary.to(self.target.device), self.target.output, typical)

    def _step(self, batch: Sequence[SampleRef], step: int, rate: float) -> float:
        head, (packed, features) = self.head, self._load(batch)
        torch.manual_seed(derive_seed(self.seed, "step", step))
        predictions = self._model.train()(packed, features, self.target.embed)
        student, last_hidden = head.output(self._dtype), features[self.target.last_layer]
        loss = distillation_loss(predictions, student, self._teacher, last_hidden, head.settings.step_decay)
        loss = (loss + predictions.extra_loss) / packed.supervised.sum().clamp(min=1)
        self._accelerator.backward(loss)
        # Muon's update has a fixed size whatever the gradient's, so only AdamW is clipped.
        limit = _ADAMW_CLIP if self.settings.optimizer == "adamw" else math.inf
        norm = self._accelerator.clip_grad_norm_(head.parameters(), limit)
        if not (loss.isfinite() and norm.isfinite()):
            self._check_features(features)
            raise self._diverged("the gradient" if loss.isfinite() else "the loss", step)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        if not torch.nn.utils.get_total_norm([p for p in head.parameters() if p.requires_grad]).isfinite():
            raise self._diverged("the size of the weights", step)
        return float(loss.detach())

    def _validate(self, step: int) -> list[float] | None:
        if not self._held_out:
            return None
        batches = map(self._load, pack(self._held_out, self._length, seed=0))
        found = validate(self._model.eval(), self.target, batches)
        self.head.sharpness = found.sharpness
        shares = ", ".join(f"{share:.1%}" for share in found.accuracy)
        say(f"Step {step:,}: held-out accuracy by draft step {shares}")
        return found.accuracy

    def _check_features(self, features: Features) -> None:
        if not all(states.isfinite().all() for states in features.values()):
            raise RunError(
                "Training stopped: the target's hidden states are not finite, so the loss cannot be. "
                f"Use dtype=bfloat16 or dtype=float32. {self._what_is_kept()}"
            )

    def _diverged(self, what: str, step: int) -> RunError:
        return RunError(
            f"Training diverged at step {step:,}: {what} is not finite, though the target's features are. "
            f"{self._what_is_kept()} To start again from the same replies, lower train.learning_rate "
            f"(now {self.settings.learning_rate:g}) and move {self._checkpoints.folder} away."
        )

    def _what_is_kept(self) -> str:
        files = self._checkpoints.files()
        return f"The last good checkpoint is {files[-1]}." if files else "No checkpoint was written."

    def _least_memory(self) -> int:
        """Bytes that a step cannot do without: gradients, one moment, the features and the head's activations."""
        shape = self.head.shape
        trained = sum(parameter.numel() for parameter in self.head.parameters() if parameter.requires_grad)
        per_token = len(self._layers) * shape.hidden_size + self.head.settings.steps * 2 * shape.intermediate_size
        return 2 * 4 * trained + self._length * per_token * self._dtype.itemsize
