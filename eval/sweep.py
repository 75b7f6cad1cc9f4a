"""Count the rounds that one recorded reply takes under many tree configs, or under chains of every length."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from drafthead.inference.drafters.base import Drafter, DrafterWrapper, DraftRequest
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, TreeConfig, fixed_tree, widest
from drafthead.inference.replay import Recording, Replay
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, depths_of

TreeShape = tuple[int, int]  # nodes, not counting the root, and depth

# Each sequence of a batch holds its own copy of the text, so a long one gets a smaller batch.
_SWEEP_BATCH_TOKENS, _CHAIN_BATCH_TOKENS = 16_384, 2048
_MAX_SEGMENTS = 8


class Rounds(NamedTuple):
    """The rounds of one reply under one tree config."""

    accepted: list[int]  # drafts accepted in each round
    shapes: list[TreeShape]  # of each round's tree


def tree_shapes(tree: DraftTree, tree_configs: Sequence[TreeConfig], drafter: Drafter) -> list[TreeShape]:
    """The shapes that decide what a round costs. In a CUDA graph those are the configs' own."""
    if drafter.fixed_shapes:
        return [(each.nodes, each.depth) for each in tree_configs]
    return [(len(nodes) - 1, max(depths_of(nodes))) for nodes in tree.nodes]


def chain_configs(longest: int) -> list[TreeConfig]:
    return [fixed_tree(chain=length) for length in range(1, longest + 1)]


class _TreePerSlot(DrafterWrapper):
    """Gives each sequence of a batch its own tree config, and notes the shapes of the trees that it gets."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter)
        self.tree_configs: list[TreeConfig] = []  # by slot; an engine numbers its sequences from 0 as they are added
        self.shapes: dict[int, list[TreeShape]] = {}  # by slot

    def draft(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        own = [replace(each, full_config=self.tree_configs[each.slot]) for each in draft_requests]
        tree = super().draft(own)
        for draft_request, shape in zip(own, tree_shapes(tree, [each.full_config for each in own], self), strict=True):
            self.shapes.setdefault(draft_request.slot, []).append(shape)
        return tree


class Sweep:
    """Runs a reply under all tree configs side by side: the configs, not different prompts, fill the batch."""

    def __init__(self, choice: DrafterChoice, target: Target, tree_configs: Sequence[TreeConfig]) -> None:
        # A drafter that remembers replies would see each one many times, so it is built anew for each config.
        groups = [[each] for each in tree_configs] if choice.remembers_replies else [tree_configs]
        engine_class = Replay if choice.replayable else Engine
        self._engines = []
        for group in groups:
            drafter = _TreePerSlot(choice.build(target, measuring=True))
            engine = engine_class(target, drafter, FixedPolicy(widest(group)), len(group))
            self._engines.append((engine, drafter, group))

    def run(self, recording: Recording) -> list[Rounds]:
        """The reply's rounds under each tree config. A drafter that cannot be replayed decodes the request live."""
        batch_size = max(_SWEEP_BATCH_TOKENS // (len(recording.request.prompt) + len(recording.tokens)), 1)
        rounds = []
        for engine, drafter, group in self._engines:
            for start in range(0, len(group), batch_size):
                batch = group[start : start + batch_size]
                drafter.tree_configs += batch
                if isinstance(engine, Replay):
                    sequences = engine.replay([recording] * len(batch))
                else:
                    sequences = engine.run([recording.request] * len(batch))
                rounds += [Rounds(each.accepted, drafter.shapes.pop(each.slot, [])) for each in sequences]
        return rounds


class ChainDraft(NamedTuple):
    """The longest chain that was drafted from one position of a reply."""

    drafted: int
    correct: int  # how many of its first tokens match the reply


def count_rounds(drafts: Sequence[ChainDraft], length: int) -> tuple[int, int]:
    """Rounds and drafted tokens for chains of `length`. `drafts[i]` has the reply's token i as its root."""
    root = rounds = drafted = 0
    while root < len(drafts):
        rounds, drafted = rounds + 1, drafted + min(drafts[root].drafted, length)
        root += min(drafts[root].correct, length) + 1
    return rounds, drafted


class _ChainProbe(DrafterWrapper):
    """Notes how far each chain is correct and then withholds it, so that the engine visits every position."""

    def start(self, text: Sequence[int]) -> None:
        self._text = text
        self.drafts: dict[int, ChainDraft] = {}  # by the root's position

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        chains = super().propose([replace(each, max_depth=math.inf) for each in draft_requests]).nodes
        for draft_request, (_, *chain) in zip(draft_requests, chains, strict=True):
            pairs = zip(chain, self._text[draft_request.position + 1 :][: len(chain)], strict=False)
            correct = sum(1 for _ in takewhile(lambda pair: pair[0].token == pair[1], pairs))
            self.drafts[draft_request.position] = ChainDraft(len(chain), correct)
        return DraftTree.of_roots([draft_request.root for draft_request in draft_requests])


class ChainCounter:
    """Counts what chains of each length up to `longest` accept, which is what a serving engine would get.

    For most drafters a short chain is a prefix of a long one. Then the longest is drafted once from every position
    of the reply, and the rounds of each length follow by counting. Other drafters need a sweep.
    """

    def __init__(self, choice: DrafterChoice, target: Target, longest: int) -> None:
        self._longest, self._sweep = longest, None
        if choice.chains_nest:
            self._probe = _ChainProbe(choice.build(target, measuring=True))
            self._replay = Replay(target, self._probe, FixedPolicy(fixed_tree(chain=longest)), _MAX_SEGMENTS)
            self._max_segments = 1 if choice.remembers_replies else _MAX_SEGMENTS
        else:
            self._sweep = Sweep(choice, target, chain_configs(longest))

    def count(self, recording: Recording) -> list[tuple[int, int]]:
        """Rounds and drafted tokens for each chain length from 1 up."""
        if self._sweep:  # serving engines draft nothing from a grammar
            rounds = self._sweep.run(replace(recording, request=replace(recording.request, grammar=None)))
            return [(len(shapes), sum(nodes for nodes, _ in shapes)) for _, shapes in rounds]
        prompt, reply = recording.request.prompt, recording.tokens
        text, roots = [*prompt, *reply], len(reply) - 1
        # For speed, the reply is cut into segments that share a batch.
        segments = min(max(_CHAIN_BATCH_TOKENS // len(text), 1), self._max_segments)
        size = max(-(-roots // segments), 1)
        self._probe.start(text)
        self._replay.replay([_segment(recording, start, size) for start in range(0, roots, size)])
        drafts = [self._probe.drafts[len(prompt) + root] for root in range(roots)]
        return [count_rounds(drafts, length) for length in range(1, self._longest + 1)]


def _segment(recording: Recording, start: int, roots: int) -> Recording:
    """The part of a reply with `roots` rounds from token `start` on. What comes before it joins the prompt."""
    tokens = recording.tokens[start : start + roots + 1]
    prompt = [*recording.request.prompt, *recording.tokens[:start]]
    request = Request(
        prompt, len(tokens), recording.request.sampling_params, frozenset(), images=recording.request.images
    )
    return Recording(request, tokens, recording.features)
