import json

import pytest
import torch
from helpers.common import thorough
from helpers.doubles import random_head
from helpers.tiny import (
    make_tokenizer,
    random_tokens,
    reference_reply,
    sample,
    save_decisive_model,
    save_model,
    stock_model,
)

import drafthead
from drafthead.formats.head import save_head
from drafthead.formats.stored import open_stored
from drafthead.heads.draft_model import DraftModelSettings
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.drafters import choice
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sampler import Sampler, keyed, rejection
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch

PROMPT = random_tokens(12)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(("rule", "name_of_rule"), [(keyed, "keyed"), (rejection, "rejection")])
def test_a_target_that_drafts_for_itself_is_always_right(rule, name_of_rule, name, target_of, monkeypatch):
    monkeypatch.setattr("drafthead.inference.engine.PREFILL_TOKENS", 5)
    target, policy = target_of(name), FixedPolicy(fixed_tree(chain=4, rule=name_of_rule))
    requests = [
        Request(PROMPT[:length], 26, SamplingParams(temperature=0.8, top_k=30, seed=1), frozenset())
        for length in (12, 3)
    ]
    for reply in Engine(target, ModelDrafter(target, target), policy, 2, Sampler(target.model_info, rule)).run(
        requests
    ):
        assert reply.accepted == [4] * 5


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize(("target_rows", "draft_rows"), [(320, 384), (384, 320)])
def test_a_vocabulary_that_differs_only_in_padding_rows_works(target_rows, draft_rows, tmp_path):
    target = save_model(tmp_path / "target", "qwen3", vocab_size=target_rows)
    draft = save_model(tmp_path / "draft", vocab_size=draft_rows)
    ids = make_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    expected = reference_reply(stock_model(target), ids["input_ids"], 40)
    assert (max(expected) >= 320) == (target_rows > 320)  # tokens that the draft model has no row for
    assert drafthead.load(target, draft, draft_device="cpu").generate("Hi", max_new_tokens=40).token_ids == expected
    assert drafthead.load(target, draft, rule="rejection").generate("Hi", temperature=1.0, seed=0).rounds


def test_another_vocabulary_is_refused_by_name(cli, model_folder, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(save_model(tmp_path / "draft", vocab_size=400))
    outcome = cli("generate", "--target", model_folder(), "--drafter", tmp_path / "draft", "--prompt", "Hi")
    outcome.refused("draft", "another vocabulary", "'<extra>'")


def test_a_draft_model_with_a_shorter_context_costs_speed_only(target, tmp_path):
    short = load_target(ModelInfo(str(save_model(tmp_path, "gpt2", max_position_embeddings=16))), device="cpu")
    (reply,) = Engine(target, ModelDrafter(short, target)).run([Request(PROMPT, 20)])
    assert reply.tokens == Engine(target).run([Request(PROMPT, 20)])[0].tokens


@pytest.mark.parametrize(("seconds", "warned"), [(0.11, True), (0.09, False)])
def test_a_draft_step_above_a_tenth_of_a_pass_gets_a_warning(seconds, warned, cli, model_folder, monkeypatch):
    monkeypatch.setattr(choice, "seconds_per_pass", lambda model: 1.0 if model.model_info.role == "target" else seconds)
    options = ["--target", model_folder(), "--drafter", model_folder("qwen3"), "--max-new-tokens", 2]
    assert ("11% of a target pass" in cli("generate", "--prompt", "Hi", *options).err) == warned


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "phi", "granite"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@torch.no_grad()
def test_the_merged_model_gives_the_logits_that_were_trained(name, target, model_folder, tmp_path):
    stored = open_stored(str(model_folder(name)))
    head = stored.load_for_training(target.model_info, DraftModelSettings("draft_model", "base"), torch.float32)
    for parameter in head.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.05)
    samples = [sample(9, 3), sample(20, 5, seed=1)]
    made = head(PackedBatch.of(samples, 64, target.device), {}, target.embed)
    trained = head.output(torch.float32)(made.hidden[made.counted])
    stored.save(head, tmp_path, {})
    for model, same in [(stock_model(tmp_path), True), (stock_model(model_folder(name)), False)]:
        logits = torch.cat([model(tokens[None]).logits[0, :-1][supervised[1:]] for tokens, supervised in samples])
        assert torch.allclose(logits, trained, atol=2e-4) == same


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize("dtype", ["float32", thorough("bfloat16")])
def test_distillation_raises_acceptance_on_held_out_prompts(dtype, run, tmp_path):
    target, base = save_decisive_model(tmp_path / "target"), stock_model(save_decisive_model(tmp_path / "base"))
    for parameter in base.model.layers.parameters():  # the target's relative, but not the target
        parameter += 0.04 * torch.randn_like(parameter)
    base.save_pretrained(tmp_path / "base")
    settings = [f"target={target}", f"head.init={tmp_path / 'base'}", f"dtype={dtype}", "data.token_budget=3000"]
    settings += ["data.shard_size=128", "train.batch_tokens=512", "train.learning_rate=0.002", "eval.timing=false"]
    settings += ["eval.chain=3", "eval.limit=8", "eval.max_new_tokens=24"]

    def acceptance(name, *more):
        assert run(*settings, f"output={tmp_path / name}", *more, recipe="draft_model").status == 0
        return json.loads((tmp_path / name / "eval" / "report.json").read_text())["overall"]["acceptance_length"]

    assert acceptance("after") > acceptance("before", f"data.replies={tmp_path / 'after'}", "train.max_steps=0")
    assert stock_model(tmp_path / "after" / "head").config.drafthead["type"] == "draft_model"


def test_a_head_is_no_base_for_a_draft_model(run, finished_run):
    run(f"head.init={finished_run / 'head'}", recipe="draft_model").refused("eagle3", "draft_model")


def test_merging_under_the_rejection_rule_keeps_what_a_drafter_guesses(target):
    drafter, tree_config = MergedDrafter(ModelDrafter(target, target), NgramDrafter()), fixed_tree(rule="rejection")
    request = Request(PROMPT, 41, SamplingParams(temperature=1.0, seed=1), frozenset())
    (reply,) = Engine(target, drafter, FixedPolicy(tree_config), sampler=Sampler(target.model_info, rejection)).run(
        [request]
    )
    assert sum(reply.accepted) > 2 * len(reply.accepted)


def test_a_draft_model_trains_on_samples_longer_than_its_context(run, tmp_path):
    short = save_model(tmp_path / "short", "gpt2", max_position_embeddings=16)
    assert run(f"head.init={short}", "data.token_budget=50", "train.max_steps=1", recipe="draft_model").status == 0


def test_the_order_of_drafters_never_changes_the_prompt(target, model_folder, tmp_path):
    for mood in ("calm", "wild"):
        save_head(random_head(target), tmp_path / mood, target.model_info, {"mood": mood}, {})
    names = [str(model_folder()), str(tmp_path / "calm"), str(tmp_path / "wild")]
    assert DecoderPlan(target.model_info, names[:2]).chat.template_args == {"mood": "calm"}
    with pytest.raises(drafthead.InputError, match="different template arguments"):
        DecoderPlan(target.model_info, names)
