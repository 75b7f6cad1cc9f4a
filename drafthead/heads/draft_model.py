"""A smaller model with the target's vocabulary, distilled toward the target through a LoRA."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.heads.base import Head, HeadSettings, Predictions
from drafthead.heads.shape import HeadShape
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch, to_device
from drafthead.model.readout import Readout
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require, require_at_least


@dataclass(frozen=True)
class DraftModelSettings(HeadSettings):
    steps: int = 1
    lora_rank: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "head.", self, "lora_rank")
        require(self.init, "A draft model starts from a small model. Name it in head.init.")
        require(self.steps == 1, "A draft model reads tokens only, so it has no steps to unroll. Remove head.steps.")

    def layers(self, last_layer: int) -> tuple[int, ...]:
        return ()


class DraftModel(Head):
    """Presents the small model to the trainer as a head. Once the LoRA is merged, it drafts as an ordinary model."""

    Settings = DraftModelSettings
    bias: Tensor | None

    def __init__(self, settings: DraftModelSettings, model: Any, target_vocab_size: int, readout: Readout) -> None:
        from peft import LoraConfig, get_peft_model  # peft is slow to import, and decoding does not need it

        config = model.config.get_text_config(decoder=True)
        shared = min(config.vocab_size, target_vocab_size)  # any further rows are padding
        super().__init__(settings, replace(HeadShape.like_target(config, shared), vocab_size=target_vocab_size))
        layer = model.get_output_embeddings()
        output = readout.output_layer(layer.weight, layer.bias)
        self.lm_head.weight.data = output.weight[:shared] * output.scale
        self.register_buffer("bias", None if output.bias is None else output.bias[:shared] * output.scale)
        self._softcap = output.softcap
        lora = LoraConfig(r=settings.lora_rank, lora_alpha=2 * settings.lora_rank, target_modules="all-linear")
        self.adapted = get_peft_model(model, lora)

    def output(self, dtype: torch.dtype, position: int = 0) -> OutputLayer:
        return replace(super().output(dtype), bias=self.bias, softcap=self._softcap)

    def train(self, mode: bool = True) -> "DraftModel":
        return super().train(False)  # keeps the base model's dropout off

    def forward(self, packed: PackedBatch, features: Features, embed: Embed) -> Predictions:
        decoder, states = self.adapted.get_base_model().get_decoder(), []
        tokens = packed.tokens.clamp(max=len(self.vocabulary) - 1)
        for start, end in packed.spans:  # samples run one by one, since not every architecture can pack them
            ids = F.pad(tokens[None, start:end], (0, -(end - start) % PAD_MULTIPLE))
            # As in drafting, the model stays at its last position once a sample outgrows its context.
            positions = torch.arange(ids.shape[1], device=ids.device).clamp(max=self.shape.max_positions - 1)
            mask = torch.ones_like(ids)  # without one, transformers takes a repeated position for a new sample
            output = decoder(input_ids=ids, position_ids=positions[None], attention_mask=mask, use_cache=False)
            states.append(output.last_hidden_state[0, : end - start])
        rows, counted = packed.rows_predicting([1])
        return Predictions(torch.cat(states)[None, to_device(rows, packed.device)], packed.ahead(rows, [1]), counted)

    def merged(self, dtype: torch.dtype) -> Any:
        """The base model with the LoRA merged in. The sum is taken in float32 and rounded once."""
        return self.adapted.float().merge_and_unload().to(dtype)
