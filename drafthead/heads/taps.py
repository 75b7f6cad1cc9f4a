"""Settings for heads that read several of the target's layers."""

from dataclasses import dataclass

from drafthead.heads.base import HeadSettings
from drafthead.runtime.errors import require

USUAL_MIDDLE = 0.5  # what other projects mean by naming no taps


@dataclass(frozen=True)
class TapSettings(HeadSettings):
    taps: tuple[int, ...] | None = None  # numbered as `hidden_states`: tap i is the input of layer i
    middle_tap: float = USUAL_MIDDLE  # without `taps`: where the second of three is, as a share of the depth

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.middle_tap < 1, f"head.middle_tap is a share between 0 and 1, not {self.middle_tap}.")

    def layers(self, last_layer: int) -> tuple[int, ...]:
        taps = default_taps(last_layer, self.middle_tap) if self.taps is None else self.taps
        require(
            taps and list(taps) == sorted(taps) and taps[0] >= 0 and taps[-1] <= last_layer,
            f"head.taps must be ascending layers from 0 to {last_layer} for this target, not {list(taps)}.",
        )
        return taps


def default_taps(last_layer: int, middle: float = USUAL_MIDDLE) -> tuple[int, int, int]:
    """Low, middle and high. The usual three are distinct and in order only from seven layers up."""
    if last_layer >= 7:
        return 2, min(max(int(middle * last_layer), 3), last_layer - 4), last_layer - 3
    if last_layer >= 4:
        return 1, last_layer // 2, last_layer - 1
    return min(last_layer - 1, 1), max(last_layer - 1, 1), last_layer
