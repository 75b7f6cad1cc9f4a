"""Prompts that the target writes itself."""

from collections import Counter

from drafthead.data.prompt_openings import FOLLOW_UP_SHARE, draw_opening
from drafthead.data.self_prompts import SelfPrompts
from drafthead.data.settings import DataSettings


def test_openings_span_workloads_and_turns_and_have_the_languages_that_a_tokenizer_is_made_for():
    small, large = ([draw_opening(index, index, size) for index in range(2000)] for size in (49_152, 151_936))
    assert Counter(each.workload for each in small) == {"chat": 900, "code": 500, "math": 400, "other": 200}
    assert abs(sum(bool(each.follow_up) for each in small) / 2000 - FOLLOW_UP_SHARE) < 0.04
    few, many = (sum(not each.text.isascii() for each in openings) for openings in (small, large))
    assert 10 < few < 60 and 150 < many < 280


def test_self_prompts_follow_the_seed_and_have_second_turns_where_those_fit(target, tmp_path):
    def prompts(folder, seed=0, max_new_tokens=8):
        settings = DataSettings(shard_size=8, held_out=8, max_new_tokens=max_new_tokens)
        return SelfPrompts(tmp_path / folder, settings, target.model_info.chat(), lambda: target, seed)

    first = next(prompts("a").shards())
    assert first == next(prompts("b").shards()) != next(prompts("c", seed=1).shards())
    assert {len(row.turns) for row in first} == {1, 2}
    assert {len(row.turns) for row in [*prompts("a").held_out(), *next(prompts("d", 0, 600).shards())]} == {1}
