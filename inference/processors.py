"""The sampler's hook for logits processors, which see the tokens that lead to the node being sampled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from drafthead.inference.options import SamplingParams
from drafthead.inference.sampling import warp
from drafthead.runtime.errors import RunError

# As in transformers: [1, T] token ids and [1, V] float32 scores give new scores. The result must depend on these
# two alone, because a request that is evicted or retried is asked for the same position again.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


class ProcessorChain:
    """One request's processors: those that run before the temperature and the filters, and those that run after."""

    def __init__(
        self,
        prompt: Sequence[int],
        before: Sequence[LogitsProcessor],
        after: Sequence[LogitsProcessor],
        device: torch.device,
    ) -> None:
        self._before, self._after, self._prompt_length = before, after, len(prompt)
        # The committed tokens stay in a tensor, so that a step converts only its new ones.
        self._committed = torch.tensor([prompt], device=device)

    def __call__(
        self, logits: Tensor, reply: Sequence[int], path: Sequence[int], sampling_params: SamplingParams
    ) -> tuple[Tensor, SamplingParams]:
        """Process the [V] logits that follow the prompt, the `reply` so far and a node's `path` in its tree.

        Returns the new logits, and the sampling parameters that are still to be applied to them.
        """
        self._committed = _append(self._committed, reply[self._committed.shape[1] - self._prompt_length :])
        history, scores = _append(self._committed, path), logits[None]
        for processor in self._before:
            scores = processor(history, scores)
        if scores.amax().isneginf():
            raise RunError(
                f"The logits processors rule out every token after {len(reply) + len(path):,} tokens of the reply. "
                "Loosen the bans in the target's generation_config.json."
            )
        if self._after and sampling_params.temperature:
            scores, sampling_params = (
                warp(scores, sampling_params),
                SamplingParams(temperature=1.0, seed=sampling_params.seed),
            )
        for processor in self._after:
            scores = processor(history, scores)
        return scores[0], sampling_params


def _append(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    return torch.cat([ids, ids.new_tensor([tokens])], dim=1) if tokens else ids
