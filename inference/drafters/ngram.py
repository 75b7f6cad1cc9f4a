"""Prompt lookup: where the last few tokens came before, propose what followed them there."""

from collections.abc import Collection, Sequence

from drafthead.inference.drafters.base import Commit, Stem
from drafthead.inference.drafters.paths import PathTree
from drafthead.model.tree import DraftTree, Node

_INDEXED_LENGTHS = (4, 2, 1)
_RECENT_MATCHES = 4  # of each length, so that a round's work does not grow with the text
_LONGEST_MATCH = 32
_LEAST_CHANCE = 0.02  # a less likely node would cost a CPU more than it brings


def continuation_chance(matched: int) -> float:
    """How often a match of this many tokens goes on for one more."""
    return matched / (matched + 3.0)


def match_length(text: Sequence[int], end: int, context: Sequence[int]) -> int:
    """How many tokens just before `text[end]` equal the last ones of `context`."""
    most = min(end, len(context), _LONGEST_MATCH)
    return next((back for back in range(most) if text[end - 1 - back] != context[-1 - back]), most)


class _Text:
    def __init__(self, first: int) -> None:
        self.tokens = [first]
        self._followers: dict[tuple[int, ...], list[int]] = {}  # where a token follows each n-gram

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for ending in self._endings():
                self._followers.setdefault(ending, []).append(len(self.tokens))
            self.tokens.append(token)

    def matches(self) -> list[int]:
        """Where the text went on after an ending like its present one, latest first."""
        recent = {at for ending in self._endings() for at in self._followers.get(ending, [])[-_RECENT_MATCHES:]}
        return sorted(recent, reverse=True)

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-length:]) for length in _INDEXED_LENGTHS if length <= len(self.tokens)]


class NgramDrafter:
    layers: Collection[int] = ()

    def __init__(self) -> None:
        self._texts: dict[int, _Text] = {}

    def observe(self, commit: Commit) -> None:
        for slot, run in zip(commit.slots, commit.runs, strict=True):
            self._texts.setdefault(slot, _Text(run[0])).extend(run[1:])

    def propose(self, stems: Sequence[Stem]) -> DraftTree:
        return DraftTree.from_nodes([self._look_up(stem) for stem in stems])

    def release(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def _look_up(self, stem: Stem) -> list[Node]:
        text, tree = self._texts[stem.slot], PathTree(stem.root)
        for start in text.matches():
            matched, node, chance = match_length(text.tokens, start, text.tokens), 0, 1.0
            for step in range(stem.budget.depth):
                chance *= continuation_chance(matched + step)
                if chance < _LEAST_CHANCE and not stem.budget.chain:
                    break
                # A copy that reaches the present goes on with what it has just copied.
                node = tree.child(node, text.tokens[start + step % (len(text.tokens) - start)])
                tree.chances[node] = max(tree.chances[node], chance)
        return tree.best(stem.budget)
