"""DFlash's variants: the selector, the confidence head, windows and scales."""

import pytest
import torch
import torch.nn.functional as F
from helpers.doubles import block_scores, draft_logits, random_head
from helpers.tiny import VOCAB, random_tokens, sample
from torch.testing import assert_close
from transformers import LlamaConfig

import drafthead
from drafthead.heads.dflash import DFlash, DFlashSettings
from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import fixed_tree
from drafthead.inference.replay import DrafterFeed
from drafthead.model.packed import PackedBatch
from drafthead.model.target import OutputLayer
from drafthead.training.loss import Objective

CPU, CLOSE = torch.device("cpu"), {"atol": 2e-4, "rtol": 1e-4}
TOKENS, ROOT = random_tokens(40), 30
BATCH = PackedBatch.of([sample(60, 3)], 64, CPU)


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


@torch.no_grad()
def test_a_block_that_training_cuts_short_is_the_block_of_a_shorter_chain(target):
    head, packed = random_head(target, "dflash", anchor_share=1.0, full_block_share=0.3), BATCH
    features = target.features(packed, head.taps)
    made, whole = head.train()(packed, features, target.embed), head.eval()(packed, features, target.embed)
    short = random_head(target, "dflash", steps=2)(packed, features, target.embed)
    assert sorted(made.label_positions[0, made.counted[0]].tolist()) == list(range(3, 60))
    assert 8 < made.counted[2].sum() < 30
    for row in (made.counted[0] & (made.label_positions[0] < 56)).nonzero()[:, 0]:
        expected = whole if made.counted[2, row] else short
        other = expected.label_positions[0].tolist().index(made.label_positions[0, row])
        assert_close(made.hidden[made.counted[:, row], row], expected.hidden[:, other], **CLOSE)


@pytest.mark.parametrize("copying", [True, False])
@torch.no_grad()
def test_before_any_training_a_block_fetches_what_followed_the_same_token_before(copying):
    """The target's states are the embeddings of a token and of the one before it. The text is 60 tokens twice."""
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=256, num_attention_heads=4, vocab_size=VOCAB, intermediate_size=64)
    settings = DFlashSettings("dflash", steps=2, copying=copying, sample_from_anchor=True)
    head, embed, fetched = DFlash(settings, settings.shape_for(config)), torch.nn.Embedding(VOCAB, 256), []
    rows = embed.weight.clone()
    embed.weight += torch.randn(256)  # as in trained models, they have a common component

    def with_features(tokens, prompt):
        packed = PackedBatch.of([(tokens, torch.arange(len(tokens)) >= prompt)], len(tokens), CPU)
        states = [embed(tokens), embed(tokens.roll(1)), torch.randn(len(tokens), 256), embed(tokens)]
        return packed, dict(zip((*head.taps, config.num_hidden_layers), states, strict=True))

    calibration = with_features(torch.randint(VOCAB, [4096]), 1)
    head.initialise(torch.arange(VOCAB), OutputLayer(embed.weight), calibration[1])
    head.init_induction_heads([calibration], embed)
    head.layers[1].self_attn.register_forward_hook(lambda _module, _inputs, out: fetched.append(out[:, 0]))
    text = torch.randperm(VOCAB - 1)[:60].repeat(2)
    made = head.eval()(*with_features(text, 62), embed)
    is_right = (fetched[0] @ rows.T).argmax(-1) == text[made.label_positions[0]]
    assert is_right[made.counted[0]].float().mean() > 0.8 if copying else is_right[made.counted[0]].sum() < 6


@torch.no_grad()
def test_a_new_markov_head_knows_what_the_target_expects_after_each_token(target):
    head, tokens = random_head(target, "dflash", markov_rank=32, copying=True), torch.randint(20, [2048])
    following = head.vocabulary[5 * torch.arange(20)]
    packed = PackedBatch.of([(tokens, torch.arange(2048) > 0)], 2048, CPU)
    features = dict.fromkeys({*head.taps, target.last_layer}, F.normalize(target.output.weight[following[tokens]]))
    head.init_induction_heads([(packed, features)], target.embed)
    bias = head.logits_after(torch.zeros(1, 32), torch.zeros(1, 200), torch.arange(20)[None])[0]
    assert (head.vocabulary[bias.argmax(-1)] == following).sum() >= 17
