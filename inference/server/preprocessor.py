"""From a request's body to a `Completion`: validate it, render and tokenise its prompts, and compile its grammar."""

from collections.abc import Sequence
from dataclasses import replace

from drafthead.chat.chat import OVERRIDE, Chat
from drafthead.chat.images import ImageReader
from drafthead.chat.messages import Message, images_of, read_messages, read_tools, with_images_read
from drafthead.chat.plain_tools import with_calls_as_text, with_request_to_answer, with_request_to_call
from drafthead.chat.processor import PROCESSOR_KWARGS
from drafthead.chat.template import Inexpressible
from drafthead.inference.engine import Engine
from drafthead.inference.grammar import Grammars
from drafthead.inference.sequence import Request
from drafthead.inference.server import protocol
from drafthead.inference.server.cache_scope import CacheScopes
from drafthead.inference.server.choices import ChatChoice, TextChoice
from drafthead.inference.server.completions import Completion
from drafthead.inference.server.logprobs import LogprobsWriter
from drafthead.inference.server.protocol import ApiError, BaseRequest, ChatCompletionRequest, CompletionRequest, Json
from drafthead.inference.server.reply_plan import ReplyPlan, content_rule
from drafthead.inference.server.settings import ServerSettings
from drafthead.runtime.errors import InputError
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import warn

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat reply may take all that fits
_UNLOGGED_ARGS = (OVERRIDE, PROCESSOR_KWARGS)


def hidden_refusal(error: InputError) -> str:
    """Why a part of the model cannot be loaded is for the log, since the reason names folders of this machine."""
    warn(f"A request with images was refused. {error}")
    return "This model takes no images. Send text alone; the server's log says why."


class Preprocessor:
    """Validates and tokenises request bodies. It does not change the engine, so any thread may use it."""

    def __init__(self, engine: Engine, chat: Chat, settings: ServerSettings) -> None:
        self._engine, self._chat, self._settings = engine, chat, settings
        self.cache_scopes = CacheScopes(settings)
        self._grammars, self._logprobs = Grammars(engine.target.model_info), LogprobsWriter(chat)
        # With no folder and no hosts, it opens no file and fetches no URL for a client.
        self._image_reader = ImageReader(
            url_advice="send it as a data URL, such as data:image/png;base64,...",
            max_images=settings.max_images,
            max_pixels=round(settings.max_image_megapixels * 1e6),
        )

    @property
    def max_length(self) -> int:
        """It can change with the drafter, whose cache shares the budget."""
        cache_limit = self._engine.kv.max_length
        return min(cache_limit, self._settings.max_length or cache_limit)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._settings.served_model_name):
            raise ApiError(404, f"This server has {served!r}, not the model {name!r}.", "model", "model_not_found")

    def prepare(self, raw_body: bytes, is_chat: bool, header_names: Sequence[str] = ()) -> Completion:
        body = protocol.parse_json(raw_body)
        request = protocol.validate(body, ChatCompletionRequest if is_chat else CompletionRequest)
        self.check_model(request.model)
        if request.n > (max_choices := min(protocol.MAX_CHOICES, self._settings.capacity)):
            raise protocol.invalid("n", f"must be from 1 to {max_choices}, not {request.n}.")
        completion = Completion(
            request, self._settings.served_model_name, self.cache_scopes.reported_unit(header_names)
        )
        shared = self._shared_settings(request, header_names)
        if isinstance(request, ChatCompletionRequest):
            with protocol.blame("messages"):
                self._add_chat(completion, request, body, shared)
        elif isinstance(request, CompletionRequest):
            if len(request.prompts) > (max_prompts := max_choices // request.n):
                problem = f"lists {len(request.prompts):,} prompts, and with this n there may be {max_prompts}."
                raise protocol.invalid("prompt", problem)
            with protocol.blame("prompt"):
                self._add_texts(completion, request, shared)
        if request.response_format.type != "text":
            for logged in completion.logged_prompts:
                logged["response_format"] = body["response_format"]
        return completion

    def _shared_settings(self, request: BaseRequest, header_names: Sequence[str]) -> Request:
        """All that the engine's requests have in common, around an empty prompt."""
        vocab_size = self._engine.target.vocab_size
        if not all(int(token) < vocab_size for token in request.logit_bias):
            raise protocol.invalid("logit_bias", f"names a token outside the model's {vocab_size:,}.")
        return Request(
            [],
            0,
            request.sampling_params(),
            end_tokens=frozenset() if request.ignore_eos else None,
            stop=request.stop_strings,
            cache_scope=self.cache_scopes.scope_of(request.prompt_cache_key, header_names),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            logprobs=request.num_top_logprobs,
            group=object(),
        )

    def _add_texts(self, completion: Completion, request: CompletionRequest, shared: Request) -> None:
        if rule := content_rule(request.response_format):
            with protocol.blame("response_format"):
                shared = replace(shared, grammar=self._grammars.lark(f"start: {rule}"))
        if request.echo and (request.max_tokens == 0 or shared.logprobs is not None):
            shared = replace(shared, prompt_logprobs=shared.logprobs or 0)
        plain = self._chat.without_template()
        for prompt in request.prompts:
            is_text = isinstance(prompt, str)
            tokens = plain.encode_prompt([{"role": "user", "content": prompt}], self.max_length) if is_text else prompt
            first, logged = self._first_request(request, replace(shared, prompt=tokens), "prompt")
            # Token ids are logged as text, and can be decoded only after the check that they are in the vocabulary.
            logged["prompt"] = prompt if is_text else self._chat.decode_text(tokens)
            echo = (prompt if is_text else self._chat.decode(tokens)) if request.echo else None
            for each in _for_each_choice(first, request.n):
                completion.add(each, TextChoice(*self._choice_settings(completion)), logged, echo)
        if request.echo and shared.logprobs is not None:
            count = sum(len(each.prompt) for each in completion.engine_requests) * (shared.logprobs + 1)
            if count > protocol.MAX_ECHOED_LOGPROBS:
                problem = (
                    f"asks for {count:,} log-probabilities of prompts, of at most {protocol.MAX_ECHOED_LOGPROBS:,}."
                )
                raise protocol.invalid("logprobs", f"{problem} Send fewer prompts at once.")

    def _add_chat(self, completion: Completion, request: ChatCompletionRequest, body: Json, shared: Request) -> None:
        with protocol.blame("chat_template_kwargs"):
            chat = self._chat.with_options(None, request.chat_template_kwargs)
        if request.chat_template_kwargs and not chat.has_template:
            raise protocol.invalid("chat_template_kwargs", "would have no effect on this model's prompt. Leave it out.")
        plan = ReplyPlan(request, chat)
        # The log keeps messages and tools as they were sent, if the template takes them so.
        logged = {"messages": body["messages"]}
        messages: Sequence[Message] = read_messages(body["messages"])
        tools = read_tools(body.get("tools"))
        if tools and plan.has_own_tools:
            chat, logged["tools"] = chat.with_options(tools), body["tools"]
        elif not plan.has_own_tools and (plain := _without_tool_roles(chat, request, messages, tools)) != messages:
            messages = logged["messages"] = plain
        messages = with_images_read(messages, self._image_reader)
        if images_of(messages):
            self._check_processor()
        chat.check(messages)
        text = chat.render_prompt(messages)
        tokens = chat.encode_rendered(text, self.max_length)
        fits = len(tokens) < self.max_length  # any other is truncated, and is about to be refused
        shared = replace(shared, prompt=tokens, images=chat.place_images(tokens, messages) if fits else ())
        first, settings = self._first_request(request, shared, "messages")
        first = replace(first, grammar=plan.grammar(text, self._grammars))

        # The log also gets the server's own template arguments, so that training renders the prompt that was served.
        own_args = {name: value for name, value in self._chat.template_args.items() if name not in _UNLOGGED_ARGS}
        if template_args := own_args | (request.chat_template_kwargs or {}):
            logged["chat_template_kwargs"] = template_args
        if "tools" in logged and "tool_choice" in body:
            logged["tool_choice"] = body["tool_choice"]
        new_parser, completion.kept_tokens = plan.parser_factory(text), frozenset(plan.special_tokens.values())
        completion.logs_calls_as_text = not plan.has_own_tools
        for each in _for_each_choice(first, request.n):
            choice = ChatChoice(*self._choice_settings(completion), new_parser(), plan.parallel_calls)
            completion.add(each, choice, logged | settings)

    def _first_request(self, request: BaseRequest, partial: Request, param: str) -> tuple[Request, Json]:
        """The checked request for a prompt's first choice, and its settings for the request log."""
        first = replace(partial, max_new_tokens=self._max_tokens(request, len(partial.prompt), param))
        self._engine.check(first)
        logged: Json = {"temperature": first.sampling_params.temperature}
        if request.max_completion_tokens or request.max_tokens or param == "prompt":  # else only the context limits it
            logged["max_tokens"] = first.max_new_tokens
        return first, logged

    def _choice_settings(self, completion: Completion) -> tuple[int, LogprobsWriter | None, bool]:
        request = completion.request
        writer = None if request.num_top_logprobs is None else self._logprobs
        return len(completion.engine_requests), writer, request.return_token_ids

    def _check_processor(self) -> None:
        try:
            self._engine.target.model_info.processor.load()
        except InputError as error:
            raise InputError(hidden_refusal(error)) from error

    def _max_tokens(self, request: BaseRequest, prompt_length: int, prompt_param: str) -> int:
        available, requested = self.max_length - prompt_length, request.max_completion_tokens or request.max_tokens
        if request.max_tokens == 0 and available >= 0:
            return 0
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


def _for_each_choice(first: Request, n: int) -> list[Request]:
    """The first choice keeps the request's seed, so it is the reply that `generate` gives for that seed."""
    params = first.sampling_params
    others = (replace(params, seed=derive_seed(params.seed, "choice", index)) for index in range(1, n))
    return [first, *(replace(first, sampling_params=each) for each in others)]


def _without_tool_roles(
    chat: Chat, request: ChatCompletionRequest, messages: Sequence[Message], tools: Sequence[Json]
) -> Sequence[Message]:
    """The conversation for a template that has no place for tools, with as text whatever it would leave out."""
    try:
        chat.check(messages)
    except Inexpressible:
        wants_words = messages[-1]["role"] == "tool" and request.response_format.type == "text"
        messages = with_calls_as_text(messages)
        if wants_words and not request.must_call:
            return with_request_to_answer(messages)
    if not request.must_call:
        return messages
    names = {tool.name for tool in request.callable_tools}
    return with_request_to_call(messages, [tool for tool in tools if tool["function"]["name"] in names])
