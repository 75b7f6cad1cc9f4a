"""DeepSeek-V3's multi-token prediction module (arXiv 2412.19437), shared by all steps as in FastMTP (2509.18362)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.layers import Context, DecoderLayer, RMSNorm
from drafthead.heads.shape import HeadShape
from drafthead.heads.stack import (
    StackSettings,
    later_layers,
    run_layers,
    stack_config,
    stack_settings,
    start_as_identity,
)
from drafthead.model.target import Features, OutputLayer


@dataclass(frozen=True)
class MtpSettings(StackSettings):
    step_decay: float = 0.6
    train_experts: bool = True  # of a model's own module, in which they are nearly all of the weights


class Mtp(AutoregressiveHead):
    Settings = MtpSettings
    settings: MtpSettings

    def __init__(self, settings: MtpSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        self.enorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.hnorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.eh_proj = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias=False)
        self.block = DecoderLayer(shape, pattern=settings.patterns[0])
        self.layers = later_layers(settings, shape)
        self.cache_layers = settings.num_layers
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)

    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        both = torch.cat([self.enorm(embedded), self.hnorm(state)], dim=-1)
        # The state is fed back after the final norm, like the target's last hidden state that the first step reads.
        out: Tensor = self.norm(run_layers([self.block, *self.layers.values()], self.eh_proj(both), context, rows))
        return out

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        super().initialise(vocabulary, output, calibration)
        start_as_identity(self.layers.values())

    def config(self) -> dict[str, Any]:
        return stack_config(self.settings)

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return stack_settings(config)
