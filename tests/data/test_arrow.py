"""Parquet files and Hub data sets, through the real `datasets`."""

import datetime

import pytest
from helpers.dataset_hub import dataset_hub, parquet
from helpers.templates import assistant, call, user

from drafthead.data.reader import read_conversations
from drafthead.data.store import ReplyStore
from drafthead.runtime.errors import InputError


def rows(label, count=3):
    return [{"frage": f"{label} {number}", "topic": "sums"} for number in range(count)]


SETS = {
    "acme/chat": {
        "main": {"train": rows("train", 12), "test": rows("test")},
        "other": {"a": rows("a"), "b": rows("b")},
    },
    "acme/quiz": {"main": {"train": [{"query": "Who?", "context": "Ann did.", "input": float("nan"), "note": None}]}},
    "acme/chat@v1": {"main": {"train": rows("old")}},
}


def prompts(spec):
    return [row.turns[0].messages[0]["content"] for row in read_conversations(spec)]


@pytest.fixture
def go_offline(tmp_path):
    with dataset_hub(SETS, tmp_path / "cache") as go_offline:
        yield go_offline


def test_parquet_keeps_its_text_and_gains_no_nulls(tmp_path):
    path = tmp_path / "rows [1].parquet"
    path.write_bytes(parquet([{"prompt": datetime.date(2024, 1, 5)}, {"prompt": None}]))
    with pytest.warns(UserWarning, match="line 2"):
        assert prompts(path) == ["2024-01-05"]
    calls = [call(arguments={"a": 1}), call(arguments={"b": 2})]
    path.write_bytes(parquet([{"messages": [user("Q"), assistant(None, tool_calls=calls)]}]))
    assert read_conversations(path)[0].turns[0].reply["tool_calls"] == calls
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="whole Parquet"):
        read_conversations(path)


@pytest.mark.filterwarnings("ignore:Passed over")
def test_a_data_set_that_was_saved_to_disk_is_a_folder_of_rows(tmp_path):
    from datasets import Dataset

    Dataset.from_list(rows("saved", 2)).save_to_disk(tmp_path / "set")
    assert prompts(f"{tmp_path / 'set'}::prompt=frage") == ["saved 0", "saved 1"]


def test_zstandard_is_read(tmp_path):
    import pyarrow

    with pyarrow.output_stream(str(tmp_path / "a.jsonl.zst"), compression="zstd") as file:
        file.write(b'{"prompt": "a"}\n')
    assert prompts(tmp_path / "a.jsonl.zst") == ["a"]


def test_a_hub_set_is_read_by_configuration_split_and_revision(go_offline):
    test_split = "acme/chat::config=main::split=test::prompt=frage"
    (first, *_) = found = read_conversations(test_split)
    assert len(found) == 3 and (first.workload, first.columns["topic"]) == ("chat-main", "sums")
    streamed = {"path": "hf:acme/chat", "revision": "v1", "streaming": "true", "limit": 2, "prompt": "frage"}
    assert prompts(streamed) == ["old 0", "old 1"]
    for spec, words in (("acme/chat::config=other", "splits a, b"), ("acme/chat", "main"), ("acme/none", "not a file")):
        with pytest.raises(InputError, match=words):
            read_conversations(spec)
    go_offline()
    assert prompts(test_split) == ["test 0", "test 1", "test 2"]


def test_a_hub_set_has_its_columns_joined_and_its_named_ones_checked(go_offline):
    assert prompts("acme/quiz") == prompts("acme/quiz::streaming=true::system=note") == ["Who?\n\nAnn did."]
    with pytest.raises(InputError, match="Did you mean note"):
        prompts("acme/quiz::streaming=true::system=notes")


def test_after_fetch_a_run_needs_no_hub_even_for_a_stream(go_offline, run, tmp_path):
    sources = "data.sources=[{path: acme/chat, config: main, streaming: true, prompt: frage}]"
    assert "Read 12 rows" in run(sources, "stages=[fetch]").out
    go_offline()
    assert run(sources, "stages=[replies]", "data.max_new_tokens=24").status == 0
    store = ReplyStore(tmp_path / "run" / "replies")
    assert len(store.samples(store.manifest()["shards"])) == 11
