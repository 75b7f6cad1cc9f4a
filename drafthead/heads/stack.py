"""A head's stack of decoder layers: how many there are, and which of them have a sliding window."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from drafthead.heads.base import HeadSettings
from drafthead.heads.layers import Context, DecoderLayer
from drafthead.heads.shape import HeadShape
from drafthead.model.attention import AttentionPattern
from drafthead.runtime.errors import require

SLIDING, FULL = "sliding_attention", "full_attention"  # the values of `layer_types` in config.json
_MAX_LAYERS, _MAX_WINDOW = 64, 2**24


@dataclass(frozen=True)
class StackSettings(HeadSettings):
    """Settings of a family that attends."""

    num_layers: int = 1
    sliding_window: int | None = None  # the positions that a query sees, its own included
    sliding_layers: tuple[int, ...] | None = None  # those that have the window; by default all

    def __post_init__(self) -> None:
        super().__post_init__()
        layers, window = self.num_layers, self.sliding_window
        require(1 <= layers <= _MAX_LAYERS, f"head.num_layers must be from 1 to {_MAX_LAYERS}, not {layers}.")
        require(
            window is None or (isinstance(window, int) and 2 <= window <= _MAX_WINDOW),
            f"head.sliding_window must be from 2 to {_MAX_WINDOW}, or null for full attention, not {window}.",
        )
        require(
            set(self.sliding_layers or ()) <= set(range(layers if window else 0)),
            f"head.sliding_layers needs head.sliding_window, and layers from 0 to {layers - 1}.",
        )

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None for full attention."""
        layers = range(self.num_layers)
        sliding = layers if self.sliding_layers is None else self.sliding_layers
        return tuple(self.sliding_window if layer in sliding else None for layer in layers)

    @property
    def patterns(self) -> list[AttentionPattern]:
        """What each layer attends to."""
        return [AttentionPattern(window) for window in self.windows]


def stack_config(settings: StackSettings) -> dict[str, Any]:
    """The keys of config.json, as transformers names them."""
    if not any(settings.windows):
        return {"num_hidden_layers": settings.num_layers}
    return {
        "num_hidden_layers": settings.num_layers,
        "layer_types": [SLIDING if window else FULL for window in settings.windows],
        "sliding_window": settings.sliding_window,
        "use_sliding_window": True,  # without it, Qwen's configuration drops the window
    }


def stack_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `stack_config`."""
    layers = config.get("num_hidden_layers", 1)
    sliding = tuple(layer for layer, kind in enumerate(config.get("layer_types") or ()) if kind == SLIDING)
    return {
        "num_layers": layers,
        "sliding_window": config["sliding_window"] if sliding else None,
        "sliding_layers": sliding if 0 < len(sliding) < layers else None,
    }


def later_layers(settings: StackSettings, shape: HeadShape, qk_norm: bool = False) -> nn.ModuleDict:
    """The plain decoder layers that follow a family's own first one, by their index in the stack."""
    later = list(enumerate(settings.patterns))[1:]
    return nn.ModuleDict({str(index): DecoderLayer(shape, index, qk_norm, pattern=each) for index, each in later})


def run_layers(layers: Sequence[nn.Module], x: Tensor, context: Context, rows: Tensor | None) -> Tensor:
    """Only the last layer can keep to the [R] `rows`, since each output of another gives a key to the next."""
    for layer in layers:
        x = layer(x, context, rows if layer is layers[-1] else None)
    return x


def start_as_identity(layers: Iterable[nn.Module]) -> None:
    """Zero what the layers add to the residual, so that a deeper head starts out as its first layer alone."""
    for layer in layers:
        assert isinstance(layer, DecoderLayer)
        nn.init.zeros_(layer.self_attn.o_proj.weight)
        nn.init.zeros_(layer.mlp.down_proj.weight)
