"""What images change in one forward pass, and how a transformers model is made to take that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.model.rotary import Rotation
from drafthead.model.wrapper import text_model

ALL_LAYERS = ""  # the kind of layer, for a model that has one mask


@dataclass(frozen=True)
class ImageInputs:
    """For a [B, N] pass. After a prompt's last image, only `offsets` remain, and only under multimodal RoPE."""

    # [X, B, N] or [1, B, 1]: a token's position on each of X axes, less its index in the text. An image takes fewer
    # positions than tokens, so all text after it has an offset too.
    offsets: Tensor | None = None
    axes: Tensor | None = None  # the axis by which each pair of rotary channels turns
    is_image: Tensor | None = None  # [B, N] bool
    embeddings: Tensor | None = None  # [B, N, H], which count where `is_image`
    deepstack: Sequence[Tensor] = ()  # [B, N, H] each, added to the outputs of the first layers
    # By kind of layer, [B, N, N] bool: the later tokens that each attends to, if an image's tokens all see each other.
    ahead: Mapping[str, Tensor] = field(default_factory=dict)
    starts: Sequence[int] = ()  # by row, the index in its text of the pass's first token

    def embed(self, embedded: Tensor) -> Tensor:
        if self.is_image is None or self.embeddings is None:
            return embedded
        return torch.where(self.is_image[..., None], self.embeddings.to(embedded.dtype), embedded)

    def before_layer(self, index: int, states: Tensor) -> Tensor:
        return states + self.deepstack[index - 1] if 0 < index <= len(self.deepstack) else states

    def rotation(
        self, at: Callable[[Tensor, torch.dtype], Rotation], positions: Tensor, dtype: torch.dtype
    ) -> Rotation:
        if self.offsets is None or len(self.offsets) == 1:
            return at(positions if self.offsets is None else positions + self.offsets[0], dtype)
        assert self.axes is not None
        cos, sin = at(positions + self.offsets, dtype)  # [X, B, N, 1, d]
        # Pairs that are not rotated are the same on every axis.
        axes = F.pad(self.axes, (0, cos.shape[-1] // 2 - len(self.axes))).repeat(2).expand(1, *cos.shape[1:])
        return Rotation(cos.gather(0, axes)[0], sin.gather(0, axes)[0])

    def part(self, rows: list[int], length: int) -> "ImageInputs":
        """For a backend that runs some of its sequences apart, without padding."""
        return ImageInputs(
            None if self.offsets is None else self.offsets[:, rows, :length],
            self.axes,
            None if self.is_image is None else self.is_image[rows, :length],
            None if self.embeddings is None else self.embeddings[rows, :length],
            [each[rows, :length] for each in self.deepstack],
            {kind: each[rows, :length, :length] for kind, each in self.ahead.items()},
            [self.starts[row] for row in rows] if self.starts else (),
        )

    @contextmanager
    def given_to(self, model: Any) -> Iterator[None]:
        """Change the arguments of the language model in `model`, as its wrapper would if it had the pixels."""
        if self.offsets is None and self.is_image is None:
            yield
            return
        with text_model(model).register_forward_pre_hook(self._change_arguments, with_kwargs=True):
            yield

    def _change_arguments(self, module: Any, positional: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        changed = dict(arguments)
        if self.offsets is not None:
            changed["position_ids"] = (arguments["position_ids"] + self.offsets).squeeze(0)
        if self.is_image is not None:
            if (embedded := arguments.get("inputs_embeds")) is None:
                embedded = module.get_input_embeddings()(positional[0] if positional else changed.pop("input_ids"))
            positional, changed["inputs_embeds"] = (), self.embed(embedded)
        if self.deepstack:
            changed["visual_pos_masks"] = self.is_image
            changed["deepstack_visual_embeds"] = [each[self.is_image] for each in self.deepstack]
        if self.ahead:
            changed["attention_mask"] = self._opened(arguments["attention_mask"], module.config)
        return positional, changed

    def _opened(self, masks: Tensor | Mapping[str, Tensor], config: Any) -> Tensor | dict[str, Tensor]:
        """The additive [B, 1, N, S] masks, with the tokens `ahead` made visible."""

        def opened(mask: Tensor, kind: str) -> Tensor:
            if (ahead := self.ahead.get(kind, self.ahead.get(ALL_LAYERS))) is None:
                return mask
            (rows, queries, keys), mask = ahead.nonzero(as_tuple=True), mask.clone()
            mask[rows, 0, queries, keys + torch.tensor(self.starts, device=keys.device)[rows]] = 0
            return mask

        if isinstance(masks, Mapping):
            return {kind: opened(mask, kind) for kind, mask in masks.items()}
        return opened(masks, (getattr(config, "layer_types", None) or [ALL_LAYERS])[0])


NO_IMAGES = ImageInputs()
