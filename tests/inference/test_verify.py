import pytest
import torch
from helpers.trees import trees
from hypothesis import given
from hypothesis import strategies as st

from drafthead.inference.verify import TreeLogits
from drafthead.model.tree import DraftTree, Node


class Doubling:
    """A target whose logits are twice the hidden state, and which counts its work."""

    def __init__(self):
        self.calls = []

    def logits(self, hidden):
        self.calls.append(len(hidden))
        return 2 * hidden


@given(st.lists(trees(), min_size=1, max_size=7), st.randoms(use_true_random=False))
def test_every_path_gets_its_own_nodes_logits(batch, random):
    tree = DraftTree(batch)
    hidden = torch.arange(len(batch) * tree.width * 3.0).view(len(batch), tree.width, 3)
    logits, places = TreeLogits(Doubling(), tree, hidden), [(row, 0) for row in range(len(batch))]
    while places:
        found = logits.take(places)
        assert torch.equal(found, torch.stack([2 * hidden[place] for place in places]))
        found.zero_()  # as a penalty would change them
        below = [[(row, at) for at, node in enumerate(batch[row]) if at and node.parent == top] for row, top in places]
        places = [random.choice(children) for children in below if children]


@pytest.mark.parametrize(("path", "calls"), [([0, 1, 3], [5]), ([0, 2, 6, 13], [5, 3])])
def test_only_the_likeliest_nodes_and_those_below_a_surprise_are_computed(path, calls, no_kernels):
    target, tree = Doubling(), DraftTree([[Node(index, max(index - 1, 0) // 2) for index in range(15)]])
    logits = TreeLogits(target, tree, torch.zeros(1, 15, 2))
    for node in path:
        logits.take([(0, node)])
    assert target.calls == calls
