import time
from dataclasses import astuple, replace

import pytest
from helpers.common import by_default
from helpers.doubles import Oracle, random_head
from helpers.drafters import DRAFTERS, engine_for
from helpers.tiny import (
    ARCHITECTURES,
    END,
    RECURRENT,
    make_tokenizer,
    random_tokens,
    reference_reply,
    save_model,
    stock_model,
)

from drafthead.inference import engine as engine_module
from drafthead.inference.drafters.base import Drafter, DrafterWrapper
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.heads import AutoregressiveDrafter
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.replay import Replay, record
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.runtime.errors import InputError, RunError

PROMPT = random_tokens(7) * 3


@pytest.mark.parametrize(
    "name", by_default(ARCHITECTURES | RECURRENT, "llama", "mistral", "qwen3", "gemma2", "gpt2", "qwen3_5")
)
def test_every_drafter_is_lossless_on_every_target_family(name, target_of, model_folder):
    """Greedy tokens are those of `generate`, sampled ones those of plain decoding, far past the sliding window."""
    target, sampled = (
        target_of(name),
        Request(PROMPT, 20, SamplingParams(temperature=0.9, top_k=50, top_p=0.95, seed=3)),
    )
    expected = [
        (Request(PROMPT, 20), reference_reply(stock_model(model_folder(name)), PROMPT, 20)),
        (sampled, Engine(target).run([sampled])[0].tokens),
    ]
    for request, tokens in expected:
        drafters = {kind: make(target) for kind, make in DRAFTERS.items()}
        drafters["draft model"] = ModelDrafter(target_of("llama"), target)
        drafters |= {"perfect": Oracle(PROMPT + tokens), "partly right": Oracle(PROMPT + tokens, accuracy=0.7)}
        drafters["merged with one that is right"] = MergedDrafter(LookaheadDrafter(), Oracle(PROMPT + tokens, 0.9))
        for kind, drafter in drafters.items():
            for tree_config in ({"nodes": 10}, {"chain": 3}):
                (reply,) = engine_for(target, drafter, **tree_config).run([request])
                assert reply.tokens == tokens, (kind, tree_config)
                assert kind != "perfect" or sum(reply.accepted) > len(tokens) / 2


@pytest.mark.parametrize(
    ("name", "kind"),
    [*(("llama", kind) for kind in DRAFTERS if kind != "suffix"), ("gemma2", "eagle3"), ("qwen3_5", "ngram")],
)
def test_a_request_decodes_the_same_alone_and_among_others(name, kind, target_of):
    target = target_of(name)
    sampling_params = [
        SamplingParams(),
        SamplingParams(temperature=0.7, seed=1),
        SamplingParams(temperature=0.7, seed=2),
        SamplingParams(temperature=1.2, top_k=5, seed=1),
    ]
    requests = [
        Request(random_tokens(3 + 9 * i % 40, i) * 2, 1 + 7 * i % 30, sampling_params[i % 4]) for i in range(11)
    ]
    alone = engine_for(target, DRAFTERS[kind](target)).run(requests)
    engine = engine_for(target, DRAFTERS[kind](target), batch_size=4)
    together = engine.run(requests)
    assert [(g.tokens, g.accepted) for g in together] == [(g.tokens, g.accepted) for g in alone]
    assert not engine.kv.cache.lengths and not engine.scheduler.running


@pytest.mark.parametrize(("name", "kind"), [("llama", "eagle3"), ("mistral", "dflash"), ("gemma2", "ngram")])
def test_prompts_that_begin_alike_share_that_pass_and_decode_the_same(name, kind, target_of, monkeypatch):
    target, passes = target_of(name), []
    requests = [
        Request(PROMPT + random_tokens(i % 4 * 3, i), 5 + 3 * i, SamplingParams(temperature=0.5, seed=i))
        for i in range(7)
    ]
    alone = engine_for(target, DRAFTERS[kind](target)).run(requests)
    extend = target.extend
    monkeypatch.setattr(
        target,
        "extend",
        lambda forward_batch, *rest: passes.append(forward_batch.tokens.shape) or extend(forward_batch, *rest),
    )
    together = engine_for(target, DRAFTERS[kind](target), batch_size=5).run(requests)
    assert [(g.tokens, g.accepted) for g in together] == [(g.tokens, g.accepted) for g in alone]
    assert passes[0] == (1, len(PROMPT)) and all(reply.cached_tokens >= len(PROMPT) - 1 for reply in together[1:])


@pytest.mark.parametrize("kind", ["ngram", "eagle3", "dflash", "medusa"])
def test_replay_gives_the_live_decoders_rounds(kind, target):
    requests = [Request(random_tokens(9, i) * 2, 40, SamplingParams(temperature=i % 2 * 0.8, seed=i)) for i in range(6)]
    live = engine_for(target, DRAFTERS[kind](target), nodes=30).run(requests)
    replay = Replay(target, DRAFTERS[kind](target), FixedPolicy(fixed_tree(30)), batch_size=4)
    replayed = replay.replay(record(target, requests, range(4), batch_size=3))
    assert [(g.tokens, g.accepted) for g in replayed] == [(g.tokens, g.accepted) for g in live]
    assert sum(sum(g.accepted) for g in live) > 0


def test_a_perfect_chain_of_k_scores_k_plus_one_and_a_useless_one_scores_one(target):
    (plain,) = Engine(target).run([Request(PROMPT, 13)])
    assert plain.accepted == [0] * 12 and sum(plain.rejected) == 0
    (perfect,) = engine_for(target, Oracle(PROMPT + plain.tokens), chain=3).run([Request(PROMPT, 13)])
    assert perfect.accepted == [3, 3, 3] and sum(perfect.rejected) == 0
    (useless,) = engine_for(target, Oracle(PROMPT + plain.tokens, 0.0), chain=3).run([Request(PROMPT, 13)])
    assert useless.accepted == [0] * 12 and sum(useless.rejected) == 11  # the last round has no room for a draft


def test_any_end_token_or_limit_stops_inside_an_accepted_run(target):
    request = Request(PROMPT, 12, SamplingParams(temperature=1.0, seed=5))
    text = Engine(target).run([request])[0].tokens
    for at, token in enumerate(text):
        engine = engine_for(target, Oracle(PROMPT + text), chain=5)
        stopped, cut, both = engine.run(
            [
                replace(request, end_tokens=frozenset({END, token})),
                replace(request, max_new_tokens=at + 1),
                replace(request, max_new_tokens=text.index(token) + 1, end_tokens=frozenset({token})),
            ]
        )
        assert (stopped.tokens, stopped.finish_reason) == (text[: text.index(token) + 1], "stop")
        assert (both.tokens, both.finish_reason) == (stopped.tokens, "stop")
        assert (cut.tokens, cut.finish_reason) == (text[: at + 1], "length")
        assert sum(stopped.accepted) + len(stopped.accepted) == len(stopped.tokens) - 1


def test_a_rejected_draft_of_the_end_token_stops_nothing(target):
    (plain,) = Engine(target).run([Request(PROMPT, 10)])
    (reply,) = engine_for(target, Oracle(PROMPT + plain.tokens, 0.5, wrong=(END,))).run([Request(PROMPT, 10)])
    assert (reply.tokens, reply.finish_reason) == (plain.tokens, "length")


def test_all_end_tokens_of_the_generation_config_count(tmp_path):
    model = stock_model(save_model(tmp_path, "qwen3"))
    model.generation_config.eos_token_id = [END, reference_reply(model, PROMPT, 6)[-1]]
    model.save_pretrained(tmp_path)
    (reply,) = Engine(load_target(ModelInfo(str(tmp_path)), device="cpu")).run([Request(PROMPT, 20)])
    assert (reply.tokens, reply.finish_reason) == (reference_reply(model, PROMPT, 20), "stop")


def test_a_reply_ends_at_an_end_token_that_only_the_tokenizer_names(tmp_path):
    model, tokenizer = stock_model(save_model(tmp_path, "qwen3")), make_tokenizer()
    unended = reference_reply(model, PROMPT, 20)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(unended[5])
    tokenizer.save_pretrained(tmp_path)
    (reply,) = Engine(load_target(ModelInfo(str(tmp_path)), device="cpu")).run([Request(PROMPT, 20)])
    assert reply.tokens == reference_reply(model, PROMPT, 20, eos_token_id=[END, unended[5]]) != unended
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_prompt_near_the_end_of_the_context_shrinks_the_tree(name, target_of, model_folder, monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_TOKENS", 50)  # and it is prefilled in chunks
    target, prompt = target_of(name), random_tokens(253)
    engine = engine_for(target, MergedDrafter(DRAFTERS["merged"](target), ModelDrafter(target, target)))
    (reply,) = engine.run([Request(prompt, 100)])
    assert (reply.tokens, reply.finish_reason) == (
        reference_reply(stock_model(model_folder(name)), prompt, 3),
        "length",
    )
    with pytest.raises(InputError, match="256 tokens"):
        engine.add(Request(random_tokens(256), 1))


def test_an_aborted_request_gives_back_its_slot_and_disturbs_no_other(target):
    engine = engine_for(target, NgramDrafter(), batch_size=2)
    first, second, third = (engine.add(Request(random_tokens(9, seed), 15)) for seed in range(3))
    engine.step(), engine.step()
    engine.abort(first), engine.abort(third)
    while engine.step():
        pass
    assert (first.finish_reason, third.finish_reason, third.tokens) == ("abort", "abort", [])
    assert second.tokens == Engine(target).run([second.request])[0].tokens
    assert not engine.kv.cache.lengths


def test_a_head_full_of_nan_costs_speed_only(target):
    head = random_head(target)
    head.fc.weight.data.fill_(float("nan"))
    (reply,) = engine_for(target, AutoregressiveDrafter(head, target)).run([Request(PROMPT, 10)])
    assert reply.tokens == Engine(target).run([Request(PROMPT, 10)])[0].tokens


def test_logits_that_overflow_stop_decoding(target, monkeypatch):
    monkeypatch.setattr(target, "logits", lambda hidden: target.output(hidden) * float("nan"))
    with pytest.raises(RunError, match="not finite"):
        Engine(target).run([Request(PROMPT, 3)])


def test_each_part_of_a_round_and_the_first_token_are_timed(target, monkeypatch):
    """The clock moves only inside four calls, and by another power of ten in each."""
    now = [time.perf_counter()]

    def slow_down(owner, method, seconds):
        original = getattr(owner, method)

        def call(*arguments):
            now[0] += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, method, call)

    engine = engine_for(target, Drafter())  # it drafts nothing, so each round yields one token
    engine.runner.graphs.records = False  # a replay would not call `extend`
    first, second = (engine.add(Request(PROMPT, 5)) for _ in range(2))
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    slow_down(engine.drafter, "propose", 1000)
    slow_down(target, "extend", 100)
    slow_down(engine.sampler, "sample", 10)
    slow_down(engine.drafter, "observe", 1)
    engine.finish([first, second])
    assert astuple(engine.round_seconds) == pytest.approx((8000, 800, 80, 8))  # eight rounds, without the prefills
    assert engine.decode_seconds == pytest.approx(8888)
    assert first.first_token_seconds == pytest.approx(110, abs=0.9)
    assert second.first_token_seconds == pytest.approx(111 + 4 * 1111 + 111, abs=0.9)  # it waited for the first


def test_a_wrapped_or_merged_drafter_declares_what_its_parts_need(target):
    head = DRAFTERS["eagle3"](target)
    merged = MergedDrafter(head, LookaheadDrafter(), DRAFTERS["suffix"](target))
    for drafter in (merged, DrafterWrapper(merged)):
        assert (drafter.caches, drafter.layers, drafter.max_guesses) == ([head.cache], tuple(head.layers), 14)
        assert drafter.remembers_replies and not drafter.replayable and not drafter.copies_text


def test_a_refused_request_leaves_none_of_its_batch_queued(target):
    engine = Engine(target)
    with pytest.raises(InputError, match="empty"):
        engine.run([Request(PROMPT, 4), Request([], 4)])
    assert not engine.scheduler.waiting
