"""One HTTP request for completions: from its body to the engine's requests, and from their output to the response."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drafthead.chat.chat import OVERRIDE, Chat
from drafthead.chat.images import ImageReader
from drafthead.chat.messages import images_of, read_messages, read_tools, with_images_read
from drafthead.chat.processor import PROCESSOR_KWARGS
from drafthead.inference.engine import Engine
from drafthead.inference.prompts import EncodedPrompt
from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.server import protocol
from drafthead.inference.server.cache_scope import CacheScopes
from drafthead.inference.server.protocol import ApiError, BaseRequest, ChatCompletionRequest, CompletionRequest, Json
from drafthead.inference.server.settings import ServerSettings
from drafthead.runtime.errors import InputError
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import warn

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat reply may take all that fits


@dataclass(frozen=True)
class Delta:
    """What the choice with this index has gained in one step of the engine."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Completion:
    """One HTTP request in progress. The engine's thread produces its `events`, and the event loop consumes them.

    Each choice is one of `engine_requests`: all `n` for the first prompt, then those for the next.
    """

    def __init__(
        self, request: BaseRequest, engine_requests: list[Request], logged_prompts: list[Json], model: str | None
    ) -> None:
        self.request, self.engine_requests, self._logged_prompts = request, engine_requests, logged_prompts
        self.is_chat = isinstance(request, ChatCompletionRequest)
        self.received_at, self.cancelled = time.perf_counter(), False
        self.events: asyncio.Queue[Delta | ApiError] = asyncio.Queue()  # unbounded: the engine never waits for a client
        self.sequences: list[SequenceState] = []  # only the engine's thread may use them until they have finished
        self._texts = [""] * len(engine_requests)
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self._header = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def response(self) -> Json:
        """Wait for every choice, and return the body of a response that is not streamed."""
        async for _ in self._deltas():
            pass
        choices = self._finished_choices()
        if self.request.return_token_ids:
            for choice, sequence in zip(choices, self.sequences, strict=True):
                choice["token_ids"] = sequence.tokens
        kind = "chat.completion" if self.is_chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        """Yield the chunks of a streamed response as the engine produces them."""
        if self.is_chat:
            for index in range(len(self._texts)):
                yield self._chunk(_choice(index, {"delta": {"role": "assistant", "content": ""}}))
        async for delta in self._deltas():
            ids = {"token_ids": delta.token_ids} if self.request.return_token_ids else {}
            if self.is_chat:  # clients expect the last chunk of a chat reply to hold no text
                if delta.text or ids:
                    yield self._chunk(_choice(delta.index, {"delta": {"content": delta.text}, **ids}))
                if delta.finish_reason:
                    yield self._chunk(_choice(delta.index, {"delta": {}}, delta.finish_reason))
            elif delta.text or ids or delta.finish_reason:
                yield self._chunk(_choice(delta.index, {"text": delta.text, **ids}, delta.finish_reason))
        if self.request.stream_options.include_usage:
            yield self._chunk() | {"usage": self._usage()}

    def log_rows(self, url: str) -> list[Json]:
        """The request log's rows for a finished request: one for each choice."""
        return [
            {**self._header, "url": url, "request": prompt, "response": {"choices": [choice]}}
            for prompt, choice in zip(self._logged_prompts, self._finished_choices(), strict=True)
        ]

    async def _deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self._texts)
        while unfinished:
            event = await self.events.get()
            if isinstance(event, ApiError):
                raise event
            self._texts[event.index] += event.text
            unfinished -= event.finish_reason is not None
            yield event

    def _finished_choices(self) -> list[Json]:
        choices = []
        for index, (text, sequence) in enumerate(zip(self._texts, self.sequences, strict=True)):
            content = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
            choices.append(_choice(index, content, sequence.finish_reason))
        return choices

    def _chunk(self, *choices: Json) -> Json:
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.engine_requests[:: self.request.n])
        reply_tokens = sum(len(sequence.tokens) for sequence in self.sequences)
        accepted = sum(sum(sequence.accepted) for sequence in self.sequences)
        rejected = sum(sequence.drafted for sequence in self.sequences) - accepted
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
            "completion_tokens_details": drafts,
        }


def _choice(index: int, content: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def hidden_refusal(error: InputError) -> str:
    """Why a part of the model cannot be loaded is for the log, since the reason names folders of this machine."""
    warn(f"A request with images was refused. {error}")
    return "This model takes no images. Send text alone; the server's log says why."


class Preprocessor:
    """Validates and tokenises request bodies. It does not change the engine, so any thread may use it."""

    def __init__(self, engine: Engine, chat: Chat, settings: ServerSettings) -> None:
        self._engine, self._chat, self._settings = engine, chat, settings
        self.max_length = min(engine.kv.max_length, settings.max_length or engine.kv.max_length)
        self.cache_scopes = CacheScopes(settings)
        # With no folder and no hosts, it opens no file and fetches no URL for a client.
        self._image_reader = ImageReader(
            url_advice="send it as a data URL, such as data:image/png;base64,...",
            max_images=settings.max_images,
            max_pixels=round(settings.max_image_megapixels * 1e6),
        )

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._settings.served_model_name):
            raise ApiError(404, f"This server has {served!r}, not the model {name!r}.", "model", "model_not_found")

    def prepare(self, raw_body: bytes, is_chat: bool, header_names: Sequence[str] = ()) -> Completion:
        body = protocol.parse_json(raw_body)
        request = protocol.validate(body, ChatCompletionRequest if is_chat else CompletionRequest)
        self.check_model(request.model)
        sampling_params, max_choices = request.sampling_params(), min(protocol.MAX_CHOICES, self._settings.capacity)
        if request.n > max_choices:
            raise protocol.invalid("n", f"must be from 1 to {max_choices}, not {request.n}.")
        # The first choice keeps the request's seed, so it is the reply that `generate` gives for that seed.
        seeds = [sampling_params.seed, *(derive_seed(sampling_params.seed, "choice", i) for i in range(1, request.n))]
        end_tokens = frozenset[int]() if request.ignore_eos else None
        param = "messages" if is_chat else "prompt"
        prompts: list[Any] = request.prompts if isinstance(request, CompletionRequest) else [body]
        if len(prompts) > (max_prompts := max_choices // request.n):
            problem = f"lists {len(prompts):,} prompts, and with this n there may be {max_prompts}."
            raise protocol.invalid("prompt", problem)
        engine_requests, logged_prompts = [], []
        scope = self.cache_scopes.scope_of(request.prompt_cache_key, header_names)
        for prompt in prompts:
            with protocol.blame(param):
                (tokens, images), logged = self._encode_chat(prompt) if is_chat else self._encode_text(prompt)
                max_tokens = self._max_tokens(request, len(tokens), param)
                first = Request(
                    tokens,
                    max_tokens,
                    sampling_params,
                    end_tokens,
                    request.stop_strings,
                    cache_scope=scope,
                    images=images,
                )
                self._engine.check(first)
            engine_requests += [replace(first, sampling_params=replace(sampling_params, seed=seed)) for seed in seeds]
            # Token ids are logged as text, and can be decoded only after the check that they are in the vocabulary.
            logged = (logged or {"prompt": self._chat.decode_text(tokens)}) | {
                "temperature": sampling_params.temperature
            }
            if request.max_completion_tokens or request.max_tokens or not is_chat:  # else only the context limits it
                logged["max_tokens"] = max_tokens
            logged_prompts += [logged] * request.n
        return Completion(request, engine_requests, logged_prompts, self._settings.served_model_name)

    def _encode_chat(self, body: Json) -> tuple[EncodedPrompt, Json | None]:
        """The prompt's tokens, and its fields for the request log, which keeps messages exactly as they were sent."""
        logged = {name: body[name] for name in ("messages", "chat_template_kwargs", "tools") if body.get(name)}
        with protocol.blame("tools"):
            tools = read_tools(logged.get("tools"))
        with protocol.blame("chat_template_kwargs"):
            chat = self._chat.with_options(tools, logged.get("chat_template_kwargs"))
        for name, has_effect in (("chat_template_kwargs", chat.has_template), ("tools", chat.shows_tools)):
            if name in logged and not has_effect:
                raise protocol.invalid(name, "would have no effect on this model's prompt. Leave it out.")
        messages = with_images_read(read_messages(body["messages"]), self._image_reader)
        if images_of(messages):
            self._check_processor()
        chat.check(messages)
        # The log also gets the server's own template arguments, so that training renders the prompt that was served.
        own_args = self._chat.template_args.items()
        if template_args := {name: value for name, value in own_args if name not in (OVERRIDE, PROCESSOR_KWARGS)}:
            logged["chat_template_kwargs"] = template_args | logged.get("chat_template_kwargs", {})
        tokens = chat.encode_prompt(messages, self.max_length)
        fits = len(tokens) < self.max_length  # any other is truncated, and is about to be refused
        return EncodedPrompt(tokens, chat.place_images(tokens, messages) if fits else ()), logged

    def _check_processor(self) -> None:
        try:
            self._engine.target.model_info.processor.load()
        except InputError as error:
            raise InputError(hidden_refusal(error)) from error

    def _encode_text(self, prompt: str | list[int]) -> tuple[EncodedPrompt, Json | None]:
        if isinstance(prompt, list):
            return EncodedPrompt(prompt), None
        tokens = self._chat.without_template().encode_prompt([{"role": "user", "content": prompt}], self.max_length)
        return EncodedPrompt(tokens), {"prompt": prompt}

    def _max_tokens(self, request: BaseRequest, prompt_length: int, prompt_param: str) -> int:
        available, requested = self.max_length - prompt_length, request.max_completion_tokens or request.max_tokens
        if available < 1:
            raise self._too_long(f"The prompt has {self.max_length:,} tokens or more", prompt_param)
        if requested and requested > available:
            problem = f"The prompt has {prompt_length:,} tokens and the reply may have {requested:,}"
            raise self._too_long(problem, "max_tokens")
        is_chat = isinstance(request, ChatCompletionRequest)
        return requested or (available if is_chat else min(available, _DEFAULT_COMPLETION_TOKENS))

    def _too_long(self, problem: str, param: str) -> ApiError:
        cache_limit, context = self._engine.kv.max_length, self._engine.target.model_info.context
        bound = "cache" if self.max_length == cache_limit < context else "context"
        message = f"{problem}, but this server's {bound} holds {self.max_length:,} tokens of prompt and reply together."
        return ApiError(400, f"{message} Send less, or ask for less.", param, "context_length_exceeded")
