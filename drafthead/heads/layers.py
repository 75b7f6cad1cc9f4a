"""The parts that heads are built from, under the names that serving engines expect."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.shape import HeadShape
from drafthead.model.rotary import Rotary, Rotation
from drafthead.model.target import Features


class Context(Protocol):
    """Where a pass's rows stand and what they see: a view of the cache in drafting, a mask in training."""

    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(1, rows)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x.to(self.weight.dtype), x.shape[-1:], self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Attention(nn.Module):
    def __init__(self, shape: HeadShape, input_width: int) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = nn.Linear(input_width, shape.heads * shape.head_size, bias=False)
        self.k_proj = nn.Linear(input_width, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(input_width, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_size, shape.hidden_size, bias=False)
        self.rotary = Rotary(shape.rope, shape.head_size, shape.max_positions)

    def forward(self, x: Tensor, context: Context, rows: Tensor | None) -> Tensor:
        """All of [B, N, width] gives keys and values; only `rows`, if given, go further."""
        q, k, v = (
            projected.unflatten(-1, (-1, self.head_size))
            for projected in (self.q_proj(select(x, rows)), self.k_proj(x), self.v_proj(x))
        )
        rotation = self.rotary.at(context.positions, k.dtype)
        at_queries = Rotation(select(rotation.cos, rows), select(rotation.sin, rows))
        out: Tensor = self.o_proj(context.attend(0, at_queries.apply(q), rotation.apply(k), v))
        return out


class Fusion(nn.Linear):
    """Joins the target's hidden states, whose channels differ in size by orders of magnitude.

    It trains on inputs brought to a like size by a fixed scale. Unlike a norm, that folds into the weight,
    so engines load a plain matrix; and as the scales are powers of two, folding rounds nothing.
    """

    scale: Tensor

    def __init__(self, layers: tuple[int, ...], width: int) -> None:
        super().__init__(len(layers) * width, width, bias=False)
        self.layers = layers
        self.register_buffer("scale", torch.ones(self.in_features), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x * self.scale, self.weight)

    @torch.no_grad()
    def rescale(self, scale: Tensor) -> None:
        """Change the scale, but not the function."""
        self.weight *= self.scale / scale
        self.scale = scale

    def fit_scale(self, features: Features) -> None:
        rms = join(features, self.layers).float().square().mean(0).sqrt()
        self.rescale(rms.clamp(min=float(rms.median()) / 64 + 1e-12).log2().round().neg().exp2())


def join(features: Features, layers: tuple[int, ...]) -> Tensor:
    return torch.cat([features[layer] for layer in layers], dim=-1)
