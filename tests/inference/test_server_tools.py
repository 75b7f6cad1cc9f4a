"""Tool calls, reasoning and structured output over HTTP, under each template. `--chat-templates DIR` adds real ones.

The tiny model is made to write what the template itself renders for a message, and that message must come back.
"""

import json
from contextlib import contextmanager
from functools import cache
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from helpers.reply_formats import PYTHON_CALLS, PYTHON_CALLS_RESPONSE, REPLY_TEMPLATES, tokenizer_for
from helpers.serving import CHAT, HELLO, eventually, serving
from helpers.tiny import save_model
from openai.lib.streaming.chat import ChatCompletionStreamState

from drafthead.chat.template import Inexpressible
from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.inference.server.request_log import RequestLog
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


STRING, SMALL = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
TOOLS = [tool("write", text=STRING, size=SMALL, flags={"type": "array"}), tool("write_all", code=STRING)]
CALLS = [
    call("write", {"text": 'a "}" and \\ in 日本\n</tool_call>', "size": 3, "flags": [True, {"x": None}]}),
    call("write_all", {"code": "12"}),
]
BOUNDED = [tool("pick", n=SMALL), tool("pick_colour", colour={"enum": ["red", "grün"]})]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}


class Puppet:
    """A server whose model writes the text that it is given, as far as the grammar lets it."""

    def __init__(self, served, log):
        self.served, self.log, self.chat = served, log, served.engine.target.model_info.chat()
        self.script, self.prompt, self._rule = [], None, served.engine.sampler.rule
        served.engine.sampler.rule = self._choose

    def _choose(self, sites):
        tokens, (sequence, *_) = self._rule(sites), self.served.engine.last_batch
        self.prompt = sequence.request.prompt
        for row, position in enumerate(sites.positions):
            wanted = self.script[position - len(self.prompt) :][:1]
            if wanted and sites.logits[row, wanted[0]].isfinite():
                tokens[row] = wanted[0]
        return tokens

    def script_of(self, reply, tools=None, **arguments):
        """None if the template cannot write this reply."""
        try:
            return self.chat.with_options(tools, arguments).encode_reply(HELLO, {"role": "assistant", **reply})
        except Inexpressible:
            return None

    def ask(self, script, **body):
        """The choice, which must be the same streamed and whole."""
        self.script, body = script, {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 300, **body}
        answer = self.served.http.post(CHAT, json=body)
        assert answer.status_code == 200, answer.text
        (whole,) = answer.json()["choices"]
        state = ChatCompletionStreamState()
        for chunk in self.served.chunks(**body):
            state.handle_chunk(openai.types.chat.ChatCompletionChunk(**chunk))
        (streamed,) = state.current_completion_snapshot.model_dump()["choices"]
        assert summary(streamed) == summary(whole)
        return whole


def summary(choice):
    message = choice["message"]
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls") or ()]
    return message["role"], message.get("reasoning_content"), message["content"], calls, choice["finish_reason"]


def calls_of(choice):
    return [call(name, json.loads(arguments)) for name, arguments in summary(choice)[3]]


@contextmanager
def puppet_with(template, folder, response_template=None):
    tokenizer, ends = tokenizer_for(template)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    save_model(folder / "model", eos_token_id=ends, **sizes)
    tokenizer.response_template = response_template
    tokenizer.save_pretrained(folder / "model")
    target, log = load_target(ModelInfo(str(folder / "model")), "float32", "cpu"), RequestLog(folder / "log.jsonl")
    with serving(target, ["ngram"], nodes=4, log=log, stream_interval_ms=0) as served:
        yield Puppet(served, folder / "log.jsonl")
    log.close()


@pytest.fixture(scope="module")
def puppet_of(tmp_path_factory, request):
    @cache
    def start(template):
        context = puppet_with(template, tmp_path_factory.mktemp("puppet"))
        request.addfinalizer(lambda: context.__exit__(None, None, None))
        return context.__enter__()

    return start


@pytest.fixture
def puppet(chat_template, puppet_of):
    return puppet_of(chat_template)


def reasoned(puppet, **reply):
    """The reply, with reasoning if the target would write some."""
    return {"content": "", **reply} | ({"reasoning_content": "Well,\n\nso."} if puppet.chat.reasons else {})


def after_open_answer(puppet, reply):
    """A prompt that opens the final channel has no rendered call after it. The model would close the channel first."""
    tokenizer, header = puppet.chat.tokenizer, "<|channel|>final<|message|>"
    if not puppet.chat.render_prompt(HELLO).endswith(header):
        return None
    whole = tokenizer.apply_chat_template([*HELLO, {"role": "assistant", **reply}], tokenize=False)
    return tokenizer.encode(whole.rpartition("Hello")[2], add_special_tokens=False)


def test_reasoning_and_content_come_apart_free_and_under_a_schema(puppet):
    for content, options in (("It is <b>so</b>.\n\nYes.", {}), ('{"name": "</b>"}', {"response_format": AS_JSON})):
        reply = reasoned(puppet, content=content)
        if after_open_answer(puppet, reply):
            del reply["reasoning_content"]
        choice = puppet.ask(puppet.script_of(reply) or puppet.chat.encode_continuation("", content, True), **options)
        assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", **reply}, "stop")


@pytest.mark.parametrize("how", ["auto", "required", "strict"])
def test_the_calls_that_a_template_renders_come_back(puppet, how):
    tools = [{**each, "function": each["function"] | {"strict": how == "strict"}} for each in TOOLS]
    ask = {"tools": tools, "tool_choice": "auto" if how == "strict" else how}
    if not puppet.chat.with_options(TOOLS).shows_tools:
        if how != "required":
            with_tools, prompt = puppet.ask([], **ask, max_tokens=5), puppet.prompt
            assert with_tools == puppet.ask([], max_tokens=5) and prompt == puppet.prompt
        return
    several = puppet.script_of({"content": "", "tool_calls": CALLS}, TOOLS)
    reply = reasoned(puppet, tool_calls=CALLS if several else CALLS[:1])
    if script := after_open_answer(puppet, {"content": "", "tool_calls": CALLS[:1]}):
        reply = {"tool_calls": CALLS[:1]}
    script = script or puppet.script_of(reply, TOOLS)
    if how != "auto" and '"size"' not in puppet.chat.decode(script):  # a grammar puts JSON in the place of tags
        return
    choice = puppet.ask(script, **ask)
    assert calls_of(choice) == reply["tool_calls"] and choice["finish_reason"] == "tool_calls"
    assert summary(choice)[1:3] == (reply.get("reasoning_content"), None)
    if several and how != "strict":
        assert calls_of(puppet.ask(script, **ask, parallel_tool_calls=False)) == CALLS[:1]
    if how == "auto":
        assert not calls_of(puppet.ask(script, tools=tools, tool_choice="none"))
    if how == "strict":
        assert (
            puppet.ask(puppet.script_of(reasoned(puppet, content="No.") | {"reasoning_content": ""}, TOOLS), **ask)[
                "message"
            ]["content"]
            == "No."
        )


@pytest.mark.parametrize("named", [False, True])
def test_a_random_model_must_make_a_valid_call_and_then_reads_its_result(puppet, named):
    choose = {"type": "function", "function": {"name": "pick_colour"}} if named else "required"
    script = puppet.script_of(reasoned(puppet, content="No, I will not."), BOUNDED) or []
    choice = puppet.ask(script, tools=BOUNDED, tool_choice=choose, parallel_tool_calls=named)
    (made,), message = calls_of(choice), choice["message"]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in BOUNDED[named:]}
    jsonschema.validate(made["function"]["arguments"], schemas[made["function"]["name"]])
    assert choice["finish_reason"] == "tool_calls" and "pick_colour" in puppet.chat.decode(puppet.prompt)

    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ultramarine"}
    puppet.ask([], messages=[*HELLO, message, result], tools=BOUNDED, max_tokens=1)
    history = puppet.chat.decode(puppet.prompt).rpartition("Hello")[2]
    assert made["function"]["name"] in history and "ultramarine" in history


@pytest.mark.parametrize("name", ["no_tools", "tagged_json"])
def test_training_reads_the_prompt_and_the_call_that_were_served(name, puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES[name])
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    ask = {"tools": BOUNDED, "tool_choice": "required", "parallel_tool_calls": False, "return_token_ids": True}
    puppet.script = []
    answer = puppet.served.chat(max_tokens=99, **ask, **arguments).json()
    eventually(lambda: answer["id"] in puppet.log.read_text())
    row = read_conversations(puppet.log)[-1]
    dialogue, (turn,) = Dialogue(row, puppet.chat), row.turns
    assert dialogue.prompt() == puppet.prompt
    written = dialogue.chat.encode_reply(turn.messages, turn.reply)
    assert puppet.chat.decode_text(written) == puppet.chat.decode_text(answer["choices"][0]["token_ids"])


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client says so of its own parsed message
def test_the_official_client_parses_a_model_and_a_strict_tool(puppet_of):
    class Shade(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    class Paint(pydantic.BaseModel):
        shade: Shade
        dry: bool

    puppet = puppet_of(REPLY_TEMPLATES["no_tools"])
    puppet.script, parse = [], puppet.served.openai.chat.completions.parse
    message = parse(model="tiny", messages=HELLO, response_format=Paint).choices[0].message
    assert isinstance(message.parsed, Paint)
    eventually(lambda: '"name": "Paint"' in puppet.log.read_text())
    tools = [openai.pydantic_function_tool(Paint)]
    answer = parse(model="tiny", messages=[*HELLO, message, *HELLO], tools=tools, tool_choice="required")
    assert isinstance(answer.choices[0].message.tool_calls[0].function.parsed_arguments, Paint)


@pytest.mark.parametrize("name", ["tagged_json", "keys_and_values"])
def test_a_call_that_a_stop_string_cut_off_does_not_look_whole(name, puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES[name])
    script = puppet.script_of(reasoned(puppet, tool_calls=[call("write_all", {"code": "rm -r /tmp/x"})]), TOOLS)
    cut, whole = (summary(puppet.ask(script, tools=TOOLS, stop=stop))[3:] for stop in ("tmp", "</tool_call>"))
    assert cut == ([("write_all", '{"code": "rm -r /')], "stop")
    assert whole == ([("write_all", '{"code": "rm -r /tmp/x"}')], "tool_calls")


@pytest.mark.parametrize("parameters", [{}, {"type": "object"}, {"type": "object", "additionalProperties": True}])
def test_a_function_that_lists_no_arguments_gets_none_unless_it_allows_them(parameters, puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES["bare_json"])
    tools = [{"type": "function", "function": {"name": "write_all", "parameters": parameters}}]
    script = puppet.script_of({"content": "", "tool_calls": CALLS[1:]}, TOOLS)
    expected = CALLS[1:] if "additionalProperties" in parameters else [call("write_all", {})]
    assert calls_of(puppet.ask(script, tools=tools, tool_choice="required")) == expected


def test_a_json_answer_may_begin_like_a_call(puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES["bare_json"])
    ask = {"tools": TOOLS, "response_format": AS_JSON}
    for text in ('{"name": "Ada"}', '{"name": "writer"}'):
        assert puppet.ask(puppet.script_of({"content": text}), **ask)["message"]["content"] == text
    assert calls_of(puppet.ask(puppet.script_of({"content": "", "tool_calls": CALLS[1:]}, TOOLS), **ask)) == CALLS[1:]


def test_a_header_may_name_the_channel_before_the_tool(puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES["channels"])
    script = puppet.chat.encode_rendered('<|channel|>work to=tools.write_all json<|text|>{"code": "12"}<|call|>')
    assert calls_of(puppet.ask(script, tools=TOOLS, tool_choice="required")) == CALLS[1:]


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(puppet_of):
    puppet = puppet_of(REPLY_TEMPLATES["bare_json"])
    odd = tool("write_all", code={"not": {"const": "x"}})
    script = puppet.script_of({"content": "", "tool_calls": CALLS[1:]}, TOOLS)
    assert calls_of(puppet.ask(script, tools=[odd], tool_choice="required")) == CALLS[1:]
    odd["function"]["strict"] = True
    error = puppet.served.chat(tools=[odd]).json()["error"]
    assert error["param"] == "tools" and "write_all" in error["message"]


@pytest.mark.parametrize("described", [False, True])
def test_calls_that_only_transformers_can_read(described, tmp_path):
    with puppet_with(PYTHON_CALLS, tmp_path, PYTHON_CALLS_RESPONSE if described else None) as puppet:
        choice = puppet.ask(puppet.script_of({"content": "On it.", "tool_calls": CALLS}, TOOLS), tools=TOOLS)
        assert ("write_all" in puppet.chat.decode(puppet.prompt)) == described
        assert calls_of(choice) == CALLS * described and (choice["message"]["content"] == "On it.") == described
        assert len(calls_of(puppet.ask([], tools=BOUNDED, tool_choice="required"))) == 1
