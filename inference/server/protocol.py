"""The request bodies of OpenAI's chat and completion APIs as pydantic models, and errors in OpenAI's shape.

The server never ignores a parameter. One that it does not implement is accepted only with a value that asks for
nothing, such as `presence_penalty: 0`, and any other gets a 400 that names it.
"""

import codecs
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BaseModel, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError, from_json

from drafthead.chat.messages import MAX_MESSAGES
from drafthead.inference.options import SamplingParams
from drafthead.runtime.errors import InputError, first_line, nearest

Json = dict[str, Any]
ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH, MAX_TOOL_CALLS = 128, 16, 256, 1000
_MAX_NUMBER, _MAX_NESTING, _MAX_KEY_LENGTH = 2**64, 64, 1000
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_UNSUPPORTED = "unsupported_parameter"
_PROBLEMS = {"missing": "is required", "too_short": "must not be empty", "model_type": "must be an object"}


class ApiError(Exception):
    """An error response. `param` names the field of the request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        # The message is cut short because it may quote the request.
        self.body = {"error": {"message": message[:1000], "type": kind, "param": param, "code": code}}


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param} {problem}", param, code)


@contextmanager
def blame(param: str) -> Iterator[None]:
    """Turn an InputError into a 400 that names `param`."""
    try:
        yield
    except InputError as error:
        message = str(error) if str(error).endswith(".") else f"The request is refused: {error}."
        raise ApiError(400, message, param) from error


def _only(*neutral: Any) -> AfterValidator:
    """Mark a parameter that the server does not implement, and list the values with which it asks for nothing."""

    def check(value: Any) -> Any:
        # False equals 0 in Python, but `logprobs: 0` asks for something and `logprobs: false` does not.
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
            advice = f", or give {json.dumps(neutral[0])}" if neutral else ""
            raise PydanticCustomError(_UNSUPPORTED, "is not supported. Leave it out{advice}", {"advice": advice})
        return value

    return AfterValidator(check)


def _must_be(description: str) -> WrapValidator:
    """Give a union one error message, in place of pydantic's one for each of its members."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(check)


# A list fails at its first bad item. A body could hold a million, and pydantic keeps the GIL while it reports them.
_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Content = str | Annotated[list[Json], Field(fail_fast=True)]


class _StrictModel(BaseModel, extra="forbid", strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """As at OpenAI, a null counts as left out."""
        if not isinstance(data, dict):
            return data
        given = ((name, value) for name, value in data.items() if value is not None)
        # One more than the model has is enough to include an unknown field, and saves reporting thousands of them.
        return dict(islice(given, len(cls.model_fields) + 1))

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _normalize_number(cls, value: Any) -> Any:
        """JSON has one type of number, so 1.0 is a valid integer."""
        if type(value) in (int, float) and abs(value) > _MAX_NUMBER:
            raise ValueError("is out of range")
        return int(value) if type(value) is float and value.is_integer() else value


def _with_sampling_fields(model: type[ModelT]) -> type[ModelT]:
    """Add a field for each one of SamplingParams, so that a new sampling option needs no edit here."""
    sampling_fields: Json = {option.name: (option.type, None) for option in fields(SamplingParams)}
    return pydantic.create_model(model.__name__, __base__=model, **sampling_fields)


class StreamOptions(_StrictModel):
    include_usage: bool = False
    include_obfuscation: Annotated[Any, _only(False)] = None
    continuous_usage_stats: Annotated[Any, _only(False)] = None


@_with_sampling_fields
class BaseRequest(_StrictModel):
    """The parameters that the two routes share."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        Literal[""] | _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)],
        _must_be(f"a string, or a list of up to {MAX_STOPS}, of 1 to {MAX_STOP_LENGTH} characters"),
    ] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    return_token_ids: bool = False
    prompt_cache_key: str | None = None

    # These are labels, which the server accepts and does not keep.
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None

    # These parameters of OpenAI's are not implemented.
    frequency_penalty: Annotated[Any, _only(0)] = None
    presence_penalty: Annotated[Any, _only(0)] = None
    logit_bias: Annotated[Any, _only({})] = None
    logprobs: Annotated[Any, _only(False)] = None
    top_logprobs: Annotated[Any, _only(0)] = None
    echo: Annotated[Any, _only(False)] = None
    suffix: Annotated[Any, _only("")] = None
    tools: Annotated[Any, _only([])] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    parallel_tool_calls: Annotated[Any, _only(True, False)] = None
    functions: Annotated[Any, _only([])] = None
    function_call: Annotated[Any, _only("none", "auto")] = None
    response_format: Annotated[Any, _only({"type": "text"})] = None
    modalities: Annotated[Any, _only(["text"])] = None
    store: Annotated[Any, _only(False)] = None
    service_tier: Annotated[Any, _only("auto", "default")] = None
    reasoning_effort: Annotated[Any, _only()] = None
    verbosity: Annotated[Any, _only()] = None
    prediction: Annotated[Any, _only()] = None
    audio: Annotated[Any, _only()] = None
    web_search_options: Annotated[Any, _only()] = None

    # Nor are these of vLLM's.
    min_tokens: Annotated[Any, _only(0)] = None
    stop_token_ids: Annotated[Any, _only([])] = None
    use_beam_search: Annotated[Any, _only(False)] = None
    length_penalty: Annotated[Any, _only(1)] = None
    skip_special_tokens: Annotated[Any, _only(True)] = None
    include_stop_str_in_output: Annotated[Any, _only(False)] = None
    add_generation_prompt: Annotated[Any, _only(True)] = None
    continue_final_message: Annotated[Any, _only(False)] = None

    @pydantic.model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise invalid("max_tokens", "differs from max_completion_tokens. Give one of them.")
        if self.best_of not in (None, self.n):
            raise invalid("best_of", f"is not supported. Leave it out, or give {self.n}.", _UNSUPPORTED)
        return self

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if self.stop and isinstance(self.stop, str) else tuple(self.stop)

    def sampling_params(self) -> SamplingParams:
        """The defaults are OpenAI's: a temperature of 1, and a random seed."""
        given = self.model_dump(include={option.name for option in fields(SamplingParams)}, exclude_unset=True)
        if given.get("top_k") == -1:  # vLLM's way to turn it off
            del given["top_k"]
        if given.get("top_p") == 0:  # this keeps only the most probable token, which is greedy decoding
            given |= {"top_p": 1.0, "temperature": 0.0}
        sampling_params = SamplingParams(temperature=1.0, seed=secrets.randbits(63))
        for name, value in given.items():  # one at a time, so that an error names the right parameter
            with blame(name):
                sampling_params = replace(sampling_params, **{name: value})
        return sampling_params


class CompletionRequest(BaseRequest):
    prompt: Annotated[
        _Prompt | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)],
        _must_be(f"a string or a list of token ids, or a list of up to {MAX_CHOICES} of those, and none may be empty"),
    ]

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class ChatMessage(_StrictModel):
    """This is stricter than `read_messages`, which reads data sets and guesses where a server must refuse."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[_Content | None, _must_be("a string or a list of text and image parts")] = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] = Field(default_factory=list)
    function_call: Json | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    # Clients include these when they send an earlier reply back.
    annotations: Annotated[Any, _only([])] = None
    refusal: Annotated[Any, _only("")] = None
    audio: Annotated[Any, _only()] = None


class ChatCompletionRequest(BaseRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Any] | None = None
    chat_template_kwargs: Json | None = None

    @pydantic.model_validator(mode="after")
    def _check_conversation(self) -> Self:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "must be a string or a list of text and image parts.")
            for number, part in enumerate(message.content if isinstance(message.content, list) else ()):
                if isinstance(image := part.get("image_url"), dict) and image.get("detail") == "low":
                    param = f"messages[{index}].content[{number}].image_url.detail"
                    raise invalid(param, 'is not supported. Leave it out, or give "auto".', _UNSUPPORTED)
        if sum(len(message.tool_calls) + bool(message.function_call) for message in self.messages) > MAX_TOOL_CALLS:
            raise invalid("messages", f"may hold {MAX_TOOL_CALLS:,} tool calls.")
        if self.tools and self.tool_choice != "none":
            problem = 'is supported only with tool_choice "none": this server does not turn a reply into tool calls.'
            raise invalid("tools", problem, _UNSUPPORTED)
        return self


def parse_json(raw: bytes) -> Json:
    """Parse a request's body, refusing whatever could not be rendered, tokenised and logged afterwards."""
    try:
        body = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
        _check_structure(body, depth=0)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {first_line(error)}.") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body


def _check_structure(value: Any, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise ValueError(f"it is nested more than {_MAX_NESTING} deep")
    if isinstance(value, dict):
        if max(map(len, value), default=0) > _MAX_KEY_LENGTH:
            raise ValueError(f"a key has more than {_MAX_KEY_LENGTH} characters")
        value = list(value.values())
    # Taking the set of types is much faster than visiting each item of a long list of token ids.
    if isinstance(value, list) and {dict, list} & set(map(type, value)):
        for item in value:
            _check_structure(item, depth + 1)


def validate(body: Json, model: type[ModelT]) -> ModelT:
    """Raises a 400 for pydantic's first error, with a `param` such as `messages[2].role`."""
    try:
        return model.model_validate(body)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
    location = error["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in location).removeprefix(".")
    if error["type"] == "extra_forbidden":
        nested: dict[int | str, type[BaseModel]] = {"messages": ChatMessage, "stream_options": StreamOptions}
        parent = nested[location[0]] if len(location) > 1 else model
        guess = nearest(str(location[-1])[:100], parent.model_fields)
        raise invalid(param, f"is unknown here.{f' Did you mean {guess}?' if guess else ''}", "unknown_parameter")
    # The parameter becomes the subject of pydantic's sentence, such as "Input should be a valid number".
    problem = _PROBLEMS.get(error["type"], re.sub("^(Input|List|Value error,) ", "", error["msg"]))
    raise invalid(param, f"{problem}.", _UNSUPPORTED if error["type"] == _UNSUPPORTED else None)
