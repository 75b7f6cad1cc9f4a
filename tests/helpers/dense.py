"""An autoregressive head's loss the obvious way: every row at every step, one dense mask, and all logits at once."""

import torch
import torch.nn.functional as F


class _DenseContext:
    def __init__(self, length, steps, device):
        block = torch.arange(steps, device=device).repeat_interleave(length)
        row = torch.arange(length, device=device).repeat(steps)
        sees = torch.where(block == 0, row <= row[:, None], (row == row[:, None]) & (block <= block[:, None]))
        self.masks, self.keys, self.values = sees.split(length), [], []

    def attend(self, layer, q, k, v, pattern):
        self.keys.append(k), self.values.append(v)
        q, k, v = (x.transpose(1, 2) for x in (q, torch.cat(self.keys, 1), torch.cat(self.values, 1)))
        mask = self.masks[len(self.keys) - 1][:, : k.shape[2]]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)


def dense_loss(head, target, tokens, supervised, features):
    """For one sample, summed over its reply tokens."""
    length, steps = len(tokens), head.settings.steps
    context, loss = _DenseContext(length, steps, tokens.device), 0
    labels = target.output.restricted_to(head.vocabulary)(features[target.last_layer]).softmax(-1)
    state = head.first_state({layer: features[layer][None] for layer in head.taps})
    for step in range(steps):
        context.positions = torch.arange(length, device=tokens.device)[None] + step
        state = head.step(state, target.embed(tokens.roll(-1 - step))[None], context)
        logits = head.lm_head(head.readout(state))[0, : length - 2 - step]
        errors = F.cross_entropy(logits, labels[1 + step : -1], reduction="none")
        loss = loss + head.settings.step_decay**step * (errors * supervised[2 + step :]).sum()
    return loss
