"""Medusa (Cai et al., arXiv 2401.10774) on a frozen target: one stack of residual blocks per draft position."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.base import HeadSettings, Predictions
from drafthead.heads.layers import concat_layers
from drafthead.heads.parallel import OpenBlock, ParallelHead
from drafthead.heads.shape import HeadShape
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require


@dataclass(frozen=True)
class MedusaSettings(HeadSettings):
    steps: int = 4  # K, the number of Medusa heads: one per draft position
    num_layers: int = 1  # residual blocks per Medusa head
    own_outputs: bool = False  # each Medusa head trains its own output layer, as in the paper
    trained_output: bool = False  # the output layer that they share is trained, as a linear map of the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.num_layers <= 64, f"head.num_layers must be from 1 to 64, not {self.num_layers}.")
        require(
            not (self.own_outputs and self.trained_output), "Set head.own_outputs or head.trained_output, not both."
        )

    def sizes_for(self, reply_tokens: int, large_target: bool) -> dict[str, Any]:
        return {"num_layers": 2, "trained_output": not self.own_outputs}


class _SplitOutput(nn.ModuleList):
    """One output layer per draft position, for drafting: maps [B, K, H] to [B, K, D]."""

    def __init__(self, weights: tuple[Tensor, ...]) -> None:
        super().__init__(nn.Linear(1, 1, bias=False, device="meta") for _ in weights)
        for layer, weight in zip(self, weights, strict=True):
            layer.weight = nn.Parameter(weight.contiguous())

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.stack([layer(hidden[:, position]) for position, layer in enumerate(self)], dim=1)


class Medusa(ParallelHead):
    """The K Medusa heads read the target's last hidden state before the root, and never the root token itself.

    They share one output layer. A block can add little below zero, so it is poor at removing the root's logits from
    the state. `trained_output` therefore puts a [H, H] map before the target's rows, which is folded into them when the
    head is saved. That learns from far less data than the rows themselves would.

    With `own_outputs`, their K output layers are stored side by side in one [D, K * H] matrix, and each draft position
    is multiplied only by its own [D, H] part of it.
    """

    Settings = MedusaSettings
    settings: MedusaSettings

    def __init__(self, settings: MedusaSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        width, positions = shape.hidden_size, settings.steps
        first, *later = (
            nn.ModuleList(nn.Linear(width, width) for _ in range(positions)) for _ in range(settings.num_layers)
        )
        self.blocks, self.deeper = first, nn.ModuleList(later)
        self.output_map: nn.Linear | None = None  # it exists only in training
        if settings.own_outputs:
            self.lm_head = nn.Linear(positions * width, shape.draft_vocab_size, bias=False)

    def _run_heads(self, state: Tensor) -> Tensor:
        """Map [R, H] hidden states to the [K, R, H] outputs of the Medusa heads."""
        states = [state] * len(self.blocks)
        for blocks in (self.blocks, *self.deeper):
            states = [x + F.silu(block(x)) for x, block in zip(states, blocks.children(), strict=True)]
        out = torch.stack(states)
        return self.output_map(out) if self.output_map else out

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        return self._run_heads(concat_layers(last, self.taps)).transpose(0, 1)

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        distances = range(2, 2 + self.settings.steps)  # the token at distance 1 is the root, which the target chooses
        rows, counted = packed.rows_predicting(distances)
        hidden = self._run_heads(concat_layers(features, self.taps)[to_device(rows, packed.device)])
        return Predictions(hidden, packed.ahead(rows, distances), counted)

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        if not self.settings.own_outputs:
            return super().output(dtype)
        return OutputLayer(self.lm_head.weight.chunk(self.settings.steps, dim=1)[position].to(dtype))

    def group_by_output(self, predictions: Predictions, dtype: torch.dtype) -> list[tuple[OutputLayer, Predictions]]:
        if not self.settings.own_outputs:
            return super().group_by_output(predictions, dtype)
        one_position = torch.eye(self.settings.steps, dtype=torch.bool)
        return [
            (self.output(dtype, position), replace(predictions, counted=predictions.counted & mask[:, None]))
            for position, mask in enumerate(one_position)
        ]

    def freeze(self, dtype: torch.dtype, device: torch.device, approximate: bool = False) -> Self:
        if self.settings.own_outputs and isinstance(self.lm_head, nn.Linear):
            self.add_module("lm_head", _SplitOutput(self.lm_head.weight.detach().chunk(self.settings.steps, dim=1)))
        return super().freeze(dtype, device, approximate)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        super().initialise(vocabulary, output, calibration)
        # With blocks of zeros, every Medusa head starts out giving the target's own next-token logits.
        for name, parameter in (*self.blocks.named_parameters(), *self.deeper.named_parameters()):
            if name.endswith("bias") or not self.output_map:
                nn.init.zeros_(parameter)
        if self.output_map:  # the target is far too sure of a token that these heads are not to predict
            self.output_map.weight.data.copy_(torch.eye(self.shape.hidden_size) / 2)

    def fit_scales(self, calibration: Features) -> None:
        if self.settings.trained_output:
            width = self.shape.hidden_size
            self.output_map = nn.Linear(width, width, bias=False, device=self.lm_head.weight.device)
            nn.init.eye_(self.output_map.weight)

    def fold_scales(self) -> None:
        if self.output_map:
            self.lm_head.weight.data, self.output_map = (self.lm_head.weight @ self.output_map.weight).detach(), None

    def config(self) -> dict[str, Any]:
        heads, depth = self.settings.steps, self.settings.num_layers
        sizes = {"medusa_num_heads": heads, "medusa_num_layers": depth, "own_outputs": self.settings.own_outputs}
        return sizes | ({"trained_output": True} if self.settings.trained_output else {})

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "steps": config["medusa_num_heads"],
            "num_layers": config["medusa_num_layers"],
            "own_outputs": bool(config.get("own_outputs")),
            "trained_output": bool(config.get("trained_output")),
        }
