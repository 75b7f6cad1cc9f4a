"""What a chat request's tools and response format mean for this target: how its reply is constrained and parsed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from drafthead.chat.chat import Chat
from drafthead.chat.plain_tools import PLAIN_CALLS
from drafthead.chat.reply_format import added_tokens_in, reply_format
from drafthead.chat.reply_grammar import ReplyGrammar
from drafthead.chat.reply_parser import ReplyParser, TemplateParser, TransformersParser
from drafthead.inference.grammar import Grammar, Grammars
from drafthead.inference.json_schema import json_rule
from drafthead.inference.server import protocol
from drafthead.inference.server.protocol import ChatCompletionRequest, Function, Json, ResponseFormat
from drafthead.runtime.errors import InputError

_ANY_OBJECT = {"type": "object"}
_KEYS_THAT_ADD_ARGUMENTS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "enum", "const", "minProperties"}


def has_own_tools(chat: Chat) -> bool:
    """Whether the template shows tools to the target, and the calls that it then writes can be read."""
    form = reply_format(chat)
    return bool(form.calls or (form.shows_tools and "tool_calls" in _response_template(chat).get("fields", ())))


def describe_tools(chat: Chat) -> str:
    if has_own_tools(chat):
        return "Tools are shown and called as the chat template has it."
    problem = "has no place for tools"
    if reply_format(chat).shows_tools:
        problem = "writes tool calls in a way that drafthead cannot read"
    return f'The chat template {problem}: tool_choice "auto" answers in text, and "required" or a name gives a call.'


def content_rule(response_format: ResponseFormat) -> str | None:
    """The Lark expression for the content, or None if it is free."""
    if response_format.type == "text":
        return None
    with protocol.blame("response_format"):
        return json_rule(response_format.json_schema.schema_ if response_format.json_schema else _ANY_OBJECT)


class ReplyPlan:
    def __init__(self, request: ChatCompletionRequest, chat: Chat) -> None:
        """`chat` has the request's template arguments, and not its tools."""
        self._request, self._chat, self._form = request, chat, reply_format(chat)
        self._content = content_rule(request.response_format)
        self.has_own_tools = has_own_tools(chat)
        self._tools = request.callable_tools if self.has_own_tools or request.must_call else []
        is_strict = any(tool.strict for tool in self._tools)
        if is_strict and not (self._form.calls or self._content or request.must_call):
            problem = 'cannot be held to their schemas under "auto" with this model. Drop strict, or require a call.'
            raise protocol.invalid("tools", problem, protocol.UNSUPPORTED)
        self._is_constrained = bool(self._content or request.must_call or is_strict)
        if self._is_constrained and self._tools:
            # Only JSON can be held to a schema, so it also takes the place of arguments in tags.
            self._form = replace(self._form, calls=replace(self._form.calls or PLAIN_CALLS, tags=None))
        self._uses_transformers = bool(self._tools) and not self._form.calls
        is_named = isinstance(request.tool_choice, protocol.NamedChoice)
        allows_several = self._uses_transformers or bool(self._form.calls and self._form.calls.between)
        self.parallel_calls = request.parallel_tool_calls and allows_several and not is_named
        self._is_parsed = bool(self._tools or self._form.reasoning_opening)
        added = self._form.added_tokens(chat) if self._is_parsed else {}
        if self._uses_transformers:
            added = added_tokens_in(json.dumps(_response_template(chat), ensure_ascii=False), chat)
        hidden = chat.control_tokens - chat.end_tokens
        self.special_tokens = {text: token for text, token in added.items() if token in hidden}  # the parser needs them

    def parser_factory(self, prompt: str) -> Callable[[], ReplyParser]:
        if not self._is_parsed:
            return ReplyParser
        if self._uses_transformers:
            tools = [{"type": "function", "function": tool.model_dump()} for tool in self._tools]
            return lambda: TransformersParser(self._chat.tokenizer, prompt, tools)
        start, schemas = self._form.start_after(prompt), {tool.name: tool.parameters for tool in self._tools}
        return lambda: TemplateParser(self._form, start, schemas, list(self.special_tokens), bool(self._content))

    def grammar(self, prompt: str, grammars: Grammars) -> Grammar | None:
        if not self._is_constrained:
            return None
        with protocol.blame("response_format" if self._content else "tools"):
            writer = ReplyGrammar(self._chat, prompt, grammars.is_special, self._form)

        def compile_with(rule: Callable[[Function], str]) -> Grammar:
            rules = {tool.name: rule(tool) for tool in self._tools}
            return grammars.lark(writer.lark(self._content, rules, self._request.must_call, self.parallel_calls))

        def usable_rule(tool: Function) -> str:
            """As at OpenAI, only a strict tool is refused for a schema that cannot be enforced."""
            try:
                grammars.json_schema(schema := _arguments_schema(tool))
            except InputError as error:
                if tool.strict:
                    raise InputError(f"For the tool {tool.name}: {error}") from error
                schema = _ANY_OBJECT
            return json_rule(schema)

        try:
            return compile_with(lambda tool: json_rule(_arguments_schema(tool)))
        except InputError:  # compile the parts one by one, to find the one at fault
            if self._content:
                with protocol.blame("response_format"):
                    grammars.lark(f"start: {self._content}")
            with protocol.blame("tools"):
                return compile_with(usable_rule)


def _arguments_schema(tool: Function) -> Json:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    schema = {**tool.parameters, "type": "object"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_whole = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    is_closed = is_whole and _KEYS_THAT_ADD_ARGUMENTS.isdisjoint(schema)
    return {"additionalProperties": False} | schema if is_closed else schema


def _response_template(chat: Chat) -> Mapping[str, Any]:
    return getattr(chat.tokenizer, "response_template", None) or {}
