"""DFlash's variants: the selector, the confidence head, windows and scales."""

import pytest
import torch
import torch.nn.functional as F
from helpers.doubles import block_scores, draft_logits, random_head
from helpers.tiny import random_tokens, sample
from torch.testing import assert_close

import drafthead
from drafthead.heads.dflash import DFlashSettings
from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import fixed_tree
from drafthead.inference.replay import DrafterFeed
from drafthead.model.packed import PackedBatch
from drafthead.training.loss import Objective

CPU, CLOSE = torch.device("cpu"), {"atol": 2e-4, "rtol": 1e-4}
TOKENS, ROOT = random_tokens(40), 30


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 9, "sliding_layers": (0,), "causal": None},
        {"sliding_window": 9, "window_from_anchor": True},
        {"input_embedding_scale": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 0.5},
    ],
)
def test_windows_and_scales_change_training_and_drafting_alike(settings, target):
    head = random_head(target, "dflash", **settings)
    trained = draft_logits(head, target, TOKENS, ROOT)
    assert not trained.allclose(draft_logits(random_head(target, "dflash"), target, TOKENS, ROOT), atol=1e-2)
    assert_close(block_scores(head, target, TOKENS, ROOT), trained, **CLOSE)


def test_a_stated_embedding_scale_replaces_the_targets_own(target):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

    scaled = Gemma3TextScaledWordEmbedding(*target.embed.weight.shape, padding_idx=0, embed_scale=4.0)
    scaled.weight = target.embed.weight
    head, packed = random_head(target, "dflash", input_embedding_scale=1.7), PackedBatch.of([sample(12, 3)], 64, CPU)
    features = target.features(packed, head.taps)
    assert_close(head(packed, features, scaled).hidden, head(packed, features, target.embed).hidden, **CLOSE)


@torch.no_grad()
def test_a_selectors_tree_holds_the_likeliest_paths_and_its_chain_is_the_greedy_walk(target):
    head, readouts = random_head(target, "dflash2", steps=3), []
    selector, ids = head.candidate_selector, head.vocabulary.tolist()
    a, b, w = (each.weight.clone() for each in selector.children())
    packed = PackedBatch.of([(torch.tensor(TOKENS[:ROOT]), torch.zeros(ROOT, dtype=torch.bool))], ROOT, CPU)
    drafter = head_drafter(head, target)
    feed = DrafterFeed(drafter, target, fixed_tree(12))
    head.lm_head.register_forward_hook(lambda _module, inputs, logits: readouts.append((inputs[0][0], logits[0])))

    def paths_of(slot, tree_config):
        feed.extend(slot, TOKENS[: ROOT + 1], target.features(packed, head.taps))
        nodes = drafter.propose([DraftRequest(slot, TOKENS[ROOT], ROOT, SamplingParams(), tree_config)]).nodes[0]
        paths = [(TOKENS[ROOT],)]
        for node in nodes[1:]:
            paths.append((*paths[node.parent], node.token))
        return paths

    tree, chain = paths_of(0, fixed_tree(12)), paths_of(1, fixed_tree(chain=3))
    every, walk = {(TOKENS[ROOT],): 0.0}, (TOKENS[ROOT],)
    for depth, (hidden, logits) in enumerate(zip(*readouts[0], strict=True), start=1):
        rows = logits.topk(5).indices
        for path in [path for path in every if len(path) == depth]:
            scores = (logits[rows] + b[rows] @ (a[path[-1]] * (w @ hidden))).log_softmax(-1)
            every |= {(*path, ids[row]): every[path] + float(score) for row, score in zip(rows, scores, strict=True)}
        walk = max((path for path in every if path[:-1] == walk), key=every.get)
    assert set(tree) == set(sorted(every, key=every.get)[-13:]) and chain[-1] == walk


@pytest.mark.parametrize("name", ["dflash2", "dflash with markov"])
def test_the_selector_and_the_confidence_head_have_losses_of_their_own(name, target):
    head, packed = random_head(target, name), PackedBatch.of([sample(40, 3)], 64, CPU)
    features = target.features(packed, {*head.taps, target.last_layer})
    made = head(packed, features, target.embed)
    p = target.logits(features[target.last_layer])[:, head.vocabulary].softmax(-1)[made.label_positions - 1]
    log_q = head.output(torch.float32)(made.hidden).log_softmax(-1)
    if name == "dflash2":
        own = -(p * head.lm_head(made.hidden[..., :-8]).log_softmax(-1)).sum(-1)
    else:
        overlap = 1 - (p - log_q.exp().detach()).abs().sum(-1) / 2
        own = F.binary_cross_entropy(made.confidence.sigmoid(), overlap, reduction="none")
    expected = ((own - (p * log_q).sum(-1)) * made.weights(head.settings.step_decay)).sum()
    loss, trained = Objective(head, target)(packed, features), [x for x in head.parameters() if x.requires_grad]
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, trained) for each in (loss, expected)), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"markov_rank": 4, "selector_rank": 4}, "not both"),
        ({"confidence_head": True}, "reads the Markov head"),
        ({"sliding_window": 5}, "longer than the block of 5"),
        ({"sliding_window": 9, "sliding_layers": (2,)}, "layers from 0 to 1"),
        ({"output_multiplier": 0.0}, "above 0"),
        ({"selector_rank": 4, "final_logit_softcapping": 20.0, "init": "theirs"}, "cannot be trained"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, words):
    with pytest.raises(drafthead.InputError, match=words):
        DFlashSettings("dflash", **settings)
