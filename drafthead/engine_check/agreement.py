"""Comparing another engine's drafts with ours, round by round.

Our drafter is fed the engine's reply and restarts at each of the engine's roots, so one difference cannot cause more.
An engine may tell only how many drafts it accepted. Those are then known from its reply, and of the next draft it is
known that it was wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import fixed_tree
from drafthead.inference.replay import DrafterFeed
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Target
from drafthead.runtime.sequences import common_prefix_length


class Tolerance(NamedTuple):
    near_tie: float  # the largest gap between two logits that rounding usually accounts for
    outliers: float  # the share of comparisons that may differ by more


EXACT = Tolerance(near_tie=0.005, outliers=0)  # in float32, only the order of sums differs
# In bfloat16, logits from 16 to 32 have steps of 1/8, and now and then rounding sends a token to another expert.
ROUNDED = Tolerance(near_tie=0.25, outliers=0.005)


@dataclass(frozen=True)
class Transcript:
    """What the engine did with one prompt."""

    prompt: list[int]
    tokens: list[int]  # the reply
    drafts: Sequence[Sequence[int | None]]  # each round's chain, with None for a draft that is not known

    @classmethod
    def from_counts(cls, prompt: list[int], tokens: list[int], drafted: Sequence[int], accepted: Sequence[int]) -> Self:
        """`drafted` and `accepted` have a number for each round."""
        chains, start = [], 1  # the reply's first token comes from the prefill
        for length, right in zip(drafted, accepted, strict=True):
            chains.append([*tokens[start : start + right], *[None] * (length - right)])
            start += right + 1
        return cls(prompt, tokens, chains)


@dataclass(frozen=True)
class Difference:
    prompt: int  # counted from 1
    where: str
    ours: int
    theirs: int | None  # None if it is only known to be another token than ours
    gap: float  # our logit for our token, minus our logit for theirs, or else for our second choice


@dataclass
class Agreement:
    prompts: int
    tolerance: Tolerance
    rounds: int = 0
    tokens: int = 0  # emitted by those rounds
    incomplete: int = 0  # rounds with too few drafts, and replies whose rounds stop early
    drafts: list[Difference] = field(default_factory=list)  # the first differing draft of each round
    replies: list[Difference] = field(default_factory=list)  # where the two targets choose differently

    def beyond_rounding(self, differences: Sequence[Difference]) -> list[Difference]:
        return [each for each in differences if each.gap > self.tolerance.near_tie]

    @property
    def replies_agree(self) -> bool:
        return len(self.beyond_rounding(self.replies)) <= self.tolerance.outliers * self.tokens

    @property
    def drafts_agree(self) -> bool:
        return len(self.beyond_rounding(self.drafts)) <= self.tolerance.outliers * self.rounds

    @property
    def holds(self) -> bool:
        return self.rounds > 0 and not self.incomplete and self.replies_agree and self.drafts_agree


@torch.inference_mode()
def compare_drafts(head: Head, target: Target, chain: int, transcripts: Sequence[Transcript]) -> Agreement:
    """Draft a greedy chain at every root of the `transcripts`. This freezes `head`, and hooks its output layer."""
    agreement = Agreement(len(transcripts), EXACT if target.dtype == torch.float32 else ROUNDED)
    drafter, readouts = head_drafter(head, target), list[tuple[Tensor, Tensor]]()
    drafter.can_capture = False  # a replay would not call the hook
    head.lm_head.register_forward_hook(lambda _module, inputs, logits: readouts.append((inputs[0][0], logits[0])))
    feed = DrafterFeed(drafter, target, fixed_tree(chain=chain))
    draft_ids = {token: index for index, token in enumerate(head.vocabulary.tolist())}

    for number, transcript in enumerate(transcripts, start=1):
        text, start = [*transcript.prompt, *transcript.tokens], len(transcript.prompt)
        packed = PackedBatch.of(
            [(torch.tensor(text), torch.zeros(len(text), dtype=torch.bool))], len(text), target.device
        )
        features = target.features(packed, {*head.taps, target.last_layer})
        target_logits = target.logits(features[target.last_layer][start - 1 : len(text) - 1])
        for at, (logits, token) in enumerate(zip(target_logits, transcript.tokens, strict=True), start=1):
            if (best := int(logits.argmax())) != token:
                gap = float(logits[best] - logits[token])
                agreement.replies.append(Difference(number, f"token {at}", best, token, gap))

        seen, root = 0, start  # the drafter has the features of text[:seen], and text[root] is the round's root
        for count, theirs in enumerate(transcript.drafts, start=1):
            if root >= len(text) - 1:
                break
            feed.extend(number, text[seen : root + 1], {layer: features[layer][seen:root] for layer in head.taps})
            readouts.clear()
            tree = drafter.propose([DraftRequest(number, text[root], root, SamplingParams(), fixed_tree(chain=chain))])
            path = [node.token for node in tree.nodes[0]]
            depth = common_prefix_length(path[1:], list(theirs))
            other = theirs[depth] if depth < len(theirs) else None
            # The reply's last token is left out, since an engine may count it as the target's even if it was drafted.
            rejects_ours = depth < len(theirs) and [path[depth + 1]] == text[root + depth + 1 : -1][:1]
            if other is not None or rejects_ours:
                hidden, logits = (torch.cat(parts)[depth] for parts in zip(*readouts, strict=True))
                if isinstance(head, ParallelHead):
                    previous = torch.tensor([[path[depth]]], device=logits.device)
                    logits = head.logits_after(hidden[None], logits[None], previous)[0, 0]
                ours, rival = path[depth + 1], -math.inf
                if other is None:
                    rival = float(logits.topk(2).values[1])
                elif other in draft_ids:
                    rival = float(logits[draft_ids[other]])
                gap = float(logits[draft_ids[ours]]) - rival
                agreement.drafts.append(Difference(number, f"round {count}, draft {depth + 1}", ours, other, gap))
            agreement.incomplete += len(theirs) < min(chain, len(text) - root - 2)
            emitted = min(common_prefix_length(list(theirs), text[root + 1 :]) + 1, len(text) - 1 - root)
            seen, root = root, root + emitted
            agreement.rounds, agreement.tokens = agreement.rounds + 1, agreement.tokens + emitted
        agreement.incomplete += root < len(text) - 2  # the very last token needs no round
        feed.release(number)
    return agreement
