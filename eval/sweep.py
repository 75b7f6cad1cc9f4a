"""Many tree settings on one recorded reply at a time. The settings, not the prompts, fill the drafter's batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from drafthead.inference.drafters.base import Drafter, DrafterWrapper, DraftRequest
from drafthead.inference.drafters.registry import DrafterChoice
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, TreeConfig
from drafthead.inference.replay import Recording, Replay
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, depths_of

Shape = tuple[int, int]  # a tree's nodes, the root not counted, and its depth

_TOKENS_IN_A_BATCH = 16_384  # so that a long prompt is held in fewer copies


class Rounds(NamedTuple):
    """Of one reply under one budget."""

    accepted: list[int]
    shapes: list[Shape]


def widest(budgets: Sequence[TreeConfig]) -> TreeConfig:
    return replace(budgets[0], nodes=max(each.nodes for each in budgets), depth=max(each.depth for each in budgets))


def tree_shapes(tree: DraftTree) -> list[Shape]:
    return [(len(nodes) - 1, max(depths_of(nodes))) for nodes in tree.nodes]


class _OwnBudgets(DrafterWrapper):
    """Gives the sequences their budgets in the order in which they were added."""

    def start(self, budgets: Sequence[TreeConfig], first_slot: int) -> None:
        self._budgets = dict(enumerate(budgets, start=first_slot))
        self.shapes: dict[int, list[Shape]] = {slot: [] for slot in self._budgets}

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        # The engine has cut each stem's depth to what the length limit leaves.
        stems = [
            replace(stem, tree_config=self._budgets[stem.slot].no_deeper_than(stem.tree_config.depth)) for stem in stems
        ]
        tree = super().propose(stems)
        for stem, shape in zip(stems, tree_shapes(tree), strict=True):
            self.shapes[stem.slot].append(shape)
        return tree


class _Lane:
    """One drafter that serves several budgets side by side."""

    def __init__(self, target: Target, drafter: Drafter, budgets: Sequence[TreeConfig], live: bool) -> None:
        self._drafter, self._budgets, self._slots = _OwnBudgets(drafter), budgets, 0
        self._engine = (Engine if live else Replay)(target, self._drafter, FixedPolicy(widest(budgets)), len(budgets))

    def run(self, recording: Recording) -> list[Rounds]:
        at_once = max(_TOKENS_IN_A_BATCH // (len(recording.request.prompt) + len(recording.tokens)), 1)
        rounds = []
        for start in range(0, len(self._budgets), at_once):
            budgets = self._budgets[start : start + at_once]
            self._drafter.start(budgets, self._slots)
            self._slots += len(budgets)
            if isinstance(self._engine, Replay):
                generations = self._engine.replay([recording] * len(budgets))
            else:
                generations = self._engine.run([recording.request] * len(budgets))
            rounds += [Rounds(each.accepted, self._drafter.shapes[each.slot]) for each in generations]
        return rounds


class Sweep:
    """A drafter that cannot be replayed is run live, on the same requests."""

    def __init__(self, choice: DrafterChoice, target: Target, budgets: Sequence[TreeConfig]) -> None:
        # Serving several budgets, a drafter that remembers replies would see each of them many times.
        groups = [[budget] for budget in budgets] if choice.remembers_replies else [budgets]
        self._lanes = [_Lane(target, choice.build(target, True), group, not choice.replayable) for group in groups]

    def run(self, recording: Recording) -> list[Rounds]:
        """By budget."""
        return [rounds for lane in self._lanes for rounds in lane.run(recording)]
