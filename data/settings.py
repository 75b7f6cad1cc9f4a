"""The `data` section of a recipe."""

import math
from dataclasses import dataclass, field
from typing import Any

from drafthead.runtime.errors import require, require_at_least


@dataclass(frozen=True)
class DataSettings:
    sources: tuple[str, ...] = ()
    replies: str = "generate"
    token_budget: int = 300_000
    max_new_tokens: int = 160
    max_length: int = 1024
    temperatures: tuple[float, ...] = (0.0, 0.7)
    held_out: int = 64
    shard_size: int = 128
    batch_size: int = 128
    feature_cache_gb: float = 8.0
    template_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_at_least(1, "data.", self, "token_budget", "held_out", "shard_size", "batch_size")
        require_at_least(2, "data.", self, "max_new_tokens")
        require_at_least(8, "data.", self, "max_length")
        require_at_least(0, "data.", self, "feature_cache_gb")
        require(
            self.temperatures and all(0 <= temperature <= 100 for temperature in self.temperatures),
            f"data.temperatures must list numbers from 0 to 100, not {list(self.temperatures)}.",
        )
        require(
            self.sources or self.replies != "keep",
            "data.replies=keep trains on the replies in your files. Name them in data.sources.",
        )

    @property
    def borrows_replies(self) -> bool:
        return self.replies not in ("generate", "keep")

    @property
    def fewest_prompts(self) -> int:
        """As many as the budget takes if each gets one reply of the greatest length."""
        return math.ceil(self.token_budget / self.max_new_tokens)

    @property
    def prompts_per_shard(self) -> int:
        return min(self.shard_size, self.fewest_prompts)

    @property
    def held_out_prompts(self) -> int:
        """Fewer for a small budget, so that a quick trial stays quick."""
        return min(self.held_out, max(self.fewest_prompts // 4, 4))
