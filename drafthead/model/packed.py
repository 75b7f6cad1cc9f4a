"""Training samples laid end to end in one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [T]
    positions: Tensor  # [T]: restarts at 0 with each sample, and is 0 on padding
    supervised: Tensor  # [T] bool: reply tokens
    spans: tuple[tuple[int, int], ...]  # each sample's start and end; padding follows the last

    @classmethod
    def of(cls, samples: Sequence[tuple[Tensor, Tensor]], length: int, device: torch.device) -> Self:
        """Pack (tokens, supervised) pairs into exactly `length` tokens."""
        ends = list(accumulate(len(tokens) for tokens, _ in samples))

        def join(parts: Sequence[Tensor]) -> Tensor:
            return F.pad(torch.cat(list(parts)), (0, length - ends[-1])).to(device)

        return cls(
            tokens=join([tokens.long() for tokens, _ in samples]),
            positions=join([torch.arange(len(tokens)) for tokens, _ in samples]),
            supervised=join([supervised for _, supervised in samples]),
            spans=tuple(pairwise([0, *ends])),
        )

    def supervised_ahead(self, distance: int) -> Tensor:
        """[T] bool: the token `distance` places on is a reply token of this row's own sample."""
        reaches_back = self.supervised & (self.positions >= distance)
        return F.pad(reaches_back, (0, distance))[distance:]

    def ahead(self, rows: Tensor, distance: int) -> Tensor:
        """Indices `distance` places on. Those past the end are clamped; they never count in a loss."""
        return (rows + distance).clamp(max=len(self.tokens) - 1)
