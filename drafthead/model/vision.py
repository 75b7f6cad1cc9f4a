"""Encode images with the target's own vision tower, and lay the results out for the passes that read them.

No model is known by name. The wrapper runs on one image up to the call of its language model, and the arguments of
that call are all that the image does to the text. If one of them is of an unknown kind, images are refused.
"""

import inspect
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from drafthead.chat.processor import PlacedImage
from drafthead.model.flash import without_cudnn_attention
from drafthead.model.hf import HFTarget
from drafthead.model.image_inputs import ALL_LAYERS, ImageInputs
from drafthead.model.loading import load_wrapper
from drafthead.model.target import ATTENTION_CHUNK, Features, Target
from drafthead.model.tree import ForwardBatch
from drafthead.model.wrapper import text_model
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.memory import is_out_of_memory

MAX_UNSPLIT_TOKENS = 2048  # a prefill chunk never ends inside an image up to this long, whose tokens may see each other
_CACHE_BYTES = 512 << 20
_UNDERSTOOD = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}
_FROM_TOKENS = {"per_layer_inputs"}  # a wrapper computes these from the token ids, so it does so without pixels too


@dataclass(frozen=True)
class EncodedImage:
    """The T tokens of one image, on the host."""

    embeddings: Tensor  # [T, H]
    deepstack: Sequence[Tensor]  # [T, H] each
    positions: Tensor | None  # [X, T], counted from its first token; only under multimodal RoPE
    ahead: Mapping[str, Tensor]  # [T, T] bool, as in `ImageInputs`

    @property
    def saved_positions(self) -> int:
        """How many fewer positions than tokens it takes."""
        return 0 if self.positions is None else len(self.embeddings) - 1 - int(self.positions.max())

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.embeddings, *self.deepstack, *self.ahead.values()))


Encoded = Sequence[tuple[PlacedImage, EncodedImage]]


class Chunk(NamedTuple):
    """One row of a prefill pass: the tokens from `start` to `end` of a text with these images."""

    images: Encoded
    start: int
    end: int


class _Intercepted(Exception):
    """Ends the wrapper's pass at its language model."""


class Vision:
    """It has no reference to its target, so that it is freed together with it."""

    def __init__(self, target: Target) -> None:
        self._processor = target.model_info.processor
        require(
            target.reads_images,
            "Images cannot be given to this target, which runs in a server or without a cache. Use text alone.",
        )
        self._wrapper, self._device, self._dtype = load_wrapper(target), target.device, target.dtype
        self._is_stock = isinstance(target, HFTarget)
        self._runs_wrapper = isinstance(target, HFTarget) and target.model is self._wrapper
        self._takes_mask = self._is_stock and not target.chains_only
        if not self._is_stock:  # those of a model in memory would otherwise outlive their owner
            del text_model(self._wrapper).layers[:]
        self._cache: OrderedDict[Hashable, EncodedImage] = OrderedDict()
        self._axes: Tensor | None = None
        self._is_multi_axis = False

    def clear(self) -> None:
        self._cache.clear()

    def encode(self, images: Sequence[PlacedImage], scope: Hashable | None = "") -> Encoded:
        """Recent images are kept, and as with prefixes they are reused only within a scope, and never with None."""
        encoded = []
        for placed in images:
            key = (scope, placed.key)
            found = self._cache.pop(key, None) or self._encode(placed)
            require(
                len(found.embeddings) == placed.end - placed.start,
                "An image has other tokens than this target gives it. Write the replies with this target.",
            )
            if found.positions is not None and not self._is_multi_axis:
                self._check_positions(placed.options, len(found.positions))
            if scope is not None:
                self._cache[key] = found
            encoded.append((placed, found))
        excess = sum(each.nbytes for each in self._cache.values()) - _CACHE_BYTES
        while excess > 0:
            excess -= self._cache.popitem(last=False)[1].nbytes
        return encoded

    def inputs(self, chunks: Sequence[Chunk]) -> ImageInputs:
        shape = len(chunks), max(chunk.end - chunk.start for chunk in chunks)
        is_image, embeddings = torch.zeros(shape, dtype=torch.bool), list[Tensor]()
        offsets, ahead = None, dict[str, Tensor]()
        for row, (images, start, end) in enumerate(chunks):
            for placed, image in images:
                if image.positions is not None:
                    own = _offsets(images, start, end, len(image.positions))
                    offsets = own.new_zeros(len(own), *shape) if offsets is None else offsets
                    offsets[:, row, : end - start] = own
                if (first := max(placed.start, start)) >= (last := min(placed.end, end)):
                    continue
                here, there = slice(first - start, last - start), slice(first - placed.start, last - placed.start)
                is_image[row, here] = True
                for index, states in enumerate([image.embeddings, *image.deepstack]):
                    if index == len(embeddings):
                        embeddings.append(states.new_zeros(*shape, states.shape[1]))
                    embeddings[index][row, here] = states[there]
                for kind, visible in image.ahead.items():
                    whole = ahead.setdefault(kind, visible.new_zeros(*shape, shape[1]))
                    whole[row, here, here] = visible[there, there]
        inputs = ImageInputs(None if offsets is None else offsets.to(self._device), self._axes)
        if not embeddings:
            return inputs
        first_states, *deepstack = (each.to(self._device) for each in embeddings)
        return replace(
            inputs,
            is_image=is_image.to(self._device),
            embeddings=first_states,
            deepstack=deepstack,
            ahead={kind: each.to(self._device) for kind, each in ahead.items()},
            starts=[chunk.start for chunk in chunks],
        )

    def _encode(self, placed: PlacedImage) -> EncodedImage:
        inputs, _ = self._processor.inputs([placed.image], placed.options)
        tokens, arguments = inputs["input_ids"][0].tolist(), self._intercept(inputs)
        span, embeddings = self._processor.special_span(tokens), arguments.get("inputs_embeds")
        known = _UNDERSTOOD | _FROM_TOKENS if self._runs_wrapper else _UNDERSTOOD
        if unknown := sorted(arguments.keys() - known):
            raise _refusal(f"its language model also takes {unknown[0]}")
        if embeddings is None or embeddings.shape[1] != len(tokens):
            raise _refusal("it does not embed an image in the place of its tokens")
        deepstack = []
        for states in arguments.get("deepstack_visual_embeds", ()):
            deepstack.append(torch.zeros_like(embeddings[0]))
            deepstack[-1][arguments["visual_pos_masks"][0]] = states.to(embeddings.dtype)
        return EncodedImage(
            embeddings[0, span].cpu(),
            [each[span].cpu() for each in deepstack],
            self._positions(arguments.get("position_ids"), span),
            self._ahead(arguments.get("attention_mask"), span),
        )

    @torch.no_grad()
    @without_cudnn_attention()
    def _intercept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that the wrapper gives its language model, without those that are only flags."""
        language_model, found = text_model(self._wrapper), dict[str, Any]()
        named = list(inspect.signature(language_model.forward).parameters)
        given = {name: self._on_device(value) for name, value in inputs.items() if name != "attention_mask"}

        def stop(_: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> None:
            found.update(zip(named, positional, strict=False), **keywords)
            raise _Intercepted

        try:
            with language_model.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Intercepted):
                self._wrapper(**given, use_cache=False)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"The target fails on an image: {first_line(error)}. Check its processor.") from error
        finally:
            for module in self._wrapper.modules():
                if hasattr(module, "rope_deltas"):  # the wrapper would shift the positions of later texts by it
                    module.rope_deltas = None
        return {name: value for name, value in found.items() if isinstance(value, Tensor | Mapping | list | tuple)}

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else value.dtype)

    def _positions(self, positions: Tensor | None, span: slice) -> Tensor | None:
        if positions is not None and positions.dim() == 3 and not positions.is_floating_point():
            own = positions[:, 0, span].cpu()
            return own - own.min()
        if positions is not None and positions.flatten().tolist() != list(range(positions.numel())):
            raise _refusal("it numbers the positions of an image in an unknown way")
        return None

    def _ahead(self, masks: Tensor | Mapping[str, Tensor | None] | None, span: slice) -> dict[str, Tensor]:
        found = {}
        for kind, mask in (masks if isinstance(masks, Mapping) else {ALL_LAYERS: masks}).items():
            if mask is None or mask.dim() != 4:
                continue
            if not (ahead := (mask if mask.dtype == torch.bool else mask == 0)[0, 0].triu(1).cpu()).any():
                continue
            if ahead.sum() != ahead[span, span].sum() or span.stop - span.start > MAX_UNSPLIT_TOKENS:
                raise _refusal("its attention is not causal over more than a short image")
            if not self._takes_mask:
                advice = "Use it with text alone" if self._is_stock else "Use the backend transformers"
                raise _refusal("the tokens of an image attend to later ones", advice)
            found[kind] = ahead[span, span]
        return found

    def _check_positions(self, options: str, axes: int) -> None:
        """Positions are put together from those of single images, so they are once compared with a whole prompt's."""
        text, images = self._processor.trial(2)
        inputs, _ = self._processor.inputs(images, options, text)
        tokens = inputs["input_ids"][0].tolist()
        encoded = [(placed, self._encode(placed)) for placed in self._processor.place(tokens, images, options)]
        ours = torch.arange(len(tokens)) + _offsets(encoded, 0, len(tokens), axes)
        if not torch.equal(ours, self._intercept(inputs)["position_ids"][:, 0].cpu()):
            raise _refusal("it numbers the positions of an image in an unknown way")
        if not self._is_stock:
            self._axes = self._rotary_axes(axes)
        self._is_multi_axis = True

    def _rotary_axes(self, axes: int) -> Tensor:
        """Token x has position 1 on axis x and 0 on the others, so only that axis's channels have a sine."""
        steps = torch.eye(axes, dtype=torch.long, device=self._device)[:, None]
        _, sines = text_model(self._wrapper).rotary_emb(steps.float(), steps)
        first, second = (sines[0] != 0).chunk(2, -1)  # the two channels of each pair
        if first.shape[:-1] != (axes,) or not torch.equal(first, second) or (first.sum(0) != 1).any():
            raise _refusal("its multimodal RoPE is of an unknown kind", "Use the backend transformers")
        by_pair: Tensor = first.int().argmax(0)
        return by_pair


def _refusal(reason: str, advice: str = "Use it with text alone") -> InputError:
    """A server sends it to the client, so it does not name the model's folder."""
    return InputError(f"Images cannot be given to this target: {reason}. {advice}.")


def _offsets(images: Encoded, start: int, end: int, axes: int) -> Tensor:
    """[X, end - start], as in `ImageInputs`."""
    offsets = torch.zeros(axes, max(end, images[-1][0].end), dtype=torch.long)
    for placed, image in images:
        assert image.positions is not None
        offsets[:, placed.start : placed.end] += image.positions - torch.arange(placed.end - placed.start)
        offsets[:, placed.end :] -= image.saved_positions
    return offsets[:, start:end]


_VISIONS: WeakKeyDictionary[Target, Vision] = WeakKeyDictionary()


def vision_of(target: Target) -> Vision:
    """The vision tower is loaded for the first image, so that text costs no more than on a model without one."""
    if target not in _VISIONS:
        _VISIONS[target] = Vision(target)
    return _VISIONS[target]


def forget_images(target: Target) -> None:
    if target in _VISIONS:
        _VISIONS[target].clear()


def chunk_end(images: Sequence[PlacedImage], start: int, end: int) -> int:
    """Move the end of a prefill chunk out of an image: back to its start, or if the chunk starts in it, to its end."""
    for placed in images:
        if placed.start < end < placed.end and placed.end - placed.start <= MAX_UNSPLIT_TOKENS:
            return placed.start if placed.start > start else placed.end
    return end


@torch.no_grad()
@without_cudnn_attention()
def features_with_images(
    target: Target, tokens: Sequence[int], images: Sequence[PlacedImage], layers: Collection[int]
) -> Features:
    """The [T, H] features of a training sample, by the passes that would prefill it."""
    vision, start, passes = vision_of(target), 0, []
    encoded, cache = vision.encode(images), target.new_cache()
    while start < len(tokens):
        end = min(chunk_end(images, start, start + ATTENTION_CHUNK), len(tokens))
        forward_batch = ForwardBatch.of_spans([0], [tokens[start:end]], target.device)
        inputs = vision.inputs([Chunk(encoded, start, end)])
        passes.append(target.extend(replace(forward_batch, images=inputs), cache, layers))
        cache.commit([0], [end - start])
        start = end
    return {layer: torch.cat([features[layer][0] for features in passes]) for layer in layers}
