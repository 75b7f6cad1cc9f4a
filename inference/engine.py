"""The one decoding loop. A round drafts a tree, verifies it in one target pass and commits the accepted path.

Plain decoding is the same loop with trees that consist of their root alone.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from drafthead.inference.deferred_prefill import DeferredPrefill
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.generation_config import stop_criterion
from drafthead.inference.latency import RoundSeconds, Stopwatch
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, Policy, RoundResult, TreeConfig, fixed_tree
from drafthead.inference.sampler import Sampler, SamplingSite
from drafthead.inference.scheduler import KVBudget, Limits, PrefillBatch, Scheduler, next_prefill_batch
from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.verify import AcceptedPath, TreeLogits, features_along, verify
from drafthead.model.device import synchronize
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch
from drafthead.runtime.errors import require

PREFILL_TOKENS = 1024  # the most tokens in one prefill pass, padding included
_CATCH_UP_CHUNKS = (
    4  # the prefill chunks that a resumed drafter may read in one round; it is far faster than the target
)


class Engine:
    """Decodes up to `batch_size` requests at once. No choice in it depends on timing, unless the policy's does."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        policy: Policy | None = None,
        batch_size: int = 1,
        sampler: Sampler | None = None,
        limits: Limits | None = None,
    ) -> None:
        require(batch_size >= 1, f"The batch size must be 1 or more, not {batch_size}.")
        self.target, self.limits = target, limits or Limits()
        self.drafter = drafter or Drafter()
        self.policy = policy or FixedPolicy(fixed_tree())
        self.sampler = sampler or Sampler(target.model_info)
        self.cache, self.deferred_prefill = target.new_cache(), DeferredPrefill(self.drafter)
        self.kv_budget = KVBudget(target, self.cache, self.drafter, self.policy.max_tree.nodes)
        if self.limits.cache_bytes is not None:
            self.kv_budget.preallocate(self.limits.cache_bytes, batch_size)
        # The scheduler must not refer to the engine. A reference cycle would keep a dropped engine's cache in memory
        # until the garbage collector runs.
        releases = (self.cache.release, self.deferred_prefill.release, self.drafter.release, self.sampler.release)
        self.scheduler = Scheduler(batch_size, self.kv_budget, releases)
        self.round_seconds = RoundSeconds()  # the sum over all rounds so far, without prefill
        self.last_batch: Sequence[SequenceState] = ()  # the sequences in the latest forward pass
        self._layers = {*self.drafter.layers, target.last_layer}
        self._stop_criterion = stop_criterion(target.model_info)
        self._slots = count()
        self._round_is_due = False  # with chunked prefill, chunks and rounds alternate

    @property
    def decode_seconds(self) -> float:
        return self.round_seconds.total

    def check(self, request: Request) -> None:
        """Refuse a request that could never be decoded. This is safe to call from any thread."""
        context, max_length = self.target.model_info.context, self.kv_budget.max_length
        request.check(context)
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"The prompt has a token outside the target's {self.target.vocab_size:,}. Check its tokenizer.",
        )
        require(
            (length := min(len(request.prompt) + request.max_new_tokens, context)) <= max_length,
            f"The prompt and its reply need {length:,} tokens, but the cache holds {max_length:,}. Ask for fewer.",
        )

    def add(self, request: Request, detokenizer: Detokenizer | None = None) -> SequenceState:
        """Queue a request. To read its text as it comes, pass a detokenizer that watches for its stop strings."""
        model_info = self.target.model_info
        self.check(request)
        max_new_tokens = min(request.max_new_tokens, model_info.context - len(request.prompt))
        end_tokens = model_info.end_tokens if request.end_tokens is None else request.end_tokens
        if request.stop and not detokenizer:
            detokenizer = Detokenizer(model_info.chat(), request.stop)
        criterion = self._stop_criterion if request.end_tokens is None else None
        sequence = SequenceState(request, max_new_tokens, end_tokens, next(self._slots), detokenizer, criterion)
        self.scheduler.waiting.append(sequence)
        return sequence

    def abort(self, sequence: SequenceState) -> None:
        sequence.finish_reason = sequence.finish_reason or "abort"
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[SequenceState]:
        """Prefill newly admitted sequences, or run one round. Returns the sequences that gained tokens."""
        scheduler = self.scheduler
        scheduler.preempt_until_round_fits()
        cache_width = scheduler.admit()
        self.last_batch = scheduler.admitted
        if cache_width:
            self.cache.grow_to(len(scheduler.admitted), cache_width)
        if scheduler.prefilling and not (self._round_is_due and scheduler.running):
            advanced = self._prefill()
            self._round_is_due = self.limits.prefill_chunk is not None
        else:
            if advanced := scheduler.next_round():
                self._round(advanced)
            self._round_is_due = False
        scheduler.remove_finished(advanced)
        return advanced

    def recover(self) -> None:
        """Continue after `step` has raised. A sequence that failed alone ends, and a batch is retried one by one."""
        if len(self.last_batch) == 1:
            self.last_batch[0].finish_reason = "error"
        self.scheduler.remove_finished(self.scheduler.admitted)
        unfinished = [sequence for sequence in self.last_batch if not sequence.finish_reason]
        for sequence in unfinished:
            sequence.isolated = True
        self.scheduler.preempt(unfinished)  # the failed pass may have left their caches half written

    def steps(self, sequences: Iterable[SequenceState]) -> Generator[list[SequenceState], None, None]:
        """Step until `sequences` have finished. They are aborted if a step fails or the generator is closed."""
        unfinished = set(sequences)
        try:
            while unfinished := {sequence for sequence in unfinished if not sequence.finish_reason}:
                yield self.step()
        finally:
            for sequence in unfinished:
                self.abort(sequence)

    def run(self, requests: Iterable[Request]) -> list[SequenceState]:
        requests = list(requests)
        for request in requests:  # a refusal must not leave the earlier requests queued
            self.check(request)
        return self.finish([self.add(request) for request in requests])

    def finish(self, sequences: list[SequenceState]) -> list[SequenceState]:
        for _ in self.steps(sequences):
            pass
        return sequences

    def _prefill(self) -> list[SequenceState]:
        """Run prefill passes until no prompt is left, or until the tokens allowed between two rounds are used up."""
        may_share_prefix = not self.target.model_info.chains_only  # a recurrent state cannot be copied to other slots
        advanced: list[SequenceState] = []
        tokens_left = self.limits.prefill_chunk or math.inf
        max_tokens = int(min(tokens_left, PREFILL_TOKENS))
        while self.scheduler.prefilling:
            batch = next_prefill_batch(self.scheduler.prefilling, self.cache.lengths, max_tokens, may_share_prefix)
            if (tokens_left := tokens_left - batch.size) < 0:
                break
            advanced += self._prefill_pass(batch)
        synchronize(self.target.device)
        return advanced

    def _prefill_pass(self, batch: PrefillBatch) -> list[SequenceState]:
        """Returns the sequences whose prompt ended in this pass, which now have their first token."""
        target, (sequences, start, end, shared_prefix) = self.target, batch
        self.last_batch, slots = sequences, [sequence.slot for sequence in sequences]
        computed = sequences[:1] if shared_prefix else sequences
        chunks = [sequence.span(start, min(end, sequence.prefill_end)) for sequence in computed]
        forward_batch = ForwardBatch.of_spans(slots[: len(chunks)], chunks, target.device)
        features = target.extend(forward_batch, self.cache, self._layers)
        self.cache.commit(forward_batch.slots, [range(len(chunk)) for chunk in chunks])
        if shared_prefix:
            self.cache.fork(slots)
            features = {layer: states.expand(len(slots), -1, -1) for layer, states in features.items()}
            chunks *= len(slots)

        # Sample a first token where the prompt has just ended, unless the sequence is resuming from preemption.
        rows = [row for row, sequence in enumerate(sequences) if sequence.position <= end and not sequence.tokens]
        if started := [sequences[row] for row in rows]:
            last_states = features[target.last_layer][rows, [len(chunks[row]) - 1 for row in rows]]
            tokens = self._sample(target.logits(last_states), [SamplingSite(sequence) for sequence in started])
            for sequence, token in zip(started, tokens, strict=True):
                sequence.append_tokens([token])

        # A head pairs each hidden state with the next token, so its tokens reach one further than the features.
        spans = [
            sequence.span(start, start + len(chunk) + 1) for sequence, chunk in zip(sequences, chunks, strict=True)
        ]
        self._prefill_drafter(sequences, AcceptedTokens(slots, spans, features))
        self.scheduler.start_running([sequence for sequence in sequences if sequence.prefill_end <= end])
        return started

    def _prefill_drafter(self, sequences: Sequence[SequenceState], chunks: AcceptedTokens) -> None:
        """Give prompt chunks to the drafter now if it is about to draft, and otherwise defer them."""
        batch_size = len(self.scheduler.admitted)
        will_draft = self.policy.tree_config(batch_size).nodes and any(each.max_new_tokens > 1 for each in sequences)
        if not will_draft or any(slot in self.deferred_prefill.pending for slot in chunks.slots):
            self.deferred_prefill.defer(chunks)
            return
        stopwatch = Stopwatch(self.target.device)
        self.drafter.observe(chunks)
        self.policy.record_prefill(batch_size, stopwatch.lap())

    def _round(self, sequences: Sequence[SequenceState]) -> None:
        self.last_batch, target, slots = sequences, self.target, [sequence.slot for sequence in sequences]
        tree_config = self._tree_config(slots)
        stopwatch = Stopwatch(target.device)

        roots = [sequence.tokens[-1] for sequence in sequences]
        proposed = None
        if tree_config.nodes:
            proposed = self.drafter.propose([self._draft_request(sequence, tree_config) for sequence in sequences])
        tree = self.policy.prune(proposed) if proposed else DraftTree.of_roots(roots)
        draft_seconds = stopwatch.lap()

        features = target.extend(tree.forward_batch(slots, target.device), self.cache, self._layers)
        logits = TreeLogits(target, tree, features[target.last_layer])
        logits.compute([(row, 0) for row in range(len(sequences))])
        guessed = logits.tokens_after_guesses()
        target_seconds = stopwatch.lap()

        def next_tokens(paths: Sequence[AcceptedPath]) -> list[int]:
            ends = [(path.row, path.nodes[-1]) for path in paths]
            sites = [
                SamplingSite(sequences[path.row], path.tokens, tree.sampled_child(path.row, path.nodes[-1]))
                for path in paths
            ]
            return self._sample(logits.take(ends), sites)

        paths, kept_nodes, spans = verify(tree, next_tokens), [], []
        for sequence, root, path in zip(sequences, roots, paths, strict=True):
            kept = sequence.append_round(path.tokens, path.num_drafts, path.rejected)
            kept_nodes.append(path.nodes[:kept])
            spans.append([root, *path.tokens[:kept]])
        self.cache.commit(slots, kept_nodes)
        verify_seconds = stopwatch.lap()

        accepted_features = features_along(kept_nodes, {layer: features[layer] for layer in self.drafter.layers})
        observe = self.drafter.observe if proposed else self.deferred_prefill.defer
        observe(AcceptedTokens(slots, spans, accepted_features, guessed))
        seconds = RoundSeconds(draft_seconds, target_seconds, verify_seconds, stopwatch.lap())
        self.round_seconds += seconds
        self.policy.record_round(RoundResult(proposed, tree.width, [path.tokens for path in paths], seconds))
        sequences[0].isolated = False  # an isolated sequence is the only one in its round

    def _tree_config(self, slots: Sequence[int]) -> TreeConfig:
        """The tree for this round. A drafter that was paused must first catch up, and drafts nothing until it has."""
        tree_config = self.policy.tree_config(len(slots))
        if not tree_config.nodes:
            return tree_config
        stopwatch = Stopwatch(self.target.device)
        # Each round without drafts defers one more token per sequence, so the drafter reads those on top.
        max_tokens = _CATCH_UP_CHUNKS * (self.limits.prefill_chunk or math.inf) + len(slots)
        caught_up = self.deferred_prefill.catch_up(slots, max_tokens)
        self.policy.record_prefill(len(slots), seconds := stopwatch.lap())
        self.round_seconds += RoundSeconds(observe=seconds)
        return tree_config if caught_up else NO_DRAFTS

    def _draft_request(self, sequence: SequenceState, tree_config: TreeConfig) -> DraftRequest:
        model_info, root_position = self.target.model_info, sequence.position - 1
        guess_depth = model_info.context - 1 - root_position
        if model_info.chains_only:
            tree_config, guess_depth = tree_config.as_chain(), 0
        # A round also yields one token of the target's own, so drafts stop one short of the length limit.
        tree_config = tree_config.no_deeper_than(sequence.tokens_left - 1)
        return DraftRequest(
            sequence.slot,
            sequence.tokens[-1],
            root_position,
            sequence.request.sampling_params,
            tree_config,
            guess_depth,
        )

    def _sample(self, logits: Tensor, sites: Sequence[SamplingSite]) -> list[int]:
        output = self.sampler.sample(logits, sites)
        if output.logprobs is not None:
            for site, logprob in zip(sites, output.logprobs, strict=True):
                site.sequence.logprobs[site.reply_length :] = [logprob]  # this overwrites what a failed round left
        return output.tokens
