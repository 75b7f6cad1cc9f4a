"""What DFlash 2 adds to DFlash: convolutions along the block, and a selector that ranks tokens by their predecessor."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.heads.layers import Context, DecoderLayer
from drafthead.heads.shape import HeadShape
from drafthead.model.attention import AttentionPattern

_NOT_A_CANDIDATE = -1e4  # a finite logit, since the tree builder takes an infinite one for a fault


class DynamicConvolution(nn.Module):
    """Two causal convolutions along a block: one of a sublayer's input, and one of its output.

    Each kernel is a trained base for every channel, plus a term for every group of channels that depends on the input.
    """

    def __init__(self, width: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        self._kernel_size, self._group_size = kernel_size, group_size
        self.base_kernel = nn.Parameter(F.pad(torch.ones(2, 1, width), (0, 0, 0, kernel_size - 1)))  # the identity
        self.kernel_projection = nn.Linear(width, 2 * kernel_size * width // group_size, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is [B, N, H], with one block in each row."""
        deltas = torch.unflatten(self.kernel_projection(x), -1, (2, self._kernel_size, -1, 1))
        return self._convolve(sublayer(self._convolve(x, deltas, side=0)), deltas, side=1)

    def _convolve(self, x: Tensor, deltas: Tensor, side: int) -> Tensor:
        base = torch.unflatten(self.base_kernel[side], -1, (-1, self._group_size)).to(deltas.dtype)
        groups = torch.unflatten(x.to(deltas.dtype), -1, (-1, self._group_size))  # [B, N, H / g, g]
        out = (base[0] + deltas[:, :, side, 0]) * groups
        for back in range(1, min(self._kernel_size, x.shape[1])):
            earlier = F.pad(groups[:, :-back], (0, 0, 0, 0, back, 0))
            out = out.addcmul(base[back] + deltas[:, :, side, back], earlier)
        return out.flatten(-2)


class ConvolvedLayer(DecoderLayer):
    """A Qwen3 decoder layer with a `DynamicConvolution` around its attention and around its MLP."""

    def __init__(
        self, shape: HeadShape, layer: int, pattern: AttentionPattern, kernel_size: int, group_size: int
    ) -> None:
        super().__init__(shape, layer, qk_norm=True, pattern=pattern)
        self.attention_conv = DynamicConvolution(shape.hidden_size, kernel_size, group_size)
        self.mlp_conv = DynamicConvolution(shape.hidden_size, kernel_size, group_size)

    def forward(self, x: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        assert rows is None  # a convolution reads the whole block
        x = x + self.attention_conv(self.input_layernorm(x), partial(self.self_attn, context=context))
        out: Tensor = x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)
        return out


class CandidateSelector(nn.Module):
    """Where the state is h, token b after token a scores logit(b) + <predecessor[a] * (W h), successor[b]>."""

    def __init__(self, shape: HeadShape, rank: int, top_k: int) -> None:
        super().__init__()
        self._top_k = min(top_k, shape.draft_vocab_size)
        self.predecessor_codebook = nn.Embedding(shape.vocab_size, rank)
        self.successor_codebook = nn.Embedding(shape.draft_vocab_size, rank)
        self.hidden_projection = nn.Linear(shape.hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """The [..., r] vector that meets the successors' rows, from [..., H] states and the tokens before them."""
        query: Tensor = self.predecessor_codebook(previous) * self.hidden_projection(hidden)
        return query

    def rerank(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> Tensor:
        """The [B, W, D] scores after each of [B, W] tokens. Only the best few of the [B, D] `logits` are candidates."""
        best, candidates = logits.topk(self._top_k)
        transitions = self(hidden[:, None], previous).float() @ self.successor_codebook(candidates).float().mT
        scores = transitions.new_full((*previous.shape, logits.shape[-1]), _NOT_A_CANDIDATE)
        out: Tensor = scores.scatter_(2, candidates[:, None].expand_as(transitions), best[:, None] + transitions)
        return out
