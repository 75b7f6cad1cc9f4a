"""DFlash (arXiv 2602.06036): a few layers fill a block of mask tokens at once, attending to the target's features.

The Markov head is DSpark's (arXiv 2607.05147): slots cannot see each other's choices, so it adds to each
draft's logits a low-rank bias from the token before.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.base import Predictions
from drafthead.heads.block import BlockHead, OpenBlock
from drafthead.heads.layers import Context, DecoderLayer, Fusion, RMSNorm, join
from drafthead.heads.shape import HeadShape
from drafthead.heads.taps import TapSettings
from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least

_ANCHORS_PER_CHUNK = 32


@dataclass(frozen=True)
class DFlashSettings(TapSettings):
    steps: int = 4  # the block is one longer: it starts with the root
    num_layers: int = 2
    anchor_share: float = 0.5  # of the reply positions, drawn anew in each step
    markov_rank: int = 0
    mask_token_id: int | None = None  # by default the highest id outside the draft vocabulary

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "head.", self, "markov_rank", "mask_token_id")
        require(1 <= self.num_layers <= 64, f"head.num_layers must be from 1 to 64, not {self.num_layers}.")
        share = self.anchor_share
        require(0 < share <= 1, f"head.anchor_share must be above 0 and at most 1, not {share}.")


class _Markov(nn.Module):
    def __init__(self, shape: HeadShape, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, shape.draft_vocab_size, bias=False)


class DFlash(BlockHead):
    Settings = DFlashSettings
    settings: DFlashSettings

    def __init__(self, settings: DFlashSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        self.mask_token = settings.mask_token_id or 0
        require(self.mask_token < shape.vocab_size, f"head.mask_token_id must be below {shape.vocab_size}.")
        self.cache_layers = settings.num_layers
        self.fc = Fusion(len(self.taps), shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(shape, index, head_norms=True) for index in range(self.cache_layers))
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.markov_head = _Markov(shape, settings.markov_rank) if settings.markov_rank else None

    def absorb(self, features: Features, context: Context) -> None:
        """Every layer reads the same fused features, past its input norm."""
        fused = self.fc(join(features, self.taps))
        normed = self.hidden_norm(fused)
        for module in self.modules():
            if isinstance(module, DecoderLayer):
                module.self_attn.leave_keys(normed, context, fused.dtype)

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        tokens = F.pad(roots[:, None], (0, self.settings.steps), value=self.mask_token)
        x, context = embed(tokens), open_block(tokens)
        for layer in self.layers:
            x = layer(x, context)
        out: Tensor = self.norm(x[:, 1:])  # each mask predicts the token at its own position
        return out

    def bias_after(self, previous: Tensor) -> Tensor | float:
        markov = self.markov_head
        return 0.0 if markov is None else markov.markov_w2(markov.markov_w1(previous))

    def output_layers(self) -> list[nn.Linear]:
        return [self.lm_head] if self.markov_head is None else [self.lm_head, self.markov_head.markov_w2]

    def forward(self, packed: Packed, features: Features, embed: Embed) -> Predictions:
        # Rows are the positions just before the anchors: the last whose features a block may see.
        distances = range(2, 2 + self.settings.steps)
        rows, counted = packed.rows_predicting(distances, self.settings.anchor_share if self.training else 1.0)
        blocks = _Blocks(packed, rows)
        self.absorb({tap: features[tap][None] for tap in self.taps}, blocks)
        anchors, predicted = packed.tokens.roll(-1)[rows], packed.ahead(rows, distances)
        hidden = self.draft({}, anchors, embed, blocks.open).transpose(0, 1)
        if self.markov_head is not None:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(packed.tokens[predicted - 1])], dim=-1)
        return Predictions(hidden, predicted, counted)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, typical: Features) -> None:
        super().initialise(vocabulary, output, typical)
        if self.settings.mask_token_id is None:
            outside = set(range(self.shape.vocab_size)) - set(vocabulary.tolist())
            self.mask_token = max(outside, default=self.shape.vocab_size - 1)

    def fit_scales(self, typical: Features) -> None:
        self.fc.fit_scale(join(typical, self.taps))

    def config(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.settings.num_layers,
            "block_size": self.settings.steps + 1,
            "markov_rank": self.settings.markov_rank,
            "sample_from_anchor": False,
            # Engines count a layer's output here, so the ids are one lower than the taps.
            "dflash_config": {"target_layer_ids": [tap - 1 for tap in self.taps], "mask_token_id": self.mask_token},
        }

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "num_layers": config["num_hidden_layers"],
            "steps": config["block_size"] - 1,
            "markov_rank": config["markov_rank"],
            "taps": tuple(layer + 1 for layer in config["dflash_config"]["target_layer_ids"]),
            "mask_token_id": config["dflash_config"]["mask_token_id"],
        }


class _Blocks:
    """Many blocks over one packed row. Each sees its own slots, and its sample strictly before its anchor."""

    def __init__(self, packed: Packed, rows: Tensor) -> None:
        self.positions = packed.positions[None]
        self._anchor_positions = packed.positions[rows, None] + 1
        self._chunks = [packed.context_of(some) for some in rows.split(_ANCHORS_PER_CHUNK)]
        self._context: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._context[layer] = keys, values

    def open(self, tokens: Tensor) -> Context:
        self.positions = self._anchor_positions + torch.arange(tokens.shape[1], device=tokens.device)
        return self

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The blocks of a chunk are laid end to end, so that they share one copy of the context."""
        slots, outputs = q.shape[1], []
        chunks = zip(self._chunks, *(x.split(_ANCHORS_PER_CHUNK) for x in (q, k, v)), strict=True)
        for (span, context_visible), queries, *own in chunks:
            keys, values = (
                torch.cat([context[:, span], mine.flatten(0, 1)[None]], dim=1).transpose(1, 2)
                for context, mine in zip(self._context[layer], own, strict=True)
            )
            same_block = torch.eye(len(queries), dtype=torch.bool, device=q.device).repeat_interleave(slots, 1)
            visible = torch.cat([context_visible, same_block], dim=1).repeat_interleave(slots, 0)
            mask = additive_mask(visible, q.dtype).repeat(1, 1, q.shape[2] // k.shape[2], 1)
            outputs.append(grouped_attention(queries.flatten(0, 1)[None], keys, values, mask))
        return torch.cat(outputs, dim=1).view(len(q), slots, -1)
