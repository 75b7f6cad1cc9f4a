"""A check at load time that one pass over a small tree gives the same logits as running each of its paths alone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch, Node
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.memory import is_out_of_memory

_TEXT = "The old bridge over the river was closed for repairs, so we took the ferry to town instead."
_PREFIX = 4
_PARENTS = (0, 0, 0, 1, 2, 3, 4)
_PATHS = ((0, 1, 3, 5), (0, 2, 4, 6))
# These bound the mean error over the logits' standard deviation. Rounding alone gives about 1e-6, or 0.03 in 16 bits.
_TOLERANCE, _TOLERANCE_16_BITS = 1e-3, 0.15


class Probe:
    """The reference logits come from the transformers model, so this is built before a backend consumes that."""

    @torch.no_grad()
    def __init__(self, model: Any, tokenizer: Any) -> None:
        tokens = list(tokenizer.encode(_TEXT))
        tokens = (tokens * len(_PARENTS) * _PREFIX)[: _PREFIX + len(_PARENTS)]
        self._prefix, self._nodes = tokens[:_PREFIX], tokens[_PREFIX:]
        rows = [self._prefix + [self._nodes[node] for node in path] for path in _PATHS]
        logits = model(input_ids=torch.tensor(rows, device=model.device), use_cache=False).logits
        self._expected: Tensor = logits[:, _PREFIX:].float()

    @torch.no_grad()
    def check(self, target: Target) -> None:
        name = target.model_info.name
        require(
            self._expected.isfinite().all(),
            f"{name} gives logits that are not finite. Try the dtype float32, or check its weights.",
        )
        try:
            error = float((self._tree_logits(target) - self._expected).abs().mean() / self._expected.std())
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            raise InputError(
                f"Drafts cannot be verified on {name}: it failed on a small tree ({first_line(failure)}). "
                "Use another target."
            ) from failure
        require(
            error <= (_TOLERANCE if target.dtype == torch.float32 else _TOLERANCE_16_BITS),
            f"Drafts cannot be verified on {name}: its logits for a small tree are off by {error:.1%} from "
            "those of the same paths run one by one. Use another target.",
        )

    def _tree_logits(self, target: Target) -> Tensor:
        cache, last = target.new_cache(), target.last_layer

        def run(nodes: Iterable[Node]) -> Tensor:
            block = DraftTree([list(nodes)]).forward_batch([0], target.device)
            return target.logits(target.extend(block, cache, [last])[last][0]).float()

        target.extend(ForwardBatch.of_spans([0], [self._prefix], target.device), cache, ())
        cache.commit([0], [_PREFIX])
        if not target.chains_only:
            return run(map(Node, self._nodes, _PARENTS))[torch.tensor(_PATHS)]
        # A recurrent target runs the first path, rolls back to the root, and runs the second.
        first, second = ([self._nodes[node] for node in path] for path in _PATHS)
        down_first = run(map(Node, first, (0, 0, 1, 2)))
        cache.commit([0], [1])
        return torch.stack([down_first, torch.cat([down_first[:1], run(map(Node, second[1:], (0, 0, 1)))])])
