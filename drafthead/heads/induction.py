"""Induction-head initialisation: attention weights that copy from the context before any training.

Position j holds the state of the text up to token j, and the embedding of token j + 1. If position i attends to the
positions whose state resembles the one that it expects next, and outputs their tokens, it drafts what followed the
same words earlier. Gradient descent needs far more data than a short run has to find that circuit; least squares
gives it at once.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.heads.layers import Attention, RMSNorm
from drafthead.heads.shape import HeadShape

_MAX_HEAD_SIZE = 128  # the largest that every serving engine has kernels for
_ROPE_THETA = 1e9  # most channels then rotate so slowly that a match is found at any distance
_SLOW_FREQUENCY = 1 / 150  # radians per position; slower channels are used for matching
_SELF_HEAD_SHARE = 0.25  # these heads attend to their own position, whose token enters the layer in no other way
_SELF_LOGIT, _MATCH_LOGIT = 6.0, 6.0  # attention logits of a position for itself, and for a perfect match
_COPY_GAIN = 0.6  # a copying head's output per unit of value, relative to the RMS of the state
_RANDOM_GAIN = 0.3  # shrinks the random weights of the fast channels, which training can use to learn distances


def widen_for_induction(shape: HeadShape) -> HeadShape:
    """Drop grouped-query attention, whose values are too narrow for a token, and widen the heads to match well.

    The number of attention heads stays a multiple of the target's key/value heads, so that engines shard and page
    both alike. It also divides the hidden size, or transformers would refuse the configuration.
    """
    factor = 2 if 2 * shape.head_size <= _MAX_HEAD_SIZE else 1
    counts = range(shape.kv_heads, shape.heads, shape.kv_heads)
    heads = next((n for n in counts if n * factor >= shape.heads and shape.hidden_size % n == 0), shape.heads)
    rope = {**shape.rope, "rope_theta": _ROPE_THETA}
    return replace(shape, heads=heads, kv_heads=heads, head_size=factor * shape.head_size, rope=rope)


@torch.no_grad()
def init_induction_heads(attention: Attention, states: Tensor, tokens: Tensor, next_states: Tensor) -> None:
    """Fit `attention`, whose input is [embedding, state], to R examples.

    Each tensor is [R, H]: a state, the embedding of the token that followed it, and the state after that token.
    """
    size, width, state_rms = attention.head_size, states.shape[1], float(states.square().mean().sqrt())
    q, k, v = (each.weight.unflatten(0, (-1, size)) for each in (attention.q_proj, attention.k_proj, attention.v_proj))
    out = attention.o_proj.weight.unflatten(1, (-1, size))
    states, tokens, next_states = (F.rms_norm(each, [width]) for each in (states, tokens, next_states))
    whitener = _whitener(tokens, ridge=0.5)  # embeddings share a large common component
    query, key = _fit_query_and_key(torch.cat([tokens, states], 1), next_states)
    slow = (attention.rotary.frequencies.abs() < _SLOW_FREQUENCY).to(q.device)
    self_heads = max(round(_SELF_HEAD_SHARE * len(q)), 1)
    self_values, copy_values = (_directions(n * size, whitener).split(size) for n in (self_heads, len(q) - self_heads))
    for head, values in enumerate([*self_values, *copy_values][: len(q)]):
        v[head] = F.pad(values, (0, width))
        if head < self_heads:
            q[head] = k[head] = F.pad(_directions(size, whitener), (0, width)) * math.sqrt(_SELF_LOGIT / size**0.5)
            continue
        q[head] *= _RANDOM_GAIN
        k[head] *= _RANDOM_GAIN
        if channels := int(slow.sum()):
            projection = torch.randn(channels, width).to(q) * math.sqrt(_MATCH_LOGIT * size**0.5 / channels)
            q[head, slow], k[head, slow] = projection @ query, F.pad(projection @ key, (width, 0))
        out[:, head] = values.T * (_COPY_GAIN * state_rms / values.norm(dim=1).mean())


@torch.no_grad()
def start_with_unit_logits(norm: RMSNorm, output: Tensor) -> None:
    """Give the [D, H] `output` rows logits of standard deviation 1. Confident random ones give noisy gradients."""
    norm.weight.div_(output.var(0).sum().sqrt().clamp(min=1.0))


def _fit_query_and_key(inputs: Tensor, next_states: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a [H, 2H] map of the `inputs` and a [H, H] map of the `next_states` that give nearly the same vector.

    This is a ridge regression between the whitened sides, with each direction weighted by how well it is predicted.
    """
    ridge = max(0.1 * inputs.shape[1] / len(inputs), 0.02)
    whiten_inputs, whiten_states = _whitener(inputs, ridge), _whitener(next_states, ridge)
    regression = whiten_states @ (next_states.T @ inputs / len(inputs)) @ whiten_inputs
    weights = regression @ regression.T
    query, key = weights @ regression @ whiten_inputs, weights @ whiten_states
    return _scale_to_unit_outputs(query, inputs), _scale_to_unit_outputs(key, next_states)


def _scale_to_unit_outputs(matrix: Tensor, inputs: Tensor) -> Tensor:
    return matrix / (inputs @ matrix.T).square().sum(1).mean().sqrt().clamp(min=1e-12)


def _whitener(x: Tensor, ridge: float) -> Tensor:
    """The symmetric (ZCA) whitening matrix of [R, H] vectors, scaled so that the whitened values have an RMS of 1."""
    moments = x.T @ x / len(x)
    variances, directions = torch.linalg.eigh((moments if x.is_cuda else moments.cpu()).double())
    variances = variances.clamp(min=1e-12)
    scales = (variances + ridge * variances.mean()).rsqrt()
    whitener: Tensor = (directions * scales / (variances * scales**2).mean().sqrt()) @ directions.T
    return whitener.to(x)


def _directions(count: int, whitener: Tensor) -> Tensor:
    """[count, H] random directions in the whitened embedding space, orthogonal as far as H allows."""
    directions = torch.nn.init.orthogonal_(torch.empty(max(count, 1), len(whitener)))
    return F.normalize(directions).to(whitener) @ whitener
