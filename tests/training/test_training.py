import json
from dataclasses import replace

import pytest
import torch
from helpers.common import by_default, weights
from helpers.doubles import HEADS, overrides_for, random_head
from helpers.interrupts import interrupt_at
from helpers.tiny import sample, save_decisive_model, stock_model
from safetensors.torch import load_file
from torch.testing import assert_close

import drafthead
from drafthead.heads.families import FAMILIES
from drafthead.model.packed import PackedBatch
from drafthead.runtime.distributed import Ranks
from drafthead.training import loss as loss_module
from drafthead.training.batches import BatchLoader
from drafthead.training.loss import Objective, SampledSoftmax, distillation_loss
from drafthead.training.optimizer import ElementwiseOptimizer, Muon
from drafthead.training.settings import TrainSettings
from drafthead.training.validation import _SHARPNESS_GRID, _likelihood, count_hits


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_chunked_loss_and_its_gradient_equal_the_plain_ones(name, target_of, model_folder, monkeypatch):
    monkeypatch.setattr(loss_module, "ROWS_PER_CHUNK", 17)
    target, model = target_of(name), stock_model(model_folder(name))
    head, samples = random_head(target).requires_grad_(True), [sample(40, 9), sample(21, 6, seed=1)]

    student = replace(head.output(torch.float32), softcap=target.output.softcap)

    def gradients(length, loss_of):
        packed = PackedBatch.of(samples, length, target.device)
        features = target.features(packed, [*head.taps, target.last_layer])
        loss = loss_of(head(packed, features, target.embed), features[target.last_layer])
        return loss, torch.autograd.grad(loss, list(head.parameters()))

    def plain(predictions, _):
        labels = torch.cat([model(tokens[None]).logits[0] for tokens, _ in samples])[:, head.vocabulary].softmax(-1)
        steps = zip(predictions.hidden, predictions.label_positions, predictions.counted, strict=True)
        return sum(
            0.8**step
            * torch.nn.functional.cross_entropy(student(hidden[counted]), labels[at[counted] - 1], reduction="sum")
            for step, (hidden, at, counted) in enumerate(steps)
        )

    def chunked(predictions, last):
        teacher = target.output.restricted_to(head.vocabulary)
        return distillation_loss(predictions, student, teacher, last, 0.8)

    assert_close(gradients(192, chunked), gradients(61, plain), atol=1e-4, rtol=1e-3)  # padding changes nothing


def test_a_token_outside_the_draft_vocabulary_is_a_miss(target, model_folder):
    head, (tokens, supervised) = random_head(target, draft_vocab_size=2, steps=1), sample(200, 4)
    choices = stock_model(model_folder())(tokens[None]).logits[0, 3:-1].argmax(-1)
    head.vocabulary = torch.tensor([int(choices.mode().values), 319])
    head.lm_head.weight.zero_()  # it always guesses its first token
    packed = PackedBatch.of([(tokens, supervised)], 256, target.device)
    hits, rows, _ = count_hits(head, target, [(packed, target.features(packed, range(5)))])
    assert float(hits / rows) == pytest.approx(float((choices == choices.mode().values).float().mean()), abs=1e-4)


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_muon_moves_as_pytorchs_does(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    reference = torch.optim.Muon([theirs], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    muon = Muon([ours], Ranks(ours.device), TrainSettings())
    optimizer = ElementwiseOptimizer([ours], [], TrainSettings(learning_rate=0.01, weight_decay=0.1))
    for _ in range(10):
        ours.grad, theirs.grad = (gradient := torch.randn(shape)), gradient.clone()
        muon.replace_gradients(lambda matrix: matrix.grad, lambda matrix, update: matrix.grad.copy_(update))
        optimizer.step(), reference.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize("shape", [(48, 22), (22, 48)])
def test_with_muon_rows_each_block_moves_as_a_matrix_of_its_own(shape):
    def update(gradient, rows):
        matrix, found = torch.nn.Parameter(gradient), []
        muon = Muon([matrix], Ranks(gradient.device), TrainSettings(muon_rows=rows))
        muon.replace_gradients(lambda each: each.data, lambda _, update: found.append(update))
        return found[0]

    gradient, side = torch.randn(shape, generator=torch.Generator().manual_seed(0)), shape.index(22)
    apart = torch.cat([update(block, None) for block in gradient.split(8, side)], side)
    assert (update(gradient, 10) - apart).norm() < 0.03 * apart.norm() < (update(gradient, None) - apart).norm()


def test_a_sampled_softmax_has_the_steps_tokens_the_most_frequent_and_in_time_all_others():
    vocabulary, replies = torch.arange(0, 200, 2), torch.tensor([4, 4, 7, 10])
    sampled_softmax = SampledSoftmax(vocabulary, counts=torch.arange(200), size=20)
    drawn = [set(vocabulary[sampled_softmax.candidates(replies, seed)].tolist()) for seed in range(400)]
    assert {len(tokens) for tokens in drawn} == {20}
    assert set.intersection(*drawn) == {4, 10, *range(170, 200, 2)} and set.union(*drawn) == set(range(0, 200, 2))
    assert sampled_softmax.candidates(torch.arange(60), seed=0).tolist() == list(range(30))
    assert SampledSoftmax(vocabulary, torch.arange(200), size=100).candidates(replies, seed=0) is None


def test_a_sampled_softmax_loss_is_that_of_a_head_with_no_other_tokens(target):
    head, candidates = random_head(target), torch.arange(3, 200, 5)
    packed = PackedBatch.of([sample(40, 9)], 64, target.device)
    features = target.features(packed, range(target.last_layer + 1))
    found = Objective(head, target)(packed, features, candidates)
    assert found != Objective(head, target)(packed, features)
    head.vocabulary, head.lm_head.weight.data = head.vocabulary[candidates], head.lm_head.weight[candidates]
    assert_close(found, Objective(head, target)(packed, features))


def test_the_rate_warms_up_holds_and_falls():
    settings = TrainSettings(learning_rate=1.0, warmup_steps=2, decay_share=0.5)
    assert [settings.learning_rate_at(step, 8) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("kind", by_default(HEADS, *FAMILIES))
def test_a_head_that_has_learnt_one_reply_drafts_nearly_all_of_it(kind, run, jsonl, tmp_path):
    """Any mismatch of shift, position or state between training and drafting leaves this near 1."""
    folder = save_decisive_model(tmp_path / "model", hidden_size=128)  # a Medusa head has one matrix to learn with
    data = [f"target={folder}", f"data.sources={jsonl([{'turns': ['What is the sum?']}])}", "data.temperatures=[0]"]
    training = ["data.max_new_tokens=41", "train.epochs=150", "train.learning_rate=0.01", "head.steps=4"]
    head = [*overrides_for(kind), "head.draft_vocab_size=320"]
    assert run(*data, *training, *head, "stages=[replies,train]", recipe=HEADS[kind][0]).status == 0
    decoder = drafthead.load(folder, tmp_path / "run" / "head", chain=4, device="cpu")
    assert decoder.generate("What is the sum?", max_new_tokens=41).acceptance_length >= 4


@pytest.mark.parametrize(
    ("kind", "setting"), [*((kind, "dtype=bfloat16") for kind in HEADS), ("eagle3", "train.optimizer=adamw")]
)
def test_every_trained_tensor_moves_and_stays_float32(kind, setting, run, tmp_path):
    steps = ["train.max_steps=2", "train.checkpoint_every=1", "data.token_budget=100", "stages=replies,train"]
    assert run(setting, *steps, *overrides_for(kind), recipe=HEADS[kind][0]).status == 0
    before, after = map(load_file, sorted((tmp_path / "run" / "train").glob("step-*")))
    frozen = {"head/vocabulary", "head/fc.scale"} & after.keys()
    assert {name for name in after if torch.equal(before[name], after[name])} == frozen
    assert {tensor.dtype for name, tensor in after.items() if name not in frozen} == {torch.float32}


@pytest.mark.parametrize("damage", [False, True])
def test_ctrl_c_loses_no_step_and_the_resumed_head_is_the_same(damage, run, finished_run, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 23)
    stopped = run("train.checkpoint_every=10")
    assert stopped.status == 1 and "Interrupted" in stopped.err and not (tmp_path / "run" / "head").exists()
    monkeypatch.undo()
    if damage:
        newest = tmp_path / "run" / "train" / "step-00000023.safetensors"
        newest.write_bytes(newest.read_bytes()[:5000])
    resumed = run()
    assert f"after step {20 if damage else 23} " in resumed.out and ("damaged" in resumed.out) == damage
    assert weights(tmp_path / "run") == weights(finished_run)


@pytest.mark.parametrize("family", ["eagle", "dflash"])
def test_families_that_draw_random_numbers_resume_exactly_too(family, run, finished_run, tmp_path, monkeypatch):
    settings = [f"data.replies={finished_run}", "train.max_steps=6", "train.batch_tokens=512", "stages=train"]
    assert run(*settings, f"output={tmp_path / 'undisturbed'}", recipe=family).status == 0
    interrupt_at(monkeypatch, 3)
    assert run(*settings, recipe=family).status == 1
    monkeypatch.undo()
    assert run(*settings, recipe=family).status == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "undisturbed")


def test_a_diverging_run_stops_with_its_cause_and_keeps_the_last_good_checkpoint(run, tmp_path):
    outcome = run("train.learning_rate=1e7", "train.checkpoint_every=1")
    assert outcome.status == 1 and "diverged" in outcome.err and "train.learning_rate" in outcome.err
    last = sorted((tmp_path / "run" / "train").iterdir())[-1]
    assert str(last) in outcome.err and all(tensor.isfinite().all() for tensor in load_file(last).values())
    assert not (tmp_path / "run" / "head").exists()


def test_features_that_overflow_are_named_as_the_cause(run, monkeypatch):
    original = BatchLoader.load

    def overflowing(*arguments):
        packed, features = original(*arguments)
        return packed, {layer: states * torch.inf for layer, states in features.items()}

    monkeypatch.setattr(BatchLoader, "load", overflowing)
    outcome = run()
    assert outcome.status == 1 and "hidden states" in outcome.err and "dtype=float32" in outcome.err


def test_a_warm_start_on_other_data_keeps_the_vocabulary_and_the_function(run, finished_run, tmp_path):
    assert run(f"head.init={finished_run}", "seed=5", "head.draft_vocab_size=99", "train.max_steps=0").status == 0
    assert weights(tmp_path / "run") == weights(finished_run)


def test_the_head_records_its_held_out_accuracy(finished_run):
    training = json.loads((finished_run / "head" / "config.json").read_text())["drafthead"]["training"]
    assert len(training["held_out_accuracy"]) == 3 and training["reply_tokens"] >= 600


def test_calibration_finds_the_labels_temperature_whatever_the_labels_that_no_tree_would_hold():
    torch.manual_seed(0)
    logits = (3 * torch.randn(20_000, 32)).sort(descending=True).values
    labels = (1.5 * logits).softmax(-1).multinomial(1)
    labels[::5] = 31  # the head's last guess
    assert _SHARPNESS_GRID[_likelihood(logits, labels == torch.arange(32)).argmax()] == 1.5
