"""Throughput, latency and acceptance of a server, from timed requests and the server's own draft counters."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from drafthead.eval.metrics import Array, bootstrap, percentile, ratio, speedup, sum_by_prompt

HEAD, BASELINE = "head", "baseline"  # the server with the drafter, and the one without

# A server's draft counters. The keys are "rounds", "drafted", "accepted", "position N", "gauge" and "gauge readings".
Counts = dict[str, float]

# vLLM, llama.cpp and `drafthead serve` use the same metric names, each after a prefix of its own.
_METRIC_KEYS = {
    "spec_decode_num_drafts_total": "rounds",
    "spec_decode_num_draft_tokens_total": "drafted",
    "spec_decode_num_accepted_tokens_total": "accepted",
    "spec_decode_num_accepted_tokens_per_pos_total": "position",
    "spec_accept_length": "gauge",  # SGLang's recent mean, for releases whose responses hold no counts
}
_SGLANG_KEYS = {
    "spec_verify_ct": "rounds",
    "spec_num_proposed_drafts": "drafted",
    "spec_num_correct_drafts": "accepted",
}


class TimedResponse(TypedDict):
    id: str  # of the conversation
    message: dict[str, Any]
    tokens: int
    seconds: float
    drafts: Counts


class TimedBatch(TypedDict):
    """One server's responses to a batch of requests, as the journal stores them."""

    answers: list[TimedResponse]
    seconds: float
    counts: Counts


BatchResult = dict[str, TimedBatch]  # by server: HEAD, and BASELINE if there is one


def parse_counters(text: str) -> Counts:
    """Read the draft counters from a /metrics page. They are summed over their labels, such as one per replica."""
    try:
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    except (ValueError, IndexError):  # the page is not in Prometheus's format
        return {}
    counts: Counts = {}
    for sample in samples:
        key = next((key for name, key in _METRIC_KEYS.items() if sample.name.endswith(name)), None)
        if key == "position":
            position = sample.labels.get("position", "")
            key = f"position {position}" if position.isdecimal() else None
        if key and math.isfinite(sample.value):
            counts[key] = sample.value if key == "gauge" else counts.get(key, 0) + sample.value
    return counts


def counts_between(before: Counts, after: Counts) -> Counts:
    """How much each counter grew. If the first reading failed none is given: it would cover the server's whole life."""
    counts = {key: value - before.get(key, 0) for key, value in after.items() if before}
    if "gauge" in after:
        counts |= {"gauge": after["gauge"], "gauge readings": 1}
    return counts


def response_counts(response: Mapping[str, Any]) -> Counts:
    """One response's draft counts, from SGLang's or llama.cpp's own fields, or OpenAI's for predicted outputs."""
    if own := (response.get("sglext") or {}).get("spec_tokens_details"):
        histogram = own.get("spec_correct_drafts_histogram") or []  # the rounds that accepted 0, 1, 2... drafts
        counts: Counts = {f"position {at}": sum(map(int, histogram[at + 1 :])) for at in range(len(histogram) - 1)}
        return counts | {key: int(own.get(name) or 0) for name, key in _SGLANG_KEYS.items()}
    timings, details = response.get("timings") or {}, response["usage"].get("completion_tokens_details") or {}
    if "draft_n" in timings:
        return {"drafted": int(timings["draft_n"]), "accepted": int(timings["draft_n_accepted"])}
    accepted, rejected = (int(details.get(f"{kind}_prediction_tokens") or 0) for kind in ("accepted", "rejected"))
    return {"drafted": accepted + rejected, "accepted": accepted} if accepted + rejected else {}


def acceptance_metrics(counts: Counter[str], tokens: int, requests: int) -> dict[str, Any]:
    """`tokens` leaves out each reply's first token, which comes from the prefill, as in every report."""
    drafted, accepted = int(counts["drafted"]), int(counts["accepted"])
    # Each round yields one token that was not drafted. The server's own count is higher if it had other clients.
    rounds = max(tokens - accepted, int(counts["rounds"])) if drafted else None
    # Servers also count the drafts that a reply's last round accepts past its end, which are at most a chain. If the
    # counters are further ahead of our tokens than that, they include other clients, whose tokens only they can give.
    if rounds and rounds + accepted - tokens > requests * math.ceil(drafted / (counts["rounds"] or 1)):
        tokens = rounds + accepted
    positions = sorted(int(key.split()[1]) for key in counts if key.startswith("position"))
    shares = [counts[f"position {position}"] / rounds for position in positions] if rounds else []
    while shares and not shares[-1]:
        shares.pop()
    gauge = ratio(counts["gauge"], counts["gauge readings"])
    return {
        "rounds": rounds,
        "acceptance_length": tokens / rounds if rounds else gauge,
        "acceptance_by_position": shares or None,
        "drafted_tokens": drafted or None,
        "accepted_tokens": accepted if drafted else None,
        "drafting_rounds": int(counts["rounds"]) or None,
        "engine_acceptance_length": 1 + accepted / counts["rounds"] if counts["rounds"] else gauge,
        "engine_acceptance_rate": ratio(accepted, drafted),
    }


def concurrency_metrics(results: Sequence[BatchResult], concurrency: int) -> dict[str, Any]:
    """One entry of a report's `by_concurrency`: each server's metrics, and how the two compare."""
    head = _server_metrics([result[HEAD] for result in results])
    baseline = _server_metrics([result[BASELINE] for result in results]) if BASELINE in results[0] else None
    metrics: dict[str, Any] = {"concurrency": concurrency, HEAD: head, BASELINE: baseline}
    metrics |= dict.fromkeys(("speedup", "request_speedup", "request_speedup_interval", "differing_replies"))
    if baseline:
        pairs = zip(_responses(results, HEAD), _responses(results, BASELINE), strict=True)
        metrics["differing_replies"] = sum(_reply(ours) != _reply(theirs) for ours, theirs in pairs)
        if throughput_ratio := ratio(head["tokens_per_second"], baseline["tokens_per_second"]):
            totals = prompt_totals(results).values()
            metrics["speedup"] = throughput_ratio
            metrics["request_speedup"] = float(speedup(*np.sum(list(totals), axis=0)))
            metrics["request_speedup_interval"] = bootstrap(totals, speedup)
    return metrics


def summary_metrics(metrics: Mapping[str, Any], prompts: Sequence[str]) -> dict[str, Any]:
    """The fields that every report has, taken from one entry of `by_concurrency`. `prompts` are the rows' ids."""
    shared = ("tokens", "rounds", "acceptance_length", "acceptance_by_position", "tokens_per_second")
    summary: dict[str, Any] = {
        "prompts": len(prompts),
        "distinct_prompts": len(set(prompts)),
        "replies": metrics[HEAD]["requests"],
    }
    summary |= {key: metrics[HEAD][key] for key in shared}
    summary |= {f"end_to_end_speedup{part}": metrics[f"request_speedup{part}"] for part in ("", "_interval")}
    summary["acceptance_rate"] = None  # it needs the number of rounds that ended in a rejection, which no server gives
    return summary | {key: metrics[key] for key in ("speedup", "differing_replies")}


def prompt_totals(results: Sequence[BatchResult]) -> dict[str, Array]:
    """Each conversation's totals, in the order of `COUNTS`. Rounds are 0, since no server counts them by request."""
    ours = _responses(results, HEAD)
    theirs = [(each["tokens"], each["seconds"]) for each in _responses(results, BASELINE)] or [(0, 0)] * len(ours)
    pairs = zip(ours, theirs, strict=True)
    return sum_by_prompt([(each["id"], [each["tokens"], 0, each["seconds"], *baseline]) for each, baseline in pairs])


def _responses(results: Sequence[BatchResult], server: str) -> list[TimedResponse]:
    return [response for result in results if server in result for response in result[server]["answers"]]


def _reply(response: TimedResponse) -> list[Any]:
    """The reply without the ids of its tool calls, which servers draw at random."""
    calls = [call.get("function") for call in response["message"].get("tool_calls", ())]
    return [response["message"] | {"tool_calls": None}, *calls]


def _server_metrics(batches: Sequence[TimedBatch]) -> dict[str, Any]:
    responses = [response for batch in batches for response in batch["answers"]]
    seconds, latencies = sum(batch["seconds"] for batch in batches), [response["seconds"] for response in responses]
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update(batch["counts"])
    decoded_tokens = sum(max(response["tokens"] - 1, 0) for response in responses)
    return {
        "requests": len(responses),
        "tokens": decoded_tokens,
        "tokens_per_second": sum(response["tokens"] for response in responses) / seconds,
        "requests_per_second": len(responses) / seconds,
        "median_latency_seconds": percentile(latencies, 50),
        "p95_latency_seconds": percentile(latencies, 95),
        **acceptance_metrics(counts, decoded_tokens, len(responses)),
    }
