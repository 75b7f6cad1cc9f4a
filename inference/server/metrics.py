"""The server's Prometheus metrics. Apart from the prefix, a metric that vLLM has too takes vLLM's name."""

import collections
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from drafthead.inference.engine import Engine
from drafthead.inference.sequence import SequenceState

_PREFIX = "drafthead:"
_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_LISTED_POSITIONS = 16  # these draft positions are exported from the start, and deeper ones once they are reached


class SequenceCounts(NamedTuple):
    """How much of a sequence has been counted so far."""

    tokens: int = 0
    rounds: int = 0
    drafted: int = 0


class ServerMetrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineState(engine))
        ProcessCollector(registry=self.registry)
        self.http_responses = self._counter("http_responses", "Answers to HTTP requests.", "status")
        self.unlogged_replies = self._counter("unlogged_replies", "Replies that the request log could not take.")
        self._replies = self._counter("replies", "Finished replies.", "finish_reason")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of the replies' prompts.")
        self.reloads = self._counter("drafter_reloads", "Heads that were swapped in.")
        self._rounds = _RoundCounts(min(engine.policy.max_tree.depth, _LISTED_POSITIONS))
        self.registry.register(self._rounds)
        self._first_token = self._histogram("time_to_first_token_seconds", "With the wait for room.")
        self._latency = self._histogram("e2e_request_latency_seconds", "Until a reply's last token.")

    def record(self, sequence: SequenceState, before: SequenceCounts, seconds: float) -> SequenceCounts:
        """Count what `sequence` gained since `before`, and return its progress. Its request is `seconds` old."""
        if sequence.tokens and not before.tokens:
            self._prompt_tokens.inc(len(sequence.request.prompt))
            self._first_token.observe(seconds)
        self._rounds.tokens += len(sequence.tokens) - before.tokens
        self._rounds.drafted += sequence.drafted - before.drafted
        for accepted in sequence.accepted[before.rounds :]:
            self._rounds.by_accepted[accepted] += 1
        if sequence.finish_reason:
            self._replies.labels(sequence.finish_reason).inc()
        if sequence.finish_reason in ("stop", "length"):
            self._latency.observe(seconds)
        return SequenceCounts(len(sequence.tokens), len(sequence.accepted), sequence.drafted)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, help, labels, registry=self.registry)

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(_PREFIX + name, help, buckets=_LATENCY_BUCKETS, registry=self.registry)


class _RoundCounts(Collector):
    """These change in every round, so they are plain numbers, without a Counter's lock and labels."""

    def __init__(self, listed_positions: int) -> None:
        self.tokens, self.drafted, self._listed_positions = 0, 0, listed_positions
        self.by_accepted: dict[int, int] = collections.defaultdict(int)  # rounds, by the drafts that they accepted

    def collect(self) -> Iterator[Metric]:
        rounds = dict(self.by_accepted)  # the engine's thread goes on counting
        counters = {
            "generation_tokens": ("Tokens of replies.", self.tokens),
            "spec_decode_num_drafts": ("Rounds, per sequence, those with no draft included.", sum(rounds.values())),
            "spec_decode_num_draft_tokens": ("Draft tokens that were verified.", self.drafted),
            "spec_decode_num_accepted_tokens": (
                "Draft tokens that were accepted.",
                sum(accepted * count for accepted, count in rounds.items()),
            ),
        }
        for name, (help, value) in counters.items():
            yield CounterMetricFamily(_PREFIX + name, help, value)
        name, help = "spec_decode_num_accepted_tokens_per_pos", "Rounds that accepted a draft at this depth, from 0."
        by_position = CounterMetricFamily(_PREFIX + name, help, labels=["position"])
        for position in range(max([self._listed_positions, *rounds])):
            by_position.add_metric([str(position)], sum(count for each, count in rounds.items() if each > position))
        yield by_position


class _EngineState(Collector):
    """Reads the engine when /metrics is scraped. That is in another thread, so it takes only lengths and counts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._engine, self._engine.scheduler
        gauges = {
            "num_requests_running": ("Replies being prefilled or decoded.", len(scheduler.admitted)),
            "num_requests_waiting": ("Replies that wait for room.", len(scheduler.waiting)),
            "cache_slots": ("Sequences in the target's cache.", len(engine.kv.cache.lengths)),
            "kv_cache_usage_perc": ("The share of the cache in use, from 0 to 1.", engine.kv.usage),
        }
        for name, (help, value) in gauges.items():
            yield GaugeMetricFamily(_PREFIX + name, help, value)
        yield CounterMetricFamily(_PREFIX + "num_preemptions", "Replies that had to give way.", scheduler.preemptions)
        yield CounterMetricFamily(
            _PREFIX + "prefix_cache_hits",
            "Prompt tokens from the prefix cache, in whole pages.",
            engine.kv.cached_tokens,
        )
        seconds = CounterMetricFamily(_PREFIX + "round_seconds", "Time in rounds, by part.", labels=["part"])
        for part, value in asdict(engine.round_seconds).items():
            seconds.add_metric([part], value)
        yield seconds
