"""Seeded sampling that no drafter can influence, by the Gumbel-max trick.

The token at a position is the argmax of the logits plus Gumbel noise, and the noise is a hash of the seed, the position
and the token id. That is an exact draw from the distribution. Whoever has the seed can repeat it: the verifier in any
round, and a drafter that wants to guess the sample.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from drafthead.inference.options import SamplingParams
from drafthead.kernels.sampling import add_noise, filter_floors, scaled
from drafthead.model.graphs import Arrays, upload

_NO_FILTERS = (0, 1.0, -math.inf)
_MAX_TOP_K = 2**24  # it is larger than any vocabulary, and exact in float32


def sampling_arrays(sampling_params: Sequence[SamplingParams], positions: Sequence[int], steps: int = 1) -> Arrays:
    """The fields of a `SamplingBatch`, for `steps` positions from each of `positions` on. Unused ones are left out."""
    if not any(params.temperature for params in sampling_params):
        return {}
    keys = [
        _key(params.seed, position + step) if params.temperature else bytes(8)
        for params, position in zip(sampling_params, positions, strict=True)
        for step in range(steps)
    ]
    arrays = {
        "temperatures": np.array([params.temperature for params in sampling_params], np.float32),
        "keys": np.frombuffer(bytearray().join(keys), "<i4").reshape(-1, steps, 2),
    }
    filters = list(map(_filters, sampling_params))
    return arrays if set(filters) == {_NO_FILTERS} else arrays | {"filters": np.array(filters, np.float32)}


def _filters(params: SamplingParams) -> tuple[int, float, float]:
    if not params.temperature:
        return _NO_FILTERS
    min_p_offset = params.temperature * math.log(params.min_p) if params.min_p else -math.inf
    return min(params.top_k, _MAX_TOP_K), params.top_p, min_p_offset


@lru_cache(maxsize=4096)  # each round asks again for most of the last one's positions
def _key(seed: int, position: int) -> bytes:
    """The noise comes from a hash, because a torch.Generator differs by device and drops half of a seed on a CPU."""
    return hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()


class SamplingBatch(NamedTuple):
    """The sampling parameters of B sequences as tensors, so that one CUDA graph serves any. All are None if greedy."""

    temperatures: Tensor | None = None  # [B]
    keys: Tensor | None = None  # [B, steps, 2]: the noise of each position
    filters: Tensor | None = None  # [B, 3], as `filter_floors` takes them

    @classmethod
    def of(cls, sampling_params: Sequence[SamplingParams], positions: Sequence[int], device: torch.device) -> Self:
        (fields,) = upload([sampling_arrays(sampling_params, positions)], device)
        return cls(**fields)

    def at(self, steps: Tensor) -> "SamplingBatch":
        """The batch of B * N rows whose first positions are these [B, N] steps."""
        if self.keys is None:
            return self
        keys = self.keys.gather(1, steps[..., None].expand(-1, -1, 2)).view(-1, 1, 2)
        return SamplingBatch(
            _repeated(self.temperatures, steps.shape[1]), keys, _repeated(self.filters, steps.shape[1])
        )

    def from_step(self, step: int) -> "SamplingBatch":
        return self if self.keys is None else self._replace(keys=self.keys[:, step:])

    def perturb(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Turn [B, N, D] logits into float32 scores whose argmax is the sample. `token_ids` [D] are the target's ids.

        The N distributions of a batch row are all for one position, so they share its noise.
        """
        logits = logits.float()
        if self.temperatures is None or self.keys is None:
            return logits
        return add_noise(logits, self.temperatures, self.keys[:, 0], token_ids, self._floors(logits))

    def warp(self, logits: Tensor) -> Tensor:
        """Apply the temperature and the filters to [B, V] logits, like transformers' logits warpers.

        Their softmax gives the probabilities with which the argmax of `perturb` picks each token.
        """
        logits = logits.float()
        if (floors := self._floors(logits[:, None])) is not None:
            logits = logits.masked_fill(logits < floors, -math.inf)
        return scaled(logits, logits.new_zeros(len(logits)) if self.temperatures is None else self.temperatures)

    def _floors(self, logits: Tensor) -> Tensor | None:
        """[B, N]. Tokens that tie at a cut-off are all kept."""
        temperatures, filters = (_repeated(each, logits.shape[1]) for each in (self.temperatures, self.filters))
        if temperatures is None or filters is None:
            return None
        return filter_floors(logits.flatten(0, 1), temperatures, filters).view(logits.shape[:2])


def _repeated(rows: Tensor | None, count: int) -> Tensor | None:
    return None if rows is None else rows[:, None].expand(-1, count, *rows.shape[1:]).flatten(0, 1)


def warp(logits: Tensor, params: SamplingParams) -> Tensor:
    """`SamplingBatch.warp` for the [V] logits of one request."""
    return SamplingBatch.of([params], [0], logits.device).warp(logits[None])[0]
