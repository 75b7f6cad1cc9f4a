"""Timing an engine on a batch of requests, by the clock."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

from drafthead.eval.records import ReplyTiming
from drafthead.inference.engine import Engine
from drafthead.inference.latency import Stopwatch
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.vision import forget_images

_WARM_UP_PROMPT_TOKENS = 256
_WARM_UP_TOKENS, _ADAPTIVE_WARM_UP_TOKENS = 16, 128


def warm_up(engine: Engine, requests: Sequence[Request]) -> list[SequenceState]:
    """Build the kernels, and give an adaptive policy a whole reply in which to learn what a pass costs.

    Only the end of each prompt is used, since a long prefill takes time and teaches nothing. One with images
    stays whole, so that the vision tower is loaded before anything is timed.
    """
    tokens = _ADAPTIVE_WARM_UP_TOKENS if engine.policy.learns else _WARM_UP_TOKENS
    return engine.run(
        replace(each, prompt=each.prompt[start:], max_new_tokens=min(each.max_new_tokens, tokens))
        for each in requests
        for start in [0 if each.images else -_WARM_UP_PROMPT_TOKENS]
    )


def timed_run(engine: Engine, requests: Sequence[Request]) -> tuple[list[SequenceState], list[ReplyTiming]]:
    """The engine's own count leaves out its work between rounds, which becomes the phase `other`."""
    engine.kv.prefix_cache.clear()  # a prompt's time must not depend on what was measured before it
    forget_images(engine.target)
    sequences, before = [engine.add(request) for request in requests], engine.round_seconds
    stopwatch, counted, prefill, decode = Stopwatch(engine.target.device), engine.decode_seconds, 0.0, 0.0
    with closing(engine.steps(sequences)) as steps:
        for _ in steps:
            if engine.decode_seconds == counted:
                prefill += stopwatch.lap()
            else:
                decode, counted = decode + stopwatch.lap(), engine.decode_seconds
    phases = engine.round_seconds - before
    seconds = asdict(phases) | {"other": decode - phases.total}
    all_rounds = max(sum(len(sequence.accepted) for sequence in sequences), 1)
    prompt_tokens = sum(len(request.prompt) for request in requests)

    def timing(sequence: SequenceState) -> ReplyTiming:
        rounds, own_prefill = len(sequence.accepted), prefill * len(sequence.request.prompt) / prompt_tokens
        share = {phase: spent * rounds / all_rounds for phase, spent in seconds.items()}
        return ReplyTiming(len(sequence.tokens) - 1, share, sequence.first_token_seconds or 0.0, own_prefill, rounds)

    return sequences, list(map(timing, sequences))
