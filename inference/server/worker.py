"""The loop that steps the engine for the server: it admits new requests, and publishes each step's output."""

import asyncio
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from drafthead.chat.chat import Chat
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.engine import Engine
from drafthead.inference.sequence import SequenceState
from drafthead.inference.server.choices import Delta
from drafthead.inference.server.completions import Completion
from drafthead.inference.server.metrics import SequenceCounts, ServerMetrics
from drafthead.inference.server.preprocessor import hidden_refusal
from drafthead.inference.server.protocol import ApiError
from drafthead.inference.server.settings import ServerSettings
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import InputError, RunError, first_line
from drafthead.runtime.memory import is_out_of_memory
from drafthead.runtime.progress import warn

STUCK_SECONDS = 300.0  # the server is unhealthy while one step has taken longer than this
_IDLE_SECONDS = 0.1  # how often an idle worker checks whether it should stop
# A chunk costs the event loop about 0.1 ms, so with more replies than this, the stream interval grows in proportion.
_CHOICES_PER_INTERVAL, _MAX_INTERVAL_STRETCH = 8, 4
_CONTEXT_TOKENS = 4  # the last tokens of a raw prompt decide whether its continuation starts with a space


@dataclass
class _Choice:
    completion: Completion
    index: int
    sequence: SequenceState
    counted: SequenceCounts
    sent: int = 0  # tokens


class EngineWorker:
    """Only the thread that calls `run` uses the engine. The other public methods are for the event loop."""

    def __init__(self, engine: Engine, chat: Chat, settings: ServerSettings) -> None:
        self.engine, self.metrics = engine, ServerMetrics(engine)
        self._chat, self._capacity, self._batch_size = chat, settings.capacity, engine.scheduler.batch_size
        self._interval, self._next_report = settings.stream_interval_ms / 1000, 0.0
        self._tasks: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._arrivals: deque[Completion] = deque()  # submitted, and not yet added to the engine
        self._choices: list[_Choice] = []  # in the engine
        self._unfinished = 0  # the choices in both of those, and the reservations
        self._lock = threading.Condition()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_reason: str | None = None
        self._step_started: float | None = None

    def check_health(self) -> None:
        if self._stop_reason:
            raise ApiError(503, self._stop_reason)
        if (started := self._step_started) is not None and time.monotonic() - started > STUCK_SECONDS:
            raise ApiError(503, f"The engine has been stuck for over {STUCK_SECONDS:.0f} seconds.")

    def check_capacity(self, choices: int = 1) -> None:
        self.check_health()
        if self._unfinished + choices > self._capacity:
            message = f"The server is full: it takes {self._capacity} replies at once, queue included. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Hold a place in the queue while a request is preprocessed, so that the capacity bounds that work too."""
        with self._lock:
            self.check_capacity()
            self._unfinished += 1
        try:
            yield
        finally:
            with self._lock:
                self._unfinished -= 1

    def submit(self, completion: Completion) -> None:
        with self._lock:
            self.check_capacity(len(completion.engine_requests))
            self._unfinished += len(completion.engine_requests)
            self._loop = asyncio.get_running_loop()
            self._arrivals.append(completion)
            self._lock.notify()

    def between_steps(self, task: Callable[[], None]) -> Future[None]:
        """Have the engine's thread run `task` before its next step. Any thread may call this."""
        done = Future[None]()
        with self._lock:
            self.check_health()
            self._tasks.append((task, done))
            self._lock.notify()
        return done

    def run(self, until: Callable[[], bool]) -> None:
        """Step the engine until `until()` is true or the engine is dead. Requests that are still open get a 503."""
        reason = "The server is shutting down."
        try:
            while not until():
                self._update_choices()
                self._run_tasks()
                if self._choices:
                    self._step()
                    self._publish()
        except Exception as error:
            reason = "The engine has failed. The server's log says why."
            warn(f"The engine has failed for good, and /health now says so. {_describe(error)}")
        finally:
            with self._lock:
                self._stop_reason = reason
            completions = {*self._arrivals, *(choice.completion for choice in self._choices)}
            self._deliver([(completion, ApiError(503, reason)) for completion in completions])
            for _, done in self._tasks:
                done.set_exception(ApiError(503, reason))

    def _update_choices(self) -> None:
        """Add the new requests to the engine, and abort the cancelled ones. With no work at all, wait briefly first."""
        with self._lock:
            if not (self._choices or self._arrivals or self._tasks):
                self.engine.scheduler.batch_size = self._batch_size  # undo any halving after running out of memory
                self._lock.wait(_IDLE_SECONDS)
        while self._arrivals:
            completion = self._arrivals[0]  # it stays listed until it has been added, so that a failure reaches it
            self._add(completion)
            self._arrivals.popleft()
        for choice in self._choices:
            if choice.completion.cancelled:
                self.engine.abort(choice.sequence)

    def _add(self, completion: Completion) -> None:
        try:
            for request in completion.engine_requests[:: completion.request.n]:
                self.engine.check(request)
        except InputError as error:  # a reload has left the cache less room since the request was checked
            with self._lock:
                self._unfinished -= len(completion.engine_requests)
            self._deliver([(completion, ApiError(400, str(error), code="context_length_exceeded"))])
            return
        for index, request in enumerate(completion.engine_requests):
            context = () if completion.is_chat else request.prompt[-_CONTEXT_TOKENS:]
            sequence = self.engine.add(request, Detokenizer(self._chat, request.stop, context, completion.kept_tokens))
            completion.sequences.append(sequence)
            self._choices.append(_Choice(completion, index, sequence, SequenceCounts()))

    def _run_tasks(self) -> None:
        while self._tasks:
            task, done = self._tasks.popleft()
            try:
                task()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _step(self) -> None:
        engine, self._step_started = self.engine, time.monotonic()
        try:
            engine.step()
        except InputError as error:  # some faults of an image or a grammar show only now
            if len(engine.last_batch) == 1:
                names_model = engine.target.model_info.name in str(error)
                engine.last_batch[0].refusal = hidden_refusal(error) if names_model else str(error)
            engine.recover()
        except Exception as error:
            warn(f"A pass has failed. Its requests are tried one by one. {_describe(error)}")
            if is_out_of_memory(error) and len(engine.last_batch) > 1:
                engine.scheduler.batch_size = len(engine.last_batch) // 2
                warn("The batch is halved until the server is next idle. Lower --max-batch or --cache-gb.")
            engine.recover()
            self._check_target()
        self._step_started = None

    def _check_target(self) -> None:
        """Raise if even a pass over one token fails, as after a device error. Then no request was at fault."""
        target, layer = self.engine.target, self.engine.target.last_layer
        features = target.extend(ForwardBatch.of_spans([0], [[0]], target.device), target.new_cache(), [layer])
        if not target.logits(features[layer]).isfinite().all():
            raise RunError("The target's logits are not finite for any prompt.")

    def _publish(self) -> None:
        """Send new tokens to their requests, and drop the choices that have finished.

        The event loop needs the GIL and a core, and a round may take only milliseconds. So it is woken for a stream's
        first token, once in each interval, and for the end of a reply.
        """
        events: list[tuple[Completion, Delta | ApiError]] = []
        if is_due := (now := time.perf_counter()) >= self._next_report:
            stretch = min(max(len(self._choices) / _CHOICES_PER_INTERVAL, 1), _MAX_INTERVAL_STRETCH)
            self._next_report = now + self._interval * stretch
        finished = 0
        for choice in self._choices:
            completion, sequence = choice.completion, choice.sequence
            has_news = len(sequence.tokens) > choice.counted.tokens and (is_due or not choice.counted.tokens)
            if not (reason := sequence.finish_reason) and not has_news:
                continue
            finished += bool(reason)
            choice.counted = self.metrics.record(sequence, choice.counted, now - completion.received_at)
            if sequence.refusal:
                events.append((completion, ApiError(400, sequence.refusal, _refused_param(completion))))
            elif reason == "error":
                error = ApiError(500, "This request failed in the engine. The server's log says why.")
                events.append((completion, error))
            elif reason != "abort" and (reason or completion.request.stream):
                new, choice.sent = slice(choice.sent, len(sequence.tokens)), len(sequence.tokens)
                text, stopped = sequence.read_text(), bool(sequence.detokenizer and sequence.detokenizer.stopped)
                delta = Delta(choice.index, text, sequence.tokens[new], sequence.logprobs[new], reason, stopped)
                events.append((completion, delta))
        if finished:
            self._choices = [choice for choice in self._choices if not choice.sequence.finish_reason]
            with self._lock:
                self._unfinished -= finished
        self._deliver(events)

    def _deliver(self, events: Sequence[tuple[Completion, Delta | ApiError]]) -> None:
        """Queue the events from inside the event loop, which is woken once for all of them."""

        def put_all() -> None:
            for completion, event in events:
                completion.events.put_nowait(event)

        if events and self._loop:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(put_all)


def _refused_param(completion: Completion) -> str:
    """The engine refuses only an image that the model cannot read, or a grammar that no token can continue."""
    if completion.engine_requests[0].images or not completion.engine_requests[0].grammar:
        return "messages"
    return "tools" if completion.request.response_format.type == "text" else "response_format"


def _describe(error: Exception) -> str:
    """One line for an expected error, and the traceback for any other."""
    expected = isinstance(error, RunError) or is_out_of_memory(error)
    return f"{first_line(error)}." if expected else "\n" + "".join(traceback.format_exception(error))
