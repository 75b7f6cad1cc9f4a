"""Lookahead (Fu et al., arXiv 2402.02057): the target drafts for itself, by Jacobi iteration beside each tree.

A grid of guesses rides along in every pass. Cell (r, c) stands r + c places after the root, which is cell (0, 0),
and sees row 0 up to its column, then its own column. The target's choice below the last row makes each column an
n-gram for the pool, and becomes the grid's new last row. Pooled n-grams that start with the root are the candidates.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.tree_builder import PathTree
from drafthead.model.tree import DraftTree, Node

WINDOW, NGRAM, POOLED_PER_TOKEN = 5, 4, 5
GUESSES = WINDOW * (NGRAM - 1) - 1  # the grid, less the root
_FIRST_CHANCE, _NEXT_CHANCE, _PER_AGE = 0.3, 0.45, 0.6


@dataclass
class _State:
    recent: list[int] = field(default_factory=list)  # the end of the text
    grid: list[list[int]] = field(default_factory=list)
    pool: dict[int, dict[tuple[int, ...], None]] = field(default_factory=dict)  # by first token, oldest first

    def remember(self, ngram: Sequence[int]) -> None:
        pooled, rest = self.pool.setdefault(ngram[0], {}), tuple(ngram[1:])
        pooled.pop(rest, None)
        pooled[rest] = None
        if len(pooled) > POOLED_PER_TOKEN:
            del pooled[next(iter(pooled))]


class LookaheadDrafter:
    layers: Collection[int] = ()

    def __init__(self) -> None:
        self._states: dict[int, _State] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        for row, (slot, run) in enumerate(zip(commit.slots, commit.runs, strict=True)):
            state = self._states.setdefault(slot, _State())
            if commit.guessed and commit.guessed[row]:
                new_row = list(commit.guessed[row][-WINDOW:])
                for column in zip(*state.grid, new_row, strict=True):
                    state.remember(column)
                state.grid = [*state.grid[1:], new_row]
            elif not state.grid:  # still the prompt, whose n-grams start the pool
                text = [*state.recent[:-1], *run]
                for start in range(len(text) - NGRAM + 1):
                    state.remember(text[start : start + NGRAM])
                state.recent = text[-WINDOW * NGRAM :]

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree([self._tree(draft_request) for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        self._states.pop(slot, None)

    def _tree(self, draft_request: DraftRequest) -> list[Node]:
        state, tree = self._states[draft_request.slot], PathTree(draft_request.root)
        for age, rest in enumerate(reversed(state.pool.get(draft_request.root, {}))):
            node = 0
            for step, token in enumerate(rest):
                node = tree.offer(node, token, _FIRST_CHANCE * _PER_AGE**age * _NEXT_CHANCE**step)
        nodes = tree.best(draft_request.tree_config)
        if draft_request.tree_config.nodes and draft_request.guess_depth >= WINDOW + NGRAM - 3:
            _add_grid(nodes, state)
        return nodes


def _add_grid(nodes: list[Node], state: _State) -> None:
    if not state.grid:
        filler = state.recent * WINDOW * NGRAM
        state.grid = [filler[row * WINDOW : (row + 1) * WINDOW] for row in range(NGRAM - 1)]
    state.grid[0][0] = nodes[0].token
    above = [0]
    for token in state.grid[0][1:]:
        nodes.append(Node(token, above[-1], candidate=False))
        above.append(len(nodes) - 1)
    for row in state.grid[1:]:
        nodes += [Node(token, parent, candidate=False) for token, parent in zip(row, above, strict=True)]
        above = list(range(len(nodes) - WINDOW, len(nodes)))
