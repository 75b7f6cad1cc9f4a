"""Replies from a server: a stand-in that answers with transformers' own `generate`, and llama.cpp if one is running."""

import json
import os
import threading
import time
from collections import Counter
from contextlib import closing
from email.utils import formatdate
from functools import cache

import pytest
from helpers.common import DEFAULT_TARGET, TINY_BUDGET
from helpers.loopback import serving
from helpers.ranks import Job
from helpers.serving import serving as serving_target
from helpers.tiny import END, make_tokenizer, reference_reply, save_model, stock_model

from drafthead.data.endpoint import pool
from drafthead.data.settings import DataSettings
from drafthead.data.store import ReplyStore
from drafthead.runtime.http_client import HttpClient
from drafthead.runtime.progress import show_on

KEY = "sk-secret-0123456789"
ROWS = [{"turns": [f"question {number}", "and then?"][: 1 + (number < 3)]} for number in range(12)]
TOKENIZER = make_tokenizer()
_ONE_AT_A_TIME = threading.Lock()


@cache
def _model(folder):
    return stock_model(folder)


@cache
def greedy(folder, prompt, length):
    with _ONE_AT_A_TIME:
        return reference_reply(_model(folder), list(prompt), length)


class StandIn:
    """Speaks one API. `trouble(prompt, attempt)` may return what to do in place of an answer."""

    def __init__(self, folder, api="vllm", trouble=lambda prompt, attempt: None):
        self.folder, self.api, self.trouble = folder, api, trouble
        self.attempts, self.answered, self.keys = Counter(), Counter(), set()

    def __call__(self, request, body):
        self.keys.add(request.headers.get("Authorization"))
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "served"}]}, {}
        asked = json.loads(body)
        routes = {"llamacpp": ["/completion", "/v1/completions"], "chat": ["/v1/chat/completions"]}
        if request.path not in routes.get(self.api, ["/v1/completions"]) or asked["model"] != "served":
            return 404, {"error": "no such route"}, {}
        if self.api == "completions" and "return_token_ids" in asked:
            return 400, {"error": "unknown parameter"}, {}
        prompt = (
            asked.get("prompt")
            or TOKENIZER.apply_chat_template(asked["messages"], add_generation_prompt=True)["input_ids"]
        )
        text = TOKENIZER.decode(prompt)
        self.attempts[text] += 1
        if "question" in text and (trouble := self.trouble(text, self.attempts[text])):
            return trouble()
        self.answered[text] += 1
        tokens = greedy(self.folder, tuple(prompt), asked["max_tokens"])
        if request.path == "/completion":
            return 200, {"tokens": tokens, "stop_type": "eos" if tokens[-1] == END else "limit"}, {}
        reply = TOKENIZER.decode(tokens, skip_special_tokens=True)
        choice = {"message": {"content": reply}} if self.api == "chat" else {"text": reply}
        choice |= {"finish_reason": "stop" if tokens[-1] == END else "length"}
        choice |= {"token_ids": tokens} if self.api == "vllm" else {}
        return 200, {"choices": [choice], "usage": {"completion_tokens": len(tokens)}}, {}


@pytest.fixture
def settings(jsonl):
    return [f"data.sources={jsonl(ROWS)}", "data.temperatures=0", "data.max_new_tokens=4", "data.shard_size=4"]


@pytest.fixture
def fetch(run, settings, monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)
    monkeypatch.setenv("DRAFTHEAD_ENDPOINT_KEY", KEY)

    def call(stand_in, *more):
        if stand_in is None:
            return run(*settings, "stages=[replies]", *more)
        with serving(stand_in) as url:
            return run(*settings, "stages=[replies]", f"data.endpoint={url}", *more)

    return call


def stored(output):
    store = ReplyStore(output / "replies")
    samples = store.samples(["held-out", *store.manifest()["shards"]])
    return [[part.tolist() for part in store.read(sample)] for sample in samples]


def counts(output):
    return ReplyStore(output / "replies").manifest()["endpoint"]


@pytest.fixture
def local(fetch, tmp_path):
    assert fetch(None, f"output={tmp_path / 'local'}").status == 0
    return stored(tmp_path / "local")


@pytest.mark.parametrize("api", ["vllm", "llamacpp"])
def test_token_ids_from_a_server_make_the_store_that_the_target_would(api, fetch, local, model_folder, tmp_path):
    assert f"({api} API)" in fetch(StandIn(model_folder(), api)).out
    assert stored(tmp_path / "run") == local
    assert counts(tmp_path / "run") == {"requests": 15, "failed": 0, "replies_as_ids": 15, "replies_as_text": 0}


@pytest.mark.parametrize(
    ("in_recipe", "typed", "sent"),
    [
        (["endpoint"], [], None),
        (["endpoint", "endpoint_key_env"], [], None),
        (["endpoint_key_env"], ["endpoint"], "DRAFTHEAD_ENDPOINT_KEY"),
        (["endpoint"], ["endpoint_key_env"], "CLOUD_SECRET"),
    ],
)
def test_only_the_command_line_gets_a_key_sent(
    in_recipe, typed, sent, run, settings, model_folder, tmp_path, monkeypatch
):
    for variable in ("OPENAI_API_KEY", "DRAFTHEAD_ENDPOINT_KEY", "CLOUD_SECRET"):
        monkeypatch.setenv(variable, variable.lower())
    with serving(stand_in := StandIn(model_folder())) as url:
        values = {"endpoint": url, "endpoint_key_env": "CLOUD_SECRET"}
        (recipe := tmp_path / "theirs.yaml").write_text(json.dumps({"data": {key: values[key] for key in in_recipe}}))
        words = [*settings, "stages=[replies]", *(f"data.{key}={values[key]}" for key in typed)]
        outcomes = [run(*words, *plan, recipe=recipe) for plan in (["--plan"], [])]
    assert stand_in.keys == {sent and f"Bearer {sent.lower()}"}
    for outcome in outcomes:
        assert f"Prompts will be sent to {url}/v1, with {f'the key in {sent}' if sent else 'no key'}." in outcome.out
        assert ("add data.endpoint_key_env=CLOUD_SECRET" in outcome.out) == ("endpoint_key_env" in in_recipe)


@pytest.mark.parametrize(("ranks", "group"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.thorough)])
def test_ranks_share_the_requests_and_make_the_same_store(ranks, group, settings, local, model_folder, tmp_path):
    stand_in = StandIn(model_folder())
    arguments = ["run", "eagle3", f"target={model_folder()}", f"output={tmp_path / 'run'}", *TINY_BUDGET, *settings]
    arguments += ["stages=[replies]", f"distributed.target_parallel={group}"]
    with serving(stand_in) as url:
        Job.start([*arguments, f"data.endpoint={url}"], ranks, tmp_path / "logs").finish()
    assert stored(tmp_path / "run") == local
    assert [count for prompt, count in stand_in.attempts.items() if "question" in prompt] == [1] * 15


def test_a_route_that_the_server_lacks_may_be_answered_with_status_200(fetch, model_folder):
    stand_in = StandIn(model_folder(), "chat")

    def answer(request, body):
        return (200, {"error": "no such route"}, {}) if request.path == "/completion" else stand_in(request, body)

    assert "(chat API)" in fetch(answer).out


def test_our_own_server_gives_the_targets_tokens(fetch, local, target, tmp_path):
    show_on(None)  # the earlier command's stream is closed
    with serving_target(target, ["ngram"], nodes=4) as served:
        assert fetch(None, f"data.endpoint=http://127.0.0.1:{served.port}/v1").status == 0
    assert stored(tmp_path / "run") == local


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_text_is_a_counted_fallback(api, fetch, model_folder, tmp_path):
    out = fetch(StandIn(model_folder(), api), "data.max_new_tokens=12").out
    assert "gives no token ids" in out and counts(tmp_path / "run")["replies_as_text"] == 15
    tokens, supervised = stored(tmp_path / "run")[0]
    start = supervised.index(True)
    expected = TOKENIZER.decode(greedy(model_folder(), tuple(tokens[:start]), 12), skip_special_tokens=True)
    assert expected.startswith(TOKENIZER.decode(tokens[start:]).rstrip("\ufffd")) and len(tokens) > start


def test_a_server_that_fails_stalls_and_limits_loses_and_repeats_no_row(fetch, local, model_folder, tmp_path):
    released = threading.Event()
    troubles = [
        lambda: (500, {"error": f"bad day for {KEY}"}, {}),
        lambda: (429, {}, {"Retry-After": "0"}),
        lambda: None,
        lambda: (200, b'{"choices": [{"tok', {}),
        lambda: (200, {"error": "out of memory"}, {}),
        lambda: (200, {"choices": [{"token_ids": [5], "finish_reason": "abort"}]}, {}),
        lambda: (200, {"choices": [{"token_ids": [99999], "finish_reason": "length"}]}, {}),
    ]

    def trouble(prompt, attempt):
        if attempt == 1 and "question 7" in prompt:
            return lambda: released.wait(60) and None
        return troubles[attempt - 1] if attempt <= len(troubles) else None

    stand_in = StandIn(model_folder(), trouble=trouble)
    outcome = fetch(stand_in, "data.endpoint_timeout=1")
    released.set()
    assert outcome.status == 0 and stored(tmp_path / "run") == local
    found = counts(tmp_path / "run")
    assert found["failed"] >= 15 * len(troubles) and found["requests"] - found["failed"] == 15
    assert stand_in.keys == {f"Bearer {KEY}"} and KEY not in outcome.out + outcome.err
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_an_outage_keeps_the_finished_shards_for_the_same_command(fetch, local, model_folder, tmp_path):
    shard = tmp_path / "run" / "replies" / "00000.safetensors"

    def trouble(*_):
        time.sleep(0.05)  # so that the first shard is written before the others are answered
        return shard.exists() and (lambda: (503, {"error": KEY}, {}))

    dying = StandIn(model_folder(), trouble=trouble)
    outcome = fetch(dying, "data.endpoint_attempts=2", "data.endpoint_concurrency=1")
    assert outcome.status == 1 and "2 times" in outcome.err and KEY not in outcome.err
    well = StandIn(model_folder())
    assert fetch(well).status == 0 and stored(tmp_path / "run") == local
    store = ReplyStore(tmp_path / "run/replies")
    kept = [TOKENIZER.decode(store.read(sample)[0]) for sample in store.samples(["held-out", "00000"])]
    assert well.answered and not any(text.startswith(prompt) for text in kept for prompt in well.answered)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date, fetch, model_folder):
    times = []

    def trouble(prompt, attempt):
        if "question 7" in prompt:
            times.append(int(time.time() + 1.3) if as_date and attempt == 1 else time.time() + 0.3 * (attempt == 1))
            header = formatdate(times[0], usegmt=True) if as_date else "0.3"
            return attempt == 1 and (lambda: (429, {}, {"Retry-After": header}))
        return None

    assert fetch(StandIn(model_folder(), trouble=trouble), "data.endpoint_probe=false").status == 0
    allowed, retried = times
    assert retried >= allowed - 0.01


def test_a_request_that_only_waits_its_turn_does_not_run_out_of_attempts(monkeypatch):
    """The server turns one request away each time, and serves another meanwhile."""
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)
    others = ["other"] * 5

    async def parse(_, response):
        return response

    async def ask(url):
        return await servers.fetch(pool.Route(), lambda _: (url, None), parse)

    async def attempt(_, url, body):
        if url == "waiting" and others:
            await ask(others.pop())
            raise pool.ServerBusy
        return url

    with closing(pool.ServerPool([HttpClient("http://127.0.0.1")], DataSettings(endpoint_attempts=2), 1)) as servers:
        monkeypatch.setattr(servers, "_attempt", attempt)
        assert servers.submit(lambda: ask("waiting")).result() == "waiting"


def test_a_slow_conversation_holds_back_neither_later_turns_nor_later_shards(fetch, local, model_folder, tmp_path):
    store, all_others_came = ReplyStore(tmp_path / "local/replies"), threading.Event()
    slow = TOKENIZER.decode(store.read(store.samples(["00000"])[0])[0]).split("<|end|>")[0]

    def trouble(prompt, _):
        if sum("question" in each for each in stand_in.attempts) >= 14:  # the slow one may have a second turn
            all_others_came.set()
        assert not prompt.startswith(f"{slow}<") or all_others_came.wait(20)

    stand_in = StandIn(model_folder(), trouble=trouble)
    assert fetch(stand_in, "data.endpoint_attempts=1").status == 0 and stored(tmp_path / "run") == local


def test_several_servers_share_the_work_and_each_is_probed(run, settings, local, model_folder, tmp_path):
    first, second = StandIn(model_folder()), StandIn(model_folder())
    with serving(first) as one, serving(second) as two, serving(StandIn(save_model(tmp_path / "x", seed=1))) as other:
        run(*settings, "stages=[replies]", f"data.endpoint={one},{other}").refused(other, "not seem to be the target")
        assert run(*settings, "stages=[replies]", f"data.endpoint=[{one},{two}]").status == 0
    assert stored(tmp_path / "run") == local
    asked = [
        {prompt.split("<|end|>")[0] for prompt in each.answered if "question" in prompt} for each in (first, second)
    ]
    assert all(asked) and not asked[0] & asked[1]  # a conversation stays with the server that has its history


def test_no_more_requests_are_open_than_allowed(fetch, model_folder):
    open_now, seen = set(), []

    def trouble(prompt, _):
        open_now.add(prompt)
        time.sleep(0.02)
        seen.append(len(open_now))
        open_now.remove(prompt)

    assert fetch(StandIn(model_folder(), trouble=trouble), "data.endpoint_concurrency=2").status == 0
    assert len(seen) == 15 and max(seen) <= 2


@pytest.mark.parametrize("api", ["vllm", "chat"])
def test_another_model_is_refused_before_any_reply(api, fetch, tmp_path):
    other = StandIn(save_model(tmp_path / "other", seed=1), api)
    fetch(other).refused("not seem to be the target")
    assert not any("question" in prompt for prompt in other.attempts)


def test_a_wrong_address_key_or_row_is_refused_and_no_key_shown(fetch, model_folder):
    outcomes = {
        "no password": fetch(None, f"data.endpoint=http://me:{KEY}@127.0.0.1/v1"),
        "not the key itself": fetch(StandIn(model_folder()), f"data.endpoint_key_env={KEY}"),
        "refuses the key": fetch(lambda *_: (401, {"error": KEY}, {})),
        "Cannot reach": fetch(lambda *_: None),
        "line 8": fetch(StandIn(model_folder(), trouble=lambda p, _: "question 7" in p and (lambda: (400, KEY, {})))),
    }
    for words, outcome in outcomes.items():
        outcome.refused(words)
        assert KEY not in outcome.out + outcome.err


@pytest.mark.engine
@pytest.mark.skipif(
    "DRAFTHEAD_LLAMA_URL" not in os.environ, reason="set DRAFTHEAD_LLAMA_URL to a llama-server of the default target"
)
def test_llama_cpp_in_float32_gives_the_targets_own_tokens(fetch, jsonl, tmp_path):
    rows = jsonl(
        [{"turns": [f"What is {n} + {n}? Answer with the number alone.", "Thanks!"]} for n in range(3)], "sums"
    )
    settings = [f"target={DEFAULT_TARGET}", "dtype=float32", f"data.sources={rows}", "data.max_new_tokens=16"]
    assert fetch(None, *settings, f"output={tmp_path / 'local'}").status == 0
    assert "(llamacpp API)" in fetch(None, *settings, f"data.endpoint={os.environ['DRAFTHEAD_LLAMA_URL']}").out
    assert stored(tmp_path / "run") == stored(tmp_path / "local")
