"""From the body of an HTTP request to requests for the engine."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from drafthead.chat.chat import OVERRIDE, Chat
from drafthead.chat.messages import read_messages, read_tools
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.inference.server.conversations import read_conversation
from drafthead.inference.server.errors import ApiError
from drafthead.inference.server.fields import Fields
from drafthead.inference.server.settings import ServerSettings
from drafthead.runtime.errors import InputError
from drafthead.runtime.hashing import derive_seed

MOST_CHOICES, MOST_STOPS, LONGEST_STOP = 128, 16, 256
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat reply's is all that fits

# They ask for nothing.
_LABELS: dict[str, type[object]] = {"user": str, "metadata": dict, "safety_identifier": str, "prompt_cache_key": str}
_NEUTRAL: dict[str, Sequence[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "service_tier": ["auto", "default"],
    "reasoning_effort": [],
    "verbosity": [],
    "prediction": [],
    "audio": [],
    "web_search_options": [],
    # vLLM's
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
}


@dataclass(frozen=True)
class CompletionRequest:
    """One HTTP request. Each of `requests` is a choice: all `n` of the first prompt, then those of the next."""

    is_chat: bool
    requests: list[Request]
    asked: list[dict[str, Any]]  # by choice: its prompt, as the request log keeps it
    prompt_tokens: int
    stream: bool
    include_usage: bool
    return_token_ids: bool


class OrderReader:
    def __init__(self, engine: Engine, chat: Chat, settings: ServerSettings) -> None:
        self._engine, self._chat, self._settings = engine, chat, settings
        self.max_length = min(engine.kv_budget.max_length, settings.max_length or engine.kv_budget.max_length)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._settings.model_name):
            raise ApiError(404, f"This server has {served!r}, not the model {name!r}.", "model", "model_not_found")

    def read(self, body: dict[str, Any], is_chat: bool) -> CompletionRequest:
        fields = Fields(body)
        self.check_model(fields.get("model", str))
        most_choices = min(MOST_CHOICES, self._settings.capacity)
        n, sampling, stop = fields.count("n", most_choices) or 1, _sampling(fields), _stop(fields)
        limit = _limit(fields)
        end_tokens: frozenset[int] | None = frozenset() if fields.get("ignore_eos", bool) else None
        stream, return_token_ids = bool(fields.get("stream", bool)), bool(fields.get("return_token_ids", bool))
        stream_options = Fields(fields.get("stream_options", dict) or {}, "stream_options.")
        include_usage = bool(stream_options.get("include_usage", bool))
        stream_options.finish({"include_obfuscation": [False], "continuous_usage_stats": [False]})
        for name, kind in _LABELS.items():
            fields.get(name, kind)
        asked = [read_conversation(fields, body.get("tool_choice"))] if is_chat else _texts(fields, most_choices // n)
        fields.finish(_NEUTRAL | {"best_of": [n]})

        requests, logged, prompt_tokens = [], [], 0
        for each in asked:
            with _blaming("messages" if is_chat else "prompt"):
                prompt = self._chat_prompt(each) if is_chat else self._text_prompt(each["prompt"])
                request = Request(prompt, self._room(prompt, limit, is_chat), sampling, end_tokens, stop)
                self._engine.check(request)
            seeds = [sampling.seed, *(derive_seed(sampling.seed, "choice", index) for index in range(1, n))]
            requests += [replace(request, sampling_params=replace(sampling, seed=seed)) for seed in seeds]
            logged += [self._as_logged(each, prompt)] * n
            prompt_tokens += len(prompt)
        return CompletionRequest(is_chat, requests, logged, prompt_tokens, stream, include_usage, return_token_ids)

    def _as_logged(self, asked: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
        """With the server's own template arguments, so that training renders the prompt that was served."""
        if "prompt" in asked:
            return {"prompt": self._chat.decode_text(prompt)} if isinstance(asked["prompt"], list) else asked
        arguments = {name: value for name, value in self._chat.template_args.items() if name != OVERRIDE}
        arguments |= asked.get("chat_template_kwargs", {})
        return asked | {"chat_template_kwargs": arguments} if arguments else asked

    def _chat_prompt(self, asked: dict[str, Any]) -> list[int]:
        with _blaming("tools"):
            tools = read_tools(asked["tools"]) if "tools" in asked else None
        with _blaming("chat_template_kwargs"):
            chat = self._chat.with_options(tools, asked.get("chat_template_kwargs"))
        for name, is_shown in (("chat_template_kwargs", chat.has_template), ("tools", not tools or chat.shows_tools)):
            if name in asked and not is_shown:
                raise ApiError(400, f"{name} would have no effect on this model's prompt. Leave it out.", name)
        messages = read_messages(asked["messages"])
        chat.check(messages)
        return chat.encode_prompt(messages, self.max_length)

    def _text_prompt(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        return self._chat.without_template().encode_prompt([{"role": "user", "content": prompt}], self.max_length)

    def _room(self, prompt: list[int], limit: int | None, is_chat: bool) -> int:
        room = self.max_length - len(prompt)
        if room < 1:
            raise self._too_long(
                f"The prompt has {self.max_length:,} tokens or more", "messages" if is_chat else "prompt"
            )
        if limit and limit > room:
            raise self._too_long(
                f"The prompt has {len(prompt):,} tokens and the reply may have {limit:,}", "max_tokens"
            )
        return limit or (room if is_chat else min(room, _COMPLETION_TOKENS))

    def _too_long(self, what: str, param: str) -> ApiError:
        longest, context = self._engine.kv_budget.max_length, self._engine.target.model_info.context
        bound = "cache" if self.max_length == longest < context else "context"
        message = f"{what}, but this server's {bound} holds {self.max_length:,} tokens of prompt and reply together."
        return ApiError(400, f"{message} Send less, or ask for less.", param, "context_length_exceeded")


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error) if str(error).endswith(".") else f"The request is refused: {error}."
        raise ApiError(400, message, param) from error


def _sampling(fields: Fields) -> SamplingParams:
    seed, top_k = fields.get("seed", int), fields.get("top_k", int)
    sampling = SamplingParams(temperature=1.0, seed=secrets.randbits(63) if seed is None else seed)
    given: dict[str, Any] = {"top_k": 0 if top_k == -1 else top_k}  # vLLM's "off"
    given |= {name: fields.get(name, float) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
    if given["top_p"] == 0:  # the likeliest token alone
        given |= {"top_p": None, "temperature": 0.0}
    for name, value in given.items():
        if value is not None:
            with _blaming(name):
                sampling = replace(sampling, **{name: value})
    return sampling


def _stop(fields: Fields) -> tuple[str, ...]:
    stop = fields.raw("stop")
    stops = [] if stop in (None, "") else [stop] if isinstance(stop, str) else stop
    listed = isinstance(stops, list) and len(stops) <= MOST_STOPS
    if not listed or not all(isinstance(each, str) and 0 < len(each) <= LONGEST_STOP for each in stops):
        fields.refuse("stop", f"must be a string, or a list of up to {MOST_STOPS}, of 1 to {LONGEST_STOP} characters.")
    return tuple(stops)


def _limit(fields: Fields) -> int | None:
    old, new = fields.count("max_tokens"), fields.count("max_completion_tokens")
    if old and new and old != new:
        fields.refuse("max_tokens", "differs from max_completion_tokens. Give one of them.")
    return new or old


def _texts(fields: Fields, most: int) -> list[dict[str, Any]]:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

    given = fields.raw("prompt")
    prompts = [given] if is_one(given) else given
    if not isinstance(prompts, list) or not all(prompt and is_one(prompt) for prompt in prompts):
        fields.refuse("prompt", "must be a string or a list of token ids, or a list of those, and none may be empty.")
    if len(prompts) > most:
        fields.refuse("prompt", f"lists {len(prompts):,} prompts, and with this n there may be {most}.")
    return [{"prompt": prompt} for prompt in prompts]
