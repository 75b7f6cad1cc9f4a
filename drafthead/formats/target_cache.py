"""The KV cache that a serving engine keeps for a target, and how a drafter's fits in beside it."""

from dataclasses import dataclass, fields
from typing import Any, Self

from drafthead.formats.engines import CacheFit
from drafthead.heads.shape import HeadShape, latent_width
from drafthead.model.architecture import attention_kinds, is_recurrent, layer_config
from drafthead.runtime.errors import require

_WINDOWS = {"sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class TargetCache:
    """A head records these facts, so that its serving commands are right where the target's files are out of reach."""

    layers: int  # those that keep every token
    width: int  # the values that one of them keeps for a token
    head_size: int
    has_windows: bool  # in its other layers
    is_recurrent: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        kinds = attention_kinds(config)
        full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
        shape = layer_shape(config, full[0] if full else 0)
        return cls(
            layers=len(full) or len(kinds),
            width=latent_width(config) or _width(shape),
            head_size=shape.head_size,
            has_windows=bool(full and _WINDOWS.intersection(kinds)),
            is_recurrent=is_recurrent(config),
        )

    @classmethod
    def from_json(cls, recorded: Any, drafter: str) -> Self:
        stated = recorded if isinstance(recorded, dict) else {}
        known: dict[str, Any] = {each.name: stated.get(each.name) for each in fields(cls)}
        require(
            all(isinstance(value, int) for value in known.values()) and min(known["layers"], known["width"]) > 0,
            f"The config.json of {drafter} has a bad target_cache. Copy the drafter again.",
        )
        return cls(**known)

    def fit(self, drafter: HeadShape, layers: int) -> CacheFit:
        """The fit of a drafter that caches `layers` layers of this shape."""
        is_rarest = layers < self.layers and (_width(drafter), drafter.head_size) != (self.width, self.head_size)
        return CacheFit(
            overrun=(self.layers + layers * _width(drafter) / self.width) / (self.layers + layers),
            other_head_size=drafter.head_size != self.head_size,
            beside_windows=is_rarest and self.has_windows and not self.is_recurrent,
            beside_recurrence=is_rarest and self.is_recurrent,
            target_is_recurrent=self.is_recurrent,
        )


def layer_shape(config: Any, layer: int) -> HeadShape:
    """The sizes of one layer of a model, since some models vary them."""
    return HeadShape.like_target(layer_config(config, layer), config.vocab_size)


def _width(shape: HeadShape) -> int:
    return 2 * shape.kv_heads * shape.head_size
