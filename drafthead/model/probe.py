"""A check at load time that one pass over a small tree gives the same logits as running each of its paths alone."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from drafthead.model.architecture import position_inputs
from drafthead.model.readout import MASKED_LOGIT
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch, Node
from drafthead.runtime.errors import first_line, require
from drafthead.runtime.memory import is_out_of_memory

_TEXT = "The old bridge over the river was closed for repairs, so we took the ferry to town instead."
_PREFIX = 4
_PARENTS = (0, 0, 0, 1, 2, 3, 4)
_PATHS = ((0, 1, 3, 5), (0, 2, 4, 6))
# These bound the mean error over the logits' standard deviation. Rounding alone gives about 1e-6, or 0.03 in 16 bits.
_TOLERANCE, _TOLERANCE_16_BITS = 1e-3, 0.15


@dataclass(frozen=True)
class Probe:
    tokens: list[int]  # the prefix, and then the nodes
    expected: Tensor  # [paths, depth, V]
    tolerance: float
    generated: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, tokenizer: Any, is_quantized: bool = False) -> Self:
        """The reference logits come from the transformers model, so call this before a backend consumes that."""
        # Quantizing activations magnifies the last bit as 16-bit arithmetic does.
        is_precise = model.dtype == torch.float32 and not is_quantized
        tokens = (list(tokenizer.encode(_TEXT)) * len(_PARENTS) * _PREFIX)[: _PREFIX + len(_PARENTS)]
        rows = [tokens[:_PREFIX] + [tokens[_PREFIX + node] for node in path] for path in _PATHS]
        ids = torch.tensor(rows, device=model.device)
        logits = model(input_ids=ids, use_cache=False, **position_inputs(model, ids)).logits
        tolerance = _TOLERANCE if is_precise else _TOLERANCE_16_BITS
        return cls(tokens, logits[:, _PREFIX:].float(), tolerance, _logits_as_generated(model, ids[:1]))

    def to_json(self) -> dict[str, Any]:
        """All that `failure` needs."""
        logits = b64encode(self.expected.cpu().numpy().tobytes()).decode()
        return {"tokens": self.tokens, "logits": logits, "tolerance": self.tolerance}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], device: torch.device) -> Self:
        logits = torch.frombuffer(bytearray(b64decode(stored["logits"])), dtype=torch.float32)
        return cls(stored["tokens"], logits.view(len(_PATHS), len(_PATHS[0]), -1).to(device), stored["tolerance"])

    def check_reference(self, name: str) -> None:
        require(
            self.expected.amax(-1).isfinite().all(),
            f"{name} gives logits that are not finite. Try the dtype float32, or check its weights.",
        )
        require(
            self.generated is None or _error(self.generated, self.expected[0, -1]) <= self.tolerance,
            f"Drafts cannot be verified on {name}: its generate computes other logits than its forward. "
            "Use another target.",
        )

    @torch.no_grad()
    def failure(self, target: Target) -> str | None:
        """What the target does wrong, as a clause that follows its name. It is None if the target is right."""
        drafts = "chain" if target.chains_only else "tree"
        try:
            found = self._tree_logits(target)
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            return f"fails on a small {drafts} ({first_line(failure)})"
        if (error := _error(found, self.expected)) <= self.tolerance:
            return None
        return f"gives logits for a small {drafts} that are off by {error:.1%} from those of a plain pass"

    def _tree_logits(self, target: Target) -> Tensor:
        cache, last = target.new_cache(), target.last_layer
        prefix, drafts = self.tokens[:_PREFIX], self.tokens[_PREFIX:]

        def run(nodes: Iterable[Node]) -> Tensor:
            block = DraftTree([list(nodes)]).forward_batch([0], target.device)
            return target.logits(target.extend(block, cache, [last])[last][0]).float()

        target.extend(ForwardBatch.of_spans([0], [prefix], target.device), cache, ())
        cache.commit([0], [_PREFIX])
        if not target.chains_only:
            return run(map(Node, drafts, _PARENTS))[torch.tensor(_PATHS)]
        # Run the first path, roll back to the root, and run the second: one token alone, and then the rest.
        first, second = ([drafts[node] for node in path] for path in _PATHS)
        down_first = run(map(Node, first, (0, 0, 1, 2)))
        cache.commit([0], [1])
        alone = run([Node(second[1])])
        cache.commit([0], [1])
        return torch.stack([down_first, torch.cat([down_first[:1], alone, run(map(Node, second[2:], (0, 0)))])])


def _error(found: Tensor, expected: Tensor) -> float:
    """A model may mask tokens with any very low logit, or by cutting them off."""
    written, width = expected[expected > MASKED_LOGIT], max(found.shape[-1], expected.shape[-1])
    found, expected = (
        F.pad(each, (0, width - each.shape[-1]), value=MASKED_LOGIT).clamp(min=written.min())
        for each in (found, expected)
    )
    return float((found - expected).abs().mean() / written.std())


def _logits_as_generated(model: Any, ids: Tensor) -> Tensor | None:
    """The [V] logits after the [1, N] `ids`, if the model prepares the inputs for `generate` in its own way."""
    if type(model).prepare_inputs_for_generation is transformers.GenerationMixin.prepare_inputs_for_generation:
        return None
    options = {"attention_mask": torch.ones_like(ids), "use_cache": False, "is_first_iteration": True}
    try:
        inputs = model.prepare_inputs_for_generation(ids, **options, **position_inputs(model, ids))
        return torch.as_tensor(model(**inputs).logits[0, -1], dtype=torch.float32)
    except Exception as error:  # it needs more than token ids there, so its forward is the only reference
        if is_out_of_memory(error):
            raise
        return None
