"""Batches for a model with recurrent layers on the transformers backend.

Keys and values are paged as for any model. Each pass gets a transformers cache with the states of its sequences, and
committing picks for each sequence the state after its last accepted token. So the padding after a chain does no harm.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING

from drafthead.model.architecture import attention_kinds, is_recurrent
from drafthead.model.attention import DenseAttention
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.hf import ViewLayer
from drafthead.model.hf_recurrent import RecurrentTarget
from drafthead.model.info import ModelInfo
from drafthead.model.state_cache import StateCache
from drafthead.model.target import Features
from drafthead.model.tree import DraftTree, ForwardBatch, Node
from drafthead.runtime.memory import is_out_of_memory

# The kinds of layer whose cache is keys and values, states, or both.
_KINDS = ("full_attention", "sliding_attention", "linear_attention", "hybrid", "hybrid_sliding", "dummy")
_CONV, _RECURRENT = "conv_states", "recurrent_states"
_TOLERANCE, _TOLERANCE_16_BITS = 1e-3, 0.15  # of the mean error, over the standard deviation


def _states_in(hf_cache: Any) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
    """Each state, named by its layer, its kind and its index among the layer's states of that kind."""
    for index, layer in enumerate(hf_cache.layers):
        for kind in (_CONV, _RECURRENT):
            for which, state in getattr(layer, kind, {}).items():
                if state is not None:
                    yield (index, kind, which), state


class _BatchedCache(StateCache):
    def __init__(self, trial: Any, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        """`trial` is a transformers cache after a pass over one sequence."""
        self._config = config
        attending = {index: each for index, each in enumerate(trial.layers) if getattr(each, "keys", None) is not None}
        tensors = [tensor for layer in attending.values() for tensor in (layer.keys, layer.values)]
        heads, head_size = (max((tensor.shape[axis] for tensor in tensors), default=1) for axis in (1, 3))
        shapes: Any = {name: (state.shape, state.dtype) for name, state in _states_in(trial)}
        super().__init__(CacheLayout(len(attending), heads, head_size, dtype, device), shapes)
        self.windows = {index: getattr(layer, "sliding_window", None) for index, layer in attending.items()}
        self.tentative: tuple[Sequence[int], Any, int] | None = None  # the slots, cache and width of the last chains

    def open(self, slots: Sequence[int], attention: DenseAttention) -> Any:
        """The transformers cache for a pass. Either all the slots have tokens, or none has."""
        hf_cache: Any = DynamicCache(config=self._config)
        for plane, index in enumerate(self.windows):
            # A layer may have states too, so only its way of caching keys and values is replaced.
            hf_cache.layers[index].update = ViewLayer(attention, plane).update
        if self.lengths.get(slots[0]):
            rows, pools = self._rows_of(slots), self.states.items()
            for (index, kind, which), (pool,) in pools:  # type: ignore[misc]
                update = hf_cache.update_conv_state if kind == _CONV else hf_cache.update_recurrent_state
                update(pool.index_select(0, rows), index, state_idx=which)
        return hf_cache

    def store(self, slots: Sequence[int], hf_cache: Any, rejected: int = 0, chosen: Sequence[int] = ()) -> None:
        """Keep the states from before the last `rejected` tokens, for the `chosen` sequences of the pass or all."""
        pools, picked = self.states, torch.tensor(chosen, device=self.device) if 0 < len(chosen) < len(slots) else None
        rows = self._rows_of([slots[each] for each in chosen] or slots)
        for name, state in _states_in(hf_cache):
            (index, kind, which), (pool,) = name, pools[name]
            if kind == _CONV:
                state = state.narrow(-1, state.shape[-1] - rejected - pool.shape[-1], pool.shape[-1])
            elif rejected:
                state = hf_cache.layers[index].recurrent_states_history[which][-rejected]
            pool.index_copy_(0, rows, (state if picked is None else state[picked]).to(pool.dtype))

    def commit(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        super().commit(slots, counts)
        if self.tentative:
            (verified, hf_cache, width), self.tentative = self.tentative, None
            kept = dict(zip(slots, counts, strict=True))
            for count in set(counts):
                chosen = [row for row, slot in enumerate(verified) if kept.get(slot) == count]
                self.store(verified, hf_cache, width - count, chosen)

    def _rows_of(self, slots: Sequence[int]) -> Tensor:
        return torch.tensor([self.rows[slot] for slot in slots], device=self.device)


class BatchedRecurrentTarget(RecurrentTarget):
    """A model with any other kind of cache runs its sequences one by one. So does one whose batches prove wrong."""

    def __init__(self, model_info: ModelInfo, model: Any) -> None:
        super().__init__(model_info, model)
        known = [DYNAMIC_LAYER_TYPE_MAPPING.get(kind) for kind in _KINDS]
        self.runs_batches = (
            is_recurrent(model_info.config)
            and all(type(layer) in known for layer in DynamicCache(config=model.config).layers)
            and "chunked_attention" not in attention_kinds(model_info.config)
            and self._batches_are_right()
        )

    def new_cache(self) -> KVCache:
        return self._batched_cache() if self.runs_batches else super().new_cache()

    def _batched_cache(self) -> _BatchedCache:
        trial = DynamicCache(config=self.model.config)
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), trial)
        return _BatchedCache(trial, self.model.config, self.dtype, self.device)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        if not isinstance(cache, _BatchedCache):
            return super().extend(forward_batch, cache, layers)
        cache.tentative = None
        if forward_batch.tentative:
            return self._run_batch(forward_batch, cache, layers)
        # Rolling back takes a state for each token, which is too much for a prompt. So prompts are never padded.
        alike = defaultdict[tuple[int, bool], list[int]](list)
        for row, last in enumerate(forward_batch.depths[:, -1].tolist()):
            alike[last + 1, not cache.lengths.get(forward_batch.slots[row])].append(row)
        features: Features = {}
        for (length, _), rows in alike.items():
            for layer, states in self._run_batch(forward_batch.part(rows, length), cache, layers).items():
                if layer not in features:
                    features[layer] = states.new_zeros((*forward_batch.tokens.shape, states.shape[2]))
                features[layer][rows, :length] = states
        return features

    def _run_batch(self, forward_batch: ForwardBatch, cache: _BatchedCache, layers: Collection[int]) -> Features:
        view, slots, width = cache.view(forward_batch), forward_batch.slots, forward_batch.tokens.shape[1]
        hf_cache, has_drafts = cache.open(slots, view.dense), forward_batch.tentative and width > 1
        if has_drafts:
            hf_cache.activate_past_recording(recurrent_states_to_keep=width - 1)
        inputs = {"attention_mask": self._masks(view.dense, cache), "position_ids": view.positions}
        with forward_batch.images.given_to(self.model):
            features = self.run(forward_batch.tokens, layers, hf_cache, **inputs)
        if has_drafts:
            cache.tentative = slots, hf_cache, width
        else:
            cache.store(slots, hf_cache)
        return features

    def _masks(self, attention: DenseAttention, cache: _BatchedCache) -> Tensor | dict[str, Tensor | None] | None:
        """A model keeps a single 4D mask from its recurrent layers itself. Several go by the kind of layer."""
        by_window = {window: attention.mask(window) for window in set(cache.windows.values())}
        if len(by_window) < 2:
            return next(iter(by_window.values()), None)
        kinds = attention_kinds(self.model_info.config)
        return dict.fromkeys(kinds) | {kinds[index]: by_window[window] for index, window in cache.windows.items()}

    @torch.no_grad()
    def _batches_are_right(self) -> bool:
        """A model may keep a state outside its cache, or read the cache's length in place of the positions."""
        try:
            found, expected = self._try_rounds(self._batched_cache()), self._try_rounds(super().new_cache())
        except Exception as error:  # such a model can fail in any way, and the probe reports one that also fails alone
            if is_out_of_memory(error):
                raise
            return False
        tolerance = _TOLERANCE if self.dtype == torch.float32 and not self.model_info.is_quantized else _TOLERANCE_16_BITS
        return bool((found - expected).abs().mean(1).max() <= tolerance * expected.std())

    def _try_rounds(self, cache: KVCache) -> Tensor:
        """The last hidden states of two sequences of unequal length, over a round with chains and a plain one."""
        slots, last, hidden = [0, 1], self.last_layer, []
        self.extend(ForwardBatch.of_spans(slots, [[5, 6, 7, 8, 9], [10, 11]], self.device), cache, ())
        cache.commit(slots, [5, 2])
        for chains, counts in (([[12, 13, 14], [15, 16]], [1, 2]), ([[17], [18]], [1, 1])):
            tree = DraftTree([list(map(Node, chain, (0, 0, 1))) for chain in chains])
            states = self.extend(tree.forward_batch(slots, self.device), cache, [last])[last]
            cache.commit(slots, counts)
            hidden += [row[: len(chain)] for row, chain in zip(states, chains, strict=True)]
        return torch.cat(hidden).float()
