"""How far a drafter's confidence can be believed, by what the target has lately chosen."""

from collections.abc import Iterator, Sequence

from drafthead.model.tree import Node, steps_of

_MEMORY = 200  # steps down a tree
_BENEFIT_OF_THE_DOUBT = 1.0  # as if this many drafts had been promised, and accepted


class AcceptanceCalibrator:
    """Drafts that came true over drafts that were promised, apart for a node's first choice and for its others.

    Every step along the target's own text tests the drafter, also where the draft was never verified.
    """

    def __init__(self) -> None:
        self._promised, self._kept = {True: 0.0, False: 0.0}, {True: 0.0, False: 0.0}

    def ratio(self, first_choice: bool = True) -> float:
        return (self._kept[first_choice] + _BENEFIT_OF_THE_DOUBT) / (
            self._promised[first_choice] + _BENEFIT_OF_THE_DOUBT
        )

    def chances(self, nodes: Sequence[Node]) -> list[float]:
        """Of each candidate's being accepted, in the tree's order."""
        chances, ratios = {0: 1.0}, {first: self.ratio(first) for first in (True, False)}
        for index, step, first in _steps(nodes):
            chances[index] = chances[nodes[index].parent] * min(step * ratios[first], 1.0)
        return list(chances.values())[1:]

    def learn(self, nodes: Sequence[Node], chosen: Sequence[int]) -> None:
        steps, at = list(_steps(nodes)), 0
        for token in chosen:
            children = [(index, step, first) for index, step, first in steps if nodes[index].parent == at]
            for first in (True, False) if children else ():
                self._promised[first] *= 1 - 1 / _MEMORY
                self._kept[first] *= 1 - 1 / _MEMORY
            at = -1
            for index, step, first in children:
                self._promised[first] += step
                if nodes[index].token == token:
                    self._kept[first] += 1
                    at = index


def _steps(nodes: Sequence[Node]) -> Iterator[tuple[int, float, bool]]:
    """As `steps_of`, and whether each is its parent's first."""
    parents = set()
    for index, step in steps_of(nodes):
        yield index, step, nodes[index].parent not in parents
        parents.add(nodes[index].parent)
