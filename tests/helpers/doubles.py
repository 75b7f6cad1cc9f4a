"""Drafters and heads whose behaviour a test controls."""

import random
from unittest.mock import patch

import numpy as np
import torch

from drafthead.formats.head import save_head
from drafthead.heads.families import family
from drafthead.inference.drafters.base import Drafter, DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.drafters.host_trees import HostTrees
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import TreeConfig
from drafthead.inference.replay import DrafterFeed
from drafthead.model.packed import PackedBatch
from drafthead.model.tree import DraftTree

# name: (family, settings)
HEADS = {
    "eagle3": ("eagle3", {}),
    "eagle3.1": ("eagle3", {"fc_norm": True, "norm_output": True, "copying": False, "mlp_share": 1.0}),
    "eagle3 deep": ("eagle3", {"num_layers": 3, "sliding_window": 9, "sliding_layers": [0, 2]}),
    "eagle": ("eagle", {}),
    "mtp": ("mtp", {}),
    "medusa": ("medusa", {}),
    "dflash": ("dflash", {}),
    "dflash with markov": ("dflash", {"markov_rank": 8, "confidence_head": True}),
    "dflash2": ("dflash", {"selector_rank": 8, "selector_top_k": 5, "conv_group_size": 4}),
}


def overrides_for(name):
    return [f"head.{key}={value}" for key, value in HEADS[name][1].items()]


class Oracle(Drafter):
    """Knows the whole text, and drafts each token of it rightly with probability `accuracy`, among wrong ones."""

    def __init__(self, text, accuracy=1.0, wrong=(3, 4, 5)):
        self.text, self.accuracy, self.wrong, self.random = text, accuracy, wrong, random.Random(0)

    def propose(self, draft_requests):
        return DraftTree([self._tree(draft_request) for draft_request in draft_requests])

    def _tree(self, draft_request):
        tree, node = PathTree(draft_request.root), 0
        for token in self.text[draft_request.position + 1 :][: draft_request.tree_config.depth]:
            probability = tree.probabilities[node]
            # A likelier wrong sibling, so that the right path is never the first rows.
            if not draft_request.tree_config.chain:
                tree.add(node, self.random.choice(self.wrong), probability * 0.9)
            right = self.random.random() < self.accuracy
            node = tree.add(node, token if right else self.random.choice(self.wrong), probability * 0.8)
        return tree.best_nodes(draft_request.tree_config)


def random_head(target, name="eagle3", draft_vocab_size=200, **settings):
    """With a scattered draft vocabulary, and weights large enough for every input to matter."""
    kind, settings = HEADS[name][0], HEADS[name][1] | settings
    head_class = family(kind)
    checked = head_class.Settings(type=kind, draft_vocab_size=draft_vocab_size, **settings)
    head = head_class(checked, shape := checked.shape_for(target.model_info.config))
    torch.manual_seed(1)
    vocabulary = torch.randperm(shape.vocab_size)[: shape.draft_vocab_size].sort().values
    spread = torch.rand(shape.hidden_size) * 4 + 0.5
    features = {layer: torch.randn(50, shape.hidden_size) * spread for layer in range(target.last_layer + 1)}
    head.initialise(vocabulary, target.output, features)
    with torch.no_grad():
        for parameter in head.parameters():
            if parameter.requires_grad:
                parameter += 0.15 * torch.randn_like(parameter)
    return head.eval()


def saved_head(target, folder, name="eagle3", **settings):
    save_head(random_head(target, name, **settings), folder, target.model_info, {}, {})
    return folder


@torch.no_grad()
def draft_logits(head, target, tokens, root):
    """[steps, V]: the logits for the tokens after `tokens[root]`, given the true ones before each."""
    packed = PackedBatch.of([(torch.tensor(tokens), torch.arange(len(tokens)) > root)], 64, target.device)
    made = head.eval()(packed, target.features(packed, head.taps), target.embed)
    hidden = made.hidden[:, made.label_positions[0].tolist().index(root + 1)]
    logits = torch.stack([head.output(torch.float32, step)(state) for step, state in enumerate(hidden)])
    return torch.full((len(logits), head.shape.vocab_size), -torch.inf).index_copy(1, head.vocabulary, logits)


@torch.no_grad()
def block_scores(head, target, tokens, root):
    """The same from a block head's drafter, which scores only a selector's candidates. This freezes `head`."""
    packed = PackedBatch.of([(torch.tensor(tokens[:root]), torch.zeros(root, dtype=torch.bool))], root, target.device)
    drafter, tree_config, readouts = head_drafter(head, target), TreeConfig(16, 16), []
    DrafterFeed(drafter, target, tree_config).extend(0, tokens[: root + 1], target.features(packed, head.taps))
    head.lm_head.register_forward_hook(lambda _module, inputs, logits: readouts.extend([inputs[0][0], logits[0]]))
    drafter.propose([DraftRequest(0, tokens[root], root, SamplingParams(), tree_config)])
    scores = head.logits_after(*readouts, torch.tensor(tokens[root : root + head.settings.steps])[:, None])[:, 0]
    whole = torch.full((len(scores), head.shape.vocab_size), -torch.inf)
    return whole.index_copy(1, head.vocabulary, scores.where(scores > -1e3, -torch.inf))


@torch.inference_mode()
def forced_logits(drafter, slot, root, position, path):
    """A drafter's [1 + len(path), D] logits down a given path. The path runs beside a decoy, to test the mask too."""
    found = []

    def add_level(trees, logits, _):
        found.append(logits[0][-1])
        trees.depth += 1
        if trees.depth > len(path):
            return None
        return {"tokens": np.array([[7, path[trees.depth - 1]]]), "parents": np.array([[0, int(trees.depth > 1)]])}

    def children(_builder, logits, *_):
        return {"logprobs": logits, "indices": logits}

    with patch.object(DraftTreeBuilder, "children", children), patch.object(HostTrees, "add_level", add_level):
        drafter.propose([DraftRequest(slot, root, position, SamplingParams(), TreeConfig(16, 16))])
    return torch.tensor(found)
