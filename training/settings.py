"""The `train` and `distributed` sections of a recipe."""

from dataclasses import dataclass
from typing import Literal

from drafthead.runtime.errors import require, require_at_least

VALIDATIONS = 5


@dataclass(frozen=True)
class TrainSettings:
    """A run chooses the sizes that its recipe leaves open, so their defaults here apply only outside of one."""

    epochs: int = 2
    max_steps: int | None = None
    max_hours: float | None = None
    batch_tokens: int = 1024  # tokens in an optimizer step, over all ranks
    micro_batch_tokens: int = 4096  # tokens in a forward and backward pass, on one rank
    activation_checkpointing: bool | None = None
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = 3e-3
    momentum: float = 0.95  # for Muon only
    muon_rows: int | None = None  # Muon orthogonalises a matrix in blocks of at most this many rows
    loss_tokens: int | None = None  # the size of the sampled softmax; unset, the whole draft vocabulary is scored
    weight_decay: float = 0.1
    warmup_steps: int = 20
    decay_share: float = 0.6
    checkpoint_every: int = 100
    keep_checkpoints: int = 2
    validate_every: int | None = None  # unset, a run validates VALIDATIONS times at equal distances
    replay_prompts: int = 32
    log_every: int = 10

    def __post_init__(self) -> None:
        require_at_least(1, "train.", self, "epochs", "batch_tokens", "micro_batch_tokens", "keep_checkpoints")
        require_at_least(1, "train.", self, "checkpoint_every", "validate_every", "log_every")
        require_at_least(0, "train.", self, "max_steps", "weight_decay", "warmup_steps", "replay_prompts")
        require(self.max_hours is None or self.max_hours > 0, f"train.max_hours must be above 0, not {self.max_hours}.")
        require(
            0 < self.learning_rate < 1e30,
            f"train.learning_rate must be above 0 and fit float32, not {self.learning_rate}.",
        )
        require_at_least(2, "train.", self, "muon_rows", "loss_tokens")
        require(0 <= self.momentum < 1, f"train.momentum must be from 0 to below 1, not {self.momentum}.")
        require(0 <= self.decay_share <= 1, f"train.decay_share must be from 0 to 1, not {self.decay_share}.")

    @property
    def clip_norm(self) -> float:
        """Muon's update has a fixed size whatever the gradient's, so only AdamW is clipped."""
        return 1.0 if self.optimizer == "adamw" else 0.0

    def recomputes(self, longest_sample: int) -> bool:
        """Whether to checkpoint activations: by default, only if a single sample exceeds `micro_batch_tokens`."""
        chosen = self.activation_checkpointing
        return longest_sample > self.micro_batch_tokens if chosen is None else chosen

    def learning_rate_at(self, step: int, steps: int) -> float:
        """Warm up, hold, then fall linearly over the last `decay_share` of the run. Steps count from 0."""
        warming = (step + 1) / max(self.warmup_steps, 1)
        decaying = (steps - step) / max(self.decay_share * steps, 1)
        return self.learning_rate * min(warming, 1.0, decaying)


@dataclass(frozen=True)
class DistributedSettings:
    zero_stage: int | None = None  # 0 is DDP; unset, the launcher's DeepSpeed configuration decides
    target_parallel: int = 1  # the target's tensor-parallel size
    serving_gpus: int | None = None  # on each node, those that run vLLM while the others train; 0 shares all
    deepspeed_config: str | None = None
    planned_gpus: int | None = None  # only `--plan` reads these two, since it may run on a machine with no GPU
    planned_gpu_memory_gb: float = 80.0

    def __post_init__(self) -> None:
        require_at_least(1, "distributed.", self, "target_parallel", "planned_gpus", "planned_gpu_memory_gb")
        require_at_least(0, "distributed.", self, "serving_gpus")
        stage = self.zero_stage
        require(stage in (None, 0, 1, 2, 3), f"distributed.zero_stage must be 0 (DDP), 1, 2 or 3, not {stage}.")
