"""Grouped-query attention under a mask, without repeating keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

# From this batch size on, a CPU's bfloat16 SDPA is slower for single-token queries than two batched matmuls.
_WIDE_BATCH = 16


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
