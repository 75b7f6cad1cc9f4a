"""The frozen model, as the engine and the trainer see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.quantized import Quantized
from drafthead.model.cache import KVCache
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.model.tree import ForwardBatch

# Hidden states by layer, numbered as transformers numbers `hidden_states`: entry i is the input of layer i,
# and the last, at `Target.last_layer`, has passed the final norm and is what the output layer reads.
Features = dict[int, Tensor]
Embed = Callable[[Tensor], Tensor]

ATTENTION_CHUNK = 512  # the chunk size for a long sample whose attention needs an explicit mask


@dataclass(frozen=True)
class OutputLayer:
    """The target's LM head as plain tensors, so that it can be restricted to a draft vocabulary."""

    stored: Tensor | Quantized  # [V, H]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @cached_property
    def weight(self) -> Tensor:
        """A quantized matrix takes several times the memory once it is widened, so decoding never asks for this."""
        return self.stored if isinstance(self.stored, Tensor) else self.stored.widened().to(self.stored.dtype)

    def restricted_to(self, tokens: Tensor) -> "OutputLayer":
        return replace(self, stored=self.stored[tokens], bias=None if self.bias is None else self.bias[tokens])

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight, self.bias)
        if self.scale != 1.0:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


class Target(ABC):
    backend: ClassVar[str]
    chains_only = False  # its cache cannot branch, so it verifies no trees
    runs_batches = True  # all the sequences of a round share one pass
    can_capture = False  # `extend` neither waits for the device nor reads slots, so a CUDA graph can hold it
    reads_images = False  # `extend` applies `ForwardBatch.images`

    def __init__(self, model_info: ModelInfo, embed: Embed, output: OutputLayer) -> None:
        self.model_info, self.embed, self.output = model_info, embed, output
        self.device, self.dtype = output.stored.device, output.stored.dtype
        self.last_layer: int = model_info.config.num_hidden_layers
        self.vocab_size = len(output.stored)

    @abstractmethod
    def new_cache(self) -> KVCache: ...

    @abstractmethod
    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        """Run prefill chunks or draft trees after the cached tokens. Returns [B, N, H] for each of `layers`."""

    @abstractmethod
    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        """Run training samples, with no cache and no logits. Returns [T, H] for each of `layers`."""

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)
