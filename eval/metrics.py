"""The one definition of each metric of a report, and bootstrap intervals. None means that it was not measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drafthead.eval.records import PARTS, ConversationRecord, ReplyRecord

Array = NDArray[np.float64]
Interval = list[float] | None
Metrics = dict[str, Any]

# These are kept by prompt, for pairing reports. The last two include prefill.
COUNTS = ("tokens", "rounds", "seconds", "plain_tokens", "plain_seconds")
END_TO_END_COUNTS = ("end_to_end_seconds", "plain_end_to_end_seconds")
ALL_COUNTS = (*COUNTS, *END_TO_END_COUNTS)
_SHORTEST_CONTEXT = 128  # the end of the first range of `by_context`
_NGRAM, _REPEATED_SHARE = 4, 0.5
_CONFIDENCE, _RESAMPLES = 0.95, 2000
_MAX_RESAMPLED_VALUES = 2_000_000  # in memory at once


def compute_metrics(
    records: Sequence[ConversationRecord], depth: int, vocabulary: Collection[int] | None = None
) -> Metrics:
    """`depth` is the deepest draft position to list, and `vocabulary` holds the tokens that the head can draft."""
    replies = [reply for record in records for reply in record.replies]
    flags = [record.trained_on for record in records if record.trained_on is not None]
    unseen = [reply for record in records if not record.trained_on for reply in record.replies]
    varied = [reply for reply in replies if not is_repetitive(reply.tokens)]
    return {
        "prompts": len(records),
        "distinct_prompts": len({record.id for record in records}),
        "replies": len(replies),
        "skipped_turns": sum(record.skipped_turns for record in records),
        **_totals(records),
        **_by_position(replies, depth),
        "by_context": _by_context(replies),
        "by_part": _by_part(replies),
        "vocabulary_coverage": _coverage(replies, vocabulary),
        "repetitive_share": ratio(len(replies) - len(varied), len(replies)),
        "acceptance_length_not_repetitive": _acceptance_length(varied),
        "trained_on_prompts": sum(flags) if flags else None,
        "acceptance_length_not_trained_on": _acceptance_length(unseen) if flags else None,
        **_timing(replies),
        "chains": _chains(records),
    }


def prompt_counts(records: Sequence[ConversationRecord]) -> dict[str, dict[str, float]]:
    """A workload's `by_prompt`: `ALL_COUNTS` of each prompt id."""
    return {
        prompt: {name: value if "seconds" in name else int(value) for name, value in zip(ALL_COUNTS, sums, strict=True)}
        for prompt, sums in _prompt_sums(records).items()
    }


def speedup(tokens: Any, _rounds: Any, seconds: Any, plain_tokens: Any, plain_seconds: Any, *_: Any) -> Any:
    """Takes the `COUNTS`, as numbers or as arrays."""
    return tokens / seconds / (plain_tokens / plain_seconds)


def end_to_end_speedup(*counts: Any) -> Any:
    """Takes `ALL_COUNTS`."""
    seconds, plain_seconds = counts[len(COUNTS) :]
    return plain_seconds / seconds


def is_repetitive(tokens: Sequence[int]) -> bool:
    """Whether at least half of a reply's 4-grams occurred earlier in it."""
    ngrams = [tuple(tokens[start : start + _NGRAM]) for start in range(len(tokens) - _NGRAM + 1)]
    return bool(ngrams) and len(ngrams) - len(set(ngrams)) >= _REPEATED_SHARE * len(ngrams)


def _prompt_sums(records: Sequence[ConversationRecord]) -> dict[str, Array]:
    def counts(reply: ReplyRecord) -> list[float]:
        # Each round also yields one token of the target's own. The prefill's token is left out.
        rounds, timed, plain = len(reply.accepted), reply.timed, reply.plain
        tokens = rounds + sum(reply.accepted)
        ours = [tokens, rounds, timed.seconds_for(tokens) if timed else 0]
        if not (timed and plain):
            return [*ours, 0, 0, 0, 0]
        whole = [each.prefill_seconds + each.seconds_for(tokens) for each in (timed, plain)]
        return [*ours, plain.tokens, plain.total, *whole]

    return sum_by_prompt((record.id, counts(reply)) for record in records for reply in record.replies)


def _acceptance_length(replies: Sequence[ReplyRecord]) -> float | None:
    rounds = sum(len(reply.accepted) for reply in replies)
    return ratio(rounds + sum(sum(reply.accepted) for reply in replies), rounds)


def _acceptance(accepted: Sequence[int]) -> Metrics:
    """The metrics of some rounds, from the number of drafts that each accepted."""
    tokens = len(accepted) + sum(accepted)
    return {"tokens": tokens, "rounds": len(accepted), "acceptance_length": ratio(tokens, len(accepted))}


def _totals(records: Sequence[ConversationRecord]) -> Metrics:
    prompts = _prompt_sums(records).values()
    sums = sum(prompts, np.zeros(len(ALL_COUNTS))).tolist()
    tokens, rounds, seconds, plain_tokens, plain_seconds, whole_seconds, plain_whole_seconds = sums
    speed, plain_speed = ratio(tokens, seconds), ratio(plain_tokens, plain_seconds)
    return {
        "tokens": int(tokens),
        "rounds": int(rounds),
        "acceptance_length": ratio(tokens, rounds),
        "acceptance_length_interval": bootstrap(prompts, lambda tokens, rounds, *_: tokens / rounds),
        "tokens_per_second": speed,
        "plain_tokens_per_second": plain_speed,
        "speedup": speed / plain_speed if speed and plain_speed else None,
        "speedup_interval": bootstrap(prompts, speedup) if speed and plain_speed else None,
        "end_to_end_speedup": ratio(plain_whole_seconds, whole_seconds),
        "end_to_end_speedup_interval": bootstrap(prompts, end_to_end_speedup) if whole_seconds else None,
    }


def _by_position(replies: Sequence[ReplyRecord], depth: int) -> Metrics:
    # Both count rounds by the number of drafts that they accepted.
    ends = Counter(drafts for reply in replies for drafts in reply.accepted)
    rejections = Counter(drafts for reply in replies for drafts in compress(reply.accepted, reply.refused))
    rounds = ends.total()
    reached = [sum(count for drafts, count in ends.items() if drafts >= position) for position in range(1, depth + 1)]
    # The conditional rate is among the rounds that got as far as a position and had a draft there.
    conditional = [ratio(count, count + rejections[before]) for before, count in enumerate(reached)]
    return {
        "acceptance_rate": ratio(sum(reached), sum(reached) + rejections.total()),
        "acceptance_by_position": [count / rounds for count in reached] if rounds else None,
        "conditional_acceptance_by_position": conditional if rounds else None,
        "rounds_by_accepted_drafts": [ends[drafts] for drafts in range(depth + 1)],
    }


def _by_context(replies: Sequence[ReplyRecord]) -> list[Metrics]:
    """Acceptance by the number of tokens before the round, in ranges that double."""
    by_end = defaultdict(list)
    for reply in replies:
        for start, drafts in zip(reply.round_starts, reply.accepted, strict=True):
            by_end[max(1 << (reply.prompt_tokens + start).bit_length(), _SHORTEST_CONTEXT)].append(drafts)
    return [
        {"from": 0 if end == _SHORTEST_CONTEXT else end // 2, "to": end - 1, **_acceptance(by_end[end])}
        for end in sorted(by_end)
    ]


def _by_part(replies: Sequence[ReplyRecord]) -> dict[str, Metrics]:
    rounds = [pair for reply in replies for pair in zip(reply.parts, reply.accepted, strict=True)]
    return {part: _acceptance([drafts for began_in, drafts in rounds if began_in == part]) for part in PARTS}


def _coverage(replies: Sequence[ReplyRecord], vocabulary: Collection[int] | None) -> float | None:
    tokens = [token for reply in replies for token in reply.tokens[1:]]
    return None if vocabulary is None else ratio(sum(token in vocabulary for token in tokens), len(tokens))


def _timing(replies: Sequence[ReplyRecord]) -> Metrics:
    timed, plain = [each.timed for each in replies if each.timed], [each.plain for each in replies if each.plain]
    compared = [reply.differs for reply in replies if reply.differs is not None]
    rounds, prefill = sum(each.rounds for each in timed), sum(each.prefill_seconds for each in plain)
    phases = timed[-1].seconds if rounds else ()
    by_phase = {phase: sum(each.seconds.get(phase, 0) for each in timed) / rounds for phase in phases}
    return {
        "first_token_seconds": percentile([each.first_token_seconds for each in timed], 50),
        "plain_first_token_seconds": percentile([each.first_token_seconds for each in plain], 50),
        "prefill_share": ratio(prefill, prefill + sum(each.total for each in plain)),
        "round_seconds": by_phase or None,
        "timed_acceptance_length": ratio(sum(each.tokens for each in timed), rounds),
        "differing_replies": sum(compared) if compared else None,
    }


def _chains(records: Sequence[ConversationRecord]) -> list[Metrics] | None:
    replies = [(record.id, reply) for record in records for reply in record.replies if reply.chains and reply.accepted]
    chains = []
    for index in range(len(replies[0][1].chains) if replies else 0):
        prompts = sum_by_prompt((prompt, [len(reply.tokens) - 1, *reply.chains[index]]) for prompt, reply in replies)
        tokens, rounds, drafted = map(int, np.sum(list(prompts.values()), axis=0))
        chains.append(
            {
                "length": index + 1,
                "rounds": rounds,
                "drafted": drafted,
                "acceptance_length": tokens / rounds,
                "acceptance_length_interval": bootstrap(prompts.values(), lambda tokens, rounds, _: tokens / rounds),
                "predicted_speedup": None,
            }
        )
    return chains or None


def sum_by_prompt(rows: Iterable[tuple[str, Sequence[float]]]) -> dict[str, Array]:
    """Add up the counts of each prompt id. The result is sorted, so that no interval depends on the data's order."""
    sums: dict[str, Array] = {}
    for prompt, counts in rows:
        sums[prompt] = sums.get(prompt, 0.0) + np.array(counts, dtype=float)
    return dict(sorted(sums.items()))


def bootstrap(prompts: Iterable[Array], statistic: Callable[..., Array]) -> Interval:
    """The 95% percentile interval of `statistic`, which takes the sum of each count. None for fewer than two prompts.

    Whole prompts are resampled, because the rounds of one reply are far from independent.
    """
    counts = np.array(list(prompts))  # [prompts, counts]
    if len(counts) < 2:
        return None
    random, step = np.random.default_rng(0), max(_MAX_RESAMPLED_VALUES // counts.size, 1)
    sizes = [min(step, _RESAMPLES - done) for done in range(0, _RESAMPLES, step)]
    sums = np.concatenate([counts[random.integers(len(counts), size=(size, len(counts)))].sum(1) for size in sizes])
    with np.errstate(divide="ignore", invalid="ignore"):
        values = statistic(*sums.T)
    values = values[np.isfinite(values)]  # a resample may hold only replies with no round
    tail = (1 - _CONFIDENCE) / 2
    return [float(end) for end in np.quantile(values, [tail, 1 - tail])] if len(values) else None


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def percentile(values: Sequence[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if values else None
