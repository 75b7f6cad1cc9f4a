"""Gated DeltaNet between its two matmuls, on chunks and on trees: the Python side of delta.h, and its PyTorch twin.

A state cannot be rolled back, so drafts never enter it. Their projections wait in a ring of recent tokens, which the
convolution needs anyway, and the next pass begins by advancing the state over those that were accepted.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.library import kernels_support, launch

_CHUNK = 64  # the tokens that the twin solves for at once


class DeltaSizes(NamedTuple):
    tap_count: int  # of the convolution
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: q, k and v."""
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def kept(self) -> int:
        """A token's projections are q, k, v, beta, the time step and the output's gate. All but the last are kept."""
        return self.channels + 2 * self.value_heads


class DeltaWeights(NamedTuple):
    """The tensors are contiguous, in float32."""

    sizes: DeltaSizes
    eps: float
    taps: Tensor  # [tap_count, channels]
    decay_rates: Tensor  # [value_heads]
    decay_bias: Tensor  # [value_heads]
    gain: Tensor  # [value_size]


class DeltaPass(NamedTuple):
    """What all layers of a pass have in common. The tensors are contiguous, in int64 but for `visible`."""

    rows: Tensor  # [B]: each sequence's row in the pools
    lengths: Tensor  # [B]: its committed tokens; with none, its row may hold anything
    pending: Tensor  # [B]: the last so many of those are in the ring, but not yet in the state
    counts: Tensor  # [B]: the new tokens that enter the state, which in a tree are none
    parents: Tensor  # [B, N], with -1 for the last committed token
    visible: Tensor | None  # [B, N, N] for trees; None for chunks


def delta_rule(x: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, step: DeltaPass) -> Tensor:
    """Map the projections `x`, [B, N, kept + values], to [B, N, values], and advance the states.

    `states` is [rows, value_heads, key_size, value_size] in float32. `recent` is [rows, ring, kept], with the token of
    position p at p % ring, and is only read.
    """
    sizes = weights.sizes
    if not kernels_support(x):
        return (gpu.kernel("delta_rule", _delta_rule, x, *sizes) or _delta_rule)(x, weights, states, recent, step)
    assert x.shape == (*step.parents.shape, sizes.kept + sizes.values) and x.dtype == recent.dtype
    out = x.new_empty((*x.shape[:2], sizes.values))
    tensors = x.contiguous(), recent, out, states, *weights[2:], *step[:-1]
    assert all(tensor.is_contiguous() for tensor in tensors)
    shape = *x.shape[:2], step.visible is not None, recent.shape[1], *sizes
    launch("delta_rule", x.dtype, out.numel() * sizes.key_size, tensors, (*shape, weights.eps))
    return out


def _delta_rule(x: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, step: DeltaPass) -> Tensor:
    sizes, ring, nodes = weights.sizes, recent.shape[1], x.shape[1]
    offsets = torch.arange(-ring, nodes, device=x.device)
    positions = step.lengths[:, None] + offsets[:ring]
    earlier = recent[step.rows[:, None], positions % ring]
    # What precedes the text or the convolution's reach may be a stale NaN, which would survive a product with zero.
    is_read = (positions >= 0) & (offsets[:ring] > -step.pending[:, None] - sizes.tap_count)
    inputs = torch.cat([earlier.where(is_read[..., None], 0), x[..., : sizes.kept]], 1).float()
    parents = torch.cat([(offsets[:ring] - 1).expand(len(x), -1), step.parents], 1)
    tokens = _activated(inputs, (parents + ring).clamp(min=0), weights)

    # A token with no beta and no decay leaves the state as it is.
    enters = (offsets >= -step.pending[:, None]) & (offsets < step.counts[:, None])
    line = [*tokens[:3], *(each * enters[:, None, :, None] for each in tokens[3:])]
    state = states.index_select(0, step.rows).where(step.lengths[:, None, None, None] > 0, 0)
    causal, outputs = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=x.device).tril(), []
    end = ring + nodes if step.visible is None else ring
    for q, k, v, beta, decay in zip(*(each[:, :, :end].split(_CHUNK, 2) for each in line), strict=True):
        out, deltas, total = _solve(state, causal[: q.shape[2], : q.shape[2]], q, k, v, beta, decay)
        state = state * total[:, :, -1:].exp() + (k * (total[:, :, -1:] - total).exp()).mT @ deltas
        outputs.append(out)
    states.index_copy_(0, step.rows, state)
    if step.visible is None:
        out = torch.cat(outputs, 2)[:, :, ring:] * enters[:, None, ring:, None]
    else:
        out, _, _ = _solve(state, step.visible[:, None], *(each[:, :, ring:] for each in tokens))
    out = torch.rms_norm(out.transpose(1, 2), [sizes.value_size], weights.gain, weights.eps).flatten(2)
    return (out * F.silu(x[..., sizes.kept :].float())).to(x.dtype)


def _activated(inputs: Tensor, parents: Tensor, weights: DeltaWeights) -> list[Tensor]:
    """q, k, v, beta and the logarithm of the decay, each as [B, value_heads, tokens, size or 1]."""
    sizes = weights.sizes
    tapped, beta, time_step = inputs.split([sizes.channels, sizes.value_heads, sizes.value_heads], 2)
    mixed = tapped * weights.taps[-1]
    for tap in reversed(range(sizes.tap_count - 1)):
        tapped = tapped.gather(1, parents[..., None].expand_as(tapped))
        mixed = mixed.addcmul(tapped, weights.taps[tap])
    qk, v = F.silu(mixed).split([sizes.channels - sizes.values, sizes.values], 2)
    qk = torch.unflatten(qk, 2, (-1, 1, sizes.key_size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.expand(-1, -1, -1, sizes.value_heads // sizes.key_heads, -1).flatten(2, 3).chunk(2, 2)
    decay = -weights.decay_rates * F.softplus(time_step + weights.decay_bias)
    parts = q * sizes.key_size**-0.5, k, v, beta.sigmoid(), decay
    return [part.reshape(*inputs.shape[:2], sizes.value_heads, -1).transpose(1, 2) for part in parts]


def _solve(
    state: Tensor, visible: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of a chain or a tree after `state`, each token's update to it, and the log decay from it.

    A token's update depends linearly on those of its ancestors, so all of them solve one triangular system.
    """
    total = (visible * decay.mT).sum(-1, keepdim=True)
    between = (total - total.mT).where(visible, -torch.inf).exp()
    system, errors = beta * between * (k @ k.mT), beta * (v - total.exp() * (k @ state))
    deltas = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    return total.exp() * (q @ state) + (between * (q @ k.mT)) @ deltas, deltas, total
