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

from drafthead.model.attention import FULL_ATTENTION, AttentionPattern, additive_mask, grouped_attention
from drafthead.model.flash import varlen_attention, varlen_supports
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch, to_device

_MAX_CPU_QUERIES, _MAX_GPU_QUERIES = 160, 1280  # per chunk
_RECOMPUTE_ABOVE_KEYS = 512  # a chunk with more keys is recomputed in the backward pass, so memory stays linear
_MAX_CPU_SLOTS_PER_DRAFT = 1.3  # drafts that lie further apart, such as DFlash's, are faster under a mask on a CPU

KeysAndValues = tuple[Tensor, Tensor]


class PackedAttention:
    """Attention for the drafts that start at the [R] indices `rows` of a packed batch, from `rows_predicting`.

    Each draft sees the prefix of its own sample up to and including its starting index, and M keys of its own.
    Those stand at the next M positions, and its N queries at the last N positions of all.
    """

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        self._packed, self._rows = packed, rows

    def attend(
        self, q: Tensor, prefix: KeysAndValues, own: KeysAndValues, pattern: AttentionPattern = FULL_ATTENTION
    ) -> Tensor:
        """Attend from [R, N, A, d] queries to the [T, G, d] `prefix` and [R, M, G, d] `own`, giving [R, N, A * d]."""
        own_keys = own[0].shape[1]
        if pattern.window and pattern.window >= max(end - start for start, end in self._packed.spans) + own_keys:
            pattern = pattern._replace(window=None)  # it hides nothing in this batch
        mask = _DraftMask(pattern, q.shape[1], own_keys, q.device)
        if not self._suits_flash(q, mask):
            return self._chunks.attend(q, prefix, own, mask)
        visible = None if mask.is_uniform else mask.own()[None]
        if mask.shortest != mask.longest:
            own, visible = self._with_oldest_keys(prefix, own, mask)
        # The kernel shows all queries of a draft the same keys, so those that share a key head go as further heads.
        grouped = torch.unflatten(q, 2, (prefix[0].shape[1], -1)).transpose(1, 2)  # [R, G, N, A / G, d]
        bias = None if visible is None else additive_mask(visible, torch.float32)[:, None, :, None]
        bias = None if bias is None else bias.expand(-1, -1, -1, grouped.shape[3], -1).flatten(2, 3)
        inputs = grouped.flatten(2, 3), *prefix, *(each.transpose(1, 2) for each in own)
        out: Tensor = _MergedAttention.apply(self._prefixes, mask.shortest, bias, *inputs)  # type: ignore[no-untyped-call]
        return out.reshape(grouped.shape).transpose(1, 2).flatten(2)

    def _suits_flash(self, q: Tensor, mask: "_DraftMask") -> bool:
        if not varlen_supports(q):
            return False
        if q.is_cpu:  # its flash operators have no window
            return mask.shortest is None and self._prefixes.slots_per_draft <= _MAX_CPU_SLOTS_PER_DRAFT
        return mask.shortest is None or mask.shortest > 0

    def _with_oldest_keys(
        self, prefix: KeysAndValues, own: KeysAndValues, mask: "_DraftMask"
    ) -> tuple[KeysAndValues, Tensor]:
        """Add to `own` the prefix keys that only a block's earlier queries see. Also returns the [R, N, M'] mask."""
        assert mask.shortest and mask.longest
        rows = to_device(self._rows, self._packed.device)
        ages = torch.arange(mask.shortest, mask.longest, device=rows.device)
        visible = mask.prefix(ages[None]) & (ages <= self._packed.positions[rows, None])[:, None]
        oldest = (rows[:, None] - ages).clamp(min=0)
        keys, values = (torch.cat([shared[oldest], each], dim=1) for shared, each in zip(prefix, own, strict=True))
        return (keys, values), torch.cat([visible, mask.own().expand(len(rows), -1, -1)], dim=2)

    @cached_property
    def _prefixes(self) -> "_FlashPrefixes":
        return _FlashPrefixes(self._packed, self._rows)

    @cached_property
    def _chunks(self) -> "_MaskedChunks":
        return _MaskedChunks(self._packed, self._rows)


class _DraftMask:
    """What a pattern shows to each of a draft's N queries. A prefix key's age is its distance from the prefix's end."""

    def __init__(self, pattern: AttentionPattern, queries: int, own_keys: int, device: torch.device) -> None:
        self._pattern, self._device, self._own_keys, self._first = pattern, device, own_keys, own_keys - queries + 1
        self._slides = bool(pattern.window) and not pattern.from_anchor
        # The most prefix keys that the last query and the first may see. None means all.
        self.shortest = self.longest = pattern.window
        if pattern.window and self._slides:
            self.shortest, self.longest = pattern.window - own_keys, pattern.window - self._first
        # Whether all queries see all own keys.
        self.is_uniform = not (pattern.causal and queries > 1) and (self.shortest or 0) >= 0

    def prefix(self, ages: Tensor) -> Tensor:
        """Map the [R, S] ages of keys to an [R, N, S] mask."""
        visible = (ages >= 0)[:, None].expand(-1, self._own_keys - self._first + 1, -1)
        if not (window := self._pattern.window):
            return visible
        return visible & (ages[:, None] < (window - self._offsets() if self._slides else window))

    def own(self) -> Tensor:
        """The [N, M] mask of the own keys."""
        distances = self._offsets() - torch.arange(1, self._own_keys + 1, device=self._device)
        visible = distances >= 0 if self._pattern.causal else torch.ones_like(distances, dtype=torch.bool)
        return visible & (distances < self._pattern.window) if self._pattern.window and self._slides else visible

    def _offsets(self) -> Tensor:
        """[N, 1]: how far each query stands past the prefix's end."""
        return torch.arange(self._first, self._own_keys + 1, device=self._device)[:, None]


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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        out, lse = self._attention.forward(self._to_slots(q), k, v, window)
        return self._to_rows(out).view(q.shape), self._to_rows(lse).view(q.shape[:-1])

    def backward(
        self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient, slotted_q, out, lse = map(self._to_slots, (gradient, q, out, lse))
        dq, dk, dv = self._attention.backward(gradient, slotted_q, k, v, out, lse, window)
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
    `window` limits the prefix, and `bias` is an additive mask over the own keys.
    """

    @staticmethod
    def forward(
        context: Any, prefixes: _FlashPrefixes, window: int | None, bias: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        q, k, v, own_k, own_v = inputs
        out, lse = prefixes.forward(q, k, v, window)
        if own_k.numel():
            with torch.autocast(q.device.type, enabled=False):
                scores = torch.cat([lse[..., None], _scores(q.float(), own_k.float(), bias)], -1)  # [R, G, Q, 1 + M]
                weights, lse = scores.softmax(-1), scores.logsumexp(-1)
                out = (weights[..., 1:] @ own_v.float()).addcmul_(weights[..., :1], out).to(q.dtype)
        context.prefixes, context.window = prefixes, window
        context.save_for_backward(*inputs, out, lse, bias)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, own_k, own_v, out, lse, bias = context.saved_tensors
        dq, dk, dv = context.prefixes.backward(gradient, q, k, v, out, lse, context.window)
        if not own_k.numel():
            return None, None, None, dq, dk, dv, None, None
        gradient, q, own_k, own_v = (each.float() for each in (gradient, q, own_k, own_v))
        weights = (_scores(q, own_k, bias) - lse[..., None]).exp()  # [R, G, Q, M]
        d_scores = weights * (gradient @ own_v.mT - (gradient * out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return None, None, None, (d_scores @ own_k).add_(dq), dk, dv, d_scores.mT @ q, weights.mT @ gradient


def _scores(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    scores = (q @ k.mT).mul_(q.shape[-1] ** -0.5)
    return scores if bias is None else scores.add_(bias)


class _MaskedChunks:
    """The drafts run in chunks that read only their own samples' keys, so no mask is quadratic in the batch size."""

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        bounds = torch.stack([rows - packed.host_positions[rows], rows])  # the first and last key of each prefix
        self._host_bounds, self._bounds = bounds.tolist(), to_device(bounds, packed.device)

    def attend(self, q: Tensor, prefix: KeysAndValues, own: KeysAndValues, mask: _DraftMask) -> Tensor:
        most_drafts = max((_MAX_CPU_QUERIES if q.is_cpu else _MAX_GPU_QUERIES) // q.shape[1], 1)
        size = 1 << (most_drafts.bit_length() - 1)  # rounded down to a power of two
        chunks = zip(*(x.split(size) for x in (*self._bounds.unbind(), q, *own)), strict=True)
        outputs = []
        for start, chunk in zip(range(0, len(q), size), chunks, strict=True):
            starts, rows = (bounds[start : start + size] for bounds in self._host_bounds)
            first = starts[0] if mask.longest is None else max(starts[0], rows[0] - max(mask.longest, 0))
            span = slice(first // PAD_MULTIPLE * PAD_MULTIPLE, (rows[-1] // PAD_MULTIPLE + 1) * PAD_MULTIPLE)
            arguments: tuple[Any, ...] = (mask, span.start, prefix[0][span], prefix[1][span], *chunk)
            if span.stop - span.start > _RECOMPUTE_ABOVE_KEYS and q.requires_grad:
                outputs.append(checkpoint(_attend_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(_attend_chunk(*arguments))
        return torch.cat(outputs)


def _attend_chunk(mask: _DraftMask, offset: int, keys: Tensor, values: Tensor, *drafts: Tensor) -> Tensor:
    """`keys` begin at index `offset` of the batch. The drafts' own keys are appended, so all share one prefix."""
    starts, rows, q, own_k, own_v = drafts
    columns = torch.arange(offset, offset + len(keys), device=q.device)
    sees_prefix = mask.prefix(rows[:, None] - columns) & (columns >= starts[:, None, None])  # [R, N, S]
    is_own = torch.eye(len(q), dtype=torch.bool, device=q.device)[:, None, :, None]
    visible = torch.cat([sees_prefix, (is_own & mask.own()[:, None]).flatten(2)], dim=2).flatten(0, 1)
    bias = additive_mask(visible, q.dtype).repeat(1, 1, q.shape[2] // keys.shape[1], 1)
    keys, values = (
        torch.cat([shared, own.flatten(0, 1)])[None].transpose(1, 2) for shared, own in ((keys, own_k), (values, own_v))
    )
    return grouped_attention(q.flatten(0, 1)[None], keys, values, bias).view(*q.shape[:2], -1)
