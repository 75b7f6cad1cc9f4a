"""Heads that draft one position per forward pass. They train by unrolling those passes: a "training-time test"."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from drafthead.heads.base import Head, Predictions
from drafthead.heads.layers import Context, concat_layers
from drafthead.heads.packed_attention import KeysAndValues, PackedAttention
from drafthead.model.attention import FULL_ATTENTION, AttentionPattern
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features, OutputLayer


class AutoregressiveHead(Head):
    """At position i, the head reads the target's features at i with the embedding of token i + 1, and predicts i + 2.

    Each further step stands one position later, and reads the head's own last output with the next token's embedding.
    """

    may_change_vocabulary = True
    cache_layers = 1

    def first_state(self, features: Features) -> Tensor:
        """The [B, N, H] input of the first step, from the target's [B, N, H] features."""
        return concat_layers(features, self.taps)

    @abstractmethod
    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        """The next [B, N, H] state. With [R] `rows`, it is [B, R, H]: other positions only write keys and values."""

    def readout(self, state: Tensor) -> Tensor:
        """Map a state to the input of the output layer."""
        return state

    def logits(self, state: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.readout(state))
        return torch.tanh(logits.float() / cap) * cap if (cap := self.shape.softcap) else logits

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        return replace(super().output(dtype), softcap=self.shape.softcap)

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        embed = self.embedder(embed)
        distances = range(2, 2 + self.settings.steps)
        rows, counted = packed.rows_predicting(distances)
        label_positions = packed.ahead(rows, distances)
        # In the first step, every layer but the last attends from all positions, since its outputs become keys.
        everywhere = [PackedAttention(packed, torch.arange(len(packed.tokens)))] * (self.cache_layers - 1)
        context = _UnrollContext([*everywhere, PackedAttention(packed, rows)], packed.positions[None])
        rows, next_tokens = to_device(rows, packed.device), packed.tokens[to_device(label_positions, packed.device)]
        state = self.first_state({layer: features[layer][None] for layer in self.taps})
        states = [self.step(state, embed(packed.tokens.roll(-1))[None], context, rows)]
        for depth in range(1, self.settings.steps):
            context = context.next_step(packed.positions[None, rows] + depth)
            states.append(self.step(states[-1], embed(next_tokens[depth - 1])[None], context))
        return Predictions(self.readout(torch.cat(states)), label_positions, counted)


@dataclass
class _UnrollContext:
    """The `Context` of one unrolled step. It never changes earlier steps' keys, so a step can be recomputed."""

    attention: list[PackedAttention]  # by layer
    positions: Tensor
    earlier: tuple[dict[int, KeysAndValues], ...] = ()  # by step, then by layer
    written: dict[int, KeysAndValues] = field(default_factory=dict)

    def next_step(self, positions: Tensor) -> "_UnrollContext":
        from_rows = self.attention[-1:] * len(self.attention)
        return _UnrollContext(from_rows, positions, (*self.earlier, dict(self.written)))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.written[layer] = keys[0], values[0]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern = FULL_ATTENTION) -> Tensor:
        """The first step's T keys are the prefix that drafts share. Each later step adds one private key per draft."""
        self.write(layer, k, v)
        prefix, *later = (step[layer] for step in (*self.earlier, self.written))
        empty = k.new_empty(q.shape[1], 0, *k.shape[2:])
        keys, values = (torch.cat([empty, *(step[side][:, None] for step in later)], dim=1) for side in (0, 1))
        return self.attention[layer].attend(q.transpose(0, 1), prefix, (keys, values), pattern).transpose(0, 1)
