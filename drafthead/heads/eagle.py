"""EAGLE (Li et al., arXiv 2401.15077): a decoder layer that predicts the target's next last hidden state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Predictions
from drafthead.heads.layers import Context, DecoderLayer, Fusion, concat_layers
from drafthead.heads.shape import HeadShape
from drafthead.heads.stack import (
    StackSettings,
    later_layers,
    run_layers,
    stack_config,
    stack_settings,
    start_as_identity,
)
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require_at_least


@dataclass(frozen=True)
class EagleSettings(StackSettings):
    steps: int = 2  # the paper trains a single step
    regression_weight: float = 3.0  # of the feature regression loss, relative to distillation; the paper's is 10
    noise: float = 0.1  # training adds uniform noise from -noise to noise to the input features
    fc_bias: bool = False  # the authors' heads have a bias on `fc`, but vLLM cannot load one

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "head.", self, "regression_weight", "noise")


class Eagle(AutoregressiveHead):
    """It predicts the target's hidden state after the final norm, so it has no final norm itself."""

    Settings = EagleSettings
    settings: EagleSettings

    def __init__(self, settings: EagleSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        self.fc = Fusion(2, shape.hidden_size, settings.fc_bias)
        first = DecoderLayer(shape, input_norm=False, pattern=settings.patterns[0])
        self.layers = nn.ModuleList([first, *later_layers(settings, shape).values()])
        self.cache_layers = settings.num_layers

    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        return run_layers(list(self.layers), self.fc(torch.cat([embedded, state], dim=-1)), context, rows)

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        state = clean = concat_layers(features, self.taps)
        if self.training:
            state = clean + (2 * packed.uniform(clean.shape[1], clean.device) - 1).to(clean.dtype) * self.settings.noise
        predictions = super().forward(packed, {self.taps[0]: state}, embed)
        # Token t is predicted from the hidden state at t - 1, so that state is the label of the regression.
        next_features = clean[to_device(predictions.label_positions - 1, clean.device)].float()
        errors = F.smooth_l1_loss(predictions.hidden.float(), next_features, reduction="none").mean(-1)
        regression = (errors * to_device(predictions.weights(self.settings.step_decay), clean.device)).sum()
        return replace(predictions, extra_loss=self.settings.regression_weight * regression)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        super().initialise(vocabulary, output, calibration)
        start_as_identity(list(self.layers)[1:])

    def fit_scales(self, calibration: Features) -> None:
        self.fc.fit_scale(concat_layers(calibration, (0, *self.taps)))  # feature 0 is the token embeddings

    def config(self) -> dict[str, Any]:
        return {"bias": self.settings.fc_bias, **stack_config(self.settings)}

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"fc_bias": bool(config.get("bias")), **stack_settings(config)}
