"""A user's OpenAI-compatible server, to be timed. Nothing is tried again: a retry would hide in the latency."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx

from drafthead.data.endpoint.address import KEY_VARIABLE, api_root, check_address, is_local, key_advice, read_key
from drafthead.eval.endpoint.counters import Counts, counted_between, read_answer, read_metrics
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.progress import warn

_TIMEOUT = httpx.Timeout(600, connect=10)
_GO_ON = "Finished requests are kept, and the same command goes on from there."


class TimedRequest(NamedTuple):
    origin: str
    body: Mapping[str, Any]


@dataclass(frozen=True)
class TimedResponse:
    message: dict[str, Any]
    tokens: int
    seconds: float
    drafts: Counts


class TimedEndpoint:
    def __init__(self, url: str, option: str, model: str | None) -> None:
        check_address(url, KEY_VARIABLE, option)
        self.root, self._option, self._key = api_root(url), option, read_key(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT, limits=limits, trust_env=not is_local(self.root))
        owners = self._models()
        require(
            model is None or model in owners or len(owners) < 2,
            f"The server at {self.root} serves {', '.join(owners)}, and not {model}. Name one as --target.",
        )
        self.model = model if model in owners or not owners else next(iter(owners))
        self._is_llama_cpp = "llamacpp" in owners.values()
        if model not in (None, self.model):
            warn(f"The server at {self.root} has one model, {self.model}, which is taken to be {model}.")

    def close(self) -> None:
        self._http.close()

    def ask_all(self, questions: Sequence[TimedRequest], concurrency: int) -> tuple[list[TimedResponse], float, Counts]:
        """The answers, the seconds that they took together, and the drafts that the engine counted meanwhile."""
        before, pool = self._metrics(), ThreadPoolExecutor(concurrency)
        started = time.perf_counter()
        try:
            answers = list(pool.map(self._ask, questions))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        seconds, counts = time.perf_counter() - started, counted_between(before, self._metrics())
        if "drafted" not in counts:
            said: Counter[str] = Counter()
            for answer in answers:
                said.update(answer.drafts)
            counts |= said
        return answers, seconds, counts

    def _models(self) -> dict[str, str]:
        """Each with its owner."""
        try:
            response = self._http.get(f"{self.root}/models", timeout=_TIMEOUT.connect)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(
                f"Cannot reach the server at {self.root} ({first_line(error)}). Start it, or mend {self._option}."
            ) from error
        self._check_key(response)
        with suppress(ValueError, KeyError, TypeError):
            return {str(model["id"]): str(model.get("owned_by")) for model in response.json()["data"]}
        return {}

    def _metrics(self) -> Counts:
        with suppress(httpx.HTTPError):
            response = self._http.get(f"{self.root.removesuffix('/v1')}/metrics", follow_redirects=True)
            return read_metrics(response.text) if response.is_success else {}
        return {}

    def _ask(self, question: TimedRequest) -> TimedResponse:
        route = "chat/completions" if "messages" in question.body else "completions"
        body = {**question.body, **({"model": self.model} if self.model else {})}
        if self._is_llama_cpp:  # it filters unless told not to, and has its own word for the penalty
            body = {"top_k": 0, "min_p": 0, **body, "repeat_penalty": body.get("repetition_penalty", 1.0)}
        started = time.perf_counter()
        try:
            response = self._http.post(f"{self.root}/{route}", json=body)
        except httpx.HTTPError as error:
            raise RunError(f"The server at {self.root} gave no answer ({first_line(error)}). {_GO_ON}") from error
        seconds = time.perf_counter() - started
        self._check_status(response, question.origin)
        try:
            answer = response.json()
            choice = answer["choices"][0]
            message = choice["message"] if "messages" in body else {"content": choice["text"]}
            reply = {"role": "assistant", "content": message.get("content") or ""}
            reply |= {key: message[key] for key in ("reasoning_content", "reasoning", "tool_calls") if message.get(key)}
            return TimedResponse(reply, int(answer["usage"]["completion_tokens"]), seconds, read_answer(answer))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(
                f"The server at {self.root} answered without a reply and its usage.completion_tokens. "
                f"{self._option} must name an OpenAI-compatible server."
            ) from error

    def _check_key(self, response: httpx.Response) -> None:
        require(
            response.status_code not in (401, 403),
            f"The server at {self.root} {'refuses the key' if self._key else 'wants a key'}. "
            + key_advice(KEY_VARIABLE),
        )

    def _check_status(self, response: httpx.Response, origin: str) -> None:
        self._check_key(response)
        if response.is_success:
            return
        text = response.text.replace(self._key, "[key]") if self._key else response.text
        said = "".join(filter(str.isprintable, " ".join(text.split())[:200]))
        problem = f"{origin}: the server at {self.root} answered with status {response.status_code} ({said})."
        if response.status_code == 429 or response.is_server_error:
            raise RunError(f"{problem} If it is overloaded, lower --concurrency. {_GO_ON}")
        raise InputError(f"{problem} Check {self._option}, the row and the sampling options.")
