"""What a chain of any length accepts on a recorded reply, which is what a serving engine gets.

For most drafters a short chain is the beginning of a long one. So the longest is drafted once from every
position of the reply, and the rounds of each length follow by counting.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from drafthead.eval.sweep import Sweep
from drafthead.inference.drafters.base import DrafterWrapper, DraftRequest
from drafthead.inference.drafters.registry import DrafterChoice
from drafthead.inference.policy import FixedPolicy, TreeConfig, fixed_tree
from drafthead.inference.replay import Recording, Replay
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree

Counts = list[tuple[int, int]]  # rounds and drafted tokens, for each length from 1 up

_MOST_PIECES, _TOKENS_IN_A_BATCH = 8, 2048  # each piece of a reply reads the prompt again


class Reach(NamedTuple):
    """Of the longest chain from one position."""

    drafted: int
    right: int


def count_rounds(reaches: Sequence[Reach], length: int) -> tuple[int, int]:
    """Rounds and drafted tokens for chains of `length`. `reaches[i]` starts from the reply's token i."""
    root = rounds = drafted = 0
    while root < len(reaches):
        rounds, drafted = rounds + 1, drafted + min(reaches[root].drafted, length)
        root += min(reaches[root].right, length) + 1
    return rounds, drafted


class _Probe(DrafterWrapper):
    """Notes how far each chain is right and then withholds it, so that the engine visits every position."""

    def start(self, text: Sequence[int], longest: int) -> None:
        self._text, self._budget = text, fixed_tree(chain=longest)
        self.reaches: dict[int, Reach] = {}  # by the root's position

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        chains = super().propose([replace(stem, tree_config=self._budget) for stem in stems]).nodes
        for stem, (_, *chain) in zip(stems, chains, strict=True):
            pairs = zip(chain, self._text[stem.position + 1 :][: len(chain)], strict=False)
            right = sum(1 for _ in takewhile(lambda pair: pair[0].token == pair[1], pairs))
            self.reaches[stem.position] = Reach(len(chain), right)
        return DraftTree.of_roots([stem.root for stem in stems])


def chain_budgets(longest: int) -> list[TreeConfig]:
    return [fixed_tree(chain=length) for length in range(1, longest + 1)]


def chain_counter(choice: DrafterChoice, target: Target, longest: int) -> Callable[[Recording], Counts]:
    if choice.chains_nest:
        return _NestedChains(choice, target, longest).count
    sweep = Sweep(choice, target, chain_budgets(longest))
    return lambda recording: [(len(shapes), sum(nodes for nodes, _ in shapes)) for _, shapes in sweep.run(recording)]


class _NestedChains:
    """A reply is cut into pieces that share a batch, unless the drafter remembers whole replies."""

    def __init__(self, choice: DrafterChoice, target: Target, longest: int) -> None:
        self._probe, self._longest = _Probe(choice.build(target, measuring=True)), longest
        self._replay = Replay(target, self._probe, FixedPolicy(fixed_tree(chain=1)), _MOST_PIECES)
        self._most_pieces = 1 if choice.remembers_replies else _MOST_PIECES

    def count(self, recording: Recording) -> Counts:
        prompt, reply = recording.request.prompt, recording.tokens
        text, roots = [*prompt, *reply], len(reply) - 1
        pieces = min(max(_TOKENS_IN_A_BATCH // len(text), 1), self._most_pieces)
        size = max(-(-roots // pieces), 1)
        self._probe.start(text, self._longest)
        self._replay.replay([_piece(recording, start, size) for start in range(0, roots, size)])
        reaches = [self._probe.reaches[len(prompt) + root] for root in range(roots)]
        return [count_rounds(reaches, length) for length in range(1, self._longest + 1)]


def _piece(recording: Recording, start: int, roots: int) -> Recording:
    tokens = recording.tokens[start : start + roots + 1]
    prompt = [*recording.request.prompt, *recording.tokens[:start]]
    request = Request(prompt, len(tokens), recording.request.sampling_params, end_tokens=frozenset())
    return Recording(request, tokens, recording.features)
