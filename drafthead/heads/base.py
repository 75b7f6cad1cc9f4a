"""What every head family has: settings, a draft vocabulary, a layout on disk and predictions to train."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead.heads.layers import Fusion
from drafthead.heads.predictions import Predictions
from drafthead.heads.shape import HeadShape
from drafthead.model.linear import freeze_linears
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least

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

    def output(self, dtype: torch.dtype) -> OutputLayer:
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
