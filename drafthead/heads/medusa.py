"""Medusa (Cai et al., arXiv 2401.10774) on a frozen target: one residual block per draft position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.base import HeadSettings
from drafthead.heads.block import BlockHead, OpenBlock
from drafthead.heads.layers import join
from drafthead.heads.predictions import Predictions
from drafthead.heads.shape import HeadShape
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features, OutputLayer


@dataclass(frozen=True)
class MedusaSettings(HeadSettings):
    steps: int = 4  # one head each


class Medusa(BlockHead):
    """The heads share the target's output rows. They read the state that produced the root, never the root."""

    Settings = MedusaSettings

    def __init__(self, settings: MedusaSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        self.blocks = nn.ModuleList(nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(settings.steps))

    def _heads(self, state: Tensor) -> Tensor:
        return torch.stack([state + F.silu(block(state)) for block in self.blocks])

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        return self._heads(join(last, self.taps)).transpose(0, 1)

    def forward(self, packed: Packed, features: Features, embed: Embed) -> Predictions:
        distances = range(2, 2 + self.settings.steps)  # the token right after a row is the target's to choose
        rows, counted = packed.rows_predicting(distances)
        return Predictions(self._heads(join(features, self.taps)[rows]), packed.ahead(rows, distances), counted)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, typical: Features) -> None:
        super().initialise(vocabulary, output, typical)
        for parameter in self.blocks.parameters():  # each head starts as the target's own
            nn.init.zeros_(parameter)

    def config(self) -> dict[str, Any]:
        return {"medusa_num_heads": self.settings.steps, "medusa_num_layers": 1}

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"steps": config["medusa_num_heads"]}
