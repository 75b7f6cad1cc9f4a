"""Random draft trees, and their paths found the obvious way."""

from hypothesis import strategies as st

from drafthead.model.tree import Node


@st.composite
def trees(draw, max_nodes=14):
    """Tokens are distinct, and scores often tie, also between a parent and its child."""
    nodes = [Node(100)]
    for index in range(1, draw(st.integers(1, max_nodes))):
        parent = draw(st.integers(0, index - 1))
        nodes.append(Node(100 + index, parent, nodes[parent].score - draw(st.sampled_from([0.0, 0.5, 1.0, 3.0]))))
    return nodes


def ancestors(nodes, index):
    return [*ancestors(nodes, nodes[index].parent), index] if index else [0]


def paths(nodes):
    return {tuple(nodes[i].token for i in ancestors(nodes, index)): nodes[index].score for index in range(len(nodes))}
