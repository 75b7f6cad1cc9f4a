"""Do our drafts equal another engine's? Ours follow its reply, so a near-tie cannot put the rest out of step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import fixed_tree
from drafthead.model.packed import Packed
from drafthead.model.target import Target

NEAR_TIE = 0.005  # of logits: what two orders of summing in float32 can account for


@dataclass(frozen=True)
class Transcript:
    """What the engine did with one prompt."""

    prompt: list[int]
    tokens: list[int]
    drafts: list[list[int]]  # by round


@dataclass(frozen=True)
class Difference:
    prompt: int
    where: str
    ours: int
    theirs: int
    gap: float  # by how much we rank our token above theirs

    @property
    def is_near_tie(self) -> bool:
        return self.gap <= NEAR_TIE


@dataclass
class Agreement:
    prompts: int = 0
    rounds: int = 0
    tokens: int = 0  # that those rounds emitted
    incomplete: int = 0  # rounds with too few drafts, and replies whose rounds stop early
    drafts: list[Difference] = field(default_factory=list)  # the first of each round that has one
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
    drafter, agreement, scored = head_drafter(head, target), Agreement(len(transcripts)), list[Tensor]()
    head.lm_head.register_forward_hook(lambda _module, _inputs, logits: scored.append(logits[0]))
    rows = {token: row for row, token in enumerate(head.vocabulary.tolist())}

    for number, transcript in enumerate(transcripts, start=1):
        text, start = [*transcript.prompt, *transcript.tokens], len(transcript.prompt)
        packed = Packed.of([(torch.tensor(text), torch.zeros(len(text), dtype=torch.bool))], len(text), target.device)
        features = target.features(packed, {*head.taps, target.last_layer})
        chosen = target.logits(features[target.last_layer][start - 1 : len(text) - 1])
        for at, (logits, token) in enumerate(zip(chosen, transcript.tokens, strict=True), start=1):
            if (best := int(logits.argmax())) != token:
                gap = float(logits[best] - logits[token])
                agreement.replies.append(Difference(number, f"token {at}", best, token, gap))

        seen, root = 0, start
        for count, theirs in enumerate(transcript.drafts, start=1):
            if root >= len(text) - 1:
                break
            read = {layer: features[layer][None, seen:root] for layer in head.taps}
            drafter.observe(AcceptedTokens([number], [text[seen : root + 1]], read))
            scored.clear()
            tree = drafter.propose([DraftRequest(number, text[root], root, SamplingParams(), fixed_tree(chain=chain))])
            path = [node.token for node in tree.nodes[0]]
            depth = _common(path[1:], theirs)
            if depth < len(theirs):
                logits = torch.cat(scored)[depth]
                if isinstance(head, ParallelHead):
                    logits = logits + head.bias_after(torch.tensor(path[depth], device=logits.device))
                ours, other = path[depth + 1], theirs[depth]
                gap = float(logits[rows[ours]] - logits[rows[other]]) if other in rows else float("inf")
                agreement.drafts.append(Difference(number, f"round {count}, draft {depth + 1}", ours, other, gap))
            agreement.incomplete += len(theirs) < min(chain, len(text) - root - 2)
            emitted = min(_common(theirs, text[root + 1 :]) + 1, len(text) - 1 - root)
            seen, root = root, root + emitted
            agreement.rounds, agreement.tokens = agreement.rounds + 1, agreement.tokens + emitted
        agreement.incomplete += root < len(text) - 2  # for the very last token there is nothing to draft
        drafter.release(number)
    return agreement


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the opening that both share."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
