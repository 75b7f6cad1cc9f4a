"""Prompt lookup: where the last few tokens came before, propose what followed them there."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.tree_builder import LEAST_CHANCE, PathTree
from drafthead.model.tree import DraftTree, Node

INDEXED_LENGTHS = (4, 2, 1)
_LONGEST_MATCH = 32


class Match(NamedTuple):
    text: list[int]
    end: int  # where the text goes on after the match
    length: int


def continuation_odds(matched: int, temperature: float) -> float:
    """The odds that a match of this many tokens goes on for one more. Fitted on the default run's replies."""
    return (matched - 0.5) / (1.6 + 0.7 * temperature)


class MatchIndex:
    """Keeps only the `recent` latest places of each n-gram, so that a look-up's work does not grow with the text."""

    def __init__(self, recent: int) -> None:
        self._recent = recent
        self._places: dict[tuple[int, ...], list[tuple[list[int], int]]] = {}

    def add(self, text: list[int], start: int) -> None:
        """Index what comes before each token from `start` on. The text may grow later."""
        for end in range(start, len(text)):
            place = (text, end)
            for ending in _endings(text, end):
                places = self._places.setdefault(ending, [])
                places.append(place)
                del places[: -self._recent]

    def remove(self, text: list[int]) -> None:
        for ending in {ending for end in range(len(text)) for ending in _endings(text, end)}:
            if places := [place for place in self._places.pop(ending, ()) if place[0] is not text]:
                self._places[ending] = places

    def find(self, context: Sequence[int]) -> list[Match]:
        """The longest n-gram's places first, and the latest first among them."""
        places = {
            (id(text), end): text
            for ending in _endings(context, len(context))
            for text, end in reversed(self._places.get(ending, ()))
        }
        return [Match(text, end, _match_length(text, end, context)) for (_, end), text in places.items()]

    def __len__(self) -> int:
        return sum(map(len, self._places.values()))


class GrowingText:
    """One request's prompt and reply so far."""

    def __init__(self, first: int, recent: int) -> None:
        self.tokens, self.index = [first], MatchIndex(recent)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.index.add(self.tokens, len(self.tokens) - len(tokens))

    def copied(self, match: Match, step: int) -> int | None:
        """The token `step` places into a match's continuation; None past the end of another text."""
        if match.text is self.tokens:  # a copy that reaches the present goes on with what it has just copied
            return match.text[match.end + step % (len(match.text) - match.end)]
        return match.text[match.end + step] if match.end + step < len(match.text) else None


def _endings(text: Sequence[int], end: int) -> Iterator[tuple[int, ...]]:
    return (tuple(text[end - length : end]) for length in INDEXED_LENGTHS if length <= end)


def _match_length(text: Sequence[int], end: int, context: Sequence[int]) -> int:
    most = min(end, len(context), _LONGEST_MATCH)
    return next((back for back in range(most) if text[end - 1 - back] != context[-1 - back]), most)


class NgramDrafter:
    layers: Collection[int] = ()
    recent_places = 4

    def __init__(self) -> None:
        self._texts: dict[int, GrowingText] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        for slot, run in zip(commit.slots, commit.runs, strict=True):
            self._texts.setdefault(slot, GrowingText(run[0], self.recent_places)).extend(run[1:])

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree([self._look_up(draft_request) for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def _look_up(self, draft_request: DraftRequest) -> list[Node]:
        text, tree = self._texts[draft_request.slot], PathTree(draft_request.root)
        for match in text.index.find(text.tokens):
            node, chance = 0, 1.0
            for step in range(draft_request.tree_config.depth):
                odds, token = (
                    continuation_odds(match.length + step, draft_request.sampling_params.temperature),
                    text.copied(match, step),
                )
                chance *= odds / (1 + odds)
                if token is None or (chance < LEAST_CHANCE and not draft_request.tree_config.chain):
                    break
                node = tree.offer(node, token, chance)
        return tree.best(draft_request.tree_config)
