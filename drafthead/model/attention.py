"""Grouped-query attention under a mask, without repeating keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

# For one token each of this many sequences, a CPU's fused bfloat16 kernel is slower than two batched products.
_WIDE_BATCH = 16


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats, since eager attention would add booleans; finite, so that a row of padding gives no NaN."""
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend from [B, N, A, d] to [B, G, S, d], giving [B, N, A * d].

    The query heads of a group become more rows of one head, so the keys are read once. `mask` is therefore
    [B, 1, N, S] repeated A / G times along N.
    """
    batch, new, heads, head_size = q.shape
    folded = q.transpose(1, 2).reshape(batch, keys.shape[1], -1, head_size)
    if q.is_cpu and q.dtype == torch.bfloat16 and new == 1 and batch >= _WIDE_BATCH:
        scores = (keys @ folded.mT).mT  # the long side first is the faster product
        out = torch.add(mask, scores, alpha=head_size**-0.5).softmax(-1) @ values
    else:
        out = F.scaled_dot_product_attention(folded, keys, values, mask)
    return torch.unflatten(out, 2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(batch, new, heads * head_size)
