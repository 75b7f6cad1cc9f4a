"""Throughput, latency and acceptance, from the waves of requests at one concurrency."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drafthead.eval.endpoint.counters import acceptance
from drafthead.eval.intervals import Array, bootstrap, by_prompt, percentile, ratio
from drafthead.eval.metrics import speedup

HEAD, BASELINE = "head", "baseline"

RequestBatch = dict[str, Any]  # by server: its `answers`, the `seconds` that they took, and its `counts` of drafts


def level_figures(waves: Sequence[RequestBatch], concurrency: int) -> dict[str, Any]:
    arms = {arm: _arm([wave[arm] for wave in waves]) if arm in waves[0] else None for arm in (HEAD, BASELINE)}
    level: dict[str, Any] = {"concurrency": concurrency, **arms}
    level |= dict.fromkeys(("speedup", "request_speedup", "request_speedup_interval", "differing_replies"))
    head, baseline = arms.values()
    if head and baseline:
        pairs = [pair for wave in waves for pair in zip(wave[HEAD]["answers"], wave[BASELINE]["answers"], strict=True)]
        prompts = prompt_sums(waves)
        level["differing_replies"] = sum(_said(ours) != _said(theirs) for ours, theirs in pairs)
        if level_speedup := ratio(head["tokens_per_second"], baseline["tokens_per_second"]):
            level["speedup"] = level_speedup
            level["request_speedup"] = float(speedup(*np.sum(list(prompts.values()), axis=0)))
            level["request_speedup_interval"] = bootstrap(prompts.values(), speedup)
    return level


def _said(answer: Mapping[str, Any]) -> list[Any]:
    """Without the ids of tool calls, which servers draw at random."""
    calls = [call.get("function") for call in answer["message"].get("tool_calls", ())]
    return [answer["message"] | {"tool_calls": None}, *calls]


def prompt_sums(waves: Sequence[RequestBatch]) -> dict[str, Array]:
    """As in any report, but no engine counts rounds by request."""
    rows = []
    for wave in waves:
        for place, ours in enumerate(wave[HEAD]["answers"]):
            theirs = wave[BASELINE]["answers"][place] if BASELINE in wave else {"tokens": 0, "seconds": 0}
            rows.append((ours["id"], [ours["tokens"], 0, ours["seconds"], theirs["tokens"], theirs["seconds"]]))
    return by_prompt(rows)


def _arm(waves: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    answers = [answer for wave in waves for answer in wave["answers"]]
    seconds, latencies = sum(wave["seconds"] for wave in waves), [answer["seconds"] for answer in answers]
    counts: Counter[str] = Counter()
    for wave in waves:
        counts.update(wave["counts"])
    tokens = sum(max(answer["tokens"] - 1, 0) for answer in answers)
    return {
        "requests": len(answers),
        "tokens": tokens,
        "tokens_per_second": sum(answer["tokens"] for answer in answers) / seconds,
        "requests_per_second": len(answers) / seconds,
        "median_latency_seconds": percentile(latencies, 50),
        "p95_latency_seconds": percentile(latencies, 95),
        **acceptance(counts, tokens),
    }


def common_figures(level: Mapping[str, Any], prompts: int) -> dict[str, Any]:
    """The fields that every report has. No engine counts refusals, so the acceptance rate is not among them."""
    shared = ("tokens", "rounds", "acceptance_length", "acceptance_by_position", "tokens_per_second")
    row = {"prompts": prompts, "replies": level[HEAD]["requests"], **{key: level[HEAD][key] for key in shared}}
    return row | {"acceptance_rate": None, "speedup": level["speedup"], "differing_replies": level["differing_replies"]}
