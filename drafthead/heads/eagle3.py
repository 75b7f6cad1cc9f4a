"""EAGLE-3 (Li et al., arXiv 2503.01840): a decoder layer over three fused layers of the target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads import induction
from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import LONG_RUN, MEDIUM_RUN, STANDARD_MIDDLE_TAP, TapSettings
from drafthead.heads.layers import MLP, Attention, Context, Fusion, RMSNorm, select
from drafthead.heads.shape import HeadShape
from drafthead.heads.stack import (
    StackSettings,
    later_layers,
    run_layers,
    stack_config,
    stack_settings,
    start_as_identity,
)
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Embed, Features, OutputLayer
from drafthead.runtime.errors import require

# Boolean settings that change the architecture. config.json stores each under the same name.
SWITCHES = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual", "qk_norm")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_EXAMPLES_PER_CHANNEL, _MAX_EXAMPLES = 12, 16384  # reply tokens that the induction heads are fitted to


@dataclass(frozen=True)
class Eagle3Settings(TapSettings, StackSettings):
    copying: bool = True  # wide attention with induction-head initialisation; else the target's sizes, at random
    middle_tap: float = 0.75
    mlp_share: float = 0.67  # the MLP's width, as a fraction of the target's
    # EAGLE-3.1 (arXiv 2605.09992) adds these two, to keep attention from drifting toward the head's own drafts.
    fc_norm: bool = False  # a norm on each tap
    norm_output: bool = False  # the next step gets the normed state
    norm_before_residual: bool = False  # the residual is the normed state, so earlier steps' outputs do not pile up
    # These are variants that other trainers produce.
    norm_before_fc: bool = False  # one norm over the concatenated taps
    qk_norm: bool = False  # Qwen3's norms on queries and keys

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.taps is None or len(self.taps) == 3, f"head.taps must name three layers, not {self.taps}.")
        require(0 < self.mlp_share <= 8, f"head.mlp_share must be above 0 and at most 8, not {self.mlp_share}.")

    def sizes_for(self, reply_tokens: int, large_target: bool) -> dict[str, Any]:
        # `norm_output` does the same for later steps, and a head with both is lost to SGLang and TensorRT-LLM.
        sizes: dict[str, Any] = {"norm_before_residual": not self.norm_output}
        if reply_tokens >= MEDIUM_RUN:
            sizes |= {"steps": 7 if reply_tokens >= 10 * LONG_RUN else 4, "mlp_share": 1.0}
        # Serving engines budget one of the target's layers for a head's KV cache, and copying takes four to eight.
        # Some releases also ignore the stored taps, and SGLang and TensorRT-LLM have no normed residual. So a large
        # target gets the published shape.
        published = {"copying": False, "middle_tap": STANDARD_MIDDLE_TAP, "mlp_share": 1.0}
        return sizes | published | {"norm_before_residual": False} if large_target else sizes

    def shape_for(self, config: Any) -> HeadShape:
        shape = super().shape_for(config).with_mlp_share(self.mlp_share)
        return induction.widen_for_induction(shape) if self.copying else shape


class _Layer(nn.Module):
    """A Llama decoder layer whose attention reads the embedding and the state, each normed, concatenated."""

    def __init__(self, settings: Eagle3Settings, shape: HeadShape) -> None:
        super().__init__()
        self._norms_residual = settings.norm_before_residual
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = Attention(shape, 2 * shape.hidden_size, qk_norm=settings.qk_norm, pattern=settings.patterns[0])
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = MLP(shape)

    def forward(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None) -> Tensor:
        normed = self.hidden_norm(state)
        both = torch.cat([self.input_layernorm(embedded), normed], dim=-1)
        state = select(normed if self._norms_residual else state, rows) + self.self_attn(both, context, rows)
        out: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return out


class Eagle3(AutoregressiveHead):
    Settings = Eagle3Settings
    settings: Eagle3Settings

    def __init__(self, settings: Eagle3Settings, shape: HeadShape) -> None:
        super().__init__(settings, shape)
        norms = [RMSNorm(shape.hidden_size, shape.norm_eps) if settings.fc_norm else nn.Identity() for _ in self.taps]
        self.fc_norm = nn.ModuleList(norms)
        self.input_norm = RMSNorm(3 * shape.hidden_size, shape.norm_eps) if settings.norm_before_fc else None
        self.fc = Fusion(len(self.taps), shape.hidden_size)
        self.midlayer = _Layer(settings, shape)
        self.layers = later_layers(settings, shape, settings.qk_norm)
        self.cache_layers = settings.num_layers
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps)

    def first_state(self, features: Features) -> Tensor:
        state: Tensor = self.fc(self._normed_taps(features))
        return state

    @torch.no_grad()
    def usual_state_rms(self, calibration: Features) -> float:
        """The median over [R, H] features, to three digits."""
        return float(f"{self.first_state(calibration).square().mean(-1).sqrt().median():.3g}")

    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        out = self.midlayer(state, embedded, context, None if self.layers else rows)
        out = run_layers(list(self.layers.values()), out, context, rows)
        return self.norm(out) if self.settings.norm_output else out

    def readout(self, state: Tensor) -> Tensor:
        return state if self.settings.norm_output else self.norm(state)

    def initialise(self, vocabulary: Tensor, output: OutputLayer, calibration: Features) -> None:
        super().initialise(vocabulary, output, calibration)
        start_as_identity(self.layers.values())

    def fit_scales(self, calibration: Features) -> None:
        self.fc.fit_scale(self._normed_taps(calibration))

    @torch.no_grad()
    def init_induction_heads(self, batches: Iterable[tuple[PackedBatch, Features]], embed: Embed) -> None:
        if not self.settings.copying:
            return
        examples, remaining = [], min(_EXAMPLES_PER_CHANNEL * self.shape.hidden_size, _MAX_EXAMPLES)
        for packed, features in batches:
            rows = (packed.supervised & (packed.host_positions > 0)).nonzero()[:, 0]
            states = self.first_state({tap: features[tap].float() for tap in self.taps})
            examples.append(torch.stack([states[rows - 1], embed(packed.tokens[rows]).float(), states[rows]]))
            if (remaining := remaining - len(rows)) <= 0:
                break
        calibration = torch.cat(examples, dim=1)
        if not (calibration.numel() and calibration.isfinite().all()):  # the trainer reports non-finite features itself
            return
        induction.init_induction_heads(self.midlayer.self_attn, *calibration)
        induction.start_with_unit_logits(self.norm, self.lm_head.weight)

    def _normed_taps(self, features: Features) -> Tensor:
        taps: Sequence[Tensor] = [features[tap] for tap in self.taps]
        if self.input_norm:
            taps = self.input_norm(torch.cat(list(taps), dim=-1)).chunk(len(taps), dim=-1)
        return torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)

    def config(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "architectures": ["Eagle3Qwen3ForCausalLM" if settings.qk_norm else "LlamaForCausalLMEagle3"],
            "model_type": "qwen3" if settings.qk_norm else "llama",
            **stack_config(settings),
            # vLLM and llama.cpp read this key, which numbers layer inputs. SGLang reads the nested one, of outputs.
            TAPS_KEY: list(self.taps),
            "eagle_config": {
                TAPS_KEY: [tap - 1 for tap in self.taps],
                **({"norm_before_fc": True} if settings.norm_before_fc else {}),  # TensorRT-LLM looks only here
            },
            **{switch: True for switch in SWITCHES if getattr(settings, switch)},
        }

    @classmethod
    def stored_settings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        inputs, outputs = config.get(TAPS_KEY), config.get("eagle_config", {}).get(TAPS_KEY)
        taps = [layer + 1 for layer in outputs] if outputs else inputs
        if inputs and inputs != taps:
            raise ValueError(
                f"the taps disagree: {TAPS_KEY} is {inputs}, so that in eagle_config must be one lower, not {outputs}"
            )
        switches = {switch: bool(config.get(switch)) for switch in SWITCHES}
        return {"taps": tuple(taps) if taps else None, **switches, **stack_settings(config)}
