"""Cheaper matmuls for a head on a CPU, where a draft takes as long as its weights take to read.

They can change a draft, but never the output.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.kernels.library import launch
from drafthead.kernels.linear import PackedLinear
from drafthead.kernels.quantized import BLOCK, Quantized
from drafthead.kernels.rows import top

_SHORTLIST = 192
_MIN_OUTPUTS = 4096  # a smaller output layer is read about as fast as a shortlist of it
_RANK_SHARE, _MAX_RANK = 1 / 3, 512
_MIN_RECALL = 0.95  # of the best token, below which a low rank costs more drafts than it saves time
_TRIED_STATES = 128
_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporary tensors stay in the processor's caches


def rounded_linear(weight: Tensor, bias: Tensor | None, bits: int, dtype: torch.dtype) -> PackedLinear:
    """The input channels' weights differ widely in size, so each channel's size is moved into the input's gain."""
    chunks = weight.split(max(_WEIGHTS_AT_ONCE // weight.shape[1], 1))
    sizes = (
        (torch.stack([each.float().square().sum(0) for each in chunks]).sum(0) / len(weight)).sqrt().clamp(min=1e-30)
    )
    parts = [Quantized.rounded(each / sizes, bits, dtype) for each in chunks]
    return PackedLinear(parts, bias, sizes, 0.0, gated=False)


class ShortlistOutput:
    """An output layer that estimates all logits, and then computes the largest from their true rows.

    The estimate has 4-bit weights, and after `lower_rank` a fraction of the input channels too.
    """

    @staticmethod
    def saves_time(weight: Tensor) -> bool:
        return len(weight) >= _MIN_OUTPUTS

    def __init__(self, weight: Tensor) -> None:
        self.rows, self._dtype = weight.bfloat16().contiguous(), weight.dtype
        self.rank = min(math.ceil(_RANK_SHARE * weight.shape[1] / BLOCK) * BLOCK, _MAX_RANK, weight.shape[1])
        self.estimate: Callable[[Tensor], Tensor] | None = None  # it is made when it is first needed

    def lower_rank(self, inputs: Tensor) -> None:
        """Estimate from the principal components of these [R, H] inputs, if that finds the best tokens of others.

        The weights' own singular vectors will not do: a head's states lie largely outside the span of the first.
        """
        rank = self.rank
        fitted, tried = inputs.float().split([len(inputs) - _TRIED_STATES, _TRIED_STATES])
        # Subspace iteration, which starts from the inputs themselves and so needs no random numbers.
        basis = fitted[:: len(fitted) // rank][:rank].T
        for _ in range(2):
            basis = torch.linalg.qr(fitted.T @ (fitted @ basis)).Q
        chunks = self.rows.split(max(_WEIGHTS_AT_ONCE // inputs.shape[1], 1))
        product = PackedLinear([Quantized.exactly(torch.cat([basis.T, tried]))], None, None, 0.0, gated=False)
        both = torch.cat([product(each.float()) for each in chunks])
        reduce = rounded_linear(basis.T, None, 8, self._dtype)
        expand = rounded_linear(both[:, :rank], None, 4, self._dtype)
        estimates = expand(reduce(tried.to(self._dtype)))
        ranks = (estimates > estimates.gather(1, top(both[:, rank:].T, 1)[1])).sum(1)
        if (ranks < _SHORTLIST).float().mean() >= _MIN_RECALL:
            self.estimate = lambda x: expand(reduce(x))
        else:
            self.keep_rank()

    def keep_rank(self) -> None:
        self.estimate = rounded_linear(self.rows, None, 4, self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.estimate:
            self.keep_rank()
        assert self.estimate
        logits = self.estimate(x := x.contiguous())
        rows, (outputs, inputs) = x.numel() // x.shape[-1], self.rows.shape
        numbers = rows, inputs, outputs, _SHORTLIST
        launch("rescore", x.dtype, (rows - 1) * _SHORTLIST * inputs, (x, self.rows, logits), numbers)
        return logits
