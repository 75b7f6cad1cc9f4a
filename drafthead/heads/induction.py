"""EAGLE-3's attention, set up to copy before it is trained.

Row j holds the state of the text up to token j, and the embedding of the token that followed. So if row i looks for
rows whose state is like the one that it expects next, and takes their tokens, it drafts what followed the same words
before. A random start takes far more data to find that circuit than a short run has; least squares gives it at once.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.heads.layers import Attention
from drafthead.heads.shape import HeadShape

_HEAD_SIZE = 128  # the largest that every engine has kernels for
_ROPE_THETA = 1e9  # most channels then turn so slowly that a match is found at any distance
_SLOW = 1 / 150  # radians per position
_READING_SHARE = 0.25  # of the heads read their own row's token, which reaches the layer in no other way
_READING_SCORE, _MATCH_SCORE = 6.0, 6.0  # attention logits, of a row for itself and for a perfect match
_COPY_SIZE = 0.6  # of a head's output per value, against a channel of the state
_LEFT_RANDOM = 0.3  # of the quickly turning channels, with which training can learn about distance


def with_room_to_copy(shape: HeadShape) -> HeadShape:
    """Tokens pass through the values, which grouped heads would make narrow; and matching needs wide heads.

    The heads stay a multiple of the target's key/value heads, so that they shard and page as the target's do, and
    divide the hidden size, or transformers would refuse the configuration.
    """
    factor = 2 if 2 * shape.head_size <= _HEAD_SIZE else 1
    counts = range(shape.kv_heads, shape.heads, shape.kv_heads)
    heads = next((n for n in counts if n * factor >= shape.heads and shape.hidden_size % n == 0), shape.heads)
    rope = {**shape.rope, "rope_theta": _ROPE_THETA}
    return replace(shape, heads=heads, kv_heads=heads, head_size=factor * shape.head_size, rope=rope)


@torch.no_grad()
def init_induction_heads(attention: Attention, states: Tensor, tokens: Tensor, next_states: Tensor) -> None:
    """Each is [R, H], of typical rows: the state, the token that followed, and the state after that token."""
    size, width, state_size = attention.head_size, states.shape[1], float(states.square().mean().sqrt())
    q, k, v = (each.weight.unflatten(0, (-1, size)) for each in (attention.q_proj, attention.k_proj, attention.v_proj))
    out = attention.o_proj.weight.unflatten(1, (-1, size))
    states, tokens, next_states = (F.rms_norm(each, [width]) for each in (states, tokens, next_states))
    spread = _whitener(tokens, ridge=0.5)  # embeddings share a large common part
    query, key = _matchers(torch.cat([tokens, states], 1), next_states)
    slow = (attention.rotary.frequencies.abs() < _SLOW).to(q.device)
    reading = max(round(_READING_SHARE * len(q)), 1)
    readers, copiers = (_directions(heads * size, spread).split(size) for heads in (reading, len(q) - reading))
    for head, values in enumerate([*readers, *copiers][: len(q)]):
        v[head] = F.pad(values, (0, width))
        if head < reading:
            q[head] = k[head] = F.pad(_directions(size, spread), (0, width)) * math.sqrt(_READING_SCORE / size**0.5)
            continue
        q[head] *= _LEFT_RANDOM
        k[head] *= _LEFT_RANDOM
        if channels := int(slow.sum()):
            mix = torch.randn(channels, width).to(q) * math.sqrt(_MATCH_SCORE * size**0.5 / channels)
            q[head, slow], k[head, slow] = mix @ query, F.pad(mix @ key, (width, 0))
        out[:, head] = values.T * (_COPY_SIZE * state_size / values.norm(dim=1).mean())


def _matchers(rows: Tensor, next_states: Tensor) -> tuple[Tensor, Tensor]:
    """Maps of a row and of the state after it that agree. Directions count by how well they can be foreseen."""
    ridge = max(0.1 * rows.shape[1] / len(rows), 0.02)
    of_rows, of_states = _whitener(rows, ridge), _whitener(next_states, ridge)
    foresee = of_states @ (next_states.T @ rows / len(rows)) @ of_rows
    weights = foresee @ foresee.T
    query, key = weights @ foresee @ of_rows, weights @ of_states
    return _of_unit_length(query, rows), _of_unit_length(key, next_states)


def _of_unit_length(matrix: Tensor, inputs: Tensor) -> Tensor:
    return matrix / (inputs @ matrix.T).square().sum(1).mean().sqrt().clamp(min=1e-12)


def _whitener(x: Tensor, ridge: float) -> Tensor:
    """The symmetric matrix that evens out the directions of [R, H] rows, and leaves their values a size of 1."""
    moments = x.T @ x / len(x)
    variances, directions = torch.linalg.eigh((moments if x.is_cuda else moments.cpu()).double())
    variances = variances.clamp(min=1e-12)
    scales = (variances + ridge * variances.mean()).rsqrt()
    whitener: Tensor = (directions * scales / (variances * scales**2).mean().sqrt()) @ directions.T
    return whitener.to(x)


def _directions(count: int, spread: Tensor) -> Tensor:
    """[count, H] random ones among the embeddings, as far apart as there is room for."""
    directions = torch.nn.init.orthogonal_(torch.empty(max(count, 1), len(spread)))
    return F.normalize(directions).to(spread) @ spread
