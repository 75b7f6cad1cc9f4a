"""From a packed batch to its loss: the one module that DDP or DeepSpeed wraps. The target is no part of it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drafthead.heads.base import Head
from drafthead.heads.layers import MLP
from drafthead.model.device import head_dtype
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.training.loss import distillation_loss

_MLP_PIECES = 8  # the same on every rank, since under ZeRO-3 each piece gathers the weights

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _in_pieces(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Its wide activations are most of a layer's, and its rows do not depend on each other."""
    return torch.cat([_recomputed(mlp, rows) for rows in x.flatten(0, -2).tensor_split(_MLP_PIECES)]).view_as(x)


def mixed_precision(target: Target) -> torch.autocast:
    """A head's weights stay float32, and its products follow the target's type."""
    return torch.autocast(target.device.type, torch.bfloat16, enabled=head_dtype(target.dtype) == torch.bfloat16)


class Objective(nn.Module):
    def __init__(self, head: Head, target: Target, recompute_layers: bool = False) -> None:
        super().__init__()
        self.head, self._target = head, target
        self._teacher = target.output.restricted_to(head.vocabulary)
        for module in head.modules() if recompute_layers else ():
            if hasattr(module, "mlp"):
                module.forward = partial(_recomputed, module.forward)
            elif isinstance(module, MLP):
                module.forward = partial(_in_pieces, module.forward)  # type: ignore[method-assign]

    def forward(self, packed: Packed, features: Features, scored: Tensor | None = None) -> Tensor:
        """Summed over the batch's reply tokens. With `scored`, both softmaxes span only those draft tokens."""
        head, target = self.head, self._target
        with mixed_precision(target):
            predictions = head(packed, features, target.embed)
        losses, last_hidden = [], features[target.last_layer]
        for student, group in head.group_by_output(predictions, head_dtype(target.dtype)):
            teacher = self._teacher
            if scored is not None:
                student, teacher = (each.restricted_to(scored.to(target.device)) for each in (student, teacher))
            losses.append(distillation_loss(group, student, teacher, last_hidden, head.settings.step_decay))
        return torch.add(torch.stack(losses).sum(), predictions.extra_loss)
