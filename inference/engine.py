"""The one decoding loop: draft a tree, verify it in one target pass, commit the accepted path."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from itertools import count, takewhile

import torch
from torch import Tensor

from drafthead.inference.drafters.base import Commit, Drafter, NoDrafter, Stem
from drafthead.inference.policy import Budget, FixedPolicy, Policy, fixed_budget
from drafthead.inference.request import Generation, Request
from drafthead.inference.rules import NOT_FINITE, Decision, Rule, keyed
from drafthead.inference.sampling import penalise
from drafthead.inference.streaming import TextStream
from drafthead.inference.timing import RoundSeconds, Stopwatch
from drafthead.inference.verify import Walk, verify
from drafthead.model.device import synchronize
from drafthead.model.target import Target
from drafthead.model.tree import Block, Draft, DraftTree
from drafthead.runtime.errors import RunError, require

PREFILL_TOKENS = 1024  # in one pass, padding included
_LEAST_SHARED = 8  # a shorter common opening would not repay a pass of its own
_EXPECTED_REPLY = 256  # the cache starts with room for no more than this, and grows if a reply does


class Engine:
    """Decodes up to `batch_size` requests at once. No choice in it depends on timing."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        policy: Policy | None = None,
        batch_size: int = 1,
        rule: Rule = keyed,
    ) -> None:
        require(batch_size >= 1, f"The batch size must be 1 or more, not {batch_size}.")
        self.target, self.batch_size, self.rule = target, batch_size, rule
        self.drafter = drafter or NoDrafter()
        self.policy = policy or FixedPolicy(fixed_budget())
        self.cache = target.new_cache()
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.round_seconds = RoundSeconds()  # of all rounds so far; prefill is left out
        self._layers = {*self.drafter.layers, target.last_layer}
        self._slots = count()

    @property
    def decode_seconds(self) -> float:
        return self.round_seconds.total

    def add(self, request: Request) -> Generation:
        source = self.target.source
        request.check(source.context)
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"The prompt has a token outside the target's {self.target.vocab_size:,}. Check its tokenizer.",
        )
        limit = min(request.max_new_tokens, source.context - len(request.prompt))
        end_tokens = source.end_tokens if request.end_tokens is None else request.end_tokens
        generation = Generation(request, limit, end_tokens, slot=next(self._slots))
        if request.stop:
            generation.text = TextStream(source.chat(), request.stop)
        self.waiting.append(generation)
        return generation

    def abort(self, generation: Generation) -> None:
        generation.finish_reason = generation.finish_reason or "abort"
        if generation in self.waiting:
            self.waiting.remove(generation)
        elif generation in self.running:
            self._retire(generation)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Prefill what there is room for, or else run one round. Returns those that gained tokens."""
        if self.waiting and len(self.running) < self.batch_size:
            advanced = self._admit()
        else:
            advanced = list(self.running)
            if advanced:
                self._round(advanced)
        for generation in advanced:
            if generation.finish_reason:
                self._retire(generation)
        return advanced

    def steps(self, generations: Iterable[Generation]) -> Generator[list[Generation], None, None]:
        """Step until `generations` are done. If the caller fails or leaves, their slots come back."""
        unfinished = set(generations)
        try:
            while unfinished := {generation for generation in unfinished if not generation.finish_reason}:
                yield self.step()
        finally:
            for generation in unfinished:
                self.abort(generation)

    def run(self, requests: Iterable[Request]) -> list[Generation]:
        generations = [self.add(request) for request in requests]
        for _ in self.steps(generations):
            pass
        return generations

    def _admit(self) -> list[Generation]:
        room = min(self.batch_size - len(self.running), len(self.waiting))
        admitted = [self.waiting.popleft() for _ in range(room)]
        admitted.sort(key=lambda generation: -generation.position)  # like lengths share a pass
        self.running += admitted
        longest = max(new.position + min(new.limit, _EXPECTED_REPLY) for new in admitted)
        self.cache.make_room(len(self.running), longest)
        shared, first = self._prefill_shared_opening(admitted), 0
        while first < len(admitted):
            size = max(PREFILL_TOKENS // (admitted[first].position - shared), 1)
            self._prefill(admitted[first : first + size], shared)
            first += size
        synchronize(self.target.device)
        return admitted

    def _prefill_shared_opening(self, admitted: Sequence[Generation]) -> int:
        """Run once what all the prompts begin with, such as a system prompt, and return its length."""
        target, slots = self.target, [generation.slot for generation in admitted]
        prompts = [generation.request.prompt for generation in admitted]
        common = list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))
        run = prompts[0][: min(len(common), PREFILL_TOKENS + 1)]  # as in any commit, its last token is not read yet
        if len(slots) == 1 or len(run) <= _LEAST_SHARED or target.source.chains_only:
            return 0
        features = target.extend(Block.of_runs(slots[:1], [run[:-1]], target.device), self.cache, self.drafter.layers)
        self.cache.commit(slots[:1], [range(len(run) - 1)])
        self.cache.fork(slots)
        for slot in slots:
            self.drafter.observe(Commit([slot], [run], features))
        return len(run) - 1

    def _prefill(self, group: Sequence[Generation], shared: int) -> None:
        """Either the prompts all fit one pass, or there is one prompt and it may take several."""
        target, slots = self.target, [generation.slot for generation in group]
        longest = group[0].position
        for start in range(shared, longest, PREFILL_TOKENS):
            end = start + PREFILL_TOKENS
            chunks = [generation.request.prompt[start:end] for generation in group]
            features = target.extend(Block.of_runs(slots, chunks, target.device), self.cache, self._layers)
            self.cache.commit(slots, [range(len(chunk)) for chunk in chunks])
            if end < longest:
                following = [group[0].request.prompt[end]]
            else:
                last = features[target.last_layer][list(range(len(group))), [len(chunk) - 1 for chunk in chunks]]
                following = self._choose(target.logits(last), group, [[] for _ in group], [None] * len(group))
                for generation, token in zip(group, following, strict=True):
                    generation.take([token])
            runs = [[*chunk, token] for chunk, token in zip(chunks, following, strict=True)]
            self.drafter.observe(Commit(slots, runs, features))

    def _round(self, batch: Sequence[Generation]) -> None:
        watch = Stopwatch(self.target.device)
        target, slots = self.target, [generation.slot for generation in batch]
        stems = list(map(self._stem, batch, self.policy.budgets(slots)))
        tree = self.drafter.propose(stems)
        drafting = watch.lap()
        features = target.extend(tree.block(slots, target.device), self.cache, self._layers)
        logits = target.logits(features[target.last_layer])
        passing = watch.lap()

        def choose(walks: Sequence[Walk]) -> list[int]:
            nodes = [walk.row * logits.shape[1] + walk.path[-1] for walk in walks]
            reached = logits.flatten(0, 1).index_select(0, torch.tensor(nodes, device=logits.device))
            drafts = [tree.sampled_child(walk.row, walk.path[-1]) for walk in walks]
            return self._choose(reached, [batch[walk.row] for walk in walks], [walk.tokens for walk in walks], drafts)

        paths, runs = [], []
        for generation, stem, walk in zip(batch, stems, verify(tree, choose), strict=True):
            taken = generation.take(walk.tokens)
            generation.accepted.append(taken - 1)
            generation.refusals += walk.refused and taken == len(walk.tokens)
            paths.append(walk.path[:taken])
            runs.append([stem.root, *walk.tokens[:taken]])
        self.cache.commit(slots, paths)
        verifying = watch.lap()
        read = {layer: _along(features[layer], paths) for layer in self.drafter.layers}
        self.drafter.observe(Commit(slots, runs, read, _after_guesses(tree, logits)))
        self.round_seconds += RoundSeconds(drafting, passing, verifying, watch.lap())

    def _stem(self, generation: Generation, budget: Budget) -> Stem:
        source, position = self.target.source, generation.position - 1
        if source.chains_only:
            budget = budget.as_chain()
        # A round also yields a token of the target's own, so drafts stop one short of the limit.
        budget = budget.no_deeper_than(generation.limit - len(generation.tokens) - 1)
        guess_depth = 0 if source.chains_only else source.context - 1 - position
        return Stem(generation.slot, generation.tokens[-1], position, generation.request.sampling, budget, guess_depth)

    def _choose(
        self, logits: Tensor, batch: Sequence[Generation], accepted: Sequence[list[int]], drafts: Sequence[Draft | None]
    ) -> list[int]:
        """The target's token from each row of [R, V] logits, which follow this round's `accepted` tokens."""
        samplings = [generation.request.sampling for generation in batch]
        positions = [generation.position + len(path) for generation, path in zip(batch, accepted, strict=True)]
        logits = logits.float()
        for row, (generation, path) in enumerate(zip(batch, accepted, strict=True)):
            if (penalty := samplings[row].repetition_penalty or self.target.source.repetition_penalty) != 1:
                penalise(logits[row], [*generation.request.prompt, *generation.tokens, *path], penalty)
        tokens = self.rule(Decision(logits, samplings, positions, drafts))
        if NOT_FINITE in tokens:
            raise RunError("The target's logits are not finite. Its type has overflowed: use bfloat16 or float32.")
        return tokens

    def _retire(self, generation: Generation) -> None:
        # The last one takes its place, so the caches move one sequence instead of all that follow.
        self.running[self.running.index(generation)] = self.running[-1]
        self.running.pop()
        self.cache.release(generation.slot)
        self.drafter.release(generation.slot)


def _along(states: Tensor, paths: Sequence[Sequence[int]]) -> Tensor:
    """[B, N, H] states of a tree's nodes, cut down to each path and padded with the root's."""
    width = max(map(len, paths))
    nodes = torch.tensor([[*path, *[0] * (width - len(path))] for path in paths], device=states.device)
    return states.take_along_dim(nodes[..., None], 1)


def _after_guesses(tree: DraftTree, logits: Tensor) -> list[list[int]]:
    if tree.guesses is None:
        return []
    return [row[marked].max(-1).indices.tolist() for row, marked in zip(logits, tree.guesses, strict=True)]
