"""The `eval` section of a recipe, which is also the options of `drafthead eval`, and the `--fail-under` check."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafthead.data.sources.spec import SourceSpec
from drafthead.inference.options import SAMPLING_OPTIONS, SamplingOptions, SamplingParams, TreeOptions
from drafthead.inference.policy import fixed_tree
from drafthead.runtime.errors import RunError, require, require_at_least

DEFAULT_REPLY_LIMIT = 128
_MAX_CHAIN = 32
SPEEDUPS = ("speedup", "end_to_end_speedup")
_THRESHOLD_METRICS = ("acceptance_length", "acceptance_rate", *SPEEDUPS)


@dataclass(frozen=True)
class EvalSettings(TreeOptions, SamplingOptions):
    data: tuple[SourceSpec, ...] = ()
    limit: int | None = None
    turns: int | None = None
    batch_size: int = 1
    timing: bool = True
    # Unless these two are set, each logged request has its own.
    max_new_tokens: int | None = None
    temperature: float | None = field(default=None, kw_only=True)  # type: ignore[assignment]
    stop: tuple[str, ...] = ()
    response_format: str | None = None  # as the flag takes it; it replaces each row's own
    by: str | None = None  # the column to break each workload down by; by default, category
    longest_chain: int = 6
    replay: str | None = None  # a folder of recordings
    fail_under: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(1, "The evaluation's ", self, "limit", "turns", "batch_size", "max_new_tokens")
        fixed_tree(self.nodes, self.depth, self.chain, self.rule)
        self.sampling_params(0)  # refuses a value that is out of range
        require(
            0 <= self.longest_chain <= _MAX_CHAIN,
            f"longest-chain must be from 0 (no chain figures) to {_MAX_CHAIN}, not {self.longest_chain}.",
        )
        require(
            not self.replay or self.rule == "keyed",
            "Under the rejection rule the reply depends on the drafter, so it cannot be replayed. Leave replay out.",
        )
        require(
            parse_thresholds(self.fail_under).keys().isdisjoint(SPEEDUPS) or self.times_plain_decoding,
            "fail-under names a speedup, which is not measured with replay, without timing or with no baseline.",
        )

    @property
    def times_plain_decoding(self) -> bool:
        return self.timing and not self.replay

    def sampling_params(self, seed: int, logged_temperature: float | None = None) -> SamplingParams:
        options = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        options["temperature"] = (logged_temperature or 0.0) if self.temperature is None else self.temperature
        return SamplingParams(**options, seed=seed)

    def reply_limit(self, logged_limit: int | None = None) -> int:
        return self.max_new_tokens or logged_limit or DEFAULT_REPLY_LIMIT


def parse_thresholds(words: Sequence[str]) -> dict[str, float]:
    """The minimum of each metric, from words such as `speedup=1.2`. A bare number is an acceptance length."""
    minimums: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        name = name.strip().lower().replace("-", "_") or _THRESHOLD_METRICS[0]
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        require(
            name in _THRESHOLD_METRICS and 0 <= value < math.inf,
            f"fail-under cannot read {word!r}. Give an acceptance length such as 2.0, or FIGURE=NUMBER for one of "
            f"{', '.join(_THRESHOLD_METRICS)}.",
        )
        minimums[name] = max(value, minimums.get(name, 0))
    return minimums


def check_thresholds(workloads: Mapping[str, Mapping[str, Any]], words: Sequence[str]) -> None:
    """Fail if any workload is below a minimum. A metric that could not be measured fails too."""
    misses = [
        f"{name} of {workload!r} is {'not measured' if row.get(name) is None else f'{row[name]:.4f}'}, under {least:g}"
        for name, least in parse_thresholds(words).items()
        for workload, row in workloads.items()
        if row.get(name) is None or row[name] < least
    ]
    if misses:
        raise RunError(f"The fail-under check failed: {'; '.join(misses)}.")
