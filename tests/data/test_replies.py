"""Generated replies, and the store that a run fills with them."""

import pytest
from helpers.templates import assistant, system, user
from helpers.tiny import END, reference_reply, stock_model

from drafthead.data.replies import SampleBuilder
from drafthead.data.rows import parse_row
from drafthead.data.settings import DataSettings
from drafthead.data.store import HELD_OUT, ReplyStore
from drafthead.kernels import huge_pages
from drafthead.runtime.errors import InputError

SYSTEM = system()
CHAT = parse_row({"messages": [SYSTEM, user("a<|end|>"), assistant("b"), user("c"), assistant("d")]})


def supervised_runs(sample):
    runs = []
    for at, token in enumerate(sample.tokens):
        if sample.supervised[at]:
            runs += [] if sample.supervised[at - 1] else [[]]
            runs[-1].append(token)
    return runs


def test_each_reply_is_the_targets_own_after_its_own_earlier_ones(target, model_folder):
    chat, model = target.model_info.chat(), stock_model(model_folder())
    writer = SampleBuilder(DataSettings(max_new_tokens=9, temperatures=(0.0,)), chat, 200, seed=0)
    samples = writer.generate([CHAT], target, (), lambda _: None)
    messages, expected = [SYSTEM], []
    for question in ("a<|end|>", "c"):
        messages.append(user(question))
        prompt = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = reference_reply(model, prompt, 9)
        messages.append(assistant(chat.tokenizer.decode(reply, skip_special_tokens=True)))
        expected.append((prompt + reply, [reply]))
    # Random bytes do not survive being read as text, so the second prompt does not extend the first sample.
    assert [(sample.tokens, supervised_runs(sample)) for sample in samples] == expected
    assert all(sample.cut_off and sample.tokens[-1] != END for sample in samples)


def test_a_run_meets_its_budget_and_holds_out_other_prompts(finished_run):
    store = ReplyStore(finished_run / "replies")
    manifest = store.manifest()
    counts = [len(store.reply_tokens(shard)) for shard in manifest["shards"]]
    assert sum(counts[:-1]) < 600 <= sum(counts) == manifest["reply_tokens"]

    def prompts(shards):
        return [tuple(tokens[~replied].tolist()) for tokens, replied in map(store.read, store.samples(shards))]

    everything = prompts([HELD_OUT, *manifest["shards"]])
    assert len(prompts([HELD_OUT])) == 6 and len(set(everything)) == len(everything)


def test_later_turns_keep_the_batch_full_and_a_tight_cache_changes_no_sample(target, monkeypatch):
    rows = [parse_row({"turns": [f"question {row}", *["more"] * (row % 3)]}) for row in range(9)]
    pools, allocate = [], huge_pages.empty
    monkeypatch.setattr(huge_pages, "empty", lambda *shape: pools.append(allocate(*shape)) or pools[-1])

    def write(**settings):
        pools.clear()
        steps, writer = [], SampleBuilder(DataSettings(max_new_tokens=12, **settings), target.model_info.chat(), 250, 0)
        samples = writer.generate(rows, target, [1], steps.append)
        assert all(len(sample.features[1]) == len(sample.tokens) for sample in samples)
        return [(sample.tokens, sample.supervised) for sample in samples], steps

    (alone, _), (together, steps) = write(batch_size=1), write(batch_size=4)
    assert together == alone and sum(steps) / len(steps) > 3.2
    assert write(batch_size=4, cache_gb=1.5e-4)[0] == alone and 1e5 < sum(pool.nbytes for pool in pools) <= 1.5e5
    with pytest.raises(InputError, match=r"data\.cache_gb holds"):
        write(cache_gb=4e-5)
