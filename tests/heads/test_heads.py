"""The verifier hides a bad head, so these tests look at logits, never at text."""

import pytest
import torch
from helpers.doubles import HEADS, forced_logits, random_head
from helpers.tiny import VOCAB, sample
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

from drafthead.heads.base import default_taps
from drafthead.heads.eagle3 import Eagle3, Eagle3Settings
from drafthead.heads.families import family
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.policy import TreeConfig
from drafthead.inference.replay import DrafterFeed
from drafthead.kernels.attention import can_attend
from drafthead.model.packed import PackedBatch
from drafthead.model.target import OutputLayer
from drafthead.training.loss import Objective

CPU = torch.device("cpu")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
VARIANTS = [("medusa", {"own_outputs": True}), ("eagle", {"num_layers": 2, "sliding_window": 2})]
VARIANTS += [("mtp", {"num_layers": 2, "sliding_window": 20, "sliding_layers": (1,)})]


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize(("kind", "settings"), [*((kind, {}) for kind in HEADS), *VARIANTS])
@torch.no_grad()
def test_training_logits_equal_drafting_logits_at_every_step(kind, settings, name, target_of):
    target, steps = target_of(name), 4
    head = random_head(target, kind, steps=steps, **settings)
    packed = PackedBatch.of([sample(150, 9), sample(30, 6, seed=1), sample(12, 5, seed=2)], 256, CPU)
    features = target.features(packed, range(target.last_layer + 1))
    predictions = head(packed, features, target.embed)
    trained = {
        (step, int(at)): logits
        for step, counted in enumerate(predictions.counted)
        for at, logits in zip(
            predictions.label_positions[step, counted],
            head.output(torch.float32, step)(predictions.hidden[step, counted]),
            strict=True,
        )
    }

    drafter, tokens, compared = head_drafter(head, target), packed.tokens.tolist(), 0
    feed = DrafterFeed(drafter, target, TreeConfig(16, 16))
    for slot, (start, end) in enumerate(packed.spans):
        seen = start
        for root in range(start + 8, end - 1, 3):  # a prompt, then accepted paths, with drafting in between
            feed.extend(slot, tokens[seen : root + 1], {layer: states[seen:root] for layer, states in features.items()})
            seen, path = root, tokens[root + 1 : end - 1][: steps - 1]
            for step, logits in enumerate(forced_logits(drafter, slot, tokens[root], root - start, path)):
                scored = logits > -1e3  # a selector scores only its candidates
                assert scored.sum() == (5 if kind == "dflash2" else 200)
                assert_close(logits[scored], trained[step, root + 1 + step][scored], **CLOSE)
                compared += 1
    assert compared > 200
    assert (
        drafter.graphs.counts["replayed"]
        or kind not in ("eagle3", "eagle", "mtp")
        or not can_attend(drafter.cache.pool)
    )


@pytest.mark.parametrize("kind", HEADS)
def test_the_rows_that_count_are_those_that_predict_a_reply_token_of_their_own_sample(kind, target):
    packed = PackedBatch.of([sample(6, 3), sample(4, 1)], 64, CPU)  # replies at 3, 4, 5 and at 7, 8, 9
    head = random_head(target, kind, steps=3)
    predictions = head(packed, target.features(packed, head.taps), target.embed)
    predicted = [
        row[counted].tolist() for row, counted in zip(predictions.label_positions, predictions.counted, strict=True)
    ]
    assert predicted == [[3, 4, 5, 8, 9], [3, 4, 5, 9], [4, 5]]


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "mtp"])
@torch.no_grad()
def test_a_deeper_head_starts_as_its_first_layer_alone(kind, target):
    packed, heads = PackedBatch.of([sample(30, 6)], 64, CPU), []
    features = target.features(packed, range(target.last_layer + 1))
    for layers in (3, 1):
        settings = family(kind).Settings(kind, num_layers=layers)
        heads.append(family(kind)(settings, settings.shape_for(target.model_info.config)).eval())
        heads[-1].initialise(torch.arange(VOCAB), target.output, features)
    heads[1].load_state_dict(heads[0].state_dict(), strict=False)
    deep, shallow = (head(packed, features, target.embed) for head in heads)
    assert_close(deep.hidden[deep.counted], shallow.hidden[deep.counted])


@pytest.mark.parametrize(("layers", "taps"), [(30, (2, 15, 27)), (7, (2, 3, 4)), (4, (1, 2, 3)), (2, (1, 1, 2))])
def test_default_taps_stay_inside_a_shallow_target(layers, taps):
    assert default_taps(layers) == taps


@pytest.mark.parametrize(("layers", "share", "middle"), [(30, 0.75, 22), (8, 0.75, 4), (30, 0.01, 3), (4, 0.75, 2)])
def test_the_middle_tap_stays_between_the_others(layers, share, middle):
    assert Eagle3Settings("eagle3", middle_tap=share).layers(layers)[1] == middle


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((9, 3, 64), (6, 128)), ((15, 5, 64), (10, 128)), ((32, 8, 128), (32, 128)), ((20, 4, 64), (16, 128))],
)
def test_copying_heads_are_wide_ungrouped_and_page_like_the_targets(sizes, expected):
    heads, groups, size = sizes
    config = LlamaConfig(hidden_size=heads * size, num_attention_heads=heads, num_key_value_heads=groups)
    shape = Eagle3Settings("eagle3").shape_for(config)
    assert (shape.heads, shape.head_size) == expected and shape.kv_heads == shape.heads
    assert shape.kv_heads * shape.head_size % (groups * size) == 0
    assert Eagle3Settings("eagle3", copying=False).shape_for(config).kv_heads == groups


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("copying", [True, False])
@torch.no_grad()
def test_before_any_training_induction_heads_fetch_what_followed_the_same_token_before(copying, seed):
    """The target's every state is the embedding of its token, and the text is the same 60 tokens twice."""
    torch.manual_seed(seed)
    config = LlamaConfig(hidden_size=256, num_attention_heads=4, num_key_value_heads=2, vocab_size=VOCAB)
    settings, embed = Eagle3Settings("eagle3", steps=1, copying=copying), torch.nn.Embedding(VOCAB, 256)
    head, fetched = Eagle3(settings, settings.shape_for(config)), []

    def with_features(tokens, prompt):
        packed = PackedBatch.of([(tokens, torch.arange(len(tokens)) >= prompt)], len(tokens), CPU)
        return packed, dict.fromkeys(head.taps, embed(tokens))

    calibration = with_features(torch.randint(VOCAB, [4096]), 1)
    head.initialise(torch.arange(VOCAB), OutputLayer(embed.weight), calibration[1])
    head.init_induction_heads([calibration], embed)
    head.midlayer.self_attn.register_forward_hook(lambda _module, _inputs, out: fetched.append(out[0]))
    text = torch.randperm(VOCAB)[:60].repeat(2)
    predictions = head(*with_features(text, 62), embed)
    right = (
        ((fetched[0] @ embed.weight.T).argmax(-1) == text[predictions.label_positions[0]])[predictions.counted[0]]
        .float()
        .mean()
    )
    assert right > 0.8 if copying else right < 0.1


@torch.no_grad()
def test_dflash_computes_what_the_dflash_model_of_transformers_computes(target):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    head, (tokens, supervised), anchor = random_head(target, "dflash"), sample(30, 5), 20
    head.fold_scales()
    sizes = {key: value for key, value in head.shape.to_config().items() if key not in ("rope_theta", "rope_scaling")}
    config = transformers.MuseGlimmerAssistantConfig(
        **sizes, num_hidden_layers=2, layer_types=["full_attention"] * 2, target_layer_ids=[0, 1, 2]
    )
    reference = transformers.MuseGlimmerAssistantModel(config).eval()
    renamed = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    reference.load_state_dict(
        {renamed.get(key, key): t for key, t in head.state_dict().items() if "lm_head" not in key}
    )

    packed = PackedBatch.of([(tokens, supervised)], 64, CPU)
    features = target.features(packed, head.taps)
    context = torch.cat([features[tap][None, :anchor] for tap in head.taps], dim=-1)
    block = target.embed(torch.tensor([[tokens[anchor], *[head.mask_token] * 4]]))
    ours = head(packed, features, target.embed)
    row = ours.label_positions[0].tolist().index(anchor + 1)
    assert_close(ours.hidden[:, row], reference(block, context).last_hidden_state[0, 1:], **CLOSE)


def test_new_medusa_heads_equal_the_targets_own(target):
    head, packed = random_head(target, "medusa"), PackedBatch.of([sample(12, 3)], 64, CPU)
    features = target.features(packed, head.taps)
    head.initialise(head.vocabulary, target.output, features)
    expected = target.logits(features[target.last_layer][0])[head.vocabulary]
    assert_close(head.lm_head(head(packed, features, target.embed).hidden[:, 0]), expected.expand(4, -1), **CLOSE)


def test_each_medusa_position_is_multiplied_only_by_its_own_output_layer(target):
    head, packed = random_head(target, "medusa", own_outputs=True), PackedBatch.of([sample(40, 3)], 64, CPU)
    features = target.features(packed, head.taps)
    predictions, teacher = head(packed, features, target.embed), target.logits(features[target.last_layer])
    labels = teacher[:, head.vocabulary].softmax(-1)[predictions.label_positions - 1]
    logits = predictions.hidden @ torch.stack(head.lm_head.weight.chunk(4, dim=1)).mT
    expected = -((labels * logits.log_softmax(-1)).sum(-1) * predictions.weights(head.settings.step_decay)).sum()
    with FlopCounterMode(display=False) as counter:
        loss = Objective(head, target)(packed, features)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, list(head.parameters())) for each in (loss, expected)), **CLOSE)
    # The blocks, then four products of [D, H] per prediction: the label, the logits and their two gradients.
    width, counted = head.shape.hidden_size, int(predictions.counted.sum())
    assert counter.get_total_flops() <= 2 * width * (predictions.hidden.numel() + 4 * 200 * counted)


def test_eagle_regresses_on_the_feature_of_the_token_that_it_was_fed(target):
    head, packed = random_head(target, "eagle", steps=1, regression_weight=2.0), PackedBatch.of([sample(6, 3)], 64, CPU)
    (features,) = target.features(packed, head.taps).values()
    predictions = head(packed, {target.last_layer: features}, target.embed)  # rows 1, 2 and 3 count
    assert_close(
        predictions.extra_loss, 2 * 3 * torch.nn.functional.smooth_l1_loss(predictions.hidden[0, :3], features[2:5])
    )
