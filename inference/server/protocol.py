"""The request bodies of OpenAI's chat and completion APIs as pydantic models, and errors in OpenAI's shape.

The server never ignores a parameter. One that it does not implement is accepted only with a value that asks for
nothing, such as `store: false`, and any other gets a 400 that names it.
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
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError, from_json

from drafthead.chat.messages import MAX_MESSAGES
from drafthead.chat.reply_parser import TOOL_NAME
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_PENALTY
from drafthead.runtime.errors import InputError, first_line, nearest

Json = dict[str, Any]
ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH, MAX_TOOL_CALLS = 128, 16, 256, 1000
MAX_TOOLS, MAX_BIASES, MAX_ECHOED_LOGPROBS = 512, 1024, 2_000_000
_MAX_NUMBER, _MAX_NESTING, _MAX_KEY_LENGTH = 2**64, 64, 1000
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
UNSUPPORTED = "unsupported_parameter"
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
        # False equals 0 in Python, and not in JSON.
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
            advice = f", or give {json.dumps(neutral[0])}" if neutral else ""
            raise PydanticCustomError(UNSUPPORTED, "is not supported. Leave it out{advice}", {"advice": advice})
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


def _check_bias_count(value: Any) -> Any:
    """pydantic would check a dictionary's length only after all of its items."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"may name {MAX_BIASES:,} tokens")
    return value


# A list fails at its first bad item. A body could hold a million, and pydantic keeps the GIL while it reports them.
_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_Content = str | Annotated[list[Json], Field(fail_fast=True)]


class _StrictModel(BaseModel, extra="forbid", strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """As at OpenAI, a null counts as left out."""
        if not isinstance(data, dict):
            return data
        given = ((name, value) for name, value in data.items() if value is not None)
        if cls.model_config["extra"] == "ignore":
            return {name: value for name, value in given if name in cls.model_fields}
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
    continuous_usage_stats: bool = False


class JsonSchema(_StrictModel):
    name: str | None = None  # this and the description are labels, which do not reach the model
    description: str | None = None
    schema_: Json = Field(default_factory=dict, alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(_StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check_schema_is_given(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format.json_schema", 'must be given if the type is "json_schema", and only then.')
        return self


class Function(_StrictModel, extra="ignore"):
    """Any further field reaches the chat template, as the others do."""

    name: Annotated[str, Field(pattern=f"^{TOOL_NAME}$"), _must_be("1 to 128 letters, digits or any of _-./")]
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(_StrictModel):
    type: Literal["function"] = "function"
    function: Function


class NamedChoice(_StrictModel):
    type: Literal["function"] = "function"
    function: Function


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
    presence_penalty: float = Field(0, ge=-MAX_PENALTY, le=MAX_PENALTY)
    frequency_penalty: float = Field(0, ge=-MAX_PENALTY, le=MAX_PENALTY)
    logit_bias: Annotated[
        dict[_TokenId, Annotated[float, Field(ge=-MAX_LOGIT_BIAS, le=MAX_LOGIT_BIAS)]],
        _must_be(f"an object that maps token ids to numbers from {-MAX_LOGIT_BIAS:g} to {MAX_LOGIT_BIAS:g}"),
        BeforeValidator(_check_bias_count),
    ] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat(type="text")

    # These are labels, which the server accepts and does not keep.
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None

    # These parameters of OpenAI's are not implemented.
    top_logprobs: Annotated[Any, _only(0)] = None
    echo: Annotated[Any, _only(False)] = None
    suffix: Annotated[Any, _only("")] = None
    tools: Annotated[Any, _only([])] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    parallel_tool_calls: Annotated[Any, _only(True, False)] = None
    functions: Annotated[Any, _only([])] = None
    function_call: Annotated[Any, _only("none", "auto")] = None
    modalities: Annotated[Any, _only(["text"])] = None
    store: Annotated[Any, _only(False)] = None
    service_tier: Annotated[Any, _only("auto", "default")] = None
    reasoning_effort: Annotated[Any, _only()] = None
    verbosity: Annotated[Any, _only("medium")] = None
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
    spaces_between_special_tokens: Annotated[Any, _only(True)] = None
    return_tokens_as_token_ids: Annotated[Any, _only(False)] = None
    priority: Annotated[Any, _only(0)] = None

    @pydantic.model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise invalid("max_tokens", "differs from max_completion_tokens. Give one of them.")
        if self.best_of not in (None, self.n):
            raise invalid("best_of", f"is not supported. Leave it out, or give {self.n}.", UNSUPPORTED)
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to list beside each token, or None for no log-probabilities at all."""
        raise NotImplementedError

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
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | Literal[False], _must_be(f"from 0 to {MAX_LOGPROBS}")
    ] = False

    @pydantic.model_validator(mode="after")
    def _check_reply_is_wanted(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "must be 1 or more, except with echo.")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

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
    parsed: Any = None  # the openai client's copy of the content
    provider_specific_fields: Json | None = None  # LiteLLM's copy of other fields


class ChatCompletionRequest(BaseRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice,
        _must_be('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: Json | None = None

    @pydantic.model_validator(mode="after")
    def _check_conversation(self) -> Self:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "must be a string or a list of text and image parts.")
            for number, part in enumerate(message.content if isinstance(message.content, list) else ()):
                if isinstance(image := part.get("image_url"), dict) and image.get("detail") == "low":
                    param = f"messages[{index}].content[{number}].image_url.detail"
                    raise invalid(param, 'is not supported. Leave it out, or give "auto".', UNSUPPORTED)
        if sum(len(message.tool_calls) + bool(message.function_call) for message in self.messages) > MAX_TOOL_CALLS:
            raise invalid("messages", f"may hold {MAX_TOOL_CALLS:,} tool calls.")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs: true.")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise invalid("tools", "must have different names.")
        if self.must_call and not self.callable_tools:
            raise invalid("tool_choice", "asks for a tool that is not among the request's tools.")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(choice := self.tool_choice, NamedChoice):
            return [function for function in functions if function.name == choice.function.name]
        return functions


_NESTED_MODELS: dict[str, type[BaseModel]] = {
    "messages": ChatMessage,
    "stream_options": StreamOptions,
    "response_format": ResponseFormat,
    "json_schema": JsonSchema,
    "tools": Tool,
}


def parse_json(raw: bytes) -> Json:
    """Parse a request's body, refusing whatever could not be rendered, tokenised and logged afterwards."""
    try:
        body = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {first_line(error)}.") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_structure(body, depth=0)
    return body


def _check_structure(value: Any, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise ApiError(400, f"The body is nested more than {_MAX_NESTING} levels deep. Flatten a schema with $ref.")
    if isinstance(value, dict):
        if max(map(len, value), default=0) > _MAX_KEY_LENGTH:
            raise ApiError(400, f"The body has a key of more than {_MAX_KEY_LENGTH:,} characters. Shorten it.")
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
        parent = (
            _NESTED_MODELS[next(part for part in location[-2::-1] if isinstance(part, str))] if location[1:] else model
        )
        guess = nearest(str(location[-1])[:100], [each.alias or name for name, each in parent.model_fields.items()])
        raise invalid(param, f"is unknown here.{f' Did you mean {guess}?' if guess else ''}", "unknown_parameter")
    # The parameter becomes the subject of pydantic's sentence, such as "Input should be a valid number".
    problem = _PROBLEMS.get(error["type"], re.sub("^(Input|List|Value error,) ", "", error["msg"]))
    raise invalid(param, f"{problem}.", UNSUPPORTED if error["type"] == UNSUPPORTED else None)
