"""Text that a drafter has not seen yet. While nothing is drafted, a head or a draft model need not run at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, Drafter
from drafthead.inference.drafters.merged import members
from drafthead.model.cache import KVCache

_TOKENS_PER_PASS = 1024


def caches_of(drafter: Drafter) -> list[KVCache]:
    """A drafter that has one calls it `cache`."""
    return [cache for member in members(drafter) if isinstance(cache := getattr(member, "cache", None), KVCache)]


@dataclass
class _Unseen:
    run: list[int]
    states: list[Tensor] = field(default_factory=list)  # each [tokens, layers, H]


class DeferredPrefill:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._layers = drafter, tuple(drafter.layers)
        self._runs_a_model = bool(caches_of(drafter))  # the others observe at next to no cost
        self.unseen: dict[int, _Unseen] = {}  # by slot

    def put_off(self, commit: AcceptedTokens) -> None:
        if not self._runs_a_model:
            self._drafter.observe(commit)
            return
        states = torch.stack([commit.features[layer] for layer in self._layers], dim=2) if self._layers else None
        for row, (slot, run) in enumerate(zip(commit.slots, commit.runs, strict=True)):
            unseen = self.unseen.setdefault(slot, _Unseen([run[0]]))
            unseen.run += run[1:]
            if states is not None:
                unseen.states.append(states[row, : len(run) - 1].clone())  # a view would keep the whole batch's

    def catch_up(self, slots: Sequence[int], most: float = math.inf) -> bool:
        """Show the drafter up to `most` tokens that it missed of `slots`. Returns whether that was all."""
        for slot in slots:
            while slot in self.unseen:
                if most < 1:
                    return False
                most -= self._show(slot, int(min(most, _TOKENS_PER_PASS)))
        return True

    def _show(self, slot: int, most: int) -> int:
        unseen = self.unseen.pop(slot)
        count = min(most, len(unseen.run) - 1)
        states = [torch.cat(unseen.states)] if unseen.states else []
        features = {layer: states[0][None, :count, at] for at, layer in enumerate(self._layers)}
        self._drafter.observe(AcceptedTokens([slot], [unseen.run[: count + 1]], features))
        if count < len(unseen.run) - 1:
            self.unseen[slot] = _Unseen(unseen.run[count:], [each[count:] for each in states])
        return count

    def release(self, slot: int) -> None:
        self.unseen.pop(slot, None)
        self._drafter.release(slot)
