"""Fitting any drafter's tree to a grammar: forbidden drafts go, and the tokens that the grammar forces or favours come.

The tree is grown again, best first. Each node follows its own path through the grammar, and also through the drafter's
tree for as long as that has the path. The drafter itself knows nothing of the grammar: masking a head's logits and
running it on after forced tokens cost more passes of the head than they gained in tokens.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, pairwise

from drafthead.inference.grammar import Vocabulary
from drafthead.inference.grammar_matcher import GrammarMatcher, Path, TokenMask
from drafthead.inference.policy import TreeConfig
from drafthead.model.tree import Node, conditional_probabilities

_FEW_TOKENS = 128  # a mask of at most so many tokens is a choice, as between keys or the values of an enum
_WHOLE_TOKEN_PROBABILITY = 0.9  # that the target makes its choice with a longest token, and not with a part of one
# A head that has learnt from prose expects a comma where a string ends. This share of its commas is taken for that.
_COMMAS_THAT_CLOSE = 0.4
_MIN_PROBABILITY = 1e-4

Probabilities = Mapping[int, float]  # of the tokens that may follow a node


def constrain(nodes: Sequence[Node], matcher: GrammarMatcher, tree_config: TreeConfig) -> Sequence[Node]:
    """Turn the drafter's tree into the likeliest nodes that the grammar allows, within the same limits."""
    if not matcher.mask().size:  # a recorded reply of another engine has left the grammar
        return nodes
    drafted: dict[Path, dict[int, float]] = defaultdict(dict)
    paths: dict[int, Path] = {0: ()}
    for index, probability in conditional_probabilities(nodes):
        token, above = nodes[index].token, paths[nodes[index].parent]
        paths[index], drafted[above][token] = (*above, token), probability

    tree, order, least = [nodes[0]], count(), max(tree_config.min_probability, _MIN_PROBABILITY)
    candidates: list[tuple[float, int, int, Path]] = []  # a heap; the negated probability is followed by a tie-break
    path: Path = ()
    reach = 1.0
    while len(tree) <= tree_config.nodes:
        if tree_config.chain:
            candidates.clear()
        if len(path) < tree_config.depth:
            for token, probability in _children(matcher.mask(path), drafted.get(path, {}), matcher.vocabulary).items():
                # An end token needs no draft: it comes as the round's own last token.
                if (total := reach * min(probability, 1.0)) >= least and token not in matcher.vocabulary.end_tokens:
                    heapq.heappush(candidates, (-total, next(order), len(tree) - 1, (*path, token)))
        if not candidates:
            break
        negated, _, parent, path = heapq.heappop(candidates)
        tree.append(Node(path[-1], parent, math.log(reach := -negated)))

    moved = {0: 0}
    for index, node in enumerate(nodes):  # guesses stay; their parents are the root or other guesses
        if not node.is_draft:
            moved[index] = len(tree)
            tree.append(node._replace(parent=moved[node.parent]))
    return tree


def _children(mask: TokenMask, drafted: Probabilities, vocabulary: Vocabulary) -> Probabilities:
    if (forced := mask.forced) is not None:
        return {forced: 1.0}
    children = {token: probability for token, probability in drafted.items() if mask.allowed[token]}
    if mask.size <= _FEW_TOKENS:
        favoured = _choices(mask.allowed.nonzero()[0].tolist(), vocabulary)
        spare = (1 - sum(children.values())) * _WHOLE_TOKEN_PROBABILITY
    else:
        # Within a string, only the grammar knows which token closes it: `",` before another key, `"}` after the last.
        favoured = _longest(filter(mask.allowed.__getitem__, vocabulary.string_closers), vocabulary) if drafted else []
        if not favoured or mask.allowed[vocabulary.string_closers].all():  # free text allows every one of them
            return children
        for token in children:
            if (text := vocabulary.text(token)).startswith(b'"') or text == b",":
                children[token] *= 1 - _COMMAS_THAT_CLOSE if text == b"," else 0
        spare = sum(drafted.values()) - sum(children.values())
    for token in favoured:
        children[token] = children.get(token, 0.0) + spare / len(favoured)
    return children


def _choices(allowed: Iterable[int], vocabulary: Vocabulary) -> list[int]:
    """The token that all options begin with, such as an opening quote, or else the longest token of each option."""
    by_text = {vocabulary.text(token): token for token in allowed}
    by_text.pop(b" -", None)  # it would hide the space before a number that is not negative
    longest = _longest(by_text.values(), vocabulary)
    options = list(map(vocabulary.text, longest))
    starts = [text for text in by_text if text.strip() and options[0].startswith(text) and options[-1].startswith(text)]
    return [by_text[max(starts)]] if starts else longest


def _longest(tokens: Iterable[int], vocabulary: Vocabulary) -> list[int]:
    """Those whose text is not the beginning of another's. They are sorted, and such another would come next."""
    by_text = {vocabulary.text(token): token for token in tokens}
    return [by_text[text] for text, after in pairwise([*sorted(by_text), b""]) if not after.startswith(text)]
