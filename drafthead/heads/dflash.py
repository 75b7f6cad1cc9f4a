"""DFlash (arXiv 2602.06036): a few layers denoise a block of mask tokens at once, attending to the target's features.

A position in the block cannot see which tokens are chosen at the others. Two variants make its logits depend on the
preceding token: DSpark (arXiv 2607.05147) adds a low-rank Markov head, and DFlash 2 a candidate selector.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads import block_start, induction
from drafthead.heads.base import LONG_RUN, MEDIUM_RUN, Predictions, TapSettings
from drafthead.heads.dflash2 import CandidateSelector, ConvolvedLayer, DynamicConvolution
from drafthead.heads.layers import Context, DecoderLayer, Fusion, RMSNorm, concat_layers
from drafthead.heads.parallel import OpenBlock, PackedBlocks, ParallelHead
from drafthead.heads.shape import HeadShape
from drafthead.heads.stack import StackSettings, stack_config, stack_settings
from drafthead.model.attention import FULL_ATTENTION, AttentionPattern
from drafthead.model.device import head_dtype
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least

# `dflash_config` in config.json stores these settings under the same names.
DFLASH2_KEYS = ("selector_rank", "selector_top_k", "conv_kernel_size", "conv_group_size")
SCALE_KEYS = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
_SHORT_BLOCK = 2  # the drafts of a block that training cuts short
_BLOCK_MULTIPLE = 16  # such blocks, and the full ones beside them, are padded to a multiple of this many


@dataclass(frozen=True)
class DFlashSettings(TapSettings, StackSettings):
    """The defaults are plain DFlash, as older runs expect. A new run gets what `sizes_for` chooses."""

    steps: int = 4  # the block is one token longer, since it starts with the root (the paper's anchor)
    num_layers: int = 2
    anchor_share: float = 0.5  # the fraction of reply positions that anchor a block, sampled in each training step
    full_block_share: float = 1.0  # of those blocks; the others end after two drafts, which matter most
    copying: bool = False  # wide attention that starts out reading and copying; else the target's sizes, at random
    mlp_share: float = 1.0  # the MLP's width, as a fraction of the target's
    markov_rank: int = 0  # 0 means no Markov head
    confidence_head: bool = False  # DSpark's, beside a Markov head; engines use it to cut a chain short
    selector_rank: int = 0  # above 0, the head is DFlash 2, with a candidate selector and convolutions
    selector_top_k: int = 16  # the candidates at each position
    conv_kernel_size: int = 2
    conv_group_size: int = 16  # channels that share the part of a kernel that depends on the input
    sample_from_anchor: bool = False  # each position predicts the next token, as in DSpark, so the block has K tokens
    mask_token_id: int | None = None  # by default the highest id outside the draft vocabulary
    window_from_anchor: bool = False  # the window is that many positions before the block, as speculators trains it
    causal: bool | None = False  # a block's positions do not see later ones; None means so in layers with a window
    # Published heads use these three to follow a target that scales its embedding or its logits.
    input_embedding_scale: float | None = None  # a factor on the embedding's rows, in place of any of the target's
    output_multiplier: float | None = None
    final_logit_softcapping: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "head.", self, "markov_rank", "selector_rank", "mask_token_id")
        require_at_least(1, "head.", self, "selector_top_k", "conv_kernel_size", "conv_group_size")
        require(
            self.sliding_window is None or self.sliding_window > self.block_size,
            f"head.sliding_window must be longer than the block of {self.block_size}, not {self.sliding_window}.",
        )
        for key in SCALE_KEYS:
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"head.{key} must be above 0 and finite, not {value}.")
        require(
            not (self.markov_rank and self.selector_rank),
            "A head has a Markov head (DSpark) or a selector (DFlash 2), not both. "
            "Set head.markov_rank=0 or head.selector_rank=0.",
        )
        require(
            self.markov_rank or not self.confidence_head,
            "head.confidence_head reads the Markov head. Set head.markov_rank=256 or head.confidence_head=false.",
        )
        if self.init:
            self._check_trainable()
        for key, most in (("anchor_share", 1), ("full_block_share", 1), ("mlp_share", 8)):
            share = getattr(self, key)
            require(0 < share <= most, f"head.{key} must be above 0 and at most {most}, not {share}.")

    def sizes_for(self, reply_tokens: int, large_target: bool) -> dict[str, Any]:
        sizes: dict[str, Any] = {"steps": 7}
        # A Markov head cannot be trained with a cap, and no engine scales the logits beside one.
        if not (self.selector_rank or self.final_logit_softcapping or self.output_multiplier):
            sizes["markov_rank"] = 256 if large_target or reply_tokens >= LONG_RUN else 128
        if self.markov_rank:  # engines load these two only beside a Markov head
            sizes |= {"sample_from_anchor": True, "confidence_head": True}
        if large_target:  # engines budget for a KV cache of the target's shape, so it gets the published one
            return sizes | {"num_layers": 5 if reply_tokens >= 10 * LONG_RUN else 2}
        sizes |= {"copying": True, "middle_tap": 0.75}
        if reply_tokens < LONG_RUN:
            sizes |= {"steps": 5, "anchor_share": 0.8, "full_block_share": 0.25}
        # With little data, what the later positions learn comes at the cost of the first.
        return sizes | {"mlp_share": 0.5, "step_decay": 0.5} if reply_tokens < MEDIUM_RUN else sizes

    def shape_for(self, config: Any) -> HeadShape:
        self._check_trainable()
        shape = super().shape_for(config).with_mlp_share(self.mlp_share)
        return induction.widen_for_induction(shape) if self.copying else shape

    def _check_trainable(self) -> None:
        """The loss caps the whole of a logit, and drafting only the part that the output layer gives."""
        require(
            not (self.final_logit_softcapping and (self.markov_rank or self.selector_rank)),
            "A head with final_logit_softcapping and a selector or a Markov head can draft, but cannot be trained. "
            "Train a new head without head.final_logit_softcapping and head.init.",
        )

    @property
    def patterns(self) -> list[AttentionPattern]:
        windowed = AttentionPattern(self.sliding_window, self.window_from_anchor, self.causal is not False)
        full = AttentionPattern(causal=bool(self.causal))
        return [windowed if window else full for window in self.windows]

    @property
    def mean_training_steps(self) -> float:
        return self.full_block_share * self.steps + (1 - self.full_block_share) * min(self.steps, _SHORT_BLOCK)

    @property
    def block_size(self) -> int:
        return self.steps if self.sample_from_anchor else self.steps + 1


class _Markov(nn.Module):
    def __init__(self, shape: HeadShape, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, shape.draft_vocab_size, bias=False)


class _Confidence(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 1)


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
        self.layers = nn.ModuleList(self._layer(*each) for each in enumerate(settings.patterns))
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.markov_head = _Markov(shape, settings.markov_rank) if settings.markov_rank else None
        confidence_width = shape.hidden_size + settings.markov_rank
        self.confidence_head = _Confidence(confidence_width) if settings.confidence_head else None
        rank = settings.selector_rank
        self.candidate_selector = CandidateSelector(shape, rank, settings.selector_top_k) if rank else None

    def _layer(self, index: int, pattern: AttentionPattern) -> DecoderLayer:
        settings, width = self.settings, self.shape.hidden_size
        if not settings.selector_rank:
            return DecoderLayer(self.shape, index, qk_norm=True, pattern=pattern)
        group = settings.conv_group_size
        require(width % group == 0, f"head.conv_group_size must divide the hidden size, {width}, and {group} does not.")
        return ConvolvedLayer(self.shape, index, pattern, settings.conv_kernel_size, group)

    def write_context(self, features: Features, context: Context) -> None:
        """Every layer projects the same fused features to keys and values, bypassing its own input norm."""
        fused = self.fc(concat_layers(features, self.taps))
        normed = self.hidden_norm(fused)
        for module in self.modules():
            if isinstance(module, DecoderLayer):
                module.self_attn.write_keys_and_values(normed, context, fused.dtype)

    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        return self._fill(roots, embed, open_block, self.settings.steps)

    def _fill(self, roots: Tensor, embed: Embed, open_block: OpenBlock, steps: int) -> Tensor:
        tokens = F.pad(roots[:, None], (0, steps - self.settings.sample_from_anchor), value=self.mask_token)
        x, context = self._embed(tokens, self.embedder(embed)), open_block(tokens)
        for layer in self.layers:
            x = layer(x, context)
        out: Tensor = self.norm(x[:, -steps:])  # drops the root's output unless `sample_from_anchor`
        return out

    def _embed(self, tokens: Tensor, embed: Embed) -> Tensor:
        x = embed(tokens)
        x = x.to(head_dtype(x.dtype))
        if scale := self.settings.input_embedding_scale:
            x = x * (scale / getattr(embed, "embed_scale", 1.0))  # transformers' name for the target's own factor
        return x

    def logits_after(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> Tensor:
        if multiplier := self.settings.output_multiplier:
            logits = logits * multiplier
        if cap := self.settings.final_logit_softcapping:
            logits = torch.tanh(logits.float() / cap) * cap
        if self.candidate_selector:
            return self.candidate_selector.rerank(hidden, logits, previous)
        markov = self.markov_head
        return logits[:, None] + markov.markov_w2(markov.markov_w1(previous)) if markov else logits[:, None]

    def output_layers(self) -> list[nn.Linear | nn.Embedding]:
        if self.candidate_selector:
            return [self.lm_head, self.candidate_selector.successor_codebook]
        return [self.lm_head, self.markov_head.markov_w2] if self.markov_head else [self.lm_head]

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        return replace(super().output(dtype), softcap=self.settings.final_logit_softcapping)

    def group_by_output(self, predictions: Predictions, dtype: torch.dtype) -> list[tuple[OutputLayer, Predictions]]:
        """A selector's candidates come from `lm_head` alone, so its logits have a loss of their own.

        The selector's loss spans all draft tokens. Its scores are then right for any set of candidates.
        """
        groups = super().group_by_output(predictions, dtype)
        if self.candidate_selector:
            alone = replace(predictions, hidden=predictions.hidden[..., : self.shape.hidden_size])
            groups.append((OutputLayer(self.lm_head.weight.to(dtype)), alone))
        return groups

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        # Rows are the positions just before the anchors, which are the last whose features a block may see.
        distances = range(2, 2 + self.settings.steps)
        share, full = (self.settings.anchor_share, self.settings.full_block_share) if self.training else (1.0, 1.0)
        if full == 1:
            groups = [packed.rows_predicting(distances, share)]
        else:
            groups = [
                packed.rows_predicting(distances, share * full, multiple=_BLOCK_MULTIPLE),
                packed.rows_predicting(distances[:_SHORT_BLOCK], share, share * full, _BLOCK_MULTIPLE),
            ]
        context, outputs, masks = None, [], []
        for rows, counted in groups:
            blocks, missing = PackedBlocks(packed, rows, context), len(distances) - len(counted)
            if not context:
                self.write_context({tap: features[tap][None] for tap in self.taps}, context := blocks)
            anchors = packed.tokens.roll(-1)[to_device(rows, packed.device)]
            outputs.append(F.pad(self._fill(anchors, embed, blocks.open, len(counted)), (0, 0, 0, missing)))
            masks.append(F.pad(counted, (0, 0, 0, missing)))
        hidden, counted = torch.cat(outputs).transpose(0, 1), torch.cat(masks, dim=1)
        label_positions = packed.ahead(torch.cat([rows for rows, _ in groups]), distances)
        previous, confidence = packed.tokens[to_device(label_positions - 1, packed.device)], None
        # `output` concatenates the output layers, so their inputs are concatenated here.
        inputs = [hidden * multiplier if (multiplier := self.settings.output_multiplier) else hidden]
        if self.candidate_selector:
            inputs.append(self.candidate_selector(hidden, previous))
        if self.markov_head:
            inputs.append(self.markov_head.markov_w1(previous))
        if self.confidence_head:  # its input is detached, so that training it changes no draft
            confidence = self.confidence_head.proj(torch.cat([hidden, inputs[1]], dim=-1).detach())[..., 0]
        return Predictions(torch.cat(inputs, dim=-1), label_positions, counted, share=share, confidence=confidence)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        # Engines add a bias to the logits of the target's unscaled rows. Older runs expect the scale in theirs.
        is_unscaled = self.candidate_selector or self.confidence_head
        super().initialise(vocabulary, replace(output, scale=1.0) if is_unscaled else output, calibration)
        for module in self.modules():
            if isinstance(module, DynamicConvolution):
                nn.init.zeros_(module.kernel_projection.weight)
        if self.settings.mask_token_id is None:
            outside = set(range(self.shape.vocab_size)) - set(vocabulary.tolist())
            self.mask_token = max(outside, default=self.shape.vocab_size - 1)

    @torch.no_grad()
    def init_induction_heads(self, batches: Iterable[tuple[PackedBatch, Features]], embed: Embed) -> None:
        if not self.settings.copying:
            return
        if not (examples := block_start.collect(batches, self.taps, self.shape.target_layers)):
            return
        vocabulary, output = self.vocabulary.cpu(), self.lm_head.weight
        if self.shape.heads > 1:
            layers = [module for module in self.modules() if isinstance(module, DecoderLayer)]
            block = torch.full([self.settings.block_size], self.mask_token)
            block_start.init_layers(self.fc, layers, examples, embed, vocabulary, block)
        induction.start_with_unit_logits(self.norm, output)
        if markov := self.markov_head:
            embeddings = block_start.normed_embeddings(embed, torch.arange(self.shape.vocab_size), output.device)
            w1, w2 = block_start.fit_bigrams(examples, embeddings, output.cpu(), vocabulary, self.settings.markov_rank)
            markov.markov_w1.weight.copy_(w1)
            markov.markov_w2.weight.copy_(w2)

    def fit_scales(self, calibration: Features) -> None:
        self.fc.fit_scale(concat_layers(calibration, self.taps))

    def config(self) -> dict[str, Any]:
        optional = (*(DFLASH2_KEYS if self.candidate_selector else ()), *SCALE_KEYS)
        return {
            **stack_config(self.settings),
            "block_size": self.settings.block_size,
            "markov_rank": self.settings.markov_rank,
            "sample_from_anchor": self.settings.sample_from_anchor,
            **self._pattern_config(),
            **({"enable_confidence_head": True} if self.confidence_head else {}),
            "dflash_config": {
                # This key numbers layer outputs and our taps number layer inputs, so the ids are one lower.
                "target_layer_ids": [tap - 1 for tap in self.taps],
                "mask_token_id": self.mask_token,
                **{key: value for key in optional if (value := getattr(self.settings, key))},
            },
        }

    def _pattern_config(self) -> dict[str, bool]:
        """Without `is_causal`, the layers with a window are causal and the others are not."""
        patterns = self.settings.patterns
        causal = {each.causal for each in patterns}
        is_stated = len(causal) == 1 and any(each != FULL_ATTENTION for each in patterns)
        keys = {"is_causal": True in causal} if is_stated else {}
        return keys | {"window_from_anchor": True} if any(each.from_anchor for each in patterns) else keys

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        from_anchor, nested = bool(config["sample_from_anchor"]), config["dflash_config"]
        stack = stack_settings(config)
        has_window = bool(stack["sliding_window"])
        return {
            "sample_from_anchor": from_anchor,
            **stack,
            "steps": config["block_size"] - (not from_anchor),
            "markov_rank": config["markov_rank"],
            "confidence_head": bool(config.get("enable_confidence_head")),
            "taps": tuple(layer + 1 for layer in nested["target_layer_ids"]),
            "mask_token_id": nested["mask_token_id"],
            **({key: nested[key] for key in DFLASH2_KEYS} if nested.get("selector_rank") else {"selector_rank": 0}),
            # The head computes with them in float32, which is also all that a GGUF file keeps.
            **{key: None if nested.get(key) is None else float(np.float32(nested[key])) for key in SCALE_KEYS},
            "window_from_anchor": has_window and bool(config.get("window_from_anchor")),
            "causal": config.get("is_causal", None if stack["sliding_layers"] else has_window),
        }
