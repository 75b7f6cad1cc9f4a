"""The MTP module that a model ships with, as a head. It computes what `mtp.py` does, with the model's own layer."""

import copy
import re
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.layers import Context, select
from drafthead.heads.mtp import MtpSettings
from drafthead.heads.shape import HeadShape
from drafthead.model.attention import AttentionPattern, CacheView
from drafthead.model.hf import ViewLayer
from drafthead.model.linear import drafting_linear
from drafthead.model.mtp_layout import FINAL_NORM, MtpLayout
from drafthead.model.target import Features

# The parts that choose experts. They are not trained, since no loss here would keep the experts' loads balanced.
_ROUTER = re.compile(r"\.(gate|router)\.|e_score_correction_bias|expert_bias")
_EXPERTS = ".experts."
_SMALLEST_GAIN = 1e-6


def module_shape(layout: MtpLayout) -> HeadShape:
    """Engines score the whole vocabulary with such a module. The attention's sizes are those of what it caches."""
    config, attention = layout.model_info.config, layout.attention
    shape = HeadShape.like_target(config, config.vocab_size)
    return replace(shape, heads=attention.heads, kv_heads=attention.cached_heads, head_size=attention.cached_size)


class OwnMtp(AutoregressiveHead):
    """Its weights are on the meta device until they are assigned."""

    Settings = MtpSettings
    may_change_vocabulary = False
    input_scale: Tensor | None  # [H]: it undoes the gain of the target's final norm

    def __init__(self, settings: MtpSettings, layout: MtpLayout) -> None:
        with torch.device("meta"):
            super().__init__(settings, shape := module_shape(layout))
            self.eh_proj = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias="eh_proj.bias" in layout.names)
        self.vocabulary = torch.arange(shape.vocab_size)
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(layout.final_norm) for _ in range(3))
        self.block = copy.deepcopy(layout.block)
        self._attention, self._conventions, self._is_frozen = layout.attention, layout.conventions, False
        self._drops_first_token = False
        self.register_buffer("input_scale", None, persistent=False)
        # Only what an export can write back is trained. Rounding to 8 bits or fewer would undo most of an update.
        fixed = {"lm_head.weight", *layout.quantized, *({FINAL_NORM} - layout.names)}
        for name, parameter in self.named_parameters():
            is_kept = name in fixed or _ROUTER.search(name) or (_EXPERTS in name and not settings.train_experts)
            parameter.requires_grad_(not is_kept)

    def undo_final_norm(self, norm: nn.Module) -> None:
        """Features have passed the target's final `norm`. `hnorm` removes their size, so only its gain is undone."""
        gain = norm(torch.ones(self.shape.hidden_size))
        self.input_scale = gain.reciprocal().where(gain.abs() > _SMALLEST_GAIN, 0)

    def compute_as_vllm(self) -> Self:
        self._drops_first_token = self._conventions.vllm_drops_first_token
        return self

    def first_state(self, features: Features) -> Tensor:
        state = super().first_state(features)
        return state if self.input_scale is None else (state * self.input_scale).to(state.dtype)

    def readout(self, state: Tensor) -> Tensor:
        return self.norm(state) if self._conventions.feeds_back_before_norm else state

    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        if self._drops_first_token:
            embedded = embedded * (context.positions > 0)[..., None]
        both = [self.enorm(embedded), self.hnorm(state)]
        x = self.eh_proj(torch.cat(both[::-1] if self._conventions.state_first else both, dim=-1))
        if isinstance(context, CacheView) and (self._attention.is_latent or self._attention.changes_scores):
            attention = partial(self._attend_under_mask, context.dense.mask(self._attention.window))
            x = self.block(x, context.positions, attention, ViewLayer(context.dense, 0))
        else:
            x = self.block(x, context.positions, partial(self._attend_in_context, context, rows))
        out = select(x, rows)
        return out if self._conventions.feeds_back_before_norm else self.norm(out)

    def _attend_in_context(
        self, context: Context, rows: Tensor | None, _module: nn.Module, *inputs: Tensor, **options: Any
    ) -> Tensor:
        """Attend as any head does. Its attention has one size for keys and values, and the scale that suits it."""
        tokens, key_size, value_size = inputs[0].shape[2], inputs[1].shape[3], inputs[2].shape[3]
        size, scale = max(key_size, value_size), options.get("scaling") or key_size**-0.5
        q, k, v = (F.pad(x.transpose(1, 2), (0, size - x.shape[3])).to(inputs[2].dtype) for x in inputs[:3])
        q = select(q, rows) * (scale * size**0.5)
        out = context.attend(
            0, q.contiguous(), k.contiguous(), v.contiguous(), AttentionPattern(self._attention.window)
        )
        if rows is not None:  # the stock layer goes on with all positions, so the others get some row's output
            out = select(
                out, torch.searchsorted(rows, torch.arange(tokens, device=rows.device)).clamp(max=len(rows) - 1)
            )
        return torch.unflatten(out, 2, (-1, size))[..., :value_size]

    def _attend_under_mask(self, mask: Tensor, module: nn.Module, *inputs: Tensor, **options: Any) -> Tensor:
        """Attend as the transformers backend does: the layer has read the cache itself."""
        if self._attention.changes_scores:
            out: Tensor = import_module(type(module).__module__).eager_attention_forward(
                module, *inputs[:3], mask, **options
            )[0]
            return out
        q, k, v = inputs[:3]
        return F.scaled_dot_product_attention(q, k, v, mask, scale=options.get("scaling")).transpose(1, 2)

    @property
    def routed_parameters(self) -> int:
        """Those of the experts that one token is routed to."""
        return sum(rows * columns for rows, columns in self._routed_matrices())

    @property
    def routed_activations(self) -> int:
        """The inputs and outputs of those experts' matrices."""
        return sum(map(sum, self._routed_matrices()))

    def _routed_matrices(self) -> list[tuple[int, int]]:
        chosen: int = max(getattr(each, "top_k", 1) for each in self.modules())
        return [(each.shape[1], each.shape[2]) for each in self.parameters() if each.dim() == 3] * chosen

    def freeze(self, dtype: torch.dtype, device: torch.device, approximate: bool = False) -> Self:
        """The stock layer may read a linear layer's attributes, so only their `forward` is replaced."""
        if self._is_frozen:
            return self
        self._is_frozen = True
        for name, parameter in self.eval().requires_grad_(False).named_parameters():
            is_routing_bias = _ROUTER.search(name) and "bias" in name  # 16 bits are too few to rank experts by it
            parameter.data = parameter.data.to(torch.float32 if is_routing_bias else dtype)
        self.to(device)
        for name, module in self.named_modules():
            if type(module) is nn.Linear:
                is_rounded = approximate and not _ROUTER.search(f"{name}.")
                linear = drafting_linear(module, is_rounded, module is self.lm_head, shared=True)
                module.forward = linear  # type: ignore[method-assign]
        self.lm_head.weight.data = self.lm_head.weight.new_empty(0)  # it is the largest, and may have been repacked
        return self
