"""Text that a drafter has not seen yet. While nothing is drafted, a head or a draft model need not run at all."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafthead.inference.drafters.base import Commit, Drafter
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


class Backlog:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._layers = drafter, tuple(drafter.layers)
        self._runs_a_model = bool(caches_of(drafter))  # the others observe at next to no cost
        self.unseen: dict[int, _Unseen] = {}  # by slot

    def put_off(self, commit: Commit) -> None:
        if not self._runs_a_model:
            self._drafter.observe(commit)
            return
        states = torch.stack([commit.features[layer] for layer in self._layers], dim=2) if self._layers else None
        for row, (slot, run) in enumerate(zip(commit.slots, commit.runs, strict=True)):
            unseen = self.unseen.setdefault(slot, _Unseen([run[0]]))
            unseen.run += run[1:]
            if states is not None:
                unseen.states.append(states[row, : len(run) - 1].clone())  # a view would keep the whole batch's

    def catch_up(self, slot: int) -> None:
        if not (unseen := self.unseen.pop(slot, None)):
            return
        features = dict(zip(self._layers, torch.cat(unseen.states).unbind(1), strict=True)) if self._layers else {}
        for start in range(0, len(unseen.run) - 1, _TOKENS_PER_PASS):
            end = start + _TOKENS_PER_PASS
            chunk = {layer: states[None, start:end] for layer, states in features.items()}
            self._drafter.observe(Commit([slot], [unseen.run[start : end + 1]], chunk))

    def release(self, slot: int) -> None:
        self.unseen.pop(slot, None)
        self._drafter.release(slot)
