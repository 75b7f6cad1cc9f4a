"""What every head family shares: its settings, its draft vocabulary, and the predictions that the trainer scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead.heads.layers import Fusion
from drafthead.heads.shape import HeadShape
from drafthead.model.linear import freeze_linears
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least

STANDARD_MIDDLE_TAP = 0.5  # the `middle_tap` that other projects assume for a head that names no taps
MEDIUM_RUN, LONG_RUN = 500_000, 5_000_000  # reply tokens from which a run can fill a larger head
_INITIAL_STD = 0.02
_MAX_STEPS = 64


@dataclass(frozen=True)
class HeadSettings:
    """The `head` section of a recipe. Each family extends it."""

    type: str
    init: str | None = None  # a stored head to continue training
    draft_vocab_size: int = 8192
    steps: int = 3  # K, the number of draft positions that are trained
    step_decay: float = 0.8  # the loss weight of each draft position, relative to the one before

    def __post_init__(self) -> None:
        require_at_least(2, "head.", self, "draft_vocab_size")
        require(1 <= self.steps <= _MAX_STEPS, f"head.steps must be from 1 to {_MAX_STEPS}, not {self.steps}.")
        require(0 < self.step_decay <= 1, f"head.step_decay must be above 0 and at most 1, not {self.step_decay}.")

    def layers(self, last_layer: int) -> tuple[int, ...]:
        """The head's taps: the indices of the target's hidden states that it reads."""
        return (last_layer,)

    def sizes_for(self, reply_tokens: int, large_target: bool) -> dict[str, Any]:
        """The family's own settings that follow the size of a run. They apply where the recipe leaves them open."""
        return {}

    def shape_for(self, config: Any) -> HeadShape:
        """The sizes of a new head for the target that has this transformers configuration."""
        return HeadShape.for_new_head(config, self.draft_vocab_size)


@dataclass(frozen=True)
class TapSettings(HeadSettings):
    """Settings of a family that reads several of the target's hidden states."""

    taps: tuple[int, ...] | None = None  # indices into transformers' `hidden_states`: tap i is the input of layer i
    middle_tap: float = STANDARD_MIDDLE_TAP  # the depth of the second default tap, as a fraction of the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.middle_tap < 1, f"head.middle_tap is a share between 0 and 1, not {self.middle_tap}.")

    def layers(self, last_layer: int) -> tuple[int, ...]:
        taps = default_taps(last_layer, self.middle_tap) if self.taps is None else self.taps
        require(
            taps and list(taps) == sorted(taps) and taps[0] >= 0 and taps[-1] <= last_layer,
            f"head.taps must be ascending layers from 0 to {last_layer} for this target, not {list(taps)}.",
        )
        return taps


def default_taps(last_layer: int, middle: float = STANDARD_MIDDLE_TAP) -> tuple[int, int, int]:
    """A low, a middle and a high tap. The usual (2, L/2, L - 3) are distinct and in order only for L >= 7 layers."""
    if last_layer >= 7:
        return 2, min(max(int(middle * last_layer), 3), last_layer - 4), last_layer - 3
    if last_layer >= 4:
        return 1, last_layer // 2, last_layer - 1
    return min(last_layer - 1, 1), max(last_layer - 1, 1), last_layer


@dataclass(frozen=True)
class Predictions:
    """A head's output on a packed batch: K draft positions from each of R starting positions.

    The label for the token at index t is the target's distribution at t - 1. `label_positions` and `counted` are on
    the host, where the loss chooses its rows without waiting for the device.
    """

    hidden: Tensor  # [K, R, H]: the input of the output layer
    label_positions: Tensor  # [K, R]: the index of the predicted token in the packed batch
    counted: Tensor  # [K, R] bool: the loss mask, true where that token is a reply token of the same sample
    extra_loss: Tensor | float = 0.0  # a family's own loss term, already summed with `weights`
    share: float = 1.0  # the fraction of the possible starting positions that was sampled
    confidence: Tensor | None = None  # [K, R]: a confidence head's logit that each draft is accepted

    def weights(self, step_decay: float) -> Tensor:
        """[K, R] host weights for a summed loss. The trainer divides the sum by the reply tokens of all ranks."""
        decay = step_decay ** torch.arange(len(self.counted))
        return self.counted * (decay / self.share)[:, None]


class Head(nn.Module, ABC):
    """A draft head. Families subclass `AutoregressiveHead` or `ParallelHead`, each of which has a drafter."""

    Settings: ClassVar[type[HeadSettings]]
    may_change_vocabulary: ClassVar[bool] = False  # true if nothing that is trained depends on the draft vocabulary
    cache_layers = 0  # attention layers, each of which needs a KV cache
    vocabulary: Tensor  # [D]: the target's token id for each row of `lm_head`, ascending

    def __init__(self, settings: HeadSettings, shape: HeadShape) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        self.taps = settings.layers(shape.target_layers)
        # An inverse temperature per draft position, which calibrates the logits as probabilities of acceptance.
        self.sharpness: Sequence[float] = (1.0,)
        self.lm_head = nn.Linear(shape.hidden_size, shape.draft_vocab_size, bias=False).requires_grad_(False)
        self.register_buffer("vocabulary", torch.arange(shape.draft_vocab_size), persistent=False)
        own = nn.Embedding(shape.vocab_size, shape.hidden_size).requires_grad_(False) if shape.own_embedding else None
        self.embed_tokens = own

    def embedder(self, target_embedding: Embed) -> Embed:
        """The embedding to use: the target's, unless an imported head brought its own."""
        return self.embed_tokens or target_embedding

    @abstractmethod
    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        """Predict the reply tokens of a training batch from its [T, H] features, with the code that also drafts."""

    def config(self) -> dict[str, Any]:
        """The family's own keys of config.json."""
        return {}

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `config`: the settings that a stored head fixes, because its weights depend on them."""
        return {}

    def output_layers(self) -> list[nn.Linear | nn.Embedding]:
        """The layers with one row per draft token. Their concatenated weights map `Predictions.hidden` to logits."""
        return [self.lm_head]

    def output_weight_names(self) -> set[str]:
        return {f"{name}.weight" for name, module in self.named_modules() if module in self.output_layers()}

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        """The output layer of a draft position, as one matrix for the loss."""
        weights = [layer.weight.to(dtype) for layer in self.output_layers()]
        return OutputLayer(torch.cat(weights, dim=1) if len(weights) > 1 else weights[0])

    def group_by_output(self, predictions: Predictions, dtype: torch.dtype) -> list[tuple[OutputLayer, Predictions]]:
        """Pair each output layer with the predictions that it scores. Most families have one for all positions."""
        return [(self.output(dtype), predictions)]

    @torch.no_grad()
    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        """Draw random weights, and copy the rows of the [D] `vocabulary` from the target's `output` layer."""
        self.fit_scales(calibration)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(std=_INITIAL_STD)
        self.set_vocabulary(vocabulary, output)

    @torch.no_grad()
    def set_vocabulary(self, vocabulary: Tensor, output: OutputLayer) -> None:
        self.vocabulary = vocabulary
        rows = output.restricted_to(vocabulary).weight.float() * output.scale
        self.lm_head.weight.copy_(rows.repeat(1, self.lm_head.in_features // rows.shape[1]))

    def fit_scales(self, calibration: Features) -> None:
        """Fit the input scale of each `Fusion` to [R, H] features of reply tokens. Layer 0 holds their embeddings."""

    def init_induction_heads(self, batches: Iterable[tuple[PackedBatch, Features]], embed: Embed) -> None:
        """After `initialise`, a family may replace random weights with ones fitted to as many batches as it needs."""

    def fold_scales(self) -> None:
        """Multiply the input scale of each `Fusion` into its weight, as stored heads have it."""
        for module in self.modules():
            if isinstance(module, Fusion):
                module.rescale(torch.ones_like(module.scale))

    def freeze(self, dtype: torch.dtype, device: torch.device, approximate: bool = False) -> Self:
        """Prepare the head for drafting, after which it can be neither trained nor saved. A second call does nothing.

        `approximate` lets a CPU take cheaper matmuls, which may change a draft but never the output.
        """
        self.fold_scales()
        freeze_linears(self.to(device, dtype).eval().requires_grad_(False), approximate, self.lm_head)
        return self
