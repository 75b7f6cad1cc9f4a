"""Weights with which a DFlash head reads and copies before any training, as `induction` gives them to EAGLE-3.

A block starts out knowing only its own tokens, and a short run is spent on finding the last state in the context. So
the first layer is built to fetch that state and the anchor token at every position. The later layers get induction
heads: from that sum they look for where the text went on in the same way before, and output the token there.

All of it is fitted on the host. T counts the example tokens, R those in replies, H the hidden size and d the head size.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.heads.layers import Attention, DecoderLayer, Fusion, concat_layers
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Embed, Features

_EXAMPLES = 24576  # reply tokens
_VOCABULARY_ROWS = 4096
# Each step of Muon has a fixed size, so the scale of a matrix before a norm decides how fast training changes it.
_FUSION_RMS, _QUERY_KEY_GAIN = 0.05, 3.0
_RANDOM_GAIN = 0.3  # shrinks the weights that stay random
_MARK = 0.3  # the constant that tells the context from the block, relative to the length of a state
_STATE_RMS = 0.8  # of the first layer's output
_SLOT_CODE = 0.4  # the part of that output that tells a block's positions apart
_STATE_HEAD_SHARE = 2 / 3  # of the first layer's heads; the others fetch the anchor
_MATCH_LOGIT, _MATCH_RANK = 17.0, 96
_SLOW_FREQUENCY = 1 / 150  # radians per position; slower channels are used for matching
_BIGRAM_GAIN, _BIGRAM_PRIOR = 0.2, 10.0  # the weight of the bigram logits, and the count that their prior is worth


class Examples(NamedTuple):
    tokens: Tensor  # [T]
    taps: Tensor  # [T, F]: the taps side by side
    last: Tensor  # [T, H]: the input of the target's output layer
    rows: Tensor  # [R]: the reply tokens that have a neighbour on both sides
    samples: Tensor  # [R]: the sample that each is in


def collect(batches: Iterable[tuple[PackedBatch, Features]], taps: Sequence[int], last_layer: int) -> Examples | None:
    """None if there is nothing to fit. The trainer reports non-finite features itself."""
    parts, offset, remaining = [], 0, _EXAMPLES
    for packed, features in batches:
        positions = packed.host_positions
        rows = (packed.supervised & (positions > 1) & (positions.roll(-1) > 0)).nonzero()[:, 0]
        states = concat_layers(features, taps).cpu(), features[last_layer].cpu()
        parts.append((packed.host_tokens, *states, rows + offset, rows - positions[rows] + offset))
        offset, remaining = offset + len(positions), remaining - len(rows)
        if remaining <= 0:
            break
    tokens, tapped, last, rows, starts = map(torch.cat, zip(*parts, strict=True))
    samples = starts.unique(return_inverse=True)[1]
    is_usable = len(rows) > 1 and tapped.isfinite().all() and last.isfinite().all()
    return Examples(tokens, tapped, last, rows, samples) if is_usable else None


def normed_embeddings(embed: Embed, tokens: Tensor, device: torch.device) -> Tensor:
    return _normed(embed(tokens.to(device)).cpu().float())


@torch.no_grad()
def init_layers(
    fc: Fusion, layers: Sequence[DecoderLayer], examples: Examples, embed: Embed, vocabulary: Tensor, block: Tensor
) -> None:
    """`block` is the mask token, as often as a block has positions. The weights must be random so far."""
    device, rows = fc.weight.device, examples.rows
    tokens = normed_embeddings(embed, examples.tokens, device)
    others = normed_embeddings(embed, vocabulary[:: max(len(vocabulary) // _VOCABULARY_ROWS, 1)], device)
    masks = normed_embeddings(embed, block[:1], device).expand(max(len(others) // 20, 1), -1)
    inputs = torch.cat([masks, tokens[rows[: len(others)]], others])
    # Attention has no biases. But embeddings have a common component, so some linear map of them is nearly 1.
    one = _regress(inputs, torch.ones(len(inputs), 1), 1e-3)[0]
    is_mask = _regress(inputs, (torch.arange(len(inputs)) < len(masks)).float()[:, None], 1e-4)[0]
    # The context is negative along `one`. The next two directions are kept for a code of the position in the block.
    basis = torch.linalg.qr(torch.cat([one[:, None], torch.randn(len(one), len(one) - 1)], dim=1))[0].T
    mark, codes, free = F.normalize(one, dim=0), basis[1:3], basis[3:]

    taps = examples.taps.float() * fc.scale.cpu()
    fusion = _fit_fusion(taps[rows], [tokens[rows], tokens[rows - 1], examples.last[rows], examples.last[rows + 1]])
    weight = free.T @ fusion[1:] - _MARK * len(one) ** 0.5 * mark[:, None] * fusion[0]
    fc.weight.copy_(weight * (_FUSION_RMS / _rms(weight)))
    context = _normed(taps @ weight.T)

    first, predicted = layers[0].self_attn, _centred(examples.last[rows].float())
    heads = first.q_proj.out_features // first.head_size
    state_heads = min(round(_STATE_HEAD_SHARE * heads), heads - 1)
    _attend_by_position(first, one, state_heads, len(block))
    state_values = _first_rows(free, state_heads * first.head_size)
    token_values = _token_values(tokens[rows], others, one, (heads - state_heads) * first.head_size)
    fetched = torch.cat([context[rows - 1] @ state_values.T, tokens[rows] @ token_values.T], dim=1)
    # The rotation that brings what was fetched nearest to the target's next state. It loses no more than it must.
    left, _, right = torch.linalg.svd(_regress(fetched, predicted, 0.1), full_matrices=False)
    out = left @ right
    out = (out - codes.T @ (codes @ out)) * (_STATE_RMS / _rms(fetched @ out.T))
    values, states = torch.cat([state_values, token_values]), _normed(fetched @ out.T)
    # The heads that fetch the anchor also attend to masks, and more so at later positions. That share is the code.
    for code, head, gain in zip(codes, (state_heads, heads - 1), (2, 1), strict=True):
        channel = (head + 1) * first.head_size - 1
        values[channel], out[:, channel] = 4 * is_mask, code * (gain * _SLOT_CODE * _STATE_RMS * len(one) ** 0.5 / 4)
    first.v_proj.weight.copy_(values)
    first.o_proj.weight.copy_(out)

    for layer in layers:  # the code shifts each gate by about 1, so positions start out with different neurons
        gate = layer.mlp.gate_proj.weight
        gate += (torch.randn(len(gate), 2) @ codes * (2 / _SLOT_CODE / len(one) ** 0.5)).to(gate)
        layer.mlp.down_proj.weight.mul_(_RANDOM_GAIN)
    # Each induction head matches the position of the anchor or of the next token, and outputs one of two things.
    context = context - (context @ mark)[:, None] * mark
    matches = [_fit_match(states, context[rows + ahead], examples.samples) for ahead in (0, 1)]
    copies = [_fit_copy(context[rows], predicted, False), _fit_copy(context[rows], _centred(tokens[rows]), True)]
    for layer in layers[1:]:
        _init_induction_heads(layer.self_attn, matches, copies)


def _fit_fusion(taps: Tensor, wanted: Sequence[Tensor]) -> Tensor:
    """[H - 2, F]: a row that gives 1, and a reduced-rank regression of the [R, H] `wanted` on the [R, F] `taps`.

    A position of the context must tell its token, the one before it by which it is found, and what comes next.
    """
    mean, centred = taps.mean(0), _centred(taps)
    covariance, width = _moments(centred), wanted[0].shape[1]
    inverse = torch.linalg.inv(_damped(covariance, 0.05))
    sides = [_centred(each.float()) for each in wanted]
    weighted = zip(sides, (1.0, 1.5, 1.0, 1.0), strict=True)
    regression = torch.cat([gain * _whitener(x, 0.5) @ _moments(x, centred) for x, gain in weighted]) @ inverse
    variances, directions = (x.flip(-1)[..., : width - 3] for x in _eigh(regression @ covariance @ regression.T))
    rows = (directions * (variances + 1e-6 * variances[0]) ** -0.25).T @ regression  # half whitened
    constant = inverse @ mean / (mean @ inverse @ mean)
    rows = rows - (rows @ mean)[:, None] * constant
    return torch.cat([constant[None], rows / ((rows @ covariance) * rows).sum(1).mean().sqrt()])


def _attend_by_position(attention: Attention, one: Tensor, state_heads: int, block_size: int) -> None:
    """The first `state_heads` attend to the context's last position, and the others to the block so far.

    Queries and keys are multiples of `one`, so after their norms only a sign is left, which tells context from block.
    A logit is then that sign times a sum of RoPE's sinusoids of the distance, whose amplitudes are the query.
    """
    size = attention.head_size
    anchor_heads = attention.q_proj.out_features // size - state_heads
    distances = torch.cat([torch.arange(-block_size, 256), torch.linspace(256, 8192, 1500).round()])
    angles = distances[:, None] * attention.rotary.frequencies[size // 2 :].cpu()
    sinusoids, slots = torch.cat([angles.cos(), -angles.sin()], dim=1), torch.arange(block_size)[:, None]
    in_block, is_absent = distances <= slots, distances <= slots - block_size
    # Each of the other heads prefers the anchor by another margin, so that their shares tell the positions apart.
    margins = torch.linspace(1, 0, anchor_heads)[:, None, None] * distances
    so_far = margins.masked_fill(~in_block | (distances < 0), -math.inf).softmax(-1)
    wanted = torch.cat([(distances == slots + 1).float()[None], so_far])
    head_signs = torch.tensor([-1.0] + [1.0] * anchor_heads)
    signs, amplitudes = head_signs[:, None, None] * (2 * in_block - 1), torch.zeros(len(wanted), size).requires_grad_()
    optimizer = torch.optim.LBFGS([amplitudes], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = (signs * (amplitudes @ sinusoids.T)[:, None]).masked_fill(is_absent, -1e4)
        total = -((wanted * logits.log_softmax(-1)).sum(-1) * 0.7 ** slots[:, 0]).sum()
        (total := total + 1e-3 * amplitudes.square().sum()).backward()
        return total

    optimizer.step(loss)
    by_head = torch.tensor([0] * state_heads + list(range(1, anchor_heads + 1)))
    queries, keys = amplitudes.detach()[by_head], head_signs[by_head, None] * (torch.arange(size) < size // 2)
    # All heads share the gain of the query norm. A query's spare length goes to the slowest sine, which stays near 0.
    length = 1.02 * float(queries.norm(dim=1).max())
    queries[:, -1] = (length**2 - queries[:, :-1].square().sum(1)).sqrt()
    for projection, rows in ((attention.q_proj, queries), (attention.k_proj, keys)):
        projection.weight.copy_(_QUERY_KEY_GAIN * _normed(rows).flatten()[:, None] * one)
    _set_largest_logit(attention, length * math.sqrt(size / 2))


def _token_values(anchors: Tensor, others: Tensor, one: Tensor, count: int) -> Tensor:
    """[count, H]: the embeddings' principal components, centred, partly whitened, and spread evenly over the heads."""
    variances, directions = _eigh(_moments(_centred(anchors)) + 0.5 * _moments(_centred(others)))
    values = (directions * (variances + 0.3 * variances.mean()).rsqrt()).T.flip(0)[:count]
    values = values - (values @ anchors.mean(0))[:, None] * one
    return _first_rows(values / _rms(anchors @ values.T), count)[torch.randperm(count)]


def _fit_match(states: Tensor, context: Tensor, samples: Tensor) -> list[Tensor]:
    """Maps of the two [R, H] sides to queries and keys of length 1 that agree, by canonical correlation analysis.

    Each sample's mean is removed, since its topic is easy to predict, and is the same at all the positions to choose.
    """
    counts, sides = samples.bincount()[:, None], []
    for x in (states, context):
        sides.append(x - (x.new_zeros(len(counts), x.shape[1]).index_add_(0, samples, x) / counts)[samples])
    whiteners = [_whitener(x, 0.3) for x in sides]
    left, correlations, right = torch.linalg.svd(whiteners[0] @ _moments(*sides) @ whiteners[1])
    maps = [
        (correlations[:, None] * pairs)[:_MATCH_RANK] @ w for pairs, w in zip((left.T, right), whiteners, strict=True)
    ]
    return [each / (_rms(x @ each.T) * len(each) ** 0.5) for each, x in zip(maps, (states, sides[1]), strict=True)]


def _fit_copy(context: Tensor, wanted: Tensor, stays_whitened: bool) -> tuple[Tensor, Tensor]:
    """[H, H] maps from the `context` to the whitened `wanted`, and from there to the output."""
    whitener = _whitener(wanted, 0.5)
    read = whitener @ _regress(context, wanted, 0.02)
    return read / _rms(context @ read.T), whitener if stays_whitened else torch.linalg.inv(whitener)


def _init_induction_heads(
    attention: Attention, matches: Sequence[Sequence[Tensor]], copies: Sequence[tuple[Tensor, Tensor]]
) -> None:
    """The first head finds the anchor's like, and outputs what the target predicted there.

    The others find the position after it. Half of all heads output its token, and the rest the prediction after that.
    """
    size, width = attention.head_size, attention.q_proj.in_features
    q, k, v = (each.weight.unflatten(0, (-1, size)) for each in (attention.q_proj, attention.k_proj, attention.v_proj))
    out, slow = attention.o_proj.weight.unflatten(1, (-1, size)), attention.rotary.frequencies.abs() < _SLOW_FREQUENCY
    channels, rank, slow = int(slow.sum()), len(matches[0][0]), slow.to(q.device)
    directions = [list(F.normalize(_orthogonal(len(q) // 2 * size + size, width)).split(size)) for _ in copies]
    for head in range(len(q)):
        mixing = _orthogonal(size, rank)[:channels] * size / math.sqrt(max(channels, 1))
        for weights, fitted in zip((q, k), matches[head > 0], strict=True):
            weights[head] *= _RANDOM_GAIN
            weights[head, slow] = (mixing @ fitted).to(q)
            weights[head] *= _QUERY_KEY_GAIN
        copies_token = 0 < head <= len(q) // 2
        (read, write), part = copies[copies_token], directions[copies_token].pop(0)
        v[head], out[:, head] = (part @ read).to(v), (_STATE_RMS * F.normalize(part @ write).T).to(out)
    _set_largest_logit(attention, _MATCH_LOGIT)


def fit_bigrams(examples: Examples, embeddings: Tensor, output: Tensor, vocabulary: Tensor, rank: int) -> list[Tensor]:
    """[V, rank] and [D, rank] factors of the target's mean logits after each token.

    A rare token's mean state is drawn toward a regression on its row of the [V, H] `embeddings`.
    """
    tokens, states = examples.tokens[examples.rows], _centred(examples.last[examples.rows].float())
    counts = tokens.bincount(minlength=len(embeddings)).float()[:, None]
    sums, seen = torch.zeros_like(embeddings).index_add_(0, tokens, states), counts[:, 0] > 0
    trust = counts[seen].clamp(max=5).sqrt()
    prior = embeddings @ _regress(embeddings[seen] * trust, sums[seen] / counts[seen] * trust, 0.05).T
    means = (sums + _BIGRAM_PRIOR * prior) / (counts + _BIGRAM_PRIOR)
    # The rank goes to the directions that move the logits of frequent tokens most.
    weights = F.normalize((counts[vocabulary] + 0.5).sqrt(), p=1, dim=0)
    output = output - (weights * output).sum(0)
    metric = torch.linalg.cholesky(_damped(output.T @ (weights * output), 1e-4))
    directions = _first_rows(_eigh(_moments(means[seen] @ metric * counts[seen] ** 0.25))[1].T.flip(0), rank).T
    before, after = means @ (metric @ directions), output @ torch.linalg.solve(metric.T, directions)
    balance = (_rms(before) / _rms(after)) ** 0.5
    return [before * (_BIGRAM_GAIN**0.5 / balance), after * (_BIGRAM_GAIN**0.5 * balance)]


def _set_largest_logit(attention: Attention, logit: float) -> None:
    """That of a query and a key that are parallel."""
    for norm in (attention.q_norm, attention.k_norm):
        assert norm
        norm.weight.fill_(math.sqrt(logit / attention.head_size**0.5))


def _regress(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """The matrix that maps rows of `x` to rows of `y`, as a linear layer stores it."""
    solution: Tensor = torch.linalg.solve(_damped(_moments(x), ridge), _moments(x, y))
    return solution.T


def _whitener(x: Tensor, ridge: float) -> Tensor:
    variances, directions = _eigh(_moments(x))
    scales = (variances + ridge * variances.mean()).rsqrt()
    return (directions * scales / (variances * scales**2).mean().sqrt()) @ directions.T


def _eigh(moments: Tensor) -> tuple[Tensor, Tensor]:
    variances, directions = torch.linalg.eigh(moments)
    return variances.clamp(min=1e-12), directions


def _moments(x: Tensor, y: Tensor | None = None) -> Tensor:
    return x.T @ (x if y is None else y) / len(x)


def _damped(moments: Tensor, ridge: float) -> Tensor:
    return moments + (ridge * moments.diag().mean() + 1e-12) * torch.eye(len(moments))


def _first_rows(matrix: Tensor, count: int) -> Tensor:
    """With small random rows where it has too few."""
    return torch.cat([matrix[:count], 0.1 * _rms(matrix) * torch.randn(max(count - len(matrix), 0), matrix.shape[1])])


def _orthogonal(rows: int, columns: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(rows, columns))


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(0)


def _normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-12)


def _rms(x: Tensor) -> float:
    return max(float(x.square().mean().sqrt()), 1e-12)
