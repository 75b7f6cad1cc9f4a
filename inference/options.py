"""The sampling and tree options that users set, each declared once.

The commands make their flags from these dataclasses, the Python API takes the fields as keywords, a recipe's `eval`
section inherits them, and the server derives its request fields from them. This module does not import PyTorch, so that
`--help` answers at once.
"""

from dataclasses import dataclass, field, fields
from typing import Any

from drafthead.runtime.errors import require

_LARGEST = 1_000_000


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How the next token is chosen from the target's logits."""

    temperature: float = _option(0.0, "0 is greedy.")
    top_p: float = _option(1.0, "Sample from the likeliest tokens with this mass.")
    top_k: int = _option(0, "Sample from this many tokens; 0 is all.")
    min_p: float = _option(0.0, "Drop tokens this much less likely than the best.")
    # None takes the penalty from the target's generation config, which transformers applies even when greedy.
    repetition_penalty: float | None = _option(None, "1 is off; by default the target's own.")

    def __post_init__(self) -> None:
        temperature, penalty = self.temperature, self.repetition_penalty
        require(0 <= temperature <= _LARGEST, f"temperature must be from 0 to {_LARGEST:,}, not {temperature}.")
        require(self.top_k >= 0, f"top-k must be 0 (off) or more, not {self.top_k}.")
        require(0 < self.top_p <= 1, f"top-p must be above 0 and at most 1, not {self.top_p}.")
        require(0 <= self.min_p <= 1, f"min-p must be from 0 to 1, not {self.min_p}.")
        require(
            penalty is None or 1 / _LARGEST <= penalty <= _LARGEST,
            f"repetition-penalty must be above 0, and 1 turns it off; {penalty} is out of range.",
        )

    def sampling_params(self, seed: int) -> "SamplingParams":
        return SamplingParams(**{name: getattr(self, name) for name in SAMPLING_OPTIONS}, seed=seed)


SAMPLING_OPTIONS = tuple(option.name for option in fields(SamplingOptions))


@dataclass(frozen=True, kw_only=True)
class SamplingParams(SamplingOptions):
    """The sampling options of one request, with its seed."""

    # The seed is left out of equality, so that requests that differ only in it are sampled in one operation.
    seed: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class TreeOptions:
    """The draft trees that a user asks for. None leaves the choice to `fixed_tree` or to the adaptive policy."""

    nodes: int | None = _option(None, "Candidate tokens per tree; by default each round takes as many as pay.")
    depth: int | None = _option(None, "The deepest a tree may go; 16 by default.")
    chain: int | None = _option(None, "Draft a chain of this many tokens, as serving engines do.")
    rule: str = _option("keyed", "keyed, or rejection: min(1, p/q) on sampled chains.")
