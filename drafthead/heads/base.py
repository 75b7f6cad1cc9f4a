"""What every head family has: settings, a draft vocabulary, a layout on disk and predictions to train."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead.heads.layers import Fusion
from drafthead.heads.shape import HeadShape
from drafthead.model.linear import freeze_linears
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least


@dataclass(frozen=True)
class Predictions:
    """K draft positions from each of R starting points. The label for the token at t is the target's at t - 1."""

    hidden: Tensor  # [K, R, H]: what the output layer reads
    predicted: Tensor  # [K, R]: where in the packed row the predicted token stands
    counted: Tensor  # [K, R] bool: that token is a reply token of the same sample
    extra_loss: Tensor | float = 0.0  # a family's own term, beside distillation, summed under `weights`
    share: float = 1.0  # of the possible starting points, if only a random some were taken

    def weights(self, step_decay: float) -> Tensor:
        """[K, R], for a loss that is a sum. Only the trainer knows the reply tokens of all ranks to divide it by."""
        decay = step_decay ** torch.arange(len(self.counted), device=self.counted.device)
        return self.counted * (decay / self.share)[:, None]


_INITIAL_STD = 0.02
_MAX_STEPS = 64


@dataclass(frozen=True)
class HeadSettings:
    """The `head` section of a recipe. Each family extends it."""

    type: str
    init: str | None = None
    draft_vocab_size: int = 8192
    steps: int = 3  # draft positions trained
    step_decay: float = 0.8  # the loss of each position, relative to the one before

    def __post_init__(self) -> None:
        require_at_least(2, "head.", self, "draft_vocab_size")
        require(1 <= self.steps <= _MAX_STEPS, f"head.steps must be from 1 to {_MAX_STEPS}, not {self.steps}.")
        require(0 < self.step_decay <= 1, f"head.step_decay must be above 0 and at most 1, not {self.step_decay}.")

    def layers(self, last_layer: int) -> tuple[int, ...]:
        """The target's hidden states that the head reads."""
        return (last_layer,)

    def shape_for(self, config: Any) -> HeadShape:
        """Of a new head for the target that has this configuration."""
        return HeadShape.like_target(config, self.draft_vocab_size)


class Head(nn.Module, ABC):
    Settings: ClassVar[type[HeadSettings]]
    vocabulary: Tensor  # [D] target token ids, ascending

    def __init__(self, settings: HeadSettings, shape: HeadShape) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        self.taps = settings.layers(shape.target_layers)
        # By draft position: the factor on the logits that makes them chances of being the target's choice.
        self.sharpness: Sequence[float] = (1.0,)
        self.lm_head = nn.Linear(shape.hidden_size, shape.draft_vocab_size, bias=False).requires_grad_(False)
        self.register_buffer("vocabulary", torch.arange(shape.draft_vocab_size), persistent=False)
        own = nn.Embedding(shape.vocab_size, shape.hidden_size).requires_grad_(False) if shape.own_embedding else None
        self.embed_tokens = own

    def embedder(self, of_target: Embed) -> Embed:
        return self.embed_tokens or of_target

    @abstractmethod
    def forward(self, packed: Packed, features: Features, embed: Embed) -> Predictions:
        """Predict the reply tokens of a training batch, by the same code that drafts."""

    def config(self) -> dict[str, Any]:
        """The family's own keys of config.json."""
        return {}

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that `config` fixes, because the weights depend on them."""
        return {}

    def output_layers(self) -> list[nn.Linear]:
        """Side by side, their weights turn a prediction's `hidden` into logits."""
        return [self.lm_head]

    def group_by_output(self, predictions: Predictions, dtype: torch.dtype) -> list[tuple[OutputLayer, Predictions]]:
        """Pair each output layer with the predictions that it scores. Most families have one for all positions."""
        return [(self.output(dtype), predictions)]

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        weights = [layer.weight.to(dtype) for layer in self.output_layers()]
        return OutputLayer(torch.cat(weights, dim=1) if len(weights) > 1 else weights[0])

    @torch.no_grad()
    def initialise(self, vocabulary: Tensor, output: OutputLayer, typical: Features) -> None:
        """Start afresh, with the target's own output rows. `typical` is as for `fit_scales`."""
        self.fit_scales(typical)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(std=_INITIAL_STD)
        self.vocabulary = vocabulary
        rows = output.weight[vocabulary].float() * output.scale
        self.lm_head.weight.copy_(rows.repeat(1, self.lm_head.in_features // rows.shape[1]))

    def fit_scales(self, typical: Features) -> None:
        """Fit each `Fusion` to [R, H] features of reply tokens: the taps, the embeddings (0) and the last."""

    def init_induction_heads(self, batches: Iterable[tuple[Packed, Features]], embed: Embed) -> None:
        """After `initialise`, a family may improve on its random weights, from as many batches as it cares to read."""

    def fold_scales(self) -> None:
        for module in self.modules():
            if isinstance(module, Fusion):
                module.rescale(torch.ones_like(module.scale))

    def freeze(self, dtype: torch.dtype, device: torch.device, int8: bool = False) -> Self:
        """Make ready for drafting; a second call changes nothing. The head can then be neither trained nor saved.

        `int8` lets a CPU round its matrices to 8 bits, which may change a draft but never the output.
        """
        self.fold_scales()
        freeze_linears(self.to(device, dtype).eval().requires_grad_(False), int8)
        return self


STANDARD_MIDDLE_TAP = 0.5  # what other projects mean by naming no taps


@dataclass(frozen=True)
class TapSettings(HeadSettings):
    taps: tuple[int, ...] | None = None  # numbered as `hidden_states`: tap i is the input of layer i
    middle_tap: float = STANDARD_MIDDLE_TAP  # without `taps`: where the second of three is, as a share of the depth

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
    """Low, middle and high. The usual three are distinct and in order only from seven layers up."""
    if last_layer >= 7:
        return 2, min(max(int(middle * last_layer), 3), last_layer - 4), last_layer - 3
    if last_layer >= 4:
        return 1, last_layer // 2, last_layer - 1
    return min(last_layer - 1, 1), max(last_layer - 1, 1), last_layer
