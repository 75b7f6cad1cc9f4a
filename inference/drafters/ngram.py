"""Prompt lookup: find where the sequence's last few tokens occurred before, and propose what followed them there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.model.tree import DraftTree, Node

NGRAM_LENGTHS = (4, 2, 1)
MIN_PROBABILITY = 0.02  # on a CPU, verifying a less likely node costs more time than it saves
_MAX_MATCH_LENGTH = 32


class Match(NamedTuple):
    """The `length` tokens before `text[end]` equal the last tokens of the sequence that is being drafted for."""

    text: list[int]
    end: int
    length: int


def continuation_odds(match_length: int, temperature: float) -> float:
    """The odds that a match of this length holds for one more token. They were fitted on the default run's replies."""
    return (match_length - 0.5) / (1.6 + 0.7 * temperature)


class NgramIndex:
    """Keeps only the latest occurrences of each n-gram, so that the cost of a lookup does not grow with the text."""

    def __init__(self, max_occurrences: int) -> None:
        self._max_occurrences = max_occurrences
        self._occurrences: dict[tuple[int, ...], list[tuple[list[int], int]]] = {}  # a text, and the n-gram's end in it

    def add(self, text: list[int], start: int) -> None:
        """Index the n-grams that precede each token from `start` on. The text is not copied, and may grow later."""
        for end in range(start, len(text)):
            occurrence = (text, end)
            for ngram in _ngrams_before(text, end):
                occurrences = self._occurrences.setdefault(ngram, [])
                occurrences.append(occurrence)
                del occurrences[: -self._max_occurrences]

    def remove(self, text: list[int]) -> None:
        for ngram in {ngram for end in range(len(text)) for ngram in _ngrams_before(text, end)}:
            if others := [occurrence for occurrence in self._occurrences.pop(ngram, ()) if occurrence[0] is not text]:
                self._occurrences[ngram] = others

    def find(self, context: Sequence[int], min_length: int = 1) -> list[Match]:
        """Match the end of `context`. Occurrences of the longest n-gram come first, and the latest first among them."""
        found = {
            (id(text), end): text
            for ngram in _ngrams_before(context, len(context))
            if len(ngram) >= min_length
            for text, end in reversed(self._occurrences.get(ngram, ()))
        }
        return [Match(text, end, _match_length(text, end, context)) for (_, end), text in found.items()]

    def __len__(self) -> int:
        return sum(map(len, self._occurrences.values()))


def _ngrams_before(text: Sequence[int], end: int) -> Iterator[tuple[int, ...]]:
    return (tuple(text[end - length : end]) for length in NGRAM_LENGTHS if length <= end)


def _match_length(text: Sequence[int], end: int, context: Sequence[int]) -> int:
    length, limit = 1, min(end, len(context), _MAX_MATCH_LENGTH)
    while length < limit and text[end - 1 - length] == context[-1 - length]:
        length += 1
    return length


class IndexedText:
    """One sequence's prompt and reply so far, with an index of their n-grams."""

    def __init__(self, first_token: int, max_occurrences: int) -> None:
        self.tokens, self.index = [first_token], NgramIndex(max_occurrences)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.index.add(self.tokens, len(self.tokens) - len(tokens))

    def continuation(self, match: Match, step: int) -> int | None:
        """The token `step` positions after a match, or None if that is past the end of another sequence's text."""
        if match.text is self.tokens:  # a copy that reaches the end of this text repeats what it has just copied
            return match.text[match.end + step % (len(match.text) - match.end)]
        return match.text[match.end + step] if match.end + step < len(match.text) else None


class NgramDrafter(Drafter):
    copies_text = True
    max_occurrences = 4

    def __init__(self) -> None:
        self._texts: dict[int, IndexedText] = {}

    def observe(self, accepted: AcceptedTokens) -> None:
        for slot, span in zip(accepted.slots, accepted.spans, strict=True):
            if slot not in self._texts:
                self._texts[slot] = IndexedText(span[0], self.max_occurrences)
            self._texts[slot].extend(span[1:])

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree([self._draft(draft_request) for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def _draft(self, draft_request: DraftRequest) -> list[Node]:
        text, tree = self._texts[draft_request.slot], PathTree(draft_request.root)
        tree_config, temperature = draft_request.tree_config, draft_request.sampling_params.temperature
        for match in text.index.find(text.tokens, draft_request.min_match):
            node, probability = 0, 1.0
            for step in range(tree_config.depth):
                odds, token = continuation_odds(match.length + step, temperature), text.continuation(match, step)
                probability *= odds / (1 + odds)
                if token is None or (probability < MIN_PROBABILITY and not tree_config.chain):
                    break
                node = tree.add(node, token, probability)
        return tree.best_nodes(tree_config)
