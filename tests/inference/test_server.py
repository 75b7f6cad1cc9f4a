"""The API, through the official client, against transformers and `drafthead.load`."""

import json
import re
import signal
import sys
from dataclasses import asdict
from itertools import accumulate

import openai
import pydantic
import pytest
import torch
from helpers.serving import CHAT, HELLO, TEXT, server_process, serving
from helpers.tiny import CHAT_TEMPLATE, make_tokenizer, reference_reply, save_model, stock_model
from prometheus_client.parser import text_string_to_metric_families

import drafthead
from drafthead.data.reader import read_conversations
from drafthead.inference.server import protocol
from drafthead.inference.server.protocol import CompletionRequest, validate

TOKENIZER = make_tokenizer()
HELLO_IDS = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
WITH_IDS = {"return_token_ids": True}


class Switch(pydantic.BaseModel):
    on: bool


TOOL = openai.pydantic_function_tool(Switch)


@pytest.fixture(scope="module")
def served(target):
    with serving(target, ["ngram", "lookahead"], nodes=8) as served:
        yield served


def test_a_real_process_serves_the_official_client_logs_and_drains(tmp_path):
    folder = str(save_model(tmp_path / "model", max_position_embeddings=1024))
    log, key = tmp_path / "logs" / "served.jsonl", "sk-secret"
    as_in_vllm = ["--model", folder, "--speculative-model", "[ngram]", "--num-speculative-tokens", "3"]
    as_in_vllm += ["--gpu-memory-utilization", "0.9"]
    with server_process(*as_in_vllm, "--log-requests", log, DRAFTHEAD_API_KEY=key) as (server, url):
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=url, api_key="sk-secreT").models.list()
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
        assert [model.id for model in client.models.list()] == [client.models.retrieve(folder).id] == [folder]
        ask = {"model": folder, "messages": HELLO, "temperature": 0}
        text = client.chat.completions.create(**ask, max_tokens=20).choices[0].message.content
        assert text == TOKENIZER.decode(reference_reply(stock_model(folder), HELLO_IDS, 20), skip_special_tokens=True)

        # Open WebUI offers its built-in tools with every chat.
        offered = client.chat.completions.create(**ask, max_tokens=20, tools=[TOOL], stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in offered) == text
        with client.chat.completions.stream(**ask, tools=[TOOL], tool_choice="required") as forced:
            (call,) = forced.get_final_completion().choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Switch)
        assert isinstance(
            client.chat.completions.parse(**ask, response_format=Switch).choices[0].message.parsed, Switch
        )

        stream = client.chat.completions.create(**ask, max_tokens=100, stream=True, extra_body={"ignore_eos": True})
        server.send_signal(signal.SIGTERM)
        choices = [chunk.choices[0] for chunk in stream]
        streamed = "".join(choice.delta.content or "" for choice in choices)
        assert streamed.startswith(text.rstrip("\ufffd")) and choices[-1].finish_reason == "length"
        assert server.wait(60) == 0 and key not in server.stderr.read() + log.read_text()
    first, *_, last = read_conversations(log)
    assert [row.turns[-1].reply["content"] for row in (first, last)] == [text, streamed]
    assert [(row.temperature, row.max_new_tokens) for row in (first, last)] == [(0, 20), (0, 100)]
    assert log.stat().st_mode & 0o077 == 0


def test_streamed_and_whole_choices_agree_and_the_first_is_that_of_generate(served, model_folder):
    ask = {"model": "tiny", "messages": HELLO, "temperature": 0.9, "seed": 4, "n": 3, "max_completion_tokens": 15}
    whole = served.openai.chat.completions.create(**ask)
    with served.openai.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    said = [
        [(each.index, each.message.content, each.finish_reason) for each in answer.choices]
        for answer in (whole, streamed)
    ]
    assert said[0] == said[1] and len({text for _, text, _ in said[0]}) == 3
    assert whole.usage.total_tokens == streamed.usage.total_tokens
    expected = drafthead.load(model_folder()).generate(HELLO, temperature=0.9, seed=4, max_new_tokens=15)
    assert said[0][0] == (0, expected.text, expected.finish_reason)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
def test_completions_continue_raw_text_or_token_ids_and_stop_before_a_stop_string(served, model_folder):
    ask, prompt = {"model": "tiny", "temperature": 0}, TOKENIZER.encode("the cat sat")
    expected = reference_reply(stock_model(model_folder()), prompt, 16)
    both = served.openai.completions.create(**ask, prompt=["the cat sat", prompt], extra_body=WITH_IDS)
    assert [choice.token_ids for choice in both.choices] == [expected] * 2
    assert (both.usage.prompt_tokens, both.usage.total_tokens) == (2 * len(prompt), 2 * len(prompt + expected))
    ask |= {"temperature": 1, "seed": 1}
    text = served.openai.completions.create(**ask, prompt=prompt).choices[0].text
    stop = re.findall("[ -~]", text)[-1]
    chunks = [
        chunk.choices[0] for chunk in served.openai.completions.create(**ask, prompt=prompt, stop=stop, stream=True)
    ]
    assert ("".join(each.text for each in chunks), chunks[-1].finish_reason) == (text.partition(stop)[0], "stop")


def test_usage_and_metrics_count_the_drafts_of_a_target_that_drafts_for_itself(target, model_folder):
    with pytest.warns(UserWarning, match="costs"), serving(target, [str(model_folder())], nodes=1) as served:
        usage = served.chat(temperature=0, max_tokens=9, ignore_eos=True).json()["usage"]
        families = text_string_to_metric_families(served.http.get("/metrics").text)
    counts = {
        (each.name.removeprefix("drafthead:"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }
    # The prompt gives one token, and four rounds give two each.
    assert usage["completion_tokens_details"] == {"accepted_prediction_tokens": 4, "rejected_prediction_tokens": 0}
    assert counts["generation_tokens_total",] == usage["completion_tokens"] == 9
    assert counts["prompt_tokens_total",] == usage["prompt_tokens"] == len(HELLO_IDS)
    assert counts["spec_decode_num_drafts_total",] == counts["spec_decode_num_accepted_tokens_per_pos_total", "0"] == 4


def test_a_chat_stream_begins_with_its_first_token_and_can_count_as_it_goes(served):
    ask = {"messages": HELLO, "max_tokens": 30, "ignore_eos": True, **WITH_IDS}
    *chunks, last = served.chunks(**ask, stream_options={"include_usage": True, "continuous_usage_stats": True})
    (first,), counts = chunks[0]["choices"], [len(chunk["choices"][0].get("token_ids", ())) for chunk in chunks]
    assert first["delta"]["role"] == "assistant" and len(first["token_ids"]) == 1
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(accumulate(counts))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 30)


@pytest.mark.parametrize(("interval", "expected"), [(0, [1] * 6), (10**6, [1, 5])])
def test_a_stream_gets_its_first_token_at_once_and_the_others_by_the_interval(interval, expected, target):
    with serving(target, stream_interval_ms=interval) as served:
        chunks = served.chunks(TEXT, prompt="the", max_tokens=6, ignore_eos=True, **WITH_IDS)
    assert [len(chunk["choices"][0]["token_ids"]) for chunk in chunks] == expected


def reference_logprobs(folder, tokens):
    """Row i is for the token after token i."""
    return stock_model(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_chat_logprobs_are_those_of_transformers_and_spell_the_reply(served, model_folder):
    ask = {"messages": HELLO, "max_tokens": 20, "seed": 2, "temperature": 0.7, "logprobs": True, "top_logprobs": 3}
    served.chat()  # both requests below then take the prompt from the cache, and agree to the last bit
    (choice,) = served.chat(**ask, **WITH_IDS).json()["choices"]
    entries, tokens = choice["logprobs"]["content"], choice["token_ids"]
    expected = reference_logprobs(model_folder(), HELLO_IDS + tokens)[len(HELLO_IDS) - 1 : -1]
    for entry, token, row in zip(entries, tokens, expected, strict=True):
        found = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        assert found == pytest.approx([float(row[token]), *row.topk(3).values.tolist()], abs=1e-4)
    assert any(entry["token"].startswith("bytes:\\x") for entry in entries)
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == TOKENIZER.decode(tokens)
    streamed = [chunk["choices"][0]["logprobs"] or {"content": []} for chunk in served.chunks(**ask)]
    assert [entry for each in streamed for entry in each["content"]] == entries


@pytest.mark.parametrize("new_tokens", [0, 5])
def test_an_echo_scores_the_prompt_even_if_it_is_cached(new_tokens, served, model_folder):
    text = "the cat sat on the mat, and naïve dogs ran"
    ask = {"prompt": text, "max_tokens": new_tokens, "echo": True, "logprobs": 1, "temperature": 0, **WITH_IDS}
    served.http.post(TEXT, json={"prompt": text})
    answer = served.http.post(TEXT, json=ask).json()
    (choice,), prompt = answer["choices"], TOKENIZER.encode(text)
    tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
    rows = reference_logprobs(model_folder(), tokens)[:-1]
    assert choice["text"] == TOKENIZER.decode(tokens[1:]) and answer["usage"]["completion_tokens"] == new_tokens
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-4)
    best = [max(each.values()) for each in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1 : len(prompt)]:
        assert token.startswith("bytes:") or text[offset:].startswith(token)
    streamed = [chunk["choices"][0] for chunk in served.chunks(TEXT, **ask)]
    assert "".join(each["text"] for each in streamed) == choice["text"]
    assert {key: [item for each in streamed for item in each["logprobs"][key]] for key in logprobs} == logprobs


def test_penalties_and_biases_act_as_openai_defines_them(served, model_folder):
    def expected(presence_penalty=0, frequency_penalty=0, logit_bias=()):
        reply = []
        for _ in range(12):
            logits = model(torch.tensor([HELLO_IDS + reply])).logits[0, -1]
            for token in set(reply):
                logits[token] -= presence_penalty + frequency_penalty * reply.count(token)
            for token in logit_bias:
                logits[int(token)] += logit_bias[token]
            reply.append(int(logits.argmax()))
        return reply

    model, bias, replies = stock_model(model_folder()), {"logit_bias": {"70": 4.5, "71": 4}}, set()
    for options in ({}, bias, bias | {"presence_penalty": 1.5}, bias | {"frequency_penalty": 1.5}):
        answer = served.chat(temperature=0, max_tokens=12, ignore_eos=True, **options, **WITH_IDS)
        assert answer.json()["choices"][0]["token_ids"] == expected(**options)
        replies.add(tuple(expected(**options)))
    assert len(replies) == 4


def test_a_json_object_is_one_on_both_routes(served):
    ask = {"response_format": {"type": "json_object"}, "logit_bias": {str(TOKENIZER.convert_tokens_to_ids("}")): 100}}
    assert served.chat(**ask).json()["choices"][0]["message"]["content"] == "{}"
    assert served.http.post(TEXT, json={"prompt": "the", **ask}).json()["choices"][0]["text"] == "{}"


def test_cached_tokens_are_exact_for_the_one_user_and_in_whole_pages_for_others(served):
    def cached(headers=None, **body):
        answer = served.http.post(TEXT, json={"prompt": list(range(100, 140)), "n": 2, **body}, headers=headers)
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    proxied = {"X-Forwarded-For": "192.0.2.1"}
    assert [cached(), cached(), cached(proxied), cached(proxied)] == [0, 39, 0, 0]
    assert [cached(proxied, prompt_cache_key=key) for key in ("a", "a", "b")] == [0, 32, 0]


def test_rejected_drafts_are_counted(served):
    usage = served.chat(messages=[{"role": "user", "content": "x y z " * 9}], max_tokens=40, seed=1).json()["usage"]
    assert usage["completion_tokens_details"]["rejected_prediction_tokens"] > 0


def test_a_request_brings_its_own_template_arguments(served, target, monkeypatch):
    monkeypatch.setattr(target.model_info.tokenizer, "chat_template", "{{ mood }}" + CHAT_TEMPLATE)
    lengths = [
        served.chat(**body).json()["usage"]["prompt_tokens"] for body in ({"chat_template_kwargs": {"mood": "z"}}, {})
    ]
    assert lengths == [len(HELLO_IDS) + 1, len(HELLO_IDS)]


def test_neutral_values_and_other_forms_of_a_message_change_nothing(served):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False, "tools": [], "user": "u", "top_k": -1}
    neutral |= {"response_format": {"type": "text"}, "stop": None, "anything": None, "n": 1.0}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert served.chat(seed=1, messages=parts, **neutral).json()["choices"] == served.chat(seed=1).json()["choices"]
    assert served.chat(top_p=0).json()["choices"] == served.chat(temperature=0).json()["choices"]


REFUSED = [
    {"frequency_penalty": 2.5},
    {"presence_penalty": "1"},
    {"logit_bias": {"320": 1}},
    {"logit_bias": {"the": 1}},
    {"logit_bias": {"5": 101}},
    {"logit_bias": {str(token): 1 for token in range(1025)}},
    {"logprobs": 1},
    {"top_logprobs": 2},
    {"top_logprobs": 21, "logprobs": True},
    {"echo": True},
    {"store": True},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["x" * 2**17]}}}},
    {"tools": [{"type": "function", "function": {"name": 'a"b'}}]},
    {"tools": [{"type": "web_search"}]},
    {"tools": [{"function": {"name": "f"}}] * 2},
    {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [{"function": {"name": "f"}}]},
    {"tool_choice": "required"},
    {"temprature": 0},
    {"temperature": "hot"},
    {"temperature": -1},
    {"temperature": 10**400},
    {"top_p": 2},
    {"best_of": 2},
    {"max_tokens": 0},
    {"n": 0},
    {"n": 129},
    {"seed": 1.5},
    {"stream": 1},
    {"stream_options": {"usage": True}},
    {"stop": ["a"] * 17},
    {"stop": [""]},
    {"max_tokens": True},
    {"max_tokens": 1000},
    {"max_tokens": 8, "max_completion_tokens": 9},
    {"chat_template_kwargs": {"chat_template": "{{ 7 }}"}},
    {"chat_template_kwargs": {"return_tensors": "pt"}},
    {"messages": []},
    {"messages": HELLO * 2001},
    {f"unknown{number}": 1 for number in range(200)},
    {"messages": [{"role": "user", "content": 123}]},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": "Hello", "weight": 1}]},
    {"messages": [{"role": "assistant", "tool_calls": [{}] * 1001}]},
    {"messages": [{"role": "wizard", "content": "Hello"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
    {"messages": [{"role": "user", "content": "x" * 300}]},
    {"messages": [{"role": "user", "content": "x" * 300_000}]},
]


def test_what_is_wrong_or_not_honoured_is_refused_by_name(served, monkeypatch):
    for body in REFUSED:
        answer = served.chat(**body)
        assert answer.status_code == 400, body
        error = answer.json()["error"]
        assert error["type"] == "invalid_request_error" and error["param"].startswith(next(iter(body))), error
    monkeypatch.setattr(protocol, "MAX_ECHOED_LOGPROBS", 11)
    scored = served.http.post(TEXT, json={"prompt": [[5, 6, 7]] * 2, "echo": True, "logprobs": 1})
    assert scored.json()["error"]["param"] == "logprobs"
    assert "Did you mean temperature" in served.chat(temprature=0).text
    for prompt in ("", [], [[]], [320], [-1], [True], ["a", 1], ["a"] * 129, None):
        assert served.http.post("/v1/completions", json={"prompt": prompt}).json()["error"]["param"] == "prompt"


def test_valid_json_past_a_limit_is_not_called_invalid(served):
    for metadata, words in ((json.loads('{"a":' * 70 + "1" + "}" * 70), "is nested"), ({"a" * 1001: 1}, "has a key")):
        assert served.chat(metadata=metadata).json()["error"]["message"].startswith(f"The body {words}")


def test_an_error_names_the_nested_field_and_says_what_is_wrong(served):
    expected = [
        ({"messages": [*HELLO, {"role": "user", "contnt": "x"}]}, "messages[1].contnt is unknown here. Did you mean"),
        ({"messages": [{"role": "user", "content": [1]}]}, "messages[0].content must be a string or a list of text"),
        ({"messages": ["Hello"]}, "messages[0] must be an object."),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage should be a valid boolean."),
        ({"modalities": ["audio"]}, 'modalities is not supported. Leave it out, or give ["text"].'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"shema": {}}}},
            "response_format.json_schema.shema is unknown here. Did you mean schema?",
        ),
        ({"seed": 10**30}, "seed is out of range."),
    ]
    for body, message in expected:
        error = served.chat(**body).json()["error"]
        assert error["message"].startswith(message) and error["param"] == message.split()[0], error


def test_every_sampling_parameter_reaches_the_engine():
    given = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 7}
    sampling_params = validate({"prompt": "x", **given}, CompletionRequest).sampling_params()
    assert given.items() <= asdict(sampling_params).items()
    assert asdict(sampling_params).keys() <= CompletionRequest.model_fields.keys()


def test_every_error_has_openais_shape(served):
    half_a_pair = json.dumps({"messages": [{"role": "user", "content": "\ud800"}]})
    answers = [served.http.post(CHAT, content=body) for body in ("{", "[]", b"\xff", "[" * 10**5, half_a_pair)]
    answers += [served.chat(model="gpt-4"), served.http.get("/v1/nothing"), served.http.get(CHAT)]
    assert [answer.status_code for answer in answers] == [400] * 5 + [404, 404, 405]
    assert all(answer.json()["error"].keys() == {"message", "type", "param", "code"} for answer in answers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--api-key", ""], "key is empty"),
        (["--port", 70000], "--port"),
        (["--max-batch", 0], "--max-batch"),
        (["--max-model-len", 257], "context of 256"),
        (["--gpu-memory-utilization", 90], "at most 1"),
        (["--gpu-memory-utilization", 1e-9], "Raise it"),
        (["--cache-gb", "nan"], "--cache-gb"),
        (["--cache-gb", 1e-6], "holds no request"),
        (["--share-suffix-index"], "--drafter suffix"),
        (["--num-speculative-tokens", 3, "--nodes", 8], "chain"),
        (["--tuned", "tuning.json", "--nodes", 8], "sets the trees"),
        (["--log-requests", "."], "--log-requests"),
        (["--reload-from", "no-run"], "no head yet"),
        (["--stream-interval-ms", -1], "--stream-interval-ms"),
    ],
)
def test_bad_options_are_refused_by_name(options, words, cli, model_folder):
    cli("serve", "--target", model_folder(), "--device", "cpu", "--port", 0, *options).refused(words)


def test_a_taken_port_and_a_missing_extra_are_refused(served, cli, model_folder, monkeypatch):
    cli("serve", "--target", model_folder(), "--port", served.port).refused("Cannot listen", str(served.port))
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    cli("serve", "--target", model_folder()).refused("pip install uvicorn")
