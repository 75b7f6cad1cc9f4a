"""EAGLE-3 (Li et al., arXiv 2503.01840): one decoder layer over three fused layers of the target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.layers import MLP, Attention, Context, Fusion, RMSNorm, select
from drafthead.heads.shape import HeadShape
from drafthead.heads.stepwise import StepwiseHead
from drafthead.heads.taps import TapSettings
from drafthead.model.target import Features
from drafthead.runtime.errors import require

_SWITCHES = ("fc_norm", "norm_output")


@dataclass(frozen=True)
class Eagle3Settings(TapSettings):
    # EAGLE-3.1 (arXiv 2605.09992), against attention that drifts toward the head's own drafts.
    fc_norm: bool = False  # a norm on each tap
    norm_output: bool = False  # the next step gets the normed state

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.taps is None or len(self.taps) == 3, f"head.taps must name three layers, not {self.taps}.")


class _Layer(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = Attention(shape, 2 * shape.hidden_size)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = MLP(shape)

    def forward(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None) -> Tensor:
        both = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], dim=-1)
        state = select(state, rows) + self.self_attn(both, context, rows)  # the residual is the raw state
        out: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return out


class Eagle3(StepwiseHead):
    Settings = Eagle3Settings
    settings: Eagle3Settings

    def __init__(self, settings: Eagle3Settings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        norms = [RMSNorm(shape.hidden_size, shape.norm_eps) if settings.fc_norm else nn.Identity() for _ in self.taps]
        self.fc_norm = nn.ModuleList(norms)
        self.fc = Fusion(len(self.taps), shape.hidden_size)
        self.midlayer = _Layer(shape)
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)

    def first_state(self, features: Features) -> Tensor:
        state: Tensor = self.fc(self._joined(features))
        return state

    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        out: Tensor = self.midlayer(state, embedded, context, rows)
        return self.norm(out) if self.settings.norm_output else out

    def readout(self, state: Tensor) -> Tensor:
        return state if self.settings.norm_output else self.norm(state)

    def fit_scales(self, typical: Features) -> None:
        self.fc.fit_scale(self._joined(typical))

    def _joined(self, features: Features) -> Tensor:
        return torch.cat([norm(features[tap]) for norm, tap in zip(self.fc_norm, self.taps, strict=True)], dim=-1)

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            # vLLM and llama.cpp count a layer's input, SGLang its output; each ignores the other's key.
            "eagle_aux_hidden_state_layer_ids": list(self.taps),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]},
            **{switch: True for switch in _SWITCHES if getattr(self.settings, switch)},
        }

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        switches = {switch: bool(config.get(switch)) for switch in _SWITCHES}
        return {"taps": tuple(config["eagle_aux_hidden_state_layer_ids"]), **switches}
