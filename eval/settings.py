"""The `eval` section of a recipe, and the options of `drafthead eval`."""

from dataclasses import dataclass

from drafthead.inference.policy import fixed_budget
from drafthead.inference.sampling import Sampling
from drafthead.runtime.errors import require_at_least


@dataclass(frozen=True)
class EvalSettings:
    data: tuple[str, ...] = ()
    limit: int | None = None
    turns: int | None = None
    batch_size: int = 1
    timing: bool = True
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float | None = None
    stop: tuple[str, ...] = ()
    nodes: int | None = None
    depth: int | None = None
    chain: int | None = None
    rule: str = "keyed"

    def __post_init__(self) -> None:
        require_at_least(1, "The evaluation's ", self, "limit", "turns", "batch_size", "max_new_tokens")
        fixed_budget(self.nodes, self.depth, self.chain, self.rule)
        self.sampling(seed=0)

    def sampling(self, seed: int) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p, self.repetition_penalty, seed)

    @property
    def replies_should_match(self) -> bool:
        """Whether replies are compared with plain decoding's. The rejection rule keeps only their distribution."""
        return self.timing and (self.rule == "keyed" or self.temperature == 0)
