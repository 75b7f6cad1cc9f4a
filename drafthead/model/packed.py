"""Sequence packing: the samples of a training batch, concatenated into one sequence of T tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

PAD_MULTIPLE = 64  # lengths are padded to a multiple of this, because oneDNN compiles a kernel for each shape


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor  # [T]
    positions: Tensor  # [T]: restarts at 0 with each sample, and is 0 on padding
    supervised: Tensor  # [T] bool: the loss mask, which is true on reply tokens
    spans: tuple[tuple[int, int], ...]  # each sample's start and end; padding follows the last
    seeds: tuple[int, ...]  # by sample

    @classmethod
    def of(
        cls, samples: Sequence[tuple[Tensor, Tensor]], length: int, device: torch.device, seeds: Sequence[int] = ()
    ) -> Self:
        """Pack (tokens, supervised) pairs into exactly `length` tokens."""
        ends = list(accumulate(len(tokens) for tokens, _ in samples))

        def join(parts: Sequence[Tensor]) -> Tensor:
            return F.pad(torch.cat(list(parts)), (0, length - ends[-1])).to(device)

        return cls(
            tokens=join([tokens.long() for tokens, _ in samples]),
            positions=join([torch.arange(len(tokens)) for tokens, _ in samples]),
            supervised=join([supervised for _, supervised in samples]),
            spans=tuple(pairwise([0, *ends])),
            seeds=tuple(seeds or range(len(samples))),
        )

    def uniform(self, width: int) -> Tensor:
        """[T, width] random numbers that follow from each sample's seed, whatever batch or rank it lands in."""
        numbers = torch.zeros(len(self.tokens), width, device=self.tokens.device)
        for (start, end), seed in zip(self.spans, self.seeds, strict=True):
            numbers[start:end].uniform_(generator=torch.Generator(numbers.device).manual_seed(seed))
        return numbers

    def rows_predicting(self, distances: Sequence[int], share: float = 1.0) -> tuple[Tensor, Tensor]:
        """Select the token indices that have something to predict at one of K `distances` ahead.

        Returns the indices [R], and a mask [K, R] that is true where the token that far ahead is a reply token of the
        same sample. Only a random `share` of the indices is kept. R is padded by repeating the last index, masked out.
        """
        counted = torch.stack([F.pad(self.supervised & (self.positions >= far), (0, far))[far:] for far in distances])
        taken = counted.any(0) if share == 1 else counted.any(0) & (self.uniform(1)[:, 0] < share)
        rows = taken.nonzero()[:, 0]
        padding = -len(rows) % PAD_MULTIPLE if len(rows) else PAD_MULTIPLE
        filler = rows[-1:] if len(rows) else rows.new_zeros(1)
        return torch.cat([rows, filler.expand(padding)]), F.pad(counted[:, rows], (0, padding))

    def ahead(self, rows: Tensor, distances: Sequence[int]) -> Tensor:
        """The indices [K, R] that lie `distances` ahead of `rows`. Those past the end are clamped and carry no loss."""
        return (rows + torch.tensor(distances, device=rows.device)[:, None]).clamp(max=len(self.tokens) - 1)
