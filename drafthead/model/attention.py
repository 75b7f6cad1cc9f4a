"""Tree attention over the KV cache, for one forward pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.attention import CachedAttention, can_attend
from drafthead.model.tree import ForwardBatch

_MAX_PADDING = 1024  # on a CPU, this many tokens of padding cost as much as one more attention call
# From this batch size on, a CPU's bfloat16 SDPA is slower for single-token queries than two batched matmuls.
_WIDE_BATCH = 16


class CacheView:
    """The cache rows of one pass. A token sees its sequence's committed entries, and the uncommitted ones in `visible`.

    Everything that varies between passes of one shape is held in tensors, so that a CUDA graph can replay the pass.
    """

    def __init__(self, store: Tensor, lengths: Tensor, forward_batch: ForwardBatch, widths: Sequence[int] = ()) -> None:
        """`store` is [layers, 2, B, G, S, d], `lengths` [B] counts committed tokens, and `widths` all that are used."""
        self.store, self.lengths, self._visible = store, lengths, forward_batch.visible
        self.positions = lengths[:, None] + forward_batch.depths  # [B, N]
        self._kernel = CachedAttention(store, lengths, forward_batch.visible) if can_attend(store) else None
        self._spans = _group_by_length(widths) if widths and store.is_cpu and not self._kernel else []
        self._masks: dict[int | None, Tensor] = {}
        self._new_indices: tuple[Tensor, Tensor] | None = None

    def mask(self, window: int | None = None, chunk: int | None = None) -> Tensor:
        """The additive attention mask [B, 1, N, S], for a sliding `window` or attention in fixed chunks if given."""
        batch, new, _ = self._visible.shape
        columns = torch.arange(self.store.shape[4], device=self.store.device).expand(batch, new, -1)  # [B, N, S]
        lengths, uncommitted = self.lengths[:, None, None], self._uncommitted()[:, None].expand(-1, new, -1)
        visible = (columns < lengths).scatter(2, uncommitted, self._visible)
        if window or chunk:
            # A window is measured in positions, not cache indices. A node's ancestors have consecutive positions.
            keys, queries = (
                columns.scatter(2, uncommitted, lengths + self._visible.cumsum(2) - 1),
                self.positions[..., None],
            )
            if window:
                visible = visible & (queries - keys < window)
            if chunk:
                visible = visible & (queries // chunk == keys // chunk)
        return additive_mask(visible, self.store.dtype)[:, None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [B, N, G, d] keys and values, and return all of the layer's, as [B, G, S, d]."""
        return self._write(self.store[layer, 0], keys), self._write(self.store[layer, 1], values)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Cache `k` and `v`, [B, N, G, d], and attend from `q`, [B, N, A, d]. Returns [B, N, A * d]."""
        if self._kernel:
            return self._kernel(layer, q, k, v, window)
        keys, values = self.write(layer, k, v)
        if window not in self._masks:
            self._masks[window] = self.mask(window).repeat(1, 1, q.shape[2] // k.shape[2], 1)
        mask = self._masks[window]
        if len(self._spans) <= 1:
            return grouped_attention(q, keys, values, mask)
        return torch.cat(
            [
                grouped_attention(q[rows], keys[rows, :, :width], values[rows, :, :width], mask[rows, ..., :width])
                for rows, width in self._spans
            ]
        )

    def _uncommitted(self) -> Tensor:
        """The cache indices [B, P + N] of the uncommitted entries: P from earlier passes, and the N new ones."""
        return self.lengths[:, None] + torch.arange(self._visible.shape[2], device=self.store.device)

    def _write(self, cached: Tensor, rows: Tensor) -> Tensor:
        batch, new, heads, head_size = rows.shape
        if cached.shape[1::2] != (heads, head_size):  # the cache is sized for the model's widest layer
            cached = cached[:, :heads, :, :head_size]
        if self._new_indices is None:
            self._new_indices = torch.arange(batch, device=rows.device)[:, None], self._uncommitted()[:, -new:]
        cached.transpose(1, 2).index_put_(self._new_indices, rows)  # in 16 bits, `scatter_` would copy the layer
        return cached


def _group_by_length(widths: Sequence[int]) -> list[tuple[slice, int]]:
    """Split the batch into slices of similar length, so that one long sequence does not pad all the others."""
    spans: list[tuple[slice, int]] = []
    start, widest, filled = 0, widths[0], 0
    for row, width in enumerate(widths):
        if (row + 1 - start) * max(widest, width) - (filled + width) > _MAX_PADDING:
            spans.append((slice(start, row), widest))
            start, widest, filled = row, width, 0
        widest, filled = max(widest, width), filled + width
    return [*spans, (slice(start, len(widths)), widest)]


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into a bias, which eager attention needs. It is finite, so padding rows give no NaN."""
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend from queries [B, N, A, d] to keys and values [B, G, S, d]. Returns [B, N, A * d].

    A group's query heads are folded into the token axis, so its keys are read once. `mask` is therefore
    [B, 1, N, S] repeated A / G times along N.
    """
    batch, new, heads, head_size = q.shape
    folded = q.transpose(1, 2).reshape(batch, keys.shape[1], -1, head_size)
    if q.is_cpu and q.dtype == torch.bfloat16 and new == 1 and batch >= _WIDE_BATCH:
        scores = (keys @ folded.mT).mT  # the matmul is faster with the longer matrix first
        out = torch.add(mask, scores, alpha=head_size**-0.5).softmax(-1) @ values
    else:
        out = F.scaled_dot_product_attention(folded, keys, values, mask)
    return torch.unflatten(out, 2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(batch, new, heads * head_size)
