"""The ways to ask a server for a reply, best first. Token ids are exact; text has to be tokenised again."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafthead.chat.chat import OVERRIDE, Message
from drafthead.chat.messages import FAILED_ENDINGS, read_messages
from drafthead.data.conversation import Dialogue
from drafthead.data.endpoint.client import Failed
from drafthead.runtime.errors import InputError


@dataclass(frozen=True)
class ReplyRequest:
    dialogue: Dialogue
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    repetition_penalty: float = 1.0
    vocab_size: float = math.inf

    def standard(self) -> dict[str, Any]:
        seed = self.seed % 2**31  # some servers hold it in 32 bits
        return {"max_tokens": self.max_tokens, "temperature": self.temperature, "top_p": 1, "seed": seed}


class NoTokenIds(Failed):
    """From a server that may still give text, in another API."""


class Api(NamedTuple):
    gives_ids: bool
    request: Callable[[str, ReplyRequest], tuple[str, dict[str, Any]]]  # from the API's root, to a URL and a body
    read: Callable[[ReplyRequest, Any], list[int]]


def _ask_vllm(root: str, question: ReplyRequest) -> tuple[str, dict[str, Any]]:
    """Every filter is named, or the server would take it from the model's generation_config.json."""
    filters = {"top_k": -1, "min_p": 0, "repetition_penalty": question.repetition_penalty}
    return f"{root}/completions", {
        "prompt": question.prompt,
        **question.standard(),
        **filters,
        "return_token_ids": True,
    }


def _ask_llamacpp(root: str, question: ReplyRequest) -> tuple[str, dict[str, Any]]:
    filters = {"top_k": 0, "min_p": 0, "repeat_penalty": question.repetition_penalty}
    filters["repeat_last_n"] = len(question.prompt) + question.max_tokens
    body = {"prompt": question.prompt, **question.standard(), **filters, "return_tokens": True}
    return f"{root.removesuffix('/v1')}/completion", body | {"n_predict": question.max_tokens}


def _ask_completions(root: str, question: ReplyRequest) -> tuple[str, dict[str, Any]]:
    return f"{root}/completions", {"prompt": question.prompt, **question.standard()}


def _ask_chat(root: str, question: ReplyRequest) -> tuple[str, dict[str, Any]]:
    chat, messages = question.dialogue.chat, question.dialogue.messages
    if not chat.has_template:
        return f"{root}/completions", {"prompt": chat.decode_text(question.prompt), **question.standard()}
    arguments = {key: value for key, value in chat.template_args.items() if key != OVERRIDE}
    options = {"tools": arguments.pop("tools", None), "chat_template_kwargs": arguments}
    body = {"messages": [wire_message(message) for message in messages], **question.standard()}
    return f"{root}/chat/completions", body | {key: value for key, value in options.items() if value}


def wire_message(message: Message) -> Message:
    """As OpenAI's API takes it, with a call's arguments as text."""

    def on_wire(call: Message) -> Message:
        match call:
            case {"function": {"arguments": arguments} as function} if not isinstance(arguments, str):
                return {**call, "function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        return call  # it is text already, as in a call that a server wrote

    return {**message, "tool_calls": list(map(on_wire, message["tool_calls"]))} if "tool_calls" in message else message


def _choice(answer: Any) -> dict[str, Any]:
    choices = answer.get("choices") if isinstance(answer, dict) and not answer.get("error") else None
    if not (isinstance(choices, list) and choices and isinstance(choices[0], dict)):
        raise Failed("an answer with no choices")
    if choices[0].get("finish_reason") in FAILED_ENDINGS:
        raise Failed(f"a reply that ended with {choices[0]['finish_reason']}")
    return choices[0]


def _read_vllm(question: ReplyRequest, answer: Any) -> list[int]:
    choice = _choice(answer)
    return _checked(question, choice.get("token_ids"), choice.get("finish_reason") == "stop")


def _read_llamacpp(question: ReplyRequest, answer: Any) -> list[int]:
    if not isinstance(answer, dict) or answer.get("error"):
        raise NoTokenIds("an answer with no reply")  # some answer a route that they lack with status 200
    return _checked(question, answer.get("tokens"), answer.get("stop_type") == "eos")


def _checked(question: ReplyRequest, tokens: Any, stopped: bool) -> list[int]:
    chat = question.dialogue.chat
    if tokens is None:
        raise NoTokenIds("an answer with no token ids")
    if not (isinstance(tokens, list) and tokens and all(type(token) is int and token >= 0 for token in tokens)):
        raise Failed("a reply with no valid tokens")
    if max(tokens) >= question.vocab_size:
        raise Failed("a reply in the tokens of another model")
    if stopped and tokens[-1] not in chat.control_tokens:  # some leave the end token out
        tokens = tokens + chat.encode_continuation("", "", finished=True)
    last = next((at for at, token in enumerate(tokens) if token in chat.end_tokens), len(tokens))
    return list(tokens[: min(last + 1, question.max_tokens)])


def _read_text(question: ReplyRequest, answer: Any) -> list[int]:
    choice, chat, messages = _choice(answer), question.dialogue.chat, question.dialogue.messages
    finished, given = choice.get("finish_reason") != "length", choice.get("message") or {"content": choice.get("text")}
    try:
        (reply,) = read_messages([{**given, "role": "assistant"}])
        if reply.keys() - {"role", "content"}:  # the server took the text apart, so the template puts it together
            return chat.encode_reply(messages, reply, finished)[: question.max_tokens]
    except (InputError, TypeError) as error:
        raise Failed("a reply that the chat template cannot express") from error
    usage = answer.get("usage")
    if not reply["content"] and (
        given.get("content") is None or not (isinstance(usage, dict) and usage.get("completion_tokens"))
    ):
        raise Failed("an empty reply")
    return chat.encode_continuation(chat.render_prompt(messages), reply["content"], finished)[: question.max_tokens]


APIS = {
    "vllm": Api(True, _ask_vllm, _read_vllm),
    "llamacpp": Api(True, _ask_llamacpp, _read_llamacpp),
    "completions": Api(False, _ask_completions, _read_text),
    "chat": Api(False, _ask_chat, _read_text),
}
