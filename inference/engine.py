"""The one decoding loop. A round drafts a tree, verifies it in one target pass and commits the accepted path.

Plain decoding is the same loop with trees that consist of their root alone.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from itertools import count

import torch

from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.generation_config import stop_criterion
from drafthead.inference.grammar_matcher import GrammarMatcher
from drafthead.inference.kv_manager import KVManager
from drafthead.inference.latency import RoundSeconds, Stopwatch
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, Policy, RoundResult, TreeConfig, fixed_tree
from drafthead.inference.runner import ModelRunner
from drafthead.inference.sampler import Sampler
from drafthead.inference.scheduler import Limits, PrefillBatch, Scheduler
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.device import synchronize
from drafthead.model.flash import without_cudnn_attention
from drafthead.model.graphs import Graphs
from drafthead.model.target import Target
from drafthead.runtime.errors import require

PREFILL_TOKENS = 1024  # the most tokens in one prefill pass, padding included
# A resumed drafter may read this many prefill chunks in one round, since it is far faster than the target.
_CATCH_UP_CHUNKS = 4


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
        # None of these may refer to the engine. A reference cycle would keep a dropped engine's cache in memory until
        # the garbage collector runs.
        self.kv = self._new_kv(self.drafter, batch_size)
        if self.limits.cache_bytes is not None:
            self.kv.preallocate()
        self._batch_size = batch_size  # the server may lower the scheduler's for a while
        self.scheduler = Scheduler(batch_size, self.kv, self.sampler.release)
        self.runner = ModelRunner(target, self.drafter, self.sampler, self.kv)
        self.round_seconds = RoundSeconds()  # the sum over all rounds so far, without prefill
        self.last_batch: Sequence[SequenceState] = ()  # the sequences in the latest forward pass
        self._stop_criterion = stop_criterion(target.model_info)
        self._slots = count()
        self._round_is_due = False  # with chunked prefill, chunks and rounds alternate

    @property
    def decode_seconds(self) -> float:
        return self.round_seconds.total

    def check(self, request: Request) -> None:
        """Refuse a request that could never be decoded. This is safe to call from any thread."""
        context, max_length = self.target.model_info.context, self.kv.max_length
        request.check(context)
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"The prompt has a token outside the target's {self.target.vocab_size:,}. Check its tokenizer.",
        )
        require(
            all(0 <= token < self.target.vocab_size for token in request.logit_bias),
            f"logit_bias has a token outside the target's {self.target.vocab_size:,}. Check its tokenizer.",
        )
        require(
            (length := min(len(request.prompt) + request.max_new_tokens, context)) <= max_length,
            f"The prompt and its reply need {length:,} tokens, but the cache holds {max_length:,}. Ask for fewer.",
        )

    def add(self, request: Request, detokenizer: Detokenizer | None = None, first: bool = False) -> SequenceState:
        """Queue a request. To read its text as it comes, pass a detokenizer that watches for its stop strings.

        With `first` it goes to the front, as a conversation's next turn should while its history is still cached.
        """
        model_info = self.target.model_info
        self.check(request)
        max_new_tokens = min(request.max_new_tokens, model_info.context - len(request.prompt))
        end_tokens = model_info.end_tokens if request.end_tokens is None else request.end_tokens
        if request.stop and not detokenizer:
            detokenizer = Detokenizer(model_info.chat(), request.stop)
        criterion = self._stop_criterion if request.end_tokens is None and not request.grammar else None
        sequence = SequenceState(request, max_new_tokens, end_tokens, next(self._slots), detokenizer, criterion)
        self.scheduler.waiting.add(sequence, first)
        return sequence

    def abort(self, sequence: SequenceState) -> None:
        sequence.finish_reason = sequence.finish_reason or "abort"
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def replace_drafter(self, drafter: Drafter) -> None:
        """Go on with another drafter. Call it between two steps. If it raises InputError, nothing has changed.

        One with the same taps and sizes takes over the caches. For any other they are laid out anew within the same
        budget, and the running sequences are prefilled again.
        """
        scheduler = self.scheduler
        if self.kv.can_hand_over(drafter):
            self.kv.hand_over(drafter, scheduler.admitted)
        else:
            kv = self._new_kv(drafter, self._batch_size)
            sequences = (*scheduler.admitted, *scheduler.waiting)
            require(
                (longest := max((each.position + each.tokens_left for each in sequences), default=0)) <= kv.max_length,
                f"With the new drafter the cache holds {kv.max_length:,} tokens, and an open request needs "
                f"{longest:,}. Try again when it has finished, or give the cache more memory.",
            )
            scheduler.preempt(scheduler.admitted)
            kv.cached_tokens = self.kv.cached_tokens
            self.kv = scheduler.kv = kv
        self.drafter, self.runner = drafter, ModelRunner(self.target, drafter, self.sampler, self.kv)
        if self.limits.cache_bytes is not None:
            self.kv.preallocate()  # only now that nothing holds the old pools

    def _new_kv(self, drafter: Drafter, batch_size: int) -> KVManager:
        kv = KVManager(self.target, drafter, self.policy.max_tree)
        if self.limits.cache_bytes is not None:
            kv.set_budget(self.limits.cache_bytes, batch_size)
        return kv

    @torch.inference_mode()
    @without_cudnn_attention()
    def step(self) -> list[SequenceState]:
        """Prefill newly admitted sequences, or run one round. Returns the sequences that gained tokens."""
        scheduler = self.scheduler
        scheduler.reserve_for_round()
        try:
            scheduler.admit()  # the caches may grow here, and run out of memory
        finally:
            self.last_batch = scheduler.admitted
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
            self.last_batch[0].finish_reason = self.last_batch[0].finish_reason or "error"
        self.scheduler.remove_finished(self.scheduler.admitted)
        unfinished = [sequence for sequence in self.last_batch if not sequence.finish_reason]
        for sequence in unfinished:
            sequence.isolated = True
        self.scheduler.preempt(unfinished)  # the failed pass may have left their caches half written
        self.kv.prefix_cache.clear()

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
        scheduler, tokens_left = self.scheduler, self.limits.prefill_chunk or math.inf
        max_tokens = int(min(tokens_left, PREFILL_TOKENS))
        advanced: list[SequenceState] = []
        while scheduler.prefilling:
            batch = scheduler.next_prefill_batch(max_tokens)
            if (tokens_left := tokens_left - min(batch.size, max_tokens)) < 0:
                break
            advanced += self._prefill_pass(batch)
            scheduler.admit()  # some may have been waiting for the prefix that is now cached
        synchronize(self.target.device)
        return advanced

    def _prefill_pass(self, batch: PrefillBatch) -> list[SequenceState]:
        """Returns the sequences whose prompt ended in this pass, which now have their first token."""
        (sequences, chunks), cache = batch, self.kv.cache
        self.last_batch, slots = sequences, [sequence.slot for sequence in sequences]
        ends = [cache.lengths[slot] + len(chunk) for slot, chunk in zip(slots, chunks, strict=True)]
        done = [row for row, sequence in enumerate(sequences) if ends[row] == sequence.prefill_end]
        # A first token is sampled where the prompt ends, unless the sequence is resuming from preemption.
        started = [row for row in done if not sequences[row].tokens]
        sampled = [row for row in started if sequences[row].max_new_tokens]
        for sequence in (sequences[row] for row in sampled):
            if grammar := sequence.request.grammar:  # not sooner, as a long queue of matchers could fill the memory
                sequence.matcher = GrammarMatcher(grammar, sequence.tokens, self.target.vocab_size)
        for row, token in zip(sampled, self.runner.prefill(batch, sampled), strict=True):
            sequences[row].append_tokens([token])
        for row in set(started) - set(sampled):
            sequences[row].finish_reason = "length"
        cache.commit(slots, list(map(len, chunks)))
        spans = [each.span(end - len(chunk), end + 1) for each, chunk, end in zip(sequences, chunks, ends, strict=True)]
        self.drafter.observe(AcceptedTokens(slots, spans))

        # The drafter reads the chunks now if it is about to draft, so that sequences with the same prefix need not.
        batch_size = len(self.scheduler.admitted)
        if self.drafter.caches and self.policy.tree_config(batch_size).nodes:
            self._catch_up([each.slot for each in sequences if each.max_new_tokens > 1], math.inf, batch_size)
        for sequence in sequences:
            self.kv.publish(sequence)
        self.scheduler.start_running([sequences[row] for row in done])
        return [sequences[row] for row in started]

    def _catch_up(self, slots: Sequence[int], max_tokens: float, batch_size: int) -> float:
        stopwatch = Stopwatch(self.target.device)
        stopwatch.lap()
        self.drafter.catch_up(slots, max_tokens)
        self.policy.record_prefill(batch_size, seconds := stopwatch.lap())
        return seconds

    def _round(self, sequences: Sequence[SequenceState]) -> None:
        self.last_batch, slots = sequences, [sequence.slot for sequence in sequences]
        tree_config, first_runs = self._tree_config(slots), Graphs.first_runs
        stopwatch = Stopwatch(self.target.device)
        draft_requests = [self._draft_request(each, tree_config) for each in sequences] if tree_config.nodes else []
        verified, spans = self.runner.round(sequences, draft_requests, self.policy.prune), []
        for sequence, path in zip(sequences, verified.paths, strict=True):
            kept = sequence.append_round(path.tokens, path.num_drafts, path.rejected)
            spans.append(sequence.tokens[-1 - kept :])
        self.kv.cache.commit(slots, [len(span) - 1 for span in spans])
        verify_seconds = max(stopwatch.lap(wait=False) - verified.draft_seconds - verified.target_seconds, 0.0)

        self.drafter.observe(AcceptedTokens(slots, spans, verified.guessed))
        seconds = RoundSeconds(verified.draft_seconds, verified.target_seconds, verify_seconds, stopwatch.lap(False))
        self.round_seconds += seconds
        tokens, is_first = [path.tokens for path in verified.paths], first_runs != Graphs.first_runs
        self.policy.record_round(RoundResult(tree_config, verified.proposed, verified.width, tokens, seconds, is_first))
        sequences[0].isolated = False  # an isolated sequence is the only one in its round

    def _tree_config(self, slots: Sequence[int]) -> TreeConfig:
        """The tree for this round. A drafter that was paused must first catch up, and drafts nothing until it has."""
        tree_config = self.policy.tree_config(len(slots))
        if not (tree_config.nodes and (lagging := self.drafter.lagging(slots))):
            return tree_config
        # Each round without drafts adds one more token per sequence, so the drafter reads those on top.
        max_tokens = _CATCH_UP_CHUNKS * (self.limits.prefill_chunk or math.inf) + len(slots)
        self.round_seconds += RoundSeconds(observe=self._catch_up(lagging, max_tokens, len(slots)))
        return NO_DRAFTS if self.drafter.lagging(lagging) else tree_config

    def _draft_request(self, sequence: SequenceState, tree_config: TreeConfig) -> DraftRequest:
        model_info, root_position = self.target.model_info, sequence.position - 1
        guess_depth = model_info.context - 1 - root_position
        if self.target.chains_only:
            tree_config, guess_depth = tree_config.as_chain(), 0
        return DraftRequest(
            sequence.slot,
            sequence.tokens[-1],
            root_position,
            sequence.request.sampling_params,
            tree_config,
            guess_depth,
            # A round also yields one token of the target's own, so drafts stop one short of the length limit.
            max_depth=sequence.tokens_left - 1,
            matcher=sequence.matcher,
        )
