"""Following one reply through its grammar, and below its last token along the paths of a draft tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drafthead.inference.grammar import Grammar, failure_of
from drafthead.runtime.sequences import common_prefix_length

Path = tuple[int, ...]  # the tokens from a tree's root to one of its nodes, without the root


class TokenMask(NamedTuple):
    """The tokens that a grammar allows at one place."""

    allowed: np.ndarray  # [V] bool
    size: int  # how many they are
    failure: str | None = None  # why there are none

    @property
    def forced(self) -> int | None:
        return int(self.allowed.argmax()) if self.size == 1 else None


class GrammarMatcher:
    """llguidance's matcher is rolled back and forth between the paths, since a copy costs more the longer the reply."""

    def __init__(self, grammar: Grammar, reply: Sequence[int], vocab_size: int) -> None:
        """`reply` is the sequence's own list, and the matcher follows it as it grows."""
        self.vocabulary, self._reply, self._vocab_size = grammar.vocabulary, reply, vocab_size
        self._start, self._matcher = grammar.start, grammar.start.deep_copy()
        self._ends = list(self.vocabulary.end_tokens)
        self._committed = 0  # how much of the reply has been read
        self._path: Path = ()  # what the matcher has consumed after that
        self._masks: dict[Path, TokenMask] = {}
        self._final: TokenMask | None = None  # the mask of every path, once the reply has ended or failed

    def mask(self, path: Path = ()) -> TokenMask:
        """Each token of `path` must be allowed where it stands."""
        if self._committed < len(self._reply):
            self._commit(tuple(self._reply[self._committed :]))
        if path not in self._masks:
            self._masks[path] = self._final or self._compute(path)
        return self._masks[path]

    def _commit(self, tokens: Path) -> None:
        count = len(tokens)
        if not self._final and self._has_end(tokens):
            self._final = self._only_end_tokens()
        elif not self._final:
            self._move_to(tokens)
            if self._matcher.is_error():  # a reply that another engine wrote may leave the grammar
                self._final = self._nothing()
        self._committed, self._path = self._committed + count, ()
        self._masks = {path[count:]: mask for path, mask in self._masks.items() if path[:count] == tokens}

    def _compute(self, path: Path) -> TokenMask:
        if self._has_end(path):
            return self._only_end_tokens()
        self._move_to(path)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():  # this is final for llguidance, but a draft that is never accepted must not harm
            mask, self._matcher, self._path = self._nothing(), self._start.deep_copy(), ()
            self._matcher.consume_tokens(list(self._reply[: self._committed]))
            return mask
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)  # it pads with zeros
        if any(allowed[token] for token in self._ends):  # one that is ordinary text would also fit inside a string
            allowed[self._ends] = self._matcher.is_accepting()
        return TokenMask(allowed, int(np.count_nonzero(allowed)))

    def _move_to(self, path: Path) -> None:
        common = common_prefix_length(self._path, path)
        if common < len(self._path):
            self._matcher.rollback(len(self._path) - common)
        if common < len(path):
            self._matcher.consume_tokens(list(path[common:]))
        self._path = path

    def _only_end_tokens(self) -> TokenMask:
        """A request that ignores end tokens gets nothing else after the first."""
        allowed = np.zeros(self._vocab_size, bool)
        allowed[self._ends] = True
        return TokenMask(allowed, len(self._ends))

    def _nothing(self) -> TokenMask:
        return TokenMask(np.zeros(self._vocab_size, bool), 0, failure_of(self._matcher))

    def _has_end(self, tokens: Path) -> bool:
        return not self.vocabulary.end_tokens.isdisjoint(tokens)
