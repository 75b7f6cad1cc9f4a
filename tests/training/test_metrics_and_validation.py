import json

import pytest
from helpers.common import TINY_BUDGET, weights
from helpers.interrupts import interrupt_at
from helpers.ranks import Job

import drafthead
from drafthead.data.store import ReplyStore
from drafthead.training import trainer
from drafthead.training.validation import Validator


def rows(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def training_summary(output):
    return json.loads((output / "head" / "config.json").read_text())["drafthead"]["training"]


def test_metrics_go_to_a_file_and_a_plot_and_wandb_is_off(finished_run):
    names = {name for row in rows(finished_run) for name in row}
    assert {"train/loss", "train/tokens_per_second", "train/memory_gb", "held_out/accuracy_3"} <= names
    assert (finished_run / "metrics.png").read_bytes().startswith(b"\x89PNG") and not (finished_run / "wandb").exists()


def test_the_held_out_acceptance_length_is_what_the_decoder_gets(finished_run, model_folder):
    store, decoder = ReplyStore(finished_run / "replies"), drafthead.load(model_folder(), finished_run, nodes=16)
    lengths = [int(store.read(sample)[1].sum()) for sample in store.samples(["held-out"])]
    replies = [
        decoder.generate(list(row.turns[0].messages), max_new_tokens=length)
        for row, length in zip(store.held_out_prompts(), lengths, strict=True)
    ]
    live = sum(len(reply.token_ids) - 1 for reply in replies) / sum(reply.rounds for reply in replies)
    assert (
        training_summary(finished_run)["held_out_acceptance"] == pytest.approx(live, abs=0.02) and live > 1.1
    )  # saved in 16 bits


def test_the_weights_that_did_best_are_kept_also_across_a_resume(run, finished_run, tmp_path, monkeypatch):
    settings = [f"data.replies={finished_run}", "stages=train", "train.decay_share=0", "train.validate_every=2"]
    assert run(*settings, "train.max_steps=4", "train.validate_every=9", f"output={tmp_path / 'four'}").status == 0
    scores = iter([1.2, 1.9, 1.5, 1.4, 1.9])
    monkeypatch.setattr(Validator, "_acceptance", lambda *_: next(scores))
    interrupt_at(monkeypatch, 5)
    assert run(*settings, "train.max_steps=8").status == 1
    assert "Keeping the weights of step 4" in run(*settings, "train.max_steps=8").out
    assert (
        weights(tmp_path / "run") == weights(tmp_path / "four") and training_summary(tmp_path / "run")["best_step"] == 4
    )


def test_a_deadline_ends_training_with_the_rate_run_down(run, finished_run, tmp_path, monkeypatch):
    class Clock:
        """Six minutes a step."""

        ticks = iter(range(0, 10**6, 360))
        monotonic = staticmethod(ticks.__next__)

    monkeypatch.setattr(trainer, "time", Clock)
    settings = [f"data.replies={finished_run}", "stages=train", "train.max_hours=1", "train.log_every=1"]
    settings += ["train.warmup_steps=0", "train.decay_share=0.5", "train.learning_rate=0.005"]
    interrupt_at(monkeypatch, 4)
    assert run(*settings).status == 1 and run(*settings).status == 0
    rates = [row["train/learning_rate"] for row in rows(tmp_path / "run") if "train/loss" in row]
    assert rates == pytest.approx([0.005] * 6 + [0.004, 0.003, 0.002, 0.001])


def wandb_records(output):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted((output / "wandb").glob("offline-run-*/*.wandb")):
        # LevelDB's log format: blocks of 32 KiB, in which a record is one whole piece (1), or ends with a last (4).
        content, at, record = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


@pytest.fixture
def with_wandb(model_folder, finished_run, tmp_path):
    def call(*overrides, **variables):
        arguments = ["run", "eagle3", f"target={model_folder()}", "output=run", *TINY_BUDGET, "wandb.project=heads"]
        arguments += [f"data.replies={finished_run}", "train.max_steps=4", "train.log_every=2", *overrides]
        places = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), tmp_path / "home")
        return Job.start(
            arguments, 1, tmp_path, NETRC=tmp_path / "netrc", WANDB_ERROR_REPORTING="false", **places, **variables
        )

    return call


def test_the_real_wandb_client_gets_the_metrics_and_a_second_attempt_goes_on_with_its_run(with_wandb, tmp_path):
    key = "k" * 40
    with_wandb("stages=train", WANDB_MODE="offline", WANDB_API_KEY=key).finish()
    with_wandb("wandb.mode=offline").finish()
    records = list(wandb_records(tmp_path / "run"))
    runs = [record.run for record in records if record.HasField("run")]
    assert len(list((tmp_path / "run" / "wandb").glob("offline-run-*"))) == 2
    assert len({(each.run_id, each.project) for each in runs}) == 1
    config = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert config["train"]["max_steps"] == 4 and config["head"]["type"] == "eagle3"
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item} for each in records
    ]
    for row in rows(tmp_path / "run"):
        del row["format"]
        assert any(row.items() <= each.items() for each in logged), row
    assert any("eval/acceptance_length" in each or "eval/overall/acceptance_length" in each for each in logged)
    assert not any(key.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_wandb_with_no_key_is_refused_and_never_prompts(with_wandb, tmp_path):
    job = with_wandb(WANDB_MODE="online", WANDB_API_KEY="", WANDB_BASE_URL="http://127.0.0.1:9")
    assert job.wait() == [2] and "wandb login" in job.printed and not (tmp_path / "run" / "train").exists()
