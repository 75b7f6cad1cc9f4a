"""Medusa (Cai et al., arXiv 2401.10774) on a frozen target: one residual block per draft position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.base import HeadSettings, Predictions
from drafthead.heads.layers import join
from drafthead.heads.parallel import OpenBlock, ParallelHead
from drafthead.heads.shape import HeadShape
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require


@dataclass(frozen=True)
class MedusaSettings(HeadSettings):
    steps: int = 4  # one head each
    num_layers: int = 1  # blocks per head
    own_outputs: bool = False  # as in the paper, each head trains an output layer of its own

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.num_layers <= 64, f"head.num_layers must be from 1 to 64, not {self.num_layers}.")


class Medusa(ParallelHead):
    """The heads read the state before the root, never the root. By default they share the target's output rows."""

    Settings = MedusaSettings
    settings: MedusaSettings

    def __init__(self, settings: MedusaSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        width, heads = shape.hidden_size, settings.steps
        first, *later = (
            nn.ModuleList(nn.Linear(width, width) for _ in range(heads)) for _ in range(settings.num_layers)
        )
        self.blocks, self.deeper = first, nn.ModuleList(later)
        if settings.own_outputs:  # side by side in one matrix, of which each head fills only its own inputs
            self.lm_head = nn.Linear(heads * width, shape.draft_vocab_size, bias=False)

    def _heads(self, state: Tensor) -> Tensor:
        states = [state] * len(self.blocks)
        for blocks in (self.blocks, *self.deeper):
            states = [x + F.silu(block(x)) for x, block in zip(states, blocks.children(), strict=True)]
        if self.settings.own_outputs:
            width = state.shape[-1]
            states = [F.pad(x, (k * width, (len(states) - 1 - k) * width)) for k, x in enumerate(states)]
        return torch.stack(states)

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        return self._heads(join(last, self.taps)).transpose(0, 1)

    def forward(self, packed: Packed, features: Features, embed: Embed) -> Predictions:
        distances = range(2, 2 + self.settings.steps)  # the token right after a row is the target's to choose
        rows, counted = packed.rows_predicting(distances)
        return Predictions(self._heads(join(features, self.taps)[rows]), packed.ahead(rows, distances), counted)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, typical: Features) -> None:
        super().initialise(vocabulary, output, typical)
        for parameter in (*self.blocks.parameters(), *self.deeper.parameters()):  # each head starts as the target's own
            nn.init.zeros_(parameter)

    def config(self) -> dict[str, Any]:
        heads, depth = self.settings.steps, self.settings.num_layers
        return {"medusa_num_heads": heads, "medusa_num_layers": depth, "own_outputs": self.settings.own_outputs}

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "steps": config["medusa_num_heads"],
            "num_layers": config["medusa_num_layers"],
            "own_outputs": bool(config.get("own_outputs")),
        }
