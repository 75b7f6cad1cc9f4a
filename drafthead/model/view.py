"""What one pass sees of the cache, and its attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.kernels.attention import CachedAttention, can_attend
from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.tree import ForwardBatch

_WORTH_A_CALL = 1024  # padding, in tokens, that costs a CPU more than another call of attention


class CacheView:
    """The values in it are all in tensors, so a pass never waits for the host."""

    def __init__(self, store: Tensor, lengths: Tensor, block: ForwardBatch, widths: Sequence[int] = ()) -> None:
        """`store` is [layers, 2, B, G, S, d], and `widths` says how much of S each sequence needs."""
        self.store, self.lengths, self._visible = store, lengths, block.visible
        self.positions = lengths[:, None] + block.depths  # [B, N]
        self._kernel = CachedAttention(store, lengths, block.visible) if can_attend(store) else None
        self._spans = _spans_of_like_width(widths) if widths and store.is_cpu and not self._kernel else []
        self._masks: dict[int | None, Tensor] = {}
        self._new_rows: tuple[Tensor, Tensor] | None = None

    def mask(self, window: int | None = None, chunk: int | None = None) -> Tensor:
        """[B, 1, N, S], to be added to attention scores."""
        batch, new, _ = self._visible.shape
        columns = torch.arange(self.store.shape[4], device=self.store.device).expand(batch, new, -1)  # [B, N, S]
        lengths, tail = self.lengths[:, None, None], self._tail()[:, None].expand(-1, new, -1)
        visible = (columns < lengths).scatter(2, tail, self._visible)
        if window or chunk:
            # Windows count positions, not rows. A node's uncommitted ancestors stand at consecutive positions.
            keys, queries = columns.scatter(2, tail, lengths + self._visible.cumsum(2) - 1), self.positions[..., None]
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

    def _tail(self) -> Tensor:
        """[B, P + N]: where the uncommitted rows stand."""
        return self.lengths[:, None] + torch.arange(self._visible.shape[2], device=self.store.device)

    def _write(self, plane: Tensor, rows: Tensor) -> Tensor:
        batch, new, heads, head_size = rows.shape
        if plane.shape[1::2] != (heads, head_size):  # the layout fits a model's widest layer
            plane = plane[:, :heads, :, :head_size]
        if self._new_rows is None:
            self._new_rows = torch.arange(batch, device=rows.device)[:, None], self._tail()[:, -new:]
        plane.transpose(1, 2).index_put_(self._new_rows, rows)  # `scatter_` would copy a 16-bit plane whole
        return plane


def _spans_of_like_width(widths: Sequence[int]) -> list[tuple[slice, int]]:
    """Runs of rows that attend together, each with its width: one long sequence must not slow down all the rest."""
    spans: list[tuple[slice, int]] = []
    start, widest, filled = 0, widths[0], 0
    for row, width in enumerate(widths):
        if (row + 1 - start) * max(widest, width) - (filled + width) > _WORTH_A_CALL:
            spans.append((slice(start, row), widest))
            start, widest, filled = row, width, 0
        widest, filled = max(widest, width), filled + width
    return [*spans, (slice(start, len(widths)), widest)]
