"""The block of a model's own MTP module: one of the model's decoder layers, with an attention of our choosing."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from drafthead.model.architecture import CACHE_KEYWORDS, attention_kinds, layer_config

_IMPLEMENTATION = "drafthead_mtp"
_SCORE_OPTIONS = ("s_aux", "softcap")  # attention sinks and a soft cap, which only the model's own attention computes

# It takes what transformers gives an attention function: (module, q [B, A, N, d], k, v, mask, **options).
AttentionFunction = Callable[..., Tensor]


def _attention(*arguments: Any, drafthead_attention: AttentionFunction, **options: Any) -> tuple[Tensor, None]:
    """A layer passes unknown keywords on to its attention function, so each pass can bring its own."""
    return drafthead_attention(*arguments, **options), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class BlockAttention(NamedTuple):
    """What a trial pass showed of a block's attention."""

    heads: int
    cached_heads: int
    cached_size: int
    window: int | None
    is_latent: bool  # the layer caches less than the keys and values that it attends to
    changes_scores: bool  # it has sinks or a soft cap


class _TrialEndError(Exception):
    """Ends a trial pass at the attention, since experts cannot be chosen on the meta device."""


class _NoIndexer(nn.Module):
    """Sparse attention keeps the best few thousand keys. The module attends to all, which is the same up to there."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states.new_zeros(*hidden_states.shape[:2], 1, dtype=torch.long)  # no attention here reads them


class Block(nn.Module):
    """It is built on the meta device, apart from its rotary embedding, which has no stored weights."""

    def __init__(self, decoder: Any, config: Any, index: int) -> None:
        """A layer like number `index` of the model `decoder` would be under `config`."""
        super().__init__()
        config._attn_implementation = _IMPLEMENTATION
        with torch.device("meta"):
            self.layer = type(decoder.layers[-1])(config, index)
        for module in list(self.layer.modules()):
            if isinstance(getattr(module, "indexer", None), nn.Module):
                module.indexer = _NoIndexer()
        with torch.device("cpu"):
            self.rotary = type(decoder.rotary_emb)(decoder.rotary_emb.config)
        self._config, self._kind = config, attention_kinds(config)[index]
        has_rope_by_kind = self._kind in (getattr(config, "rope_parameters", None) or {})
        self._rope_options = {"layer_type": self._kind} if has_rope_by_kind else {}
        accepted = inspect.signature(self.layer.forward).parameters
        self._cache_keyword = next(each for each in CACHE_KEYWORDS if each in accepted)

    def forward(self, x: Tensor, positions: Tensor, attention: AttentionFunction, cache: Any = None) -> Tensor:
        """Map [B, N, H] at [B, N] `positions` to [B, N, H]."""
        axes = positions.expand(3, -1, -1) if hasattr(self.rotary, "mrope_section") else positions
        rotation = self.rotary(x.new_empty(0, device=positions.device), axes, **self._rope_options)
        out = self.layer(
            x,
            position_embeddings=tuple(each.to(x.device) for each in rotation),
            position_ids=positions,
            attention_mask=None,  # the attention function has its own
            drafthead_attention=attention,
            **{self._cache_keyword: cache},
        )
        hidden: Tensor = out[0] if isinstance(out, tuple) else out
        return hidden

    def try_attention(self) -> BlockAttention:
        """Run the block up to its attention. Raises any error if it has none, or caches more than keys and values."""
        cached, seen = list[Tensor](), list[Any]()

        class RecordingCache:
            def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
                cached.extend((keys, values))
                return keys, values

        def record(_module: nn.Module, q: Tensor, k: Tensor, *_: Any, **options: Any) -> Tensor:
            seen.extend((q, k, options))
            raise _TrialEndError

        x = torch.zeros(1, 2, self._config.hidden_size, device="meta")
        with suppress(_TrialEndError), torch.device("cpu"):
            self(x, torch.arange(2)[None], record, RecordingCache())
        if not seen:
            raise ValueError("its layer has no attention")
        q, k, options = seen
        stated = getattr(self._config, "mtp_layer_types", None) or [self._kind]
        window = getattr(layer_config(self._config), "sliding_window", None) if "sliding" in stated[0] else None
        return BlockAttention(
            heads=q.shape[1],
            cached_heads=max(each.shape[1] for each in cached),
            cached_size=max(each.shape[3] for each in cached),
            window=window,
            is_latent=cached[0].shape != k.shape,
            changes_scores=any(options.get(name) is not None for name in _SCORE_OPTIONS),
        )


def candidate_blocks(decoder: Any) -> Iterator[Block]:
    """The block that transformers gives the module, if it knows one, and then each kind that the model's layers allow.

    The module's attention and its MLP need not occur together in any of the model's layers.
    """
    config, count = decoder.config, len(decoder.layers)
    configs = []
    with suppress(ValueError, AttributeError):
        configs.append((config.get_mtp_config(), 0))
    keys = [key for key in ("layer_types", "mlp_layer_types") if getattr(config, key, None)]
    for *kinds, index in product(*(dict.fromkeys(getattr(config, key)) for key in keys), (0, count - 1)):
        uniform = copy.deepcopy(config)
        with suppress(AttributeError):  # a configuration may compute its lists from other settings
            for key, kind in zip(keys, kinds, strict=True):
                setattr(uniform, key, [kind] * count)
        configs.append((uniform, index))
    for each, index in configs:
        try:
            block = Block(decoder, each, index)
        except Exception:  # a kind that this architecture cannot build can fail in any way
            continue
        yield block
