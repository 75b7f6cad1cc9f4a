"""Training checkpoints: the trained weights and the optimizers' state, in one safetensors file per step."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from drafthead.runtime.files import check_format, write_tensors
from drafthead.runtime.progress import warn

CHECKPOINT_FORMAT = 1
_KEPT = 2


class Checkpoints:
    """The rate, the data order and all randomness follow from the step number, so they need no saving."""

    def __init__(self, folder: Path, head: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.folder, self._head, self._optimizers = folder, head, optimizers

    def save(self, step: int) -> None:
        tensors = self._head_tensors()
        for number, optimizer in enumerate(self._optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{index}/{key}": value for key, value in state.items()}
        write_tensors(self.folder / f"step-{step:08d}.safetensors", tensors, {"format": str(CHECKPOINT_FORMAT)})
        for old in [path for path in self.files() if _step_of(path) <= step][:-_KEPT]:
            old.unlink()

    def restore(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 if there is none."""
        for path in reversed(self.files()):
            try:
                with safe_open(path, "pt") as file:
                    check_format(int(file.metadata()["format"]), CHECKPOINT_FORMAT, path)
                self._load(load_file(path))
                return _step_of(path)
            except (OSError, SafetensorError):
                warn(f"The checkpoint {path} is damaged, so training goes on from before it.")
        return 0

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"))

    def _head_tensors(self) -> dict[str, Tensor]:
        """Frozen weights are left out: the head starts with the same ones again."""
        trained = [(name, weight) for name, weight in self._head.named_parameters() if weight.requires_grad]
        return {f"head/{name}": tensor.detach() for name, tensor in [*trained, *self._head.named_buffers()]}

    def _load(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self._head_tensors().items():
            tensor.copy_(tensors[name])
        for number, optimizer in enumerate(self._optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in tensors.items():
                if name.startswith(f"optimizer{number}/"):
                    _, index, key = name.split("/")
                    state.setdefault(int(index), {})[key] = tensor.clone()
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
