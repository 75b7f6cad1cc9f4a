"""The four HTTP APIs through which a server can give a reply.

Two return token ids, which are exactly what the model chose. The other two return text, which is tokenised again.
"""

import json
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from drafthead.chat.chat import OVERRIDE, Message
from drafthead.chat.messages import FAILED_ENDINGS, content_parts, read_messages
from drafthead.data.conversation import Dialogue
from drafthead.runtime.errors import InputError
from drafthead.runtime.http_client import HttpClient, RequestFailed

Json = dict[str, Any]


@dataclass(frozen=True)
class ReplyRequest:
    """A request for the reply to the current turn of `dialogue`, whose tokens are `prompt`."""

    dialogue: Dialogue
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int


class NoTokenIds(RequestFailed):
    """The server did not return token ids. It may still return text through another API."""


@dataclass(frozen=True)
class CompletionsApi:
    """OpenAI's /v1/completions, which takes token ids and returns text. The other APIs are variations of it."""

    name: ClassVar[str] = "completions"
    returns_ids: ClassVar[bool] = False

    model: str  # the name under which the server offers the target
    repetition_penalty: float = 1.0  # the target's own
    vocab_size: float = math.inf

    def build(self, client: HttpClient, request: ReplyRequest) -> tuple[str, Json]:
        """The URL and the body of the HTTP request."""
        return f"{client.root}/completions", self._common_fields(request) | {"prompt": request.prompt}

    def parse(self, request: ReplyRequest, response: Any) -> list[int]:
        """The reply's tokens. Raises RequestFailed if the JSON response holds no valid reply."""
        choice, chat, messages = first_choice(response), request.dialogue.chat, request.dialogue.messages
        finished = choice.get("finish_reason") != "length"
        message = choice.get("message") or {"content": choice.get("text")}
        try:
            (reply,) = read_messages([{**message, "role": "assistant"}])
            # If the server has parsed reasoning or tool calls out of the text, the chat template puts them back.
            if reply.keys() - {"role", "content"}:
                return chat.encode_reply(messages, reply, finished)[: request.max_tokens]
        except (InputError, TypeError) as error:
            raise RequestFailed("a reply that the chat template cannot express") from error
        # Empty text is a valid reply only if the model did generate something, such as a lone end token.
        usage = response.get("usage")
        generated = message.get("content") is not None and isinstance(usage, dict) and usage.get("completion_tokens")
        if not reply["content"] and not generated:
            raise RequestFailed("an empty reply")
        return chat.encode_continuation(chat.render_prompt(messages), reply["content"], finished)[: request.max_tokens]

    def _common_fields(self, request: ReplyRequest) -> Json:
        seed = request.seed % 2**31  # some servers keep the seed in 32 bits
        sampling = {"temperature": request.temperature, "top_p": 1, "seed": seed}
        format_field = request.dialogue.conversation.format_field
        return {"model": self.model, "max_tokens": request.max_tokens, **sampling, **format_field}

    def _checked_ids(self, request: ReplyRequest, tokens: Any, stopped: bool) -> list[int]:
        """Validate a response's token ids, and cut them after the first end token or at the length limit."""
        chat, tokens = request.dialogue.chat, self.valid_ids(tokens)
        if stopped and tokens[-1] not in chat.control_tokens:  # some servers leave the end token out
            tokens = tokens + chat.encode_continuation("", "", finished=True)
        end = next((index for index, token in enumerate(tokens) if token in chat.end_tokens), len(tokens))
        return list(tokens[: min(end + 1, request.max_tokens)])

    def valid_ids(self, tokens: Any) -> list[int]:
        if tokens is None:
            raise NoTokenIds("an answer with no token ids")
        if not (isinstance(tokens, list) and tokens and all(type(token) is int and token >= 0 for token in tokens)):
            raise RequestFailed("a reply with no valid tokens")
        if max(tokens) >= self.vocab_size:
            raise RequestFailed("a reply in the tokens of another model")
        return tokens


class VllmApi(CompletionsApi):
    """/v1/completions with vLLM's `return_token_ids`, which `drafthead serve` has too."""

    name, returns_ids = "vllm", True

    def build(self, client: HttpClient, request: ReplyRequest) -> tuple[str, Json]:
        url, body = super().build(client, request)
        # vLLM takes any filter that a request leaves out from the model's generation_config.json.
        filters = {"top_k": -1, "min_p": 0, "repetition_penalty": self.repetition_penalty}
        return url, body | filters | {"return_token_ids": True}

    def parse(self, request: ReplyRequest, response: Any) -> list[int]:
        choice = first_choice(response)
        return self._checked_ids(request, choice.get("token_ids"), choice.get("finish_reason") == "stop")


class LlamaCppApi(CompletionsApi):
    """llama.cpp's own /completion route, with `return_tokens`."""

    name, returns_ids = "llamacpp", True

    def build(self, client: HttpClient, request: ReplyRequest) -> tuple[str, Json]:
        body = self._common_fields(request) | {"prompt": request.prompt, "n_predict": request.max_tokens}
        filters = {"top_k": 0, "min_p": 0, "repeat_penalty": self.repetition_penalty}
        if body.pop("response_format", None):  # this route has a field of its own
            body["json_schema"] = request.dialogue.conversation.schema
        filters["repeat_last_n"] = len(request.prompt) + request.max_tokens
        return f"{client.origin}/completion", body | filters | {"return_tokens": True}

    def parse(self, request: ReplyRequest, response: Any) -> list[int]:
        if not isinstance(response, dict) or response.get("error"):
            raise NoTokenIds("an answer with no reply")  # some servers answer an unknown route with status 200
        return self._checked_ids(request, response.get("tokens"), response.get("stop_type") == "eos")


class ChatApi(CompletionsApi):
    """/v1/chat/completions, which takes messages and renders them with the server's own chat template."""

    name = "chat"

    def build(self, client: HttpClient, request: ReplyRequest) -> tuple[str, Json]:
        chat, body = request.dialogue.chat, self._common_fields(request)
        if not chat.has_template:
            return f"{client.root}/completions", body | {"prompt": chat.decode_text(request.prompt)}
        body["messages"] = [openai_message(message) for message in request.dialogue.messages]
        template_args = {key: value for key, value in chat.template_args.items() if key != OVERRIDE}
        options = {"tools": template_args.pop("tools", None), "chat_template_kwargs": template_args}
        return f"{client.root}/chat/completions", body | {key: value for key, value in options.items() if value}


APIS = {api.name: api for api in (VllmApi, LlamaCppApi, CompletionsApi, ChatApi)}  # in order of preference


def openai_message(message: Message) -> Message:
    """Convert a message to OpenAI's form, in which the arguments of a tool call are JSON text and not an object."""

    def convert(call: Message) -> Message:
        match call:
            case {"function": {"arguments": arguments} as function} if not isinstance(arguments, str):
                return {**call, "function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        return call  # its arguments are text already, as in a call that a server wrote

    if "images" in message:
        parts = content_parts(message, lambda image: {"type": "image_url", "image_url": {"url": image.data_url()}})
        return {key: value for key, value in message.items() if key != "images"} | {"content": parts}
    return {**message, "tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message


def first_choice(response: Any) -> Json:
    choices = response.get("choices") if isinstance(response, dict) and not response.get("error") else None
    if not (isinstance(choices, list) and choices and isinstance(choices[0], dict)):
        raise RequestFailed("an answer with no choices")
    if choices[0].get("finish_reason") in FAILED_ENDINGS:
        raise RequestFailed(f"a reply that ended with {choices[0]['finish_reason']}")
    return choices[0]
