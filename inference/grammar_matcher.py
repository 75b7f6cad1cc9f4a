"""Following one reply through its grammar, and below its last token along the paths of a draft tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from drafthead.inference.grammar import Grammar, failure_of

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
    """Each path has a copy of llguidance's matcher. One that is rolled back may give the mask of another branch."""

    def __init__(self, grammar: Grammar, reply: Sequence[int], vocab_size: int) -> None:
        """`reply` is the sequence's own list, and the matcher follows it as it grows."""
        self.vocabulary, self._reply, self._vocab_size = grammar.vocabulary, reply, vocab_size
        self._matchers: dict[Path, LLMatcher] = {(): grammar.start.deep_copy()}
        self._ends = list(self.vocabulary.end_tokens)
        self._committed = 0  # how much of the reply has been read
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
            known = max((path for path in self._matchers if tokens[: len(path)] == path), key=len)
            matcher = self._matchers[known]
            if known != tokens:
                matcher.consume_tokens(list(tokens[len(known) :]))
            self._matchers = {(): matcher}
            if matcher.is_error():  # a reply that another engine wrote may leave the grammar
                self._final = self._nothing(matcher)
        self._committed += count
        self._masks = {path[count:]: mask for path, mask in self._masks.items() if path[:count] == tokens}

    def _compute(self, path: Path) -> TokenMask:
        if self._has_end(path):
            return self._only_end_tokens()
        matcher = self._matcher_after(path)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            return self._nothing(matcher)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)  # it pads with zeros
        if any(allowed[token] for token in self._ends):  # one that is ordinary text would also fit inside a string
            allowed[self._ends] = matcher.is_accepting()
        return TokenMask(allowed, int(np.count_nonzero(allowed)))

    def _matcher_after(self, path: Path) -> LLMatcher:
        if path not in self._matchers:
            self._matchers[path] = self._matcher_after(path[:-1]).deep_copy()
            self._matchers[path].consume_token(path[-1])
        return self._matchers[path]

    def _only_end_tokens(self) -> TokenMask:
        """A request that ignores end tokens gets nothing else after the first."""
        allowed = np.zeros(self._vocab_size, bool)
        allowed[self._ends] = True
        return TokenMask(allowed, len(self._ends))

    def _nothing(self, matcher: LLMatcher) -> TokenMask:
        return TokenMask(np.zeros(self._vocab_size, bool), 0, failure_of(matcher))

    def _has_end(self, tokens: Path) -> bool:
        return not self.vocabulary.end_tokens.isdisjoint(tokens)
