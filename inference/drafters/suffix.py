"""Suffix decoding (Oliaro et al., arXiv 2411.04975): what most often followed this text's end, here or earlier."""

from collections import deque

from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.ngram import (
    INDEXED_LENGTHS,
    GrowingText,
    Match,
    MatchIndex,
    NgramDrafter,
    continuation_odds,
)
from drafthead.inference.drafters.tree_builder import LEAST_CHANCE, PathTree
from drafthead.model.tree import Node
from drafthead.runtime.hashing import digest

MAX_REMEMBERED_TOKENS = 100_000
# A match in another reply goes on with about a third of the odds of one in the request's own text.
_WEIGHT_OF_EARLIER_REPLIES = 1 / 3


class SuffixDrafter(NgramDrafter):
    """Remembers finished replies, the oldest giving way.

    When `measuring`, it does not draw on an earlier reply to the same prompt, which would replay the answer.
    """

    recent_places = 16

    def __init__(self, measuring: bool = False, capacity: int = MAX_REMEMBERED_TOKENS) -> None:
        super().__init__()
        self._measuring, self._capacity = measuring, capacity
        self.earlier = MatchIndex(self.recent_places)
        self._replies: deque[list[int]] = deque()
        self._remembered = 0
        self._prompts: dict[int, tuple[int, str]] = {}  # by slot: its length and its hash
        self._prompt_of: dict[int, str] = {}  # by the id of a remembered reply

    def keep_requests_apart(self) -> None:
        """Remember no reply: how fast a text is drafted would tell one client what another was told."""
        self._capacity = 0

    def release(self, slot: int) -> None:
        if (drafted_for := self._prompts.pop(slot, None)) and self._capacity:
            length, prompt = drafted_for
            # With the prompt's last few tokens, by which a reply's opening is found.
            reply = self._texts[slot].tokens[max(length - max(INDEXED_LENGTHS), 0) :][-self._capacity :]
            self.earlier.add(reply, 1)
            self._replies.append(reply)
            self._prompt_of[id(reply)] = prompt
            self._remembered += len(reply)
        while self._remembered > self._capacity:
            oldest = self._replies.popleft()
            self.earlier.remove(oldest)
            del self._prompt_of[id(oldest)]
            self._remembered -= len(oldest)
        super().release(slot)

    def _look_up(self, draft_request: DraftRequest) -> list[Node]:
        text, tree = self._texts[draft_request.slot], PathTree(draft_request.root)
        if draft_request.slot not in self._prompts:
            self._prompts[draft_request.slot] = draft_request.position, digest(text.tokens[: draft_request.position])
        forbidden = self._prompts[draft_request.slot][1] if self._measuring else None
        matches = text.index.find(text.tokens)
        matches += [match for match in self.earlier.find(text.tokens) if self._prompt_of[id(match.text)] != forbidden]
        # Short matches are many and would outvote a long one, so each length also gets a count of its own.
        longest = max((match.length for match in matches), default=0)
        for least in sorted({longest, *(length for length in INDEXED_LENGTHS if length < longest)}, reverse=True):
            _count(tree, text, [match for match in matches if match.length >= least], least, draft_request)
        return tree.best(draft_request.tree_config)


def _count(tree: PathTree, text: GrowingText, matches: list[Match], matched: int, draft_request: DraftRequest) -> None:
    """Offer each continuation at its frequency among `matches`, discounted where they are few or short."""
    level = [(0, 1.0, matches)]
    for step in range(draft_request.tree_config.depth):
        doubt, following = 1 / continuation_odds(max(matched, 1) + step, draft_request.sampling_params.temperature), []
        for node, chance, agreeing in level:
            groups: dict[int, list[Match]] = {}
            for match in agreeing:
                if (token := text.copied(match, step)) is not None:
                    groups.setdefault(token, []).append(match)
            weights = {
                token: sum(1.0 if match.text is text.tokens else _WEIGHT_OF_EARLIER_REPLIES for match in group)
                for token, group in groups.items()
            }
            total = sum(weights.values()) + doubt
            for token, group in groups.items():
                if (reached := chance * weights[token] / total) >= LEAST_CHANCE or draft_request.tree_config.chain:
                    following.append((tree.offer(node, token, reached), reached, group))
        if not (level := following):
            return
