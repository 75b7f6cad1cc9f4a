"""Each setting of generation_config.json gives what it gives in transformers' `generate`, or is refused."""

import copy
import json
import shutil
from collections import Counter

import pytest
import torch
from helpers.common import by_default, thorough
from helpers.distributions import p_value
from helpers.doubles import Oracle
from helpers.drafters import DRAFTERS, engine_for
from helpers.serving import serving
from helpers.tiny import END, VOCAB, make_tokenizer, random_tokens, reference_reply, stock_model

import drafthead
from drafthead.data.conversation import Conversation, Turn
from drafthead.data.replies import SampleBuilder
from drafthead.data.settings import DataSettings
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.generation_config import check_generation_config
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.replay import Replay, record
from drafthead.inference.sampler import Sampler, keyed, rejection
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, RunError

TOKENIZER = make_tokenizer()
PROMPTS = [random_tokens(7) * 3, random_tokens(1, seed=1), random_tokens(40, seed=2)]
LENGTH = 40
# Each is made from the plain reply to the first prompt, so that it changes that reply or another.
SETTINGS = {
    "repetition_penalty": lambda plain: 1.3,
    "encoder_repetition_penalty": lambda plain: 1.5,
    "no_repeat_ngram_size": lambda plain: 1,
    "encoder_no_repeat_ngram_size": lambda plain: 1,
    "suppress_tokens": lambda plain: plain[3:6],
    "begin_suppress_tokens": lambda plain: plain[:1],
    "bad_words_ids": lambda plain: [plain[4:7], plain[20:21]],
    "sequence_bias": lambda plain: [[[*plain[2:5], 9], 20.0], [[11], 2.0]],
    "min_length": lambda plain: 35,
    "min_new_tokens": lambda plain: 12,
    "forced_bos_token_id": lambda plain: 7,
    "forced_eos_token_id": lambda plain: END,
    "exponential_decay_length_penalty": lambda plain: [5, 1.5],
    "watermarking_config": lambda plain: {"bias": 2.5, "context_width": 1},
    "stop_strings": lambda plain: [TOKENIZER.decode(plain[8:12])],
}
# What some of them need in order to have any effect on the tiny model.
EARLY_END = {"eos_token_id": [END, 57]}
BESIDE = {
    "min_length": EARLY_END,
    "min_new_tokens": EARLY_END,
    "exponential_decay_length_penalty": {"eos_token_id": [END, 9]},
    "stop_strings": {"suppress_tokens": [token for token in range(VOCAB) if not TOKENIZER.decode(token).isascii()]},
}
SEVERAL = {
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "suppress_tokens": list(range(100, 200)),
    "min_new_tokens": 10,
    "watermarking_config": {"bias": 3.0},
}


@pytest.fixture
def with_settings(model_folder, target, tmp_path):
    """The tiny target with these settings, and transformers' model read from the same folder."""

    def make(settings):
        folder = shutil.copytree(model_folder(), tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, **settings}))
        changed = copy.copy(target)
        changed.model_info = ModelInfo(str(folder))
        return changed, stock_model(folder)

    return make


def references(model):
    return [reference_reply(model, prompt, LENGTH, tokenizer=TOKENIZER) for prompt in PROMPTS]


@pytest.mark.parametrize("key", SETTINGS)
def test_each_setting_gives_the_tokens_of_generate_in_batches_trees_and_chains(key, with_settings):
    beside = BESIDE.get(key, {})
    without = references(with_settings(beside)[1])
    target, model = with_settings(beside | {key: SETTINGS[key](without[0])})
    check_generation_config(target.model_info)
    expected, requests = references(model), [Request(prompt, LENGTH) for prompt in PROMPTS]
    assert expected != without
    assert [reply.tokens for reply in Engine(target, batch_size=2).run(requests)] == expected
    for tree_config in ({"nodes": 12}, {"chain": 5}):
        for request, tokens, other in zip(requests, expected, without, strict=True):
            # One drafter knows the reply. The other drafts the tokens that the setting is there to prevent.
            for drafted in (tokens, other):
                (reply,) = engine_for(target, Oracle(request.prompt + drafted), **tree_config).run([request])
                assert reply.tokens == tokens
                assert drafted is not tokens or len(tokens) < 5 or max(reply.accepted) > 2


@pytest.mark.parametrize("name", by_default(DRAFTERS, "merged", "suffix", "dflash"))
def test_no_drafter_changes_greedy_or_sampled_tokens(name, with_settings):
    target, model = with_settings(SEVERAL)
    requests = [Request(prompt, LENGTH) for prompt in PROMPTS]
    sampled = [
        Request(prompt, LENGTH, SamplingParams(temperature=0.8, top_p=0.7, seed=len(prompt))) for prompt in PROMPTS
    ]
    expected = references(model) + [Engine(target).run([request])[0].tokens for request in sampled]
    replies = engine_for(target, DRAFTERS[name](target), batch_size=4, nodes=12).run(requests + sampled)
    assert [reply.tokens for reply in replies] == expected


@pytest.mark.parametrize(
    ("rule", "tree_config"), [thorough(keyed, fixed_tree(3)), (rejection, fixed_tree(rule="rejection"))]
)
def test_a_watermark_comes_after_the_temperature_and_the_filters(rule, tree_config, with_settings):
    target, model = with_settings({"watermarking_config": {"bias": 1.5}, "repetition_penalty": 1.5})
    options, ids, expected = {"temperature": 0.4, "top_k": 4}, torch.tensor([PROMPTS[0]]), {}

    def probabilities(ids):
        asked = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
        return model.generate(ids, **options, **asked).scores[0][0].softmax(-1)

    for first, p in enumerate(probabilities(ids).tolist()):
        if p:
            after = probabilities(torch.cat([ids, torch.tensor([[first]])], dim=1)).tolist()
            expected |= {(first, second): p * q for second, q in enumerate(after) if q}
    engine = Engine(
        target, ModelDrafter(target, target), FixedPolicy(tree_config), 20, Sampler(target.model_info, rule)
    )
    replies = engine.run(Request(PROMPTS[0], 3, SamplingParams(**options, seed=seed)) for seed in range(300))
    assert any(sum(reply.accepted) for reply in replies)
    assert p_value(Counter(tuple(reply.tokens[:2]) for reply in replies), expected) > 0.001


def test_the_server_replay_and_reply_writing_give_the_tokens_of_generate(with_settings):
    target, model = with_settings(SEVERAL)
    chat, message = target.model_info.chat(), {"role": "user", "content": "Hello"}
    prompt = chat.encode_prompt([message])
    expected = reference_reply(model, prompt, LENGTH)
    with serving(target, ["ngram"]) as served:
        answer = served.chat(temperature=0, max_tokens=LENGTH, return_token_ids=True).json()
    assert answer["choices"][0]["token_ids"] == expected
    recordings = record(target, [Request(prompt, LENGTH)], (), 1)
    assert Replay(target, NgramDrafter(), FixedPolicy(fixed_tree())).replay(recordings)[0].tokens == expected
    writer = SampleBuilder(DataSettings(max_new_tokens=LENGTH, temperatures=(0.0,)), chat, 200, seed=0)
    (sample,) = writer.generate([Conversation((Turn((message,)),))], target, (), lambda _: None)
    assert sample.tokens == prompt + expected


def test_a_preempted_request_goes_on_with_the_same_tokens(with_settings):
    target, model = with_settings(SEVERAL | {"forced_eos_token_id": END})
    engine = Engine(target)
    reply = engine.add(Request(PROMPTS[0], LENGTH))
    for _ in engine.steps([reply]):
        if len(reply.tokens) == 5 and not engine.scheduler.preemptions:
            engine.scheduler.preempt([reply])
    assert reply.tokens == references(model)[0] and engine.scheduler.preemptions


def test_a_request_brings_its_own_penalty_and_processors(with_settings):
    def favour_the_next_id(ids, scores):
        return scores + 3 * (torch.arange(VOCAB) == ids[0, -1] + 1)

    target, model = with_settings({"repetition_penalty": 1.3})
    prompt = PROMPTS[0]
    cases = [
        (Request(prompt, LENGTH), {}),
        (Request(prompt, LENGTH, SamplingParams(repetition_penalty=1)), {"repetition_penalty": 1.0}),
        (Request(prompt, LENGTH, logits_processors=(favour_the_next_id,)), {"logits_processor": [favour_the_next_id]}),
    ]
    expected = [reference_reply(model, prompt, LENGTH, **options) for _, options in cases]
    replies = engine_for(target, Oracle(prompt + expected[2]), batch_size=3).run(request for request, _ in cases)
    assert [reply.tokens for reply in replies] == expected and len(set(map(tuple, expected))) == 3


def test_a_stop_string_may_be_a_special_token_and_ignoring_end_tokens_ignores_it(with_settings):
    settings = {"stop_strings": "<|turn|>", "sequence_bias": [[[1], 4.0]], "exponential_decay_length_penalty": [30, 2]}
    target, model = with_settings(settings)
    stopped, unended = Engine(target).run([Request(PROMPTS[0], LENGTH, end_tokens=e) for e in (None, frozenset())])
    assert (stopped.tokens, stopped.tokens[-1], stopped.finish_reason) == (references(model)[0], 1, "stop")
    assert len(unended.tokens) == LENGTH


def test_an_older_model_keeps_its_settings_in_config_json(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"encoder_repetition_penalty": 2.0}))
    prompt = ModelInfo(str(folder)).chat().encode_prompt([{"role": "user", "content": "Hello"}])
    reply = drafthead.load(folder, device="cpu").generate("Hello", max_new_tokens=LENGTH)
    plain, expected = (reference_reply(stock_model(each), prompt, LENGTH) for each in (model_folder(), folder))
    assert reply.token_ids == expected != plain


def test_bans_that_leave_no_token_are_named(with_settings):
    target, _ = with_settings({"suppress_tokens": list(range(VOCAB))})
    with pytest.raises(RunError, match="rule out every token"):
        Engine(target).run([Request(PROMPTS[0], 3)])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("guidance_scale", 1.5),
        ("penalty_alpha", 0.6),
        ("dola_layers", "high"),
        ("force_words_ids", [[5]]),
        ("token_healing", True),
        ("watermarking_config", {"ngram_len": 5, "keys": [1, 2]}),
        ("bad_words_ids", [[VOCAB]]),
        ("bad_words_ids", [5]),
        ("forced_eos_token_id", VOCAB),
        ("no_repeat_ngram_size", "three"),
        ("repetition_penalty", -1),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(key, value, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(InputError, match=f"sets {key} in its generation_config.json.*Remove {key}"):
        drafthead.load(folder)


@pytest.mark.filterwarnings("ignore:A step of the draft model")
def test_only_commands_that_decode_with_the_target_refuse_it(with_settings, cli, run, jsonl, model_folder, tmp_path):
    beams, rows = with_settings({"num_beams": 2})[0].model_info.folder, jsonl([{"prompt": "Hi"}])
    cli("generate", "--target", beams, "--prompt", "Hi").refused("num_beams")
    cli("serve", "--target", beams, "--port", 0).refused("num_beams")
    cli("eval", "--target", beams, "--data", rows, "--out", tmp_path / "out").refused("num_beams")
    run(f"target={beams}").refused("num_beams")
    run(f"target={beams}", "--plan").refused("num_beams")
    assert cli("inspect", "--target", beams, rows).status == 0
    assert drafthead.load(model_folder(), beams, device="cpu").generate("Hi", max_new_tokens=3).token_ids


def test_settings_that_are_off_or_the_requests_own_change_nothing(with_settings):
    off = {"num_beams": 1, "guidance_scale": 1.0, "bad_words_ids": [], "no_repeat_ngram_size": 0, "length_penalty": 2}
    target, _ = with_settings(off | {"do_sample": True, "temperature": 0.6, "max_length": 9, "chat_format": "chatml"})
    assert target.model_info.generation.describe() == {"eos_token_id": [END]}
