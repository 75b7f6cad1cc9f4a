"""Prompt lookup: where the last few tokens came before, propose what followed them there."""

from collections.abc import Collection, Sequence

from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.matching import GrowingText, continuation_odds
from drafthead.inference.drafters.paths import LEAST_CHANCE, PathTree
from drafthead.model.tree import DraftTree, Node


class NgramDrafter:
    layers: Collection[int] = ()
    recent_places = 4

    def __init__(self) -> None:
        self._texts: dict[int, GrowingText] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        for slot, run in zip(commit.slots, commit.runs, strict=True):
            self._texts.setdefault(slot, GrowingText(run[0], self.recent_places)).extend(run[1:])

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree([self._look_up(stem) for stem in stems])

    def release(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def _look_up(self, stem: DraftRequest) -> list[Node]:
        text, tree = self._texts[stem.slot], PathTree(stem.root)
        for match in text.index.find(text.tokens):
            node, chance = 0, 1.0
            for step in range(stem.budget.depth):
                odds, token = (
                    continuation_odds(match.length + step, stem.sampling.temperature),
                    text.copied(match, step),
                )
                chance *= odds / (1 + odds)
                if token is None or (chance < LEAST_CHANCE and not stem.budget.chain):
                    break
                node = tree.offer(node, token, chance)
        return tree.best(stem.budget)
