"""DFlash (arXiv 2602.06036): a few layers denoise a block of mask tokens at once, attending to the target's features.

The optional Markov head is DSpark's (arXiv 2607.05147). A position in the block cannot see which tokens are chosen at
the others, so the Markov head adds a low-rank bias to its logits that depends on the preceding token.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.base import LONG_RUN, Predictions, TapSettings
from drafthead.heads.layers import Context, DecoderLayer, Fusion, RMSNorm, concat_layers
from drafthead.heads.parallel import OpenBlock, PackedBlocks, ParallelHead
from drafthead.heads.shape import HeadShape
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least


@dataclass(frozen=True)
class DFlashSettings(TapSettings):
    steps: int = 4  # the block is one token longer, since it starts with the root (the paper's anchor)
    num_layers: int = 2
    anchor_share: float = 0.5  # the fraction of reply positions that anchor a block, sampled in each training step
    markov_rank: int = 0  # 0 means no Markov head
    sample_from_anchor: bool = False  # each position predicts the next token, as in DSpark, so the block has K tokens
    mask_token_id: int | None = None  # by default the highest id outside the draft vocabulary

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "head.", self, "markov_rank", "mask_token_id")
        require(1 <= self.num_layers <= 64, f"head.num_layers must be from 1 to 64, not {self.num_layers}.")
        share = self.anchor_share
        require(0 < share <= 1, f"head.anchor_share must be above 0 and at most 1, not {share}.")

    def sizes_for(self, reply_tokens: int, large_target: bool) -> dict[str, Any]:
        return {"steps": 7} if reply_tokens >= LONG_RUN else {}

    @property
    def block_size(self) -> int:
        return self.steps if self.sample_from_anchor else self.steps + 1


class _Markov(nn.Module):
    def __init__(self, shape: HeadShape, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, shape.draft_vocab_size, bias=False)


class DFlash(ParallelHead):
    Settings = DFlashSettings
    settings: DFlashSettings

    def __init__(self, settings: DFlashSettings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        self.mask_token = settings.mask_token_id or 0
        require(self.mask_token < shape.vocab_size, f"head.mask_token_id must be below {shape.vocab_size}.")
        self.cache_layers = settings.num_layers
        self.fc = Fusion(len(self.taps), shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(shape, index, qk_norm=True) for index in range(self.cache_layers))
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.markov_head = _Markov(shape, settings.markov_rank) if settings.markov_rank else None

    def write_context(self, features: Features, context: Context) -> None:
        """Every layer projects the same fused features to keys and values, bypassing its own input norm."""
        fused = self.fc(concat_layers(features, self.taps))
        normed = self.hidden_norm(fused)
        for module in self.modules():
            if isinstance(module, DecoderLayer):
                module.self_attn.write_keys_and_values(normed, context, fused.dtype)

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        tokens = F.pad(roots[:, None], (0, self.settings.block_size - 1), value=self.mask_token)
        x, context = self.embedder(embed)(tokens), open_block(tokens)
        for layer in self.layers:
            x = layer(x, context)
        out: Tensor = self.norm(x[:, -self.settings.steps :])  # drops the root's output unless `sample_from_anchor`
        return out

    def bias_after(self, previous: Tensor) -> Tensor | float:
        markov = self.markov_head
        return 0.0 if markov is None else markov.markov_w2(markov.markov_w1(previous))

    def output_layers(self) -> list[nn.Linear]:
        return [self.lm_head] if self.markov_head is None else [self.lm_head, self.markov_head.markov_w2]

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        # `rows` are the positions just before the anchors, which are the last whose features a block may see.
        distances = range(2, 2 + self.settings.steps)
        share = self.settings.anchor_share if self.training else 1.0
        rows, counted = packed.rows_predicting(distances, share)
        blocks = PackedBlocks(packed, rows)
        self.write_context({tap: features[tap][None] for tap in self.taps}, blocks)
        anchors, label_positions = packed.tokens.roll(-1)[to_device(rows, packed.device)], packed.ahead(rows, distances)
        hidden = self.draft({}, anchors, embed, blocks.open).transpose(0, 1)
        if self.markov_head is not None:  # `output` concatenates markov_w2 to lm_head, which adds the bias
            previous = packed.tokens[to_device(label_positions - 1, packed.device)]
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous)], dim=-1)
        return Predictions(hidden, label_positions, counted, share=share)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        super().initialise(vocabulary, output, calibration)
        if self.settings.mask_token_id is None:
            outside = set(range(self.shape.vocab_size)) - set(vocabulary.tolist())
            self.mask_token = max(outside, default=self.shape.vocab_size - 1)

    def fit_scales(self, calibration: Features) -> None:
        self.fc.fit_scale(concat_layers(calibration, self.taps))

    def config(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.settings.num_layers,
            "block_size": self.settings.block_size,
            "markov_rank": self.settings.markov_rank,
            "sample_from_anchor": self.settings.sample_from_anchor,
            # This key numbers layer outputs and our taps number layer inputs, so the ids are one lower.
            "dflash_config": {"target_layer_ids": [tap - 1 for tap in self.taps], "mask_token_id": self.mask_token},
        }

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        from_anchor = bool(config["sample_from_anchor"])
        return {
            "sample_from_anchor": from_anchor,
            "num_layers": config["num_hidden_layers"],
            "steps": config["block_size"] - (not from_anchor),
            "markov_rank": config["markov_rank"],
            "taps": tuple(layer + 1 for layer in config["dflash_config"]["target_layer_ids"]),
            "mask_token_id": config["dflash_config"]["mask_token_id"],
        }
