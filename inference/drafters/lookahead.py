"""Lookahead decoding (Fu et al., arXiv 2402.02057): the target drafts for itself, by Jacobi iteration.

Every tree carries a grid of guessed tokens. Cell (r, c) stands r + c positions after the root, which is cell (0, 0),
and it attends to row 0 up to column c and then to its own column. With the target's token after the last row, each
column forms an n-gram, which goes into a pool. Those tokens then become the grid's last row, and its first row is
dropped. The drafts are the pooled n-grams that start with the root.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.model.tree import DraftTree, Node

_WINDOW, _NGRAM, _POOLED_PER_TOKEN = 5, 4, 5  # the paper's W, N and G
_GRID_DEPTH = (_NGRAM - 2) + (_WINDOW - 1)  # of the last cell
# The newest n-gram's first draft gets this probability, which decays with each further token and each older n-gram.
_FIRST_PROBABILITY, _DECAY_PER_TOKEN, _DECAY_PER_AGE = 0.3, 0.45, 0.6


@dataclass
class _JacobiState:
    prompt_end: list[int] = field(default_factory=list)  # the tokens that fill the first grid
    grid: list[list[int]] = field(default_factory=list)
    # By an n-gram's first token, the rest of it. Each inner dict is an ordered set, with the oldest first.
    pool: dict[int, dict[tuple[int, ...], None]] = field(default_factory=dict)

    def add_to_pool(self, ngram: Sequence[int]) -> None:
        pooled, rest = self.pool.setdefault(ngram[0], {}), tuple(ngram[1:])
        pooled.pop(rest, None)
        pooled[rest] = None
        if len(pooled) > _POOLED_PER_TOKEN:
            del pooled[next(iter(pooled))]


class LookaheadDrafter(Drafter):
    max_guesses = _WINDOW * (_NGRAM - 1) - 1  # the grid without the root
    replayable = False  # a recording does not hold the target's tokens after the guesses
    copies_text = True

    def __init__(self) -> None:
        self._states: dict[int, _JacobiState] = {}

    def observe(self, accepted: AcceptedTokens) -> None:
        for row, (slot, span) in enumerate(zip(accepted.slots, accepted.spans, strict=True)):
            state = self._states.setdefault(slot, _JacobiState())
            if accepted.guessed and accepted.guessed[row]:
                new_row = list(accepted.guessed[row][-_WINDOW:])
                for column in zip(*state.grid, new_row, strict=True):
                    state.add_to_pool(column)
                state.grid = [*state.grid[1:], new_row]
            elif not state.grid:  # this is still the prompt, whose n-grams start the pool
                text = [*state.prompt_end[:-1], *span]
                for start in range(len(text) - _NGRAM + 1):
                    state.add_to_pool(text[start : start + _NGRAM])
                state.prompt_end = text[-_WINDOW * _NGRAM :]

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree([self._draft(draft_request) for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        self._states.pop(slot, None)

    def _draft(self, draft_request: DraftRequest) -> list[Node]:
        state, tree = self._states[draft_request.slot], PathTree(draft_request.root)
        for age, rest in enumerate(reversed(state.pool.get(draft_request.root, {}))):
            node = 0
            for step, token in enumerate(rest):
                node = tree.add(node, token, _FIRST_PROBABILITY * _DECAY_PER_AGE**age * _DECAY_PER_TOKEN**step)
        nodes = tree.best_nodes(draft_request.tree_config)
        if draft_request.tree_config.nodes and draft_request.guess_depth >= _GRID_DEPTH:
            _append_grid(nodes, state)
        return nodes


def _append_grid(nodes: list[Node], state: _JacobiState) -> None:
    """Add the grid as guesses. Row 0 is a chain below the root, and each later cell is a child of the one above."""
    if not state.grid:
        filler = state.prompt_end * _WINDOW * _NGRAM
        state.grid = [filler[row * _WINDOW : (row + 1) * _WINDOW] for row in range(_NGRAM - 1)]
    state.grid[0][0] = nodes[0].token
    above = [0]
    for token in state.grid[0][1:]:
        nodes.append(Node(token, above[-1], is_draft=False))
        above.append(len(nodes) - 1)
    for row in state.grid[1:]:
        nodes += [Node(token, parent, is_draft=False) for token, parent in zip(row, above, strict=True)]
        above = list(range(len(nodes) - _WINDOW, len(nodes)))
