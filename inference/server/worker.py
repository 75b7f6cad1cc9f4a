"""The one thread that touches the engine."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from drafthead.chat.chat import Chat
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.engine import Engine
from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.server.errors import ApiError
from drafthead.inference.server.job import Delta, Job
from drafthead.inference.server.metrics import ServerMetrics
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import RunError, first_line
from drafthead.runtime.memory import is_out_of_memory
from drafthead.runtime.progress import warn

STUCK_SECONDS = 300.0  # in one step
_IDLE_SECONDS = 0.1
_CONTEXT_TOKENS = 4  # of a raw prompt, which decide the space before its continuation


@dataclass
class _Choice:
    job: Job
    index: int
    generation: SequenceState
    tokens_sent: int = 0
    rounds_counted: int = 0
    drafts_counted: int = 0


class Worker:
    def __init__(self, engine: Engine, chat: Chat, capacity: int) -> None:
        self.engine, self.metrics = engine, ServerMetrics(engine)
        self._chat, self._capacity, self._batch_size = chat, capacity, engine.scheduler.batch_size
        self._arrivals: deque[Job] = deque()
        self._choices: list[_Choice] = []
        self._unfinished = 0  # of both
        self._changed = threading.Condition()
        self._closed: str | None = None
        self._stepping_since: float | None = None

    @property
    def trouble(self) -> str | None:
        """Why no request can be served, if so."""
        since = self._stepping_since
        stuck = since is not None and time.monotonic() - since > STUCK_SECONDS
        return self._closed or (f"The engine has been stuck for over {STUCK_SECONDS:.0f} seconds." if stuck else None)

    def check_room(self, choices: int = 1) -> None:
        if trouble := self.trouble:
            raise ApiError(503, trouble)
        if self._unfinished + choices > self._capacity:
            message = f"The server is full: it takes {self._capacity} replies at once, queue included. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def holding_a_place(self) -> Iterator[None]:
        """While a request is parsed and tokenised, so that this work is bounded by the queue's depth too."""
        with self._changed:
            self.check_room()
            self._unfinished += 1
        try:
            yield
        finally:
            with self._changed:
                self._unfinished -= 1

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room(len(job.order.requests))
            self._unfinished += len(job.order.requests)
            self._arrivals.append(job)
            self._changed.notify()

    def run(self, until: Callable[[], bool]) -> None:
        """Returns when told to, or when the engine has died. Whoever is still waiting then gets a 503."""
        reason = "The server is shutting down."
        try:
            while not until():
                if self._take_arrivals():
                    self._step()
                    self._publish()
        except Exception as error:
            reason = "The engine has failed. The server's log says why."
            warn(f"The engine has failed for good, and /health now says so. {_describe(error)}")
        finally:
            with self._changed:
                self._closed = reason
            jobs = dict.fromkeys([*self._arrivals, *(choice.job for choice in self._choices)])
            _deliver([(job, ApiError(503, reason)) for job in jobs])

    def warm_up(self) -> None:
        """What cannot decode at all fails here, before a client meets it."""
        self.engine.run([Request([0], 2, end_tokens=frozenset())])

    def _take_arrivals(self) -> bool:
        with self._changed:
            if not self._choices and not self._arrivals:
                self.engine.scheduler.batch_size = self._batch_size
                self._changed.wait(_IDLE_SECONDS)
        while self._arrivals:
            job = self._arrivals[0]
            for index, request in enumerate(job.order.requests):
                after = () if job.order.is_chat else request.prompt[-_CONTEXT_TOKENS:]
                job.generations.append(self.engine.add(request, Detokenizer(self._chat, request.stop, after)))
                self._choices.append(_Choice(job, index, job.generations[-1]))
            self._arrivals.popleft()
        for choice in self._choices:
            if choice.job.cancelled:
                self.engine.abort(choice.generation)
        return bool(self._choices)

    def _step(self) -> None:
        engine, self._stepping_since = self.engine, time.monotonic()
        try:
            engine.step()
        except Exception as error:
            warn(f"A pass has failed. Its requests are tried one by one. {_describe(error)}")
            if is_out_of_memory(error) and len(engine.last_batch) > 1:
                engine.scheduler.batch_size = len(engine.last_batch) // 2
                warn("The batch is halved until the server is next idle. Lower --max-batch or --cache-gb.")
            engine.recover()
            self._check_target()
        self._stepping_since = None

    def _check_target(self) -> None:
        """If a pass over one token fails too, as after a device's error, it was not a request's fault."""
        target = self.engine.target
        found = target.extend(ForwardBatch.of_runs([0], [[0]], target.device), target.new_cache(), [target.last_layer])
        if not target.logits(found[target.last_layer]).isfinite().all():
            raise RunError("The target's logits are not finite for any prompt.")

    def _publish(self) -> None:
        events: list[tuple[Job, Delta | ApiError]] = []
        for choice in self._choices:
            job, generation = choice.job, choice.generation
            tokens, reason = generation.tokens[choice.tokens_sent :], generation.finish_reason
            if tokens or reason:
                self._count(choice, len(tokens))
            if reason == "error":
                events.append((job, ApiError(500, "This request failed in the engine. The server's log says why.")))
            elif (tokens or reason) and reason != "abort":
                events.append((job, Delta(choice.index, generation.read_text(), tokens, reason)))
        going_on = [choice for choice in self._choices if not choice.generation.finish_reason]
        with self._changed:
            self._unfinished -= len(self._choices) - len(going_on)
        self._choices = going_on
        _deliver(events)

    def _count(self, choice: _Choice, tokens: int) -> None:
        generation, seconds = choice.generation, time.perf_counter() - choice.job.received_at
        if tokens and not choice.tokens_sent:
            self.metrics.count_first_token(len(generation.request.prompt), seconds)
        accepted, drafted = generation.accepted[choice.rounds_counted :], generation.drafted - choice.drafts_counted
        self.metrics.count_rounds(tokens, accepted, drafted)
        if generation.finish_reason:
            self.metrics.count_reply(generation.finish_reason, seconds)
        choice.tokens_sent, choice.rounds_counted = len(generation.tokens), len(generation.accepted)
        choice.drafts_counted = generation.drafted


def _deliver(events: Sequence[tuple[Job, Delta | ApiError]]) -> None:
    """Wakes the event loop once for all of them."""

    def put() -> None:
        for job, event in events:
            job.events.put_nowait(event)

    if events:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            events[0][0].loop.call_soon_threadsafe(put)


def _describe(error: Exception) -> str:
    expected = isinstance(error, RunError) or is_out_of_memory(error)
    return f"{first_line(error)}." if expected else "\n" + "".join(traceback.format_exception(error))
