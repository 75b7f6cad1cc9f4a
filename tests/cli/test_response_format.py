"""`response_format` wherever users give it: to `generate`, in rows to `eval`, and in rows for a run's replies."""

import json
from types import SimpleNamespace

import pydantic
import pytest
from helpers.loopback import serving
from helpers.schemas import DIGIT, PERSON, check_valid
from helpers.templates import user

import drafthead
from drafthead.data.conversation import Dialogue
from drafthead.data.endpoint.apis import APIS, ReplyRequest
from drafthead.data.filtering import SampleFilter
from drafthead.data.replies import SampleBuilder
from drafthead.data.rows import parse_row
from drafthead.data.settings import DataSettings
from drafthead.data.sources.records import BadRow


def asking(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def logged(text, response_format):
    return {"request": {"messages": [user(text)], "response_format": response_format}}


@pytest.fixture
def generate(cli, model_folder):
    options = ["--target", model_folder(), "--prompt", "Hello", "--device", "cpu", "--json"]
    return lambda schema, *more: cli("generate", *options, "--response-format", schema, *more)


def test_generate_takes_a_schema_as_text_or_as_a_file_in_either_form(generate, tmp_path):
    (tmp_path / "bare.json").write_bytes(json.dumps(PERSON, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "wrapped.json").write_text(json.dumps(asking(PERSON)), "utf-16")
    plain = json.loads(generate(json.dumps(PERSON)).out)
    check_valid(plain["text"], PERSON)
    for name in ("bare.json", "wrapped.json"):
        drafted = json.loads(generate(tmp_path / name, "--drafter", "ngram", "--nodes", 8).out)
        assert drafted["text"] == plain["text"] and drafted["rounds"] < plain["rounds"] / 2
    assert json.loads(generate("json_object", "--max-new-tokens", 3).out)["text"].startswith("{")
    generate(tmp_path / "missing.json").refused("does not exist")
    generate('{"type": ').refused("not valid JSON")
    generate('{"type": "json_schema"}').refused("schema")
    generate('{"not": {}}').refused("cannot be used", "not")


def test_the_python_api_takes_a_pydantic_model(model_folder):
    class Vote(pydantic.BaseModel):
        agrees: bool
        stars: int = pydantic.Field(ge=1, le=5)

    decoder = drafthead.load(model_folder(), "ngram", device="cpu")
    for reply in decoder.generate_batch(["a", "b"], response_format=Vote, temperature=1.0):
        assert Vote.model_validate_json(reply.text).model_dump_json() == reply.text.replace(" ", "")
    with pytest.raises(drafthead.InputError, match="response_format must be"):
        decoder.generate("a", response_format="yaml")


@pytest.mark.parametrize(
    ("row", "schema"),
    [
        (logged("a", asking(PERSON)), PERSON),
        (logged("a", {"type": "json_object"}), {"type": "object"}),
        (logged("a", {"type": "text"}), None),
        ({"messages": [user("a")], "response_format": json.dumps(asking(DIGIT))}, DIGIT),
        ({"body": {"input": "a", "text": {"format": {"type": "json_schema", "schema": DIGIT}}}}, DIGIT),
        ({"request": {"prompt": "a", "response_format": asking({})}}, {}),
        ({"messages": [user("a")], "response_format": "markdown"}, None),
    ],
)
def test_a_row_keeps_its_schema_and_its_id(row, schema):
    conversation = parse_row(row)
    assert conversation.schema == parse_row(conversation.as_row()).schema == schema
    assert conversation.kind == "completion" or conversation.id == parse_row({"prompt": "a"}).id


def test_eval_follows_each_rows_schema_unless_the_flag_gives_one(evaluate, jsonl, cli, tiny_options, tmp_path):
    constant = {"const": {"the": "cat"}}
    data = jsonl([logged("a", asking(constant)), logged("b", asking({"not": {}})), logged("c", asking(constant))])
    options = ["--data", data, "--drafter", "ngram", "--nodes", 16]
    own = evaluate(*options)
    assert own["overall"]["rounds"] == 2 and own["overall"]["skipped_rows"] == 1
    given = evaluate(*options, "--response-format", json.dumps(constant), "--no-timing", out="given")
    assert given["overall"]["rounds"] == 3 and given["settings"]["data"] != own["settings"]["data"]
    assert "cat" not in json.dumps(given["settings"])
    free = evaluate(*options, "--response-format", "text", "--no-timing", out="free")
    assert free["overall"]["rounds"] > 10
    cli("eval", *tiny_options, *options, "--out", tmp_path, "--response-format", '{"not": {}}').refused("cannot be")


def test_eval_sends_a_rows_schema_to_a_server(cli, jsonl, tmp_path, no_plots):
    bodies = []

    def answer(request, body):
        bodies.extend([json.loads(body)] if body else [])
        return 200, {"choices": [{"message": {"content": "1"}}], "usage": {"completion_tokens": 2}}, {}

    with serving(answer) as url:
        assert not cli(
            "eval", "--endpoint", url, "--data", jsonl([logged("a", asking(DIGIT))]), "--out", tmp_path
        ).status
    assert bodies[-1]["response_format"] == asking(DIGIT)


def test_replies_are_written_under_the_rows_schema_here_and_by_a_server(target):
    chat, row = target.model_info.chat(), parse_row(logged("a", asking(PERSON)))
    (sample,) = SampleBuilder(DataSettings(max_new_tokens=90), chat, 200, 0).generate([row], target, (), lambda _: None)
    check_valid(chat.decode_text(sample.tokens[sample.supervised.index(True) :]), PERSON)
    request, client = ReplyRequest(Dialogue(row, chat), [5], 9, 0.0, 0), SimpleNamespace(root="/v1", origin="")
    for name, api in APIS.items():
        _, body = api("served").build(client, request)
        assert body["json_schema"] == PERSON if name == "llamacpp" else body["response_format"] == asking(PERSON)
    with pytest.raises(BadRow, match="uniqueItems"):
        SampleFilter(chat, 200, "generate")(parse_row(logged("a", asking({"uniqueItems": True}))))
