"""Limits, clients that leave or dawdle, and faults."""

import json
import os
import runpy
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from helpers.serving import CHAT, HELLO, eventually, serving
from helpers.tiny import save_model

from drafthead.inference.server import worker
from drafthead.inference.server.request_log import RequestLog
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

SOAK = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "server_soak.py")
SHORT = {"role": "user", "content": "x y z " * 3}


def open_request(served, body, stated_length=None):
    """A client that sends, and reads nothing."""
    connection, raw = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", served.port))
    connection.sendall(
        f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {stated_length or len(raw)}\r\n\r\n{raw}".encode()
    )
    return connection


def test_only_health_is_open_without_the_key(target):
    with serving(target, api_key="clé") as served:
        for given in (b"", b"Bearer", b"Bearer cl", b"Basic cl\xc3\xa9", b"Bearer \xff"):
            served.http.headers = [(b"authorization", given)]
            answers = [served.chat(), *map(served.http.get, ("/v1/models", "/metrics", "/health"))]
            assert [answer.status_code for answer in answers] == [401, 401, 401, 200]
        served.http.headers = [(b"authorization", "bearer clé".encode())]
        assert served.chat().status_code == 200


def test_limits_are_answered_while_the_engine_stands_still(target):
    small = {"max_batch": 1, "max_queue": 1, "max_body_mb": 0.01, "cache_bytes": 128 * target.new_cache().token_bytes}
    with serving(target, **small) as served, ThreadPoolExecutor() as pool:
        served.held = True
        with open_request(served, {}, stated_length=10**9) as connection:
            assert b" 413 " in connection.recv(100)
        for body in (b" " * 16384, iter([b" " * 4096] * 4)):  # the second states no length
            too_large = served.http.post(CHAT, content=body)
            assert (too_large.status_code, too_large.json()["error"]["code"]) == (413, "body_too_large")
        never = served.chat(max_tokens=120).json()["error"]
        assert never["code"] == "context_length_exceeded" and "cache" in never["message"]
        taken = [pool.submit(served.chat, max_tokens=None, ignore_eos=True) for _ in range(2)]
        eventually(lambda: len(served.engine.scheduler.waiting) == 2)
        full = served.chat()
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        served.held = False
        totals = [each.result().json()["usage"]["total_tokens"] for each in taken]
        assert totals == [served.engine.kv.max_length] * 2
        assert served.chat().status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(stream, target):
    with serving(target) as served:
        served.held = True
        with open_request(served, {"messages": HELLO, "stream": stream, "n": 2}):
            eventually(lambda: len(served.engine.scheduler.waiting) == 2)
        eventually(lambda: SOAK["metrics"](served.http).get('replies_total{finish_reason="abort"}') == 2)
        assert not served.engine.scheduler.waiting


def test_a_reader_that_takes_nothing_holds_up_nobody(target):
    with serving(target, served_model_name="x" * 50_000) as served:  # every chunk holds the name, which fills buffers
        ask = {
            "messages": HELLO,
            "stream": True,
            "n": 8,
            "max_tokens": 40,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        with open_request(served, ask):
            eventually(lambda: SOAK["metrics"](served.http).get('replies_total{finish_reason="length"}') == 8)
            assert served.chat().status_code == 200 and not served.engine.kv.cache.lengths


@pytest.mark.parametrize("is_cache_tight", [False, True])
def test_a_short_request_does_not_wait_for_anothers_many_choices_or_long_reply(is_cache_tight, target):
    options = {"cache_bytes": 256 * target.new_cache().token_bytes} if is_cache_tight else {"max_batch": 4}
    long_request = {"max_tokens": 180, "n": 1 if is_cache_tight else 8, "ignore_eos": True, "seed": 1}
    with serving(target, **options) as served, ThreadPoolExecutor() as pool:
        engine, step, order = served.engine, served.engine.step, []

        def step_and_note():
            """The engine stands still once, when the long request is under way, until the short one has come."""
            running = list(engine.scheduler.running)
            if not order and running and len(running[0].tokens) > 40:
                order.append(pool.submit(served.chat, max_tokens=20, ignore_eos=True, messages=[SHORT]))
                eventually(lambda: served.server.worker._arrivals)
            order.extend(each.max_new_tokens for each in step() if each.finish_reason)

        expected = served.chat(**long_request).json()["choices"]
        engine.step = step_and_note
        assert served.chat(**long_request).json()["choices"] == expected
        assert order[0].result().status_code == 200 and order[1] == 20 and engine.scheduler.preemptions


def test_a_fault_fails_its_own_request_and_a_dead_engine_fails_health(target, monkeypatch, recwarn):
    with serving(target) as served, ThreadPoolExecutor() as pool:
        expected, rule = served.chat(seed=1).json()["choices"], served.engine.sampler.rule
        served.engine.sampler.rule = lambda decision: (
            1 / 0 if 13 in [each.seed for each in decision.sampling_params] else rule(decision)
        )
        served.held = True
        good, bad = (pool.submit(served.chat, seed=seed) for seed in (1, 13))
        stream = served.openai.chat.completions.create(model="tiny", messages=HELLO, seed=13, stream=True)
        eventually(lambda: len(served.engine.scheduler.waiting) == 3)
        served.held = False
        assert good.result().json()["choices"] == expected
        assert (bad.result().status_code, bad.result().json()["error"]["type"]) == (500, "server_error")
        with pytest.raises(openai.APIError, match="failed in the engine"):
            list(stream)
        assert served.http.get("/health").status_code == 200 and "ZeroDivisionError" in str(recwarn.list[-1].message)

        monkeypatch.setattr(target, "extend", lambda *_: 1 / 0)
        assert [answer.status_code for answer in (served.chat(), served.http.get("/health"), served.chat())] == [
            503
        ] * 3


def test_an_engine_that_hangs_fails_health_until_it_moves(target, monkeypatch):
    monkeypatch.setattr(worker, "STUCK_SECONDS", 0.0)
    with serving(target) as served, ThreadPoolExecutor() as pool:
        served.held = True
        answer = pool.submit(served.chat)
        eventually(lambda: served.http.get("/health").status_code == 503)
        served.held = False
        assert answer.result().status_code == served.http.get("/health").status_code == 200


@pytest.mark.parametrize(("seconds", "status"), [(600, 200), (0, 503)])
def test_a_drain_closes_the_port_and_gives_open_requests_their_time(seconds, status, target):
    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", served.port)) != 0

    with serving(target, drain_seconds=seconds) as served, ThreadPoolExecutor() as pool:
        served.held = True
        answer = pool.submit(served.chat)
        eventually(lambda: served.engine.scheduler.waiting)
        served.server.drain()
        eventually(port_is_closed)
        served.held = False
        assert answer.result().status_code == status


def test_a_full_disk_loses_whole_lines_of_the_log_and_no_reply(target, tmp_path, monkeypatch):
    path, write, room = tmp_path / "log.jsonl", os.write, [20]
    path.write_text('{"cut off')
    log = RequestLog(path)

    def write_until_full(file, data):
        if file != log._file:
            return write(file, data)
        if not room:
            raise OSError(28, "No space left on device")
        return write(file, data[: room.pop()])

    with pytest.warns(UserWarning, match="No space"), serving(target, log=log) as served:
        monkeypatch.setattr(os, "write", write_until_full)
        assert served.chat(n=2).status_code == 200
        eventually(lambda: SOAK["metrics"](served.http)["unlogged_replies_total"] == 2)
        monkeypatch.undo()
        text = served.http.post("/v1/completions", json={"prompt": "the cat"}).json()["choices"][0]["text"]
    log.close()
    cut_off, line, end = path.read_text().split("\n")
    row = json.loads(line)
    assert (cut_off, row["request"], row["response"]["choices"][0]["text"], end) == (
        '{"cut off',
        {"prompt": "the cat", "temperature": 1.0, "max_tokens": 16},
        text,
        "",
    )


@pytest.mark.parametrize("shared", [False, True])
def test_suffix_drafts_from_anothers_reply_only_when_asked(shared, target):
    with serving(target, ["suffix"], nodes=8, share_replies=shared) as served:
        first, second = (
            served.chat(seed=1, max_tokens=30).json()["usage"]["completion_tokens_details"] for _ in range(2)
        )
    assert (
        second["accepted_prediction_tokens"] > first["accepted_prediction_tokens"] + 10 if shared else first == second
    )


@pytest.mark.filterwarnings("ignore:The head was not reloaded")
def test_mixed_traffic_is_answered_and_every_slot_comes_back(finished_run, tmp_path):
    """A sample of benchmarks/server_soak.py, with a cache that makes requests wait."""
    folder, head = save_model(tmp_path / "model", max_position_embeddings=1024), finished_run / "head"
    target, _ = load_target(ModelInfo(str(folder)), "float32", "cpu"), shutil.copytree(head, tmp_path / "head")
    with serving(
        target, [str(head), "suffix"], cache_bytes=3000 * target.new_cache().token_bytes, run=tmp_path
    ) as served:
        outcomes = SOAK["send_many"](served.http, range(100), [head], tmp_path)
        assert set(outcomes) == {(kind, True) for kind in SOAK["KINDS"]}
        assert SOAK["slots_come_back"](served.http) and not served.engine.drafter.drafters[1]._texts
