"""Suffix decoding (Oliaro et al., arXiv 2411.04975): propose what most often followed the sequence's last tokens.

It searches the sequence's own text, as prompt lookup does, and also the replies to earlier requests.
"""

from collections import deque
from typing import Self

from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.ngram import (
    MIN_PROBABILITY,
    NGRAM_LENGTHS,
    Match,
    NgramDrafter,
    NgramIndex,
    continuation_odds,
)
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.model.tree import Node
from drafthead.runtime.hashing import digest

_MAX_REMEMBERED_TOKENS = 100_000
# A match in another reply continues with about a third of the odds of a match in the sequence's own text.
_EARLIER_REPLY_WEIGHT = 1 / 3


class SuffixDrafter(NgramDrafter):
    """Remembers up to `capacity` tokens of finished replies, and forgets the oldest first.

    When `measuring`, it ignores earlier replies to the same prompt, from which it could copy the whole answer.
    """

    remembers_replies = True
    max_occurrences = 16

    def __init__(self, measuring: bool = False, capacity: int = _MAX_REMEMBERED_TOKENS) -> None:
        super().__init__()
        self._measuring, self._capacity = measuring, capacity
        self.reply_index = NgramIndex(self.max_occurrences)
        self._replies: deque[list[int]] = deque()
        self._remembered_tokens = 0
        self._prompts: dict[int, tuple[int, str]] = {}  # each prompt's length and hash, by slot
        self._prompt_hashes: dict[int, str] = {}  # by the `id` of a remembered reply

    @classmethod
    def create(cls, measuring: bool, share_replies: bool) -> Self:
        return cls(measuring, _MAX_REMEMBERED_TOKENS if share_replies else 0)

    def release(self, slot: int) -> None:
        if (prompt := self._prompts.pop(slot, None)) and self._capacity:
            prompt_length, prompt_hash = prompt
            # The prompt's last few tokens are kept too, so that the beginning of the reply can be matched.
            reply = self._texts[slot].tokens[max(prompt_length - max(NGRAM_LENGTHS), 0) :][-self._capacity :]
            self.reply_index.add(reply, 1)
            self._replies.append(reply)
            self._prompt_hashes[id(reply)] = prompt_hash
            self._remembered_tokens += len(reply)
        while self._remembered_tokens > self._capacity:
            oldest = self._replies.popleft()
            self.reply_index.remove(oldest)
            del self._prompt_hashes[id(oldest)]
            self._remembered_tokens -= len(oldest)
        super().release(slot)

    def _draft(self, draft_request: DraftRequest) -> list[Node]:
        slot, tree = draft_request.slot, PathTree(draft_request.root)
        tokens = self._texts[slot].tokens
        if slot not in self._prompts:
            self._prompts[slot] = draft_request.position, digest(tokens[: draft_request.position])
        ignored = self._prompts[slot][1] if self._measuring else None
        own, earlier = (
            each.find(tokens, draft_request.min_match) for each in (self._texts[slot].index, self.reply_index)
        )
        if not (matches := own + [match for match in earlier if self._prompt_hashes[id(match.text)] != ignored]):
            return [Node(draft_request.root)]
        # The many short matches would outvote a long one, so frequencies are counted for several minimum lengths.
        longest = max(match.length for match in matches)
        shorter = (length for length in NGRAM_LENGTHS if draft_request.min_match <= length < longest)
        for min_length in sorted({longest, *shorter}, reverse=True):
            long_enough = [match for match in matches if match.length >= min_length]
            self._add_continuations(tree, long_enough, min_length, draft_request)
        return tree.best_nodes(draft_request.tree_config)

    def _add_continuations(
        self, tree: PathTree, matches: list[Match], min_length: int, draft_request: DraftRequest
    ) -> None:
        """Add each continuation with its frequency among `matches`, discounted where they are few or short."""
        text, tree_config = self._texts[draft_request.slot], draft_request.tree_config
        least = max(MIN_PROBABILITY, tree_config.min_probability / 2)
        level = [(0, 1.0, matches)]  # nodes, each with its probability and the matches that agree with its path
        for step in range(tree_config.depth):
            # This pseudo-count stands for the outcome that none of the matches continues.
            miss_weight = 1 / continuation_odds(max(min_length, 1) + step, draft_request.sampling_params.temperature)
            next_level = []
            for node, node_probability, agreeing in level:
                by_token: dict[int, list[Match]] = {}
                for match in agreeing:
                    if (token := text.continuation(match, step)) is not None:
                        by_token.setdefault(token, []).append(match)
                weights = {
                    token: sum(1.0 if match.text is text.tokens else _EARLIER_REPLY_WEIGHT for match in group)
                    for token, group in by_token.items()
                }
                total = sum(weights.values()) + miss_weight
                for token, group in by_token.items():
                    probability = node_probability * weights[token] / total
                    if probability >= least or tree_config.chain:
                        next_level.append((tree.add(node, token, probability), probability, group))
            if not (level := next_level):
                return
