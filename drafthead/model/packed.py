"""Sequence packing: the samples of a training batch, concatenated into one sequence of T tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

PAD_MULTIPLE = 64  # lengths are padded to a multiple of this, because oneDNN compiles a kernel for each shape


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait. An ordinary copy to a GPU first waits for all the kernels that are queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class PackedBatch:
    """Whatever decides a shape is worked out on the host, so that training never reads from the device."""

    tokens: Tensor  # [T]
    host_tokens: Tensor  # the same, on the host
    positions: Tensor  # [T]: restarts at 0 with each sample, and is 0 on padding
    host_positions: Tensor  # the same, on the host
    supervised: Tensor  # [T] bool, on the host: the loss mask, which is true on reply tokens
    spans: tuple[tuple[int, int], ...]  # each sample's start and end; padding follows the last
    seeds: tuple[int, ...]  # by sample

    @classmethod
    def of(
        cls, samples: Sequence[tuple[Tensor, Tensor]], length: int, device: torch.device, seeds: Sequence[int] = ()
    ) -> Self:
        """Pack (tokens, supervised) pairs of host tensors into exactly `length` tokens."""
        ends = list(accumulate(len(tokens) for tokens, _ in samples))

        def join(parts: Sequence[Tensor]) -> Tensor:
            return F.pad(torch.cat(list(parts)), (0, length - ends[-1]))

        positions = join([torch.arange(len(tokens)) for tokens, _ in samples])
        joined = join([tokens.long() for tokens, _ in samples])
        return cls(
            tokens=to_device(joined, device),
            host_tokens=joined,
            positions=to_device(positions, device),
            host_positions=positions,
            supervised=join([supervised for _, supervised in samples]),
            spans=tuple(pairwise([0, *ends])),
            seeds=tuple(seeds or range(len(samples))),
        )

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def lengths(self) -> list[int]:
        """The length of each sample, and then that of the padding if there is any. They add up to T."""
        padding = len(self.tokens) - self.spans[-1][1]
        return [end - start for start, end in self.spans] + [padding] * bool(padding)

    def uniform(self, width: int, device: torch.device) -> Tensor:
        """[T, width] random numbers that follow from each sample's seed, whatever batch or rank it lands in."""
        numbers = torch.zeros(len(self.tokens), width, device=device)
        for (start, end), seed in zip(self.spans, self.seeds, strict=True):
            numbers[start:end].uniform_(generator=torch.Generator(device).manual_seed(seed))
        return numbers

    def rows_predicting(
        self, distances: Sequence[int], share: float = 1.0, without: float = 0.0, multiple: int = PAD_MULTIPLE
    ) -> tuple[Tensor, Tensor]:
        """Select the token indices that have something to predict at one of K `distances` ahead, on the host.

        Returns the indices [R], and a mask [K, R] that is true where the token that far ahead is a reply token of the
        same sample. Only a random `share` of the indices is kept, less those that a share of `without` would keep.
        R is padded to a `multiple` by repeating the last index, masked out.
        """
        supervised, positions = self.supervised, self.host_positions
        counted = torch.stack([F.pad(supervised & (positions >= far), (0, far))[far:] for far in distances])
        taken = counted.any(0)
        if share < 1 or without:
            draws = self.uniform(1, counted.device)[:, 0]
            taken &= (draws >= without) & (draws < share)
        rows = taken.nonzero()[:, 0]
        padding = -len(rows) % multiple if len(rows) else multiple
        filler = rows[-1:] if len(rows) else rows.new_zeros(1)
        return torch.cat([rows, filler.expand(padding)]), F.pad(counted[:, rows], (0, padding))

    def ahead(self, rows: Tensor, distances: Sequence[int]) -> Tensor:
        """The indices [K, R] that lie `distances` ahead of `rows`. Those past the end are clamped and carry no loss."""
        return (rows + torch.tensor(distances)[:, None]).clamp(max=len(self.tokens) - 1)
