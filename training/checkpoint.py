"""Training checkpoints. Each is one safetensors file of whole tensors, so any number of ranks can resume from it.

The learning rate, the position in the data and all random numbers follow from the step, so they are not saved.
"""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features
from drafthead.runtime.files import STAGING_PREFIX, check_format
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import has_checksum, is_intact, write_tensors
from drafthead.training.optimizer import MOMENTS
from drafthead.training.strategies import DDPStrategy

CHECKPOINT_FORMAT = 1


def head_tensors(strategy: DDPStrategy) -> Iterator[tuple[str, Tensor]]:
    """The head's buffers and trained weights. Frozen weights are left out, since initialisation restores them."""
    for name, parameter in strategy.head.named_parameters():
        if parameter.requires_grad:
            yield f"head/{name}", strategy.weight(parameter)
    for name, buffer in strategy.head.named_buffers():
        yield f"head/{name}", buffer


def all_tensors(strategy: DDPStrategy) -> Iterator[tuple[str, Tensor]]:
    """The head's tensors and the optimizer's, gathered one at a time so that no device holds the whole state."""
    yield from head_tensors(strategy)
    for index in range(len(strategy.muon.matrices)):
        yield f"optimizer0/{index}/momentum", strategy.muon.momentum(index)
    for prefix, parameter in _adamw_parameters(strategy):
        for name in MOMENTS:
            yield f"{prefix}/{name}", strategy.moment(parameter, name)


def _adamw_parameters(strategy: DDPStrategy) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter that AdamW trains, with the prefix of its moments' names in the file."""
    for number, group in enumerate(strategy.groups):
        if group is not strategy.muon.matrices:
            yield from ((f"optimizer{number}/{index}", parameter) for index, parameter in enumerate(group))


@torch.no_grad()
def load_head(head: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in (*head.named_parameters(), *head.named_buffers()):
        if f"head/{name}" in tensors:
            tensor.copy_(tensors[f"head/{name}"])


class Checkpoint:
    """An open checkpoint file. The file of the best weights has the same format, without optimizer state."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt")
        metadata = self._file.metadata()
        check_format(int(metadata["format"]), CHECKPOINT_FORMAT, path)
        self.step = int(metadata["step"])
        self.first_step = int(metadata.get("first_step", 0))  # above 0 in a run that has grown
        self.reply_tokens = int(metadata.get("reply_tokens", 0))  # of the store; 0 if that was not recorded
        self.batch_tokens = int(metadata.get("batch_tokens", 0))  # likewise
        self.seconds = float(metadata.get("seconds", 0))  # training time so far, over all attempts
        self.acceptance = float(metadata.get("acceptance", 0))  # on held-out prompts; only the best weights have it

    def load_head(self, head: nn.Module) -> None:
        names = self._file.keys()
        load_head(head, {name: self._file.get_tensor(name) for name in names if name.startswith("head/")})

    def load_optimizer(self, strategy: DDPStrategy, any_batch: tuple[PackedBatch, Features]) -> None:
        def read(prefix: str, name: str) -> Tensor:
            tensor: Tensor = self._file.get_tensor(f"{prefix}/{name}")
            return tensor

        readers = {parameter: partial(read, prefix) for prefix, parameter in _adamw_parameters(strategy)}
        strategy.load_moments(readers, self.step - self.first_step, any_batch)
        strategy.muon.load_momentum(lambda index: read(f"optimizer0/{index}", "momentum"))


class CheckpointFolder:
    """A run's last few checkpoints, and the weights that did best on held-out prompts. Only rank 0 writes here.

    A run that grows trains again, from `first_step` and on more `reply_tokens`. Files of the earlier training are
    passed over, and deleted at the next save.
    """

    def __init__(self, path: Path, keep: int, first_step: int, reply_tokens: int) -> None:
        self.path, self._keep, self._best = path, keep, path / "best.safetensors"
        self._training = {"first_step": first_step, "reply_tokens": reply_tokens}

    def save(self, step: int, tensors: dict[str, Tensor], seconds: float, batch_tokens: int) -> None:
        """Older checkpoints are deleted only once this one is whole, so a full disk loses nothing."""
        metadata = _metadata(step=step, seconds=seconds, batch_tokens=batch_tokens, **self._training)
        write_tensors(self.path / f"step-{step:08d}.safetensors", tensors, metadata)
        for leftover in self.path.glob(f"{STAGING_PREFIX}*"):  # from saves that were killed
            shutil.rmtree(leftover)
        own = [path for path in self._files() if _is_usable(path) and self._is_own(path)]
        kept = [path for path in own if int(path.stem.removeprefix("step-")) <= step][-self._keep :]
        for old in set(self._files()) - set(kept):
            old.unlink()

    def newest(self, quietly: bool = False) -> Path | None:
        for path in reversed(self._files()):
            if not _is_usable(path):
                if not quietly:
                    warn(f"The checkpoint {path} is damaged, so training goes on from before it.")
            elif self._is_own(path):
                return path
        return None

    def has_later_steps(self) -> bool:
        """Whether any checkpoint, of whatever training, is past the step that this one starts from."""
        return any(_is_usable(path) and Checkpoint(path).step > self._training["first_step"] for path in self._files())

    def save_if_best(self, step: int, tensors: dict[str, Tensor], acceptance: float) -> None:
        if not (best := self.best()) or acceptance >= Checkpoint(best).acceptance:
            write_tensors(self._best, tensors, _metadata(step=step, acceptance=acceptance, **self._training))

    def best(self) -> Path | None:
        if _is_usable(self._best):
            return self._best if self._is_own(self._best) else None
        if self._best.exists():
            warn(f"{self._best} is damaged, so the best weights are chosen among later steps.")
        return None

    def _is_own(self, path: Path) -> bool:
        found, own = Checkpoint(path), self._training
        return found.first_step == own["first_step"] and found.reply_tokens in (0, own["reply_tokens"])

    def _files(self) -> list[Path]:
        return sorted(path for path in self.path.glob("step-*.safetensors") if path.stem[5:].isdigit())


def _is_usable(path: Path) -> bool:
    """A file without a checksum counts as damaged if a tensor that training leaves non-zero is all zeros."""
    if not is_intact(path) or has_checksum(path):
        return is_intact(path)
    with safe_open(path, "pt") as file:
        names = [name for name in set(file.keys()) if name.endswith((".weight", "/exp_avg_sq"))]
        return int(file.metadata()["step"]) <= 1 or all(file.get_tensor(name).any() for name in names)


def _metadata(**values: float) -> dict[str, str]:
    return {"format": str(CHECKPOINT_FORMAT)} | {name: repr(value) for name, value in values.items()}
