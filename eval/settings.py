"""The `eval` section of a recipe, and the options of `drafthead eval`."""

from dataclasses import dataclass

from drafthead.data.sources.spec import SourceSpec
from drafthead.eval.gate import floors
from drafthead.inference.options import SamplingOptions, TreeOptions
from drafthead.inference.policy import fixed_tree
from drafthead.runtime.errors import require, require_at_least

DEFAULT_LONGEST_CHAIN, _MOST_CHAINS = 6, 32


@dataclass(frozen=True)
class EvalSettings(TreeOptions, SamplingOptions):
    data: tuple[SourceSpec, ...] = ()
    limit: int | None = None
    turns: int | None = None
    batch_size: int = 1
    timing: bool = True
    max_new_tokens: int = 128
    stop: tuple[str, ...] = ()
    by: str | None = None  # the column to break each workload down by; category, where rows have one
    longest_chain: int = DEFAULT_LONGEST_CHAIN
    replay: str | None = None  # a folder of recordings
    fail_under: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(1, "The evaluation's ", self, "limit", "turns", "batch_size", "max_new_tokens")
        fixed_tree(self.nodes, self.depth, self.chain, self.rule)
        super().__post_init__()
        require(
            0 <= self.longest_chain <= _MOST_CHAINS,
            f"longest-chain must be from 0 (no chain figures) to {_MOST_CHAINS}, not {self.longest_chain}.",
        )
        require(
            not self.replay or self.rule == "keyed",
            "Under the rejection rule the reply depends on the drafter, so it cannot be replayed. Leave replay out.",
        )
        require(
            "speedup" not in floors(self.fail_under) or self.times_plain_decoding,
            "fail-under names a speedup, which is not measured with replay, without timing or with no baseline.",
        )

    @property
    def times_plain_decoding(self) -> bool:
        return self.timing and not self.replay

    @property
    def replies_should_match(self) -> bool:
        """Whether replies are compared with plain decoding's. The rejection rule keeps only their distribution."""
        return self.times_plain_decoding and (self.rule == "keyed" or self.temperature == 0)
