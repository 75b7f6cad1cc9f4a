"""The loop of serving with a log, growing a run on that log, and reloading its head."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.common import zero_second_half
from helpers.serving import eventually, serving

from drafthead.formats.head import record_files
from drafthead.inference.server.request_log import RequestLog

RELOAD = "/v1/drafter/reload"
WORKLOAD = [[{"role": "user", "content": f"what is the sum of {number}?"}] for number in range(24)]
GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}


def ask_all(served, conversations):
    """The replies, and how many of their tokens were drafted."""
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda messages: served.chat(messages=messages, **GREEDY).json(), conversations))
    accepted = sum(each["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] for each in answers)
    return [each["choices"] for each in answers], accepted


def test_a_head_that_learns_from_the_log_is_swapped_in_under_open_requests(target, finished_run, run, tmp_path):
    first_head, log_file = str(finished_run / "head"), tmp_path / "served.jsonl"
    log = RequestLog(log_file)
    with serving(target, [first_head], nodes=4, log=log, run=tmp_path / "run") as served, ThreadPoolExecutor() as pool:

        def learn_from(conversations):
            count = len(log_file.read_text().splitlines()) + len(conversations)
            result = ask_all(served, conversations)
            eventually(lambda: len(log_file.read_text().splitlines()) == count)
            settings = ["stages=replies,train", "train.epochs=6", "data.token_budget=2000", "data.held_out=2"]
            outcome = run(f"data.sources=[{log_file}]", f"head.init={first_head}", *settings)
            assert outcome.status == 0, outcome
            return result

        replies, accepted_before = learn_from(WORKLOAD[:16])
        step, drafters = served.engine.step, []

        def step_with_a_reload_midway():
            if not drafters and any(len(each.tokens) > 5 for each in served.engine.scheduler.running):
                drafters.extend([served.engine.drafter, pool.submit(served.http.post, RELOAD)])
                eventually(lambda: served.server.worker._tasks)
            step()

        served.engine.step = step_with_a_reload_midway
        assert ask_all(served, WORKLOAD[:16])[0] == replies and served.engine.drafter is not drafters[0]
        result = drafters[1].result().json()
        assert result["reloaded"] and result["held_out_acceptance"] >= result["initial_acceptance"]
        assert ask_all(served, WORKLOAD[:16])[1] > 1.5 * accepted_before
        assert served.http.post(RELOAD).json() == result | {"reloaded": False}

        eventually(lambda: len(log_file.read_text().splitlines()) == 48)
        learn_from(WORKLOAD[16:])  # the same command makes the run grow
        grown = served.http.post(RELOAD, json={}).json()
        assert grown["reloaded"] and grown["drafter"] != result["drafter"]
        assert "drafter_reloads_total 2" in served.http.get("/metrics").text
    log.close()


def edit_metadata(head, edit):
    config = json.loads((head / "config.json").read_text())
    edit(config["drafthead"])
    (head / "config.json").write_text(json.dumps(config))


def for_another_target(head):
    edit_metadata(head, lambda metadata: metadata["target"].update(hidden_size=64))
    record_files(head)


DAMAGE = [
    shutil.rmtree,
    lambda head: (head / "model.safetensors").unlink(),
    lambda head: (head / "model.safetensors").write_bytes((head / "model.safetensors").read_bytes()[:999]),
    lambda head: zero_second_half(head / "model.safetensors"),
    lambda head: (head / "config.json").write_text('{"draft'),
    lambda head: edit_metadata(head, lambda metadata: metadata.update(training=None)),
    for_another_target,
]


def test_a_half_written_or_unfitting_head_leaves_the_old_one_serving(target, finished_run, tmp_path, recwarn):
    with serving(target, [str(finished_run / "head"), "suffix"], nodes=4, run=tmp_path) as served:
        drafter, expected = served.engine.drafter, ask_all(served, WORKLOAD[:1])
        for damage in DAMAGE:
            damage(shutil.copytree(finished_run / "head", tmp_path / "head", dirs_exist_ok=True))
            answer = served.http.post(RELOAD)
            assert (answer.status_code, answer.json()["error"]["code"]) == (409, "head_unusable")
            assert str(tmp_path) not in answer.text and "not reloaded" in str(recwarn.list[-1].message)
        assert served.engine.drafter is drafter and ask_all(served, WORKLOAD[:1]) == expected


@pytest.mark.parametrize("is_on", [False, True])
def test_a_reload_needs_the_operators_folder_and_the_key_and_takes_no_path(is_on, target, finished_run):
    head = str(finished_run / "head")
    with serving(target, [head], run=finished_run if is_on else None, api_key="key") as served:
        assert served.http.post(RELOAD).status_code == 401
        served.http.headers = {"Authorization": "Bearer key"}
        answers = [served.http.post(RELOAD, **each) for each in ({}, {"json": {"path": head}}, {"params": {"p": head}})]
    assert [answer.status_code for answer in answers] == ([200, 400, 400] if is_on else [404] * 3)
