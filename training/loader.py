"""A step's samples as the tensors that this rank trains on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drafthead.data.packing import Batch, load_batch, split_step
from drafthead.data.store import ReplyStore
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import RunError
from drafthead.runtime.hashing import derive_seed


@dataclass(frozen=True)
class BatchLoader:
    store: ReplyStore
    target: Target
    layers: Collection[int]
    ranks: Ranks
    seed: int
    tokens_at_once: int  # on one rank

    def rounds(self, step: Batch) -> list[list[Batch]]:
        return split_step(step, self.ranks.world_size, self.tokens_at_once)

    def reply_tokens(self, rounds: Sequence[Sequence[Batch]]) -> Tensor:
        """Those of all ranks."""
        read = (self.store.read(sample) for parts in rounds for sample in parts[self.ranks.rank])
        own = torch.cat([tokens[supervised] for tokens, supervised in read]).numpy()
        return torch.from_numpy(np.concatenate(self.ranks.all_gather(own)))

    def load(self, parts: Sequence[Batch], step: int) -> tuple[Packed, Features]:
        """A sharded target must read the same batch on all ranks of its group. Each then keeps its own part."""
        for rank in self.ranks.tp_ranks:
            loaded = self.whole(parts[rank], step)
            if rank == self.ranks.rank:
                own = loaded
        return own

    def whole(self, batch: Batch, step: int = 0) -> tuple[Packed, Features]:
        return load_batch(self.store, batch, self.target, self.layers, derive_seed(self.seed, "step", step))

    def check_features(self, step: Batch, note: str = "") -> None:
        loaded = (self.load(parts, 0)[1] for parts in self.rounds(step))
        finite = [bool(states.isfinite().all()) for features in loaded for states in features.values()]
        if not all(self.ranks.all_gather(all(finite))):
            raise RunError(
                "Training stopped: the target's hidden states are not finite, so the loss cannot be. "
                f"Use dtype=bfloat16 or dtype=float32. {note}".rstrip()
            )
