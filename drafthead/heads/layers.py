"""The modules that heads are built from. Their attribute names are the tensor names that serving engines expect."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.shape import HeadShape
from drafthead.kernels.rows import rms_norm, silu_times
from drafthead.model.attention import FULL_ATTENTION, AttentionPattern
from drafthead.model.rotary import Rotary, Rotation
from drafthead.model.target import Features


class Context(Protocol):
    """The positions of a pass's tokens and what they attend to: a view of the KV cache, or a mask in training."""

    @property
    def positions(self) -> Tensor: ...

    def write(self, layer: int, keys: Tensor, values: Tensor) -> object: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern = ...) -> Tensor: ...


def select(x: Tensor, rows: Tensor | None) -> Tensor:
    """Keep the [R] `rows` of dimension 1, or all of them if `rows` is None."""
    return x if rows is None else x.index_select(1, rows)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.to(self.weight.dtype), self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=shape.mlp_bias)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=shape.mlp_bias)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(silu_times(self.gate_proj(x), self.up_proj(x)))
        return out


class Attention(nn.Module):
    def __init__(
        self,
        shape: HeadShape,
        input_width: int,
        layer: int = 0,
        qk_norm: bool = False,
        pattern: AttentionPattern = FULL_ATTENTION,
    ) -> None:
        super().__init__()
        self.layer, self.head_size, self.pattern = layer, shape.head_size, pattern
        self.q_proj = nn.Linear(input_width, shape.heads * shape.head_size, bias=shape.attention_bias)
        self.k_proj = nn.Linear(input_width, shape.kv_heads * shape.head_size, bias=shape.attention_bias)
        self.v_proj = nn.Linear(input_width, shape.kv_heads * shape.head_size, bias=shape.attention_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_size, shape.hidden_size, bias=shape.attention_bias)
        self.q_norm = RMSNorm(shape.head_size, shape.norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(shape.head_size, shape.norm_eps) if qk_norm else None
        self.rotary = Rotary(shape.rope, shape.head_size, shape.max_positions)

    def forward(self, x: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        """Map [B, N, input_width] to [B, N, H]. With [R] `rows`, only those have queries, which gives [B, R, H]."""
        q = self._split_heads(self.q_proj(select(x, rows)), self.q_norm)
        rotation = self.rotary.at(context.positions, q.dtype)
        q = Rotation(select(rotation.cos, rows), select(rotation.sin, rows)).apply(q)
        out: Tensor = self.o_proj(context.attend(self.layer, q, *self._keys_and_values(x, rotation), self.pattern))
        return out

    def write_keys_and_values(self, x: Tensor, context: Context, dtype: torch.dtype) -> None:
        """Add [B, N, input_width] inputs to the context without attending from them."""
        context.write(self.layer, *self._keys_and_values(x, self.rotary.at(context.positions, dtype)))

    def _keys_and_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        return rotation.apply(self._split_heads(self.k_proj(x), self.k_norm)), self._split_heads(self.v_proj(x), None)

    def _split_heads(self, projected: Tensor, norm: RMSNorm | None) -> Tensor:
        heads = torch.unflatten(projected, -1, (-1, self.head_size))
        return heads if norm is None else norm(heads).to(heads.dtype)


class DecoderLayer(nn.Module):
    """A Llama decoder layer, optionally with Qwen3's norms on queries and keys, or without its input norm."""

    def __init__(
        self,
        shape: HeadShape,
        layer: int = 0,
        qk_norm: bool = False,
        input_norm: bool = True,
        pattern: AttentionPattern = FULL_ATTENTION,
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps) if input_norm else nn.Identity()
        self.self_attn = Attention(shape, shape.hidden_size, layer, qk_norm, pattern)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = MLP(shape)

    def forward(self, x: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        x = select(x, rows) + self.self_attn(self.input_layernorm(x), context, rows)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Fusion(nn.Linear):
    """A linear layer over concatenated hidden states, whose channels differ in size by orders of magnitude.

    In training, a fixed scale per channel brings the inputs to a similar size. Unlike a norm, the scale folds into
    the weight, so engines load a plain matrix. The scales are powers of two, so folding rounds nothing.
    """

    scale: Tensor

    def __init__(self, inputs: int, width: int, bias: bool = False) -> None:
        super().__init__(inputs * width, width, bias=bias)
        self.register_buffer("scale", torch.ones(self.in_features), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x * self.scale, self.weight, self.bias)

    @torch.no_grad()
    def rescale(self, scale: Tensor) -> None:
        """Set the input scale, and adjust the weight so that the layer computes the same function."""
        self.weight *= self.scale / scale
        self.scale = scale

    def fit_scale(self, calibration: Tensor) -> None:
        """Scale each channel by the power of two nearest to 1 / RMS of the [R, in_features] `calibration` inputs."""
        rms = calibration.detach().float().square().mean(0).sqrt()
        self.rescale(rms.clamp(min=float(rms.median()) / 64 + 1e-12).log2().round().neg().exp2())


def concat_layers(features: Features, layers: Sequence[int]) -> Tensor:
    return torch.cat([features[layer] for layer in layers], dim=-1)
