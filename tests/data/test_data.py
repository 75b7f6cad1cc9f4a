from collections import Counter

import torch
from helpers.templates import assistant, system, user
from helpers.tiny import END, reference_reply, stock_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from drafthead.data.packing import load_batch, pack
from drafthead.data.replies import SampleBuilder
from drafthead.data.rows import parse_row
from drafthead.data.self_prompts import SelfPrompts, draw_opening
from drafthead.data.settings import DataSettings
from drafthead.data.store import HELD_OUT, ReplyStore, SampleRef
from drafthead.data.vocabulary import count_tokens, most_frequent_tokens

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


def test_kept_features_equal_those_computed_in_training(finished_run, target):
    store, layers = ReplyStore(finished_run / "replies"), [1, 2, 3, 4]
    samples = store.samples(store.manifest()["shards"])[5:11]
    assert all(store.read_features(sample, layers) for sample in samples)
    packed, kept = load_batch(store, samples, target, layers)
    assert not store.read_features(samples[0], [0, *layers])
    _, computed = load_batch(store, samples, target, [0, *layers])
    read = packed.positions.roll(-1) > 0  # a sample's last token is never fed to the target
    for layer in layers:
        assert_close(kept[layer][read], computed[layer][read], atol=2e-4, rtol=1e-4)


def test_a_run_meets_its_budget_and_holds_out_other_prompts(finished_run):
    store = ReplyStore(finished_run / "replies")
    manifest = store.manifest()
    counts = [len(store.reply_tokens(shard)) for shard in manifest["shards"]]
    assert sum(counts[:-1]) < 600 <= sum(counts) == manifest["reply_tokens"]

    def prompts(shards):
        return [tuple(tokens[~replied].tolist()) for tokens, replied in map(store.read, store.samples(shards))]

    everything = prompts([HELD_OUT, *manifest["shards"]])
    assert len(prompts([HELD_OUT])) == 6 and len(set(everything)) == len(everything)


def test_self_prompts_span_the_workloads_and_follow_the_seed(target, tmp_path):
    assert Counter(draw_opening(index, index)[0] for index in range(100)) == {
        "chat": 45,
        "code": 25,
        "math": 20,
        "other": 10,
    }

    def first_shard(folder, seed):
        settings = DataSettings(shard_size=6, held_out=2)
        return next(SelfPrompts(tmp_path / folder, settings, target.model_info.chat(), lambda: target, seed).shards())

    assert first_shard("a", 0) == first_shard("b", 0) != first_shard("c", 1)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=300), st.integers(0, 9))
def test_packing_places_every_sample_once(lengths, seed):
    samples = [SampleRef(str(number), 0, length) for number, length in enumerate(lengths)]
    batches = pack(samples, 100, seed)
    assert sorted(sample for batch in batches for sample in batch) == sorted(samples)
    assert all(sum(sample.length for sample in batch) <= 100 for batch in batches)


def test_the_draft_vocabulary_is_the_commonest_tokens_in_ascending_order():
    replies = [torch.tensor([9, 9, 4, 7]), torch.tensor([7, 9, 5])]
    assert most_frequent_tokens(count_tokens(replies, 12), 3).tolist() == [4, 7, 9]
    assert most_frequent_tokens(count_tokens(replies, 12), 6).tolist() == [0, 1, 4, 5, 7, 9]
