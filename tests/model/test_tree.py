import math

import torch
from helpers.trees import ancestors, paths, trees
from hypothesis import given
from hypothesis import strategies as st

from drafthead.inference.drafters.path_tree import PathTree
from drafthead.inference.policy import TreeConfig
from drafthead.inference.verify import accepted_nodes, verify
from drafthead.model.tree import DraftTree, Node, TreeTensors, depths_of

CPU = torch.device("cpu")


@given(st.lists(trees(), min_size=1, max_size=3))
def test_a_node_sees_exactly_its_ancestors(batch):
    tree = DraftTree(batch)
    forward_batch = tree.forward_batch(range(len(batch)), CPU)
    for row, nodes in enumerate(batch):
        for index in range(len(nodes)):
            assert forward_batch.visible[row, index].nonzero().flatten().tolist() == ancestors(nodes, index)
            assert forward_batch.depths[row, index] == depths_of(nodes)[index] == len(ancestors(nodes, index)) - 1
        assert forward_batch.tokens[row, : len(nodes)].tolist() == [node.token for node in nodes]


@given(trees(), st.integers(0, 8), st.integers(0, 5), st.booleans())
def test_a_path_tree_stays_within_its_budget(nodes, size, depth, chain):
    tree = PathTree(nodes[0].token)
    for node in nodes[1:]:
        tree.add(node.parent, node.token, math.exp(node.score))
    kept = paths(tree.best_nodes(TreeConfig(size, depth, chain)))
    allowed = [path for path in paths(nodes) if len(path) - 1 <= depth]
    assert kept.keys() <= set(allowed)
    if chain:
        assert sorted(map(len, kept)) == list(range(1, len(kept) + 1)) and len(kept) <= size + 1
    else:
        assert len(kept) == min(size + 1, len(allowed))


def test_verification_walks_as_far_as_the_target_agrees():
    nodes = [Node(9), Node(1, 0), Node(2, 0), Node(3, 1), Node(3, 2), Node(4, 2)]
    texts = [[2, 3, 7], [2, 8], [5], [0]]  # to a leaf; rejected below; rejected at once; a padding token
    tree = DraftTree([nodes, nodes, nodes, [Node(9)]])
    accepted_paths = verify(tree, lambda accepted_paths: [texts[path.row][len(path.tokens)] for path in accepted_paths])
    assert [path.tokens for path in accepted_paths] == texts
    assert [path.nodes for path in accepted_paths] == [[0, 2, 4], [0, 2], [0], [0]]
    assert [path.rejected for path in accepted_paths] == [False, True, True, False]


@given(st.lists(trees(), min_size=1, max_size=3), st.data())
def test_a_device_finds_the_paths_that_the_host_finds(batch, data):
    tree = DraftTree(batch)
    width = tree.width + 2
    tensors = TreeTensors(**{name: torch.from_numpy(array) for name, array in tree.arrays(width).items()})
    # The target chooses a child where there is one, or the token of the padding.
    choices = [
        [data.draw(st.sampled_from([*(n.token for n in nodes[1:] if n.parent == at), 0])) for at in range(width)]
        for nodes in batch
    ]
    found = accepted_nodes(tensors, tensors.forward_batch([]).visible, torch.tensor(choices), width).tolist()
    for path in verify(tree, lambda growing: [choices[each.row][each.nodes[-1]] for each in growing]):
        assert found[path.row][: len(path.nodes)] == path.nodes
