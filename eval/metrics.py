"""The one definition of each figure of a report. None stands for what was not measured."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from drafthead.eval.intervals import bootstrap, by_prompt, percentile, ratio
from drafthead.eval.outcome import Measured, ReplyRecord
from drafthead.eval.parts import PARTS

Figures = dict[str, Any]

COUNTS = ("tokens", "rounds", "seconds", "plain_tokens", "plain_seconds")  # of each prompt, for pairing reports
_SHORTEST_CONTEXT = 128
_RUN, _REPEATED_SHARE = 4, 0.5


def figures(rows: Sequence[Measured], depth: int, vocabulary: Collection[int] | None = None) -> Figures:
    """`depth` is the deepest that a draft could go, and `vocabulary` what a head can draft."""
    replies = [reply for row in rows for reply in row.replies]
    flagged = [row.trained_on for row in rows if row.trained_on is not None]
    return {
        "prompts": len(rows),
        "replies": len(replies),
        "skipped_turns": sum(row.skipped_turns for row in rows),
        **_totals(rows),
        **_by_depth(replies, depth),
        "by_context": _by_context(replies),
        "by_part": _by_part(replies),
        "vocabulary_coverage": _coverage(replies, vocabulary),
        "repetitive_share": ratio(sum(is_repetitive(reply.tokens) for reply in replies), len(replies)),
        "acceptance_length_not_repetitive": _length(reply for reply in replies if not is_repetitive(reply.tokens)),
        "trained_on_prompts": sum(flagged) if flagged else None,
        "acceptance_length_not_trained_on": (
            _length(reply for row in rows if not row.trained_on for reply in row.replies) if flagged else None
        ),
        **_timing(replies),
        "chains": _chains(rows),
    }


def prompt_counts(rows: Sequence[Measured]) -> dict[str, dict[str, float]]:
    sums = by_prompt((row.id, _counts(reply)) for row in rows for reply in row.replies)
    whole = {"tokens", "rounds", "plain_tokens"}
    return {
        prompt: {name: int(count) if name in whole else float(count) for name, count in zip(COUNTS, row, strict=True)}
        for prompt, row in sums.items()
    }


def speedup(tokens: Any, _rounds: Any, seconds: Any, plain_tokens: Any, plain_seconds: Any) -> Any:
    return tokens / seconds / (plain_tokens / plain_seconds)


def is_repetitive(tokens: Sequence[int]) -> bool:
    """At least half of its runs of four tokens came earlier in the same reply."""
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return bool(runs) and len(runs) - len(set(runs)) >= _REPEATED_SHARE * len(runs)


def _counts(reply: ReplyRecord) -> list[float]:
    # Each round also yields a token of the target's own. The prefill's token is left out.
    rounds, timed, plain = len(reply.accepted), reply.timed, reply.plain
    seconds = timed.total if timed else 0
    return [rounds + sum(reply.accepted), rounds, seconds, plain.tokens if plain else 0, plain.total if plain else 0]


def _length(replies: Iterable[ReplyRecord]) -> float | None:
    length: float | None = _pooled([drafts for reply in replies for drafts in reply.accepted])["acceptance_length"]
    return length


def _pooled(accepted: Sequence[int]) -> Figures:
    tokens = len(accepted) + sum(accepted)
    return {"tokens": tokens, "rounds": len(accepted), "acceptance_length": ratio(tokens, len(accepted))}


def _totals(rows: Sequence[Measured]) -> Figures:
    prompts = by_prompt((row.id, _counts(reply)) for row in rows for reply in row.replies).values()
    tokens, rounds, seconds, plain_tokens, plain_seconds = (
        float(sum(row[column] for row in prompts)) for column in range(len(COUNTS))
    )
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
    }


def _by_depth(replies: Sequence[ReplyRecord], depth: int) -> Figures:
    ends = Counter(drafts for reply in replies for drafts in reply.accepted)
    refusals = Counter(
        drafts for reply in replies for drafts, refused in zip(reply.accepted, reply.refused, strict=True) if refused
    )
    rounds = ends.total()
    reached = [sum(count for drafts, count in ends.items() if drafts >= position) for position in range(1, depth + 1)]
    return {
        "acceptance_rate": ratio(sum(reached), sum(reached) + refusals.total()),
        "acceptance_by_position": [count / rounds for count in reached] if rounds else None,
        # Among the rounds that got as far and had a draft to offer there.
        "conditional_acceptance_by_position": (
            [ratio(count, count + refusals[before]) for before, count in enumerate(reached)] if rounds else None
        ),
        "rounds_by_accepted_drafts": [ends[drafts] for drafts in range(depth + 1)],
    }


def _by_context(replies: Sequence[ReplyRecord]) -> list[Figures]:
    """By the tokens of prompt and reply before the round, in ranges that double."""
    ranges = defaultdict(list)
    for reply in replies:
        for start, drafts in zip(reply.starts, reply.accepted, strict=True):
            ranges[max(1 << (reply.prompt_tokens + start).bit_length(), _SHORTEST_CONTEXT)].append(drafts)
    return [
        {"from": 0 if end == _SHORTEST_CONTEXT else end // 2, "to": end - 1, **_pooled(ranges[end])}
        for end in sorted(ranges)
    ]


def _by_part(replies: Sequence[ReplyRecord]) -> dict[str, Figures]:
    rounds = [pair for reply in replies for pair in zip(reply.parts, reply.accepted, strict=True)]
    return {part: _pooled([drafts for began_in, drafts in rounds if began_in == part]) for part in PARTS}


def _coverage(replies: Sequence[ReplyRecord], vocabulary: Collection[int] | None) -> float | None:
    tokens = [token for reply in replies for token in reply.tokens[1:]]
    return None if vocabulary is None else ratio(sum(token in vocabulary for token in tokens), len(tokens))


def _timing(replies: Sequence[ReplyRecord]) -> Figures:
    timed, plain = [each.timed for each in replies if each.timed], [each.plain for each in replies if each.plain]
    compared = [reply.differs for reply in replies if reply.differs is not None]
    rounds = sum(len(reply.accepted) for reply in replies)
    parts = timed[0].seconds if timed and rounds else ()
    return {
        "first_token_seconds": percentile([each.first_token_seconds for each in timed], 50),
        "plain_first_token_seconds": percentile([each.first_token_seconds for each in plain], 50),
        "round_seconds": {part: sum(each.seconds[part] for each in timed) / rounds for part in parts} or None,
        "differing_replies": sum(compared) if compared else None,
    }


def _chains(rows: Sequence[Measured]) -> list[Figures] | None:
    replies = [(row.id, reply) for row in rows for reply in row.replies if reply.chains and reply.accepted]
    chains = []
    for index in range(len(replies[0][1].chains) if replies else 0):
        prompts = by_prompt((prompt, [len(each.tokens) - 1, *each.chains[index]]) for prompt, each in replies).values()
        tokens, rounds, drafted = (int(sum(row[column] for row in prompts)) for column in range(3))
        chains.append(
            {
                "length": index + 1,
                "rounds": rounds,
                "drafted": drafted,
                "acceptance_length": tokens / rounds,
                "acceptance_length_interval": bootstrap(prompts, lambda tokens, rounds, _: tokens / rounds),
                "predicted_speedup": None,
            }
        )
    return chains or None
