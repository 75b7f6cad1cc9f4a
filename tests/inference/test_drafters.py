import math

import pytest
import torch
from helpers.trees import paths
from hypothesis import given
from hypothesis import strategies as st

from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.host_trees import HostTrees
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.drafters.merged import merge
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.inference.drafters.suffix import SuffixDrafter
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, TreeLimits
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import TreeConfig, widest
from drafthead.inference.sampler import keyed_tokens
from drafthead.inference.sampling import SamplingBatch, sampling_arrays
from drafthead.inference.verify import verify
from drafthead.model.graphs import upload
from drafthead.model.tree import DraftTree, Node, depths_of


def ngram_paths(text, tree_config):
    drafter = NgramDrafter()
    drafter.observe(AcceptedTokens([0], [text[:3]]))
    drafter.observe(AcceptedTokens([0], [text[2:]]))
    return paths(drafter.propose([DraftRequest(0, text[-1], len(text) - 1, SamplingParams(), tree_config)]).nodes[0])


def test_ngram_follows_the_longest_match_and_branches_for_the_others():
    text = [1, 2, 3, 7, 8, 9, 3, 4, 5, 6, 1, 2, 3]
    assert list(ngram_paths(text, TreeConfig(3, 3, chain=True)))[-1] == (3, 7, 8, 9)
    assert set(ngram_paths(text, TreeConfig(4, 2))) == {(3,), (3, 7), (3, 7, 8), (3, 4), (3, 4, 5)}


def test_ngram_goes_round_a_loop_and_proposes_nothing_without_a_match():
    assert list(ngram_paths([5, 1, 2, 1, 2], TreeConfig(5, 5, chain=True)))[-1] == (2, 1, 2, 1, 2, 1)
    assert list(ngram_paths([1, 2, 3, 4], TreeConfig(5, 5))) == [(4,)]


CPU = torch.device("cpu")
TABLE = torch.randn(6, 6, generator=torch.Generator().manual_seed(4)) * 3  # logits after each token


def grow(draft_requests, table=TABLE, max_frontier=int, on_host=True, **settings):
    """With a drafter whose logits depend on the last token alone."""
    settings = {"min_frontier_probability": 0.0} | settings
    builder = DraftTreeBuilder(torch.arange(table.shape[1], dtype=torch.int32), [1.0], max_frontier, **settings)
    configs = [each.tree_config for each in draft_requests]
    shape, roots = widest(configs), torch.tensor([each.root for each in draft_requests])
    params, positions = zip(*((each.sampling_params, each.position + 1) for each in draft_requests), strict=True)
    limits, sampling = upload([builder.limit_arrays(configs, shape), sampling_arrays(params, positions, 16)], CPU)
    limits, sampling = TreeLimits(**limits), SamplingBatch(**sampling)
    if not on_host:
        tree = builder.grow(roots, table[roots, None], lambda each: table[each.tokens], shape, limits, sampling)
        return DraftTree.of_stacked(tree.stacked().tolist()).nodes
    trees, frontier = HostTrees(roots.tolist(), configs, builder), {"tokens": roots[:, None]}
    while frontier:
        found = builder.children(table[frontier["tokens"]], trees.depth + 1, 64, False, sampling.from_step(trees.depth))
        frontier = trees.add_level(found["logprobs"].tolist(), found["indices"].tolist())
    return trees.nodes()


@pytest.mark.parametrize("root", range(6))
def test_the_dynamic_tree_holds_the_likeliest_paths_of_all(root):
    everything, level = {}, {(root,): 0.0}
    for _ in range(3):
        level = {
            (*path, token): score + float(TABLE[path[-1]].log_softmax(0)[token])
            for path, score in level.items()
            for token in range(6)
        }
        everything |= level
    best = dict(sorted(everything.items(), key=lambda item: -item[1])[:9])
    (nodes,) = grow([DraftRequest(0, root, 0, SamplingParams(), TreeConfig(9, 3))])
    assert paths(nodes) == pytest.approx({(root,): 0.0, **best}, abs=1e-5)


def test_each_row_of_a_batch_keeps_its_own_budget():
    budgets = [TreeConfig(9, 4), TreeConfig(3, 3, chain=True), TreeConfig(0, 0), TreeConfig(2, 1)]
    draft_requests = [
        DraftRequest(slot, slot, 0, SamplingParams(), tree_config) for slot, tree_config in enumerate(budgets)
    ]
    together = grow(draft_requests)
    assert together == [grow([draft_request])[0] for draft_request in draft_requests]
    assert [len(nodes) for nodes in together] == [10, 4, 1, 3]
    assert [node.parent for node in together[1]] == [0, 0, 1, 2]


def test_a_drafter_with_the_targets_logits_guesses_the_targets_samples():
    sampling_params = SamplingParams(temperature=2.0, top_k=4, seed=11)
    (nodes,) = grow([DraftRequest(0, 2, 30, sampling_params, TreeConfig(8, 8, chain=True))])
    text = [2]
    for position in range(31, 39):
        text.append(int(keyed_tokens(TABLE[text[-1]][None], SamplingBatch.of([sampling_params], [position], CPU))))
    assert [node.token for node in nodes] == text
    assert all(node.score > -math.inf for node in nodes)


def suffix_paths(drafter, slot, text, tree_config):
    drafter.observe(AcceptedTokens([slot], [text]))
    return paths(drafter.propose([DraftRequest(slot, text[-1], len(text) - 1, SamplingParams(), tree_config)]).nodes[0])


def remember(drafter, slot, prompt, reply):
    suffix_paths(drafter, slot, [*prompt, reply[0]], TreeConfig(1, 1))
    drafter.observe(AcceptedTokens([slot], [reply]))
    drafter.release(slot)


def test_suffix_ranks_by_frequency_across_earlier_replies():
    drafter = SuffixDrafter()
    for slot, ending in enumerate([[7, 8], [7, 8], [7, 9], [5, 6]]):
        remember(drafter, slot, [50 + slot], [1, 2, 3, *ending])
    found = suffix_paths(drafter, 9, [60, 1, 2, 3], TreeConfig(8, 2))
    assert found[3, 7] > found[3, 7, 8] > found[3, 7, 9] and found[3, 7] > found[3, 5]


def test_suffix_never_replays_the_answer_that_it_is_measured_on():
    for measuring, nodes in [(False, 4), (True, 1)]:
        drafter = SuffixDrafter(measuring)
        remember(drafter, 0, [50, 51, 52], [1, 2, 3, 4])
        assert len(suffix_paths(drafter, 1, [50, 51, 52, 1], TreeConfig(8, 8))) == nodes


def test_the_suffix_index_is_bounded_and_forgets_the_oldest():
    drafter = SuffixDrafter(capacity=100)
    for slot in range(200):
        remember(drafter, slot, [9], [1000 * slot + offset for offset in range(10, 29)])
        assert len(drafter.reply_index) <= 3 * 100
    assert len(suffix_paths(drafter, 500, [10, 11], TreeConfig(3, 3))) == 1
    assert (199_011, 199_012) in suffix_paths(drafter, 501, [199_010, 199_011], TreeConfig(3, 3))


def test_lookahead_finds_text_that_stands_in_neither_prompt_nor_reply():
    """The target counts upward, so only Jacobi iteration can guess ahead: no token ever comes twice."""
    drafter, text, rounds = LookaheadDrafter(), [1, 2, 3], 0
    drafter.observe(AcceptedTokens([0], [text]))
    while len(text) < 200:
        tree = drafter.propose(
            [DraftRequest(0, text[-1], len(text) - 1, SamplingParams(), TreeConfig(8, 8), guess_depth=99)]
        )
        (nodes,) = tree.nodes
        (path,) = verify(tree, lambda accepted_paths, nodes=nodes: [nodes[accepted_paths[0].nodes[-1]].token + 1])
        guesses = [index for index, node in enumerate(nodes) if not node.is_draft]
        assert (
            sorted(depths_of(nodes)[index] for index in guesses)
            == sorted(r + c for r in range(3) for c in range(5))[1:]
        )
        assert not set(guesses) & set(path.nodes)
        guessed = [text[-1] + depths_of(nodes)[index] + 1 for index in guesses]
        drafter.observe(AcceptedTokens([0], [[text[-1], *path.tokens]], [guessed]))
        text, rounds = text + path.tokens, rounds + 1
    assert text == list(range(1, len(text) + 1)) and rounds < 150


@st.composite
def overlapping_trees(draw):
    tree = PathTree(100)
    for _ in range(draw(st.integers(0, 12))):
        parent = draw(st.integers(0, len(tree.probabilities) - 1))
        tree.add(parent, draw(st.integers(0, 2)), tree.probabilities[parent] * draw(st.sampled_from([0.1, 0.3, 1.0])))
    return tree.best_nodes(TreeConfig(99, 99))


@given(st.lists(overlapping_trees(), min_size=2, max_size=3), st.integers(0, 30), st.integers(0, 6))
def test_merging_keeps_each_proposed_path_once_within_the_budget(trees, size, depth):
    merged = merge(trees[:1], trees[1:], TreeConfig(size, depth))
    proposed = {path for nodes in trees for path in paths(nodes) if len(path) - 1 <= depth}
    assert paths(merged).keys() <= proposed and len(paths(merged)) == len(merged) == min(size + 1, len(proposed))
    for index, node in enumerate(merged):
        children = [child for child in merged[1:] if child.parent == index]
        assert sum(math.exp(child.score) for child in children) <= math.exp(node.score) + 1e-9


def test_agreement_raises_a_probability_and_carries_it_on_and_guesses_ride_along():
    head = [Node(9), Node(1, 0, math.log(0.5))]
    lookup = [Node(9), Node(1, 0, math.log(0.2)), Node(7, 0, is_draft=False), Node(2, 1, math.log(0.1))]
    merged = merge([head, [*lookup, Node(8, 2, is_draft=False)]], [], TreeConfig(2, 2))
    assert [(node.token, node.parent, node.is_draft) for node in merged[1:]] == [
        (1, 0, True),
        (2, 1, True),
        (7, 0, False),
        (8, 3, False),
    ]
    assert [math.exp(node.score) for node in merged[1:3]] == pytest.approx([0.6, 0.3])


def chain(*steps):
    """Of (token, probability) below the root 9."""
    nodes = [Node(9)]
    for token, probability in steps:
        nodes.append(Node(token, len(nodes) - 1, nodes[-1].score + math.log(probability)))
    return nodes


@pytest.mark.parametrize(
    ("model", "copy", "expected"),
    [
        (2 / 3, 0.5, 0.5**3),  # an unsure copy loses its place to the model's second thoughts
        (0.2, 0.8, 0.8**1.6),
        (1e-9, 0.5, 0.5),  # a model without an opinion takes nothing from it
    ],
)
def test_a_copy_counts_for_less_the_surer_a_model_is_of_other_tokens(model, copy, expected):
    merged = paths(merge([chain((1, model))], [chain((2, copy), (3, 0.9))], TreeConfig(8, 8)))
    probabilities = {path: math.exp(score) for path, score in merged.items()}
    assert probabilities == pytest.approx({(9,): 1, (9, 1): model, (9, 2): expected, (9, 2, 3): 0.9 * expected})


@pytest.mark.parametrize(("level_cost", "depth"), [(0.0, 8), (0.1, 5), (0.5, 1)])
def test_when_time_counts_the_dearer_a_level_the_surer_the_drafts_that_get_one(level_cost, depth):
    logits = torch.tensor([[0.75, 0.25]] * 2).log()  # a level needs 0.6 * 0.75 ** depth >= 1.8 * level_cost
    draft_request = DraftRequest(0, 0, 0, SamplingParams(), TreeConfig(30, 8, min_probability=1e-6))
    (nodes,) = grow([draft_request], logits, lambda _: 1, level_cost=level_cost)
    assert max(depths_of(nodes)) == depth


@given(st.integers(0, 99), st.integers(0, 12), st.integers(0, 5), st.integers(1, 4), st.sampled_from([0.0, 0.05]))
def test_a_grown_tree_is_connected_ordered_and_within_its_budget(seed, size, depth, width, min_probability):
    logits = torch.randint(3, (6, 6), generator=torch.Generator().manual_seed(seed)) * 20.0  # with ties, and sure steps
    draft_request = DraftRequest(0, 0, 0, SamplingParams(), TreeConfig(size, depth, min_probability=min_probability))
    (nodes,) = grow([draft_request], logits, lambda _: width, min_frontier_probability=0.1)
    assert len(paths(nodes)) == len(nodes) <= size + 1 and max(depths_of(nodes)) <= depth
    assert [node.score for node in nodes] == sorted((node.score for node in nodes), reverse=True)
    for index, node in enumerate(nodes[1:], start=1):
        step = float(logits[nodes[node.parent].token].log_softmax(0)[node.token])
        assert node.parent < index and node.score == pytest.approx(nodes[node.parent].score + step, abs=1e-4)


@given(
    st.integers(0, 99),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6), st.booleans()), min_size=1, max_size=3),
)
def test_fixed_shapes_give_the_trees_that_skipping_dead_nodes_gives(seed, budgets):
    logits = torch.randn(6, 6, generator=torch.Generator().manual_seed(seed)) * 2
    draft_requests = [
        DraftRequest(row, row, 9, SamplingParams(temperature=row % 2, seed=seed), TreeConfig(*budget))
        for row, budget in enumerate(budgets)
    ]
    on_host, on_device = (
        grow(draft_requests, logits, math.isqrt, on_host, min_frontier_probability=0.3) for on_host in (True, False)
    )
    assert on_host == [
        [node._replace(score=pytest.approx(node.score, abs=1e-5)) for node in each] for each in on_device
    ]
