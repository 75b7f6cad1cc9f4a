"""Attention in training, where many drafts start in one packed batch and each sees only what it would in decoding."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch

_MAX_CPU_QUERIES, _MAX_GPU_QUERIES = 160, 1280  # per chunk
_RECOMPUTE_ABOVE_KEYS = 512  # a chunk with more keys is recomputed in the backward pass, so memory stays linear

KeysAndValues = tuple[Tensor, Tensor]


class PackedAttention:
    """Attention for the drafts that start at the [R] ascending indices `rows` of a packed batch.

    Each draft sees the prefix of its own sample up to and including its starting index, and M keys of its own.
    """

    def __init__(self, packed: PackedBatch, rows: Tensor) -> None:
        self._rows, self._sample_starts = rows, rows - packed.positions[rows]
        self._host_bounds = torch.stack([self._sample_starts, rows]).tolist()

    def attend(self, q: Tensor, prefix: KeysAndValues, own: KeysAndValues) -> Tensor:
        """Attend from [R, N, A, d] queries to the [T, G, d] `prefix` and [R, M, G, d] `own`, giving [R, N, A * d].

        The drafts run in chunks that read only their own samples' keys, so no mask is quadratic in the batch size.
        """
        most_drafts = max((_MAX_CPU_QUERIES if q.is_cpu else _MAX_GPU_QUERIES) // q.shape[1], 1)
        size = 1 << (most_drafts.bit_length() - 1)  # rounded down to a power of two
        chunks = zip(*(x.split(size) for x in (self._sample_starts, self._rows, q, *own)), strict=True)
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
