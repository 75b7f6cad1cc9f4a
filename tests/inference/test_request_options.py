"""Log-probabilities, penalties and biases, against transformers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers.doubles import Oracle
from helpers.drafters import DRAFTERS
from helpers.tiny import VOCAB, random_tokens, reference_reply, stock_model

from drafthead.inference import logprobs
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.runtime.errors import InputError

PROMPT = random_tokens(45)


def check_logprobs(found, model, text, first, count):
    """`found` are those of the tokens of `text` from `first` on."""
    expected = model(torch.tensor([text])).logits[0, first - 1 : -1].log_softmax(-1)
    own = expected[range(len(expected)), text[first:]]
    assert [each.logprob for each in found] == pytest.approx(own.tolist(), abs=1e-4)
    for each, (values, tokens) in zip(found, (row.topk(count) for row in expected), strict=True):
        assert [token for token, _ in each.top] == tokens.tolist()
        assert [value for _, value in each.top] == pytest.approx(values.tolist(), abs=1e-4)


def test_a_replys_logprobs_are_transformers_raw_ones_with_any_drafter(target_of, model_folder):
    target = target_of("qwen3")  # its head size suits the kernels, which give the same bits in any pass
    params = SamplingParams(temperature=0.8, repetition_penalty=1.3, seed=5)
    request = Request(PROMPT, 12, params, frequency_penalty=1.0, logprobs=3)
    (plain,) = Engine(target).run([request])
    check_logprobs(plain.logprobs, stock_model(model_folder("qwen3")), PROMPT + plain.tokens, len(PROMPT), 3)
    others = [replace(request, end_tokens=frozenset({plain.tokens[3]})), replace(request, logprobs=None)]
    whole, stopped, silent = Engine(target, Oracle(PROMPT + plain.tokens), batch_size=3).run([request, *others])
    assert whole.logprobs == plain.logprobs and max(whole.accepted) > 3
    assert stopped.logprobs == plain.logprobs[:4] and not silent.logprobs and silent.tokens == plain.tokens


@pytest.mark.parametrize(("name", "kind"), [("llama", "merged"), ("gemma2", "suffix")])
def test_a_prompt_is_scored_whole_despite_chunks_the_prefix_cache_and_preemption(
    name, kind, target_of, model_folder, monkeypatch
):
    target, model, rows = target_of(name), stock_model(model_folder(name)), []
    engine = Engine(target, DRAFTERS[kind](target), batch_size=4, limits=Limits(prefill_chunk=20))
    (earlier,) = engine.run([Request(PROMPT, 4)])
    monkeypatch.setattr(logprobs, "_LOGITS_PER_SLICE", 7 * VOCAB)
    monkeypatch.setattr(target, "logits", lambda hidden: rows.append(len(hidden)) or target.output(hidden))
    full = random_tokens(target.model_info.context)
    requests = [(PROMPT, 0), (PROMPT, 1), (PROMPT[:1], 0), (PROMPT[:5], 0), (full, 0)]
    replies = [engine.add(Request(prompt, count, prompt_logprobs=2)) for prompt, count in requests]
    engine.step(), engine.step()
    engine.scheduler.preempt(engine.scheduler.prefilling)
    for reply in engine.finish(replies):
        check_logprobs(reply.prompt_logprobs, model, reply.request.prompt, 1, 2)
        assert reply.finish_reason == "length" and len(reply.tokens) == reply.request.max_new_tokens
    assert max(rows) == 7 and not engine.kv.cache.lengths
    (later,) = engine.run([Request(full[:100], 4)])
    assert later.cached_tokens > 90 and later.tokens == Engine(target).run([later.request])[0].tokens
    assert replies[1].tokens == earlier.tokens[:1]


def test_penalties_and_biases_follow_openais_formula(target, model_folder):
    bias, presence, frequency = {7: 6.0, 9: 5.5, PROMPT[0]: 5.0, 11: -100.0}, 0.6, 0.4

    def formula(ids, scores):
        counts = Counter(ids[0, len(PROMPT) :].tolist())
        changes = [bias.get(t, 0) - counts[t] * frequency - (counts[t] > 0) * presence for t in range(VOCAB)]
        return scores + torch.tensor(changes)

    expected = reference_reply(stock_model(model_folder()), PROMPT, 30, logits_processor=[formula])
    request = Request(PROMPT, 30, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias)
    fewer = [replace(request, presence_penalty=0), replace(request, frequency_penalty=0), Request(PROMPT, 30)]
    reply, *others = Engine(target, Oracle(PROMPT + expected, 0.8), batch_size=4).run([request, *fewer])
    assert reply.tokens == expected and max(reply.accepted) > 1
    assert all(other.tokens != expected for other in others)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_new_tokens": 0}, "1 or more"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"frequency_penalty": -2.5}, "frequency_penalty"),
        ({"logit_bias": {5: 101}}, "logit_bias"),
        ({"logit_bias": {VOCAB: 1}}, "outside"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": -1}, "logprobs"),
    ],
)
def test_values_out_of_range_are_refused(fields, words, target):
    with pytest.raises(InputError, match=words):
        Engine(target).add(replace(Request(PROMPT, 3), **fields))
