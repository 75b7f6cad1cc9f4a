"""Attention in training, where many drafts start in one packed batch and each sees only what it would in decoding.

A draft sees a causal prefix of its sample and a few keys of its own. Where FlashAttention runs, it takes the prefixes,
and the own keys are merged in by log-sum-exp. Elsewhere the drafts run in chunks, under an explicit mask.
"""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.flash import varlen_attention, varlen_supports
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch, to_device

_MAX_CPU_QUERIES, _MAX_GPU_QUERIES = 160, 1280  # per chunk
_RECOMPUTE_ABOVE_KEYS = 512  # a chunk with more keys is recomputed in the backward pass, so memory stays linear
_MAX_CPU_SLOTS_PER_DRAFT = 1.3  # drafts that lie further apart, such as DFlash's, are faster under a mask on a CPU

KeysAndValues = tuple[Tensor, Tensor]


class PackedAttention:
    """Attention for the drafts that start at the [R] indices `rows` of a packed batch, from `rows_predicting`.

    Each draft sees the prefix of its own sample up to and including its starting index, and M keys of its own.
    """

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        self._packed, self._rows = packed, rows

    def attend(self, q: Tensor, prefix: KeysAndValues, own: KeysAndValues) -> Tensor:
        """Attend from [R, N, A, d] queries to the [T, G, d] `prefix` and [R, M, G, d] `own`, giving [R, N, A * d]."""
        if not varlen_supports(q) or (q.is_cpu and self._prefixes.slots_per_draft > _MAX_CPU_SLOTS_PER_DRAFT):
            return self._chunks.attend(q, prefix, own)
        # All queries of a draft see the same keys, so those that share a key head go together, as further heads.
        grouped = torch.unflatten(q, 2, (prefix[0].shape[1], -1)).transpose(1, 2)  # [R, G, N, A / G, d]
        own_k, own_v = (each.transpose(1, 2) for each in own)
        out: Tensor = _MergedAttention.apply(self._prefixes, grouped.flatten(2, 3), *prefix, own_k, own_v)  # type: ignore[no-untyped-call]
        return out.reshape(grouped.shape).transpose(1, 2).flatten(2)

    @cached_property
    def _prefixes(self) -> "_FlashPrefixes":
        return _FlashPrefixes(self._packed, self._rows)

    @cached_property
    def _chunks(self) -> "_MaskedChunks":
        return _MaskedChunks(self._packed, self._rows)


class _FlashPrefixes:
    """Attention from each draft to its prefix alone. Queries are [R, G, Q, d], with Q of them for each key head.

    A causal kernel needs queries at consecutive positions. So each sample has a slot for every position from its first
    draft on, and the slots where no draft starts hold zeros. The first prompt has no slots, and costs only its keys.
    """

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        self._row_count, rows = len(rows), rows.unique_consecutive()  # the repeats are padding, and get zeros
        ends = torch.tensor(list(accumulate(packed.lengths)))
        sample = torch.bucketize(rows, ends, right=True)
        slot_counts = ends - (ends - 1).scatter_reduce(0, sample, rows, "amin")  # one if a sample has no draft
        self._slots = to_device(rows - (ends - slot_counts.cumsum(0))[sample], packed.device)
        self._slot_count = int(slot_counts.sum())
        self.slots_per_draft = self._slot_count / self._row_count
        self._attention = varlen_attention(slot_counts.tolist(), packed.lengths, packed.device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._attention.forward(self._to_slots(q), k, v)
        return self._to_rows(out).view(q.shape), self._to_rows(lse).view(q.shape[:-1])

    def backward(
        self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        in_slots = self._to_slots
        dq, dk, dv = self._attention.backward(in_slots(gradient), in_slots(q), k, v, in_slots(out), in_slots(lse))
        return self._to_rows(dq).view(q.shape), dk, dv

    def _to_slots(self, x: Tensor) -> Tensor:
        x = x[: len(self._slots)].flatten(1, 2)
        return x.new_zeros(self._slot_count, *x.shape[1:]).index_copy_(0, self._slots, x)

    def _to_rows(self, x: Tensor) -> Tensor:
        rows, drafts = x.new_empty(self._row_count, *x.shape[1:]), len(self._slots)
        torch.index_select(x, 0, self._slots, out=rows[:drafts])
        rows[drafts:].zero_()
        return rows


class _MergedAttention(torch.autograd.Function):
    """One softmax over the prefix and the own keys, which are [R, G, M, d]. Nothing that it saves grows with a prefix.

    The own keys' part is in float32, like the kernel's. In bfloat16, a score of 30 would be off by up to 0.06.
    """

    @staticmethod
    def forward(
        context: Any, prefixes: _FlashPrefixes, q: Tensor, k: Tensor, v: Tensor, own_k: Tensor, own_v: Tensor
    ) -> Tensor:
        out, lse = prefixes.forward(q, k, v)
        if own_k.numel():
            with torch.autocast(q.device.type, enabled=False):
                scores = torch.cat([lse[..., None], _scores(q.float(), own_k.float())], dim=-1)  # [R, G, Q, 1 + M]
                weights, lse = scores.softmax(-1), scores.logsumexp(-1)
                out = (weights[..., 1:] @ own_v.float()).addcmul_(weights[..., :1], out).to(q.dtype)
        context.prefixes = prefixes
        context.save_for_backward(q, k, v, own_k, own_v, out, lse)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, own_k, own_v, out, lse = context.saved_tensors
        dq, dk, dv = context.prefixes.backward(gradient, q, k, v, out, lse)
        if not own_k.numel():
            return None, dq, dk, dv, None, None
        gradient, q, own_k, own_v = (each.float() for each in (gradient, q, own_k, own_v))
        weights = (_scores(q, own_k) - lse[..., None]).exp()  # [R, G, Q, M]
        d_scores = weights * (gradient @ own_v.mT - (gradient * out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return None, (d_scores @ own_k).add_(dq), dk, dv, d_scores.mT @ q, weights.mT @ gradient


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT).mul_(q.shape[-1] ** -0.5)


class _MaskedChunks:
    """The drafts run in chunks that read only their own samples' keys, so no mask is quadratic in the batch size."""

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        bounds = torch.stack([rows - packed.host_positions[rows], rows])  # the first and last key of each prefix
        self._host_bounds, self._bounds = bounds.tolist(), to_device(bounds, packed.device)

    def attend(self, q: Tensor, prefix: KeysAndValues, own: KeysAndValues) -> Tensor:
        most_drafts = max((_MAX_CPU_QUERIES if q.is_cpu else _MAX_GPU_QUERIES) // q.shape[1], 1)
        size = 1 << (most_drafts.bit_length() - 1)  # rounded down to a power of two
        chunks = zip(*(x.split(size) for x in (*self._bounds.unbind(), q, *own)), strict=True)
        outputs = []
        for start, chunk in zip(range(0, len(q), size), chunks, strict=True):
            starts, rows = (bounds[start : start + size] for bounds in self._host_bounds)
            span = slice(starts[0] // PAD_MULTIPLE * PAD_MULTIPLE, (rows[-1] // PAD_MULTIPLE + 1) * PAD_MULTIPLE)
            arguments: tuple[Any, ...] = (span.start, prefix[0][span], prefix[1][span], *chunk)
            if span.stop - span.start > _RECOMPUTE_ABOVE_KEYS and q.requires_grad:
                outputs.append(checkpoint(_attend_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(_attend_chunk(*arguments))
        return torch.cat(outputs)


def _attend_chunk(
    offset: int, keys: Tensor, values: Tensor, starts: Tensor, rows: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor
) -> Tensor:
    """`keys` begin at index `offset` of the batch. The drafts' own keys are appended, so all share one prefix."""
    columns = torch.arange(offset, offset + len(keys), device=q.device)
    sees_own = torch.eye(len(q), dtype=torch.bool, device=q.device).repeat_interleave(own_k.shape[1], 1)
    visible = torch.cat([(columns >= starts[:, None]) & (columns <= rows[:, None]), sees_own], dim=1)
    mask = additive_mask(visible.repeat_interleave(q.shape[1], 0), q.dtype).repeat(1, 1, q.shape[2] // keys.shape[1], 1)
    keys, values = (
        torch.cat([shared, own.flatten(0, 1)])[None].transpose(1, 2) for shared, own in ((keys, own_k), (values, own_v))
    )
    return grouped_attention(q.flatten(0, 1)[None], keys, values, mask).view(*q.shape[:2], -1)
