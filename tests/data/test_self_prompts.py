"""Prompts that the target writes itself."""

from collections import Counter

from drafthead.data.self_prompts import SelfPrompts, draw_opening
from drafthead.data.settings import DataSettings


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
