"""Training checkpoints: whole weights and optimizer state in one safetensors file, whatever ranks wrote it."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from drafthead.model.packed import Packed
from drafthead.model.target import Features
from drafthead.runtime.files import STAGING_PREFIX, check_format
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import is_intact, write_tensors
from drafthead.training.ddp import DDPStrategy
from drafthead.training.optimizer import MOMENTS

CHECKPOINT_FORMAT = 1


def head_tensors(replicas: DDPStrategy) -> Iterator[tuple[str, Tensor]]:
    """Frozen weights are left out: the head starts with the same ones again."""
    for name, parameter in replicas.head.named_parameters():
        if parameter.requires_grad:
            yield f"head/{name}", replicas.weight(parameter)
    for name, buffer in replicas.head.named_buffers():
        yield f"head/{name}", buffer


def all_tensors(replicas: DDPStrategy) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that no device ever holds the whole state."""
    yield from head_tensors(replicas)
    for index in range(len(replicas.muon.matrices)):
        yield f"optimizer0/{index}/momentum", replicas.muon.momentum(index)
    for prefix, parameter in _under_adamw(replicas):
        for name in MOMENTS:
            yield f"{prefix}/{name}", replicas.moment(parameter, name)


def _under_adamw(replicas: DDPStrategy) -> Iterator[tuple[str, nn.Parameter]]:
    for number, group in enumerate(replicas.groups):
        if group is not replicas.muon.matrices:
            yield from ((f"optimizer{number}/{index}", parameter) for index, parameter in enumerate(group))


@torch.no_grad()
def load_head(head: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, tensor in (*head.named_parameters(), *head.named_buffers()):
        if f"head/{name}" in tensors:
            tensor.copy_(tensors[f"head/{name}"])


class Checkpoint:
    """The rate, the data position and all randomness follow from the step, so they need no saving."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt")
        about = self._file.metadata()
        check_format(int(about["format"]), CHECKPOINT_FORMAT, path)
        self.step = int(about.get("step") or _step_of(path))
        self.seconds = float(about.get("seconds", 0))  # of training so far, over all attempts
        self.acceptance = float(about.get("acceptance", 0))

    def load_head(self, head: nn.Module) -> None:
        names = self._file.keys()
        load_head(head, {name: self._file.get_tensor(name) for name in names if name.startswith("head/")})

    def load_optimizer(self, replicas: DDPStrategy, idle: tuple[Packed, Features]) -> None:
        """`idle` is any batch; it changes nothing."""

        def read(prefix: str, name: str) -> Tensor:
            tensor: Tensor = self._file.get_tensor(f"{prefix}/{name}")
            return tensor

        moments = {parameter: partial(read, prefix) for prefix, parameter in _under_adamw(replicas)}
        replicas.load_moments(moments, self.step, idle)
        replicas.muon.load_momentum(lambda index: read(f"optimizer0/{index}", "momentum"))


class Checkpoints:
    """A run's folder of them, and the weights that did best on held-out prompts. For the leading process."""

    def __init__(self, folder: Path, kept: int) -> None:
        self.folder, self._kept, self._best = folder, kept, folder / "best.safetensors"

    def save(self, step: int, tensors: dict[str, Tensor], seconds: float) -> None:
        """Older ones go only once this one is whole, so a full disk loses nothing."""
        write_tensors(self.folder / f"step-{step:08d}.safetensors", tensors, _about(step=step, seconds=seconds))
        for leftover in self.folder.glob(f"{STAGING_PREFIX}*"):  # of killed saves
            shutil.rmtree(leftover)
        earlier = [path for path in self._files() if _step_of(path) <= step]
        for old in set(earlier) - set([*filter(is_intact, earlier)][-self._kept :]):
            old.unlink()

    def newest(self) -> Path | None:
        for path in reversed(self._files()):
            if is_intact(path):
                return path
            warn(f"The checkpoint {path} is damaged, so training goes on from before it.")
        return None

    def offer_best(self, step: int, tensors: dict[str, Tensor], acceptance: float) -> None:
        if not (best := self.best()) or acceptance >= best.acceptance:
            write_tensors(self._best, tensors, _about(step=step, acceptance=acceptance))

    def best(self) -> Checkpoint | None:
        if is_intact(self._best):
            return Checkpoint(self._best)
        if self._best.exists():
            warn(f"{self._best} is damaged, so the best weights are chosen among later steps.")
        return None

    def _files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("step-*.safetensors") if path.stem[5:].isdigit())


def _about(**figures: float) -> dict[str, str]:
    return {"format": str(CHECKPOINT_FORMAT)} | {name: repr(figure) for name, figure in figures.items()}


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
