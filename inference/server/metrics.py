"""Prometheus metrics. After the prefix, names are vLLM's wherever it has the same figure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from drafthead.inference.engine import Engine

_PREFIX = "drafthead:"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_LISTED_POSITIONS = 16  # from the start; deeper ones appear when they are reached


class ServerMetrics:
    def __init__(self, engine: Engine) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineState(engine))
        ProcessCollector(registry=self._registry)
        self.responses = self._counter("http_responses", "Answers to HTTP requests.", "status")
        self.unlogged = self._counter("unlogged_replies", "Replies that the request log could not take.")
        self._replies = self._counter("replies", "Finished replies.", "finish_reason")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of the replies' prompts.")
        self._tokens = self._counter("generation_tokens", "Tokens of replies.")
        self._rounds = self._counter("spec_decode_num_drafts", "Rounds, per sequence, those with no draft included.")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Draft tokens that were verified.")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self._by_position = self._counter(
            "spec_decode_num_accepted_tokens_per_pos", "Rounds that accepted a draft at this depth, from 0.", "position"
        )
        for position in range(min(engine.policy.max_tree.depth, _LISTED_POSITIONS)):
            self._by_position.labels(position)
        self._first_token = self._histogram("time_to_first_token_seconds", "With the wait for room.")
        self._latency = self._histogram("e2e_request_latency_seconds", "Until a reply's last token.")

    def count_first_token(self, prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._first_token.observe(seconds)

    def count_rounds(self, tokens: int, accepted: Sequence[int], drafted: int) -> None:
        self._tokens.inc(tokens)
        self._rounds.inc(len(accepted))
        self._drafted.inc(drafted)
        self._accepted.inc(sum(accepted))
        for position in (position for depth in accepted for position in range(depth)):
            self._by_position.labels(position).inc()

    def count_reply(self, finish_reason: str, seconds: float) -> None:
        self._replies.labels(finish_reason).inc()
        if finish_reason in ("stop", "length"):
            self._latency.observe(seconds)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=self._registry)


class _EngineState(Collector):
    """Read when scraped, from another thread than the engine's: so it only takes lengths and copies."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._engine, self._engine.scheduler
        lengths = engine.cache.lengths.copy()
        gauges = {
            "num_requests_running": ("Replies being prefilled or decoded.", len(scheduler.admitted)),
            "num_requests_waiting": ("Replies that wait for room.", len(scheduler.waiting)),
            "cache_slots": ("Sequences in the target's cache.", len(lengths)),
            "kv_cache_usage_perc": (
                "The share of the cache in use, from 0 to 1.",
                len(lengths) * max(lengths.values(), default=0) / (engine.kv_budget.tokens or math.inf),
            ),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        yield CounterMetricFamily(_PREFIX + "num_preemptions", "Replies that had to give way.", scheduler.preemptions)
        seconds = CounterMetricFamily(_PREFIX + "round_seconds", "Time in rounds, by part.", labels=["part"])
        for part, value in asdict(engine.round_seconds).items():
            seconds.add_metric([part], value)
        yield seconds
