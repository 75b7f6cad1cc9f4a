"""The one decoding loop: draft a tree, verify it in one target pass, commit the accepted path."""

import math
from collections.abc import Generator, Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from drafthead.inference.deferred_prefill import DeferredPrefill
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest, NoDrafter
from drafthead.inference.generation_config import processor_chain, stop_criterion
from drafthead.inference.latency import RoundSeconds, Stopwatch
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, Policy, RoundResult, TreeConfig, fixed_tree
from drafthead.inference.processors import ProcessorChain
from drafthead.inference.sampler import NOT_FINITE, Decision, Rule, keyed
from drafthead.inference.scheduler import Chunks, KVBudget, Limits, Scheduler, next_chunks, prefill_end
from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.verify import AcceptedPath, TreeLogits, verify
from drafthead.model.device import synchronize
from drafthead.model.target import Features, Target
from drafthead.model.tree import Draft, DraftTree, ForwardBatch
from drafthead.runtime.errors import RunError, require

PREFILL_TOKENS = 1024  # in one pass, padding included
_CATCH_UP_CHUNKS = 4  # a drafter reads at least this much faster than the target


class Engine:
    """Decodes up to `batch_size` requests at once. No choice in it depends on timing, unless the policy's does."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        policy: Policy | None = None,
        batch_size: int = 1,
        rule: Rule = keyed,
        limits: Limits | None = None,
    ) -> None:
        require(batch_size >= 1, f"The batch size must be 1 or more, not {batch_size}.")
        self.target, self.rule, self.limits = target, rule, limits or Limits()
        self.drafter = drafter or NoDrafter()
        self.policy = policy or FixedPolicy(fixed_tree())
        self.cache, self.deferred_prefill = target.new_cache(), DeferredPrefill(self.drafter)
        self.round_seconds = RoundSeconds()  # of all rounds so far; prefill is left out
        self.kv_budget = KVBudget(target, self.cache, self.policy.max_tree.nodes)
        if self.limits.cache_bytes is not None:
            self.kv_budget.preallocate(self.limits.cache_bytes, self.drafter, batch_size)
        # By slot. They are built at a request's first token, since a long queue of them could fill the memory.
        processors: dict[int, ProcessorChain | None] = {}
        self._processors, self._stop_criterion = processors, stop_criterion(target.model_info)
        # It gets no method of the engine's: a cycle would keep a dropped engine's cache until the collector comes.
        releases = (self.cache.release, self.deferred_prefill.release, lambda slot: processors.pop(slot, None))
        self.scheduler = Scheduler(batch_size, self.kv_budget, releases)
        self._layers = {*self.drafter.layers, target.last_layer}
        self._slots = count()
        self.last_batch: Sequence[SequenceState] = ()  # of the latest pass
        self._round_is_due = False  # chunks of prompts and rounds take turns

    @property
    def decode_seconds(self) -> float:
        return self.round_seconds.total

    @property
    def running(self) -> list[SequenceState]:
        return self.scheduler.running

    def check(self, request: Request) -> None:
        """Refuse what could never be decoded. Any thread may ask."""
        context, longest = self.target.model_info.context, self.kv_budget.max_length
        request.check(context)
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"The prompt has a token outside the target's {self.target.vocab_size:,}. Check its tokenizer.",
        )
        require(
            (length := min(len(request.prompt) + request.max_new_tokens, context)) <= longest,
            f"The prompt and its reply need {length:,} tokens, but the cache holds {longest:,}. Ask for fewer.",
        )

    def add(self, request: Request, text: Detokenizer | None = None) -> SequenceState:
        """With `text`, which must watch for the request's stop strings, the generation's text can be read."""
        model_info = self.target.model_info
        self.check(request)
        limit = min(request.max_new_tokens, model_info.context - len(request.prompt))
        end_tokens = model_info.end_tokens if request.end_tokens is None else request.end_tokens
        if request.stop and not text:
            text = Detokenizer(model_info.chat(), request.stop)
        criterion = self._stop_criterion if request.end_tokens is None else None
        generation = SequenceState(request, limit, end_tokens, next(self._slots), text, criterion)
        self.scheduler.waiting.append(generation)
        return generation

    def abort(self, generation: SequenceState) -> None:
        generation.finish_reason = generation.finish_reason or "abort"
        self.scheduler.remove(generation)

    @torch.inference_mode()
    def step(self) -> list[SequenceState]:
        """Prefill what there is room for, or run one round. Returns those that gained tokens."""
        scheduler = self.scheduler
        scheduler.preempt()
        width = scheduler.admit()
        self.last_batch = scheduler.admitted
        if width:
            self.cache.make_room(len(scheduler.admitted), width)
        if scheduler.prefilling and not (self._round_is_due and scheduler.running):
            advanced = self._prefill()
            self._round_is_due = self.limits.prefill_chunk is not None
        else:
            if advanced := scheduler.next_round():
                self._round(advanced)
            self._round_is_due = False
        for generation in advanced:
            if generation.finish_reason:
                scheduler.remove(generation)
        return advanced

    def recover(self) -> None:
        """Go on after `step` has raised. A request that fails alone ends; several are tried again, one by one."""
        if len(self.last_batch) == 1:
            self.last_batch[0].finish_reason = "error"
        for generation in self.scheduler.admitted:
            if generation.finish_reason:
                self.scheduler.remove(generation)
        suspects = [generation for generation in self.last_batch if not generation.finish_reason]
        for generation in suspects:
            generation.suspect = True
        self.scheduler.evict(suspects)  # the pass may have stopped halfway through their caches

    def steps(self, generations: Iterable[SequenceState]) -> Generator[list[SequenceState], None, None]:
        """Step until `generations` are done. If the caller fails or leaves, their slots come back."""
        unfinished = set(generations)
        try:
            while unfinished := {generation for generation in unfinished if not generation.finish_reason}:
                yield self.step()
        finally:
            for generation in unfinished:
                self.abort(generation)

    def run(self, requests: Iterable[Request]) -> list[SequenceState]:
        generations = [self.add(request) for request in requests]
        for _ in self.steps(generations):
            pass
        return generations

    def _prefill(self) -> list[SequenceState]:
        scheduler, may_share = self.scheduler, not self.target.model_info.chains_only
        advanced: list[SequenceState] = []
        left = self.limits.prefill_chunk or math.inf
        most = int(min(left, PREFILL_TOKENS))
        while scheduler.prefilling:
            chunks = next_chunks(scheduler.prefilling, self.cache.lengths, most, may_share)
            if (left := left - chunks.size) < 0:
                break
            advanced += self._read(chunks)
        synchronize(self.target.device)
        return advanced

    def _read(self, chunks: Chunks) -> list[SequenceState]:
        """Run prompt chunks. Returns those whose prompt ended there, and which now have their first token."""
        target, (group, start, end, shared) = self.target, chunks
        self.last_batch, slots = group, [generation.slot for generation in group]
        run_for = group[:1] if shared else group
        read = [generation.span(start, min(end, prefill_end(generation))) for generation in run_for]
        features = target.extend(
            ForwardBatch.of_runs(slots[: len(read)], read, target.device), self.cache, self._layers
        )
        self.cache.commit(slots[: len(read)], [range(len(run)) for run in read])
        if shared:
            self.cache.fork(slots)
            features = {layer: states.expand(len(slots), -1, -1) for layer, states in features.items()}
            read *= len(slots)
        rows = [row for row, generation in enumerate(group) if generation.position <= end and not generation.tokens]
        if answered := [group[row] for row in rows]:
            last = features[target.last_layer][rows, [len(read[row]) - 1 for row in rows]]
            tokens = self._choose(target.logits(last), answered, [[] for _ in rows], [None] * len(rows))
            for generation, token in zip(answered, tokens, strict=True):
                generation.take([token])
        runs = [generation.span(start, start + len(run) + 1) for generation, run in zip(group, read, strict=True)]
        self._show_prompts(group, AcceptedTokens(slots, runs, features))
        for generation in group:
            if prefill_end(generation) <= end:
                self.scheduler.start(generation)
        return answered

    def _show_prompts(self, group: Sequence[SequenceState], commit: AcceptedTokens) -> None:
        sequences = len(self.scheduler.admitted)
        will_draft = self.policy.tree_config(sequences).nodes and any(each.limit > 1 for each in group)
        if not will_draft or any(slot in self.deferred_prefill.unseen for slot in commit.slots):
            self.deferred_prefill.put_off(commit)
            return
        watch = Stopwatch(self.target.device)
        self.drafter.observe(commit)
        self.policy.record_prefill(sequences, watch.lap())

    def _tree_config(self, slots: Sequence[int]) -> TreeConfig:
        """After a rest the drafter catches up first, and rounds go on without it while that takes."""
        tree_config = self.policy.tree_config(len(slots))
        if not tree_config.nodes:
            return tree_config
        watch, most = Stopwatch(self.target.device), _CATCH_UP_CHUNKS * (self.limits.prefill_chunk or math.inf)
        ready = self.deferred_prefill.catch_up(slots, most + len(slots))
        self.policy.record_prefill(len(slots), seconds := watch.lap())
        self.round_seconds += RoundSeconds(observe=seconds)
        return tree_config if ready else NO_DRAFTS

    def _round(self, batch: Sequence[SequenceState]) -> None:
        self.last_batch, target, slots = batch, self.target, [generation.slot for generation in batch]
        tree_config = self._tree_config(slots)
        watch = Stopwatch(target.device)
        draft_requests = [self._stem(generation, tree_config) for generation in batch]
        proposed = self.drafter.propose(draft_requests) if tree_config.nodes else None
        tree = (
            self.policy.prune(proposed)
            if proposed
            else DraftTree.of_roots([draft_request.root for draft_request in draft_requests])
        )
        drafting = watch.lap()
        features = target.extend(tree.forward_batch(slots, target.device), self.cache, self._layers)
        logits = TreeLogits(target, tree, features[target.last_layer])
        logits.compute([(row, 0) for row in range(len(batch))])
        guessed = logits.after_guesses()
        passing = watch.lap()

        def choose(walks: Sequence[AcceptedPath]) -> list[int]:
            reached = logits.take([(walk.row, walk.path[-1]) for walk in walks])
            drafts = [tree.sampled_child(walk.row, walk.path[-1]) for walk in walks]
            return self._choose(reached, [batch[walk.row] for walk in walks], [walk.tokens for walk in walks], drafts)

        walks, paths, runs = verify(tree, choose), [], []
        for generation, draft_request, walk in zip(batch, draft_requests, walks, strict=True):
            taken = generation.take(walk.tokens)
            generation.accepted.append(taken - 1)
            generation.drafted += walk.candidates
            generation.rejected.append(walk.rejected and taken == len(walk.tokens))
            paths.append(walk.path[:taken])
            runs.append([draft_request.root, *walk.tokens[:taken]])
        self.cache.commit(slots, paths)
        verifying = watch.lap()
        read = _along(paths, {layer: features[layer] for layer in self.drafter.layers})
        observe = self.drafter.observe if proposed else self.deferred_prefill.put_off
        observe(AcceptedTokens(slots, runs, read, guessed))
        seconds = RoundSeconds(drafting, passing, verifying, watch.lap())
        self.round_seconds += seconds
        self.policy.record_round(RoundResult(proposed, tree.width, [walk.tokens for walk in walks], seconds))
        batch[0].suspect = False  # a suspect runs alone

    def _stem(self, generation: SequenceState, tree_config: TreeConfig) -> DraftRequest:
        model_info, position, sampling_params = (
            self.target.model_info,
            generation.position - 1,
            generation.request.sampling_params,
        )
        tree_config = tree_config.as_chain() if model_info.chains_only else tree_config
        # A round also yields a token of the target's own, so drafts stop one short of the limit.
        tree_config = tree_config.no_deeper_than(generation.limit - len(generation.tokens) - 1)
        guess_depth = 0 if model_info.chains_only else model_info.context - 1 - position
        return DraftRequest(generation.slot, generation.tokens[-1], position, sampling_params, tree_config, guess_depth)

    def _choose(
        self,
        logits: Tensor,
        batch: Sequence[SequenceState],
        accepted: Sequence[list[int]],
        drafts: Sequence[Draft | None],
    ) -> list[int]:
        """The target's token from each row of [R, V] logits, which follow this round's `accepted` tokens."""
        sampling_params = [generation.request.sampling_params for generation in batch]
        positions = [generation.position + len(path) for generation, path in zip(batch, accepted, strict=True)]
        logits = logits.float()
        for row, (generation, path) in enumerate(zip(batch, accepted, strict=True)):
            if generation.slot not in self._processors:
                self._processors[generation.slot] = processor_chain(self.target.model_info, generation, logits.device)
            if process := self._processors[generation.slot]:
                logits[row], sampling_params[row] = process(logits[row], generation.tokens, path, sampling_params[row])
        tokens = self.rule(Decision(logits, sampling_params, positions, drafts))
        if NOT_FINITE in tokens:
            raise RunError("The target's logits are not finite. Its type has overflowed: use bfloat16 or float32.")
        return tokens


def _along(paths: Sequence[Sequence[int]], features: Features) -> Features:
    """[B, N, H] states of a tree's nodes, cut down to each path and padded with the root's."""
    if not features:
        return {}
    width, some = max(map(len, paths)), next(iter(features.values()))
    nodes = [row * some.shape[1] + node for row, path in enumerate(paths) for node in [*path, *[0] * width][:width]]
    index = torch.tensor(nodes, device=some.device)
    return {layer: x.flatten(0, 1).index_select(0, index).view(len(paths), width, -1) for layer, x in features.items()}
