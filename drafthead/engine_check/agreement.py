"""Comparing another engine's drafts with ours, round by round.

Our drafter is fed the engine's reply and restarts at each of the engine's roots, so one difference cannot cause more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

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

NEAR_TIE = 0.005  # the largest gap between two logits that the order of float32 sums can account for


@dataclass(frozen=True)
class Transcript:
    """What the engine did with one prompt."""

    prompt: list[int]
    tokens: list[int]  # the reply
    drafts: list[list[int]]  # the chain that it drafted in each round


@dataclass(frozen=True)
class Difference:
    prompt: int  # counted from 1
    where: str
    ours: int
    theirs: int
    gap: float  # our logit for our token, minus our logit for theirs

    @property
    def is_near_tie(self) -> bool:
        return self.gap <= NEAR_TIE


@dataclass
class Agreement:
    prompts: int = 0
    rounds: int = 0
    tokens: int = 0  # emitted by those rounds
    incomplete: int = 0  # rounds with too few drafts, and replies whose rounds stop early
    drafts: list[Difference] = field(default_factory=list)  # the first differing draft of each round
    replies: list[Difference] = field(default_factory=list)  # where the two targets choose differently

    @property
    def holds(self) -> bool:
        return (
            self.rounds > 0
            and not self.incomplete
            and all(difference.is_near_tie for difference in (*self.drafts, *self.replies))
        )


@torch.inference_mode()
def compare_drafts(head: Head, target: Target, chain: int, transcripts: Sequence[Transcript]) -> Agreement:
    """Draft a greedy chain at every root of the `transcripts`. This freezes `head`, and hooks its output layer."""
    drafter, agreement, draft_logits = head_drafter(head, target), Agreement(len(transcripts)), list[Tensor]()
    head.lm_head.register_forward_hook(lambda _module, _inputs, logits: draft_logits.append(logits[0]))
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
            draft_logits.clear()
            tree = drafter.propose([DraftRequest(number, text[root], root, SamplingParams(), fixed_tree(chain=chain))])
            path = [node.token for node in tree.nodes[0]]
            depth = _common_prefix_length(path[1:], theirs)
            if depth < len(theirs):
                logits = torch.cat(draft_logits)[depth]
                if isinstance(head, ParallelHead):
                    logits = logits + head.bias_after(torch.tensor(path[depth], device=logits.device))
                ours, other = path[depth + 1], theirs[depth]
                gap = float(logits[draft_ids[ours]] - logits[draft_ids[other]]) if other in draft_ids else math.inf
                agreement.drafts.append(Difference(number, f"round {count}, draft {depth + 1}", ours, other, gap))
            agreement.incomplete += len(theirs) < min(chain, len(text) - root - 2)
            emitted = min(_common_prefix_length(theirs, text[root + 1 :]) + 1, len(text) - 1 - root)
            seen, root = root, root + emitted
            agreement.rounds, agreement.tokens = agreement.rounds + 1, agreement.tokens + emitted
        agreement.incomplete += root < len(text) - 2  # the very last token needs no round
        feed.release(number)
    return agreement


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
