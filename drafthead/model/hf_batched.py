"""Batches for a model with recurrent layers on the transformers backend.

Keys and values are paged as for any model. Each pass gets a transformers cache with the states of its sequences, and
committing picks for each sequence the state after its last accepted token. So the padding after a chain does no harm.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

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
# The passes of the trial: whether they are chains or a prompt's chunks, and the tokens that each text runs and keeps.
_TRIAL = (
    (False, (5, 2), (5, 2)),
    (False, (2, 2), (2, 2)),
    (True, (3, 3), (1, 2)),
    (True, (2, 3), (2, 3)),
    (True, (1, 1), (1, 1)),
)


# Each state is named by its layer, its kind and its index among the layer's states of that kind.
_States = dict[tuple[int, str, int], Tensor]


def _states_in(hf_cache: Any, rejected: int = 0) -> _States:
    """The states from before the last `rejected` tokens, which the cache must have recorded."""
    states = {}
    for index, layer in enumerate(hf_cache.layers):
        for which, state in getattr(layer, _CONV, {}).items():
            if state is not None:
                states[index, _CONV, which] = state[..., : state.shape[-1] - rejected][
                    ..., -layer.conv_kernel_size[which] :
                ]
        for which, state in getattr(layer, _RECURRENT, {}).items():
            if state is not None:
                states[index, _RECURRENT, which] = (
                    layer.recurrent_states_history[which][-rejected] if rejected else state
                )
    return states


class _BatchedCache(StateCache):
    def __init__(self, trial: Any, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        """`trial` is a transformers cache after a pass over one sequence."""
        self._config = config
        attending = {index: each for index, each in enumerate(trial.layers) if getattr(each, "keys", None) is not None}
        tensors = [tensor for layer in attending.values() for tensor in (layer.keys, layer.values)]
        heads, head_size = (max((tensor.shape[axis] for tensor in tensors), default=1) for axis in (1, 3))
        shapes: Any = {name: (state.shape, state.dtype) for name, state in _states_in(trial).items()}
        super().__init__(CacheLayout(len(attending), heads, head_size, dtype, device), shapes)
        self.windows = {index: getattr(layer, "sliding_window", None) for index, layer in attending.items()}
        # The slots whose chains are being verified, and their states after each token.
        self.tentative: tuple[Sequence[int], list[_States]] | None = None

    def open(self, slots: Sequence[int], attention: DenseAttention) -> Any:
        """The transformers cache for a pass. Either all the slots have tokens, or none has."""
        hf_cache: Any = DynamicCache(config=self._config)
        for plane, index in enumerate(self.windows):
            # A layer may have states too, so only its way of caching keys and values is replaced.
            hf_cache.layers[index].update = ViewLayer(attention, plane).update
        if self.lengths.get(slots[0]):
            rows, pools = self._rows_of(slots), cast(_States, self.states)
            for (index, kind, which), (pool,) in pools.items():
                update = hf_cache.update_conv_state if kind == _CONV else hf_cache.update_recurrent_state
                update(pool.index_select(0, rows), index, state_idx=which)
        return hf_cache

    def store(self, slots: Sequence[int], states: _States) -> None:
        pools, rows = self.states, self._rows_of(slots)
        for name, state in states.items():
            pools[name][0].index_copy_(0, rows, state.to(pools[name].dtype))

    def commit(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        super().commit(slots, counts)
        if self.tentative:
            (verified, by_token), self.tentative = self.tentative, None
            kept = dict(zip(slots, counts, strict=True))
            for count in set(counts):
                chosen = [row for row, slot in enumerate(verified) if kept.get(slot) == count]
                picked = torch.tensor(chosen, device=self.device)
                states = {name: state.index_select(0, picked) for name, state in by_token[count - 1].items()}
                self.store([verified[row] for row in chosen], states)

    def _rows_of(self, slots: Sequence[int]) -> Tensor:
        return torch.tensor([self.rows[slot] for slot in slots], device=self.device)


class BatchedRecurrentTarget(RecurrentTarget):
    """A model with any other kind of cache runs its sequences one by one. So does one whose batches prove wrong."""

    def __init__(self, model_info: ModelInfo, model: Any) -> None:
        super().__init__(model_info, model)
        known = [DYNAMIC_LAYER_TYPE_MAPPING.get(kind) for kind in _KINDS]
        can_batch = (
            is_recurrent(model_info.config)
            and all(type(layer) in known for layer in DynamicCache(config=model.config).layers)
            and "chunked_attention" not in attention_kinds(model_info.config)
        )
        # In transformers, some scans start from an empty state unless they get a single token.
        # Others clamp their time step unless they get a single token, so a chain would differ from plain decoding.
        self._clamps = any(getattr(module, "time_step_limit", (0,))[0] > 0 for module in model.modules())
        self.runs_batches = can_batch and any(map(self._batches_are_right, (True,) if self._clamps else (False, True)))
        if self.runs_batches and self._is_stepwise:
            self.feature_chunk, self.reads_images = None, False

    def new_cache(self) -> KVCache:
        return self._batched_cache() if self.runs_batches else super().new_cache()

    def _batched_cache(self) -> _BatchedCache:
        return _BatchedCache(self._trial_cache(), self.model.config, self.dtype, self.device)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        if not isinstance(cache, _BatchedCache):
            return super().extend(forward_batch, cache, layers)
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
        slots, width = forward_batch.slots, forward_batch.tokens.shape[1]
        has_drafts = forward_batch.tentative and width > 1
        is_stepwise = self._is_stepwise and bool(cache.lengths.get(slots[0]))
        outputs, by_token = [], []
        for batch in _steps(forward_batch) if is_stepwise else [forward_batch]:
            view = cache.view(batch)
            hf_cache = cache.open(slots, view.dense)
            if records := has_drafts and not is_stepwise:
                hf_cache.activate_past_recording(recurrent_states_to_keep=width - 1)
            inputs = {"attention_mask": self._masks(view.dense, cache), "position_ids": view.positions}
            with batch.images.given_to(self.model):
                outputs.append(self.run(batch.tokens, layers, hf_cache, **inputs))
            if has_drafts:
                by_token += [_states_in(hf_cache, rejected) for rejected in reversed(range(width if records else 1))]
            if not records:
                cache.store(slots, _states_in(hf_cache))
        cache.tentative = (slots, by_token) if has_drafts else None
        return {layer: torch.cat([output[layer] for output in outputs], 1) for layer in layers}

    def _masks(self, attention: DenseAttention, cache: _BatchedCache) -> Tensor | dict[str, Tensor | None] | None:
        """A model keeps a single 4D mask from its recurrent layers itself. Several go by the kind of layer."""
        by_window = {window: attention.mask(window) for window in set(cache.windows.values())}
        if len(by_window) < 2:
            return next(iter(by_window.values()), None)
        kinds = attention_kinds(self.model_info.config)
        return dict.fromkeys(kinds) | {kinds[index]: by_window[window] for index, window in cache.windows.items()}

    @torch.no_grad()
    def _batches_are_right(self, is_stepwise: bool) -> bool:
        """A model may keep a state outside its cache, or read the cache's length in place of the positions."""
        self._is_stepwise = is_stepwise
        try:
            found, expected = self._try_rounds()
        except Exception as error:  # such a model can fail in any way, and the probe reports one that also fails alone
            if is_out_of_memory(error):
                raise
            return False
        is_precise = self.dtype == torch.float32 and not (self.model_info.is_quantized or self._clamps)
        tolerance = _TOLERANCE if is_precise else _TOLERANCE_16_BITS
        return bool((found - expected).abs().mean(1).max() <= tolerance * expected.std())

    def _try_rounds(self) -> tuple[Tensor, Tensor]:
        """The last hidden states of two texts, as they are decoded together and from a pass over each with no cache."""
        cache, slots, last = self._batched_cache(), [0, 1], self.last_layer
        texts, found = [list(range(5, 20)), list(range(30, 45))], [list[Tensor]() for _ in slots]
        for is_chain, widths, counts in _TRIAL:
            spans = [
                text[cache.lengths.get(slot, 0) :][:width]
                for slot, text, width in zip(slots, texts, widths, strict=True)
            ]
            chains = DraftTree([list(map(Node, span, (0, 0, 1))) for span in spans])
            batch = (
                chains.forward_batch(slots, self.device)
                if is_chain
                else ForwardBatch.of_spans(slots, spans, self.device)
            )
            for slot, states in enumerate(self.extend(batch, cache, [last])[last]):
                found[slot] += states[: counts[slot]]
            cache.commit(slots, counts)
        alone = self.run(torch.tensor(texts, device=self.device), [last], None)[last]
        expected = torch.cat([states[: len(rows)] for states, rows in zip(alone, found, strict=True)])
        return torch.stack([row for rows in found for row in rows]).float(), expected.float()


def _steps(forward_batch: ForwardBatch) -> Iterator[ForwardBatch]:
    """A pass for each token of some chains or spans."""
    for end in range(1, forward_batch.tokens.shape[1] + 1):
        new = slice(end - 1, end)
        tokens, depths, visible = forward_batch.tokens, forward_batch.depths, forward_batch.visible
        yield replace(forward_batch, tokens=tokens[:, new], depths=depths[:, new], visible=visible[:, new, :end])
