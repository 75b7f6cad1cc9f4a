"""What a head gives the trainer for a packed batch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Predictions:
    """K draft positions from each of R starting points. The label for the token at t is the target's at t - 1."""

    hidden: Tensor  # [K, R, H]: what the output layer reads
    predicted: Tensor  # [K, R]: where in the packed row the predicted token stands
    counted: Tensor  # [K, R] bool: that token is a reply token of the same sample
    extra_loss: Tensor | float = 0.0  # a family's own term, beside distillation, summed under `weights`
    share: float = 1.0  # of the possible starting points, if only a random some were taken

    def weights(self, step_decay: float) -> Tensor:
        """[K, R], for a loss that is a sum. Only the trainer knows the reply tokens of all ranks to divide it by."""
        decay = step_decay ** torch.arange(len(self.counted), device=self.counted.device)
        return self.counted * (decay / self.share)[:, None]
